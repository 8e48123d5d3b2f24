"""Any env with continuous actions, as a robot's learner takes it: a flat dict of cameras and states."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rl_utils import dmc, metaworld
from rl_utils.envs import making
from rl_utils.errors import UserError
from rl_utils.observations import as_input, flatten, input_space, is_colour

__all__ = ["Inputs", "make", "require_continuous_actions"]

_NUMERIC_SPACES = (gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary)
_NO_BOUND = 1e10  # MuJoCo writes this for an action with no bound, and other envs write float32's maximum.


def is_built_in(env_id: str) -> bool:
    """Whether this is a task of dm_control or Meta-World, which Gymnasium's registry does not hold."""
    return env_id.startswith((dmc.PREFIX, metaworld.PREFIX))


def make(env_id: str, render_mode: str | None = None, env_kwargs: dict[str, Any] | None = None) -> gym.Env:
    """A task of Meta-World or dm_control, or any Gymnasium env, which is given the `env_kwargs`."""
    if not is_built_in(env_id):
        return making.make(env_id, render_mode, env_kwargs)
    if env_kwargs:
        raise UserError(f"--env-kwargs: {env_id} takes no argument {' or '.join(env_kwargs)}")
    env = dmc.ControlSuite(env_id) if env_id.startswith(dmc.PREFIX) else metaworld.MetaWorld(env_id)
    return gym.wrappers.HumanRendering(env) if render_mode == "human" else env


def require_continuous_actions(space: gym.Space) -> None:
    """Refuse, with the cure, any actions but real numbers between bounds that a policy's tanh can be stretched to."""
    problem = f"the env's actions must be continuous and bounded, and are {space}"
    if not isinstance(space, gym.spaces.Box):
        raise UserError(f"{problem}: ppo_compressed.py takes any actions")
    if space.dtype is None or space.dtype.kind != "f":
        raise UserError(
            f"{problem}: in make_env, declare a Box of floats and round each action with gym.wrappers.TransformAction, "
            "or use ppo_compressed.py"
        )
    largest = float(np.abs([space.low, space.high]).max(initial=0))
    if largest >= min(_NO_BOUND, float(np.finfo(space.dtype).max) / 2):
        raise UserError(
            f"{problem}: in make_env, declare the range that is of use with gym.wrappers.TransformAction, "
            "or use ppo_compressed.py, which needs no bounds"
        )


class Inputs(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Gives the parts of an observation by name, as `observations.flatten` names them. Actions become a vector.

    An image becomes (frames, channels, height, width): the last `frame_stack`, with no side over `image_size`.
    Its dtype and values stay, but a float pixel without a reading (infinity or NaN) becomes 0.
    Anything else becomes a float32 vector. With `observation_keys`, only those parts are kept.
    """

    def __init__(
        self, env: gym.Env, image_size: int | None = None, frame_stack: int = 1, observation_keys: Sequence[str] = ()
    ) -> None:
        gym.utils.RecordConstructorArgs.__init__(
            self, image_size=image_size, frame_stack=frame_stack, observation_keys=list(observation_keys)
        )
        super().__init__(env)
        require_continuous_actions(env.action_space)
        spaces = flatten(env.observation_space)
        if missing := [key for key in observation_keys if key not in spaces]:
            raise UserError(
                f"the env has no observation {', '.join(missing)}, only {', '.join(spaces)}: choose others with "
                "--observation-keys, or give a model's keys the env's names with --rename OLD=NEW"
            )
        self.keys = sorted(observation_keys or spaces)
        """The names of the parts that it reads."""
        for key in self.keys:
            _check_part(key, spaces[key])
        self._image_size = image_size
        self._history: deque[dict[str, np.ndarray]] = deque(maxlen=frame_stack)
        self._dtypes = {key: spaces[key].dtype for key in self.keys}
        examples = {key: as_input(np.zeros(spaces[key].shape, spaces[key].dtype), image_size) for key in self.keys}
        self.observation_space = gym.spaces.Dict({key: input_space(examples[key], frame_stack) for key in self.keys})
        bounds: Any = env.action_space
        self._bounds = bounds
        low, high = (bound.astype(np.float32).reshape(-1) for bound in (bounds.low, bounds.high))
        self.action_space = gym.spaces.Box(low, high, dtype=np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        self._history.clear()
        return self._observe(observation), info

    def step(self, action: Any) -> Any:
        observation, *outcome = self.env.step(self.action(action))
        return self._observe(observation), *outcome

    def action(self, action: Any) -> np.ndarray:
        """A vector in the shape and dtype of the env's own actions."""
        bounds = self._bounds
        action = np.reshape(action, bounds.shape).astype(bounds.dtype)
        return action.clip(bounds.low, bounds.high)  # Rounding may cross a bound.

    def _observe(self, observation: Any) -> dict[str, np.ndarray]:
        parts = flatten(observation)
        inputs = {key: self._input(np.array(parts[key], self._dtypes[key])) for key in self.keys}
        copies = 1 if self._history else self._history.maxlen or 1  # An episode's first frame fills the stack.
        self._history.extend([inputs] * copies)
        return {
            key: part if part.ndim == 1 else np.stack([earlier[key] for earlier in self._history])
            for key, part in inputs.items()
        }

    def _input(self, part: np.ndarray) -> np.ndarray:
        part = as_input(part, self._image_size)
        is_float_image = part.ndim > 1 and part.dtype.kind == "f"
        return np.nan_to_num(part, nan=0, posinf=0, neginf=0) if is_float_image else part


def _check_part(key: str, space: Any) -> None:
    if not isinstance(space, _NUMERIC_SPACES):
        raise UserError(f"the observation {key} is {space}: leave it out with --observation-keys")
    # Only uint8 is divided by 255. Other whole numbers would be taken for millimetres, and floats would stay as large.
    if isinstance(space, gym.spaces.Box) and is_colour(space) and space.high.max() == 255 and space.dtype != np.uint8:
        raise UserError(
            f"the image {key} runs from 0 to 255 as {space.dtype}: in make_env, "
            "convert it to uint8 with gym.wrappers.TransformObservation"
        )
