"""Proximal policy optimisation on Atari, with a losslessly compressed rollout.

Paper: Schulman et al. (2017), Proximal Policy Optimization Algorithms, arXiv:1707.06347

    python ppo_atari_compressed.py --compression zstd-3
    python ppo_atari_compressed.py --env-id BreakoutNoFrameskip-v4 --run-dir runs/breakout-ppo
    python ppo_atari_compressed.py --evaluate runs/breakout-ppo --capture-video
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

from rl_utils import atari, checkpoint, cli
from rl_utils.clips import NO_KEY, ClipStore
from rl_utils.errors import UserError
from rl_utils.evaluation import Games
from rl_utils.flags import AutoSwitch, Fraction, NonNegativeFloat, PositiveFloat, PositiveInt, RunArgs, StickyActions
from rl_utils.hardware import scale_pixels, to_device, to_numpy
from rl_utils.models import load_model
from rl_utils.run import Run


@dataclass(kw_only=True)
class Args(RunArgs):
    """Proximal policy optimisation on Atari, with a losslessly compressed rollout."""

    algorithm = "PPO"

    exp_name: str = Path(__file__).stem
    env_id: str = "MsPacmanNoFrameskip-v4"
    compression: str = "zstd-3"
    total_timesteps: PositiveInt = 10_000_000
    eval_frequency: PositiveInt = 250_000
    num_envs: PositiveInt = 8
    async_envs: AutoSwitch = None

    frame_stack: PositiveInt = 4
    """how many frames make one observation"""
    sticky_actions: StickyActions = None
    """the chance that the emulator repeats an action; 0.25 if typed bare, and by default the env id's own"""

    learning_rate: PositiveFloat = 2.5e-4
    """Adam's step size"""
    anneal_lr: bool = True
    """lower the step size linearly over the run"""
    max_grad_norm: PositiveFloat = 0.5
    """gradients are scaled down to this norm"""
    gamma: Fraction = 0.99
    """the discount factor"""
    gae_lambda: Fraction = 0.95
    """the advantage estimate's lambda: 0 trusts the critic, 1 trusts the rewards"""
    num_steps: PositiveInt = 128
    """steps that each env takes in one rollout"""
    num_minibatches: PositiveInt = 4
    """updates in one epoch"""
    update_epochs: PositiveInt = 4
    """passes over each rollout"""
    norm_adv: bool = True
    """standardise the advantages of each minibatch"""
    clip_coef: PositiveFloat = 0.1
    """how far the probability ratio may move from 1 before its gradient is cut"""
    clip_vloss: bool = True
    """also clip how far the value may move, by clip_coef"""
    ent_coef: NonNegativeFloat = 0.01
    """the weight of the entropy bonus"""
    vf_coef: NonNegativeFloat = 0.5
    """the weight of the value loss"""
    target_kl: PositiveFloat | None = None
    """skip a rollout's remaining epochs once the policy has moved this far"""

    def check(self) -> None:
        super().check()
        rollout = self.num_envs * self.num_steps
        if self.num_minibatches > rollout:
            raise UserError(f"--num-minibatches cannot exceed one rollout: --num-envs x --num-steps is {rollout}")
        if self.total_timesteps < rollout:
            raise UserError(f"--total-timesteps must cover one rollout: --num-envs x --num-steps is {rollout}")


def make_env(
    env_id: str, render_mode: str | None = None, frame_stack: int = 4, sticky_actions: float | None = None
) -> gym.Env:
    """Training, evaluation and video all use this. Any env that gives uint8 (frames, height, width) will do."""
    env = atari.make(env_id, render_mode, sticky_actions)
    # Up to 30 no-ops at reset, 4 frames a step with the last two max-pooled, 84x84 gray.
    env = gym.wrappers.AtariPreprocessing(env)
    env = gym.wrappers.RecordEpisodeStatistics(env)  # below the next three, so it scores whole, unclipped games
    env = atari.EpisodicLife(env)
    env = atari.FireOnReset(env)
    env = gym.wrappers.TransformReward(env, lambda reward: np.sign(float(reward)))
    return gym.wrappers.FrameStackObservation(env, frame_stack)


