"""Several datasets, numbered as one."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from rl_utils.codecs import check_compression
from rl_utils.datasets._dataset import Dataset
from rl_utils.datasets._packed import PICTURES, Packed, pack_into, room_for, take_pictures
from rl_utils.datasets._share import Share
from rl_utils.errors import UserError
from rl_utils.hardware import to_device, to_device_together


class PackedSet:
    """An evenly spread `fraction` of each part of each source, compressed. The parts' rows follow one another."""

    _loaded: Sequence[Packed] = ()  # the parts that did not stay on disk
    _pictures: Any = None  # of all those

    def __init__(self, sources: Sequence[Dataset], compression: str, fraction: float = 1.0) -> None:
        parts = [part for source in sources for part in source.parts]
        shapes = {part.observation_shape for part in parts}
        if len(shapes) != 1:
            raise UserError(f"the datasets must have observations of one shape, and have {sorted(shapes)}")
        (self.observation_shape,) = shapes
        self.repeats = sum(part.repeats for part in parts)
        compression = check_compression(compression)
        held = {part: part.held_as(compression, fraction) if isinstance(part, Packed) else None for part in parts}
        if others := [part for part in parts if held[part] is None]:
            self._pictures, start = room_for(others, compression, fraction), 0
            for part in others:
                stop = start + len(Share(len(part), fraction))
                held[part], start = pack_into(self._pictures.lazy[start:stop], part, fraction), stop
        self.parts: list[Any] = [held[part] for part in parts]
        self._loaded = [held[part] for part in others]  # type: ignore[misc]
        self._first_rows = np.cumsum([0, *map(len, self.parts)])

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    @property
    def nbytes(self) -> int:
        """The memory in use. Of a file that stays on disk, that is its index."""
        counted_again = sum(part.pictures.nbytes for part in self._loaded[1:])  # Each view counts the whole array.
        return sum(part.nbytes for part in self.parts) - counted_again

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
        """These fields of `Chunk` at the given rows. For a device other than the CPU, pictures are tensors there."""
        if ((rows < 0) | (rows >= len(self))).any():
            raise IndexError(f"rows must be below {len(self)}, and not negative")
        if len(self.parts) == 1 or len(rows) == 0:
            return self.parts[0].take(rows, names, device)
        pictures, on_host = [name for name in names if name in PICTURES], torch.device(device).type == "cpu"
        if on_host and len(self._loaded) < len(self.parts):
            return self._gather(rows, names)
        numbers = self._gather(rows, [name for name in names if name not in PICTURES])
        if len(self._loaded) == len(self.parts) or not pictures:
            return take_pictures(self._pictures, rows, names, device) | numbers
        # Each part sends its own frames, and the device puts the rows back in their order.
        pieces = [(chosen, part.take(own, pictures, device)) for part, chosen, own in self._by_part(rows)]
        order = to_device(np.concatenate([np.flatnonzero(chosen) for chosen, _ in pieces]).argsort(), device)
        sent = [to_device_together(torch.device(device), **taken) for _, taken in pieces]
        return {name: torch.cat([taken[name] for taken in sent])[order] for name in pictures} | numbers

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
