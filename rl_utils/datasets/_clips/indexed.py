"""Atari data whose rows can be read in any order, and the kind of it that lies in memory."""

import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from isal import isal_zlib

from rl_utils._upgrade.datasets import upgrade_attributes
from rl_utils.datasets._clips.blocks import FLAGS
from rl_utils.datasets._dataset import CHUNK_ROWS, Chunk, Dataset, spans
from rl_utils.datasets._origin import Origin
from rl_utils.errors import UserError

IMAGES = ("observations", "next_observations")
COLUMNS = {"actions": np.int64, "rewards": np.float32} | dict.fromkeys(FLAGS, bool)
ROWS_AT_ONCE = 20_000  # in a pass that decodes no image. Stored checksums depend on this number.
_OF_CONTENT = ("sample", "numbers", "pictures")  # the names of checksums in a checkpoint, the quickest first


class IndexedDataset(Dataset):
    """What `InMemory` and `ClipsFile` have in common. All of it is built on their `take`."""

    format = "cleanrl-compressed"
    coding_checksums: Mapping[str, int] = {}  # of the `blocks` and the `codec` of the file that the rows are from

    def take(self, rows: np.ndarray, names: Sequence[str], device: Any = "cpu") -> dict[str, Any]:
        """These fields of `Chunk` at the given rows. Images are tensors if the device has decoded them."""
        raise NotImplementedError

    @property
    def fingerprint(self) -> int:
        """A quick checksum, whatever the compression: of the actions, and of a few observations."""
        samples = self.take(np.arange(0, len(self), max(len(self) // 16, 1)), ["observations"])["observations"]
        return zlib.crc32(samples.data, self._checksum_of_actions())

    @cached_property
    def checksums(self) -> dict[str, int]:
        """Together they cover every field of every row."""
        return {name: self._checksum(name) for name in _OF_CONTENT}

    def has_checksums(self, saved: dict[str, int]) -> bool:
        """Whether this is the data that gave those, though it may be compressed in another way now."""
        names: Sequence[str] = _OF_CONTENT
        if "blocks" in saved:  # The run read a file in place.
            if saved["blocks"] == self.coding_checksums.get("blocks"):
                names = ("rows", "sample")  # The file is the same, so only the share of it could differ.
            elif not self._may_be_recoded(saved):
                return False
        return all(self._checksum(name) == saved[name] for name in names if name in saved)

    def _may_be_recoded(self, saved: dict[str, int]) -> bool:
        """Whether the data, though it has other blocks than the file that gave these, can be known by its content."""
        has_same_codec = "codec" in saved and saved["codec"] == self.coding_checksums.get("codec")
        return "numbers" in saved and not has_same_codec

    def _checksum(self, name: str) -> int:
        """One of those that do not depend on the compression."""
        match name:
            case "rows":
                return len(self)
            case "sample":
                return self.fingerprint
            case "numbers":
                return self._checksum_of_numbers()
            case _:
                return self._checksum_of(IMAGES)

    def _checksum_of(self, names: Collection[str]) -> int:
        checksum = 0
        for start, stop in spans(len(self), CHUNK_ROWS if "observations" in names else ROWS_AT_ONCE):
            for values in self.take(np.arange(start, stop), list(names)).values():
                checksum = isal_zlib.crc32(np.ascontiguousarray(values).data, checksum)
        return checksum

    def _checksum_of_actions(self) -> int:
        return self._checksum_of(["actions"])

    def _checksum_of_numbers(self) -> int:
        return self._checksum_of(COLUMNS)

    def _chunks(self) -> Iterator[Chunk]:
        for start, stop in spans(len(self)):
            yield Chunk(**self.take(np.arange(start, stop), Chunk._fields))


class InMemory(IndexedDataset):
    """`images` has each row's observation and next observation, as (rows, 2, ...). `columns` has the other fields."""

    def __init__(self, path: Path, origin: Origin, images: Any, columns: dict[str, np.ndarray]) -> None:
        super().__init__(path, origin, images.shape[0])
        self.images, self.columns = images, {name: columns[name] for name in COLUMNS}
        if any((columns[name].shape, columns[name].dtype) != ((len(self),), dtype) for name, dtype in COLUMNS.items()):
            raise UserError("its columns are damaged")

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(upgrade_attributes(attributes))

    @property
    def observation_shape(self) -> tuple[int, ...]:
        return self.images.shape[2:]

    @property
    def nbytes(self) -> int:
        return self.images.nbytes + sum(column.nbytes for column in self.columns.values())

    @property
    def action_range(self) -> tuple[int, int]:
        """The lowest action and the highest."""
        return int(self.columns["actions"].min()), int(self.columns["actions"].max())

    def column(self, name: str) -> np.ndarray:
        """A copy of one of `columns`."""
        return self.columns[name].copy()

    def take(self, rows: np.ndarray, names: Sequence[str], device: Any = "cpu") -> dict[str, Any]:
        images = take_images(self.images, rows, names, device)
        return {name: images[name] if name in IMAGES else self.columns[name][rows] for name in names}


def take_images(images: Any, rows: np.ndarray, names: Sequence[str], device: Any) -> dict[str, Any]:
    """Those of the fields that are images. One read serves both, which have most frames in common."""
    wanted = [name for name in names if name in IMAGES]
    if not wanted:
        return {}
    index = np.asarray(rows)[None], np.array([[IMAGES.index(name)] for name in wanted])
    on_device = images.codec is not None and torch.device(device).type != "cpu"
    return dict(zip(wanted, images.tensor(index, device) if on_device else images[index], strict=True))
