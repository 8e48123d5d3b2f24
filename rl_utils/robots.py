"""Any env with continuous actions, as a robot's learner takes it: a flat dict of cameras and states."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rl_utils import dmc, metaworld
from rl_utils.errors import UserError
from rl_utils.observations import as_input, flatten, input_space

__all__ = ["Inputs", "make"]

_NUMERIC_SPACES = (gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary)


def make(env_id: str, render_mode: str | None = None) -> gym.Env:
    """A task of Meta-World or dm_control, or any Gymnasium env."""
    env: gym.Env
    if env_id.startswith(metaworld.PREFIX):
        env = metaworld.MetaWorld(env_id)
    elif env_id.startswith(dmc.PREFIX):
        env = dmc.ControlSuite(env_id)
    else:  # An env that cannot render may not accept a render_mode at all.
        return gym.make(env_id, render_mode=render_mode) if render_mode else gym.make(env_id)
    return gym.wrappers.HumanRendering(env) if render_mode == "human" else env


class Inputs(gym.Wrapper):
    """Gives the parts of an observation by name, as `observations.flatten` names them. Actions become a vector.

    A picture becomes (frames, channels, height, width): the last `frame_stack`, with no side over `image_size`.
    Anything else becomes a float32 vector. With `observation_keys`, only those parts are kept.
    """

    def __init__(
        self, env: gym.Env, image_size: int | None = None, frame_stack: int = 1, observation_keys: Sequence[str] = ()
    ) -> None:
        super().__init__(env)
        actions, spaces = env.action_space, flatten(env.observation_space)
        if not (isinstance(actions, gym.spaces.Box) and actions.dtype.kind == "f" and actions.is_bounded()):
            raise UserError(f"the env's actions must be continuous and bounded, and are {actions}")
        if missing := [key for key in observation_keys if key not in spaces]:
            raise UserError(f"the env has no observation {', '.join(missing)}, only {', '.join(spaces)}")
        self._keys, self._image_size = sorted(observation_keys or spaces), image_size
        for key in self._keys:
            if not isinstance(spaces[key], _NUMERIC_SPACES):
                raise UserError(f"the observation {key} is {spaces[key]}: leave it out with --observation-keys")
        self._history: deque[dict[str, np.ndarray]] = deque(maxlen=frame_stack)
        self._bounds = actions
        examples = {key: as_input(np.zeros(spaces[key].shape, spaces[key].dtype), image_size) for key in self._keys}
        self._dtypes = {key: spaces[key].dtype for key in self._keys}
        self.observation_space = gym.spaces.Dict({key: input_space(examples[key], frame_stack) for key in self._keys})
        low, high = (bound.astype(np.float32).reshape(-1) for bound in (actions.low, actions.high))
        self.action_space = gym.spaces.Box(low, high, dtype=np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        self._history.clear()
        return self._observe(observation), info

    def step(self, action: Any) -> Any:
        bounds = self._bounds
        action = np.reshape(action, bounds.shape).astype(bounds.dtype)
        observation, *outcome = self.env.step(action.clip(bounds.low, bounds.high))  # Rounding may cross a bound.
        return self._observe(observation), *outcome

    def _observe(self, observation: Any) -> dict[str, np.ndarray]:
        parts = flatten(observation)
        inputs = {key: as_input(np.array(parts[key], self._dtypes[key]), self._image_size) for key in self._keys}
        self._history.extend([inputs] * (1 if self._history else self._history.maxlen or 1))
        return {
            key: part if part.ndim == 1 else np.stack([earlier[key] for earlier in self._history])
            for key, part in inputs.items()
        }
