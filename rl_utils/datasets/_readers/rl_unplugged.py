"""RL Unplugged shards, as Tianshou's converter writes them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rl_utils.datasets._dataset import CHUNK_ROWS, Chunk, Dataset, spans
from rl_utils.datasets._origin import Origin
from rl_utils.errors import UserError, notice

COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminals")
_STACK_SHAPE = (4, 84, 84)


class RLUnplugged(Dataset):
    format = "rl_unplugged"

    def __init__(self, path: Path, file: Any) -> None:
        self._file, self._columns = file, [file[name] for name in COLUMNS]
        observations = file["observations"]
        for frames in (observations, file["next_observations"]):
            if frames.shape[1:] != _STACK_SHAPE or frames.dtype != np.uint8:
                raise UserError(f"the observations are {frames.dtype} {frames.shape[1:]}, not uint8 {_STACK_SHAPE}")
        # HDF5 compresses thousands of rows as one block, and reading any of them unpacks it all: so read whole blocks.
        stored_rows = observations.chunks[0] if observations.chunks else 1
        self._block_rows = stored_rows * max(CHUNK_ROWS // stored_rows, 1)
        origin = Origin(sticky_actions=0.25, padding="zero", clipped_rewards=True, shuffled=True, frame_stack=4)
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

    def _chunks(self) -> Iterator[Chunk]:
        for block_start, block_stop in spans(len(self), self._block_rows):
            block = [column[block_start:block_stop] for column in self._columns]
            for start, stop in spans(block_stop - block_start):
                # Copies, so that a chunk that the caller still holds does not keep the whole block alive.
                fields = [column[start:stop].copy() for column in block]
                observations, actions, rewards, next_observations, terminations = fields
                yield Chunk(
                    observations=observations,
                    actions=actions,
                    rewards=rewards,
                    next_observations=next_observations,
                    terminations=terminations,
                    truncations=np.zeros(stop - start, bool),
                    has_next=np.ones(stop - start, bool),
                    episode_starts=np.ones(stop - start, bool),
                )
            del block
