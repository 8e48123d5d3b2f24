"""Envs as hurried authors write them: what is stored and evaluated is what the env returned and was given."""

import os
import signal
import threading
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import at_step, ddpg, dqn, main, refusal, rnnsac, scalars, train

from rl_utils import checkpoint
from rl_utils.envs import Envs
from rl_utils.errors import UserError
from rl_utils.evaluation import Games

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("forks")]
both = pytest.mark.parametrize("asynchronous", [False, True])


class Counter(gym.Env):
    """Counts to 3 in one array, which it returns. It pays its action, and then scales that in place."""

    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, spoil=lambda *result: result):
        self.state, self.info, self.spoil = np.zeros(1, np.float32), {}, spoil

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[:] = 0
        return self.state, self.info

    def step(self, action):
        self.state += 1
        reward = float(action[0])
        action *= 100
        return self.spoil(self.state, reward, False, bool(self.state[0] == 3), self.info)


def maker(spoil=lambda *result: result, stack=None):
    def make_env(env_id):
        env = gym.wrappers.RecordEpisodeStatistics(Counter(spoil))
        return gym.wrappers.FrameStackObservation(env, stack) if stack else env

    return make_env


def play(make_env, asynchronous=False, steps=4):
    """Rows of (obs, next_obs, action, reward, terminated, truncated) of the first of two envs, and the scores."""
    rows = []
    with closing(Envs(make_env, "Mine-v0", 2, 0, asynchronous)) as envs:
        for _ in range(steps):
            obs, actions = envs.observations, np.full((2, 1), 0.5, np.float32)
            next_obs, rewards, terminations, truncations, _ = envs.step(actions)
            rows.append([column[0].squeeze().tolist() for column in (obs, next_obs, actions, rewards)])
            rows[-1] += [terminations[0], truncations[0]]
        return rows, envs.pop_finished_games()


RIGHT = [[t % 3, t % 3 + 1, 0.5, 0.5, False, t == 2] for t in range(4)], [(1.5, 3)] * 2


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


PLAIN = {
    "nothing": lambda *result: result,
    "a list for a tuple": lambda *result: list(result),
    "list observation": lambda o, *rest: (o.tolist(), *rest),
    "scalar observation": lambda o, *rest: (int(o[0]), *rest),
    "observation with a batch axis": lambda o, *rest: (o[None].astype(float), *rest),
    "tensors": lambda o, r, te, tr, i: (torch.from_numpy(o), torch.tensor(r, requires_grad=True), te, tr, i),
    "arrays of one": lambda o, r, te, tr, i: (o, np.array([r]), np.array([te]), [tr], i),
    "flags as None and 1": lambda o, r, te, tr, i: (o, r, None, int(tr), i),
    "no info": lambda *result: (*result[:4], None),
    "info as text": lambda *result: (*result[:4], "fine"),
    "its own episode key": lambda *result: (*result[:4], {"episode": 7, "_episode": "x"}),
    "the vector env's keys": lambda *result: (*result[:4], {"final_obs": 1, "final_info": 2}),
    "info that changes": lambda *result: (*result[:4], {"x": np.zeros(int.from_bytes(os.urandom(1)) + 2), 3: None}),
    "info that cannot be sent": lambda *result: (*result[:4], {"lock": threading.Lock(), "odd": Unloadable()}),
}


@both
@pytest.mark.parametrize("spoil", PLAIN.values(), ids=PLAIN)
def test_a_plain_meaning_gives_the_right_rows(spoil, asynchronous):
    assert play(maker(spoil), asynchronous) == RIGHT


@pytest.mark.parametrize("spoil", PLAIN.values(), ids=PLAIN)
def test_evaluation_sees_the_same(spoil):
    seen, actions = [], np.full((1, 1), 0.5, np.float32)
    scores = Games(maker(spoil), "", 2, num_envs=1).play(lambda obs: seen.append(obs.item()) or actions)
    assert (scores, seen) == ([1.5, 1.5], [0, 1, 2] * 2)


def test_a_frame_stack_above_a_reused_array_holds_different_frames():
    rows, _ = play(maker(stack=3))
    assert [row[1] for row in rows] == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [0, 0, 1]]


UNCLEAR = {
    "shape (2,), but its observation_space has shape (1,)": lambda o, *rest: (np.zeros(2), *rest),
    "None as its observation": lambda o, *rest: (None, *rest),
    "an observation that is not finite": lambda o, *rest: (o * np.nan, *rest),
    "None as its reward": lambda o, r, *rest: (o, None, *rest),
    "'1' as its reward": lambda o, r, *rest: (o, "1", *rest),
    "nan as its reward": lambda o, r, *rest: (o, np.nan, *rest),
    "[1, 2] as its reward, which must be a single value": lambda o, r, *rest: (o, [1, 2], *rest),
    "'False' as its `terminated` flag": lambda o, r, te, *rest: (o, r, "False", *rest),
    "as its `truncated` flag": lambda o, r, te, tr, i: (o, r, te, np.array([True, False]), i),
    "4 values from step()": lambda o, r, te, tr, i: (o, r, te, i),
}


@both
@pytest.mark.parametrize("cause", UNCLEAR)
def test_an_unclear_value_is_refused_in_one_line(cause, asynchronous):
    with pytest.raises(UserError, match=r"^Mine-v0 returned [^\n]*$") as refused:
        play(maker(UNCLEAR[cause], stack=2), asynchronous, steps=1)
    assert cause in str(refused.value)


