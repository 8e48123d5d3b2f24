"""Keeping every transition of a training run, as a folder of .clips files."""

import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rl_utils._files.atomic import check_version, read_json, replace_atomically, write_json
from rl_utils._files.locks import FolderLock, lock_folder
from rl_utils._upgrade.datasets import is_unmarked_log_ahead
from rl_utils.datasets._clips.blocks import BlockMaker, rows_of
from rl_utils.datasets._clips.file import open_clips
from rl_utils.datasets._clips.writing import FILE_COMPRESSION, new_clips_file, new_coding
from rl_utils.datasets._dataset import Chunk
from rl_utils.datasets._origin import Origin
from rl_utils.errors import UserError, one_line

MARKER = "log.json"
_VERSION = 2
# A shard is written once it has this many rows or bytes. Until then it is in memory, and in the checkpoint.
_SHARD_ROWS, _SHARD_BYTES = 500_000, 32 << 20
_LONGEST_EPISODE = 100_000  # rows; an episode that never ends must not fill the memory


def _shard_name(number: int) -> str:
    return f"{number:06}.clips"


def _shards(folder: Path) -> list[Path]:
    return sorted(folder.glob("[0-9]" * 6 + ".clips"))


class DatasetLog:
    """Keeps every transition of a run in a folder of datasets, the *shards*. `Run.dataset_log` makes one.

    A shard holds whole episodes, in the order in which they ended, so no row depends on when checkpoints fall.
    `publish` writes the shard that is not full yet, with the episodes that are under way at its end. A later
    version of that shard replaces it.

    A copy of a run has the run's id, so the id does not say whose log a folder is. The marker also names the
    checkpoint that was published last, and only a run that continues from that one may change the folder.
    """

    def __init__(self, folder: Path, run_id: str, origin: Origin, shape: tuple[int, ...], n_envs: int) -> None:
        self._folder, self._run_id, self._origin = folder, run_id, origin
        self._coding = new_coding(shape, FILE_COMPRESSION)
        self._makers = [BlockMaker(self._coding) for _ in range(n_envs)]  # each env's current episode
        self._lengths = [0] * n_envs
        self._ended: list[bytes] = []  # the blocks of the shard that is not full yet
        self._ended_rows = self._ended_bytes = 0
        self._full_shards = 0
        self._published = self._mark()  # what the marker says
        self._lock: FolderLock | None = None
        self._read_marker(folder)

    def take_over(self, earlier: Path) -> None:
        """Lock the folder of a run that has begun before. `earlier` is where that run has logged so far.

        If another copy of the run has taken that folder, a new one gets the full shards that the two have in common.
        """
        names = [_shard_name(number) for number in range(self._full_shards)]
        missing = [name for name in names if not (self._folder / name).is_file()]
        if missing and not (all((earlier / name).is_file() for name in missing) and self._is_ahead(earlier)):
            raise UserError(f"the run's log lacks {self._folder / missing[0]}: give --log-dataset the new place")
        with self._writing():
            self._claim()
            if self._is_ahead(self._folder):
                raise UserError(
                    f"--log-dataset: {self._folder} has later rows than this checkpoint, from another copy of this "
                    "run: give --log-dataset a new folder, to which the rows so far are copied"
                )
            self._write_marker()
            for name in missing:
                with (earlier / name).open("rb") as source, replace_atomically(self._folder / name) as target:
                    shutil.copyfileobj(source, target)

    def open(self) -> None:
        """Bring the folder back to the checkpoint, whose later steps will be taken again."""
        with self._writing():
            self._claim()
            self._write_marker()
            shards = self._full_shards + self._has_rows()
            for path in reversed(_shards(self._folder)):
                if int(path.stem) >= shards:
                    path.unlink()
        self.publish()

    def close(self) -> None:
        if self._lock:
            self._lock.release()

    def add(self, obs: Any, next_obs: Any, actions: Any, rewards: Any, terminations: Any, truncations: Any) -> None:
        """Add one transition for each env. `next_obs` is the true one, not a reset's."""
        for env, maker in enumerate(self._makers):
            if self._lengths[env] and not maker.continues_with(obs[env]):  # The env could not be restored on resume.
                self._end_episode(env)
        starts, has_next = np.equal(self._lengths, 0), np.ones(len(obs), bool)
        chunk = Chunk(
            self._coding.check(obs),
            actions,
            rewards,
            self._coding.check(next_obs),
            terminations,
            truncations,
            has_next,
            starts,
        )
        for env, row in enumerate(rows_of(chunk)):
            self._makers[env].add(*row)
            self._lengths[env] += 1
            if terminations[env] or truncations[env] or self._lengths[env] == _LONGEST_EPISODE:
                self._end_episode(env)

    def publish(self) -> None:
        """Make the folder hold every transition so far. Call this once a checkpoint holds them too."""
        with self._writing():
            self._write_marker()
        if self._has_rows():
            self._write(self._last_shard())

    def state_dict(self) -> dict[str, Any]:
        return {
            "references": self._coding.references.frames,
            "picked": self._coding.references.picked,
            "makers": [maker.state_dict() for maker in self._makers],
            "lengths": list(self._lengths),
            "ended": list(self._ended),
            "full_shards": self._full_shards,
            "published": self._published,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._coding.references.frames, self._coding.references.picked = state["references"], state["picked"]
        for maker, saved in zip(self._makers, state["makers"], strict=True):
            maker.load_state_dict(saved)
        self._lengths, self._full_shards = list(state["lengths"]), state["full_shards"]
        self._ended, self._ended_rows, self._ended_bytes = [], 0, 0
        self._keep(state["ended"])
        self._published = state["published"]

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"--log-dataset: cannot write to {self._folder}: {one_line(error)}") from error

    def _claim(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._lock = self._lock or lock_folder(self._folder)
        self._read_marker(self._folder)

    def _read_marker(self, folder: Path) -> dict[str, Any]:
        """It is empty for a new folder. One with anyone else's data is refused."""
        if not (folder / MARKER).is_file():
            if folder.is_file() or any(folder.glob("*.clips")):
                raise UserError(f"--log-dataset: {folder} holds other data already: choose another folder")
            return {}
        marker = read_json(folder / MARKER)
        check_version(folder / MARKER, marker.get("format_version"), _VERSION)
        if marker.get("run") != self._run_id:
            raise UserError(f"--log-dataset: {folder} holds another run's log: choose another folder")
        return marker

    def _write_marker(self) -> None:
        mark = self._mark()
        write_json(self._folder / MARKER, {"format_version": _VERSION, "run": self._run_id, "checkpoint": mark})
        self._published = mark

    def _mark(self) -> list[int]:
        """What tells the log as it is now from the log at any other checkpoint."""
        return [self._full_shards, zlib.crc32(b"".join(self._last_shard()))]

    def _is_ahead(self, folder: Path) -> bool:
        """Whether the folder has been published from a checkpoint that this run does not have."""
        marker = self._read_marker(folder)
        if "checkpoint" in marker:  # A run that was killed just after saving has not published its checkpoint yet.
            return marker["checkpoint"] not in (self._mark(), self._published)
        later = [path for path in _shards(folder) if int(path.stem) >= self._full_shards]
        own_rows = sum(block[0] for block in self._last_shard())
        return is_unmarked_log_ahead(later, open_clips, own_rows, _SHARD_ROWS, _SHARD_BYTES)

    def _last_shard(self) -> list[bytes]:
        return [*self._ended, *(block for maker in self._makers for block in (*maker.blocks, *maker.unfinished()))]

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
        with new_clips_file(path, self._origin, self._coding.shape, self._coding.codec, overwrite=True) as file:
            file.add(blocks)
            file.end_section(self._coding.references.frames)
