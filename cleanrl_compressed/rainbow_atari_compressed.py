"""Rainbow on Atari and other image envs, with a losslessly compressed, prioritised replay buffer.

Paper: Hessel et al. (2018), Rainbow: Combining Improvements in Deep Reinforcement Learning, arXiv:1710.02298

Rainbow is DQN with six additions, and this script follows dqn_atari_compressed.py so that a diff shows them:

    1. Double Q-learning    van Hasselt et al. (2016), arXiv:1509.06461    in categorical_loss
    2. Dueling heads        Wang et al. (2016), arXiv:1511.06581           in QNetwork.log_probabilities
    3. Distributions        Bellemare et al. (2017), arXiv:1707.06887      in project and categorical_loss
    4. Noisy layers         Fortunato et al. (2018), arXiv:1706.10295      in NoisyLinear
    5. n-step returns       Sutton (1988), doi:10.1007/BF00115009          in the buffer's _n_step_returns
    6. Prioritised replay   Schaul et al. (2016), arXiv:1511.05952         in SumTree and the buffer's sample

    python rainbow_atari_compressed.py --compression zstd-3
    python rainbow_atari_compressed.py --preset atari100k --env-id RoadRunnerNoFrameskip-v4 --run-dir runs/road
    python rainbow_atari_compressed.py --evaluate runs/road --capture-video
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import gymnasium as gym
import numba
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import nn

from rl_utils import atari, cli, flags
from rl_utils.buffer_state import SavedBuffer
from rl_utils.compressed_array import CompressedArray, read_together
from rl_utils.env_args import AtariArgs, make_inputs
from rl_utils.envs import Envs
from rl_utils.errors import UserError
from rl_utils.evaluation import Games
from rl_utils.hardware import encode_pixels, fastest_layout, to_device, to_device_together, to_numpy
from rl_utils.inputs import SingleInput, discrete_action_count, image_shape, pixel_range
from rl_utils.layers import PatchEncoder
from rl_utils.models import load_model, model_flags, read_weights, saved_flags
from rl_utils.run import Run

# Data-efficient Rainbow: van Hasselt et al. (2019), When to use parametric models in reinforcement learning?
ATARI_100K = {
    "total_timesteps": 100_000,
    "sticky_actions": 0.0,
    "max_episode_steps": 27_000,
    "buffer_size": 100_000,
    "n_step": 20,
    "encoder": "data-efficient",
    "hidden_size": 256,
    "noisy_std": 0.1,
    "learning_rate": 1e-4,
    "max_grad_norm": 10.0,
    "learning_starts": 1600,
    "train_frequency": 1,
    "target_network_frequency": 2000,
    "eval_frequency": 10_000,
    "eval_episodes": 10,
    "eval_epsilon": 0.001,
}


@dataclass(kw_only=True)
class Args(AtariArgs, flags.LoggingArgs, flags.SpeedArgs, flags.PrecisionArgs):
    """Rainbow on Atari and other image envs, with a losslessly compressed, prioritised replay buffer."""

    # The bases add the flags that prepare the env, such as --frame-stack, --image-size and --env-kwargs, and those that
    # change no weight, such as --device, --run-dir and --evaluate. --help lists them.

    exp_name: str = Path(__file__).stem
    """the name of the experiment, used in the names of its folder, model and Hub repo"""
    preset: Literal["atari100k"] | None = None
    """replace some defaults with those of a published benchmark"""
    seed: flags.Seed = 1
    """the seed of every random stream"""
    total_timesteps: flags.PositiveInt = 10_000_000
    """how many env steps to train for; a larger value on resume extends the run"""
    init_model: str | None = None
    """start from these weights: a model file, a run folder or a Hub repo id"""

    # The environment
    env_id: str = "MsPacmanNoFrameskip-v4"
    """the Gymnasium id of an Atari game or of any other env, or module:Env-v0"""
    num_envs: flags.EnvCount = 1
    """how many envs step together"""
    max_episode_steps: flags.ForEnv[flags.PositiveInt | None] = None
    """truncate an episode after this many steps; on Atari, the env id's own limit holds too"""

    # The replay buffer
    compression: str = "auto"
    """auto, tiles, residuals, none, delta, or a codec and its level: zstd3, zstd-3 (level minus 3), gzip1, rle"""
    buffer_size: flags.BufferSize = 1_000_000
    """transitions in the replay buffer, over all envs"""
    batch_size: flags.BatchSize = 32
    """transitions in one update"""
    gamma: flags.Fraction = 0.99
    """the discount factor"""
    n_step: flags.Length = 3
    """how many rewards a target sums before it bootstraps"""
    prioritized_replay_alpha: flags.Fraction = 0.5
    """how strongly priorities steer the draws; 0 draws uniformly"""
    prioritized_replay_beta: flags.Fraction = 0.4
    """how much of that bias the importance weights undo at first; it rises to 1 by the end"""
    prioritized_replay_eps: flags.SmallPositiveFloat = 1e-6
    """added to each priority, so that every transition can still be drawn"""

    # The network
    encoder: flags.ForNetwork[Literal["nature", "data-efficient"]] = "nature"
    """the convolutions: DQN's three, or two of 5x5 with stride 5"""
    hidden_size: flags.ForNetwork[flags.LayerSize] = 512
    """units in the hidden layer of each dueling head"""
    noisy_std: flags.NoiseScale = 0.5
    """sigma_0, which sets the noise of the noisy layers at the start"""
    n_atoms: flags.ForNetwork[flags.AtomCount] = 51
    """how many returns the distribution gives a probability to"""
    v_min: flags.ForNetwork[flags.FiniteFloat] = -10.0
    """the lowest of those returns"""
    v_max: flags.ForNetwork[flags.FiniteFloat] = 10.0
    """the highest of those returns"""

    # Learning
    learning_rate: flags.LearningRate = 6.25e-5
    """Adam's learning rate"""
    adam_eps: flags.PositiveFloat = 1.5e-4
    """the term that Adam adds to its denominator"""
    max_grad_norm: flags.PositiveFloat | None = None
    """gradients are scaled down to this norm; None leaves them as they are"""
    learning_starts: flags.NonNegativeInt = 80_000
    """steps before the first update"""
    train_frequency: flags.PositiveInt = 4
    """steps between updates"""
    gradient_steps: flags.Length | Literal[-1] = 1
    """how many updates to make each time; as in SB3, -1 means one for each step since the last time"""
    target_network_frequency: flags.PositiveInt = 8000
    """steps between updates of the target network"""
    tau: flags.Fraction = 1.0
    """the rate of Polyak averaging: how far the target network then moves; 1 makes it a copy"""

    # Evaluation
    eval_frequency: flags.PositiveInt = 250_000
    """steps between evaluations; there is always one at the end"""
    eval_episodes: flags.EpisodeCount = 10
    """episodes in each evaluation, which on Atari are whole games; 0 turns evaluation off"""
    eval_epsilon: flags.Fraction = 0.001
    """the chance of a random action in evaluations"""

    algorithm = "Rainbow"  # Not a flag: it names the algorithm on model cards and in run folders.
    presets: ClassVar[dict] = {"atari100k": ATARI_100K}

    def check(self) -> None:
        super().check()
        self.require_at_most("batch_size", "buffer_size")
        if self.v_min >= self.v_max:
            raise UserError(f"--v-min {self.v_min} must be below --v-max {self.v_max}")
        # A transition can be drawn only when its n steps have been taken.
        window = self.n_step * self.num_envs
        if min(self.buffer_size, self.learning_starts) < window:
            raise UserError(f"--buffer-size and --learning-starts must be at least --n-step x --num-envs, {window}")
        self.warn_unless_reached("learning_starts")


