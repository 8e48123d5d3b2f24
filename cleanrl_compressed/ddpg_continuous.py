"""Deep deterministic policy gradient for continuous actions, with a replay buffer that stores each state once.

Paper: Lillicrap et al. (2015), Continuous control with deep reinforcement learning, arXiv:1509.02971

    python ddpg_continuous.py
    python ddpg_continuous.py --env-id Pendulum-v1 --learning-starts 1000 --run-dir runs/pendulum
    python ddpg_continuous.py --evaluate runs/pendulum --capture-video
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from rl_utils import checkpoint, cli
from rl_utils.errors import UserError
from rl_utils.evaluation import Games
from rl_utils.flags import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, RunArgs
from rl_utils.hardware import to_device, to_numpy
from rl_utils.models import load_model
from rl_utils.rows import RowStore
from rl_utils.run import Run


@dataclass(kw_only=True)
class Args(RunArgs):
    """Deep deterministic policy gradient for continuous actions."""

    algorithm = "DDPG"

    exp_name: str = Path(__file__).stem
    env_id: str = "Hopper-v5"
    compression: str = "none"
    total_timesteps: PositiveInt = 1_000_000
    eval_frequency: PositiveInt = 25_000

    learning_rate: PositiveFloat = 3e-4
    """Adam's step size, for actor and critic"""
    gamma: Fraction = 0.99
    """the discount factor"""
    buffer_size: PositiveInt = 1_000_000
    """transitions in the replay buffer, over all envs"""
    batch_size: PositiveInt = 256
    """transitions in one update"""
    learning_starts: NonNegativeInt = 25_000
    """steps of uniformly random actions before the first update"""
    policy_frequency: PositiveInt = 2
    """steps between updates of the actor and the target networks"""
    tau: Fraction = 0.005
    """how far the target networks move towards the trained ones in each of their updates"""
    exploration_noise: NonNegativeFloat = 0.1
    """the standard deviation of the noise on actions, in halves of each action's range"""
    policy_noise: NonNegativeFloat = 0.0
    """the same for the target policy's actions: TD3's smoothing, which uses 0.2"""
    noise_clip: NonNegativeFloat = 0.5
    """the limit of the target policy's noise, in the same unit"""
    eval_exploration_noise: NonNegativeFloat = 0.0
    """the noise on actions in evaluations"""

    def check(self) -> None:
        super().check()
        self.require_at_most("num_envs", "buffer_size")
        self.require_at_most("batch_size", "buffer_size")


def make_env(env_id: str, render_mode: str | None = None) -> gym.Env:
    """Training, evaluation and video all use this. Any env with Box observations and bounded Box actions will do."""
    env = gym.make(env_id, render_mode=render_mode)
    actions = env.action_space
    if not (isinstance(actions, gym.spaces.Box) and actions.is_bounded() and len(actions.shape) == 1):
        raise UserError(f"DDPG needs a vector of bounded continuous actions, as in Pendulum-v1; {env_id} has {actions}")
    if not isinstance(env.observation_space, gym.spaces.Box):
        raise UserError(f"DDPG needs Box observations; {env_id} has {env.observation_space}")
    return gym.wrappers.RecordEpisodeStatistics(env)


class Batch(NamedTuple):
    observations: torch.Tensor  # (batch, *shape), float32 like the rest
    actions: torch.Tensor  # (batch, action size)
    next_observations: torch.Tensor
    dones: torch.Tensor  # (batch, 1): 1 if the episode terminated; a truncation is 0, and so bootstraps
    rewards: torch.Tensor  # (batch, 1)
    indices: np.ndarray  # (batch,): the slots, for `get`


