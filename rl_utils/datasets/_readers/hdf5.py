"""What the readers of robot data in HDF5 files share."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from rl_utils.observations import flatten

_PIECE_BYTES = 2**22


def numbered(group: Any, prefix: str) -> list[str]:
    """The names such as demo_0, demo_1, ..., in the order of their numbers. HDF5 would put 10 before 2."""
    names = [name for name in group if re.fullmatch(prefix + r"_\d+", name)]
    return sorted(names, key=lambda name: int(name.rpartition("_")[2]))


def columns_of(stored: Any) -> dict[str, Any]:
    """For each dataset in and below a group, an iterator over its rows."""
    return {name: in_pieces(column) for name, column in flatten(stored).items()}


def optional(group: Any, name: str, default: Any) -> Any:
    return group[name][()] if name in group else default


def in_pieces(stored: Any) -> Iterator[np.ndarray]:
    """The rows of an HDF5 dataset. One call for each would be slow, and one for all would need the memory."""
    row_bytes = stored.dtype.itemsize * int(np.prod(stored.shape[1:]))
    length = max(_PIECE_BYTES // max(row_bytes, 1), (stored.chunks or (1,))[0])
    for start in range(0, len(stored), length):
        yield from stored[start : start + length]
