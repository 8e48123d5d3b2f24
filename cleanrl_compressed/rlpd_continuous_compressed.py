"""RLPD: soft actor-critic that learns from demonstrations too, with a losslessly compressed replay buffer.

Paper: Ball et al. (2023), Efficient online reinforcement learning with offline data, arXiv:2302.02948. It is SAC
(Haarnoja et al., 2018, arXiv:1812.05905) with three changes: half of each batch comes from the demonstrations, the
critics have LayerNorm, and an ensemble of ten critics is trained at a high update-to-data (UTD) ratio. Observations may
be a vector, an image, or a dict of both kinds. The actor can also be trained by behaviour cloning (BC), first or alone.

    python -m rl_utils.metaworld metaworld/drawer-open-v3 drawer.demos
    python rlpd_continuous_compressed.py --dataset drawer.demos --preset cpu --run-dir runs/drawer
    python rlpd_continuous_compressed.py --dataset drawer.demos --preset cpu --cloning-steps 2000 --total-timesteps 0
    python rlpd_continuous_compressed.py --env-id Pendulum-v1 --preset sac --total-timesteps 20000
    python rlpd_continuous_compressed.py --evaluate runs/drawer --capture-video
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import nn
from torch.utils._pytree import tree_map

from rl_utils import cli, dmc, flags, pixels, robots
from rl_utils.buffer_state import SavedBuffer
from rl_utils.compressed_array import CompressedArray, read_together
from rl_utils.datasets import Demonstrations
from rl_utils.envs import Envs
from rl_utils.errors import notice
from rl_utils.evaluation import Games
from rl_utils.hardware import fastest_layout, scale_camera, to_device, to_device_together, to_numpy
from rl_utils.models import load_model, model_flags
from rl_utils.observations import flatten, group_by_camera, is_picture
from rl_utils.offline import DemonstrationArgs, describe_error
from rl_utils.run import Run
from rl_utils.transitions import action_column, as_pictures, episode_ends, random_stream

Observations = dict[str, torch.Tensor]

# The flags' defaults are the paper's settings for locomotion. These are its changes for other kinds of task.
ADROIT = {"total_timesteps": 1_000_000, "entropy_in_target": False, "hidden_layers": 3}
ANTMAZE = ADROIT | {"total_timesteps": 300_000, "critics_in_target": 1, "reward_shift": -1.0}
PIXELS = {
    "total_timesteps": 150_000,  # On dm_control each action is taken twice, so these are 300,000 frames.
    "from_pixels": True,
    "image_size": 64,
    "frame_stack": 3,
    "centre_pixels": False,
    "gradient_steps": 1,
    "critics_in_target": 1,
    "entropy_in_target": False,
    "alpha": 0.1,
}

# Plain SAC, as in Stable-Baselines3.
SAC = {
    "critics": 2,
    "layer_norm": False,
    "xavier_init": False,
    "actor_follows": "min",
    "gradient_steps": 1,
    "target_entropy": -1.0,
}

# For sparse rewards on one CPU core. These settings are ours, and were tuned on Meta-World.
CPU = {
    "total_timesteps": 20_000,
    "image_size": 32,
    "channels": (16, 32, 32),
    "critics": 4,
    "hidden_size": 128,
    "batch_size": 128,
    "gamma": 0.97,
    "learning_rate": 1e-3,
    "learning_starts": 500,
    "gradient_steps": 1,
    "cloning_weight": 1.0,
    "tau": 0.01,
    "alpha": 0.01,
    "entropy_in_target": False,
    "max_shift": 2,
    "xavier_init": False,
    "shared_shift": False,
    "fresh_features": False,
    "eval_episodes": 20,
}


@dataclass(kw_only=True)
class Args(DemonstrationArgs, flags.SpeedArgs, flags.PrecisionArgs):
    """RLPD: soft actor-critic that learns from demonstrations too, with a losslessly compressed replay buffer."""

    # The bases add --dataset, --cloning-steps, --image-size, --frame-stack, and the flags that change no weight.

    exp_name: str = Path(__file__).stem
    """the name of the experiment, used in the names of its folder, model and Hub repo"""
    seed: flags.Seed = 1
    """the seed of every random stream"""
    total_timesteps: flags.NonNegativeInt = 250_000
    """how many env steps to train for; with 0, only behaviour cloning runs; a larger value on resume extends the run"""
    init_model: str | None = None
    """start from these weights: a model file, a run folder or a Hub repo id"""
    preset: Literal["paper", "adroit", "antmaze", "pixels", "sac", "cpu"] = "paper"
    """the paper's settings for a kind of task, plain SAC's, or far smaller ones that learn on one CPU core"""

    # The environment
    env_id: str = ""
    """the Gymnasium id of the env, or a task of Meta-World or dm_control; by default the one that the data names"""
    env_kwargs: flags.EnvKwargs = field(default_factory=dict)
    """keyword arguments for the env, as in size=5 name=maze"""
    num_envs: flags.EnvCount = 1
    """how many envs step together"""
    from_pixels: flags.ForEnv[bool] = False
    """if the env's observations hold no image, learn from what it renders instead"""
    action_repeat: flags.ForEnv[flags.Length | None] = None
    """how many times each action is taken; by default twice on dm_control from pixels, and otherwise once"""

    # The replay buffer
    compression: str = "auto"
    """auto, tiles, residuals, none, delta, or a codec and its signed level: zstd-3, zstd3, gzip1, lz4-frame/5, rle"""
    buffer_size: flags.BufferSize = 1_000_000
    """transitions in the replay buffer, over all envs"""
    batch_size: flags.SplitBatchSize = 256
    """transitions in one update, of which half are demonstrations if there are any"""
    gamma: flags.Fraction = 0.99
    """the discount factor"""
    reward_shift: flags.FiniteFloat = 0.0
    """added to each reward in the critics' targets; logged returns stay the env's own"""

    # The networks
    channels: flags.ForNetwork[flags.LayerSizes] = (32, 64, 128, 256)
    """each camera's encoder has one 3x3 convolution of stride 2 for each of these"""
    feature_size: flags.ForNetwork[flags.LayerSize] = 50
    """with cameras, the size of the latent vector of each camera, and of the state"""
    hidden_size: flags.ForNetwork[flags.LayerSize] = 256
    """the width of the hidden layers of the actor and the critics"""
    hidden_layers: flags.ForNetwork[flags.SmallCount] = 2
    """how many hidden layers the actor and each critic have"""
    critics: flags.ForNetwork[flags.SmallCount] = 10
    """the size of the critic ensemble"""
    layer_norm: flags.ForNetwork[bool] = True
    """put LayerNorm in the critics, which bounds their values for actions that they have not seen"""
    centre_pixels: flags.ForNetwork[bool] = True
    """scale uint8 pixels to between -0.5 and 0.5, and not to between 0 and 1"""
    xavier_init: bool = True
    """start from Xavier's weights and zero biases, and not from torch's defaults"""

    # Learning
    learning_rate: flags.LearningRate = 3e-4
    """the learning rate of Adam, for the actor, the critics and the temperature"""
    learning_starts: flags.NonNegativeInt = 5000
    """steps before the first update; their actions are uniformly random, unless the actor was cloned or loaded"""
    gradient_steps: flags.Length = 20
    """the UTD ratio: updates of the critics for each env step; the actor gets one"""
    tau: flags.Fraction = 0.005
    """the coefficient of Polyak averaging: how far the target networks move towards the trained ones in an update"""
    critics_in_target: flags.SmallCount = 2
    """the TD target takes the minimum of this many critics, drawn at random from the ensemble"""
    entropy_in_target: bool = True
    """add the entropy of the next action to the TD target, as SAC does"""
    actor_follows: Literal["mean", "min"] = "mean"
    """whether the actor maximises the mean of the ensemble or, as in SAC, its minimum"""
    alpha: flags.Coefficient = 1.0
    """the initial temperature, which is the weight of the entropy"""
    target_entropy: flags.FiniteFloat = -0.5
    """the entropy that the temperature is tuned to reach, for each dimension of the action"""
    cloning_weight: flags.NonNegativeFloat = 0.0
    """the weight of a behaviour cloning loss that is added to the other losses; the paper has none"""
    max_shift: flags.NonNegativeInt = 4
    """how many pixels an image may be shifted in each direction; 0 turns the augmentation off"""
    shared_shift: bool = True
    """in the critics' target, show the actor and the target network the same shift of the next images"""
    fresh_features: bool = True
    """encode the batch again for the actor's update, since the critics' update has changed the encoder"""

    # Evaluation
    eval_frequency: flags.PositiveInt = 5000
    """steps between evaluations; there is always one at the end"""
    eval_episodes: flags.EpisodeCount = 10
    """episodes in each evaluation, with the policy's mean action; 0 turns evaluation off"""

    # Not flags: the algorithm's name, for model cards and run folders, and the presets.
    algorithm = "RLPD"
    presets: ClassVar[dict] = dict(paper={}, adroit=ADROIT, antmaze=ANTMAZE, pixels=PIXELS, sac=SAC, cpu=CPU)

    def check(self) -> None:
        super().check()
        self.require_at_most("num_envs", "buffer_size")
        self.require_at_most("critics_in_target", "critics")
        if self.total_timesteps:
            self.warn_unless_reached("learning_starts")


