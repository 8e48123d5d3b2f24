"""Turning live objects into the plain data that an archive holds, and back. Runs and buffers are both saved so.

An archive knows dicts, lists, tuples, Python's scalars, arrays and tensors. A value of any other type becomes a dict
that names its type under the key "__type__", so that it comes back as what it was. Nothing is pickled.
"""

import functools
import random
from collections import Counter, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rl_utils.errors import UserError

NUMBER_KINDS = "biufc"  # NumPy's letters for bool, int, unsigned, float and complex
_TYPE = "__type__"
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_RUNNING_STATISTICS = {"mean", "var", "count"}  # the attributes of RunningMeanStd in Gymnasium, SB3 and Tianshou


# ---- Saving ----


@dataclass(frozen=True)
class Lent:
    """A buffer's live memory, to be written before it changes: an array of numbers, or a list of byte strings.

    The buffer loads it by copying it into its own memory. So it needs no copy in between, in either direction.
    """

    data: np.ndarray | list[memoryview]


def snapshot(
    objects: dict[str, Any], keep: Callable[[Any], Any] | None = None, *, lend: bool = False
) -> dict[str, Any]:
    """The state of each entry, as data that a checkpoint can hold. Any other entry raises a UserError that names it.

    An entry may be an object with `state_dict()`, a random generator, running statistics (an object with a `mean`,
    a `var` and a `count`), an array, a tensor, a number, text, or any nesting of these in dicts, lists, tuples, deques
    and sets. Devices are left out, since a run may continue on another.

    Arrays are shared with the result. If `keep` is given, the result holds `keep(data)` for all plain data instead.
    With `lend`, a buffer's columns are shared too. That result is only for `save`, before the buffer changes.
    """
    return _snapshot(objects, "", keep, lend)


def _snapshot(value: Any, name: str, keep: Callable[[Any], Any] | None, lend: bool) -> Any:
    if lend and hasattr(type(value), "lent_state"):  # not that of a buffer which `value` only forwards to
        return value.lent_state()
    if hasattr(value, "state_dict"):
        return value.state_dict()
    if isinstance(value, _GENERATORS):
        return _generator_state(value)
    if _is_running_statistics(value):
        return _snapshot(vars(value), name, keep, lend)
    if isinstance(value, dict):
        _require_plain(list(value), f"the keys of {name or 'the state'}")
        entries = {key: entry for key, entry in value.items() if not isinstance(entry, torch.device)}
        return {key: _snapshot(entry, _entry_name(name, key), keep, lend) for key, entry in entries.items()}
    if keep and _is_plain(value):
        return keep(value)
    if isinstance(value, list | tuple | deque | set):
        items = [_snapshot(item, _entry_name(name, index), keep, lend) for index, item in enumerate(value)]
        return _collection_state(value, items)
    _require_plain(value, name)
    if isinstance(value, np.generic):  # As a Python number it would change the dtype of the arithmetic that uses it.
        return {_TYPE: "scalar", "dtype": value.dtype.str, "value": value.item()}
    return value


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _collection_state(collection: Any, items: list[Any]) -> Any:
    if any(_objects_in(collection, "")):
        return {_TYPE: "objects", "items": items}
    if isinstance(collection, deque):
        return {_TYPE: "deque", "items": items, "maxlen": collection.maxlen}
    if isinstance(collection, set):
        return {_TYPE: "set", "items": items}
    if hasattr(collection, "_fields"):
        return {_TYPE: "namedtuple", "items": items, "name": type(collection).__name__, "fields": collection._fields}
    return tuple(items) if isinstance(collection, tuple) else items


# ---- Checking ----


def check_savable(objects: dict[str, Any]) -> None:
    """Raise now, and name the entry, if a checkpoint of these objects could not be written or not be restored."""
    for name, value in _objects_in(objects, ""):
        if hasattr(value, "state_dict"):
            if not hasattr(value, "load_state_dict"):
                raise UserError(f"cannot restore {name}, a {type(value).__name__}: it has no load_state_dict()")
            _require_plain(value.state_dict(), name)
    snapshot(objects)


def is_savable(value: Any) -> bool:
    """Whether a buffer can have this attribute saved. It restores fewer types than a run does."""
    if isinstance(value, dict):
        return all(map(is_savable, value.values())) and _is_plain(list(value))
    return hasattr(value, "state_dict") or isinstance(value, np.random.Generator) or _is_plain(value)


def _is_plain(value: Any) -> bool:
    """Whether an archive can hold this value as it is."""
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    if isinstance(value, torch.Tensor):  # It is stored as a NumPy array, and NumPy has no bfloat16.
        return value.layout == torch.strided and value.dtype != torch.bfloat16
    if isinstance(value, np.generic):
        value = value.item()
    return isinstance(value, None | bool | int | float | str | bytes)


def _require_plain(value: Any, name: str) -> None:
    if _is_plain(value):
        return
    if isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _require_plain(key, f"a key of {name}")
            _require_plain(item, _entry_name(name, key))
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        raise UserError(f"cannot save {name}: a checkpoint holds only dense arrays of NumPy's numeric dtypes")
    raise UserError(
        f"cannot save {name}, a {type(value).__name__}: give it state_dict() and load_state_dict() that use plain "
        "data, or pass vars() of it if its attributes are all of its state"
    )


def _is_running_statistics(value: Any) -> bool:
    return getattr(value, "__dict__", {}).keys() >= _RUNNING_STATISTICS


