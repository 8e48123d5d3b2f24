"""Discrete soft actor-critic with LSTMs for partly observed tasks, with a compressed buffer of sequences.

Papers: Christodoulou (2019), Soft Actor-Critic for Discrete Action Settings, arXiv:1910.07207
        Kapturowski et al. (2019), Recurrent Experience Replay in Distributed Reinforcement Learning, ICLR

    python rnnsac_pomdp.py
    python rnnsac_pomdp.py --stop-return 65 --run-dir runs/cartpole
    python rnnsac_pomdp.py --evaluate runs/cartpole --capture-video
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from rl_utils import cli, flags, pomdp
from rl_utils.buffer_state import SavedBuffer
from rl_utils.envs import Envs
from rl_utils.envs.making import make
from rl_utils.errors import UserError
from rl_utils.evaluation import Games
from rl_utils.hardware import to_device_together, to_numpy
from rl_utils.inputs import discrete_action_count
from rl_utils.models import load_model, model_flags, read_weights, saved_flags
from rl_utils.rows import RowStore
from rl_utils.run import Run
from rl_utils.transitions import random_stream

HIDDEN = 64  # the default size of each layer, and of the LSTM
_VALUE_GAIN = 10  # see QNetwork


@dataclass(kw_only=True)
class Args(flags.RunArgs):
    """Discrete soft actor-critic with LSTMs for partly observed tasks."""

    # The bases add the flags that change no weight, such as --device, --run-dir and --evaluate. --help lists them.

    exp_name: str = Path(__file__).stem
    """the name of the experiment, used in the names of its folder, model and Hub repo"""
    seed: flags.Seed = 1
    """the seed of every random stream"""
    total_timesteps: flags.PositiveInt = 50_000
    """how many env steps to train for; a larger value on resume extends the run"""
    stop_return: flags.FreeOnResume[float | None] = None
    """stop once the last 20 training episodes reach this mean return"""
    init_model: str | None = None
    """start the actor from these weights: a model file, a run folder or a Hub repo id"""

    # The environment
    env_id: str = "StatelessCartPole-v1"
    """the Gymnasium id of the env, or module:Env-v0"""
    env_kwargs: flags.EnvKwargs = field(default_factory=dict)
    """keyword arguments for the env, as in size=5 name=maze"""
    num_envs: flags.EnvCount = 4
    """how many envs step together"""

    # The networks
    memory: flags.ForEnv[bool] = True
    """with --no-memory the networks see only the current observation: a control"""
    use_prev_action: flags.ForEnv[bool] = True
    """give the networks the previous action beside each observation"""
    use_prev_reward: flags.ForEnv[bool] = True
    """give the networks the previous reward beside each observation"""
    layer_sizes: flags.ForNetwork[flags.LayerSizes] = (HIDDEN, HIDDEN)
    """units in each layer before the LSTM"""
    lstm_size: flags.ForNetwork[flags.LayerSize] = HIDDEN
    """units in the LSTM"""

    # The replay buffer
    compression: str = "zstd-3"
    """none, delta, or a codec and its signed level: zstd-3, zstd3, gzip1, igzip0, lz4-frame/5, rle"""
    buffer_size: flags.BufferSize = 100_000
    """steps in the replay buffer, over all envs"""
    batch_size: flags.BatchSize = 16
    """sequences in one update"""
    sequence_length: flags.Length = 20
    """steps of a sequence that are trained on"""
    burn_in: flags.NonNegativeInt = 4
    """earlier steps that only refresh the hidden state"""
    zero_init_states: bool = False
    """start each sequence from a zero hidden state, not from the one stored while acting"""

    # Learning
    learning_rate: flags.LearningRate = 1e-3
    """Adam's learning rate, wherever the next three are not given"""
    actor_learning_rate: flags.LearningRate | None = None
    """the actor's learning rate"""
    critic_learning_rate: flags.LearningRate | None = None
    """the critics' learning rate"""
    alpha_learning_rate: flags.LearningRate | None = None
    """the temperature's learning rate"""
    max_grad_norm: flags.PositiveFloat = 1.0
    """each network's gradients are scaled down to this norm"""
    gamma: flags.Fraction = 0.995
    """the discount factor"""
    learning_starts: flags.NonNegativeInt = 1000
    """steps before the first update"""
    train_frequency: flags.PositiveInt = 4
    """steps between updates"""
    tau: flags.Fraction = 0.1
    """the rate of Polyak averaging: how far the target critics move towards the trained ones in each update"""
    alpha: flags.Coefficient = 0.1
    """the temperature at the start"""
    target_entropy_scale: flags.Fraction = 0.5
    """the entropy that the temperature steers to, as a share of a uniform policy's"""

    # Evaluation
    eval_frequency: flags.PositiveInt = 2_500
    """steps between evaluations; there is always one at the end"""
    eval_episodes: flags.EpisodeCount = 10
    """episodes in each evaluation; 0 turns evaluation off"""

    algorithm = "RNNSAC"  # Not a flag: it names the algorithm on model cards and in run folders.

    def check(self) -> None:
        super().check()
        self.require_at_most("burn_in", "sequence_length")
        self.require_at_most("sequence_length", "buffer_size")
        self.warn_unless_reached("learning_starts")


