"""A dataset for d3rlpy's offline algorithms, with its pictures compressed.

    dataset = compressed_dataset(observations, actions, rewards, terminals)   # as for MDPDataset
    dataset = compressed_dataset("pong.clips")                                # or whatever rl_utils.datasets reads

It uses d3rlpy's two ways in: a class of episode, and a picker that reads transitions from one.
"""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from rl_utils import datasets
from rl_utils.adapters._common import Options, options, require
from rl_utils.compressed_array import CompressedArray
from rl_utils.compressed_array._pool import CodecName
from rl_utils.errors import UserError

require("d3rlpy.dataset", "ReplayBuffer.dataset_info", "dump", "EpisodeGenerator", "InfiniteBuffer")

import h5py  # noqa: E402
from d3rlpy import dataset as host  # noqa: E402

__all__ = ["CompressedDataset", "CompressedEpisode", "compressed_dataset"]

_ROWS_AT_ONCE = 64
_SMALL_COLUMNS = ("actions", "rewards", "terminations", "truncations", "has_next", "episode_starts")


def compressed_dataset(
    observations: Any,
    actions: np.ndarray | None = None,
    rewards: np.ndarray | None = None,
    terminals: np.ndarray | None = None,
    timeouts: np.ndarray | None = None,
    *,
    pictures: Iterable[int] | None = None,
    codec: CodecName = "auto",
    **keywords: Any,
) -> "CompressedDataset":
    """`observations` is an array or a list of arrays, which are read piece by piece. Or it is a dataset, or its path.

    pictures: the positions in that list to compress, with 0 for a lone array. By default their shapes decide.
    keywords: `transition_picker`, `trajectory_slicer`, `action_space` and `action_size`, as for MDPDataset.
    """
    maker = _EpisodeMaker(options(None if pictures is None else map(str, pictures), codec))
    if isinstance(observations, str | os.PathLike | datasets.Dataset):
        source = observations if isinstance(observations, datasets.Dataset) else datasets.read(observations)
        keywords = {"action_size": source.origin.n_actions} | keywords
        episodes = list(maker.from_dataset(source))
    elif actions is None or rewards is None or terminals is None:
        raise UserError("compressed_dataset needs observations, actions, rewards and terminals, or else a dataset")
    else:
        episodes = list(maker.from_arrays(observations, actions, rewards, terminals, timeouts))
    return CompressedDataset(host.InfiniteBuffer(), episodes=episodes, **keywords)


class CompressedEpisode(host.Episode):
    """Its `observations` are a CompressedArray, or a list of those and ndarrays."""

    @property
    def observation_signature(self) -> Any:
        parts = _as_list(self.observations)
        return host.Signature(dtype=[part.dtype for part in parts], shape=[part.shape[1:] for part in parts])


class CompressedDataset(host.ReplayBuffer):
    """d3rlpy's ReplayBuffer, whose picker and slicer can read compressed episodes. Pickling keeps it compressed."""

    def __init__(
        self, buffer: Any, transition_picker: Any = None, trajectory_slicer: Any = None, **keywords: Any
    ) -> None:
        picker = _Reading(transition_picker or host.BasicTransitionPicker())
        super().__init__(buffer, picker, _Reading(trajectory_slicer or host.BasicTrajectorySlicer()), **keywords)

    def dump(self, f: BinaryIO) -> None:
        """Write d3rlpy's own file. d3rlpy would decode whole episodes, so the observations are added afterwards."""
        no_observations = np.zeros(0)
        host.dump([host.Episode(no_observations, e.actions, e.rewards, e.terminated) for e in self.episodes], f)
        with h5py.File(f, "r+") as file:
            for number, episode in enumerate(self.episodes):
                name = f"observations_{number}"
                del file[name]
                names = _part_names(name) if isinstance(episode.observations, list | tuple) else [name]
                for part_name, part in zip(names, _as_list(episode.observations), strict=False):
                    _copy(part, range(len(part)), file.create_dataset(part_name, part.shape, part.dtype))

    @classmethod
    def load(cls, f: BinaryIO, buffer: Any = None, **keywords: Any) -> "CompressedDataset":
        """Read what any d3rlpy buffer's `dump` wrote, and compress it piece by piece."""
        maker, episodes = _EpisodeMaker(options(None, "auto")), []
        with h5py.File(f, "r") as file:
            for number in range(file["num_episodes"][()]):
                name = f"observations_{number}"
                parts = [file[part_name] for part_name in itertools.takewhile(file.__contains__, _part_names(name))]
                columns = (file[f"{column}_{number}"][()] for column in ("actions", "rewards", "terminated"))
                episode = host.Episode(parts or file[name], *columns)
                episodes.append(maker.compress(episode, episode.observations, range(episode.size())))
        return cls(host.InfiniteBuffer() if buffer is None else buffer, episodes=episodes, **keywords)


