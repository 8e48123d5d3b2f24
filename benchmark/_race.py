"""Timing training runs against each other.

A shared machine's speed drifts by more than we want to measure. So each run has a process of its own, and only one
of them works at a time: every few steps it stops its clock and waits for its next turn.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rl_utils.errors import UserError

ROOT = Path(__file__).parents[1]


class Course(NamedTuple):
    """What all the runs of a race have in common. The lengths are in steps, over all envs."""

    script: str
    flags: dict[str, Any]
    warm_up: int
    round: int
    turn: int


class Contestant(NamedTuple):
    flags: dict[str, Any]  # beside the course's
    sb3: bool = False  # run SB3 with the script's settings, instead of the script
    tree: Path = ROOT  # where the script and rl_utils are imported from
    without: str = ""  # a trick to leave out


class Timing(NamedTuple):
    speeds: np.ndarray  # steps a second, in each round
    in_buffer: float  # the share of the time
    in_envs: float  # seconds a step
    peak_bytes: int
    device_bytes: int | None


def race(course: Course, contestants: dict[str, Contestant], rounds: int) -> dict[str, Timing]:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        running = {}
        for name, contestant in contestants.items():
            job = course._asdict() | {"flags": course.flags | contestant.flags, "sb3": contestant.sb3, "rounds": rounds}
            job["without"] = contestant.without
            running[name] = subprocess.Popen(
                [sys.executable, "-m", "benchmark._contestant", json.dumps(job)],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": os.pathsep.join((str(contestant.tree), str(ROOT)))},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(running[name])
            stack.callback(running[name].kill)
        for name, process in running.items():  # They all get ready at once, since nothing is timed yet.
            _listen(name, process)
        timings: dict[str, Timing] = {}
        while len(timings) < len(running):
            for name, process in running.items():
                if name not in timings:
                    print(file=process.stdin, flush=True)
                    if result := _listen(name, process):
                        timings[name] = Timing(np.array(result.pop("speeds")), **result)
                        process.wait()  # Python takes a second to shut torch down, which would slow the next turn.
    return {name: timings[name] for name in contestants}


def _listen(name: str, process: Any) -> dict[str, Any] | None:
    """Wait until a run ends its turn. It then gives its result if it has finished."""
    line = process.stdout.readline()
    if not line:
        raise UserError(f"the run of {name} failed")
    return json.loads(line)


def ratio(timing: Timing, peer: Timing) -> str:
    """The median over the rounds, and their range."""
    ratios = timing.speeds / peer.speeds
    return f"{np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"
