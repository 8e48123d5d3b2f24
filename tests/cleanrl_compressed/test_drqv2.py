import copy
import dataclasses
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import assert_same_gradients, ddpg, drqv2, interrupted_at, refusal, scalars, spaces, train, weights

from benchmark import _plain_drqv2 as plain
from rl_utils import cli

SHAPE = (3, 3, 20, 20)
SPACES = spaces(gym.spaces.Box(0, 255, SHAPE, np.uint8), gym.spaces.Box(-1, 1, (2,)))
WALKER = "dm_control/walker-walk-v0"


def pictures(count):
    return torch.randint(256, (count, *SHAPE), dtype=torch.uint8)


def test_the_shift_moves_each_stack_as_a_whole_and_repeats_the_edge():
    torch.manual_seed(0)
    obs = torch.randint(256, (400, 2, 3, 7, 9), dtype=torch.uint8)
    padded = np.pad(obs.numpy(), [(0, 0)] * 3 + [(2, 2)] * 2, mode="edge")
    found = []
    for whole, shifted in zip(padded, drqv2.random_shift(obs, 2).numpy(), strict=True):
        (offset,) = [(y, x) for y, x in np.ndindex(5, 5) if np.array_equal(whole[..., y : y + 7, x : x + 9], shifted)]
        found.append(offset)
    assert len(set(found)) == 25 and max(map(found.count, found)) < 35
    assert drqv2.random_shift(obs, 0).equal(obs)


def test_noise_is_clipped_and_the_clamp_lets_the_gradient_through():
    torch.manual_seed(0)
    actions = torch.full((2000, 1), 0.9, requires_grad=True)
    noisy = drqv2.smoothed(actions, torch.tensor(1.0), 0.3)
    noisy.sum().backward()
    assert noisy.min().item() == pytest.approx(0.6) and noisy.max() == 1 and actions.grad.eq(1).all()
    assert (noisy == 1).float().mean().item() == pytest.approx(0.46, abs=0.03)  # P(noise > 0.1)


def test_the_networks_have_the_papers_sizes_and_first_weights():
    agent = drqv2.Agent(spaces(gym.spaces.Box(0, 255, (3, 3, 84, 84), np.uint8), SPACES.single_action_space))
    assert agent.encoder.output_size == 39_200 and agent.critic.q1[2].weight.shape == (1024, 1024)
    kernels, rows = agent.encoder.convolutions[2].weight.flatten(1), agent.actor.trunk[0].weight
    torch.testing.assert_close(kernels @ kernels.T, 2 * torch.eye(32), atol=1e-5, rtol=0)
    torch.testing.assert_close(rows @ rows.T, torch.eye(50), atol=1e-5, rtol=0)


def test_both_losses_and_their_gradients_are_the_plain_versions_and_each_moves_its_own_weights():
    torch.manual_seed(0)
    args, sigma = drqv2.Args(), torch.tensor(0.4)
    agent, target = drqv2.Agent(SPACES, (2, 1), 8, 16), drqv2.Agent(SPACES, (2, 1), 8, 16).critic
    other, other_target = copy.deepcopy(agent), copy.deepcopy(target)
    dones, discounts = torch.tensor([0.0, 1, 0, 0, 1, 0]).view(6, 1), torch.rand(6, 1)
    batch = drqv2.Batch(pictures(6), torch.rand(6, 2), pictures(6), dones, torch.rand(6, 1), discounts, None)

    torch.manual_seed(1)
    loss, _, features = drqv2.critic_loss(agent, target, batch, sigma, args)
    policy_loss, _ = drqv2.actor_loss(agent, features, sigma, args)
    torch.manual_seed(1)
    plain_loss, plain_features = plain.critic_loss(other, other_target, batch, 0.4)
    plain_policy_loss = plain.actor_loss(other, plain_features, 0.4)
    torch.testing.assert_close((loss, policy_loss), (plain_loss, plain_policy_loss))

    loss.backward()
    plain_loss.backward()
    assert all(weight.grad is None for weight in (*agent.actor.parameters(), *target.parameters()))
    for part in ("encoder", "critic"):
        assert_same_gradients(getattr(agent, part).parameters(), getattr(other, part).parameters())
    agent.zero_grad()
    (policy_loss + plain_policy_loss).backward()
    assert all(weight.grad is None for weight in agent.encoder.parameters())
    assert_same_gradients(agent.actor.parameters(), other.actor.parameters())

    with_penalty = dataclasses.replace(args, saturation_penalty=0.5)
    without, charged = (drqv2.actor_loss(agent, features, sigma * 0, each)[0] for each in (args, with_penalty))
    torch.testing.assert_close(charged - without, 0.5 * agent.actor(features).atanh().square().mean())


