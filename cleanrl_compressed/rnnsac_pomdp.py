"""Discrete soft actor-critic with LSTMs for partly observed tasks, with a compressed buffer of sequences.

Papers: Christodoulou (2019), Soft Actor-Critic for Discrete Action Settings, arXiv:1910.07207
        Kapturowski et al. (2019), Recurrent Experience Replay in Distributed Reinforcement Learning, ICLR

    python rnnsac_pomdp.py
    python rnnsac_pomdp.py --stop-return 65 --run-dir runs/cartpole
    python rnnsac_pomdp.py --evaluate runs/cartpole --capture-video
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
from torch import nn

from rl_utils import checkpoint, cli, pomdp
from rl_utils.errors import UserError
from rl_utils.evaluation import Games
from rl_utils.flags import Fraction, NonNegativeInt, PositiveFloat, PositiveInt, RunArgs
from rl_utils.hardware import to_device, to_numpy
from rl_utils.models import load_model
from rl_utils.rows import RowStore
from rl_utils.run import Run

HIDDEN = 64
_VALUE_GAIN = 10


@dataclass(kw_only=True)
class Args(RunArgs):
    """Discrete soft actor-critic with LSTMs for partly observed tasks."""

    algorithm = "RNNSAC"
    free_on_resume = ("stop_return",)

    exp_name: str = Path(__file__).stem
    env_id: str = "StatelessCartPole-v1"
    compression: str = "zstd-3"
    total_timesteps: PositiveInt = 50_000
    eval_frequency: PositiveInt = 2_500
    num_envs: PositiveInt = 4

    memory: bool = True
    """with --no-memory the networks see only the current observation: a control"""
    stop_return: float | None = None
    """stop once the last 20 training episodes reach this mean return"""

    learning_rate: PositiveFloat = 1e-3
    """Adam's step size, for actor, critics and temperature"""
    max_grad_norm: PositiveFloat = 1.0
    """each network's gradients are scaled down to this norm"""
    gamma: Fraction = 0.995
    """the discount factor"""
    buffer_size: PositiveInt = 100_000
    """steps in the replay buffer, over all envs"""
    batch_size: PositiveInt = 16
    """sequences in one update"""
    sequence_length: PositiveInt = 20
    """steps of a sequence that are trained on"""
    burn_in: NonNegativeInt = 4
    """earlier steps that only refresh the recurrent state"""
    zero_init_states: bool = False
    """start each sequence from a zero state, not from the one stored while acting"""
    learning_starts: NonNegativeInt = 1000
    """steps before the first update"""
    train_frequency: PositiveInt = 4
    """steps between updates"""
    tau: Fraction = 0.1
    """how far the target critics move towards the trained ones in each update"""
    alpha: PositiveFloat = 0.1
    """the temperature at the start"""
    target_entropy_scale: Fraction = 0.5
    """the entropy that the temperature steers to, as a share of a uniform policy's"""

    def check(self) -> None:
        super().check()
        self.require_at_most("burn_in", "sequence_length")
        self.require_at_most("sequence_length", "buffer_size")


def make_env(env_id: str, render_mode: str | None = None, memory: bool = True) -> gym.Env:
    """Training, evaluation and video all use this. Any env with flat Box observations and discrete actions will do."""
    env = gym.make(env_id, render_mode=render_mode)
    observations, actions = env.observation_space, env.action_space
    if not (isinstance(observations, gym.spaces.Box) and len(observations.shape) == 1):
        raise UserError(f"RNNSAC needs flat Box observations, as in CartPole-v1; {env_id} has {observations}")
    if not isinstance(actions, gym.spaces.Discrete):
        raise UserError(f"RNNSAC needs discrete actions, as in CartPole-v1; {env_id} has {actions}")
    env = gym.wrappers.TransformAction(env, lambda action: action + actions.start, gym.spaces.Discrete(actions.n))
    env = pomdp.ScaleByBounds(env)  # or a pole's angle of 0.02 would drown beside the one-hot action
    env = gym.wrappers.RecordEpisodeStatistics(env)
    return pomdp.AppendActionAndReward(env) if memory else env


class Batch(NamedTuple):
    states: torch.Tensor  # (batch, state size): the recurrent state before the burn-in
    burn_in: torch.Tensor  # (batch, burn_in, features): the observations before the sequence
    continues: torch.Tensor  # (batch,): 0 if the sequence begins its episode, and so has no burn-in
    observations: torch.Tensor  # (batch, length + 1, features): step t goes from t to t + 1
    actions: torch.Tensor  # (batch, length), like the rest
    rewards: torch.Tensor
    dones: torch.Tensor  # 1 if the episode terminated; a truncation is 0, and so bootstraps
    mask: torch.Tensor  # 0 on the padding after an episode's end


