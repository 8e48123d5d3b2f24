"""Buffers as earlier releases saved and pickled them."""

import math
import warnings
from typing import Any

import numpy as np

from rl_utils._upgrade.stores import open_store
from rl_utils.codecs import as_user_error
from rl_utils.compressed_array import CompressedArray, find_frame_axes, load_together, save_together
from rl_utils.errors import UserError, notice
from rl_utils.rows import NumberQueue
from rl_utils.transitions import picture_layout

_RENAMED = {"frames": "clips", "priorities": "tree", "content": "rows"}  # Rainbow's and imitation's, up to version 2


def upgrade_state(state: dict[str, Any], parts: dict[str, Any]) -> dict[str, Any]:
    """A saved state of any release, as the buffer takes it today. `parts` are the buffer's own."""
    if "version" not in state:
        state = _upgrade_unnumbered(state, parts)
    if "held_out_rows" in parts and "gamma" not in parts:  # Behaviour cloning saved a discount that it never used.
        state = {key: value for key, value in state.items() if key != "gamma"}
    return _with_plain_vectors(state, parts)


def _with_plain_vectors(state: dict[str, Any], parts: dict[str, Any]) -> dict[str, Any]:
    """Up to release 0.4, DQN's buffer compressed vectors as images of one row. Today they are plain columns."""
    state = dict(state)
    for group in state.get("pictures", []):
        if not all(isinstance(parts.get(name), np.ndarray) for name in group["arrays"]):
            continue
        arrays: dict[str, CompressedArray] = {}
        with as_user_error(), warnings.catch_warnings(action="ignore"):  # The array warns of vectors.
            for name, layout in group["arrays"].items():
                arrays[name] = CompressedArray(**layout, share=next(iter(arrays.values()), None))
            load_together(arrays, [group])
        state |= {name: _as_vectors(array, parts[name].shape[1:]) for name, array in arrays.items()}
        state["pictures"] = [other for other in state["pictures"] if other is not group]
    return state


