import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    FAMILIES,
    assert_same_gradients,
    copy_weights,
    make_toy_env,
    ppo,
    scalars,
    spaces,
    train,
    weights,
)
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import RolloutBufferSamples
from torch.distributions import Categorical

from benchmark import _sb3

SPACES = gym.spaces.Box(0, 255, (4, 7, 5), np.uint8), gym.spaces.Discrete(1000)


@pytest.mark.parametrize("compression", [*FAMILIES, "tiles", "residuals", "auto"])
def test_an_epoch_is_sb3s_rollout_with_each_transition_once(compression):
    rng, options = np.random.default_rng(0), {"n_envs": 3, "gamma": 0.9, "gae_lambda": 0.8}
    ours = ppo.CompressedRolloutBuffer(50, *SPACES, "cpu", compression=compression, **options)
    for _ in range(2):  # the second rollout begins in mid-episode
        theirs = RolloutBuffer(50, *SPACES, "cpu", **options)
        ours.reset()
        obs = rng.integers(0, 256, (3, 4, 7, 5), np.uint8)
        for step in range(50):
            obs[:] = np.roll(obs, -1 if step % 11 else 2, axis=1)
            obs[:, -1, rng.integers(7)] = step
            row = obs, 3 * step + np.arange(3), rng.normal(size=3), rng.random(3) < 0.05, torch.randn(3), torch.randn(3)
            ours.add(*row)
            theirs.add(*row)
        last = torch.randn(3), np.array([True, False, False])
        ours.compute_returns_and_advantage(*last)
        theirs.compute_returns_and_advantage(*last)

        batches, (expected,) = list(ours.get(64)), theirs.get()
        assert [len(batch.actions) for batch in batches] == [64, 64, 22]
        epoch = ppo.Batch(*map(torch.cat, zip(*batches, strict=True)))
        order, their_order = (batch.actions.flatten().argsort() for batch in (epoch, expected))
        assert epoch.actions.flatten()[order].tolist() == list(range(150)) != order.tolist()
        for mine, other in zip(epoch, expected, strict=True):
            torch.testing.assert_close(mine[order].float(), other[their_order].float())


@pytest.mark.parametrize(("timed_out", "target"), [(True, 10), (False, 1)])
def test_a_time_limit_bootstraps_from_the_final_observation(timed_out, target):
    final = np.full((1, 1), 10, np.float32)  # this critic's value is the observation
    rewards = ppo.bootstrap_time_limits(lambda o: (None, o[:, 0]), np.ones(1), final, np.array([timed_out]), 0.9, "cpu")
    rb = ppo.CompressedRolloutBuffer(1, gym.spaces.Box(-99, 99, (1,)), SPACES[1], gamma=0.9)
    rb.add([[0.0]], [0], rewards, [True], [3.0], [0.0])
    rb.compute_returns_and_advantage([-5.0], [True])
    assert next(rb.get()).returns.item() == pytest.approx(target)


def test_the_loop_gives_the_final_observation_and_not_the_reset_one(toy_pixels, monkeypatch):
    seen, bootstrap = [], ppo.bootstrap_time_limits

    def spy(agent, rewards, next_obs, timed_out, *rest):
        seen.extend(next_obs[timed_out])
        return bootstrap(agent, rewards, next_obs, timed_out, *rest)

    monkeypatch.setattr(ppo, "bootstrap_time_limits", spy)
    train(ppo)
    assert len(seen) == 4 and any((stack != stack[0]).any() for stack in seen)  # a reset's four frames are equal


def test_misuse_raises():
    rb = ppo.CompressedRolloutBuffer(1, *SPACES)
    row = np.zeros((1, 4, 7, 5), np.uint8), [0], [0], [True], [0], [0]
    rb.add(*row)
    with pytest.raises(ValueError, match="compute_returns"):
        next(rb.get(1))
    with pytest.raises(ValueError, match="full"):
        rb.add(*row)


def test_loss_and_gradients_match_sb3():
    env = make_toy_env("")
    args = ppo.Args(clip_vloss=False, num_envs=1, num_steps=32, num_minibatches=1, update_epochs=1, device="cpu")
    args.max_grad_norm = 1e9
    peer = _sb3.ppo(args, env)
    peer.set_logger(Logger(None, []))
    agent = ppo.Agent(spaces(env.observation_space, env.action_space))
    copy_weights(agent.parameters(), peer.policy.parameters())
    obs, actions = torch.randint(0, 256, (32, 4, 36, 36), dtype=torch.uint8), torch.randint(2, (32, 1))
    fields = obs, actions, torch.randn(32), -0.69 + 0.15 * torch.randn(32), torch.randn(32), torch.randn(32)
    peer.rollout_buffer.get = lambda _: [RolloutBufferSamples(*fields)]
    peer.train()

    loss, metrics = ppo.ppo_loss(agent, ppo.Batch(*fields), args)
    loss.backward()
    logged = peer.logger.name_to_value
    assert loss.item() == pytest.approx(logged["train/loss"], rel=1e-4)
    assert 0 < metrics["losses/clipfrac"] == logged["train/clip_fraction"] < 1
    assert_same_gradients(agent.parameters(), peer.policy.parameters())


def test_the_clipped_value_loss_worked_by_hand():
    def agent(_):
        return Categorical(logits=torch.zeros(2, 2)), torch.tensor([0.5, -0.5])

    zeros = torch.zeros(2)
    batch = ppo.Batch(None, torch.zeros(2, 1, dtype=torch.long), zeros, zeros, zeros, torch.ones(2))
    _, metrics = ppo.ppo_loss(agent, batch, ppo.Args())
    assert metrics["losses/value_loss"].item() == pytest.approx(0.5 * (0.9**2 + 1.5**2) / 2)


def test_actions_follow_the_policy():
    policy = Categorical(probs=torch.tensor([0.1, 0.2, 0.7]).expand(20_000, 3))
    shares = ppo.sample_actions(policy, np.random.default_rng(0)).bincount() / 20_000
    assert shares.tolist() == pytest.approx([0.1, 0.2, 0.7], abs=0.01)


@pytest.mark.slow
def test_every_codec_gives_the_same_weights(toy_pixels):
    results = [weights(train(ppo, "--compression", name, run_dir=f"r{i}")) for i, name in enumerate(FAMILIES)]
    assert all(result.equal(results[0]) for result in results)


def test_the_learning_rate_anneals_by_rollout(toy_pixels):
    run = train(ppo, "--learning-rate", 0.003, "--checkpoint-frequency", 16)
    assert [rate for _, rate in scalars(run, "charts/learning_rate")] == pytest.approx([0.003, 0.002, 0.001])


@pytest.mark.slow
def test_it_learns(toy_pixels):
    flags = "--total-timesteps 1536 --num-envs 4 --num-steps 16 --update-epochs 3 --gamma 0.5 --clip-coef 0.3"
    run = train(ppo, *flags.split(), "--learning-rate", 1e-3, "--eval-episodes", 5)
    assert scalars(run, "eval/mean_return")[-1][1] >= 11  # of 12; chance gives 6
