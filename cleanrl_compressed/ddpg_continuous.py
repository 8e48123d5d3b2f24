"""Deep deterministic policy gradient for continuous actions, with a replay buffer that stores each state once.

Paper: Lillicrap et al. (2015), Continuous control with deep reinforcement learning, arXiv:1509.02971

    python ddpg_continuous.py
    python ddpg_continuous.py --env-id Pendulum-v1 --learning-starts 1000 --run-dir runs/pendulum
    python ddpg_continuous.py --evaluate runs/pendulum --capture-video
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import nn

from rl_utils import cli, flags, pixels
from rl_utils.buffer_state import SavedBuffer
from rl_utils.envs import Envs
from rl_utils.envs.making import make
from rl_utils.errors import UserError, notice
from rl_utils.evaluation import Games
from rl_utils.hardware import to_device, to_device_together, to_numpy
from rl_utils.models import load_model, model_flags
from rl_utils.rows import NumberQueue, RowStore, row_store
from rl_utils.run import Run
from rl_utils.transitions import episode_ends, random_stream


@dataclass(kw_only=True)
class Args(flags.SpeedArgs):
    """Deep deterministic policy gradient for continuous actions."""

    # The bases add the flags that change no weight, such as --device, --run-dir and --evaluate. --help lists them.

    exp_name: str = Path(__file__).stem
    """the name of the experiment, used in the names of its folder, model and Hub repo"""
    seed: flags.Seed = 1
    """the seed of every random stream"""
    total_timesteps: flags.PositiveInt = 1_000_000
    """how many env steps to train for; a larger value on resume extends the run"""
    init_model: str | None = None
    """start from these weights: a model file, a run folder or a Hub repo id"""

    # The environment
    env_id: str = "Hopper-v5"
    """the Gymnasium id of the env, or module:Env-v0"""
    env_kwargs: flags.EnvKwargs = field(default_factory=dict)
    """keyword arguments for the env, as in size=5 name=maze"""
    num_envs: flags.EnvCount = 1
    """how many envs step together"""

    # The replay buffer
    compression: str = "none"
    """none, delta, or a codec and its signed level, such as zstd3; states hardly compress"""
    buffer_size: flags.BufferSize = 1_000_000
    """transitions in the replay buffer, over all envs"""
    batch_size: flags.BatchSize = 256
    """transitions in one update"""

    # Learning
    learning_rate: flags.LearningRate = 3e-4
    """Adam's learning rate, for actor and critic"""
    gamma: flags.Fraction = 0.99
    """the discount factor"""
    learning_starts: flags.NonNegativeInt = 25_000
    """steps of uniformly random actions before the first update"""
    policy_frequency: flags.PositiveInt = 2
    """steps between updates of the actor and the target networks"""
    tau: flags.Fraction = 0.005
    """the rate of Polyak averaging: how far the target networks move towards the trained ones in an update"""

    # Noise
    exploration_noise: flags.NonNegativeFloat = 0.1
    """the standard deviation of the noise on actions, in halves of each action's range"""
    policy_noise: flags.NonNegativeFloat = 0.0
    """the same for the target policy's actions: TD3's smoothing, which uses 0.2"""
    noise_clip: flags.NoiseScale = 0.5
    """the limit of the target policy's noise, in the same unit"""

    # Evaluation
    eval_frequency: flags.PositiveInt = 25_000
    """steps between evaluations; there is always one at the end"""
    eval_episodes: flags.EpisodeCount = 10
    """episodes in each evaluation; 0 turns evaluation off"""
    eval_exploration_noise: flags.NonNegativeFloat = 0.0
    """the noise on actions in evaluations"""

    algorithm = "DDPG"  # Not a flag: it names the algorithm on model cards and in run folders.

    def check(self) -> None:
        super().check()
        self.require_at_most("num_envs", "buffer_size")
        self.require_at_most("batch_size", "buffer_size")
        self.warn_unless_reached("learning_starts")


