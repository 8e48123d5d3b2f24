"""Buffers as earlier releases saved and pickled them, and the way in which released scripts save theirs."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rl_utils._files.snapshots import restore_buffer, snapshot_buffer
from rl_utils.errors import notice
from rl_utils.rows import NumberQueue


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
        return snapshot_buffer(self._parts() | {key: column[:rows] for key, column in self.columns.items()}, (), rows)

    def load(self, state: dict[str, Any]) -> dict[str, Any]:
        """Restore the columns and objects in place, and return the saved `values`. A refusal changes nothing."""
        parts = self._parts() | dict.fromkeys(self.values)
        restore_buffer(parts, self.columns, self.settings, state)
        return {key: parts[key] for key in self.values}

    def _parts(self) -> dict[str, Any]:
        return self.settings | self.values | self.columns | self.objects


def upgrade_state(state: dict[str, Any], parts: dict[str, Any]) -> dict[str, Any]:
    """A state from a checkpoint of version 1 or 2, under today's keys. `parts` are the buffer's own."""
    if {"waiting", "priorities"} <= state.keys():  # Rainbow's
        renamed = {"capacity": "capacity", "frames": "_clips", "priorities": "_tree"}
        return {renamed.get(key, f"_{key}"): value for key, value in state.items() if key != "waiting"}
    if "_sequences" in state and "_dropped" in parts:  # Recurrent SAC saved only the sequences that it held.
        return {"_dropped": 0} | state
    if {"rng", "content"} <= state.keys():  # Imitation's. Version 1 has only these two, and may list a file twice.
        names = {"_gamma": "gamma", "_holdout_fraction": "holdout_fraction", "held_out_rows": "held_out_rows"}
        renamed = {new: state.get(old, parts[new]) for new, old in names.items()}
        state = renamed | {"_rng": state["rng"], "_rows": state["content"]}
    if "held_out_rows" in state and all(isinstance(checksum, int) for checksum in state["_rows"]):
        return state | _upgrade_checksums(state["_rows"], parts)
    return state


def _upgrade_checksums(saved: list[int], parts: dict[str, Any]) -> dict[str, Any]:
    """Up to version 3 a part of the data had one quick checksum, and shards counted beside their converted copy."""
    own = [part.fingerprint for part in parts["_rows"].parts]
    if len(own) < len(saved) and set(own) <= set(saved) and len(set(saved) - set(own)) <= parts["_rows"].repeats:
        notice("warning: this run began with some of its data counted twice, and goes on with it counted once")
        return {"_rows": parts["_rows"].state_dict(), "held_out_rows": parts["held_out_rows"]}
    return {"_rows": [{"sample": checksum} for checksum in saved]}


def tolerate_a_subclass(state: dict[str, Any], parts: dict[str, Any], settings: tuple[str, ...]) -> None:
    """Earlier releases saved no attribute that a user's subclass added, so its checkpoints may lack some.

    Those are named and left as they are. An attribute that the subclass makes only later is simply restored.
    """
    for name in sorted(parts.keys() - state.keys() - set(settings)):
        notice(f"warning: the saved buffer has no {name}, so that starts afresh")
        del parts[name]
    parts.update(dict.fromkeys(state.keys() - parts.keys()))


def upgrade_pickle(attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a buffer that an earlier release pickled, as its class has them today."""
    attributes = dict(attributes)
    if "_tree" in attributes:  # Rainbow's
        attributes.pop("_waiting", None)
    if "held_out_rows" in attributes:  # imitation's
        attributes.pop("_parts", None)
    if isinstance(attributes.get("_firsts"), np.ndarray):  # DDPG's
        attributes["_firsts"] = NumberQueue(attributes["_firsts"])
    if "_sequences" in attributes:  # recurrent SAC's
        attributes.setdefault("_dropped", 0)
    return attributes
