"""Numba kernels that turn stacks of uint8 frames into the floats that a convolution reads."""

import numpy as np

from rl_utils._kernels.jit import jit


@jit
def interleave_four(planes: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(planes)):
        first, second, third, fourth = planes[row, 0], planes[row, 1], planes[row, 2], planes[row, 3]
        pixels = out[row]
        for i in range(len(first)):
            pixels[4 * i] = np.float32(first[i]) / np.float32(255)
            pixels[4 * i + 1] = np.float32(second[i]) / np.float32(255)
            pixels[4 * i + 2] = np.float32(third[i]) / np.float32(255)
            pixels[4 * i + 3] = np.float32(fourth[i]) / np.float32(255)


PATCH = 5  # pixels along a patch, and patches along a block. As a constant it lets the compiler unroll the loops.


@jit
def cut_patches(frames: np.ndarray, out: np.ndarray) -> None:
    """Copy contiguous (batch, channels, height, width) into the flat `out`, block by block and patch by patch.

    Pixels beyond the last whole block are left out. Within a patch the order is channel, line, pixel.
    """
    batch, channels, height, width = frames.shape
    pixels, block = frames.reshape(-1), PATCH * PATCH
    written = 0
    for picture in range(batch):
        for block_top in range(0, height - block + 1, block):
            for block_left in range(0, width - block + 1, block):
                for top in range(block_top, block_top + block, PATCH):
                    for left in range(block_left, block_left + block, PATCH):
                        for plane in range(picture * channels, (picture + 1) * channels):
                            for line in range(PATCH):
                                start = (plane * height + top + line) * width + left
                                for i in range(PATCH):  # Unsigned indices spare numba its test for negative ones.
                                    out[np.uint64(written + i)] = pixels[np.uint64(start + i)]
                                written += PATCH
