"""Choosing where a buffer keeps its frames: in clips or in tiles, behind one interface.

`start` opens a *clip*, which is a run of one env's observations, and `append` adds to it. Both return an int64 *key*
for `read`. A clip is freed once `release` has been called for each `append`. `ClipStore` documents each method.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rl_utils._kernels.jit import jit
from rl_utils._stacks import conform, has_channels_last, stored_form
from rl_utils.clips import NO_KEY, ClipStore
from rl_utils.codecs import Codec
from rl_utils.compressed_array import TilePool
from rl_utils.errors import UserError

__all__ = ["NO_KEY", "FrameStore", "TileStore", "check_compression", "frame_store"]

_UNUSED = -1  # in place of a frame's id
_STACKS_IN_A_CLIP = 16  # if they share no frames; stacks that slide fit several times as many


@jit
def _gather(ids: np.ndarray, keys: np.ndarray, depth: int, out: np.ndarray) -> bool:
    """Fill `out` with the `depth` ids from each key on. Returns whether all are there."""
    for row, key in enumerate(keys):
        if not 0 <= key <= len(ids) - depth:
            return False
        for frame in range(depth):
            out[row * depth + frame] = ids[key + frame]
    return _UNUSED not in out


@dataclass
class _OpenClip:
    stack: bytes  # the newest stack, frame by frame
    key: int  # that stack's key


class TileStore:
    """A ClipStore's interface over the tiles of `compressed_array`, which keep what any two frames share once.

    Here a clip is only a row of frame ids, and a key is the position of its stack's first id. The store finds the
    frames of any layout by itself. Threads may read together; a thread that writes beside them needs the caller's lock.
    """

    def __init__(self, shape: tuple[int, ...] | None, dtype: DTypeLike | None, stack_axis: int | None = 0) -> None:
        self.shape, self.dtype = stored_form(shape, dtype, stack_axis)
        self.observation_nbytes = math.prod(self.shape) * self.dtype.itemsize
        self._stack_axis = stack_axis
        self._channels_last = has_channels_last(self.shape) or (stack_axis == -1 and len(self.shape) >= 3)
        # Each channel of each picture is a frame. This is an observation's shape with the pictures' axes last.
        self._planar_shape = (1, 1, *self.shape)
        if self._channels_last:
            *others, height, width, channels = self.shape
            self._planar_shape = (*others, channels, height, width)
        self._depth = math.prod(self._planar_shape[:-2])
        self._frame_shape = (self._planar_shape[-2], self._planar_shape[-1] * self.dtype.itemsize)
        self._frame_bytes = math.prod(self._frame_shape)
        self._clip_length = _STACKS_IN_A_CLIP * self._depth
        self._pool = TilePool(*self._frame_shape)
        self._ids = np.full(self._clip_length, _UNUSED, np.int32)  # the rows of all clips, end to end
        self.clear()

    def clear(self) -> None:
        """Forget every clip. The pool stays, so that its copy on a device need not be sent again."""
        self._pool.release(self._ids[self._ids != _UNUSED])
        self._ids[:] = _UNUSED
        self._holds: list[int] = []  # how many appended stacks of each clip have not been released
        self._open: dict[int, _OpenClip] = {}
        self._free: list[int] = []

    @property
    def nbytes(self) -> int:
        """All the memory in use on the host."""
        open_clips = len(self._open) * self.observation_nbytes
        return self._pool.nbytes + self._ids.nbytes + 8 * (len(self._holds) + len(self._free)) + open_clips

    def check(self, observations: ArrayLike, count: int) -> np.ndarray:
        return conform(observations, (count, *self.shape), self.dtype)

    def start(self, observation: ArrayLike) -> int:
        stack = self._to_bytes(observation)
        if not self._free:
            self._free.append(len(self._holds))
            self._holds.append(0)
        number = self._free.pop()
        key = number * self._clip_length
        if key == len(self._ids):
            more = np.full((number // 8 + 1) * self._clip_length, _UNUSED, np.int32)
            self._ids = np.concatenate((self._ids, more))
        self._add_frames(stack, self._depth, key, like=0)
        self._open[number] = _OpenClip(stack, key)
        return key

    def append(self, key: int, observation: ArrayLike) -> int:
        if self.is_full(key):
            raise ValueError("cannot append to a clip that is full or closed")
        number = int(key) // self._clip_length
        clip, stack = self._open[number], self._to_bytes(observation)
        # A stack slides by one frame, or by three if it is in colour. At worst all its frames are new.
        new_frames, before = 1, memoryview(clip.stack)
        while not stack.startswith(before[new_frames * self._frame_bytes :]):
            new_frames += 1
        end = clip.key + self._depth
        self._add_frames(stack, new_frames, end, like=self._ids.item(end - 1))
        clip.stack = stack
        clip.key += new_frames
        self._holds[number] += 1
        return clip.key

    def ends_with(self, key: int, observation: ArrayLike) -> bool:
        clip = self._open.get(int(key) // self._clip_length)
        return clip is not None and clip.stack == self._to_bytes(observation)

    def is_full(self, key: int) -> bool:
        clip = self._open.get(int(key) // self._clip_length)
        return clip is None or clip.key % self._clip_length + 2 * self._depth > self._clip_length

    def close(self, key: int) -> None:
        self._open.pop(int(key) // self._clip_length, None)

    def release(self, key: int) -> None:
        number = int(key) // self._clip_length
        self._holds[number] -= 1
        if self._holds[number] == 0:
            ids = self._ids[number * self._clip_length :][: self._clip_length]
            self._pool.release(ids[ids != _UNUSED])
            ids[:] = _UNUSED
            self._open.pop(number, None)
            self._free.append(number)

    def read(self, keys: ArrayLike) -> np.ndarray:
        """A fresh array of shape `(*keys.shape, *shape)`."""
        ids = self._ids_of(keys)
        stacks = self._pool.read(ids).view(self.dtype)
        if self._channels_last:
            stacks = np.ascontiguousarray(np.moveaxis(stacks.reshape(-1, *self._planar_shape), -3, -1))
        return stacks.reshape(ids.shape[:-1] + self.shape)

    def read_for(self, device: Any, keys: ArrayLike) -> Any:
        """What `read` gives, for the CPU. Any other torch device decodes the frames itself, into a tensor."""
        if getattr(device, "type", device) in ("cpu", "cpu:0"):
            return self.read(keys)
        import torch

        ids = self._ids_of(keys)
        stacks = self._pool.tensor(ids, device).view(getattr(torch, self.dtype.name))
        if self._channels_last:
            stacks = stacks.view(-1, *self._planar_shape).movedim(-3, -1).contiguous()
        return stacks.view(ids.shape[:-1] + self.shape)

    def state_dict(self) -> dict[str, Any]:
        """A snapshot, with a copy of the tiles and groups."""
        ids = self._ids.reshape(-1, self._clip_length)[: len(self._holds)]
        return {
            "layout": self._layout(),
            "frames": self._pool.save(ids[ids != _UNUSED]),
            "lengths": np.count_nonzero(ids != _UNUSED, axis=1).astype(np.int32),
            "holds": np.array(self._holds, np.int32),
            "free": np.array(self._free, np.int64),
            "open": list(self._open),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["layout"] != self._layout():
            raise UserError(f"the saved frames are {state['layout']}, but this store holds {self._layout()}")
        lengths, free = state["lengths"], state["free"].tolist()
        used = np.arange(self._clip_length) < lengths[:, None]
        if (
            np.shape(state["frames"]["ids"]) != (used.sum(),)
            or len(state["holds"]) != len(lengths)
            or sorted(free) != np.flatnonzero(lengths == 0).tolist()
            or not all(0 <= n < len(lengths) and self._depth <= lengths[n] <= self._clip_length for n in state["open"])
        ):
            raise UserError("the saved tiles are damaged")
        try:
            restored = self._pool.restore(state["frames"])
        except ValueError as error:
            raise UserError(str(error)) from error
        self.clear()
        ids = np.full((max(len(lengths), 1), self._clip_length), _UNUSED, np.int32)
        ids[: len(lengths)][used] = restored
        self._ids = ids.reshape(-1)
        self._holds, self._free = state["holds"].tolist(), free
        for number in state["open"]:
            key = number * self._clip_length + int(lengths[number]) - self._depth
            self._open[number] = _OpenClip(self._to_bytes(self.read(key)), key)

    def __reduce__(self) -> tuple[Any, ...]:
        return TileStore, (self.shape, self.dtype, self._stack_axis), self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)

    def _layout(self) -> dict[str, Any]:
        return {"shape": self.shape, "dtype": self.dtype.name, "channels_last": self._channels_last, "codec": "tiles"}

    def _ids_of(self, keys: ArrayLike) -> np.ndarray:
        keys = np.asarray(keys, np.int64, order="C")
        ids = np.empty((*keys.shape, self._depth), np.int32)
        if not _gather(self._ids, keys.ravel(), self._depth, ids.ravel()):
            raise UserError("a key names frames that are not in the store, or have been freed")
        return ids

    def _to_bytes(self, observation: ArrayLike) -> bytes:
        """The observation's frames, oldest first. A copy, so the caller may reuse its array."""
        array = conform(observation, self.shape, self.dtype)
        return (np.moveaxis(array, -1, -3) if self._channels_last else array).tobytes()

    def _add_frames(self, stack: bytes, count: int, at: int, like: int) -> None:
        """Store the last `count` frames of a stack, and put their ids from position `at` on."""
        frames = np.ndarray((count, *self._frame_shape), np.uint8, stack, len(stack) - count * self._frame_bytes)
        self._ids[at : at + count] = self._pool.add(frames, like)


FrameStore = ClipStore | TileStore
"""What `frame_store` returns."""


def check_compression(name: str) -> str:
    """The canonical name of a way to store frames: `tiles`, or a codec for clips. A UserError lists the choices."""
    if str(name).strip().lower() == "tiles":
        return "tiles"
    try:
        return Codec(name).name
    except UserError as error:
        raise UserError(str(error).replace("choose from ", "choose from tiles, ")) from None


def frame_store(
    shape: tuple[int, ...] | None, dtype: DTypeLike | None, compression: str, stack_axis: int | None = 0
) -> FrameStore:
    """The store that `compression` names."""
    if check_compression(compression) == "tiles":
        return TileStore(shape, dtype, stack_axis)
    return ClipStore(shape, dtype, compression, stack_axis)
