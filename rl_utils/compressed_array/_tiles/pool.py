"""The pool for images that are made of repeated parts, such as Atari's screens and grid worlds.

A frame is cut into *tiles* of 6 rows by 8 bytes, and each distinct tile is kept once, in a table. Each distinct 2x2
*group* of tile ids is kept once in a second table, and so is each 2x2 group of those groups, up to one group for the
whole frame, whose id is the frame's id. So a frame that appears in eight stacks is stored once, and a frame in which
one sprite has moved costs only the few groups above the sprite.

An entry is found by its hash and confirmed byte for byte, so nothing is lossy. Each entry counts the references to
it, and its place is reused when the count reaches zero. Tile ids are negative and group ids positive. Id 0 stands for
a square of zeros of any size, and is never freed.

    frame                  groups                    tiles
    +----+----+            id  quarters              id  bytes
    | -1 | -1 |             1  -1 -1 -2  0           -1  (a wall)
    +----+----+   =  1                               -2  (a sprite)
    | -2 |  0 |
    +----+----+
"""

import functools
import zlib
from itertools import product
from typing import Any

import numpy as np

from .._kernels.table import BLOCK, Table
from . import kernels
from .kernels import GROUP, TILE

# The saved forms: a copy of some entries, as arrays; and all the entries, as blocks that are shared with the tables.
_COPIED, _SHARED = VERSIONS = 1, 7
_DAMAGED = "the saved tiles are damaged"
_UNKNOWN_ID = "that is not the id of a frame in this pool"


def checksum(*parts: np.ndarray | bytes) -> int:
    crc = 0
    for part in parts:
        crc = zlib.crc32(part if isinstance(part, bytes) else np.ascontiguousarray(part).reshape(-1).data, crc)
    return crc


