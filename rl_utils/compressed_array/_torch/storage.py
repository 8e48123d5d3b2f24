"""What a CompressedTensor and its views share: their images, how strides reach those, and their saved form."""

import itertools
import math
import os
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch

from .._array import CompressedArray
from .._family import MANY_ARRAYS, Family
from .._saving import load_together, save_together

_VERSION = 1  # of the saved form
_serials = itertools.count()


class Window(NamedTuple):
    """The images that a view lies in. Its first `outer_axes` step from image to image, as those of `array` do."""

    array: CompressedArray
    outer_axes: int
    is_whole: bool  # `array` is the view itself. Otherwise it has a run of images for each outer place.
    shape: tuple[int, ...]  # with `strides` and `offset`: where the view's other axes lie in such a run
    strides: tuple[int, ...]
    offset: int

    def frames_read(self, index: tuple[Any, ...]) -> int:
        """How many frames `array[index]` decodes."""
        return np.empty(self.array._ids.shape, np.dtype([]))[index].size  # Items of no bytes take no memory.

    def within(self, decoded: torch.Tensor) -> torch.Tensor:
        """The view's part of some rows of `array`, which have been decoded into a contiguous tensor."""
        if self.is_whole:
            return decoded
        rows = decoded.ndim - (self.array.ndim - self.outer_axes)
        shape, strides = decoded.shape[:rows] + self.shape, decoded.stride()[:rows] + self.strides
        return decoded.as_strided(shape, strides, decoded.storage_offset() + self.offset)