def make_env(
    env_id: str,
    render_mode: str | None = None,
    frame_stack: int | None = None,
    sticky_actions: float | None = None,
    max_episode_steps: int | None = None,
    cleanrl_frames: bool = False,
    sb3_frames: bool = False,
    frame_skip: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
    **image_flags: Any,
) -> gym.Env:
    """Training, evaluation and video all use this. On Atari it gives uint8 (frames, height, width)."""
    if not atari.is_game(env_id):
        if max_episode_steps is not None:
            env_kwargs = {"max_episode_steps": max_episode_steps} | (env_kwargs or {})
        # Any other env stays as it is, but for what the flags ask. An image is (frames, channels, height, width).
        return SingleInput(make_inputs(env_id, render_mode, env_kwargs, frame_stack, frame_skip, **image_flags))

    env = atari.make(env_id, render_mode, sticky_actions, env_kwargs)
    # A game starts with up to 30 no-ops. Each action is repeated for 4 frames, of which the last two are merged
    # against flicker and shrunk to 84x84 gray. That is AtariPreprocessing, unless the model is another library's.
    env = atari.frames(env, frame_skip or 4, cleanrl_frames, sb3_frames)
    if max_episode_steps is not None:
        env = gym.wrappers.TimeLimit(env, max_episode_steps)
    # Returns are counted here, before lives are split and rewards clipped, so that they are those of whole games.
    env = gym.wrappers.RecordEpisodeStatistics(env)
    env = atari.EpisodicLife(env)
    env = atari.FireOnReset(env)
    env = gym.wrappers.TransformReward(env, lambda reward: np.sign(float(reward)))
    return gym.wrappers.FrameStackObservation(env, frame_stack or 4, padding_type="zero" if sb3_frames else "reset")


def env_maker(args: Args) -> Callable[..., gym.Env]:
    """`make_env`, with the values of the flags that are marked as the env's."""
    return partial(make_env, **args.env_settings())


class Batch(NamedTuple):
    observations: torch.Tensor  # (batch, *shape), in the space's dtype
    actions: torch.Tensor  # (batch, action size)
    next_observations: torch.Tensor  # k steps on, where k is n_step or less
    dones: torch.Tensor  # (batch, 1): 1 if the episode terminated; a truncation is 0, and so bootstraps
    rewards: torch.Tensor  # (batch, 1): the discounted sum of k rewards
    discounts: torch.Tensor  # (batch, 1): gamma ** k
    weights: torch.Tensor  # (batch,): the importance weights, of which the largest is 1
    indices: np.ndarray  # (batch,): the transitions' numbers, for `update_priorities` and `get`