class Batch(NamedTuple):
    observations: torch.Tensor  # (batch, *shape), in the space's dtype
    actions: torch.Tensor  # (batch, action size)
    old_values: torch.Tensor  # (batch,), like the rest
    old_log_prob: torch.Tensor
    advantages: torch.Tensor
    returns: torch.Tensor


class CompressedRolloutBuffer:
    """`buffer_size` steps of each env, with frames in compressed clips. It can replace SB3's RolloutBuffer."""

    def __init__(
        self,
        buffer_size: int,
        observation_space: gym.Space,
        action_space: gym.Space,
        device: torch.device | str = "cpu",
        *,
        n_envs: int = 1,
        compression: str = "zstd-3",
        stack_axis: int | None = 0,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        seed: int | None = None,
    ) -> None:
        if buffer_size < 1 or n_envs < 1:
            raise ValueError(f"need buffer_size >= 1 and n_envs >= 1: {buffer_size=}, {n_envs=}")
        self.capacity, self.device = buffer_size * n_envs, torch.device(device)
        self._n_envs, self._gamma, self._gae_lambda = n_envs, gamma, gae_lambda
        self._rng = np.random.default_rng(seed)
        self._clips = ClipStore(observation_space.shape, observation_space.dtype, compression, stack_axis)
        action_dtype = np.float32 if action_space.dtype == np.float64 else action_space.dtype
        shape = (buffer_size, n_envs)
        self._keys = np.zeros(shape, np.int64)  # where the clips hold obs
        self._actions = np.zeros((*shape, math.prod(action_space.shape or ())), action_dtype)
        self._episode_starts = np.zeros(shape, bool)
        self._rewards, self._log_probs, self.values, self.advantages = np.zeros((4, *shape), np.float32)
        self.reset()

    def reset(self) -> None:
        self._clips.clear()
        self._steps, self._has_advantages = 0, False

    def __len__(self) -> int:
        return self._steps * self._n_envs

    @property
    def nbytes(self) -> int:
        """All the memory that the held transitions take. Steps not yet written cost none."""
        floats = (self._rewards, self._log_probs, self.values, self.advantages)
        columns = (self._keys, self._actions, self._episode_starts, *floats)
        return self._clips.nbytes + sum(column[: self._steps].nbytes for column in columns)

    @property
    def uncompressed_nbytes(self) -> int:
        return len(self) * self._clips.observation_nbytes

    @property
    def returns(self) -> np.ndarray:
        return self.advantages + self.values

    def add(self, obs: Any, actions: Any, rewards: Any, episode_starts: Any, values: Any, log_probs: Any) -> None:
        """Add one step of each env. After a time limit, `rewards` must include gamma * V(final observation)."""
        if len(self) == self.capacity:
            raise ValueError("the rollout is full: call reset() first")
        clips, step = self._clips, self._steps
        obs = clips.check(obs, self._n_envs)
        columns = self._actions, self._rewards, self._episode_starts, self.values, self._log_probs
        for column, row in zip(columns, (actions, rewards, episode_starts, values, log_probs), strict=True):
            column[step] = to_numpy(row).reshape(column.shape[1:])
        for env in range(self._n_envs):
            key = self._keys[step - 1, env] if step else NO_KEY
            if self._episode_starts[step, env] or clips.is_full(key):
                clips.close(key)
                self._keys[step, env] = clips.start(obs[env])
            else:
                self._keys[step, env] = clips.append(key, obs[env])
        self._steps, self._has_advantages = step + 1, False

    def compute_returns_and_advantage(self, last_values: Any, dones: Any) -> None:
        """Generalised advantage estimation. The arguments describe the observations after the last step."""
        next_values, next_starts = to_numpy(last_values).reshape(-1), to_numpy(dones).astype(bool)
        advantage = np.zeros(self._n_envs, np.float32)
        for step in reversed(range(self._steps)):
            discount = np.where(next_starts, 0, self._gamma)
            td_error = self._rewards[step] + discount * next_values - self.values[step]
            self.advantages[step] = advantage = td_error + discount * self._gae_lambda * advantage
            next_values, next_starts = self.values[step], self._episode_starts[step]
        self._has_advantages = True

    def get(self, batch_size: int | None = None) -> Iterator[Batch]:
        """One epoch in a random order; the last batch may be smaller. Only the batch in use is decompressed."""
        if len(self) == 0 or not self._has_advantages:
            raise ValueError("add steps and call compute_returns_and_advantage() first")
        order = self._rng.permutation(len(self))
        columns = self._actions, self.values, self._log_probs, self.advantages, self.returns
        for start in range(0, len(order), batch_size or len(order)):
            picked = np.divmod(order[start:][:batch_size], self._n_envs)  # (steps, envs)
            fields = self._clips.read(self._keys[picked]), *(column[picked] for column in columns)
            yield Batch._make(to_device(field, self.device) for field in fields)

    def state_dict(self) -> dict[str, Any]:
        return checkpoint.snapshot(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        checkpoint.restore(vars(self), state)


def _orthogonal(layer: Any, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Agent(nn.Module):
    def __init__(self, envs: Any) -> None:
        super().__init__()
        shape = envs.single_observation_space.shape
        convolutions = nn.Sequential(
            _orthogonal(nn.Conv2d(shape[0], 32, kernel_size=8, stride=4)),
            nn.ReLU(inplace=True),
            _orthogonal(nn.Conv2d(32, 64, kernel_size=4, stride=2)),
            nn.ReLU(inplace=True),
            _orthogonal(nn.Conv2d(64, 64, kernel_size=3, stride=1)),
            nn.Flatten(),  # before the ReLU: the same values as after it, and a faster backward pass
            nn.ReLU(inplace=True),
        )
        features = convolutions(torch.zeros(1, *shape)).shape[1]
        self.network = nn.Sequential(*convolutions, _orthogonal(nn.Linear(features, 512)), nn.ReLU(inplace=True))
        self.actor = _orthogonal(nn.Linear(512, int(envs.single_action_space.n)), gain=0.01)  # starts near uniform
        self.critic = _orthogonal(nn.Linear(512, 1), gain=1.0)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, frames: torch.Tensor) -> tuple[Categorical, torch.Tensor]:
        """uint8 (batch, frames, height, width) -> the policy, and values (batch,)"""
        hidden = self.network(scale_pixels(frames))
        # Validation would make the host wait for the GPU.
        return Categorical(logits=self.actor(hidden), validate_args=False), self.critic(hidden).squeeze(1)


def sample_actions(policy: Categorical, rng: np.random.Generator) -> torch.Tensor:
    """Draw from the policy with the given generator: the largest of logit + Gumbel noise is an exact sample."""
    noise = to_device(rng.gumbel(size=policy.logits.shape), policy.logits.device)
    return (policy.logits + noise).argmax(dim=1)


def evaluate(
    model_path: str | Path,
    make_env: Callable[..., gym.Env],
    env_id: str,
    eval_episodes: int,
    run_name: str = "eval",
    Model: Callable[[Any], nn.Module] = Agent,
    device: torch.device | str = "cpu",
    capture_video: bool = False,
    **options: Any,
) -> list[float]:
    """The scores of whole games played by a saved model. `options` go to `Games`: num_envs, seed, watch."""
    with Games(make_env, env_id, eval_episodes, run_name, capture_video, **options) as games:
        agent = load_model(Model(games), model_path, device).requires_grad_(False)
        return games.play(lambda obs: to_numpy(sample_actions(agent(to_device(obs, device))[0], games.rng)))


@torch.no_grad()
def bootstrap_time_limits(
    agent: nn.Module, rewards: np.ndarray, next_obs: np.ndarray, timed_out: np.ndarray, gamma: float, device: Any
) -> np.ndarray:
    """A time limit ends the episode but not the task, so its reward gains the value of the true final observation."""
    rewards = rewards.astype(np.float32)
    if timed_out.any():
        rewards[timed_out] += gamma * to_numpy(agent(to_device(next_obs[timed_out], device))[1])
    return rewards


def ppo_loss(agent: nn.Module, batch: Batch, args: Args) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The loss to minimise, and its parts for the logs."""
    policy, values = agent(batch.observations)
    log_ratio = policy.log_prob(batch.actions.squeeze(1)) - batch.old_log_prob
    ratio = log_ratio.exp()
    advantages = batch.advantages
    if args.norm_adv and len(advantages) > 1:  # one sample has no standard deviation
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.minimum(ratio * advantages, clipped_ratio * advantages).mean()

    squared_errors = (values - batch.returns) ** 2
    if args.clip_vloss:
        clipped_values = values.clamp(batch.old_values - args.clip_coef, batch.old_values + args.clip_coef)
        squared_errors = torch.maximum(squared_errors, (clipped_values - batch.returns) ** 2)
    value_loss = 0.5 * squared_errors.mean()

    entropy = policy.entropy().mean()
    return policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy, {
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/old_approx_kl": -log_ratio.mean(),
        "losses/approx_kl": (ratio - 1 - log_ratio).mean(),  # also unbiased, but never negative
        "losses/clipfrac": (ratio != clipped_ratio).float().mean(),
    }


def train(args: Args) -> Path:
    """Train, or continue training, and return the run's folder."""
    with Run(args, make_env, evaluate) as run:
        envs = run.make_envs()
        agent = Agent(envs).to(run.device)
        optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
        rb = CompressedRolloutBuffer(
            args.num_steps,
            envs.single_observation_space,
            envs.single_action_space,
            run.device,
            n_envs=args.num_envs,
            compression=args.compression,
            gamma=args.gamma,
            gae_lambda=args.gae_lambda,
            seed=args.seed,
        )

        # What a checkpoint holds, besides the envs and generators. Anything you add here resumes too.
        state = {"agent": agent, "optimizer": optimizer, "buffer": rb}
        for _ in run.loop(state, model=agent):
            if len(rb) == rb.capacity:
                rb.reset()
            obs, episode_starts = envs.observations, envs.episode_starts
            with torch.no_grad():
                policy, values = agent(to_device(obs, run.device))
                actions = sample_actions(policy, run.rng)
            next_obs, rewards, terminations, truncations, _ = envs.step(to_numpy(actions))
            timed_out = truncations & ~terminations
            rewards = bootstrap_time_limits(agent, rewards, next_obs, timed_out, args.gamma, run.device)
            rb.add(obs, actions, rewards, episode_starts, values, policy.log_prob(actions))
            if len(rb) < rb.capacity:
                continue

            with torch.no_grad():
                _, last_values = agent(to_device(envs.observations, run.device))
            rb.compute_returns_and_advantage(last_values, envs.episode_starts)
            if args.anneal_lr:  # by where this rollout began, so the last one still learns
                remaining = 1 - run.progress + (rb.capacity - args.num_envs) / args.total_timesteps
                optimizer.param_groups[0]["lr"] = min(optimizer.param_groups[0]["lr"], remaining * args.learning_rate)
            for _ in range(args.update_epochs):
                for batch in rb.get(math.ceil(rb.capacity / args.num_minibatches)):
                    loss, metrics = ppo_loss(agent, batch, args)
                    optimizer.zero_grad()
                    loss.backward()
                    nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
                    optimizer.step()
                    run.log(metrics)
                if args.target_kl is not None and metrics["losses/approx_kl"] > args.target_kl:
                    break
            explained = 1 - rb.advantages.var() / (rb.returns.var() + 1e-8)
            run.log({"charts/learning_rate": optimizer.param_groups[0]["lr"], "losses/explained_variance": explained})
    return run.dir


if __name__ == "__main__":
    cli.main(Args, make_env, evaluate, train)
