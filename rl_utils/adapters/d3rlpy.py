"""A dataset for d3rlpy's offline algorithms, with its images compressed.

    dataset = compressed_dataset(observations, actions, rewards, terminals)   # as for MDPDataset
    dataset = compressed_dataset("pong.clips")                                # or whatever rl_utils.datasets reads

The episodes hold compressed arrays that pass for ndarrays, so all of d3rlpy's buffers and pickers read them.
"""

import itertools
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, ClassVar

import numpy as np

from rl_utils import datasets
from rl_utils._upgrade import adapters as upgrade
from rl_utils.adapters._common import Options, copy_rows, options, require
from rl_utils.compressed_array import CompressedArray, PosingArray
from rl_utils.errors import UserError

require(
    "d3rlpy.dataset",
    "ReplayBuffer.dataset_info",
    "dump",
    "EpisodeGenerator",
    "InfiniteBuffer",
    "writers._ActiveEpisode",
)

import h5py  # noqa: E402
from d3rlpy import dataset as host  # noqa: E402

__all__ = ["CompressedDataset", "CompressedEpisode", "compressed_dataset"]

_SMALL_COLUMNS = ("actions", "rewards", "terminations", "truncations", "has_next", "episode_starts")
_Reading = upgrade.Reading  # Old pickles name it here.


def compressed_dataset(
    observations: Any,
    actions: np.ndarray | None = None,
    rewards: np.ndarray | None = None,
    terminals: np.ndarray | None = None,
    timeouts: np.ndarray | None = None,
    *,
    pictures: Iterable[int] | None = None,
    codec: str = "auto",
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
    return CompressedDataset(host.InfiniteBuffer(), episodes=episodes, maker=maker, **keywords)


class CompressedEpisode(host.Episode):
    """Its `observations` are a CompressedArray, or a list of those and ndarrays."""

    def __init__(self, observations: Any, actions: np.ndarray, rewards: np.ndarray, terminated: bool) -> None:
        parts = [_Rows.of(part) if isinstance(part, CompressedArray) else part for part in _as_list(observations)]
        super().__init__(_like(observations, parts), actions, rewards, terminated)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__init__(**attributes)  # type: ignore[misc]


class CompressedDataset(host.ReplayBuffer):
    """d3rlpy's ReplayBuffer. It compresses the episodes and the steps that it is given, and is pickled compressed."""

    def __init__(self, *arguments: Any, maker: "_EpisodeMaker | None" = None, **keywords: Any) -> None:
        self._maker = maker or _EpisodeMaker(options(None, "auto"))
        super().__init__(*arguments, **keywords)
        self._compress_active_episode()

    def append_episode(self, episode: Any) -> None:
        if not any(isinstance(part, CompressedArray) for part in _as_list(episode.observations)):
            episode = self._maker.compress(episode, episode.observations, range(episode.size()))
        super().append_episode(episode)

    def clip_episode(self, terminated: bool) -> None:
        super().clip_episode(terminated)
        self._compress_active_episode()

    def _compress_active_episode(self) -> None:
        """d3rlpy's writer allocates `cache_size` rows for each new episode. Untouched, they have cost nothing."""
        active = self._writer._active_episode
        if type(active) is not _ActiveEpisode:
            active._observations = self._maker.compress_parts(
                active._observations, range(active.size()), active._cache_size
            )
            active.__class__ = _ActiveEpisode

    def __setstate__(self: Any, attributes: dict[str, Any]) -> None:
        vars(self).update({"_maker": _EpisodeMaker(options(None, "auto"))} | upgrade.d3rlpy_pickle(attributes))
        self._compress_active_episode()

    def dump(self, f: BinaryIO) -> None:
        """Write d3rlpy's own file. d3rlpy would decode whole episodes, so the observations are added afterwards."""
        no_observations = np.zeros(0)
        host.dump([_with_observations(episode, no_observations) for episode in self.episodes], f)
        with h5py.File(f, "r+") as file:
            # Rows that were never written read as zeros. Without its count of episodes, an unfinished file is refused.
            del file["num_episodes"]
            file.flush()
            for number, episode in enumerate(self.episodes):
                name = f"observations_{number}"
                del file[name]
                names = _part_names(name) if isinstance(episode.observations, list | tuple) else [name]
                for part_name, part in zip(names, _as_list(episode.observations), strict=False):
                    copy_rows(part, file.create_dataset(part_name, part.shape, part.dtype))
            file.flush()
            file["num_episodes"] = len(self.episodes)

    @classmethod
    def load(cls, f: BinaryIO, buffer: Any = None, episode_cls: Any = host.Episode, *more: Any, **keywords: Any) -> Any:
        """Read what any d3rlpy buffer's `dump` wrote, and compress it piece by piece."""
        maker, episodes = _EpisodeMaker(options(None, "auto")), []
        with h5py.File(f, "r") as file:
            for number in range(file["num_episodes"][()]):
                columns = {}
                for column in file["columns"].asstr()[()]:
                    name = f"{column}_{number}"
                    parts = [file[part] for part in itertools.takewhile(file.__contains__, _part_names(name))]
                    stored = parts or file[name]
                    columns[column] = (
                        stored if column == "observations" else _like(stored, [p[()] for p in _as_list(stored)])
                    )
                episode = episode_cls.deserialize(columns)
                episodes.append(maker.compress(episode, episode.observations, range(episode.size())))
        buffer = host.InfiniteBuffer() if buffer is None else buffer
        return cls(buffer, *more, episodes=episodes, maker=maker, **keywords)


def _part_names(name: str) -> Iterator[str]:
    """What d3rlpy's file calls the arrays of a list."""
    return (f"{name}_{number}" for number in itertools.count())


def _with_observations(episode: Any, observations: Any) -> Any:
    """The same episode with these observations. A user's own class of episode stays that class."""
    is_d3rlpys = type(episode) is host.Episode or isinstance(episode, host.writers._ActiveEpisode)
    kind = CompressedEpisode if is_d3rlpys else type(episode)
    return kind.deserialize(episode.serialize() | {"observations": observations})


def _as_list(observations: Any) -> list[Any]:
    return list(observations) if isinstance(observations, list | tuple) else [observations]


def _like(observations: Any, parts: list[Any]) -> Any:
    """The reverse of `_as_list`."""
    return parts if isinstance(observations, list | tuple) else parts[0]


class _Rows(PosingArray):
    """A picker asks for a row and then for the next. One read of both is quicker, as they share most frames."""

    # A weak reference to the array; the row that was read ahead, with the array's count of writes then; and that row.
    _read_ahead: ClassVar[tuple[Any, ...]] = (lambda: None, None, None)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, int | np.integer) or not 0 <= index < len(self):
            return super().__getitem__(index)
        array, key, images = _Rows._read_ahead
        if array() is self and key == (index, self.writes):
            return images
        key, pair = (index + 1, self.writes), super().__getitem__(slice(index, index + 2))
        if len(pair) == 2:
            _Rows._read_ahead = weakref.ref(self), key, pair[1]
        return pair[0]