class SumTree:
    """Priorities in a binary tree, so that changing one or drawing by them takes log(capacity) steps.

    Layout: node 1 is the root, and node i has the children 2i and 2i + 1 and holds their sum. Slot s is the leaf
    capacity + s. That works for any capacity. Unless it is a power of two the leaves lie at two depths,
    which changes their order but not the chance of drawing each. Numba compiles the two loops.
    """

    def __init__(self, capacity: int) -> None:
        self._nodes = np.zeros(2 * capacity, np.float64)

    @property
    def leaves(self) -> np.ndarray:
        return self._nodes[len(self._nodes) // 2 :]

    @property
    def total(self) -> float:
        return self._nodes[1]

    def set(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        """If a slot is named twice, its last priority counts."""
        self._set(self._nodes, slots, priorities)

    def find(self, points: np.ndarray) -> np.ndarray:
        """Lay the priorities end to end from 0 to `total`, and return the slot that covers each point."""
        return self._find(self._nodes, points)

    @property
    def nbytes(self) -> int:
        return 2 * self.leaves.itemsize * int(np.count_nonzero(self.leaves))  # There are as many sums as priorities.

    def state_dict(self) -> np.ndarray:
        return np.trim_zeros(self.leaves, "b").copy()

    def load_state_dict(self, leaves: np.ndarray) -> None:
        self._nodes = np.zeros(len(self._nodes))
        self.set(np.arange(len(leaves)), leaves)  # This computes the same sums again, bit for bit.

    @staticmethod
    @numba.njit(boundscheck=True)
    def _set(nodes: np.ndarray, slots: np.ndarray, priorities: np.ndarray) -> None:
        for i in range(len(slots)):
            node = len(nodes) // 2 + slots[i]
            nodes[node] = priorities[i]
            while node > 1:
                node //= 2
                # Each sum is computed afresh. Adding the change instead would let rounding errors pile up.
                nodes[node] = nodes[2 * node] + nodes[2 * node + 1]

    @staticmethod
    @numba.njit
    def _find(nodes: np.ndarray, points: np.ndarray) -> np.ndarray:
        capacity = len(nodes) // 2
        slots = np.empty(len(points), np.int64)
        for i, point in enumerate(points):
            node = 1
            while node < capacity:
                left, right = 2 * node, 2 * node + 1
                # Rounding can carry a point past the last priority. It must not go on into empty slots.
                if point < nodes[left] or nodes[right] == 0:
                    node = left
                else:
                    point -= nodes[left]
                    node = right
            slots[i] = node - capacity
        return slots


class CompressedReplayBuffer(SavedBuffer):
    """A ring of transitions whose frames are stored compressed, drawn in proportion to their priorities.

    `SavedBuffer` adds `state_dict` and `nbytes`, for checkpoints and logs.

    Layout: each array of the buffer has one slot for each transition, and a new transition overwrites the oldest.
    The envs take turns, so the step after slot i is in slot i + n_envs. The two arrays of images
    share their frames, so each is kept once, however many stacks it is in.

    Transitions are numbered as they come, and number t lies in slot t % capacity. A sum tree holds p^alpha for each
    slot. That is 0, so the slot is never drawn, while it is empty and until its n-step window is complete.
    """

    _settings = ("capacity", "n_envs", "n_step", "gamma", "alpha", "eps")  # A saved state must have the same.

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: torch.device | str = "cpu",
        *,
        n_envs: int = 1,
        compression: str = "auto",
        stack_axis: int | None = 0,
        n_step: int = 3,
        gamma: float = 0.99,
        alpha: float = 0.5,
        eps: float = 1e-6,
        seed: int | None = None,
    ) -> None:
        if n_envs < 1 or n_step < 1 or buffer_size < n_envs * n_step:
            raise ValueError(f"need 1 <= n_envs * n_step <= buffer_size: {n_envs=}, {n_step=}, {buffer_size=}")
        if not (0 <= alpha <= 1 and 0 < eps <= 1):
            raise ValueError(f"need 0 <= alpha <= 1 and 0 < eps <= 1: {alpha=}, {eps=}")
        if not observation_space.shape and not isinstance(observation_space, gym.spaces.Box | gym.spaces.Discrete):
            raise ValueError("observations must be arrays: flatten Dict and Tuple spaces first")
        self.capacity = int(buffer_size)
        self.device = torch.device(device)
        self.n_envs = n_envs
        self.n_step = n_step
        self.gamma = gamma
        self.alpha = alpha
        self.eps = eps
        self.rng = None if seed is None else np.random.default_rng(seed)  # With none, it draws from np.random.
        self.observation_shape = observation_space.shape

        shape = (self.capacity, *observation_space.shape)
        dtype = np.float32 if observation_space.dtype == np.float64 else observation_space.dtype
        frame_axes = (-3, -2) if stack_axis == -1 and len(shape) > 3 else None  # the axes of height and width
        self.observations: Any
        self.next_observations: Any
        if len(observation_space.shape) < 2:  # Vectors hardly compress.
            self.observations = np.zeros(shape, dtype)
            self.next_observations = np.zeros(shape, dtype)
        else:  # These two lines are all that compression changes.
            self.observations = CompressedArray(shape, dtype, frame_axes=frame_axes, codec=compression)
            self.next_observations = CompressedArray(shape, dtype, share=self.observations)
        action_dtype = np.float32 if action_space.dtype == np.float64 else action_space.dtype
        self.actions = np.zeros((self.capacity, math.prod(action_space.shape)), action_dtype)
        self.rewards = np.zeros(self.capacity, np.float32)
        self.terminated = np.zeros(self.capacity, bool)
        self.has_successor = np.zeros(self.capacity, bool)  # Is the same episode's next step in the ring?
        self.last_next_obs = [b""] * n_envs  # each env's latest, as bytes; empty after an episode's end
        self.added = 0  # transitions so far, overwritten ones included
        self.tree = SumTree(self.capacity)
        self.max_priority = 1.0  # the largest p^alpha so far

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    @property
    def uncompressed_nbytes(self) -> int:
        if isinstance(self.observations, np.ndarray):
            return self.nbytes
        return 2 * len(self) * self.observations.row_nbytes

    def _checked(self, obs: ArrayLike) -> np.ndarray:
        """One observation for each env, in the buffer's dtype. NumPy would broadcast or round them without a word."""
        obs, shape = np.asarray(obs), (self.n_envs, *self.observation_shape)
        if obs.shape != shape:
            raise ValueError(f"expected observations of shape {shape}, got {obs.shape}")
        cast = obs.astype(self.observations.dtype, copy=False)
        if cast is not obs and cast.dtype != np.float32 and not np.array_equal(cast, obs):
            raise ValueError(f"these {obs.dtype} observations do not fit the space's {cast.dtype}")
        return cast

    def add(
        self,
        obs: ArrayLike,
        next_obs: ArrayLike,
        actions: ArrayLike,
        rewards: ArrayLike,
        dones: ArrayLike,
        infos: Any = None,
        truncations: ArrayLike | None = None,
    ) -> np.ndarray:
        """Add one transition for each env, and return their numbers. `next_obs` is the true one, not a reset's."""
        # All input is checked first, so that a refused call changes nothing.
        n_envs = self.n_envs
        obs, next_obs = self._checked(obs), self._checked(next_obs)
        actions = np.asarray(actions).reshape(n_envs, self.actions.shape[1])
        rewards = np.asarray(rewards).reshape(n_envs)
        terminated = ended = np.asarray(dones, bool).reshape(n_envs)
        # A time limit ends the episode but not the task, so it must not be stored as a termination.
        if truncations is not None:  # This is how Gymnasium reports one.
            ended = terminated | np.asarray(truncations, bool).reshape(n_envs)
        if isinstance(infos, list | tuple) and terminated.any():  # SB3 reports one as done, with a note in the info.
            terminated = terminated & [not info.get("TimeLimit.truncated", False) for info in infos]

        numbers = self.added + np.arange(n_envs)
        slots = numbers % self.capacity
        self.tree.set(slots, np.zeros(n_envs))  # The transitions that are overwritten lose their priorities.
        self.observations[slots] = obs
        self.next_observations[slots] = next_obs
        self.actions[slots] = actions
        self.rewards[slots] = rewards
        self.terminated[slots] = terminated
        self.added += n_envs
        for env, slot in enumerate(slots.tolist()):
            # The last step has a successor only if this one starts where it ended, as a reset may have no done.
            continues = obs[env].tobytes() == self.last_next_obs[env]
            self.last_next_obs[env] = b"" if ended[env] else next_obs[env].tobytes()
            self.has_successor[slot - n_envs] |= continues
            self.has_successor[slot] = False

            # This step completes the window of the transition n_step - 1 steps back. The end of an episode completes
            # them all, so no transition is dropped. So does a reset that the buffer was not told of.
            latest = range(numbers[env], numbers[env] - self.n_step * n_envs, -n_envs)  # This step comes first.
            self._make_drawable(latest if ended[env] else latest[-1:])
            if not continues:
                self._make_drawable(latest[1:])
        return numbers

    def _make_drawable(self, numbers: range) -> None:
        """Give the largest priority to those that have none yet, so that each is soon drawn once."""
        slots = np.array([number % self.capacity for number in numbers if number >= 0], np.int64)
        slots = slots[self.tree.leaves[slots] == 0]
        self.tree.set(slots, np.full(len(slots), self.max_priority))

    def sample(self, batch_size: int, beta: float = 0.4) -> Batch:
        """Prioritised replay: draw transition i with probability P(i) = p_i^alpha / sum_k p_k^alpha.

        Its importance weight is (N P(i))^-beta, divided by the largest in the batch. With beta = 1 that
        fully undoes the bias of drawing some transitions more often than others.
        """
        if self.tree.total == 0:
            raise ValueError("cannot sample before the buffer holds a transition with all of its n steps")
        # One draw from each of batch_size equal parts of the total varies less than independent draws do.
        draw: Any = np.random.random if self.rng is None else self.rng.random
        fractions = (np.arange(batch_size) + draw(batch_size)) / batch_size
        slots = self.tree.find(fractions * self.tree.total)
        # N and the total cancel in the division, and the largest weight belongs to the smallest priority.
        priorities = self.tree.leaves[slots]
        weights = (priorities / priorities.min()) ** -beta
        newest = self.added - 1
        return self.get(newest - (newest - slots) % self.capacity, weights)

    def update_priorities(self, indices: ArrayLike, priorities: ArrayLike | torch.Tensor) -> None:
        """Set p_i = priority + eps for the transitions that a batch's `indices` name."""
        numbers = np.asarray(indices, np.int64).reshape(-1)
        priorities = to_numpy(priorities).astype(np.float64).reshape(numbers.shape)
        if not (np.isfinite(priorities) & (priorities >= 0)).all():
            raise UserError("a priority is negative or not finite, so the loss has probably diverged")
        if ((numbers < 0) | (numbers >= self.added)).any():
            raise IndexError(f"indices must be below {self.added}, the number of transitions added, and not negative")
        # A slot may have been overwritten since it was drawn. Its new transition must not get the old one's priority.
        slots = numbers % self.capacity
        held = numbers >= self.added - self.capacity
        drawable = held & (self.tree.leaves[slots] > 0)
        scaled = (priorities[drawable] + self.eps) ** self.alpha
        self.tree.set(slots[drawable], scaled)
        self.max_priority = float(scaled.max(initial=self.max_priority))

    def get(self, indices: ArrayLike, weights: np.ndarray | None = None) -> Batch:
        """The transitions with these numbers, as fresh tensors. Their n-step return is sum_k gamma^k r_(t+k)."""
        numbers = np.array(indices, np.int64).reshape(-1)
        oldest = self.added - len(self)
        if ((numbers < oldest) | (numbers >= self.added)).any():
            raise IndexError(f"the buffer holds the transitions from {oldest} to {self.added - 1}")
        first = numbers % self.capacity
        last, rewards, discounts = self._n_step_returns(first)
        # This is self.observations[first] and self.next_observations[last], with their common frames decoded once.
        obs, next_obs = read_together((self.observations, first), (self.next_observations, last), device=self.device)
        tensors = to_device_together(
            self.device,
            observations=obs,
            actions=self.actions.take(first, axis=0),
            next_observations=next_obs,
            dones=self.terminated[last].astype(np.float32)[:, None],
            rewards=rewards[:, None],
            discounts=discounts[:, None],
            weights=np.ones(len(numbers)) if weights is None else weights,
        )
        return Batch(**tensors, indices=numbers)

    def _n_step_returns(self, first: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For the k steps from each slot on: the slot of the last, r_t + gamma r_(t+1) + ..., and gamma^k."""
        if self.n_step == 1:
            return first, self.rewards[first], np.full(len(first), self.gamma, np.float32)
        # Row b has the slots of the n steps from transition b on: (batch, n_step).
        windows = (first[:, None] + np.arange(self.n_step) * self.n_envs) % self.capacity
        # A window stops short at the end of an episode and at the newest step, since neither has a successor.
        later_steps = np.logical_and.accumulate(self.has_successor[windows[:, :-1]], axis=1).sum(axis=1)  # k - 1
        powers = np.cumprod([1] + [self.gamma] * self.n_step, dtype=np.float64)  # float64, since windows may be long
        sums = np.cumsum(powers[:-1] * self.rewards[windows], axis=1)  # of the first 1, 2, ... rewards
        rows = np.arange(len(first))
        return windows[rows, later_steps], sums[rows, later_steps], powers[later_steps + 1]

    def steps(self) -> Iterator[tuple[np.ndarray, ...]]:
        """Each env's single steps in time order, whatever n_step is, in pieces for `datasets.Writer.add`."""
        numbers = np.arange(self.added - len(self), self.added)  # The envs take turns, so number t is env t % n_envs.
        for env in range(self.n_envs):
            own = numbers[numbers % self.n_envs == env]
            for start in range(0, len(own), 256):
                piece = own[start : start + 256]
                slots = piece % self.capacity
                obs, next_obs = self.observations[slots], self.next_observations[slots]
                terminated = self.terminated[slots]
                truncated = ~(self.has_successor[slots] | terminated | (piece == own[-1]))
                yield obs, self.actions[slots], self.rewards[slots], next_obs, terminated, truncated


def convolutions(shape: tuple[int, int, int]) -> nn.Sequential:
    """The three of DQN's paper, which turn 84x84 frames into 3,136 features. They need sides of 36 or more."""
    channels, height, width = shape
    if min(height, width) < 36:  # A small grid gets MinAtar's convolution: Young and Tian (2019), arXiv:1903.03176
        return nn.Sequential(nn.Conv2d(channels, 16, kernel_size=3), nn.Flatten(), nn.ReLU(inplace=True))
    return nn.Sequential(
        nn.Conv2d(channels, 32, kernel_size=8, stride=4),
        nn.ReLU(inplace=True),
        nn.Conv2d(32, 64, kernel_size=4, stride=2),
        nn.ReLU(inplace=True),
        nn.Conv2d(64, 64, kernel_size=3, stride=1),
        nn.Flatten(),  # Flattening before the ReLU gives the same values, and a faster backward pass.
        nn.ReLU(inplace=True),
    )


class NoisyLinear(nn.Module):
    """A linear layer that explores by adding noise, of a learned size, to its weights. It replaces epsilon-greedy.

        y = (mu_w + sigma_w * eps_w) x + mu_b + sigma_b * eps_b

    The noise is factorised: eps_w[j, i] = f(eps_j) f(eps_i) and eps_b[j] = f(eps_j), with f(x) = sign(x) sqrt|x|.
    So one Gaussian number for each input and each output is enough. Each forward pass draws new ones.
    """

    def __init__(self, inputs: int, outputs: int, noisy_std: float) -> None:
        super().__init__()
        bound = 1 / math.sqrt(inputs)
        self.weight_mu = nn.Parameter(torch.empty(outputs, inputs).uniform_(-bound, bound))
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), noisy_std * bound))
        self.bias_mu = nn.Parameter(torch.empty(outputs).uniform_(-bound, bound))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), noisy_std * bound))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.training:  # After .eval(), the layer has no noise.
            return F.linear(x, self.weight_mu, self.bias_mu)
        outputs, inputs = self.weight_mu.shape
        gaussian = torch.randn(inputs + outputs, device=x.device)
        input_noise, output_noise = (gaussian.sign() * gaussian.abs().sqrt()).split([inputs, outputs])
        # addcmul(a, b, c) is a + b * c, in one pass over the weights.
        weight = torch.addcmul(self.weight_mu, self.weight_sigma, torch.outer(output_noise, input_noise))
        bias = torch.addcmul(self.bias_mu, self.bias_sigma, output_noise)
        return F.linear(x, weight, bias)


