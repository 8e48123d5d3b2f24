"""DrQ-v2: continuous control from pixels, with a losslessly compressed replay buffer.

Paper: Yarats et al. (2021), Mastering visual continuous control: improved data-augmented reinforcement learning,
arXiv:2107.09645. It is DDPG on the features of a convolutional encoder, with four additions:

    random shifts of the images     Kostrikov et al. (2020), arXiv:2004.13649
    twin critics, clipped noise     Fujimoto et al. (2018), arXiv:1802.09477
    n-step returns                  Barth-Maron et al. (2018), arXiv:1804.08617
    a schedule for the noise        the paper itself, equation 3

    python drqv2_continuous_compressed.py --env-id dm_control/walker-walk-v0
    python drqv2_continuous_compressed.py --env-id dm_control/cartpole-balance-v0 --preset cpu --run-dir runs/balance
    python drqv2_continuous_compressed.py --evaluate runs/balance --capture-video
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import nn

from rl_utils import cli, flags, pixels
from rl_utils.buffer_state import SavedBuffer
from rl_utils.compressed_array import CompressedArray, read_together
from rl_utils.envs import Envs
from rl_utils.errors import UserError
from rl_utils.evaluation import Games
from rl_utils.hardware import fastest_layout, scale_pixels, to_device, to_device_together, to_numpy
from rl_utils.models import load_model, model_flags
from rl_utils.run import Run

# The paper sorts its tasks into three classes. The flags' defaults are those of the easy class.
MEDIUM = {"total_timesteps": 1_550_000, "noise_steps": 500_000}
HARD = {"total_timesteps": 15_050_000, "noise_steps": 2_000_000, "learning_rate": 8e-5, "feature_size": 100}
WALKER = {"n_step": 1, "batch_size": 512}
TASKS = {
    "dm_control/acrobot-swingup-v0": MEDIUM,
    "dm_control/cartpole-swingup_sparse-v0": MEDIUM,
    "dm_control/cheetah-run-v0": MEDIUM,
    "dm_control/finger-turn_easy-v0": MEDIUM,
    "dm_control/finger-turn_hard-v0": MEDIUM,
    "dm_control/hopper-hop-v0": MEDIUM,
    "dm_control/quadruped-walk-v0": MEDIUM,
    "dm_control/reacher-easy-v0": MEDIUM,
    "dm_control/reacher-hard-v0": MEDIUM,
    "dm_control/quadruped-run-v0": MEDIUM | {"buffer_size": 100_000},
    "dm_control/walker-stand-v0": WALKER,
    "dm_control/walker-walk-v0": WALKER,
    "dm_control/walker-run-v0": MEDIUM | WALKER,
    "dm_control/humanoid-stand-v0": HARD,
    "dm_control/humanoid-walk-v0": HARD,
    "dm_control/humanoid-run-v0": HARD,
}

# 100,000 frames on one CPU core. These settings are ours, and were tuned on cartpole.
CPU = {
    "total_timesteps": 25_000,
    "action_repeat": 4,
    "image_size": 48,
    "fast_rendering": True,
    "strides": (2, 2, 1),
    "hidden_size": 256,
    "batch_size": 64,
    "n_step": 3,
    "gamma": 0.96,
    "learning_rate": 5e-4,
    "learning_starts": 1000,
    "tau": 0.02,
    "max_shift": 2,
    "saturation_penalty": 0.02,
    "start_noise": 0.7,
    "noise_steps": 10_000,
}


@dataclass(kw_only=True)
class Args(flags.SpeedArgs, flags.PrecisionArgs):
    """DrQ-v2: continuous control from pixels, with a losslessly compressed replay buffer."""

    # The bases add the flags that change no weight, such as --device, --run-dir and --evaluate. --help lists them.

    exp_name: str = Path(__file__).stem
    """the name of the experiment, used in the names of its folder, model and Hub repo"""
    seed: flags.Seed = 1
    """the seed of every random stream"""
    total_timesteps: flags.PositiveInt = 550_000
    """how many agent steps to train for, each of --action-repeat frames; a larger value on resume extends the run"""
    init_model: str | None = None
    """start from these weights: a model file, a run folder or a Hub repo id"""
    preset: Literal["paper", "cpu"] = "paper"
    """the paper's settings for the task, or far smaller ones that learn on one CPU core"""

    # The environment
    env_id: str = "dm_control/cartpole-swingup-v0"
    """a dm_control task, or the Gymnasium id of an env that can render or whose observations are images"""
    env_kwargs: flags.EnvKwargs = field(default_factory=dict)
    """keyword arguments for the env, as in size=5 name=maze"""
    num_envs: flags.EnvCount = 1
    """how many envs step together"""
    action_repeat: flags.ForEnv[flags.Length] = 2
    """how many frames, which are the simulator's steps, make one agent step"""
    frame_stack: flags.ForEnv[flags.FrameStack] = 3
    """how many images make one observation"""
    image_size: flags.ForEnv[flags.ImageSize] = 84
    """the side of an image, in pixels"""
    fast_rendering: flags.ForEnv[bool] = False
    """have MuJoCo draw no shadows or reflections, which are slow without a GPU"""

    # The replay buffer
    compression: str = "auto"
    """auto, tiles, residuals, none, delta, or a codec and its level: zstd3, zstd-3 (level minus 3), gzip1, rle"""
    buffer_size: flags.BufferSize = 1_000_000
    """transitions in the replay buffer, over all envs"""
    batch_size: flags.BatchSize = 256
    """transitions in one update"""
    gamma: flags.Fraction = 0.99
    """the discount factor of one agent step"""
    n_step: flags.Length = 3
    """how many rewards a target sums before it bootstraps"""

    # The networks
    strides: flags.ForNetwork[flags.LayerSizes] = (2, 1, 1, 1)
    """the encoder has one 3x3 convolution for each of these strides"""
    feature_size: flags.ForNetwork[flags.LayerSize] = 50
    """how many numbers the actor and the critic each reduce the encoder's output to"""
    hidden_size: flags.ForNetwork[flags.LayerSize] = 1024
    """the width of their hidden layers"""

    # Learning
    learning_rate: flags.LearningRate = 1e-4
    """Adam's learning rate, for encoder, actor and critic"""
    learning_starts: flags.NonNegativeInt = 2000
    """steps of uniformly random actions before the first update"""
    train_frequency: flags.PositiveInt = 2
    """steps between updates"""
    tau: flags.Fraction = 0.01
    """the rate of Polyak averaging: how far the target critic moves towards the trained one after each update"""
    max_shift: flags.NonNegativeInt = 4
    """how many pixels an image may be shifted in each direction; 0 turns the augmentation off"""
    saturation_penalty: flags.NonNegativeFloat = 0.0
    """the weight of a penalty that keeps the actor's tanh from saturating; the paper has none"""

    # Noise
    start_noise: flags.NoiseScale = 1.0
    """the standard deviation of the noise on actions at the start, in halves of each action's range"""
    end_noise: flags.NoiseScale = 0.1
    """the same after its decay"""
    noise_steps: flags.PositiveInt = 100_000
    """the steps over which it decays"""
    noise_clip: flags.NoiseScale = 0.3
    """the limit of that noise in the losses; acting has none"""

    # Evaluation
    eval_frequency: flags.PositiveInt = 5000
    """steps between evaluations; there is always one at the end"""
    eval_episodes: flags.EpisodeCount = 10
    """episodes in each evaluation, run without exploration noise; 0 turns evaluation off"""

    # Not flags: the algorithm's name, for model cards and run folders, and the presets.
    algorithm = "DrQ-v2"
    presets: ClassVar[dict] = {"paper": {}, "cpu": CPU}
    env_presets: ClassVar[dict] = TASKS

    def check(self) -> None:
        super().check()
        self.require_at_most("num_envs", "buffer_size")
        self.require_at_most("batch_size", "buffer_size")
        self.require_at_most("max_shift", "image_size")
        self.warn_unless_reached("learning_starts")

    def frames_per_step(self) -> int:
        return self.action_repeat


