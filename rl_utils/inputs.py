"""Wrappers that give any env's observations and actions a form that a network can take. The spaces decide how."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import cv2
import gymnasium as gym
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from rl_utils.envs import rendering
from rl_utils.envs.guard import layers
from rl_utils.errors import UserError
from rl_utils.observations import as_planes, flatten, is_picture, shrink
from rl_utils.pixels import ActionRepeat

__all__ = [
    "ActionMasks",
    "FlatActions",
    "NamedInputs",
    "RenderedObservation",
    "SingleInput",
    "discrete_action_count",
    "image_shape",
    "pixel_range",
]

MASK = "action_mask"
_NO_BOUND = 1e10  # Many envs write "unbounded" as a huge number, such as float32's largest.
_NUMERIC_SPACES = (gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary)


# ---- Observations ----


class RenderedObservation(gym.ObservationWrapper):
    """Gives what the env renders, as uint8 (height, width, 3), in place of its observation."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        if env.render_mode != "rgb_array":
            raise UserError("--observe-render needs an env that has the render mode rgb_array")
        env.reset(seed=0)  # No space declares the size of a render, and only a reset env can draw.
        image = rendering.render(env)
        if image.dtype != np.uint8:  # Nothing declares the range of any other.
            raise UserError(f"the env's render() must give uint8, from 0 to 255, and gave {image.dtype}")
        self.observation_space = gym.spaces.Box(0, 255, image.shape, np.uint8)

    def observation(self, observation: Any) -> np.ndarray:
        return rendering.render(self.env)


