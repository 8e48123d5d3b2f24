"""Turning live objects into the plain data that an archive holds, and back. Runs and buffers are both saved so."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rl_utils.errors import UserError


def snapshot(objects: dict[str, Any], keep: Callable[[Any], Any] = lambda data: data) -> dict[str, Any]:
    """The state of each entry: an object with `state_dict()`, a NumPy generator, a dict of such, or plain data.

    Plain data goes through `keep`, so by default arrays are shared with the result.
    Devices are left out: a run may continue on another.
    """
    state = {}
    for name, value in objects.items():
        if hasattr(value, "state_dict"):
            state[name] = value.state_dict()
        elif isinstance(value, np.random.Generator):
            state[name] = value.bit_generator.state
        elif isinstance(value, dict):
            state[name] = snapshot(value, keep)
        elif not isinstance(value, torch.device):
            state[name] = keep(value)
    return state


def restore(objects: dict[str, Any], state: dict[str, Any]) -> None:
    """Undo `snapshot`. Objects, arrays, tensors, lists and dicts change in place; other entries are replaced.

    An entry that the snapshot lacks keeps its value, so that old checkpoints open after a script has grown.
    """
    for name, saved in state.items():
        value: Any = objects.get(name)
        if isinstance(value, torch.optim.Optimizer):
            value.load_state_dict(_regrouped(saved, value))
            _match_layouts(value)
        elif hasattr(value, "load_state_dict"):
            value.load_state_dict(saved)
        elif isinstance(value, np.random.Generator):
            value.bit_generator.state = saved
        elif isinstance(value, np.ndarray | torch.Tensor):
            if value.shape != saved.shape:
                raise UserError(f"{name} was saved with shape {tuple(saved.shape)}, and now has {tuple(value.shape)}")
            with torch.no_grad():
                value[...] = saved
        elif isinstance(value, dict):
            restore(value, saved)
        elif isinstance(value, list):
            value[:] = saved
        else:
            objects[name] = saved


def _regrouped(saved: dict[str, Any], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """A script may have split its one group of weights into several. Each then gets the saved group's settings."""
    groups = optimizer.state_dict()["param_groups"]
    indices = [index for group in groups for index in group["params"]]
    if len(saved["param_groups"]) != 1 or saved["param_groups"][0]["params"] != indices:
        return saved
    return saved | {"param_groups": [saved["param_groups"][0] | {"params": group["params"]} for group in groups]}


def _match_layouts(optimizer: torch.optim.Optimizer) -> None:
    """Fused Adam assumes that its moments are laid out like the weights, and that layout depends on the device."""
    for weight, moments in optimizer.state.items():
        for name, moment in moments.items():
            if isinstance(moment, torch.Tensor) and moment.shape == weight.shape and moment.stride() != weight.stride():
                moments[name] = torch.empty_like(weight, dtype=moment.dtype).copy_(moment)


def is_savable(value: Any) -> bool:
    """Whether an archive can hold the snapshot of this value."""
    if isinstance(value, dict):
        return all(map(is_savable, value.values())) and _is_plain(list(value))
    return hasattr(value, "state_dict") or isinstance(value, np.random.Generator) or _is_plain(value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray):
        return value.dtype != object
    return isinstance(value, None | bool | int | float | str | bytes | np.generic | torch.Tensor)
