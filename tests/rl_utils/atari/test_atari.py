from contextlib import closing
from functools import partial
from types import SimpleNamespace

import cv2
import gymnasium as gym
import numpy as np
import pytest
from helpers import PONG, dqn, il

from rl_utils import atari
from rl_utils.envs import Envs
from rl_utils.envs.guard import build_env
from rl_utils.errors import UserError
from rl_utils.evaluation import Games


class Scripted(gym.Env):
    """Plays back (reward, lives, game over) for each step, whatever the action. It shows the step's number."""

    observation_space = gym.spaces.Box(0, 255, (1,), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, script):
        self.script, self.time = script, 0
        self.ale = SimpleNamespace(
            lives=lambda: self.script[self.time - 1][1] if self.time else 3,
            cloneState=lambda **_: SimpleNamespace(serialize=bytes),
        )

    def get_action_meanings(self):
        return ["NOOP", "FIRE"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.uint8), {}

    def step(self, action):
        reward, _, over = self.script[self.time]
        self.time += 1
        return np.array([self.time], np.uint8), reward, over, False, {}


def scripted(script):
    def make_env(env_id):
        env = atari.FireOnReset(atari.EpisodicLife(gym.wrappers.RecordEpisodeStatistics(Scripted(script))))
        return gym.wrappers.TransformReward(env, np.sign)

    return make_env


def test_three_lives_log_one_game():
    fire = [(0, lives, False) for lives in (3, 2, 1)]
    make_env = scripted([fire[0], (4, 2, False), fire[1], (7, 1, False), fire[2], (0, 0, True)])
    envs = Envs(make_env, "", 1, seed=0)
    steps = [envs.step(np.zeros(1, int)) for _ in range(3)]
    assert [(obs.item(), reward.item(), done.item()) for obs, reward, done, *_ in steps] == [
        (2, 1, True),
        (4, 1, True),
        (6, 0, True),
    ]
    assert envs.pop_finished_games() == [(11, 6)]
    assert Games(make_env, "", 2).play(lambda obs: np.zeros(len(obs), int)) == [11, 11]


def test_a_game_that_ends_in_the_step_after_a_lost_life_resets_and_is_logged():
    make_env = scripted([(0, 3, False), (4, 2, False), (5, 2, True)])
    envs = Envs(make_env, "", 1, seed=0)
    for _ in range(2):
        assert envs.step(np.zeros(1, int))[0].item() == 2
        assert envs.observations.item() == 1  # a new game, after its FIRE
        assert envs.pop_finished_games() == [(9, 3)]
    assert Games(make_env, "", 1).play(lambda obs: [0]) == [9]


@pytest.mark.parametrize("env_id", [PONG, "ALE/Pong-v5"])
@pytest.mark.parametrize("cleanrl_frames", [False, True])
def test_a_step_is_four_frames_for_either_kind_of_id(env_id, cleanrl_frames):
    with closing(dqn.make_env(env_id, frame_stack=2, cleanrl_frames=cleanrl_frames)) as env:
        obs, before = env.reset(seed=0)
        assert obs.shape == (2, 84, 84)
        assert env.step(0)[4]["episode_frame_number"] == before["episode_frame_number"] + 4


@pytest.mark.parametrize(
    ("env_id", "flag", "chance"),
    [(PONG, None, 0), ("ALE/Pong-v5", None, 0.25), ("ALE/Pong-v5", 0, 0), (PONG, 0.5, 0.5)],
)
def test_sticky_actions(env_id, flag, chance):
    assert atari.make(env_id, sticky_actions=flag).unwrapped.ale.getFloat("repeat_action_probability") == chance


def gymnasium_0_29(raw):
    """CleanRL's chain. That version's GrayScaleObservation is OpenCV's conversion."""
    small = gym.wrappers.ResizeObservation(gym.wrappers.MaxAndSkipObservation(raw, 4), (84, 84))
    return gym.wrappers.TransformObservation(small, lambda frame: cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), None)


def sb3(raw):
    from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv, WarpFrame

    return WarpFrame(MaxAndSkipEnv(raw, 4))


@pytest.mark.slow
@pytest.mark.parametrize(("wrapper", "chain"), [(atari.CleanRLFrames, gymnasium_0_29), (atari.SB3Frames, sb3)])
def test_frames_equal_those_of_another_librarys_wrappers(wrapper, chain):
    ours = wrapper(atari.make("MsPacmanNoFrameskip-v4"))
    _, info = ours.reset(seed=0)
    raw = gym.make("MsPacmanNoFrameskip-v4")
    theirs = chain(raw)
    theirs.reset(seed=0)
    for _ in range(ours.unwrapped.ale.getEpisodeFrameNumber() - info["episode_frame_number"]):
        raw.step(0)
    assert all(np.array_equal(ours.step(3)[0], theirs.step(3)[0].squeeze()) for _ in range(90))


@pytest.mark.parametrize("make_env", [dqn.make_env, il.make_env, partial(il.make_env, max_pooled=False)])
def test_evaluation_ends_soon_although_the_policy_never_presses_fire(make_env):
    calls = []
    with Games(make_env, "BreakoutNoFrameskip-v4", 1, max_steps=1000) as games:
        assert games.play(lambda obs: calls.append(1) or [0]) == [0]
    assert len(calls) < 500


def test_the_games_own_screens_are_skipped_only_if_no_wrapper_can_see_them():
    seen = []

    def make_env(env_id, spy=False):
        env = atari.make(env_id)
        if spy:
            env = gym.wrappers.TransformObservation(env, lambda screen: seen.append(screen.shape) or screen, None)
        return gym.wrappers.AtariPreprocessing(env)

    envs = make_env(PONG), build_env(make_env, PONG), build_env(make_env, PONG, spy=True)
    frames = [[env.reset(seed=0)[0], *(env.step(step % 6)[0] for step in range(30))] for env in envs]
    assert np.array_equal(frames[0], frames[1]) and np.array_equal(frames[0], frames[2])
    assert set(seen) == {(210, 160)} and envs[1].unwrapped.step(0)[0].shape == (128,)


def test_a_game_that_always_ends_on_fire_is_refused():
    env = atari.FireOnReset(gym.wrappers.TimeLimit(atari.make(PONG), 1))
    with pytest.raises(UserError, match="first press of FIRE"):
        env.reset(seed=0)
