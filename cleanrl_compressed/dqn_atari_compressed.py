"""Deep Q-learning on Atari, with a losslessly compressed replay buffer.

Paper: Mnih et al. (2015), Human-level control through deep reinforcement learning, doi:10.1038/nature14236

    python dqn_atari_compressed.py --compression zstd-3
    python dqn_atari_compressed.py --env-id ALE/Breakout-v5 --n-step 3 --run-dir runs/breakout
    python dqn_atari_compressed.py --evaluate runs/breakout --capture-video
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import nn

from rl_utils import atari, cli, flags
from rl_utils.buffer_state import SavedBuffer
from rl_utils.compressed_array import CompressedArray, read_together
from rl_utils.envs import Envs
from rl_utils.evaluation import Games
from rl_utils.hardware import fastest_layout, scale_pixels, to_device, to_device_together, to_numpy
from rl_utils.models import load_model
from rl_utils.run import Run
from rl_utils.transitions import (
    action_column,
    as_pictures,
    episode_ends,
    held_slots,
    picture_layout,
    random_stream,
    slots_in_time_order,
)


@dataclass(kw_only=True)
class Args(flags.LoggingArgs, flags.SpeedArgs):
    """Deep Q-learning on Atari, with a losslessly compressed replay buffer."""

    # The bases add the flags that shape no learning, such as --device, --run-dir and --evaluate. --help lists them.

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
    """the Gymnasium id of the env"""
    num_envs: flags.EnvCount = 1
    """how many envs step together"""
    frame_skip: flags.FrameSkip = 4
    """how many emulator frames make one step, whatever the env id's own skip is"""
    frame_stack: flags.ForEnv[flags.FrameStack] = 4
    """how many frames make one observation"""
    sticky_actions: flags.ForEnv[flags.StickyActions] = None
    """the chance that the emulator repeats an action; 0.25 if typed bare, and by default the env id's own"""
    cleanrl_frames: flags.CleanRLFrames[bool] = False
    """make frames as CleanRL's scripts do, to play a model trained there"""
    sb3_frames: flags.SB3Frames[bool] = False
    """make and pad frames as SB3 does; a model from an SB3 .zip turns this on"""

    # The replay buffer
    compression: str = "auto"
    """auto, tiles, residuals, none, delta, or a codec and its signed level: zstd-3, zstd3, gzip1, lz4-frame/5, rle"""
    buffer_size: flags.BufferSize = 1_000_000
    """transitions in the replay buffer, over all envs"""
    batch_size: flags.BatchSize = 32
    """transitions in one update"""
    gamma: flags.Fraction = 0.99
    """the discount factor"""
    n_step: flags.Length = 1
    """how many rewards a target sums before it bootstraps"""

    # Learning
    learning_rate: flags.LearningRate = 1e-4
    """Adam's step size"""
    adam_eps: flags.PositiveFloat = 1e-8
    """the term that Adam adds to its denominator"""
    max_grad_norm: flags.PositiveFloat | None = 10.0
    """gradients are scaled down to this norm; None leaves them as they are"""
    learning_starts: flags.NonNegativeInt = 100_000
    """steps before the first update"""
    train_frequency: flags.PositiveInt = 4
    """steps between updates"""
    gradient_steps: flags.Length | Literal[-1] = 1
    """how many updates to make each time; as in SB3, -1 means one for each step since the last time"""
    target_network_frequency: flags.PositiveInt = 1000
    """steps between updates of the target network"""
    tau: flags.Fraction = 1.0
    """how far the target network then moves towards the trained one; 1 makes it a copy"""

    # Exploration
    start_e: flags.Fraction = 1.0
    """epsilon, the chance of a random action, at the start"""
    end_e: flags.Fraction = 0.01
    """epsilon after its decay"""
    exploration_fraction: flags.Fraction = 0.1
    """the share of the run over which epsilon decays"""

    # Evaluation
    eval_frequency: flags.PositiveInt = 250_000
    """steps between evaluations; there is always one at the end"""
    eval_episodes: flags.EpisodeCount = 10
    """whole games in each evaluation; 0 turns evaluation off"""
    eval_epsilon: flags.Fraction = 0.01
    """the chance of a random action in evaluations"""

    algorithm = "DQN"  # Not a flag: it names the algorithm on model cards and in run folders.

    def check(self) -> None:
        super().check()
        self.require_at_most("num_envs", "buffer_size")
        self.require_at_most("batch_size", "buffer_size")
        self.require_at_most("end_e", "start_e")
        self.warn_unless_reached("learning_starts")