class QNetwork(nn.Module):
    """For each action, a distribution over the return: a probability for each of the atoms z_i in `support`."""

    support: torch.Tensor
    pixel_range: tuple[float, float] = (0, 255)  # the values of black and of white

    def __init__(
        self,
        envs: Any,
        encoder: str = "nature",
        hidden_size: int = 512,
        n_atoms: int = 51,
        v_min: float = -10.0,
        v_max: float = 10.0,
        noisy_std: float = 0.5,
    ) -> None:
        super().__init__()
        shape, n_actions = image_shape(envs), discrete_action_count(envs.single_action_space)
        self.pixel_range = pixel_range(envs.single_observation_space)
        if encoder == "nature":
            self.network = convolutions(shape)
        elif min(shape[1:]) < 25:
            raise UserError(f"--encoder data-efficient needs images with sides of 25 or more, not {shape[1:]}")
        else:
            # A PatchEncoder is an nn.Sequential that is faster on some CPUs. These two reach only 75 of 84 pixels.
            self.network = PatchEncoder(
                nn.Conv2d(shape[0], 32, kernel_size=5, stride=5),
                nn.ReLU(inplace=True),
                nn.Conv2d(32, 64, kernel_size=5, stride=5),
                nn.Flatten(),
                nn.ReLU(inplace=True),
            )
        features = self.network(torch.zeros(1, *shape)).shape[1]  # 3,136 or 576 for 84x84 frames
        self.value_head = nn.Sequential(
            NoisyLinear(features, hidden_size, noisy_std),
            nn.ReLU(inplace=True),
            NoisyLinear(hidden_size, n_atoms, noisy_std),
        )
        self.advantage_head = nn.Sequential(
            NoisyLinear(features, hidden_size, noisy_std),
            nn.ReLU(inplace=True),
            NoisyLinear(hidden_size, n_actions * n_atoms, noisy_std),
        )
        # A model file leaves the atoms out. Any evenly spaced ones rank the actions in the same order.
        self.register_buffer("support", torch.linspace(v_min, v_max, n_atoms), persistent=False)

    def log_probabilities(self, obs: torch.Tensor) -> torch.Tensor:
        """A batch of stacks of images -> (batch, actions, atoms)

        Dueling heads: p_i(s, a) = softmax over i of v_i(s) + a_i(s, a) - mean_a' a_i(s, a').
        Without the mean, any amount could move between the value v and the advantages a unnoticed.
        """
        # The frames and their colours all become channels. This is self.network(scale_pixels(...)), computed faster.
        features = encode_pixels(self.network, obs.flatten(1, -3), self.pixel_range)
        value = self.value_head(features).unsqueeze(1)  # (batch, 1, atoms)
        advantages = self.advantage_head(features).unflatten(1, (-1, len(self.support)))  # (batch, actions, atoms)
        logits = value + advantages - advantages.mean(dim=1, keepdim=True)
        return logits.log_softmax(dim=2)

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        """A batch of stacks of images -> (batch, actions), with Q(s, a) = sum_i z_i p_i(s, a)"""
        return (self.log_probabilities(obs).exp() * self.support).sum(dim=2)


