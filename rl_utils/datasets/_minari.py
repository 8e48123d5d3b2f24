"""Minari 0.5 datasets in HDF5: raw or JPEG, as stacks, single frames or unprocessed screens."""

import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rl_utils._screens import shrink
from rl_utils.datasets._dataset import Dataset, Origin, Slab, spans
from rl_utils.datasets._frames import is_stacked, stack, to_pixels
from rl_utils.datasets._io import open_hdf5, open_stream, with_or_without_gz
from rl_utils.errors import UserError, import_extra


def folder_of_id(dataset_id: str) -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets", dataset_id)


def data_folder(path: Path) -> Path | None:
    """The folder with a Minari dataset's two files, given it or its parent."""
    for folder in (path / "data", path):
        if with_or_without_gz(folder / "metadata.json").is_file() and (
            folder.name == "data" or with_or_without_gz(folder / "main_data.hdf5").is_file()
        ):
            return folder
    return None


def _origin(metadata: dict[str, Any], raw_screens: bool, stacked: bool) -> Origin:
    spec = json.loads(metadata.get("env_spec") or "{}")
    options = spec.get("kwargs") or {}
    wrappers = {wrapper["name"]: wrapper.get("kwargs") or {} for wrapper in spec.get("additional_wrappers", [])}
    skip = options.get("frameskip")
    if isinstance(skip, int):
        skip *= wrappers.get("AtariPreprocessing", {}).get("frame_skip", 1)
        if skip == 1 and not raw_screens and "AtariPreprocessing" not in wrappers:
            skip = None  # a wrapper that we do not know made the frames
    return Origin(
        env_id=spec.get("id"),
        n_actions=json.loads(metadata.get("action_space", "{}")).get("n"),
        sticky_actions=options.get("repeat_action_probability"),
        padding=wrappers.get("FrameStackObservation", {}).get("padding_type") if stacked else "reset",
        max_pooled=False if raw_screens else "AtariPreprocessing" in wrappers or None,
        frame_skip=0 if isinstance(skip, list) else skip,
        clipped_rewards=None if not spec or "TransformReward" in wrappers else "ClipReward" in wrappers,
    )


class Minari(Dataset):
    format = "minari"

    def __init__(self, path: Path, folder: Path) -> None:
        with open_stream(with_or_without_gz(folder / "metadata.json")) as stream:
            metadata = json.load(stream)
        if metadata.get("data_format", "hdf5") != "hdf5":
            raise UserError(f"its data format is {metadata['data_format']}, and only Minari's hdf5 can be read")
        shape = tuple(json.loads(metadata["observation_space"]).get("shape", ()))
        self._raw_screens = len(shape) > 1 and shape[0] >= 210 and shape[1] == 160 and shape[2:] in ((), (3,))
        self._stacked = not self._raw_screens and is_stacked(shape)
        self._file = open_hdf5(with_or_without_gz(folder / "main_data.hdf5"))
        names = (name for name in self._file if name.startswith("episode_"))
        self._episodes = sorted(names, key=lambda name: int(name.removeprefix("episode_")))
        length = sum(len(self._file[name]["actions"]) for name in self._episodes)
        super().__init__(path, _origin(metadata, self._raw_screens, self._stacked), length)

    def _slabs(self) -> Iterator[Slab]:
        for name in self._episodes:
            episode = self._file[name]
            if len(episode["observations"]) != len(episode["actions"]) + 1:
                raise UserError(f"{name} does not have one more observation than actions")
            for start, stop in spans(len(episode["actions"])):
                low, steps = max(start - 3, 0), np.arange(start, stop)
                stored = self._pixels(episode["observations"][low : stop + 1])
                obs, next_obs = (
                    stored[at] if self._stacked else stack(stored, at, -low) for at in (steps - low, steps - low + 1)
                )
                actions, rewards, terminations, truncations = (
                    episode[key][start:stop] for key in ("actions", "rewards", "terminations", "truncations")
                )
                yield Slab(obs, actions, rewards, next_obs, terminations, truncations, steps >= 0, steps == 0)

    def _pixels(self, rows: np.ndarray) -> np.ndarray:
        if rows.ndim <= 2:  # JPEG. The rank tells; the flag in the metadata is missing or wrong in some versions.
            image = import_extra("PIL.Image", "datasets", "reading JPEG frames")
            rows = np.stack([np.asarray(image.open(io.BytesIO(row.tobytes()), formats=["JPEG"])) for row in rows])
        return to_pixels(np.stack([shrink(screen) for screen in rows]) if self._raw_screens else rows)
