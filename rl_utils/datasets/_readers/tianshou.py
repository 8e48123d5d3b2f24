"""Tianshou's replay buffers, 0.4 to 2.x, as HDF5 or as a pickle: both have the same names."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rl_utils.datasets._dataset import Chunk, Dataset, spans
from rl_utils.datasets._origin import Origin
from rl_utils.datasets._readers import unpickle
from rl_utils.datasets._stacks import stack, stack_size, to_pixels
from rl_utils.errors import UserError


class _Ring:
    """One sub-buffer, read in time order."""

    def __init__(self, offset: int, length: int, next_write: int) -> None:
        self.offset, self.length = int(offset), int(length)
        self._oldest = int(next_write - offset) % self.length

    def read(self, column: Any, start: int, stop: int) -> np.ndarray:
        first = (self._oldest + start) % self.length
        before_wrap = min(stop - start, self.length - first)
        rows = column[self.offset + first : self.offset + first + before_wrap]
        if before_wrap == stop - start:
            return rows
        return np.concatenate((rows, column[self.offset : self.offset + stop - start - before_wrap]))


class Tianshou(Dataset):
    format = "tianshou"

    def __init__(self, path: Path, root: Any, attributes: Any, meta: Any, images: list[Any]) -> None:
        """`images` are the keys and the pickled arrays that our adapter keeps apart from `meta`."""
        names = ("obs", "act", "rew", "done", "obs_next", "terminated", "truncated")
        meta = {name: meta[name] for name in names if name in meta}
        meta |= {key[0]: unpickle.plain(array) for key, array in images if len(key) == 1}
        next_writes = np.ravel(root["last_index"][:]) + 1
        if "_offset" in root:
            rings = zip(root["_offset"][:], root["_lengths"][:], next_writes, strict=True)
        else:
            # `from_data` fills a buffer and leaves `last_index` at 0, so go by the cursor, under either of its names.
            cursors = [attributes[name] for name in ("_insertion_idx", "_index") if name in attributes]
            rings = zip([0], [attributes["_size"]], cursors[:1] or next_writes, strict=True)
        self._rings = [_Ring(*ring) for ring in rings if ring[1] > 0]
        length = sum(ring.length for ring in self._rings)
        frames = stack_size(getattr(meta["obs"], "shape", ())[1:]) if length else None
        super().__init__(path, Origin(padding="reset", frame_stack=frames), length)
        self._file = root  # an HDF5 file closes when nothing refers to it
        self._columns = meta
        self._stacked = frames is not None
        if min(map(len, self._columns.values())) < max(ring.offset + ring.length for ring in self._rings):
            raise UserError("its arrays are shorter than its sub-buffers")

    def _chunks(self) -> Iterator[Chunk]:
        for ring in self._rings:
            names = self._columns.keys() - {"obs", "obs_next"}
            small = {name: ring.read(self._columns[name], 0, ring.length) for name in names}
            done = small["done"].astype(bool)
            # 0.4.8 has only `done`, and Tianshou then treats every end as a termination.
            terminations, truncations = small.get("terminated", done), small.get("truncated", np.zeros_like(done))
            starts = np.concatenate(([True], done[:-1]))
            has_next = ~np.concatenate((done[:-1], [True])) | ("obs_next" in self._columns)
            episode_firsts = np.maximum.accumulate(np.where(starts, np.arange(ring.length), 0))
            for start, stop in spans(ring.length):
                rows = slice(start, stop)
                obs, next_obs = self._stacks(ring, start, stop, episode_firsts[rows])
                yield Chunk(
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
