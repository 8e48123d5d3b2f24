"""From channels first (one *plane* for each channel) to channels last and back, at about the speed of a plain copy.

NumPy's transposing copy moves one byte at a time, which takes ten times as long as decoding the planes.
"""

from typing import Any

import numba.extending
import numpy as np
from llvmlite import ir

from ..compiling import threaded_kernel
from .memory import address_of, copy_bytes

_MAX_CHANNELS = 16
_STEP = 16  # bytes that are taken from each plane at a time


def interleave(planes: np.ndarray, out: np.ndarray, rows: np.ndarray, itemsize: int) -> None:
    """Write uint8 planes (images, channels, bytes) to the given rows of `out`, as (pixels, channels, itemsize)."""
    _, channels, size = planes.shape
    if channels <= _MAX_CHANNELS and itemsize <= 4:
        # A tuple's length is part of its type, so numba compiles the shuffle for just these two numbers.
        _interleave(planes, out, rows, (0,) * channels, (0,) * itemsize)
    else:
        items = planes.view(f"V{itemsize}").swapaxes(1, 2)
        out.view(f"V{itemsize}").reshape(len(out), size // itemsize, channels)[rows] = items


def _shuffle_step(_: Any, target: Any, source: Any, plane_bytes: Any, channels: Any, itemsize: Any) -> Any:
    """Interleave _STEP bytes of each plane. Of `channels` and `itemsize`, only the lengths of the tuples count."""
    count, size = len(channels), len(itemsize)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source, plane_bytes = arguments[:3]

        def shuffle(first: Any, second: Any, positions: list[int]) -> Any:
            return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(positions))(positions))

        # Load the planes, and join them into one long vector, two halves at a time.
        step = ir.VectorType(ir.IntType(8), _STEP)
        addresses = [builder.add(source, builder.mul(plane_bytes, plane_bytes.type(plane))) for plane in range(count)]
        parts = [builder.load(builder.inttoptr(address, step.as_pointer()), align=1) for address in addresses]
        while len(parts) > 1:
            parts += [parts[0].type(ir.Undefined)] * (len(parts) % 2)
            both = list(range(2 * parts[0].type.count))
            parts = [shuffle(parts[index], parts[index + 1], both) for index in range(0, len(parts), 2)]
        positions = np.arange(count * _STEP).reshape(count, _STEP // size, size).swapaxes(0, 1)
        pixels = shuffle(parts[0], parts[0].type(ir.Undefined), positions.ravel().tolist())
        builder.store(pixels, builder.inttoptr(target, pixels.type.as_pointer()), align=1)

    return numba.void(numba.int64, numba.int64, numba.int64, channels, itemsize), generate


_shuffle: Any = numba.extending.intrinsic(_shuffle_step)


@threaded_kernel
def _interleave(planes: np.ndarray, out: np.ndarray, rows: np.ndarray, channels: tuple, itemsize: tuple) -> None:
    count, size, plane_bytes = len(channels), len(itemsize), planes.shape[2]
    for image in range(len(planes)):
        source = address_of(planes) + image * count * plane_bytes
        target = address_of(out) + rows[image] * count * plane_bytes
        for at in range(0, plane_bytes - _STEP + 1, _STEP):
            _shuffle(target + at * count, source + at, plane_bytes, channels, itemsize)
        for at in range(plane_bytes - plane_bytes % _STEP, plane_bytes, size):
            for channel in range(count):
                copy_bytes(target + at * count + channel * size, source + channel * plane_bytes + at, size)


def as_planes(images: np.ndarray) -> np.ndarray:
    """The reverse, as a contiguous copy of (..., channels, height, width), if that is a view of colour pixels."""
    pixels = np.moveaxis(images, -3, -1)
    if images.itemsize > 1 or not 1 < pixels.shape[-1] <= 4 or not pixels.flags.c_contiguous:
        return np.ascontiguousarray(images)
    planes, source = np.empty(images.shape, images.dtype), pixels.view(np.uint8).reshape(-1)
    source.setflags(write=False)  # Numba would compile once for read-only pixels, and again for writable ones.
    plane_bytes = images.shape[-2] * images.shape[-1]
    _separate(source, planes.view(np.uint8).reshape(-1, plane_bytes), (0,) * pixels.shape[-1])
    return planes


@threaded_kernel
def _separate(pixels: np.ndarray, planes: np.ndarray, channels: tuple) -> None:
    count, size = len(channels), planes.shape[1]
    for first in range(0, len(planes), count):
        source = pixels[first * size : (first + count) * size]
        for channel in range(count):
            plane = planes[first + channel]
            for at in range(size):  # With a constant count and unsigned indices, the compiler makes this shuffles.
                plane[at] = source[np.uint64(at * count + channel)]
