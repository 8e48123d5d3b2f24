"""Running training's own wrappers without an env: they go around a stand-in, which shows what the caller has seen."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from rl_utils.envs import spaces
from rl_utils.envs.description import Description
from rl_utils.envs.guard import layers
from rl_utils.errors import UserError
from rl_utils.inputs import MASK
from rl_utils.observations import BARE_KEY, flatten


class _StandIn(gym.Env):
    def __init__(self, description: Description) -> None:
        self.observation_space = spaces.from_plain(description.observation_space)
        self.action_space = spaces.from_plain(description.action_space)
        self.observation: Any = None
        self.reward = 0.0
        self.info: dict[str, Any] = {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.observation, self.info

    def step(self, action: Any) -> Any:
        return self.observation, self.reward, False, False, self.info


class Preprocessing:
    """All that lies between the caller and the network."""

    def __init__(self, description: Description) -> None:
        self._base = _StandIn(description)
        self.env = description.rebuild(self._base)
        self.wrappers: list[Any] = list(layers(self.env))[:-1]  # from the outside in
        arguments = dict(description.wrappers)
        self.action_repeat = int(
            np.prod([each["repeat"] for name, each in description.wrappers if name == "ActionRepeat"])
        )
        parts = flatten(self._base.observation_space)
        # The innermost wrapper that picks parts of the observation decides which of them the caller must give.
        picked = [vars(wrapper)["keys"] for wrapper in self.wrappers if vars(wrapper).get("keys")]
        self.parts: dict[str, Any] = {key: parts[key] for key in picked[-1]} if picked else parts
        self._is_flattened = bool(picked) and list(parts) != [BARE_KEY]
        self.needs_reward = bool(arguments.get("AppendActionAndReward", {}).get("reward"))
        self.needs_mask = description.has_action_mask and MASK not in self.parts
        self.reset()

    def reset(self) -> None:
        self._calls = 0
        self._reward = 0.0  # since the network last acted
        self._action: Any = None  # as the outermost wrapper takes it

    def act(self, network: Callable[[Any], Any], observation: Any, reward: float | None, action_mask: Any) -> Any:
        """The env's action. While an action is repeated, the observations go unseen, as they did in training."""
        checked = self._checked(observation)
        if self.needs_reward and self._calls and reward is None:
            raise UserError("this model sees the previous reward: call policy(observation, reward=reward)")
        if self.needs_mask and action_mask is None:
            raise UserError('this model obeys a mask: call policy(observation, action_mask=info["action_mask"])')
        if action_mask is not None and not any("options" in vars(wrapper) for wrapper in self.wrappers):
            raise UserError("this model cannot obey an action_mask: train one with ppo_compressed.py")
        self._reward += reward or 0.0
        if self._calls % self.action_repeat == 0:
            self._base.observation, self._base.info = checked, {} if action_mask is None else {MASK: action_mask}
            self._base.reward, self._reward = self._reward / self.action_repeat, 0.0
            inputs = self.env.step(self._action)[0] if self._calls else self.env.reset()[0]
            self._action = network(inputs)
            if isinstance(self.env.action_space, gym.spaces.Discrete):  # Networks count from 0.
                self._action = int(self._action + self.env.action_space.start)
        self._calls += 1
        action = self._action
        for wrapper in self.wrappers:
            if hasattr(type(wrapper), "action"):
                action = wrapper.action(action)
        return np.array(action) if isinstance(action, np.ndarray) else action

    def _checked(self, observation: Any) -> Any:
        """A copy, since a camera's driver may reuse its array while a stack still holds it."""
        is_one_array = list(self.parts) == [BARE_KEY] and not isinstance(observation, Mapping)
        given = {BARE_KEY: observation} if is_one_array else flatten(observation)
        if missing := [key for key in self.parts if key not in given]:
            raise UserError(f"the observation lacks {', '.join(map(repr, missing))}: it has {', '.join(given)}")
        parts = {key: _checked_part(key, given[key], space) for key, space in self.parts.items()}
        return parts if self._is_flattened else _nested(self._base.observation_space, parts)


def _nested(space: Any, parts: dict[str, Any], prefix: str = "") -> Any:
    """Undo `flatten`."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _nested(part, parts, f"{prefix}{key}/") for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_nested(part, parts, f"{prefix}{number}/") for number, part in enumerate(space))
    return parts[prefix[:-1] or BARE_KEY]


def _checked_part(key: str, value: Any, space: Any) -> Any:
    if space.shape is None:
        return value
    has_dtype = hasattr(value, "dtype")  # A list or a Python number has none, and takes any that holds it.
    array = np.asarray(value.numpy(force=True) if hasattr(value, "detach") else value)
    if array.shape != space.shape:
        raise UserError(f"{spaces.name_of(key)} has shape {array.shape}, and the model was trained on {space.shape}")
    kind, dtype = array.dtype.kind, np.dtype(space.dtype)
    if dtype.kind == "f":  # Envs often give float64 where they declare float32. That changes no meaning.
        fits = kind == "f" or (not has_dtype and kind in "biu")
    elif isinstance(space, gym.spaces.Box) and has_dtype and array.ndim > 1:
        fits = array.dtype == dtype  # An image's dtype says what its values mean.
    else:
        fits = kind in "biu" and np.array_equal(array.astype(dtype), array)
    if not fits:
        raise UserError(f"{spaces.name_of(key)} has dtype {array.dtype}, and the model was trained on {dtype}")
    if not isinstance(space, gym.spaces.Box) and not space.contains(array.astype(dtype)):
        raise UserError(f"{spaces.name_of(key)} is {value}, which is not in {space}")
    if array.ndim < 2 and not np.isfinite(array).all():  # Only a depth image may lack readings.
        raise UserError(f"{spaces.name_of(key)} is not finite: {value}")
    return array.copy() if kind == "f" and array.ndim < 2 else array.astype(dtype)
