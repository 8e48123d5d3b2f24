"""Naming the parts of a nested observation, so that an env and a dataset call each part the same."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym

__all__ = ["BARE_KEY", "flatten"]

BARE_KEY = "observation"
"""The name of an observation that is one array."""


def flatten(nested: Any) -> dict[str, Any]:
    """The arrays of an observation, or the spaces of a space, by name, in the order of the names.

    `{"pixels": {"front": a}, "state": b}` gives `{"pixels/front": a, "state": b}`. A tuple's parts are numbered.
    """
    if isinstance(nested, tuple | gym.spaces.Tuple):
        nested = {str(number): part for number, part in enumerate(nested)}
    if not isinstance(nested, Mapping):
        return {BARE_KEY: nested}
    parts = {}
    for name, part in nested.items():
        if isinstance(part, Mapping | tuple | gym.spaces.Tuple):
            parts |= {f"{name}/{inner}": leaf for inner, leaf in flatten(part).items()}
        else:
            parts[name] = part
    return dict(sorted(parts.items()))
