"""Choosing where a buffer keeps its frames: in clips, or in the pools of `compressed_array`, behind one interface.

A buffer calls `add` for each step, which returns int64 *keys* for `read`, and `release` when it overwrites the step.
`ClipStore` documents each method.
"""

import math
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rl_utils._kernels.jit import jit
from rl_utils.clips import NO_KEY, ClipStore
from rl_utils.clips._stacks import StepStore, conform, has_channels_last, stored_form
from rl_utils.codecs import Codec
from rl_utils.compressed_array._pool import POOL_CODECS, CodecName, Pool
from rl_utils.errors import UserError

__all__ = ["NO_KEY", "FrameStore", "TileStore", "check_compression", "frame_store"]

_UNUSED = -(2**31)  # in place of a frame's id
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


class _OpenClip(NamedTuple):
    stack: bytes  # the newest stack, frame by frame
    key: int  # that stack's key


class TileStore(StepStore):
    """A ClipStore's interface over a pool of `compressed_array`, which keeps each distinct frame once.

    `codec` is tiles, residuals or auto. Here a clip is only a row of frame ids, and a key is the position of its
    stack's first id. The store finds the frames of any layout by itself. Threads may read together; a thread that
    writes beside them needs the caller's lock.

    Each change to the frames takes effect with one assignment to the ids. If Ctrl-C or a MemoryError stops it,
    `_recover` works out everything else from those.
    """

    def __init__(
        self,
        shape: tuple[int, ...] | None,
        dtype: DTypeLike | None,
        stack_axis: int | None = 0,
        codec: CodecName = "tiles",
    ) -> None:
        self.shape, self.dtype = stored_form(shape, dtype, stack_axis)
        self.observation_nbytes = math.prod(self.shape) * self.dtype.itemsize
        self._stack_axis = stack_axis
        self._channels_last = has_channels_last(self.shape) or (stack_axis == -1 and len(self.shape) >= 3)
        # Each channel of each picture is a frame. This is an observation's shape with the pictures' axes last.
        self._planar_shape = (1, 1, *self.shape)
        if self._channels_last:
            *others, height, width, channels = self.shape
            self._planar_shape = (*others, channels, height, width)
        self._channels = self._planar_shape[-3]
        self._depth = math.prod(self._planar_shape[:-2])
        self._frame_shape = (self._planar_shape[-2], self._planar_shape[-1] * self.dtype.itemsize)
        self._frame_bytes = math.prod(self._frame_shape)
        self._clip_length = _STACKS_IN_A_CLIP * self._depth
        self._pool = Pool(*self._frame_shape, self.dtype, codec)
        self._ids = np.full(self._clip_length, _UNUSED, np.int32)  # the rows of all clips, end to end
        self._holds: list[int] = []  # how many appended stacks of each clip have not been released
        self._open: dict[int, _OpenClip] = {}
        self._free: list[int] = []
        self._unfinished = False

    def clear(self) -> None:
        """Forget every clip. The pool stays, so that its copy on a device need not be sent again."""
        self._begin()
        self._replace(np.full_like(self._ids, _UNUSED), holds=[], opened={}, free=[])

    @property
    def nbytes(self) -> int:
        """All the memory in use on the host."""
        open_clips = len(self._open) * self.observation_nbytes
        return self._pool.nbytes + self._ids.nbytes + 8 * (len(self._holds) + len(self._free)) + open_clips

    def check(self, observations: ArrayLike, count: int) -> np.ndarray:
        return conform(observations, (count, *self.shape), self.dtype)

    def start(self, observation: ArrayLike) -> int:
        stack = self._to_bytes(observation)
        self._begin()
        number = self._free.pop() if self._free else len(self._holds)
        key = number * self._clip_length
        if key == len(self._ids):
            more = np.full((number // 8 + 1) * self._clip_length, _UNUSED, np.int32)
            self._ids = np.concatenate((self._ids, more))
        if number == len(self._holds):
            self._holds.append(0)
        self._open[number] = _OpenClip(stack, key)
        self._add_frames(stack, self._depth, key, like=0)
        self._unfinished = False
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
        self._begin()
        self._add_frames(stack, new_frames, end, like=self._ids.item(end - 1))
        self._open[number] = _OpenClip(stack, clip.key + new_frames)
        self._holds[number] += 1
        self._unfinished = False
        return clip.key + new_frames

    def ends_with(self, key: int, observation: ArrayLike) -> bool:
        self._recover()
        clip = self._open.get(int(key) // self._clip_length)
        return clip is not None and clip.stack == self._to_bytes(observation)

    def is_full(self, key: int) -> bool:
        self._recover()
        clip = self._open.get(int(key) // self._clip_length)
        return clip is None or clip.key % self._clip_length + 2 * self._depth > self._clip_length

    def close(self, key: int) -> None:
        self._recover()
        self._open.pop(int(key) // self._clip_length, None)

    def release(self, key: int) -> None:
        number = int(key) // self._clip_length
        self._begin()
        if self._holds[number] == 1:
            row = self._ids[number * self._clip_length :][: self._clip_length]
            old = row[row != _UNUSED]
            row[:] = _UNUSED
            self._pool.release(old)
            self._open.pop(number, None)
            self._free.append(number)
        self._holds[number] -= 1
        self._unfinished = False

    def read(self, keys: ArrayLike) -> np.ndarray:
        """A fresh array of shape `(*keys.shape, *shape)`."""
        ids = self._ids_of(keys)
        if self._channels_last:
            stacks = self._pool.read_channels_last(ids, self._channels, self.dtype.itemsize)
        else:
            stacks = self._pool.read(ids, self._channels)
        return stacks.view(self.dtype).reshape(ids.shape[:-1] + self.shape)

    def read_for(self, device: Any, keys: ArrayLike) -> Any:
        """What `read` gives, for the CPU. Any other torch device gets a tensor, and decodes tiles itself."""
        if getattr(device, "type", device) in ("cpu", "cpu:0"):
            return self.read(keys)
        import torch

        ids = self._ids_of(keys)
        stacks = self._pool.tensor(ids, device, self._channels).view(getattr(torch, self.dtype.name))
        if self._channels_last:
            stacks = stacks.view(-1, *self._planar_shape).movedim(-3, -1).contiguous()
        return stacks.view(ids.shape[:-1] + self.shape)

    def state_dict(self) -> dict[str, Any]:
        """A snapshot, with a copy of the tiles. It shares the bytes of residuals with the store."""
        self._recover()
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
            len(state["holds"]) != len(lengths)
            or sorted(free) != np.flatnonzero(lengths == 0).tolist()
            or not all(0 <= n < len(lengths) and self._depth <= lengths[n] <= self._clip_length for n in state["open"])
        ):
            raise UserError("the saved tiles are damaged")
        self._begin()
        ids = np.full((max(len(lengths), 1), self._clip_length), _UNUSED, np.int32)
        try:
            ids[: len(lengths)][used] = self._pool.restore(state["frames"], (int(used.sum()),))
        except ValueError as error:
            raise UserError(str(error)) from error
        opened = {}
        for number in state["open"]:
            offset = int(lengths[number]) - self._depth
            stack = self._pool.read(ids[number, offset : offset + self._depth]).tobytes()
            opened[number] = _OpenClip(stack, number * self._clip_length + offset)
        self._replace(ids.reshape(-1), state["holds"].tolist(), opened, free)

    def __reduce__(self) -> tuple[Any, ...]:
        return TileStore, (self.shape, self.dtype, self._stack_axis, self._pool.codec), self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)

    def _layout(self) -> dict[str, Any]:
        codec = self._pool.codec
        return {"shape": self.shape, "dtype": self.dtype.name, "channels_last": self._channels_last, "codec": codec}

    def _begin(self) -> None:
        """Start a change, which ends by resetting `_unfinished`."""
        self._recover()
        self._unfinished = True

    def _recover(self) -> None:
        """If the last change did not finish, make the rest of the store agree with the ids."""
        if not self._unfinished:
            return
        rows = self._ids.reshape(-1, self._clip_length)
        self._free = np.flatnonzero(rows[: len(self._holds), 0] == _UNUSED).tolist()
        for number in self._free:
            self._holds[number] = 0
            self._open.pop(number, None)
        for number, clip in self._open.items():  # These frames were appended, but no key for them was given out.
            rows[number, clip.key % self._clip_length + self._depth :] = _UNUSED
        self._pool.recount(self._ids[self._ids != _UNUSED])
        self._unfinished = False

    def _replace(self, ids: np.ndarray, holds: list[int], opened: dict[int, _OpenClip], free: list[int]) -> None:
        """Finish a change by swapping all the clips for these."""
        old = self._ids[self._ids != _UNUSED]
        vars(self).update(_ids=ids, _holds=holds, _open=opened, _free=free)  # No interrupt can come within one call.
        self._pool.release(old)
        self._unfinished = False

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
        self._ids[at : at + count] = self._pool.add(frames, self._channels, like)


FrameStore = ClipStore | TileStore
"""What `frame_store` returns."""


def check_compression(name: str) -> str:
    """The canonical name of a way to store frames: a pool's, or a codec for clips. A UserError lists the choices."""
    if str(name).strip().lower() in POOL_CODECS:
        return str(name).strip().lower()
    try:
        return Codec(name).name
    except UserError as error:
        raise UserError(str(error).replace("choose from ", "choose from tiles, residuals, auto, ")) from None


def frame_store(
    shape: tuple[int, ...] | None, dtype: DTypeLike | None, compression: str, stack_axis: int | None = 0
) -> FrameStore:
    """The store that `compression` names."""
    name = check_compression(compression)
    if name in POOL_CODECS:
        return TileStore(shape, dtype, stack_axis, cast(CodecName, name))
    return ClipStore(shape, dtype, compression, stack_axis)
