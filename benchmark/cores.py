"""How stepping many envs, and writing their images, scale with the number of cores.

python -m benchmark.cores
python -m benchmark.cores
"""

import importlib
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from benchmark._common import check_out, hardware, table
from benchmark._scenes import robot_steps
from cleanrl_compressed.dqn_atari_compressed import make_env
from rl_utils import cli, compressed_array, flags
from rl_utils._display.terminal import short_errors
from rl_utils.envs import Envs
from rl_utils.flags.hints import check_values
from rl_utils.hardware import machine


@dataclass
class _Args:
    """Envs and writes on 1, 2, 4, ... cores, up to those that this process may use."""

    num_envs: tuple[flags.EnvCount, ...] = (8, 64)
    """how many envs step together; the last number also write together"""
    rounds: flags.Length = 15
    """turns that each contestant gets; the tables have the medians"""
    env_steps: flags.PositiveInt = 640
    """steps in a turn, over all envs"""
    release: str | None = None
    """also time the array of this git commit of the project"""


def _core_counts() -> list[int]:
    most = machine.usable_cores()
    return sorted({most, *(2**power for power in range(most.bit_length()))})


def _in_turns(contestants: dict[Any, Callable[[int], Any]], rounds: int) -> dict[Any, np.ndarray]:
    """The seconds of each round. One more goes before those, and is not counted."""
    seconds: dict[Any, list[float]] = {name: [] for name in contestants}
    for number in range(1 + rounds):
        for name, work in contestants.items():
            began = time.perf_counter()
            work(number)
            seconds[name].append(time.perf_counter() - began)
    return {name: np.array(times[1:]) for name, times in seconds.items()}


def _env_rows(maker: Any, env_id: str, num_envs: int, args: _Args) -> list[list[Any]]:
    turn = max(args.env_steps // num_envs, 1)

    def play(envs: Envs, _: int) -> None:
        for _ in range(turn):
            envs.step(envs.action_space.sample())

    with ExitStack() as stack:
        contestants: dict[int, Callable[[int], None]] = {}
        for cores in _core_counts():
            machine.share_of_cores = cores  # The envs then decide by themselves, as under a run's default flags.
            contestants[cores] = partial(play, stack.enter_context(closing(Envs(maker, env_id, num_envs, seed=1))))
        seconds = _in_turns(contestants, args.rounds)
    speeds = {cores: turn * num_envs / times for cores, times in seconds.items()}
    return [
        [env_id, num_envs, cores, f"{np.median(speed):,.0f}", f"{np.median(speed / speeds[1]):.2f}x"]
        for cores, speed in speeds.items()
    ]


def _write_rows(camera: str, args: _Args, release: Any) -> list[list[Any]]:
    num_envs, steps = args.num_envs[-1], 1 + args.rounds
    images = robot_steps("expert", num_envs * steps)[camera]  # Each env plays its own stretch, so none repeats.
    images = np.ascontiguousarray(images.reshape(num_envs, steps, *images.shape[1:]).swapaxes(0, 1))
    arrays: dict[Any, Any] = {("plain", 1): np.ones_like(images)}
    arrays |= {(args.release, 1): release.CompressedArray(images.shape)} if release else {}
    arrays |= {("ours", cores): compressed_array.CompressedArray(images.shape) for cores in _core_counts()}

    def write(name: tuple[str, int], step: int) -> None:
        compressed_array.set_num_threads(name[1])
        arrays[name][step] = images[step]

    seconds = _in_turns({name: partial(write, name) for name in arrays}, args.rounds)
    peer = seconds[args.release or "ours", 1]
    return [
        [
            camera,
            *name,
            f"{1000 * np.median(times):.2f}",
            f"{np.median(peer / times):.2f}x",
            f"{arrays[name].nbytes / (num_envs * steps):,.0f}",
        ]
        for name, times in seconds.items()
    ]


def _main(args: _Args) -> None:
    check_values(args)
    machine.keep_freed_memory()
    rows = []
    for env_id, maker in (("MsPacmanNoFrameskip-v4", make_env), ("CartPole-v1", gym.make)):
        for num_envs in args.num_envs:
            rows += _env_rows(maker, env_id, num_envs, args)
    print(f"{hardware()}\n\n{table(['Env', 'Envs', 'Cores', 'Steps/s', 'Against one process'], rows)}")
    with tempfile.TemporaryDirectory() as folder:
        release = None
        if args.release:  # The array's folder stands alone, so it can be imported under another name.
            check_out(args.release, Path(folder)).joinpath("rl_utils/compressed_array").rename(Path(folder, "released"))
            sys.path.append(folder)
            release = importlib.import_module("released")
        rows = [row for camera in ("front", "wrist") for row in _write_rows(camera, args, release)]
    against = f"Against {args.release or 'one core'}"
    print(table(["Camera", "Array", "Cores", f"ms for {args.num_envs[-1]} images", against, "Bytes each"], rows))


if __name__ == "__main__":
    with short_errors():
        _main(cli.parse(_Args))
