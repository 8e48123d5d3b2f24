"""The store past the usual sizes: thousands of envs, a few rows of a large tensor, and images less their own mean.

python -m benchmark.scale
"""

import io
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
import torch

from benchmark._common import hardware, table
from benchmark._recording import record
from rl_utils import cli
from rl_utils._display.terminal import short_errors
from rl_utils.compressed_array import CompressedArray, CompressedTensor

_LAPS = 4
_STEPS_APART = 3  # Each env plays the recording from a start of its own, this far after the env before.


@dataclass
class _Args:
    """Each table is on MsPacman's images."""

    envs: tuple[int, ...] = (64, 512, 4096)
    """the numbers of envs that write to a ring"""
    rows: int = 16
    """the steps of each env that the ring holds"""
    tensor_rows: int = 10_000
    """the stacks in the tensor of which two rows are read or written"""
    steps: int = 64
    """the length of the rollout of 16 envs whose images are floats"""


def _ring(envs: int, rows: int) -> list[str]:
    recording = record("MsPacmanNoFrameskip-v4", _STEPS_APART * envs + _LAPS * rows)
    observations = CompressedArray((rows, envs, 4, 84, 84), codec="zstd-3")
    next_observations = CompressedArray(observations.shape, share=observations)
    starts, each_env = _STEPS_APART * np.arange(envs), np.arange(envs)
    sizes, seconds = [], 0.0
    for step in range(_LAPS * rows):
        for column, array in enumerate((observations, next_observations)):
            stacks = recording.frames[recording.stacks[starts + step, column, 0]]
            # Its number in a corner keeps an env from finding its frames in the past of the env ahead.
            stacks[:, :, -1, 0], stacks[:, :, -1, 1] = each_env[:, None] % 256, each_env[:, None] // 256
            began = time.process_time()
            array[step % rows] = stacks
            seconds += (time.process_time() - began) * (step >= (_LAPS - 1) * rows)
        if step % rows == rows - 1:
            sizes.append((observations.nbytes + next_observations.nbytes) / (rows * envs))
    if not np.array_equal(next_observations[-1], stacks):
        raise AssertionError("the ring's last row differs")
    first, most = sizes[0], max(sizes[1:])
    return [f"{envs:,}", f"{first:,.0f}", f"{most:,.0f}", f"{most / first:.2f}", f"{seconds / (rows * envs) * 1e6:.0f}"]


def _peak_bytes(work: Callable[[], Any]) -> int:
    """Of NumPy's arrays, which is what decoding makes."""
    work()  # Numba loads its kernels.
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def _row_operations(count: int) -> str:
    recording = record("MsPacmanNoFrameskip-v4", count)
    x = CompressedTensor((count, 4, 84, 84), torch.uint8)
    for row in range(count):
        x.array[row] = recording.step(row)[0][0]
    rows = torch.tensor([2, 7])
    values = x[rows]
    wide = rows.view(2, 1, 1, 1).expand(values.shape)
    operations = {
        "index_copy_": lambda: x.index_copy_(0, rows, values),
        "index_fill_": lambda: x.index_fill_(0, rows, 1),
        "scatter_": lambda: x.scatter_(0, wide, values),
        "gather": lambda: x.gather(0, wide),
        "unfold(0, 4, 1)[rows]": lambda: x.unfold(0, 4, 1)[rows],
        "torch.save(x[2:4].clone())": lambda: torch.save(x[2:4].clone(), io.BytesIO()),
    }
    lines = [[f"`{name}`", f"{_peak_bytes(work) / 1e6:.2f}"] for name, work in operations.items()]
    return table([f"Two rows of {x.nbytes / 1e6:,.0f} MB", "Peak MB"], lines)


def _floats(steps: int, envs: int = 16) -> str:
    gym.register_envs(ale_py)
    env = gym.wrappers.ResizeObservation(gym.make("ALE/MsPacman-v5"), (64, 64))
    env.reset(seed=0)
    env.action_space.seed(0)
    frames = []
    for _ in range(steps * envs):
        frame, _, terminated, _, _ = env.step(env.action_space.sample())
        frames.append(frame)
        if terminated:
            env.reset()
    images = torch.from_numpy(np.array(frames)).view(envs, steps, 64, 64, 3).transpose(0, 1)
    scaled = images / 255
    rollouts = {
        "uint8": images,
        "x / 255 - 0.5": scaled - 0.5,
        "x / 255, less each channel's mean": scaled - scaled.mean(dim=(2, 3), keepdim=True),
        "x / 255, less one mean for all channels": scaled - scaled.mean(dim=(2, 3, 4), keepdim=True),
    }
    sizes = {}
    for name, rollout in rollouts.items():
        storage = CompressedTensor(rollout.shape, rollout.dtype)
        for step in range(steps):
            storage[step] = rollout[step]
        if not torch.equal(storage, rollout):
            raise AssertionError(f"the images as {name} differ")
        sizes[name] = storage.array.nbytes / (steps * envs)
    lines = [[name, f"{size:,.0f}", f"{size / sizes['uint8']:.2f}"] for name, size in sizes.items()]
    return table(["Images of 64x64x3", "Bytes an image", "Against uint8"], lines)


def _main(args: _Args) -> None:
    print(f"{hardware()}\n")
    header = ["Envs", "Bytes a transition, lap 1", f"The most after laps 2 to {_LAPS}", "Ratio", "µs to add one"]
    print(table(header, [_ring(envs, args.rows) for envs in args.envs]))
    print(_row_operations(args.tensor_rows))
    print(_floats(args.steps))


if __name__ == "__main__":
    with short_errors():
        _main(cli.parse(_Args))
