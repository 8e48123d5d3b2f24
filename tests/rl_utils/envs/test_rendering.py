"""What one env draws depends on no other env, on no display, and on no setting of ours."""

import gc
import os
import weakref
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
import torch
from helpers import Dot, drqv2, python

from rl_utils.envs import Envs, _egl, rendering
from rl_utils.errors import UserError
from rl_utils.evaluation import Games, videos


def with_our_wrappers(env_id, render_mode=None):
    return drqv2.make_env(env_id, render_mode, image_size=32, fast_rendering=True)


class DrawsItself(gym.ObservationWrapper):
    def __init__(self, env_id, render_mode=None):
        size = {"width": 32, "height": 32} if env_id.endswith("v5") else {}
        super().__init__(gym.make(env_id, render_mode="rgb_array", disable_env_checker=True, **size))
        self.observation_space = gym.spaces.Box(0, 255, (32, 32, 3) if size else (500, 500, 3), np.uint8)

    def observation(self, _):
        if "Pendulum-v1" in self.spec.id and self.unwrapped.screen:
            import pygame

            pygame.event.pump()  # This fails after `pygame.quit()`.
        return self.render()


@pytest.mark.rendering
@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_env", "env_id"),
    [(with_our_wrappers, "InvertedPendulum-v5"), (DrawsItself, "InvertedPendulum-v5"), (DrawsItself, "Pendulum-v1")],
)
def test_an_evaluation_leaves_the_training_envs_images_alone(make_env, env_id):
    def evaluate():
        with Games(make_env, env_id, 1, max_steps=2, capture_video=True) as games:
            games.play(lambda obs: np.ones((1, 1), np.float32))

    def images(between):
        with closing(Envs(make_env, env_id, 2, seed=0)) as envs:
            between()
            return envs.step(np.ones((2, 1), np.float32))[0]

    expected = images(lambda: None)
    assert expected.std() > 10
    assert np.array_equal(images(evaluate), expected)


def test_an_evaluations_simulations_are_freed_without_a_garbage_collection():
    renderers = []

    def make_env(env_id, render_mode=None):
        env = gym.make(env_id)
        renderers.append(weakref.ref(env.unwrapped.mujoco_renderer))  # It holds MuJoCo's model and data.
        return env

    gc.disable()
    try:
        with Games(make_env, "InvertedPendulum-v5", 2, max_steps=2) as games:
            games.play(lambda obs: np.ones((2, 1), np.float32))
        del games
        assert [renderer() for renderer in renderers] == [None, None]
    finally:
        gc.enable()


WITH_WORKERS = """
import multiprocessing, sys, numpy as np
from cleanrl_compressed import rlpd_continuous_compressed as rlpd, drqv2_continuous_compressed as drqv2
from rl_utils.evaluation import Games
from rl_utils.hardware import machine

machine.usable_cores = lambda: 2
env_id = sys.argv[1]
make_env = drqv2.env_maker(drqv2.Args(preset="cpu")) if "dm_control" in env_id else rlpd.make_env
with make_env(env_id) as env:
    before = env.reset(seed=0)[0]
    with Games(make_env, env_id, 2, max_steps=2) as games:
        games.play(lambda obs: np.zeros((2, *env.action_space.shape), np.float32))
        (worker,) = multiprocessing.active_children()
    np.testing.assert_equal(env.reset(seed=0)[0], before)
print(type(worker).__name__)
"""


@pytest.mark.rendering
@pytest.mark.slow
@pytest.mark.parametrize("env_id", ["dm_control/cartpole-balance-v0", "metaworld/reach-cameras-v3"])
def test_a_process_that_has_rendered_is_not_forked(env_id):
    assert python("-c", WITH_WORKERS, env_id).stdout.split() == ["SpawnProcess"]


def test_no_variable_is_set_for_an_env_that_draws_without_mujoco(monkeypatch):
    seen, draw = [], Dot.render
    monkeypatch.setattr(Dot, "render", lambda env: seen.append(dict(os.environ)) or draw(env))
    with rendering.on_gpu_of(torch.device("cuda:1")):
        drqv2.make_env("Dot-v0").reset(seed=0)
    assert seen[-1] == dict(os.environ)