class CompressedSequenceBuffer:
    """Episodes, cut into sequences of `sequence_length` steps that can be sampled once they are complete.

    Each env has a stream of rows (observation, the action and reward that led to it), with one row
    for each step and one for each reset. Sequences and their burn-in are only views of that stream.
    """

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
        self.capacity, self.device = int(buffer_size), torch.device(device)
        self._length, self._burn_in = sequence_length, burn_in
        self._features = math.prod(observation_space.shape or ())
        self._rng = np.random.default_rng(seed)
        self._streams = {env: RowStore(self._features + 2, compression) for env in range(n_envs)}
        self._sequences: list[tuple[int, ...]] = []  # (env, first row, steps, continues, terminated), oldest first
        self._states = RowStore(state_size, "none")  # one for each sequence; activations do not compress
        self._recent_states = np.zeros((n_envs, burn_in + sequence_length, state_size), np.float32)
        self._episode_steps = [0] * n_envs
        self._newest_obs = [b""] * n_envs  # empty after an episode's end
        self._held = 0

    def __len__(self) -> int:
        return self._held

    @property
    def nbytes(self) -> int:
        """All the memory that the held steps take, with 150 bytes for each sequence's tuple."""
        return sum(rows.nbytes for rows in (*self._streams.values(), self._states)) + 150 * len(self._sequences)

    @property
    def uncompressed_nbytes(self) -> int:
        """The same steps, each with both its observations and its recurrent state."""
        return len(self) * 4 * (2 * self._features + 3 + self._recent_states.shape[2])

    def add(
        self, obs: Any, next_obs: Any, actions: Any, rewards: Any, dones: Any, truncations: Any, states: Any
    ) -> None:
        """Add one step of each env. `states` are the recurrent states from before `obs` was seen."""
        obs, next_obs = np.asarray(obs, np.float32), np.asarray(next_obs, np.float32)
        for env, stream in self._streams.items():
            if obs[env].tobytes() != self._newest_obs[env]:  # a new episode, even if the old one had no end
                if self._episode_steps[env] % self._length:
                    self._finish_sequence(env, terminated=False)
                self._episode_steps[env] = 0
                stream.append([*obs[env], 0, 0])
            self._recent_states[env, self._episode_steps[env] % self._recent_states.shape[1]] = states[env]
            stream.append([*next_obs[env], actions[env], rewards[env]])
            self._episode_steps[env] += 1
            self._newest_obs[env] = next_obs[env].tobytes()
            ended = dones[env] or truncations[env]
            if ended or self._episode_steps[env] % self._length == 0:
                self._finish_sequence(env, bool(dones[env]))
            if ended:
                self._episode_steps[env], self._newest_obs[env] = 0, b""

    def _finish_sequence(self, env: int, terminated: bool) -> None:
        steps = (self._episode_steps[env] - 1) % self._length + 1
        start = self._episode_steps[env] - steps
        state = self._recent_states[env, (start - self._burn_in) % self._recent_states.shape[1]]
        self._states.append(state if start else np.zeros_like(state))
        self._sequences.append((env, self._streams[env].end - steps - 1, steps, start > 0, terminated))
        self._held += steps
        while self._held > self.capacity:
            env, first_row, steps, *_ = self._sequences.pop(0)
            self._streams[env].drop_before(first_row + steps - self._burn_in)  # the next sequence burns in on the rest
            self._states.drop_before(self._states.end - len(self._sequences))
            self._held -= steps

    def sample(self, batch_size: int) -> Batch:
        """Sequences drawn uniformly, with replacement, so that every step is equally likely to be in the batch."""
        if len(self) == 0:
            raise ValueError("cannot sample from an empty buffer")
        return self.get(self._rng.integers(len(self._sequences), size=batch_size))

    def get(self, indices: Any) -> Batch:
        """The given sequences, counted from the oldest one held, as fresh tensors."""
        envs, first_rows, steps, continues, terminated = np.array([self._sequences[i] for i in indices]).T[..., None]
        times = np.arange(-self._burn_in, self._length + 1)
        real = (times <= steps) & ((times >= 0) | (continues == 1))  # (batch, burn_in + length + 1)
        rows = np.zeros((*real.shape, self._features + 2), np.float32)
        for env, stream in self._streams.items():
            rows[real & (envs == env)] = stream.read((first_rows + times)[real & (envs == env)])
        burn_in, rows = np.split(rows, [self._burn_in], axis=1)
        arrivals = np.arange(1, self._length + 1)
        fields = (
            self._states.read(self._states.end - len(self._sequences) + np.asarray(indices)),
            burn_in[..., :-2],
            continues[:, 0].astype(np.float32),
            rows[..., :-2],
            rows[:, 1:, -2].astype(np.int64),
            rows[:, 1:, -1],
            ((arrivals == steps) * terminated).astype(np.float32),
            (arrivals <= steps).astype(np.float32),
        )
        return Batch._make(to_device(field, self.device) for field in fields)

    def state_dict(self) -> dict[str, Any]:
        return checkpoint.snapshot(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        checkpoint.restore(vars(self), state)


class RecurrentNetwork(nn.Module):
    """One number for each action. The actor and each critic have their own, so that their gradients never compete."""

    def __init__(self, envs: Any, memory: bool = True) -> None:
        super().__init__()
        self.memory = memory
        features = envs.single_observation_space.shape[0]
        self.encoder = nn.Sequential(nn.Linear(features, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU())
        self.lstm = nn.LSTM(HIDDEN, HIDDEN, batch_first=True)
        self.head = nn.Linear(HIDDEN, int(envs.single_action_space.n))

    def forward(self, obs: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """(batch, time, features) and (batch, 2 * HIDDEN) -> (batch, time, actions) and the state after them"""
        encoded = self.encoder(obs.float())
        if not self.memory:  # every step is a sequence of its own
            return self.head(self.lstm(encoded.reshape(-1, 1, HIDDEN))[0].view_as(encoded)), state
        hidden, (h, c) = self.lstm(encoded, [part.contiguous() for part in state[None].chunk(2, dim=2)])
        return self.head(hidden), torch.cat((h[0], c[0]), dim=1)

    def unroll(self, batch: Batch, state: torch.Tensor) -> torch.Tensor:
        """The outputs at all length + 1 observations. Targets thus see the same history as the values they train."""
        if batch.burn_in.shape[1]:
            with torch.no_grad():
                _, state = self(batch.burn_in, state)
        return self(batch.observations, state * batch.continues[:, None])[0]


class Actor(RecurrentNetwork):
    """Outputs logits."""


class QNetwork(RecurrentNetwork):
    """Outputs soft Q-values."""

    def forward(self, obs: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        outputs, state = super().forward(obs, state)
        # Values are large and the gaps between actions small. Magnifying what the actions share lets the
        # LSTM reach the values without saturating, and leaves the gaps their precision.
        return outputs + _VALUE_GAIN * outputs.mean(dim=2, keepdim=True), state


@torch.no_grad()
def advance(network: nn.Module, obs: np.ndarray, episode_starts: np.ndarray, state: torch.Tensor) -> np.ndarray:
    """The network's outputs for one step of each env. Updates `state` in place, from zero where an episode begins."""
    state *= to_device(~episode_starts[:, None], state.device)
    outputs, state[:] = network(to_device(obs[:, None], state.device), state)
    return to_numpy(outputs[:, 0])


def evaluate(
    model_path: str | Path,
    make_env: Callable[..., gym.Env],
    env_id: str,
    eval_episodes: int,
    run_name: str = "eval",
    Model: Callable[[Any, bool], nn.Module] = Actor,
    device: torch.device | str = "cpu",
    capture_video: bool = False,
    *,
    memory: bool = True,
    **options: Any,
) -> list[float]:
    """The scores of whole games played by a saved model. `options` go to `Games`: num_envs, seed, watch."""
    with Games(make_env, env_id, eval_episodes, run_name, capture_video, **options) as games:
        actor = load_model(Model(games, memory), model_path, device)
        state = torch.zeros(games.num_envs, 2 * HIDDEN, device=device)
        return games.play(lambda obs: advance(actor, obs, games.episode_starts, state).argmax(axis=1))


def sac_losses(
    actor: Any, critics: Any, target_critics: Any, log_alpha: torch.Tensor, batch: Batch, args: Args
) -> dict[str, torch.Tensor]:
    """The losses of critics, actor and temperature. Each reaches only its own weights, so they can be summed."""

    def mean(values: torch.Tensor) -> torch.Tensor:
        return (values * batch.mask).sum() / batch.mask.sum()

    states = torch.zeros_like(batch.states) if args.zero_init_states else batch.states
    actor_state, *critic_states = states.chunk(3, dim=1)
    log_probs = actor.unroll(batch, actor_state).log_softmax(dim=2)  # (batch, length + 1, actions)
    q_values = torch.stack([q.unroll(batch, state)[:, :-1] for q, state in zip(critics, critic_states, strict=True)])
    probs, alpha = log_probs.exp(), log_alpha.detach().exp()
    entropy = -(probs * log_probs).sum(dim=2)

    with torch.no_grad():  # actions are few, so expectations over them are exact sums
        next_q = torch.minimum(*(q.unroll(batch, s) for q, s in zip(target_critics, critic_states, strict=True)))
        next_values = ((probs * next_q).sum(dim=2) + alpha * entropy)[:, 1:]
        targets = batch.rewards + args.gamma * (1 - batch.dones) * next_values
    q_taken = q_values.take_along_dim(batch.actions[None, :, :, None], dim=3).squeeze(3)  # (2, batch, length)
    soft_values = (probs[:, :-1] * q_values.detach().amin(dim=0)).sum(dim=2) + alpha * entropy[:, :-1]
    target_entropy = args.target_entropy_scale * math.log(probs.shape[2])
    return {
        "losses/qf_loss": mean(((q_taken - targets) ** 2).sum(dim=0)),
        "losses/actor_loss": -mean(soft_values),
        "losses/alpha_loss": log_alpha * (mean(entropy[:, :-1].detach()) - target_entropy),
    }


def train(args: Args) -> Path:
    """Train, or continue training, and return the run's folder."""
    with Run(args, make_env, evaluate) as run:
        envs = run.make_envs()
        actor = Actor(envs, args.memory).to(run.device)
        critics = nn.ModuleList(QNetwork(envs, args.memory) for _ in range(2)).to(run.device)
        target_critics = copy.deepcopy(critics).to(run.device)  # .to() also packs the copied LSTMs for cuDNN
        log_alpha = torch.tensor(math.log(args.alpha), device=run.device, requires_grad=True)
        weights = [*actor.parameters(), *critics.parameters(), log_alpha]
        optimizer = torch.optim.Adam(weights, args.learning_rate, fused=True)
        memories = torch.zeros(args.num_envs, 3, 2 * HIDDEN, device=run.device)  # of the actor and both critics
        rb = CompressedSequenceBuffer(
            args.buffer_size,
            envs.single_observation_space,
            memories[0].numel(),
            run.device,
            n_envs=args.num_envs,
            compression=args.compression,
            sequence_length=args.sequence_length,
            burn_in=args.burn_in,
            seed=args.seed,
        )

        # What a checkpoint holds, besides the envs and generators. Anything you add here resumes too.
        state = {"actor": actor, "critics": critics, "target_critics": target_critics, "log_alpha": log_alpha}
        state |= {"optimizer": optimizer, "memories": memories, "buffer": rb}
        for steps in run.loop(state, model=actor):
            obs, states = envs.observations, to_numpy(memories.flatten(1)).copy()
            # The critics run too, only so that the buffer can store their states.
            logits, *_ = (advance(n, obs, envs.episode_starts, memories[:, i]) for i, n in enumerate((actor, *critics)))
            actions = (logits + run.rng.gumbel(size=logits.shape)).argmax(axis=1)  # an exact sample from the softmax
            next_obs, rewards, terminations, truncations, _ = envs.step(actions)
            rb.add(obs, next_obs, actions, rewards, terminations, truncations, states)

            for global_step in steps:  # one for each env, so that the number of envs changes no frequency
                if global_step <= args.learning_starts or global_step % args.train_frequency or len(rb) == 0:
                    continue
                losses = sac_losses(actor, critics, target_critics, log_alpha, rb.sample(args.batch_size), args)
                optimizer.zero_grad()
                torch.stack(list(losses.values())).sum().backward()
                for network in (actor, *critics):
                    nn.utils.clip_grad_norm_(network.parameters(), args.max_grad_norm)
                optimizer.step()
                run.log({**losses, "losses/alpha": log_alpha.exp()})
                with torch.no_grad():
                    for target, trained in zip(target_critics.parameters(), critics.parameters(), strict=True):
                        target.lerp_(trained, args.tau)

            if args.stop_return is not None and run.recent_mean_return >= args.stop_return:
                run.stop()
    return run.dir


if __name__ == "__main__":
    cli.main(Args, make_env, evaluate, train)
