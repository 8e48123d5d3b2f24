"""Coding each picture of a file by itself, so that any one can be read with no other.

What is like its neighbours is subtracted, modulo 256: the file's first picture if that helps, as under a fixed camera;
green from red and blue; and each row of bytes from the one below. Zstandard takes what is left.
"""

import math
from collections.abc import Sequence

import numpy as np
import zstandard

from rl_utils.compressed_array import find_frame_axes
from rl_utils.compressed_array.compiling import threaded_kernel

_LEVEL = 1  # Higher levels find more short matches, which gain little here and are slow to read.


class PictureCoder:
    """For the pictures of one key. A code's first byte says whether `reference` was subtracted."""

    def __init__(self, reference: np.ndarray) -> None:
        self.reference = np.ascontiguousarray(reference)
        shape = reference.shape
        self._is_rgb = reference.dtype == np.uint8 and len(shape) > 2 and shape[-1] == 3
        rows_axis = find_frame_axes((1, *shape), None)[0] if len(shape) > 1 else -1
        self._row_bytes = reference.nbytes // math.prod(shape[: len(shape) + rows_axis + 1])

    def encode(self, picture: np.ndarray) -> bytes:
        alone = self._differences(self._bytes(picture).copy())
        against = self._differences(self._bytes(picture) - self._bytes(self.reference))
        uses_reference = int(_bits(against) < _bits(alone))
        plain = bytes([uses_reference]) + (against if uses_reference else alone).tobytes()
        return zstandard.ZstdCompressor(_LEVEL, write_checksum=True).compress(plain)

    def decode(self, codes: Sequence[bytes]) -> np.ndarray:
        """A fresh array with a row for each code. Damage raises a ZstdError."""
        pictures = np.empty((len(codes), *self.reference.shape), self.reference.dtype)
        rows = pictures.view(np.uint8).reshape(len(codes), -1, self._row_bytes)
        decompressor, reference = zstandard.ZstdDecompressor(), self._bytes(self.reference)
        for code, out in zip(codes, rows, strict=True):
            if zstandard.frame_content_size(code) != 1 + out.size:
                raise zstandard.ZstdError("a picture has the wrong size")
            _sum_up(np.frombuffer(decompressor.decompress(code), np.uint8), reference, self._is_rgb, out)
        return pictures

    def _bytes(self, picture: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(picture).view(np.uint8).reshape(-1, self._row_bytes)

    def _differences(self, rows: np.ndarray) -> np.ndarray:
        if self._is_rgb:
            rows[:, 0::3] -= rows[:, 1::3]
            rows[:, 2::3] -= rows[:, 1::3]
        rows[1:] -= rows[:-1].copy()
        return rows


def _bits(differences: np.ndarray) -> float:
    """About what they take, judged on every eighth row."""
    sizes = np.abs(differences[::8].view(np.int8).astype(np.float32))
    return float(np.log2(1 + 4 * sizes).sum())


@threaded_kernel
def _sum_up(plain: np.ndarray, reference: np.ndarray, is_rgb: bool, out: np.ndarray) -> None:
    """The reverse of the three subtractions. Unsigned indices spare numba its test for negative ones."""
    height, width = out.shape
    total = np.zeros(width, np.uint8)
    for row in range(height):
        differences, pixels = plain[1 + row * width : 1 + (row + 1) * width], out[row]
        for at in range(width):
            total[at] += differences[at]
            pixels[at] = total[at]
        if is_rgb:
            for pixel in range(width // 3):
                green = total[np.uint64(3 * pixel + 1)]
                pixels[np.uint64(3 * pixel)] = total[np.uint64(3 * pixel)] + green
                pixels[np.uint64(3 * pixel + 1)] = green
                pixels[np.uint64(3 * pixel + 2)] = total[np.uint64(3 * pixel + 2)] + green
        if plain[0]:
            same = reference[row]
            for at in range(width):
                pixels[at] += same[at]
