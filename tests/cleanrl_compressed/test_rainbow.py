import copy
import dataclasses
import json
import math
import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tyro
from helpers import interrupted_at, main, rainbow, refusal, spaces, train, weights

from rl_utils import cli
from rl_utils.errors import UserError
from rl_utils.layers import PatchEncoder

SUPPORT = torch.linspace(-2, 2, 5)
FRAMES = gym.spaces.Box(0, 255, (2, 8, 8), np.uint8)


def frame(value):
    return np.full(FRAMES.shape, value % 256, np.uint8)


def buffer(size, **options):
    return rainbow.CompressedReplayBuffer(size, FRAMES, gym.spaces.Discrete(3), seed=0, **options)


def fill(rb, count, start=0):
    for t in range(start, start + count):
        rb.add([frame(t)], [frame(t + 1)], [0], [t], [False])
    return rb


def frequencies(rb, draws=200):
    numbers = np.concatenate([rb.sample(64).indices for _ in range(draws)])
    return {int(number): count / len(numbers) for number, count in zip(*np.unique(numbers, return_counts=True))}  # noqa: B905


@pytest.mark.parametrize(
    ("returns", "expected"),
    [
        ([-2, -1, 0, 1, 2], [0.1, 0.2, 0.3, 0.15, 0.25]),  # each exactly on an atom
        ([-9, -2.5, 2, 3, 70], [0.3, 0, 0, 0, 0.7]),  # beyond either end
        ([1] * 5, [0, 0, 0, 1, 0]),  # a termination with a reward on an atom
        ([0.25] * 5, [0, 0, 0.75, 0.25, 0]),  # a termination between two
        ([-1.5, -0.5, 0.5, 1.5, 2.5], [0.05, 0.15, 0.25, 0.225, 0.325]),
    ],
)
def test_projection_worked_on_paper(returns, expected):
    probabilities = torch.tensor([[0.1, 0.2, 0.3, 0.15, 0.25]])
    projected = rainbow.project(torch.tensor([returns], dtype=torch.float32), probabilities, SUPPORT)
    assert projected[0].tolist() == pytest.approx(expected, abs=1e-6)


def test_loss_against_a_loop_over_atoms():
    torch.manual_seed(0)
    envs = spaces(gym.spaces.Box(0, 255, (4, 36, 36), np.uint8), gym.spaces.Discrete(4))
    online, target = (rainbow.QNetwork(envs, "data-efficient", 16, 5, -2, 2).eval() for _ in range(2))
    for network in (online, target):
        network.advantage_head[2].weight_mu.data *= 300  # so that the best action depends on the state
    obs, next_obs = torch.randint(0, 256, (2, 12, 4, 36, 36), dtype=torch.uint8)
    dones, rewards = (torch.arange(12) % 3 == 0).float()[:, None], torch.linspace(-3, 2.5, 12)[:, None]
    batch = rainbow.Batch(obs, torch.arange(12)[:, None] % 4, next_obs, dones, rewards, torch.rand(12, 1), None, None)
    losses, q_values = rainbow.categorical_loss(online, target, batch)

    def distribution(network, frames):
        hidden = network.network(frames[None] / 255)
        advantages = network.advantage_head(hidden).reshape(4, 5)
        return (network.value_head(hidden) + advantages - advantages.mean(0)).softmax(1).detach()

    assert (online(next_obs).argmax(1) != target(next_obs).argmax(1)).any()
    for b in range(12):
        best = (distribution(online, next_obs[b]) @ SUPPORT).argmax()
        mass = torch.zeros(6)
        for z, p in zip(SUPPORT, distribution(target, next_obs[b])[best], strict=True):
            position = float((rewards[b] + (0 if dones[b] else batch.discounts[b] * z)).clamp(-2, 2)) + 2
            below = math.floor(position)
            mass[below] += p * (below + 1 - position)
            mass[below + 1] += p * (position - below)
        taken = distribution(online, obs[b])[b % 4]
        assert losses[b].item() == pytest.approx(-(mass[:5] * taken.log()).sum().item(), rel=1e-3)
        assert q_values[b].item() == pytest.approx((taken @ SUPPORT).item(), abs=1e-4)


def test_the_data_efficient_encoder_equals_two_plain_convolutions():
    envs = spaces(gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(2))
    network, frames = rainbow.QNetwork(envs, "data-efficient"), torch.randint(0, 256, (3, 4, 84, 84), dtype=torch.uint8)
    first, second, seen = network.network[0], network.network[2], []
    network.value_head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    network(frames)
    plain = F.conv2d(F.conv2d(frames / 255, first.weight, first.bias, 5).relu(), second.weight, second.bias, 5).relu()
    assert isinstance(network.network, PatchEncoder) and seen[0].shape == (3, 576)
    torch.testing.assert_close(seen[0], plain.flatten(1))
    weights = list(network.network.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(x.square().mean(), weights) for x in (seen[0], plain)))


