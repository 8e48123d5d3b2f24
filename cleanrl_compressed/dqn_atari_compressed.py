"""Deep Q-learning on Atari, with a losslessly compressed replay buffer.

Paper: Mnih et al. (2015), Human-level control through deep reinforcement learning, doi:10.1038/nature14236

    python dqn_atari_compressed.py --compression zstd-3
    python dqn_atari_compressed.py --env-id ALE/Breakout-v5 --n-step 3 --run-dir runs/breakout
    python dqn_atari_compressed.py --evaluate runs/breakout --capture-video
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

from rl_utils import atari, checkpoint, cli
from rl_utils.clips import NO_KEY, ClipStore
from rl_utils.evaluation import Games
from rl_utils.flags import Fraction, NonNegativeInt, PositiveFloat, PositiveInt, RunArgs, StickyActions
from rl_utils.hardware import scale_pixels, to_device, to_numpy
from rl_utils.models import load_model
from rl_utils.run import Run


@dataclass(kw_only=True)
class Args(RunArgs):
    """Deep Q-learning on Atari, with a losslessly compressed replay buffer."""

    algorithm = "DQN"

    exp_name: str = Path(__file__).stem
    env_id: str = "MsPacmanNoFrameskip-v4"
    compression: str = "zstd-3"
    total_timesteps: PositiveInt = 10_000_000
    eval_frequency: PositiveInt = 250_000

    frame_stack: PositiveInt = 4
    """how many frames make one observation"""
    sticky_actions: StickyActions = None
    """the chance that the emulator repeats an action; 0.25 if typed bare, and by default the env id's own"""
    cleanrl_frames: bool = False
    """make frames as CleanRL's scripts do, to play a model trained there"""

    learning_rate: PositiveFloat = 1e-4
    """Adam's step size"""
    adam_eps: PositiveFloat = 1e-8
    """the term that Adam adds to its denominator"""
    max_grad_norm: PositiveFloat = 10.0
    """gradients are scaled down to this norm"""
    gamma: Fraction = 0.99
    """the discount factor"""
    n_step: PositiveInt = 1
    """how many rewards a target sums before it bootstraps"""
    buffer_size: PositiveInt = 1_000_000
    """transitions in the replay buffer, over all envs"""
    batch_size: PositiveInt = 32
    """transitions in one update"""
    learning_starts: NonNegativeInt = 100_000
    """steps before the first update"""
    train_frequency: PositiveInt = 4
    """steps between updates"""
    target_network_frequency: PositiveInt = 1000
    """steps between copies of the network to the target network"""
    start_e: Fraction = 1.0
    """epsilon, the chance of a random action, at the start"""
    end_e: Fraction = 0.01
    """epsilon after its decay"""
    exploration_fraction: Fraction = 0.1
    """the share of the run over which epsilon decays"""
    eval_epsilon: Fraction = 0.01
    """epsilon in evaluations"""

    def check(self) -> None:
        super().check()
        self.require_at_most("num_envs", "buffer_size")
        self.require_at_most("batch_size", "buffer_size")
        self.require_at_most("end_e", "start_e")


def make_env(
    env_id: str,
    render_mode: str | None = None,
    frame_stack: int = 4,
    sticky_actions: float | None = None,
    cleanrl_frames: bool = False,
) -> gym.Env:
    """Training, evaluation and video all use this. Any env that gives uint8 (frames, height, width) will do."""
    env = atari.make(env_id, render_mode, sticky_actions)
    # Both: up to 30 no-ops at reset, 4 frames a step with the last two max-pooled, 84x84 gray.
    env = atari.CleanRLFrames(env) if cleanrl_frames else gym.wrappers.AtariPreprocessing(env)
    env = gym.wrappers.RecordEpisodeStatistics(env)  # below the next three, so it scores whole, unclipped games
    env = atari.EpisodicLife(env)
    env = atari.FireOnReset(env)
    env = gym.wrappers.TransformReward(env, lambda reward: np.sign(float(reward)))
    return gym.wrappers.FrameStackObservation(env, frame_stack)


class Batch(NamedTuple):
    observations: torch.Tensor  # (batch, *shape), in the space's dtype
    actions: torch.Tensor  # (batch, action size)
    next_observations: torch.Tensor  # k steps on, where k is n_step or less
    dones: torch.Tensor  # (batch, 1): 1 if the episode terminated; a truncation is 0, and so bootstraps
    rewards: torch.Tensor  # (batch, 1): the discounted sum of k rewards
    discounts: torch.Tensor  # (batch, 1): gamma ** k
    indices: np.ndarray  # (batch,): the slots, for `get`


