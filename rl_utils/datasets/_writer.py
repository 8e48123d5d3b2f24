"""Making a dataset from arrays."""

import dataclasses
from collections.abc import Mapping
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from rl_utils.codecs import check_compression
from rl_utils.datasets._clips.blocks import BlockMaker
from rl_utils.datasets._clips.writing import FILE_COMPRESSION, new_clips_file, new_coding
from rl_utils.datasets._dataset import FRAME_SHAPE, Chunk, conform, spans
from rl_utils.datasets._demos.file import StepWriter, is_same, writing_to
from rl_utils.datasets._episodes import Observation, Step, as_actions
from rl_utils.datasets._io import check_writable, new_file
from rl_utils.datasets._origin import Origin
from rl_utils.datasets._stacks import to_pixels
from rl_utils.errors import UserError
from rl_utils.hardware import to_numpy
from rl_utils.observations import flatten

_MOST_JUMPS = 100_000  # how many `_refuse_joined_steps` remembers, which bounds its memory


class Writer:
    """Writes transitions to a new file as they come, in little memory. The file appears when the block ends well.

        with Writer("pong.clips", Origin(env_id="PongNoFrameskip-v4")) as writer:
            writer.add(observations, actions, rewards, next_observations, terminations)

    Give one env's rows in time order, and then the next env's. Rows in any other order are kept just as well, but
    each then stores an observation of its own, and counts as an episode.
    """

    def __init__(
        self, path: str | PathLike[str], origin: Origin | None = None, *, compression: str = FILE_COMPRESSION
    ) -> None:
        self._path, self._origin, self._compression = Path(path).expanduser(), origin or Origin(), compression
        check_compression(compression)
        check_writable(self._path)
        self._cleanup: ExitStack | None = None
        self._maker: BlockMaker | None = None
        self._successor: np.ndarray | None = None  # the observation with which the last row's episode goes on
        self._jumped_to: dict[int, int] = {}  # the hash of a next observation, and its row
        self._rows_seen = 0
        self._robot: StepWriter | None = None
        self._robot_successor: Observation = {}

    def __enter__(self) -> Self:
        self._cleanup = ExitStack()
        return self

    def __exit__(self, *error: Any) -> None:
        cleanup, self._cleanup = self._cleanup or ExitStack(), None
        if error[0] is not None:
            cleanup.__exit__(*error)
            return
        with cleanup:
            if self._robot:
                return
            if self._maker is None:
                raise UserError(f"{self._path} was not written: a dataset needs at least one transition")
            self._maker.end_block()
            self._file.add(self._maker.take())
            self._file.end_section(self._coding.references.frames)

    def add(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        next_observations: Any,
        terminations: Any,
        truncations: Any = None,
        has_next: Any = None,
        *,
        task: str | None = None,
    ) -> None:
        """Add any number of rows, as arrays or tensors. They mean what the fields of a `Chunk` do.

        Atari's stacks may have their frames first or last, as uint8 or as floats from 0 to 1. Rewards and ends may be
        (n,) or (n, 1). Observations that are a dict, nested or not, or that come with continuous actions, are a
        robot's. They are kept as they are, and their rewards may be None. `task` says what the robot was told to do
        in the episodes that begin in these rows.
        """
        if self._cleanup is None:
            raise RuntimeError("call add inside `with Writer(...) as writer:`")
        count = len(actions)
        truncations = np.zeros(count, bool) if truncations is None else truncations
        has_next = np.ones(count, bool) if has_next is None else has_next
        if self._robot or (self._maker is None and _is_robot_data(observations, to_numpy(actions))):
            flags = terminations, truncations, has_next
            self._add_robot_steps(observations, actions, rewards, next_observations, flags, task)
            return
        if task is not None:
            raise UserError("only a robot's episodes have a task")
        count = len(observations)
        numbers = [to_numpy(part).reshape(-1) for part in (actions, rewards, terminations, truncations, has_next)]
        if any(len(part) != count for part in (next_observations, *numbers)):
            raise UserError(f"{count} observations need as many next ones, and one action, reward and end each")
        for start, stop in spans(count):  # A lazy array, such as a CompressedArray, is decoded a piece at a time.
            obs, next_obs = (_stacks(part[start:stop]) for part in (observations, next_observations))
            actions, rewards, ended, cut, has_next = (part[start:stop] for part in numbers)
            if obs.shape != next_obs.shape:
                raise UserError(f"the observations have shape {obs.shape[1:]}, and the next ones {next_obs.shape[1:]}")
            unknown_starts = np.ones(len(obs), bool)
            chunk = Chunk(obs, actions, rewards, next_obs.copy(), ended, cut, has_next, unknown_starts)
            self._add_chunk(conform(chunk))

    def _add_robot_steps(
        self, observations: Any, actions: Any, rewards: Any, successors: Any, flags: tuple[Any, ...], task: str | None
    ) -> None:
        assert self._cleanup is not None
        observations, successors, actions = flatten(observations), flatten(successors), as_actions(to_numpy(actions))
        terminations, truncations, has_next = (to_numpy(flag).reshape(-1).astype(bool) for flag in flags)
        rewards = [None] * len(actions) if rewards is None else to_numpy(rewards).reshape(-1)
        columns = (*observations.values(), *successors.values(), rewards, terminations, truncations, has_next)
        if any(len(column) != len(actions) for column in columns):
            raise UserError(f"{len(actions)} actions need as many observations, next ones, rewards and ends")
        if self._robot is None:
            file = self._cleanup.enter_context(new_file(self._path))
            self._robot = self._cleanup.enter_context(writing_to(file, self._origin))
        for row, action in enumerate(actions):
            obs = {key: to_numpy(part[row]) for key, part in observations.items()}
            next_obs = {key: np.array(to_numpy(part[row])) for key, part in successors.items()} if has_next[row] else {}
            starts = self._origin.shuffled or not is_same(obs, self._robot_successor)
            self._robot.add(
                Step(obs, action, rewards[row], next_obs or None, terminations[row], truncations[row], starts, task)
            )
            self._robot_successor = {} if terminations[row] or truncations[row] else next_obs

    def _add_chunk(self, chunk: Chunk) -> None:
        if self._maker is None:
            assert self._cleanup is not None
            shape = chunk.observations.shape[1:]
            origin = dataclasses.replace(self._origin, frame_stack=shape[0])
            self._coding = new_coding(shape, self._compression)
            self._file = self._cleanup.enter_context(new_clips_file(self._path, origin, shape, self._coding.codec))
            self._maker = BlockMaker(self._coding)
        self._coding.check(chunk.observations)
        ends = chunk.terminations | chunk.truncations
        self._refuse_joined_steps(chunk)
        for row, (obs, next_obs) in enumerate(zip(chunk.observations, chunk.next_observations, strict=True)):
            goes_on = self._successor is not None and np.array_equal(obs, self._successor)
            chunk.episode_starts[row] = self._origin.shuffled or not goes_on
            self._successor = None if ends[row] else next_obs
        self._maker.add_chunk(chunk)
        self._file.add(self._maker.take())

    def _refuse_joined_steps(self, chunk: Chunk) -> None:
        """A step moves a stack on by one frame. An n-step row *jumps* further, to where a later row starts."""
        observations, next_observations = chunk.observations, chunk.next_observations
        jumps = (next_observations[:, :-1] != observations[:, 1:]).any(axis=(1, 2, 3))
        jumps &= chunk.has_next & ~(chunk.terminations | chunk.truncations)  # After an end, a buffer may hold a reset.
        if not (jumps.any() or self._jumped_to):
            return
        for obs, next_obs, is_jump in zip(observations, next_observations, jumps, strict=True):
            overlaps = is_jump and any(np.array_equal(obs[k:], next_obs[:-k]) for k in range(2, len(obs)))
            self._rows_seen += 1
            if overlaps or self._jumped_to.pop(hash(obs.tobytes()), self._rows_seen) < self._rows_seen - 1:
                raise UserError(
                    "these rows are not single steps: a next observation lies several steps on. A buffer's get() and "
                    "sample() join n_step steps, so write `for rows in rb.steps(): writer.add(*rows)`"
                )
            if is_jump and len(self._jumped_to) < _MOST_JUMPS:
                self._jumped_to[hash(next_obs.tobytes())] = self._rows_seen


def _is_robot_data(observations: Any, actions: np.ndarray) -> bool:
    if isinstance(observations, Mapping | tuple) or len(np.shape(observations[:1])) < 3:
        return True
    # A buffer may keep discrete actions as (n, 1) floats, but those are whole numbers.
    return actions.dtype.kind == "f" and (actions.size > len(actions) or bool((actions % 1 != 0).any()))


def _stacks(rows: Any) -> np.ndarray:
    """uint8 (n, frames, height, width). Frames of another size than Atari's must be like that already."""
    rows = to_numpy(rows)
    if rows.dtype == np.uint8 and rows.ndim == 4 and rows.shape[1:3] != FRAME_SHAPE:
        return rows
    return to_pixels(rows).reshape(len(rows), -1, *FRAME_SHAPE)
