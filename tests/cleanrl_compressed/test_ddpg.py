import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import FAMILIES, assert_same_gradients, copy_weights, ddpg, main, refusal, scalars, spaces, train, weights
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from benchmark import _sb3

LOPSIDED = gym.spaces.Box(np.float32([2, -1]), np.float32([6, 0]))


def states(width):
    return gym.spaces.Box(-np.inf, np.inf, (width,), np.float64)


@pytest.mark.slow
@pytest.mark.parametrize("compression", FAMILIES)
@settings(max_examples=12)
@given(capacity=st.integers(3, 60), n_envs=st.integers(1, 3), end_chance=st.sampled_from([0, 0.1, 0.5, 1]))
def test_every_transition_equals_what_was_added(compression, capacity, n_envs, end_chance):
    rng, held = np.random.default_rng(0), {}
    rb = ddpg.CompressedReplayBuffer(capacity, states(400), LOPSIDED, n_envs=n_envs, compression=compression)
    obs = rng.normal(size=(n_envs, 400))  # wide, so that blocks fill and are dropped
    for step in range(70):
        next_obs = np.where(rng.random(obs.shape) < 0.3, rng.normal(size=obs.shape), obs)
        actions, rewards, ended = rng.normal(size=(n_envs, 2)), rng.normal(size=n_envs), rng.random(n_envs) < end_chance
        terminated = ended & (rng.random(n_envs) < 0.5)
        infos = [{"TimeLimit.truncated": not done} for done in terminated]
        if step % 2:
            slots = rb.add(obs, next_obs, actions, rewards, terminated, truncations=ended & ~terminated)
        else:
            slots = rb.add(obs, next_obs, actions, rewards, ended, infos)
        held |= dict(zip(slots, zip(obs.copy(), actions, next_obs, terminated, rewards, strict=True), strict=True))
        obs[:] = np.where(ended[:, None], rng.normal(size=obs.shape), next_obs)
        assert len(rb) == len(held)
        if step % 9 == 6:
            batch = rb.get(list(held))
            for field, want in zip(batch, zip(*held.values(), strict=True), strict=False):
                assert field.numpy().tobytes() == np.array(want, np.float32).tobytes()


@pytest.mark.slow
def test_observations_take_at_most_55_percent_of_two_float32_copies():
    rng, rb = np.random.default_rng(0), ddpg.CompressedReplayBuffer(20_000, states(11), LOPSIDED)
    for _ in range(2000):  # over two laps of episodes as short as a random Hopper's
        episode = rng.normal(size=(22, 1, 11))
        for step in range(21):
            rb.add(episode[step], episode[step + 1], [[0, 0]], [0], [step == 20])
    assert rb.observation_nbytes <= 0.55 * 20_000 * 2 * 11 * 4


def centred_actor():
    actor = ddpg.Actor(spaces(states(3), LOPSIDED))
    for weight in actor.fc_mu.parameters():
        weight.data.zero_()
    return actor


def test_noise_is_centred_scaled_independent_and_bounded():
    obs, rng = np.zeros((20_000, 3)), np.random.default_rng(0)
    assert ddpg.noisy_actions(centred_actor(), obs[:1], LOPSIDED, 0, rng, "cpu").tolist() == [[4, -0.5]]
    actions = ddpg.noisy_actions(centred_actor(), obs, LOPSIDED, 0.1, rng, "cpu")
    assert actions.mean(axis=0) == pytest.approx([4, -0.5], abs=0.005)
    assert actions.std(axis=0) == pytest.approx([0.2, 0.05], rel=0.03)
    assert abs(np.corrcoef(actions.T)[0, 1]) < 0.03
    wild = ddpg.noisy_actions(centred_actor(), obs, LOPSIDED, 5, rng, "cpu")
    assert (wild.min(axis=0).tolist(), wild.max(axis=0).tolist()) == ([2, -1], [6, 0])


@pytest.mark.parametrize(("policy_noise", "low", "high"), [(0, [4, -0.5], [4, -0.5]), (9, [3, -0.75], [5, -0.25])])
def test_the_target_policy_is_centred_and_its_noise_clipped(policy_noise, low, high):
    seen = []

    def critic(obs, actions):
        seen.append(actions)
        return torch.zeros(len(obs), 1)

    batch = ddpg.Batch(*(torch.zeros(100, width) for width in (3, 2, 3, 1, 1)), None)
    ddpg.critic_loss(critic, centred_actor(), critic, batch, ddpg.Args(policy_noise=policy_noise))
    assert (seen[0].amin(dim=0).tolist(), seen[0].amax(dim=0).tolist()) == (low, high)