def _part_names(name: str) -> Iterator[str]:
    """What d3rlpy's file calls the arrays of a list."""
    return (f"{name}_{number}" for number in itertools.count())


def _copy(source: Any, rows: range, target: Any) -> None:
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        piece = rows[start : start + _ROWS_AT_ONCE]
        target[start : start + len(piece)] = source[piece.start : piece.stop]


def _as_list(observations: Any) -> list[Any]:
    return list(observations) if isinstance(observations, list | tuple) else [observations]


def _like(observations: Any, parts: list[Any]) -> Any:
    """The reverse of `_as_list`."""
    return parts if isinstance(observations, list | tuple) else parts[0]


class _Rows(np.ndarray):
    """d3rlpy's helpers demand an ndarray, and then only index it. This one is empty, and reads from `array`."""

    array: CompressedArray
    decoded: dict[int, np.ndarray]

    def __new__(cls, array: CompressedArray) -> "_Rows":
        rows = super().__new__(cls, 0)
        rows.array, rows.decoded = array, {}
        return rows

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, int | np.integer) or not 0 <= index < len(self.array):
            return self.array[index]
        row = int(index)
        if row not in self.decoded:
            # A picker asks for the next row next. One read of both is quicker, since two stacks share most frames.
            self.decoded = dict(enumerate(self.array[row : row + 2], start=row))
        return self.decoded[row]


class _Reading:
    """Wraps any of d3rlpy's pickers or slicers."""

    def __init__(self, read: Any) -> None:
        self._read = read

    def __call__(self, episode: Any, *position: int) -> Any:
        if isinstance(episode, CompressedEpisode):
            parts = _as_list(episode.observations)
            parts = [_Rows(part) if isinstance(part, CompressedArray) else part for part in parts]
            observations = _like(episode.observations, parts)
            episode = host.Episode(observations, episode.actions, episode.rewards, episode.terminated)
        return self._read(episode, *position)


class _EpisodeMaker:
    """Makes episodes whose arrays all share."""

    def __init__(self, chosen: Options) -> None:
        self._options = chosen
        self._firsts: dict[int, CompressedArray] = {}  # the first episode's array, at each position

    def from_arrays(self, observations: Any, *columns: Any) -> Iterator[CompressedEpisode]:
        length = len(columns[0])
        if any(len(part) != length for part in _as_list(observations)):
            raise UserError(f"there are {length} actions, so each array of observations must have as many rows")
        # d3rlpy finds the episodes' ends. It is given the numbers of the rows in place of the observations.
        for episode in host.EpisodeGenerator(np.arange(length), *columns)():
            yield self.compress(episode, observations, range(episode.observations[0], episode.observations[-1] + 1))

    def from_dataset(self, source: datasets.Dataset) -> Iterator[CompressedEpisode]:
        """d3rlpy takes a step's successor from the next row, so an episode that is cut off gains a row for that."""
        frames = self._zeros(0, len(source), source.observation_shape, np.uint8)
        successors, done, small = frames.copy(), 0, []
        for chunk in source:
            rows = done + np.arange(len(chunk.actions))
            may_end = np.append(chunk.episode_starts[1:], True) | chunk.truncations
            frames[rows], successors[rows[may_end]] = chunk.observations, chunk.next_observations[may_end]
            small.append([getattr(chunk, name) for name in _SMALL_COLUMNS])
            done += len(rows)
        actions, rewards, terminations, truncations, has_next, starts = map(np.concatenate, zip(*small, strict=True))

        ends = terminations | truncations | ~has_next | np.append(starts[1:], True)
        start = 0
        for stop in (np.flatnonzero(ends) + 1).tolist():
            extra = int(has_next[stop - 1] and not terminations[stop - 1])
            observations = self._zeros(0, stop - start + extra, source.observation_shape, np.uint8)
            observations[: stop - start] = frames.lazy[start:stop]
            observations[stop - start :] = successors.lazy[stop - extra : stop]
            columns = (np.pad(column[start:stop], (0, extra))[:, None] for column in (actions, rewards))
            yield CompressedEpisode(observations, *columns, bool(terminations[stop - 1]))
            start = stop

    def compress(self, episode: Any, observations: Any, rows: range) -> CompressedEpisode:
        parts = _as_list(observations)
        self._options.check_names([(str(number),) for number in range(len(parts))])
        for number, part in enumerate(parts):
            if not self._options.is_picture((str(number),), part.shape[1:], part.dtype):
                parts[number] = np.asarray(part[rows.start : rows.stop])
                continue
            parts[number] = self._zeros(number, len(rows), part.shape[1:], part.dtype)
            _copy(part, rows, parts[number])
        return CompressedEpisode(_like(observations, parts), episode.actions, episode.rewards, episode.terminated)

    def _zeros(self, position: int, length: int, shape: tuple[int, ...], dtype: Any) -> CompressedArray:
        array = self._options.zeros((length,), shape, dtype, beside=self._firsts.values())
        self._firsts.setdefault(position, array)
        return array