class Storage:
    """The images of a contiguous array, one after the other.

    is_excerpt: it is a copy of some rows of another. It is saved alone, so that its file has only those rows.
    """

    def __init__(self, array: CompressedArray, is_excerpt: bool = False) -> None:
        self.array, self.is_excerpt = array, is_excerpt
        self._ids = array._ids.reshape(-1, *array._ids.shape[array.frame_axes[0] :])
        self._image = array.shape[array.frame_axes[0] :]  # with any channels that follow it
        self._image_strides = tuple(math.prod(self._image[axis + 1 :]) for axis in range(len(self._image)))
        self._serial = next(_serials)
        self._siblings = _SIBLINGS.setdefault(array._family, _Siblings())
        if not is_excerpt:
            self._siblings.members[self._serial] = self
        # Once it is shared with other processes: how often it was written, as they all see it and as this copy does.
        self.writes: torch.Tensor | None = None
        self.seen, self.owner = 0, 0

    @property
    def lock(self) -> Any:
        """Other writers wait while it is held."""
        return self.array._family.writing

    def zeros(self, size: int) -> CompressedArray:
        """An array for so many values, which shares with this one."""
        rows = size // math.prod(self._image)
        shape = (1, rows, *self._image) if self.array._has_stacks else (rows, *self._image)
        return CompressedArray.in_family(self.array._family, shape, self.array.dtype, self.array.frame_axes)

    def window(
        self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int, for_reading: bool = False
    ) -> Window:
        """The images that the view with these sizes, strides and offset lies in.

        A window `for_reading` may have an image twice, and skips those between the view's. It suits `unfold`.
        """
        unit, inner = math.prod(self._image), len(self._image)
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
        upright = tuple(s if size > 1 else 0 for size, s in zip(self._image, self._image_strides, strict=True))
        first, offset = divmod(offset, unit)
        outer = next((axis for axis, stride in enumerate(strides) if stride % unit), len(shape))
        is_whole = offset == 0 and (shape[-inner:], strides[-inner:]) == (self._image, upright)
        is_whole = is_whole and outer >= len(shape) - inner > 0
        outer = len(shape) - inner if is_whole else outer
        # Later axes that step from image to image too. For reading, each gets an axis of its own before the run.
        later = [
            axis for axis in range(outer, len(shape)) if for_reading and strides[axis] and not strides[axis] % unit
        ]
        later = [] if is_whole else later
        while True:
            reach = offset + sum(
                (shape[axis] - 1) * strides[axis] for axis in range(outer, len(shape)) if axis not in later
            )
            run = reach // unit + 1 if math.prod(shape) else 0
            steps = [stride // unit for stride in strides[:outer]]
            if for_reading or outer == 0 or not math.prod(shape) or not _overlap(shape[:outer], steps, run):
                break
            # Each image must be in the window once, or a write to it could be lost.
            outer, is_whole = outer - 1, False

        lengths, decoded_strides = list(shape[:outer]), list(strides)
        if not is_whole:
            lengths += [*(shape[axis] for axis in later), run]
            steps += [*(strides[axis] // unit for axis in later), 1]
            for place, axis in enumerate(later, outer):
                decoded_strides[axis] = unit * math.prod(lengths[place + 1 :])
        if math.prod(shape) and first + sum((n - 1) * s for n, s in zip(lengths, steps, strict=True)) >= len(self._ids):
            raise RuntimeError("this view reaches past the end of its CompressedTensor")
        id_strides = (*(step * self._ids.strides[0] for step in steps), *self._ids.strides[1:])
        start = first * self._ids.strides[0] if math.prod(shape) else 0
        ids = np.ndarray((*lengths, *self._ids.shape[1:]), np.int32, self._ids, start, id_strides)
        array = self.array._view(ids, None, self.array.frame_axes)
        return Window(array, outer, is_whole, shape[outer:], tuple(decoded_strides[outer:]), offset)

    # ---- Other processes ----

    def share(self) -> None:
        if self.writes is None:
            with torch.inference_mode(False):
                self.writes, self.owner = torch.zeros(1, dtype=torch.int64, device="cpu").share_memory_(), os.getpid()

    def check_fresh(self) -> None:
        if self.writes is not None and self.owner != os.getpid() and self.writes.numpy()[0] != self.seen:
            raise RuntimeError(
                "this worker process has a copy of compressed images that have been written to since: read them in "
                "the process that writes (num_workers=0, or a prefetch thread), or start workers anew after each write"
            )

    def begin_write(self) -> None:
        if self.writes is None:
            return
        if self.owner != os.getpid():
            raise RuntimeError(
                "shared compressed images take writes only in the process that owns them: send it the data"
            )
        with self.lock:
            self.seen += 1
            self.writes.numpy()[0] = self.seen

    def __reduce__(self) -> Any:
        """Tensors that share are saved in one piece, but for a small one, or if there is one for each episode."""
        self.check_fresh()
        members = list(itertools.islice(self._siblings.members.values(), MANY_ARRAYS + 1))
        is_small = any(other.array.size > 2 * self.array.size for other in members)
        if self.is_excerpt or is_small or len(members) > MANY_ARRAYS:
            return pick_storage, (_Siblings({self._serial: self}, alone=True), self._serial)
        return pick_storage, (self._siblings, self._serial)


class _Siblings:
    """The storages of one family. However many of them a pickle holds, it holds this object, and their frames, once."""

    def __init__(self, members: dict[int, Storage] | None = None, alone: bool = False) -> None:
        self.members, self._alone = weakref.WeakValueDictionary(members or {}), alone

    def __reduce__(self) -> Any:
        arrays = {serial: storage.array for serial, storage in self.members.items()}
        (saved,) = save_together(arrays, alone=self._alone)
        family = next(iter(arrays.values()))._family
        return load_storages, (_VERSION, family, saved["arrays"], _as_tensors(saved["frames"]))


def load_storages(version: int, family: Family, layouts: dict[int, Any], frames: Any) -> dict[int, Storage]:
    """Pickles name this function and the next."""
    if version != _VERSION:
        raise ValueError(f"the saved tensor is damaged or newer: version {version}, not {_VERSION}")
    arrays = {serial: CompressedArray.in_family(family, **layout) for serial, layout in layouts.items()}
    load_together(arrays, [{"arrays": layouts, "frames": _as_arrays(frames)}])
    return {serial: Storage(array) for serial, array in arrays.items()}


def pick_storage(storages: dict[int, Storage], serial: int) -> Storage:
    return storages[serial]


def _reduce_for_a_process(storage: Storage) -> Any:
    """A plain tensor that is sent to a process moves to shared memory. Ours must not go stale beside it unnoticed."""
    storage.share()
    return Storage, (storage.array,), {"writes": storage.writes, "seen": storage.seen, "owner": storage.owner}


def _overlap(lengths: tuple[int, ...], steps: list[int], run: int) -> bool:
    """Whether runs of images, which begin at all the multiples of these steps, may meet."""
    for step, length in sorted(zip(steps, lengths, strict=True)):
        if length > 1:
            if step < run:
                return True
            run += step * (length - 1)
    return False


def _as_tensors(state: Any) -> Any:
    """`torch.load` takes neither ndarrays nor, at a fair size, bytes."""
    if isinstance(state, np.ndarray):
        data = torch.from_numpy(np.array(state, order="C").reshape(-1).view(np.uint8))
        return {"array": data, "dtype": state.dtype.str, "shape": state.shape}
    if isinstance(state, list) and state and isinstance(state[0], bytes):
        joined = np.frombuffer(b"".join(state), np.uint8)
        return {"joined": _as_tensors(joined), "ends": _as_tensors(np.cumsum([len(piece) for piece in state]))}
    if isinstance(state, dict):
        return {name: _as_tensors(part) for name, part in state.items()}
    return [_as_tensors(part) for part in state] if isinstance(state, list) else state


def _as_arrays(state: Any) -> Any:
    match state:
        case {"array": data, "dtype": dtype, "shape": shape}:
            return data.numpy(force=True).view(dtype).reshape(shape)
        case {"joined": joined, "ends": ends}:
            data = _as_arrays(joined).data
            return [bytes(data[start:end]) for start, end in itertools.pairwise([0, *_as_arrays(ends).tolist()])]
        case dict():
            return {name: _as_arrays(part) for name, part in state.items()}
    return [_as_arrays(part) for part in state] if isinstance(state, list) else state


_SIBLINGS: weakref.WeakKeyDictionary[Family, _Siblings] = weakref.WeakKeyDictionary()
load_storages.__module__ = pick_storage.__module__ = CompressedArray.__module__  # the package's name
torch.serialization.add_safe_globals([load_storages, pick_storage, Family])
ForkingPickler.register(Storage, _reduce_for_a_process)
