"""The pool for rendered scenes and cameras, whose images resemble each other but seldom repeat to the byte.

Each distinct frame, which is one channel of an image, is kept once. It is found by a hash of its pixels, and
confirmed byte for byte. A new frame is made smaller in three steps, all of them exact:

1. Red and blue have the green of the same image subtracted, since the three show mostly the same edges. Green is
   then their *base*.
2. The nearest of a few *references* is chosen. A reference is an earlier frame, kept uncompressed.
3. `prediction.py` codes the frame against that reference.

A base has no base of its own, and a reference is plain, so reading a frame never decodes more than one other.
Frames, bases and references are all entries of one table, and each is freed when nothing refers to it any longer.
"""

import itertools
import sys
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._kernels.table import Table
from .._kernels.threads import for_each, get_num_threads
from . import huffman, kernels, prediction
from .kernels import BASE, IS_REFERENCE, REFERENCE, SIZE

_HEADER = sys.getsizeof(b"") - 1  # A bytes object's content begins this far after its `id`, and ends with a zero.
_OVERHEAD = sys.getsizeof(b"") + 16  # of a bytes object: that header, and malloc's

# References cost their whole size, so they must be earned. Beyond the first few, this share of all that is written goes
# into new ones. That goes on for ever, so the references follow a scene that changes.
_FIRST_CANDIDATES, _MAX_CANDIDATES = 6, 64
_REFERENCE_SHARE = 0.04
_PIECE_BYTES = 200_000  # of the frames that a thread codes at a time
_PIECE_ENTRIES = 2**12  # that are saved or restored at a time
_FUTILE_FRAMES = 32  # frames in a row that do not compress, after which there is a warning