def make_env(
    env_id: str,
    render_mode: str | None = None,
    memory: bool = True,
    use_prev_action: bool = True,
    use_prev_reward: bool = True,
    env_kwargs: dict[str, Any] | None = None,
) -> gym.Env:
    """Training, evaluation and video all use this. The env needs flat Box observations and discrete actions."""
    env = make(env_id, render_mode, env_kwargs)
    discrete_action_count(env.action_space)  # This refuses any other kind.
    observations = env.observation_space
    if not (isinstance(observations, gym.spaces.Box) and len(observations.shape) == 1):
        raise UserError(
            f"RNNSAC needs flat Box observations, and {env_id} has {observations}: "
            "add FlattenObservation, or use ppo_compressed.py"
        )
    # Without scaling, a pole's angle of 0.02 would drown beside the one-hot action.
    env = pomdp.ScaleByBounds(env)
    env = gym.wrappers.RecordEpisodeStatistics(env)
    # What the agent did and got is part of its history, so it goes into the observation that the LSTM reads.
    return pomdp.AppendActionAndReward(env, action=use_prev_action, reward=use_prev_reward) if memory else env


def env_maker(args: Args) -> Callable[..., gym.Env]:
    """`make_env`, with the values of the flags that are marked as the env's."""
    return partial(make_env, **args.env_settings())


class Batch(NamedTuple):
    states: torch.Tensor  # (batch, state size): the hidden state before the burn-in
    burn_in: torch.Tensor  # (batch, burn_in, features): the observations before the sequence
    continues: torch.Tensor  # (batch,): 0 if the sequence begins its episode, and so has no burn-in
    observations: torch.Tensor  # (batch, length + 1, features): step t goes from t to t + 1
    actions: torch.Tensor  # (batch, length), like the rest
    rewards: torch.Tensor
    dones: torch.Tensor  # 1 if the episode terminated; a truncation is 0, and so bootstraps
    mask: torch.Tensor  # 0 on the padding after an episode's end


class StoredSequence(NamedTuple):
    """Where a sequence lies. The buffer's list of them may hold plain tuples, as a checkpoint gives them back."""

    env: int  # whose stream it is in
    first_row: int  # the row of its first observation
    steps: int
    continues: bool  # Does its episode have steps before it, to burn in on?
    terminated: bool  # Did its last step terminate the episode?


