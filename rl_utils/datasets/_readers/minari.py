"""Minari 0.5 datasets in HDF5, Arrow or Parquet, raw or JPEG: of Atari, and of robots and any other env."""

import dataclasses
import io
import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rl_utils.atari import shrink
from rl_utils.datasets._dataset import DEFAULT_STACK, FRAME_SHAPE, Chunk, Dataset
from rl_utils.datasets._episodes import Episode, RobotDataset
from rl_utils.datasets._errors import InColour
from rl_utils.datasets._io import open_stream, with_or_without_gz
from rl_utils.datasets._origin import atari_origin, robot_origin
from rl_utils.datasets._readers.minari_storage import ArrowEpisodes, HDF5Episodes
from rl_utils.datasets._stacks import stack, stack_size, to_pixels
from rl_utils.errors import UserError, import_extra, notice, one_line
from rl_utils.observations import BARE_KEY


def folder_of_id(dataset_id: str) -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets", dataset_id)


def main_file(path: Path) -> Path | None:
    """The metadata.json of the Minari dataset that `path` is a piece of: that file, the HDF5 file or an episode."""
    if path.name.removesuffix(".gz") not in ("metadata.json", "main_data.hdf5") and not path.name.isdecimal():
        return None
    metadata = with_or_without_gz(path.parent / "metadata.json")
    if not metadata.is_file():
        return None
    if with_or_without_gz(path.parent / "main_data.hdf5").exists():
        return metadata
    # Other programs write a metadata.json too, and so does Minari for each episode in Arrow.
    return metadata if any(path.parent.glob("[0-9]*/part-*")) or "minari_version" in _text(metadata) else None


def _text(path: Path) -> str:
    with open_stream(path) as stream:
        return str(stream.read(2**20), errors="replace")


def _read_metadata(path: Path) -> dict[str, Any]:
    """The metadata, with the three entries unpacked that are JSON within JSON."""
    try:
        with open_stream(path) as stream:
            metadata = json.load(stream)
        for name in ("observation_space", "action_space", "env_spec"):
            if isinstance(metadata.get(name), str):
                metadata[name] = json.loads(metadata[name])
    except (ValueError, AttributeError) as error:
        raise UserError(f"{path} does not hold a JSON object: {one_line(error)}") from error
    return metadata


def open_minari(metadata_file: Path) -> Dataset:
    """Atari's screens and frames become stacks of 84x84. Any other observations stay as they are."""
    folder, metadata = metadata_file.parent, _read_metadata(metadata_file)
    path = folder.parent if folder.name == "data" else folder
    if (action_kind := (metadata.get("action_space") or {}).get("type")) in ("Dict", "Tuple", "Text"):
        raise UserError(f"its actions are a {action_kind} space, and only an array of numbers can be read")
    episodes: HDF5Episodes | ArrowEpisodes
    match metadata.get("data_format", "hdf5"):
        case "hdf5":
            episodes = HDF5Episodes(folder)
        case "arrow" | "parquet" as kind:
            episodes = ArrowEpisodes(folder, kind)
        case other:
            raise UserError(f"its data format is {other!r}, and only Minari's hdf5, arrow and parquet can be read")
    listed = metadata.get("total_episodes", len(episodes.lengths))
    if str(listed) != str(len(episodes.lengths)):
        notice(f"warning: {path} has {len(episodes.lengths):,} episodes, and its metadata lists {listed}")

    shape = tuple(metadata["observation_space"].get("shape", ()))
    is_discrete = (metadata.get("action_space") or {}).get("type", "Discrete") == "Discrete"
    if is_discrete and (_is_screen(shape) or (len(shape) < 4 and FRAME_SHAPE in (shape[:2], shape[1:]))):
        atari = MinariAtari(path, metadata, episodes)
        with suppress(InColour):
            # Three channels have the shape of three frames, so only the content tells.
            if 3 in shape and not _is_screen(shape):
                next(iter(atari))
            return atari
    return MinariRobot(path, metadata, episodes)


