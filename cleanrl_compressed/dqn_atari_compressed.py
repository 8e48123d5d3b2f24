"""Deep Q-learning on Atari and other envs with discrete actions, with a losslessly compressed replay buffer.

Paper: Mnih et al. (2015), Human-level control through deep reinforcement learning, doi:10.1038/nature14236

    python dqn_atari_compressed.py --compression zstd-3
    python dqn_atari_compressed.py --env-id ALE/Breakout-v5 --n-step 3 --run-dir runs/breakout
    python dqn_atari_compressed.py --env-id CartPole-v1 --preset classic-control
    python dqn_atari_compressed.py --evaluate runs/breakout --capture-video
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import gymnasium as gym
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
from rl_utils.evaluation import Games
from rl_utils.hardware import fastest_layout, scale_pixels, to_device, to_device_together, to_numpy
from rl_utils.inputs import SingleInput, discrete_action_count, image_shape, pixel_range
from rl_utils.models import load_model, model_flags
from rl_utils.run import Run

# The settings of CleanRL's dqn.py, for envs such as CartPole.
CLASSIC_CONTROL = {
    "total_timesteps": 500_000,
    "buffer_size": 10_000,
    "batch_size": 128,
    "learning_rate": 2.5e-4,
    "huber_delta": math.inf,
    "max_grad_norm": None,
    "learning_starts": 10_000,
    "train_frequency": 10,
    "target_network_frequency": 500,
    "end_e": 0.05,
    "exploration_fraction": 0.5,
    "eval_frequency": 50_000,
}


@dataclass(kw_only=True)
class Args(AtariArgs, flags.LoggingArgs, flags.SpeedArgs, flags.PrecisionArgs):
    """Deep Q-learning on Atari and other envs with discrete actions, with a losslessly compressed replay buffer."""

    # The bases add the flags that prepare the env, such as --frame-stack, --image-size and --env-kwargs, and those that
    # change no weight, such as --device, --run-dir and --evaluate. --help lists them.

    exp_name: str = Path(__file__).stem
    """the name of the experiment, used in the names of its folder, model and Hub repo"""
    preset: Literal["classic-control"] | None = None
    """replace some defaults, which are for Atari, with those for another kind of env"""
    seed: flags.Seed = 1
    """the seed of every random stream"""
    total_timesteps: flags.PositiveInt = 10_000_000
    """how many env steps to train for; a larger value on resume extends the run"""
    init_model: str | None = None
    """start from these weights: a model file, an SB3 .zip, a run folder or a Hub repo id"""

    # The environment
    env_id: str = "MsPacmanNoFrameskip-v4"
    """the Gymnasium id of an Atari game or of any other env, or module:Env-v0"""
    num_envs: flags.EnvCount = 1
    """how many envs step together"""

    # The replay buffer
    compression: str = "auto"
    """auto, tiles, residuals, none, delta, or a codec and its level: zstd3, zstd-3 (level minus 3), gzip1, rle"""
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
    """Adam's learning rate"""
    adam_eps: flags.PositiveFloat = 1e-8
    """the term that Adam adds to its denominator"""
    huber_delta: flags.ClipRange = 1.0
    """the error beyond which the loss grows linearly; inf gives the squared error"""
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
    """the rate of Polyak averaging: how far the target network then moves; 1 makes it a copy"""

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
    """episodes in each evaluation, which on Atari are whole games; 0 turns evaluation off"""
    eval_epsilon: flags.Fraction = 0.01
    """the chance of a random action in evaluations"""

    algorithm = "DQN"  # Not a flag: it names the algorithm on model cards and in run folders.
    presets: ClassVar[dict] = {"classic-control": CLASSIC_CONTROL}

    def check(self) -> None:
        super().check()
        self.require_at_most("num_envs", "buffer_size")
        self.require_at_most("batch_size", "buffer_size")
        self.require_at_most("end_e", "start_e")
        self.warn_unless_reached("learning_starts")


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
        n_step: int = 1,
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


class QNetwork(nn.Module):
    """One Q-value for each action. For Atari's frames, it is the paper's network."""

    pixel_range: tuple[float, float] = (0, 255)  # the values of black and of white

    def __init__(self, envs: Any) -> None:
        super().__init__()
        space, n_actions = envs.single_observation_space, discrete_action_count(envs.single_action_space)
        if len(space.shape or ()) == 1:  # A vector gets the two layers of CleanRL's dqn.py.
            hidden = [nn.Linear(space.shape[0], 120), nn.ReLU(inplace=True), nn.Linear(120, 84)]
            hidden_size = 84
        else:
            shape = image_shape(envs)
            self.pixel_range = pixel_range(space)
            encoder = convolutions(shape)
            hidden_size = 512 if min(shape[1:]) >= 36 else 128
            hidden = [*encoder, nn.Linear(encoder(torch.zeros(1, *shape)).shape[1], hidden_size)]
        self.network = nn.Sequential(*hidden, nn.ReLU(inplace=True), nn.Linear(hidden_size, n_actions))

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        """A batch of vectors, or of stacks of images -> (batch, actions)"""
        if isinstance(self.network[0], nn.Linear):
            return self.network(obs.float())
        # The frames and their colours all become channels: (batch, channels, height, width).
        return self.network(scale_pixels(obs.flatten(1, -3), self.pixel_range))


def make_model(envs: Any, args: Args) -> QNetwork:
    """What a model file holds."""
    return QNetwork(envs)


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
    args = model_flags(Args, model_path, args, eval_epsilon=epsilon)
    options = {"model": model_path} | options
    with Games(make_env, env_id, eval_episodes, run_name, capture_video, **options) as games:
        q_network = make_model(games, args) if Model is QNetwork else Model(games)
        load_model(q_network, model_path)
        return games.roll_out(act, fastest_layout(q_network, device), args)


def td_loss(
    q_network: nn.Module, target_network: nn.Module, batch: Batch, huber_delta: float = 1.0
) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss, and the Q-values of the actions taken. The target network has the older weights theta^-.

        y = r + gamma max_a' Q(s', a'; theta^-), or just r if the episode terminated
        L = mean of huber(y - Q(s, a; theta))

    The Huber loss is what the paper describes as clipping the error to [-1, 1]. We depart from the paper in
    using Adam in place of RMSProp, in clipping the gradient's norm, and in --n-step. With that, r is a discounted sum
    of k rewards, s' lies k steps on, and gamma becomes gamma^k.
    """
    with torch.no_grad():
        next_values = target_network(batch.next_observations).amax(dim=1, keepdim=True)
        targets = batch.rewards + batch.discounts * (1 - batch.dones) * next_values
    q_values = q_network(batch.observations).gather(1, batch.actions)  # (batch, 1)
    return F.huber_loss(q_values, targets, delta=huber_delta), q_values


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
            seed=args.seed,
        )
        gradient_steps = args.train_frequency if args.gradient_steps == -1 else args.gradient_steps
        loss_function = run.compiled(td_loss)

        def gradient_step(batch: Batch) -> dict[str, torch.Tensor]:
            loss, q_values = loss_function(q_network, target_network, batch, args.huber_delta)
            optimizer.zero_grad()
            loss.backward()
            if args.max_grad_norm is not None:
                nn.utils.clip_grad_norm_(q_network.parameters(), args.max_grad_norm)
            optimizer.step()
            return {"losses/td_loss": loss, "losses/q_values": q_values.mean()}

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
