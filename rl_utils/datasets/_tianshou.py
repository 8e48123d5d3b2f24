"""Tianshou's replay buffers, 0.4 to 2.x, as HDF5 or as a pickle: both have the same names."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rl_utils.datasets._dataset import Dataset, Origin, Slab, spans
from rl_utils.datasets._frames import is_stacked, stack, to_pixels
from rl_utils.errors import UserError


class _Ring:
    """One sub-buffer, read in time order."""

    def __init__(self, offset: int, length: int, last_index: int) -> None:
        self.offset, self.length = int(offset), int(length)
        self._oldest = int(last_index - offset + 1) % self.length

    def read(self, column: Any, start: int, stop: int) -> np.ndarray:
        first = (self._oldest + start) % self.length
        before_wrap = min(stop - start, self.length - first)
        rows = column[self.offset + first : self.offset + first + before_wrap]
        if before_wrap == stop - start:
            return rows
        return np.concatenate((rows, column[self.offset : self.offset + stop - start - before_wrap]))


class Tianshou(Dataset):
    format = "tianshou"

    def __init__(self, path: Path, root: Any, attributes: Any, meta: Any) -> None:
        last_indices = np.ravel(root["last_index"][:])
        if "_offset" in root:
            rings = zip(root["_offset"][:], root["_lengths"][:], last_indices, strict=True)
        else:
            rings = zip([0], [attributes["_size"]], last_indices, strict=True)
        self._rings = [_Ring(*ring) for ring in rings if ring[1] > 0]
        super().__init__(path, Origin(padding="reset"), sum(ring.length for ring in self._rings))
        self._file = root  # an HDF5 file closes when nothing refers to it
        optional = [name for name in ("obs_next", "terminated", "truncated") if name in meta]
        self._columns = {name: meta[name] for name in ("obs", "act", "rew", "done", *optional)}
        self._stacked = is_stacked(getattr(self._columns["obs"], "shape", ())[1:])
        if min(map(len, self._columns.values())) < max(ring.offset + ring.length for ring in self._rings):
            raise UserError("its arrays are shorter than its sub-buffers")

    def _slabs(self) -> Iterator[Slab]:
        for ring in self._rings:
            small = {
                name: ring.read(column, 0, ring.length) for name, column in self._columns.items() if name[0] != "o"
            }
            done = small["done"].astype(bool)
            # 0.4.8 has only `done`, and Tianshou then treats every end as a termination.
            terminations, truncations = small.get("terminated", done), small.get("truncated", np.zeros_like(done))
            starts = np.concatenate(([True], done[:-1]))
            has_next = ~np.concatenate((done[:-1], [True])) | ("obs_next" in self._columns)
            episode_firsts = np.maximum.accumulate(np.where(starts, np.arange(ring.length), 0))
            for start, stop in spans(ring.length):
                rows = slice(start, stop)
                obs, next_obs = self._stacks(ring, start, stop, episode_firsts[rows])
                yield Slab(
                    obs,
                    small["act"][rows],
                    small["rew"][rows],
                    next_obs,
                    terminations[rows],
                    truncations[rows],
                    has_next[rows],
                    starts[rows],
                )

    def _stacks(self, ring: _Ring, start: int, stop: int, episode_firsts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        low = max(start - 3, 0)
        stored = to_pixels(ring.read(self._columns["obs"], low, min(stop + 1, ring.length)))
        now = np.arange(start, stop) - low
        obs = stored[now] if self._stacked else stack(stored, now, episode_firsts - low)
        if "obs_next" in self._columns:
            following = np.array(to_pixels(ring.read(self._columns["obs_next"], start, stop)))
        else:
            following = stored[np.minimum(now + 1, len(stored) - 1)]
        return obs, following if self._stacked else np.concatenate((obs[:, 1:], following[:, None]), axis=1)
