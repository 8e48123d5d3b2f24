"""The pool for images of floats. Their bytes look like noise, but they seldom have many distinct values.

An image that was uint8 once has 256, and a depth camera's a few hundred or thousand. So each value is looked up in a
*table*, by its bits, and the frame is kept as an image of those numbers. One more row says which table it was.

    tables 0 to 2   k, k / 255 and k * (1 / 255), for k from 0 to 255: the numbers are the uint8 image again
    the others      the values seen so far, in order, so that near depths get near numbers

A value that turns up late is appended to the last table, out of order. Once many pixels have such values, a sorted copy
becomes the last table. No number ever changes its meaning. A frame with too many new values is kept as its bytes.

An image less its own mean has new values in every frame, which no table could hold. `_centred.py` numbers those.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from . import _centred
from ._pool import FramePool, Pool
from ._tiles.pool import checksum
from ._torch.sending import send
from .compiling import helper, kernel, threaded_kernel

VERSION = 3  # of the saved form. Frames that are all kept as bytes are saved in `Pool`'s own.
_CENTRED_VERSION = 6  # It has a fourth pool, and serves only if some frames are in that.
_AS_BYTES, _NARROW, _WIDE, _CENTRED = range(4)  # The two lowest bits of an id say which pool it is from.
_FIXED_TABLES, _MOST_TABLES, _MOST_VALUES = 3, 256, 2**14
_PIECE_PIXELS = 2**20


class _Table(NamedTuple):
    bits: np.ndarray  # of each number's value, as an unsigned integer
    slots: np.ndarray  # a hash table of the numbers, with -1 where it is empty


@helper
def _slot_of(value: Any, bits: np.ndarray, slots: np.ndarray) -> int:
    """The slot that has this value's number, or the empty one where it belongs."""
    mask = len(slots) - 1
    slot = np.int64(np.uint64(value) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(46)) & mask
    while slots[slot] >= 0 and bits[slots[slot]] != value:
        slot = (slot + 1) & mask
    return slot  # type: ignore[return-value]


@kernel
def _fill_slots(bits: np.ndarray, slots: np.ndarray) -> None:
    for number in range(len(bits)):
        slots[_slot_of(bits[number], bits, slots)] = number


@kernel
def _number(
    frames: np.ndarray, bits: np.ndarray, slots: np.ndarray, tag: int, out: np.ndarray, tags: np.ndarray
) -> None:
    """Number the flat frames that have no tag yet. Those whose values are all in this table get its tag."""
    for row in range(len(frames)):
        if tags[row] >= 0:
            continue
        tags[row] = tag
        frame, numbers, number = frames[row], out[row], 0
        for at in range(len(frame)):
            number = slots[_slot_of(frame[at], bits, slots)]
            if number < 0:
                tags[row] = -1
                break
            numbers[at] = number
        numbers[len(frame) :] = tag