def make_env(env_id: str, render_mode: str | None = None, env_kwargs: dict[str, Any] | None = None) -> gym.Env:
    """Training, evaluation and video all use this. The env needs Box observations and bounded Box actions."""
    env = make(env_id, render_mode, env_kwargs)
    pixels.require_continuous_actions(env.action_space)
    if len(env.action_space.shape or ()) != 1:
        raise UserError(f"DDPG needs a vector of actions, and {env_id} has {env.action_space}: use ppo_compressed.py")
    states = env.observation_space
    if not (isinstance(states, gym.spaces.Box) and states.shape):
        raise UserError(
            f"DDPG needs Box observations with an axis, and {env_id} has {states}: "
            "add FlattenObservation, or use ppo_compressed.py"
        )
    return gym.wrappers.RecordEpisodeStatistics(env)


def env_maker(args: Args) -> Callable[..., gym.Env]:
    """`make_env`, with the values of the flags that are marked as the env's."""
    return partial(make_env, **args.env_settings())


class Batch(NamedTuple):
    observations: torch.Tensor  # (batch, *shape), float32 like the rest
    actions: torch.Tensor  # (batch, action size)
    next_observations: torch.Tensor
    dones: torch.Tensor  # (batch, 1): 1 if the episode terminated; a truncation is 0, and so bootstraps
    rewards: torch.Tensor  # (batch, 1)
    indices: np.ndarray  # (batch,): the slots, for `get`


class CompressedReplayBuffer(SavedBuffer):
    """A ring of transitions that stores each state once. In a loop of your own, it replaces SB3's ReplayBuffer.

    The plain form is DQN's, with one array of observations and one of next observations. States hardly compress, so
    storing each only once is the one way to save memory: it halves the buffer, which is 2.8 GB for Humanoid.

    Layout: transitions are numbered as they come, the envs taking turns. The action, reward and termination of
    number t lie in slot t % capacity of the ring, where a new transition overwrites the oldest. Its next_obs is
    row t of `next_states`. Its obs is the next_obs of number t - n_envs, unless it begins an episode. Those few
    first states are kept apart. With one env, and an episode that ends at s2:

        number         0    1    2    3
        next_states    s1   s2   s4   s5
        first_states   s0        s3         and `firsts` lists their numbers, 0 and 2
    """

    _settings = ("capacity", "n_envs", "shape")  # A saved state must have the same.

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
        self.capacity = int(buffer_size)
        self.device = torch.device(device)
        self.n_envs = n_envs
        self.shape = observation_space.shape or ()
        self.rng = random_stream(seed)

        state_size = math.prod(self.shape)
        # The oldest transitions take their obs from rows that are older still, so n_envs more rows are kept.
        self.next_states = row_store(state_size, compression, capacity=self.capacity + n_envs)
        self.first_states = RowStore(state_size, compression)
        self.firsts = NumberQueue()
        self.actions = np.zeros((self.capacity, math.prod(action_space.shape or ())), np.float32)
        self.rewards = np.zeros(self.capacity, np.float32)
        self.terminated = np.zeros(self.capacity, bool)
        self.newest_states = [b""] * n_envs  # each env's latest next_obs

    def __len__(self) -> int:
        return min(self.next_states.end, self.capacity)

    @property
    def observation_nbytes(self) -> int:
        return self.next_states.nbytes + self.first_states.nbytes + self.firsts.nbytes

    @property
    def uncompressed_nbytes(self) -> int:
        floats = 2 * math.prod(self.shape) + self.actions.shape[1] + 1  # two states, an action and a reward
        return len(self) * (4 * floats + 1)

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
        """Add one transition for each env, and return their slots. `next_obs` is the true one, not a reset's.

        `truncations` needs no storing: a truncation bootstraps, and a reset shows as a jump in the states.
        """
        # All input is checked first, so that a refused call changes nothing.
        n_envs = self.n_envs
        obs = np.asarray(obs, np.float32).reshape(n_envs, *self.shape)
        next_obs = np.asarray(next_obs, np.float32).reshape(n_envs, *self.shape)
        actions = np.asarray(actions).reshape(n_envs, self.actions.shape[1])
        rewards = np.asarray(rewards).reshape(n_envs)
        # A time limit ends the episode but not the task, so it must not be stored as a termination.
        terminated, _ = episode_ends(n_envs, dones, truncations, infos)

        numbers = np.arange(self.next_states.end, self.next_states.end + n_envs)
        slots = numbers % self.capacity
        self.actions[slots] = actions
        self.rewards[slots] = rewards
        self.terminated[slots] = terminated
        self.next_states[numbers] = next_obs
        oldest = self.next_states.end - len(self)
        self.next_states.drop_before(oldest - n_envs)
        for env in range(n_envs):
            # Does obs begin an episode? Bytes are compared, since as numbers 0.0 equals -0.0 and nan differs from nan.
            if obs[env].tobytes() != self.newest_states[env]:
                self.first_states.append(obs[env])
                self.firsts.append(numbers[env])
                self.firsts.drop_below(oldest)
                self.first_states.drop_before(self.first_states.end - len(self.firsts))
            self.newest_states[env] = next_obs[env].tobytes()
        return slots

    def sample(self, batch_size: int) -> Batch:
        """Transitions drawn uniformly, with replacement."""
        if len(self) == 0:
            raise ValueError("cannot sample from an empty buffer")
        return self._gather(self.rng.integers(len(self), size=batch_size))

    def get(self, slots: ArrayLike) -> Batch:
        """The transitions in the given slots, as fresh tensors."""
        slots = np.array(slots, np.int64).reshape(-1)
        if ((slots < 0) | (slots >= len(self))).any():
            raise IndexError(f"slots must be below {len(self)}, the number of transitions held, and not negative")
        return self._gather(slots)

    def _gather(self, slots: np.ndarray) -> Batch:
        newest = self.next_states.end - 1
        numbers = newest - (newest - slots) % self.capacity  # the latest transition that went into each slot
        earlier = np.maximum(numbers - self.n_envs, 0)
        obs, next_obs = self.next_states[[earlier, numbers]]

        # A transition that begins an episode gets its own first state instead. The two queues end together.
        in_batch, in_firsts = self.firsts.find(numbers)
        obs[in_batch] = self.first_states[self.first_states.end - len(self.firsts) + in_firsts]

        tensors = to_device_together(
            self.device,
            observations=obs.reshape(-1, *self.shape),
            actions=self.actions.take(slots, axis=0),  # This is self.actions[slots], several times as fast.
            next_observations=next_obs.reshape(-1, *self.shape),
            dones=self.terminated[slots].astype(np.float32).reshape(-1, 1),
            rewards=self.rewards[slots].reshape(-1, 1),
        )
        return Batch(**tensors, indices=slots)


