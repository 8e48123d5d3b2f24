"""What a run records of the code that it used, and how its progress line treats the time spent compiling."""

import importlib
import json
import re
import shutil
import subprocess
import sys
from collections import deque
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from numba.core import event as numba_events

from rl_utils.flags import RunArgs
from rl_utils.run import Run, _monitor

FILES = {
    "project/main.py": "import numpy\nimport idea\ndef later():\n    import late",
    "project/idea.py": "from shared_lib import layers",
    "project/late.py": "",
    "project/plugin.py": "",
    "project/unused.py": "",
    "elsewhere/shared_lib/__init__.py": "",
    "elsewhere/shared_lib/layers.py": "WIDTH = 1",
    "elsewhere/mazes.py": "",
    "elsewhere/unrelated.py": "",
}


@pytest.fixture
def project(monkeypatch):
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    for folder in ("project", "elsewhere"):
        monkeypatch.syspath_prepend(Path(folder).resolve())
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(Path.cwd()))
    for name in ("idea", "plugin", "mazes", "unrelated"):
        importlib.import_module(name)
    yield
    for name in ("idea", "plugin", "mazes", "unrelated", "late", "shared_lib", "shared_lib.layers"):
        sys.modules.pop(name, None)


class Args(RunArgs):
    pass


def train(steps):
    args = Args(env_id="mazes:Maze-v0", total_timesteps=steps, eval_episodes=0, run_dir="run")
    with Run(args, script="project/main.py") as run:
        run.resume({}, torch.nn.Linear(1, 1))
        importlib.import_module("late")
        run.advance()
        run.save()
    return json.loads(Path("run/status.json").read_text())


def test_the_users_modules_are_copied_and_a_change_gets_a_warning(project, capsys):
    first = train(1)
    expected = ["idea.py", "late.py", "mazes.py", "plugin.py", "shared_lib/__init__.py", "shared_lib/layers.py"]
    assert sorted(first["modules"]) == expected
    assert Path("run/modules/shared_lib/layers.py").read_text() == "WIDTH = 1"
    assert first["git_commits"] == []
    assert str(Path.cwd()) not in json.dumps(first)

    Path("elsewhere/shared_lib/layers.py").write_text("WIDTH = 2")
    second = train(2)
    assert re.findall(r"warning: (\S+) has changed", capsys.readouterr().err) == ["layers.py"]
    assert [name for name in expected if first["modules"][name] != second["modules"][name]] == [expected[-1]]
    assert [path.read_text() for path in Path("run/modules").rglob("*.before-*")] == ["WIDTH = 1"]


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_the_git_commit_is_recorded_and_so_is_an_uncommitted_edit(project):
    def git(*words):
        identity = "-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"
        return subprocess.run(["git", *identity, *words], cwd="project", check=True, capture_output=True, text=True)

    git("init")
    assert train(1)["git_commits"] == []
    git("add", "main.py", "unused.py")
    git("commit", "-m", "First")
    commit = git("rev-parse", "HEAD").stdout.strip()
    assert train(2)["git_commits"] == [commit]
    Path("project/unused.py").write_text("# edited")
    assert train(3)["git_commits"] == [commit, f"{commit}-dirty"]


@pytest.mark.parametrize(
    ("compiler", "at_step", "seconds"),
    [("numba", 1, 8), ("numba", 40, 60), ("numba", 250, 60), ("torch", 1, 60), ("torch", 204, 60)],
)
def test_compiling_does_not_count_in_the_time_left(compiler, at_step, seconds, monkeypatch, capsys):
    """Eight steps take a second, before the updates that begin at step 200 and after."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(_monitor, "time", clock)
    monkeypatch.setattr(numba_events, "timer", clock.perf_counter)
    monitor = _monitor.Monitor(mock.Mock(), None, deque(), 0, 400, 200, False)
    for step in range(1, 401):
        clock.now += 1 / 8
        if step == at_step:
            with numba_events.trigger_event("numba:compiler_lock") if compiler == "numba" else mock.MagicMock():
                clock.now += seconds
        monitor.advance(step, [])
    monitor.close()
    assert set(re.findall(r"(\d+) steps/s", capsys.readouterr().out)) == {"8"}
