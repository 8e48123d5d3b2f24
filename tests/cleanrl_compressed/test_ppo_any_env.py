import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import anyppo, copy_weights, main, refusal, train
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.logger import Logger
from toy_envs import ACTIONS, OBSERVATIONS

from rl_utils.envs import Envs
from rl_utils.hardware import to_device_together
from rl_utils.models import read_weights


def final_score(folder="run"):
    return json.loads(Path(folder, "status.json").read_text())["evaluations"][-1][1]


def on_spaces(observations="vector", actions="discrete"):
    return "--env-id", "toy_envs:Spaces-v0", "--env-kwargs", f"observations={observations}", f"actions={actions}"


@pytest.mark.parametrize("observations", sorted(OBSERVATIONS.keys() - {"with-text"}))
def test_it_trains_on_every_kind_of_observation(observations):
    train(anyppo, *on_spaces(observations), "--frame-stack", 2, "--eval-episodes", 2)
    assert -6 <= final_score() <= 6


@pytest.mark.parametrize("actions", ACTIONS)
def test_every_action_lies_in_the_envs_space(actions):
    train(anyppo, *on_spaces(actions=actions), "--eval-episodes", 2)  # The env asserts it.
    assert np.isfinite(final_score())


def test_text_is_refused_with_the_flag_that_leaves_it_out(capsys):
    assert "--observation-keys joints" in refusal(capsys, train, anyppo, *on_spaces("with-text"))
    train(anyppo, *on_spaces("with-text"), "--observation-keys", "joints")


@pytest.mark.slow
def test_it_obeys_a_mask_and_learns_within_it():
    flags = "--total-timesteps 1600 --num-steps 40 --update-epochs 4 --learning-rate 0.02 --gamma 0 --eval-episodes 10"
    train(anyppo, "--env-id", "Masked-v0", *flags.split())  # The env asserts that no locked door is tried.
    assert final_score() > 35  # Chance gives 25, and the best policy 37.5.
    main(anyppo, "--evaluate", "run")


def test_running_statistics_equal_those_of_all_the_data():
    data = torch.randn(100, 3, generator=torch.Generator().manual_seed(0)) * 7 + 500
    statistics = anyppo.RunningStatistics(3)
    for part in data.split([1, 60, 39]):
        statistics.update(part)
    torch.testing.assert_close(statistics.mean, data.mean(dim=0))
    torch.testing.assert_close(statistics.var, data.var(dim=0, correction=0), rtol=1e-4, atol=0)


def test_the_normaliser_is_in_the_model_and_evaluation_leaves_it_alone():
    train(anyppo, *on_spaces(), "--eval-episodes", 3, "--eval-frequency", 16)
    weights = read_weights("run/ppo_compressed.cleanrl_model")
    assert weights["normaliser.count"] == 48
    assert (weights["normaliser.mean"] - 500).abs().max() < 30


def test_rewards_are_scaled_by_returns_that_carry_over_rollouts_but_not_over_episodes():
    scaler = anyppo.RewardScaler(2, gamma=0.5)
    first = scaler.discounted_returns(np.float32([1, 2, 1, 2]), np.array([False, True, False, False]))
    second = scaler.discounted_returns(np.float32([1, 2]), np.array([False, False]))
    assert first.ravel().tolist() == [1, 2, 1.5, 2]
    assert second.ravel().tolist() == [1.75, 3]
    scaler.statistics.update(torch.tensor([[1.0], [5.0]]))
    np.testing.assert_allclose(scaler(np.float32([3, -100])), [1.5, -10])


def test_advantages_equal_sb3s_across_terminations_and_time_limits():
    rng, space = np.random.default_rng(0), gym.spaces.Box(0, 1, (1,))
    ours = anyppo.CompressedRolloutBuffer(20, gym.spaces.Dict(x=space), space, n_envs=3, gamma=0.9, gae_lambda=0.8)
    theirs = RolloutBuffer(20, space, space, "cpu", 0.8, 0.9, 3)
    values, zeros, ended = rng.normal(size=(21, 3)), np.zeros((3, 1)), np.zeros(3, bool)
    for step in range(20):
        starts, ended, rewards = ended, rng.random(3) < 0.3, rng.normal(size=3)
        final_values = ended * (rng.random(3) < 0.5) * rng.normal(size=3)
        ours.add({"x": zeros}, zeros, rewards, ended, final_values)
        theirs.add(zeros, zeros, rewards + 0.9 * final_values, starts, torch.tensor(values[step]), torch.zeros(3))
    ours.values[:] = values[:20].ravel()
    ours.compute_advantages(values[20])
    theirs.compute_returns_and_advantage(torch.tensor(values[20]), ended)
    batch = ours.get(np.arange(60))
    np.testing.assert_allclose(batch.advantages, theirs.advantages.ravel(), atol=1e-5)
    np.testing.assert_allclose(batch.returns, theirs.returns.ravel(), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ["CartPole-v1", "HalfCheetah-v5"])
