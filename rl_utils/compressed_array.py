"""An array of pictures that replaces `np.zeros(...)` in a replay buffer, and takes a hundredth of its memory.

    observations = CompressedArray((1_000_000, n_envs, 4, 84, 84), np.uint8)
    next_observations = CompressedArray(observations.shape, np.uint8, share=observations)

You may copy this file alone into another project. It needs NumPy and numba, and torch only for `tensor()`.

The scheme. A frame is cut into *tiles* of 6 rows by 8 bytes, and each distinct tile is kept once, in a table. Each
distinct 2x2 *group* of tile ids is kept once in a second table, and so is each 2x2 group of those groups, up to one
group for the whole frame, whose id is the frame's id. The array itself holds only frame ids. So a frame that appears
in eight stacks is stored once, and a frame in which one sprite has moved costs only the few groups above the sprite.

An entry is found by its hash and confirmed byte for byte, so nothing is lossy. Each entry counts the references to
it, and its place is reused when the count reaches zero. Tile ids are negative and group ids positive. Id 0 stands for
a square of zeros of any size, and is never freed.

    frame                  groups                    tiles
    +----+----+            id  quarters              id  bytes
    | -1 | -1 |             1  -1 -1 -2  0           -1  (a wall)
    +----+----+   =  1                               -2  (a sprite)
    | -2 |  0 |
    +----+----+

The file has three layers. Numba *kernels* find, free, encode and decode entries. `TilePool` owns the two tables, and
turns frames into ids and back. `CompressedArray` gives those ids NumPy's indexing. To use it, read only the last.
"""

import math
import mmap
import threading
import weakref
import zlib
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numba.extending
import numpy as np
from llvmlite import ir  # This comes with numba.
from numpy.typing import ArrayLike, DTypeLike

__all__ = ["CompressedArray", "TilePool"]

_VERSION = 1  # of the saved form
_TILE = 6  # A tile has this many rows, and each is one 8-byte word.
_TILE_INTS, _GROUP_INTS = 2 * _TILE, 4  # the width of an entry in each table, in int32s
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
_BATCH = 32  # frames that are decoded together
_LOG_LENGTH = 2**18  # a power of two
_ONE_AXIS = (slice, int, np.integer)  # the parts of a basic index that take an axis
_USED, _FREE, _WRITES, _MULTIPLIER = range(4)  # the fields of `_Table.state`


class _Table(NamedTuple):
    """Distinct entries, in a hash table with chaining. Unlike open addressing, it does not age as entries go."""

    entries: np.ndarray  # (capacity, ints in an entry)
    counts: np.ndarray  # (capacity,): the references to each entry, or -1 if it is free
    links: np.ndarray  # (capacity,): the next entry in the same bucket or in the free list; 0 ends both
    buckets: np.ndarray  # the first entry of each bucket
    log: np.ndarray  # a ring of the entries written last, from which a copy on a device catches up
    state: np.ndarray  # entries ever used, the first free entry, entries ever written, the hash's multiplier


# ---- Kernels: reading and writing 8 bytes at a time ----


def _kernel(**options: Any) -> Any:
    def compile_lazily(function: Any) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # In a read-only install, numba has nowhere to cache.
            return numba.njit(**options)(function)

    return compile_lazily


# Helpers allocate nothing, so numba need not count references to their arrays.
_helper = _kernel(_nrt=False, forceinline=True)
_intrinsic: Any = numba.extending.intrinsic


def _word_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    start = context.make_array(signature.args[0])(context, builder, args[0]).data
    byte = builder.gep(builder.bitcast(start, context.get_value_type(numba.uint8).as_pointer()), [args[1]])
    return builder.bitcast(byte, context.get_value_type(numba.uint64).as_pointer())


@_intrinsic
def _load(_: Any, array: Any, at: Any) -> Any:
    """The 8 bytes of a contiguous array from byte `at` on, aligned or not. No bounds are checked."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_word_address(context, builder, signature, args), align=1)

    return numba.uint64(array, numba.int64), generate


@_intrinsic
def _store(_: Any, array: Any, at: Any, word: Any) -> Any:
    """The reverse of `_load`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _word_address(context, builder, signature, args), align=1)
        return context.get_dummy_value()

    return numba.void(array, numba.int64, numba.uint64), generate


@_intrinsic
def _prefetch(_: Any, array: Any, at: Any) -> Any:
    """Have the processor start to fetch that byte, without waiting for it. A wrong address does no harm."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, int32 = _word_address(context, builder, signature, args), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, int32, int32, int32])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(prefetch, [address, int32(0), int32(3), int32(1)])  # for reading, into all caches, as data
        return context.get_dummy_value()

    return numba.void(array, numba.int64), generate


# ---- Kernels: finding and freeing entries. `words` is an entry's size in 8 bytes: 6 for a tile, 2 for a group. ----


@_helper
def _bucket(table: _Table, entry: np.ndarray, words: int) -> np.int64:
    """Multiplying mixes each word into the upper half of the hash. That half is then scaled to a bucket's number."""
    mixed, half = np.uint64(0), np.uint64(32)
    for at in range(0, 8 * words, 8):
        mixed = (mixed ^ (mixed >> half) ^ _load(entry, at)) * np.uint64(table.state[_MULTIPLIER])
    return np.int64((mixed >> half) * np.uint64(len(table.buckets)) >> half)


