import numpy as np
import pytest
import torch
from helpers import (
    FAMILIES,
    assert_same_gradients,
    copy_weights,
    dqn,
    make_toy_env,
    scalars,
    spaces,
    train,
    weights,
)
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from benchmark import _sb3


def test_loss_and_gradients_match_sb3():
    env = make_toy_env("")
    peer = _sb3.dqn(dqn.Args(buffer_size=10, device="cpu"), env)
    peer.set_logger(Logger(None, []))
    q_network, target = (dqn.QNetwork(spaces(env.observation_space, env.action_space)) for _ in range(2))
    copy_weights(q_network.parameters(), peer.q_net.parameters())
    copy_weights(target.parameters(), peer.q_net_target.parameters())
    obs, next_obs = torch.randint(0, 256, (2, 32, 4, 36, 36), dtype=torch.uint8)
    fields = obs, torch.randint(2, (32, 1)), next_obs, torch.randint(2, (32, 1)).float(), 2 * torch.randn(32, 1)
    peer.replay_buffer.sample = lambda *_, **__: ReplayBufferSamples(*fields)
    peer.train(gradient_steps=1, batch_size=32)

    loss, _ = dqn.td_loss(q_network, target, dqn.Batch(*fields, torch.full((32, 1), 0.99), None))
    loss.backward()
    assert loss.item() == pytest.approx(peer.logger.name_to_value["train/loss"], rel=1e-5)
    assert_same_gradients(q_network.parameters(), peer.q_net.parameters())


@pytest.mark.slow
def test_every_codec_gives_the_same_weights(toy_pixels):
    results = [weights(train(dqn, "--compression", c, "--n-step", 3, run_dir=f"r{i}")) for i, c in enumerate(FAMILIES)]
    assert all(result.equal(results[0]) for result in results)
    assert not weights(train(dqn, "--n-step", 3, "--seed", 2)).equal(results[0])


def test_envs_explore_independently():
    actions = dqn.epsilon_greedy(
        lambda obs: torch.eye(4)[[0] * len(obs)], np.zeros((4000, 1)), 4, 0.4, np.random.default_rng(0), "cpu"
    )
    assert np.bincount(actions) / 4000 == pytest.approx([0.7, 0.1, 0.1, 0.1], abs=0.02)


@pytest.mark.slow
def test_it_learns(toy_pixels):
    flags = (
        "--total-timesteps 600 --buffer-size 600 --batch-size 16 --train-frequency 2 --gamma 0.5 --learning-rate 5e-4"
    )
    run = train(dqn, *flags.split(), "--eval-episodes", 5)
    assert scalars(run, "eval/mean_return")[-1][1] >= 11  # of 12; chance gives 6
