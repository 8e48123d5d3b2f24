"""Compressing each image of a file by itself, so that any one can be read with no other.

An image is split into its channels, the *planes*. Three subtractions, each modulo 256, then leave mostly small numbers,
which Zstandard compresses:

1. the file's first image, if that helps, as it does under a fixed camera;
2. green, from red and from blue;
3. from each row of bytes, the row above.
"""

from collections.abc import Sequence

import numpy as np
import zstandard

from rl_utils.compressed_array import find_frame_axes, for_each, get_num_threads
from rl_utils.compressed_array.compiling import threaded_kernel
from rl_utils.observations import as_planes, is_picture

# Short matches gain little in these differences, and take most of the time to read.
_SETTINGS = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=7, write_checksum=1)
_PIECE_BYTES = 2**18  # how much one thread decodes at a time


class ImageCoder:
    """For one key's images, or other large arrays. A code's first byte says if `reference` was subtracted."""

    def __init__(self, reference: np.ndarray) -> None:
        self.reference = reference
        self._planes = self._as_planes(reference)
        self._reference = self._planes.view(np.uint8)
        self._is_rgb = reference.dtype == np.uint8 and len(self._planes) == 3

    def encode(self, image: np.ndarray) -> bytes:
        planes = self._as_planes(image).view(np.uint8)
        alone, against = self._differences(planes.copy()), self._differences(planes - self._reference)
        uses_reference = int(_bits(against) < _bits(alone))
        plain = bytes([uses_reference]) + (against if uses_reference else alone).tobytes()
        return zstandard.ZstdCompressor(compression_params=_SETTINGS).compress(plain)

    def decode(self, codes: Sequence[bytes]) -> np.ndarray:
        """A row for each code, in the images' own shape, with whole planes in memory. Damage raises ZstdError."""
        images = np.empty((len(codes), *self._planes.shape), self._planes.dtype)
        length = max(_PIECE_BYTES // self._planes.nbytes, 1)

        def decode_piece(start: int) -> None:
            decompressor = zstandard.ZstdDecompressor()
            for code, out in zip(codes[start : start + length], images.view(np.uint8)[start:], strict=False):
                if zstandard.frame_content_size(code) != 1 + out.size:
                    raise zstandard.ZstdError("an image has the wrong size")
                _sum_up(np.frombuffer(decompressor.decompress(code), np.uint8), self._reference, self._is_rgb, out)

        for_each(decode_piece, range(0, len(codes), length), get_num_threads())
        if not is_picture(self.reference):
            return images.reshape(len(codes), *self.reference.shape)
        axes = find_frame_axes((1, *self.reference.shape), None)
        planes_last = np.moveaxis(self.reference, axes, (-2, -1)).shape
        return np.moveaxis(images.reshape(len(codes), *planes_last), (-2, -1), axes)

    @staticmethod
    def _as_planes(array: np.ndarray) -> np.ndarray:
        return np.array(as_planes(array) if is_picture(array) else array.reshape(1, len(array), -1), order="C")

    def _differences(self, planes: np.ndarray) -> np.ndarray:
        if self._is_rgb:
            planes[0::2] -= planes[1]
        planes[:, 1:] -= planes[:, :-1].copy()
        return planes


def _bits(differences: np.ndarray) -> float:
    """An estimate of their compressed size, from every eighth row."""
    sizes = np.abs(differences[:, ::8].view(np.int8).astype(np.float32))
    return float(np.log2(1 + 4 * sizes).sum())


@threaded_kernel
def _sum_up(plain: np.ndarray, reference: np.ndarray, is_rgb: bool, out: np.ndarray) -> None:
    """The reverse of the three subtractions."""
    count, height, width = out.shape
    differences, total = plain[1:].reshape(out.shape), np.empty(width, np.uint8)
    for plane in range(count):
        total[:] = 0
        for row in range(height):
            for at in range(width):
                total[at] += differences[plane, row, at]
            for at in range(width):
                out[plane, row, at] = total[at]
    planes, pixels, same = out.reshape(count, -1), out.reshape(-1), reference.reshape(-1)
    for plane in range(0, 3 if is_rgb else 0, 2):
        colour, green = planes[plane], planes[1]
        for at in range(len(green)):
            colour[at] += green[at]
    for at in range(len(pixels) if plain[0] else 0):
        pixels[at] += same[at]
