"""The 50 arm tasks of Meta-World (Yu et al., 2019), posed as a real robot meets them, and their scripted experts.

    metaworld/drawer-open-v3            one vector, which holds the positions of the hand, the objects and the goal
    metaworld/drawer-open-cameras-v3    two cameras of 128x128, and the hand position and gripper opening

The reward is 1 on success, which ends the episode, and otherwise 0.
`python -m rl_utils.metaworld` records demonstrations.
"""

import difflib
import warnings
from typing import Any

import gymnasium as gym
import numpy as np

from rl_utils.envs import rendering
from rl_utils.errors import UserError, import_extra, one_line

__all__ = ["MetaWorld"]

PREFIX = "metaworld/"
_CAMERAS = {"front": "corner2", "wrist": "gripperPOV"}  # our names, and Meta-World's
_CAMERA_SIZE, _VIDEO_SIZE = 128, 256
_EPISODE_STEPS = 200
_HAND = 4  # The state begins with the hand position and the gripper opening, which a real robot knows too.
_WELD = [0, 0, 0, 0, 0, 0, -1, 0, 0, 0, 5]  # how Meta-World ties the hand to the point that the actions move


def _simulator(task: str, size: int) -> Any:
    import mujoco
    from metaworld.env_dict import ALL_V3_ENVIRONMENTS

    class Simulator(ALL_V3_ENVIRONMENTS[task]):  # type: ignore[misc, valid-type]
        def reset_mocap_welds(self) -> None:
            """Meta-World's own assumes rows of 11 numbers, and those of MuJoCo 4 are longer."""
            self.model.eq_data[self.model.eq_type == mujoco.mjtEq.mjEQ_WELD, : len(_WELD)] = _WELD

    simulator = Simulator(render_mode="rgb_array")
    # Each reset places the objects anew, from `np_random`, and the state shows the goal.
    simulator._set_task_called = simulator.seeded_rand_vec = True
    simulator._freeze_rand_vec = simulator._partially_observable = False
    del simulator.sawyer_observation_space  # It is cached, with bounds that hide the goal.
    simulator.mujoco_renderer.width = simulator.mujoco_renderer.height = size
    # Without a GPU, shadows, reflections and smoothed edges make drawing over ten times as slow.
    simulator.model.mat_reflectance[:] = 0
    simulator.model.vis.quality.shadowsize = simulator.model.vis.quality.offsamples = 0
    simulator.model.vis.quality.numslices, simulator.model.vis.quality.numstacks = 12, 6
    return simulator


class MetaWorld(gym.Env):
    """One task. An episode is cut after 200 steps, and `info["success"]` says whether the task is done."""

    def __init__(self, env_id: str) -> None:
        import_extra("metaworld", "metaworld", env_id)
        from metaworld.policies import ENV_POLICY_MAP

        tasks = {PREFIX + task.replace("-v3", end): task for task in ENV_POLICY_MAP for end in ("-v3", "-cameras-v3")}
        if env_id not in tasks:
            close = " or ".join(difflib.get_close_matches(env_id, tasks, n=2, cutoff=0))
            raise UserError(f"--env-id {env_id!r} is no task of Meta-World (did you mean {close}?)")
        self._has_cameras = env_id.endswith("-cameras-v3")
        self._simulator = _simulator(tasks[env_id], _CAMERA_SIZE if self._has_cameras else _VIDEO_SIZE)
        self._expert = ENV_POLICY_MAP[tasks[env_id]]()  # type: ignore[abstract]
        self.render_mode = "rgb_array"
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": self._simulator.metadata["render_fps"]}
        self.action_space = gym.spaces.Box(-1, 1, (4,), np.float32)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self._simulator.observation_space.shape, np.float32)
        if self._has_cameras:
            cameras = {name: gym.spaces.Box(0, 255, (_CAMERA_SIZE, _CAMERA_SIZE, 3), np.uint8) for name in _CAMERAS}
            hand = gym.spaces.Box(-np.inf, np.inf, (_HAND,), np.float32)
            self.observation_space = gym.spaces.Dict({**cameras, "hand": hand})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        import mujoco

        super().reset(seed=seed)
        # A checkpoint restores `np_random`, so the simulator's own generator must follow from that one.
        self._simulator.np_random = np.random.default_rng(self.np_random.integers(2**32))
        self._simulator.reset()
        # Meta-World moves the objects last of all, so its first state would show where they were before.
        mujoco.mj_forward(self._simulator.model, self._simulator.data)
        self._simulator._get_obs()  # A state holds the one before it too.
        self._state, self._steps = self._simulator._get_obs(), 0
        return self._observe(), {"success": False}

    def step(self, action: Any) -> Any:
        self._state, _, _, _, info = self._simulator.step(action)
        self._steps += 1
        success = bool(info["success"])
        truncated = self._steps >= _EPISODE_STEPS and not success
        return self._observe(), float(success), success, truncated, {"success": success}

    def expert_action(self) -> np.ndarray:
        """What the task's scripted expert does now. It reads the whole state, also where the agent has only cameras."""
        with warnings.catch_warnings(action="ignore"):  # It warns that it asks for more than the arm can do.
            action = self._expert.get_action(self._state.copy())
        return action.clip(-1, 1).astype(np.float32)  # The simulator would clip it just so.

    def render(self) -> Any:
        return np.hstack([self._image(name) for name in _CAMERAS])

    def close(self) -> None:
        self._simulator.close()

    def _observe(self) -> Any:
        state = self._state.astype(np.float32)
        if not self._has_cameras:
            return state
        return {name: self._image(name) for name in _CAMERAS} | {"hand": state[:_HAND]}

    def _image(self, name: str) -> np.ndarray:
        self._simulator.mujoco_renderer.camera_id = self._simulator.model.camera(_CAMERAS[name]).id
        try:
            image = rendering.render(self._simulator)
        except UserError:
            raise
        except Exception as error:  # PyOpenGL, GLFW and MuJoCo share no error type.
            raise UserError(f"Meta-World cannot render ({one_line(error)}): {rendering.MUJOCO_ADVICE}") from error
        return image[::-1, ::-1].copy() if name == "front" else image  # That camera hangs upside down.
