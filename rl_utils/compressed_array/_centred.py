"""Numbering float frames that were uint8 once, and have each had an offset of their own subtracted.

Isaac Lab's cameras give `k / 255 - mean`, with the mean of each image's channel. Such a frame is an image of whole
numbers again, once we find a table of *levels*, the `lowest` level in the frame, and an `offset`, so that to the bit

    pixel = levels[table, lowest + number] - offset

The numbers start at 0 for the darkest pixel, and are not k itself: several pairs of `lowest` and `offset` may round to
the same pixels, and which of them is found must not change the image of numbers. One more row holds the rest:

    | table | lowest | the bytes of the offset | zeros ...
"""

from typing import Any

import numpy as np

from .compiling import helper, kernel, threaded_kernel

_HEADER = 2  # bytes of the last row before the offset
_TOLERANCE = 0.01  # of a step between levels; rounding moves a value far less
_MOST_HALVINGS = 10
_SMALLEST_OFFSET = 1e-20  # Near zero, a processor may be set to round differently.


def can_serve(dtype: np.dtype, columns: int) -> bool:
    return dtype.isnative and dtype.char in "fd" and columns >= _HEADER + dtype.itemsize


@kernel
def may_fit(frames: np.ndarray, tags: np.ndarray) -> bool:
    """A quick look at a few pixels of each flat frame with a negative tag. All levels are multiples of 1 / 255."""
    for row in range(len(frames)):
        is_on_grid = tags[row] < 0
        for at in range(0, frames.shape[1], frames.shape[1] // 16 + 1):
            steps = (frames[row, at] - np.float64(frames[row, 0])) * 255
            is_on_grid &= abs(steps - np.rint(steps)) < 5 * _TOLERANCE
        if is_on_grid:
            return True
    return False


def number(frames: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The uint8 numbers (count, height + 1, width) of contiguous float frames, and a mask of those that fit."""
    count, height, width = frames.shape
    numbers = np.zeros((count, height + 1, width), np.uint8)
    offsets, fits = np.zeros(count, frames.dtype), np.zeros(count, bool)
    epsilon = float(np.finfo(frames.dtype).eps)
    _search(frames.reshape(count, -1), levels, epsilon, numbers.reshape(count, -1), offsets, fits)
    numbers[:, -1, _HEADER : _HEADER + frames.itemsize] = offsets.view(np.uint8).reshape(count, -1)

    # The search only proposes. A frame counts if reading it gives back every bit, which -0.0 for one does not.
    rows = np.flatnonzero(fits)
    decoded = np.empty((len(rows), height * width * frames.itemsize), np.uint8)
    if len(rows):
        look_up(numbers[rows], levels, np.arange(len(rows)), decoded)
        fits[rows] = (decoded == frames[rows].reshape(len(rows), -1).view(np.uint8)).all(axis=1)
    return numbers, fits


def look_up(numbers: np.ndarray, levels: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Undo `number`, into these rows of the contiguous uint8 `out`."""
    offsets = numbers[:, -1, _HEADER : _HEADER + levels.itemsize].copy().view(levels.dtype).ravel()
    _subtract(numbers.reshape(len(numbers), -1), levels, offsets, rows, out.reshape(len(out), -1).view(levels.dtype))


@threaded_kernel
def _subtract(numbers: np.ndarray, levels: np.ndarray, offsets: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    values, pixels = np.empty(256, levels.dtype), out.shape[1]
    for row in range(len(numbers)):
        source, frame = numbers[row], out[rows[row]]
        table: Any = min(np.int64(source[pixels]), len(levels) - 1)
        lowest: Any = np.int64(source[pixels + 1])
        for each in range(256):
            values[each] = levels[table, min(lowest + each, 255)] - offsets[row]
        for at in range(pixels):
            frame[at] = values[source[at]]


@kernel
def _search(
    frames: np.ndarray, levels: np.ndarray, epsilon: float, numbers: np.ndarray, offsets: np.ndarray, fits: np.ndarray
) -> None:
    """For each flat frame, try each table and each lowest level, until an offset gives all of the frame's values."""
    values, used = np.empty(256, frames.dtype), np.empty(256, np.int64)
    for row in range(len(frames)):
        frame = frames[row]
        for table in range(len(levels)):
            count = _on_grid(frame, np.float64(levels[table, 1]), numbers[row], values, used)
            if count == 0:
                continue
            for lowest in range(256 - used[count - 1]):
                if _find_offset(levels[table, lowest:], values, used[:count], epsilon, offsets[row : row + 1]):
                    numbers[row, len(frame)], numbers[row, len(frame) + 1], fits[row] = table, lowest, True
                    break
            if fits[row]:
                break


@helper
def _on_grid(frame: np.ndarray, step: Any, numbers: np.ndarray, values: np.ndarray, used: np.ndarray) -> int:
    """Number the pixels by their steps above the darkest. Note each number's value, and list the numbers in `used`.

    Returns how many numbers there are, or 0 if the pixels are not whole steps apart.
    """
    darkest, per_step = frame[0], 1 / step
    for pixel in frame:  # This leaves an image of another kind after a few pixels. NaN fails each comparison.
        steps = (pixel - np.float64(frame[0])) * per_step
        if not (abs(steps) < 256 and abs(steps - np.rint(steps)) < _TOLERANCE):
            return 0
        darkest = min(darkest, pixel)
    for each in range(256):
        used[each] = 0
    for at in range(len(frame)):
        own = int((frame[at] - np.float64(darkest)) * per_step + 0.5)
        if own > 255:
            return 0
        numbers[at], values[own], used[own] = own, frame[at], 1
    count = 0
    for each in range(256):
        if used[each]:
            used[count] = each
            count += 1
    return count


@helper
def _find_offset(levels: np.ndarray, values: np.ndarray, used: np.ndarray, epsilon: float, offset: np.ndarray) -> bool:
    """Put into `offset[0]` a number for which `levels[n] - offset == values[n]` for each used n, if there is one."""
    # The value nearest to zero was rounded the least, so it tells the offset but for the last bit or two.
    nearest = used[0]
    for each in used:
        if abs(values[each]) < abs(values[nearest]):
            nearest = each
    guess = np.float64(levels[nearest]) - np.float64(values[nearest])
    doubt = (abs(guess) + abs(np.float64(values[nearest]))) * epsilon
    low, high = guess - doubt, guess + doubt
    # A larger offset never gives a larger value, so bisection finds the rest.
    for _ in range(_MOST_HALVINGS):
        offset[0] = (low + high) / 2  # This rounds it to the frame's dtype.
        error = 0.0
        for each in used:
            error = (levels[each] - offset[0]) - values[each]
            if error != 0:
                break
        if error == 0:
            return bool(offset[0] == 0 or abs(offset[0]) > _SMALLEST_OFFSET)
        if not low < offset[0] < high:
            return False
        if error > 0:
            low = np.float64(offset[0])
        else:
            high = np.float64(offset[0])
    return False
