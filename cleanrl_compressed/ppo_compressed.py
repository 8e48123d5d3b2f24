"""Proximal policy optimisation for any Gymnasium env, with its images losslessly compressed.

Paper: Schulman et al. (2017), Proximal Policy Optimization Algorithms, arXiv:1707.06347

PPO repeats two phases. It collects a rollout with its policy. Then it makes a few passes over that rollout, in which
it raises the probability of each action that turned out better than the critic expected, but never by much.

    python ppo_compressed.py --env-id CartPole-v1 --run-dir runs/cartpole-ppo
    python ppo_compressed.py --env-id HalfCheetah-v5 --preset continuous
    python ppo_compressed.py --env-id CartPole-v1 --preset images --observe-render --image-size 64 --frame-stack 2
    python ppo_compressed.py --evaluate runs/cartpole-ppo --capture-video
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from rl_utils import cli, flags, ranks
from rl_utils.buffer_state import SavedBuffer
from rl_utils.compressed_array import CompressedArray
from rl_utils.env_args import EnvArgs, make_inputs
from rl_utils.envs import Envs
from rl_utils.errors import UserError, notice
from rl_utils.evaluation import Games
from rl_utils.hardware import fastest_layout, scale_pixels, to_device_together, to_numpy
from rl_utils.inputs import ActionMasks, FlatActions, pixel_range
from rl_utils.layers import MLP
from rl_utils.models import load_model, model_flags
from rl_utils.run import Run
from rl_utils.transitions import random_stream

Observations = dict[str, torch.Tensor]

# The flags' defaults are those of CleanRL's ppo.py, for discrete actions. These are its ppo_continuous_action.py's.
CONTINUOUS = {
    "total_timesteps": 1_000_000,
    "num_envs": 1,
    "num_steps": 2048,
    "learning_rate": 3e-4,
    "update_epochs": 10,
    "num_minibatches": 32,
    "ent_coef": 0.0,
    "norm_obs": True,
    "norm_reward": True,
    "eval_frequency": 100_000,
}
# These settings are ours. They take the Atari PPO's rollout, and normalise rewards instead of clipping them.
IMAGES = {
    "total_timesteps": 1_000_000,
    "num_envs": 8,
    "num_minibatches": 8,
    "norm_obs": True,
    "norm_reward": True,
}


@dataclass(kw_only=True)
class Args(EnvArgs, flags.SpeedArgs, flags.PrecisionArgs):
    """Proximal policy optimisation for any Gymnasium env, with its images losslessly compressed."""

    # The bases add the flags that prepare the env, such as --frame-stack, --image-size and --env-kwargs, and those that
    # change no weight, such as --device, --run-dir and --evaluate. --help lists them.

    exp_name: str = Path(__file__).stem
    """the name of the experiment, used in the names of its folder, model and Hub repo"""
    preset: Literal["discrete", "continuous", "images"] | None = None
    """the settings for a kind of env; the defaults are those for discrete actions"""
    seed: flags.Seed = 1
    """the seed of every random stream"""
    total_timesteps: flags.PositiveInt = 500_000
    """how many env steps to train for; a larger value on resume extends the run"""
    init_model: str | None = None
    """start from these weights: a model file, a run folder or a Hub repo id"""

    # The environment
    env_id: str = "CartPole-v1"
    """the Gymnasium id of the env, or module:Env-v0"""
    num_envs: flags.EnvCount = 4
    """how many envs step together"""
    norm_obs: flags.ForNetwork[bool] = False
    """normalise vector observations by their running mean and standard deviation"""
    norm_reward: bool = False
    """divide rewards by the running standard deviation of the discounted return"""

    # The rollout
    compression: str = "auto"
    """auto, tiles, residuals, none, delta, or a codec and its level: zstd3, zstd-3 (level minus 3), gzip1, rle"""
    num_steps: flags.Length = 128
    """steps that each env takes in one rollout"""
    gamma: flags.Fraction = 0.99
    """the discount factor"""
    gae_lambda: flags.Fraction = 0.95
    """the advantage estimate's lambda: 0 trusts the critic, 1 trusts the rewards"""

    # The networks
    hidden_size: flags.ForNetwork[flags.LayerSize] = 64
    """units in each of the two hidden layers of the actor and of the critic"""

    # Learning
    learning_rate: flags.LearningRate = 2.5e-4
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly over the run"""
    max_grad_norm: flags.PositiveFloat = 0.5
    """gradients are scaled down to this norm"""
    update_epochs: flags.Length = 4
    """passes over each rollout"""
    num_minibatches: flags.PositiveInt = 4
    """updates in one epoch"""
    norm_adv: bool = True
    """normalise the advantages of each minibatch"""
    clip_coef: flags.ClipRange = 0.2
    """how far the probability ratio may move from 1 before its gradient is cut"""
    clip_vloss: bool = True
    """also clip how far the value may move, by clip_coef"""
    ent_coef: flags.NonNegativeFloat = 0.01
    """the weight of the entropy bonus"""
    vf_coef: flags.NonNegativeFloat = 0.5
    """the weight of the value loss"""
    target_kl: flags.PositiveFloat | None = None
    """skip a rollout's remaining epochs once the policy has moved this far"""

    # Evaluation
    eval_frequency: flags.PositiveInt = 50_000
    """steps between evaluations; there is always one at the end"""
    eval_episodes: flags.EpisodeCount = 10
    """episodes in each evaluation; 0 turns evaluation off"""

    # Not flags: the algorithm's name, for model cards and run folders, and the presets.
    algorithm = "PPO-Gymnasium"
    presets: ClassVar[dict] = {"discrete": {}, "continuous": CONTINUOUS, "images": IMAGES}
    takes_several_ranks = True  # Under torchrun, each rank has --num-envs envs and a rollout of its own.

    def check(self) -> None:
        super().check()
        rollout = self.num_envs * self.num_steps
        if self.num_minibatches > rollout:
            raise UserError(f"--num-minibatches cannot exceed one rollout: --num-envs x --num-steps is {rollout}")
        if self.total_timesteps < rollout * ranks.count():
            raise UserError(f"--total-timesteps must cover one rollout, which has {rollout * ranks.count()} steps")


