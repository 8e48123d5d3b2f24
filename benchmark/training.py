"""Steady-state steps a second and peak memory of the real scripts, beside SB3 with the same hyperparameters.

python -m benchmark.training
python -m benchmark.training --algorithms dqn --release d3fa99d
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from benchmark._common import check_out, hardware, table
from benchmark._race import Contestant, Course, race, ratio
from rl_utils import cli, flags
from rl_utils._display.terminal import short_errors
from rl_utils.flags.hints import check_values, flag_name

# Epsilon is where 90% of a DQN run has it.
_DQN_FLAGS = {"buffer_size": 100_000, "learning_starts": 1000, "start_e": 0.01}
_SAC_FLAGS = {"preset": "sac", "env_id": "Hopper-v5", "learning_starts": 1000}
_CAMERA_FLAGS = {"preset": "cpu", "env_id": "metaworld/drawer-open-cameras-v3"}
COURSES = {
    "dqn": Course("dqn_atari_compressed", _DQN_FLAGS, warm_up=1040, round=400, turn=40),
    "ppo": Course("ppo_atari_compressed", {}, warm_up=1024, round=1024, turn=256),
    "ddpg": Course("ddpg_continuous", {"learning_starts": 2000}, warm_up=2100, round=1000, turn=100),
    "rainbow": Course("rainbow_atari_compressed", {"learning_starts": 1000}, warm_up=1040, round=120, turn=120),
    "atari100k": Course("rainbow_atari_compressed", {"preset": "atari100k"}, warm_up=1620, round=100, turn=100),
    "drqv2": Course("drqv2_continuous_compressed", {"preset": "cpu"}, warm_up=1020, round=100, turn=100),
    "sac": Course("rlpd_continuous_compressed", _SAC_FLAGS, warm_up=1100, round=300, turn=100),
    "cameras": Course("rlpd_continuous_compressed", _CAMERA_FLAGS, warm_up=520, round=40, turn=20),
    "log": Course("dqn_atari_compressed", _DQN_FLAGS, warm_up=1040, round=400, turn=40),
}
# These have no peer in SB3. Each runs beside itself with other flags.
_VARIANTS: dict[str, dict[str, Any]] = {
    "rainbow": {"compression": "zstd-3"},
    "atari100k": {"compression": "zstd-3"},
    "cameras": {"compression": "none"},
    "drqv2": {"compression": "none"},
    "log": {"log_dataset": "log"},
}

_Algorithm = Literal["dqn", "ppo", "ddpg", "sac", "rainbow", "atari100k", "drqv2", "cameras", "log"]


@dataclass
class _Args:
    """Training speed and memory beside Stable-Baselines3. Each run has a process of its own, and they take turns."""

    algorithms: tuple[_Algorithm, ...] = ("dqn", "ppo", "ddpg", "sac")
    """which to measure; drqv2 and cameras, which is RLPD, use their CPU presets, and log is DQN's --log-dataset"""
    rounds: flags.Length = 5
    """stretches of each run that are timed; the table has the medians"""
    release: str | None = None
    """also time this git commit of the project"""
    device: str = "cpu"
    """a torch device"""


def _rows(algorithm: str, args: _Args, release: Path | None) -> list[list[str]]:
    device = {"device": args.device}
    contestants = {"ours": Contestant(device)}
    if algorithm not in _VARIANTS:
        contestants |= {str(args.release): Contestant(device, tree=release)} if release and algorithm != "sac" else {}
        contestants["SB3"] = Contestant(device, sb3=True)
    else:
        ((flag, value),) = _VARIANTS[algorithm].items()
        contestants[f"{flag_name(flag)} {value}"] = Contestant(device | {flag: value})
    timings, rows = race(COURSES[algorithm], contestants, args.rounds), []
    peer = list(timings)[-1]
    for name, timing in timings.items():
        speed = [f"{np.median(timing.speeds):.0f}", ratio(timing, timings[peer]) if name != peer else ""]
        shares = ["" if name == "SB3" else f"{timing.in_buffer:.1%}", f"{timing.in_envs * 1e6:,.0f}"]
        rows.append([algorithm.upper(), name, *speed, *shares, f"{timing.peak_bytes / 1e6:,.0f}"])
    return rows


def _main(args: _Args) -> None:
    check_values(args)
    with tempfile.TemporaryDirectory() as folder:
        release = check_out(args.release, Path(folder)) if args.release else None
        rows = [row for algorithm in args.algorithms for row in _rows(algorithm, args, release)]
    header = [
        "Script",
        "Run",
        "Steps/s",
        "Against its last row (range)",
        "Time in the buffer",
        "Envs, µs a step",
        "Peak MB",
    ]
    print(f"{args.device}: {hardware()}\n\n{table(header, rows)}")


if __name__ == "__main__":
    with short_errors():
        _main(cli.parse(_Args))
