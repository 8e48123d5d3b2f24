"""Saving a buffer and counting its memory, from its attributes alone."""

import copy
from typing import Any, ClassVar

import numpy as np
import torch

from rl_utils._files.snapshots import NUMBER_KINDS, Lent, is_savable, restore, snapshot
from rl_utils._upgrade.buffers import upgrade_pickle, upgrade_state
from rl_utils.codecs import as_user_error
from rl_utils.compressed_array import CompressedArray, load_together, save_together
from rl_utils.errors import UserError, notice

__all__ = ["SavedBuffer"]

_VERSION = 4  # of a buffer's state. Earlier ones have no number.


class SavedBuffer:
    """A base that saves every attribute of a buffer under its name, so that a new column cannot be forgotten.

    Attributes may be arrays, compressed or not, tensors, plain data, NumPy generators, objects with `state_dict`, and
    dicts of these. Any other is named in a warning. An array with a row for each slot is a *column*, whose unused
    rows are left out, and a dict of columns is saved as "attribute/name" for each. A key has no leading underscore,
    so making an attribute private changes no file.
    """

    _settings: ClassVar[tuple[str, ...]] = ()
    """What the buffer was made with. A saved state with other values is refused."""
    _not_saved: ClassVar[tuple[str, ...]] = ("device", "observation_shape")

    def __len__(self) -> int:
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        """All the memory that the held transitions take. Rows not yet written cost none."""
        used, length = self._rows_of_a_column()
        total = 0
        for part in self._spread(vars(self)).values():
            total += getattr(part, "nbytes", 0)
            if isinstance(part, np.ndarray | CompressedArray) and part.shape[:1] == (length,):
                total -= (part.nbytes if isinstance(part, np.ndarray) else part.id_nbytes) * (length - used) // length
        return total

    def state_dict(self) -> dict[str, Any]:
        """The buffer as it is now. Later adds change nothing in the result."""
        return self._state(lend=False)

    def lent_state(self) -> dict[str, Any]:
        """`state_dict` with no copy of the plain columns. Give it to `checkpoint.save` before the next add."""
        has_own_state = type(self).state_dict is not SavedBuffer.state_dict
        return self.state_dict() if has_own_state else self._state(lend=True)

    def _state(self, lend: bool) -> dict[str, Any]:
        names, (used, _) = self._saved_names(), self._rows_of_a_column()
        for name in sorted(vars(self).keys() - set(names.values()) - set(self._not_saved)):
            notice(f"warning: the buffer's {name} cannot be saved: give it a state_dict(), or list it in _not_saved")
        state: dict[str, Any] = {"version": _VERSION}
        images = {}
        for key, part in self._spread({key: vars(self)[name] for key, name in names.items()}).items():
            if isinstance(part, CompressedArray):
                images[key] = part.lazy[:used] if self._is_column(part) else part
            elif self._is_column(part):
                rows = part if part[used:].any() else part[:used]
                state[key] = Lent(rows) if lend and rows.dtype.kind in NUMBER_KINDS else _copy(rows)
            else:
                state |= snapshot({key: part}, keep=_copy, lend=lend)
        # The format calls the compressed arrays "pictures".
        return state | {"pictures": save_together(images)} if images else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A state that does not fit is refused, and changes nothing."""
        names = self._saved_names()
        parts = self._spread({key: vars(self)[name] for key, name in names.items()})
        if state.get("version", _VERSION) != _VERSION:
            raise UserError(f"the saved buffer is damaged or newer: version {state['version']}, not {_VERSION}")
        state = upgrade_state(state, parts)
        state = self._spread({key: value for key, value in state.items() if key != "version"})
        groups = state.pop("pictures", [])
        state |= {key: None for group in groups for key in group["arrays"]}
        self._check_keys(state, parts)

        # The stores check their own layouts, so they go before anything that cannot refuse.
        images = {key: parts[key] for group in groups for key in group["arrays"]}
        with as_user_error():
            load_together(images, groups)
        stores = [key for key in state.keys() - images.keys() if _has_stores(parts.get(key))]
        restore(parts, {key: state[key] for key in stores})
        for key in state.keys() - images.keys() - set(stores):
            part: Any = parts.get(key)
            saved = state[key]
            if self._is_column(part):
                part[: len(saved)] = saved
                if part[len(saved) :].any():  # Writing zeros over zeros would only take memory.
                    part[len(saved) :] = 0
            elif isinstance(saved, dict) and "bit_generator" in saved:  # Also if this buffer was made with no seed.
                generator = part if isinstance(part, np.random.Generator) else np.random.default_rng(0)
                generator.bit_generator.state = saved
                setattr(self, names.get(key, key), generator)
            elif saved is None and hasattr(part, "bit_generator"):  # The saved buffer had no seed.
                continue
            elif isinstance(part, torch.Tensor):
                restore(parts, {key: saved})
            else:
                setattr(self, names.get(key, key), _copy(saved))

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(upgrade_pickle(attributes, type(self)))

    def _rows_of_a_column(self) -> tuple[int, int]:
        """How many are in use, and how many there are. A buffer with no `capacity` has no columns."""
        return len(self), getattr(self, "capacity", -1)

    def _is_column(self, part: Any) -> bool:
        return isinstance(part, np.ndarray | CompressedArray) and part.shape[:1] == self._rows_of_a_column()[1:]

    def _spread(self, parts: dict[str, Any]) -> dict[str, Any]:
        """The parts, with an entry for each column in place of a dict of them."""
        spread: dict[str, Any] = {}
        for key, part in parts.items():
            if isinstance(part, dict) and part and all(map(self._is_column, part.values())):
                spread |= {f"{key}/{name}": column for name, column in part.items()}
            else:
                spread[key] = part
        return spread

    def _saved_names(self) -> dict[str, str]:
        """The attribute under each key."""
        names = [name for name, part in vars(self).items() if name not in self._not_saved and is_savable(part)]
        return {name[1:] if name[0] == "_" and name[1:] not in names else name: name for name in names}

    def _check_keys(self, state: dict[str, Any], parts: dict[str, Any]) -> None:
        lacking, unknown = sorted(parts.keys() - state.keys()), sorted(state.keys() - parts.keys(), key=str)
        settings = [name.removeprefix("_") for name in self._settings]
        # A user's subclass may have gained an attribute since the state was saved, or may add one only later.
        if SavedBuffer not in type(self).__bases__ and not set(lacking) & set(settings):
            for key in lacking:
                notice(f"warning: the saved buffer has no {key}, so that starts afresh")
        elif problems := [f"lacks {key!r}" for key in lacking] + [f"has an unknown key {key!r}" for key in unknown]:
            raise UserError(f"the saved buffer {' and '.join(problems)}")
        for key in settings:
            if state[key] != parts[key]:
                raise UserError(f"the saved buffer has {key} {state[key]}, and this one has {parts[key]}")
        for key in state.keys() & parts.keys():
            saved, part = state[key], parts[key]
            if isinstance(part, np.ndarray) and self._is_column(part):
                if saved.dtype != part.dtype or saved.shape[1:] != part.shape[1:] or len(saved) > len(part):
                    raise UserError(
                        f"the saved buffer's {key} are {saved.dtype} of shape {saved.shape}, "
                        f"and this one holds {part.dtype} of shape {part.shape}"
                    )
            elif isinstance(part, dict) and _has_stores(part) and saved.keys() != part.keys():
                raise UserError(f"the saved buffer has n_envs {len(saved)}, and this one has {len(part)}")


def _has_stores(part: Any) -> bool:
    return any(map(_has_stores, part.values())) if isinstance(part, dict) else hasattr(part, "load_state_dict")


def _copy(data: Any) -> Any:
    return data.detach().clone() if isinstance(data, torch.Tensor) else copy.deepcopy(data)
