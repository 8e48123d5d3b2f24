"""Making a robot's env, and taking its actions and cameras as their spaces declare them."""

from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from rl_utils import pixels, robots
from rl_utils.envs import Envs
from rl_utils.errors import UserError

UNIT = Box(-1, 1, (2,))
LARGEST = np.finfo(np.float32).max


class Showing(gym.Env):
    """Always gives one observation."""

    def __init__(self, space, observation=None, actions=UNIT):
        self.observation_space, self.observation, self.action_space = space, observation, actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation, {}


@pytest.mark.parametrize("wrapper", [robots.Inputs, pixels.UnitActions])
@pytest.mark.parametrize(
    ("actions", "cure"),
    [
        (Discrete(3), "ppo_compressed.py"),
        (Box(100, 200, (2,), np.uint8), "round each action with .*TransformAction, or use ppo_compressed.py"),
        (Box(0, np.inf, (2,)), "TransformAction, or use ppo_compressed.py"),
        (Box(-LARGEST, LARGEST, (2,)), "TransformAction, or use ppo_compressed.py"),
        (Box(np.float32([-1, -1e10]), np.float32([1, 0])), "TransformAction"),
        (Box(-65504, 65504, (2,), np.float16), "TransformAction"),
    ],
)
def test_actions_that_a_tanh_cannot_be_stretched_to_are_refused_with_a_cure(wrapper, actions, cure):
    with pytest.raises(UserError, match=cure):
        wrapper(Showing(UNIT, actions=actions))


def test_wide_but_real_bounds_are_taken():
    env = pixels.UnitActions(Showing(UNIT, actions=Box(0, 4e6, (2,), np.float64)))
    assert env.action(np.float32([-1, 0.5])).tolist() == [0, 3e6]


def first_observation(make_env):
    with closing(Envs(make_env, "Mine-v0", 1, 0)) as envs:
        return envs.observations


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("missing", [np.inf, -np.inf, np.nan])
def test_a_depth_pixel_may_have_no_reading_and_a_colour_or_a_state_may_not(missing):
    depth = np.full((32, 32), 1.5)
    depth[0] = missing
    space = Dict(depth=Box(0, 10, (32, 32)))
    np.testing.assert_equal(first_observation(lambda _: Showing(space, {"depth": depth}))["depth"][0], depth)
    taken = first_observation(lambda _: robots.Inputs(Showing(space, {"depth": depth})))["depth"]
    assert taken.squeeze()[:, 0].tolist() == [0] + [1.5] * 31
    for space, value in [(Box(0, 1, (32, 32)), depth), (UNIT, depth[0, :2])]:
        with pytest.raises(UserError, match=r"(?s)not finite.*nan_to_num"):
            first_observation(lambda _, space=space, value=value: Showing(space, value))


def test_a_float_image_from_0_to_1_keeps_its_values_and_one_to_255_must_be_uint8():
    image = np.random.default_rng(0).random((8, 8, 3), np.float32)
    taken, _ = robots.Inputs(Showing(Box(0, 1, image.shape), image)).reset()
    assert np.array_equal(taken["observation"][0], image.transpose(2, 0, 1))
    for dtype in (np.float32, np.int64):
        with pytest.raises(UserError, match="convert it to uint8"):
            robots.Inputs(Showing(Box(0, 255, image.shape, dtype)))


MODULE = """
import gymnasium as gym, numpy as np
made = []

class Blind(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))
    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}

    def __init__(self, size=0, render_mode=None):
        made.append((size, render_mode))

class Seeing(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 255, (8, 8), np.uint8), Blind.action_space

    def __init__(self, size=0):
        made.append((size, None))

gym.register("Blind-v0", Blind)
gym.register("BlindByFunction-v0", lambda **keywords: Blind(**keywords))
gym.register("SeeingByFunction-v0", lambda **keywords: Seeing(**keywords))
"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["Blind-v0", "Blind", "BlindByFunction-v0", "Seeing", "SeeingByFunction-v0"])
def test_a_users_env_is_made_once_with_its_keywords(name, monkeypatch):
    Path("envs_of_a_user.py").write_text(MODULE)
    monkeypatch.syspath_prepend(Path.cwd())
    pixels.make(f"envs_of_a_user:{name}", env_kwargs={"size": 5})
    robots.make(f"envs_of_a_user:{name}", env_kwargs={"size": 6})
    made = __import__("envs_of_a_user").made
    found, made[:] = list(made), []
    assert found == [(5, "rgb_array" if "Blind" in name else None), (6, None)]


@pytest.mark.parametrize("make", [robots.make, pixels.make])
@pytest.mark.parametrize("env_id", ["dm_control/cartpole-balance-v0", "metaworld/reach-v3"])
def test_a_built_in_task_refuses_keywords_by_name(make, env_id):
    with pytest.raises(UserError, match="takes no argument gravity"):
        make(env_id, env_kwargs={"gravity": 1})
