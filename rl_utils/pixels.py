"""Control from pixels: making an env that can show itself, and the wrappers that turn it into pictures."""

from typing import Any

import cv2
import gymnasium as gym
import numpy as np

from rl_utils import dmc, metaworld
from rl_utils.envs import rendering
from rl_utils.errors import UserError, one_line
from rl_utils.observations import as_planes, flatten
from rl_utils.observations import is_picture as is_picture

__all__ = ["ActionRepeat", "Pictures", "UnitActions", "make"]

_MOST_CHANNELS = 4


def _cameras(space: gym.Space) -> list[str]:
    """The names of the uint8 pictures within a Dict or Tuple space, at any depth."""
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return []
    pictures = {name: part for name, part in flatten(space).items() if is_picture(part)}
    cameras = [name for name, part in pictures.items() if part.dtype == np.uint8 and len(part.shape) <= 3]
    if pictures and not cameras:  # What such an env renders is meant for people, and is not what the robot sees.
        raise UserError(
            f"the env's cameras ({', '.join(pictures)}) are not single uint8 pictures: "
            "convert them with gym.wrappers.TransformObservation, or learn with rlpd_continuous_compressed"
        )
    return cameras


def make(env_id: str, render_mode: str | None = None) -> gym.Env:
    """A dm_control task, or a Gymnasium env whose observations are pictures or that renders to arrays."""
    env: gym.Env
    if env_id.startswith(dmc.PREFIX):
        env = dmc.ControlSuite(env_id)
    elif env_id.startswith(metaworld.PREFIX):
        env = metaworld.MetaWorld(env_id)
    else:
        env = gym.make(env_id)  # An env that cannot render may not accept a render_mode at all.
        can_render = "rgb_array" in env.metadata.get("render_modes", ())
        needs_rendering = not (is_picture(env.observation_space) or _cameras(env.observation_space))
        if can_render and (needs_rendering or render_mode):
            env.close()
            env = gym.make(env_id, render_mode="rgb_array")
        elif needs_rendering or render_mode == "human":
            env.close()
            raise UserError(
                f"{env_id} cannot show itself: its metadata lists no render mode rgb_array, "
                f"and its observations are {env.observation_space}"
            )
    return gym.wrappers.HumanRendering(env) if render_mode == "human" else env


class UnitActions(gym.ActionWrapper):
    """Takes actions from -1 to 1, and stretches them to the env's bounds."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._bounds: Any = env.action_space
        self.action_space = gym.spaces.Box(-1, 1, self._bounds.shape, np.float32)

    def action(self, action: Any) -> np.ndarray:
        low, high = self._bounds.low, self._bounds.high
        stretched = (high + low) / 2 + (high - low) / 2 * action
        return stretched.clip(low, high).astype(self._bounds.dtype)  # Rounding must not cross a bound.


class ActionRepeat(gym.Wrapper):
    """Takes each action `repeat` times, or until the episode ends, and sums the rewards."""

    def __init__(self, env: gym.Env, repeat: int) -> None:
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


class Pictures(gym.ObservationWrapper):
    """Gives uint8 (channels, size, size): the observation if it is a picture, and otherwise what the env renders.

    If the observation has cameras within a Dict or Tuple, their channels follow one another, in the order of the names.

    With `fast`, MuJoCo draws no shadows or reflections, which takes a CPU a fraction of the time.
    """

    def __init__(self, env: gym.Env, size: int, fast: bool = False) -> None:
        super().__init__(env)
        self._size, self._fast = size, fast
        space: Any = env.observation_space
        self._cameras = _cameras(space)
        self._renders = not (is_picture(space) or self._cameras)
        self._channels_first = is_picture(space) and len(space.shape) == 3 and space.shape[2] > _MOST_CHANNELS
        if self._renders:
            channels = 3
        elif self._cameras:
            channels = sum(len(as_planes(flatten(space)[name].low)) for name in self._cameras)
        elif space.dtype != np.uint8 or len(space.shape) > 3:
            raise UserError(
                f"an observation must be one uint8 picture, with values from 0 to 255, and not {space}: "
                "leave out any frame stack, and convert the picture with gym.wrappers.TransformObservation"
            )
        else:
            channels = 1 if len(space.shape) == 2 else space.shape[0 if self._channels_first else 2]
        self.observation_space = gym.spaces.Box(0, 255, (channels, size, size), np.uint8)
        self._uses_mujoco = isinstance(env.unwrapped, dmc.ControlSuite) or env.has_wrapper_attr("mujoco_renderer")
        if fast and self._uses_mujoco:
            model = env.get_wrapper_attr("model")
            model.mat_reflectance[:] = 0
            model.vis.quality.shadowsize = 0
            model.vis.quality.offsamples = 0
            model.vis.quality.numslices, model.vis.quality.numstacks = 12, 6  # the facets of a round shape

    def observation(self, observation: Any) -> np.ndarray:
        if self._cameras:
            parts = flatten(observation)
            planes = (as_planes(np.asarray(parts[name], np.uint8)) for name in self._cameras)
            return np.concatenate([self._resized(each.transpose(1, 2, 0)) for each in planes])
        picture = self._draw() if self._renders else np.asarray(observation, np.uint8)
        return self._resized(picture.transpose(1, 2, 0) if self._channels_first else picture)

    def _resized(self, picture: np.ndarray) -> np.ndarray:
        if picture.shape[:2] != (self._size, self._size):
            picture = cv2.resize(picture, (self._size, self._size), interpolation=cv2.INTER_AREA)
        return np.atleast_3d(picture).transpose(2, 0, 1).copy()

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