def make_env(env_id: str, render_mode: str | None = None, **settings: Any) -> gym.Env:
    """Training, evaluation and video all use this."""
    # An observation becomes a dict of vectors, and of images as (frames, channels, height, width).
    env = make_inputs(env_id, render_mode, **settings)
    # A discrete action becomes a vector, with one category in each dimension. A Discrete space has one dimension, and
    # a MultiBinary space one of two categories for each button. obs["action_mask"] says which are allowed now.
    env = ActionMasks(env)
    # A continuous action is a vector in which -1 and 1 stand for the env's bounds. It is clipped to those.
    env = FlatActions(env)
    return gym.wrappers.RecordEpisodeStatistics(env)


def env_maker(args: Args) -> Callable[..., gym.Env]:
    """`make_env`, with the values of the flags that are marked as the env's."""
    return partial(make_env, **args.env_settings())


def is_image(space: Any) -> bool:
    return len(space.shape) == 4


class Batch(NamedTuple):
    observations: Observations  # for each key (batch, *shape)
    actions: torch.Tensor  # (batch, action size)
    old_values: torch.Tensor  # (batch,), like the rest. "Old" means by the weights that collected the rollout.
    old_log_prob: torch.Tensor
    advantages: torch.Tensor
    returns: torch.Tensor