def make_env(
    env_id: str,
    render_mode: str | None = None,
    env_kwargs: dict[str, Any] | None = None,
    from_pixels: bool = False,
    action_repeat: int | None = None,
    image_size: int | None = None,
    frame_stack: int = 1,
    observation_keys: tuple[str, ...] = (),
) -> gym.Env:
    """Training, evaluation and video all use this. It gives a flat dict of vectors, and of stacks of images."""
    make = pixels.make if from_pixels else robots.make
    env = make(env_id, render_mode, env_kwargs)
    if action_repeat is None:  # The paper repeats actions on dm_control only. A robot's demonstrations have no repeat.
        action_repeat = 2 if from_pixels and env_id.startswith(dmc.PREFIX) else 1
    if action_repeat > 1:
        env = pixels.ActionRepeat(env, action_repeat)
    if from_pixels and not pixels.has_images(env.observation_space):
        env = pixels.Pictures(env, image_size or 64)  # It comes after the repeat, since rendering is slow.
    return robots.Inputs(env, image_size, frame_stack, observation_keys)


def env_maker(args: Args) -> Callable[..., gym.Env]:
    """`make_env`, with the values of the flags that are marked as the env's."""
    return partial(make_env, **args.env_settings())


class Batch(NamedTuple):
    observations: Observations  # for each key, a tensor of (batch, *shape)
    actions: torch.Tensor  # (batch, action size), in the env's units
    next_observations: Observations
    dones: torch.Tensor  # (batch, 1): 1 if the episode terminated; a truncation is 0, and so bootstraps
    rewards: torch.Tensor  # (batch, 1)