def test_the_losses_and_gradients_equal_sb3s_on_one_batch(env_id):
    # SB3 does not halve the value loss. Its value clipping has no maximum, so that is off.
    settings = {"n_steps": 64, "batch_size": 64, "n_epochs": 1, "ent_coef": 0.01, "vf_coef": 0.25, "max_grad_norm": 1e9}
    theirs = PPO("MlpPolicy", env_id, learning_rate=0, seed=0, device="cpu", **settings)
    theirs.learn(64)
    theirs.set_logger(Logger(None, []))
    for weight in theirs.policy.parameters():  # Now the ratios differ from 1, and some are clipped.
        weight.data += 0.1 * torch.randn_like(weight)
    theirs.train()

    envs = Envs(anyppo.make_env, env_id, 1, 0)
    agent, policy, rollout = anyppo.Agent(envs), theirs.policy, theirs.rollout_buffer
    envs.close()
    their_weights = [policy.log_std] if agent.is_continuous else []
    for layers in (
        policy.mlp_extractor.value_net,
        policy.value_net,
        policy.mlp_extractor.policy_net,
        policy.action_net,
    ):
        their_weights += layers.parameters()
    copy_weights(their_weights, agent.parameters())
    obs = {"observation": rollout.observations.astype(np.float32), "action_mask": np.ones((64, 1, 2), bool)}
    actions = torch.tensor(rollout.actions, dtype=torch.float32 if agent.is_continuous else torch.int64)
    columns = (rollout.values, rollout.log_probs, rollout.advantages, rollout.returns)
    batch = anyppo.Batch(
        to_device_together(torch.device("cpu"), **obs), actions, *(torch.tensor(x.ravel()) for x in columns)
    )
    loss, parts = anyppo.ppo_loss(agent, batch, anyppo.Args(clip_vloss=False))
    loss.backward()

    logged = theirs.logger.name_to_value
    assert 0 < logged["train/clip_fraction"] < 1
    assert loss.item() == pytest.approx(logged["train/loss"], rel=1e-4)
    assert parts["losses/policy_loss"].item() == pytest.approx(logged["train/policy_gradient_loss"], rel=1e-4)
    assert parts["losses/value_loss"].item() == pytest.approx(logged["train/value_loss"] / 2, rel=1e-4)
    assert parts["losses/entropy"].item() == pytest.approx(-logged["train/entropy_loss"], rel=1e-4)
    for mine, other in zip(agent.parameters(), their_weights, strict=True):
        torch.testing.assert_close(mine.grad, other.grad, rtol=1e-3, atol=1e-5)


def test_samples_follow_the_probabilities_that_the_loss_uses():
    envs = Envs(anyppo.make_env, "Masked-v0", 1, 0)
    agent = anyppo.Agent(envs)
    agent.actor[-1].bias.data = torch.tensor([1.0, 2.0, 0.0, 5.0])
    mask = torch.tensor([True, True, True, False]).expand(20_000, 1, 4)
    obs = {"observation": torch.zeros(20_000, 1), "action_mask": mask}
    actions = torch.from_numpy(anyppo.act(agent, obs, None, None, np.random.default_rng(0)))
    expected = torch.tensor([1.0, 2.0, 0.0]).softmax(0)
    torch.testing.assert_close(actions.ravel().bincount() / 20_000, expected, atol=0.01, rtol=0)
    log_probs, entropies, _ = agent(obs, actions)
    torch.testing.assert_close(log_probs, expected.log()[actions.ravel()])
    torch.testing.assert_close(entropies[0], -(expected * expected.log()).sum())
