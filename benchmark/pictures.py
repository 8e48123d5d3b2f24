"""Rendered scenes and cameras: memory and speed of CompressedArray, beside the ways in which people store them today.

python -m benchmark.pictures
python -m benchmark.pictures --kinds walker-walk --tables sizes --video my_robot.mp4
"""

import io
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np
import torch
import zstandard
from PIL import Image

from benchmark._common import hardware, in_new_process, resident, settled_resident, table, time_sampling
from benchmark._scenes import SIZE, render
from rl_utils import cli, compressed_array
from rl_utils._display.terminal import short_errors
from rl_utils.compressed_array import CompressedArray, read_together
from rl_utils.hardware import machine

_STACK, _N_STEP, _BATCH, _LAPS = 3, 3, 256, 10  # The first three are DrQ-v2's.
_WARM_UP_STEPS = 100  # On float depth, `auto` needs one of its kernels only after a few dozen frames.
_TASKS = ("cartpole-swingup", "cheetah-run", "walker-walk")
_OTHER_KINDS = ("sensor-noise", "depth-float32", "depth-uint16", "uniform-noise")


@dataclass
class _Args:
    """Fresh 84x84 frames of a random policy, stored as DrQ-v2's stacks of three and read 256 transitions at a time."""

    kinds: tuple[str, ...] = _TASKS + _OTHER_KINDS
    """any dm_control tasks; sensor noise and depth are of the last task given, which the laps also end on"""
    video: Path | None = None
    """also measure this video file, at 128x128"""
    steps: int = 5000
    """transitions of each kind; the table of growth goes up to ten times this"""
    tables: tuple[Literal["sizes", "layouts", "growth", "laps"], ...] = ("sizes", "layouts", "growth", "laps")
    """which to measure"""

    @property
    def tasks(self) -> list[str]:
        return [kind for kind in self.kinds if kind not in _OTHER_KINDS] or list(_TASKS)


def _frames(kind: str, args: _Args) -> np.ndarray:
    """(count, height, width, channels)"""
    count, rng = args.steps + _STACK, np.random.default_rng(0)
    if kind == "video":
        video = cv2.VideoCapture(str(args.video))
        images = (image for _, image in (video.read() for _ in range(count)) if image is not None)
        return np.stack([cv2.resize(image, (128, 128), interpolation=cv2.INTER_AREA) for image in images])
    if kind == "uniform-noise":
        return rng.integers(256, size=(count, SIZE, SIZE, 3), dtype=np.uint8)
    if kind == "sensor-noise":
        return np.stack([_with_sensor_noise(frame, rng) for frame in render(args.tasks[-1], count)])
    if kind.startswith("depth-"):
        metres = render(args.tasks[-1], count, depth=True)
        return metres if kind == "depth-float32" else np.minimum(1000 * metres, 65535).astype(np.uint16)
    return render(kind, count)


