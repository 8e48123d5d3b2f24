"""ALOHA's and ACT's recordings: an HDF5 file for each episode, with no rewards."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from rl_utils.datasets._episodes import Episode, RobotDataset, only_last
from rl_utils.datasets._io import open_hdf5
from rl_utils.datasets._origin import Origin
from rl_utils.datasets._readers.hdf5 import in_pieces
from rl_utils.errors import UserError
from rl_utils.observations import flatten

_JPEG_OR_PNG = (b"\xff\xd8\xff", b"\x89PNG")


class Aloha(RobotDataset):
    """One episode. A folder may hold thousands, so the file is open only while it is read."""

    format = "aloha"

    def __init__(self, path: Path, file: Any) -> None:
        self._absolute_path = path.absolute()
        self._keys = list(flatten(file["observations"]))
        if not self._keys:
            raise UserError("it has no observations")
        self._actions = file["action"][()]
        if "base_action" in file:  # Mobile ALOHA's policy drives the wheels too.
            self._actions = np.hstack([self._actions, file["base_action"][()]])
        digits = re.findall(r"\d+", path.name.partition(".")[0])
        self.number = int(digits[-1]) if digits else -1
        super().__init__(path, Origin(), len(self._actions))

    def _episodes(self) -> Iterator[Episode]:
        yield Episode(
            actions=self._actions,
            rewards=None,
            terminations=np.zeros(len(self), bool),
            truncations=only_last(len(self)),
            has_next=~only_last(len(self)),
            observations={key: self._rows(key) for key in self._keys},
        )

    def _rows(self, key: str) -> Iterator[np.ndarray]:
        with open_hdf5(self._absolute_path) as file:
            stored = file["observations"][key]
            # With the attribute `compress`, a row is the bytes of an image file. The shape shows that too.
            is_encoded = key.startswith("images/") and stored.ndim <= 2
            for number, row in enumerate(in_pieces(stored)):
                yield _decoded(row.tobytes(), key, number) if is_encoded else row


def _decoded(data: bytes, key: str, number: int) -> np.ndarray:
    """The zeros that pad a row are ignored.

    ALOHA encodes its RGB arrays with OpenCV, which takes them for BGR. So only OpenCV gives the channels back in order.
    """
    is_image = data.startswith(_JPEG_OR_PNG)
    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED) if is_image else None
    if image is None:
        raise UserError(f"row {number} of {key} is no whole JPEG or PNG image")
    return image