class ResidualPool:
    """Frames of `height` rows by `width` bytes, whose pixels have `itemsize` bytes. Each is known by a place above 0.

    Each place that `add` or `restore` returns holds one reference to its frame, which `release` gives up. After a
    call that did not finish, `recount` must come before the next that changes anything.
    """

    def __init__(self, height: int, width: int, itemsize: int) -> None:
        self._frame_shape = height, width
        self._layout = height, width // itemsize, itemsize
        self._sheet_bytes = prediction.sheet_bytes(*self._layout)
        self._table = Table(kernels.WORDS, key_words=1)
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

    def add(self, frames: np.ndarray, planes: int) -> np.ndarray:
        """The places of contiguous uint8 frames. Each `planes` of them in turn may be the colours of one image."""
        hashes, places = self._find(frames)
        new = np.flatnonzero(places == 0)
        firsts: dict[int, int] = {}  # the first row of each new hash, since a frame may come twice
        twins = {}
        for row, hash_ in zip(new.tolist(), hashes[new].tolist(), strict=True):
            if (first := firsts.setdefault(hash_, row)) != row and np.array_equal(frames[row], frames[first]):
                twins[row] = first
        jobs = kernels.plan(np.setdiff1d(new, list(twins)) if twins else new, planes)
        while len(jobs):
            # Frames that are coded together cannot be each other's references, so the very first go a few at a time.
            count = len(jobs)
            if len(self._candidates) < _FIRST_CANDIDATES:
                count = int((jobs[:, 0] // planes <= 2 * (jobs.item(0) // planes)).sum())
            self._add_frames(frames, hashes, jobs[:count], places)
            jobs = jobs[count:]
        for row, first in twins.items():
            places[row] = places[first]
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

    def decode(self, places: np.ndarray, out: np.ndarray, rows: np.ndarray | None = None) -> None:
        """Fill these `rows` of the contiguous `out`, by default all, with frames. A place below 1 is left out."""
        rows = np.arange(len(places)) if rows is None else rows
        kernels.decode(self._table.state, self._layout, huffman.lookup_tables(), self._scratch(), places, rows, out)

    def save(self, places: np.ndarray) -> dict[str, Any]:
        """A snapshot of these frames. It shares their bytes with the pool, and so costs little memory."""
        is_kept = np.zeros(len(self._table), bool)
        is_kept[0] = is_kept[places] = True
        for field in (BASE, REFERENCE):
            for _, entries in self._entries_in_pieces(is_kept):
                is_kept[entries[:, field]] = True
        numbers = np.cumsum(is_kept, dtype=np.int32) - 1  # Each kept place gets its number among them.
        state: dict[str, Any] = {"itemsize": self._layout[2], "places": numbers[places]}
        dtypes = {"hashes": np.int64, "references": np.int32, "bases": np.int32, "is_reference": bool}
        state |= {name: np.empty(numbers[-1] + 1, dtype) for name, dtype in dtypes.items()}
        for piece, entries in self._entries_in_pieces(is_kept):
            rows = numbers[piece]
            state["hashes"][rows] = entries.view(np.int64)[:, 0]
            state["references"][rows] = numbers[entries[:, REFERENCE]]
            state["bases"][rows] = numbers[entries[:, BASE]]
            state["is_reference"][rows] = entries[:, IS_REFERENCE]
        state["data"] = list(itertools.compress(self._data, is_kept.tobytes()))
        return state | {"checksum": _checksum(state)}

    def restore(self, state: dict[str, Any]) -> np.ndarray:
        """Add the frames of a snapshot that has passed `check`, and return their new places."""
        if state["itemsize"] != self._layout[2]:
            return self._recode(state)
        references, bases, is_reference = state["references"], state["bases"], state["is_reference"]
        new_places = np.zeros(len(bases), np.int32)
        # References go first, and then the frames with no base, so that an entry comes after those that it names.
        for chosen in (is_reference, ~is_reference & (bases == 0), bases != 0):
            for saved in _in_pieces(chosen):
                saved = saved[saved > 0]
                data = [state["data"][entry] for entry in saved.tolist()]
                fields = new_places[references[saved]], new_places[bases[saved]], is_reference[saved]
                new_places[saved] = self._find_or_add(data, state["hashes"][saved], *fields)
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
            sizes = np.fromiter(map(len, state["data"]), np.int64)
            columns = state["hashes"], state["references"], state["bases"], state["is_reference"], state["places"]
            _, references, bases, is_reference, places = columns
            sheet_bytes = prediction.sheet_bytes(height, width // state["itemsize"], state["itemsize"])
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

    def _entries_in_pieces(self, is_chosen: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some of the chosen places at a time, with their entries."""
        for places in _in_pieces(is_chosen):
            yield places, self._table.entries(places)

    def _find(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The frames' hashes, and the places of those that are here already, with 0 for the others."""
        hashes, places = np.empty(len(frames), np.uint64), np.empty(len(frames), np.int32)
        length = max(8 * _PIECE_BYTES // frames[0].size, 1)

        def look_up(start: int) -> None:
            piece = slice(start, start + length)
            kernels.look_up(self._table.state, frames[piece], hashes[piece], places[piece])

        for_each(look_up, range(0, len(frames), length), get_num_threads())
        found = np.flatnonzero(places)
        if len(found):
            held = np.empty((len(found), *self._frame_shape), np.uint8)
            self.decode(places[found], held)
            places[found[(held != frames[found]).any(axis=(1, 2))]] = 0
        return hashes.view(np.int64), places

    def _scratch(self) -> np.ndarray:
        """Each thread needs its own."""
        return np.zeros(kernels.scratch_bytes(self._layout), np.uint8)

    def _add_frames(self, frames: np.ndarray, hashes: np.ndarray, jobs: np.ndarray, places: np.ndarray) -> None:
        """Code the frames on all cores, and then enter them in order. So no result depends on the number of threads."""
        candidates, size = list(self._candidates), frames[0].size
        codes = self._encode(frames, jobs, candidates)
        rows, base_rows, lengths, numbers = jobs.T
        references = np.array([*candidates, 0])[numbers]
        self._watch_for_vectors(lengths > 0.95 * size)
        for at in self._earning_references(lengths, size):
            job, scratch = jobs[at : at + 1], self._scratch()
            self._encode(frames, job, [], scratch)  # This lays the sheet out again.
            references[at] = self._find_or_add([scratch[: self._sheet_bytes].tobytes()], hashes[rows[at]], 0, 0, 1)[0]
            codes[at] = self._encode(frames, job, [references.item(at)])[0]
        is_coded = lengths < size
        data = [
            codes[at, :length].tobytes() if length < size else frames[row].tobytes()
            for at, (row, length) in enumerate(zip(rows.tolist(), lengths.tolist(), strict=True))
        ]
        places[rows] = np.arange(len(jobs))  # For now, so that a base's job can be found.
        bases = np.where(is_coded & (base_rows >= 0), places[base_rows] - places[rows], 0)
        places[rows] = self._find_or_add(data, hashes[rows], references * is_coded, bases, 0)
        for reference in reversed(dict.fromkeys((references * is_coded)[::-1].tolist())):
            if reference:
                self._offer(reference)

    def _encode(self, frames: np.ndarray, jobs: np.ndarray, candidates: list[int], scratch: Any = None) -> np.ndarray:
        """A row of code for each job, whose results are filled in."""
        codes = np.empty((len(jobs), prediction.worst_case(*self._layout)), np.uint8)
        references = kernels.addresses(self._table.state, np.array(candidates, np.int64))
        sheets = [self._data[place] for place in candidates]
        length = max(_PIECE_BYTES // frames[0].size, 1)

        def encode_piece(start: int, _: object = sheets) -> None:  # A thread that outlives an interrupt keeps them.
            own, piece = self._scratch() if scratch is None else scratch, slice(start, start + length)
            kernels.encode(self._layout, huffman.tables()[0], own, frames, references, jobs[piece], codes[piece])

        for_each(encode_piece, range(0, len(jobs), length), get_num_threads())
        return codes

    def _watch_for_vectors(self, gained_nothing: np.ndarray) -> None:
        """The states of many envs, (envs, features), can have an image's shape. They show by not compressing."""
        before = self._futile_frames
        self._futile_frames = before + len(gained_nothing) if gained_nothing.all() else 0
        if before < _FUTILE_FRAMES <= self._futile_frames and self._layout[2] > 1:
            warnings.warn(
                f"these images of {self._layout[0]}x{self._layout[1]} do not compress. If they are vectors, as in "
                "(steps, envs, features), keep them in an ndarray: here they take more memory than that.",
                stacklevel=1,
            )

    def _earning_references(self, code_bytes: np.ndarray, frame_bytes: int) -> list[int]:
        """Which of the frames with codes of these sizes become references."""
        earning: list[int] = []
        for at, size in enumerate(code_bytes.tolist() if frame_bytes >= 256 * self._layout[2] else ()):
            if 50 * size >= frame_bytes:  # A smaller code, or a small frame, has little to gain.
                self._credit += _REFERENCE_SHARE * size
                if self._credit >= self._sheet_bytes or len(self._candidates) + len(earning) < _FIRST_CANDIDATES:
                    self._credit = 0
                    earning.append(at)
        return earning

    def _offer(self, reference: int) -> None:
        """Make a reference the most recently used candidate. One that is no longer offered goes with its last frame."""
        self._candidates.pop(reference, None)
        self._candidates[reference] = None
        # In a ring, new references keep coming. This limit is what keeps their number flat.
        affordable = 2 * _FIRST_CANDIDATES + _REFERENCE_SHARE * self._data_bytes / self._sheet_bytes
        if len(self._candidates) > min(affordable, _MAX_CANDIDATES):
            del self._candidates[next(iter(self._candidates))]

    def _find_or_add(
        self, data: list[bytes], hashes: Any, references: Any, bases: Any, is_reference: Any
    ) -> np.ndarray:
        """The places of the entries with these bytes and fields. A base of -n is the entry n further up the list."""
        entries, places = np.empty((len(data), 2 * kernels.WORDS), np.int32), np.empty(len(data), np.int32)
        words = entries.view(np.int64)
        words[:, 0], words[:, 1] = hashes, [id(each) + _HEADER for each in data]
        entries[:, SIZE], entries[:, REFERENCE] = list(map(len, data)), references
        entries[:, BASE], entries[:, IS_REFERENCE] = bases, is_reference
        self._table.make_room(len(data))
        # An interrupt may leave bytes without an owner. Their entry then has no count, and `recount` frees it unread.
        self._data += [b""] * (len(self._table) + len(data) - len(self._data))
        kernels.find_or_add(self._table.state, entries, places)
        for place, each in zip(places.tolist(), data, strict=True):
            if not self._data[place]:
                self._data[place] = each
                self._data_bytes += len(each) + _OVERHEAD
        return places

    def _recode(self, state: dict[str, Any]) -> np.ndarray:
        """`restore`, for frames that were saved beside an array with pixels of another size."""
        other = ResidualPool(*self._frame_shape, state["itemsize"])
        places = other.restore(state)
        frame = np.empty((1, *self._frame_shape), np.uint8)
        for row in range(len(places)):
            other.decode(places[row : row + 1], frame)
            places[row] = self.add(frame, planes=1)[0]
        return places


def _in_pieces(is_chosen: np.ndarray) -> Iterator[np.ndarray]:
    """The places that a mask chooses. Handling all at once would take as much memory as small frames do."""
    for start in range(0, len(is_chosen), _PIECE_ENTRIES):
        yield start + np.flatnonzero(is_chosen[start : start + _PIECE_ENTRIES])


def _checksum(state: dict[str, Any]) -> int:
    columns = [state[name] for name in ("places", "hashes", "references", "bases", "is_reference")]
    sizes = np.fromiter(itertools.chain([state["itemsize"]], map(len, state["data"])), np.int64)
    crc = 0
    part: Any
    for part in itertools.chain(map(np.ascontiguousarray, columns), [sizes], state["data"]):
        crc = zlib.crc32(part, crc)
    return crc
