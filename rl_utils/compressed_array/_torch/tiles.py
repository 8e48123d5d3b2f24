"""Decoding tiles on a torch device, from a copy of the two tables that is kept up to date there."""

import threading
from typing import Any

import numpy as np
import torch

from .._kernels.table import Table
from .._tiles.kernels import GROUP, TILE
from .sending import send


class DeviceTables:
    def __init__(self, tiles: Table, groups: Table) -> None:
        self._tiles, self._groups = tiles, groups
        self._copies: dict[tuple[Any, Table], tuple[Any, int]] = {}  # a table's copy, and the writes that it has seen
        self._lock = threading.RLock()

    def decode(self, ids: np.ndarray, grids: list[tuple[int, int]], size: tuple[int, int], device: Any) -> Any:
        """uint8 frames (len(ids), *size). `grids` has the rows and columns of squares at each level."""
        device = torch.empty(0, device=device).device  # "cuda" and "cuda:0" must name the same copy.
        with self._lock, torch.inference_mode(False):
            tiles, tile_places, tile_writes = self._copy_of(self._tiles, 2 * TILE, device)
            groups, group_places, group_writes = self._copy_of(self._groups, 2 * GROUP, device)
            parts = [ids, tile_places, group_places]
            parts += [self._tiles.entries(tile_places).ravel(), self._groups.entries(group_places).ravel()]
            (message,) = send(device, np.concatenate(parts))
            grid, new_tiles, new_groups, tile_entries, group_entries = message.split([len(part) for part in parts])
            tiles[new_tiles] = tile_entries.view(-1, 2 * TILE)
            groups[new_groups] = group_entries.view(-1, 2 * GROUP)
            self._copies[device, self._tiles] = tiles, tile_writes
            self._copies[device, self._groups] = groups, group_writes

        grid = grid.view(-1, 1, 1)
        for rows, columns in grids[1:]:
            grid = _enlarge(grid, groups, 2, 2)[:, :rows, :columns]
        frames = _enlarge(-grid, tiles.view(torch.uint8), TILE, 8)
        for axis, side, length in ((1, TILE, size[0]), (2, 8, size[1])):
            if length % side:  # The last tile overlaps the one before.
                last = frames.narrow(axis, frames.shape[axis] - side, side)
                frames = torch.cat((frames.narrow(axis, 0, length - side), last), axis)
        return frames

    def _copy_of(self, table: Table, ints: int, device: Any) -> tuple[Any, np.ndarray, int]:
        """A table's copy, long enough for all entries; the places where it is out of date; and the writes so far."""
        table.start_log()
        writes = table.writes
        copy, writes_then = self._copies.pop((device, table), (None, 0))
        places = None if copy is None else table.written_between(writes_then, writes)
        used = len(table)
        if copy is None or len(copy) < used:
            longer = torch.zeros((used + used // 4, ints), dtype=torch.int32, device=device)
            if copy is not None:
                longer[: len(copy)] = copy
            copy = longer
        if places is None:  # Send the whole table, in pieces so that the CPU needs no second copy of it.
            for start in range(0, used, 2**18):
                stop = min(start + 2**18, used)
                copy[start:stop] = send(device, table.entries(np.arange(start, stop)))[0]
            places = np.zeros(0, np.int32)
        return copy, places, writes


def _enlarge(grid: Any, table: Any, height: int, width: int) -> Any:
    """Replace each id of a (count, rows, columns) grid with the square that the table has for it."""
    count, rows, columns = grid.shape
    squares = table.index_select(0, grid.flatten()).view(count, rows, columns, height, width)
    return squares.transpose(2, 3).reshape(count, rows * height, columns * width)
