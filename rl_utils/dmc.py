"""The DeepMind Control Suite (Tassa et al., 2018) as Gymnasium envs, under ids such as dm_control/walker-walk-v0."""

import difflib
from typing import Any

import gymnasium as gym
import numpy as np

from rl_utils.envs import rendering
from rl_utils.errors import UserError, import_extra, one_line

__all__ = ["ControlSuite"]

PREFIX = "dm_control/"
_VIDEO_SIZE = 256
_EPISODE_STEPS = 1000  # Every task but lqr's has this limit of its own.
_NO_BOUND = 1e10  # how MuJoCo writes that an action has none


def _import_suite(env_id: str) -> Any:
    import_extra("dm_control", "dmc", env_id)
    with rendering.mujoco_backend(for_dm_control=True):  # It chooses its backend once, when it is imported.
        try:
            from dm_control import suite
        except Exception as error:  # PyOpenGL, GLFW and MuJoCo share no error type.
            raise UserError(f"{env_id} cannot render ({one_line(error)}): {rendering.MUJOCO_ADVICE}") from error
    return suite


class ControlSuite(gym.Env):
    """One task. An observation is its state as one vector, and `picture` gives what its camera sees.

    An episode of 1,000 steps ends as a truncation.
    """

    def __init__(self, env_id: str) -> None:
        suite = _import_suite(env_id)
        tasks = {f"{PREFIX}{domain}-{task}-v0": (domain, task) for domain, task in suite.ALL_TASKS}
        if env_id not in tasks:
            close = " or ".join(difflib.get_close_matches(env_id, tasks, n=2, cutoff=0))
            raise UserError(f"--env-id {env_id!r} is no task of dm_control (did you mean {close}?)")
        domain, task = tasks[env_id]
        # A few tasks build their model at random. Every copy of one must get the same, whatever the seed.
        self._env = suite.load(domain, task, task_kwargs={"random": 0}, environment_kwargs={"flat_observation": True})
        self._camera_id = 2 if domain == "quadruped" else 0  # as in DrQ-v2
        self._cameras: dict[int, Any] = {}  # by the size of their images
        self.model = self._env.physics.model.ptr
        self.render_mode = "rgb_array"
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": round(1 / self._env.control_timestep())}
        actions, states = self._env.action_spec(), self._env.observation_spec()["observations"]
        low, high = (np.full(actions.shape, bound, np.float32) for bound in (actions.minimum, actions.maximum))
        low[low <= -_NO_BOUND], high[high >= _NO_BOUND] = -np.inf, np.inf
        self.action_space = gym.spaces.Box(low, high)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, states.shape, np.float64)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        # A checkpoint restores `np_random`, so the task's own generator must follow from that one.
        self._env.task.random.seed(self.np_random.integers(2**32))
        self._steps = 0
        return self._env.reset().observation["observations"], {}

    def step(self, action: Any) -> Any:
        step = self._env.step(action)
        terminated = bool(step.last() and step.discount == 0)  # At a time limit the discount stays 1.
        self._steps += 1
        truncated = (step.last() or self._steps >= _EPISODE_STEPS) and not terminated
        return step.observation["observations"], float(step.reward), terminated, truncated, {}

    def picture(self, size: int) -> np.ndarray:
        """uint8 (size, size, 3)"""
        if size not in self._cameras:  # `physics.render` makes a camera each time, which takes longer than drawing.
            from dm_control.mujoco import Camera

            # MuJoCo makes its buffer at the first image, and refuses any larger image afterwards.
            limits = self.model.vis.global_
            limits.offwidth = limits.offheight = max(size, _VIDEO_SIZE)
            self._cameras[size] = Camera(self._env.physics, size, size, self._camera_id)
        return self._cameras[size].render().copy()  # The camera draws the next image into the same array.

    def render(self) -> Any:
        return self.picture(_VIDEO_SIZE)

    def close(self) -> None:
        self._env.physics.free()
