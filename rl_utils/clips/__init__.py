"""Stacks of frames, stored as clips: each frame once, coded against the one before, then compressed.

A clip starts with a whole stack and gains one frame a step. Each stored stack has an integer *key*.
A buffer calls `add`, which decides when a clip starts. The methods here are the layer underneath.
"""

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rl_utils._kernels import spans
from rl_utils._kernels.spans import OFFSET_BITS
from rl_utils.clips import _decoding
from rl_utils.clips._stacks import StepStore, conform, find_slide, stored_form
from rl_utils.codecs import Codec
from rl_utils.errors import UserError, notice

__all__ = ["NO_KEY", "ClipStore"]

NO_KEY = -1
"""Stands for "nothing stored yet". It ends no clip, counts as full, and closing it does nothing."""

# A sample costs one clip's decompression, and a clip costs one extra stack. So quiet screens get
# long clips and busy ones short clips, by bytes and with no setting for each game.
_MIN_FRAMES, _BYTE_BUDGET = 8, 4096
_DELTA_BYTE_BUDGET = 2048  # `delta` is chosen for speed
_PLAIN_FRAMES = 128  # uncompressed frames are read in place, so their clips can be long
_LAYOUT_CHECKS = 32  # stacks that are searched for frames which the store missed
_CLIP_OVERHEAD = sys.getsizeof(b"") + 16  # the object's header, and malloc's


@dataclass
class _OpenClip:
    data: bytearray
    stack: bytes  # the newest stack, in plain bytes
    offset: int  # index of that stack's first frame
    budget: int  # the length of `data` at which the clip is full