def test_losses_and_gradients_match_sb3():
    args = ddpg.Args(buffer_size=10, learning_rate=0.0, device="cpu")  # its actor loss comes after its critic's step
    envs = make_vec_env("MountainCarContinuous-v0")  # has unit bounds
    peer = _sb3.ddpg(args, envs)
    peer.set_logger(Logger(None, []))
    shapes = spaces(envs.observation_space, envs.action_space)
    ours = actor, critic, target_actor, target_critic = [net(shapes) for net in (ddpg.Actor, ddpg.QNetwork) * 2]
    for mine, other in zip(ours, (peer.actor, peer.critic, peer.actor_target, peer.critic_target), strict=True):
        copy_weights(mine.parameters(), other.parameters())
    dones = torch.randint(2, (64, 1)).float()
    fields = torch.randn(64, 2), torch.rand(64, 1), torch.randn(64, 2), dones, torch.randn(64, 1)
    peer.replay_buffer.sample = lambda *_, **__: ReplayBufferSamples(*fields)
    batch, logged = ddpg.Batch(*fields, None), peer.logger.name_to_value

    peer.train(gradient_steps=1, batch_size=64)
    loss, _ = ddpg.critic_loss(critic, target_actor, target_critic, batch, args)
    loss.backward()
    assert loss.item() == pytest.approx(logged["train/critic_loss"], rel=1e-5)
    assert_same_gradients(critic.parameters(), peer.critic.parameters())

    peer.train(gradient_steps=1, batch_size=64)  # the actor's turn
    loss = ddpg.actor_loss(actor, critic, batch)
    loss.backward()
    assert loss.item() == pytest.approx(logged["train/actor_loss"], rel=1e-5)
    assert_same_gradients(actor.parameters(), peer.actor.parameters())


class Aim(gym.Env):
    """Pays most, 10, for the action (6, -1)."""

    observation_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, render_mode=None, bounded=True):
        self.action_space = LOPSIDED if bounded else gym.spaces.Box(-np.inf, np.inf, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action[0] - 4 * action[1]), True, False, {}


gym.register("Aim-v0", Aim)
gym.register("UnboundedAim-v0", Aim, kwargs={"bounded": False})


@pytest.mark.slow
def test_it_learns():
    flags = "--env-id Aim-v0 --total-timesteps 500 --learning-starts 200 --buffer-size 500 --batch-size 64"
    run = train(ddpg, *flags.split(), "--eval-episodes", 1)
    assert scalars(run, "eval/mean_return")[-1][1] > 9.5  # the centre gives 6


@pytest.mark.parametrize(("env_id", "named"), [("CartPole-v1", "Discrete(2)"), ("UnboundedAim-v0", "Box(-inf, inf")])
def test_other_action_spaces_are_refused(env_id, named, capsys):
    assert named in refusal(capsys, train, ddpg, "--env-id", env_id)
    assert not Path("run").exists()


@pytest.mark.parametrize("space", [gym.spaces.Box(0, 1, ()), gym.spaces.Discrete(3)])
def test_observations_with_no_axis_are_refused(space, monkeypatch, capsys):
    env = gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda _: space.sample(), space)
    monkeypatch.setattr(gym, "make", lambda env_id: env)
    assert "add FlattenObservation" in refusal(capsys, train, ddpg)


def test_without_mujoco_the_error_gives_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    assert 'pip install "cleanrl-compressed[mujoco]"' in refusal(capsys, main, ddpg)


@pytest.mark.slow
def test_evaluation_is_noise_free_unless_asked():
    run = train(ddpg, "--eval-episodes", 1, "--exploration-noise", 0.9)
    arguments = run / "best.cleanrl_model", ddpg.make_env, "Pendulum-v1", 1
    assert ddpg.evaluate(*arguments, seed=1) == pytest.approx([scalars(run, "eval/mean_return")[0][1]])
    assert ddpg.evaluate(*arguments, seed=1) != ddpg.evaluate(*arguments, seed=1, exploration_noise=0.5)


@pytest.mark.slow
def test_compression_does_not_change_the_weights():
    flags = "--env-id", "Humanoid-v5"  # wide enough to fill blocks
    assert weights(train(ddpg, *flags, run_dir="a")).equal(weights(train(ddpg, *flags, "--compression", "zstd3")))
