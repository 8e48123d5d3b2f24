"""A numba kernel that turns stacks of uint8 frames into the floats that a convolution reads."""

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
