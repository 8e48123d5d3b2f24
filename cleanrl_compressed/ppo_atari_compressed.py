"""Proximal policy optimisation on Atari and other image envs, with a losslessly compressed rollout.

Paper: Schulman et al. (2017), Proximal Policy Optimization Algorithms, arXiv:1707.06347

    python ppo_atari_compressed.py --compression zstd-3
    python ppo_atari_compressed.py --env-id BreakoutNoFrameskip-v4 --run-dir runs/breakout-ppo
    python ppo_atari_compressed.py --evaluate runs/breakout-ppo --capture-video
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn
from torch.distributions import Categorical

from rl_utils import atari, cli, flags, ranks
from rl_utils.buffer_state import SavedBuffer
from rl_utils.compressed_array import CompressedArray
from rl_utils.env_args import AtariArgs, make_inputs
from rl_utils.envs import Envs
from rl_utils.errors import UserError
from rl_utils.evaluation import Games
from rl_utils.hardware import fastest_layout, scale_pixels, to_device, to_device_together, to_numpy
from rl_utils.inputs import SingleInput, discrete_action_count, image_shape, pixel_range
from rl_utils.models import load_model, model_flags
from rl_utils.run import Run
from rl_utils.transitions import action_column, as_pictures, picture_layout, random_stream


@dataclass(kw_only=True)
class Args(AtariArgs, flags.RecordingArgs, flags.SpeedArgs, flags.PrecisionArgs):
    """Proximal policy optimisation on Atari and other image envs, with a losslessly compressed rollout."""

    # The bases add the flags that prepare the env, such as --frame-stack, --image-size and --env-kwargs, and those that
    # change no weight, such as --device, --run-dir and --evaluate. --help lists them.

    exp_name: str = Path(__file__).stem
    """the name of the experiment, used in the names of its folder, model and Hub repo"""
    seed: flags.Seed = 1
    """the seed of every random stream"""
    total_timesteps: flags.PositiveInt = 10_000_000
    """how many env steps to train for; a larger value on resume extends the run"""
    init_model: str | None = None
    """start from these weights: a model file, an SB3 .zip, a run folder or a Hub repo id"""

    # The environment
    env_id: str = "MsPacmanNoFrameskip-v4"
    """the Gymnasium id of an Atari game or of any other env, or module:Env-v0"""
    num_envs: flags.EnvCount = 8
    """how many envs step together"""

    # The rollout
    compression: str = "auto"
    """auto, tiles, residuals, none, delta, or a codec and its level: zstd3, zstd-3 (level minus 3), gzip1, rle"""
    num_steps: flags.Length = 128
    """steps that each env takes in one rollout"""
    gamma: flags.Fraction = 0.99
    """the discount factor"""
    gae_lambda: flags.Fraction = 0.95
    """the advantage estimate's lambda: 0 trusts the critic, 1 trusts the rewards"""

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
    clip_coef: flags.ClipRange = 0.1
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
    eval_frequency: flags.PositiveInt = 250_000
    """steps between evaluations; there is always one at the end"""
    eval_episodes: flags.EpisodeCount = 10
    """episodes in each evaluation, which on Atari are whole games; 0 turns evaluation off"""

    algorithm = "PPO"  # Not a flag: it names the algorithm on model cards and in run folders.
    takes_several_ranks = True  # Under torchrun, each rank has --num-envs envs and a rollout of its own.

    def check(self) -> None:
        super().check()
        rollout = self.num_envs * self.num_steps
        if self.num_minibatches > rollout:
            raise UserError(f"--num-minibatches cannot exceed one rollout: --num-envs x --num-steps is {rollout}")
        if self.total_timesteps < rollout * ranks.count():
            raise UserError(f"--total-timesteps must cover one rollout, which has {rollout * ranks.count()} steps")


def make_env(
    env_id: str,
    render_mode: str | None = None,
    frame_stack: int | None = None,
    sticky_actions: float | None = None,
    cleanrl_frames: bool = False,
    sb3_frames: bool = False,
    frame_skip: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
    **image_flags: Any,
) -> gym.Env:
    """Training, evaluation and video all use this. On Atari it gives uint8 (frames, height, width)."""
    if not atari.is_game(env_id):
        # Any other env stays as it is, but for what the flags ask. An image is (frames, channels, height, width).
        return SingleInput(make_inputs(env_id, render_mode, env_kwargs, frame_stack, frame_skip, **image_flags))

    env = atari.make(env_id, render_mode, sticky_actions, env_kwargs)
    # A game starts with up to 30 no-ops. Each action is repeated for 4 frames, of which the last two are merged
    # against flicker and shrunk to 84x84 gray. That is AtariPreprocessing, unless the model is another library's.
    env = atari.frames(env, frame_skip or 4, cleanrl_frames, sb3_frames)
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
    old_values: torch.Tensor  # (batch,), like the rest. "Old" means as computed when the action was taken.
    old_log_prob: torch.Tensor
    advantages: torch.Tensor
    returns: torch.Tensor