class CompressedSequenceBuffer(SavedBuffer):
    """Episodes, cut into sequences of `sequence_length` steps that can be sampled once they are complete.

    Layout: each env has a stream of rows, one for each reset and one for each step. A row holds an observation, and
    the action and reward that led to it. A sequence only names a stretch of that stream, and its burn-in is the
    rows just before, so no step is stored twice. For an episode of 7 steps, a length of 4 and a burn-in of 2:

        rows         0 1 2 3 4 5 6 7
        sequence A   o-o-o-o-o           It begins the episode, so it has no burn-in.
        sequence B       b b o-o-o-o .   It is one step short, and is padded when it is read.

    Each sequence also keeps the hidden state that the networks had, while acting, before its burn-in.
    The oldest sequences are dropped whenever more than `buffer_size` steps are held.
    """

    _settings = ("capacity", "length", "burn_in", "features")  # A saved state must have the same.

    def __init__(
        self,
        buffer_size: int,
        observation_space: gym.Space,
        state_size: int,
        device: torch.device | str = "cpu",
        *,
        n_envs: int = 1,
        compression: str = "zstd-3",
        sequence_length: int = 20,
        burn_in: int = 4,
        seed: int | None = None,
    ) -> None:
        if not (0 <= burn_in <= sequence_length <= buffer_size and sequence_length >= 1):
            raise ValueError(f"need burn_in <= sequence_length <= buffer_size: {burn_in}, {sequence_length}")
        self.capacity = int(buffer_size)
        self.device = torch.device(device)
        self.length = sequence_length
        self.burn_in = burn_in
        self.features = math.prod(observation_space.shape or ())
        self.rng = random_stream(seed)

        self.streams = {env: RowStore(self.features + 2, compression) for env in range(n_envs)}
        self.sequences: list[tuple[int, ...]] = []  # each a StoredSequence, oldest first
        self.dropped = 0  # how many entries at the front of `sequences` are no longer held
        self.states = RowStore(state_size, "none")  # One row for each sequence. Activations do not compress.
        # A sequence is finished long after its burn-in began, so each env's latest states wait in a small ring.
        self.recent_states = np.zeros((n_envs, burn_in + sequence_length, state_size), np.float32)
        self.episode_steps = [0] * n_envs
        self.newest_obs = [b""] * n_envs  # each env's latest next_obs; empty after an episode's end
        self.held = 0  # steps

    def __len__(self) -> int:
        return self.held

    @property
    def _sequence_count(self) -> int:
        return len(self.sequences) - self.dropped

    @property
    def nbytes(self) -> int:
        """All the memory that the held steps take, with 150 bytes for each sequence's tuple."""
        streams = sum(stream.nbytes for stream in self.streams.values())
        return streams + self.states.nbytes + 150 * len(self.sequences)

    @property
    def uncompressed_nbytes(self) -> int:
        """The same steps, each with both its observations and its hidden state."""
        return len(self) * 4 * (2 * self.features + 3 + self.recent_states.shape[2])

    def add(
        self,
        obs: ArrayLike,
        next_obs: ArrayLike,
        actions: np.ndarray,
        rewards: np.ndarray,
        dones: np.ndarray,
        truncations: np.ndarray,
        states: np.ndarray,
    ) -> None:
        """Add one step of each env. `states` are the hidden states from before `obs` was seen."""
        obs = np.asarray(obs, np.float32)
        next_obs = np.asarray(next_obs, np.float32)
        ring_size = self.recent_states.shape[1]
        for env, stream in self.streams.items():
            # If obs does not continue the stream, a new episode begins, even if the last one was given no end.
            if obs[env].tobytes() != self.newest_obs[env]:
                if self.episode_steps[env] % self.length != 0:
                    self._finish_sequence(env, terminated=False)
                self.episode_steps[env] = 0
                stream.append([*obs[env], 0, 0])
            self.recent_states[env, self.episode_steps[env] % ring_size] = states[env]
            stream.append([*next_obs[env], actions[env], rewards[env]])
            self.episode_steps[env] += 1
            self.newest_obs[env] = next_obs[env].tobytes()

            # A truncation ends the sequence too, but it is not stored as a termination, so its target bootstraps.
            episode_ended = dones[env] or truncations[env]
            if episode_ended or self.episode_steps[env] % self.length == 0:
                self._finish_sequence(env, terminated=bool(dones[env]))
            if episode_ended:
                self.episode_steps[env] = 0
                self.newest_obs[env] = b""

    def _finish_sequence(self, env: int, terminated: bool) -> None:
        steps = (self.episode_steps[env] - 1) % self.length + 1
        start = self.episode_steps[env] - steps  # counted in steps of the episode
        continues = start > 0
        state = self.recent_states[env, (start - self.burn_in) % self.recent_states.shape[1]]
        self.states.append(state if continues else np.zeros_like(state))
        first_row = self.streams[env].end - steps - 1
        self.sequences.append(StoredSequence(env, first_row, steps, continues, terminated))
        self.held += steps
        while self.held > self.capacity:
            self._drop_oldest_sequence()

    def _drop_oldest_sequence(self) -> None:
        oldest = StoredSequence._make(self.sequences[self.dropped])
        self.dropped += 1
        self.held -= oldest.steps
        # Its last rows stay, because the env's next sequence burns in on them.
        self.streams[oldest.env].drop_before(oldest.first_row + oldest.steps - self.burn_in)
        self.states.drop_before(self.states.end - self._sequence_count)
        # Deleting from the front of a list moves all the rest, so it is done for many entries at once.
        if self.dropped > len(self.sequences) // 32:
            del self.sequences[: self.dropped]
            self.dropped = 0

    def sample(self, batch_size: int) -> Batch:
        """Sequences drawn uniformly, with replacement, so that every step is equally likely to be in the batch."""
        if len(self) == 0:
            raise ValueError("cannot sample from an empty buffer")
        return self.get(self.rng.integers(self._sequence_count, size=batch_size))

    def get(self, indices: Sequence[int] | np.ndarray) -> Batch:
        """The given sequences, counted from the oldest one held, as fresh tensors."""
        held = range(self.dropped, len(self.sequences))
        table = np.array([self.sequences[held[index]] for index in indices])
        drawn: Any = StoredSequence._make(np.hsplit(table, table.shape[1]))  # Here each field is (batch, 1).

        # Time 0 is a sequence's first observation, and its burn-in has negative times.
        # Rows from before the episode's start or after its end are not read, and stay zero.
        times = np.arange(-self.burn_in, self.length + 1)
        exists = (times <= drawn.steps) & ((times >= 0) | (drawn.continues == 1))  # (batch, burn_in + length + 1)
        row_numbers = drawn.first_row + times
        rows = np.zeros((*exists.shape, self.features + 2), np.float32)
        for env, stream in self.streams.items():
            wanted = exists & (drawn.env == env)
            rows[wanted] = stream[row_numbers[wanted]]
        burn_in_rows = rows[:, : self.burn_in]
        rows = rows[:, self.burn_in :]

        # A step's action and reward are in the row that it arrives at.
        arrivals = np.arange(1, self.length + 1)
        tensors = to_device_together(
            self.device,
            states=self.states[self.states.end - self._sequence_count + np.asarray(indices)],
            burn_in=burn_in_rows[:, :, :-2],
            continues=drawn.continues[:, 0].astype(np.float32),
            observations=rows[:, :, :-2],
            actions=rows[:, 1:, -2].astype(np.int64),
            rewards=rows[:, 1:, -1],
            dones=((arrivals == drawn.steps) & (drawn.terminated == 1)).astype(np.float32),
            mask=(arrivals <= drawn.steps).astype(np.float32),
        )
        return Batch(**tensors)