def make_model(envs: Any, args: Args) -> QNetwork:
    """What a model file holds."""
    return QNetwork(envs, args.encoder, args.hidden_size, args.n_atoms, args.v_min, args.v_max, args.noisy_std)


def saved_sizes(model_path: str | Path) -> dict[str, Any]:
    """The arguments with which a saved `QNetwork` was built: its run's flags, or else as its weights show."""
    if saved := saved_flags(model_path, Args.network_flags):
        return saved
    weights = read_weights(model_path)
    if "value_head.2.weight_mu" not in weights:
        raise UserError(f"{model_path} is not a Rainbow model: it has no value_head")
    n_atoms, hidden_size = weights["value_head.2.weight_mu"].shape
    encoder = "nature" if "network.4.weight" in weights else "data-efficient"
    return {"encoder": encoder, "hidden_size": hidden_size, "n_atoms": n_atoms}


def epsilon_greedy(
    q_network: Callable[[torch.Tensor], torch.Tensor],
    obs: np.ndarray | torch.Tensor,
    n_actions: int,
    epsilon: float,
    rng: np.random.Generator,
    device: torch.device | str,
) -> np.ndarray:
    """For each env: a random action with probability epsilon, and otherwise argmax_a Q(s, a)."""
    random_actions = rng.integers(n_actions, size=len(obs))
    explores = rng.random(len(obs)) < epsilon  # Each env draws for itself, or they would all explore together.
    if explores.all():
        return random_actions
    # The network sees every env, exploring or not, because a CUDA graph needs the same shape each time.
    with torch.inference_mode():
        q_values = q_network(to_device(obs, device))
    greedy_actions = to_numpy(q_values).argmax(axis=1)
    return np.where(explores, random_actions, greedy_actions)


