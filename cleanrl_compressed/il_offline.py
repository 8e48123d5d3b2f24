"""Behaviour cloning on Atari from a dataset, which is losslessly compressed.

Paper: Pomerleau (1988), ALVINN: An Autonomous Land Vehicle in a Neural Network, NeurIPS

    python il_offline.py --expert runs/pong --expert-steps 100000 --save-dataset pong.clips --epochs 0
    python il_offline.py --dataset pong.clips --epochs 2 --run-dir runs/clone
    python il_offline.py --evaluate runs/clone --capture-video
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import nn

from rl_utils import atari, cli, datasets, flags
from rl_utils.buffer_state import SavedBuffer
from rl_utils.envs import Envs
from rl_utils.errors import UserError
from rl_utils.evaluation import Games
from rl_utils.hardware import fastest_layout, scale_pixels, to_device, to_device_together, to_numpy
from rl_utils.models import SavedModel, find_model, load_model, model_flags
from rl_utils.offline import OfflineArgs, match_env_to_data
from rl_utils.run import Run
from rl_utils.transitions import random_stream

_EXPERT_STREAM = 5  # With the seed, this number names a random stream that nothing else draws from.


@dataclass(kw_only=True)
class Args(OfflineArgs, flags.PrecisionArgs):
    """Behaviour cloning on Atari from a dataset. One step is one update."""

    # The bases add the data (--dataset), an expert to record it from (--expert), their env (--env-id), and the flags
    # that change no weight, such as --device, --run-dir and --evaluate. --help lists them.

    exp_name: str = Path(__file__).stem
    """the name of the experiment, used in the names of its folder, model and Hub repo"""
    seed: flags.Seed = 1
    """the seed of every random stream"""
    init_model: str | None = None
    """start from these weights: a model file, an SB3 .zip, a run folder or a Hub repo id"""
    checkpoint_frequency: flags.PositiveInt = 10_000
    """updates between checkpoints; one is also written at the end, and on SIGINT, SIGTERM or SIGHUP"""

    # The data
    holdout_fraction: flags.Fraction = 0.05
    """the share of the episodes that is kept out of training, to measure accuracy on"""
    compression: str = "auto"
    """how frames are held, such as tiles or zstd-3; our own files are read in place with auto, or their own codec"""

    # Learning
    learning_rate: flags.LearningRate = 1e-4
    """Adam's learning rate"""
    batch_size: flags.BatchSize = 32
    """transitions in one update"""
    epochs: flags.FreeOnResume[flags.NonNegativeInt] = 100
    """how many epochs to train for; 0 only records"""
    updates_per_epoch: flags.PositiveInt = 10_000
    """updates in one epoch, however large the data is"""
    total_timesteps: flags.PositiveInt | None = None
    """how many updates to make; by default epochs x updates-per-epoch"""

    # Evaluation
    eval_frequency: flags.PositiveInt | None = None
    """updates between evaluations; by default one epoch"""
    eval_episodes: flags.EpisodeCount = 10
    """episodes in each evaluation, which on Atari are whole games; 0 turns evaluation off"""
    eval_epsilon: flags.Fraction = 0.01
    """the chance of a random action in evaluations"""

    algorithm = "BC"  # Not a flag: it names the algorithm on model cards and in run folders.

    def check(self) -> None:
        super().check()
        if self.holdout_fraction == 1:
            raise UserError("--holdout-fraction 1 leaves nothing to train on")


def make_env(
    env_id: str,
    render_mode: str | None = None,
    sticky_actions: float | None = None,
    padding: str | None = None,
    max_pooled: bool | None = None,
    frame_stack: int | None = None,
    cleanrl_frames: bool | None = None,
    sb3_frames: bool | None = None,
    mode: int | None = None,
    difficulty: int | None = None,
    full_action_space: bool | None = None,
    frame_skip: int = 4,
    env_kwargs: dict[str, Any] | None = None,
) -> gym.Env:
    """Recording, evaluation and video all use this. A policy must be shown the kind of frames that it learned from."""
    env = atari.make(env_id, render_mode, sticky_actions, env_kwargs)
    env = datasets.game_variant(env, mode, difficulty, full_action_space)
    # A game starts with up to 30 no-ops, and each action is repeated for 4 frames. An 84x84 gray image is made of
    # the last frame, or as a rule of the maximum of the last two.
    if max_pooled is False:
        env = atari.UnpooledFrames(env, frame_skip)
    else:
        env = atari.frames(env, frame_skip, cleanrl_frames, sb3_frames)
    env = gym.wrappers.RecordEpisodeStatistics(env)
    # Most data was recorded under a wrapper that serves the ball. A policy never learns to, and would stall.
    env = atari.FireToServe(env)
    padding = padding or ("zero" if sb3_frames else "reset")
    return gym.wrappers.FrameStackObservation(env, frame_stack or 4, padding_type=padding)


