"""A sweep that only prints its commands."""

import csv
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, python, refusal, rnnsac, small

from rl_utils.report import _report
from rl_utils.sweep import __main__ as command

pytestmark = pytest.mark.skipif(os.name == "nt", reason="uses a POSIX shell")


@pytest.fixture
def sweep(monkeypatch):
    """Runs the command in this process, whose standard output must stay as it is, and returns the lines."""
    monkeypatch.setattr(command, "reserve_stdout", lambda: os.open("lines", os.O_WRONLY | os.O_CREAT | os.O_TRUNC))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(script, *words):
        command._main([script, "--print-commands", "--sweep-dir", "sweep", *words])
        return Path("lines").read_text().splitlines()

    return call


def test_each_trial_has_a_line_and_a_folder_that_no_other_sweep_may_take(sweep, capsys):
    words = ["rnnsac_pomdp", "--seeds", "1", "2", "--grid", "gamma=0.5,0.9", "--", "--device", "cuda"]
    lines = sweep(*words)
    assert len(lines) == 4
    flags = ["--device", "cuda", "--gamma", "0.9", "--seed", "1", "--run-dir", str(Path("sweep/trial-2").resolve())]
    assert shlex.split(lines[2]) == [sys.executable, "-m", "cleanrl_compressed.rnnsac_pomdp", *flags]
    assert sweep(*words) == lines
    assert "other trials" in refusal(capsys, sweep, "rnnsac_pomdp")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["rnnsac_pomdp", "--asha"], "--asha is for Ray"),
        (["rnnsac_pomdp", "--stop-return", "0"], "--stop-return is for Ray"),
        (["rnnsac_pomdp", "--gpus", "1"], "--gpus is for Ray"),
        (["rnnsac_pomdp", "--", "--wandb-project-name", "a\nb"], "line break"),
        (["no_main.py"], "would train nothing"),
    ],
)
def test_what_a_printed_command_could_not_do_is_refused(sweep, words, cause, capsys):
    Path("no_main.py").write_text("from cleanrl_compressed.rnnsac_pomdp import *")
    assert cause in refusal(capsys, sweep, *words)
    assert not Path("sweep").exists()


@pytest.mark.slow
def test_the_lines_run_in_a_shell_without_ray_and_the_report_reads_their_runs(monkeypatch):
    odd = "it's $HOME; `a` & (b) #1"
    Path("absent").mkdir()
    for module in ("ray", "matplotlib"):
        Path("absent", f"{module}.py").write_text("raise SystemExit('this is not installed')")
    noise = "import os; print('from Python'); os.write(1, b'from C\\n')\n"
    script = Path(f"{odd}.py")
    script.write_text(Path(rnnsac.__file__).read_text() + noise)
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path("absent").resolve()), str(ROOT)])}
    words = [script, "--seeds", 1, 2, "--sweep-dir", odd, "--print-commands"]
    shared = [*small(rnnsac), "--eval-episodes", 1, "--exp-name", odd]
    first, second = python("-m", "rl_utils.sweep", *words, "--", *shared, env=env).stdout.splitlines()
    assert "--seed 1" in first

    def run_second():
        subprocess.run(["sh", "-c", second], env=env, check=True, capture_output=True)
        return Path(odd, "trial-1", "checkpoint.zip").stat().st_mtime_ns

    assert run_second() == run_second()  # The second time, it finds its run finished.
    assert json.loads(Path(odd, "trial-1", "args.json").read_text())["exp_name"] == odd
    monkeypatch.setattr(_report.plots, "learning_curves", lambda *_, **__: None)
    _report.report([Path(odd)], Path("report"), env_ids=[], split_by=[], ignore=[], seed=0)
    (row,) = csv.DictReader(Path("report/runs.csv").read_text().splitlines())
    assert (row["seed"], row["steps"]) == ("2", "240")
    assert "trial-0: unfinished: this trial has not started" in Path("report/report.md").read_text()