class CompressedReplayBuffer(SavedBuffer):
    """A ring of transitions, with one array for each key of the observations. Images are compressed."""

    _settings = ("capacity", "n_envs")  # A saved state must have the same.

    def __init__(
        self,
        buffer_size: int,
        observation_space: gym.Space,
        action_space: gym.Space,
        device: torch.device | str = "cpu",
        *,
        n_envs: int = 1,
        compression: str = "auto",
        seed: int | None = None,
    ) -> None:
        if not 1 <= n_envs <= buffer_size:
            raise ValueError(f"need 1 <= n_envs <= buffer_size: {n_envs=}, {buffer_size=}")
        self.capacity = int(buffer_size)
        self.device = torch.device(device)
        self.n_envs = n_envs
        self.rng = random_stream(seed)
        self.observations: dict[str, Any] = {}
        self.next_observations: dict[str, Any] = {}
        for key, space in flatten(observation_space).items():
            shape = (self.capacity, *space.shape)
            if is_picture(space):  # The two arrays share their frames, so each is kept once.
                dtype = np.float32 if space.dtype == np.float64 else space.dtype
                self.observations[key] = CompressedArray(shape, dtype, codec=compression)
                self.next_observations[key] = CompressedArray(shape, dtype, share=self.observations[key])
            else:
                self.observations[key] = np.zeros(shape, np.float32)
                self.next_observations[key] = np.zeros(shape, np.float32)
        self.actions = action_column((self.capacity,), action_space)
        self.rewards = np.zeros((self.capacity, 1), np.float32)
        self.terminated = np.zeros((self.capacity, 1), np.float32)
        self.added = 0  # transitions so far, overwritten ones included

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    @property
    def uncompressed_nbytes(self) -> int:
        return 2 * len(self) * sum(math.prod(part.shape[1:]) * part.itemsize for part in self.observations.values())

    def add(
        self,
        obs: Any,
        next_obs: Any,
        actions: ArrayLike,
        rewards: ArrayLike,
        dones: ArrayLike,
        infos: Any = None,
        truncations: ArrayLike | None = None,
    ) -> None:
        """Add one transition for each env. `next_obs` is the true one, not a reset's."""
        # A time limit ends the episode but not the task, so it must not be stored as a termination.
        terminated, _ = episode_ends(self.n_envs, dones, truncations, infos)
        # All input is checked first, so that a refused call changes nothing.
        writes = [(self.actions, actions), (self.rewards, rewards), (self.terminated, terminated)]
        writes = [(column, np.reshape(values, (self.n_envs, column.shape[1]))) for column, values in writes]
        for columns, parts in ((self.observations, flatten(obs)), (self.next_observations, flatten(next_obs))):
            for key, column in columns.items():
                shape = (self.n_envs, *column.shape[1:])
                writes.append((column, as_pictures(parts[key], shape, column.dtype).reshape(shape)))

        slots = (self.added + np.arange(self.n_envs)) % self.capacity
        for column, values in writes:
            column[slots] = values
        self.added += self.n_envs

    def sample(self, batch_size: int) -> Batch:
        """Transitions drawn uniformly, with replacement."""
        if len(self) == 0:
            raise ValueError("cannot sample from an empty buffer")
        slots = self.rng.integers(len(self), size=batch_size)
        obs, next_obs = {}, {}
        for key, column in self.observations.items():
            if isinstance(column, CompressedArray):
                reads = (column, slots), (self.next_observations[key], slots)
                obs[key], next_obs[key] = read_together(*reads, device=self.device)
            else:
                obs[key], next_obs[key] = column[slots], self.next_observations[key][slots]
        return as_batch(self.device, obs, self.actions[slots], next_obs, self.terminated[slots], self.rewards[slots])


def as_batch(device: torch.device, obs: Any, actions: Any, next_obs: Any, dones: Any, rewards: Any) -> Batch:
    """Arrays as tensors on the device."""
    obs, next_obs = to_device_together(device, **obs), to_device_together(device, **next_obs)
    numbers = to_device_together(device, actions=actions, dones=dones, rewards=rewards)
    return Batch(observations=obs, next_observations=next_obs, **numbers)