class TilePool:
    """Frames of `height` rows by `width` bytes, stored as tiles, and each known by an int32 id.

    Each id that `add` or `restore` returns holds one reference to its frame, which `release` gives up.
    """

    def __init__(self, height: int, width: int) -> None:
        self.height, self.width = height, width
        self._tiles, self._groups = Table(TILE, TILE), Table(GROUP, GROUP)
        self._tables = self._tiles.state, self._groups.state
        self._bytes_restored = 0

        # The rows and columns of squares at each level, from the whole frame down to the tiles.
        self._grids = [(-(-height // TILE), -(-width // 8))]
        while len(self._grids) < 2 or self._grids[0] != (1, 1):
            rows, columns = self._grids[0]
            self._grids.insert(0, (-(-rows // 2), -(-columns // 2)))
        items = {(0, 0, 0): -1}  # where a tree holds the square at each level, row and column
        homes: list[int] = []
        corners: list[int] = []
        # The last tiles of a row or column move inwards, overlapping their neighbours, so that all have one size.
        self._padded = max(height, TILE), max(width, 8)
        for level, grid in enumerate(self._grids[:-1]):
            for y, x in np.ndindex(grid):
                for quarter, (row, column) in enumerate(product((2 * y, 2 * y + 1), (2 * x, 2 * x + 1))):
                    items[level + 1, row, column] = 4 * len(homes) + quarter
                    if level == len(self._grids) - 2:
                        top, left = min(TILE * row, self._padded[0] - TILE), min(8 * column, self._padded[1] - 8)
                        inside = TILE * row < height and 8 * column < width
                        corners.append(top * self._padded[1] + left if inside else -1)
                homes.append(items[level, y, x])
        homes[0] = 4 * len(homes)
        self._homes, self._places = np.array(homes, np.uint32), np.full(4 * len(homes), -1, np.int32)
        self._places[homes[1:]] = range(1, len(homes))
        self._corners = self._places[-len(corners) :]
        self._corners[:] = corners
        self._scratch = np.zeros(2 * TILE + 4 * len(homes) + 1, np.int32)
        self._frames_written = np.zeros(1, np.int64)
        self.arguments = *self._tables, self._homes, self._corners, self._scratch, self._frames_written  # of `encode`

    @property
    def nbytes(self) -> int:
        """The memory in use on the CPU. Freed entries count, since they are kept for reuse."""
        return self._tiles.nbytes + self._groups.nbytes

    @property
    def frames_written(self) -> int:
        """How many distinct frames were ever added, freed ones included."""
        return self._frames_written.item(0)

    @property
    def bytes_written(self) -> int:
        """The memory taken by the entries of those frames. Restored frames count in neither figure."""
        return self._tiles.writes * (8 * TILE + 11) + self._groups.writes * (8 * GROUP + 11) - self._bytes_restored

    def add(self, frames: np.ndarray, like: int = 0) -> np.ndarray:
        """The ids of uint8 frames (count, height, width). Naming a frame that they are `like` only saves time."""
        if frames.shape[1:] != (self.height, self.width) or frames.dtype != np.uint8:
            raise ValueError(f"expected uint8 frames of {self.height}x{self.width}, got {frames.dtype} {frames.shape}")
        if self._padded != (self.height, self.width):
            frames = np.pad(frames, ((0, 0), (0, self._padded[0] - self.height), (0, self._padded[1] - self.width)))
        frames, ids = np.ascontiguousarray(frames).view(), np.empty(len(frames), np.int32)
        frames.setflags(write=False)  # Numba would compile once for read-only frames, and again for writable ones.
        done = kernels.encode(*self.arguments, frames, int(like), ids)
        while done < len(ids):
            self._tiles.make_room(len(self._corners))
            self._groups.make_room(len(self._homes))
            done += kernels.encode(*self.arguments, frames[done:], int(like), ids[done:])
        return ids

    def retain(self, ids: np.ndarray) -> None:
        """Take one more reference for each id."""
        if not kernels.retain(*self._tables, _flat(ids), 1):
            raise IndexError(_UNKNOWN_ID)

    def release(self, ids: np.ndarray) -> None:
        if not kernels.retain(*self._tables, _flat(ids), -1):
            raise IndexError(_UNKNOWN_ID)

    def recount(self, ids: np.ndarray) -> None:
        """Take these ids to be all the references that there are. That frees what an interrupted call left behind."""
        kernels.recount(*self._tables, self._checked(ids))

    def read(self, ids: np.ndarray) -> np.ndarray:
        """Fresh uint8 frames of shape (ids.size, height, width)."""
        out = np.empty((ids.size, self.height, self.width), np.uint8)
        self.decode(_flat(ids), out)
        return out

    def decode(self, ids: np.ndarray, out: np.ndarray) -> None:
        """`read`, for flat int32 ids, into a contiguous array. A negative id gives zeros."""
        if out.shape == (len(ids), *self._padded):
            _alive = self._tiles.for_readers, self._groups.for_readers
            kernels.decode(*self._tables, self._places, len(self._grids) - 1, ids, out)
        else:  # The frames are smaller than a tile.
            padded = np.empty((len(ids), *self._padded), np.uint8)
            self.decode(ids, padded)
            out[...] = padded[:, : self.height, : self.width]

    @functools.cached_property
    def _on_device(self) -> Any:
        from .._torch.tiles import DeviceTables  # It needs torch, which is optional.

        return DeviceTables(self._tiles, self._groups)

    def tensor(self, ids: np.ndarray, device: Any) -> Any:
        """`read`, decoded on a torch device. One message takes the ids and the entries that changed since the last."""
        frames = self._on_device.decode(self._checked(ids), self._grids, self._padded, device)
        return frames[:, : self.height, : self.width].contiguous()

    def save(self, ids: np.ndarray, alone: bool = False) -> dict[str, Any]:
        """A snapshot of these ids and of the tables, whose entries it shares until a new frame is added.

        With `alone`, it has only the entries that the ids lead to. That suits ids that are a small part of the pool.
        """
        state: dict[str, Any] = {"version": _COPIED if alone else _SHARED, "frame": (self.height, self.width)}
        if alone:
            state |= self._own_entries(ids)
        else:
            state |= {"ids": ids.astype(np.int32), "tiles": self._tiles.freeze(), "groups": self._groups.freeze()}
        state["checksum"] = checksum(state["ids"], *_blocks(state, "tiles"), *_blocks(state, "groups"))
        return state

    def restore(self, state: dict[str, Any]) -> np.ndarray:
        """Add the frames of a snapshot to those here, and return their new ids. A damaged one changes nothing."""
        ids, tiles, groups = self._opened(state)
        levels = np.zeros(len(groups), np.int8)
        if not kernels.count_saved(tiles.state, groups.state, _flat(ids), len(self._grids) - 1, levels):
            raise ValueError(_DAMAGED)
        bytes_before = self.bytes_written
        if state["version"] == _SHARED and len(self._tiles) == len(self._groups) == 1:
            self._tiles.take_over(tiles)
            self._groups.take_over(groups)
        else:
            ids = self._merge(tiles, groups, levels)[ids]
            self.retain(ids)
        self._bytes_restored += self.bytes_written - bytes_before
        return ids

    def _opened(self, state: dict[str, Any]) -> tuple[np.ndarray, Table, Table]:
        """The ids and the two tables of a snapshot."""
        if state.get("version") not in VERSIONS:
            raise ValueError(f"{_DAMAGED} or newer: version {state.get('version')}, not {_SHARED}")
        if state.get("frame") != (self.height, self.width):
            raise ValueError(f"the saved frames are {state.get('frame')} bytes, not {(self.height, self.width)}")
        try:
            ids, tiles, groups = state["ids"], _blocks(state, "tiles"), _blocks(state, "groups")
            if ids.dtype != np.int32 or checksum(ids, *tiles, *groups) != state["checksum"]:
                raise ValueError("the checksum is wrong")
            return ids, Table.of_saved(TILE, tiles), Table.of_saved(GROUP, groups)
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise ValueError(_DAMAGED) from error

    def _merge(self, tiles: Table, groups: Table, levels: np.ndarray) -> np.ndarray:
        """Add the entries in use of two saved tables. Returns the id here of each saved group of the top level."""
        # From the tiles up, add each level's entries with the new ids of the level below.
        new_ids = np.zeros(0, np.int32)
        for level in range(len(self._grids), 0, -1):
            is_tiles = level == len(self._grids)
            saved, table = (tiles, self._tiles) if is_tiles else (groups, self._groups)
            places = np.flatnonzero(tiles.counts() if is_tiles else levels == level)
            below, new_ids = new_ids, np.zeros(len(saved), np.int32)
            for start in range(0, len(places), 2**14):
                some = places[start : start + 2**14]
                entries = saved.entries(some) if is_tiles else below[np.abs(saved.entries(some))]
                table.make_room(len(some))
                found = np.empty(len(some), np.int32)
                kernels.find_or_add_all(*self._tables, entries, found)
                new_ids[some] = found
        return new_ids

    def _own_entries(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """The entries that the ids lead to, numbered afresh from 0."""
        levels = [np.union1d(ids, [0])]
        for _ in self._grids[1:]:
            levels.append(np.unique(self._groups.entries(levels[-1])))
        tile_places, group_places = np.sort(-levels[-1]), np.unique(np.concatenate(levels[:-1]))

        def renumbered(old: np.ndarray) -> np.ndarray:
            return np.where(old < 0, -tile_places.searchsorted(-old), group_places.searchsorted(old)).astype(np.int32)

        tiles, groups = self._tiles.entries(tile_places), self._groups.entries(group_places)
        return {"ids": renumbered(ids), "tiles": tiles, "groups": renumbered(groups)}

    def _checked(self, ids: np.ndarray) -> np.ndarray:
        flat = _flat(ids)
        if flat.size and flat.view(np.uint32).max() >= len(self._groups):
            raise IndexError(_UNKNOWN_ID)
        return flat


def _blocks(state: dict[str, Any], name: str) -> list[Any]:
    """The entries of one table in a snapshot, a block at a time."""
    saved = state[name]
    if state["version"] == _COPIED:
        entries = np.ascontiguousarray(saved, np.int32)
        return [entries[start : start + BLOCK] for start in range(0, len(entries), BLOCK)]
    if not all(type(block) is bytes for block in saved):  # A pool reads them in place, so they must never change.
        raise TypeError("a block is not bytes")
    return saved


def _flat(ids: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(ids, np.int32).reshape(-1)
