"""The parts of a nested observation: their names, which are images, and how those shrink.

An env and a dataset both go through these functions, so that a policy sees the two alike.
"""

import re
from collections.abc import Mapping
from typing import Any

import cv2
import gymnasium as gym
import numpy as np

from rl_utils.compressed_array import find_frame_axes

__all__ = ["flatten", "group_by_camera", "is_picture", "shrink"]

BARE_KEY = "observation"
"""The name of an observation that is one array."""

_SMALLEST_SIDE = 8  # pixels; an array with a shorter side is a table of numbers
_SMALLEST_DEPTH_SIDE = 32  # the same for floats with no channels, which are more often tables
_KINDS_OF_IMAGE = {"rgb", "rgbs", "color", "colour", "image", "images", "pixels", "depth", "depths"}


def flatten(nested: Any) -> dict[str, Any]:
    """The arrays of an observation, or the spaces of a space, by name, in the order of the names.

    `{"pixels": {"front": a}, "state": b}` gives `{"pixels/front": a, "state": b}`. A tuple's parts are numbered.
    """
    if type(nested) is np.ndarray:  # The checks below are slow, and this is called at each step.
        return {BARE_KEY: nested}
    if isinstance(nested, tuple | gym.spaces.Tuple):
        nested = {str(number): part for number, part in enumerate(nested)}
    if not isinstance(nested, Mapping):
        return {BARE_KEY: nested}
    parts: dict[str, Any] = {}
    for name, part in nested.items():
        if type(part) is not np.ndarray and isinstance(part, Mapping | tuple | gym.spaces.Tuple):
            parts |= {f"{name}/{inner}": leaf for inner, leaf in flatten(part).items()}
        else:
            parts[str(name)] = part
    return dict(sorted(parts.items()))


def is_picture(part: Any) -> bool:
    """Whether an array, or a Box, is shaped like an image or a stack of them. A small table of floats is none."""
    if not isinstance(part, gym.spaces.Box | np.ndarray) or part.shape is None:
        return False
    if len(part.shape) < 2 or min(part.shape[axis] for axis in _image_axes(part.shape)) < _SMALLEST_SIDE:
        return False
    return len(part.shape) > 2 or part.dtype == np.uint8 or min(part.shape) >= _SMALLEST_DEPTH_SIDE


def is_colour(space: Any) -> bool:
    """Whether a space is an image whose bounds declare it to hold intensities: from 0 to 1, or from 0 to 255."""
    return is_picture(space) and bool((space.low == 0).all()) and any((space.high == top).all() for top in (1, 255))


def _image_axes(shape: tuple[int, ...]) -> tuple[int, int]:
    return find_frame_axes((1, *shape), None)


def as_planes(image: np.ndarray, leading: int = 0) -> np.ndarray:
    """(channels, height, width), whether the channels come first or last or are absent, after some `leading` axes."""
    planes = np.moveaxis(image, _image_axes(image.shape[leading:]), (-2, -1))
    return planes.reshape(*image.shape[:leading], -1, *planes.shape[-2:])


def as_input(part: Any, image_size: int | None) -> np.ndarray:
    """A part as a learner takes it: an image shrunk and channels first, or else a vector. Floats are float32."""
    part = np.asarray(part)
    if not is_picture(part):
        return part.astype(np.float32).reshape(-1)
    planes = as_planes(shrink(part, image_size))
    if planes.dtype.kind == "u" and planes.itemsize > 1:  # Torch can hardly compute with these.
        return planes.astype(np.int32)
    return planes.astype(np.float32) if planes.dtype.kind == "f" else planes


def input_space(example: np.ndarray, frame_stack: int) -> gym.spaces.Box:
    """The space of what `as_input` gave, once images are stacked to (frames, channels, height, width)."""
    shape = example.shape if example.ndim == 1 else (frame_stack, *example.shape)
    if example.dtype.kind == "f":
        return gym.spaces.Box(-np.inf, np.inf, shape, np.float32)
    limits: Any = np.iinfo(np.uint8 if example.dtype == bool else example.dtype)
    return gym.spaces.Box(limits.min, limits.max, shape, limits.dtype)


def shrink(part: np.ndarray, size: int | None) -> np.ndarray:
    """An image with no side longer than `size`, in its own layout and dtype. Any other array stays as it is.

    Pixels of uint8 are averaged. Any other dtype may be depth, and keeps the middle pixel of each block.
    """
    if size is None or not is_picture(part):
        return part
    axes = _image_axes(part.shape)
    pixels = np.moveaxis(part, axes, (0, 1))
    height, width = pixels.shape[:2]
    new_height, new_width = min(height, size), min(width, size)
    if (new_height, new_width) == (height, width):
        return part
    if part.dtype == np.uint8:
        channels = pixels.reshape(height, width, -1)
        groups = [channels[..., first : first + 4] for first in range(0, channels.shape[2], 4)]  # OpenCV's limit
        shrunk = np.dstack(
            [cv2.resize(group, (new_width, new_height), interpolation=cv2.INTER_AREA) for group in groups]
        )
        shrunk = shrunk.reshape(new_height, new_width, *pixels.shape[2:])
    else:  # The mean of a near and a far depth would be a surface that is not there, so the middle pixel is taken.
        rows = (2 * np.arange(new_height) + 1) * height // (2 * new_height)
        columns = (2 * np.arange(new_width) + 1) * width // (2 * new_width)
        shrunk = pixels[rows][:, columns]
    return np.ascontiguousarray(np.moveaxis(shrunk, (0, 1), axes))


def group_by_camera(spaces: Mapping[str, Any]) -> list[list[str]]:
    """The names of the images, by camera: `wrist/rgb` goes with `wrist/depth`, and `top_image` with `top_depth`."""
    cameras: dict[Any, list[str]] = {}
    for name, space in spaces.items():
        if is_picture(space):
            words = tuple(word for word in re.split(r"[\W_]+", name.lower()) if word not in _KINDS_OF_IMAGE)
            cameras.setdefault((words, space.shape[-2:]), []).append(name)
    return list(cameras.values())
