"""Conservative Q-learning (CQL) on Atari from a dataset, which is losslessly compressed.

Paper: Kumar et al. (2020), Conservative Q-learning for offline reinforcement learning, arXiv:2006.04779
It adds one term to the loss of QR-DQN: Dabney et al. (2018), Distributional reinforcement learning with quantile
regression, arXiv:1710.10044

    python dqn_atari_compressed.py --env-id PongNoFrameskip-v4 --log-dataset logs/pong
    python cql_offline.py --dataset logs/pong --epochs 5 --run-dir runs/cql
    python cql_offline.py --dataset logs/pong --dataset-fraction 0.01 --preset paper
    python cql_offline.py --evaluate runs/cql --capture-video
"""

import copy
import math
from collections.abc import Callable, Sequence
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

# The flags' defaults are Tianshou's, for an expert's episodes. These are the paper's, for 1% of a DQN's whole training.
# For 10% of it, the paper takes a weight of 1.
PAPER = {
    "min_q_weight": 4.0,
    "learning_rate": 5e-5,
    "adam_eps": 3.125e-4,
    "pixel_range": 1.0,
    "target_network_frequency": 2000,
    "epochs": 200,
    "updates_per_epoch": 62_500,
    "eval_epsilon": 0.001,
}


@dataclass(kw_only=True)
class Args(OfflineArgs, flags.SpeedArgs, flags.PrecisionArgs):
    """Conservative Q-learning on Atari from a dataset. One step is one update."""

    # The bases add the data (--dataset), an expert to record it from (--expert), their env (--env-id), and the flags
    # that change no weight, such as --device, --run-dir and --evaluate. --help lists them.

    exp_name: str = Path(__file__).stem
    """the name of the experiment, used in the names of its folder, model and Hub repo"""
    seed: flags.Seed = 1
    """the seed of every random stream"""
    init_model: str | None = None
    """start from these weights: a model file, a run folder or a Hub repo id"""
    preset: Literal["paper"] | None = None
    """the paper's settings, in place of Tianshou's"""
    checkpoint_frequency: flags.PositiveInt = 10_000
    """updates between checkpoints; one is also written at the end, and on SIGINT, SIGTERM or SIGHUP"""

    # The data
    holdout_fraction: flags.Fraction = 0.0
    """the share of the episodes that is kept out of training, to measure accuracy on"""
    compression: str = "auto"
    """how frames are held, such as tiles or zstd-3; our own files are read in place with auto, or their own codec"""

    # The loss
    min_q_weight: flags.NonNegativeFloat = 10.0
    """alpha, the weight of the conservative penalty; 0 gives offline QR-DQN"""
    n_quantiles: flags.ForNetwork[flags.AtomCount] = 200
    """how many quantiles describe the distribution of an action's return"""
    gamma: flags.Fraction = 0.99
    """the discount factor"""
    clip_rewards: bool = True
    """learn from the sign of each reward, as DQN does; most data is clipped already"""

    # Learning
    learning_rate: flags.LearningRate = 1e-4
    """Adam's learning rate"""
    adam_eps: flags.PositiveFloat = 1e-8
    """the term that Adam adds to its denominator"""
    pixel_range: flags.PositiveFloat = 255.0
    """learn as a network does whose pixels go from 0 to this; Tianshou's go to 255, and the paper's to 1"""
    target_network_frequency: flags.PositiveInt = 500
    """updates between copies to the target network"""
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

    # Not flags: the algorithm's name, for model cards and run folders, and the presets.
    algorithm = "CQL"
    presets: ClassVar[dict] = {"paper": PAPER}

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


class Batch(NamedTuple):
    observations: torch.Tensor  # (batch, frames, 84, 84), uint8
    actions: torch.Tensor  # (batch, 1)
    next_observations: torch.Tensor
    dones: torch.Tensor  # (batch, 1): 1 if the episode terminated; a truncation is 0, and so bootstraps
    rewards: torch.Tensor  # (batch, 1)
    discounts: torch.Tensor  # (batch, 1): gamma
    indices: np.ndarray  # (batch,): the rows, for `get`


