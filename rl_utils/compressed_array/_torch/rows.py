"""Which rows of a tensor an operation such as `gather` or `index_copy_` touches.

Such an operation gives the same result on just those rows, once its index is renumbered:

    x.index_fill_(0, [9, 5, 9], 0)    ->    x[[5, 9]] = x[[5, 9]].index_fill_(0, [1, 0, 1], 0)

Torch still does the work and checks the arguments, so its rules for dtypes, repeats and reductions all hold.
"""

import math
from typing import Any

import numpy as np
import torch

# Their arguments begin with (axis, index), where the index is a list of places along that axis.
_BY_LIST = {"index_select", "index_copy_", "index_fill_", "index_add_", "index_reduce_"}
# Theirs begin with (axis, index) too, but the index has a place for each value, and as many axes as the tensor.
_BY_VALUE = {"gather", "scatter_", "scatter_add_", "scatter_reduce_"}
_BY_FLAT_PLACE = {"take", "put_"}  # (index, ...), which counts through the flattened tensor
_BY_MASK = {"masked_select", "masked_fill_", "masked_scatter_"}  # (mask, ...)
NAMES = _BY_LIST | _BY_VALUE | _BY_FLAT_PLACE | _BY_MASK

Narrowed = tuple[tuple[Any, ...], tuple[Any, ...]]


def narrow(operation: Any, shape: tuple[int, ...], outer_axes: int, arguments: tuple[Any, ...]) -> Narrowed | None:
    """A NumPy index of the rows that are touched, and the arguments for a tensor of those. None stands for all rows.

    The index names only the first `outer_axes`, which step from image to image.
    """
    name = operation.overloadpacket.__name__
    if outer_axes == 0 or math.prod(shape) == 0:
        return None
    if name in _BY_MASK:
        return _by_mask(shape, *arguments)
    index = arguments[0 if name in _BY_FLAT_PLACE else 1]
    if index.dtype not in (torch.int64, torch.int32):
        return None
    if name in _BY_FLAT_PLACE:
        return _by_flat_place(shape, *arguments)
    if not -len(shape) <= arguments[0] < len(shape):
        return None

    axis = arguments[0] % len(shape)
    if name in _BY_LIST:
        parts: list[Any] = [slice(None)] * outer_axes
    elif index.ndim == len(shape):  # Along its other axes, the index covers the tensor from the start.
        parts = [slice(length) for length in index.shape[:outer_axes]]
    else:
        return None
    if axis < outer_axes:
        # Torch raises different errors for the two kinds.
        error = IndexError if name in _BY_LIST else RuntimeError
        parts[axis], index = _renumbered(index, shape[axis], error)
    return tuple(parts), (arguments[0], index, *arguments[2:])


def _renumbered(index: torch.Tensor, length: int, error: type[Exception]) -> tuple[np.ndarray, torch.Tensor]:
    """The distinct rows that an index names, and the same index into just those."""
    once = index[tuple(slice(1 if stride == 0 else None) for stride in index.stride())]  # It may be expanded.
    named = once.numpy(force=True).astype(np.int64).ravel()
    if len(outside := named[(named < -length) | (named >= length)]):
        raise error(f"index {outside[0]} is out of bounds for a dimension with size {length}")
    rows, places = np.unique(named % length, return_inverse=True)
    places[named < 0] -= len(rows)  # They stay negative, since only some operations allow that.
    rows = rows if len(rows) else np.zeros(1, np.int64)  # Some operations refuse an empty axis.
    return rows, torch.from_numpy(places).view(once.shape).to(index).expand(index.shape)


def _by_flat_place(shape: tuple[int, ...], index: torch.Tensor, *others: Any) -> Narrowed:
    size = math.prod(shape)
    if len(outside := index[(index < -size) | (index >= size)]):
        raise IndexError(f"index {outside[0]} is out of bounds for a tensor of {size} elements")
    row_size = size // shape[0]
    rows, places = _renumbered(index // row_size, shape[0], IndexError)
    return (rows,), (places * row_size + index % row_size, *others)


def _by_mask(shape: tuple[int, ...], mask: torch.Tensor, *others: Any) -> Narrowed | None:
    if mask.dtype != torch.bool or mask.ndim != len(shape) or len(mask) != shape[0]:
        return None
    once = mask[(slice(None), *(slice(1 if stride == 0 else None) for stride in mask.stride()[1:]))]
    is_named = once.unsqueeze(1).flatten(1).any(1)
    return (is_named.numpy(force=True),), (mask[is_named], *others)
