"""The pool for rendered scenes and cameras, whose pictures resemble each other but seldom repeat to the byte.

Each distinct frame, which is one colour plane of a picture, is kept once. It is found by a hash of its pixels, and
confirmed byte for byte. A new frame is made smaller in three steps, all of them exact:

1. Red and blue have the green of the same picture subtracted, since the three show mostly the same edges. Green is
   then their *base*.
2. The nearest of a few *references* is chosen. A reference is an earlier frame, kept uncompressed.
3. `_prediction.py` codes the frame against that reference.

A base has no base of its own, and a reference is plain, so reading a frame never decodes more than one other.
Frames, bases and references are all entries of one table, and each is freed when nothing refers to it any longer.
"""

import sys
import warnings
import zlib
from typing import Any

import numpy as np

from . import _huffman, _prediction
from . import _residual_kernels as kernels
from ._memory import lazy_zeros
from ._residual_kernels import BASE, IS_REFERENCE, REFERENCE
from ._table import Table

_OVERHEAD = sys.getsizeof(b"") + 16  # of a bytes object: its header, and malloc's

# References cost their whole size, so they must be earned. Beyond the first few, this share of all that is written goes
# into new ones. That goes on for ever, so the references follow a scene that changes.
_FIRST_CANDIDATES, _MAX_CANDIDATES = 6, 64
_REFERENCE_SHARE = 0.04
_FUTILE_FRAMES = 32  # in a row, after which there is a warning


