"""Reading what an env returns. Where the meaning is plain it is converted, and where it is not it is refused."""

import copy
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from rl_utils.observations import is_colour, is_picture

_SCALARS = (float, int, np.floating, np.integer, np.bool_)
_SUCCESS_KEYS = ("success", "is_success", "succeed")


class Unclear(Exception):
    """Completes the sentence "the env returned ...", for a value whose meaning is not plain."""


def _shown(value: Any) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= 80 else text[:77] + "..."


def _numbers(value: Any, what: str) -> np.ndarray:
    """A fresh array, from an array, a tensor, a list or a number."""
    try:
        array = np.array(value.numpy(force=True) if hasattr(value, "detach") else value)
    except (ValueError, TypeError, RuntimeError):
        array = np.array(None)
    if array.dtype.kind not in "buif":
        raise Unclear(f"{_shown(value)} as its {what}, which is not numeric")
    return array


def step_result(result: Any) -> tuple[Any, ...]:
    if isinstance(result, tuple | list) and len(result) == 5:
        return tuple(result)
    found = f"{len(result)} values" if isinstance(result, tuple | list) else _shown(result)
    raise Unclear(f"{found} from step(), where Gymnasium needs (observation, reward, terminated, truncated, info)")


def reset_result(result: Any) -> tuple[Any, ...]:
    if isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict | None):
        return tuple(result)
    return result, {}  # Before Gymnasium, reset() returned the observation alone.


def observation(value: Any, space: gym.Space, narrow_floats: bool = True) -> Any:
    """A copy that the env cannot change later, in the shape and dtype of its space."""
    if isinstance(space, gym.spaces.Box):  # This comes first, since the checks for the other kinds are slow.
        return _array(value, space, narrow_floats)
    if isinstance(space, gym.spaces.Dict):
        parts = space.spaces
        if not (type(value) is dict or isinstance(value, Mapping)) or not parts.keys() <= value.keys():
            found = f"the keys {list(value)}" if isinstance(value, Mapping) else f"type {type(value).__name__}"
            raise Unclear(f"an observation with {found}, but its observation_space has the keys {list(space)}")
        return {
            key: _part(key, part, parts[key], narrow_floats) if key in parts else copy.deepcopy(part)
            for key, part in value.items()
        }
    if isinstance(space, gym.spaces.Tuple):
        if not isinstance(value, tuple | list | np.ndarray) or len(value) != len(space):
            raise Unclear(f"{_shown(value)} as its observation, but its observation_space has {len(space)} parts")
        return tuple(_part(index, part, space[index], narrow_floats) for index, part in enumerate(value))
    return copy.deepcopy(value)


def _array(value: Any, space: gym.spaces.Box, narrow_floats: bool) -> np.ndarray:
    array = value.copy() if type(value) is np.ndarray and value.dtype == space.dtype else _numbers(value, "observation")
    if array.shape != space.shape:
        # Axes of length 1 change nothing. Any other reshaping could scramble the values.
        if array.squeeze().shape != tuple(size for size in space.shape if size != 1):
            raise Unclear(f"an observation of shape {array.shape}, but its observation_space has shape {space.shape}")
        array = array.reshape(space.shape)
    if array.dtype.kind == "f" and not _is_finite(array) and not _may_lack_readings(space):
        cure = "if that is meant, apply np.nan_to_num with gym.wrappers.TransformObservation"
        raise Unclear(f"an observation that is not finite: {_shown(array)}; {cure}")
    if array.dtype == space.dtype or (array.dtype.kind == np.dtype(space.dtype).kind == "f" and not narrow_floats):
        return array
    with np.errstate(all="ignore"):
        cast = array.astype(space.dtype)
    # A float may be rounded but must not overflow. A whole number must stay as it is.
    fits = np.isfinite(cast) == np.isfinite(array) if cast.dtype.kind == "f" else cast == array
    if not fits.all():
        raise Unclear(f"an observation that does not fit its observation_space's {space.dtype}: {_shown(array)}")
    return cast


def _is_finite(array: np.ndarray) -> bool:
    if array.size <= 32:  # Python checks a few numbers in less time than NumPy takes to start.
        return all(map(math.isfinite, array.ravel().tolist()))
    return bool(np.isfinite(array).all())


def _may_lack_readings(space: gym.Space) -> bool:
    """A depth camera gives infinity or NaN for a pixel without a reading, such as one of the sky."""
    return is_picture(space) and not is_colour(space)


def _part(key: Any, value: Any, space: gym.Space, narrow_floats: bool) -> Any:
    try:
        return observation(value, space, narrow_floats)
    except Unclear as doubt:
        raise Unclear(f"under {key!r} {doubt}") from None


def _one_number(value: Any, what: str) -> Any:
    if not isinstance(value, _SCALARS):
        array = _numbers(value, what)
        if array.size != 1:
            raise Unclear(f"{_shown(value)} as its {what}, which must be a single value")
        value = array.item()
    if not math.isfinite(value):
        raise Unclear(f"{value} as its {what}")
    return value


def reward(value: Any) -> Any:
    return _one_number(value, "reward")


def end_flag(value: Any, name: str) -> bool:
    """As Python's `if` would read it, so None means that the episode goes on."""
    if type(value) is bool:
        return value
    return value is not None and bool(_one_number(value, f"`{name}` flag"))


def success(info: dict[Any, Any]) -> bool | None:
    """Whether a step's info says that the task is solved. None if it has no truth value or number that tells."""
    for key in _SUCCESS_KEYS:
        if key in info:
            with suppress(Unclear):
                return bool(_one_number(info[key], key) > 0)
    return None


def info(value: Any) -> dict[Any, Any]:
    """A dict that wrappers may add to without changing the env's own. Nothing in it can be refused."""
    if isinstance(value, dict):
        return dict(value)
    return {} if value is None else {"env_info": value}