@pytest.mark.slow
def test_training_is_the_plain_loop(monkeypatch):
    """Given the same batches and draws, three optimizers stepped in the official order reach the same weights."""
    seen, first, loss = [], [], drqv2.critic_loss

    def spy(agent, target, batch, sigma, args):
        first.append(copy.deepcopy(agent))
        seen.append((batch, sigma.item(), torch.get_rng_state()))
        return loss(agent, target, batch, sigma, args)

    monkeypatch.setattr(drqv2, "critic_loss", spy)
    run = train(drqv2, "--total-timesteps", 32, "--max-shift", 4, "--learning-rate", 1e-3, "--tau", 0.3)
    learner = plain.Learner(first[0], learning_rate=1e-3, tau=0.3)
    for batch, sigma, generator in seen:
        torch.set_rng_state(generator)
        learner.update(batch, sigma)
    assert [sigma for _, sigma, _ in seen] == pytest.approx([1 - 0.9 * step / 50 for step in range(21, 32, 2)])
    expected = torch.cat([weight.flatten() for weight in learner.agent.state_dict().values()])
    torch.testing.assert_close(weights(run), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("compression", ["residuals", "zstd-3"])
def test_windows_stop_at_a_termination_a_time_limit_and_the_write_position(compression):
    rb = drqv2.CompressedReplayBuffer(
        8, SPACES.single_observation_space, SPACES.single_action_space, compression=compression, gamma=0.5
    )
    for t in range(10):  # Step 3 terminates, step 5 is cut, and steps 8 and 9 overwrite 0 and 1.
        obs, next_obs = np.full((1, *SHAPE), t), np.full((1, *SHAPE), {3: 103, 5: 105}.get(t, t + 1))
        rb.add(obs, next_obs, [[t / 10, 0]], [t], [t == 3], truncations=[t == 5])
    batch = rb.get([2, 3, 4, 5, 6, 7, 0, 1])
    assert batch.observations[:, 0, 0, 0, 0].tolist() == [2, 3, 4, 5, 6, 7, 8, 9]
    assert batch.next_observations[:, 0, 0, 0, 0].tolist() == [103, 103, 105, 105, 9, 10, 10, 10]
    assert batch.rewards.flatten().tolist() == [3.5, 3, 6.5, 5, 11.5, 13.25, 12.5, 9]
    assert batch.discounts.flatten().tolist() == [0.25, 0.5, 0.25, 0.5, 0.125, 0.125, 0.25, 0.5]
    assert batch.dones.flatten().tolist() == [1, 1, 0, 0, 0, 0, 0, 0]


@pytest.mark.slow
def test_every_codec_gives_the_same_weights():
    runs = [train(drqv2, "--compression", name, run_dir=name) for name in ("residuals", "auto", "tiles", "none", "rle")]
    assert all(weights(run).equal(weights(runs[0])) for run in runs)


@pytest.mark.slow
def test_the_noise_follows_the_step_across_a_resume_and_an_extension_and_logs_give_frames(monkeypatch, capsys):
    seen, scale = {}, drqv2.noise_scale
    monkeypatch.setattr(drqv2, "noise_scale", lambda args, step: seen.setdefault(step, scale(args, step)))
    with interrupted_at(25):
        train(drqv2, "--total-timesteps", 40)
    run = train(drqv2, "--total-timesteps", 60, "--eval-episodes", 1)
    assert [seen[step] for step in (0, 25, 40, 50, 59)] == pytest.approx([1, 0.55, 0.28, 0.1, 0.1])
    assert weights(run).equal(weights(train(drqv2, run_dir="whole")))
    assert scalars(run, "charts/frames")[-1] == (60, 120) and "step 60 (frame 120)" in capsys.readouterr().err


@pytest.mark.slow
def test_it_learns_to_push_towards_the_dot():
    flags = "--total-timesteps 500 --action-repeat 1 --frame-stack 1 --n-step 1 --gamma 0 --batch-size 16"
    run = train(drqv2, *flags.split(), "--learning-rate", 2e-3, "--saturation-penalty", 0.01, "--eval-episodes", 3)
    assert scalars(run, "eval/mean_return")[-1][1] > 11  # of 14; a policy that does not look scores 0


def test_a_task_gets_its_own_settings_below_the_preset_and_what_is_typed(capsys):
    def settings(args):
        return args.n_step, args.batch_size, args.total_timesteps

    def typed(text):
        return settings(cli.parse(drqv2.Args, text.split()))

    assert typed("") == (3, 256, 550_000) and typed(f"--env-id {WALKER}") == (1, 512, 550_000)
    assert typed("--n-step 3 --env-id=dm_control/walker-run-v0") == (3, 512, 1_550_000)
    assert typed(f"--preset cpu --env-id {WALKER}") == typed("--preset cpu") != typed("")
    walker = drqv2.Args(env_id=WALKER)
    assert settings(walker) == (1, 512, 550_000) and settings(drqv2.Args(env_id=WALKER, n_step=3))[0] == 3
    assert settings(dataclasses.replace(walker, n_step=3)) == (3, 512, 550_000)
    assert settings(dataclasses.replace(walker, env_id="dm_control/cheetah-run-v0")) == (3, 256, 1_550_000)
    with pytest.raises(SystemExit):
        typed("--help")
    assert "walker-walk-v0 sets: --n-step 1, --batch-size 512" in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_a_tasks_settings_are_saved_and_resume_without_its_name(monkeypatch):
    monkeypatch.setitem(drqv2.TASKS, "Dot-v0", {"n_step": 2})
    with interrupted_at(30):
        train(drqv2)
    assert json.loads(Path("run/args.json").read_text())["n_step"] == 2
    assert weights(drqv2.train(drqv2.Args(resume="run"))).equal(weights(train(drqv2, run_dir="whole")))


def test_envs_that_cannot_be_played_are_refused_by_cause(capsys):
    assert "continuous and bounded" in refusal(capsys, train, drqv2, "--env-id", "CartPole-v1")
    assert "too small" in refusal(capsys, train, drqv2, "--image-size", 5)
    assert not Path("run").exists()


def test_ddpg_names_this_script_when_it_is_given_pictures(monkeypatch, capsys):
    train(ddpg, "--total-timesteps", 32, run_dir="states")
    assert "warning" not in capsys.readouterr().err
    monkeypatch.setattr(ddpg, "make_env", lambda env_id: drqv2.make_env("Dot-v0", image_size=8))
    train(ddpg, "--total-timesteps", 32)
    assert capsys.readouterr().err.count("drqv2_continuous_compressed.py") == 1
