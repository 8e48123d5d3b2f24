"""Dict and Tuple observations, and what each script says to an env that it cannot learn from."""

from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from helpers import SCRIPTS, drqv2, refusal, train

from rl_utils import checkpoint, dmc
from rl_utils.envs import Envs
from rl_utils.errors import UserError
from rl_utils.evaluation import Games

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("forks")]
CAMERA = Box(0, 255, (16, 16, 3), np.uint8)


class Arm(gym.Env):
    """Every part shows the steps taken. An episode has three, and the camera's array is reused."""

    observation_space = Dict(pixels=Dict(wrist=CAMERA), rest=Tuple([Box(0, 9, (2,)), Discrete(9)]))
    action_space = Box(-1, 1, (1,))
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, env_id=None, render_mode=None):
        self.render_mode, self.camera = render_mode, np.zeros(CAMERA.shape, np.uint8)

    def look(self):
        self.camera[:] = self.steps
        return {"rest": [[self.steps] * 2, self.steps], "pixels": {"wrist": self.camera}}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look(), {}

    def step(self, action):
        self.steps += 1
        return self.look(), 1.0, False, self.steps == 3, {}

    def render(self):
        return self.camera


def shown(obs):
    camera, (state, count) = obs["pixels"]["wrist"], obs["rest"]
    assert (camera.shape, state.shape, state.dtype, count.shape) == ((2, 16, 16, 3), (2, 2), np.float32, (2,))
    (steps,) = {*camera.ravel().tolist(), *state.ravel().tolist(), *count.tolist()}
    return steps


@pytest.mark.parametrize("asynchronous", [False, True])
def test_stepping_and_resuming_in_mid_episode(asynchronous, capsys):
    def play(envs, steps):
        pairs = [(envs.observations, envs.step(np.zeros((2, 1), np.float32))[0]) for _ in range(steps)]
        return [(shown(obs), shown(next_obs)) for obs, next_obs in pairs]

    with closing(Envs(Arm, "Arm-v0", 2, 0, asynchronous)) as envs:
        assert play(envs, 4) == [(0, 1), (1, 2), (2, 3), (0, 1)]
        checkpoint.save("saved.zip", envs.state_dict())
    with closing(Envs(Arm, "Arm-v0", 2, 0, asynchronous)) as envs:
        envs.load_state_dict(checkpoint.load("saved.zip"))
        assert play(envs, 3) == [(1, 2), (2, 3), (0, 1)] and "warning" not in capsys.readouterr().err


def test_evaluation_and_video():
    seen = []
    with Games(Arm, "Arm-v0", 4, capture_video=True, num_envs=2, video_path=Path("game.mp4")) as games:
        assert games.play(lambda obs: seen.append(obs) or np.zeros((2, 1), np.float32)) == [3] * 4
    assert list(map(shown, seen)) == [0, 1, 2] * 2 and Path("game.mp4").stat().st_size > 0


@pytest.mark.parametrize(
    ("obs", "cause"),
    [
        ({"pixels": {"wrist": CAMERA.low}}, r"keys \['pixels'\], but"),
        ({"pixels": {"wrist": CAMERA.low[1:]}, "rest": ([0, 0], 0)}, "under 'pixels' under 'wrist' an observation of"),
        ({"pixels": {"wrist": CAMERA.low}, "rest": ([0, 0],)}, "has 2 parts"),
    ],
)
def test_a_wrong_part_is_named(obs, cause, monkeypatch):
    monkeypatch.setattr(Arm, "look", lambda env: obs)
    with pytest.raises(UserError, match=cause):
        Envs(Arm, "Arm-v0", 1, 0)


class Sampled(gym.Env):
    metadata = Arm.metadata

    def __init__(self, space, actions, render_mode=None):
        self.observation_space, self.action_space = space, actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["il", "cql"])
@pytest.mark.parametrize(
    ("shape", "cure"),
    [
        ((4, 32, 32), "ResizeObservation"),
        ((64, 64, 3), "GrayscaleObservation"),
        ((4, 64, 64, 3), "GrayscaleObservation"),
        ((4, 3, 64, 64), "colours last"),
        ((64, 64), "FrameStackObservation"),
        ((5,), "AddRenderObservation"),
        (None, "pick one image"),
    ],
)
def test_an_offline_script_names_the_shape_and_the_cure(name, shape, cure, monkeypatch, capsys):
    space = Box(0, 255, shape, np.uint8) if shape else Arm.observation_space
    monkeypatch.setattr(SCRIPTS[name], "make_env", lambda env_id, **flags: Sampled(space, Discrete(6)))
    message = refusal(capsys, train, SCRIPTS[name])
    assert str(shape or "Dict(") in message and cure in message and not Path("run").exists()


@pytest.mark.parametrize("name", ["dqn", "rainbow", "ppo"])
@pytest.mark.parametrize("shape", [(64, 64, 3), (4, 64, 64, 3), (64, 64), None])
def test_an_edited_make_env_in_another_layout_is_told_of_the_wrappers(name, shape, monkeypatch, capsys):
    space = Box(0, 255, shape, np.uint8) if shape else Arm.observation_space
    monkeypatch.setattr(SCRIPTS[name], "make_env", lambda env_id, **flags: Sampled(space, Discrete(6)))
    message = refusal(capsys, train, SCRIPTS[name])
    assert str(shape or "Dict(") in message
    assert "inputs.SingleInput(inputs.NamedInputs(env))" in message


@pytest.mark.parametrize(
    ("space", "cause"),
    [
        (Tuple([Box(0, 9, (2,)), Box(0, 9, (48, 48))]), "one uint8 image.* but 1 is Box"),
        (Dict(rgb=CAMERA, wrist=Box(0, 1, CAMERA.shape)), "but wrist is Box"),
        (Box(0, 9, (48, 48)), "one uint8 image"),
    ],
)
def test_drqv2_never_draws_an_env_that_has_cameras(space, cause, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Own-v0", Sampled, kwargs={"space": space, "actions": Arm.action_space})
    monkeypatch.setitem(gym.registry, "Own-v0", spec)
    with pytest.raises(UserError, match=cause):
        drqv2.make_env("Own-v0")


@pytest.mark.slow
def test_lqr_ends_like_the_other_tasks_and_says_that_its_actions_have_no_bounds():
    try:
        env = dmc.ControlSuite("dm_control/lqr-lqr_2_1-v0")
    except UserError as error:
        pytest.skip(str(error))
    with env:
        for _ in range(2):
            env.reset(seed=1)
            assert [env.step(np.zeros(1))[2:4] for _ in range(1000)] == [(False, False)] * 999 + [(False, True)]
    with pytest.raises(UserError, match="bounded"):
        drqv2.make_env("dm_control/lqr-lqr_2_1-v0")