def act(q_network: nn.Module, obs: torch.Tensor, action_space: Any, args: Args, rng: np.random.Generator | None) -> Any:
    """How a trained model acts, in evaluations and once deployed. With no `rng`, it draws nothing at random."""
    # The network is in eval mode here, so its layers have no noise.
    if rng is None:
        return q_network(obs).argmax(dim=1)
    return epsilon_greedy(q_network, obs, action_space.n, args.eval_epsilon, rng, obs.device)


def evaluate(
    model_path: str | Path,
    make_env: Callable[..., gym.Env],
    env_id: str,
    eval_episodes: int,
    run_name: str = "eval",
    Model: Callable[..., nn.Module] = QNetwork,
    device: torch.device | str = "cpu",
    capture_video: bool = False,
    *,
    epsilon: float | None = None,
    args: Args | None = None,
    **options: Any,
) -> list[float]:
    """The returns of a saved model's episodes. The arguments are CleanRL's, and `options` go to `Games`."""
    args = model_flags(Args, model_path, args, eval_epsilon=epsilon, **saved_sizes(model_path))
    options = {"model": model_path} | options
    with Games(make_env, env_id, eval_episodes, run_name, capture_video, **options) as games:
        q_network = make_model(games, args) if Model is QNetwork else Model(games)
        load_model(q_network, model_path)
        return games.roll_out(act, fastest_layout(q_network, device), args)