def _objects_in(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The name and value of all that cannot be built from saved data, so that the script must make it first."""
    if hasattr(value, "state_dict") or isinstance(value, _GENERATORS) or _is_running_statistics(value):
        yield name, value
    elif isinstance(value, dict | list | tuple | deque | set):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _objects_in(item, _entry_name(name, key))


def _entry_name(container: str, key: Any) -> str:
    return f"{container}[{key!r}]" if container else str(key)


# ---- Restoring ----


def restore(objects: dict[str, Any], state: dict[str, Any]) -> None:
    """Undo `snapshot`. Objects, arrays, tensors and containers change in place, and other entries are replaced.

    An entry that the snapshot lacks keeps its value, so that old checkpoints open after a script has grown.
    """
    _restored(objects, state, "", filled={})


def _restored(live: Any, saved: Any, name: str, filled: dict[int, Any]) -> Any:
    """What the entry must hold: `live` with the saved state in it if that is possible, or else a new value.

    filled: the arrays and lists that have been given their content so far, by id.
    """
    if isinstance(live, torch.optim.Optimizer):
        live.load_state_dict(_regrouped(saved, live))
        _match_layouts(live)
    elif hasattr(live, "load_state_dict"):
        live.load_state_dict(saved)
    elif isinstance(live, _GENERATORS):
        _set_generator_state(live, saved)
    elif _is_running_statistics(live):
        _restored(vars(live), saved, name, filled)
    else:
        return _restored_data(live, saved, name, filled)
    return live


def _restored_data(live: Any, saved: Any, name: str, filled: dict[int, Any]) -> Any:
    if isinstance(saved, np.ndarray | torch.Tensor):
        return _restored_array(live, saved, name, filled)
    if isinstance(saved, list | tuple):
        items = _restored_items(live, saved, name, filled)
        return _refilled(live, items if isinstance(saved, list) else tuple(items), filled)
    if not isinstance(saved, dict):
        return saved
    if _TYPE not in saved:
        return _restored_dict(live if isinstance(live, dict) else {}, saved, name, filled)

    if saved[_TYPE] == "scalar":
        return np.dtype(saved["dtype"]).type(saved["value"])
    if saved[_TYPE] == "objects" and not (any(_objects_in(live, name)) and len(live) == len(saved["items"])):
        raise UserError(f"{name} was saved with {len(saved['items'])} objects: make them all before run.resume")
    items = _restored_items(live, saved["items"], name, filled)
    match saved[_TYPE]:
        case "deque":
            return _refilled(live, deque(items, saved["maxlen"]), filled)
        case "set":
            return _refilled(live, set(items), filled)
        case "namedtuple":
            return _refilled(live, _named_tuple(saved["name"], saved["fields"])(*items), filled)
    if isinstance(live, list | deque):
        for index, item in enumerate(items):
            live[index] = item
        return live
    return _refilled(live, tuple(items), filled)


def _restored_dict(live: dict[Any, Any], saved: dict[Any, Any], name: str, filled: dict[int, Any]) -> dict[Any, Any]:
    makes_entries = isinstance(live, defaultdict) and live.default_factory is not None
    for key, saved_entry in saved.items():
        entry = live[key] if makes_entries else live.get(key)
        live[key] = _restored(entry, saved_entry, _entry_name(name, key), filled)
    return live


def _restored_items(live: Any, saved: Sequence[Any], name: str, filled: dict[int, Any]) -> list[Any]:
    """If a sequence is as long as it was, its items are restored in place. An optimiser may refer to its tensors."""
    is_same_length = isinstance(live, list | tuple | deque) and len(live) == len(saved)
    live_items = live if is_same_length else [None] * len(saved)
    occurrences = Counter(map(id, live_items))
    items = []
    for index, (item, saved_item) in enumerate(zip(live_items, saved, strict=True)):
        if isinstance(item, np.ndarray | torch.Tensor):
            # Such an array only pads the sequence, as in `[zeros] * 4`, and other code may still use it.
            is_padding = isinstance(live, deque) or occurrences[id(item)] > 1
            if is_padding or item.shape != getattr(saved_item, "shape", None):
                if isinstance(item, torch.Tensor) and isinstance(saved_item, torch.Tensor):
                    saved_item = saved_item.to(item.device)
                item = None
        items.append(_restored(item, saved_item, _entry_name(name, index), filled))
    return items


def _refilled(live: Any, content: Any, filled: dict[int, Any]) -> Any:
    """`live` with this content if it is a container of the same kind, or else the content itself."""
    if isinstance(content, tuple):
        is_named = len(getattr(live, "_fields", ())) == len(content) > 0
        return live._make(content) if is_named else content
    if not isinstance(live, type(content)) or id(live) in filled:
        return content
    filled[id(live)] = live
    live.clear()
    if isinstance(live, set):
        live.update(content)
    else:
        live.extend(content)
    return live


def _restored_array(live: Any, saved: Any, name: str, filled: dict[int, Any]) -> Any:
    if not isinstance(live, type(saved)):
        return saved
    # A single zero, or an empty array, often stands in for a value whose shape comes with the first update.
    if live.shape != saved.shape and np.prod(live.shape) > 1:
        raise UserError(f"{name} was saved with shape {tuple(saved.shape)}, and now has {tuple(live.shape)}")
    if isinstance(saved, torch.Tensor):
        saved = saved.to(live.device)
    if id(live) in filled:  # Two entries began as one array, as in `h = c = zeros`, and may have parted since.
        return live if live.shape == saved.shape and (live == saved).all() else saved
    filled[id(live)] = live

    fits = live.shape == saved.shape and live.dtype == saved.dtype
    if isinstance(live, np.ndarray) and not (fits and live.flags.writeable):
        return saved
    if fits:
        with torch.no_grad():
            live[...] = saved
    else:
        live.data = saved
    return live


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """A class with the saved one's fields. A file must not choose a class of the program to be called."""
    return namedtuple(name, fields, rename=True)


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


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
