"""One checkpoint of a Dopamine replay log, the format of the DQN Replay dataset."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rl_utils.datasets._dataset import Chunk, Dataset, SlidingChunk, conform, spans
from rl_utils.datasets._errors import reading
from rl_utils.datasets._io import open_stream, with_or_without_gz
from rl_utils.datasets._origin import Origin, registered_options
from rl_utils.datasets._readers import unpickle
from rl_utils.datasets._stacks import stack
from rl_utils.errors import UserError

_FILE_NAME = re.compile(r"(\$store\$_\w+|add_count|invalid_range|episode_end_indices)_ckpt\.(\d+)(\.gz)?")
_FRAME_BYTES = 84 * 84


def number(path: Path) -> int:
    """The number of the checkpoint that a file belongs to, or -1 if it belongs to none."""
    match = _FILE_NAME.fullmatch(path.name)
    return int(match[2]) if match else -1


def main_file(path: Path) -> Path | None:
    """The file with the frames of the checkpoint that `path` belongs to."""
    if number(path) < 0:
        return None
    return with_or_without_gz(path.with_name(f"$store$_observation_ckpt.{number(path)}"))


class Dopamine(Dataset):
    format = "dopamine"

    def __init__(self, folder: Path, number: int) -> None:
        self._folder, self._number = folder, number
        self._actions, self._rewards = self._load("$store$_action"), self._load("$store$_reward")
        self._terminal = self._load("$store$_terminal").astype(bool)
        capacity, added = len(self._terminal), int(self._load("add_count"))
        with self._open("$store$_observation") as stream:
            self._skip_header(stream)

        cut = np.zeros(capacity, bool)  # the last rows of truncated episodes
        if self._file("episode_end_indices").exists():
            ends = unpickle.load(self._file("episode_end_indices"))
            cut[[unpickle.plain(row) for row in (ends.args[0] if isinstance(ends, unpickle.StandIn) else ends)]] = 1
        cut &= ~self._terminal
        self._valid = ~cut
        for distance in (1, 2, 3):  # three rows of zeros pad the next episode
            self._valid &= ~np.roll(self._terminal | cut, distance)
        self._valid[self._load("invalid_range")] = False
        if added < capacity:
            self._valid[:3] = self._valid[added:] = False
        self._truncated = np.roll(cut, -1) & ~self._terminal
        self._starts = ~np.concatenate(([False], self._valid[:-1]))

        game = folder.resolve().parent.parent.name  # The published logs lie in <Game>/<run>/replay_logs.
        named = folder.resolve().name == "replay_logs" and registered_options(f"{game}NoFrameskip-v4")
        env_id = f"{game}NoFrameskip-v4" if named else None
        origin = Origin(env_id=env_id, sticky_actions=0.25, padding="zero", max_pooled=True, clipped_rewards=True)
        super().__init__(self._file("$store$_observation"), origin, self._valid.sum())

    @property
    def actions(self) -> np.ndarray:
        """Those of all rows. No frame is read for them."""
        return self._actions[self._valid].astype(np.int64)

    def sliding_chunks(self) -> Iterator[SlidingChunk]:
        """The same rows as iterating gives, with no copy of a frame for each stack that it is in."""
        with reading(self.path):
            for start, window, rows in self._windows():
                stacks = np.moveaxis(sliding_window_view(window, 4, axis=0, writeable=True), -1, 1)
                # A terminal row has no next frame, and so stands alone.
                breaks = np.flatnonzero((self._starts[rows] | self._terminal[rows])[1:]) + 1
                for run in np.split(rows, breaks):
                    first, end = run[0] - start, run[-1] - start + 1
                    obs = stacks[first:end]
                    next_obs = obs if self._terminal[run[0]] else stacks[first + 1 : end + 1]
                    yield SlidingChunk(*conform(self._chunk(run, obs, next_obs)))

    def _file(self, name: str) -> Path:
        return with_or_without_gz(self._folder / f"{name}_ckpt.{self._number}")

    def _open(self, name: str) -> Any:
        if not self._file(name).exists():
            raise UserError(f"checkpoint {self._number} lacks its {name} file")
        return open_stream(self._file(name))

    def _load(self, name: str) -> np.ndarray:
        with self._open(name) as stream:
            return np.load(stream, allow_pickle=False)

    def _skip_header(self, stream: Any) -> None:
        formats = np.lib.format
        read_header = (
            formats.read_array_header_1_0 if formats.read_magic(stream)[0] == 1 else formats.read_array_header_2_0
        )
        shape, fortran, dtype = read_header(stream)
        if shape != (len(self._terminal), 84, 84) or dtype != np.uint8 or fortran:
            raise UserError(f"the frames are {dtype} {shape}, not uint8 ({len(self._terminal)}, 84, 84)")

    def _chunks(self) -> Iterator[Chunk]:
        for start, window, rows in self._windows():
            obs, next_obs = (stack(window, rows - start + lead, 0) for lead in (3, 4))
            yield self._chunk(rows, obs, next_obs)

    def _chunk(self, rows: np.ndarray, obs: np.ndarray, next_obs: np.ndarray) -> Chunk:
        return Chunk(
            observations=obs,
            actions=self._actions[rows],
            rewards=self._rewards[rows],
            next_observations=next_obs,
            terminations=self._terminal[rows],
            truncations=self._truncated[rows],
            has_next=~self._terminal[rows],
            episode_starts=self._starts[rows],
        )

    def _windows(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """For each span of the ring: its start, its frames with three before and one after, and its valid rows."""
        capacity = len(self._valid)
        with open_stream(self.path) as stream:

            def read(count: int) -> np.ndarray:
                data = stream.read(count * _FRAME_BYTES)
                if len(data) < count * _FRAME_BYTES:
                    raise EOFError("it ends before its last frame")
                return np.frombuffer(data, np.uint8).reshape(count, 84, 84)

            self._skip_header(stream)
            history = np.zeros((3, 84, 84), np.uint8)
            if self._valid[:3].any():  # the first stacks wrap around the ring: an extra pass, rare in real logs
                beginning = stream.tell()
                stream.seek(beginning + (capacity - 3) * _FRAME_BYTES)
                history = read(3)
                stream.seek(beginning)
            first_frame = read(1)
            window = np.concatenate((history, first_frame))
            for start, stop in spans(capacity):
                fresh = read(min(stop, capacity - 1) - start)
                window = np.concatenate((window[-4:], fresh, first_frame[: stop == capacity]))  # rows start-3..stop
                rows = start + np.flatnonzero(self._valid[start:stop])
                if len(rows):
                    yield start, window, rows
            stream.read(1)  # gzip checks its CRC only at the end
