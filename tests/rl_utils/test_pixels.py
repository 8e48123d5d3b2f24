"""The envs that give images: dm_control, those that render, and those whose observations are images."""

import gc

import gymnasium as gym
import numpy as np
import pytest
from helpers import Dot, drqv2, interrupted_at, python, refusal, small, train, weights

from rl_utils import dmc, pixels
from rl_utils.envs.guard import build_env
from rl_utils.errors import UserError

BALANCE = "dm_control/cartpole-balance-v0"


class Camera(gym.Env):
    """Takes no render_mode. Its reward is the action, and its third step terminates."""

    action_space = gym.spaces.Box(np.float32([0, -3]), np.float32([1, 5]))

    def __init__(self, shape=(16, 24, 3), dtype=np.uint8):
        self.observation_space = gym.spaces.Box(0, 255, shape, dtype)
        self.image = np.random.default_rng(0).integers(256, size=shape).astype(dtype)

    def reset(self, *, seed=None, options=None):
        self.actions = []
        return self.image, {}

    def step(self, action):
        self.actions.append(action.tolist())
        return self.image, action[1], len(self.actions) == 3, False, {}


@pytest.fixture
def camera(monkeypatch):
    def register(**options):
        spec = gym.envs.registration.EnvSpec("Camera-v0", Camera, kwargs=options, disable_env_checker=True)
        monkeypatch.setitem(gym.registry, spec.id, spec)
        return spec.id

    return register


def test_actions_are_stretched_and_repeated_until_the_episode_ends(camera):
    env = drqv2.make_env(camera())
    env.reset()
    assert env.step(np.float32([-1, 1]))[1:4] == (10, False, False)
    assert env.step(np.float32([0.5, 0]))[1:4] == (1, True, False)
    assert env.unwrapped.actions == [[0, 5], [0, 5], [0.75, 1]]


@pytest.mark.parametrize(("shape", "axis"), [((16, 16, 3), 2), ((3, 16, 16), 0), ((16, 16, 1), 2), ((16, 16), None)])
def test_an_image_is_taken_in_any_layout(shape, axis, camera):
    env = pixels.Pictures(pixels.make(camera(shape=shape)), 16)
    expected = env.unwrapped.image[None] if axis is None else np.moveaxis(env.unwrapped.image, axis, 0)
    assert np.array_equal(env.reset()[0], expected) and env.observation_space.shape == expected.shape
    halved = pixels.Pictures(env.unwrapped, 8).reset()[0]
    assert np.abs(halved - expected.reshape(-1, 8, 2, 8, 2).mean(axis=(2, 4))).max() <= 0.5


def test_what_is_no_image_and_cannot_render_is_refused(camera):
    with pytest.raises(UserError, match="no render mode rgb_array"):
        drqv2.make_env(camera(shape=(5,), dtype=np.float32))
    with pytest.raises(UserError, match="one uint8 image"):
        drqv2.make_env(camera(dtype=np.float32))


def test_a_rendered_image_shows_the_state_after_the_step():
    env = drqv2.make_env("Dot-v0", image_size=32)
    first, _ = env.reset(seed=0)
    assert isinstance(env.unwrapped, Dot) and first.shape == (3, 3, 32, 32) and np.array_equal(first[0], first[2])
    for _ in range(5):
        assert np.array_equal(env.step(np.zeros(1))[0][-1], env.unwrapped.render().transpose(2, 0, 1))


def check_envs_do_not_share_images(env_id):
    def images(env, between=lambda: None):
        seen = [env.reset(seed=1)[0]]
        for _ in range(3):
            between()
            seen.append(env.step(np.ones(env.action_space.shape, np.float32))[0])
        return np.array(seen)

    def make():
        return build_env(drqv2.make_env, env_id, image_size=32, fast_rendering=True, action_repeat=4)

    def another_env_comes_and_goes():
        with make() as other:
            other.reset(seed=2)
        env.unwrapped.render()
        del other
        gc.collect()

    with make() as env:
        alone = images(env)
        assert alone.std() > 10 and not np.array_equal(alone[0], alone[-1])
        assert np.array_equal(images(env, another_env_comes_and_goes), alone)


@pytest.mark.rendering
@pytest.mark.slow
@pytest.mark.parametrize("env_id", [BALANCE, "Pusher-v5"])
def test_envs_do_not_spoil_each_others_images(env_id):
    path = f"import sys; sys.path.insert(0, {__file__.rpartition('/')[0]!r})"
    python("-c", f"{path}; import test_pixels; test_pixels.check_envs_do_not_share_images({env_id!r})")


@pytest.mark.rendering
@pytest.mark.slow
def test_a_dm_control_episode_is_a_thousand_frames_and_ends_as_a_truncation():
    with drqv2.make_env(BALANCE, action_repeat=250, image_size=24, fast_rendering=True) as env:
        env.reset(seed=0)
        steps = [env.step(np.zeros(1, np.float32)) for _ in range(4)]
    assert [step[2:4] for step in steps] == [(False, False)] * 3 + [(False, True)]
    assert 100 < steps[0][1] <= 250 and steps[-1][4]["episode"]["r"] == sum(step[1] for step in steps)


@pytest.mark.slow
def test_dm_control_resumes_exactly_in_a_later_episode_and_in_workers():
    flags = "--env-id", "dm_control/reacher-easy-v0", "--action-repeat", 100, "--num-envs", 2, "--fast-rendering"
    flags += "--total-timesteps", 36
    with interrupted_at(26):
        train(drqv2, *flags)
    assert weights(train(drqv2, *flags, "--async-envs")).equal(weights(train(drqv2, *flags, run_dir="whole")))


@pytest.mark.rendering
@pytest.mark.slow
def test_a_kept_camera_draws_what_dm_control_does_and_leaves_earlier_images_alone():
    with dmc.ControlSuite("dm_control/reacher-easy-v0") as env:
        ours, theirs = [], []
        for seed in range(3):  # Each episode moves the target, which is a part of the model.
            env.reset(seed=seed)
            ours.append(env.picture(32))
            theirs.append(env._env.physics.render(32, 32, 0))
    assert np.array_equal(ours, theirs) and not np.array_equal(ours[0], ours[1])


def test_a_mistyped_task_is_told_the_nearest(capsys):
    assert BALANCE in refusal(capsys, train, drqv2, "--env-id", "dm_control/cartpole_balance")


@pytest.mark.slow
@pytest.mark.parametrize("env_id", [BALANCE, "Pusher-v5"])
def test_without_a_renderer_one_line_says_what_to_install(env_id):
    flags = *small(drqv2), "--env-id", env_id
    said = python("-m", drqv2.__name__, *flags, env={"MUJOCO_GL": "disable"}, check=False).stderr
    assert said.count("\n") == 1 and "apt install libegl1" in said