class CompressedReplayBuffer:
    """A ring of transitions whose frames live in compressed clips. It can replace SB3's or CleanRL's ReplayBuffer.

    The envs take turns in the ring, so the step after slot i is in slot i + n_envs.
    """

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
        n_step: int = 1,
        gamma: float = 0.99,
        seed: int | None = None,
    ) -> None:
        if not 1 <= n_envs <= buffer_size or n_step < 1:
            raise ValueError(f"need 1 <= n_envs <= buffer_size and n_step >= 1: {n_envs=}, {buffer_size=}, {n_step=}")
        self.capacity, self.device = int(buffer_size), torch.device(device)
        self._n_envs, self._n_step, self._gamma = n_envs, n_step, gamma
        self._rng = np.random.default_rng(seed)
        self._clips = ClipStore(observation_space.shape, observation_space.dtype, compression, stack_axis)
        action_dtype = np.float32 if action_space.dtype == np.float64 else action_space.dtype
        self._keys = np.zeros((self.capacity, 2), np.int64)  # where the clips hold obs and next_obs
        self._actions = np.zeros((self.capacity, math.prod(action_space.shape or ())), action_dtype)
        self._rewards = np.zeros(self.capacity, np.float32)
        self._terminated = np.zeros(self.capacity, bool)
        self._has_successor = np.zeros(self.capacity, bool)  # the same episode goes on, and its next step is here
        self._newest_keys = [NO_KEY] * n_envs
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    @property
    def nbytes(self) -> int:
        """All the memory that the held transitions take. Slots not yet written cost none."""
        ring = (self._keys, self._actions, self._rewards, self._terminated, self._has_successor)
        return self._clips.nbytes + sum(column[: len(self)].nbytes for column in ring)

    @property
    def uncompressed_nbytes(self) -> int:
        return 2 * len(self) * self._clips.observation_nbytes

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
        """Add one transition for each env, and return their slots. `next_obs` is the true one, not a reset's."""
        clips, n_envs = self._clips, self._n_envs
        obs, next_obs = clips.check(obs, n_envs), clips.check(next_obs, n_envs)
        actions = np.asarray(actions).reshape(n_envs, self._actions.shape[1])
        rewards, dones = np.asarray(rewards).reshape(n_envs), np.asarray(dones).reshape(n_envs)
        truncations = [False] * n_envs if truncations is None else np.asarray(truncations).reshape(n_envs)
        slots = [(self._added + env) % self.capacity for env in range(n_envs)]
        for env, slot in enumerate(slots):
            key = self._newest_keys[env]
            # False after an episode's end, even if the reset frame equals the final one: that clip was closed.
            follows = clips.ends_with(key, obs[env])
            if follows:
                self._has_successor[slot - n_envs] = True
            if not follows or clips.is_full(key):
                clips.close(key)
                key = clips.start(obs[env])
            next_key = self._newest_keys[env] = clips.append(key, next_obs[env])
            if dones[env] or truncations[env]:
                clips.close(next_key)
            if self._added >= self.capacity:
                clips.release(self._keys[slot, 0])  # a clip is freed with its last transition
            # SB3 reports a truncation as done, with a note in the env's info.
            timed_out = isinstance(infos, list | tuple) and infos[env].get("TimeLimit.truncated", False)
            self._keys[slot] = key, next_key
            self._actions[slot], self._rewards[slot] = actions[env], rewards[env]
            self._terminated[slot], self._has_successor[slot] = dones[env] and not timed_out, False
            self._added += 1
        return np.array(slots)

    def sample(self, batch_size: int) -> Batch:
        """Transitions drawn uniformly, with replacement."""
        if len(self) == 0:
            raise ValueError("cannot sample from an empty buffer")
        return self.get(self._rng.integers(len(self), size=batch_size))

    def get(self, slots: Any) -> Batch:
        """The transitions in the given slots, as fresh tensors."""
        first = last = np.array(slots, np.int64).reshape(-1)
        if ((first < 0) | (first >= len(self))).any():
            raise IndexError(f"slots must be below {len(self)}, the number of transitions held, and not negative")
        rewards, discounts = self._rewards[first], np.full(len(first), self._gamma, np.float32)
        for _ in range(self._n_step - 1):
            goes_on = self._has_successor[last]
            last = np.where(goes_on, (last + self._n_envs) % self.capacity, last)
            rewards[goes_on] += discounts[goes_on] * self._rewards[last[goes_on]]
            discounts[goes_on] *= self._gamma
        obs, next_obs = self._clips.read([self._keys[first, 0], self._keys[last, 1]])
        dones = self._terminated[last].astype(np.float32)
        fields = obs, self._actions[first], next_obs, dones[:, None], rewards[:, None], discounts[:, None]
        return Batch._make([*(to_device(field, self.device) for field in fields), first])

    def state_dict(self) -> dict[str, Any]:
        return checkpoint.snapshot(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        checkpoint.restore(vars(self), state)


class QNetwork(nn.Module):
    def __init__(self, envs: Any) -> None:
        super().__init__()
        shape = envs.single_observation_space.shape
        convolutions = nn.Sequential(
            nn.Conv2d(shape[0], 32, kernel_size=8, stride=4),
            nn.ReLU(inplace=True),
            nn.Conv2d(32, 64, kernel_size=4, stride=2),
            nn.ReLU(inplace=True),
            nn.Conv2d(64, 64, kernel_size=3, stride=1),
            nn.Flatten(),  # before the ReLU: the same values as after it, and a faster backward pass
            nn.ReLU(inplace=True),
        )
        features = convolutions(torch.zeros(1, *shape)).shape[1]
        head = nn.Linear(features, 512), nn.ReLU(inplace=True), nn.Linear(512, int(envs.single_action_space.n))
        self.network = nn.Sequential(*convolutions, *head)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        """uint8 (batch, frames, height, width) -> (batch, actions)"""
        return self.network(scale_pixels(frames))


def epsilon_greedy(
    q_network: nn.Module, obs: np.ndarray, n_actions: int, epsilon: float, rng: np.random.Generator, device: Any
) -> np.ndarray:
    actions = rng.integers(n_actions, size=len(obs))
    greedy = rng.random(len(obs)) >= epsilon  # drawn for each env, or they would all explore together
    if greedy.any():
        with torch.inference_mode():
            actions[greedy] = to_numpy(q_network(to_device(obs[greedy], device)).argmax(dim=1))
    return actions


def evaluate(
    model_path: str | Path,
    make_env: Callable[..., gym.Env],
    env_id: str,
    eval_episodes: int,
    run_name: str = "eval",
    Model: Callable[[Any], nn.Module] = QNetwork,
    device: torch.device | str = "cpu",
    capture_video: bool = False,
    *,
    epsilon: float = 0.01,
    **options: Any,
) -> list[float]:
    """The scores of whole games played by a saved model. `options` go to `Games`: num_envs, seed, watch."""
    with Games(make_env, env_id, eval_episodes, run_name, capture_video, **options) as games:
        q_network = load_model(Model(games), model_path, device)
        n_actions = games.single_action_space.n
        return games.play(lambda obs: epsilon_greedy(q_network, obs, n_actions, epsilon, games.rng, device))


def td_loss(q_network: nn.Module, target_network: nn.Module, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """The Huber loss on the temporal difference, and the Q-values of the actions taken."""
    with torch.no_grad():
        next_values = target_network(batch.next_observations).amax(dim=1, keepdim=True)
        targets = batch.rewards + batch.discounts * (1 - batch.dones) * next_values
    q_values = q_network(batch.observations).gather(1, batch.actions)
    return F.huber_loss(q_values, targets), q_values


def train(args: Args) -> Path:
    """Train, or continue training, and return the run's folder."""
    with Run(args, make_env, evaluate) as run:
        envs = run.make_envs()
        q_network = QNetwork(envs).to(run.device)
        target_network = copy.deepcopy(q_network)
        optimizer = torch.optim.Adam(q_network.parameters(), args.learning_rate, eps=args.adam_eps, fused=True)
        rb = CompressedReplayBuffer(
            args.buffer_size,
            envs.single_observation_space,
            envs.single_action_space,
            run.device,
            n_envs=args.num_envs,
            compression=args.compression,
            n_step=args.n_step,
            gamma=args.gamma,
            seed=args.seed,
        )

        # What a checkpoint holds, besides the envs and generators. Anything you add here resumes too.
        state = {"q_network": q_network, "target_network": target_network, "optimizer": optimizer, "buffer": rb}
        for steps in run.loop(state, model=q_network):
            decay = min(run.progress / args.exploration_fraction, 1) if args.exploration_fraction else 1
            epsilon = args.start_e + decay * (args.end_e - args.start_e)
            run.log({"charts/epsilon": epsilon})

            obs = envs.observations
            actions = epsilon_greedy(q_network, obs, envs.single_action_space.n, epsilon, run.rng, run.device)
            next_obs, rewards, terminations, truncations, _ = envs.step(actions)
            rb.add(obs, next_obs, actions, rewards, terminations, truncations=truncations)

            for global_step in steps:  # one for each env, so that the number of envs changes no frequency
                if global_step <= args.learning_starts:
                    continue
                if global_step % args.train_frequency == 0:
                    loss, q_values = td_loss(q_network, target_network, rb.sample(args.batch_size))
                    optimizer.zero_grad()
                    loss.backward()
                    nn.utils.clip_grad_norm_(q_network.parameters(), args.max_grad_norm)
                    optimizer.step()
                    run.log({"losses/td_loss": loss, "losses/q_values": q_values.mean()})
                if global_step % args.target_network_frequency == 0:
                    target_network.load_state_dict(q_network.state_dict())
    return run.dir


if __name__ == "__main__":
    cli.main(Args, make_env, evaluate, train)
