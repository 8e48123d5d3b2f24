"""Control from pixels: making an env that can give images, and the wrappers that prepare those."""

import importlib
import inspect
from typing import Any

import cv2
import gymnasium as gym
import numpy as np
from gymnasium.envs import registration

from rl_utils import dmc, robots
from rl_utils.envs import rendering
from rl_utils.errors import UserError, one_line
from rl_utils.observations import as_planes, flatten, is_colour, is_picture
from rl_utils.robots import require_continuous_actions

__all__ = ["ActionRepeat", "Pictures", "UnitActions", "has_images", "make", "require_continuous_actions"]


def has_images(space: gym.Space) -> bool:
    """Whether an observation is an image or holds one."""
    return any(map(is_picture, flatten(space).values()))


def make(env_id: str, render_mode: str | None = None, env_kwargs: dict[str, Any] | None = None) -> gym.Env:
    """`robots.make`, for an env whose observations hold images or that can render to arrays."""
    # Whether an env must be rendered shows only in its observation space, once it exists. A user's env is not made
    # twice, so it gets the render mode whenever it takes one.
    may_render = robots.is_built_in(env_id) or _may_render(env_id)
    try:
        env = robots.make(env_id, "rgb_array" if may_render else None, env_kwargs)
    except TypeError as error:  # A function that takes any keyword may pass it to a class that does not.
        if "unexpected keyword argument 'render_mode'" not in str(error):
            raise
        env, may_render = robots.make(env_id, None, env_kwargs), False
    can_render = may_render and "rgb_array" in env.metadata.get("render_modes", ())
    if not can_render and (render_mode == "human" or not has_images(env.observation_space)):
        env.close()
        raise UserError(
            f"{env_id} cannot be rendered: it takes no render mode rgb_array, or its metadata lists none, "
            f"and its observations are {env.observation_space}"
        )
    return gym.wrappers.HumanRendering(env) if render_mode == "human" else env


def _may_render(env_id: str) -> bool:
    """Whether the class or function that makes the env declares that it takes `render_mode="rgb_array"`."""
    creator = _creator(env_id)
    if not callable(creator):  # The id is unknown, and `robots.make` says so.
        return False
    parameters = inspect.signature(creator).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    metadata = getattr(creator, "metadata", None)
    if isinstance(metadata, dict) and metadata is not gym.Env.metadata:
        return "rgb_array" in metadata.get("render_modes", ()) and ("render_mode" in parameters or takes_any)
    return "render_mode" in parameters or takes_any


def _creator(env_id: str) -> Any:
    """For an id such as `Env-v0`, `Env`, `module:Env-v0` or `module:Class`."""
    module_name, _, name = env_id.rpartition(":")
    module = importlib.import_module(module_name) if module_name else None
    namespace, base_name, version = registration.parse_env_id(name)
    if version is None:
        version = registration.find_highest_version(namespace, base_name)
    spec = gym.registry.get(registration.get_env_id(namespace, base_name, version))
    if spec is None:
        return getattr(module, name, None)
    return registration.load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point


def _cameras(space: gym.Space) -> list[str]:
    """The names of the uint8 images in an observation. Depth is left out, and any other image is refused."""
    images = {name: part for name, part in flatten(space).items() if is_picture(part)}
    cameras = [name for name, part in images.items() if part.dtype == np.uint8 and len(part.shape) <= 3]
    others = [name for name in images if name not in cameras]
    # With no camera the env would be rendered, but that image is meant for people, and is not what the robot sees.
    if refused := [name for name in others if not cameras or _has_colours(images[name])]:
        found = ", ".join(f"{name} is {images[name]}" for name in refused)
        raise UserError(
            f"each camera must give one uint8 image, with values from 0 to 255, but {found}: leave out any frame "
            "stack and convert it with gym.wrappers.TransformObservation, or learn with rlpd_continuous_compressed"
        )
    return cameras


def _has_colours(image: gym.spaces.Box) -> bool:
    return is_colour(image) and len(as_planes(image.low)) >= 3


