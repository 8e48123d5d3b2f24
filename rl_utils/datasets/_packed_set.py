"""Several datasets, numbered as one."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rl_utils.datasets._dataset import Dataset
from rl_utils.datasets._packed import KEYS, Packed, pack, pack_into, read_frames
from rl_utils.errors import UserError
from rl_utils.frames import TileStore, frame_store


class PackedSet:
    """An evenly spread `fraction` of each part of each source, compressed. The parts' rows follow one another."""

    def __init__(self, sources: Sequence[Dataset], compression: str, fraction: float = 1.0) -> None:
        parts = [part for source in sources for part in source.parts]
        shapes = {part.observation_shape for part in parts}
        if len(shapes) != 1:
            raise UserError(f"the datasets must have observations of one shape, and have {sorted(shapes)}")
        (self.observation_shape,) = shapes
        self.repeats = sum(part.repeats for part in parts)
        store = frame_store(self.observation_shape, np.uint8, compression)
        self.parts: list[Packed]
        if isinstance(store, TileStore):  # A pool shares frames between parts, so they all go into one store.
            self.parts = [pack_into(store, part, fraction) for part in parts]
        else:  # Clips share nothing, and a file of ours may stay on disk.
            self.parts = [pack(part, compression, fraction) for part in parts]
        self._stores = list({id(part.clips): part.clips for part in self.parts}.values())
        self._first_rows = np.cumsum([0, *map(len, self.parts)])

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    @property
    def nbytes(self) -> int:
        """The memory in use. Of a file that stays on disk, that is its index."""
        columns = sum(part.nbytes - part.clips.nbytes for part in self.parts)
        return columns + sum(store.nbytes for store in self._stores)

    def state_dict(self) -> list[dict[str, int]]:
        """A checkpoint holds no data, only the checksums of each part."""
        return [dict(part.checksums) for part in self.parts]

    def load_state_dict(self, checksums: list[dict[str, int]]) -> None:
        if len(checksums) != len(self.parts) or not all(map(Packed.has_checksums, self.parts, checksums)):
            raise UserError("--dataset is not the data that this run began with")

    def column(self, name: str) -> np.ndarray:
        """A copy of one of `Packed.columns`, for all rows."""
        if len(self.parts) == 1:
            return self.parts[0].column(name)
        return np.concatenate([part.column(name) for part in self.parts])

    def take(self, rows: np.ndarray, names: Sequence[str], device: Any = "cpu") -> dict[str, Any]:
        """These fields of `Chunk`, or of `Packed.columns`, at the given rows. Tiles are decoded on the device."""
        if ((rows < 0) | (rows >= len(self))).any():
            raise IndexError(f"rows must be below {len(self)}, and not negative")
        if len(self.parts) == 1 or len(rows) == 0:
            return self.parts[0].take(rows, names, device)
        if len(self._stores) > 1:
            return self._gather(rows, names)
        with_keys = self._gather(rows, [KEYS.get(name, name) for name in names])
        return read_frames(self._stores[0], {name: with_keys[KEYS.get(name, name)] for name in names}, device)

    def values(self, name: str, rows: np.ndarray) -> np.ndarray:
        """One of `Packed.columns` at the given rows."""
        return self.take(rows, [name])[name]

    def frames(self, name: str, rows: np.ndarray, device: Any) -> Any:
        """The observations that "keys" or "next_keys" name at the given rows, as a store's `read_for` gives them."""
        field = {keys: field for field, keys in KEYS.items()}[name]
        return self.take(rows, [field], device)[field]

    def _gather(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
        gathered: dict[str, np.ndarray] = {}
        for part, chosen, own_rows in self._by_part(rows):
            for name, values in part.take(own_rows, names).items():
                if name not in gathered:
                    gathered[name] = np.empty((len(rows), *values.shape[1:]), values.dtype)
                gathered[name][chosen] = values
        return gathered

    def _by_part(self, rows: np.ndarray) -> Iterator[tuple[Packed, np.ndarray, np.ndarray]]:
        """Each part that has some of the rows, a mask of those, and their numbers within the part."""
        owners = self._first_rows.searchsorted(rows, side="right") - 1
        for owner in np.unique(owners):
            chosen = owners == owner
            yield self.parts[owner], chosen, rows[chosen] - self._first_rows[owner]
