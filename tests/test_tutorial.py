"""Runs the tutorial's notebook with short runs, and checks that it is the page."""

import runpy
import shlex
import subprocess
import sys
import types
from pathlib import Path

import jupytext
import pytest
from helpers import ROOT, main, weights

from cleanrl_compressed import ppo_compressed
from rl_utils import cli
from rl_utils.report import __main__ as report


def cells(name):
    return [(cell.cell_type, cell.source) for cell in jupytext.read(ROOT / "docs" / name).cells]


def test_the_notebook_is_the_page():
    assert cells("tutorial.ipynb") == cells("tutorial.md"), "run `jupytext --to ipynb docs/tutorial.md`"


@pytest.mark.slow
def test_the_tutorial_runs(monkeypatch, capsys):
    def run_shortly_in_this_process(words, check):
        _, target, *argv = [word for word in words if word != "-m"]
        if target == "rl_utils.report":
            return report._main(cli.parse(report._Args, argv))
        if "--evaluate" not in argv:
            argv += shlex.split("--total-timesteps 64 --num-envs 2 --num-steps 32 --eval-episodes 2")
        if target == ppo_compressed.__name__:
            return main(ppo_compressed, *argv)
        monkeypatch.setattr(sys, "argv", [target, *argv])
        return runpy.run_path(target, run_name="__main__")

    monkeypatch.syspath_prepend(Path.cwd())  # A notebook's folder is on the path.
    names = {}
    first, *others = [source for kind, source in cells("tutorial.ipynb") if kind == "code"]
    exec(first, names)
    with pytest.raises(subprocess.CalledProcessError):
        names["python"]("-c 'raise SystemExit(1)'")
    names["subprocess"] = types.SimpleNamespace(run=run_shortly_in_this_process)
    for source in others:
        exec(source, names)

    assert not weights("runs/clipping/clipped-1").equal(weights("runs/clipping/unclipped-1"))
    assert len(Path("report/scores.csv").read_text(encoding="utf-8-sig").splitlines()) == 1 + 2
    assert names["actions"][0] == names["policy"](names["image"])
    assert "caught " in capsys.readouterr().out