class CompressedDataset(SavedBuffer):
    """Read-only transitions from any number of files, whose frames are stored compressed.

    Layout: the rows of the files follow one another, each file's in time order. Each frame is kept once, however
    many stacks it is in. Our own files stay on disk, and a batch reads only its rows. Any other is loaded.
    """

    _settings = ("gamma", "holdout_fraction")  # A saved state must have the same.
    _not_saved = ("device", "whole")  # The second follows from `held_out_rows`.

    def __init__(
        self,
        sources: Sequence[datasets.Dataset],
        device: torch.device | str = "cpu",
        *,
        compression: str = "auto",
        fraction: float = 1.0,
        holdout_fraction: float = 0.0,
        gamma: float = 0.99,
        seed: int | None = None,
    ) -> None:
        self.device = torch.device(device)
        self.gamma = gamma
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
        # Some formats drop an episode's final observation. After a termination nothing needs it. After a truncation
        # a Q-learning target would bootstrap from it, so that row is not a whole transition, and is never drawn.
        self.whole = self.rows.column("has_next")
        self.whole |= self.rows.column("terminations")
        self.whole[rows] = False

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def nbytes(self) -> int:
        """All the memory that the transitions take."""
        return self.rows.nbytes + self.held_out_rows.nbytes + self.whole.nbytes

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

    def sample(self, batch_size: int) -> Batch:
        """Whole transitions, drawn uniformly from the training rows."""
        if not self.whole.any():
            raise UserError("there are no rows to sample: all are held out, or lack their next observation")
        # Any other row is drawn again. A list of the whole ones would take far more memory.
        rows = self.rng.integers(len(self), size=batch_size)
        while (rejected := ~self.whole[rows]).any():
            rows[rejected] = self.rng.integers(len(self), size=rejected.sum())
        return self.get(rows)

    def get(self, rows: ArrayLike) -> Batch:
        """The transitions in the given rows, as fresh tensors."""
        rows = np.array(rows, np.int64).reshape(-1)
        fields = ["observations", "actions", "next_observations", "terminations", "rewards"]
        taken = self.rows.take(rows, fields, self.device)
        tensors = to_device_together(
            self.device,
            observations=taken["observations"],
            actions=taken["actions"].reshape(-1, 1),
            next_observations=taken["next_observations"],
            dones=taken["terminations"].astype(np.float32).reshape(-1, 1),
            rewards=taken["rewards"].reshape(-1, 1),
            discounts=np.full((len(rows), 1), self.gamma, np.float32),
        )
        return Batch(**tensors, indices=rows)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._hold_out(self.held_out_rows)


class QNetwork(nn.Module):
    """DQN's network, with `n_quantiles` outputs for each action. With just one, it is DQN's very network."""

    def __init__(self, envs: Any, n_quantiles: int = 200) -> None:
        super().__init__()
        shape = atari.stack_shape(envs)
        self.n_actions = int(envs.single_action_space.n)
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
            nn.Linear(512, self.n_actions * n_quantiles),
        )

    def quantiles(self, frames: torch.Tensor) -> torch.Tensor:
        """uint8 (batch, frames, height, width) -> theta(s, a), the quantiles of each return: (batch, actions, N)"""
        return self.network(scale_pixels(frames)).unflatten(1, (self.n_actions, -1))

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        """Q(s, a), the mean of those quantiles: (batch, actions)"""
        return self.quantiles(frames).mean(dim=2)


def make_model(envs: Any, args: Args) -> QNetwork:
    """What a model file holds."""
    return QNetwork(envs, args.n_quantiles)


def make_learner(envs: Any, args: Args, device: torch.device | str) -> tuple[QNetwork, torch.optim.Adam]:
    """A new network and its optimiser, which learn just as they would from pixels between 0 and c, the pixel range.

    Tianshou's settings need its range of 255. Pong's ball changes few pixels, so with a range of 1 all states look
    alike to a new network. It learns only how common each action is, and most of its ReLUs die.

    The plain form would be to multiply the pixels by c, but then a model file would need c to be of any use.
    Our networks always take pixels x between 0 and 1, so that a saved model means the same to every script. But
    w (c x) = (c w) x, so the first layer's weights can carry the factor. They start c times as large, and take steps
    c times as long. Their gradients are c times as small, and so is the epsilon that Adam compares those with.
    """
    q_network = fastest_layout(make_model(envs, args), device)
    first_weights, *others = q_network.parameters()
    c = args.pixel_range
    with torch.no_grad():
        first_weights.mul_(c)
    groups: list[dict[str, Any]] = [
        {"params": [first_weights], "lr": args.learning_rate * c, "eps": args.adam_eps / c},
        {"params": others, "lr": args.learning_rate, "eps": args.adam_eps},
    ]
    return q_network, torch.optim.Adam(groups, fused=True)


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