@threaded_kernel
def _look_up(numbers: np.ndarray, tag: int, bits: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Undo `_number` for the frames with this tag, into these rows of `out`."""
    last = np.uint32(len(bits) - 1)
    for row in range(len(numbers)):
        if numbers[row, -1] == tag:
            source, frame = numbers[row], out[rows[row]]
            for at in range(len(frame)):
                frame[at] = bits[min(np.uint32(source[at]), last)]


def _table(bits: np.ndarray) -> _Table:
    slots = np.full(8 << len(bits).bit_length(), -1, np.int16)
    _fill_slots(bits, slots)
    return _Table(bits, slots)


@functools.cache
def _fixed_tables(dtype: np.dtype) -> tuple[_Table, ...]:
    levels = np.arange(256).astype(dtype)
    scaled = levels, levels / dtype.type(255), levels * dtype.type(1 / 255)  # A GPU divides in the last way.
    return tuple(_table(values.astype(dtype).view(f"u{dtype.itemsize}")) for values in scaled)


class FloatPool(FramePool):
    """A `Pool` for frames whose `dtype` is a float. It has the same methods, and keeps the same promises."""

    def __init__(self, height: int, width: int, dtype: np.dtype, codec: str) -> None:
        super().__init__(height, width, dtype, codec)
        self._bits, self._columns = np.dtype(f"u{dtype.itemsize}"), width // dtype.itemsize
        self._pools = (
            Pool(height, width, dtype, codec),
            Pool(height + 1, self._columns, np.uint8, codec),
            Pool(height + 1, 2 * self._columns, np.uint16, codec),
            Pool(height + 1, self._columns, np.uint8, codec),
        )
        self._can_centre = _centred.can_serve(dtype, self._columns)
        self._offsets_vary = False  # Have frames had more offsets than one narrow table can serve?
        self._tables = _fixed_tables(dtype)
        self._levels = np.stack([table.bits for table in self._tables]).view(dtype)  # the fixed tables' values
        self._in_order = 0  # how many values of the last table are sorted
        self._pixels_out_of_order = 0

    @property
    def nbytes(self) -> int:
        tables = sum(table.bits.nbytes + table.slots.nbytes for table in self._tables[_FIXED_TABLES:])
        return tables + sum(pool.nbytes for pool in self._pools)

    def add(self, frames: np.ndarray, channels: int = 1, follows: np.ndarray | None = None) -> np.ndarray:
        frames = frames.view()
        frames.setflags(write=False)  # Numba would compile once for read-only frames, and again for writable ones.
        ids = np.empty(len(frames), np.int32)
        # A multiple of 12 keeps an image's three or four channels together.
        length = 12 * max(_PIECE_PIXELS // (12 * self.height * self._columns), 1)
        for start in range(0, len(frames), length):
            ids[start : start + length] = self._add_piece(frames[start : start + length], channels)
        return ids

    def retain(self, ids: np.ndarray) -> None:
        for kind, _, inner in _split(ids):
            self._pools[kind].retain(inner)

    def release(self, ids: np.ndarray) -> None:
        for kind, _, inner in _split(ids):
            self._pools[kind].release(inner)

    def recount(self, ids: np.ndarray) -> None:
        for kind, pool in enumerate(self._pools):
            pool.recount(ids[ids & 3 == kind] >> 2)

    def read(self, ids: np.ndarray, channels: int = 1) -> np.ndarray:
        if not (ids & 3).any():
            return self._pools[_AS_BYTES].read(ids >> 2, channels)
        out = np.empty((ids.size, self.height, self.width), np.uint8)
        for kind, rows, inner in _split(ids):
            pool = self._pools[kind]
            if kind == _AS_BYTES:
                out[rows] = pool.read(inner, channels)
                continue
            if kind == _CENTRED:
                _centred.look_up(pool.read(inner, channels), self._levels, rows, out)
                continue
            numbers = pool.read(inner, channels).view(pool.dtype).reshape(len(rows), -1)
            for tag in set(numbers[:, -1].tolist()):
                _look_up(numbers, tag, self._tables[tag].bits, rows, out.view(self._bits).reshape(len(out), -1))
        return out

    def tensor(self, ids: np.ndarray, device: Any, channels: int = 1) -> Any:
        """Numbers of one byte are decoded and looked up on the device. So are the zeros of unwritten frames."""
        import torch

        if not (ids & 3).any():
            return self._pools[_AS_BYTES].tensor(ids >> 2, device, channels)
        if ((ids & 3 != _NARROW) & (ids != 0)).any():
            return super().tensor(ids, device, channels)
        tables = np.stack([np.resize(table.bits, 256) for table in self._tables]).view(f"i{self._bits.itemsize}")
        numbers = self._pools[_NARROW].tensor(ids >> 2, device, channels).view(-1, self.height + 1, self._columns).int()
        places = numbers[:, :-1] + 256 * numbers[:, -1:]
        values = send(device, tables.reshape(-1))[0].index_select(0, places.flatten())
        return values.view(torch.uint8).view(-1, self.height, self.width)

    def save(self, ids: np.ndarray, alone: bool = False) -> dict[str, Any]:
        kinds = (ids & 3).astype(np.uint8)
        if not kinds.any():
            return self._pools[_AS_BYTES].save(ids >> 2, alone)
        tables = [table.bits for table in self._tables[_FIXED_TABLES:]]
        has_centred = kinds.max() == _CENTRED
        pools = self._pools if has_centred else self._pools[:_CENTRED]
        return {
            "version": _CENTRED_VERSION if has_centred else VERSION,
            "frame": (self.height, self.width),
            "dtype": self.dtype.str,
            "kinds": kinds,
            "pools": [pool.save(ids[kinds == kind] >> 2, alone) for kind, pool in enumerate(pools)],
            "tables": tables,
            "checksum": checksum(kinds, *tables),
        }

    def fits(self, state: dict[str, Any]) -> bool:
        """A snapshot's numbers must be able to mean here what they meant there."""
        if state["version"] not in (VERSION, _CENTRED_VERSION):
            return self._pools[_AS_BYTES].fits(state)
        pairs = zip(self._tables[_FIXED_TABLES:], state["tables"], strict=False)
        agree = all(np.array_equal(own.bits[: len(saved)], saved[: len(own.bits)]) for own, saved in pairs)
        return agree and state["dtype"] == self.dtype.str

    def restore(self, state: dict[str, Any], shape: tuple[int, ...]) -> np.ndarray:
        if state.get("version") not in (VERSION, _CENTRED_VERSION):
            return _joined(self._pools[_AS_BYTES].restore(state, shape), _AS_BYTES)
        kinds, tables = state["kinds"], state["tables"]
        pools = self._pools if state["version"] == _CENTRED_VERSION and self._can_centre else self._pools[:_CENTRED]
        if (
            (kinds.shape, kinds.dtype) != (shape, np.uint8)
            or kinds.max(initial=0) >= len(pools)
            or len(state["pools"]) != len(pools)
            or len(tables) > _MOST_TABLES - _FIXED_TABLES
            or not all(bits.dtype == self._bits and bits.ndim == 1 and 0 < len(bits) <= _MOST_VALUES for bits in tables)
            or state["checksum"] != checksum(kinds, *tables)
        ):
            raise ValueError("the saved frames are damaged")
        merged = list(self._tables)
        for tag, bits in enumerate(tables, _FIXED_TABLES):
            if tag == len(merged) or len(bits) > len(merged[tag].bits):
                merged[tag : tag + 1] = [_table(bits.copy())]
                self._in_order = len(bits)
        self._tables = tuple(merged)
        ids = np.empty(shape, np.int32)
        for kind, (pool, saved) in enumerate(zip(pools, state["pools"], strict=True)):
            if not pool.fits(saved) or saved["frame"] != (pool.height, pool.width):
                raise ValueError("the saved frames are damaged")
            ids[kinds == kind] = _joined(pool.restore(saved, (int((kinds == kind).sum()),)), kind)
        return ids

    def _add_piece(self, frames: np.ndarray, channels: int) -> np.ndarray:
        self._sort_if_it_pays()
        flat = frames.view(self._bits).reshape(len(frames), -1)
        numbers = np.empty((len(frames), (self.height + 1) * self._columns), np.uint16)
        tags = np.full(len(frames), -1, np.int64)
        for tag in sorted({*range(_FIXED_TABLES), len(self._tables) - 1}):
            _number(flat, *self._tables[tag], tag, numbers, tags)
        centred = None
        if self._can_centre and _centred.may_fit(flat.view(self.dtype), tags):
            centred = self._centre(flat, np.flatnonzero(tags < 0), numbers)
            tags[centred] = 0  # They need no table, and any tag makes `_number` pass them over.
        if tags.min() < 0 and self._learn(flat[tags < 0]):
            _number(flat, *self._tables[-1], len(self._tables) - 1, numbers, tags)

        kinds = np.where(tags < 0, _AS_BYTES, np.where(numbers.max(axis=1) < 256, _NARROW, _WIDE))
        if centred is not None:
            kinds[centred] = _CENTRED
        ids = np.empty(len(frames), np.int32)
        for kind, rows, _ in _split(kinds):
            pool = self._pools[kind]
            stored = frames[rows] if kind == _AS_BYTES else numbers[rows].astype(pool.dtype).view(np.uint8)
            ids[rows] = _joined(pool.add(stored.reshape(-1, pool.height, pool.width), channels), kind)
        predicted = (tags >= _FIXED_TABLES) & (ids < 0)  # To tiles, the order of the numbers makes no difference.
        self._pixels_out_of_order += int(np.count_nonzero(numbers[predicted, : flat.shape[1]] >= self._in_order))
        return ids

    def _centre(self, frames: np.ndarray, rows: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Fill in the numbers of those flat frames in `rows` that are best kept as centred, and return their rows."""
        values = frames[rows].view(self.dtype)
        own_numbers, fits = _centred.number(values.reshape(len(rows), self.height, -1), self._levels)
        if fits.any() and not self._offsets_vary:
            # One offset for all images, as in x / 255 - 0.5, is better served by a table, which a device can read.
            known = self._tables[-1].bits if len(self._tables) > _FIXED_TABLES else frames[0, :0]
            outgrow_table = len(np.union1d(known, frames[rows[fits]])) > 256
            with np.errstate(over="ignore"):
                are_less_own_mean = np.abs(values[fits].mean(axis=1)).max() < 1e-4
            self._offsets_vary = bool(outgrow_table or are_less_own_mean)
        if not self._offsets_vary:
            return rows[:0]
        numbers[rows[fits]] = own_numbers.reshape(len(rows), -1)[fits]
        return rows[fits]

    def _learn(self, frames: np.ndarray) -> bool:
        """Append the new values of each flat frame that has few enough. Returns whether there were any."""
        has_table = len(self._tables) > _FIXED_TABLES
        known = self._tables[-1].bits if has_table else np.zeros(0, self._bits)
        bits = known
        for frame in frames:
            if len(bits) + frame.size // 64 > _MOST_VALUES:  # Smooth images have filled it. Do not sort each in vain.
                break
            distinct = np.sort(frame)
            distinct = distinct[np.append(True, distinct[1:] != distinct[:-1])]
            if len(distinct) <= frame.size // 2:
                new = np.setdiff1d(distinct, bits, assume_unique=True)
                bits = np.concatenate((bits, new)) if len(bits) + len(new) <= _MOST_VALUES else bits
        if len(bits) == len(known):
            return False
        self._in_order = self._in_order if has_table else len(bits)
        bits = np.concatenate((known, self._sorted(bits[len(known) :])))
        self._tables = (*self._tables[: len(self._tables) - has_table], _table(bits))
        return True

    def _sort_if_it_pays(self) -> None:
        """A new table costs its own bytes, and the references made with the old one. Each must wait longer."""
        learnt = len(self._tables) - _FIXED_TABLES
        last = self._tables[-1]
        cost = last.bits.nbytes + last.slots.nbytes + self.height * self._columns
        if self._pixels_out_of_order > cost * learnt / 4 and len(self._tables) < _MOST_TABLES:
            self._in_order, self._pixels_out_of_order = len(last.bits), 0
            self._tables = (*self._tables, _table(self._sorted(last.bits)))

    def _sorted(self, bits: np.ndarray) -> np.ndarray:
        return bits[bits.view(self.dtype).argsort(kind="stable")]


def _split(ids: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each pool that has some of these ids, their flat positions, and its own ids for them."""
    ids = np.reshape(ids, -1)
    kinds = ids & 3
    for kind in (_AS_BYTES, _NARROW, _WIDE, _CENTRED):
        if len(rows := np.flatnonzero(kinds == kind)):
            yield kind, rows, ids[rows] >> 2


def _joined(inner: np.ndarray, kind: int) -> np.ndarray:
    if np.abs(inner).max(initial=0) >= 2**29:
        raise MemoryError("a pool of floats holds at most 2**29 entries")
    return inner << 2 | kind
