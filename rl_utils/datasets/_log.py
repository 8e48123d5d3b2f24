"""Keeping every transition of a training run, as a folder of our own files."""

from pathlib import Path
from typing import Any

import numpy as np

from rl_utils._files.atomic import check_version, read_json, write_json
from rl_utils._files.locks import FolderLock, lock_folder
from rl_utils.datasets import _blocks, _file
from rl_utils.datasets._dataset import Chunk
from rl_utils.datasets._origin import Origin
from rl_utils.errors import UserError, one_line

MARKER = "log.json"
_VERSION = 1
# A shard is written once it has this many rows or bytes. Until then it is in memory, and in the checkpoint.
_SHARD_ROWS, _SHARD_BYTES = 500_000, 32 << 20
_LONGEST_EPISODE = 100_000  # rows; an episode that never ends must not fill the memory


def _shard_name(number: int) -> str:
    return f"{number:06}.clips"


class DatasetLog:
    """A shard holds whole episodes, in the order in which they ended, so no row depends on when checkpoints fall.

    `publish` writes the shard that is not full yet, with the episodes that are under way at its end. A later
    version of that shard replaces it.
    """

    def __init__(self, folder: Path, run_id: str, origin: Origin, shape: tuple[int, ...], n_envs: int) -> None:
        self._folder, self._run_id, self._origin = folder, run_id, origin
        self._clips = _file.file_store(shape, _file.FILE_COMPRESSION)
        self._makers = [_blocks.BlockMaker(self._clips) for _ in range(n_envs)]  # each env's current episode
        self._lengths = [0] * n_envs
        self._ended: list[bytes] = []  # the blocks of the shard that is not full yet
        self._ended_rows = self._ended_bytes = 0
        self._full_shards = 0
        self._lock: FolderLock | None = None
        self._check_folder()

    def open(self) -> None:
        """Take the folder, and bring it back to the checkpoint, whose later steps will be taken again."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._lock = lock_folder(self._folder)
            self._check_folder()
            write_json(self._folder / MARKER, {"format_version": _VERSION, "run": self._run_id})
            shards = self._full_shards + self._has_rows()
            for path in sorted(self._folder.glob("[0-9]" * 6 + ".clips"), reverse=True):
                if int(path.stem) >= shards:
                    path.unlink()
        except OSError as error:
            raise UserError(f"--log-dataset: cannot write to {self._folder}: {one_line(error)}") from error
        self.publish()

    def close(self) -> None:
        if self._lock:
            self._lock.release()

    def add(self, obs: Any, next_obs: Any, actions: Any, rewards: Any, terminations: Any, truncations: Any) -> None:
        """Add one transition for each env. `next_obs` is the true one, not a reset's."""
        starts, has_next = np.equal(self._lengths, 0), np.ones(len(obs), bool)
        chunk = Chunk(obs, actions, rewards, next_obs, terminations, truncations, has_next, starts)
        for env, row in enumerate(_blocks.rows_of(chunk)):
            self._makers[env].add(*row)
            self._lengths[env] += 1
            if terminations[env] or truncations[env] or self._lengths[env] == _LONGEST_EPISODE:
                self._end_episode(env)

    def publish(self) -> None:
        """Make the folder hold every transition so far."""
        if self._has_rows():
            self._write([*self._ended, *(block for m in self._makers for block in (*m.blocks, *m.unfinished()))])

    def state_dict(self) -> dict[str, Any]:
        return {
            "clips": self._clips.state_dict(),
            "makers": [maker.state_dict() for maker in self._makers],
            "lengths": list(self._lengths),
            "ended": list(self._ended),
            "full_shards": self._full_shards,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for number in range(state["full_shards"]):
            if not (self._folder / _shard_name(number)).is_file():
                raise UserError(f"its log lacks {self._folder / _shard_name(number)}: give --log-dataset the new place")
        self._clips.load_state_dict(state["clips"])
        for maker, saved in zip(self._makers, state["makers"], strict=True):
            maker.load_state_dict(saved)
        self._lengths, self._full_shards = list(state["lengths"]), state["full_shards"]
        self._ended, self._ended_rows, self._ended_bytes = [], 0, 0
        self._keep(state["ended"])

    def _check_folder(self) -> None:
        marker = self._folder / MARKER
        if marker.is_file():
            saved = read_json(marker)
            check_version(marker, saved.get("format_version"), _VERSION)
            if saved.get("run") != self._run_id:
                raise UserError(f"--log-dataset: {self._folder} holds another run's log: choose another folder")
        elif self._folder.is_file() or any(self._folder.glob("*.clips")):
            raise UserError(f"--log-dataset: {self._folder} holds other data already: choose another folder")

    def _has_rows(self) -> bool:
        return bool(self._ended) or any(self._lengths)

    def _keep(self, blocks: list[bytes]) -> None:
        self._ended += blocks
        self._ended_rows += sum(block[0] for block in blocks)
        self._ended_bytes += sum(map(len, blocks))

    def _end_episode(self, env: int) -> None:
        self._makers[env].end_block()
        self._keep(self._makers[env].take())
        self._lengths[env] = 0
        if self._ended_rows >= _SHARD_ROWS or self._ended_bytes >= _SHARD_BYTES:
            self._write(self._ended)
            self._ended, self._ended_rows, self._ended_bytes = [], 0, 0
            self._full_shards += 1

    def _write(self, blocks: list[bytes]) -> None:
        path = self._folder / _shard_name(self._full_shards)
        with _file.writing(path, self._origin, self._clips.shape, self._clips.codec) as file:
            file.add(blocks)
            file.end_section(self._clips.references)