@_helper
def _holds(table: _Table, place: int, entry: np.ndarray, words: int) -> bool:
    """Whether the table has this very entry at that place."""
    difference = np.uint64(0)
    for at in range(0, 8 * words, 8):
        difference |= _load(table.entries, 8 * words * place + at) ^ _load(entry, at)
    return difference == 0


@_helper
def _retain(tiles: _Table, groups: _Table, ids: np.ndarray) -> None:
    for id_ in ids:
        if id_ > 0:
            groups.counts[id_] += 1
        elif id_ < 0:
            tiles.counts[-id_] += 1


@_helper
def _find_or_add(tiles: _Table, groups: _Table, entry: np.ndarray, words: int) -> int:
    """The id of a tile or of a group. If it is new, its table must have room."""
    is_group = words == 2
    table, sign = (groups, 1) if is_group else (tiles, -1)
    if _holds(table, 0, entry, words):
        return 0
    bucket = _bucket(table, entry, words)
    place = table.buckets[bucket]
    while place:
        if _holds(table, place, entry, words):
            return sign * place
        place = table.links[place]

    # It is new. It takes a freed place if there is one, and goes to the front of its bucket.
    state = table.state
    place = state[_FREE]
    if place:
        state[_FREE] = table.links[place]
    else:
        place = state[_USED]
        state[_USED] += 1
    for column in range(2 * words):
        table.entries[place, column] = entry[column]
    table.counts[place] = 0
    table.links[place] = table.buckets[bucket]
    table.buckets[bucket] = place
    table.log[state[_WRITES] & (len(table.log) - 1)] = place
    state[_WRITES] += 1
    if is_group:
        _retain(tiles, groups, entry)
    return sign * place


