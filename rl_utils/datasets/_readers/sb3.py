"""Pickled replay buffers of Stable-Baselines3 and sb3-extra-buffers."""

import gzip
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import lz4.block
import lz4.frame
import numpy as np
import zstandard

from rl_utils.datasets._dataset import Chunk, Dataset, spans
from rl_utils.datasets._origin import Origin
from rl_utils.datasets._readers import unpickle
from rl_utils.datasets._stacks import stack_size, to_pixels
from rl_utils.errors import UserError

# By the name of sb3-extra-buffers' function, which the pickle holds.
_BYTE_CODECS: dict[str, Callable[[bytes], bytes]] = {
    "no_decompress": bytes,
    "zstd_decompress": zstandard.decompress,
    "gzip_decompress": gzip.decompress,
    "igzip_decompress": gzip.decompress,
    "lz4_frame_decompress": lz4.frame.decompress,
    "lz4_block_decompress": lz4.block.decompress,
}


def _decoder(fields: unpickle.Fields) -> Callable[[bytes], np.ndarray]:
    name = fields["_decompress"].args[0].name.rpartition(".")[2]
    element, count = (unpickle.dtype(fields["dtypes"][key]) for key in ("elem_type", "runs_type"))

    def expand_runs(data: bytes) -> np.ndarray:
        runs = len(data) // (count.itemsize + element.itemsize)
        return np.repeat(np.frombuffer(data, element, runs, runs * count.itemsize), np.frombuffer(data, count, runs))

    if name.startswith("rle_"):
        return expand_runs
    if name not in _BYTE_CODECS:
        raise UserError(f"its frames need {name}, a codec that is not known")
    return lambda data: np.frombuffer(_BYTE_CODECS[name](data), element)


class SB3(Dataset):
    format = "sb3"

    def __init__(self, path: Path, fields: unpickle.Fields) -> None:
        self._shape = fields["obs_shape"]
        if isinstance(self._shape, dict):
            raise UserError("its observations are a Dict space, not frames")
        frames = stack_size(self._shape) or 1
        self._observations = fields["observations"]
        self._next_observations = fields["next_observations"] if "next_observations" in fields else None  # noqa: SIM401
        self._decode = _decoder(fields) if "_decompress" in fields else None
        self._actions, self._rewards, self._dones = fields["actions"], fields["rewards"], fields["dones"] != 0
        self._timeouts = fields["timeouts"] != 0
        size, position = len(self._dones), int(fields["pos"])
        # With optimize_memory_usage, the newest next_obs has overwritten the oldest row's obs.
        oldest = position + (self._next_observations is None)
        self._rows = np.arange(oldest, position + size) % size if fields["full"] else np.arange(position)
        actions = unpickle.Fields(fields["action_space"])
        n_actions = int(actions["n"]) if "n" in actions else None
        origin = Origin(n_actions=n_actions, padding="zero", frame_stack=frames)
        super().__init__(path, origin, len(self._rows) * self._dones.shape[1])

    def _chunks(self) -> Iterator[Chunk]:
        for env in range(self._dones.shape[1]):
            starts = np.concatenate(([True], self._dones[self._rows[:-1], env]))
            for start, stop in spans(len(self._rows)):
                rows = self._rows[start:stop]
                dones, timeouts = self._dones[rows, env], self._timeouts[rows, env]
                if self._next_observations is None:  # the row after an episode's end holds the reset observation
                    following, has_next = self._observations[(rows + 1) % len(self._dones), env], ~dones
                else:
                    following, has_next = self._next_observations[rows, env], np.ones_like(dones)
                yield Chunk(
                    observations=self._stacks(self._observations[rows, env]),
                    actions=self._actions[rows, env].reshape(-1),
                    rewards=self._rewards[rows, env],
                    next_observations=self._stacks(following),
                    terminations=dones & ~timeouts,
                    truncations=dones & timeouts,
                    has_next=has_next,
                    episode_starts=starts[start:stop],
                )

    def _stacks(self, rows: Any) -> np.ndarray:
        if self._decode:
            rows = np.stack([self._decode(row).reshape(self._shape) for row in rows])
        return to_pixels(rows).reshape(len(rows), *self.observation_shape)