class ResidualPool:
    """Frames of `height` rows by `width` bytes, whose pixels have `itemsize` bytes. Each is known by a place above 0.

    Each place that `add` or `restore` returns holds one reference to its frame, which `release` gives up. After a
    call that did not finish, `recount` must come before the next that changes anything.
    """

    def __init__(self, height: int, width: int, itemsize: int) -> None:
        self._frame_shape = height, width
        self._layout = height, width // itemsize, itemsize
        self._sheet_bytes = _prediction.sheet_bytes(*self._layout)
        self._table = Table(kernels.WORDS, key_words=1)
        self._scratch = lazy_zeros((kernels.scratch_bytes(self._layout),), np.uint8)
        self._code = lazy_zeros((_prediction.worst_case(*self._layout),), np.uint8)
        self._entry = np.zeros(2 * kernels.WORDS, np.int32)
        # The bytes at each place. Reading uses their addresses in the table, and never touches these objects,
        # so a forked process goes on sharing their pages.
        self._data: list[bytes] = [b""]
        self._data_bytes = 0
        self._candidates: dict[int, None] = {}  # the references that new frames may choose, the longest unused first
        self._credit = 0.0  # bytes earned towards the next reference
        self._futile_frames = 0

    @property
    def nbytes(self) -> int:
        return self._table.nbytes + sys.getsizeof(self._data) + self._data_bytes

    @property
    def was_used(self) -> bool:
        return len(self._data) > 1

    def add(self, frames: np.ndarray, planes: int) -> np.ndarray:
        """The places of contiguous uint8 frames. Each `planes` of them in turn may be the colours of one picture."""
        hashes, places = self._find(frames)
        new_rows = np.flatnonzero(places == 0).tolist()
        if new_rows:
            added: dict[int, int] = {}  # the row of each hash that was added here, since a frame may come twice
            bases: set[int] = set()
            for row in sorted(new_rows, key=lambda row: (row // planes, row % planes != 1)):  # Green goes first.
                twin = added.setdefault(hashes.item(row), row)
                if twin != row and np.array_equal(frames[twin], frames[row]):
                    places[row] = places[twin]
                    continue
                green = row - row % planes + 1
                if not kernels.lay_out(self._layout, self._scratch, frames, row, green if green in bases else row):
                    green = row
                    if row % planes == 1:
                        bases.add(row)
                places[row] = self._add_sheet(frames[row], hashes.item(row), base=places.item(green))
        self.retain(places)
        return places

    def retain(self, places: np.ndarray) -> None:
        kernels.retain(self._table.state, places)

    def release(self, places: np.ndarray) -> None:
        freed = np.empty(4 * len(places), np.int32)
        for place in freed[: kernels.release(self._table.state, places, freed)].tolist():
            self._candidates.pop(place, None)
            self._data_bytes -= len(self._data[place]) + _OVERHEAD
            self._data[place] = b""

    def recount(self, places: np.ndarray) -> None:
        """Take these places to be all the references that there are, and free the rest."""
        kernels.recount(self._table.state, places)
        unused = np.flatnonzero(self._table.counts() == 0)[1:].astype(np.int32)
        self.retain(unused)
        self.release(unused)
        in_use = self._table.counts() > 0
        self._data = [data if used else b"" for data, used in zip(self._data, in_use, strict=False)]
        self._data_bytes = sum(len(data) + _OVERHEAD for data in self._data if data)
        self._candidates = {place: None for place in self._candidates if in_use[place]}

    def decode(self, places: np.ndarray, out: np.ndarray) -> None:
        """Fill the contiguous `out[i]` with the frame at `places[i]`. A row whose place is below 1 is left alone."""
        scratch = np.zeros(len(self._scratch), np.uint8)  # Each reader needs its own.
        kernels.decode(self._table.state, self._layout, _huffman.tables()[1], scratch, places, out)

    def save(self, places: np.ndarray) -> dict[str, Any]:
        """A snapshot of these frames. It shares their bytes with the pool, and so costs little memory."""
        kept = np.union1d(places, [0])
        for field in (BASE, REFERENCE):
            kept = np.union1d(kept, self._table.entries(kept)[:, field])
        entries = self._table.entries(kept)
        state: dict[str, Any] = {
            "itemsize": self._layout[2],
            "places": kept.searchsorted(places).astype(np.int32),
            "hashes": entries[:, :2].copy().view(np.int64)[:, 0],
            "references": kept.searchsorted(entries[:, REFERENCE]).astype(np.int32),
            "bases": kept.searchsorted(entries[:, BASE]).astype(np.int32),
            "is_reference": entries[:, IS_REFERENCE].astype(bool),
            "data": [self._data[place] for place in kept.tolist()],
        }
        return state | {"checksum": _checksum(state)}

    def restore(self, state: dict[str, Any]) -> np.ndarray:
        """Add the frames of a snapshot that has passed `check`, and return their new places."""
        if state["itemsize"] != self._layout[2]:
            return self._recode(state)
        references, bases, is_reference = state["references"], state["bases"], state["is_reference"]
        new_places = np.zeros(len(bases), np.int32)
        # References go first, and then the frames with no base, so that an entry comes after those that it names.
        for chosen in (is_reference, ~is_reference & (bases == 0), bases != 0):
            for saved in (np.flatnonzero(chosen[1:]) + 1).tolist():
                new_places[saved] = self._find_or_add(
                    state["data"][saved],
                    state["hashes"].item(saved),
                    reference=new_places.item(references[saved]),
                    base=new_places.item(bases[saved]),
                    is_reference=is_reference.item(saved),
                )
        places = new_places[state["places"]]
        self.retain(places)
        for place in new_places[is_reference].tolist():
            self._offer(place)
        return places

    def check(self, state: dict[str, Any]) -> None:
        """Refuse a damaged snapshot. The kernels rely on these sizes, but are safe with any bytes."""
        damaged = ValueError("the saved residuals are damaged")
        height, width = self._frame_shape
        try:
            sizes = np.array([len(data) for data in state["data"]])
            columns = state["hashes"], state["references"], state["bases"], state["is_reference"], state["places"]
            _, references, bases, is_reference, places = columns
            sheet_bytes = _prediction.sheet_bytes(height, width // state["itemsize"], state["itemsize"])
            is_frame = ~is_reference & ((sizes >= 8) | (sizes == height * width))
            used = np.zeros(len(sizes), bool)
            used[0] = used[places] = used[bases] = used[references] = True
            sound = (
                state["checksum"] == _checksum(state)
                and [column.dtype for column in columns] == [np.int64, np.int32, np.int32, bool, np.int32]
                and all(column.shape == sizes.shape for column in columns[:-1])
                and all(type(data) is bytes for data in state["data"])
                and state["itemsize"] > 0
                and width % state["itemsize"] == 0
                and min(references.min(), bases.min(), places.min(initial=1) - 1) >= 0
                and not (is_reference[0] or bases[0] or references[0])
                and used.all()
                and is_frame[places].all()
                and is_frame[bases[bases > 0]].all()
                and not bases[bases].any()
                and is_reference[references[references > 0]].all()
                and (sizes[is_reference] == sheet_bytes).all()
                and not (bases | references)[is_reference].any()
            )
        except (KeyError, IndexError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise damaged from error
        if not sound:
            raise damaged

    def _find(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The frames' hashes, and the places of those that are here already, with 0 for the others."""
        hashes, places = np.empty(len(frames), np.uint64), np.empty(len(frames), np.int32)
        kernels.look_up(self._table.state, frames, hashes, places)
        found = np.flatnonzero(places)
        held = np.empty((len(found), *self._frame_shape), np.uint8)
        self.decode(places[found], held)
        places[found[(held != frames[found]).any(axis=(1, 2))]] = 0
        return hashes.view(np.int64), places

    def _add_sheet(self, frame: np.ndarray, hash_: int, base: int) -> int:
        """Store the frame whose sheet is laid out in the scratch, and return its place."""
        candidates = np.array(list(self._candidates), np.int64)
        code, reference = self._encode(kernels.nearest(self._table.state, self._layout, self._scratch, candidates))
        self._watch_for_vectors(len(code) > 0.95 * frame.size)
        if self._earns_a_reference(len(code), frame.size):
            new = self._find_or_add(self._scratch[: self._sheet_bytes].tobytes(), hash_, is_reference=True)
            code, reference = self._encode(new)[0], new
        if len(code) >= frame.size:
            return self._find_or_add(frame.tobytes(), hash_)
        if reference:
            self._offer(reference)
        return self._find_or_add(code.tobytes(), hash_, reference, base)

    def _encode(self, reference: int) -> tuple[np.ndarray, int]:
        """The sheet's code, and the reference that it needs: the one given, or 0 if that was of no use."""
        encoding, against = _huffman.tables()[0], self._data[reference]
        size, is_used = kernels.encode(self._layout, encoding, self._scratch, against, self._code)
        return self._code[:size], reference if is_used else 0

    def _watch_for_vectors(self, gained_nothing: bool) -> None:
        """The states of many envs, (envs, features), can have a picture's shape. They show by not compressing."""
        self._futile_frames = self._futile_frames + 1 if gained_nothing else 0
        if self._futile_frames == _FUTILE_FRAMES and self._layout[2] > 1:
            warnings.warn(
                f"these pictures of {self._layout[0]}x{self._layout[1]} do not compress. If they are vectors, as in "
                "(steps, envs, features), keep them in an ndarray: here they take more memory than that.",
                stacklevel=1,
            )

    def _earns_a_reference(self, code_bytes: int, frame_bytes: int) -> bool:
        if 50 * code_bytes < frame_bytes or frame_bytes < 256 * self._layout[2]:  # It is too small to gain much.
            return False
        self._credit += _REFERENCE_SHARE * code_bytes
        if self._credit < self._sheet_bytes and len(self._candidates) >= _FIRST_CANDIDATES:
            return False
        self._credit = 0
        return True

    def _offer(self, reference: int) -> None:
        """Make a reference the most recently used candidate. One that is no longer offered goes with its last frame."""
        self._candidates.pop(reference, None)
        self._candidates[reference] = None
        # In a ring, new references keep coming. This limit is what keeps their number flat.
        affordable = 2 * _FIRST_CANDIDATES + _REFERENCE_SHARE * self._data_bytes / self._sheet_bytes
        if len(self._candidates) > min(affordable, _MAX_CANDIDATES):
            del self._candidates[next(iter(self._candidates))]

    def _find_or_add(
        self, data: bytes, hash_: int, reference: int = 0, base: int = 0, is_reference: bool = False
    ) -> int:
        # The bytes get their owner before the table gets their address, so that an interrupt cannot leave it dangling.
        self._table.make_room(1)
        free = kernels.free_place(self._table.state)
        self._data[free : free + 1] = [data]
        place = kernels.find_or_add(self._table.state, self._entry, data, hash_, reference, base, int(is_reference))
        if place == free:
            self._data_bytes += len(data) + _OVERHEAD
        else:
            self._data[free] = b""
        return place

    def _recode(self, state: dict[str, Any]) -> np.ndarray:
        """`restore`, for frames that were saved beside an array with pixels of another size."""
        other = ResidualPool(*self._frame_shape, state["itemsize"])
        places = other.restore(state)
        frame = np.empty((1, *self._frame_shape), np.uint8)
        for row in range(len(places)):
            other.decode(places[row : row + 1], frame)
            places[row] = self.add(frame, planes=1)[0]
        return places


def _checksum(state: dict[str, Any]) -> int:
    columns = [state[name] for name in ("places", "hashes", "references", "bases", "is_reference")]
    sizes = np.array([state["itemsize"], *map(len, state["data"])], np.int64)
    crc = 0
    part: Any
    for part in (*map(np.ascontiguousarray, columns), sizes, *state["data"]):
        crc = zlib.crc32(part, crc)
    return crc