class UnitActions(gym.ActionWrapper, gym.utils.RecordConstructorArgs):
    """Takes actions from -1 to 1, and stretches them to the env's bounds."""

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        require_continuous_actions(env.action_space)
        self._bounds: Any = env.action_space
        self.action_space = gym.spaces.Box(-1, 1, self._bounds.shape, np.float32)

    def action(self, action: Any) -> np.ndarray:
        low, high = self._bounds.low, self._bounds.high
        stretched = (high + low) / 2 + (high - low) / 2 * action
        return stretched.clip(low, high).astype(self._bounds.dtype)  # Rounding must not cross a bound.


class ActionRepeat(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Takes each action `repeat` times, or until the episode ends, and sums the rewards."""

    def __init__(self, env: gym.Env, repeat: int) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, repeat=repeat)
        super().__init__(env)
        self._repeat = repeat
        self.metadata = env.metadata | {"render_fps": (env.metadata.get("render_fps") or 30) / repeat}

    def step(self, action: Any) -> Any:
        total = 0.0
        for _ in range(self._repeat):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


class Pictures(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Gives uint8 (channels, size, size): the observation if it is an image, and otherwise what the env renders.

    If the observation has cameras within a Dict or Tuple, their channels follow one another, in the order of the names.

    With `fast`, MuJoCo draws no shadows or reflections, which takes a CPU a fraction of the time.
    """

    def __init__(self, env: gym.Env, size: int, fast: bool = False) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, size=size, fast=fast)
        super().__init__(env)
        self._size, self._fast = size, fast
        self.keys = _cameras(env.observation_space)
        """The names of the parts of an observation that it reads."""
        self.renders = not self.keys
        """Whether it renders the env instead."""
        spaces = flatten(env.observation_space)
        channels = 3 if self.renders else sum(len(as_planes(spaces[key].low)) for key in self.keys)
        self.observation_space = gym.spaces.Box(0, 255, (channels, size, size), np.uint8)
        self._uses_mujoco = isinstance(env.unwrapped, dmc.ControlSuite) or env.has_wrapper_attr("mujoco_renderer")
        if fast and self._uses_mujoco:
            model = env.get_wrapper_attr("model")
            model.mat_reflectance[:] = 0
            model.vis.quality.shadowsize = 0
            model.vis.quality.offsamples = 0
            model.vis.quality.numslices, model.vis.quality.numstacks = 12, 6  # the facets of a round shape

    def observation(self, observation: Any) -> np.ndarray:
        if self.renders:
            return self._resized(self._draw())
        parts = flatten(observation)
        images = (as_planes(np.asarray(parts[key], np.uint8)).transpose(1, 2, 0) for key in self.keys)
        return np.concatenate([self._resized(image) for image in images])

    def _resized(self, image: np.ndarray) -> np.ndarray:
        if image.shape[:2] != (self._size, self._size):
            image = cv2.resize(image, (self._size, self._size), interpolation=cv2.INTER_AREA)
        return np.atleast_3d(image).transpose(2, 0, 1).copy()

    def _draw(self) -> np.ndarray:
        env = self.unwrapped
        try:
            if isinstance(env, dmc.ControlSuite):
                # Without smoothed edges, a thin pole could only move by whole pixels. Shrinking smooths them cheaply.
                return env.picture(2 * self._size if self._fast else self._size)
            image = rendering.render(env)
        except UserError:
            raise
        except Exception as error:  # OpenGL and pygame share no error type.
            if self._uses_mujoco:
                raise UserError(f"the env cannot render ({one_line(error)}): {rendering.MUJOCO_ADVICE}") from error
            if isinstance(error, gym.error.DependencyNotInstalled):
                advice = 'pip install "cleanrl-compressed[video]"' if "pygame" in str(error) else one_line(error)
                raise UserError(f"the env cannot render: {advice}") from error
            raise
        if image.dtype != np.uint8:  # Nothing declares the range of any other.
            raise UserError(f"the env's render() must give uint8, from 0 to 255, and gave {image.dtype}")
        return image