def test_frames_must_fit_their_dtype():
    class Frames(Counter):
        observation_space = gym.spaces.Box(0, 255, (1,), np.uint8)

    assert play(lambda _: Frames()) == RIGHT
    with pytest.raises(UserError, match="does not fit its observation_space's uint8"):
        play(lambda _: Frames(lambda o, *rest: (o / 255, *rest)))


def test_a_wrapper_further_out_may_mend_a_value_and_cannot_lose_a_score():
    class DropsInfo(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"episode": 3}

    def make_env(_):
        env = gym.wrappers.TransformReward(Counter(lambda o, r, *rest: (o, [r, 9], *rest)), lambda pair: pair[0])
        return DropsInfo(gym.wrappers.RecordEpisodeStatistics(env))

    assert play(make_env) == RIGHT


def test_an_old_style_reset(capsys):
    class Old(Counter):
        def reset(self):
            return super().reset()[0]

    assert play(lambda _: Old()) == RIGHT
    assert "takes no seed" in capsys.readouterr().err


def test_discrete_actions_that_start_elsewhere():
    class Signed(Counter):
        action_space = gym.spaces.Discrete(3, start=-1)

        def step(self, action):
            return super().step(np.array([action]))

    envs = Envs(lambda _: Signed(), "", 3, 0)
    assert envs.step(np.arange(3))[1].tolist() == [-1, 0, 1]


@both
def test_infos_of_an_env_that_behaves_are_gymnasiums(asynchronous):
    def make_env(_):
        return maker(lambda *result: (*result[:4], {"speed": 1.5, "parts": {"a": np.ones(2)}}))(_)

    with closing(Envs(make_env, "", 2, 0, asynchronous)) as envs:
        ours = envs.step(np.zeros((2, 1), np.float32))[4]
    theirs = gym.vector.SyncVectorEnv([lambda: make_env("")] * 2)
    theirs.reset()
    assert repr(ours) == repr(theirs.step(np.zeros((2, 1), np.float32))[4])


def test_an_env_without_render_mode_trains_and_is_scored_without_a_video(capsys):
    class Discrete(Counter):
        action_space = gym.spaces.Discrete(2)

        def step(self, action):
            return super().step(np.array([action]))

    for script, kind in ((ddpg, Counter), (rnnsac, Discrete)):
        gym.register(f"Bare{kind.__name__}-v0", kind)
        flags = "--env-id", f"Bare{kind.__name__}-v0", "--eval-episodes", 1, "--capture-video"
        assert scalars(train(script, *flags, "--total-timesteps", 40, run_dir=kind.__name__), "eval/mean_return")
        assert "no video was recorded, since the env has no render_mode" in capsys.readouterr().err


@pytest.mark.parametrize("env_id", ["ALE/Backgammon-v5", "ALE/VideoCheckers-v5"])
def test_games_without_a_noop_get_the_full_set_of_actions(env_id):
    env = dqn.make_env(env_id)
    assert env.reset(seed=0)[0].shape == (4, 84, 84) and env.action_space.n == 18


def resumed(make_env, steps):
    """What follows a stop, in the run that was not stopped and in a new one that loaded its state."""

    def go_on(envs, count):
        return [np.concatenate(envs.step(envs.action_space.sample())[:2], axis=None).tolist() for _ in range(count)]

    first, second = (Envs(make_env, "Pendulum-v1", 1, 0) for _ in range(2))
    go_on(first, steps)
    checkpoint.save("envs.zip", first.state_dict())
    second.load_state_dict(checkpoint.load("envs.zip"))
    return go_on(first, 30), go_on(second, 30)


@pytest.mark.parametrize("steps", [40, 45])
def test_gymnasiums_normalisers_resume_exactly(steps, capsys):
    def make_env(env_id):
        return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(gym.make(env_id, max_episode_steps=10)))

    expected, found = resumed(make_env, steps)
    assert found == expected and "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("steps", [40, 45])
@pytest.mark.parametrize("growth", [0, 1])
def test_a_users_state_across_episodes_gets_a_warning(steps, growth, capsys):
    class Bonus(gym.RewardWrapper):
        seen = 0

        def reward(self, reward):
            self.seen += growth
            return reward + self.seen

    expected, found = resumed(lambda env_id: Bonus(gym.make(env_id, max_episode_steps=10)), steps)
    assert ("could not be restored" in capsys.readouterr().err) == (found != expected) == bool(growth)


@pytest.mark.slow
def test_a_dead_worker_is_one_line_and_the_checkpoint_stays_whole(capfd):
    def kill_a_worker():
        import multiprocessing

        os.kill(next(p for p in multiprocessing.active_children() if "Worker" in p.name).pid, signal.SIGKILL)

    flags = "--num-envs", 2, "--async-envs", "--checkpoint-frequency", 40
    with at_step(50, kill_a_worker):
        line = refusal(capfd, train, ddpg, *flags)
    assert "a worker process of Pendulum-v1 was killed by signal 9" in line
    assert checkpoint.load(Path("run/checkpoint.zip"))["step"] == 40
    main(ddpg, "--resume", "run")
    assert checkpoint.load(Path("run/checkpoint.zip"))["step"] == 120
