"""What every reader of robot data returns. A reader lists episodes, and this turns them into steps and chunks."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rl_utils.datasets._dataset import CHUNK_ROWS, Chunk, Dataset
from rl_utils.datasets._errors import reading
from rl_utils.errors import UserError
from rl_utils.observations import shrink

Observation = dict[str, np.ndarray]
_CHUNK_BYTES = 2**25


class Episode(NamedTuple):
    """The numbers of T steps, and iterators over their observations, which read nothing until they are asked."""

    actions: np.ndarray
    rewards: np.ndarray | None
    terminations: np.ndarray
    truncations: np.ndarray
    has_next: np.ndarray
    observations: dict[str, Iterable[np.ndarray]]  # T rows, and one more if that is where the last successor is
    next_observations: dict[str, Iterable[np.ndarray]] | None = None  # T rows, if they are stored apart
    task: str | None = None  # what the robot was told to do


class Step(NamedTuple):
    observation: Observation
    action: np.ndarray
    reward: float | None
    next_observation: Observation | None
    terminated: bool
    truncated: bool
    starts_episode: bool
    task: str | None = None


class RobotDataset(Dataset):
    """Its chunks have a dict of arrays for observations, and `None` for rewards if none were recorded."""

    def __iter__(self) -> Iterator[Chunk]:
        step_bytes = 2 * sum(part.nbytes for part in self.example().values())
        steps, rows = self.steps(), min(max(_CHUNK_BYTES // max(step_bytes, 1), 1), CHUNK_ROWS)
        while piece := list(itertools.islice(steps, rows)):
            yield _as_chunk(piece)

    @property
    def observation_shape(self) -> tuple[int, ...]:
        raise UserError(
            f"{self.path} holds a robot's data, not Atari frames: rlpd_continuous_compressed learns from it"
        )

    @cached_property
    def observation_keys(self) -> list[str]:
        """The names of an observation's parts. Nothing is decoded to find them."""
        return sorted(next(self.episodes()).observations)

    def why_absent(self, key: str) -> str | None:
        """Why this part of the observations cannot be read, as when a camera's videos were not downloaded."""
        return None

    def present_keys(self) -> list[str]:
        return [key for key in self.observation_keys if not self.why_absent(key)]

    def example(self, keys: Sequence[str] | None = None) -> Observation:
        """The first observation, which shows the shapes and dtypes of all. Only `keys` are decoded."""
        return next(self.steps(keys)).observation

    def episodes(self) -> Iterator[Episode]:
        """Each with checked numbers, in the documented dtypes."""
        first = None
        with reading(self.path):
            for number, raw in enumerate(self._episodes()):
                if len(raw.actions) == 0:
                    continue
                episode = _conform(raw, number)
                first = first or describe_numbers(episode)
                if describe_numbers(episode) != first:
                    raise UserError(f"episode {number} has {describe_numbers(episode)}, and the first has {first}")
                yield episode

    def steps(self, keys: Sequence[str] | None = None, image_size: int | None = None) -> Iterator[Step]:
        """One at a time, so that a long episode of large images needs no memory. Only `keys` are decoded."""
        names = self.observation_keys if keys is None else sorted(keys)
        layouts: dict[str, Any] = {}
        with reading(self.path):
            for name in names:
                if reason := self.why_absent(name):
                    raise UserError(f"{reason}. Training can do without {name}: leave it out of --observation-keys")
            for number, episode in enumerate(self.episodes()):
                if keys is None and (extra := episode.observations.keys() - set(names)):
                    raise UserError(f"episode {number} has the observation {min(extra)}, which the first lacks")
                for step in steps_of(episode, number, names, image_size):
                    _check_layouts(step.observation, layouts, number)
                    _check_layouts(step.next_observation or {}, layouts, number)
                    yield step

    def _episodes(self) -> Iterator[Episode]:
        raise NotImplementedError


