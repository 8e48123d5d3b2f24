"""Replay buffers side by side: resident memory, and the time to add and to sample.

python -m benchmark.buffers
python -m benchmark.buffers --games Pong Enduro --scaling-size 0
"""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cpprb
import numpy as np
import torch
from matplotlib.figure import Figure
from sb3_extra_buffers.compressed import CompressedReplayBuffer as ExtraBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from tqdm import tqdm

from benchmark._common import (
    Recording,
    hardware,
    in_new_process,
    record,
    resident,
    settled_resident,
    table,
    time_sampling,
)
from cleanrl_compressed.dqn_atari_compressed import CompressedReplayBuffer
from rl_utils import cli
from rl_utils._terminal import short_errors

_BATCH = 32
_OURS, _PEER = "ours, zstd-3", "sb3-extra-buffers, zstd-3"
_STILL = ("MsPacman", "Pong", "Breakout", "SpaceInvaders", "Seaquest")
_SCROLLING_OR_FLASHING = ("BeamRider", "Enduro", "Riverraid", "Zaxxon", "UpNDown", "YarsRevenge")


@dataclass
class _Args:
    """Replay buffers side by side, on 84x84x4 frames from a random policy and batches of 32."""

    games: tuple[str, ...] = _STILL + _SCROLLING_OR_FLASHING
    """the first one also gets the detailed table, the plot and the scaling test"""
    steps: int = 10_000
    """transitions of each game; our buffers are given them ten times over"""
    scaling_size: int = 1_000_000
    """compare a buffer of this size with one a tenth of it; 0 skips that"""
    plot: Path | None = None
    """where to draw memory against speed"""


class _Cpprb:
    """cpprb with its frames shared between stacks, behind SB3's interface. It needs channels last."""

    def __init__(self, size: int) -> None:
        fields = {"obs": {"shape": (84, 84, 4), "dtype": np.uint8}, "act": {"dtype": np.int64}, "rew": {}, "done": {}}
        self._buffer = cpprb.ReplayBuffer(size, fields, next_of="obs", stack_compress="obs")

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, _: Any) -> None:
        obs, next_obs = np.moveaxis(obs, 1, 3), np.moveaxis(next_obs, 1, 3)
        self._buffer.add(obs=obs, next_obs=next_obs, act=action, rew=reward, done=done)
        if done[0]:
            self._buffer.on_episode_end()

    def sample(self, batch_size: int) -> list[torch.Tensor]:
        return [torch.from_numpy(field) for field in self._buffer.sample(batch_size).values()]


class _Result(NamedTuple):
    resident: float  # bytes a transition
    reported: float | None  # the same, as the buffer counts them
    add: float  # microseconds
    sample: float


def _makers(spaces: tuple[Any, Any], our_methods: tuple[str, ...] = ("zstd-3",)) -> dict[str, Callable[[int], Any]]:
    def ours(compression: str) -> Callable[[int], Any]:
        return lambda size: CompressedReplayBuffer(size, *spaces, "cpu", compression=compression, seed=0)

    return {  # sb3-extra-buffers comes last: it leaves gaps in the heap that would be charged to the next
        **{f"ours, {name}": ours(name) for name in our_methods},
        "SB3": lambda size: ReplayBuffer(size, *spaces, "cpu"),
        "cpprb": _Cpprb,
        _PEER: lambda size: ExtraBuffer(size, *spaces, "cpu", compression_method="zstd-3"),
    }


def _fill(buffer: Any, recording: Recording, start: int, stop: int) -> float:
    """Microseconds an add."""
    seconds = 0.0
    for index in range(start, stop):
        step = recording.step(index)
        began = time.perf_counter()
        buffer.add(*step)
        seconds += time.perf_counter() - began
    return seconds / (stop - start) * 1e6


def _reported_bytes(buffer: Any) -> int | None:
    if isinstance(buffer, ExtraBuffer):  # its payload alone: the best case for it
        return sum(len(blob) for column in (buffer.observations, buffer.next_observations) for blob in column.flat)
    return getattr(buffer, "nbytes", None)


def _warm_up(make: Callable[[int], Any], recording: Recording) -> None:
    """Compile and import before anything is measured."""
    buffer = make(100)
    _fill(buffer, recording, 0, 100)
    buffer.sample(_BATCH)


