"""A dataset with more or fewer frames in each observation than it was stored with."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from rl_utils.datasets._dataset import Chunk, Dataset
from rl_utils.datasets._stacks import MAX_STACK
from rl_utils.errors import UserError


def restack(dataset: Dataset, frame_stack: int) -> Dataset:
    """The same transitions with `frame_stack` frames in an observation. Older frames come from the rows before."""
    stored = dataset.observation_shape[0]
    if frame_stack == stored:
        return dataset
    if not 1 <= frame_stack <= MAX_STACK:
        raise UserError(f"a stack has from 1 to {MAX_STACK} frames, not {frame_stack}")
    if frame_stack > stored and dataset.origin.shuffled:
        raise UserError(f"{dataset.path} has shuffled stacks of {stored} frames, which cannot grow to {frame_stack}")
    return _Restacked(dataset, frame_stack)


class _Restacked(Dataset):
    def __init__(self, source: Dataset, frame_stack: int) -> None:
        super().__init__(source.path, dataclasses.replace(source.origin, frame_stack=frame_stack), len(source))
        self.format, self._source, self._size = source.format, source, frame_stack
        self.repeats = source.repeats

    @property
    def observation_shape(self) -> tuple[int, ...]:
        return (self._size, *self._source.observation_shape[1:])

    @property
    def parts(self) -> list[Dataset]:
        return [restack(part, self._size) for part in self._source.parts]

    def _chunks(self) -> Iterator[Chunk]:
        if self._size < self._source.observation_shape[0]:
            return map(self._shorten, self._source)
        return (chunk for part in self._source.parts for chunk in self._lengthen(part))

    def _shorten(self, chunk: Chunk) -> Chunk:
        return chunk._replace(
            observations=chunk.observations[:, -self._size :],
            next_observations=chunk.next_observations[:, -self._size :],
        )

    def _lengthen(self, part: Dataset) -> Iterator[Chunk]:
        extra = self._size - part.observation_shape[0]
        previous = np.zeros(self.observation_shape, np.uint8)  # the row before, at its new length
        for chunk in part:
            observations = np.empty((len(chunk.actions), *self.observation_shape), np.uint8)
            observations[:, extra:] = chunk.observations
            for row, starts_episode in zip(observations, chunk.episode_starts, strict=True):
                # A file that holds a fraction of its data has gaps within episodes, so the frames must overlap too.
                if not starts_episode and np.array_equal(row[extra:-1], previous[extra + 1 :]):
                    row[:extra] = previous[1 : extra + 1]
                else:
                    row[:extra] = 0 if part.origin.padding == "zero" else row[extra]
                previous = row.copy()
            next_observations = np.concatenate((observations[:, 1 : extra + 1], chunk.next_observations), axis=1)
            yield chunk._replace(observations=observations, next_observations=next_observations)