class CompressedReplayBuffer:
    """A ring of transitions that stores each state once. It can replace SB3's or CleanRL's ReplayBuffer.

    Transitions are numbered as they come, the envs taking turns. Transition t keeps only its next_obs:
    its obs is the next_obs of t - n_envs, unless it begins an episode and so has a first state of its own.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: gym.Space,
        action_space: gym.Space,
        device: torch.device | str = "cpu",
        *,
        n_envs: int = 1,
        compression: str = "none",
        seed: int | None = None,
    ) -> None:
        if not 1 <= n_envs <= buffer_size:
            raise ValueError(f"need 1 <= n_envs <= buffer_size: {n_envs=}, {buffer_size=}")
        self.capacity, self.device = int(buffer_size), torch.device(device)
        self._n_envs, self._shape = n_envs, observation_space.shape or ()
        self._rng = np.random.default_rng(seed)
        self._next_states = RowStore(math.prod(self._shape), compression)
        self._first_states = RowStore(math.prod(self._shape), compression)
        self._firsts = np.zeros(0, np.int64)  # the held transitions that have a first state, ascending
        self._actions = np.zeros((self.capacity, math.prod(action_space.shape or ())), np.float32)
        self._rewards = np.zeros(self.capacity, np.float32)
        self._terminated = np.zeros(self.capacity, bool)
        self._newest_states = [b""] * n_envs

    def __len__(self) -> int:
        return min(self._next_states.end, self.capacity)

    @property
    def observation_nbytes(self) -> int:
        return self._next_states.nbytes + self._first_states.nbytes + self._firsts.nbytes

    @property
    def nbytes(self) -> int:
        """All the memory that the held transitions take. Slots not yet written cost none."""
        ring = (self._actions, self._rewards, self._terminated)
        return self.observation_nbytes + sum(column[: len(self)].nbytes for column in ring)

    @property
    def uncompressed_nbytes(self) -> int:
        return len(self) * (4 * (2 * math.prod(self._shape) + self._actions.shape[1] + 1) + 1)

    def add(
        self,
        obs: Any,
        next_obs: Any,
        actions: Any,
        rewards: Any,
        dones: Any,
        infos: Any = None,
        truncations: Any = None,
    ) -> np.ndarray:
        """Add one transition for each env, and return their slots. `next_obs` is the true one, not a reset's.

        `truncations` needs no storing: a truncation bootstraps, and a reset shows as a jump in the states.
        """
        n_envs = self._n_envs
        obs, next_obs = (np.asarray(states, np.float32).reshape(n_envs, *self._shape) for states in (obs, next_obs))
        actions = np.asarray(actions).reshape(n_envs, self._actions.shape[1])
        rewards, terminated = np.asarray(rewards).reshape(n_envs), np.array(dones, bool).reshape(n_envs)
        if isinstance(infos, list | tuple):  # SB3 reports a truncation as done, with a note in the env's info
            terminated &= [not info.get("TimeLimit.truncated", False) for info in infos]
        numbers = self._next_states.end + np.arange(n_envs)
        slots = numbers % self.capacity
        self._actions[slots], self._rewards[slots], self._terminated[slots] = actions, rewards, terminated
        self._next_states.append(next_obs)
        oldest = self._next_states.end - len(self)
        self._next_states.drop_before(oldest - n_envs)
        for env in range(n_envs):
            if obs[env].tobytes() != self._newest_states[env]:  # bytes, since 0.0 == -0.0 and nan != nan
                self._first_states.append(obs[env])
                self._firsts = np.append(self._firsts[self._firsts.searchsorted(oldest) :], numbers[env])
                self._first_states.drop_before(self._first_states.end - len(self._firsts))
            self._newest_states[env] = next_obs[env].tobytes()
        return slots

    def sample(self, batch_size: int) -> Batch:
        """Transitions drawn uniformly, with replacement."""
        if len(self) == 0:
            raise ValueError("cannot sample from an empty buffer")
        return self.get(self._rng.integers(len(self), size=batch_size))

    def get(self, slots: Any) -> Batch:
        """The transitions in the given slots, as fresh tensors."""
        slots = np.array(slots, np.int64).reshape(-1)
        if ((slots < 0) | (slots >= len(self))).any():
            raise IndexError(f"slots must be below {len(self)}, the number of transitions held, and not negative")
        newest = self._next_states.end - 1
        numbers = newest - (newest - slots) % self.capacity
        places = self._firsts.searchsorted(numbers).clip(max=len(self._firsts) - 1)
        is_first = self._firsts[places] == numbers
        states = self._next_states.read([np.where(is_first, numbers, numbers - self._n_envs), numbers])
        states[0, is_first] = self._first_states.read(self._first_states.end - len(self._firsts) + places[is_first])
        obs, next_obs = states.reshape(2, len(slots), *self._shape)
        dones = self._terminated[slots].astype(np.float32)
        fields = obs, self._actions[slots], next_obs, dones[:, None], self._rewards[slots][:, None]
        return Batch._make([*(to_device(field, self.device) for field in fields), slots])

    def state_dict(self) -> dict[str, Any]:
        return checkpoint.snapshot(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._firsts = np.empty_like(state["_firsts"])  # the one array whose length changes
        checkpoint.restore(vars(self), state)


class Actor(nn.Module):
    action_scale: torch.Tensor
    action_bias: torch.Tensor

    def __init__(self, envs: Any) -> None:
        super().__init__()
        low, high = (torch.tensor(getattr(envs.single_action_space, end)).float() for end in ("low", "high"))
        self.fc1 = nn.Linear(math.prod(envs.single_observation_space.shape), 256)
        self.fc2 = nn.Linear(256, 256)
        self.fc_mu = nn.Linear(256, len(low))
        self.register_buffer("action_scale", (high - low) / 2)
        self.register_buffer("action_bias", (high + low) / 2)

    def forward(self, obs: torch.Tensor, noise: torch.Tensor | None = None) -> torch.Tensor:
        """(batch, *shape) -> actions within the bounds. `noise` is in halves of each action's range."""
        hidden = self.fc2(self.fc1(obs.flatten(1).float()).relu_()).relu_()
        unit_actions = self.fc_mu(hidden).tanh()
        if noise is not None:
            unit_actions = (unit_actions + noise).clamp(-1, 1)
        return self.action_bias + self.action_scale * unit_actions


