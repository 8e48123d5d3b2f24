"""RL Unplugged shards, as Tianshou's converter writes them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rl_utils.datasets._dataset import SLAB_ROWS, STACK_SHAPE, Dataset, Origin, Slab, spans
from rl_utils.errors import UserError, notice

_COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminals")


class RLUnplugged(Dataset):
    format = "rl_unplugged"

    def __init__(self, path: Path, file: Any) -> None:
        self._file, self._columns = file, [file[name] for name in _COLUMNS]
        observations = file["observations"]
        for frames in (observations, file["next_observations"]):
            if frames.shape[1:] != STACK_SHAPE or frames.dtype != np.uint8:
                raise UserError(f"the observations are {frames.dtype} {frames.shape[1:]}, not uint8 {STACK_SHAPE}")
        # A chunk spans thousands of rows, and reading any of them unpacks it all: so read whole chunks.
        chunk_rows = observations.chunks[0] if observations.chunks else 1
        self._block_rows = chunk_rows * max(SLAB_ROWS // chunk_rows, 1)
        origin = Origin(sticky_actions=0.25, padding="zero", clipped_rewards=True, shuffled=True)
        super().__init__(path, origin, self._count_real_rows(observations))
        if len(self) < len(observations):
            notice(f"{path}: dropped the last {len(observations) - len(self):,} rows, which the converter never filled")

    def _count_real_rows(self, observations: Any) -> int:
        """The converter stores no count. A real row's newest frame is never all zero."""
        for start, stop in reversed(list(spans(len(observations), self._block_rows))):
            filled = np.flatnonzero(observations[start:stop, -1].any(axis=(1, 2)))
            if len(filled):
                return start + filled[-1] + 1
        return 0

    def _slabs(self) -> Iterator[Slab]:
        for block_start, block_stop in spans(len(self), self._block_rows):
            block = [column[block_start:block_stop] for column in self._columns]
            for start, stop in spans(block_stop - block_start):
                # Copies, so that a slab that the caller still holds does not keep the whole block alive.
                fields = [column[start:stop].copy() for column in block]
                yield Slab._make([*fields, *(np.full(stop - start, flag) for flag in (False, True, True))])
            del block