class Actor(nn.Module):
    """The deterministic policy mu(s)."""

    action_scale: torch.Tensor
    action_bias: torch.Tensor

    def __init__(self, envs: Any) -> None:
        super().__init__()
        low = torch.tensor(envs.single_action_space.low, dtype=torch.float32)
        high = torch.tensor(envs.single_action_space.high, dtype=torch.float32)
        self.fc1 = nn.Linear(math.prod(envs.single_observation_space.shape), 256)
        self.fc2 = nn.Linear(256, 256)
        self.fc_mu = nn.Linear(256, len(low))
        self.register_buffer("action_scale", (high - low) / 2)
        self.register_buffer("action_bias", (high + low) / 2)

    def forward(self, obs: torch.Tensor, noise: torch.Tensor | None = None) -> torch.Tensor:
        """(batch, *shape) -> actions within the bounds. `noise` is in halves of each action's range."""
        hidden = F.relu(self.fc1(obs.flatten(1).float()), inplace=True)
        hidden = F.relu(self.fc2(hidden), inplace=True)
        # tanh squashes each action into (-1, 1), which is then stretched to the env's bounds.
        # The buffer and the critic see only the stretched actions, exactly as the env got them.
        unit_actions = self.fc_mu(hidden).tanh()
        if noise is not None:
            unit_actions = (unit_actions + noise).clamp(-1, 1)
        return self.action_bias + self.action_scale * unit_actions


