"""What the buffers of all scripts do alike with the columns that they are given."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

__all__ = ["action_column", "episode_ends", "slots_in_time_order"]


def action_column(rows: tuple[int, ...], action_space: Any) -> np.ndarray:
    """Zeros of shape (*rows, action size), in the space's dtype, but with float32 for float64."""
    dtype = np.float32 if action_space.dtype == np.float64 else action_space.dtype
    return np.zeros((*rows, math.prod(action_space.shape or ())), dtype)


def episode_ends(
    n_envs: int, dones: ArrayLike, truncations: ArrayLike | None, infos: Any
) -> tuple[np.ndarray, np.ndarray]:
    """For each env: whether its episode terminated, and whether it ended for any reason.

    Gymnasium reports a time limit in `truncations`. SB3 reports one as done, with a note in the env's info.
    """
    terminated = ended = np.asarray(dones, bool).reshape(n_envs)
    if truncations is not None:
        ended = ended | np.asarray(truncations, bool).reshape(n_envs)
    if isinstance(infos, list | tuple):
        terminated = terminated & [not infos[env].get("TimeLimit.truncated", False) for env in range(n_envs)]
    return terminated, ended


def slots_in_time_order(added: int, capacity: int, n_envs: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pieces of a ring in which the envs take turns: all of one env's slots from the oldest on, and then the next's.

    With each piece comes a mask of its env's newest slot, after which nothing has happened yet.
    """
    oldest = max(added - capacity, 0)
    for env in range(n_envs):
        numbers = np.arange(oldest + (env - oldest) % n_envs, added, n_envs)
        for start in range(0, len(numbers), 256):
            piece = numbers[start : start + 256]
            yield piece % capacity, piece == numbers[-1]
