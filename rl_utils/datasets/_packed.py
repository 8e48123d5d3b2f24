"""A dataset whose rows can be read in any order, and holding one in memory."""

import zlib
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from isal import isal_zlib
from tqdm import tqdm

from rl_utils._upgrade.stores import KeyedPictures
from rl_utils.codecs import check_compression
from rl_utils.compressed_array import CompressedArray
from rl_utils.datasets import _blocks, _file
from rl_utils.datasets._dataset import CHUNK_ROWS, Chunk, Dataset, spans
from rl_utils.datasets._file import FILE_COMPRESSION
from rl_utils.datasets._origin import Origin
from rl_utils.datasets._share import Share
from rl_utils.errors import UserError

PICTURES = ("observations", "next_observations")
COLUMNS = {"actions": np.int64, "rewards": np.float32} | dict.fromkeys(_blocks.FLAGS, bool)


class Packed(Dataset):
    """`pictures` has each row's observation and next observation, as (rows, 2, ...). `columns` has the other fields."""

    format = "cleanrl-compressed"

    def __init__(self, path: Path, origin: Origin, pictures: Any, columns: dict[str, np.ndarray]) -> None:
        super().__init__(path, origin, pictures.shape[0])
        self.pictures, self.columns = pictures, columns
        if any((columns[name].shape, columns[name].dtype) != ((len(self),), dtype) for name, dtype in COLUMNS.items()):
            raise UserError("its columns are damaged")

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        if "clips" in attributes:  # as releases up to 0.3 pickled it
            attributes["pictures"] = KeyedPictures(attributes.pop("clips"), attributes["columns"])
            attributes["columns"] = {name: attributes["columns"][name] for name in COLUMNS}
        vars(self).update(attributes)

    @property
    def observation_shape(self) -> tuple[int, ...]:
        return self.pictures.shape[2:]

    @property
    def nbytes(self) -> int:
        return self.pictures.nbytes + sum(column.nbytes for column in self.columns.values())

    @property
    def fingerprint(self) -> int:
        """A quick checksum, whatever the compression: of the actions, and of a few observations."""
        samples = self.take(np.arange(0, len(self), max(len(self) // 16, 1)), ["observations"])["observations"]
        return zlib.crc32(samples.data, self._checksum_of_actions())

    @cached_property
    def checksums(self) -> dict[str, int]:
        """Together they cover every field of every row."""
        return {
            "sample": self.fingerprint,
            "numbers": self._checksum_of(COLUMNS),
            "pictures": self._checksum_of(PICTURES),
        }

    def has_checksums(self, saved: dict[str, int]) -> bool:
        """Whether this is the data that gave those, though it may have been converted since."""
        own = self.checksums
        if "pictures" in saved and "pictures" not in own:
            own = own | {"pictures": self._checksum_of(PICTURES)}
        return all(own[name] == saved[name] for name in own.keys() & saved.keys())

    @property
    def action_range(self) -> tuple[int, int]:
        """The lowest action and the highest."""
        return int(self.columns["actions"].min()), int(self.columns["actions"].max())

    def column(self, name: str) -> np.ndarray:
        """A copy of one of `columns`."""
        return self.columns[name].copy()

    def take(self, rows: np.ndarray, names: Sequence[str], device: Any = "cpu") -> dict[str, Any]:
        """These fields of `Chunk` at the given rows. Pictures are tensors if the device has decoded them."""
        pictures = take_pictures(self.pictures, rows, names, device)
        return {name: pictures[name] if name in PICTURES else self.columns[name][rows] for name in names}

    def held_as(self, compression: str, fraction: float) -> "Packed | None":
        """What `pack` would give, if that can be had without decoding any frame."""
        return self if fraction == 1 and compression == (self.pictures.codec or FILE_COMPRESSION) else None

    def save(self, path: str | PathLike[str]) -> None:
        """Write our own format: versioned, checksummed and lossless."""
        coding = self._file_coding()
        with _file.writing(Path(path), self.origin, coding.shape, coding.codec, overwrite=True) as file:
            self.write_to(file)

    def write_to(self, file: _file.BlockFile) -> None:
        file.add_chunks(self, self._file_coding())

    def _file_coding(self) -> _blocks.Coding:
        return _file.coding(self.observation_shape, self.pictures.codec or FILE_COMPRESSION)

    def _checksum_of(self, names: Collection[str]) -> int:
        checksum = 0
        for start, stop in spans(len(self), CHUNK_ROWS if "observations" in names else 20_000):
            for values in self.take(np.arange(start, stop), list(names)).values():
                checksum = isal_zlib.crc32(np.ascontiguousarray(values).data, checksum)
        return checksum

    def _checksum_of_actions(self) -> int:
        return zlib.crc32(self.columns["actions"].data)

    def _chunks(self) -> Iterator[Chunk]:
        for start, stop in spans(len(self)):
            yield Chunk(**self.take(np.arange(start, stop), Chunk._fields))


def take_pictures(pictures: Any, rows: np.ndarray, names: Sequence[str], device: Any) -> dict[str, Any]:
    """Those of the fields that are pictures. One read serves both, which have most frames in common."""
    wanted = [name for name in names if name in PICTURES]
    if not wanted:
        return {}
    index = np.asarray(rows)[None], np.array([[PICTURES.index(name)] for name in wanted])
    on_device = pictures.codec is not None and torch.device(device).type != "cpu"
    return dict(zip(wanted, pictures.tensor(index, device) if on_device else pictures[index], strict=True))


def pack(dataset: Dataset, compression: str = FILE_COMPRESSION, fraction: float = 1.0) -> Packed:
    """Compress an evenly spread `fraction` of a dataset. A file of ours stays on disk, with its codec or with auto."""
    if isinstance(dataset, Packed) and (held := dataset.held_as(check_compression(compression), fraction)):
        return held
    return pack_into(room_for([dataset], compression, fraction), dataset, fraction)


def room_for(datasets: Sequence[Dataset], compression: str, fraction: float) -> CompressedArray:
    rows = sum(len(Share(len(dataset), fraction)) for dataset in datasets)
    shape = (rows, len(PICTURES), *datasets[0].observation_shape)
    return CompressedArray(shape, np.uint8, frame_axes=(-2, -1), codec=check_compression(compression))


def pack_into(pictures: CompressedArray, dataset: Dataset, fraction: float) -> Packed:
    """`pack`, into an array with just enough rows."""
    if isinstance(dataset, Packed) and fraction != 1 and (view := dataset.held_as("auto", fraction)):
        dataset, fraction = view, 1  # Only the rows that are kept are read.
    columns = {name: np.zeros(len(pictures), dtype) for name, dtype in COLUMNS.items()}
    share, done, stored = Share(len(dataset), fraction), 0, 0
    episode = kept_episode = 0
    with tqdm(
        desc=f"reading {dataset.path.name}", total=len(dataset), unit=" rows", unit_scale=True, disable=None
    ) as bar:
        for chunk in dataset:
            kept = share.keeps(np.arange(done, done + len(chunk.actions)))
            episodes = episode + np.cumsum(chunk.episode_starts)
            if kept.any():  # an episode whose first row is dropped starts at its first kept row
                chunk = chunk if kept.all() else Chunk._make(field[kept] for field in chunk)
                chunk = chunk._replace(episode_starts=np.diff(episodes[kept], prepend=kept_episode) > 0)
                for name, column in columns.items():
                    column[stored : stored + len(chunk.actions)] = getattr(chunk, name)
                for row, pair in enumerate(zip(chunk.observations, chunk.next_observations, strict=True), stored):
                    pictures[row] = np.array(pair)
                kept_episode, stored = episodes[kept][-1], stored + len(chunk.actions)
            episode, done = episodes[-1], done + len(kept)
            bar.update(len(kept))
    if done != len(dataset):
        raise UserError(f"{dataset.path} has {done:,} rows, and not the {len(dataset):,} that it lists")
    return Packed(dataset.path, dataset.origin, pictures, columns)
