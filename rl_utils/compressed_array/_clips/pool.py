"""The pool that codes each frame against the one before it in time, and then compresses runs of them with a byte codec.

A *clip* is a run of frames of one env, or of one colour of its images. `spans.py` keeps of each frame only the bytes
that differ from the frame before. The first differs from one of a few shared *references*, so the background is not
stored again in each clip. A frame's id is its clip's number and its place there, so a stack may lie in two clips.

    frames    f0  f1  f2  f3 ...
    a clip    | reference | f0 - reference | f1 - f0 | f2 - f1 | f3 - f2 | ... |  ->  byte codec

With the codec `none`, a clip is one plain frame. A clip is freed when none of its frames is referred to any longer.
"""

import sys
import zlib
from typing import Any, NamedTuple

import numpy as np

from .. import spans
from .._kernels.memory import lazy_zeros
from .._kernels.recent import NEW, are_too_few, forget_freed, match, resolve
from .._pool import FramePool
from ..codecs import Codec
from ..compiling import kernel

VERSION = 4  # of the saved form
_OVERHEAD = sys.getsizeof(b"") + 16  # of a bytes object: its header, and malloc's

# A sample costs a clip's decompression, and a clip costs its first frame. So quiet screens get long clips and busy
# ones short clips, by bytes and with no setting for each game.
_PLACE_BITS = 5
_FEWEST_FRAMES, _MOST_FRAMES = 8, 1 << _PLACE_BITS
_BYTE_BUDGET = 3072
_DELTA_BYTE_BUDGET = 2048  # `delta` is chosen for speed
_PIECE_IDS = 2**15
_MOST_SCRATCH = 2**22  # bytes; a larger write goes in pieces


class _Open(NamedTuple):
    """A clip that may still grow. It is replaced and never changed, so a reader on another thread finds it whole."""

    data: bytes
    last: bytes  # its newest frame
    frames: int
    budget: int  # the length of `data` at which it is full


@kernel
def _count(counts: np.ndarray, ids: np.ndarray, bits: int, change: int, freed: np.ndarray) -> int:
    """Change the count of each id's clip. Lists the clips that are then unused, and returns how many there are."""
    n_freed = 0
    for id_ in ids:
        if id_ != 0:
            counts[id_ >> bits] += change
            if counts[id_ >> bits] == 0:
                freed[n_freed] = id_ >> bits
                n_freed += 1
    return n_freed


@kernel
def _assign(found: np.ndarray, new: np.ndarray, table: np.ndarray, target: np.ndarray, counts: Any, bits: int) -> int:
    """The rest of `Family.write`, once the frames are added. Counts the unused clips, and lists them in `found[0]`."""
    ids, old = np.empty((2, len(target)), np.int32), target.copy()
    resolve(found, new, table, ids)
    _count(counts, ids[1], bits, 1, old[:0])
    target[:] = ids[0]
    n_freed = _count(counts, old, bits, -1, old)
    if n_freed:
        forget_freed(counts, bits, table)
    found[0, :n_freed] = old[:n_freed]
    return n_freed


