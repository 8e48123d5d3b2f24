"""Where the images lie in an array's shape, and what an index, a reshape or a transposition does to them.

The ids have the array's shape with the image's two axes at length 1, so NumPy can index them as it would the whole.
Those two axes are counted from the end, where an index that takes whole images leaves them.
"""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]
Axes = tuple[int, int]

_READ_AS_THEY_ARE = {int, slice, np.ndarray, list, bool, np.bool_, type(None), type(Ellipsis)}


class Index(NamedTuple):
    parts: tuple[Any, ...]
    is_whole: bool  # It leaves alone all axes from the image on.
    is_basic: bool  # It has no arrays, and so NumPy would give a view.


def find_frame_axes(shape: Shape, given: Axes | None) -> Axes:
    """The axes of an image's rows and columns in an array of this shape, counted from the end.

    Unless they are `given`, they are the last two, or the two before a short last axis, as in (steps, 84, 84, 3).
    """
    if given is None:
        channels_last = len(shape) > 3 and shape[-1] < min(*shape[-3:-1], 33)
        return (-3, -2) if channels_last else (-2, -1)
    axes = sorted(int(axis) - len(shape) if axis >= 0 else int(axis) for axis in given)
    if len(axes) != 2 or not -len(shape) < axes[0] < axes[1] < 0:
        raise ValueError(f"frame_axes must be two axes of {shape} other than the first, not {given}")
    return axes[0], axes[1]


def refuse_flattened_images(shape: Shape) -> None:
    """In (steps, envs, pixels), all envs of a step would pass for one image, at up to 60 times the memory.

    Compression needs an image's true rows and channels, which such a shape does not tell.
    """
    axes = find_frame_axes(shape, None)
    rows, columns = shape[axes[0]], shape[axes[1]]
    if rows == 0 or (rows == 1 and len(shape) > 3):  # A rollout keeps a vector so, and the array warns of that.
        return
    # With more axes, the one before the pixels is a short stack. A long image may then be a lidar's, of 64x1024.
    is_long = max(rows, columns) >= (4 if len(shape) == 3 else 33) * min(rows, columns)
    fills_a_square = any(channels * math.isqrt(columns // channels) ** 2 == columns for channels in (1, 3, 4))
    # Real images may show any one of these signs, so it takes two. None is wider than 4K.
    signs = is_long + fills_a_square + (columns > 2048)
    if columns > 4096 or (columns >= 512 and signs >= 2):
        raise ValueError(
            f"shape {shape} would be stored as images of {rows}x{columns}, but it looks like flattened images, which "
            "would then take many times their memory. Pass a shape with the images' own axes, such as "
            "(steps, envs, 64, 64, 3), and reshape what you write and read; for a tensor, x.flatten(2) is such a view. "
            f"If the images really are {rows}x{columns}, pass frame_axes={axes}. Keep vectors in an ndarray."
        )


def with_image(shape: Shape, axes: Axes, image: tuple[int, int]) -> Shape:
    """The shape, with these lengths on the image's axes."""
    lengths = list(shape)
    lengths[axes[0]], lengths[axes[1]] = image
    return tuple(lengths)


def classify(index: Any, ndim: int, axes: Axes) -> Index:
    if type(index) is int or (type(index) is np.ndarray and index.dtype.kind == "i"):  # The usual ones, quickly.
        return Index((index,), ndim + axes[0] > 0, type(index) is int)
    parts, widths, is_basic = [], [], True  # A part's width is the number of axes that it takes.
    for part in index if isinstance(index, tuple) else (index,):
        if type(part) not in _READ_AS_THEY_ARE:
            part = _integer_if_possible(part)
        parts.append(part)
        if type(part) in (int, slice):
            widths.append(1)
        elif part is None or part is Ellipsis:
            widths.append(0)
        else:
            is_basic, array = False, np.asarray(part)
            widths.append(array.ndim if array.dtype.kind == "b" else 1)
    axis, is_whole = -ndim, True
    for part, width in zip(parts, widths, strict=True):
        axis += ndim - sum(widths) if part is Ellipsis else width
        if axis > axes[0] and not (part is Ellipsis or (type(part) is slice and part == slice(None))):
            is_whole = False
    return Index(tuple(parts), is_whole, is_basic)


def _integer_if_possible(part: Any) -> Any:
    """NumPy takes anything else that has an `__index__` for an integer, even a torch tensor."""
    try:
        return part if isinstance(part, np.ndarray) else operator.index(part)
    except TypeError:
        return part


def may_repeat(index: Index, length: int) -> bool:
    """Whether the index might name a slot twice. `length` is that of the array's first axis."""
    if index.is_basic:
        return False
    rows = index.parts[0]
    if len(index.parts) > 1 or type(rows) is not np.ndarray or rows.dtype.kind != "i":
        return True
    return len({row % length for row in rows.ravel().tolist()}) < rows.size


def selected_shape(shape: Shape, index: Index) -> Shape:
    return np.empty(shape, np.dtype([]))[index.parts].shape  # Items of no bytes take no memory.


def broadcast(value: Any, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """The value as NumPy would assign it to this shape."""
    array = np.asarray(value, dtype)
    while array.ndim > len(shape) and len(array) == 1:
        array = array[0, ...]
    return array if array.shape == shape else np.broadcast_to(array, shape)


def unbroadcast(array: np.ndarray, keep: tuple[int, ...] = ()) -> np.ndarray:
    """The array with length 1 on each axis along which it only repeats, but for those in `keep`."""
    steps = enumerate(array.strides, -array.ndim)
    return array[(*(slice(1 if step == 0 and axis not in keep else None) for axis, step in steps), ...)]


def axes_after_reshape(old: Shape, axes: Axes, new: Shape) -> Axes | None:
    """Where the images are in the new shape, or None if it cuts them up or has no axis before them."""
    block = old[len(old) + axes[0] : len(old) + axes[1] + 1]  # from the rows to the columns
    after = math.prod(old[len(old) + axes[1] + 1 :])
    for stop in range(len(new), len(block), -1):
        if new[stop - len(block) : stop] == block and math.prod(new[stop:]) == after:
            return stop - len(block) - len(new), stop - 1 - len(new)
    return None


def axes_after_transpose(axes: Axes, order: list[int]) -> Axes | None:
    """Where the images are once the axes are in this order, or None if it turns them or has no axis before them."""
    rows, columns = (order.index(axis + len(order)) for axis in axes)
    return (rows - len(order), columns - len(order)) if 0 < rows < columns else None