def make_env(
    env_id: str,
    render_mode: str | None = None,
    frame_stack: int = 4,
    sticky_actions: float | None = None,
    cleanrl_frames: bool = False,
    sb3_frames: bool = False,
    frame_skip: int = 4,
) -> gym.Env:
    """Training, evaluation and video all use this. It gives uint8 (frames, height, width)."""
    env = atari.make(env_id, render_mode, sticky_actions)
    # A game starts with up to 30 no-ops. Each action is repeated for 4 screens, of which the last two are merged
    # against flicker and shrunk to 84x84 gray. That is AtariPreprocessing, unless another library's model is played.
    env = atari.frames(env, frame_skip, cleanrl_frames, sb3_frames)
    # Scores are counted here, before lives are split and rewards clipped, so that they are those of whole games.
    env = gym.wrappers.RecordEpisodeStatistics(env)
    env = atari.EpisodicLife(env)
    env = atari.FireOnReset(env)
    env = gym.wrappers.TransformReward(env, lambda reward: np.sign(float(reward)))
    return gym.wrappers.FrameStackObservation(env, frame_stack, padding_type="zero" if sb3_frames else "reset")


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
    """A ring of transitions with compressed frames. In a loop of your own, it replaces SB3's ReplayBuffer.

    Layout: each column of the ring has one slot for each transition, and a new transition overwrites the oldest.
    The envs take turns, so the step after slot i is in slot i + n_envs. The two columns of pictures
    share their frames, so each is kept once, however many stacks it is in.
    """

    _settings = ("capacity", "n_envs", "n_step", "gamma")  # A saved state must have the same.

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
        n_step: int = 1,
        gamma: float = 0.99,
        seed: int | None = None,
    ) -> None:
        if not 1 <= n_envs <= buffer_size or n_step < 1:
            raise ValueError(f"need 1 <= n_envs <= buffer_size and n_step >= 1: {n_envs=}, {buffer_size=}, {n_step=}")
        self.capacity = int(buffer_size)
        self.device = torch.device(device)
        self.n_envs = n_envs
        self.n_step = n_step
        self.gamma = gamma
        self.rng = random_stream(seed)
        self.observation_shape = observation_space.shape or ()

        shape, dtype, axes = picture_layout(observation_space, stack_axis)
        # These two lines are all that compression changes. They were np.zeros(...).
        self.observations = CompressedArray((self.capacity, *shape), dtype, frame_axes=axes, codec=compression)
        self.next_observations = CompressedArray((self.capacity, *shape), dtype, share=self.observations)
        self.actions = action_column((self.capacity,), action_space)
        self.rewards = np.zeros(self.capacity, np.float32)
        self.terminated = np.zeros(self.capacity, bool)
        self.has_successor = np.zeros(self.capacity, bool)  # Is the same episode's next step in the ring?
        self.last_next_obs = [b""] * n_envs  # each env's latest, as bytes; empty after an episode's end
        self.added = 0  # transitions so far, overwritten ones included

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    @property
    def uncompressed_nbytes(self) -> int:
        return 2 * len(self) * self.observations.row_nbytes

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
        obs = as_pictures(obs, (n_envs, *self.observation_shape), self.observations.dtype)
        next_obs = as_pictures(next_obs, (n_envs, *self.observation_shape), self.observations.dtype)
        actions = np.asarray(actions).reshape(n_envs, self.actions.shape[1])
        rewards = np.asarray(rewards).reshape(n_envs)
        # A time limit ends the episode but not the task, so it must not be stored as a termination.
        terminated, ended = episode_ends(n_envs, dones, truncations, infos)

        slots = (self.added + np.arange(n_envs)) % self.capacity
        self.observations[slots] = obs
        self.next_observations[slots] = next_obs
        self.actions[slots] = actions
        self.rewards[slots] = rewards
        self.terminated[slots] = terminated
        self.added += n_envs
        for env, slot in enumerate(slots.tolist()):
            # The last step has a successor only if this one starts where it ended. A reset may come unannounced.
            if obs[env].tobytes() == self.last_next_obs[env]:
                self.has_successor[slot - n_envs] = True
            self.has_successor[slot] = False
            self.last_next_obs[env] = b"" if ended[env] else next_obs[env].tobytes()
        return slots

    def sample(self, batch_size: int) -> Batch:
        """Transitions drawn uniformly, with replacement."""
        if len(self) == 0:
            raise ValueError("cannot sample from an empty buffer")
        return self.get(self.rng.integers(len(self), size=batch_size))

    def get(self, slots: ArrayLike) -> Batch:
        """The transitions in the given slots, as fresh tensors."""
        first = held_slots(slots, len(self))

        # Each window grows from `first` to `last`, and sums r_t + gamma r_(t+1) + ... on its way.
        # It stops short at the end of an episode and at the newest step, since neither has a successor.
        last = first
        rewards = self.rewards[first]
        discounts = np.full(len(first), self.gamma, np.float32)
        for _ in range(self.n_step - 1):
            goes_on = self.has_successor[last]
            last = np.where(goes_on, (last + self.n_envs) % self.capacity, last)
            rewards[goes_on] += discounts[goes_on] * self.rewards[last[goes_on]]
            discounts[goes_on] *= self.gamma

        # This is self.observations[first] and self.next_observations[last], with their common frames decoded once.
        obs, next_obs = read_together((self.observations, first), (self.next_observations, last), device=self.device)
        if len(self.observation_shape) < 2:  # A vector was kept as a picture of one row.
            obs, next_obs = obs.view(-1, *self.observation_shape), next_obs.view(-1, *self.observation_shape)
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

    def steps(self) -> Iterator[tuple[np.ndarray, ...]]:
        """The single steps as they were played, whatever n_step is, in pieces for `datasets.Writer.add`."""
        for slots, is_newest in slots_in_time_order(self.added, self.capacity, self.n_envs):
            obs, next_obs = self.observations[slots], self.next_observations[slots]
            terminated = self.terminated[slots]
            truncated = ~(self.has_successor[slots] | terminated | is_newest)
            yield obs, self.actions[slots], self.rewards[slots], next_obs, terminated, truncated