def _as_vectors(array: CompressedArray | np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Rows of another size keep their shape, for which the buffer then refuses them."""
    with warnings.catch_warnings(action="ignore"):  # The array warns when it is decoded whole.
        rows = np.array(array)
    return rows.reshape(len(rows), *shape) if math.prod(rows.shape[1:]) == math.prod(shape) else rows


def _upgrade_unnumbered(state: dict[str, Any], parts: dict[str, Any]) -> dict[str, Any]:
    """A state from a checkpoint of up to version 3, under the keys of version 4."""
    renamed = _RENAMED if "waiting" in state or "content" in state else {}
    state = {renamed.get(key, key.removeprefix("_")): value for key, value in state.items() if key != "waiting"}
    if "sequences" in state and "dropped" in parts:  # Recurrent SAC saved only the sequences that it held.
        state.setdefault("dropped", 0)
    if "held_out_rows" in parts and "rows" in state:  # Version 1 has only the generator and the checksums.
        state = {name: parts[name] for name in ("gamma", "holdout_fraction", "held_out_rows") if name in parts} | state
        state |= _upgrade_checksums(state["rows"], parts)
    if "keys" in state and "observations" in parts:
        own = parts["observations"]
        state = _upgrade_images(state, getattr(own, "codec", None), getattr(own, "frame_axes", None))
        state["pictures"] = save_together(
            {name: state.pop(name) for name in ("observations", "next_observations") if name in state}
        )
        del state["observation_shape"]
    return state


def _upgrade_checksums(saved: list[int], parts: dict[str, Any]) -> dict[str, Any]:
    """A part of the data had one quick checksum, and a file or a shard could count twice."""
    own = [part.fingerprint for part in parts["rows"].parts]
    if len(own) < len(saved) and set(own) <= set(saved) and len(set(saved) - set(own)) <= parts["rows"].repeats:
        notice("warning: this run began with some of its data counted twice, and goes on with it counted once")
        return {"rows": parts["rows"].state_dict(), "held_out_rows": parts["held_out_rows"]}
    return {"rows": [{"sample": checksum} for checksum in saved]}


def _upgrade_images(old: dict[str, Any], codec: str | None, frame_axes: Any, rows: int | None = None) -> dict[str, Any]:
    """The same attributes, with arrays in place of a frame store and its keys. The arrays have this many `rows`."""
    new = dict(old)
    store, keys = open_store(new.pop("clips")), new.pop("keys")
    shape, dtype, _ = picture_layout(store, None)
    is_rollout = "newest_keys" not in new
    used = new["steps"] if is_rollout else min(new["added"], new["capacity"])
    if used > len(keys):
        raise UserError("the saved buffer is damaged")
    # A row of `keys` is one step of all envs, or an observation and the next. In that order, frames are found again.
    shape_of_both = (rows or used, keys.shape[1], *shape)
    frame_axes = find_frame_axes(shape_of_both, frame_axes)  # Once they are named, no stored shape is refused.
    both = CompressedArray(shape_of_both, dtype, frame_axes=frame_axes, codec=codec or store.codec)
    in_time_order = np.arange(used) if is_rollout else np.arange(new["added"] - used, new["added"]) % new["capacity"]
    for start in range(0, used, 64):
        piece = in_time_order[start : start + 64]
        both[piece] = store.read(keys[piece]).reshape(len(piece), -1, *shape)
    new["observation_shape"] = store.shape
    if is_rollout:
        return new | {"observations": both}
    newest = new.pop("newest_keys")
    new["last_next_obs"] = [store.read(np.array(key)).tobytes() if store.is_open(key) else b"" for key in newest]
    return new | {"observations": both.lazy[:, 0].copy(), "next_observations": both.lazy[:, 1].copy()}


def upgrade_pickle(attributes: dict[str, Any], buffer_class: type) -> dict[str, Any]:
    """The attributes of a buffer that any release pickled, as its class has them today."""
    attributes = _upgrade_attributes(attributes)
    # What follows is for our own classes and their subclasses. A user's copy of an old script has not changed.
    modules = (base.__module__.partition(".") for base in buffer_class.__mro__)
    script = next((name for package, _, name in modules if package == "cleanrl_compressed"), None)
    if script is None:
        return attributes
    private, dropped = _PRIVATE_IN_0_4.get(script, "").split(), _DROPPED_SINCE_0_4.get(script, ())
    attributes = {
        name[1:] if name in private else name: value for name, value in attributes.items() if name not in dropped
    }
    shape = attributes.get("observation_shape")
    if "has_successor" in attributes and shape is not None and len(shape) < 2:
        for name in ("observations", "next_observations"):
            attributes[name] = _as_vectors(attributes[name], shape)
    return attributes


def _upgrade_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    attributes = dict(attributes)
    if "_clips" in attributes:
        attributes.pop("_waiting", None)  # Rainbow's
        public = {name.removeprefix("_") if name in _NOW_PUBLIC else name: value for name, value in attributes.items()}
        return _upgrade_images(public, None, None, rows=len(public["keys"]))
    if "held_out_rows" in attributes:  # imitation's
        attributes.pop("_parts", None)
    if isinstance(attributes.get("_firsts"), np.ndarray):  # DDPG's
        attributes["_firsts"] = NumberQueue(attributes["_firsts"])
    if "_sequences" in attributes:  # recurrent SAC's
        attributes.setdefault("_dropped", 0)
    return attributes


_NOW_PUBLIC = {
    *("_n_envs", "_n_step", "_gamma", "_gae_lambda", "_alpha", "_eps", "_rng", "_clips", "_keys", "_newest_keys"),
    *("_actions", "_rewards", "_terminated", "_has_successor", "_added", "_tree", "_max_priority"),
    *("_episode_starts", "_log_probs", "_steps", "_has_advantages"),
}
_PRIVATE_IN_0_4 = {
    "ddpg_continuous": "_n_envs _shape _rng _next_states _first_states _firsts _actions _rewards _terminated "
    "_newest_states",
    "rnnsac_pomdp": "_length _burn_in _features _rng _streams _sequences _dropped _states _recent_states "
    "_episode_steps _newest_obs _held",
    "il_offline": "_holdout_fraction _rng _rows _for_training",
    "cql_offline": "_gamma _holdout_fraction _rng _rows _whole",
}
_DROPPED_SINCE_0_4 = {"il_offline": ("_gamma", "_whole"), "cql_offline": ("_for_training",)}