class CompressedRolloutBuffer(SavedBuffer):
    """`buffer_size` steps of each env. Row t * n_envs + i of each column holds step t of env i.

    `SavedBuffer` adds `state_dict` and `nbytes`, for checkpoints and logs.
    """

    _settings = ("capacity", "n_envs", "gamma", "gae_lambda")  # A saved state must have the same.

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: torch.device | str = "cpu",
        *,
        n_envs: int = 1,
        compression: str = "auto",
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        seed: int | None = None,
    ) -> None:
        self.capacity = buffer_size * n_envs
        self.device = torch.device(device)
        self.n_envs = n_envs
        self.gamma = gamma
        self.gae_lambda = gae_lambda
        self.rng = random_stream(seed)
        self.observations: dict[str, Any] = {}
        for key, space in observation_space.items():
            shape = (self.capacity, *space.shape)
            if len(space.shape) == 4:  # An image. This line is all that compression changes.
                self.observations[key] = CompressedArray(shape, space.dtype, frame_axes=(-2, -1), codec=compression)
            else:
                self.observations[key] = np.zeros(shape, space.dtype)
        self.actions = np.zeros((self.capacity, *action_space.shape), action_space.dtype)
        self.rewards = np.zeros(self.capacity, np.float32)
        self.ended = np.zeros(self.capacity, bool)  # Did the episode end with this step?
        self.final_values = np.zeros(self.capacity, np.float32)  # V(final observation) after a time limit, and else 0
        # These three are filled in when the rollout is complete.
        self.values = np.zeros(self.capacity, np.float32)
        self.log_probs = np.zeros(self.capacity, np.float32)
        self.advantages = np.zeros(self.capacity, np.float32)
        self.added = 0

    def reset(self) -> None:
        self.added = 0

    def __len__(self) -> int:
        return self.added

    @property
    def uncompressed_nbytes(self) -> int:
        columns = (*self.observations.values(), self.actions, self.rewards, self.ended, self.final_values)
        columns += (self.values, self.log_probs, self.advantages)
        return len(self) * sum(math.prod(column.shape[1:]) * column.itemsize for column in columns)

    def add(self, obs: dict[str, np.ndarray], actions: Any, rewards: Any, ended: Any, final_values: Any) -> None:
        """Add one step of each env."""
        if len(self) == self.capacity:
            raise ValueError("the rollout is full: call reset() first")
        rows = slice(self.added, self.added + self.n_envs)
        for key, column in self.observations.items():
            column[rows] = obs[key]
        self.actions[rows] = actions
        self.rewards[rows] = rewards
        self.ended[rows] = ended
        self.final_values[rows] = final_values
        self.added += self.n_envs

    def compute_advantages(self, last_values: np.ndarray) -> None:
        """Generalised advantage estimation (GAE). `last_values` are those of the observations after the last step.

            delta_t = r_t + gamma V(s_(t+1)) - V(s_t)
            A_t     = delta_t + gamma lambda A_(t+1)

        Where an episode ends, its final value stands for V(s_(t+1)), and nothing of the next episode is carried back.
        """
        next_values = np.concatenate((self.values[self.n_envs :], last_values))
        next_values = np.where(self.ended, self.final_values, next_values)
        td_errors = self.rewards + self.gamma * next_values - self.values
        gae_decay = np.where(self.ended, 0, self.gamma * self.gae_lambda)
        advantage = np.zeros(self.n_envs)
        for start in reversed(range(0, self.capacity, self.n_envs)):
            rows = slice(start, start + self.n_envs)
            advantage = td_errors[rows] + gae_decay[rows] * advantage
            self.advantages[rows] = advantage

    def get(self, rows: np.ndarray) -> Batch:
        """The given rows, as fresh tensors. Only their images are decompressed."""
        observations = {key: column[rows] for key, column in self.observations.items()}
        tensors = to_device_together(
            self.device,
            actions=self.actions[rows],
            old_values=self.values[rows],
            old_log_prob=self.log_probs[rows],
            advantages=self.advantages[rows],
            returns=self.advantages[rows] + self.values[rows],  # The critic's targets: R_t = A_t + V(s_t).
        )
        return Batch(to_device_together(self.device, **observations), **tensors)

    def minibatches(self, count: int) -> Iterator[np.ndarray]:
        """The rows of one epoch, in a random order and in `count` parts."""
        return iter(np.array_split(self.rng.permutation(len(self)), count))


class RunningStatistics(nn.Module):
    """The mean and the variance of all vectors seen so far. As buffers, they are saved with the weights."""

    count: torch.Tensor
    mean: torch.Tensor
    var: torch.Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("var", torch.ones(size))

    def update(self, vectors: torch.Tensor) -> None:
        """Take in (batch, size), by Chan et al.'s rule: the variance within old and new, plus that between them."""
        self.count += len(vectors)
        share = len(vectors) / self.count  # of the new ones
        shift = vectors.mean(dim=0) - self.mean
        within = (1 - share) * self.var + share * vectors.var(dim=0, correction=0)
        self.var.copy_(within + share * (1 - share) * shift**2)
        self.mean += share * shift

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        """(x - mean) / standard deviation, clipped so that a rare value cannot swamp the network."""
        return ((vectors - self.mean) / (self.var + 1e-8).sqrt()).clamp(-10, 10)


