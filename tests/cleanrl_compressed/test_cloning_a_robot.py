"""Behaviour cloning with no env, and what then meets that model: other data, an env, a wider range."""

import json
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import main, refusal, rlpd, spaces

from rl_utils import datasets
from rl_utils.errors import UserError
from rl_utils.policy import load_policy

RENAME = "--rename", "observation.state=agent_pos", "observation.environment_state=environment_state"


class Follow(gym.Env):
    """The right action is the agent's position. Its keys sort the other way round than the recording's."""

    action_space = gym.spaces.Box(-1, 1, (2,))
    observation_space = gym.spaces.Dict(agent_pos=action_space, environment_state=action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.now = {key: self.np_random.uniform(-0.9, 0.9, 2).astype(np.float32) for key in self.observation_space}
        return self.now, {}

    def step(self, action):
        return self.now, -float(np.abs(action - self.now["agent_pos"]).mean()), True, False, {}


gym.register("Follow-v0", Follow)


def record(path, reach=1.0, seed=0):
    own, rest = np.random.default_rng(seed).uniform(-reach, reach, (2, 401, 2)).astype(np.float32)
    parts = [
        {"observation.state": own[at], "observation.environment_state": rest[at]} for at in (np.s_[:-1], np.s_[1:])
    ]
    with datasets.Writer(path, datasets.Origin()) as writer:
        writer.add(parts[0], own[:-1], None, parts[1], np.arange(400) % 40 == 39)
    return path


def clone(data, folder, *flags, updates=200):
    small = ["--preset", "cpu", "--hidden-size", "32", "--learning-rate", "0.01", "--total-timesteps", "0"]
    main(rlpd, "--dataset", data, *small, "--cloning-steps", updates, "--run-dir", folder, *flags)


def errors_in(text):
    return [float(number) for number in re.findall(r"\d\.\d{4}", text.splitlines()[-1])]


@pytest.mark.slow
def test_keys_under_other_names_are_refused_until_they_are_renamed(capsys):
    clone(record("a.demos"), "run")
    evaluate = rlpd, "--evaluate", "run", "--env-id", "Follow-v0"
    line = refusal(capsys, main, *evaluate)
    assert "observation.environment_state, observation.state, and the env has agent_pos, environment_state" in line
    main(*evaluate, *RENAME)
    assert float(re.search(r"mean return (\S+)", capsys.readouterr().out)[1]) > -0.1  # Swapped, it is -0.6.

    policy = load_policy("run", rename=RENAME[1:])
    observation, _ = policy.make_env(env_id="Follow-v0").reset()
    np.testing.assert_allclose(policy(observation), observation["agent_pos"], atol=0.15)

    going_on = [
        "--preset",
        "cpu",
        "--env-id",
        "Follow-v0",
        "--init-model",
        "run",
        "--total-timesteps",
        "2",
        "--run-dir",
        "tuned",
    ]
    assert "--rename" in refusal(capsys, main, rlpd, *going_on)
    main(rlpd, *going_on, *RENAME)
    assert json.loads(Path("tuned/status.json").read_text())["evaluations"][-1][1] > -0.1
    np.testing.assert_allclose(load_policy("tuned")(observation), observation["agent_pos"], atol=0.15)


@pytest.mark.slow
def test_a_model_without_an_env_is_scored_on_data_beside_two_baselines(capsys):
    clone(record("a.demos"), "run")
    in_training = errors_in(capsys.readouterr().err.rpartition("\nfinished")[0])
    main(rlpd, "--evaluate", "run")
    out = capsys.readouterr().out
    assert "the held-out 40 steps" in out
    assert errors_in(out) == in_training
    main(rlpd, "--evaluate", "run", "--dataset", record("b.demos", seed=1))
    out = capsys.readouterr().out
    assert "all 400 steps" in out
    # A uniform number from -1 to 1 has a variance of 1/3, and the difference of two has twice that.
    np.testing.assert_allclose(errors_in(out), [0, 1 / 3, 2 / 3], atol=0.06)
    with pytest.raises(UserError, match="no env"):
        load_policy("run").make_env()


def test_the_baselines_on_paper():
    states = np.float32([[0], [1], [2], [3], [4]])
    with datasets.Writer("a.demos", datasets.Origin()) as writer:
        writer.add({"x": states[:-1]}, np.float32([[0], [2], [4], [3]]), None, {"x": states[1:]}, [0, 1, 0, 1])
    errors = datasets.Demonstrations(["a.demos"]).baseline_errors(np.array([2, 3]), np.array([0, 1]))
    # The mean is 1, and half the range 2. Step 2 begins an episode.
    assert errors == {"the mean action": (1.5**2 + 1**2) / 2, "the previous action": (1.5**2 + 0.5**2) / 2}


@pytest.mark.slow
def test_fine_tuning_reaches_a_wider_range():
    clone(record("a.demos"), "run")
    clone(record("b.demos", reach=3), "tuned", "--init-model", "run")
    action = load_policy("tuned")({"observation.state": [2.5, -2.5], "observation.environment_state": [0, 0]})
    np.testing.assert_allclose(action, [2.5, -2.5], atol=0.3)


def test_widening_keeps_the_values_exactly_and_the_actions_roughly():
    torch.manual_seed(0)
    old = gym.spaces.Box(np.float32([0, -1, 2]), np.float32([10, 1, 2]))
    agent = rlpd.Agent(spaces(gym.spaces.Dict(x=gym.spaces.Box(-1, 1, (4,))), old), rlpd.Args(hidden_size=16))
    obs = {"x": 3 * torch.randn(50, 4)}
    actions = agent(obs).detach()
    values = agent.critics(agent.encoder(obs), agent.unit_actions(actions))
    agent.widen_actions(gym.spaces.Box(np.float32([-90, -0.5, 0]), np.float32([10, 1, 3])))
    assert (agent.action_middle - agent.action_radius).tolist() == [-90, -1, 0]
    assert (agent.action_middle + agent.action_radius).tolist() == [10, 1, 3]
    torch.testing.assert_close(
        agent.critics(agent.encoder(obs), agent.unit_actions(actions)), values, atol=1e-4, rtol=0
    )
    torch.testing.assert_close(agent(obs)[:, 1:], actions[:, 1:])
    assert (agent(obs)[:, 0] - actions[:, 0]).abs().mean() < 45 / 10  # Stretching alone would move them by 45.


def test_the_env_is_made_as_the_data_says_unless_flags_say_otherwise(capsys):
    moon = {"g": 1.62, "max_episode_steps": 7}
    datasets.record_policy(lambda name: gym.make(name, **moon), "Pendulum-v1", lambda obs: obs[:, :1], 21, "a.demos")
    for given, expected in (({}, moon), ({"g": 3}, moon | {"g": 3})):
        args = rlpd.Args(dataset=("a.demos",), env_kwargs=given)
        args.read_datasets()
        env = rlpd.env_maker(args)(args.env_id)
        assert {"g": env.unwrapped.g, "max_episode_steps": env.spec.max_episode_steps} == expected
    assert "recorded with g=1.62, and this env has g=3" in capsys.readouterr().err


def test_a_flag_accepts_actions_beyond_the_envs_bounds(capsys):
    flags = record("a.demos", reach=1.25), "run", "--env-id", "Follow-v0", *RENAME
    assert "--clip-demonstrations" in refusal(capsys, clone, *flags, updates=1)
    clone(*flags, "--clip-demonstrations", updates=1)
    assert "clipped" in capsys.readouterr().err


def test_a_model_that_is_tuned_on_a_narrower_range_keeps_its_own():
    clone(record("a.demos"), "run", updates=1)
    clone(record("b.demos", reach=0.1), "tuned", "--init-model", "run", updates=1)
    np.testing.assert_allclose(load_policy("tuned").action_space.high, load_policy("run").action_space.high, rtol=1e-6)
    with pytest.raises(UserError, match="cannot rename qpso=x"):
        load_policy("run", rename=["qpso=x"])
