"""Replay buffers side by side: resident memory, and the time to add and to sample.

python -m benchmark.buffers
python -m benchmark.buffers --games Pong Enduro --scaling-size 0
"""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cpprb
import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from sb3_extra_buffers.compressed import CompressedReplayBuffer as ExtraBuffer
from stable_baselines3.common.buffers import ReplayBuffer

from benchmark._common import hardware, in_new_process, peak_growth, resident, settled_resident, table, time_sampling
from benchmark._recording import Recording, record
from cleanrl_compressed import dqn_atari_compressed as dqn
from cleanrl_compressed import rainbow_atari_compressed as rainbow
from rl_utils import cli
from rl_utils._display.terminal import short_errors
from rl_utils.compressed_array import CompressedArray
from rl_utils.hardware.machine import keep_freed_memory

_BATCH = 32
_CLIPS, _TILES, _ON_ARRAYS, _PEER = "ours, zstd-3", "ours, tiles", "SB3 on CompressedArray", "sb3-extra-buffers"
_RECIPE = "the same, without its copy"
_PEER_STEPS = 10_000  # It takes 70 kB for each.
_LAPS = 10
_STILL = ("MsPacman", "Pong", "Breakout", "SpaceInvaders", "Seaquest")
_SCROLLING_OR_FLASHING = ("BeamRider", "Enduro", "Riverraid", "Zaxxon", "UpNDown", "YarsRevenge")


@dataclass
class _Args:
    """Replay buffers side by side, on fresh 84x84x4 frames from a random policy and batches of 32."""

    games: tuple[str, ...] = _STILL + _SCROLLING_OR_FLASHING
    """the first one also gets the detailed table, the plot, the laps and the scaling test"""
    steps: int = 50_000
    """transitions of each game; the detailed table has twice as many, and the laps four times"""
    scaling_size: int = 1_000_000
    """compare a buffer of this size with one a tenth of it; 0 skips that"""
    tables: tuple[Literal["detail", "games", "laps", "scaling"], ...] = ("detail", "games", "laps", "scaling")
    """which to measure"""
    plot: Path | None = None
    """where to draw memory against speed"""


class _OnCompressedArrays(ReplayBuffer):
    """SB3's buffer with its two arrays replaced, and no other change."""

    def __init__(self, size: int, observation_space: Any, action_space: Any) -> None:
        super().__init__(size, gym.spaces.Box(0, 1), action_space, "cpu")
        self.observation_space = observation_space
        first = CompressedArray((size, 1, *observation_space.shape), np.uint8)
        vars(self).update(observations=first, next_observations=CompressedArray(first.shape, np.uint8, share=first))

    @property
    def nbytes(self) -> int:
        return sum(getattr(value, "nbytes", 0) for value in vars(self).values())


class _Recipe(_OnCompressedArrays):
    """The manual's recipe, which also spares SB3's second copy of a batch."""

    def to_torch(self, array: np.ndarray, copy: bool = True) -> torch.Tensor:
        return super().to_torch(array, copy=False)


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


