"""What the buffers of all scripts do alike with the columns that they are given."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rl_utils.errors import UserError

__all__ = [
    "action_column",
    "as_pictures",
    "episode_ends",
    "held_slots",
    "picture_layout",
    "random_stream",
    "slots_in_time_order",
]


def picture_layout(space: Any, stack_axis: int | None) -> tuple[tuple[int, ...], np.dtype, tuple[int, int] | None]:
    """The shape, dtype and `frame_axes` of an observation in a CompressedArray.

    A vector is kept as an image of one row, and float64 as float32.
    """
    if space.shape is None or space.dtype is None or 0 in space.shape or np.dtype(space.dtype).kind not in "buif":
        raise UserError("observations must be non-empty arrays of numbers: flatten Dict and Tuple spaces first")
    if stack_axis not in (0, -1, None):
        raise UserError(f"stack_axis must be 0, -1 or None, not {stack_axis!r}")
    shape = (1, 1, *space.shape)[-max(len(space.shape), 2) :]
    dtype = np.dtype(np.float32 if space.dtype == np.float64 else space.dtype)
    return shape, dtype, (-3, -2) if stack_axis == -1 and len(shape) > 2 else None


def as_pictures(observations: ArrayLike, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A batch of observations of this shape, as `picture_layout` keeps them. Only float32 may round them."""
    array = np.asarray(observations)
    if array.shape != shape:
        raise UserError(f"expected observations of shape {shape}, got {array.shape}")
    cast = array if array.dtype == dtype else array.astype(dtype)
    if cast is not array and dtype != np.float32 and not np.array_equal(cast, array):
        raise UserError(f"these {array.dtype} observations do not fit the space's {dtype}")
    return cast if cast.ndim > 2 else cast.reshape(len(cast), 1, -1)


class _GlobalStream:
    """A generator's methods, on the stream that `np.random.seed` sets. It has no state of its own to save."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.random.Generator, name):
            raise AttributeError(name)
        return getattr(np.random.Generator(np.random.get_bit_generator()), name)  # type: ignore[attr-defined]

    def state_dict(self) -> None:
        return None


def random_stream(seed: int | None) -> Any:
    """A buffer's own generator. With no seed it draws from `np.random`, as SB3's and CleanRL's buffers do."""
    return _GlobalStream() if seed is None else np.random.default_rng(seed)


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
    if isinstance(infos, list | tuple) and any(terminated.tolist()):
        terminated = terminated & [not infos[env].get("TimeLimit.truncated", False) for env in range(n_envs)]
    return terminated, ended


def held_slots(slots: ArrayLike, count: int) -> np.ndarray:
    """The slots as a flat array of their own. Each must be one of the `count` that hold a transition."""
    flat = np.array(slots, np.int64).ravel()
    if len(flat) and np.maximum.reduce(flat.view(np.uint64)) >= count:  # Without its sign, a negative number is huge.
        raise IndexError(f"slots must be below {count}, the number of transitions held, and not negative")
    return flat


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
