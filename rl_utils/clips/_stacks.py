"""What the stores of frames have in common: which observations they take, and when they start a clip."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rl_utils.errors import UserError


class StepStore:
    """Stores a whole step with one call. Consecutive steps of an episode make a clip, in which each frame occurs once:

        frames of a clip   0 1 2 3 4 5 ...
        one step           obs = frames 0-3, next_obs = frames 1-4
        the next step      obs = frames 1-4, next_obs = frames 2-5

    With "tiles", "residuals" or "auto", the store finds repeated frames by their content, behind the same calls.
    """

    def add(self: Any, last_key: int, obs: ArrayLike, next_obs: ArrayLike, ended: bool) -> tuple[int, int, bool]:
        """Returns the keys of `obs` and `next_obs`, and whether this step continues the same env's last one.

        `last_key` is the key of that last step's `next_obs`, or NO_KEY. Ending an episode closes its clip, so a
        reset never continues it. Call `release` with the key of `obs` once the step is no longer needed.
        """
        continues = self.ends_with(last_key, obs)
        key = last_key
        if not continues or self.is_full(key):
            self.close(key)
            key = self.start(obs)
        next_key = self.append(key, next_obs)
        if ended:
            self.close(next_key)
        return key, next_key, continues

    def add_observation(self: Any, last_key: int, obs: ArrayLike, starts_episode: bool) -> int:
        """`add`, for a buffer that keeps no `next_obs`, and that `clear` empties. Returns the key of `obs`."""
        if starts_episode or self.is_full(last_key):  # A new episode shares no frame with the step before.
            self.close(last_key)
            return self.start(obs)
        return self.append(last_key, obs)


def stored_form(
    shape: tuple[int, ...] | None, dtype: DTypeLike | None, stack_axis: int | None
) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and dtype in which observations are kept: their own, but float32 for float64."""
    if shape is None or dtype is None or 0 in shape or np.dtype(dtype).kind not in "buif":
        raise UserError("observations must be non-empty arrays of numbers: flatten Dict and Tuple spaces first")
    if stack_axis not in (0, -1, None):
        raise UserError(f"stack_axis must be 0, -1 or None, not {stack_axis!r}")
    return tuple(int(size) for size in shape), np.dtype(np.float32 if np.dtype(dtype) == np.float64 else dtype)


def conform(observations: ArrayLike, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """The observations as an array of this shape and dtype. Only float32 may round them."""
    array = np.asarray(observations)
    if array.shape != shape:
        raise UserError(f"expected observations of shape {shape}, got {array.shape}")
    if array.dtype == dtype:
        return array
    cast = array.astype(dtype)
    if dtype != np.float32 and not np.array_equal(cast, array):
        raise UserError(f"these {array.dtype} observations do not fit the space's {dtype}")
    return cast


def has_channels_last(shape: tuple[int, ...]) -> bool:
    """Whether a short axis follows the picture, as in (84, 84, 4)."""
    return len(shape) >= 3 and shape[-1] < min(*shape[-3:-1], 33)


def find_slide(before: np.ndarray, after: np.ndarray) -> tuple[int, int] | None:
    """If one stack follows from another by dropping its oldest planes: the axis, 0 or -1, and how many it drops."""
    if before.ndim < 3 or np.array_equal(before, after):
        return None
    axis = -1 if before.ndim == 3 and has_channels_last(before.shape) else 0
    before, after = np.moveaxis(before, axis, 0), np.moveaxis(after, axis, 0)
    for planes in (1, 2, 3, 4):  # A colour frame has three planes, and one with depth has four.
        if planes < len(before) and np.array_equal(before[planes:], after[:-planes]):
            return axis, planes
    return None