def _makers(spaces: tuple[Any, Any]) -> dict[str, Callable[[int], Any]]:
    def ours(script: Any, compression: str, size: int) -> Any:
        return script.CompressedReplayBuffer(size, *spaces, "cpu", compression=compression, seed=0)

    return {  # sb3-extra-buffers comes last: it leaves gaps in the heap that would be charged to the next
        **{f"ours, {name}": partial(ours, dqn, name) for name in ("tiles", "delta", "lz4-block", "zstd-3", "zstd3")},
        **{f"Rainbow's, {name}": partial(ours, rainbow, name) for name in ("tiles", "zstd-3")},
        _ON_ARRAYS: lambda size: _OnCompressedArrays(size, *spaces),
        _RECIPE: lambda size: _Recipe(size, *spaces),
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
    """Compile and import before anything is measured. The ring wraps, so that frames are freed too."""
    warnings.filterwarnings("ignore", module="s(table_baselines|b3_extra_buffers)3?")
    buffer = make(20)
    _fill(buffer, recording, 0, min(len(recording), 200))
    buffer.sample(_BATCH)


def _record(game: str, steps: int) -> Recording:
    return record(f"{game}NoFrameskip-v4", steps)


def _compare(game: str, steps: int, names: tuple[str, ...]) -> dict[str, _Result]:
    recording, buffers, filled = _record(game, steps), {}, {}
    for name in names:
        make = _makers(recording.spaces)[name]
        size = min(steps, _PEER_STEPS) if name == _PEER else steps
        _warm_up(make, recording)
        before = settled_resident()
        buffers[name] = make(size)
        add = _fill(buffers[name], recording, 0, size)
        held, reported = resident() - before, _reported_bytes(buffers[name])
        filled[name] = held / size, reported and reported / size, add
    keep_freed_memory()  # A training run does. Otherwise every contestant's time depends on page faults.
    return {name: _Result(*filled[name], sample) for name, sample in time_sampling(buffers, _BATCH).items()}


def _detail(args: _Args) -> str:
    ours = (_TILES, "ours, delta", "ours, lz4-block", _CLIPS, "ours, zstd3")
    names = (*ours, _ON_ARRAYS, _RECIPE, "SB3", "cpprb", _PEER)
    results = in_new_process(_compare, args.games[0], 2 * args.steps, names)
    if args.plot:
        _plot(args.games[0], results, args.plot)
    rows = []
    for name, result in results.items():
        numbers = [f"{value:,.0f}" if value else "" for value in result]
        rows.append([name, *numbers, f"{results['SB3'].sample / result.sample:.2f}"])
    header = ["Buffer", "Resident B", "Reported B", "Add µs", "Sample µs", "Sampling speed, SB3 = 1"]
    return f"{args.games[0]}, for each of {2 * args.steps:,} transitions:\n\n{table(header, rows)}"


def _games(args: _Args) -> str:
    rows = []
    for game in args.games:
        results = in_new_process(_compare, game, args.steps, (_TILES, _CLIPS, "SB3", "cpprb", _PEER))
        sizes = results[_CLIPS].resident, results[_TILES].resident, results[_PEER].reported
        speeds = (results["SB3"].sample / results[name].sample for name in (_CLIPS, _TILES, "cpprb", _PEER))
        rows.append([game, *(f"{size:,.0f}" for size in sizes), *(f"{speed:.2f}" for speed in speeds)])
    header = ["Game", "Clips B", "Tiles B", "Peer's payload B", "Clips' speed", "Tiles'", "cpprb's", "Peer's"]
    return f"{args.steps:,} transitions; clips and {_PEER} at zstd-3; SB3 samples at speed 1:\n\n{table(header, rows)}"


def _laps(args: _Args) -> str:
    """Memory is measured with each buffer alone, and time with all of them taking turns."""
    capacity = 4 * args.steps // _LAPS
    recording, turn = _record(args.games[0], _LAPS * capacity), min(capacity, 500)
    makers = {name: _makers(recording.spaces)[name] for name in (_TILES, _CLIPS, "SB3")}
    rows = []
    for name, make in makers.items():
        _warm_up(make, recording)
        before, buffer, sizes = settled_resident(), make(capacity), []
        for lap in range(_LAPS if name != "SB3" else 0):
            _fill(buffer, recording, lap * capacity, (lap + 1) * capacity)
            sizes.append(f"{(resident() - before) / capacity:,.0f}")
        rows += [[f"{name}: resident B", *sizes]] if sizes else []
        del buffer
    buffers = {name: make(capacity) for name, make in makers.items()}
    times: dict[str, list[list[float]]] = {name: [[] for _ in range(_LAPS)] for name in buffers}
    for start in range(0, len(recording) - turn + 1, turn):
        for name, buffer in buffers.items():
            times[name][start // capacity].append(_fill(buffer, recording, start, start + turn))
    rows += [[f"{name}: add µs", *(f"{np.mean(lap):.0f}" for lap in laps)] for name, laps in times.items()]
    return f"A ring of {capacity:,}:\n\n{table(['Lap', *map(str, range(1, _LAPS + 1))], rows)}"


def _scaling(args: _Args) -> str:
    recording, buffers, rows = _record(args.games[0], args.scaling_size), {}, {}
    for name in (_TILES, _CLIPS, "Rainbow's, tiles", "Rainbow's, zstd-3"):
        make = _makers(recording.spaces)[name]
        _warm_up(make, recording)
        for size in (len(recording) // 10, len(recording))[name.startswith("Rainbow") :]:
            before = settled_resident()
            buffer = buffers[f"{name} {size}"] = make(size)
            _fill(buffer, recording, 0, size)
            held = resident() - before
            with peak_growth() as peak:
                snapshot = buffer.state_dict()
            del snapshot
            rows[f"{name} {size}"] = [name, f"{size:,}", *(f"{n / size:.0f}" for n in (held, buffer.nbytes, peak[0]))]
    for key, sample in time_sampling(buffers, _BATCH).items():
        rows[key].append(f"{sample:.0f}")
    header = ["Buffer", "Transitions", "Resident B", "`nbytes` B", "`state_dict` adds B", "Sample µs"]
    return table(header, rows.values())


def _plot(game: str, results: dict[str, _Result], path: Path) -> None:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    peer = results[_PEER]
    points = {name: (max(result.resident, 1) / 1000, result.sample) for name, result in results.items()}
    points["sb3-extra-buffers, payload alone"] = (peer.reported or 1) / 1000, peer.sample
    del points[_RECIPE]
    for name, point in points.items():
        ours = name.startswith("ours") or name == _ON_ARRAYS
        axes.scatter(*point, s=50, color="tab:green" if ours else "tab:gray")
        on_the_left = not ours or name in (_CLIPS, "ours, zstd3", "ours, delta", "ours, lz4-block")
        offset, align = ((-8, -3), "right") if on_the_left else ((8, -3), "left")
        axes.annotate(name, point, offset, textcoords="offset points", ha=align, fontsize=9)
    axes.set(xscale="log", xlabel="resident kB for a transition", ylabel="µs to sample 32")
    axes.set_xlim(left=0.03)
    axes.set_ylim(0, 1.1 * max(result.sample for result in results.values()))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_title(f"Replay buffers on {game}: lower left is better")
    figure.savefig(path, dpi=110)


def _main(args: _Args) -> None:
    print(hardware() + "\n")
    if "scaling" in args.tables and args.scaling_size:
        _record(args.games[0], args.scaling_size)  # The shorter recordings of this game are its beginning.
    for name, measure in (("detail", _detail), ("games", _games)):
        if name in args.tables:
            print(measure(args), flush=True)
    for name, measure in (("laps", _laps), ("scaling", _scaling)):
        if name in args.tables and (name == "laps" or args.scaling_size):
            print(in_new_process(measure, args), flush=True)


if __name__ == "__main__":
    with short_errors():
        _main(cli.parse(_Args))