def test_noise_is_factorised_in_training_and_off_in_evaluation():
    layer, x = rainbow.NoisyLinear(4, 3, 0.5), torch.randn(2, 4)
    assert layer.weight_sigma.unique().tolist() == layer.bias_sigma.unique().tolist() == [0.25]
    torch.manual_seed(1)
    f = torch.tensor([math.copysign(math.sqrt(abs(value)), value) for value in torch.randn(7)])
    torch.manual_seed(1)
    expected = x @ (layer.weight_mu + 0.25 * f[4:, None] * f[None, :4]).T + layer.bias_mu + 0.25 * f[4:]
    torch.testing.assert_close(layer(x), expected)
    assert not layer(x).equal(layer(x))
    torch.testing.assert_close(layer.eval()(x), x @ layer.weight_mu.T + layer.bias_mu)


def test_a_run_acts_with_noise_and_evaluates_without(toy_pixels, monkeypatch):
    modes, act = [], rainbow.epsilon_greedy
    monkeypatch.setattr(rainbow, "epsilon_greedy", lambda q, *a: modes.append((q.training, a[2])) or act(q, *a))
    train(rainbow, "--eval-episodes", 1)
    assert modes == [(True, 0)] * 60 + [(False, 0.001)] * 12


@pytest.mark.slow
@pytest.mark.parametrize(("n_envs", "n_step", "size"), [(1, 1, 7), (1, 3, 10), (3, 4, 23), (2, 5, 10), (1, 20, 50)])
@pytest.mark.parametrize("compression", ["zstd-3", "tiles"])
def test_windows_and_drawable_transitions_against_lists(n_envs, n_step, size, compression):
    rng, rb = (
        np.random.default_rng(n_step),
        buffer(size, n_envs=n_envs, n_step=n_step, gamma=0.9, compression=compression),
    )
    rows, now = [], rng.integers(256, size=n_envs)  # a row: obs, next_obs, reward, terminated, is the last, action
    for _ in range(120):
        after, rewards, actions = (now + 1) % 256, rng.normal(size=n_envs), rng.integers(3, size=n_envs)
        terminated, truncated = rng.random((2, n_envs)) < 0.06
        rb.add([*map(frame, now)], [*map(frame, after)], actions, rewards, terminated, truncations=truncated)
        rows += zip(now, after, rewards, terminated, terminated | truncated, actions, strict=True)
        now = np.where(terminated, after + 7, after) % 256  # after a truncation, the reset shows the same frame

        held = range(max(len(rows) - size, 0), len(rows))
        batch = rb.get(held)
        for b, number in enumerate(held):
            window = []
            for row in rows[number::n_envs][:n_step]:
                window.append(row)
                if row[4]:
                    break
            assert batch.observations[b].unique().item() == window[0][0] and batch.actions[b] == window[0][5]
            assert batch.next_observations[b].unique().item() == window[-1][1]
            assert batch.rewards[b].item() == pytest.approx(sum(0.9**k * r[2] for k, r in enumerate(window)), abs=1e-5)
            assert batch.discounts[b].item() == pytest.approx(0.9 ** len(window))
            assert batch.dones[b] == window[-1][3]
            assert (rb.tree.leaves[number % size] > 0) == (len(window) == n_step or window[-1][4])


@pytest.mark.parametrize(("size", "added"), [(1, 3), (13, 5), (13, 13), (13, 200), (16, 40), (7, 99)])
def test_draws_and_weights_follow_the_priorities(size, added):
    rb = fill(buffer(size, n_step=1, alpha=0.5), added)
    held = np.arange(max(added - size, 0), added)
    rb.update_priorities(held, (held % 5 + 1.0) ** 2)
    chances = (held % 5 + 1) / (held % 5 + 1).sum()
    assert frequencies(rb, 60) == pytest.approx(dict(zip(held.tolist(), chances, strict=True)), abs=0.005)
    batch = rb.sample(64, beta=0.7)
    expected = (len(held) * chances[batch.indices - held[0]]) ** -0.7
    assert batch.weights.tolist() == pytest.approx(expected / expected.max(), rel=1e-5)
    assert batch.rewards.flatten().tolist() == batch.indices.tolist()


def test_sums_do_not_drift_and_no_point_finds_an_empty_slot():
    rng, tree = np.random.default_rng(0), rainbow.SumTree(1001)
    for _ in range(300):
        tree.set(rng.integers(600, size=500), 10 ** rng.uniform(-12, 12, 500))
    tree.set(np.arange(600), np.where(np.arange(600) % 3, 0, 0.125))
    assert tree.total == 25
    slots = tree.find(np.array([0, 25, 25.1, np.nextafter(25, 0), *np.arange(0, 25, 0.125)]))
    assert set(slots) == set(range(0, 600, 3))