def _is_screen(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and shape[0] >= 210 and shape[1] == 160 and shape[2:] in ((), (3,))


class MinariAtari(Dataset):
    """Stacks, single frames or unprocessed screens."""

    format = "minari"

    def __init__(self, path: Path, metadata: dict[str, Any], episodes: HDF5Episodes | ArrowEpisodes) -> None:
        self._episodes, self._shape = episodes, tuple(metadata["observation_space"]["shape"])
        self._raw_screens = _is_screen(self._shape)
        frames = None if self._raw_screens else stack_size(self._shape)
        origin = atari_origin(metadata.get("env_spec") or {}, self._raw_screens)
        origin = dataclasses.replace(
            origin,
            n_actions=(metadata.get("action_space") or {}).get("n"),
            frame_stack=frames,
            padding=origin.padding if frames else "reset",  # single frames are stacked here, repeating the first
        )
        super().__init__(path, origin, sum(self._episodes.lengths.values()))

    def _chunks(self) -> Iterator[Chunk]:
        for episode, length in self._episodes.lengths.items():
            columns, done = self._episodes.columns(episode), 0
            for stacks in self._stacks(episode):
                steps = np.arange(done, done + len(stacks) - 1)
                done += len(steps)
                if done > length:
                    break
                yield Chunk(
                    observations=stacks[:-1],
                    next_observations=stacks[1:].copy(),
                    has_next=np.ones(len(steps), bool),
                    episode_starts=steps == 0,
                    **{name: column[steps] for name, column in columns.items()},
                )
            if done != length:
                raise UserError(f"episode {episode} does not have one more observation than actions")

    def _stacks(self, episode: int) -> Iterator[np.ndarray]:
        """An episode's observations in batches. Each begins with the last of the batch before, as a step needs both."""
        history: list[np.ndarray] = []
        for rows in self._episodes.observations(episode):
            window = np.concatenate([*history, self._pixels(rows)])
            first = len(history[0]) - 1 if history else 0
            history = [window[-DEFAULT_STACK:].copy()]
            stacks = window[first:] if window.ndim == 4 else stack(window, np.arange(first, len(window)), 0)
            if len(stacks) > 1:
                yield stacks

    def _pixels(self, rows: Any) -> np.ndarray:
        rows = np.stack([_decoded(row, self._shape) for row in rows])
        return to_pixels(np.stack([shrink(screen) for screen in rows]) if self._raw_screens else rows)


class MinariRobot(RobotDataset):
    """Dict or Tuple observations, colour images, or continuous actions."""

    format = "minari"

    def __init__(self, path: Path, metadata: dict[str, Any], episodes: HDF5Episodes | ArrowEpisodes) -> None:
        self._storage, self._leaves = episodes, {}
        for place, space in _leaves(metadata["observation_space"], ()):
            name = "/".join(map(str, place)) or BARE_KEY
            if space["type"] == "Text":
                notice(f"left out the observation {name} of {path}: it is text")
            else:
                self._leaves[name] = place, space
        if not self._leaves:
            raise UserError("it has no observation that is made of numbers")
        n_actions = (metadata.get("action_space") or {}).get("n")
        origin = dataclasses.replace(robot_origin(metadata.get("env_spec") or {}), n_actions=n_actions)
        super().__init__(path, origin, sum(episodes.lengths.values()))

    def _episodes(self) -> Iterator[Episode]:
        for number, length in self._storage.lengths.items():
            observations: Any = {name: self._rows(number, *leaf) for name, leaf in self._leaves.items()}
            columns: Any = self._storage.columns(number)
            yield Episode(**columns, has_next=np.ones(length, bool), observations=observations)

    def _rows(self, episode: int, place: tuple[str | int, ...], space: dict[str, Any]) -> Iterator[np.ndarray]:
        shape = tuple(space.get("shape", ()))
        for rows in self._storage.observations(episode, place):
            for row in rows:
                yield np.asarray(_decoded(row, shape), space.get("dtype")) if "shape" in space else np.asarray(row)


def _leaves(space: dict[str, Any], place: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    """Each part of a space as Minari describes it, with the keys and numbers that lead to it."""
    if "subspaces" not in space:
        yield place, space
        return
    parts = space["subspaces"]
    for key, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
        yield from _leaves(part, (*place, key))


def _decoded(row: Any, shape: tuple[int, ...]) -> np.ndarray:
    """A stored row in its space's shape. The metadata's flag for JPEG is wrong in some versions, so the size tells."""
    if len(shape) > 1 and (isinstance(row, bytes) or (row.ndim == 1 and row.size != math.prod(shape))):
        pillow = import_extra("PIL.Image", "datasets", "reading JPEG frames")
        row = pillow.open(io.BytesIO(bytes(row)), formats=["JPEG"])
    return np.asarray(row).reshape(shape)
