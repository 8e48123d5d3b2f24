"""Finding the datasets that some paths stand for, each once, and saying what was left out."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from rl_utils._files.locks import LOCK_FILE
from rl_utils._files.run_folder import STATUS
from rl_utils.datasets._clips import repeats as atari_repeats
from rl_utils.datasets._dataset import Chunk, Dataset
from rl_utils.datasets._demos import repeats as robot_repeats
from rl_utils.datasets._detect import has_data_suffix, main_file, open_dataset
from rl_utils.datasets._episodes import RobotDataset
from rl_utils.datasets._errors import FORMATS, NotADataset, listed, reading
from rl_utils.datasets._log import MARKER
from rl_utils.datasets._origin import common_origin
from rl_utils.datasets._readers import dopamine, minari
from rl_utils.datasets._readers.aloha import Aloha
from rl_utils.datasets._restack import restack
from rl_utils.errors import UserError, notice

Source = str | PathLike[str] | Dataset


def read(path: str | PathLike[str]) -> Dataset:
    """Open a file, a folder of them, a local Minari dataset's id, or that of a LeRobot dataset on the Hub.

    The library that wrote it is not imported.
    """
    return read_all([path])[0]


def read_all(paths: Iterable[Source]) -> list[Dataset]:
    """`read` each path, and take open datasets as they are.

    Data that is named twice, linked or copied is taken once, so the list may be shorter.
    """
    # A lone path or dataset is iterable too, by its letters or its chunks.
    sources = [paths] if isinstance(paths, str | PathLike | Dataset) else paths
    search = _Search()
    try:
        named = [search.named(source) for source in sources]
        found = [part for _, parts in named for part in parts]
        robots = [part for part in found if isinstance(part, RobotDataset)]
        others = [part for part in found if not isinstance(part, RobotDataset)]
        repeats: dict[Any, Any] = atari_repeats.find_repeats(others)
        repeats |= robot_repeats.find_repeats(robots)
        for repeat, original in repeats.items():
            search.leave_out(repeat, original)
    finally:
        search.report()
    kept = [(path, [part for part in parts if part not in repeats]) for path, parts in named]
    return [parts[0] if len(parts) == 1 else _Joined(path, parts) for path, parts in kept if parts]


def _locate(name: str | PathLike[str]) -> Path:
    path = Path(name).expanduser()
    with reading(path):
        for found in (path, minari.folder_of_id(str(name))):
            if str(name) and found.exists():
                return found
    if path.is_symlink():
        raise UserError(f"{path} is a link to {path.readlink()}, which does not exist")
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(name)) and not (path.parent.exists() or has_data_suffix(path)):
        from rl_utils.huggingface import pull_dataset  # The Hub's modules are slow to load.

        return pull_dataset(str(name))
    raise UserError(f"there is no file, folder or local Minari dataset {str(name)!r}")


def _why_empty(path: Path) -> str:
    if (path / MARKER).is_file():
        return f"{path} is the log of a run that has not reached its first checkpoint yet"
    if (path / STATUS).is_file():
        return (
            f"{path} is a run's folder, not a dataset: train with --log-dataset FOLDER to keep a run's transitions, "
            "or write a buffer's with rl_utils.datasets.Writer"
        )
    return f"{path} holds no dataset in a known format ({FORMATS})"


class _Joined(Dataset):
    def __init__(self, path: Path, parts: list[Dataset]) -> None:
        if len({isinstance(part, RobotDataset) for part in parts}) > 1:
            raise UserError(f"{path} holds both Atari frames and a robot's data: name one kind")
        super().__init__(path, common_origin(parts), sum(map(len, parts)))
        self.format = ", ".join(dict.fromkeys(part.format for part in parts))
        self._parts = parts

    def __iter__(self) -> Iterator[Chunk]:
        for part in self.parts:
            yield from part

    @property
    def observation_shape(self) -> tuple[int, ...]:
        return (super().observation_shape[0], *self._parts[0].observation_shape[1:])

    @property
    def parts(self) -> list[Dataset]:
        if isinstance(self._parts[0], RobotDataset):
            return self._parts
        return [restack(part, self.observation_shape[0]) for part in self._parts]


class _Search:
    """One walk over files and folders, which remembers what it has met."""

    def __init__(self) -> None:
        self._met: set[Path] = set()  # resolved, so that a link and its target are one
        self._given: set[Dataset] = set()  # those that were open already
        self._left_out: dict[str, list[Path]] = defaultdict(list)  # by reason
        self._repeats = 0

    def named(self, source: Source) -> tuple[Path, list[Dataset]]:
        """Its path, and the new datasets in what the user gave. It must hold some, though they may all be repeats."""
        if isinstance(source, Dataset):
            parts = [part for part in source.parts if part not in self._given]
            self._given.update(parts)
            return source.path, parts
        path, repeats = _locate(source), self._repeats
        parts = self._visit(path)
        if not parts and self._repeats == repeats:
            raise UserError(_why_empty(path))
        return path, parts

    def leave_out(self, repeat: Dataset, original: Dataset) -> None:
        relation = "the same rows as" if len(repeat) == len(original) else "its rows are also in"
        self._left_out[f"{relation} {original.path}"].append(repeat.path)
        original.repeats += 1 + repeat.repeats

    def report(self) -> None:
        for reason, paths in self._left_out.items():
            notice(f"left out {listed(paths)}: {reason}")

    def _visit(self, path: Path) -> list[Dataset]:
        with reading(path):
            if not (path.is_file() or path.is_dir()):
                raise NotADataset(path, "a pipe, a device or a broken link")
            main = main_file(path)
        with reading(main.parent if main != path else path):
            if main.resolve() in self._met:
                return self._repeat(path, "the same data is named or linked twice, and is read once")
            if path.is_dir() and main == path:
                self._met.add(path.resolve())
                return self._visit_folder(path)
            dataset = open_dataset(main)
            self._met.add(main.resolve())
            return [dataset]

    def _visit_folder(self, folder: Path) -> list[Dataset]:
        parts, visited = [], set()
        # Links come last, so that data is reported under its own name. Checkpoint 10 comes after checkpoint 9.
        for path in sorted(folder.iterdir(), key=lambda path: (_is_local_link(path), dopamine.number(path), path)):
            if path.name in (MARKER, LOCK_FILE):
                continue
            if path.name.startswith(".") or path.suffix == ".partial":
                self._left_out["hidden, or still being written"].append(path)
            elif has_data_suffix(path) and not path.exists():
                raise UserError(f"{path} is a link to {path.readlink()}, which does not exist")
            elif (main := main_file(path)) not in visited:  # the files of one dataset are not repeats of each other
                visited.add(main)
                try:
                    parts += self._visit(path)
                except NotADataset as error:
                    self._left_out[f"not a dataset that can be read, but {error.kind}"].append(path)
        # By name, ALOHA's episode_10 would come before episode_2.
        episodes = sorted(
            (part for part in parts if isinstance(part, Aloha)), key=lambda part: (part.path.parent, part.number)
        )
        return [part for part in parts if not isinstance(part, Aloha)] + episodes

    def _repeat(self, path: Path, reason: str) -> list[Dataset]:
        self._repeats += 1
        self._left_out[reason].append(path)
        return []


def _is_local_link(path: Path) -> bool:
    return path.is_symlink() and path.resolve().is_relative_to(path.parent.resolve())
