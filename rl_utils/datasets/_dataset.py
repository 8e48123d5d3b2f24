"""What every reader returns."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rl_utils.datasets._errors import InColour, reading
from rl_utils.datasets._origin import Origin
from rl_utils.errors import UserError

FRAME_SHAPE = (84, 84)
DEFAULT_STACK = 4  # Single frames are read as stacks of this many.
CHUNK_ROWS = 256


class Chunk(NamedTuple):
    """Consecutive rows of a dataset.

    In a robot's data, the observations are dicts of arrays by name, in their stored shapes. Continuous actions are
    float32 (n, size), and the rewards are None if none were recorded.
    """

    observations: np.ndarray  # uint8 (n, frames, 84, 84), oldest frame first
    actions: np.ndarray  # int64 (n,)
    rewards: np.ndarray  # float32 (n,)
    next_observations: np.ndarray  # like `observations`, and a copy of them where `has_next` is False
    terminations: np.ndarray  # bool (n,), like the rest
    truncations: np.ndarray
    has_next: np.ndarray  # False where the successor was not recorded
    episode_starts: np.ndarray  # True where a row does not continue the one before: always, in shuffled data


class SlidingChunk(Chunk):
    """A chunk in which each row but the first continues the one before, and brings exactly one new frame.

    Its stacks may be views that overlap in memory, so it is never given to users, who may write to theirs.
    """


_DTYPES = (np.uint8, np.int64, np.float32, np.uint8, bool, bool, bool, bool)


class Dataset:
    """Has a length in transitions, and yields `Chunk`s each time it is iterated."""

    format = ""
    repeats = 0  # how many files were left out because this one has their rows

    def __init__(self, path: Path, origin: Origin, length: int) -> None:
        if length <= 0:
            raise UserError(f"{path} holds no transitions")
        self.path, self.origin, self._length = path, origin, int(length)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Chunk]:
        with reading(self.path):
            for raw in self._chunks():
                yield conform(raw)

    @property
    def observation_shape(self) -> tuple[int, ...]:
        """(frames, height, width)"""
        return (self.origin.frame_stack or DEFAULT_STACK, *FRAME_SHAPE)

    @property
    def parts(self) -> list["Dataset"]:
        """The separate files or checkpoints that this dataset is made of."""
        return [self]

    def _chunks(self) -> Iterator[Chunk]:
        raise NotImplementedError


def conform(raw: Chunk) -> Chunk:
    """A reader's chunk, with the documented dtypes."""
    if raw.actions.dtype.kind not in "iu" and (raw.actions % 1 != 0).any():
        raise UserError("the actions are not whole numbers")
    chunk = Chunk._make(np.asarray(field, dtype) for field, dtype in zip(raw, _DTYPES, strict=True))
    numbers = chunk.actions, chunk.rewards, chunk.terminations, chunk.truncations, chunk.has_next, chunk.episode_starts
    if any(field.shape != (len(chunk.observations),) for field in numbers):
        raise UserError("the actions, rewards and ends are not one number for each observation")
    chunk.next_observations[~chunk.has_next] = chunk.observations[~chunk.has_next]
    if chunk.observations.shape[1] % 3 == 0:
        _refuse_colour(chunk)
    return chunk


def _refuse_colour(chunk: Chunk) -> None:
    """An RGB image has the shape of three frames. But a step moves a stack's frames along by one, and no channel."""
    moved_along = (chunk.next_observations[:, :-1] == chunk.observations[:, 1:]).all(axis=(1, 2, 3))
    if chunk.has_next.sum() > 1 and not moved_along[chunk.has_next].any():
        raise InColour("the observations are in colour, not stacks of gray frames")


def spans(length: int, size: int = CHUNK_ROWS) -> Iterator[tuple[int, int]]:
    return ((start, min(start + size, length)) for start in range(0, length, size))
