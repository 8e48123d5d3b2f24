import copy
import itertools
import json
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import refusal, rnnsac, scalars, spaces, train, weights

from rl_utils.models import save_model

STATE = 3 * 2 * rnnsac.HIDDEN


def naive_sequences(episode, length, burn_in, state_size):
    """An episode's steps (obs, next_obs, action, reward, terminated, state) as padded sequences."""
    for start in range(0, len(episode), length):
        steps, blank = episode[start : start + length], np.zeros_like(episode[0][0])
        padding = length - len(steps)
        yield (
            episode[start - burn_in][5] if start else np.zeros(state_size),
            [step[0] for step in episode[start - burn_in : start]] if start else [blank] * burn_in,
            start > 0,
            [steps[0][0]] + [step[1] for step in steps] + [blank] * padding,
            *([step[field] for step in steps] + [0] * padding for field in (2, 3, 4)),
            [1] * len(steps) + [0] * padding,
        )


@pytest.mark.parametrize("compression", ["none", "delta", "zstd-3"])
@pytest.mark.parametrize(("length", "burn_in"), [(20, 0), (20, 4), (4, 4), (1, 0)])
@pytest.mark.parametrize("capacity", [45, 1000])
def test_sequences_match_a_naive_buffer(compression, length, burn_in, capacity):
    rng, width = np.random.default_rng(0), 300  # wide, so that blocks fill and are dropped
    options = {"n_envs": 2, "compression": compression, "sequence_length": length, "burn_in": burn_in}
    rb = rnnsac.CompressedSequenceBuffer(capacity, gym.spaces.Box(-9, 9, (width,)), 5, **options)
    ends = [itertools.cycle([n == k - 1 for k in order for n in range(k)]) for order in ([1, 3, 20, 47], [21, 40, 1])]
    episodes, expected = [[], []], []
    obs = rng.normal(size=(2, width))
    for step in range(150):
        next_obs, ended = rng.normal(size=(2, width)), np.array([next(flags) for flags in ends])
        terminated = ended & (rng.random(2) < 0.5)
        actions, rewards, states = rng.integers(9, size=2), rng.normal(size=2), rng.normal(size=(2, 5))
        rb.add(obs, next_obs, actions, rewards, terminated, ended & ~terminated, states)
        for env, episode in enumerate(episodes):
            episode.append((obs[env], next_obs[env], actions[env], rewards[env], terminated[env], states[env]))
            if ended[env] or len(episode) % length == 0:
                expected.append(list(naive_sequences(episode, length, burn_in, 5))[-1])
            if ended[env]:
                episode.clear()
        while sum(sum(sequence[-1]) for sequence in expected) > capacity:
            expected.pop(0)
        same_reset = step % 3 == 0  # a reset to the final observation must still begin an episode
        obs = next_obs if same_reset else np.where(ended[:, None], rng.normal(size=(2, width)), next_obs)
        assert len(rb) == sum(sum(sequence[-1]) for sequence in expected)
        if step % 10 == 9:
            for field, want in zip(rb.get(range(len(expected))), zip(*expected, strict=True), strict=True):
                assert field.numpy().tobytes() == np.array(want, field.numpy().dtype).tobytes()


def networks():
    torch.manual_seed(0)
    shapes = spaces(gym.spaces.Box(-9, 9, (3,)), gym.spaces.Discrete(2))
    actor, *rest = (network(shapes) for network in [rnnsac.Actor] + [rnnsac.QNetwork] * 4)
    return actor, rest[:2], rest[2:]


@pytest.mark.parametrize("burn_in", [0, 4])
@pytest.mark.parametrize(("steps", "terminated"), [(1, True), (3, False), (20, True), (27, False)])
def test_losses_match_a_step_by_step_calculation_over_the_whole_episode(burn_in, steps, terminated):
    actor, critics, targets = networks()
    if steps > 20:  # only then is a stored state used, and the targets borrow the critics'
        targets = copy.deepcopy(critics)
    rng, alpha, args = np.random.default_rng(0), 0.3, rnnsac.Args(gamma=0.9, target_entropy_scale=0.5)
    obs, actions, rewards = rng.normal(size=(steps + 1, 1, 3)), rng.integers(2, size=steps), rng.normal(size=steps)
    rb = rnnsac.CompressedSequenceBuffer(100, gym.spaces.Box(-9, 9, (3,)), STATE, burn_in=burn_in)
    memories, outputs = torch.ones(1, 5, 2 * rnnsac.HIDDEN), []  # left over from an earlier episode
    for t in range(steps + 1):
        states, last = memories[:, :3].flatten(1).numpy().copy(), t == steps - 1
        everyone = enumerate((actor, *critics, *targets))
        now, continues = torch.tensor(obs[t]), torch.tensor([t > 0])
        outputs.append([rnnsac._one_step(net, now, continues, memories[:, i])[0].numpy() for i, net in everyone])
        if t < steps:
            rb.add(obs[t], obs[t + 1], [actions[t]], [rewards[t]], [last and terminated], [last], states * (t > 0))

    logits, q1, q2, target1, target2 = np.array(outputs, float).swapaxes(0, 1)
    probs = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    critic_loss = actor_loss = entropy = 0
    for t in range(steps):
        value = probs[t + 1] @ (np.minimum(target1[t + 1], target2[t + 1]) - alpha * np.log(probs[t + 1]))
        target = rewards[t] + (0 if terminated and t == steps - 1 else 0.9 * value)
        critic_loss += ((q1[t, actions[t]] - target) ** 2 + (q2[t, actions[t]] - target) ** 2) / steps
        actor_loss += probs[t] @ (alpha * np.log(probs[t]) - np.minimum(q1[t], q2[t])) / steps
        entropy -= probs[t] @ np.log(probs[t]) / steps

    batch = rb.get(range(math.ceil(steps / 20)))
    padding = batch.mask == 0
    batch.rewards[padding], batch.observations[:, 1:][padding] = 1e3, 7  # whatever is here must not count
    batch.burn_in[batch.continues == 0] = 7
    losses = rnnsac.sac_losses(actor, critics, targets, torch.tensor(math.log(alpha)), batch, args)
    expected = critic_loss, actor_loss, math.log(alpha) * (entropy - 0.5 * math.log(2))
    assert [loss.item() for loss in losses.values()] == pytest.approx(expected, rel=1e-4)


