import ctypes.util
import sys
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from helpers import PONG, SCRIPTS, Lamp, ddpg, dqn, main, make_toy_env, refusal, rnnsac, scalars, train, weights

from rl_utils.envs import Envs
from rl_utils.evaluation import Games


class Lasts(Lamp):
    def __init__(self, length):
        self.length = length

    def step(self, action):
        self.steps += 1
        return self.screen, 1.0, self.steps == self.length, False, {}


def idle(obs):
    return np.zeros(len(obs), int)


def test_short_games_are_not_favoured():
    lengths = iter([1, 50])
    assert Games(lambda _: Lasts(next(lengths)), "", 5, num_envs=2).play(idle) == [1, 50, 1, 50, 1]


def test_an_endless_game_is_cut():
    assert Games(lambda _: Lasts(None), "", 2, num_envs=1, max_steps=40).play(idle) == [40, 40]


def test_the_games_do_not_depend_on_the_number_of_envs():
    one, three = (Games(make_toy_env, "", 7, num_envs=n).play(idle) for n in (1, 3))
    assert one == three and len(set(one)) > 1


def test_runs_with_neighbouring_seeds_share_no_env():
    starts = [Envs(ddpg.make_env, "Pendulum-v1", 3, seed).observations for seed in (1, 2)]
    assert len(np.unique(np.concatenate(starts), axis=0)) == 6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "ppo", "ddpg", "rnnsac"])
def test_evaluating_does_not_change_training(name, toy_pixels):
    script = SCRIPTS[name]
    evaluated = train(script, "--eval-episodes", 1, "--eval-frequency", 40, run_dir="a")
    assert len(scalars(evaluated, "eval/mean_return")) >= 2
    assert weights(evaluated).equal(weights(train(script, run_dir="b")))


@pytest.mark.slow
def test_a_run_folder_plays_its_best_model_and_a_file_plays_itself(capsys):
    run = train(ddpg, "--eval-episodes", 2, "--eval-frequency", 30, "--learning-rate", 0.01, "--seed", 3)
    scores = [score for _, score in scalars(run, "eval/mean_return")]
    assert len(scores) == 4 and max(scores) != scores[-1]
    for source, score in ((run, max(scores)), (run / "ddpg_continuous.cleanrl_model", scores[-1])):
        capsys.readouterr()
        main(ddpg, "--evaluate", source)
        assert f"Pendulum-v1: mean return {score:.2f}" in capsys.readouterr().out


def video_frames(path):
    reader = imageio_ffmpeg.read_frames(str(path))
    return next(reader)["size"], list(reader)


@pytest.mark.slow
@pytest.mark.parametrize(("script", "env_id", "size"), [(dqn, PONG, (160, 210)), (rnnsac, "CartPole-v1", (600, 400))])
def test_video_needs_no_display(script, env_id, size):
    run = train(script, "--env-id", env_id, "--eval-episodes", 1, "--capture-video")
    (path,) = (run / "videos").glob("*.mp4")
    found, frames = video_frames(path)
    assert found == size and len(set(frames)) > 5


@pytest.mark.slow
@pytest.mark.rendering
def test_mujoco_video_needs_no_display_and_no_setting():
    run = train(ddpg, "--env-id", "InvertedPendulum-v5", "--eval-episodes", 1, "--capture-video")
    size, frames = video_frames(run / "videos" / "step-120.mp4")
    assert size == (480, 480) and len(set(frames)) > 1 and np.frombuffer(frames[0], np.uint8).std() > 5


@pytest.mark.slow
def test_if_nothing_can_render_the_model_is_kept(monkeypatch, capsys):
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: None)
    run = train(ddpg, "--env-id", "InvertedPendulum-v5", "--eval-episodes", 1, "--capture-video")
    assert "no video was recorded (with no display, MuJoCo needs EGL" in capsys.readouterr().err
    assert (run / "best.cleanrl_model").exists()


def test_evaluate_is_called_as_cleanrl_users_call_it(toy_pixels):
    model = train(dqn) / "dqn_atari_compressed.cleanrl_model"
    scores = dqn.evaluate(model, make_toy_env, "x", 3, "demo", dqn.QNetwork, "cpu", True, epsilon=0.05)
    assert [type(score) for score in scores] == [float] * 3
    assert len(video_frames(Path("videos/demo/replay.mp4"))[1]) == 12


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_watch_needs_a_display(capsys):
    assert "needs a display" in refusal(capsys, main, rnnsac, "--evaluate", train(rnnsac), "--watch")


@pytest.mark.slow
def test_watch_opens_a_window(unseen_windows, monkeypatch):
    run, modes = train(rnnsac), []
    render = rnnsac.pomdp.StatelessCartPole.render
    monkeypatch.setattr(
        rnnsac.pomdp.StatelessCartPole, "render", lambda env: modes.append(env.render_mode) or render(env)
    )
    main(rnnsac, "--evaluate", run, "--watch", "--eval-episodes", 1)
    assert len(modes) > 5 and set(modes) == {"human"}
