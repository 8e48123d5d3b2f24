"""Gymnasium's spaces as plain data, and what tells two of them apart."""

from typing import Any

import gymnasium as gym
import numpy as np

from rl_utils.observations import BARE_KEY, flatten


def to_plain(space: Any) -> dict[str, Any]:
    if isinstance(space, gym.spaces.Box):
        bounds = {"low": _short(space.low), "high": _short(space.high)}
        return {"type": "Box", "shape": list(space.shape), "dtype": space.dtype.name, **bounds}
    if isinstance(space, gym.spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, gym.spaces.MultiDiscrete):
        sizes = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", "dtype": np.dtype(space.dtype).name, **sizes}
    if isinstance(space, gym.spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.array(space.n).tolist()}
    if isinstance(space, gym.spaces.Dict):
        return {"type": "Dict", "parts": [[str(key), to_plain(part)] for key, part in space.items()]}
    if isinstance(space, gym.spaces.Tuple):
        return {"type": "Tuple", "parts": list(map(to_plain, space))}
    return {"type": "Other", "name": type(space).__name__}  # such as Text, which no network of ours reads


def from_plain(plain: dict[str, Any]) -> gym.Space:
    match plain["type"]:
        case "Box":
            low, high = (np.full(plain["shape"], plain[end], plain["dtype"]) for end in ("low", "high"))
            return gym.spaces.Box(low, high, tuple(plain["shape"]), np.dtype(plain["dtype"]).type)
        case "Discrete":
            return gym.spaces.Discrete(plain["n"], start=plain["start"])
        case "MultiDiscrete":
            return gym.spaces.MultiDiscrete(plain["nvec"], plain["dtype"], start=plain["start"])
        case "MultiBinary":
            return gym.spaces.MultiBinary(plain["n"])
        case "Dict":
            return gym.spaces.Dict([(key, from_plain(part)) for key, part in plain["parts"]])
        case "Tuple":
            return gym.spaces.Tuple(map(from_plain, plain["parts"]))
    return gym.Space()


def _short(bound: np.ndarray) -> Any:
    """One number if all are the same, as they are for an image."""
    return bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() else bound.tolist()


def name_of(key: str) -> str:
    return "the observation" if key == BARE_KEY else f"the observation {key!r}"


def in_words(space: Any) -> str:
    """All that a network must agree with. A Box's bounds are left out, and so is the width of its floats."""
    if not isinstance(space, gym.spaces.Box):
        return str(space)
    return f"{'floats' if np.dtype(space.dtype).kind == 'f' else space.dtype} of shape {space.shape}"


def differing_keys(model: gym.Space, other: gym.Space, whose: str) -> list[str]:
    model_keys, other_keys = list(flatten(model)), list(flatten(other))
    if model_keys == other_keys:
        return []
    return [f"the model's observation has the keys {', '.join(model_keys)}, and {whose} has {', '.join(other_keys)}"]


def differing_parts(model: gym.Space, other: gym.Space, whose: str) -> list[str]:
    model_parts, other_parts = flatten(model), flatten(other)
    return [
        f"{name_of(key)} is {in_words(part)} for the model, and {in_words(other_parts[key])} for {whose}"
        for key, part in model_parts.items()
        if key in other_parts and in_words(part) != in_words(other_parts[key])
    ]
