"""Saving and restoring the live objects of a run: atomic, checksummed, versioned and free of pickle."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rl_utils._storage import archive
from rl_utils.errors import UserError

__all__ = ["load", "restore", "save", "snapshot"]

_VERSION = 2  # In version 1, a buffer's columns include the rows that it has not written yet.


def snapshot(objects: dict[str, Any]) -> dict[str, Any]:
    """The state of each entry: an object with `state_dict()`, a NumPy generator, a dict of such, or plain data.

    Arrays are shared with the result, not copied. Devices are left out: a run may continue on another.
    """
    state = {}
    for name, value in objects.items():
        if hasattr(value, "state_dict"):
            state[name] = value.state_dict()
        elif isinstance(value, np.random.Generator):
            state[name] = value.bit_generator.state
        elif isinstance(value, dict):
            state[name] = snapshot(value)
        elif not isinstance(value, torch.device):
            state[name] = value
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


def save(path: str | PathLike[str], state: dict[str, Any]) -> None:
    """Write a snapshot. If this fails or is killed, the file that was there stays whole."""
    archive.write(Path(path), "checkpoint", _VERSION, state)


def load(path: str | PathLike[str]) -> dict[str, Any]:
    """Read a snapshot. A damaged, foreign or newer file raises UserError."""
    return archive.read(Path(path), "checkpoint", _VERSION)