def _with_sensor_noise(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.rint(frame + rng.normal(size=frame.shape)).clip(0, 255).astype(np.uint8)


def _stack(frames: np.ndarray, channels_last: bool) -> np.ndarray:
    """(9, 84, 84) from three colour frames, or (84, 84, 9)."""
    stack = np.concatenate(frames, axis=-1)
    return stack if channels_last else np.ascontiguousarray(np.moveaxis(stack, -1, 0))


class _Contestant:
    def __init__(self, size: int) -> None:
        self.size, self._rng = size, np.random.default_rng(0)

    def stacks(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A step's obs and next_obs from its four frames, in the layout that this contestant takes. It is not timed."""
        return frames[:-1], frames[1:]

    def add(self, row: int, obs: np.ndarray, next_obs: np.ndarray) -> None:
        raise NotImplementedError

    def held(self, resident_bytes: int) -> int:
        return resident_bytes

    def read(self, rows: np.ndarray) -> Any:
        """The stacks at these rows, and those _N_STEP steps later."""
        raise NotImplementedError

    def sample(self, batch_size: int) -> Any:
        return self.read(self._rng.integers(self.size - _N_STEP, size=batch_size))


class _Arrays(_Contestant):
    def __init__(self, size: int, example: np.ndarray, codec: Any = "auto", channels_last: bool = False) -> None:
        super().__init__(size)
        self.channels_last, self.threads = channels_last, 1
        self.obs = CompressedArray((size, *_stack(example, channels_last).shape), example.dtype, codec=codec)
        self.next_obs = CompressedArray(self.obs.shape, example.dtype, share=self.obs)

    def add(self, row: int, obs: np.ndarray, next_obs: np.ndarray) -> None:
        self.obs[row], self.next_obs[row] = obs, next_obs

    def stacks(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _stack(frames[:-1], self.channels_last), _stack(frames[1:], self.channels_last)

    def read(self, rows: np.ndarray) -> Any:
        compressed_array.set_num_threads(self.threads)
        return read_together((self.obs, rows), (self.next_obs, rows + _N_STEP - 1))


class _RawRing(_Contestant):
    def __init__(self, size: int, example: np.ndarray) -> None:
        super().__init__(size)
        self._frames = np.zeros((size + _STACK, *example.shape[1:]), example.dtype)

    def add(self, row: int, obs: np.ndarray, next_obs: np.ndarray) -> None:
        self._frames[row + _STACK] = next_obs[-1]

    def read(self, rows: np.ndarray) -> Any:
        return [self._frames[first[:, None] + np.arange(_STACK)] for first in (rows, rows + _N_STEP)]


class _EachFrame(_Contestant):
    """Each frame once, through a codec. This is its best case: only the codes count, and a read builds no stacks."""

    def __init__(self, size: int, encode: Callable[[np.ndarray], bytes], decode: Callable[[bytes], Any]) -> None:
        super().__init__(size)
        self._encode, self._decode = encode, decode
        self.blobs: list[bytes] = []

    def add(self, row: int, obs: np.ndarray, next_obs: np.ndarray) -> None:
        for frame in next_obs[-1:] if row else (obs[0], *next_obs):
            self.blobs.append(self._encode(frame))

    def held(self, resident_bytes: int) -> int:
        return sum(map(len, self.blobs))

    def read(self, rows: np.ndarray) -> Any:
        for number in np.unique(rows[:, None] + np.arange(_STACK + _N_STEP)).tolist():
            self._decode(self.blobs[number])


def _zstd(size: int, example: np.ndarray) -> _EachFrame:
    compressor = zstandard.ZstdCompressor(level=3)
    return _EachFrame(size, lambda frame: compressor.compress(frame.tobytes()), zstandard.ZstdDecompressor().decompress)


def _webp(size: int, example: np.ndarray) -> _EachFrame:
    def encode(frame: np.ndarray) -> bytes:
        Image.fromarray(frame).save(file := io.BytesIO(), "webp", lossless=True)
        return file.getvalue()

    return _EachFrame(size, encode, lambda blob: Image.open(io.BytesIO(blob)).load())


class _TorchRL(_Contestant):
    """Its CompressedListStorage, which compresses each item on its own. One stack a step is its best case."""

    def __init__(self, size: int, example: np.ndarray) -> None:
        from torchrl.data import CompressedListStorage

        super().__init__(size)
        self._storage = CompressedListStorage(size)

    def add(self, row: int, obs: np.ndarray, next_obs: np.ndarray) -> None:
        self._storage.set(row, torch.from_numpy(obs))

    def read(self, rows: np.ndarray) -> Any:
        return self._storage.get(rows.tolist()), self._storage.get((rows + _N_STEP).tolist())


_CONTESTANTS: dict[str, Callable[[int, np.ndarray], _Contestant]] = {
    "auto": _Arrays,
    "tiles": partial(_Arrays, codec="tiles"),
    "clips, zstd-3": partial(_Arrays, codec="zstd-3"),
    "zstd 3, each frame": _zstd,
    "WebP, each frame": _webp,
    "raw ring": _RawRing,
    "TorchRL": _TorchRL,
}
_SLOW_PEERS, _SLOW_PEER_STEPS = ("WebP, each frame", "TorchRL"), 1000  # They share nothing, so more would show no more.


def _fill(contestant: _Contestant, frames: np.ndarray) -> np.ndarray:
    """The seconds that each add took."""
    times = np.zeros(len(frames) - _STACK)
    for row in range(len(times)):
        obs, next_obs = contestant.stacks(frames[row : row + _STACK + 1])
        began = time.perf_counter()
        contestant.add(row, obs, next_obs)
        times[row] = time.perf_counter() - began
    return times


def _warmed_up(make: Callable[[int, np.ndarray], _Contestant], frames: np.ndarray) -> None:
    """Compile and import before anything is measured. The rows are written twice, so that frames are freed too."""
    rows = min(_WARM_UP_STEPS, len(frames) - _STACK)
    contestant = make(rows, frames[:_STACK])
    _fill(contestant, frames[: rows + _STACK])
    _fill(contestant, frames[-rows - _STACK :])
    contestant.sample(2)


def _compare(kind: str, args: _Args) -> list[list[str]]:
    frames, filled, cells = _frames(kind, args), {}, {}
    for name, make in _CONTESTANTS.items():
        if name.startswith("WebP") and frames.dtype != np.uint8:
            continue
        steps = min(len(frames) - _STACK, _SLOW_PEER_STEPS if name in _SLOW_PEERS else args.steps)
        _warmed_up(make, frames)
        before = settled_resident()
        filled[name] = make(steps, frames[:_STACK])
        adds = _fill(filled[name], frames[: steps + _STACK])
        cells[name] = [
            f"{filled[name].held(resident() - before) / steps:,.0f}",
            f"{1 / adds.mean():,.0f}",
            f"{1000 * adds.max():.0f}",
        ]

    ours: Any = filled["auto"]
    if not all(np.array_equal(ours.obs[row], _stack(frames[row : row + _STACK], False)) for row in range(ours.size)):
        raise AssertionError("the array did not give back what it was given")
    two_threads = filled["auto, two threads"] = _Arrays(1, frames[:_STACK])
    vars(two_threads).update(vars(ours), threads=2)
    machine.keep_freed_memory()  # A training run does so too.
    times = time_sampling(filled, _BATCH, rounds=9, batches=2)
    speeds = {
        name: [f"{micros / 1000:.1f}", f"{times['zstd 3, each frame'] / micros:.2f}"] for name, micros in times.items()
    }
    return [
        [kind, name, *cells.get(name, [""] * 3), *speeds[name]]
        for name in sorted(filled, key=lambda n: "auto" not in n)
    ]


def _sizes(args: _Args) -> str:
    kinds = (*args.kinds, *["video"] * (args.video is not None))
    rows = [row for kind in kinds for row in in_new_process(_compare, kind, args)]
    header = ["Images", "Stored as", "Resident B a frame", "Adds a second", "Longest add, ms", "Read 256, ms"]
    return table([*header, "Speed, zstd = 1"], rows)


def _layouts(args: _Args) -> str:
    frames, rows = _frames(args.tasks[0], args), []
    machine.keep_freed_memory()
    for codec in ("tiles", "residuals"):
        arrays = {str(last): _Arrays(args.steps, frames[:_STACK], codec, last) for last in (False, True)}
        for contestant in arrays.values():
            _fill(contestant, frames)
        first, last = time_sampling(arrays, _BATCH, rounds=9, batches=2).values()
        rows.append([f"{args.tasks[0]}, {codec}", f"{first / 1000:.1f}", f"{last / 1000:.1f}", f"{first / last:.2f}"])
    return table(["Read 256", "(9, 84, 84), ms", "(84, 84, 9), ms", "Speed of channels last"], rows)


def _fresh(frames: np.ndarray, start: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Rendering is slow, so a recording is used again with fresh sensor noise, which makes every frame a new one."""
    return np.stack([_with_sensor_noise(frames[step % len(frames)], rng) for step in range(start, start + count)])


def _growth(args: _Args) -> str:
    frames, rng, rows = _frames(args.tasks[-1], args), np.random.default_rng(0), []
    _warmed_up(_Arrays, _fresh(frames, 0, 2 * _WARM_UP_STEPS, rng))
    before, arrays = settled_resident(), _Arrays(_LAPS * args.steps, frames[:_STACK])
    whole = arrays.obs, arrays.next_obs
    for part in range(_LAPS):
        arrays.obs, arrays.next_obs = (array.lazy[part * args.steps :] for array in whole)
        adds = _fill(arrays, _fresh(frames, 0, args.steps + _STACK, rng))
        arrays.obs, arrays.next_obs = whole
        arrays.size = (part + 1) * args.steps
        size, (read,) = (settled_resident() - before) / arrays.size, time_sampling({"": arrays}, _BATCH, 3, 2).values()
        rows.append(
            [
                f"{arrays.size:,}",
                f"{size:,.0f}",
                f"{1 / adds.mean():,.0f}",
                f"{1000 * adds.max():.0f}",
                f"{read / 1000:.1f}",
            ]
        )
    header = ["Noisy frames", "Resident B a frame", "Adds a second", "Longest add, ms", "Read 256, ms"]
    return table(header, rows)


def _laps(args: _Args) -> str:
    """A ring whose scene changes from the first task to the last halfway."""
    capacity = 2 * args.steps // _LAPS
    scenes = [_frames(task, args) for task in (args.tasks[0], args.tasks[-1])]
    _warmed_up(_Arrays, scenes[0])
    before, ring, sizes, speeds = settled_resident(), _Arrays(capacity, scenes[0][:_STACK]), [], []
    for frames in scenes:
        for lap in range(_LAPS // 2):
            speeds.append(f"{1 / _fill(ring, frames[lap * capacity :][: capacity + _STACK]).mean():,.0f}")
            sizes.append(f"{(resident() - before) / capacity:,.0f}")
    header = [f"Lap of {capacity:,}: {args.tasks[0]}, then {args.tasks[-1]}", *map(str, range(1, _LAPS + 1))]
    return table(header, [["Resident B a frame", *sizes], ["Adds a second", *speeds]])


def _main(args: _Args) -> None:
    print(hardware() + "\n")
    if "sizes" in args.tables:
        print(_sizes(args), flush=True)
    for name, measure in (("layouts", _layouts), ("growth", _growth), ("laps", _laps)):
        if name in args.tables:
            print(in_new_process(measure, args), flush=True)


if __name__ == "__main__":
    with short_errors():
        _main(cli.parse(_Args))