@_helper
def _find_or_add_all(tiles: _Table, groups: _Table, entries: np.ndarray, ids: np.ndarray) -> None:
    for row in range(len(entries)):
        ids[row] = _find_or_add(tiles, groups, entries[row], entries.shape[1] // 2)


@_kernel()
def _release(tiles: _Table, groups: _Table, ids: np.ndarray) -> None:
    """Give up one reference to each id. A group that loses its last one gives up its four quarters in turn."""
    pending = np.empty(128, np.int32)  # a stack, on which each level leaves at most three ids
    for frame_id in ids:
        pending[0], size = frame_id, 1
        while size:
            size -= 1
            id_ = pending[size]
            counts, place = (groups.counts if id_ > 0 else tiles.counts), abs(id_)
            if place == 0 or place >= len(counts) or counts[place] <= 0:
                continue
            counts[place] -= 1
            if counts[place] == 0 and id_ < 0:
                _free(tiles, place)
            elif counts[place] == 0:
                _free(groups, place)
                for quarter in range(4):
                    pending[size + quarter] = groups.entries[place, quarter]
                size += 4


@_helper
def _free(table: _Table, place: int) -> None:
    """Move an entry from its bucket to the free list."""
    bucket = _bucket(table, table.entries[place], table.entries.shape[1] // 2)
    before = table.buckets[bucket]
    if before == place:
        table.buckets[bucket] = table.links[place]
    else:
        while before and table.links[before] != place:
            before = table.links[before]
        table.links[before] = table.links[place]
    table.counts[place] = -1
    table.links[place] = table.state[_FREE]
    table.state[_FREE] = place


@_helper
def _fill_buckets(table: _Table) -> None:
    for place in range(1, table.state[_USED]):
        if table.counts[place] >= 0:
            bucket = _bucket(table, table.entries[place], table.entries.shape[1] // 2)
            table.links[place] = table.buckets[bucket]
            table.buckets[bucket] = place


@_helper
def _has_room(table: _Table, count: int) -> bool:
    return table.state[_USED] + count <= min(len(table.entries), 2 * len(table.buckets))


# ---- Kernels: frames to ids, and back ----
#
# A frame's *tree* is an array of its ids, in which group g's quarters are items 4g to 4g + 3, top level first. The
# last item is the frame's own id. `homes[g]` is the item that holds group g's id. `places` goes the other way: for an
# item it has the number of its group, or the byte of the frame at which its tile starts, or -1 if it lies outside.


@_helper
def _within(entries: np.ndarray, place: int) -> Any:
    """A place that the table has. Thus a writer in another thread can spoil the frames, but not the process."""
    return min(np.uint32(place), len(entries) - 1)


@_kernel()
def _encode(
    tables: tuple, homes: np.ndarray, corners: np.ndarray, frames: np.ndarray, like: int, ids: np.ndarray
) -> int:
    """Store `frames` and fill `ids`. Returns how many frames there was room for.

    Each frame is compared with the one before, and the first with frame `like`. Only what differs is looked up.
    `corners` are the `places` of the tiles.
    """
    tiles, groups = _Table(*tables[:6]), _Table(*tables[6:])
    _, height, width = frames.shape
    tile, tree = np.empty(_TILE_INTS, np.int32), np.zeros(4 * len(homes) + 1, np.int32)
    tile_ids = tree[-1 - len(corners) :]
    if 0 < like < len(groups.counts) and groups.counts[like] > 0:
        tree[-1] = like
        for group in range(len(homes)):
            for quarter in range(4):
                tree[4 * group + quarter] = groups.entries[_within(groups.entries, tree[homes[group]]), quarter]

    for frame in range(len(frames)):
        if not (_has_room(tiles, len(corners)) and _has_room(groups, len(homes))):
            return frame
        # First the tiles, and then the groups from the lowest up, since each is made of the ids below it.
        for item in range(len(corners)):
            if corners[item] >= 0:
                at, old = frame * height * width + corners[item], 8 * _TILE * max(-tile_ids[item], 0)
                difference = np.uint64(0)
                for row in range(_TILE):
                    difference |= _load(frames, at + row * width) ^ _load(tiles.entries, old + 8 * row)
                if difference:
                    for row in range(_TILE):
                        _store(tile, 8 * row, _load(frames, at + row * width))
                    tile_ids[item] = _find_or_add(tiles, groups, tile, _TILE)
        for group in range(len(homes) - 1, -1, -1):
            quarters = tree[4 * group : 4 * group + 4]
            if not _holds(groups, max(tree[homes[group]], 0), quarters, 2):
                tree[homes[group]] = _find_or_add(tiles, groups, quarters, 2)
        ids[frame] = tree[-1]
        _retain(tiles, groups, tree[-1:])
    return len(frames)


@_kernel()
def _decoding_order(ids: np.ndarray) -> np.ndarray:
    """Positions in `ids`, with repeats moved behind their twin, and along with them the frames that followed."""
    after = np.full(len(ids) + 1, -1)  # a linked list, which starts at after[-1]
    seen = np.full(1024, -1)  # where each id was last seen, by its low bits
    for frame in range(len(ids)):
        twin = seen[ids[frame] & 1023]
        before = twin if twin >= 0 and ids[twin] == ids[frame] else frame - 1
        after[frame], after[before] = after[before], frame
        seen[ids[frame] & 1023] = frame
    order, frame = np.empty(len(ids), np.int64), -1
    for step in range(len(ids)):
        order[step] = frame = after[frame]
    return order


@_helper
def _descend(groups: np.ndarray, places: np.ndarray, changes: np.ndarray, below: np.ndarray) -> Any:
    """From the squares that changed, list their quarters that did in `below`, and return how many those are.

    A change is a row of four: the frame, the square's place, its new id, and its id in the frame before.
    """
    for index in range(len(changes)):  # The entries lie all over the table, so ask for them all before using any.
        _prefetch(groups, 4 * _GROUP_INTS * changes[index, 2])
    count = np.uint64(0)
    for index in range(len(changes)):
        frame, group = changes[index, 0], np.uint32(changes[index, 1])
        new, old = _within(groups, changes[index, 2]), _within(groups, changes[index, 3])
        for quarter in range(4):
            # Each is written, and kept only by being counted. A branch here would often be mispredicted.
            place, new_id, old_id = places[4 * group + quarter], groups[new, quarter], groups[old, quarter]
            below[count, 0], below[count, 1], below[count, 2], below[count, 3] = frame, place, new_id, old_id
            count += np.uint64((new_id != old_id) & (place >= 0))
    return np.int64(count)


@_kernel(nogil=True)
def _decode(
    tiles: np.ndarray, groups: np.ndarray, places: np.ndarray, levels: int, ids: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` with frames. Each starts as a copy of the one decoded before, and gets only the tiles that differ."""
    _, height, width = out.shape
    frames, order = out.reshape(len(out), height * width), _decoding_order(ids)
    lists = np.empty((2, min(len(ids), _BATCH) * len(places) + 1, 4), np.int32)  # for this level and the next
    before, id_before = np.zeros(height * width, np.uint8), 0
    for start in range(0, len(ids), _BATCH):
        batch = order[start : start + _BATCH]
        count = 0
        for frame in batch:
            change = lists[0, count]
            change[0], change[1], change[2], change[3] = frame, 0, ids[frame], id_before
            count += ids[frame] != id_before
            id_before = ids[frame]
        for level in range(levels):
            count = _descend(groups, places, lists[level % 2, :count], lists[(level + 1) % 2])

        # The changes are now tiles, in the order of their frames.
        changes = lists[levels % 2, :count]
        first = last = 0
        for frame in batch:
            while last < len(changes) and changes[last, 0] == frame:  # They arrive while the frame is being copied.
                _prefetch(tiles, -4 * _TILE_INTS * changes[last, 2])
                _prefetch(tiles, -4 * _TILE_INTS * (changes[last, 2] - 1) - 1)
                last += 1
            pixels = frames[frame]
            for at in range(len(pixels)):
                pixels[at] = before[at]
            for index in range(first, last):
                corner, tile = changes[index, 1], _within(tiles, -changes[index, 2])
                for row in range(_TILE):
                    _store(pixels, corner + row * width, _load(tiles, 8 * (_TILE * tile + row)))
            before, first = pixels, last


# ---- The tables, and the pool that owns them ----


def _lazy_zeros(*shape: int) -> np.ndarray:
    """int32 zeros that take no memory until written, and return it when freed, which malloc's often do not."""
    return np.ndarray(shape, np.int32, mmap.mmap(-1, 4 * math.prod(shape), access=mmap.ACCESS_COPY))


def _enlarged(old: np.ndarray, length: int) -> np.ndarray:
    """Move a `_lazy_zeros` array to a longer one. Each piece is given back once copied, so memory does not double."""
    new = _lazy_zeros(length, *old.shape[1:])
    source, target, piece = old.reshape(-1).view(np.uint8), new.reshape(-1).view(np.uint8), 2**20
    for start in range(0, len(source), piece):
        target[start : min(start + piece, len(source))] = source[start : start + piece]
        if hasattr(mmap, "MADV_DONTNEED"):  # Windows has none.
            old.base.madvise(mmap.MADV_DONTNEED, start, piece)  # type: ignore[union-attr]
    return new


def _new_table(ints: int) -> _Table:
    state = np.array([1, 0, 0, _HASH_MULTIPLIER], np.int64)  # Entry 0 is all zeros, and in use from the start.
    return _Table(_lazy_zeros(1, ints), _lazy_zeros(1), _lazy_zeros(1), _lazy_zeros(1), _lazy_zeros(1), state)


def _with_room(table: _Table, count: int) -> _Table:
    """The table, grown if need be to take `count` more entries with at most two in each bucket, on average."""
    needed = int(table.state[_USED]) + count
    if needed >= 2**31:
        raise MemoryError("a pool holds at most 2**31 distinct tiles, and as many groups")
    if needed > len(table.entries):
        moved = {name: _enlarged(getattr(table, name), 2 * needed) for name in ("entries", "counts", "links")}
        table = table._replace(**moved)
    if needed > 2 * len(table.buckets):
        table = table._replace(buckets=_lazy_zeros(needed))
        _fill_buckets(table)
    return table


def _checksum(*arrays: np.ndarray) -> int:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).reshape(-1).data, checksum)
    return checksum


class TilePool:
    """The storage under a CompressedArray: frames of `height` rows by `width` bytes, each known by an int32 id.

    Each id that `add` or `restore` returns holds one reference to its frame, which `release` gives up.
    """

    def __init__(self, height: int, width: int) -> None:
        self.height, self.width = height, width
        self._tiles, self._groups = _new_table(_TILE_INTS), _new_table(_GROUP_INTS)
        self._snapshot: weakref.WeakValueDictionary[tuple[str, int], np.ndarray] = weakref.WeakValueDictionary()
        self._on_device: dict[tuple[Any, str], tuple[Any, int]] = {}  # a table's copy, and its `_WRITES` then
        self._device_lock = threading.Lock()

        # The rows and columns of squares at each level, from the whole frame down to the tiles.
        self._grids = [(-(-height // _TILE), -(-width // 8))]
        while len(self._grids) < 2 or self._grids[0] != (1, 1):
            rows, columns = self._grids[0]
            self._grids.insert(0, (-(-rows // 2), -(-columns // 2)))
        items = {(0, 0, 0): -1}  # where a tree holds the square at each level, row and column
        homes: list[int] = []
        corners: list[int] = []
        # The last tiles of a row or column move inwards, overlapping their neighbours, so that all have one size.
        self._padded = max(height, _TILE), max(width, 8)
        for level, grid in enumerate(self._grids[:-1]):
            for y, x in np.ndindex(grid):
                for quarter, (row, column) in enumerate(product((2 * y, 2 * y + 1), (2 * x, 2 * x + 1))):
                    items[level + 1, row, column] = 4 * len(homes) + quarter
                    if level == len(self._grids) - 2:
                        top, left = min(_TILE * row, self._padded[0] - _TILE), min(8 * column, self._padded[1] - 8)
                        inside = _TILE * row < height and 8 * column < width
                        corners.append(top * self._padded[1] + left if inside else -1)
                homes.append(items[level, y, x])
        homes[0] = 4 * len(homes)
        self._homes, self._places = np.array(homes, np.uint32), np.full(4 * len(homes), -1, np.int32)
        self._places[homes[1:]] = range(1, len(homes))
        self._corners = self._places[-len(corners) :]
        self._corners[:] = corners

    @property
    def nbytes(self) -> int:
        """The memory in use on the host. Freed entries count, since they are kept for reuse."""
        total = 0
        for table in (self._tiles, self._groups):
            total += int(table.state[_USED]) * (table.entries[0].nbytes + 8) + table.buckets.nbytes + table.log.nbytes
        return total

    def add(self, frames: np.ndarray, like: int = 0) -> np.ndarray:
        """The ids of uint8 frames (count, height, width). Naming a frame that they are `like` only saves time."""
        if frames.shape[1:] != (self.height, self.width) or frames.dtype != np.uint8:
            raise ValueError(f"expected uint8 frames of {self.height}x{self.width}, got {frames.dtype} {frames.shape}")
        if self._padded != (self.height, self.width):
            frames = np.pad(frames, ((0, 0), (0, self._padded[0] - self.height), (0, self._padded[1] - self.width)))
        frames, ids = np.ascontiguousarray(frames), np.empty(len(frames), np.int32)
        done = _encode(self._tiles + self._groups, self._homes, self._corners, frames, like, ids)
        while done < len(ids):
            self._make_room(len(self._corners), len(self._homes))
            done += _encode(self._tiles + self._groups, self._homes, self._corners, frames[done:], like, ids[done:])
        return ids

    def retain(self, ids: np.ndarray) -> None:
        """Take one more reference for each id."""
        _retain(self._tiles, self._groups, self._checked(ids))

    def release(self, ids: np.ndarray) -> None:
        _release(self._tiles, self._groups, self._checked(ids))

    def read(self, ids: np.ndarray) -> np.ndarray:
        """Fresh uint8 frames of shape (ids.size, height, width)."""
        out = np.empty((ids.size, *self._padded), np.uint8)
        flat = np.ascontiguousarray(ids, np.int32).ravel()
        _decode(self._tiles.entries, self._groups.entries, self._places, len(self._grids) - 1, flat, out)
        return out if self._padded == (self.height, self.width) else out[:, : self.height, : self.width].copy()

    def tensor(self, ids: np.ndarray, device: Any) -> Any:
        """`read`, decoded on a torch device. One message takes the ids and the entries that changed since the last."""
        import torch

        device = torch.empty(0, device=device).device  # "cuda" and "cuda:0" must name the same copy.
        with self._device_lock, torch.inference_mode(False):
            tiles, tile_places = self._device_copy("_tiles", device)
            groups, group_places = self._device_copy("_groups", device)
            parts = [self._checked(ids), tile_places, group_places]
            parts += [self._tiles.entries[tile_places].ravel(), self._groups.entries[group_places].ravel()]
            message = torch.from_numpy(np.concatenate(parts))
            if device.type == "cuda":  # Only a copy from pinned memory lets the host go on.
                message = message.pin_memory()
            message = message.to(device, non_blocking=device.type == "cuda")
            grid, new_tiles, new_groups, tile_entries, group_entries = message.split([len(part) for part in parts])
            tiles[new_tiles] = tile_entries.view(-1, _TILE_INTS)
            groups[new_groups] = group_entries.view(-1, _GROUP_INTS)
            self._on_device[device, "_tiles"] = tiles, int(self._tiles.state[_WRITES])
            self._on_device[device, "_groups"] = groups, int(self._groups.state[_WRITES])

        def enlarge(grid: Any, table: Any, height: int, width: int) -> Any:
            """Replace each id of a (count, rows, columns) grid with the square that the table has for it."""
            count, rows, columns = grid.shape
            squares = table.index_select(0, grid.flatten()).view(count, rows, columns, height, width)
            return squares.transpose(2, 3).reshape(count, rows * height, columns * width)

        grid = grid.view(-1, 1, 1)
        for rows, columns in self._grids[1:]:
            grid = enlarge(grid, groups, 2, 2)[:, :rows, :columns]
        frames = enlarge(-grid, tiles.view(torch.uint8), _TILE, 8)
        for axis, side, size in ((1, _TILE, self._padded[0]), (2, 8, self._padded[1])):
            if size % side:  # The last tile overlaps the one before.
                last = frames.narrow(axis, frames.shape[axis] - side, side)
                frames = torch.cat((frames.narrow(axis, 0, size - side), last), axis)
        return frames[:, : self.height, : self.width].contiguous()

    def save(self, ids: np.ndarray) -> dict[str, Any]:
        """A snapshot of these ids and of the tables. Snapshots with no write between them share one copy of those."""
        state: dict[str, Any] = {"version": _VERSION, "frame": (self.height, self.width), "ids": ids.astype(np.int32)}
        for name, table in (("tiles", self._tiles), ("groups", self._groups)):
            key = name, int(table.state[_WRITES])
            state[name] = self._snapshot.get(key)
            if state[name] is None:
                state[name] = self._snapshot[key] = table.entries[: table.state[_USED]].copy()
        state["checksum"] = _checksum(state["ids"], state["tiles"], state["groups"])
        return state

    def restore(self, state: dict[str, Any]) -> np.ndarray:
        """Add the frames of a snapshot to those here, and return their new ids. A damaged one changes nothing."""
        levels = self._reachable(state)
        # From the tiles up, add each level's entries with the new ids of the level below.
        new_ids = np.zeros(0, np.int32)
        for places in reversed(levels):
            is_tiles = places is levels[-1]
            saved = state["tiles" if is_tiles else "groups"]
            below, new_ids = new_ids, np.zeros(len(saved), np.int32)
            for start in range(0, len(places), 2**16):
                some = places[start : start + 2**16]
                entries = saved[some] if is_tiles else below[np.abs(saved[some])]
                self._make_room(len(some) if is_tiles else 0, 0 if is_tiles else len(some))
                found = np.empty(len(some), np.int32)
                _find_or_add_all(self._tiles, self._groups, np.ascontiguousarray(entries), found)
                new_ids[some] = found
        ids = new_ids[state["ids"]]
        self.retain(ids)
        return ids

    def _reachable(self, state: dict[str, Any]) -> list[np.ndarray]:
        """Check a snapshot, and list for each level the entries that its ids lead to."""
        if state.get("version") != _VERSION:
            raise ValueError(f"the saved tiles are damaged or newer: version {state.get('version')}, not {_VERSION}")
        if state.get("frame") != (self.height, self.width):
            raise ValueError(f"the saved frames are {state.get('frame')} bytes, not {(self.height, self.width)}")
        damaged = ValueError("the saved tiles are damaged")
        arrays = ids, tiles, groups = [np.asarray(state.get(name)) for name in ("ids", "tiles", "groups")]
        if any(array.dtype != np.int32 for array in arrays) or _checksum(*arrays) != state.get("checksum"):
            raise damaged
        if tiles.shape[1:] != (_TILE_INTS,) or groups.shape[1:] != (_GROUP_INTS,):
            raise damaged
        levels: list[np.ndarray] = []
        for level in range(len(self._grids)):
            is_tiles = level == len(self._grids) - 1
            places, used = (-ids, np.zeros(len(tiles), bool)) if is_tiles else (ids, np.zeros(len(groups), bool))
            if places.size and not 0 <= places.min() <= places.max() < len(used):
                raise damaged
            used[places] = True
            levels.append(np.flatnonzero(used))
            if not is_tiles:
                ids = groups[levels[-1]]
        return levels

    def _checked(self, ids: np.ndarray) -> np.ndarray:
        flat = np.ascontiguousarray(ids, np.int32).reshape(-1)
        if flat.size and flat.view(np.uint32).max() >= self._groups.state[_USED]:
            raise IndexError("that is not the id of a frame in this pool")
        return flat

    def _make_room(self, tiles: int, groups: int) -> None:
        self._tiles = _with_room(self._tiles, tiles)
        self._groups = _with_room(self._groups, groups)

    def _device_copy(self, name: str, device: Any) -> tuple[Any, np.ndarray]:
        """A table's copy on a device, long enough for all its entries, and the places where it is out of date."""
        import torch

        table = getattr(self, name)
        if len(table.log) == 1:  # Until there is a copy, a log would waste memory.
            table = table._replace(log=_lazy_zeros(_LOG_LENGTH))
            setattr(self, name, table)
        used, writes = int(table.state[_USED]), int(table.state[_WRITES])
        copy, writes_then = self._on_device.pop((device, name), (None, 0))
        if copy is None or len(copy) < used:
            longer = torch.zeros((used + used // 4, table.entries.shape[1]), dtype=torch.int32, device=device)
            if copy is None:
                writes_then = -len(table.log) - 1
            else:
                longer[: len(copy)] = copy
            copy = longer
        if writes - writes_then > len(table.log):  # The log does not reach back that far: send the whole table.
            copy[:used] = torch.from_numpy(table.entries[:used])
            writes_then = writes
        return copy, np.unique(table.log[np.arange(writes_then, writes) % len(table.log)])


# ---- The array ----


class _Family:
    """The arrays that share a pool. It is pickled empty, and each array then restores its own frames into it."""

    def __init__(self, height: int, width: int) -> None:
        self.pool = TilePool(height, width)
        self.members: list[tuple[weakref.ref, np.ndarray]] = []  # each array, and its ids

    def __reduce__(self) -> tuple[Any, ...]:
        return _Family, (self.pool.height, self.pool.width)

    def release_deleted(self) -> None:
        for position in reversed(range(len(self.members))):
            if self.members[position][0]() is None:
                self.pool.release(self.members.pop(position)[1])


class CompressedArray:
    """Like `np.zeros(shape, dtype)`, for arrays of pictures. Reading gives a copy, as an ndarray.

    share: another CompressedArray with pictures of the same size. What both hold is then stored once.
    frame_axes: the two axes of a picture. By default they are the last two, or the two before a short last axis,
        as in (84, 84, 3). A wrong guess costs memory and time, never correctness.

    An index that takes whole pictures, with all the axes after them, is fast. Any other works too, slowly.
    Threads may read together. A thread that writes beside them needs the caller's lock.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DTypeLike = np.uint8,
        *,
        share: "CompressedArray | None" = None,
        frame_axes: tuple[int, int] | None = None,
    ) -> None:
        self.shape, self.dtype = tuple(int(size) for size in np.atleast_1d(shape)), np.dtype(dtype)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        if self.ndim < 3:
            raise ValueError(f"shape {self.shape} has no picture after its first axis: keep it in an ndarray")
        if self.dtype.kind not in "buifc":
            raise ValueError(f"pictures are made of numbers, not of {self.dtype}")
        if frame_axes is None and share is not None and getattr(share, "shape", None) == self.shape:
            frame_axes = share.frame_axes
        if frame_axes is None:
            channels_last = self.ndim > 3 and self.shape[-1] < min(*self.shape[-3:-1], 33)
            frame_axes = (-3, -2) if channels_last else (-2, -1)
        # The axes are kept counted from the end, where an index that takes whole pictures leaves them.
        axes = sorted(axis - self.ndim if axis >= 0 else axis for axis in frame_axes)
        if len(axes) != 2 or not -self.ndim < axes[0] < axes[1] < 0:
            raise ValueError(f"frame_axes must be two axes of {self.shape} other than the first, not {frame_axes}")
        self.frame_axes: tuple[int, int] = (axes[0], axes[1])
        height, width = self.shape[axes[0]], self.shape[axes[1]] * self.dtype.itemsize
        if height <= 0 or width <= 0 or height * width > 2**30:
            raise ValueError(f"the pictures of shape {self.shape} are empty, or larger than 1 GB each")
        if share is not None and not isinstance(share, CompressedArray):
            raise TypeError(f"share must be a CompressedArray, not a {type(share).__name__}")
        if share is not None and (share._pool.height, share._pool.width) != (height, width):
            raise ValueError(f"{self!r} cannot share with {share!r}: their pictures differ in size")
        self._join(_Family(height, width) if share is None else share._family)

    def _join(self, family: _Family) -> None:
        self._family, self._pool = family, family.pool
        self._ids = np.zeros(self._without_pictures(self.shape), np.int32)
        family.members.append((weakref.ref(self), self._ids))

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"CompressedArray({self.shape}, {self.dtype})"

    @property
    def nbytes(self) -> int:
        """The memory in use. Of arrays that share, the oldest counts the pool, so that their sum is right."""
        oldest = next(array for member, _ in self._family.members if (array := member()) is not None)
        return self._ids.nbytes + (self._pool.nbytes if oldest is self else 0)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a CompressedArray cannot be read without a copy")
        return np.asarray(self._read(self._ids), dtype)

    def __getitem__(self, index: Any) -> Any:
        whole, basic = self._classify(index)
        result = self._read(self._ids[index]) if whole else self._read_pixels(index)
        if basic and isinstance(result, np.ndarray):
            result.flags.writeable = False  # NumPy would give a view here. Let `a[i][j] = x` fail, not vanish.
        return result

    def __setitem__(self, index: Any, value: ArrayLike) -> None:
        whole, basic = self._classify(index)
        self._family.release_deleted()
        if not whole:
            self._write_pixels(index, value)
            return
        # The new frames are added before the old ones are released, so that what they share is never freed.
        old = self._ids[index].copy()
        value = self._broadcast(value, self._with_pictures(old.shape))
        if 0 in value.strides:  # Encode a picture once, however often it is broadcast.
            outside = [axis - value.ndim not in self.frame_axes for axis in range(value.ndim)]
            steps = zip(outside, value.strides, strict=True)
            value = value[tuple(slice(1 if out and step == 0 else None) for out, step in steps)]
        frames = np.ascontiguousarray(self._move(value, self.frame_axes, (-2, -1))).view(np.uint8)
        added = self._pool.add(frames.reshape(-1, self._pool.height, self._pool.width))
        new = added.reshape(self._without_pictures(value.shape))
        if basic and new.shape == old.shape:
            self._ids[index] = new
            self._pool.release(old)
            return
        # An index may name a slot twice. Number the writes, and see which of them last.
        order = np.arange(old.size, dtype=np.int32).reshape(old.shape)
        self._ids[index] = order
        lasts = self._ids[index] == order
        self._ids[index] = new
        self._pool.retain(self._ids[index][lasts])
        self._pool.release(added)
        self._pool.release(old[lasts])

    def tensor(self, index: Any, device: Any = "cpu") -> Any:
        """`self[index]` as a torch tensor. An accelerator keeps a copy of the tables, and decodes there."""
        import torch

        if not self._classify(index)[0]:
            return torch.as_tensor(self._read_pixels(index)).to(device)
        ids = self._ids[index]
        if torch.device(device).type == "cpu":
            return torch.from_numpy(self._read(ids))
        dtype = torch.from_numpy(np.empty(0, self.dtype)).dtype
        frames = self._pool.tensor(ids, device).view(dtype).view(self._pictures_last(ids.shape))
        return frames.movedim((-2, -1), self.frame_axes).contiguous()

    def state_dict(self) -> dict[str, Any]:
        """A snapshot, with a copy of the compressed tables. Arrays that share, saved together, share that copy."""
        return {"array": self._description(), **self._pool.save(self._ids)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the saved contents. Arrays that share with this one keep theirs, and go on sharing."""
        if state.get("array") != self._description():
            raise ValueError(f"the saved array is {state.get('array')}, but this one is {self._description()}")
        if np.shape(state.get("ids", ())) != self._ids.shape:
            raise ValueError("the saved tiles are damaged")
        new = self._pool.restore(state)
        self._pool.release(self._ids)
        self._ids[...] = new

    def __getstate__(self) -> dict[str, Any]:
        return {"family": self._family, **self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        array = state["array"]
        self.shape, self.dtype, self.frame_axes = array["shape"], np.dtype(array["dtype"]), array["frame_axes"]
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self._join(state["family"])
        self.load_state_dict(state)

    def _description(self) -> dict[str, Any]:
        return {"shape": self.shape, "dtype": self.dtype.str, "frame_axes": self.frame_axes}

    def _without_pictures(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the ids. It keeps the picture's axes, at length 1, so that NumPy can index it as the whole."""
        return tuple(1 if axis in self.frame_axes else size for axis, size in enumerate(shape, -len(shape)))

    def _with_pictures(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self.shape[a] if a in self.frame_axes else size for a, size in enumerate(shape, -len(shape)))

    def _pictures_last(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        rows, columns = self.frame_axes
        outside = shape[:rows] + shape[rows + 1 : columns] + shape[columns:][1:]
        return (*outside, self.shape[rows], self.shape[columns])

    @staticmethod
    def _move(array: np.ndarray, source: tuple[int, int], destination: tuple[int, int]) -> np.ndarray:
        return array if source == destination else np.moveaxis(array, source, destination)

    def _classify(self, index: Any) -> tuple[bool, bool]:
        """Whether an index leaves alone all axes from the picture on, and whether it is basic: free of arrays."""
        parts = index if isinstance(index, tuple) else (index,)
        basic, widths = True, []  # how many axes each part takes
        for part in parts:
            if part is None or part is Ellipsis:
                widths.append(0)
            elif isinstance(part, _ONE_AXIS) and not isinstance(part, bool):
                widths.append(1)
            else:
                basic, array = False, np.asarray(part)
                widths.append(array.ndim if array.dtype.kind == "b" else 1)
        axis = -self.ndim
        for part, width in zip(parts, widths, strict=True):
            axis += self.ndim - sum(widths) if part is Ellipsis else width
            takes_all = part is Ellipsis or (isinstance(part, slice) and part == slice(None))
            if axis > self.frame_axes[0] and not takes_all:
                return False, basic
        return True, basic

    def _broadcast(self, value: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
        """The value as NumPy would assign it to this shape."""
        array = np.asarray(value, self.dtype)
        while array.ndim > len(shape) and len(array) == 1:
            array = array[0, ...]
        return array if array.shape == shape else np.broadcast_to(array, shape)

    def _read(self, ids: np.ndarray) -> np.ndarray:
        frames = self._pool.read(ids).view(self.dtype).reshape(self._pictures_last(ids.shape))
        return np.ascontiguousarray(self._move(frames, (-2, -1), self.frame_axes))

    def _select(self, per_frame: np.ndarray, index: Any) -> list[np.ndarray]:
        """For each pixel that an index selects: its frame's item in `per_frame`, and its position in that frame."""
        size = self._with_pictures((1,) * self.ndim)
        positions = np.arange(math.prod(size), dtype=np.int32).reshape(size)
        return [np.asarray(np.broadcast_to(array, self.shape)[index]) for array in (per_frame, positions)]

    def _blocks(self, size: int) -> Iterator[slice]:
        """Pieces of a selection. Each pixel may lie in another frame, so the size of a frame limits their length."""
        length = max(2**26 // (self._pool.height * self._pool.width), 1)
        return (slice(start, start + length) for start in range(0, size, length))

    def _read_pixels(self, index: Any) -> Any:
        ids, positions = self._select(self._ids, index)
        out = np.empty(ids.shape, self.dtype)
        for block in self._blocks(out.size):
            distinct, which = np.unique(ids.flat[block], return_inverse=True)
            frames = self._pool.read(distinct).view(self.dtype).reshape(len(distinct), -1)
            out.flat[block] = frames[which, positions.flat[block]]
        return out if out.ndim else out[()]

    def _write_pixels(self, index: Any, value: ArrayLike) -> None:
        slots, positions = self._select(np.arange(self._ids.size).reshape(self._ids.shape), index)
        values, ids = self._broadcast(value, slots.shape), self._ids.reshape(-1)
        for block in self._blocks(slots.size):
            distinct, which = np.unique(slots.flat[block], return_inverse=True)
            old = ids[distinct]
            frames = self._pool.read(old)
            frames.view(self.dtype).reshape(len(old), -1)[which, positions.flat[block]] = values.flat[block]
            ids[distinct] = self._pool.add(frames)
            self._pool.release(old)