class QNetwork(nn.Module):
    """The paper's network: three convolutions, a hidden layer of 512, and one Q-value for each action."""

    def __init__(self, envs: Any) -> None:
        super().__init__()
        shape = atari.stack_shape(envs)
        convolutions = nn.Sequential(
            nn.Conv2d(shape[0], 32, kernel_size=8, stride=4),
            nn.ReLU(inplace=True),
            nn.Conv2d(32, 64, kernel_size=4, stride=2),
            nn.ReLU(inplace=True),
            nn.Conv2d(64, 64, kernel_size=3, stride=1),
            nn.Flatten(),  # Flattening before the ReLU gives the same values, and a faster backward pass.
            nn.ReLU(inplace=True),
        )
        features = convolutions(torch.zeros(1, *shape)).shape[1]  # 3,136 for 84x84 frames
        self.network = nn.Sequential(
            *convolutions,
            nn.Linear(features, 512),
            nn.ReLU(inplace=True),
            nn.Linear(512, int(envs.single_action_space.n)),
        )

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        """uint8 (batch, frames, height, width) -> (batch, actions)"""
        return self.network(scale_pixels(frames))


def epsilon_greedy(
    q_network: Callable[[torch.Tensor], torch.Tensor],
    obs: np.ndarray,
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


def play_games(games: Games, q_network: nn.Module, epsilon: float, device: torch.device | str) -> list[float]:
    """The score of each game."""
    n_actions = games.single_action_space.n
    return games.play(lambda obs: epsilon_greedy(q_network, obs, n_actions, epsilon, games.rng, device))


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
    epsilon: float = 0.01,
    **options: Any,
) -> list[float]:
    """The scores of whole games played by a saved model. The arguments are CleanRL's, and `options` go to `Games`."""
    with Games(make_env, env_id, eval_episodes, run_name, capture_video, **options) as games:
        q_network = fastest_layout(load_model(Model(games), model_path), device)
        return play_games(games, q_network, epsilon, device)


