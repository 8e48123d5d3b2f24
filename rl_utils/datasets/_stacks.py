"""Turning stored pixels into uint8 (frames, 84, 84) stacks."""

import numpy as np

from rl_utils.datasets._dataset import DEFAULT_STACK, FRAME_SHAPE
from rl_utils.errors import UserError

MAX_STACK = 128


def stack_size(shape: tuple[int, ...]) -> int | None:
    """How many frames a row of this shape holds, on its first or last axis, or None if it is a single frame."""
    match tuple(shape):
        case (84, 84) | (84, 84, 1) | (1, 84, 84):
            return None
        case (frames, 84, 84) | (84, 84, frames) if 1 < frames <= MAX_STACK:
            return int(frames)
    raise UserError(
        f"the observations have shape {tuple(shape)}, not 84x84 gray frames or stacks of up to {MAX_STACK} of them"
    )


def to_pixels(rows: np.ndarray) -> np.ndarray:
    """uint8 (n, 84, 84) or (n, frames, 84, 84), from either layout and from floats scaled to 0..1."""
    if rows.dtype != np.uint8:
        if rows.dtype.kind != "f" or not ((rows >= 0) & (rows <= 1)).all():
            raise UserError(f"the frames are {rows.dtype}: they must be uint8, or floats from 0 to 1")
        rows = np.rint(rows * 255).astype(np.uint8)
    if stack_size(rows.shape[1:]) is None:
        return rows.reshape(-1, *FRAME_SHAPE)
    return rows if rows.shape[2:] == FRAME_SHAPE else np.moveaxis(rows, 3, 1)


def stack(frames: np.ndarray, newest: np.ndarray, earliest: np.ndarray | int) -> np.ndarray:
    """The stacks of 4 that end at `newest`. History from before `earliest` repeats that frame."""
    history = newest[:, None] + np.arange(1 - DEFAULT_STACK, 1)
    return frames.take(np.maximum(history, np.reshape(earliest, (-1, 1))), axis=0)