def quantile_loss(quantiles: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """QR-DQN's equation 10, for quantiles theta_i and samples y_j of the return, both (batch, N).

        tau_i = (i + 1/2) / N, for i from 0
        u_ij = y_j - theta_i
        L = mean over the batch of: sum over i of the mean over j of |tau_i - [u_ij < 0]| huber(u_ij)

    Samples above theta_i pull it up with weight tau_i, and those below pull it down with 1 - tau_i. So it settles
    where a share tau_i of them lies below it. The sum over i matters: --min-q-weight is weighed against that.
    """
    n = quantiles.shape[1]
    taus = (torch.arange(n, device=quantiles.device).view(n, 1) + 0.5) / n
    thetas, ys = torch.broadcast_tensors(quantiles[:, :, None], targets[:, None, :])  # both (batch, i, j)
    weights = torch.where(ys < thetas, 1 - taus, taus)
    return (weights * F.huber_loss(thetas, ys, reduction="none")).mean(dim=2).sum(dim=1).mean()


def conservative_penalty(q_values: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
    """The mean of log (sum over b of exp Q(s, b)) - Q(s, a), where a is the recorded action.

    Offline, nothing ever tries an action that Q overrates, so the error is never corrected, and the max in the
    target spreads it. The first term is a soft maximum, and pushes the highest values down. The second lifts a's.
    """
    return (q_values.logsumexp(dim=1, keepdim=True) - q_values.gather(1, actions)).mean()


def cql_loss(
    q_network: QNetwork, target_network: QNetwork, batch: Batch, args: Args
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The paper's equation 4, and its parts for the logs. The target network has the older weights, marked by ^-.

        a* = argmax over a' of Q^-(s', a')
        y_j = r + gamma theta_j^-(s', a*), or just r if the episode terminated
        L = quantile loss(theta(s, a), y) + alpha conservative penalty

    Tianshou picks a* with the trained network instead, as double DQN does.
    """
    rows = torch.arange(len(batch.actions), device=batch.actions.device)
    with torch.no_grad():
        next_quantiles = target_network.quantiles(batch.next_observations)
        next_actions = next_quantiles.mean(dim=2).argmax(dim=1)
        rewards = batch.rewards.sign() if args.clip_rewards else batch.rewards
        targets = rewards + batch.discounts * (1 - batch.dones) * next_quantiles[rows, next_actions]  # (batch, N)
    all_quantiles = q_network.quantiles(batch.observations)
    quantiles = all_quantiles[rows, batch.actions.squeeze(1)]  # (batch, N)
    td_loss = quantile_loss(quantiles, targets)
    penalty = conservative_penalty(all_quantiles.mean(dim=2), batch.actions)
    parts = {"losses/td_loss": td_loss, "losses/cql_loss": penalty, "losses/q_values": quantiles.mean()}
    return td_loss + args.min_q_weight * penalty, parts


@torch.no_grad()
def held_out_accuracy(q_network: nn.Module, data: CompressedDataset, max_rows: int = 4096) -> torch.Tensor:
    """The share of held-out rows in which the greedy action is the recorded one."""
    rows = data.held_out_rows[:max_rows]
    correct = []
    for start in range(0, len(rows), 256):
        batch = data.get(rows[start : start + 256])
        correct.append(q_network(batch.observations).argmax(dim=1) == batch.actions.squeeze(1))
    return torch.cat(correct).float().mean()


def record_expert(args: Args, expert: SavedModel, path: str, device: torch.device) -> None:
    """Save the expert's episodes as a dataset. A file that holds this very recording already is kept."""
    envs = Envs(env_maker(args), args.env_id, 1, args.seed)  # The network needs only its spaces.
    envs.close()
    q_network = fastest_layout(load_model(QNetwork(envs, n_quantiles=1), expert.path), device)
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
        q_network, optimizer = make_learner(envs, args, run.device)
        run.set_precision(q_network)
        if initial_model:
            run.load_initial_model(q_network, initial_model, envs)
        target_network = copy.deepcopy(q_network)
        data = CompressedDataset(
            [datasets.restack(source, envs.single_observation_space.shape[0]) for source in sources],
            run.device,
            compression=args.compression,
            fraction=args.dataset_fraction,
            holdout_fraction=args.holdout_fraction,
            gamma=args.gamma,
            seed=args.seed,
        )
        del sources  # An open pickle holds all its frames uncompressed.
        data.check_actions(envs.single_action_space.n)
        loss_function = run.compiled(cql_loss)

        def gradient_step(batch: Batch) -> dict[str, torch.Tensor]:
            loss, parts = loss_function(q_network, target_network, batch, args)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return {"losses/loss": loss, **parts}

        # With --cudagraphs, the same work is replayed on the GPU without Python.
        update = run.accelerate(gradient_step, optimizer)

        # RESUME: if the run's folder holds a checkpoint, all that is in `state` is restored in place. Add yours to it.
        state = {"q_network": q_network, "target_network": target_network, "optimizer": optimizer, "buffer": data}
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

            # LEARN from one batch. It holds no row whose successor is needed but was not recorded.
            global_step = run.step + 1
            run.log(update(data.sample(args.batch_size)))
            if global_step % args.target_network_frequency == 0:
                target_network.load_state_dict(q_network.state_dict())

            # TEST on any held-out episodes after each epoch, and after the last update.
            epoch_ends = global_step % args.updates_per_epoch == 0 or global_step == args.schedule()[0]
            if epoch_ends and len(data.held_out_rows) > 0:
                run.log({"charts/held_out_accuracy": held_out_accuracy(q_network, data)})

            run.advance()

    if args.upload_model:
        run.upload(evaluate)
    return run.dir


if __name__ == "__main__":
    cli.launch(Args, train, evaluate)