def steps_of(episode: Episode, number: int, keys: Sequence[str], image_size: int | None = None) -> Iterator[Step]:
    """Pair each action of an episode with the observations before and after it. `number` is for error messages."""
    rows = _rows(episode.observations, keys, image_size, number)
    pairs: Iterator[tuple[Observation | None, Observation | None]]
    if episode.next_observations is None:
        pairs = itertools.pairwise(itertools.chain(rows, [None]))
    else:
        pairs = zip(rows, _rows(episode.next_observations, keys, image_size, number), strict=False)
    for row, action in enumerate(episode.actions):
        observation, successor = next(pairs, (None, None))
        if observation is None or (episode.has_next[row] and successor is None):
            raise UserError(f"episode {number} has too few observations for {len(episode.actions)} actions")
        yield Step(
            observation=observation,
            action=action,
            reward=None if episode.rewards is None else episode.rewards[row],
            next_observation=successor if episode.has_next[row] else None,
            terminated=episode.terminations[row],
            truncated=episode.truncations[row],
            starts_episode=row == 0,
            task=episode.task,
        )
    if next(pairs, (None, None))[1] is not None:
        raise UserError(f"episode {number} has too many observations for {len(episode.actions)} actions")


def describe_numbers(episode: Episode) -> str:
    """What all the episodes of one file must have in common, beside their observations."""
    actions = "discrete actions" if episode.actions.ndim == 1 else f"actions of {episode.actions.shape[1]} numbers"
    return f"{actions} and {'no rewards' if episode.rewards is None else 'rewards'}"


def sparse_successes(rewards: np.ndarray | None, length: int) -> np.ndarray:
    """The steps that succeed, if an episode's rewards tell: a sparse reward has two values, and success the higher."""
    values = np.unique([] if rewards is None else rewards)
    return np.ravel(rewards == values[1]) if len(values) == 2 else np.zeros(length, bool)


def only_last(length: int) -> np.ndarray:
    """A flag for each step, which is set for the last."""
    return np.arange(length) == length - 1


def as_actions(actions: Any) -> np.ndarray:
    """Discrete actions as int64 (steps,), and any others as float32 (steps, size)."""
    actions = np.asarray(actions)
    if actions.dtype.kind in "iu" and actions.ndim == 1:
        return actions.astype(np.int64)
    return actions.astype(np.float32).reshape(len(actions), -1)


def _conform(episode: Episode, number: int) -> Episode:
    episode = episode._replace(
        actions=as_actions(episode.actions),
        rewards=None if episode.rewards is None else np.asarray(episode.rewards, np.float32).reshape(-1),
        terminations=np.asarray(episode.terminations, bool).reshape(-1),
        truncations=np.asarray(episode.truncations, bool).reshape(-1),
    )
    for name in ("rewards", "terminations", "truncations"):
        if (column := getattr(episode, name)) is not None and len(column) != len(episode.actions):
            raise UserError(f"episode {number} has {len(column)} {name} for {len(episode.actions)} actions")
    return episode


def _check_layouts(observation: Observation, layouts: dict[str, Any], episode: int) -> None:
    """`layouts` keeps the dtype and shape with which each key was first met."""
    for key, part in observation.items():
        dtype, shape = layouts.setdefault(key, (part.dtype, part.shape))
        if (part.dtype, part.shape) != (dtype, shape):
            raise UserError(f"{key} is {dtype} {shape} at first, and {part.dtype} {part.shape} in episode {episode}")


def _rows(columns: dict[str, Any], names: Sequence[str], size: int | None, episode: int) -> Iterator[Observation]:
    if missing := [name for name in names if name not in columns]:
        raise UserError(f"episode {episode} lacks the observation {missing[0]}")
    for parts in itertools.zip_longest(*(columns[name] for name in names)):
        if short := [name for name, part in zip(names, parts, strict=True) if part is None]:
            raise UserError(f"episode {episode} has fewer rows of {short[0]} than of its other observations")
        yield {name: shrink(np.asarray(part), size) for name, part in zip(names, parts, strict=True)}


def _as_chunk(steps: list[Step]) -> Chunk:
    def stacked(observations: list[Observation]) -> Any:
        return {name: np.array([each[name] for each in observations]) for name in observations[0]}

    rewards: Any = None if steps[0].reward is None else np.array([step.reward for step in steps], np.float32)
    return Chunk(
        observations=stacked([step.observation for step in steps]),
        actions=np.stack([step.action for step in steps]),
        rewards=rewards,
        next_observations=stacked([step.next_observation or step.observation for step in steps]),
        terminations=np.array([step.terminated for step in steps]),
        truncations=np.array([step.truncated for step in steps]),
        has_next=np.array([step.next_observation is not None for step in steps]),
        episode_starts=np.array([step.starts_episode for step in steps]),
    )