def sample_both(rb: CompressedReplayBuffer, demos: Demonstrations, batch_size: int) -> Batch:
    """Symmetric sampling: half from the replay buffer, and half from the demonstrations."""
    offline_size = batch_size // 2
    online = rb.sample(batch_size - offline_size)
    rows = rb.rng.choice(demos.transitions, offline_size)
    dones = demos.terminated[rows, None].astype(np.float32)
    rewards = demos.rewards[rows, None]
    obs, next_obs = demos.tensors(rows, rb.device)
    offline = as_batch(rb.device, obs, demos.actions[rows], next_obs, dones, rewards)
    # Join each tensor of one batch to the same tensor of the other. The demonstrations are the second half.
    return tree_map(lambda first, second: torch.cat((first, second)), online, offline)


def random_shift(images: list[torch.Tensor], max_shift: int) -> list[torch.Tensor]:
    """Move one camera's images, each (batch, channels, height, width), by the same few pixels, repeating the edge.

    shifted[y, x] = image[clamp(y + dy), clamp(x + dx)], with dy and dx uniform from -max_shift to max_shift
    """
    batch, _, height, width = images[0].shape
    device = images[0].device
    dy, dx = torch.randint(-max_shift, max_shift + 1, (2, batch, 1), device=device)
    rows = (torch.arange(height, device=device) + dy).clamp(0, height - 1)  # (batch, height)
    columns = (torch.arange(width, device=device) + dx).clamp(0, width - 1)  # (batch, width)
    # For each pixel of the result, the index of its source in the flattened image.
    sources = (rows[:, :, None] * width + columns[:, None, :]).view(batch, 1, height * width)
    shifted = []
    for image in images:
        sources_of_each_channel = sources.expand(-1, image.shape[1], -1)
        shifted.append(image.flatten(2).gather(2, sources_of_each_channel).view(image.shape))
    return shifted


class Encoder(nn.Module):
    """Turns observations into a list of feature vectors: one from each camera's convolutions, and one of all states."""

    state_statistics: torch.Tensor  # (2, state size): the mean and the standard deviation that normalise the state

    def __init__(self, spaces: Any, channels: tuple[int, ...], centre_pixels: bool = True) -> None:
        super().__init__()
        self.centre_pixels = centre_pixels
        self.cameras = group_by_camera(spaces)  # A depth image joins its camera's colours, as one more channel.
        self.state_keys = [key for key, space in spaces.items() if not is_picture(space)]
        self.convolutions = nn.ModuleList()
        self.sizes = []  # of the feature vectors
        for keys in self.cameras:
            shapes = [spaces[key].shape for key in keys]  # each (frames, channels, height, width)
            in_channels = sum(shape[0] * shape[1] for shape in shapes)
            height, width = shapes[0][2:]
            layers = nn.Sequential()
            for inputs, outputs in pairwise((in_channels, *channels)):
                layers.extend([nn.Conv2d(inputs, outputs, kernel_size=3, stride=2, padding=1), nn.ReLU(inplace=True)])
            self.convolutions.append(layers)
            self.sizes.append(layers(torch.zeros(1, in_channels, height, width)).numel())
        state_size = sum(spaces[key].shape[0] for key in self.state_keys)
        if self.state_keys:
            self.sizes.append(state_size)
        self.register_buffer("state_statistics", torch.stack((torch.zeros(state_size), torch.ones(state_size))))

    def shifted(self, obs: Observations, max_shift: int) -> Observations:
        """The augmentation: each camera's images get a random shift of their own. States stay as they are."""
        if max_shift == 0:
            return obs
        shifted = dict(obs)
        for keys in self.cameras:
            images = random_shift([obs[key].flatten(1, 2) for key in keys], max_shift)
            shifted |= {key: image.view(obs[key].shape) for key, image in zip(keys, images, strict=True)}
        return shifted

    def forward(self, obs: Observations, max_shift: int = 0) -> list[torch.Tensor]:
        obs = self.shifted(obs, max_shift)
        features = []
        for keys, convolutions in zip(self.cameras, self.convolutions, strict=True):
            images = [obs[key].flatten(1, 2) for key in keys]  # (batch, frames x channels, height, width)
            if not self.centre_pixels:
                images = [image / 255 if image.dtype == torch.uint8 else image for image in images]
            floats = scale_camera(images)  # uint8 goes from -0.5 to 0.5, floats stay, and millimetres become metres.
            # The features are listed pixel by pixel, as they lie in memory. Any fixed order would do.
            features.append(convolutions(floats).permute(0, 2, 3, 1).flatten(1))
        if self.state_keys:
            state = torch.cat([obs[key] for key in self.state_keys], dim=1)
            mean, std = self.state_statistics
            features.append((state - mean) / std)
        return features


class Trunk(nn.Module):
    """Projects each feature vector to `size` numbers between -1 and 1, so that none dominates, and joins them.

    The actor has one trunk, and the critics share another. Without cameras, the state is passed on as it is.
    """

    def __init__(self, encoder: Encoder, size: int) -> None:
        super().__init__()
        self.parts = nn.ModuleList()
        if encoder.cameras:
            for inputs in encoder.sizes:
                self.parts.append(nn.Sequential(nn.Linear(inputs, size), nn.LayerNorm(size), nn.Tanh()))
            self.size = size * len(self.parts)
        else:
            self.size = encoder.sizes[0]

    def forward(self, features: list[torch.Tensor]) -> torch.Tensor:
        if not self.parts:
            return features[0]
        return torch.cat([part(each) for part, each in zip(self.parts, features, strict=True)], dim=1)