class _ActiveEpisode(host.writers._ActiveEpisode):
    """The episode that online steps are appended to. d3rlpy's own slices of it would decode all its rows."""

    @property
    def observations(self) -> Any:
        parts = [
            (part.lazy if isinstance(part, CompressedArray) else part)[: self._cursor] for part in self._observations
        ]
        return parts[0] if len(parts) == 1 else parts

    def to_episode(self, terminated: bool) -> CompressedEpisode:
        observations = _like(self.observations, [part.copy() for part in _as_list(self.observations)])
        return CompressedEpisode(observations, self.actions.copy(), self.rewards.copy(), terminated)


class _EpisodeMaker:
    """Makes episodes whose arrays all share."""

    def __init__(self, chosen: Options) -> None:
        self._options = chosen
        self._firsts: dict[int, CompressedArray] = {}  # for each position, an empty array for the others to share with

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
            own_actions, own_rewards = (np.pad(part[start:stop], (0, extra))[:, None] for part in (actions, rewards))
            yield CompressedEpisode(observations, own_actions, own_rewards, bool(terminations[stop - 1]))
            start = stop

    def compress(self, episode: Any, observations: Any, rows: range) -> Any:
        """The episode, with these rows of `observations` for its own."""
        parts = self.compress_parts(_as_list(observations), rows, len(rows))
        return _with_observations(episode, _like(observations, parts))

    def compress_parts(self, parts: list[Any], rows: range, length: int) -> list[Any]:
        """For each part, an array of this length that begins with these rows."""
        self._options.check_names([(str(number),) for number in range(len(parts))])
        arrays = []
        for number, part in enumerate(parts):
            if self._options.is_image((str(number),), part.shape[1:], part.dtype):
                arrays.append(_Rows.of(self._zeros(number, length, part.shape[1:], part.dtype)))
                copy_rows(part, arrays[-1].lazy[: len(rows)], rows.start)
            else:
                arrays.append(np.asarray(part[rows.start : rows.start + length]))
        return arrays

    def _zeros(self, position: int, length: int, shape: tuple[int, ...], dtype: Any) -> CompressedArray:
        array = self._options.zeros((length,), shape, dtype, beside=self._firsts.values())
        if position not in self._firsts:
            self._firsts[position] = array.select(np.zeros(0, int))
        return array