def make_env(
    env_id: str,
    render_mode: str | None = None,
    action_repeat: int = 2,
    frame_stack: int = 3,
    image_size: int = 84,
    fast_rendering: bool = False,
    env_kwargs: dict[str, Any] | None = None,
) -> gym.Env:
    """Training, evaluation and video all use this. It gives uint8 (frames, colours, height, width)."""
    env = pixels.make(env_id, render_mode, env_kwargs)
    pixels.require_continuous_actions(env.action_space)
    if len(env.action_space.shape or ()) != 1:
        raise UserError(f"DrQ-v2 needs a vector of actions, and {env_id} has {env.action_space}: use ppo_compressed.py")
    env = pixels.ActionRepeat(env, action_repeat)
    env = pixels.Pictures(env, image_size, fast_rendering)  # It comes after the repeat, since drawing is slow.
    env = pixels.UnitActions(env)  # From here on, every action lies between -1 and 1.
    env = gym.wrappers.RecordEpisodeStatistics(env)
    return gym.wrappers.FrameStackObservation(env, frame_stack)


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
    indices: np.ndarray  # (batch,): the slots, for `get`


class CompressedReplayBuffer(SavedBuffer):
    """CleanRL's circular buffer, with `CompressedArray` in place of `np.zeros`, and with n-step returns.

    `SavedBuffer` adds `state_dict` and `nbytes`, for checkpoints and logs.

    Layout: each array of the buffer has one slot for each transition, and a new transition overwrites the oldest.
    The envs take turns, so the step after slot i is in slot i + n_envs. The two arrays of images
    share their frames, so each is kept once, however many stacks it is in.
    """

    _settings = ("capacity", "n_envs", "n_step", "gamma")  # A saved state must have the same.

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
        seed: int | None = None,
    ) -> None:
        if not 1 <= n_envs <= buffer_size or n_step < 1:
            raise ValueError(f"need 1 <= n_envs <= buffer_size and n_step >= 1: {n_envs=}, {buffer_size=}, {n_step=}")
        if not observation_space.shape and not isinstance(observation_space, gym.spaces.Box | gym.spaces.Discrete):
            raise ValueError("observations must be arrays: flatten Dict and Tuple spaces first")
        self.capacity = int(buffer_size)
        self.device = torch.device(device)
        self.n_envs = n_envs
        self.n_step = n_step
        self.gamma = gamma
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
        """Add one transition for each env, and return their slots. `next_obs` is the true one, not a reset's."""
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

        slots = (self.added + np.arange(n_envs)) % self.capacity
        self.observations[slots] = obs
        self.next_observations[slots] = next_obs
        self.actions[slots] = actions
        self.rewards[slots] = rewards
        self.terminated[slots] = terminated
        self.added += n_envs
        for env, slot in enumerate(slots.tolist()):
            # The last step has a successor only if this one starts where it ended, as a reset may have no done.
            if obs[env].tobytes() == self.last_next_obs[env]:
                self.has_successor[slot - n_envs] = True
            self.has_successor[slot] = False
            self.last_next_obs[env] = b"" if ended[env] else next_obs[env].tobytes()
        return slots

    def sample(self, batch_size: int) -> Batch:
        """Transitions drawn uniformly, with replacement."""
        if len(self) == 0:
            raise ValueError("cannot sample from an empty buffer")
        draw: Any = np.random.randint if self.rng is None else self.rng.integers
        return self.get(draw(len(self), size=batch_size))

    def get(self, slots: ArrayLike) -> Batch:
        """The transitions in the given slots, as fresh tensors."""
        first = np.array(slots, np.int64).reshape(-1)
        if len(first) and not 0 <= first.min() <= first.max() < len(self):
            raise IndexError(f"slots must be below {len(self)}, the number of transitions held, and not negative")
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
        )
        return Batch(**tensors, indices=first)

    def _n_step_returns(self, first: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For the k steps from each slot on: the slot of the last, r_t + gamma r_(t+1) + ..., and gamma^k."""
        if self.n_step == 1:
            return first, self.rewards[first], np.full(len(first), self.gamma, np.float32)
        # Row b has the slots of the n steps from transition b on: (batch, n_step).
        windows = (first[:, None] + np.arange(self.n_step) * self.n_envs) % self.capacity
        # A window stops short at the end of an episode and at the newest step, since neither has a successor.
        later_steps = np.logical_and.accumulate(self.has_successor[windows[:, :-1]], axis=1).sum(axis=1)  # k - 1
        powers = np.cumprod([1] + [self.gamma] * self.n_step, dtype=np.float32)  # 1, gamma, gamma^2, ...
        sums = np.cumsum(powers[:-1] * self.rewards[windows], axis=1)  # of the first 1, 2, ... rewards
        rows = np.arange(len(first))
        return windows[rows, later_steps], sums[rows, later_steps], powers[later_steps + 1]


class Encoder(nn.Module):
    """h = f(s): unpadded 3x3 convolutions of 32 channels. The actor and the critic share it."""

    def __init__(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
        super().__init__()
        frames, colours, side, _ = shape
        channels = frames * colours
        self.convolutions = nn.Sequential()
        for stride in strides:
            if side < 3:
                raise UserError(f"images of {shape[-1]} pixels are too small for convolutions with strides {strides}")
            self.convolutions.extend([nn.Conv2d(channels, 32, kernel_size=3, stride=stride), nn.ReLU(inplace=True)])
            channels, side = 32, (side - 3) // stride + 1
        self.output_size = channels * side * side  # 39,200 for the paper's settings

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        """uint8 (batch, frames, colours, height, width) -> (batch, output_size)"""
        centred = scale_pixels(obs.flatten(1, 2)).sub_(0.5)
        # The features are listed pixel by pixel, as they lie in memory. Any fixed order would do.
        return self.convolutions(centred).permute(0, 2, 3, 1).flatten(1)


def trunk(input_size: int, feature_size: int) -> nn.Module:
    """It reduces the encoder's many features to a few between -1 and 1, so that they do not drown the action."""
    return nn.Sequential(nn.Linear(input_size, feature_size), nn.LayerNorm(feature_size), nn.Tanh())


def mlp(input_size: int, hidden_size: int, output_size: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(input_size, hidden_size),
        nn.ReLU(inplace=True),
        nn.Linear(hidden_size, hidden_size),
        nn.ReLU(inplace=True),
        nn.Linear(hidden_size, output_size),
    )


class Actor(nn.Module):
    """The deterministic policy mu(h)."""

    def __init__(self, input_size: int, action_size: int, feature_size: int, hidden_size: int) -> None:
        super().__init__()
        self.trunk = trunk(input_size, feature_size)
        self.policy = mlp(feature_size, hidden_size, action_size)

    def unbounded(self, features: torch.Tensor) -> torch.Tensor:
        """z(h): (batch, input size) -> (batch, action size)"""
        return self.policy(self.trunk(features))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """mu(h) = tanh z(h), which lies between -1 and 1"""
        return self.unbounded(features).tanh()


class Critic(nn.Module):
    """The twin critics Q1(h, a) and Q2(h, a), on one trunk."""

    def __init__(self, input_size: int, action_size: int, feature_size: int, hidden_size: int) -> None:
        super().__init__()
        self.trunk = trunk(input_size, feature_size)
        self.q1 = mlp(feature_size + action_size, hidden_size, 1)
        self.q2 = mlp(feature_size + action_size, hidden_size, 1)

    def forward(self, features: torch.Tensor, actions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """(batch, input size) and (batch, action size) -> twice (batch, 1)"""
        inputs = torch.cat((self.trunk(features), actions), dim=1)
        return self.q1(inputs), self.q2(inputs)


class Agent(nn.Module):
    """All that a model file holds: the encoder, the actor and the critic."""

    def __init__(
        self, envs: Any, strides: tuple[int, ...] = (2, 1, 1, 1), feature_size: int = 50, hidden_size: int = 1024
    ) -> None:
        super().__init__()
        action_size = envs.single_action_space.shape[0]
        self.encoder = Encoder(envs.single_observation_space.shape, strides)
        self.actor = Actor(self.encoder.output_size, action_size, feature_size, hidden_size)
        self.critic = Critic(self.encoder.output_size, action_size, feature_size, hidden_size)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                gain = nn.init.calculate_gain("relu") if isinstance(layer, nn.Conv2d) else 1
                nn.init.orthogonal_(layer.weight, gain)
                nn.init.zeros_(layer.bias)

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        """mu(f(s)), the action without noise. Images are never shifted for acting."""
        return self.actor(self.encoder(obs))


def make_model(envs: Any, args: Args) -> Agent:
    """What a model file holds."""
    return Agent(envs, args.strides, args.feature_size, args.hidden_size)


def noise_scale(args: Args, step: int) -> float:
    """sigma(t) = start + (end - start) min(t / T, 1): wide at first to explore, and narrow later to refine.

    T is --noise-steps and not a share of the run, so neither resuming nor extending a run changes the schedule.
    """
    return args.start_noise + (args.end_noise - args.start_noise) * min(step / args.noise_steps, 1)


def act(agent: Any, obs: torch.Tensor, action_space: Any, args: Args, rng: np.random.Generator | None) -> torch.Tensor:
    """How a trained model acts, in evaluations and once deployed: without noise."""
    return agent(obs)


def evaluate(
    model_path: str | Path,
    make_env: Callable[..., gym.Env],
    env_id: str,
    eval_episodes: int,
    run_name: str = "eval",
    Model: Callable[..., nn.Module] = Agent,
    device: torch.device | str = "cpu",
    capture_video: bool = False,
    *,
    args: Args | None = None,
    **options: Any,
) -> list[float]:
    """The returns of a saved model's episodes. The arguments are CleanRL's, and `options` go to `Games`."""
    args = model_flags(Args, model_path, args)
    options = {"model": model_path} | options
    with Games(make_env, env_id, eval_episodes, run_name, capture_video, **options) as games:
        agent = make_model(games, args) if Model is Agent else Model(games)
        load_model(agent, model_path)
        return games.roll_out(act, fastest_layout(agent, device), args)


def random_shift(obs: torch.Tensor, max_shift: int) -> torch.Tensor:
    """Move each stack by its own few pixels, repeating the edge. The value of a state should not depend on that.

        shifted[y, x] = obs[clamp(y + dy), clamp(x + dx)], with dy and dx uniform from -max_shift to max_shift

    That is a random crop of the padded stack. The official code interpolates, but at whole pixels, to the same end.
    """
    batch, frames, colours, height, width = obs.shape
    dy, dx = torch.randint(-max_shift, max_shift + 1, (2, batch, 1), device=obs.device)
    rows = (torch.arange(height, device=obs.device) + dy).clamp(0, height - 1)  # (batch, height)
    columns = (torch.arange(width, device=obs.device) + dx).clamp(0, width - 1)  # (batch, width)
    sources = rows[:, :, None] * width + columns[:, None, :]  # These count pixels row by row: (batch, height, width).
    channels = obs.reshape(batch, frames * colours, height * width)
    return channels.gather(2, sources.view(batch, 1, -1).expand_as(channels)).view(obs.shape)


def smoothed(actions: torch.Tensor, sigma: torch.Tensor, noise_clip: float) -> torch.Tensor:
    """a + clip(noise, -c, c), kept between -1 and 1. With noise, the actor cannot exploit a narrow peak of Q."""
    noise = (sigma * torch.randn_like(actions)).clamp(-noise_clip, noise_clip)
    noisy = actions + noise
    # A plain clamp has no gradient beyond its bounds. This has the clamp's value, and the gradient of `noisy`.
    return noisy.clamp(-1, 1).detach() + (noisy - noisy.detach())


def critic_loss(
    agent: Agent, target_critic: nn.Module, batch: Batch, sigma: torch.Tensor, args: Args
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The paper's equation 1, which alone trains the encoder. Also returns Q1, and the features h for the actor.

        h = f(shift(s)) and h' = f(shift(s')), where s' lies k steps on, and k is --n-step or less
        y = r + gamma r' + ... + gamma^k min(Q1', Q2')(h', smoothed(mu(h'))), without the last term at a termination
        L = mean of (Q1(h, a) - y)^2 + mean of (Q2(h, a) - y)^2

    A critic's errors tend to be upwards, since the actor seeks them out. The smaller of two offsets that.
    Only the critics have a target copy, Q': the encoder f and the actor mu have none.
    """
    features = agent.encoder(random_shift(batch.observations, args.max_shift))
    with torch.no_grad():
        next_features = agent.encoder(random_shift(batch.next_observations, args.max_shift))
        next_actions = smoothed(agent.actor(next_features), sigma, args.noise_clip)
        next_values = torch.minimum(*target_critic(next_features, next_actions))
        targets = batch.rewards + batch.discounts * (1 - batch.dones) * next_values
    q1, q2 = agent.critic(features, batch.actions)
    return F.mse_loss(q1, targets) + F.mse_loss(q2, targets), q1.detach(), features.detach()


def actor_loss(
    agent: Agent, features: torch.Tensor, sigma: torch.Tensor, args: Args
) -> tuple[torch.Tensor, torch.Tensor]:
    """The paper's equation 2, and mu(h). The features are detached, so the actor does not train the encoder.

        L = -mean of min(Q1, Q2)(h, smoothed(mu(h))) + --saturation-penalty * mean of z(h)^2

    The second term is ours, and is off by default. With a high learning rate, the untrained critic drives z so far out
    within a few updates that tanh passes no gradient any more, and the actor repeats one action for ever.
    """
    unbounded = agent.actor.unbounded(features)
    actions = unbounded.tanh()
    q1, q2 = agent.critic(features, smoothed(actions, sigma, args.noise_clip))
    loss = -torch.minimum(q1, q2).mean() + args.saturation_penalty * unbounded.square().mean()
    return loss, actions.detach()


def train(args: Args) -> Path:
    """Train, or continue training, and return the run's folder."""
    with Run(args, script=__file__) as run:
        # SET UP the envs, the networks and the buffer.
        initial_model = run.find_initial_model(args.init_model)
        envs = run.closing(Envs(env_maker(args), args.env_id, args.num_envs, args.seed, args.async_envs))
        agent = fastest_layout(make_model(envs, args), run.device)
        run.set_precision(agent)
        if initial_model:
            run.load_initial_model(agent, initial_model, envs)
        target_critic = copy.deepcopy(agent.critic)
        actor_weights = list(agent.actor.parameters())
        critic_weights = [*agent.encoder.parameters(), *agent.critic.parameters()]
        actor_optimizer = torch.optim.Adam(actor_weights, args.learning_rate, fused=True)
        critic_optimizer = torch.optim.Adam(critic_weights, args.learning_rate, fused=True)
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
        critic_loss_function = run.compiled(critic_loss)
        actor_loss_function = run.compiled(actor_loss)

        def gradient_step(batch: Batch, sigma: torch.Tensor) -> dict[str, torch.Tensor]:
            q_loss, q_values, features = critic_loss_function(agent, target_critic, batch, sigma, args)
            critic_optimizer.zero_grad()
            q_loss.backward()
            critic_optimizer.step()

            # The actor reuses the features from before that step, which saves a pass through the encoder.
            policy_loss, actions = actor_loss_function(agent, features, sigma, args)
            actor_optimizer.zero_grad()
            policy_loss.backward(inputs=actor_weights)  # The gradient passes through the critic without training it.
            actor_optimizer.step()

            # Polyak averaging. The target follows slowly, which keeps y steady: theta' = tau theta + (1 - tau) theta'.
            with torch.no_grad():
                for target, trained in zip(target_critic.parameters(), agent.critic.parameters(), strict=True):
                    target.lerp_(trained, args.tau)
            return {
                "losses/qf_loss": q_loss,
                "losses/qf1_values": q_values.mean(),
                "losses/actor_loss": policy_loss,
                "charts/action_size": actions.abs().mean(),  # If it stays at 1, tanh has saturated and mu is stuck.
            }

        # With --cudagraphs, the same work is replayed on the GPU without Python.
        optimizers = (critic_optimizer, actor_optimizer)
        update = run.accelerate(gradient_step, *optimizers)
        policy = run.accelerate(agent)

        # RESUME: if the run's folder holds a checkpoint, all that is in `state` is restored in place. Add yours to it.
        state = {
            "agent": agent,
            "target_critic": target_critic,
            "actor_optimizer": actor_optimizer,
            "critic_optimizer": critic_optimizer,
            "buffer": rb,
        }
        run.resume(state, model=agent, envs=envs, buffer=rb, updates_after=args.learning_starts)

        while True:
            # EVALUATE every --eval-frequency steps, and at the end. The model with the best score is kept.
            if run.evaluation_due:
                with run.evaluation_games(env_maker(args)) as games:
                    run.record(games.roll_out(act, agent, args))

            # SAVE every --checkpoint-frequency steps, at the end, and after Ctrl-C or SIGTERM, when it also exits.
            if run.checkpoint_due:
                run.save()
            if run.done:
                break

            # ACT: uniformly at random until learning starts, and then a = mu(f(s)) + noise, which is not clipped here.
            sigma = noise_scale(args, run.step)
            run.log({"charts/noise_scale": sigma})
            obs = envs.observations
            if run.step < args.learning_starts:
                actions = envs.action_space.sample()
            else:
                with torch.inference_mode():
                    actions = to_numpy(policy(to_device(obs, run.device)))
                actions = (actions + run.rng.normal(0, sigma, actions.shape)).clip(-1, 1).astype(np.float32)
            next_obs, rewards, terminations, truncations, _ = envs.step(actions)

            # STORE. If an episode ended, next_obs is its final observation, and envs.observations is the reset's.
            rb.add(obs, next_obs, actions, rewards, terminations, truncations=truncations)

            # LEARN. envs.step() took num_envs steps. Check each, so that no frequency depends on num_envs.
            for global_step in run.steps:
                if global_step > args.learning_starts and global_step % args.train_frequency == 0:
                    # sigma goes in as a tensor, since a plain number would be frozen into a CUDA graph.
                    run.log(update(rb.sample(args.batch_size), torch.full((), sigma, device=run.device)))

            run.advance()

    if args.upload_model:
        run.upload(evaluate)
    return run.dir


if __name__ == "__main__":
    cli.launch(Args, train, evaluate)