class Actor(nn.Module):
    """The policy pi(a | s): a = tanh(u), where u is Gaussian. Here every action lies between -1 and 1."""

    def __init__(self, trunk: Trunk, action_size: int, hidden_sizes: list[int]) -> None:
        super().__init__()
        self.trunk = trunk
        self.hidden = nn.Sequential()
        for inputs, outputs in pairwise([trunk.size, *hidden_sizes]):
            self.hidden.extend([nn.Linear(inputs, outputs), nn.ReLU(inplace=True)])
        self.head = nn.Linear(hidden_sizes[-1], 2 * action_size)

    def forward(self, features: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean of u and the logarithm of its standard deviation, each (batch, action size)."""
        mean, log_std = self.head(self.hidden(self.trunk(features))).chunk(2, dim=1)
        return mean, log_std.clamp(-20, 2)

    def sample(self, features: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """Reparameterised actions, through which the gradient passes, and log pi(a | s) as (batch, 1).

        log pi(a | s) = sum of log N(u) - log(1 - tanh(u)^2), where the second term corrects for the tanh
        """
        mean, log_std = self(features)
        noise = torch.randn_like(mean)
        u = mean + log_std.exp() * noise
        log_normal = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        log_det_jacobian = 2 * (math.log(2) - u - F.softplus(-2 * u))  # This form stays finite where tanh rounds to 1.
        return u.tanh(), (log_normal - log_det_jacobian).sum(dim=1, keepdim=True)


class Critics(nn.Module):
    """The critic ensemble Q_1 ... Q_N, on one trunk.

    A layer holds the weights of all N critics, stacked as (N, inputs, outputs), so one batched product computes it.
    """

    def __init__(self, trunk: Trunk, action_size: int, hidden_sizes: list[int], count: int, layer_norm: bool) -> None:
        super().__init__()
        self.trunk = trunk
        self.count = count
        self.layers = nn.ModuleList()
        for inputs, outputs in pairwise([trunk.size + action_size, *hidden_sizes, 1]):
            bound = inputs**-0.5  # as in nn.Linear
            layer = {
                "weight": torch.empty(count, inputs, outputs).uniform_(-bound, bound),
                "bias": torch.empty(count, 1, outputs).uniform_(-bound, bound),
            }
            is_hidden = len(self.layers) < len(hidden_sizes)
            if layer_norm and is_hidden:  # Each critic's LayerNorm has its own gain and shift.
                layer |= {"gain": torch.ones(count, 1, outputs), "shift": torch.zeros(count, 1, outputs)}
            self.layers.append(nn.ParameterDict(layer))

    def forward(self, features: list[torch.Tensor], actions: torch.Tensor, count: int | None = None) -> torch.Tensor:
        """Q_i(s, a) as (critics, batch, 1), for the whole ensemble or for `count` critics that are drawn at random."""
        layers: list[Any] = [dict(layer.named_parameters()) for layer in self.layers]
        if count and count < self.count:
            chosen = torch.rand(self.count, device=actions.device).argsort()[:count]  # without replacement
            layers = [{name: values[chosen] for name, values in layer.items()} for layer in layers]
        x = torch.cat((self.trunk(features), actions), dim=1)
        x = x.expand(count or self.count, -1, -1)  # (critics, batch, inputs): each critic gets the same input
        for layer in layers[:-1]:
            x = torch.baddbmm(layer["bias"], x, layer["weight"])  # x @ weight + bias
            if "gain" in layer:
                x = torch.addcmul(layer["shift"], F.layer_norm(x, x.shape[-1:]), layer["gain"])  # norm * gain + shift
            x = x.relu_()
        # The last layer has one output, and for that a plain sum is quicker than a product of matrices.
        return (x * layers[-1]["weight"].mT).sum(dim=2, keepdim=True) + layers[-1]["bias"]


def xavier_init(module: nn.Module) -> None:
    """Weights are uniform within sqrt(6 / (inputs + outputs)) of 0, and biases are 0 (Glorot and Bengio, 2010)."""
    if isinstance(module, nn.Linear | nn.Conv2d) and module.bias is not None:
        nn.init.xavier_uniform_(module.weight)
        nn.init.zeros_(module.bias)
    elif isinstance(module, nn.ParameterDict):  # one layer of all the critics
        for weight in module["weight"].detach():
            nn.init.xavier_uniform_(weight)
        nn.init.zeros_(module["bias"])


class Agent(nn.Module):
    """All that a model file holds: the encoder, the actor, the critics, the temperature and the actions' range."""

    action_middle: torch.Tensor
    action_radius: torch.Tensor

    def __init__(self, envs: Any, args: Args | None = None) -> None:
        super().__init__()
        args = args or Args()
        bounds = envs.single_action_space
        action_size = bounds.shape[0]
        hidden_sizes = [args.hidden_size] * args.hidden_layers
        spaces = envs.single_observation_space
        self.encoder = Encoder(
            {key: spaces[key] for key in args.key_order or spaces}, args.channels, args.centre_pixels
        )
        self.actor = Actor(Trunk(self.encoder, args.feature_size), action_size, hidden_sizes)
        trunk = Trunk(self.encoder, args.feature_size)
        self.critics = Critics(trunk, action_size, hidden_sizes, args.critics, args.layer_norm)
        if args.xavier_init:
            self.apply(xavier_init)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha)))
        self.register_buffer("action_middle", torch.tensor((bounds.high + bounds.low) / 2))
        self.register_buffer("action_radius", torch.tensor((bounds.high - bounds.low) / 2))

    def unit_actions(self, actions: torch.Tensor) -> torch.Tensor:
        """From the env's units to between -1 and 1. An action whose bounds are equal becomes 0."""
        return (actions - self.action_middle) / self.action_radius.clamp(min=1e-8)

    @torch.no_grad()
    def widen_actions(self, bounds: gym.spaces.Box) -> None:
        """Extend the range of a trained agent's actions to cover `bounds`, and keep what it has learnt.

        Only --init-model needs this. It is no part of RLPD, so a first reading can skip it.
        """
        middle, radius = self.action_middle.clone(), self.action_radius.clone()
        low, high = (torch.tensor(bound, device=middle.device) for bound in (bounds.low, bounds.high))
        grows = (low < middle - 1.001 * radius) | (high > middle + 1.001 * radius)  # Less than that is rounding.
        if not grows.any():
            return
        low, high = torch.minimum(low, middle - radius), torch.maximum(high, middle + radius)
        self.action_middle[grows] = ((high + low) / 2)[grows]
        self.action_radius[grows] = ((high - low) / 2)[grows]

        # The critics' first layer is linear in the actions, so it can undo their new scale exactly.
        layer: Any = self.critics.layers[0]
        action_weights = layer["weight"][:, -len(middle) :]  # (critics, action size, outputs)
        per_unit = torch.where(radius > 0, 1 / radius, 0)
        layer["bias"] += ((self.action_middle - middle) * per_unit)[None] @ action_weights
        action_weights *= (self.action_radius * per_unit)[:, None]

        # The actor's tanh is not linear. Its input u is scaled and shifted so that u = -1.5 and 1.5 act as they did.
        ends = torch.stack([self.unit_actions(middle + radius * math.tanh(u)) for u in (-1.5, 1.5)])
        ends = ends.clamp(-0.999, 0.999).atanh()
        slope, shift = torch.where(grows, (ends[1] - ends[0]) / 3, 1), torch.where(grows, ends.mean(dim=0), 0)
        (mean_weights, _), (mean_bias, log_std_bias) = self.actor.head.weight.chunk(2), self.actor.head.bias.chunk(2)
        mean_weights *= slope[:, None]
        mean_bias.mul_(slope).add_(shift)
        log_std_bias += slope.clamp(min=0.01).log()
        notice("the model's action range has been widened, so it acts only roughly as before until it has trained")

    def forward(self, obs: Observations, explore: bool = False) -> torch.Tensor:
        """Actions in the env's units: drawn from the policy, or from its mean. Images are never shifted for acting."""
        features = self.encoder(obs)
        if explore:
            actions, _ = self.actor.sample(features)
        else:
            mean, _ = self.actor(features)
            actions = mean.tanh()
        return self.action_middle + self.action_radius * actions


