"""Turning stored pixels into uint8 (4, 84, 84) stacks."""

import numpy as np

from rl_utils.datasets._dataset import STACK_SHAPE
from rl_utils.errors import UserError


def is_stacked(shape: tuple[int, ...]) -> bool:
    """Whether rows of this shape are whole stacks or single frames. Any other shape is refused."""
    if tuple(shape) in (STACK_SHAPE, (84, 84, 4)):
        return True
    if tuple(shape) in ((84, 84), (84, 84, 1), (1, 84, 84)):
        return False
    raise UserError(f"the observations have shape {tuple(shape)}, not 84x84 frames or stacks of 4 of them")


def to_pixels(rows: np.ndarray) -> np.ndarray:
    """uint8 (n, 84, 84) or (n, 4, 84, 84), from either layout and from floats scaled to 0..1."""
    if rows.dtype != np.uint8:
        if rows.dtype.kind != "f" or not ((rows >= 0) & (rows <= 1)).all():
            raise UserError(f"the frames are {rows.dtype}: they must be uint8, or floats from 0 to 1")
        rows = np.rint(rows * 255).astype(np.uint8)
    if not is_stacked(rows.shape[1:]):
        return rows.reshape(-1, 84, 84)
    return rows if rows.shape[1:] == STACK_SHAPE else np.moveaxis(rows, 3, 1)


def stack(frames: np.ndarray, newest: np.ndarray, earliest: np.ndarray | int) -> np.ndarray:
    """The stacks that end at `newest`. History from before `earliest` repeats that frame."""
    return frames[np.maximum(newest[:, None] + np.arange(-3, 1), np.reshape(earliest, (-1, 1)))]
