"""Saving a buffer under keys that it names itself, and refusing a saved state that does not fit it."""

import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rl_utils.errors import UserError

__all__ = ["BufferState"]


@dataclass
class BufferState:
    """The parts of a buffer, each under the key that a checkpoint gives it. A buffer builds one to save or load."""

    settings: dict[str, Any] = field(default_factory=dict)
    """What the buffer was made with. A saved state with other values is refused."""
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    """Arrays that are written row by row from the top. Only the rows in use are saved."""
    objects: dict[str, Any] = field(default_factory=dict)
    """Stores with `state_dict` and `load_state_dict`, dicts with one store for each env, and NumPy generators."""
    values: dict[str, Any] = field(default_factory=dict)
    """Counters and small lists. `load` returns these, and the buffer assigns them."""

    def save(self, rows: int) -> dict[str, Any]:
        """The buffer as it is now. Later adds change nothing in the result."""
        state = copy.deepcopy(self.settings | self.values)
        for key, column in self.columns.items():
            state[key] = column[:rows].copy()
        for key, part in self.objects.items():
            if isinstance(part, np.random.Generator):
                state[key] = part.bit_generator.state
            elif isinstance(part, dict):
                state[key] = {env: store.state_dict() for env, store in part.items()}
            else:
                state[key] = part.state_dict()
        return state

    def load(self, state: dict[str, Any]) -> dict[str, Any]:
        """Restore the columns and objects in place, and return the saved `values`. A refusal changes nothing."""
        self._check(state)
        # Each store checks its own layout, so the stores go before anything that cannot refuse.
        for key, part in self.objects.items():
            if isinstance(part, dict):
                for env, store in part.items():
                    store.load_state_dict(state[key][env])
            elif not isinstance(part, np.random.Generator):
                part.load_state_dict(state[key])
        for key, part in self.objects.items():
            if isinstance(part, np.random.Generator):
                part.bit_generator.state = state[key]
        for key, column in self.columns.items():
            column[: len(state[key])] = state[key]
        return {key: copy.deepcopy(state[key]) for key in self.values}

    def _check(self, state: dict[str, Any]) -> None:
        keys = {*self.settings, *self.columns, *self.objects, *self.values}
        problems = [f"lacks {key!r}" for key in sorted(keys - state.keys())]
        problems += [f"has an unknown key {key!r}" for key in sorted(state.keys() - keys, key=str)]
        if problems:
            raise UserError(f"the saved buffer {' and '.join(problems)}")
        for key, value in self.settings.items():
            if state[key] != value:
                raise UserError(f"the saved buffer has {key.lstrip('_')} {state[key]}, and this one has {value}")
        for key, part in self.objects.items():
            if isinstance(part, dict) and state[key].keys() != part.keys():
                raise UserError(f"the saved buffer has n_envs {len(state[key])}, and this one has {len(part)}")
        for key, column in self.columns.items():
            saved = state[key]
            if saved.dtype != column.dtype or saved.shape[1:] != column.shape[1:] or len(saved) > len(column):
                raise UserError(
                    f"the saved buffer's {key.lstrip('_')} are {saved.dtype} of shape {saved.shape}, "
                    f"and this one holds {column.dtype} of shape {column.shape}"
                )