@pytest.mark.slow
def test_gymnasiums_own_envs_do_not_look_for_a_display_that_is_not_there():
    program = (
        "import gymnasium as gym; from rl_utils.envs import rendering\n"
        "env = gym.make('CartPole-v1', render_mode='rgb_array'); env.reset(); print(rendering.render(env).std())"
    )
    done = python("-c", program, env={"XDG_RUNTIME_DIR": ""})
    assert float(done.stdout.split()[-1]) > 10
    assert "XDG_RUNTIME_DIR" not in done.stderr


@pytest.mark.parametrize(
    ("gpu", "visible", "cuda_ids", "among_egls", "among_visible"),
    [
        (0, "3", [None], None, None),  # only Mesa
        (1, "", [1, 0, None], 0, 1),
        (0, "1,0", [0, 1, None], 1, 0),
        (1, "3,2", [0, 1, 2, 3], 2, 1),
        (0, "3", [None, None, None, 0], 3, 0),  # a driver that numbers only the visible GPUs
        (0, "GPU-5f", [None, 0], 1, 0),
    ],
)
def test_egl_draws_on_the_runs_gpu_if_it_can(gpu, visible, cuda_ids, among_egls, among_visible, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setenv("MUJOCO_GL", "egl")
    monkeypatch.setattr(_egl, "_cuda_ids", lambda: cuda_ids)
    for for_dm_control, is_new, number in [
        (True, True, among_egls),
        (False, False, among_egls),
        (False, True, among_visible),
    ]:
        monkeypatch.setattr(rendering, "_mujoco_knows_cuda", lambda is_new=is_new: is_new)
        with rendering.on_gpu_of(torch.device("cuda", gpu)), rendering.mujoco_backend(for_dm_control):
            assert os.environ.get("MUJOCO_EGL_DEVICE_ID") == (None if number is None else str(number))
    assert "MUJOCO_EGL_DEVICE_ID" not in os.environ


@pytest.mark.rendering
@pytest.mark.slow
def test_a_gpu_that_egl_does_not_have_stops_no_rendering():
    program = (
        "import torch; from rl_utils import dmc; from rl_utils.envs import rendering\n"
        "with rendering.on_gpu_of(torch.device('cuda:0')), dmc.ControlSuite('dm_control/cartpole-balance-v0') as env:\n"
        "    env.reset(seed=0); print(env.picture(16).std())"
    )
    assert float(python("-c", program, env={"CUDA_VISIBLE_DEVICES": "63"}).stdout) > 10


GRAY = np.repeat(np.uint8([[200, 50]]), 24, axis=1).repeat(32, axis=0)
RGB = np.dstack([GRAY, 255 - GRAY, GRAY // 2])
FRAMES = {
    "RGBA": (np.dstack([RGB, np.full_like(GRAY, 255)]), RGB),
    "gray": (GRAY, GRAY[..., None]),
    "one channel": (GRAY[..., None], GRAY[..., None]),
    "floats to 1": (RGB / 255, RGB),
    "floats to 255": (RGB.astype(np.float32), RGB),
    "a tensor with a batch axis and channels first": (torch.tensor(RGB).permute(2, 0, 1)[None], RGB),
}


class Canvas(gym.Env):
    def __init__(self, *frames):
        self.frames = iter(frames)

    def render(self):
        return next(self.frames)


def record(*frames):
    env = Canvas(*frames)
    with closing(videos.Recorder(Path("video.mp4"))) as recorder:
        for _ in frames:
            recorder.add_frame(env)


@pytest.mark.parametrize("kind", FRAMES)
def test_a_video_shows_any_kind_of_frame(kind):
    frame, expected = FRAMES[kind]
    record(frame, frame, np.broadcast_to(expected, RGB.shape).repeat(2, axis=0))  # The last has another size.
    _, *frames = imageio_ffmpeg.read_frames("video.mp4")
    shown = np.array([np.frombuffer(frame, np.uint8).reshape(RGB.shape) for frame in frames], int)
    assert len(shown) == 3
    assert np.abs(shown - expected).mean() < 5


@pytest.mark.parametrize("frame", [None, np.stack([RGB, RGB])])
def test_what_is_no_image_gives_a_warning_and_no_video(frame, capsys):
    record(frame)
    assert "no video was recorded (the env's render() must give one" in capsys.readouterr().err
    assert not Path("video.mp4").exists()


def test_an_agent_does_not_learn_from_a_render_of_unknown_range(monkeypatch):
    monkeypatch.setattr(Dot, "render", lambda env: RGB / 255)
    with pytest.raises(UserError, match="must give uint8"):
        drqv2.make_env("Dot-v0").reset(seed=0)
