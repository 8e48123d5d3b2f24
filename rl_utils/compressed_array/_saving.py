"""Saving several arrays in one piece.

The ids of a large buffer take a sixth of its memory or more, so saving and loading must not copy them whole. They go
a *piece* of rows at a time. Each piece adds its distinct ids to one list, which is all that the pool saves. In a stack
of four, that is a quarter of the ids. The piece keeps only the places of its ids in that list, and those deflate well.
"""

import math
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ._array import CompressedArray
from ._family import Family
from ._kernels.memory import lazy_zeros
from ._torch.sending import distinct

_VERSION = 5  # of the saved frames. Few ids are saved in the pool's own form.
_FEW_IDS = _PIECE_IDS = 2**15
_DAMAGED = "the saved frames are damaged"


def save_together(arrays: dict[Any, CompressedArray], *, alone: bool = False) -> list[dict[str, Any]]:
    """A snapshot of these arrays, with one entry for each set of them that share. It has their frames once.

    alone: leave out what only other arrays hold, which is slower. It suits arrays that are a small part of their set.
    """
    saved = []
    for family in dict.fromkeys(array._family for array in arrays.values()):
        members = {name: array for name, array in arrays.items() if array._family is family}
        ids = [array._ids for array in members.values()]
        with family.writing:
            if sum(each.size for each in ids) <= _FEW_IDS:
                frames = family.save(np.concatenate([each.reshape(-1) for each in ids]), alone)
            else:
                frames = _save_in_pieces(family, ids, alone)
        saved.append({"arrays": {name: array._description() for name, array in members.items()}, "frames": frames})
    return saved


def load_together(arrays: dict[Any, CompressedArray], saved: list[dict[str, Any]]) -> None:
    """Undo `save_together`. An array that has more rows than were saved gets zeros in the rest."""
    groups = [_LoadedGroup(arrays, group) for group in saved]  # These come first, so that a refusal changes no array.
    while groups:
        family = groups[0].family
        groups.pop(0).assign()
        family.release_departed()


def _save_in_pieces(family: Family, each_arrays_ids: list[np.ndarray], alone: bool) -> dict[str, Any]:
    room = lazy_zeros((sum(ids.size for ids in each_arrays_ids),), np.int32)  # Only the part in use takes memory.
    pieces, count = [], 0
    for ids in each_arrays_ids:
        if ids.size == 0:
            continue
        length = max(_PIECE_IDS // ids[0].size, 1)
        for start in range(0, len(ids), length):
            own_ids, places = distinct(ids[start : start + length])
            steps = np.diff(places + count, prepend=0).astype("<i4")
            pieces.append(zlib.compress(steps.tobytes(), 1))
            room[count : count + len(own_ids)] = own_ids
            count += len(own_ids)
    return {
        "version": _VERSION,
        "count": count,
        "listed": family.save(room[:count], alone),
        "pieces": pieces,
        "checksum": _checksum(pieces),
    }


class _LoadedGroup:
    """One entry of a snapshot, checked and in the pool. It holds the frames until the arrays have taken them."""

    def __init__(self, arrays: dict[Any, CompressedArray], group: dict[str, Any]) -> None:
        self.family = arrays[next(iter(group["arrays"]))]._family
        # For each array: itself, one with the saved layout but no rows, and the number of saved rows.
        self._members: list[tuple[CompressedArray, CompressedArray, int]] = []
        for name, layout in group["arrays"].items():
            array, dtype = arrays[name], np.dtype(layout["dtype"])
            rows, *row_shape = layout["shape"]
            if (tuple(row_shape), dtype) != (array.shape[1:], array.dtype) or not 0 <= rows <= len(array):
                raise ValueError(f"the saved {name} are {dtype} of shape {layout['shape']}, and this is {array!r}")
            self._members.append(
                (array, array.in_family(self.family, (0, *row_shape), dtype, layout["frame_axes"]), rows)
            )

        frames = group["frames"]
        total = sum(rows * math.prod(empty._ids.shape[1:]) for _, empty, rows in self._members)
        self._pieces, self._count = None, total
        if frames.get("version") == _VERSION:
            try:
                self._pieces, self._count = frames["pieces"], frames["count"]
                if _checksum(self._pieces) != frames["checksum"] or not 0 < self._count <= total:
                    raise ValueError(_DAMAGED)
                for _ in self._places():  # It checks each piece.
                    pass
                frames = dict(frames["listed"])
            except (KeyError, TypeError, zlib.error) as error:
                raise ValueError(_DAMAGED) from error

        first = self._members[0][1]
        channels = first._planes_last(first._ids).shape[-3] or self._members[0][2]
        self._owner, self._ids = self.family.new_ids((self._count,), is_temporary=True)
        self.family.write(self._ids, ..., partial(self.family.restore, frames, self._ids.shape, channels))

    def assign(self) -> None:
        for array, _, rows in self._members:
            if array._ids[rows:].any():
                array.lazy[rows:].clear()
        for array, empty, start, places in self._places():
            ids = self._ids[places].reshape(-1, *empty._ids.shape[1:])
            array[start : start + len(ids)] = empty._view(ids, None, empty.frame_axes)

    def _places(self) -> Iterator[tuple[CompressedArray, CompressedArray, int, np.ndarray | slice]]:
        """For each piece: its array, the one without rows, its first row, and where its ids are in the list."""
        pieces, done = iter(self._pieces or ()), 0
        for array, empty, rows in self._members:
            row_size, start = math.prod(empty._ids.shape[1:]), 0
            while start < rows and row_size:
                size = (rows - start) * row_size
                if self._pieces is None:  # The list is all the ids.
                    yield array, empty, start, slice(done, done + size)
                else:
                    places = self._inflated(next(pieces, b""), size, row_size)
                    size = len(places)
                    yield array, empty, start, places
                start, done = start + size // row_size, done + size
        if next(pieces, None) is not None:
            raise ValueError(_DAMAGED)

    def _inflated(self, piece: bytes, most: int, row_size: int) -> np.ndarray:
        """The places of a piece, which must be whole rows, and `most` ids at most."""
        inflater = zlib.decompressobj()
        data = inflater.decompress(piece, 4 * most + 1)
        if not data or not inflater.eof or len(data) % (4 * row_size):
            raise ValueError(_DAMAGED)
        places = np.frombuffer(data, "<i4").cumsum(dtype=np.int64)
        if places.min() < 0 or places.max() >= self._count:
            raise ValueError(_DAMAGED)
        return places


def _checksum(pieces: list[bytes]) -> int:
    crc = 0
    for piece in pieces:
        crc = zlib.crc32(piece, crc)
    return crc
