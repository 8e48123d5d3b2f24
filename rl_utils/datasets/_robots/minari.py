"""Minari's datasets of robots and other envs: Dict or Tuple observations, colour pictures, or continuous actions."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rl_utils.datasets._minari_storage import ArrowEpisodes, HDF5Episodes
from rl_utils.datasets._origin import Origin
from rl_utils.datasets._robots.dataset import Episode, RobotDataset
from rl_utils.errors import UserError, import_extra, notice
from rl_utils.observations import BARE_KEY


class MinariRobot(RobotDataset):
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
        origin = Origin(
            env_id=(metadata.get("env_spec") or {}).get("id"), n_actions=(metadata.get("action_space") or {}).get("n")
        )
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
                # A JPEG picture is a string of bytes. The metadata's flag for that is wrong in some versions.
                if len(shape) > 1 and (isinstance(row, bytes) or (row.ndim == 1 and row.size != np.prod(shape))):
                    image = import_extra("PIL.Image", "datasets", "reading JPEG frames")
                    row = image.open(io.BytesIO(bytes(row)), formats=["JPEG"])
                yield np.asarray(row, space.get("dtype")).reshape(shape) if "shape" in space else np.asarray(row)


def _leaves(space: dict[str, Any], place: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    """Each part of a space as Minari describes it, with the keys and numbers that lead to it."""
    if "subspaces" not in space:
        yield place, space
        return
    parts = space["subspaces"]
    for key, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
        yield from _leaves(part, (*place, key))