def test_a_repeated_slot_an_overwritten_slot_and_a_new_transition():
    rb = fill(buffer(4, n_step=1, alpha=1, eps=0.5), 4)
    rb.update_priorities([2, 3, 2], torch.tensor([9.5, 0, 3.5]))
    assert rb.tree.leaves.tolist() == [1, 1, 4, 0.5] and rb.tree.total == 6.5
    fill(rb, 1, start=4)  # overwrites number 0, and gets the largest priority so far
    rb.update_priorities([0, 1], [99, 1.5])
    assert rb.tree.leaves.tolist() == [10, 2, 4, 0.5]
    for bad in (np.nan, np.inf, -1):
        with pytest.raises(UserError, match="negative or not finite"):
            rb.update_priorities([1, 2], [7, bad])
    assert rb.tree.leaves.tolist() == [10, 2, 4, 0.5]


def test_nothing_is_drawn_before_a_window_is_complete():
    rb = fill(buffer(9, n_step=3), 2)
    with pytest.raises(ValueError, match="all of its n steps"):
        rb.sample(1)
    assert frequencies(fill(rb, 1, start=2), 1) == {0: 1}
    assert set(frequencies(fill(rb, 1, start=50), 1)) == {0, 1, 2}  # a reset that the buffer was not told of


def test_copies_of_a_buffer_go_on_alike():
    rb = fill(buffer(11), 30)
    rb.update_priorities([20, 25], [5, 0.1])
    loaded = fill(buffer(11), 40, start=100)
    loaded.load_state_dict(rb.state_dict())
    others = [loaded, copy.deepcopy(rb), pickle.loads(pickle.dumps(rb))]
    expected = fill(rb, 2, start=30).sample(32)
    for other in others:
        assert all(np.array_equal(a, b) for a, b in zip(fill(other, 2, start=30).sample(32), expected, strict=True))


@pytest.mark.slow
def test_every_codec_and_a_resumed_run_give_the_same_weights(toy_pixels):
    flags = "--num-envs", 2, "--encoder", "data-efficient"
    expected = weights(train(rainbow, *flags, "--compression", "none", run_dir="none"))
    for index, codec in enumerate(
        ["tiles", "residuals", "auto", "delta", "zstd-3", "gzip1", "igzip0", "lz4-frame", "lz4-block", "rle"]
    ):
        with interrupted_at(30 + 2 * index):
            train(rainbow, *flags, "--compression", codec, run_dir=codec)
        main(rainbow, "--resume", codec)
        assert weights(codec).equal(expected), codec


def test_the_preset_and_the_flags_that_beat_it(capsys):
    def settings(args):
        return args.n_step, args.learning_starts, args.gamma

    assert settings(rainbow.Args()) == (3, 80_000, 0.99)
    preset = rainbow.Args(preset="atari100k")
    assert settings(preset) == settings(tyro.cli(rainbow.Args, args=["--preset", "atari100k"])) == (20, 1600, 0.99)
    for args in (
        cli.parse(rainbow.Args, ["--n-step", "3", "--preset", "atari100k", "--gamma", "0.5"]),
        rainbow.Args(preset="atari100k", n_step=3, gamma=0.5),
        dataclasses.replace(preset, n_step=3, gamma=0.5),
    ):
        assert settings(args) == (3, 1600, 0.5)
    with pytest.raises(SystemExit):
        cli.parse(rainbow.Args, ["--help"])
    text = "".join(capsys.readouterr().out.split())
    assert "--presetatari100ksets:--total-timesteps100000" in text and "--n-step20" in text


@pytest.mark.slow
def test_a_run_records_the_presets_values_and_its_model_needs_no_flags(toy_pixels, capsys):
    train(rainbow, "--preset", "atari100k", "--n-atoms", 11)
    saved = json.loads(Path("run/args.json").read_text())
    assert (saved["n_step"], saved["hidden_size"], saved["total_timesteps"]) == (20, 256, 60)
    main(rainbow, "--resume", "run", "--total-timesteps", 64)
    assert "--n-step cannot change" in refusal(capsys, main, rainbow, "--resume", "run", "--n-step", 3)
    assert len(rainbow.evaluate("run/rainbow_atari_compressed.cleanrl_model", rainbow.make_env, "toy", 2)) == 2


def test_the_episode_cap_truncates_a_whole_game():
    env = rainbow.make_env("PongNoFrameskip-v4", max_episode_steps=5)
    env.reset(seed=0)  # presses FIRE, which is one step
    *_, (_, _, terminated, truncated, info) = (env.step(0) for _ in range(4))
    assert (terminated, truncated, info["episode"]["l"]) == (False, True, 5)


@pytest.mark.slow
def test_it_learns(toy_pixels):
    flags = "--total-timesteps 500 --train-frequency 1 --batch-size 16 --learning-rate 1e-3 --gamma 0.5"
    train(rainbow, *flags.split(), "--encoder", "data-efficient", "--hidden-size", 32, "--buffer-size", 500)
    assert np.mean(rainbow.evaluate("run/rainbow_atari_compressed.cleanrl_model", rainbow.make_env, "toy", 5)) > 11