class CompressedRolloutBuffer(SavedBuffer):
    """`buffer_size` steps of each env, with compressed frames. In a loop of your own, it replaces SB3's RolloutBuffer.

    Layout: each column is an array of (step, env), filled from the top and emptied by `reset`. The column of
    images keeps each frame once, however many stacks it is in.
    """

    _settings = ("capacity", "n_envs", "gamma", "gae_lambda")  # A saved state must have the same.

    def __init__(
        self,
        buffer_size: int,
        observation_space: gym.Space,
        action_space: gym.Space,
        device: torch.device | str = "cpu",
        *,
        n_envs: int = 1,
        compression: str = "auto",
        stack_axis: int | None = 0,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        seed: int | None = None,
    ) -> None:
        if buffer_size < 1 or n_envs < 1:
            raise ValueError(f"need buffer_size >= 1 and n_envs >= 1: {buffer_size=}, {n_envs=}")
        self.capacity = buffer_size * n_envs
        self.device = torch.device(device)
        self.n_envs = n_envs
        self.gamma = gamma
        self.gae_lambda = gae_lambda
        self.rng = random_stream(seed)
        self.observation_shape = observation_space.shape or ()

        shape = (buffer_size, n_envs)
        row_shape, dtype, axes = picture_layout(observation_space, stack_axis)
        # This line is all that compression changes. It was np.zeros(...).
        self.observations = CompressedArray((*shape, *row_shape), dtype, frame_axes=axes, codec=compression)
        self.actions = action_column(shape, action_space)
        self.episode_starts = np.zeros(shape, bool)  # Is obs the first of its episode?
        self.rewards = np.zeros(shape, np.float32)
        self.log_probs = np.zeros(shape, np.float32)
        self.values = np.zeros(shape, np.float32)
        self.advantages = np.zeros(shape, np.float32)
        self.reset()

    def reset(self) -> None:
        self.observations.clear()
        self.steps = 0
        self.has_advantages = False

    def __len__(self) -> int:
        return self.steps * self.n_envs

    def _rows_of_a_column(self) -> tuple[int, int]:
        """How many are in use, and how many there are. A row holds one step of every env."""
        return self.steps, len(self.actions)

    @property
    def uncompressed_nbytes(self) -> int:
        return self.steps * self.observations.row_nbytes

    @property
    def returns(self) -> np.ndarray:
        """The critic's targets: R_t = A_t + V(s_t)."""
        return self.advantages + self.values

    def add(
        self,
        obs: ArrayLike,
        actions: ArrayLike | torch.Tensor,
        rewards: ArrayLike,
        episode_starts: ArrayLike,
        values: ArrayLike | torch.Tensor,
        log_probs: ArrayLike | torch.Tensor,
    ) -> None:
        """Add one step of each env. After a time limit, `rewards` must include gamma * V(final observation)."""
        if len(self) == self.capacity:
            raise ValueError("the rollout is full: call reset() first")
        step, n_envs = self.steps, self.n_envs
        self.observations[step] = as_pictures(obs, (n_envs, *self.observation_shape), self.observations.dtype)
        self.actions[step] = to_numpy(actions).reshape(n_envs, self.actions.shape[2])
        self.rewards[step] = to_numpy(rewards).reshape(n_envs)
        self.episode_starts[step] = to_numpy(episode_starts).reshape(n_envs)
        self.values[step] = to_numpy(values).reshape(n_envs)
        self.log_probs[step] = to_numpy(log_probs).reshape(n_envs)
        self.steps += 1
        self.has_advantages = False

    def compute_returns_and_advantage(self, last_values: ArrayLike | torch.Tensor, dones: ArrayLike) -> None:
        """Generalised advantage estimation. The arguments describe the observations after the last step.

            delta_t = r_t + gamma V(s_(t+1)) - V(s_t)
            A_t     = delta_t + gamma lambda A_(t+1)

        Where step t + 1 starts a new episode, gamma is 0, so that nothing leaks from one episode into another.
        """
        next_values = to_numpy(last_values).reshape(-1)
        next_starts = to_numpy(dones).astype(bool)
        advantage = np.zeros(self.n_envs, np.float32)
        for step in reversed(range(self.steps)):
            discount = np.where(next_starts, 0, self.gamma)
            td_error = self.rewards[step] + discount * next_values - self.values[step]
            advantage = td_error + discount * self.gae_lambda * advantage
            self.advantages[step] = advantage
            next_values = self.values[step]
            next_starts = self.episode_starts[step]
        self.has_advantages = True

    def get(self, batch_size: int | None = None) -> Iterator[Batch]:
        """One epoch in a random order; the last batch may be smaller. Only the batch in use is decompressed."""
        if len(self) == 0 or not self.has_advantages:
            raise ValueError("add steps and call compute_returns_and_advantage() first")
        batch_size = batch_size or len(self)
        order = self.rng.permutation(len(self))
        returns = self.returns
        for start in range(0, len(order), batch_size):
            steps, envs = np.divmod(order[start : start + batch_size], self.n_envs)
            tensors = to_device_together(
                self.device,
                observations=self.observations.tensor((steps, envs), self.device).view(-1, *self.observation_shape),
                actions=self.actions[steps, envs],
                old_values=self.values[steps, envs],
                old_log_prob=self.log_probs[steps, envs],
                advantages=self.advantages[steps, envs],
                returns=returns[steps, envs],
            )
            yield Batch(**tensors)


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


