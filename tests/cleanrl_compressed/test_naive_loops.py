"""Each script's `train`, against the same algorithm written naively: lists for a buffer, and one sample at a time.

The loops share only the networks' classes, `Envs` and the names of the random streams with the scripts.
"""

import copy
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ddpg, dqn, ppo, rainbow, rnnsac, weights
from torch.nn.utils import clip_grad_norm_

from rl_utils.envs import Envs

SEED = 3


class Wander(gym.Env):
    """Random observations and rewards that depend on the action. Episodes end by chance, or are cut at 5 steps."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def _observe(self):
        space = self.observation_space
        # A network gives all plain noise about the same value, so the brightness varies too.
        return (self.np_random.random() * self.np_random.uniform(space.low, space.high)).astype(space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        self.steps += 1
        reward = self.np_random.normal() + float(np.sum(action))
        return self._observe(), reward, self.np_random.random() < 0.15, self.steps == 5, {}


def pixels(env_id, **_):
    return Wander(gym.spaces.Box(0, 255, (4, 36, 36), np.uint8), gym.spaces.Discrete(3))


def motor(env_id):
    return Wander(gym.spaces.Box(-1, 1, (3,)), gym.spaces.Box(np.float32([-3, 0]), np.float32([3, 1])))


def levers(env_id, **_):
    return Wander(gym.spaces.Box(-1, 1, (3,)), gym.spaces.Discrete(3))


def flat(*networks):
    return torch.cat([value.flatten() for network in networks for value in network.state_dict().values()]).clone()


def compare(script, make_env, naive, monkeypatch, **flags):
    monkeypatch.setattr(script, "make_env", make_env)
    args = script.Args(seed=SEED, num_envs=2, async_envs=False, eval_episodes=0, device="cpu", run_dir="run", **flags)
    ours = weights(script.train(args))
    torch.manual_seed(SEED)
    rng, draws = np.random.default_rng([SEED, 1]), np.random.default_rng(SEED)
    start, end = naive(args, Envs(make_env, "", 2, SEED), rng, draws)
    assert (ours - end).norm() < 0.002 * (end - start).norm()


def take_step(envs, actions):
    """A dict for each env."""
    obs = torch.tensor(envs.observations)
    next_obs, rewards, terminated, truncated, _ = envs.step(actions)
    columns = obs, torch.tensor(actions), rewards.tolist(), torch.tensor(next_obs), terminated, terminated | truncated
    return [dict(zip(("s", "a", "r", "s2", "terminated", "ended"), row, strict=True)) for row in zip(*columns)]  # noqa: B905


def in_slot(rows, slot, capacity):
    """The number of the latest transition that went into a slot of a ring."""
    return max(number for number in range(len(rows)) if number % capacity == slot)


def window(rows, number, n_step):
    steps = rows[number::2][:n_step]
    ends = [k for k, row in enumerate(steps) if row["ended"]]
    return steps[: ends[0] + 1] if ends else steps


def descend(optimizer, loss, clipped=(), max_norm=None):
    optimizer.zero_grad()
    loss.backward()
    for network in clipped:
        clip_grad_norm_(network.parameters(), max_norm)
    optimizer.step()


def follow(target, trained, tau):
    for slow, fast in zip(target.parameters(), trained.parameters(), strict=True):
        slow.data = tau * fast.data + (1 - tau) * slow.data


def naive_dqn(args, envs, rng, draws):
    q = dqn.QNetwork(envs)
    target, start, rows = copy.deepcopy(q), flat(q), []
    optimizer = torch.optim.Adam(q.parameters(), args.learning_rate, eps=args.adam_eps)
    while len(rows) < args.total_timesteps:
        epsilon = np.interp(
            len(rows), [0, args.exploration_fraction * args.total_timesteps], [args.start_e, args.end_e]
        )
        random_actions, coins = rng.integers(3, size=2), rng.random(2)
        greedy = q(torch.tensor(envs.observations)).argmax(1).numpy()
        rows += take_step(envs, np.where(coins < epsilon, random_actions, greedy))
        for step in (len(rows) - 1, len(rows)):
            if step > args.learning_starts and step % args.train_frequency == 0:
                for _ in range(args.train_frequency if args.gradient_steps == -1 else args.gradient_steps):
                    loss = 0
                    for slot in draws.integers(min(len(rows), args.buffer_size), size=args.batch_size):
                        steps = window(rows, in_slot(rows, slot, args.buffer_size), args.n_step)
                        y = 0.0 if steps[-1]["terminated"] else target(steps[-1]["s2"][None]).max().item()
                        for row in reversed(steps):
                            y = row["r"] + args.gamma * y
                        error = (q(steps[0]["s"][None])[0, steps[0]["a"]] - y).abs()
                        loss += (error**2 / 2 if error < 1 else error - 0.5) / args.batch_size
                    descend(optimizer, loss, [q], args.max_grad_norm)
            if step > args.learning_starts and step % args.target_network_frequency == 0:
                follow(target, q, args.tau)
    return start, flat(q)


OFF_POLICY = {"total_timesteps": 48, "learning_starts": 12, "buffer_size": 21, "batch_size": 4, "gamma": 0.9}
VALUE_BASED = OFF_POLICY | {"train_frequency": 3, "target_network_frequency": 7, "adam_eps": 1e-3, "n_step": 2}


@pytest.mark.parametrize("flags", [{}, {"tau": 0.3, "gradient_steps": -1, "total_timesteps": 28, "n_step": 1}])
def test_dqn(flags, monkeypatch):
    common = {"learning_rate": 2e-3, "max_grad_norm": 0.7, "start_e": 0.9, "end_e": 0.2, "exploration_fraction": 0.5}
    compare(dqn, pixels, naive_dqn, monkeypatch, **VALUE_BASED | common | flags)


def naive_rainbow(args, envs, rng, draws):
    q = rainbow.QNetwork(envs, "data-efficient", 16, 7, -3, 6, 0.3)
    target, start, rows, z = copy.deepcopy(q), flat(q), [], torch.linspace(-3, 6, 7)
    optimizer = torch.optim.Adam(q.parameters(), args.learning_rate, eps=args.adam_eps)
    priorities, largest, size = {}, 1.0, args.buffer_size
    while len(rows) < args.total_timesteps:
        beta = np.interp(len(rows), [0, args.total_timesteps], [args.prioritized_replay_beta, 1])
        rows += take_step(envs, q(torch.tensor(envs.observations)).argmax(1).numpy())
        for number in range(len(rows)):
            steps = window(rows, number, args.n_step)
            if len(steps) == args.n_step or steps[-1]["ended"]:
                priorities.setdefault(number, largest)
        for step in (len(rows) - 1, len(rows)):
            if step > args.learning_starts and step % args.train_frequency == 0:
                held = sorted((n for n in priorities if n >= len(rows) - size), key=lambda n: n % size)
                chances = np.array([priorities[n] for n in held]) ** args.prioritized_replay_alpha
                chances /= chances.sum()
                picks = np.searchsorted(chances.cumsum(), (np.arange(4) + draws.random(4)) / 4)
                importance = (len(held) * chances[picks]) ** -beta
                windows = [window(rows, held[pick], args.n_step) for pick in picks]
                # A batch shares one draw of the noise, so each of these three passes takes all of it.
                s2 = torch.stack([steps[-1]["s2"] for steps in windows])
                best, next_p = q(s2).argmax(1), target.log_probabilities(s2).exp().detach()
                log_p, loss = q.log_probabilities(torch.stack([steps[0]["s"] for steps in windows])), 0
                for b, steps in enumerate(windows):
                    returns, mass = z * (not steps[-1]["terminated"]), torch.zeros(8)
                    for row in reversed(steps):
                        returns = row["r"] + args.gamma * returns
                    for position, p in zip((returns.clamp(-3, 6) + 3) / 1.5, next_p[b, best[b]], strict=True):
                        mass[int(position)] += p * (1 - position % 1)
                        mass[int(position) + 1] += p * (position % 1)
                    cross_entropy = -(mass[:7] * log_p[b, steps[0]["a"]]).sum()
                    loss += importance[b] / importance.max() * cross_entropy / 4
                    priorities[held[picks[b]]] = cross_entropy.item() + args.prioritized_replay_eps
                    largest = max(largest, priorities[held[picks[b]]])
                descend(optimizer, loss, [q], args.max_grad_norm)
            if step > args.learning_starts and step % args.target_network_frequency == 0:
                follow(target, q, args.tau)
    return start, flat(q)


def test_rainbow(monkeypatch):
    network = {"encoder": "data-efficient", "hidden_size": 16, "n_atoms": 7, "v_min": -3, "v_max": 6, "noisy_std": 0.3}
    replay = {"prioritized_replay_alpha": 0.9, "prioritized_replay_beta": 0.2, "prioritized_replay_eps": 0.5}
    learning = {"learning_rate": 1e-2, "max_grad_norm": 0.3, "tau": 0.7, "buffer_size": 16}
    compare(rainbow, pixels, naive_rainbow, monkeypatch, **VALUE_BASED | network | replay | learning)


def naive_ppo(args, envs, rng, draws):
    agent = ppo.Agent(envs)
    start, optimizer, size = flat(agent), torch.optim.Adam(agent.parameters(), eps=1e-5), 2 * args.num_steps
    for done in range(0, args.total_timesteps, size):
        optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - done / args.total_timesteps)
        old, rows = copy.deepcopy(agent).requires_grad_(False), []
        for _ in range(args.num_steps):
            logits = old(torch.tensor(envs.observations))[0].logits.numpy()
            rows += take_step(envs, (logits + rng.gumbel(size=(2, 3))).argmax(1))
        for number, row in reversed(list(enumerate(rows))):
            policy, value = old(row["s"][None])
            row["log_prob"], row["value"] = policy.log_prob(row["a"]), value.item()
            next_value = 0 if row["terminated"] else old(row["s2"][None])[1].item()
            later = 0 if row["ended"] or number + 2 >= size else rows[number + 2]["advantage"]
            row["advantage"] = row["r"] + args.gamma * next_value - row["value"] + args.gamma * args.gae_lambda * later
        for _ in range(args.update_epochs):
            for picks in draws.permutation(size).reshape(args.num_minibatches, -1):
                advantages = np.array([rows[pick]["advantage"] for pick in picks])
                loss = kl = 0
                for pick, advantage in zip(
                    picks, (advantages - advantages.mean()) / advantages.std(ddof=1), strict=True
                ):
                    row, clip = rows[pick], args.clip_coef
                    policy, value = agent(row["s"][None])
                    ratio, goal = (policy.log_prob(row["a"]) - row["log_prob"]).exp(), row["value"] + row["advantage"]
                    near = row["value"] + (value - row["value"]).clamp(-clip, clip)
                    loss -= min(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
                    loss += args.vf_coef * max((value - goal) ** 2, (near - goal) ** 2) / 2
                    loss -= args.ent_coef * policy.entropy()
                    kl += (ratio - 1 - ratio.log()).item() / len(picks)
                descend(optimizer, loss / len(picks), [agent], args.max_grad_norm)
            if args.target_kl is not None and kl > args.target_kl:
                break
    return start, flat(agent)


@pytest.mark.parametrize("target_kl", [None, 1e-4])
def test_ppo(target_kl, monkeypatch):
    flags = {"total_timesteps": 24, "num_steps": 6, "num_minibatches": 2, "update_epochs": 3, "target_kl": target_kl}
    flags |= {"gamma": 0.9, "gae_lambda": 0.6, "ent_coef": 0.3, "vf_coef": 0.2, "clip_coef": 0.15, "max_grad_norm": 1.5}
    compare(ppo, pixels, naive_ppo, monkeypatch, **flags)


def naive_ddpg(args, envs, rng, draws):
    actor, critic = ddpg.Actor(envs), ddpg.QNetwork(envs)
    target_actor, target_critic, start, rows = copy.deepcopy(actor), copy.deepcopy(critic), flat(actor, critic), []
    actor_adam, critic_adam = (torch.optim.Adam(net.parameters(), args.learning_rate) for net in (actor, critic))
    low, high, half_range = torch.tensor([[-3, 0], [3, 1], [3, 0.5]])
    while len(rows) < args.total_timesteps:
        if len(rows) < args.learning_starts:
            actions = envs.action_space.sample()
        else:
            noise = torch.tensor(rng.normal(0, args.exploration_noise, (2, 2))).float() * half_range
            actions = (actor(torch.tensor(envs.observations)) + noise).clamp(low, high).detach().numpy()
        rows += take_step(envs, actions)
        for step in (len(rows) - 1, len(rows)):
            if step <= args.learning_starts:
                continue
            slots = draws.integers(min(len(rows), args.buffer_size), size=4)
            batch, loss = [rows[in_slot(rows, slot, args.buffer_size)] for slot in slots], 0
            smoothing = (args.policy_noise * torch.randn(4, 2)).clamp(-args.noise_clip, args.noise_clip) * half_range
            for row, noise in zip(batch, smoothing, strict=True):
                next_action = (target_actor(row["s2"][None]) + noise).clamp(low, high)
                y = row["r"] + (
                    0 if row["terminated"] else args.gamma * target_critic(row["s2"][None], next_action).item()
                )
                loss += (critic(row["s"][None], row["a"][None]) - y) ** 2 / 4
            descend(critic_adam, loss)
            if step % args.policy_frequency == 0:
                descend(actor_adam, -sum(critic(row["s"][None], actor(row["s"][None])) for row in batch) / 4)
                follow(target_actor, actor, args.tau)
                follow(target_critic, critic, args.tau)
    return start, flat(actor, critic)


def test_ddpg(monkeypatch):
    flags = {"tau": 0.3, "policy_frequency": 3, "exploration_noise": 0.6, "policy_noise": 0.4, "noise_clip": 0.3}
    compare(ddpg, motor, naive_ddpg, monkeypatch, **OFF_POLICY | flags, learning_rate=1e-3)


def naive_rnnsac(args, envs, rng, draws):
    actor, *critics = (kind(envs, True, (12,), 8) for kind in (rnnsac.Actor, rnnsac.QNetwork, rnnsac.QNetwork))
    networks, targets, start = [actor, *critics], copy.deepcopy(critics), flat(actor)
    log_alpha = torch.tensor(math.log(args.alpha), requires_grad=True)
    rates = args.actor_learning_rate, args.critic_learning_rate, args.critic_learning_rate
    groups = [{"params": network.parameters(), "lr": rate} for network, rate in zip(networks, rates, strict=True)]
    optimizer = torch.optim.Adam([*groups, {"params": [log_alpha], "lr": args.alpha_learning_rate}])
    episodes, states, sequences = [[], []], torch.zeros(2, 3, 1, 16), []

    def outputs(network, state, earlier, steps):
        if earlier:
            state = network(torch.stack([row["s"] for row in earlier])[None], state)[1].detach()
        return network(torch.stack([*(row["s"] for row in steps), steps[-1]["s2"]])[None], state)[0][0]

    for taken in range(2, args.total_timesteps + 1, 2):
        before, logits = states.clone(), np.zeros((2, 3))
        for env, obs in enumerate(torch.tensor(envs.observations)):
            for index, network in reversed(list(enumerate(networks))):
                output, state = network(obs[None, None], before[env, index])
                logits[env], states[env, index] = output.detach().flatten().numpy(), state.detach()
        for env, row in enumerate(take_step(envs, (logits + rng.gumbel(size=(2, 3))).argmax(1))):
            episodes[env].append(row | {"states": before[env]})
            if row["ended"] or len(episodes[env]) % 3 == 0:
                first = (len(episodes[env]) - 1) // 3 * 3
                sequences.append((episodes[env][max(first - 2, 0) : first], episodes[env][first:]))
            if row["ended"]:
                episodes[env], states[env] = [], 0
            while sum(len(steps) for _, steps in sequences) > args.buffer_size:
                sequences.pop(0)
        for step in (taken - 1, taken):
            if step <= args.learning_starts or step % args.train_frequency:
                continue
            losses, alpha = [], log_alpha.exp().item()
            for earlier, steps in (sequences[pick] for pick in draws.integers(len(sequences), size=4)):
                stored = (earlier + steps)[0]["states"]
                logits, q_1, q_2 = (outputs(net, stored[i], earlier, steps) for i, net in enumerate(networks))
                target_q = torch.minimum(
                    *(outputs(net, stored[i + 1], earlier, steps) for i, net in enumerate(targets))
                )
                pi, log_pi = logits.softmax(1), F.log_softmax(logits, 1)
                for t, row in enumerate(steps):
                    next_value = (pi[t + 1] * (target_q[t + 1] - alpha * log_pi[t + 1])).sum().item()
                    y = row["r"] + (0 if row["terminated"] else args.gamma * next_value)
                    loss = (q_1[t, row["a"]] - y) ** 2 + (q_2[t, row["a"]] - y) ** 2
                    loss += (pi[t] * (alpha * log_pi[t] - torch.minimum(q_1[t], q_2[t]).detach())).sum()
                    entropy = -(pi[t] * log_pi[t]).sum().item()
                    losses.append(loss + log_alpha * (entropy - args.target_entropy_scale * math.log(3)))
            descend(optimizer, sum(losses) / len(losses), networks, args.max_grad_norm)
            for target, critic in zip(targets, critics, strict=True):
                follow(target, critic, args.tau)
    return start, flat(actor)


def test_rnnsac(monkeypatch):
    flags = {"layer_sizes": (12,), "lstm_size": 8, "sequence_length": 3, "burn_in": 2, "train_frequency": 3, "tau": 0.4}
    flags |= {"actor_learning_rate": 0.02, "critic_learning_rate": 0.03, "alpha_learning_rate": 0.1, "alpha": 0.5}
    compare(rnnsac, levers, naive_rnnsac, monkeypatch, **OFF_POLICY | flags)
