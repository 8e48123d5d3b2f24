"""Atari datasets as a learner takes them: compressed in memory or read in place, and numbered as one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from rl_utils._upgrade.datasets import upgrade_attributes
from rl_utils.codecs import check_compression
from rl_utils.compressed_array import CompressedArray
from rl_utils.datasets._clips.file import ClipsFile
from rl_utils.datasets._clips.indexed import COLUMNS, IMAGES, IndexedDataset, InMemory, take_images
from rl_utils.datasets._clips.share import Share
from rl_utils.datasets._dataset import Chunk, Dataset
from rl_utils.errors import UserError
from rl_utils.hardware import to_device, to_device_together


class PackedSet:
    """An evenly spread `fraction` of each part of each source, compressed. The parts' rows follow one another."""

    _loaded: Sequence[InMemory] = ()  # the parts that are not read in place
    _images: Any = None  # of all those: they share one array, so that a batch is decoded in one call

    def __init__(self, sources: Sequence[Dataset], compression: str, fraction: float = 1.0) -> None:
        parts = [part for source in sources for part in source.parts]
        shapes = {part.observation_shape for part in parts}
        if len(shapes) != 1:
            raise UserError(f"the datasets must have observations of one shape, and have {sorted(shapes)}")
        (self.observation_shape,) = shapes
        self.repeats = sum(part.repeats for part in parts)
        compression = check_compression(compression)
        in_place = [part for part in parts if isinstance(part, ClipsFile) and part.serves_as(compression)]
        held: dict[Dataset, Any] = {part: part.share(fraction) for part in in_place}
        if others := [part for part in parts if part not in held]:
            ends = np.cumsum([len(Share(len(part), fraction)) for part in others]).tolist()
            shape = (ends[-1], len(IMAGES), *self.observation_shape)
            self._images = CompressedArray(shape, np.uint8, frame_axes=(-2, -1), codec=compression)
            for part, start, stop in zip(others, [0, *ends[:-1]], ends, strict=True):
                held[part] = _load(part, fraction, self._images.lazy[start:stop])
        self.parts: list[Any] = [held[part] for part in parts]
        self._loaded = [held[part] for part in others]
        self._first_rows = np.cumsum([0, *map(len, self.parts)])

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(upgrade_attributes(attributes))

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    @property
    def nbytes(self) -> int:
        """The memory in use. Of a file that stays on disk, that is its index."""
        counted_again = sum(part.images.nbytes for part in self._loaded[1:])  # Each view counts the whole array.
        return sum(part.nbytes for part in self.parts) - counted_again

    def state_dict(self) -> list[dict[str, int]]:
        """A checkpoint holds no data, only the checksums of each part."""
        return [dict(part.checksums) for part in self.parts]

    def load_state_dict(self, checksums: list[dict[str, int]]) -> None:
        if len(checksums) != len(self.parts) or not all(map(IndexedDataset.has_checksums, self.parts, checksums)):
            raise UserError("--dataset is not the data that this run began with")

    def column(self, name: str) -> np.ndarray:
        """A copy of a field of `Chunk` other than the images, for all rows."""
        if len(self.parts) == 1:
            return self.parts[0].column(name)
        return np.concatenate([part.column(name) for part in self.parts])

    def take(self, rows: np.ndarray, names: Sequence[str], device: Any = "cpu") -> dict[str, Any]:
        """These fields of `Chunk` at the given rows. For a device other than the CPU, images are tensors there."""
        if ((rows < 0) | (rows >= len(self))).any():
            raise IndexError(f"rows must be below {len(self)}, and not negative")
        if len(self.parts) == 1 or len(rows) == 0:
            return self.parts[0].take(rows, names, device)
        images, on_cpu = [name for name in names if name in IMAGES], torch.device(device).type == "cpu"
        if on_cpu and len(self._loaded) < len(self.parts):
            return self._gather(rows, names)
        numbers = self._gather(rows, [name for name in names if name not in IMAGES])
        if len(self._loaded) == len(self.parts) or not images:
            return take_images(self._images, rows, names, device) | numbers
        # Each part sends its own frames, and the device puts the rows back in their order.
        pieces = [(chosen, part.take(own, images, device)) for part, chosen, own in self._by_part(rows)]
        order = to_device(np.concatenate([np.flatnonzero(chosen) for chosen, _ in pieces]).argsort(), device)
        sent = [to_device_together(torch.device(device), **taken) for _, taken in pieces]
        return {name: torch.cat([taken[name] for taken in sent])[order] for name in images} | numbers

    def _gather(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
        gathered: dict[str, np.ndarray] = {}
        for part, chosen, own_rows in self._by_part(rows):
            for name, values in part.take(own_rows, names).items():
                if name not in gathered:
                    gathered[name] = np.empty((len(rows), *values.shape[1:]), values.dtype)
                gathered[name][chosen] = values
        return gathered

    def _by_part(self, rows: np.ndarray) -> Iterator[tuple[IndexedDataset, np.ndarray, np.ndarray]]:
        """Each part that has some of the rows, a mask of those, and their numbers within the part."""
        owners = self._first_rows.searchsorted(rows, side="right") - 1
        for owner in np.unique(owners):
            chosen = owners == owner
            yield self.parts[owner], chosen, rows[chosen] - self._first_rows[owner]


def _load(dataset: Dataset, fraction: float, images: CompressedArray) -> InMemory:
    """Compress an evenly spread `fraction` of a dataset into `images`, which has just enough rows."""
    coding_checksums: Mapping[str, int] = {}
    if isinstance(dataset, ClipsFile) and dataset.serves_as("auto"):
        coding_checksums = dataset.coding_checksums
        dataset, fraction = dataset.share(fraction), 1  # Only the rows that are kept are read.
    columns = {name: np.zeros(len(images), dtype) for name, dtype in COLUMNS.items()}
    share = Share(len(dataset), fraction)
    rows_read = rows_stored = 0
    last_episode = last_kept_episode = 0
    with tqdm(
        desc=f"reading {dataset.path.name}", total=len(dataset), unit=" rows", unit_scale=True, disable=None
    ) as bar:
        for chunk in dataset:
            is_kept = share.keeps(np.arange(rows_read, rows_read + len(chunk.actions)))
            episodes = last_episode + np.cumsum(chunk.episode_starts)
            if is_kept.any():
                kept = chunk if is_kept.all() else Chunk._make(field[is_kept] for field in chunk)
                # An episode whose first row is dropped starts at its first kept row.
                kept = kept._replace(episode_starts=np.diff(episodes[is_kept], prepend=last_kept_episode) > 0)
                for name, column in columns.items():
                    column[rows_stored : rows_stored + len(kept.actions)] = getattr(kept, name)
                for row, pair in enumerate(zip(kept.observations, kept.next_observations, strict=True), rows_stored):
                    images[row] = np.array(pair)
                last_kept_episode = episodes[is_kept][-1]
                rows_stored += len(kept.actions)
            last_episode = episodes[-1]
            rows_read += len(chunk.actions)
            bar.update(len(chunk.actions))
    if rows_read != len(dataset):
        raise UserError(f"{dataset.path} has {rows_read:,} rows, and not the {len(dataset):,} that it lists")
    loaded = InMemory(dataset.path, dataset.origin, images, columns)
    loaded.coding_checksums = coding_checksums
    return loaded