def continuing_batch():
    ones = torch.ones(2, 5)
    history = torch.randn(2, STATE), torch.randn(2, 4, 3, requires_grad=True), torch.ones(2), torch.randn(2, 6, 3)
    return rnnsac.Batch(*history, ones.long(), ones, 0 * ones, ones)


def test_each_loss_reaches_only_its_own_weights_and_never_the_burn_in():
    actor, critics, targets = networks()
    batch, log_alpha = continuing_batch(), torch.zeros((), requires_grad=True)
    probes = critics[1].head.weight, actor.head.weight, log_alpha, targets[0].head.weight, batch.burn_in
    for own, loss in enumerate(rnnsac.sac_losses(actor, critics, targets, log_alpha, batch, rnnsac.Args()).values()):
        gradients = torch.autograd.grad(loss, probes, allow_unused=True, retain_graph=True)
        assert [index for index, gradient in enumerate(gradients) if gradient is not None] == [own]


def test_zero_init_states_ignores_the_stored_state():
    nets, batch = networks(), continuing_batch()

    def loss(batch, **flags):
        return rnnsac.sac_losses(*nets, torch.zeros(()), batch, rnnsac.Args(**flags))["losses/qf_loss"]

    assert loss(batch, zero_init_states=True) == loss(batch._replace(states=0 * batch.states)) != loss(batch)


def test_the_env_hides_the_velocities_and_shows_the_last_action_and_reward():
    ours, full = rnnsac.make_env("StatelessCartPole-v1"), gym.make("CartPole-v1")
    scale = 4 / np.array([4.8, math.radians(24)])
    assert ours.reset(seed=0)[0] == pytest.approx([*full.reset(seed=0)[0][[0, 2]] * scale, 0, 0, 0])
    assert ours.step(1)[0] == pytest.approx([*full.step(1)[0][[0, 2]] * scale, 0, 1, 1])
    assert gym.spec("StatelessCartPole-v1").max_episode_steps == 500


def test_without_memory_the_past_does_not_matter():
    network, obs = (
        rnnsac.Actor(spaces(gym.spaces.Box(-9, 9, (3,)), gym.spaces.Discrete(2)), False),
        torch.randn(2, 5, 3),
    )
    whole, last = (network(seen, torch.randn(2, 128))[0][:, -1] for seen in (obs, obs[:, -1:]))
    torch.testing.assert_close(whole, last)


def test_evaluation_resets_the_state_between_episodes():
    env = rnnsac.make_env("StatelessCartPole-v1")
    torch.manual_seed(1)
    actor = rnnsac.Actor(spaces(env.observation_space, env.action_space))
    for weight in actor.parameters():
        weight.data *= 6  # so that the state decides the actions
    save_model(actor, "actor.cleanrl_model")
    arguments = "actor.cleanrl_model", rnnsac.make_env, "StatelessCartPole-v1", 8
    assert rnnsac.evaluate(*arguments, num_envs=1) == rnnsac.evaluate(*arguments, num_envs=8)


@pytest.mark.slow
def test_stop_return_ends_the_run():
    run = train(rnnsac, "--total-timesteps", 5000, "--learning-starts", 5000, "--stop-return", 12)
    status = json.loads((run / "status.json").read_text())
    assert status["finished"] and 200 < status["step"] < 1000


@pytest.mark.slow
def test_compression_does_not_change_the_weights():
    flags = "--total-timesteps", 640, "--learning-starts", 600, "--num-envs", 1, "--buffer-size", 640  # fills a block
    assert weights(train(rnnsac, *flags, run_dir="a")).equal(weights(train(rnnsac, *flags, "--compression", "none")))


class Recall(gym.Env):
    """Shows a sign once, and pays for repeating it two steps later. Its actions are 5 and 6."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2, start=5)

    def __init__(self, render_mode=None):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = self.np_random.integers(2), 0
        return np.float32([2 * self.cue - 1]), {}

    def step(self, action):
        self.steps += 1
        return np.float32([0]), float(self.steps == 3 and action == 5 + self.cue), self.steps == 3, False, {}


gym.register("Recall-v0", Recall)


@pytest.mark.slow
def test_it_learns_to_remember():
    flags = "--env-id Recall-v0 --total-timesteps 900 --buffer-size 900 --batch-size 32 --sequence-length 3 --burn-in 0"
    assert scalars(train(rnnsac, *flags.split(), "--eval-episodes", 20), "eval/mean_return")[-1][1] == 1


@pytest.mark.parametrize(("env_id", "cause"), [("Pendulum-v1", "discrete actions"), ("FrozenLake-v1", "flat Box")])
def test_other_spaces_are_refused(env_id, cause, capsys):
    assert cause in refusal(capsys, train, rnnsac, "--env-id", env_id)