class RewardScaler(nn.Module):
    """Divides rewards by the standard deviation of the discounted return, so that values are near 1 in any env."""

    returns: torch.Tensor

    def __init__(self, n_envs: int, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.statistics = RunningStatistics(1)
        self.register_buffer("returns", torch.zeros(n_envs))  # G_t = r_t + gamma G_(t-1), in each env's episode

    def discounted_returns(self, rewards: np.ndarray, ended: np.ndarray) -> torch.Tensor:
        """G_t for each row of a rollout, as (rows, 1). It goes on from where the last rollout left off."""
        returns, history = self.returns.numpy(), []
        for reward, end in zip(rewards.reshape(-1, len(returns)), ended.reshape(-1, len(returns)), strict=True):
            history.append(reward + self.gamma * returns)
            returns[:] = np.where(end, 0, history[-1])
        return torch.from_numpy(np.concatenate(history)[:, None])

    def forward(self, rewards: np.ndarray) -> np.ndarray:
        """The mean is not subtracted: that would change whether it pays to end an episode."""
        return (rewards / math.sqrt(self.statistics.var.item() + 1e-8)).clip(-10, 10)


def _orthogonal(layer: nn.Conv2d | nn.Linear, gain: float = math.sqrt(2)) -> nn.Module:
    """Orthogonal weights keep the size of a signal from layer to layer. A gain of sqrt(2) makes up for a ReLU."""
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def convolutions(shape: tuple[int, int, int]) -> nn.Sequential:
    """The three of DQN's paper, which turn 84x84 frames into 3,136 features. They need sides of 36 or more."""
    channels, height, width = shape
    if min(height, width) < 36:  # A small grid gets MinAtar's convolution: Young and Tian (2019), arXiv:1903.03176
        return nn.Sequential(_orthogonal(nn.Conv2d(channels, 16, kernel_size=3)), nn.Flatten(), nn.ReLU(inplace=True))
    return nn.Sequential(
        _orthogonal(nn.Conv2d(channels, 32, kernel_size=8, stride=4)),
        nn.ReLU(inplace=True),
        _orthogonal(nn.Conv2d(32, 64, kernel_size=4, stride=2)),
        nn.ReLU(inplace=True),
        _orthogonal(nn.Conv2d(64, 64, kernel_size=3, stride=1)),
        nn.Flatten(),  # Flattening before the ReLU gives the same values, and a faster backward pass.
        nn.ReLU(inplace=True),
    )


class ImageEncoder(nn.Module):
    """(batch, frames, channels, height, width) -> (batch, 256)"""

    size = 256

    def __init__(self, space: Any) -> None:
        super().__init__()
        frames, channels, height, width = space.shape
        shape = (frames * channels, height, width)
        self.pixel_range = pixel_range(space)  # the values of black and of white
        encoder = convolutions(shape)
        features = encoder(torch.zeros(1, *shape)).shape[1]
        self.network = nn.Sequential(*encoder, _orthogonal(nn.Linear(features, self.size)), nn.ReLU(inplace=True))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(scale_pixels(images.flatten(1, 2), self.pixel_range))


def mlp(inputs: int, hidden_size: int, outputs: int, last_gain: float) -> nn.Module:
    return MLP(  # This is an nn.Sequential that acts faster on a CPU.
        _orthogonal(nn.Linear(inputs, hidden_size)),
        nn.Tanh(),
        _orthogonal(nn.Linear(hidden_size, hidden_size)),
        nn.Tanh(),
        _orthogonal(nn.Linear(hidden_size, outputs), last_gain),
    )


def joined(parts: list[torch.Tensor]) -> torch.Tensor:
    """Tensors of (batch, size), side by side."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


class Agent(nn.Module):
    """The actor, which is the policy pi(a | s), and the critic, which is V(s). They share only the image encoders."""

    def __init__(self, envs: Any, hidden_size: int = 64, norm_obs: bool = False) -> None:
        super().__init__()
        spaces = envs.single_observation_space
        self.image_keys = [key for key, space in spaces.items() if is_image(space)]
        self.vector_keys = [key for key, space in spaces.items() if not is_image(space) and key != "action_mask"]
        vector_size = sum(spaces[key].shape[0] for key in self.vector_keys)
        self.normaliser = RunningStatistics(vector_size) if norm_obs and vector_size else None
        self.encoders = nn.ModuleList(ImageEncoder(spaces[key]) for key in self.image_keys)
        features = vector_size + ImageEncoder.size * len(self.image_keys)

        self.is_continuous = isinstance(envs.single_action_space, gym.spaces.Box)
        if self.is_continuous:  # The actor gives the mean of a Gaussian, whose width does not depend on the state.
            outputs = envs.single_action_space.shape[0]
            self.actor_logstd = nn.Parameter(torch.zeros(outputs))
        else:  # The actor gives a logit for each category of each dimension of the action.
            outputs = math.prod(spaces["action_mask"].shape)
        self.critic = mlp(features, hidden_size, 1, last_gain=1.0)
        # The small gain makes the first policy nearly uniform, or centred, so that it explores.
        self.actor = mlp(features, hidden_size, outputs, last_gain=0.01)

    def vectors(self, obs: Observations) -> torch.Tensor:
        return joined([obs[key] for key in self.vector_keys])

    def features(self, obs: Observations) -> torch.Tensor:
        """All that the actor and the critic see: (batch, features)"""
        parts = [encoder(obs[key]) for key, encoder in zip(self.image_keys, self.encoders, strict=True)]
        if self.vector_keys:
            parts.append(self.vectors(obs) if self.normaliser is None else self.normaliser(self.vectors(obs)))
        return joined(parts)

    def logits(self, features: torch.Tensor, action_mask: torch.Tensor) -> torch.Tensor:
        """(batch, dimensions, categories). A forbidden one gets a logit so low that its probability is exactly 0."""
        return torch.where(action_mask, self.actor(features).view(action_mask.shape), -1e9)

    def value(self, obs: Observations) -> torch.Tensor:
        """V(s), as (batch,)"""
        return self.critic(self.features(obs)).squeeze(1)

    def forward(self, obs: Observations, actions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """log pi(a | s), the entropy of pi(. | s), and V(s), each as (batch,)."""
        features = self.features(obs)
        if self.is_continuous:
            # log N(a; mu, sigma) = -((a - mu) / sigma)^2 / 2 - log sigma - log(2 pi) / 2
            z = (actions - self.actor(features)) / self.actor_logstd.exp()
            log_probs = -0.5 * z.square() - (self.actor_logstd + 0.5 * math.log(2 * math.pi))
            entropies = (self.actor_logstd + 0.5 * math.log(2 * math.pi * math.e)).expand_as(z)
        else:
            all_log_probs = self.logits(features, obs["action_mask"]).log_softmax(dim=2)
            log_probs = all_log_probs.gather(2, actions.unsqueeze(2)).squeeze(2)
            entropies = -(all_log_probs.exp() * all_log_probs).sum(dim=2)
        # The parts of an action are drawn independently, so their log-probabilities and their entropies add up.
        return log_probs.sum(dim=1), entropies.sum(dim=1), self.critic(features).squeeze(1)


def make_model(envs: Any, args: Args) -> Agent:
    """What a model file holds."""
    return Agent(envs, args.hidden_size, args.norm_obs)


def act(agent: Any, obs: Observations, action_space: Any, args: Args, rng: np.random.Generator | None) -> Any:
    """Draw actions from the policy: in training, in evaluations and once deployed. With no `rng`, the likeliest."""
    features = agent.features(obs)
    if rng is None:
        if agent.is_continuous:
            return agent.actor(features)
        return agent.logits(features, obs["action_mask"]).argmax(dim=2)

    # The rest is a few numbers for each env, which NumPy handles more quickly than torch.
    outputs = to_numpy(agent.actor(features))
    if agent.is_continuous:
        return outputs + np.exp(to_numpy(agent.actor_logstd)) * rng.standard_normal(outputs.shape, np.float32)
    # The largest of logit + Gumbel noise is an exact sample from the softmax.
    allowed = to_numpy(obs["action_mask"])
    noisy_logits = outputs.reshape(allowed.shape) + rng.gumbel(size=allowed.shape)
    return np.where(allowed, noisy_logits, -np.inf).argmax(axis=2)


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


def ppo_loss(agent: nn.Module, batch: Batch, args: Args) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The loss to minimise, and its parts for the logs. It is the negative of the paper's equation 9:

        ratio  = pi(a_t | s_t) / pi_old(a_t | s_t)
        L_CLIP = mean of min(ratio A_t, clip(ratio, 1 - epsilon, 1 + epsilon) A_t)
        L_VF   = mean of (V(s_t) - R_t)^2 / 2
        L      = -L_CLIP + c_1 L_VF - c_2 S, where S is the policy's mean entropy

    Epsilon is --clip-coef, c_1 is --vf-coef and c_2 is --ent-coef. We depart from the paper as its authors' code does:
    advantages are normalised, L_VF is halved and clipped too, the gradient's norm is clipped, and epsilon is fixed.
    """
    log_prob, entropies, values = agent(batch.observations, batch.actions)
    log_ratio = log_prob - batch.old_log_prob
    ratio = log_ratio.exp()

    advantages = batch.advantages
    if args.norm_adv:
        minibatch = ranks.gather(advantages)  # Under torchrun, this joins those of all ranks.
        if len(minibatch) > 1:  # One sample has no standard deviation.
            advantages = (advantages - minibatch.mean()) / (minibatch.std() + 1e-8)
    # The minimum is a pessimistic bound: pushing the ratio beyond its range can lose, but never gain.
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.minimum(ratio * advantages, clipped_ratio * advantages).mean()

    squared_errors = (values - batch.returns) ** 2
    if args.clip_vloss:
        # In the same way, the critic gains nothing from moving further than epsilon from its old value.
        clipped_values = values.clamp(batch.old_values - args.clip_coef, batch.old_values + args.clip_coef)
        squared_errors = torch.maximum(squared_errors, (clipped_values - batch.returns) ** 2)
    value_loss = 0.5 * squared_errors.mean()

    entropy = entropies.mean()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    ratio, log_ratio = ratio.detach(), log_ratio.detach()
    return loss, {
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        # Both estimate KL(pi_old || pi) without bias. The second varies less, and is never negative.
        "losses/old_approx_kl": -log_ratio.mean(),
        "losses/approx_kl": (ratio - 1 - log_ratio).mean(),
        "losses/clipfrac": (ratio != clipped_ratio).float().mean(),
    }


def train(args: Args) -> Path:
    """Train, or continue training, and return the run's folder."""
    with Run(args, script=__file__) as run:
        # SET UP the envs, the networks and the buffer.
        initial_model = run.find_initial_model(args.init_model)
        envs = run.closing(Envs(env_maker(args), args.env_id, args.num_envs, run.seed, args.async_envs))
        agent = fastest_layout(make_model(envs, args), run.device)
        run.set_precision(agent)
        if initial_model:
            run.load_initial_model(agent, initial_model, envs)
        if args.preset is None and not run.resumed and (agent.image_keys or agent.is_continuous):
            notice(f"--preset {'images' if agent.image_keys else 'continuous'} has settings for this kind of env")
        weights = list(agent.parameters())
        optimizer = torch.optim.Adam(weights, args.learning_rate, eps=1e-5, fused=True)
        reward_scaler = RewardScaler(args.num_envs, args.gamma)
        rb = CompressedRolloutBuffer(
            args.num_steps,
            envs.single_observation_space,
            envs.single_action_space,
            run.device,
            n_envs=args.num_envs,
            compression=args.compression,
            gamma=args.gamma,
            gae_lambda=args.gae_lambda,
            seed=run.seed,
        )
        loss_function = run.compiled(ppo_loss)

        def gradient_step(batch: Batch) -> dict[str, torch.Tensor]:
            loss, metrics = loss_function(agent, batch, args)
            optimizer.zero_grad()
            loss.backward()
            ranks.average_gradients(weights)
            nn.utils.clip_grad_norm_(weights, args.max_grad_norm)
            optimizer.step()
            return metrics

        @torch.no_grad()
        def values_of(obs: dict[str, np.ndarray]) -> np.ndarray:
            return to_numpy(agent.value(to_device_together(run.device, **obs)))

        # With --cudagraphs, the same work is replayed on the GPU without Python.
        update = run.accelerate(gradient_step, optimizer)

        # RESUME: if the run's folder holds a checkpoint, all that is in `state` is restored in place. Add yours to it.
        state = {"agent": agent, "optimizer": optimizer, "reward_scaler": reward_scaler, "buffer": rb}
        run.resume(state, model=agent, envs=envs, buffer=rb, is_rollout=True)

        # One pass of this loop is one step, so a checkpoint may fall within a rollout. A resumed run finishes it.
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

            # COLLECT one step, by drawing from the policy.
            obs = envs.observations
            with torch.inference_mode():
                tensors = to_device_together(run.device, **obs)
                actions = act(agent, tensors, envs.single_action_space, args, run.rng)
            next_obs, rewards, terminations, truncations, _ = envs.step(actions)

            # STORE. PPO learns only from the current policy's steps, so a used rollout is thrown away first.
            if len(rb) == rb.capacity:
                rb.reset()
            # A time limit ends the episode but not the task, so the critic stands in for the rewards that were cut off.
            timed_out = truncations & ~terminations
            final_values = timed_out * values_of(next_obs) if timed_out.any() else 0
            rb.add(obs, actions, rewards, terminations | truncations, final_values)

            run.advance()
            if len(rb) < rb.capacity:
                continue

            # ESTIMATE the advantages. The weights have not changed since the rollout began, so log pi_old and V can
            # be computed now, in large batches, which is quicker than one step at a time.
            with torch.no_grad():
                for rows in np.array_split(np.arange(len(rb)), args.num_minibatches):
                    batch = rb.get(rows)
                    log_probs, _, values = agent(batch.observations, batch.actions)
                    rb.log_probs[rows], rb.values[rows] = to_numpy(torch.stack((log_probs, values)))
            if args.norm_reward:
                reward_scaler.statistics.update(ranks.gather(reward_scaler.discounted_returns(rb.rewards, rb.ended)))
                rb.rewards[:] = reward_scaler(rb.rewards)
            # The rollout ends in mid-episode, so here too the critic stands in for the rewards to come.
            rb.compute_advantages(last_values=values_of(envs.observations))

            # LEARN from the rollout, for a few epochs.
            if args.anneal_lr:
                # lr = learning_rate (1 - step / total), at the rollout's first step. At its last, lr would end at 0.
                all_envs = args.num_envs * ranks.count()
                progress_at_last_step = run.progress_at(run.step - all_envs)
                progress_since_first_step = (args.num_steps - 1) * all_envs / args.total_timesteps
                remaining = 1 - progress_at_last_step + progress_since_first_step
                # The minimum keeps the learning rate from rising again when a run is extended.
                settings = optimizer.param_groups[0]
                settings["lr"] = min(settings["lr"], remaining * args.learning_rate)

            for _ in range(args.update_epochs):
                for rows in rb.minibatches(args.num_minibatches):
                    metrics = update(rb.get(rows))
                    run.log(metrics)
                if args.target_kl and ranks.gather(metrics["losses/approx_kl"][None]).mean() > args.target_kl:
                    break

            # The normaliser changes only now. Any earlier, the ratio would differ from 1 before the first update.
            if agent.normaliser is not None:
                vectors = {key: rb.observations[key] for key in agent.vector_keys}
                agent.normaliser.update(ranks.gather(agent.vectors(to_device_together(run.device, **vectors))))

            # This is 1 if the critic predicted the returns exactly, and 0 if it did no better than their mean.
            explained_variance = 1 - rb.advantages.var() / ((rb.advantages + rb.values).var() + 1e-8)
            run.log({"losses/explained_variance": explained_variance})
            run.log({"charts/learning_rate": optimizer.param_groups[0]["lr"]})

    if args.upload_model:
        run.upload(evaluate)
    return run.dir


if __name__ == "__main__":
    cli.launch(Args, train, evaluate)