def project(returns: torch.Tensor, probabilities: torch.Tensor, support: torch.Tensor) -> torch.Tensor:
    """Move a distribution over `returns` onto the atoms z_i in `support`. Both it and the result are (batch, atoms).

        m_i = sum_j p_j clip(1 - |clip(return_j, V_min, V_max) - z_i| / delta_z, 0, 1)

    Each return shares its probability between the two atoms around it, and the nearer one gets more. This is
    equation 7 of Bellemare et al. Their Algorithm 1, with floor and ceil, loses a return that lies exactly on an atom.
    """
    n_atoms = len(support)
    delta_z = (support[-1] - support[0]) / (n_atoms - 1)
    positions = ((returns - support[0]) / delta_z).clamp(0, n_atoms - 1)  # Atom i is at position i.
    atoms = torch.arange(n_atoms, device=support.device, dtype=support.dtype)
    distances = (positions.unsqueeze(2) - atoms).abs()  # (batch, return j, atom i)
    shares = (1 - distances).clamp(min=0)
    return (probabilities.unsqueeze(2) * shares).sum(dim=1)


def of_actions(distributions: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
    """(batch, actions, atoms) and (batch, 1) -> (batch, atoms): in each row, the distribution of its action."""
    index = actions.unsqueeze(2).expand(-1, 1, distributions.shape[2])
    return distributions.gather(1, index).squeeze(1)


def categorical_loss(q_network: QNetwork, target_network: QNetwork, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """Each transition's loss, and the Q-value of its action, as (batch,). The target network has the weights theta^-.

        a* = argmax_a Q(s', a; theta)
        m  = project(R + gamma^k z, p(s', a*; theta^-)), with gamma^k = 0 if the episode terminated
        L  = -sum_i m_i log p_i(s, a; theta)

    Here R is the discounted sum of k rewards and s' lies k steps on. Double Q-learning lets one network choose a*
    and the other judge it, since a single one would favour its own overestimates. We depart from the paper in
    taking this cross-entropy for the KL divergence. It has the same gradient, but gives somewhat larger priorities.
    """
    support = q_network.support
    with torch.no_grad():
        best_actions = q_network(batch.next_observations).argmax(dim=1, keepdim=True)
        next_probabilities = of_actions(target_network.log_probabilities(batch.next_observations), best_actions).exp()
        returns = batch.rewards + batch.discounts * (1 - batch.dones) * support  # (batch, atoms)
        targets = project(returns, next_probabilities, support)
    log_probabilities = of_actions(q_network.log_probabilities(batch.observations), batch.actions)
    losses = -(targets * log_probabilities).sum(dim=1)
    q_values = (log_probabilities.detach().exp() * support).sum(dim=1)
    return losses, q_values


def train(args: Args) -> Path:
    """Train, or continue training, and return the run's folder."""
    with Run(args, script=__file__) as run:
        # SET UP the envs, the networks and the buffer.
        initial_model = run.find_initial_model(args.init_model)
        envs = run.closing(Envs(env_maker(args), args.env_id, args.num_envs, args.seed, args.async_envs))
        run.refuse_action_masks(envs)
        q_network = fastest_layout(make_model(envs, args), run.device)
        run.set_precision(q_network)
        if initial_model:
            run.load_initial_model(q_network, initial_model, envs)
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
            alpha=args.prioritized_replay_alpha,
            eps=args.prioritized_replay_eps,
            seed=args.seed,
        )
        gradient_steps = args.train_frequency if args.gradient_steps == -1 else args.gradient_steps
        loss_function = run.compiled(categorical_loss)

        def gradient_step(batch: Batch) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
            losses, q_values = loss_function(q_network, target_network, batch)
            loss = (batch.weights * losses).mean()
            optimizer.zero_grad()
            loss.backward()
            if args.max_grad_norm is not None:
                nn.utils.clip_grad_norm_(q_network.parameters(), args.max_grad_norm)
            optimizer.step()
            return losses, {"losses/td_loss": loss, "losses/q_values": q_values.mean()}

        # With --cudagraphs, the same work is replayed on the GPU without Python.
        update = run.accelerate(gradient_step, optimizer)
        acting_network = run.accelerate(q_network)

        # RESUME: if the run's folder holds a checkpoint, all that is in `state` is restored in place. Add yours to it.
        state = {"q_network": q_network, "target_network": target_network, "optimizer": optimizer, "buffer": rb}
        log = run.dataset_log(args.log_dataset, env_maker(args), envs)  # With --log-dataset, it keeps every step.
        run.resume(state, model=q_network, envs=envs, buffer=rb, updates_after=args.learning_starts)

        while True:
            # EVALUATE every --eval-frequency steps, and at the end. The model with the best score is kept.
            if run.evaluation_due:
                with run.evaluation_games(env_maker(args)) as games:
                    run.record(games.roll_out(act, q_network, args))

            # SAVE every --checkpoint-frequency steps, at the end, and after Ctrl-C or SIGTERM, when it also exits.
            if run.checkpoint_due:
                run.save()
            if run.done:
                break

            # ACT. The noisy layers do the exploring, so epsilon is 0.
            obs = envs.observations
            actions = epsilon_greedy(acting_network, obs, envs.single_action_space.n, 0, run.rng, run.device)
            next_obs, rewards, terminations, truncations, _ = envs.step(actions)

            # STORE. If an episode ended, next_obs is its final observation, and envs.observations is the reset's.
            rb.add(obs, next_obs, actions, rewards, terminations, truncations=truncations)
            if log:
                log.add(obs, next_obs, actions, rewards, terminations, truncations)

            # LEARN. envs.step() took num_envs steps. Check each, so that no frequency depends on num_envs.
            for global_step in run.steps:
                if global_step <= args.learning_starts:
                    continue
                if global_step % args.train_frequency == 0:
                    # Beta rises linearly to 1, since the bias matters most as learning converges.
                    beta = args.prioritized_replay_beta + run.progress * (1 - args.prioritized_replay_beta)
                    for _ in range(gradient_steps):
                        batch = rb.sample(args.batch_size, beta)
                        losses, metrics = update(batch)
                        run.log(metrics | {"charts/beta": beta})
                        # The worse a transition was predicted, the sooner it is drawn again.
                        rb.update_priorities(batch.indices, losses)
                if global_step % args.target_network_frequency == 0:
                    # Polyak averaging: theta^- = tau theta + (1 - tau) theta^-
                    with torch.no_grad():
                        for target, trained in zip(target_network.parameters(), q_network.parameters(), strict=True):
                            target.lerp_(trained, args.tau)

            run.advance()

    if args.upload_model:
        run.upload(evaluate)
    return run.dir


if __name__ == "__main__":
    cli.launch(Args, train, evaluate)