def play(args: Args, model_path: Path, **output: Any) -> list[float]:
    """`evaluate`, with the values of the flags, for --evaluate and --upload-model."""
    options = args.game_options() | output
    return evaluate(model_path, env_maker(args), args.env_id, args.eval_episodes, epsilon=args.eval_epsilon, **options)


def td_loss(q_network: nn.Module, target_network: nn.Module, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss, and the Q-values of the actions taken. The target network has the older weights theta^-.

        y = r + gamma max_a' Q(s', a'; theta^-), or just r if the episode terminated
        L = mean of huber(y - Q(s, a; theta))

    The Huber loss is what the paper describes as clipping the error to [-1, 1]. We depart from the paper in
    using Adam with a clipped gradient norm for RMSProp, and in --n-step, with which r is a discounted sum
    of k rewards, s' lies k steps on, and gamma becomes gamma^k.
    """
    with torch.no_grad():
        next_values = target_network(batch.next_observations).amax(dim=1, keepdim=True)
        targets = batch.rewards + batch.discounts * (1 - batch.dones) * next_values
    q_values = q_network(batch.observations).gather(1, batch.actions)  # (batch, 1)
    return F.huber_loss(q_values, targets), q_values


def train(args: Args) -> Path:
    """Train, or continue training, and return the run's folder."""
    with Run(args, script=__file__) as run:
        # SET UP the envs, the networks and the buffer.
        initial_model = run.find_initial_model(args.init_model)
        envs = run.closing(Envs(env_maker(args), args.env_id, args.num_envs, args.seed, args.async_envs))
        q_network = fastest_layout(QNetwork(envs), run.device)
        if initial_model:
            load_model(q_network, initial_model, run.device)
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
        gradient_steps = args.train_frequency if args.gradient_steps == -1 else args.gradient_steps
        loss_function = run.compiled(td_loss)

        def gradient_step(batch: Batch) -> dict[str, torch.Tensor]:
            loss, q_values = loss_function(q_network, target_network, batch)
            optimizer.zero_grad()
            loss.backward()
            if args.max_grad_norm is not None:
                nn.utils.clip_grad_norm_(q_network.parameters(), args.max_grad_norm)
            optimizer.step()
            return {"losses/td_loss": loss, "losses/q_values": q_values.mean()}

        # With --cudagraphs, the same work is replayed on the GPU without Python.
        update = run.accelerate(gradient_step, optimizer)
        acting_network = run.accelerate(q_network)

        # RESUME: if the run's folder holds a checkpoint, these are restored in place. Anything you add resumes too.
        state = {"q_network": q_network, "target_network": target_network, "optimizer": optimizer, "buffer": rb}
        log = run.dataset_log(args.log_dataset, env_maker(args), envs)  # With --log-dataset, it keeps every step.
        run.resume(state, model=q_network, envs=envs, buffer=rb, updates_after=args.learning_starts)

        while True:
            # EVALUATE every --eval-frequency steps, and at the end. The model with the best score is kept.
            if run.evaluation_due:
                with run.evaluation_games(env_maker(args)) as games:
                    run.record(play_games(games, q_network, args.eval_epsilon, run.device))

            # SAVE every --checkpoint-frequency steps, at the end, and after Ctrl-C or SIGTERM, when it also exits.
            if run.checkpoint_due:
                run.save()
            if run.done:
                break

            # ACT. Epsilon falls linearly during the first exploration_fraction of the run.
            decay = min(run.progress / args.exploration_fraction, 1) if args.exploration_fraction else 1
            epsilon = args.start_e + decay * (args.end_e - args.start_e)
            run.log({"charts/epsilon": epsilon})
            obs = envs.observations
            actions = epsilon_greedy(acting_network, obs, envs.single_action_space.n, epsilon, run.rng, run.device)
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
                    for _ in range(gradient_steps):
                        run.log(update(rb.sample(args.batch_size)))
                if global_step % args.target_network_frequency == 0:
                    # theta^- = tau theta + (1 - tau) theta^-
                    with torch.no_grad():
                        for target, trained in zip(target_network.parameters(), q_network.parameters(), strict=True):
                            target.lerp_(trained, args.tau)

            run.advance()

    if args.upload_model:
        run.upload(partial(play, args))
    return run.dir


if __name__ == "__main__":
    cli.launch(Args, train, play)