class QNetwork(nn.Module):
    """The critic Q(s, a)."""

    def __init__(self, envs: Any) -> None:
        super().__init__()
        state_size = math.prod(envs.single_observation_space.shape)
        self.fc1 = nn.Linear(state_size + envs.single_action_space.shape[0], 256)
        self.fc2 = nn.Linear(256, 256)
        self.fc3 = nn.Linear(256, 1)

    def forward(self, obs: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """(batch, *shape) and (batch, action size) -> (batch, 1)"""
        inputs = torch.cat((obs.flatten(1), actions), dim=1)
        hidden = F.relu(self.fc1(inputs), inplace=True)
        hidden = F.relu(self.fc2(hidden), inplace=True)
        return self.fc3(hidden)


def make_model(envs: Any, args: Args) -> tuple[Actor, QNetwork]:
    """What a model file holds."""
    return Actor(envs), QNetwork(envs)


def noisy_actions(
    actor: Callable[[torch.Tensor], torch.Tensor],
    obs: np.ndarray | torch.Tensor,
    space: gym.spaces.Box,
    noise_scale: float,
    rng: np.random.Generator,
    device: torch.device | str,
) -> np.ndarray:
    """a = mu(s) + noise, within the bounds. The noise is Gaussian, where the paper's is Ornstein-Uhlenbeck."""
    with torch.inference_mode():
        actions = to_numpy(actor(to_device(obs, device)))
    noise = rng.normal(0, noise_scale, actions.shape)  # It is independent for each env and dimension.
    half_range = (space.high - space.low) / 2
    return (actions + (noise * half_range).astype(np.float32)).clip(space.low, space.high)


def act(model: Any, obs: torch.Tensor, action_space: Any, args: Args, rng: np.random.Generator | None) -> Any:
    """How a trained model acts, in evaluations and once deployed. With no `rng`, it draws nothing at random."""
    actor, _ = model
    if rng is None:
        return actor(obs)
    return noisy_actions(actor, obs, action_space, args.eval_exploration_noise, rng, obs.device)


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
    exploration_noise: float | None = None,
    args: Args | None = None,
    **options: Any,
) -> list[float]:
    """The returns of a saved model's episodes. The arguments are CleanRL's, and `options` go to `Games`."""
    args = model_flags(Args, model_path, args, eval_exploration_noise=exploration_noise)
    options = {"model": model_path} | options
    with Games(make_env, env_id, eval_episodes, run_name, capture_video, **options) as games:
        model = load_model(tuple(network(games) for network in Model), model_path, device)
        return games.roll_out(act, model, args)


