"""Turning live objects into the plain data that an archive holds, and back. Runs and buffers are both saved so."""

import copy
from collections.abc import Callable, Collection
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


def snapshot_buffer(parts: dict[str, Any], columns: Collection[str], rows: int) -> dict[str, Any]:
    """A snapshot that later adds leave alone. `columns` names arrays that are zero from row `rows` on, as a rule."""
    in_use = {name: parts[name][:rows] for name in columns if not parts[name][rows:].any()}
    return snapshot(parts | in_use, keep=_copy)


def restore_buffer(
    parts: dict[str, Any], columns: Collection[str], settings: Collection[str], state: dict[str, Any]
) -> None:
    """Undo `snapshot_buffer`, in `parts`. A state with other keys, `settings` or shapes changes nothing."""
    problems = [f"lacks {name!r}" for name in sorted(parts.keys() - state.keys())]
    problems += [f"has an unknown key {name!r}" for name in sorted(state.keys() - parts.keys(), key=str)]
    if problems:
        raise UserError(f"the saved buffer {' and '.join(problems)}")
    for name in settings:
        if state[name] != parts[name]:
            raise UserError(f"the saved buffer has {name.lstrip('_')} {state[name]}, and this one has {parts[name]}")
    for name in columns:
        saved, column = state[name], parts[name]
        if saved.dtype != column.dtype or saved.shape[1:] != column.shape[1:] or len(saved) > len(column):
            raise UserError(
                f"the saved buffer's {name.lstrip('_')} are {saved.dtype} of shape {saved.shape}, "
                f"and this one holds {column.dtype} of shape {column.shape}"
            )
    stores = [name for name, part in parts.items() if _has_stores(part)]
    for name in stores:
        if isinstance(parts[name], dict) and state[name].keys() != parts[name].keys():
            raise UserError(f"the saved buffer has n_envs {len(state[name])}, and this one has {len(parts[name])}")

    # Each store checks its own layout, so the stores go before anything that cannot refuse.
    restore(parts, {name: state[name] for name in stores})
    for name in parts.keys() - stores:
        if name in columns:
            parts[name][: len(state[name])] = state[name]
            if (rest := parts[name][len(state[name]) :]).any():  # Writing zeros over zeros would only take memory.
                rest[:] = 0
        elif isinstance(parts[name], np.random.Generator | torch.Tensor):
            restore(parts, {name: state[name]})
        else:
            parts[name] = _copy(state[name])


def _has_stores(part: Any) -> bool:
    return any(map(_has_stores, part.values())) if isinstance(part, dict) else hasattr(part, "load_state_dict")


def _copy(data: Any) -> Any:
    return data.detach().clone() if isinstance(data, torch.Tensor) else copy.deepcopy(data)
