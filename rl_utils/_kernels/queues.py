"""Numba kernels for sampling a batch of states, where NumPy would spend longer in its calls than in their work."""

import numpy as np

from rl_utils._kernels.jit import jit


@jit
def read_ring(ring: np.ndarray, numbers: np.ndarray, first: int, end: int, out: np.ndarray) -> bool:
    """`out[i] = ring[numbers[i] % len(ring)]`. Returns False if a number is not in `range(first, end)`."""
    lap_start = first - first % len(ring)
    for i in range(len(numbers)):
        if not first <= numbers[i] < end:
            return False
        slot = numbers[i] - lap_start
        row = ring[slot if slot < len(ring) else slot - len(ring)]
        for column in range(len(row)):
            out[i, column] = row[column]
    return True


@jit
def find_sorted(ascending: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of indices (i, j) at which `numbers[i] == ascending[j]`, as two arrays."""
    # All the binary searches take each step together, with no branch, so that the CPU can overlap them.
    places = np.zeros(len(numbers), np.int64)
    remaining = len(ascending)
    if remaining == 0:
        return places[:0], places[:0]
    while remaining > 1:
        half = remaining // 2
        for i in range(len(numbers)):
            places[i] += half * (ascending[places[i] + half] <= numbers[i])
        remaining -= half
    found = np.flatnonzero(ascending[places] == numbers)
    return found, places[found]