def _compare(recording: Recording, our_methods: tuple[str, ...]) -> dict[str, _Result]:
    buffers, partial = {}, {}
    for name, make in _makers(recording.spaces, our_methods).items():
        # At the recording's length ours would fit in the processor's cache, and hide in the heap's free gaps.
        size = len(recording) * (10 if name.startswith("ours") else 1)
        _warm_up(make, recording)
        before = settled_resident()
        buffers[name] = make(size)
        add = _fill(buffers[name], recording, 0, size)
        held, reported = resident() - before, _reported_bytes(buffers[name])
        partial[name] = held / size, reported and reported / size, add
    return {name: _Result(*partial[name], sample) for name, sample in time_sampling(buffers, _BATCH).items()}


def _detail_table(results: dict[str, _Result]) -> str:
    header = ["Buffer", "Resident B", "Reported B", "Add µs", "Sample µs", "Sampling speed, SB3 = 1"]
    rows = []
    for name, result in results.items():
        numbers = [f"{value:,.0f}" if value else "" for value in result]
        rows.append([name, *numbers, f"{results['SB3'].sample / result.sample:.2f}"])
    return table(header, rows)


def _games_table(games: dict[str, dict[str, _Result]]) -> str:
    header = ["Game", "Ours, resident B", "Peer, payload B", "Smaller", "Samples faster", "Adds faster"]
    rows = []
    for game, results in games.items():
        ours, peer = results[_OURS], results[_PEER]
        ratios = (peer.reported or 0) / max(ours.resident, 1), peer.sample / ours.sample, peer.add / ours.add
        others = (f"{results[name].sample / ours.sample:.2f}x" for name in ("SB3", "cpprb"))
        rows.append([game, f"{ours.resident:,.0f}", f"{peer.reported:,.0f}", *(f"{r:.1f}x" for r in ratios), *others])
    return table([*header, "Sampling against SB3", "against cpprb"], rows)


def _scaling(recording: Recording, size: int) -> str:
    make, buffers = _makers(recording.spaces)[_OURS], {}
    memory: dict[str, list[str]] = {}
    _warm_up(make, recording)
    for capacity, laps in ((size // 10, 5), (size, 1)):
        name, before = f"{capacity:,}", settled_resident()
        buffers[name], memory[name] = make(capacity), []
        for lap in range(laps):
            _fill(buffers[name], recording, lap * capacity, (lap + 1) * capacity)
            memory[name].append(f"{(resident() - before) / capacity:.0f}")
    rows = [
        [name, ", ".join(memory[name]), f"{buffers[name].nbytes / len(buffers[name]):.0f}", f"{sample:.0f}"]
        for name, sample in time_sampling(buffers, _BATCH).items()
    ]
    return table(["Transitions", "Resident B, after each lap", "`nbytes` B", "Sample µs"], rows)


def _plot(game: str, results: dict[str, _Result], path: Path) -> None:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    peer = results[_PEER]
    points = {name: (max(result.resident, 1) / 1000, result.sample) for name, result in results.items()}
    points["sb3-extra-buffers, payload alone"] = (peer.reported or 1) / 1000, peer.sample
    for name, point in points.items():
        ours = name.startswith("ours")
        axes.scatter(*point, s=50, color="tab:green" if ours else "tab:gray")
        height = {_OURS: 1, "ours, lz4-block": -6}.get(name, -3)  # these two lie close together
        offset, align = ((8, height), "left") if ours else ((-8, height), "right")
        axes.annotate(name, point, offset, textcoords="offset points", ha=align, fontsize=9)
    axes.set(xscale="log", xlabel="resident GB for a million transitions", ylabel="µs to sample 32")
    axes.set_ylim(0, 1.1 * max(result.sample for result in results.values()))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_title(f"Replay buffers on {game}: lower left is better")
    figure.savefig(path, dpi=110)


def _measure(game: str, args: _Args) -> dict[str, _Result]:
    warnings.filterwarnings("ignore", module="s(table_baselines|b3_extra_buffers)3?")
    recording = record(f"{game}NoFrameskip-v4", args.steps)
    return _compare(recording, ("delta", "lz4-block", "zstd-3", "zstd3") if game == args.games[0] else ("zstd-3",))


def _main(args: _Args) -> None:
    print(hardware() + "\n")
    games = {game: in_new_process(_measure, game, args) for game in tqdm(args.games, desc="games", disable=None)}
    print(f"{args.games[0]}, per transition:\n\n{_detail_table(games[args.games[0]])}")
    print(f"zstd-3 against sb3-extra-buffers' zstd-3:\n\n{_games_table(games)}")
    if args.plot:
        _plot(args.games[0], games[args.games[0]], args.plot)
    if args.scaling_size:
        print(_scaling(record(f"{args.games[0]}NoFrameskip-v4", args.steps), args.scaling_size))


if __name__ == "__main__":
    with short_errors():
        _main(cli.parse(_Args))