class ClipPool(FramePool):
    """It has the methods of a `Pool`, and keeps the same promises. It finds no equal frames: `recent.py` does."""

    def __init__(self, height: int, width: int, dtype: np.dtype, codec: str) -> None:
        self._codec = Codec(codec)
        super().__init__(height, width, dtype, self._codec.name)
        self._is_plain = self._codec.family == "none"
        self._bits = 0 if self._is_plain else _PLACE_BITS
        self._references = spans.References(height * width)
        self._scratch = np.empty(spans.worst_case(height * width), np.uint8)
        self._fresh, self._found = np.empty(0, np.uint8), np.empty(0, np.int64)  # scratch for `match`
        self._clips: list[bytes | _Open] = [b""]  # Clip 0 stands for a frame of zeros.
        self._counts = np.zeros(8, np.int32)
        self._free: list[int] = []
        self._open: dict[int, int] = {}  # when each open clip got its last frame, the longest ago first
        self._added = 0
        self._closed_bytes = 0
        self._restored: dict[bytes, int] = {}  # Arrays that share are restored one by one, with the same clips.

    @property
    def nbytes(self) -> int:
        """All the memory in use, Python's own overhead included."""
        growing = (self._clips[number] for number in list(self._open))
        open_bytes = sum(len(clip.data) + len(clip.last) for clip in growing if isinstance(clip, _Open))
        tables = sys.getsizeof(self._clips) + sys.getsizeof(self._free) + self._counts.nbytes
        return self._closed_bytes + open_bytes + tables + self._references.frames.nbytes

    def add(self, frames: np.ndarray, channels: int = 1, follows: np.ndarray | None = None) -> np.ndarray:
        """`follows` has the source of the frame that each one comes after, as `recent.py` gives it."""
        self._restored = {}
        ids: list[int] = []
        for row, before in enumerate([0] * len(frames) if follows is None else follows.tolist()):
            ids.append(self._add_frame(frames[row].tobytes(), ids[before - NEW] if before >= NEW else before))
        return np.array(ids, np.int32)

    def retain(self, ids: np.ndarray) -> None:
        _count(self._counts, np.ravel(ids), self._bits, 1, self._counts[:0])

    def release(self, ids: np.ndarray, table: np.ndarray | None = None) -> None:
        """`table` is that of `recent.py`. Its tracks are dropped if they lie in a clip that is freed."""
        freed = np.empty(ids.size, np.int32)
        if n_freed := _count(self._counts, np.ravel(ids), self._bits, -1, freed):
            if table is not None:
                forget_freed(self._counts, self._bits, table)
            self._free_clips(freed[:n_freed])

    def write_row(self, frames: np.ndarray, target: np.ndarray, recent: Any) -> bool:
        tracks, table, _ = recent
        if len(frames) >= len(tracks) * tracks.shape[1] or are_too_few(table) or frames.nbytes > _MOST_SCRATCH:
            return False
        if self._fresh.shape != frames.shape:
            self._fresh, self._found = np.empty_like(frames), np.empty((2, len(frames)), np.int64)
        n_new, _ = match(frames, 0, *recent, self._fresh, self._found)
        new_ids = self.add(self._fresh[:n_new], 1, self._found[1, :n_new]) if n_new else target  # It is not read.
        if n_freed := _assign(self._found, new_ids, table, target, self._counts, self._bits):
            self._free_clips(self._found[0, :n_freed])
        return True

    def _free_clips(self, numbers: np.ndarray) -> None:
        for number in numbers.tolist():
            if self._open.pop(number, None) is None:
                self._closed_bytes -= len(self._clips[number]) + _OVERHEAD
            self._clips[number] = b""
            self._free.append(number)

    def recount(self, ids: np.ndarray) -> None:
        self._counts = np.bincount(ids[ids != 0] >> self._bits, minlength=len(self._clips) + 8).astype(np.int32)
        self._clips = [clip if count else b"" for clip, count in zip(self._clips, self._counts, strict=False)]
        self._free = (np.flatnonzero(self._counts[1 : len(self._clips)] == 0) + 1).tolist()
        self._open = {number: self._added for number, clip in enumerate(self._clips) if isinstance(clip, _Open)}
        self._closed_bytes = sum(len(clip) + _OVERHEAD for clip in self._clips if clip and isinstance(clip, bytes))

    def read(self, ids: np.ndarray, channels: int = 1) -> np.ndarray:
        """Each clip is decoded once, however many of its frames are wanted."""
        ids, shape = ids.ravel(), (ids.size, self.height, self.width)
        clips: Any = self._clips
        if self._is_plain:
            zeros = bytes(self.height * self.width)
            return np.ndarray(shape, np.uint8, bytearray().join([clips[number] or zeros for number in ids.tolist()]))
        order, numbers = spans.in_order(ids, self._bits)
        wanted = [clips[number] for number in numbers.tolist()]
        closed = [clip for clip in wanted if clip and type(clip) is bytes]
        data = self._codec.decompress_each(closed, spans.most_bytes(_MOST_FRAMES, self.height * self.width))
        if len(closed) < len(wanted):
            unpacked = iter(data)
            data = [clip.data if isinstance(clip, _Open) else clip and next(unpacked) for clip in wanted]
        out = np.empty(shape, np.uint8)
        bases = np.zeros(len(data), np.int64)
        spans.decode(data, self._references.frames, bases, ids, self._bits, order, out)
        return out

    def save(self, ids: np.ndarray, alone: bool = False) -> dict[str, Any]:
        """A snapshot. It shares the bytes of closed clips with the pool, and so costs little memory."""
        is_used = self._are_used(ids, len(self._clips))
        clips = (self._clips[number] for number in np.flatnonzero(is_used).tolist())
        state: dict[str, Any] = {
            "version": VERSION,
            "frame": (self.height, self.width),
            "codec": self._codec.family,
            "ids": self._renumbered(ids, np.cumsum(is_used) - 1),
            "clips": [self._codec.compress(clip.data) if isinstance(clip, _Open) else clip for clip in clips],
            "references": self._references.frames,
        }
        return state | {"checksum": _checksum(state)}

    def fits(self, state: dict[str, Any]) -> bool:
        if state["version"] != VERSION or state["codec"] != self._codec.family:
            return False
        own, saved = self._references.frames, state["references"]
        return np.array_equal(own[: len(saved)], saved[: len(own)])

    def restore(self, state: dict[str, Any], shape: tuple[int, ...]) -> np.ndarray:
        ids, clips, references = state["ids"], state["clips"], state["references"]
        # The kernel checks the coded bytes itself, but relies on the size of a reference.
        if (
            (ids.shape, ids.dtype, references.dtype) != (shape, np.int32, np.uint8)
            or references.shape[1:] != (self.height * self.width,)
            or not all(type(clip) is bytes and clip for clip in clips[1:])
            or (self._is_plain and any(len(clip) != self.height * self.width for clip in clips[1:]))
            or state["checksum"] != _checksum(state)
            or ids.min(initial=0) < 0
            or ids.max(initial=0) >> self._bits != len(clips) - 1
            or not self._are_used(ids, len(clips)).all()
        ):
            raise ValueError("the saved clips are damaged")
        if len(references) > len(self._references.frames):
            self._references.frames = np.array(references, order="C")
        numbers = [0]
        for clip in clips[1:]:
            if self._clips[number := self._restored.get(clip, 0)] != clip:
                number = self._restored[clip] = self._new_number()
                self._put_closed(number, clip)
            numbers.append(number)
        new_ids = self._renumbered(ids, np.array(numbers))
        self.retain(new_ids)
        return new_ids

    def _are_used(self, ids: np.ndarray, clips: int) -> np.ndarray:
        """For each of so many clips, whether one of the ids lies in it. Clip 0 always counts."""
        is_used = np.zeros(clips, bool)
        is_used[0] = True
        for piece in _pieces(np.ravel(ids)):
            is_used[piece >> self._bits] = True
        return is_used

    def _renumbered(self, ids: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """The ids, with clip n as clip `numbers[n]`."""
        shifts = ((numbers - np.arange(len(numbers))) << self._bits).astype(np.int32)
        renumbered = lazy_zeros(ids.shape, np.int32) if ids.size > _PIECE_IDS else np.empty(ids.shape, np.int32)
        renumbered[...] = ids
        for piece in _pieces(renumbered.reshape(-1)):
            piece += shifts[piece >> self._bits]
        return renumbered

    def _add_frame(self, frame: bytes, before: int) -> int:
        self._added += 1
        number = before >> self._bits
        clip = self._clips[number]
        if self._is_plain:
            self._put_closed(number := self._new_number(), frame)
            self._counts[number] = 1
            return number
        if isinstance(clip, _Open) and before == (number << self._bits) + clip.frames - 1:
            clip = _Open(clip.data + self._coded(clip.last, frame), frame, clip.frames + 1, clip.budget)
            del self._open[number]
        else:
            self._close_idle_clips()
            reference = self._references.pick(frame)
            data = bytes([reference]) + self._coded(self._references.frames[reference].tobytes(), frame)
            growth = _DELTA_BYTE_BUDGET if self._codec.family == "delta" else _BYTE_BUDGET
            number, clip = self._new_number(), _Open(data, frame, 1, len(data) + max(len(data), growth))
        self._clips[number], self._open[number] = clip, self._added
        self._counts[number] += 1
        if clip.frames == _MOST_FRAMES or (clip.frames >= _FEWEST_FRAMES and len(clip.data) >= clip.budget):
            self._close(number)
        return (number << self._bits) + clip.frames - 1

    def _coded(self, before: bytes, frame: bytes) -> bytes:
        return self._scratch[: spans.encode(before, frame, 0, len(frame), self._scratch)].tobytes()

    def _close_idle_clips(self) -> None:
        """Nobody says that an episode has ended. But each env that goes on adds a frame before the others add many."""
        while self._open and self._added - next(iter(self._open.values())) > 8 * len(self._open) + 16:
            self._close(next(iter(self._open)))
        while len(self._open) > self.tracked:  # Rows in no order would pass for ever more envs.
            self._close(next(iter(self._open)))

    def _close(self, number: int) -> None:
        clip: Any = self._clips[number]
        self._put_closed(number, self._codec.compress(clip.data))
        del self._open[number]

    def _put_closed(self, number: int, data: bytes) -> None:
        self._clips[number] = data
        self._closed_bytes += len(data) + _OVERHEAD

    def _new_number(self) -> int:
        if self._free:
            return self._free.pop()
        if len(self._clips) << self._bits >= 2**31:
            raise MemoryError(f"a pool holds at most {len(self._clips):,} clips")
        if len(self._clips) == len(self._counts):
            self._counts = np.pad(self._counts, (0, len(self._counts) // 8 + 8))
        self._clips.append(b"")
        return len(self._clips) - 1


def _pieces(ids: np.ndarray) -> list[np.ndarray]:
    """Views of flat ids. Indexing with all of them at once would take several times their memory."""
    return [ids[start : start + _PIECE_IDS] for start in range(0, len(ids), _PIECE_IDS)]


def _checksum(state: dict[str, Any]) -> int:
    crc = 0
    sizes = np.array(list(map(len, state["clips"])), np.int64)
    part: Any
    for part in (np.ravel(state["ids"]), np.ravel(state["references"]), sizes, *state["clips"]):
        crc = zlib.crc32(part, crc)
    return crc