class QNetwork(nn.Module):
    def __init__(self, envs: Any) -> None:
        super().__init__()
        self.fc1 = nn.Linear(math.prod(envs.single_observation_space.shape) + envs.single_action_space.shape[0], 256)
        self.fc2 = nn.Linear(256, 256)
        self.fc3 = nn.Linear(256, 1)

    def forward(self, obs: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """(batch, *shape) and (batch, action size) -> (batch, 1)"""
        return self.fc3(self.fc2(self.fc1(torch.cat((obs.flatten(1), actions), dim=1)).relu_()).relu_())


def noisy_actions(
    actor: nn.Module, obs: np.ndarray, space: Any, noise_scale: float, rng: np.random.Generator, device: Any
) -> np.ndarray:
    noise = rng.normal(0, noise_scale, (len(obs), *space.shape))  # independent for each env and dimension
    with torch.inference_mode():
        actions = to_numpy(actor(to_device(obs, device), to_device(noise, device)))
    return actions.clip(space.low, space.high)  # rounding can leave the bounds by a hair


def evaluate(
    model_path: str | Path,
    make_env: Callable[..., gym.Env],
    env_id: str,
    eval_episodes: int,
    run_name: str = "eval",
    Model: tuple[Callable[[Any], nn.Module], ...] = (Actor, QNetwork),
    device: torch.device | str = "cpu",
    capture_video: bool = False,
    *,
    exploration_noise: float = 0.0,
    **options: Any,
) -> list[float]:
    """The scores of whole games played by a saved model. `options` go to `Games`: num_envs, seed, watch."""
    with Games(make_env, env_id, eval_episodes, run_name, capture_video, **options) as games:
        actor, _ = load_model(tuple(network(games) for network in Model), model_path, device)
        space = games.single_action_space
        return games.play(lambda obs: noisy_actions(actor, obs, space, exploration_noise, games.rng, device))


def critic_loss(
    critic: nn.Module, target_actor: nn.Module, target_critic: nn.Module, batch: Batch, args: Args
) -> tuple[torch.Tensor, torch.Tensor]:
    """The squared temporal difference, and the Q-values of the actions taken."""
    with torch.no_grad():
        noise = None
        if args.policy_noise:
            noise = (args.policy_noise * torch.randn_like(batch.actions)).clamp(-args.noise_clip, args.noise_clip)
        next_values = target_critic(batch.next_observations, target_actor(batch.next_observations, noise))
        targets = batch.rewards + args.gamma * (1 - batch.dones) * next_values
    q_values = critic(batch.observations, batch.actions)
    return F.mse_loss(q_values, targets), q_values


def actor_loss(actor: nn.Module, critic: nn.Module, batch: Batch) -> torch.Tensor:
    return -critic(batch.observations, actor(batch.observations)).mean()


def train(args: Args) -> Path:
    """Train, or continue training, and return the run's folder."""
    with Run(args, make_env, evaluate) as run:
        envs = run.make_envs()
        space = envs.single_action_space
        actor, critic = Actor(envs).to(run.device), QNetwork(envs).to(run.device)
        target_actor, target_critic = copy.deepcopy(actor), copy.deepcopy(critic)
        actor_weights, critic_weights = list(actor.parameters()), list(critic.parameters())
        target_weights = [*target_actor.parameters(), *target_critic.parameters()]
        actor_optimizer = torch.optim.Adam(actor_weights, args.learning_rate, fused=True)
        critic_optimizer = torch.optim.Adam(critic_weights, args.learning_rate, fused=True)
        rb = CompressedReplayBuffer(
            args.buffer_size,
            envs.single_observation_space,
            envs.single_action_space,
            run.device,
            n_envs=args.num_envs,
            compression=args.compression,
            seed=args.seed,
        )

        # What a checkpoint holds, besides the envs and generators. Anything you add here resumes too.
        state = {"actor": actor, "target_actor": target_actor, "actor_optimizer": actor_optimizer, "buffer": rb}
        state |= {"critic": critic, "target_critic": target_critic, "critic_optimizer": critic_optimizer}
        for steps in run.loop(state, model=(actor, critic)):
            obs = envs.observations
            if run.step < args.learning_starts:
                actions = envs.action_space.sample()
            else:
                actions = noisy_actions(actor, obs, space, args.exploration_noise, run.rng, run.device)
            next_obs, rewards, terminations, truncations, _ = envs.step(actions)
            rb.add(obs, next_obs, actions, rewards, terminations, truncations=truncations)

            for global_step in steps:  # one for each env, so that the number of envs changes no frequency
                if global_step <= args.learning_starts:
                    continue
                batch = rb.sample(args.batch_size)
                loss, q_values = critic_loss(critic, target_actor, target_critic, batch, args)
                critic_optimizer.zero_grad()
                loss.backward()
                critic_optimizer.step()
                run.log({"losses/qf1_loss": loss, "losses/qf1_values": q_values.mean()})
                if global_step % args.policy_frequency == 0:
                    loss = actor_loss(actor, critic, batch)
                    actor_optimizer.zero_grad()
                    loss.backward(inputs=actor_weights)  # spares the gradients of the critic's weights
                    actor_optimizer.step()
                    run.log({"losses/actor_loss": loss})
                    with torch.no_grad():
                        for target, trained in zip(target_weights, actor_weights + critic_weights, strict=True):
                            target.lerp_(trained, args.tau)
    return run.dir


if __name__ == "__main__":
    cli.main(Args, make_env, evaluate, train)
