"""The slow way, for an index that cuts into images: each pixel is looked up in its frame."""

import math
from collections.abc import Iterator

import numpy as np

from ._family import Family
from ._indexing import Axes, Index, Shape, unbroadcast, with_image

_BLOCK_BYTES = 2**26  # the most that is decoded at once


def read(family: Family, ids: np.ndarray, shape: Shape, axes: Axes, dtype: np.dtype, index: Index) -> np.ndarray:
    positions = _positions(shape, axes, index)
    snapshot = family.snapshot(lambda: unbroadcast(_select(ids, shape, index)))
    frame_ids, out = np.broadcast_to(snapshot, positions.shape), np.empty(positions.shape, dtype)
    for block in _blocks(family, out.size):
        distinct, which = np.unique(frame_ids.flat[block], return_inverse=True)
        frames = family.pool.read(distinct).view(dtype).reshape(len(distinct), -1)
        out.flat[block] = frames[which, positions.flat[block]]
    return out


def write(family: Family, ids: np.ndarray, shape: Shape, axes: Axes, index: Index, values: np.ndarray) -> None:
    positions = _positions(shape, axes, index)
    slots = _select(np.arange(ids.size).reshape(ids.shape), shape, index)

    is_edited = np.zeros(ids.size, bool)

    def add() -> np.ndarray:
        # A frame may be edited in several blocks, so the edits go to a draft. The array gets them all at once.
        draft = ids.flatten()
        for block in _blocks(family, slots.size):
            distinct, which = np.unique(slots.flat[block], return_inverse=True)
            old = draft[distinct]
            frames = family.pool.read(old)
            frames.view(values.dtype).reshape(len(old), -1)[which, positions.flat[block]] = values.flat[block]
            draft[distinct] = family.pool.add(frames)
            family.pool.release(old[is_edited[distinct]])
            is_edited[distinct] = True
        return draft[is_edited]

    family.write(ids, is_edited.reshape(ids.shape), add)  # By the time of the assignment, `add` has filled the mask.


def _select(array: np.ndarray, shape: Shape, index: Index) -> np.ndarray:
    """For each pixel that the index selects, its item in an array that broadcasts to the whole shape."""
    return np.asarray(np.broadcast_to(array, shape)[index.parts])


def _positions(shape: Shape, axes: Axes, index: Index) -> np.ndarray:
    """For each pixel that the index selects, its position in its frame."""
    one_frame = with_image((1,) * len(shape), axes, (shape[axes[0]], shape[axes[1]]))
    return _select(np.arange(math.prod(one_frame), dtype=np.int32).reshape(one_frame), shape, index)


def _blocks(family: Family, size: int) -> Iterator[slice]:
    """Pieces of a selection. Each pixel may lie in another frame, so the size of a frame limits their length."""
    length = max(_BLOCK_BYTES // (family.pool.height * family.pool.width), 1)
    return (slice(start, start + length) for start in range(0, size, length))