def env_maker(args: Args) -> Callable[..., gym.Env]:
    """`make_env`, with the values of the flags that are marked as the env's."""
    return partial(make_env, **args.env_settings())


class CompressedDataset(SavedBuffer):
    """Read-only pairs of an observation and an action, from any number of files, whose frames are stored compressed.

    Layout: the rows of the files follow one another, each file's in time order. Each frame is kept once, however
    many stacks it is in. Our own files stay on disk, and a batch reads only its rows. Any other is loaded.
    """

    _settings = ("holdout_fraction",)  # A saved state must have the same.
    _not_saved = ("device", "for_training")  # The second follows from `held_out_rows`.

    def __init__(
        self,
        sources: Sequence[datasets.Dataset],
        device: torch.device | str = "cpu",
        *,
        compression: str = "auto",
        fraction: float = 1.0,
        holdout_fraction: float = 0.0,
        seed: int | None = None,
    ) -> None:
        self.device = torch.device(device)
        self.holdout_fraction = holdout_fraction
        self.rng = random_stream(seed)
        self.rows = datasets.PackedSet(sources, compression, fraction)  # A checkpoint holds only its checksums.

        # Neighbouring frames are nearly equal, so a held-out row whose neighbour is trained on would test nothing.
        # Whole episodes are held out instead. In shuffled data each row counts as one.
        firsts = np.flatnonzero(self.rows.column("episode_starts"))
        n_episodes = len(firsts)
        if n_episodes == 1:  # All that can be done is to hold out its end.
            held_out = np.arange(math.ceil(max(len(self) * (1 - holdout_fraction), 1)), len(self))
        else:
            n_held_out = min(math.ceil(n_episodes * holdout_fraction), n_episodes - 1)
            episode_is_held_out = self.rng.permutation(n_episodes) < n_held_out
            lengths = np.diff(firsts[1:], prepend=0, append=len(self))
            held_out = np.flatnonzero(episode_is_held_out.repeat(lengths))
        self._hold_out(self.rng.permutation(held_out))

    def _hold_out(self, rows: np.ndarray) -> None:
        self.held_out_rows = rows  # in random order, so that the first few are a fair sample
        self.for_training = np.ones(len(self), bool)
        self.for_training[rows] = False

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def nbytes(self) -> int:
        """All the memory that the transitions take."""
        return self.rows.nbytes + self.held_out_rows.nbytes + self.for_training.nbytes

    @property
    def uncompressed_nbytes(self) -> int:
        return 2 * len(self) * math.prod(self.rows.observation_shape)

    def check_actions(self, n_actions: int) -> None:
        """Refuse data whose actions are not those of an env with this many."""
        for part in self.rows.parts:
            low, high = part.action_range
            if low < 0 or high >= n_actions or part.origin.n_actions not in (None, n_actions):
                high = max(high, (part.origin.n_actions or 0) - 1)
                found = f"{part.path} has actions from {low} to {high}"
                raise UserError(f"{found}, but the env's go from 0 to {n_actions - 1}")

    def sample_pairs(self, batch_size: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Observations and the actions (batch,) taken in them, drawn uniformly from the training rows."""
        # Rows that are held out are drawn again. A list of the training rows would take far more memory.
        rows = self.rng.integers(len(self), size=batch_size)
        while (rejected := ~self.for_training[rows]).any():
            rows[rejected] = self.rng.integers(len(self), size=rejected.sum())
        return self.get_pairs(rows)

    def get_pairs(self, rows: ArrayLike) -> tuple[torch.Tensor, torch.Tensor]:
        """The observations and actions of the given rows, as fresh tensors."""
        rows = np.array(rows, np.int64).reshape(-1)
        taken = self.rows.take(rows, ["observations", "actions"], self.device)  # A device decodes tiles itself.
        tensors = to_device_together(self.device, **taken)
        return tensors["observations"], tensors["actions"]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._hold_out(self.held_out_rows)


class QNetwork(nn.Module):
    """DQN's network: three convolutions, a hidden layer of 512, and one output for each action."""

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


def cloning_loss(q_network: nn.Module, obs: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
    """The negative log-likelihood of the recorded actions. The network's outputs f(s; theta) are read as logits:

        pi(a | s) = exp f_a(s; theta) / sum over b of exp f_b(s; theta)
        L = mean of -log pi(a | s)

    The likeliest action has the largest output, so the trained network acts just as a DQN does. We depart from the
    paper, which fits steering directions by squared error, in using this loss, DQN's network and Adam.
    """
    return F.cross_entropy(q_network(obs), actions)


@torch.no_grad()
def held_out_accuracy(q_network: nn.Module, data: CompressedDataset, max_rows: int = 4096) -> torch.Tensor:
    """The share of held-out rows in which the policy's likeliest action is the recorded one."""
    rows = data.held_out_rows[:max_rows]
    correct = []
    for start in range(0, len(rows), 256):
        obs, actions = data.get_pairs(rows[start : start + 256])
        correct.append(q_network(obs).argmax(dim=1) == actions)
    return torch.cat(correct).float().mean()


def record_expert(args: Args, expert: SavedModel, path: str, device: torch.device) -> None:
    """Save the expert's episodes as a dataset. A file that holds this very recording already is kept."""
    envs = Envs(env_maker(args), args.env_id, 1, args.seed)  # The network needs only its spaces.
    envs.close()
    q_network = fastest_layout(load_model(QNetwork(envs), expert.path), device)
    rng = np.random.default_rng([args.seed, _EXPERT_STREAM])
    datasets.record_policy(
        env_maker(args),
        args.env_id,
        lambda obs: epsilon_greedy(q_network, obs, envs.single_action_space.n, args.expert_epsilon, rng, device),
        args.expert_steps,
        path,
        seed=args.seed,
        num_envs=args.num_envs,
        asynchronous=args.async_envs,
        recipe=f"{args.expert_steps} steps of model {expert.digest} at epsilon {args.expert_epsilon}, seed {args.seed}",
    )


def train(args: Args) -> Path:
    """Train, or continue training, and return the run's folder (with `--epochs 0`, the recorded file)."""
    with Run(args, script=__file__) as run:
        if run.finished:  # A job that is queued again need not load the data.
            return run.dir

        # RECORD the expert, if there is one. Like an initial model, it brings the env flags that it was trained with.
        expert_path = run.find_initial_model(args.expert)
        if expert_path and args.save_dataset:
            if args.init_model:
                find_model(args.init_model)  # A wrong name should fail now, not after the recording.
            expert = find_model(expert_path)
            args.env_id = args.env_id or expert.flags.get("env_id", "")
            match_env_to_data(args, datasets.read_all(args.dataset))
            record_expert(args, expert, args.save_dataset, run.device)
            if args.epochs == 0:
                return Path(args.save_dataset)

        # SET UP the network and the data. The env is not stepped in training: it only gives the network its shapes.
        sources = datasets.read_all([*args.dataset, args.save_dataset] if args.save_dataset else args.dataset)
        if not run.resumed:
            match_env_to_data(args, sources)
        initial_model = run.find_initial_model(args.init_model)
        envs = run.closing(Envs(env_maker(args), args.env_id, 1, args.seed))
        torch.manual_seed(args.seed)  # The first weights must not depend on whether an expert was built above.
        q_network = fastest_layout(make_model(envs, args), run.device)
        run.set_precision(q_network)
        if initial_model:
            run.load_initial_model(q_network, initial_model, envs)
        optimizer = torch.optim.Adam(q_network.parameters(), args.learning_rate, fused=True)
        data = CompressedDataset(
            [datasets.restack(source, envs.single_observation_space.shape[0]) for source in sources],
            run.device,
            compression=args.compression,
            fraction=args.dataset_fraction,
            holdout_fraction=args.holdout_fraction,
            seed=args.seed,
        )
        del sources  # An open pickle holds all its frames uncompressed.
        data.check_actions(envs.single_action_space.n)

        # RESUME: if the run's folder holds a checkpoint, all that is in `state` is restored in place. Add yours to it.
        state = {"q_network": q_network, "optimizer": optimizer, "buffer": data}
        run.resume(state, model=q_network, buffer=data, trained_on=envs)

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

            # LEARN from one batch of recorded pairs (s, a).
            global_step = run.step + 1
            obs, actions = data.sample_pairs(args.batch_size)
            loss = cloning_loss(q_network, obs, actions)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log({"losses/loss": loss})

            # TEST on the held-out episodes after each epoch, and after the last update.
            epoch_ends = global_step % args.updates_per_epoch == 0 or global_step == args.schedule()[0]
            if epoch_ends and len(data.held_out_rows) > 0:
                run.log({"charts/held_out_accuracy": held_out_accuracy(q_network, data)})

            run.advance()

    if args.upload_model:
        run.upload(evaluate)
    return run.dir


if __name__ == "__main__":
    cli.launch(Args, train, evaluate)