class Agent(nn.Module):
    """DQN's convolutions and hidden layer, shared by the actor, which is the policy, and the critic, which is V."""

    pixel_range: tuple[float, float] = (0, 255)  # the values of black and of white

    def __init__(self, envs: Any) -> None:
        super().__init__()
        n_actions, shape = discrete_action_count(envs.single_action_space), image_shape(envs)
        self.pixel_range = pixel_range(envs.single_observation_space)
        encoder = convolutions(shape)
        features = encoder(torch.zeros(1, *shape)).shape[1]
        self.network = nn.Sequential(*encoder, _orthogonal(nn.Linear(features, 512)), nn.ReLU(inplace=True))
        # The small gain makes the first policy nearly uniform, so that it explores.
        self.actor = _orthogonal(nn.Linear(512, n_actions), gain=0.01)
        self.critic = _orthogonal(nn.Linear(512, 1), gain=1.0)

    def logits_and_values(self, obs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A batch of stacks of images -> (batch, actions) and (batch,)"""
        # The frames and their colours all become channels: (batch, channels, height, width).
        hidden = self.network(scale_pixels(obs.flatten(1, -3), self.pixel_range))
        return self.actor(hidden), self.critic(hidden).squeeze(1)

    def forward(self, obs: torch.Tensor) -> tuple[Categorical, torch.Tensor]:
        """The policy pi(. | s), and the values V(s)."""
        logits, values = self.logits_and_values(obs)
        return Categorical(logits=logits, validate_args=False), values  # Validation would wait for the GPU.


def make_model(envs: Any, args: Args) -> Agent:
    """What a model file holds."""
    return Agent(envs)


def sample_actions(policy: Categorical, rng: np.random.Generator) -> torch.Tensor:
    """Draw from the policy with the given generator: the largest of logit + Gumbel noise is an exact sample."""
    noise = to_device(rng.gumbel(size=policy.logits.shape), policy.logits.device)
    return (policy.logits + noise).argmax(dim=1)


def act(agent: Any, obs: torch.Tensor, action_space: Any, args: Args, rng: np.random.Generator | None) -> torch.Tensor:
    """How a trained model acts, in evaluations and once deployed. With no `rng`, it draws nothing at random."""
    if hasattr(agent, "get_action_and_value"):  # It may be CleanRL's Agent, which has no forward.
        return agent.get_action_and_value(obs)[0]
    policy, _ = agent(obs)
    return policy.logits.argmax(dim=1) if rng is None else sample_actions(policy, rng)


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


@torch.no_grad()
def bootstrap_time_limits(
    agent: nn.Module,
    rewards: np.ndarray,
    next_obs: np.ndarray,
    timed_out: np.ndarray,
    gamma: float,
    device: torch.device | str,
) -> np.ndarray:
    """A time limit ends the episode but not the task, so its reward gains the value of the true final observation."""
    rewards = rewards.astype(np.float32)
    if timed_out.any():
        _, final_values = agent(to_device(next_obs[timed_out], device))
        rewards[timed_out] += gamma * to_numpy(final_values)
    return rewards


def ppo_loss(agent: nn.Module, batch: Batch, args: Args) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The loss to minimise, and its parts for the logs. It is the negative of the paper's equation 9:

        ratio  = pi(a_t | s_t) / pi_old(a_t | s_t)
        L_CLIP = mean of min(ratio A_t, clip(ratio, 1 - epsilon, 1 + epsilon) A_t)
        L_VF   = mean of (V(s_t) - R_t)^2 / 2
        L      = -L_CLIP + c_1 L_VF - c_2 S, where S is the policy's mean entropy

    Epsilon is --clip-coef, c_1 is --vf-coef and c_2 is --ent-coef. We depart from the paper as its authors' code does:
    advantages are normalised, L_VF is halved and clipped too, the gradient's norm is clipped, and epsilon is fixed.
    """
    policy, values = agent(batch.observations)
    log_ratio = policy.log_prob(batch.actions.squeeze(1)) - batch.old_log_prob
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

    entropy = policy.entropy().mean()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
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
        # SET UP the envs, the network and the buffer.
        initial_model = run.find_initial_model(args.init_model)
        envs = run.closing(Envs(env_maker(args), args.env_id, args.num_envs, run.seed, args.async_envs))
        run.refuse_action_masks(envs)
        agent = fastest_layout(make_model(envs, args), run.device)
        run.set_precision(agent)
        if initial_model:
            run.load_initial_model(agent, initial_model, envs)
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
            seed=run.seed,
        )
        minibatch_size = math.ceil(rb.capacity / args.num_minibatches)
        loss_function = run.compiled(ppo_loss)

        def gradient_step(batch: Batch) -> dict[str, torch.Tensor]:
            loss, metrics = loss_function(agent, batch, args)
            optimizer.zero_grad()
            loss.backward()
            ranks.average_gradients(agent.parameters())
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
            optimizer.step()
            return metrics

        # With --cudagraphs, the same work is replayed on the GPU without Python.
        update = run.accelerate(gradient_step, optimizer)
        predict = run.accelerate(agent.logits_and_values)

        # RESUME: if the run's folder holds a checkpoint, all that is in `state` is restored in place. Add yours to it.
        state = {"agent": agent, "optimizer": optimizer, "buffer": rb}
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
            episode_starts = envs.episode_starts
            with torch.no_grad():
                logits, values = predict(to_device(obs, run.device))
                policy = Categorical(logits=logits, validate_args=False)
                drawn = sample_actions(policy, run.rng)
                results = torch.stack((drawn.float(), policy.log_prob(drawn), values))
            # Each copy from a GPU waits for it, so make only one.
            actions, log_probs, old_values = to_numpy(results)
            actions = actions.astype(np.int64)
            next_obs, rewards, terminations, truncations, _ = envs.step(actions)

            # STORE. PPO learns only from the current policy's steps, so a used rollout is thrown away first.
            if len(rb) == rb.capacity:
                rb.reset()
            timed_out = truncations & ~terminations
            rewards = bootstrap_time_limits(agent, rewards, next_obs, timed_out, args.gamma, run.device)
            rb.add(obs, actions, rewards, episode_starts, old_values, log_probs)

            run.advance()
            if len(rb) < rb.capacity:
                continue

            # LEARN from the full rollout. It ends in mid-episode, so the critic stands in for the rewards to come.
            with torch.no_grad():
                _, last_values = predict(to_device(envs.observations, run.device))
            rb.compute_returns_and_advantage(last_values, envs.episode_starts)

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
                for batch in rb.get(minibatch_size):
                    metrics = update(batch)
                    run.log(metrics)
                if args.target_kl and ranks.gather(metrics["losses/approx_kl"][None]).mean() > args.target_kl:
                    break

            # This is 1 if the critic predicted the returns exactly, and 0 if it did no better than their mean.
            explained_variance = 1 - rb.advantages.var() / (rb.returns.var() + 1e-8)
            run.log({"losses/explained_variance": explained_variance})
            run.log({"charts/learning_rate": optimizer.param_groups[0]["lr"]})

    if args.upload_model:
        run.upload(evaluate)
    return run.dir


if __name__ == "__main__":
    cli.launch(Args, train, evaluate)