class ClipStore(StepStore):
    """Holds observations of one shape and dtype, and gives them back bit for bit (float64 as float32).

    `stack_axis` is where frames are stacked, or None if an observation is one frame. A wrong guess
    costs memory, never correctness. Threads may read together; a thread that writes beside them needs the
    caller's lock.
    """

    # These are set on the class, so that a store which the first release pickled has them too.
    _layouts_checked = 0
    _slides_missed = 0

    def __init__(
        self, shape: tuple[int, ...] | None, dtype: DTypeLike | None, compression: str, stack_axis: int | None = 0
    ) -> None:
        self.shape, self.dtype = stored_form(shape, dtype, stack_axis)
        self.observation_nbytes = math.prod(self.shape) * self.dtype.itemsize
        self._codec = Codec(compression)
        self._plain = self._codec.family == "none"
        self._stack_axis = stack_axis if len(self.shape) > 1 else None
        self._depth = 1 if self._stack_axis is None else self.shape[self._stack_axis]
        self._frame_bytes = self.observation_nbytes // self._depth
        self._max_frames = _PLAIN_FRAMES if self._plain else _decoding.MAX_FRAMES
        self._max_clip_bytes = _decoding.most_bytes(self._depth, self._frame_bytes, self._max_frames)
        self._scratch = np.empty(self._depth * spans.worst_case(self._frame_bytes), np.uint8)
        self._references = np.empty((0, self._frame_bytes), np.uint8)
        self._started = 0
        self.clear()

    def clear(self) -> None:
        """Forget every clip."""
        self._clips: list[bytes] = []  # by clip number; empty while open and once freed
        self._holds: list[int] = []  # how many appended stacks of each clip have not been released
        self._open: dict[int, _OpenClip] = {}
        self._free: list[int] = []
        self._closed_bytes = 0

    @property
    def nbytes(self) -> int:
        """All the memory in use, Python's own overhead included."""
        open_clips = sum(len(clip.data) + len(clip.stack) for clip in self._open.values())
        tables = sys.getsizeof(self._clips) + sys.getsizeof(self._holds) + sys.getsizeof(self._free)
        return self._closed_bytes + open_clips + tables + self._references.nbytes

    @property
    def codec(self) -> Codec:
        return self._codec

    @property
    def references(self) -> np.ndarray:
        """The frames that clips begin from, one a row. They are only ever added to."""
        return self._references

    def check(self, observations: ArrayLike, count: int) -> np.ndarray:
        """`count` observations as one array of the store's dtype. Call it first, so that bad input changes nothing."""
        return conform(observations, (count, *self.shape), self.dtype)

    def start(self, observation: ArrayLike) -> int:
        """Open a clip with this observation, and return the observation's key."""
        stack = self._to_bytes(observation)
        if self._plain:
            data = bytearray(stack)
        else:
            reference = self._pick_reference(stack)
            data = bytearray((reference,))
            data += self._encode(self._references[reference].tobytes(), stack, 0)
        if not self._free:
            self._free.append(len(self._clips))
            self._clips.append(b"")
            self._holds.append(0)
        number = self._free.pop()
        growth = max(len(data), _DELTA_BYTE_BUDGET if self._codec.family == "delta" else _BYTE_BUDGET)
        budget = self._max_clip_bytes if self._plain else len(data) + growth
        self._open[number] = _OpenClip(data, stack, 0, budget)
        return number << OFFSET_BITS

    def append(self, key: int, observation: ArrayLike) -> int:
        """Add the next observation to the clip of `key`, which must not be full, and return its key."""
        if self.is_full(key):
            raise ValueError("cannot append to a clip that is full or closed")
        number = int(key) >> OFFSET_BITS
        clip, stack = self._open[number], self._to_bytes(observation)
        slid = stack.startswith(memoryview(clip.stack)[self._frame_bytes :])
        if self._layouts_checked < _LAYOUT_CHECKS and (self._stack_axis is None or not slid) and stack != clip.stack:
            self._check_layout(clip.stack, stack)
        first_new_byte = len(stack) - self._frame_bytes if slid else 0
        clip.data += stack[first_new_byte:] if self._plain else self._encode(clip.stack, stack, first_new_byte)
        clip.stack = stack
        clip.offset += 1 if slid else self._depth
        self._holds[number] += 1
        return number << OFFSET_BITS | clip.offset

    def extend(self, key: int, frames: np.ndarray) -> int:
        """`append` stacks that each slide by one of these frames, until the clip is full. Returns how many it took.

        `frames` is uint8 (count, bytes), oldest first. This is for a writer, whose codec is never `none`.
        """
        if self.is_full(key):
            return 0
        number = int(key) >> OFFSET_BITS
        clip = self._open[number]
        frames = np.array(frames[: self._max_frames - clip.offset])
        newest = np.frombuffer(clip.stack, np.uint8)[-self._frame_bytes :]
        coded = np.empty(len(frames) * spans.worst_case(self._frame_bytes), np.uint8)
        count, size = spans.encode_until(newest, frames, _MIN_FRAMES - clip.offset, clip.budget - len(clip.data), coded)
        clip.data += coded.data[:size]
        clip.stack = (clip.stack + frames[:count][-self._depth :].tobytes())[-self.observation_nbytes :]
        clip.offset += count
        self._holds[number] += count
        return count

    def ends_with(self, key: int, observation: ArrayLike) -> bool:
        """Whether the clip of `key` is open and its newest observation is this one, bit for bit."""
        clip = self._open.get(int(key) >> OFFSET_BITS)
        return clip is not None and clip.stack == self._to_bytes(observation)

    def is_full(self, key: int) -> bool:
        """Whether the clip of `key` takes no more observations."""
        clip = self._open.get(int(key) >> OFFSET_BITS)
        if clip is None or clip.offset >= self._max_frames:
            return True
        return clip.offset >= _MIN_FRAMES and len(clip.data) >= clip.budget

    def close(self, key: int) -> None:
        """Compress the clip of `key`, if it is open."""
        number = int(key) >> OFFSET_BITS
        if clip := self._open.pop(number, None):
            self._clips[number] = self._codec.compress(bytes(clip.data))
            self._closed_bytes += len(self._clips[number]) + _CLIP_OVERHEAD

    def compressed(self, key: int) -> bytes:
        """The open clip of `key`, as it would be if it were closed now."""
        return self._codec.compress(bytes(self._open[int(key) >> OFFSET_BITS].data))

    def release(self, key: int) -> None:
        """Give up one `append` to the clip of `key`. The clip is freed with its last one."""
        number = int(key) >> OFFSET_BITS
        self._holds[number] -= 1
        if self._holds[number] == 0:
            if not self._open.pop(number, None):
                self._closed_bytes -= len(self._clips[number]) + _CLIP_OVERHEAD
            self._clips[number] = b""
            self._free.append(number)

    def read(self, keys: ArrayLike) -> np.ndarray:
        """A fresh array of shape `(*keys.shape, *shape)`. Each clip is decoded once, however many keys it has."""
        keys = np.asarray(keys, np.int64)
        flat = keys.flatten()
        numbers = sorted(set((flat >> OFFSET_BITS).tolist()))
        if numbers and not (numbers[0] >= 0 and numbers[-1] < len(self._clips)):
            raise UserError("a key names a clip that is not in the store")
        closed = [self._clips[number] for number in numbers if number not in self._open]
        data: list[Any] = self._codec.decompress_each(closed, self._max_clip_bytes)
        if len(closed) < len(numbers):
            unpacked = iter(data)
            data = [self._open[number].data if number in self._open else next(unpacked) for number in numbers]
        out = np.empty((len(flat), self._depth, self._frame_bytes), np.uint8)
        if not self._plain:
            _decoding.decode(data, self._references, np.zeros(len(data), np.int64), flat, out)
        elif not self._copy_plain(dict(zip(numbers, data, strict=True)), flat, out):
            raise UserError("a clip is damaged or has been freed")
        stacks = out.view(self.dtype)
        if self._stack_axis == -1:
            stacks = np.ascontiguousarray(stacks.swapaxes(1, 2))
        return stacks.reshape(keys.shape + self.shape)

    def read_for(self, device: Any, keys: ArrayLike) -> Any:
        """What `read` gives. Clips are always decoded on the host, whichever device the batch is meant for."""
        return self.read(keys)

    def state_dict(self) -> dict[str, Any]:
        """A snapshot. Closed clips are immutable bytes, so it shares them with the store and costs little memory."""
        return {
            "layout": self._layout(),
            "clips": list(self._clips),
            "holds": np.array(self._holds, np.int32),
            "free": np.array(self._free, np.int64),
            "open": {n: (bytes(c.data), c.stack, c.offset, c.budget) for n, c in self._open.items()},
            "references": self._references.copy(),
            "started": self._started,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["layout"] != self._layout():
            raise UserError(f"the saved clips are {state['layout']}, but this store holds {self._layout()}")
        references = np.array(state["references"], np.uint8, order="C")
        opened = {n: _OpenClip(bytearray(data), *rest) for n, (data, *rest) in state["open"].items()}
        # The kernels check the coded bytes themselves, but rely on these sizes.
        if (
            references.shape[1:] != (self._frame_bytes,)
            or len(state["holds"]) != len(state["clips"])
            or any(len(clip.stack) != self.observation_nbytes for clip in opened.values())
        ):
            raise UserError("the saved clips are damaged")
        self._references, self._open, self._started = references, opened, state["started"]
        self._clips, self._holds, self._free = list(state["clips"]), state["holds"].tolist(), state["free"].tolist()
        self._closed_bytes = sum(len(clip) + _CLIP_OVERHEAD for clip in self._clips if clip)

    def recoded(self, codec: Codec) -> "ClipStore | None":
        """The same clips and keys under another codec, without decoding any frame. None if only one side is plain."""
        if codec.family == self._codec.family:
            return self
        if self._plain or codec.family == "none":
            return None
        other, state = ClipStore(self.shape, self.dtype, codec.name, self._stack_axis), self.state_dict()
        clips = [c and codec.compress(self._codec.decompress(c, self._max_clip_bytes)) for c in self._clips]
        other.load_state_dict(state | {"clips": clips, "layout": other._layout()})
        return other

    def _layout(self) -> dict[str, Any]:
        return {"shape": self.shape, "dtype": self.dtype.name, "axis": self._stack_axis, "codec": self._codec.family}

    def _to_bytes(self, observation: ArrayLike) -> bytes:
        """The observation's frames, oldest first. A copy, so the caller may reuse its array."""
        array = conform(observation, self.shape, self.dtype)
        return (np.moveaxis(array, -1, 0) if self._stack_axis == -1 else array).tobytes()

    def _from_bytes(self, stack: bytes) -> np.ndarray:
        values = np.frombuffer(stack, self.dtype)
        if self._stack_axis == -1:
            return np.moveaxis(values.reshape(self.shape[-1], *self.shape[:-1]), 0, -1)
        return values.reshape(self.shape)

    def _check_layout(self, before: bytes, after: bytes) -> None:
        """`after` is about to be stored whole. Say so, once, if such stacks keep sharing frames with the one before."""
        self._layouts_checked += 1
        slide = find_slide(self._from_bytes(before), self._from_bytes(after))
        self._slides_missed += slide is not None
        if slide and self._slides_missed == _LAYOUT_CHECKS // 4:
            self._layouts_checked = _LAYOUT_CHECKS
            axis, planes = slide
            cure = f"give the buffer stack_axis={axis}, or use" if planes == 1 else "use"
            notice(
                f"warning: clips cannot find the frames in stacks of shape {self.shape}, "
                f"and store each frame {self.shape[axis] // planes} times: {cure} --compression auto"
            )

    def _encode(self, before: bytes, stack: bytes, first_byte: int) -> memoryview:
        size = spans.encode(before, stack, first_byte, self._frame_bytes, self._scratch)
        return self._scratch.data[:size]

    def _pick_reference(self, stack: bytes) -> int:
        """The shared frame closest to this stack's newest. A screen unlike all of them may become one."""
        frame = np.frombuffer(stack, np.uint8)[-self._frame_bytes :]
        distances = [np.count_nonzero(reference != frame) for reference in self._references]
        self._started += 1
        # References are never freed, so their number may grow only with the logarithm of the clips'.
        if not distances or (min(distances) > len(frame) // 8 and self._started >> len(distances) >= 4):
            self._references = np.vstack((self._references, frame))
            return len(distances)
        return distances.index(min(distances))

    def _copy_plain(self, clips: dict[int, Any], keys: np.ndarray, out: np.ndarray) -> bool:
        size, target = self.observation_nbytes, out.reshape(-1).data
        for row, key in enumerate(keys.tolist()):
            number, offset = divmod(key, 1 << OFFSET_BITS)
            stack = memoryview(clips[number])[offset * self._frame_bytes :][:size]
            if len(stack) != size:
                return False
            target[row * size : (row + 1) * size] = stack
        return True