def critic_loss(
    critic: nn.Module, target_actor: nn.Module, target_critic: nn.Module, batch: Batch, args: Args
) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss, and the Q-values of the actions taken. Q' and mu' are the target networks.

        y = r + gamma Q'(s', mu'(s')), or just r if the episode terminated
        L = mean of (y - Q(s, a))^2

    We depart from the paper in having no weight decay or batch normalisation, and in --policy-noise, which adds
    clipped noise to mu'(s') as TD3 does, so that the actor cannot exploit a narrow peak of the critic.
    """
    with torch.no_grad():
        noise = None
        if args.policy_noise:
            noise = args.policy_noise * torch.randn_like(batch.actions)
            noise = noise.clamp(-args.noise_clip, args.noise_clip)
        next_actions = target_actor(batch.next_observations, noise)
        next_values = target_critic(batch.next_observations, next_actions)
        targets = batch.rewards + args.gamma * (1 - batch.dones) * next_values
    q_values = critic(batch.observations, batch.actions)
    return F.mse_loss(q_values, targets), q_values


def actor_loss(actor: nn.Module, critic: nn.Module, batch: Batch) -> torch.Tensor:
    """L = -mean of Q(s, mu(s)). By the chain rule, its gradient is the paper's policy gradient, equation 6, negated.

    We depart from the paper in updating the actor and the targets only every --policy-frequency steps, as TD3 does.
    """
    return -critic(batch.observations, actor(batch.observations)).mean()


def train(args: Args) -> Path:
    """Train, or continue training, and return the run's folder."""
    with Run(args, script=__file__) as run:
        # SET UP the envs, the networks and the buffer.
        initial_model = run.find_initial_model(args.init_model)
        envs = run.closing(Envs(env_maker(args), args.env_id, args.num_envs, args.seed, args.async_envs))
        if pixels.is_picture(envs.single_observation_space):
            notice("warning: DDPG flattens these images, and will hardly learn: use drqv2_continuous_compressed.py")
        actor, critic = make_model(envs, args)
        actor.to(run.device)
        critic.to(run.device)
        if initial_model:
            run.load_initial_model((actor, critic), initial_model, envs)
        target_actor = copy.deepcopy(actor)
        target_critic = copy.deepcopy(critic)
        actor_weights = list(actor.parameters())
        critic_weights = list(critic.parameters())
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
        critic_loss_function = run.compiled(critic_loss)
        actor_loss_function = run.compiled(actor_loss)

        def critic_step(batch: Batch) -> dict[str, torch.Tensor]:
            loss, q_values = critic_loss_function(critic, target_actor, target_critic, batch, args)
            critic.zero_grad()
            loss.backward()
            critic_optimizer.step()
            return {"losses/qf1_loss": loss, "losses/qf1_values": q_values.mean()}

        def actor_step(batch: Batch) -> dict[str, torch.Tensor]:
            loss = actor_loss_function(actor, critic, batch)
            actor.zero_grad()
            loss.backward(inputs=actor_weights)  # The gradient passes through the critic, whose weights need none.
            actor_optimizer.step()
            # Polyak averaging. The targets follow slowly, which keeps y steady: theta' = tau theta + (1 - tau) theta'.
            with torch.no_grad():
                for target, trained in zip(target_weights, actor_weights + critic_weights, strict=True):
                    target.lerp_(trained, args.tau)
            return {"losses/actor_loss": loss}

        # With --cudagraphs, the same work is replayed on the GPU without Python.
        update_critic = run.accelerate(critic_step, critic_optimizer)
        update_actor = run.accelerate(actor_step, actor_optimizer)
        policy = run.accelerate(actor)

        # RESUME: if the run's folder holds a checkpoint, all that is in `state` is restored in place. Add yours to it.
        state = {
            "actor": actor,
            "target_actor": target_actor,
            "actor_optimizer": actor_optimizer,
            "critic": critic,
            "target_critic": target_critic,
            "critic_optimizer": critic_optimizer,
            "buffer": rb,
        }
        run.resume(state, model=(actor, critic), envs=envs, buffer=rb, updates_after=args.learning_starts)

        while True:
            # EVALUATE every --eval-frequency steps, and at the end. The model with the best score is kept.
            if run.evaluation_due:
                with run.evaluation_games(env_maker(args)) as games:
                    run.record(games.roll_out(act, (actor, critic), args))

            # SAVE every --checkpoint-frequency steps, at the end, and after Ctrl-C or SIGTERM, when it also exits.
            if run.checkpoint_due:
                run.save()
            if run.done:
                break

            # ACT: uniformly at random until learning starts, to fill the buffer with varied steps.
            obs = envs.observations
            if run.step < args.learning_starts:
                actions = envs.action_space.sample()
            else:
                space = envs.single_action_space
                actions = noisy_actions(policy, obs, space, args.exploration_noise, run.rng, run.device)
            next_obs, rewards, terminations, truncations, _ = envs.step(actions)

            # STORE. If an episode ended, next_obs is its final observation, and envs.observations is the reset's.
            rb.add(obs, next_obs, actions, rewards, terminations, truncations=truncations)

            # LEARN. envs.step() took num_envs steps. Check each, so that no frequency depends on num_envs.
            for global_step in run.steps:
                if global_step <= args.learning_starts:
                    continue
                batch = rb.sample(args.batch_size)
                run.log(update_critic(batch))
                if global_step % args.policy_frequency == 0:
                    run.log(update_actor(batch))

            run.advance()

    if args.upload_model:
        run.upload(evaluate)
    return run.dir


if __name__ == "__main__":
    cli.launch(Args, train, evaluate)