class RecurrentNetwork(nn.Module):
    """One number for each action. The actor and each critic have their own, so that their gradients never compete.

    Its hidden state is the LSTM's two vectors, h and c, side by side.
    """

    def __init__(
        self, envs: Any, memory: bool = True, layer_sizes: Sequence[int] = (HIDDEN, HIDDEN), lstm_size: int = HIDDEN
    ) -> None:
        super().__init__()
        self.memory = memory
        self.encoder = nn.Sequential()
        features = envs.single_observation_space.shape[0]
        for size in layer_sizes:
            self.encoder.append(nn.Linear(features, size))
            self.encoder.append(nn.ReLU())
            features = size
        self.lstm = nn.LSTM(features, lstm_size, batch_first=True)
        self.head = nn.Linear(lstm_size, int(envs.single_action_space.n))

    def forward(self, obs: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """(batch, time, features) and (batch, 2 * lstm_size) -> (batch, time, actions) and the state after them"""
        encoded = self.encoder(obs.float())
        if not self.memory:
            # Every step becomes a sequence of its own, which starts from a zero state.
            hidden, _ = self.lstm(encoded.flatten(0, 1).unsqueeze(1))
            return self.head(hidden.reshape(*obs.shape[:2], -1)), state
        h, c = state.unsqueeze(0).chunk(2, dim=2)  # Each is (1, batch, lstm_size).
        hidden, (h, c) = self.lstm(encoded, (h.contiguous(), c.contiguous()))
        return self.head(hidden), torch.cat((h[0], c[0]), dim=1)

    def unroll(self, batch: Batch, state: torch.Tensor) -> torch.Tensor:
        """The outputs at all length + 1 observations. Targets thus see the same history as the values they train."""
        # The stored state came from older weights. The burn-in brings it up to date, and is not trained on.
        if batch.burn_in.shape[1] > 0:
            with torch.no_grad():
                _, state = self(batch.burn_in, state)
        # A sequence that begins its episode has only padding for a burn-in, so it starts from zeros.
        outputs, _ = self(batch.observations, state * batch.continues.unsqueeze(1))
        return outputs


class Actor(RecurrentNetwork):
    """Outputs logits."""


class QNetwork(RecurrentNetwork):
    """Outputs soft Q-values."""

    def forward(self, obs: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        outputs, state = super().forward(obs, state)
        # This is in neither paper.
        # Values are large and the gaps between actions small. Magnifying what the actions share lets the
        # LSTM reach the values without saturating, and leaves the gaps their precision.
        return outputs + _VALUE_GAIN * outputs.mean(dim=2, keepdim=True), state


def make_model(envs: Any, args: Args) -> Actor:
    """What a model file holds."""
    return Actor(envs, args.memory, args.layer_sizes, args.lstm_size)


def saved_sizes(model_path: str | Path) -> dict[str, Any]:
    """The sizes with which a saved `Actor` was built: its run's flags, or else as its weights show."""
    if saved := saved_flags(model_path, Args.network_flags):
        return saved
    weights = read_weights(model_path)
    if "lstm.weight_hh_l0" not in weights:
        raise UserError(f"{model_path} is not a recurrent SAC model: it has no LSTM")
    biases = [bias for name, bias in weights.items() if name.startswith("encoder.") and name.endswith(".bias")]
    return {"layer_sizes": [len(bias) for bias in biases], "lstm_size": weights["lstm.weight_hh_l0"].shape[1]}


@torch.no_grad()
def _one_step(network: nn.Module, obs: torch.Tensor, continues: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
    """The network's outputs for one step of each env. Updates `state` in place, from zero where an episode begins."""
    outputs, next_state = network(obs.unsqueeze(1), state * continues.unsqueeze(1))
    state.copy_(next_state)
    return outputs.squeeze(1)


def act(
    actor: nn.Module, obs: torch.Tensor, action_space: Any, args: Args, rng: Any, hidden_state: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """How a trained model acts, in evaluations and once deployed: greedily. It also returns the next hidden state.

    The caller keeps that state, and sets an env's row of it to zero when a new episode begins. At first it is None.
    """
    if hidden_state is None:
        hidden_state = torch.zeros(len(obs), 2 * args.lstm_size, device=obs.device)
    logits, hidden_state = actor(obs.unsqueeze(1), hidden_state)  # a sequence of one step
    return logits[:, 0].argmax(dim=1), hidden_state


def evaluate(
    model_path: str | Path,
    make_env: Callable[..., gym.Env],
    env_id: str,
    eval_episodes: int,
    run_name: str = "eval",
    Model: Callable[..., nn.Module] = Actor,
    device: torch.device | str = "cpu",
    capture_video: bool = False,
    *,
    memory: bool | None = None,
    args: Args | None = None,
    **options: Any,
) -> list[float]:
    """The returns of a saved model's episodes. The arguments are CleanRL's, and `options` go to `Games`."""
    sizes = saved_sizes(model_path) if Model is Actor else {}  # A `Model` of your own knows its sizes.
    args = model_flags(Args, model_path, args, memory=memory, **sizes)
    options = {"model": model_path} | options
    with Games(make_env, env_id, eval_episodes, run_name, capture_video, **options) as games:
        actor = make_model(games, args) if Model is Actor else Model(games, args.memory)
        return games.roll_out(act, load_model(actor, model_path, device), args)


def sac_losses(
    actor: RecurrentNetwork,
    critics: Any,
    target_critics: Any,
    log_alpha: torch.Tensor,
    batch: Batch,
    args: Args,
) -> dict[str, torch.Tensor]:
    """The losses of critics, actor and temperature. Each reaches only its own weights, so they can be summed.

    Here s stands for the whole history so far. Actions are few, so each expectation over them is an exact sum.

        H(s)    = -sum_a pi(a | s) log pi(a | s)                           the policy's entropy
        V(s)    = sum_a pi(a | s) min(Q_1(s, a), Q_2(s, a)) + alpha H(s)   the soft value
        J_Q     = mean of sum_i (Q_i(s, a) - r - gamma V'(s'))^2           V' uses the target critics
        J_pi    = -mean of V(s)
        J_alpha = log(alpha) (mean of H(s) - target entropy)

    The smaller of two critics counters overestimation. We depart from Christodoulou in not halving J_Q,
    and in a target entropy of half a uniform policy's, where the paper's 0.98 leaves the policy nearly random.
    """

    def mean_over_steps(values: torch.Tensor) -> torch.Tensor:
        """The mean of (batch, length), leaving out the padding."""
        return (values * batch.mask).sum() / batch.mask.sum()

    states = torch.zeros_like(batch.states) if args.zero_init_states else batch.states
    actor_state, state_1, state_2 = states.chunk(3, dim=1)
    critic_1, critic_2 = critics
    target_1, target_2 = target_critics

    # Along the time axis, [:, :-1] are the steps' s and [:, 1:] are their s'.
    log_probs = actor.unroll(batch, actor_state).log_softmax(dim=2)  # (batch, length + 1, actions)
    q_1 = critic_1.unroll(batch, state_1)[:, :-1]  # (batch, length, actions)
    q_2 = critic_2.unroll(batch, state_2)[:, :-1]
    probs = log_probs.exp()
    entropy = -(probs * log_probs).sum(dim=2)  # (batch, length + 1)
    alpha = log_alpha.detach().exp()

    with torch.no_grad():
        # The target critics never act, so they start from the critics' stored states.
        target_q = torch.minimum(target_1.unroll(batch, state_1), target_2.unroll(batch, state_2))
        next_values = ((probs * target_q).sum(dim=2) + alpha * entropy)[:, 1:]
        targets = batch.rewards + args.gamma * (1 - batch.dones) * next_values
    taken = batch.actions.unsqueeze(2)
    error_1 = q_1.gather(2, taken).squeeze(2) - targets
    error_2 = q_2.gather(2, taken).squeeze(2) - targets

    smaller_q = torch.minimum(q_1, q_2).detach()
    soft_values = (probs[:, :-1] * smaller_q).sum(dim=2) + alpha * entropy[:, :-1]

    # Alpha falls while the policy is more random than the target, and rises while it is less.
    target_entropy = args.target_entropy_scale * math.log(probs.shape[2])
    excess_entropy = mean_over_steps(entropy[:, :-1].detach()) - target_entropy
    return {
        "losses/qf_loss": mean_over_steps(error_1**2 + error_2**2),
        "losses/actor_loss": -mean_over_steps(soft_values),
        "losses/alpha_loss": log_alpha * excess_entropy,
    }


def train(args: Args) -> Path:
    """Train, or continue training, and return the run's folder."""
    with Run(args, script=__file__) as run:
        # SET UP the envs, the networks and the buffer.
        initial_model = run.find_initial_model(args.init_model)
        envs = run.closing(Envs(env_maker(args), args.env_id, args.num_envs, args.seed, args.async_envs))
        run.refuse_action_masks(envs)
        actor = make_model(envs, args).to(run.device)
        if initial_model:  # A model file holds only the actor, so the critics start afresh.
            run.load_initial_model(actor, initial_model, envs)
        critics = nn.ModuleList(QNetwork(envs, args.memory, args.layer_sizes, args.lstm_size) for _ in range(2))
        critics.to(run.device)
        target_critics = copy.deepcopy(critics).to(run.device)  # .to() also packs the copied LSTMs for cuDNN.
        # Learning the logarithm keeps the temperature positive.
        log_alpha = torch.tensor(math.log(args.alpha), device=run.device, requires_grad=True)
        groups: list[dict[str, Any]] = [
            {"params": actor.parameters(), "lr": args.actor_learning_rate or args.learning_rate},
            {"params": critics.parameters(), "lr": args.critic_learning_rate or args.learning_rate},
            {"params": [log_alpha], "lr": args.alpha_learning_rate or args.learning_rate},
        ]
        optimizer = torch.optim.Adam(groups, fused=True)
        # For each env, the hidden states of the actor and of both critics.
        hidden_states = torch.zeros(args.num_envs, 3, 2 * args.lstm_size, device=run.device)
        rb = CompressedSequenceBuffer(
            args.buffer_size,
            envs.single_observation_space,
            hidden_states[0].numel(),
            run.device,
            n_envs=args.num_envs,
            compression=args.compression,
            sequence_length=args.sequence_length,
            burn_in=args.burn_in,
            seed=args.seed,
        )

        # RESUME: if the run's folder holds a checkpoint, all that is in `state` is restored in place. Add yours to it.
        state = {
            "actor": actor,
            "critics": critics,
            "target_critics": target_critics,
            "log_alpha": log_alpha,
            "optimizer": optimizer,
            "memories": hidden_states,
            "buffer": rb,
        }
        run.resume(state, model=actor, envs=envs, buffer=rb, updates_after=args.learning_starts)

        while True:
            # EVALUATE every --eval-frequency steps, and at the end. The model with the best score is kept.
            if run.evaluation_due:
                with run.evaluation_games(env_maker(args)) as games:
                    run.record(games.roll_out(act, actor, args))

            # SAVE every --checkpoint-frequency steps, at the end, and after Ctrl-C or SIGTERM, when it also exits.
            if run.checkpoint_due:
                run.save()
            if run.done:
                break

            # ACT. The critics take the step too, only so that the buffer can store their hidden states.
            obs = envs.observations
            inputs = to_device_together(run.device, obs=obs, continues=~envs.episode_starts)
            states_before = hidden_states.flatten(1).clone()
            actor_outputs = _one_step(actor, inputs["obs"], inputs["continues"], hidden_states[:, 0])
            _one_step(critics[0], inputs["obs"], inputs["continues"], hidden_states[:, 1])
            _one_step(critics[1], inputs["obs"], inputs["continues"], hidden_states[:, 2])
            # Each copy from a GPU waits for it, so make only one.
            results = to_numpy(torch.cat((actor_outputs, states_before), dim=1))
            logits, states = np.hsplit(results, [actor_outputs.shape[1]])
            # The largest of logit + Gumbel noise is an exact sample from the policy.
            actions = (logits + run.rng.gumbel(size=logits.shape)).argmax(axis=1)
            next_obs, rewards, terminations, truncations, _ = envs.step(actions)

            # STORE. If an episode ended, next_obs is its final observation, and envs.observations is the reset's.
            rb.add(obs, next_obs, actions, rewards, terminations, truncations, states)

            # LEARN. envs.step() took num_envs steps. Check each, so that no frequency depends on num_envs.
            for global_step in run.steps:
                if global_step <= args.learning_starts or len(rb) == 0:  # It is empty until a sequence is complete.
                    continue
                if global_step % args.train_frequency == 0:
                    losses = sac_losses(actor, critics, target_critics, log_alpha, rb.sample(args.batch_size), args)
                    optimizer.zero_grad()
                    torch.stack(list(losses.values())).sum().backward()
                    for network in (actor, *critics):
                        nn.utils.clip_grad_norm_(network.parameters(), args.max_grad_norm)
                    optimizer.step()
                    run.log({**losses, "losses/alpha": log_alpha.exp()})
                    # Polyak averaging: theta' = tau theta + (1 - tau) theta'.
                    with torch.no_grad():
                        for target, trained in zip(target_critics.parameters(), critics.parameters(), strict=True):
                            target.lerp_(trained, args.tau)

            # After run.stop(), the checks above evaluate and save once more, and then end the loop.
            if args.stop_return is not None and run.recent_mean_return >= args.stop_return:
                run.stop()
            run.advance()

    if args.upload_model:
        run.upload(evaluate)
    return run.dir


if __name__ == "__main__":
    cli.launch(Args, train, evaluate)