def make_model(envs: Any, args: Args) -> Agent:
    """What a model file holds."""
    return Agent(envs, args)


def act(agent: Any, obs: Observations, action_space: Any, args: Args, rng: np.random.Generator | None) -> torch.Tensor:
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


def cloning_loss(agent: Agent, features: list[torch.Tensor], actions: torch.Tensor) -> torch.Tensor:
    """Behaviour cloning: L = mean of (tanh(mean of u) - a)^2, where a is the recorded action, between -1 and 1."""
    mean, _ = agent.actor(features)
    return F.mse_loss(mean.tanh(), agent.unit_actions(actions))


def cloning_term(agent: Agent, features: list[torch.Tensor], actions: torch.Tensor, args: Args) -> Any:
    """The BC loss on the demonstrations in a batch, times --cloning-weight. It is not RLPD's, and is 0 by default."""
    if not (args.dataset and args.cloning_weight):
        return 0
    demo_rows = slice(args.batch_size - args.batch_size // 2, None)  # `sample_both` puts them second.
    demo_features = [vector[demo_rows] for vector in features]
    return args.cloning_weight * cloning_loss(agent, demo_features, actions[demo_rows])


def critic_loss(
    agent: Agent, target: Agent, batch: Batch, args: Args
) -> tuple[torch.Tensor, torch.Tensor, list[torch.Tensor]]:
    """Returns the loss, the values Q_i(s, a), and the features of s. The actor's loss never trains the encoder.

        y = r + gamma (min over a random subset of Q'_i(s', a') - alpha log pi(a' | s')), or r at a termination
        L = mean over all critics of (Q_i(s, a) - y)^2, where a' is drawn from pi(. | s')

    Q' is the target ensemble. The actor seeks out actions whose value is overestimated, and the minimum offsets that.
    """
    with torch.no_grad():
        next_obs = agent.encoder.shifted(batch.next_observations, args.max_shift)
        next_actions, next_log_probs = agent.actor.sample(agent.encoder(next_obs))
        if not args.shared_shift:
            next_obs = agent.encoder.shifted(batch.next_observations, args.max_shift)
        next_features = target.encoder(next_obs)
        next_values = target.critics(next_features, next_actions, args.critics_in_target).amin(dim=0)
        if args.entropy_in_target:
            next_values = next_values - agent.log_alpha.exp() * next_log_probs
        targets = batch.rewards + args.reward_shift + args.gamma * (1 - batch.dones) * next_values
    features = agent.encoder(batch.observations, args.max_shift)
    values = agent.critics(features, agent.unit_actions(batch.actions))
    loss = (values - targets).square().mean()
    loss = loss + cloning_term(agent, features, batch.actions, args)  # Only the encoder gets its gradient here.
    return loss, values.detach(), [each.detach() for each in features]


def actor_loss(agent: Agent, features: list[torch.Tensor], taken: torch.Tensor, args: Args) -> tuple[torch.Tensor, ...]:
    """Returns the actor's loss, the temperature's loss and the entropy. `taken` are the batch's own actions, for BC.

    L = mean of [alpha log pi(a | s) - the critics' mean Q_i(s, a)], where a is drawn from pi(. | s)
    L_alpha = log(alpha) (entropy - target), so alpha falls while the policy is more random than it should be
    """
    actions, log_probs = agent.actor.sample(features)
    values = agent.critics(features, actions)
    value = values.mean(dim=0) if args.actor_follows == "mean" else values.amin(dim=0)
    entropy = -log_probs.detach().mean()
    alpha_loss = agent.log_alpha * (entropy - args.target_entropy * actions.shape[1])
    loss = (agent.log_alpha.detach().exp() * log_probs - value).mean()
    return loss + cloning_term(agent, features, taken, args), alpha_loss, entropy


def train(args: Args) -> Path:
    """Train, or continue training, and return the run's folder."""
    with Run(args, script=__file__) as run:
        if run.finished:  # A job that is queued again need not load the data.
            return run.dir

        # SET UP the envs, the demonstrations, the networks and the buffer. Behaviour cloning alone needs no env.
        initial_model = run.find_initial_model(args.init_model)
        sources = args.read_datasets(is_new_run=not run.resumed)
        envs: Any = None
        if args.env_id:
            envs = run.closing(Envs(env_maker(args), args.env_id, args.num_envs, args.seed, args.async_envs))
        demos: Any = args.demonstrations(sources, envs) if sources else None
        spaces = envs or demos  # Either tells the observation space and the action space.
        agent = fastest_layout(make_model(spaces, args), run.device)
        run.set_precision(agent)
        if initial_model:
            run.load_initial_model(agent, initial_model, spaces)
            agent.widen_actions(spaces.single_action_space)
        elif demos:  # States mix metres, radians and degrees, so they are normalised by the demonstrations' statistics.
            agent.encoder.state_statistics.copy_(torch.from_numpy(demos.state_statistics))
        target = copy.deepcopy(agent)  # Only its encoder and its critics are used.
        actor_weights = [*agent.actor.parameters(), agent.log_alpha]
        critic_weights: Any = [*agent.encoder.parameters(), *agent.critics.parameters()]
        target_weights: Any = [*target.encoder.parameters(), *target.critics.parameters()]
        cloning_weights = [*agent.encoder.parameters(), *agent.actor.parameters()]
        actor_optimizer = torch.optim.Adam(actor_weights, args.learning_rate, fused=True)
        critic_optimizer = torch.optim.Adam(critic_weights, args.learning_rate, fused=True)
        cloning_optimizer = torch.optim.Adam(cloning_weights, args.learning_rate, fused=True)
        rb = CompressedReplayBuffer(
            args.buffer_size,
            spaces.single_observation_space,
            spaces.single_action_space,
            run.device,
            n_envs=args.num_envs,
            compression=args.compression,
            seed=args.seed,
        )
        critic_loss_function, actor_loss_function = run.compiled(critic_loss), run.compiled(actor_loss)

        def cloning_step(obs: Observations, actions: torch.Tensor) -> dict[str, torch.Tensor]:
            loss = cloning_loss(agent, agent.encoder(obs, args.max_shift), actions)
            cloning_optimizer.zero_grad()
            loss.backward()
            cloning_optimizer.step()
            return {"losses/cloning_loss": loss}

        def critic_step(batch: Batch) -> tuple[dict[str, torch.Tensor], list[torch.Tensor]]:
            loss, values, features = critic_loss_function(agent, target, batch, args)
            critic_optimizer.zero_grad()
            loss.backward(inputs=critic_weights)
            critic_optimizer.step()
            with torch.no_grad():  # Polyak averaging keeps the TD target steady: Q' = tau Q + (1 - tau) Q'.
                torch._foreach_lerp_(target_weights, critic_weights, args.tau)
            return {"losses/qf_loss": loss, "losses/qf1_values": values[0].mean()}, features

        def actor_step(batch: Batch, features: list[torch.Tensor]) -> dict[str, torch.Tensor]:
            if args.fresh_features:
                with torch.no_grad():
                    features = agent.encoder(batch.observations, args.max_shift)
            loss, alpha_loss, entropy = actor_loss_function(agent, features, batch.actions, args)
            actor_optimizer.zero_grad()
            # The gradient passes through the critics, but `inputs` keeps it from being stored in their weights.
            (loss + alpha_loss).backward(inputs=actor_weights)
            actor_optimizer.step()
            return {"losses/actor_loss": loss, "losses/alpha": agent.log_alpha.exp(), "losses/entropy": entropy}

        @torch.inference_mode()
        def actions_of(policy: Callable[..., torch.Tensor], obs: dict[str, np.ndarray]) -> np.ndarray:
            return to_numpy(policy(to_device_together(run.device, **obs)))

        # With --cudagraphs, the same work is replayed on the GPU without Python.
        clone = run.accelerate(cloning_step, cloning_optimizer)
        update_critics = run.accelerate(critic_step, critic_optimizer)
        update_actor = run.accelerate(actor_step, actor_optimizer)
        policy = run.accelerate(partial(agent, explore=True))

        # RESUME: if the run's folder holds a checkpoint, all that is in `state` is restored in place. Add yours to it.
        state: dict[str, Any] = {
            "agent": agent,
            "target": target,
            "buffer": rb,
            "demos": demos,
            "cloned": 0,  # updates of behaviour cloning so far
            "optimizers": {"actor": actor_optimizer, "critic": critic_optimizer, "cloning": cloning_optimizer},
        }
        if args.total_timesteps:
            run.resume(state, model=agent, envs=envs, buffer=rb, updates_after=args.learning_starts)
        else:  # Behaviour cloning alone steps no env.
            run.resume(state, model=agent, trained_on=spaces)
        if args.init_model and not envs:  # With no env to set the bounds, the model keeps the range that it had too.
            middle, radius = to_numpy(agent.action_middle), to_numpy(agent.action_radius)
            demos.single_action_space = gym.spaces.Box(middle - radius, middle + radius)
        # Behaviour cloning leaves some episodes out, to measure its error on them.
        training_rows, held_out_rows = demos.hold_out(args.holdout_fraction, args.seed) if demos else ((), ())
        if args.cloning_steps and args.holdout_fraction and len(held_out_rows) == 0:
            notice("the data has only one episode, so none is held out to measure the error of BC on")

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

            # BEHAVIOUR CLONING comes first, if it is asked for: imitate the recorded actions.
            if state["cloned"] < args.cloning_steps:
                rows = run.rng.choice(training_rows, args.batch_size)
                obs = to_device_together(run.device, **demos.observations(rows))
                run.log(clone(obs, to_device(demos.actions[rows], run.device)))
                state["cloned"] += 1
                updates_left = args.cloning_steps - state["cloned"]
                validation_frequency = max(args.cloning_steps // 10, 1)  # ten times, and last at the end
                if len(held_out_rows) and updates_left % validation_frequency == 0:
                    error = demos.error_of(partial(actions_of, agent), held_out_rows)
                    run.log({"charts/held_out_error": error})
                    in_words = describe_error(error, demos.baseline_errors(held_out_rows, training_rows))
                    notice(f"after {state['cloned']:,} updates of BC, on the held-out episodes {in_words}")
                if updates_left == 0:  # The target's encoder must start from the one that BC has trained.
                    target.load_state_dict(agent.state_dict())
                run.advance(counts=args.total_timesteps == 0)  # With BC alone, each update counts as a step.
                continue

            # ACT: a is drawn from pi(. | s). An untrained actor explores no better than uniform actions do.
            obs = envs.observations
            if run.step < args.learning_starts and not (args.cloning_steps or args.init_model):
                actions = envs.action_space.sample()
            else:
                actions = actions_of(policy, obs)
            next_obs, rewards, terminations, truncations, _ = envs.step(actions)

            # STORE. If an episode ended, next_obs is its final observation, and envs.observations is the reset's.
            rb.add(obs, next_obs, actions, rewards, terminations, truncations=truncations)

            # LEARN. envs.step() took num_envs steps. Each gets UTD updates of the critics, and one of the actor.
            for global_step in run.steps:
                if global_step > args.learning_starts:
                    for _ in range(args.gradient_steps):
                        batch = sample_both(rb, demos, args.batch_size) if demos else rb.sample(args.batch_size)
                        metrics, features = update_critics(batch)
                    run.log(metrics | update_actor(batch, features))  # The actor reuses the last batch.

            run.advance()

    if args.upload_model:
        run.upload(evaluate)
    return run.dir


if __name__ == "__main__":
    cli.launch(Args, train, evaluate)
