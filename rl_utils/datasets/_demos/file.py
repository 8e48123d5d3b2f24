"""A .demos file: written step by step, and read in place."""

import dataclasses
import sys
import tempfile
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing import context, reduction
from pathlib import Path
from typing import IO, Any

import numpy as np
import zstandard
from tqdm import tqdm

from rl_utils._files import archive
from rl_utils._upgrade.datasets import upgrade_demos_index
from rl_utils.datasets._dataset import spans
from rl_utils.datasets._demos.images import ImageCoder
from rl_utils.datasets._episodes import Episode, Observation, RobotDataset, Step
from rl_utils.datasets._errors import reading
from rl_utils.datasets._io import RandomAccess, check_writable, new_file, open_seekable
from rl_utils.datasets._origin import Origin
from rl_utils.errors import UserError, one_line
from rl_utils.observations import is_picture

KIND, VERSION = "robot dataset", 2
_LARGEST_VECTOR = 2048  # bytes; anything larger, such as a point cloud, stays on disk like an image


class _Column:
    """Rows of one shape and dtype, which grow in one block of memory."""

    def __init__(self, name: str, example: np.ndarray) -> None:
        if example.dtype.kind not in "buif":
            raise UserError(f"{name} is not made of numbers, but of {example.dtype}")
        self._name, self._shape, self._dtype = name, example.shape, example.dtype
        self._bytes, self._length = bytearray(), 0

    def check(self, row: np.ndarray) -> None:
        if (row.shape, row.dtype) != (self._shape, self._dtype):
            raise UserError(
                f"{self._name} was {self._dtype} {self._shape} at first, and is now {row.dtype} {row.shape}"
            )

    def append(self, row: np.ndarray) -> None:
        self.check(row)
        self._bytes += row.tobytes()
        self._length += 1

    def array(self) -> np.ndarray:
        return np.frombuffer(self._bytes, self._dtype).reshape(self._length, *self._shape)


class StepWriter:
    """Writes the images as they come, and keeps the numbers. An observation that two steps share is stored once."""

    def __init__(self, member: IO[bytes]) -> None:
        self._member = member
        self._parts: dict[str, _Column] = {}
        self._coders: dict[str, ImageCoder] = {}
        self._sizes = array("I")  # of the codes: for each observation, one for each key that has a coder
        self._numbers: dict[str, _Column] = {}
        self._tasks: list[str | None] = []  # one for each episode
        self._latest: Observation = {}
        self._observations = 0
        self._checksum = 0

    def add(self, step: Step) -> None:
        first = self._store(step.observation)
        numbers = {
            "actions": step.action,
            "observations": np.int64(first),
            "next_observations": np.int64(self._store(step.next_observation) if step.next_observation else -1),
            "terminations": np.bool_(step.terminated),
            "truncations": np.bool_(step.truncated),
            "episode_starts": np.bool_(step.starts_episode),
        }
        if step.reward is not None:
            numbers["rewards"] = np.float32(step.reward)
        self._numbers = self._numbers or {name: _Column(name, np.asarray(value)) for name, value in numbers.items()}
        if numbers.keys() != self._numbers.keys():
            raise UserError("some steps have rewards, and others have none")
        for name, value in numbers.items():
            self._numbers[name].append(np.asarray(value))
        if step.starts_episode:
            self._tasks.append(step.task)

    def index(self) -> dict[str, Any]:
        if not self._numbers:
            raise UserError("a dataset needs at least one transition")
        return {
            "steps": {name: column.array() for name, column in self._numbers.items()},
            "vectors": {key: column.array() for key, column in self._parts.items() if key not in self._coders},
            "references": {key: coder.reference for key, coder in self._coders.items()},
            "sizes": np.array(self._sizes, np.uint32).reshape(self._observations, len(self._coders)),
            "checksum": self._checksum,
            "tasks": self._tasks,
        }

    def _store(self, observation: Observation) -> int:
        if not self._parts:
            self._parts = {key: _Column(key, part) for key, part in observation.items()}
            large = [key for key, part in observation.items() if is_picture(part) or part.nbytes > _LARGEST_VECTOR]
            self._coders = {key: ImageCoder(observation[key].copy()) for key in large}
        if observation.keys() != self._parts.keys():
            raise UserError(f"the observations had the keys {list(self._parts)} at first, and now {list(observation)}")
        for key, column in self._parts.items():
            column.check(observation[key])
        if not is_same(observation, self._latest):
            for key, column in self._parts.items():
                if key in self._coders:
                    self._sizes.append(self._member.write(self._coders[key].encode(observation[key])))
                else:
                    column.append(observation[key])
                self._checksum = zlib.crc32(observation[key].tobytes(), self._checksum)
            self._latest = {key: part.copy() for key, part in observation.items()}  # The caller may reuse its arrays.
            self._observations += 1
        return self._observations - 1


def is_same(one: Observation, other: Observation) -> bool:
    """By their bits, so that NaN equals itself."""
    return one.keys() == other.keys() and all(one[key].tobytes() == other[key].tobytes() for key in one)


@contextmanager
def writing_to(file: IO[bytes], origin: Origin) -> Iterator[StepWriter]:
    content: dict[str, Any] = {"origin": dataclasses.asdict(origin)}
    with archive.streaming(file, KIND, VERSION, "pictures.bin", content) as member:
        writer = StepWriter(member)
        yield writer
        content |= writer.index()
        content["origin"]["tasks"] = tuple(dict.fromkeys([*origin.tasks, *filter(None, content["tasks"])]))