class NamedInputs(gym.Wrapper, RecordConstructorArgs):
    """Gives a flat dict of the observation's parts, as `observations.flatten` names them.

    An image becomes (frames, channels, height, width), with its own values. Any other part becomes a float32 vector,
    in which a Discrete is one-hot. Both hold the last `frame_stack` steps.
    A part named `action_mask` is no input, and moves to `info`.
    """

    def __init__(
        self,
        env: gym.Env,
        image_size: int | None = None,
        grayscale: bool = False,
        frame_stack: int = 1,
        observation_keys: Sequence[str] = (),
    ) -> None:
        RecordConstructorArgs.__init__(
            self, image_size=image_size, grayscale=grayscale, frame_stack=frame_stack, observation_keys=observation_keys
        )
        gym.Wrapper.__init__(self, env)
        spaces = flatten(env.observation_space)
        if missing := [key for key in observation_keys if key not in spaces]:
            raise UserError(f"--observation-keys: the env has no {', '.join(missing)}, only {', '.join(spaces)}")
        self._has_mask = MASK in spaces
        self._spaces = {key: spaces[key] for key in sorted(observation_keys or spaces) if key != MASK}
        self.keys = [*self._spaces, *[MASK] * self._has_mask]
        """The parts of the env's observation that are read."""
        usable = [key for key, space in self._spaces.items() if isinstance(space, _NUMERIC_SPACES)]
        for key in self._spaces.keys() - set(usable):
            cure = f"give --observation-keys {' '.join(usable)}" if usable else "turn it into numbers with a wrapper"
            raise UserError(f"no script can learn from the observation's {key}, a {type(spaces[key]).__name__}: {cure}")
        self._images = {key for key, space in self._spaces.items() if is_picture(space)}
        if (image_size or grayscale) and not self._images:
            raise UserError(
                f"--image-size and --grayscale need an image, and the env gives {env.observation_space}: "
                "--observe-render learns from what it draws"
            )
        self._image_size, self._grayscale, self._frame_stack = image_size, grayscale, frame_stack
        self._history: deque[dict[str, np.ndarray]] = deque(maxlen=frame_stack)
        self.observation_space = gym.spaces.Dict({key: self._space_of(key) for key in self._spaces})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        self._history.clear()
        return self._observe(observation, info)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        inputs, info = self._observe(observation, info)
        return inputs, reward, terminated, truncated, info

    def _observe(self, observation: Any, info: dict[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        parts = flatten(observation)
        if self._has_mask:
            info = info | {MASK: parts[MASK]}
        latest = {key: self._one_step(key, parts[key]) for key in self._spaces}
        if self._frame_stack == 1:
            return latest, info
        # An episode's first observation fills the whole stack.
        self._history.extend([latest] * (1 if self._history else self._frame_stack))
        return {key: np.concatenate([step[key] for step in self._history]) for key in latest}, info

    def _one_step(self, key: str, part: Any) -> np.ndarray:
        space = self._spaces[key]
        if key in self._images:
            return self._image(np.asarray(part, space.dtype))[None]
        if isinstance(space, gym.spaces.Box):
            return np.array(part, np.float32).reshape(-1)
        return np.array(gym.spaces.flatten(space, part), np.float32)

    def _image(self, image: np.ndarray) -> np.ndarray:
        """(channels, height, width), in a dtype that torch can compute with."""
        is_square = image.ndim == 3 and image.shape[0] == image.shape[1]  # A grid may have more channels than rows.
        planes = image.transpose(2, 0, 1) if is_square else as_planes(image)
        if planes.dtype != np.uint8:
            planes = planes.astype({"b": np.uint8, "f": np.float32}.get(planes.dtype.kind, np.int32))
        if self._image_size:
            planes = np.array([shrink(plane[None], self._image_size)[0] for plane in planes])
        if self._grayscale and len(planes) != 1:
            if len(planes) != 3 or planes.dtype == np.int32:
                raise UserError(f"--grayscale needs RGB images, and the env's are {image.dtype} of shape {image.shape}")
            planes = cv2.cvtColor(cv2.merge(list(planes)), cv2.COLOR_RGB2GRAY)[None]
        return np.array(planes, order="C")

    def _space_of(self, key: str) -> gym.spaces.Box:
        space = self._spaces[key]
        if key not in self._images:
            return gym.spaces.Box(-np.inf, np.inf, (self._frame_stack * gym.spaces.flatdim(space),), np.float32)
        example = self._image(np.zeros(space.shape, space.dtype))
        low, high = pixel_range(space)
        if example.dtype == np.int32:
            low, high = max(low, -(2**31)), min(high, 2**31 - 1)
        return gym.spaces.Box(low, high, (self._frame_stack, *example.shape), example.dtype.type)


class SingleInput(gym.ObservationWrapper, RecordConstructorArgs):
    """Gives the only part of what `NamedInputs` gives, for a network that takes one array."""

    def __init__(self, env: gym.Env) -> None:
        RecordConstructorArgs.__init__(self)
        gym.ObservationWrapper.__init__(self, env)
        parts = flatten(env.observation_space)
        if len(parts) > 1:
            raise UserError(
                f"this script takes one array, and the env's observation has the parts {', '.join(parts)}: "
                "choose one with --observation-keys, or use ppo_compressed.py, which takes them all"
            )
        ((self._key, self.observation_space),) = parts.items()

    def observation(self, observation: Any) -> np.ndarray:
        return observation[self._key]


def pixel_range(space: Any) -> tuple[float, float]:
    """The values of black and of white, as an image's space declares them. A depth image may have no finite range."""
    low, high = float(space.low.min()), float(space.high.max())
    return -math.inf if low <= -_NO_BOUND else low, math.inf if high >= _NO_BOUND else high


def image_shape(envs: Any) -> tuple[int, int, int]:
    """(channels, height, width), with the frames of a stack as channels, for a network that needs one image."""
    space = envs.single_observation_space
    shape: tuple[int, ...] = space.shape or ()
    if len(shape) in (3, 4) and min(shape[-2:]) >= 8:
        return math.prod(shape[:-2]), shape[-2], shape[-1]
    if len(shape) == 1:
        cure = "a smaller array is a vector, so use dqn_atari_compressed.py or ppo_compressed.py, or --observe-render"
    else:
        cure = "use ppo_compressed.py, or end make_env with inputs.SingleInput(inputs.NamedInputs(env))"
    raise UserError(
        f"this script needs images of (frames, height, width) or (frames, channels, height, width), with sides of 8 "
        f"or more, and the env gives {shape or space}: {cure}"
    )


# ---- Actions ----


def discrete_action_count(action_space: gym.Space) -> int:
    """How many actions there are, for a script that picks one of them."""
    if not isinstance(action_space, gym.spaces.Discrete):
        problem = f"this script needs discrete actions, as one Discrete, and the env has {action_space}"
        raise UserError(f"{problem}: use ppo_compressed.py")
    return int(action_space.n)


def _option_counts(space: gym.Space) -> np.ndarray:
    """A discrete action is a row of choices. This is the number of options in each."""
    if isinstance(space, gym.spaces.Discrete):
        return np.array([space.n])
    if isinstance(space, gym.spaces.MultiDiscrete):
        return space.nvec.reshape(-1).astype(np.int64)
    if isinstance(space, gym.spaces.MultiBinary):
        return np.full(math.prod(space.shape), 2)
    raise UserError(
        f"no script can act in {space}: give the env a Discrete, MultiDiscrete, MultiBinary or Box action space, "
        "for instance with gym.wrappers.TransformAction"
    )


class ActionMasks(gym.Wrapper, RecordConstructorArgs):
    """Adds `info["action_mask"]` to a dict of inputs, as bools of (choices, options) that say what is allowed.

    With no mask in `info`, all is allowed. A choice with fewer options than the others is padded with False.
    The env's mask is in the form that its action space's `sample` takes, or flat, with one entry for each option of
    each choice. Continuous actions get no mask.
    """

    def __init__(self, env: gym.Env) -> None:
        RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)
        self.has_seen_a_mask = False
        self._repeats_actions = any(isinstance(layer, ActionRepeat) for layer in layers(env))
        self.options: np.ndarray | None = None
        """The mask that allows everything."""
        if not isinstance(env.action_space, gym.spaces.Box):
            counts = _option_counts(env.action_space)
            self.options = np.arange(counts.max()) < counts[:, None]
            mask_space = gym.spaces.Box(0, 1, self.options.shape, np.bool_)  # type: ignore[arg-type]
            self.observation_space = gym.spaces.Dict(flatten(env.observation_space) | {MASK: mask_space})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._with_mask(observation, info, must_act=True), info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        observation = self._with_mask(observation, info, must_act=not (terminated or truncated))
        return observation, reward, terminated, truncated, info

    def _with_mask(self, observation: Any, info: dict[str, Any], must_act: bool) -> dict[str, np.ndarray]:
        given = info.get(MASK)
        if self.options is None:
            if given is not None:
                raise UserError(f"the env gives an action_mask, which has no meaning for {self.action_space}")
            return observation
        if given is None or not must_act:
            return observation | {MASK: self.options}
        if self._repeats_actions:
            raise UserError("--frame-skip would repeat an action after the env's action_mask has forbidden it")
        self.has_seen_a_mask = True
        mask = np.zeros_like(self.options)
        mask[self.options] = self._flat(given, int(self.options.sum()))
        if not mask.any(axis=1).all():
            raise UserError(f"the env's action_mask allows no action, though the episode goes on: {given}")
        return observation | {MASK: mask}

    def _flat(self, given: Any, size: int) -> np.ndarray:
        flat = _joined(given)
        is_buttons = isinstance(self.action_space, gym.spaces.MultiBinary)
        # Gymnasium has one number for each button: 0 keeps it up, 1 keeps it down, and 2 leaves it free.
        if is_buttons and len(flat) == size // 2 and flat.dtype != bool:
            return np.stack((flat != 1, flat != 0), axis=1).reshape(-1)
        if len(flat) != size or not ((flat == 0) | (flat == 1)).all():
            raise UserError(f"an action_mask for {self.action_space} needs {size} zeros and ones, and is {given}")
        return flat != 0


def _joined(nested: Any) -> np.ndarray:
    if isinstance(nested, tuple | list):
        return np.concatenate([_joined(part) for part in nested])
    return np.asarray(nested).reshape(-1)


class FlatActions(gym.ActionWrapper, RecordConstructorArgs):
    """Takes a vector. Discrete actions of any kind become a MultiDiscrete that counts from 0.

    For a Box, -1 and 1 are stretched to the bounds of each number that has two. The result is clipped to the bounds,
    and rounded if the Box holds integers.
    """

    def __init__(self, env: gym.Env) -> None:
        RecordConstructorArgs.__init__(self)
        gym.ActionWrapper.__init__(self, env)
        space: Any = env.action_space
        self._env_space = space  # To ask for it at each step would go through every wrapper.
        if isinstance(space, gym.spaces.Box):
            self.low, self.high = (bound.astype(np.float64).reshape(-1) for bound in (space.low, space.high))
            is_bounded = (self.low > -_NO_BOUND) & (self.high < _NO_BOUND)
            low, high = np.where(is_bounded, self.low, -1), np.where(is_bounded, self.high, 1)
            self.rounds = np.dtype(space.dtype).kind != "f"
            self.middle = (high + low) / 2
            self.radius = (high - low) / 2 + 0.5 * self.rounds  # Each integer gets an equal share of the range.
            self.action_space = gym.spaces.Box(-np.inf, np.inf, self.low.shape, np.float32)
        else:
            self.action_space = gym.spaces.MultiDiscrete(_option_counts(space))
            self.start = np.reshape(getattr(space, "start", 0), -1)

    def action(self, action: Any) -> Any:
        space = self._env_space
        if isinstance(space, gym.spaces.Discrete):
            return int(action[0] + space.start)
        if isinstance(space, gym.spaces.Box):
            action = np.minimum(np.maximum(self.middle + self.radius * action, self.low), self.high)
            action = action.round() if self.rounds else action
        else:
            action = action + self.start
        return action.astype(space.dtype).reshape(space.shape)