def save_demos(path: Path, steps: Iterable[Step], origin: Origin) -> None:
    """The file appears only if all goes well, and never replaces another."""
    check_writable(path)
    with new_file(path) as file, writing_to(file, origin) as writer:
        for step in steps:
            writer.add(step)


class DemosFile(RobotDataset):
    """Memory holds the numbers and where each image lies. Observations are numbered as they were stored."""

    format = "cleanrl-compressed"

    def __init__(self, path: Path) -> None:
        file = open_seekable(path)
        self._file, self._absolute_path = RandomAccess(file), path.absolute()
        self._use_index(path, upgrade_demos_index(path, archive.read(path, KIND, VERSION, file)))

    def _use_index(self, path: Path, index: dict[str, Any]) -> None:
        self.numbers: dict[str, np.ndarray] = index["steps"]
        self.checksum: int = index["checksum"]  # of the observations
        self.tasks: list[str | None] = index["tasks"]
        self._vectors: dict[str, np.ndarray] = index["vectors"]
        self._coders = {key: ImageCoder(reference) for key, reference in index["references"].items()}
        sizes = index["sizes"].astype(np.int64)
        starts = index["start"] + (sizes.cumsum() - sizes.ravel()).reshape(sizes.shape)
        self._places = {key: np.stack((starts[:, at], sizes[:, at]), axis=1) for at, key in enumerate(self._coders)}
        super().__init__(path, Origin(**index["origin"]), len(self.numbers["actions"]))

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._absolute_path, self.content_checksum())

    def content_checksum(self) -> int:
        """Of the observations, and of every number of every step."""
        return zlib.crc32(b"".join(column.tobytes() for column in self.numbers.values()), self.checksum)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for parts in (self.numbers, self._vectors, self._places) for part in parts.values())

    def take(self, key: str, numbers: np.ndarray) -> np.ndarray:
        """One part of these observations, as a fresh array."""
        if key in self._vectors:
            return self._vectors[key][numbers]
        try:
            return self._coders[key].decode([self._file.read(*place) for place in self._places[key][numbers].tolist()])
        except (zstandard.ZstdError, OSError) as error:
            raise UserError(f"{self.path} is damaged or incomplete: {one_line(error)}") from error

    def _episodes(self) -> Iterator[Episode]:
        firsts = np.flatnonzero(self.numbers["episode_starts"]).tolist()
        for start, stop, task in zip(firsts, [*firsts[1:], len(self)], self.tasks, strict=True):
            steps = {name: column[start:stop] for name, column in self.numbers.items()}
            now, after, has_next = steps["observations"], steps["next_observations"], steps["next_observations"] >= 0
            is_chain = np.array_equal(now[1:], after[:-1])  # Then each observation is decoded only once.
            yield Episode(
                actions=steps["actions"],
                rewards=steps.get("rewards"),
                terminations=steps["terminations"],
                truncations=steps["truncations"],
                has_next=has_next,
                observations=self._rows(np.append(now, after[-1]) if is_chain and has_next[-1] else now),
                next_observations=None if is_chain else self._rows(np.where(has_next, after, now)),
                task=task,
            )

    def _rows(self, numbers: np.ndarray) -> dict[str, Any]:
        def rows_of(key: str) -> Iterator[np.ndarray]:
            for start, stop in spans(len(numbers), 8 if key in self._coders else 4096):
                yield from self.take(key, numbers[start:stop])

        return {key: rows_of(key) for key in (*self._vectors, *self._coders)}


class TemporaryCopy(DemosFile):
    """Some keys of another dataset, shrunk, in a file that has no name, so that not even a kill leaves it behind."""

    def __init__(self, source: RobotDataset, keys: Sequence[str], image_size: int | None) -> None:
        self._recipe, self.format = (source, keys, image_size), source.format
        file = tempfile.TemporaryFile()  # noqa: SIM115 (RandomAccess closes it)
        self._file = RandomAccess(file)
        try:
            with writing_to(file, source.origin) as writer:
                for step in tqdm(source.steps(keys, image_size), "reading", len(source), disable=None, leave=False):
                    writer.add(step)
            file.flush()
        except OSError as error:
            raise UserError(f"cannot convert {source.path} in {tempfile.gettempdir()}: {error.strerror}") from error
        self._index = archive.read(source.path, KIND, VERSION, file)
        self._use_index(source.path, self._index)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is being started inherits the open file. Any other pickle may outlive it, so converts anew."""
        if context.get_spawning_popen() is not None and sys.platform != "win32":
            return _inherit, (self.path, self._recipe, self._index, reduction.DupFd(self._file.descriptor))
        return _convert_again, (self._recipe, self.content_checksum())


def _inherit(path: Path, recipe: Any, index: dict[str, Any], descriptor: Any) -> TemporaryCopy:
    copy = object.__new__(TemporaryCopy)
    copy._file = RandomAccess(open(descriptor.detach(), "rb"))  # noqa: SIM115 (RandomAccess closes it)
    copy._recipe, copy._index, copy.format = recipe, index, recipe[0].format
    copy._use_index(path, index)
    return copy


def _convert_again(recipe: Any, checksum: int) -> DemosFile:
    return _unchanged(TemporaryCopy(*recipe), checksum)


def _reopen(path: Path, checksum: int) -> DemosFile:
    with reading(path):
        return _unchanged(DemosFile(path), checksum)


def _unchanged(file: DemosFile, checksum: int) -> DemosFile:
    if file.content_checksum() != checksum:
        raise UserError(f"{file.path} has changed since this dataset was pickled")
    return file
