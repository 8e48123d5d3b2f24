"""Behaviour cloning on Atari from recorded play, with the dataset losslessly compressed in memory.

Paper: Pomerleau (1988), ALVINN: An Autonomous Land Vehicle in a Neural Network, NeurIPS

    python il_offline.py --expert runs/pong --expert-steps 100000 --save-dataset pong.clips --epochs 0
    python il_offline.py --dataset pong.clips --epochs 2 --run-dir runs/clone
    python il_offline.py --evaluate runs/clone --capture-video
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from rl_utils import atari, cli, datasets
from rl_utils.errors import UserError
from rl_utils.evaluation import Games
from rl_utils.flags import AutoSwitch, Fraction, NonNegativeInt, PositiveFloat, PositiveInt, RunArgs, StickyActions
from rl_utils.hardware import scale_pixels, to_device, to_numpy
from rl_utils.models import SavedModel, find_model, load_model
from rl_utils.run import Run


@dataclass(kw_only=True)
class Args(RunArgs):
    """Behaviour cloning on Atari from recorded play. One step is one update."""

    algorithm = "BC"
    free_on_resume = ("epochs", "dataset", "save_dataset")  # the files may move: the checkpoint knows their content

    exp_name: str = Path(__file__).stem
    env_id: str = ""
    """the Gymnasium id of the env; required unless the data or the expert names it"""
    compression: str = "zstd-3"
    total_timesteps: PositiveInt | None = None
    """how many updates to make; by default epochs x updates-per-epoch"""
    eval_frequency: PositiveInt | None = None
    """updates between evaluations; by default one epoch"""
    checkpoint_frequency: PositiveInt = 10_000
    num_envs: PositiveInt = 1
    """how many envs the expert plays at once"""

    sticky_actions: StickyActions = None
    """the chance that the emulator repeats an action; 0.25 if typed bare, and by default as in the data"""
    padding: Literal["reset", "zero"] | None = None
    """what fills the frame stack after a reset; by default as in the data"""
    max_pooled: AutoSwitch = None
    """whether a frame is the maximum of two screens; by default as in the data"""

    dataset: tuple[str, ...] = ()
    """files, folders or local Minari ids: Tianshou, RL Unplugged, Minari, Dopamine, SB3 or our own"""
    dataset_fraction: Fraction = 1.0
    """the share of each file to load, spread evenly over it"""
    holdout_fraction: Fraction = 0.05
    """the share of the data that is kept out of training, to measure accuracy on"""
    expert: str | None = None
    """record this DQN first: a model file, a run folder or a Hub repo id"""
    expert_steps: PositiveInt = 100_000
    """transitions to record"""
    expert_epsilon: Fraction = 0.2
    """the expert's chance of a random action; its mistakes show the clone how to recover"""
    save_dataset: str | None = None
    """the file to record to"""

    init_model: str | None = None
    """start from these weights: a model file, a run folder or a Hub repo id"""
    learning_rate: PositiveFloat = 1e-4
    """Adam's step size"""
    batch_size: PositiveInt = 32
    """transitions in one update"""
    epochs: NonNegativeInt = 100
    """how many epochs to train for; 0 only records"""
    updates_per_epoch: PositiveInt = 10_000
    """updates in one epoch"""
    eval_epsilon: Fraction = 0.01
    """the chance of a random action in evaluations"""

    def schedule(self) -> tuple[int, int]:
        epoch = self.updates_per_epoch
        return self.total_timesteps or self.epochs * epoch, self.eval_frequency or epoch

    def check(self) -> None:
        super().check()
        if not (self.dataset or self.expert or self.evaluate):
            raise UserError("give --dataset, or --expert to record one")
        if bool(self.expert) != bool(self.save_dataset):
            raise UserError("--expert and --save-dataset go together")
        if self.epochs == 0 and (self.expert is None or self.total_timesteps):
            raise UserError("--epochs 0 only records: it needs --expert, and contradicts --total-timesteps")
        if self.dataset_fraction == 0 or self.holdout_fraction == 1:
            raise UserError("--dataset-fraction 0 and --holdout-fraction 1 leave nothing to train on")


def make_env(
    env_id: str,
    render_mode: str | None = None,
    sticky_actions: float | None = None,
    padding: str | None = None,
    max_pooled: bool | None = None,
) -> gym.Env:
    """Recording, evaluation and video all use this. Its options come from the data, so that the frames match."""
    env = atari.make(env_id, render_mode, sticky_actions)
    # Both: up to 30 no-ops at reset, 4 frames a step, 84x84 gray.
    env = atari.UnpooledFrames(env) if max_pooled is False else gym.wrappers.AtariPreprocessing(env)
    env = gym.wrappers.RecordEpisodeStatistics(env)
    env = atari.FireToServe(env)
    return gym.wrappers.FrameStackObservation(env, 4, padding_type=padding or "reset")


class Batch(NamedTuple):
    observations: torch.Tensor  # (batch, 4, 84, 84) uint8
    actions: torch.Tensor  # (batch, 1)
    next_observations: torch.Tensor
    dones: torch.Tensor  # (batch, 1): 1 if the episode terminated; a truncation is 0, and so bootstraps
    rewards: torch.Tensor  # (batch, 1)
    discounts: torch.Tensor  # (batch, 1): gamma
    indices: np.ndarray  # (batch,): the rows, for `get`


class CompressedDataset:
    """Read-only transitions from any number of files, with frames in compressed clips."""

    def __init__(
        self,
        sources: Sequence[datasets.Dataset],
        device: torch.device | str = "cpu",
        *,
        compression: str = "zstd-3",
        fraction: float = 1.0,
        holdout_fraction: float = 0.0,
        gamma: float = 0.99,
        seed: int | None = None,
    ) -> None:
        self.device, self._gamma = torch.device(device), gamma
        self._rng = np.random.default_rng(seed)
        self._parts = [datasets.pack(part, compression, fraction) for source in sources for part in source.parts]
        self._first_rows = np.cumsum([0, *map(len, self._parts)])
        # Neighbouring frames are nearly equal, so hold out whole episodes. In shuffled data each row is one.
        episodes = np.cumsum(self._column("episode_starts")) - 1
        if episodes[-1] == 0:  # a single episode: hold out its end
            held_out = np.arange(len(self)) >= max(len(self) * (1 - holdout_fraction), 1)
        else:
            count = min(int(np.ceil((episodes[-1] + 1) * holdout_fraction)), episodes[-1])
            held_out = (self._rng.permutation(episodes[-1] + 1) < count)[episodes]
        self.held_out_rows = self._rng.permutation(np.flatnonzero(held_out))
        self._for_training = ~held_out
        self._whole = self._for_training & (self._column("has_next") | self._column("terminations"))

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    @property
    def nbytes(self) -> int:
        """All the memory that the transitions take."""
        tables = (self.held_out_rows, self._for_training, self._whole)
        return sum(part.nbytes for part in self._parts) + sum(table.nbytes for table in tables)

    @property
    def uncompressed_nbytes(self) -> int:
        return 2 * len(self) * self._parts[0].clips.observation_nbytes

    def check_actions(self, n_actions: int) -> None:
        for part in self._parts:
            low, high = part.columns["actions"].min(), part.columns["actions"].max()
            if low < 0 or high >= n_actions or part.origin.n_actions not in (None, n_actions):
                found = f"actions from {low} to {max(high, (part.origin.n_actions or 0) - 1)}"
                raise UserError(f"{part.path} has {found}, but the env's go from 0 to {n_actions - 1}")

    def sample_pairs(self, batch_size: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Observations and the actions (batch,) taken in them, drawn uniformly from the training rows."""
        return self.get_pairs(self._draw(self._for_training, batch_size))

    def get_pairs(self, rows: Any) -> tuple[torch.Tensor, torch.Tensor]:
        obs, actions = self._gather(rows, "keys", "actions")
        return to_device(obs, self.device), to_device(actions, self.device)

    def sample(self, batch_size: int) -> Batch:
        """Whole transitions, shaped as the replay buffer's. Rows that lack a needed successor are left out."""
        return self.get(self._draw(self._whole, batch_size))

    def get(self, rows: Any) -> Batch:
        """The given rows, as fresh tensors."""
        names = "keys", "actions", "next_keys", "terminations", "rewards"
        obs, actions, next_obs, dones, rewards = self._gather(rows, *names)
        discounts = np.full((len(obs), 1), self._gamma, np.float32)
        fields = obs, actions[:, None], next_obs, dones[:, None].astype(np.float32), rewards[:, None], discounts
        return Batch._make([*(to_device(field, self.device) for field in fields), np.array(rows)])

    def state_dict(self) -> dict[str, Any]:
        return {"rng": self._rng.bit_generator.state, "content": [part.fingerprint for part in self._parts]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["content"] != self.state_dict()["content"]:
            raise UserError("--dataset is not the data that this run began with")
        self._rng.bit_generator.state = state["rng"]

    def _column(self, name: str) -> np.ndarray:
        return np.concatenate([part.columns[name] for part in self._parts])

    def _draw(self, allowed: np.ndarray, count: int) -> np.ndarray:
        """By rejection: a list of the allowed rows would add a tenth to the memory."""
        if not allowed[allowed.argmax()]:
            raise ValueError("there are no such rows to sample")
        rows = self._rng.integers(len(self), size=count)
        while (rejected := ~allowed[rows]).any():
            rows[rejected] = self._rng.integers(len(self), size=rejected.sum())
        return rows

    def _gather(self, rows: Any, *names: str) -> list[np.ndarray]:
        """The named columns at the given rows, with keys replaced by their frames."""
        rows = np.asarray(rows)
        if ((rows < 0) | (rows >= len(self))).any():
            raise IndexError(f"rows must be below {len(self)}, and not negative")
        owners = self._first_rows.searchsorted(rows, side="right") - 1
        pieces: list[list[np.ndarray]] = [[] for _ in names]
        for owner in np.unique(owners):
            part, local = self._parts[owner], rows[owners == owner] - self._first_rows[owner]
            for piece, name in zip(pieces, names, strict=True):
                values = part.columns[name][local]
                piece.append(part.clips.read(values) if name.endswith("keys") else values)
        original_order = owners.argsort(kind="stable").argsort()
        return [np.concatenate(piece)[original_order] if len(piece) > 1 else piece[0] for piece in pieces]


class QNetwork(nn.Module):
    def __init__(self, envs: Any) -> None:
        super().__init__()
        shape = envs.single_observation_space.shape
        convolutions = nn.Sequential(
            nn.Conv2d(shape[0], 32, kernel_size=8, stride=4),
            nn.ReLU(inplace=True),
            nn.Conv2d(32, 64, kernel_size=4, stride=2),
            nn.ReLU(inplace=True),
            nn.Conv2d(64, 64, kernel_size=3, stride=1),
            nn.Flatten(),  # before the ReLU: the same values as after it, and a faster backward pass
            nn.ReLU(inplace=True),
        )
        features = convolutions(torch.zeros(1, *shape)).shape[1]
        head = nn.Linear(features, 512), nn.ReLU(inplace=True), nn.Linear(512, int(envs.single_action_space.n))
        self.network = nn.Sequential(*convolutions, *head)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        """uint8 (batch, frames, height, width) -> (batch, actions)"""
        return self.network(scale_pixels(frames))


def epsilon_greedy(
    q_network: nn.Module, obs: np.ndarray, n_actions: int, epsilon: float, rng: np.random.Generator, device: Any
) -> np.ndarray:
    actions = rng.integers(n_actions, size=len(obs))
    greedy = rng.random(len(obs)) >= epsilon  # drawn for each env, or they would all explore together
    if greedy.any():
        with torch.inference_mode():
            actions[greedy] = to_numpy(q_network(to_device(obs[greedy], device)).argmax(dim=1))
    return actions


def evaluate(
    model_path: str | Path,
    make_env: Callable[..., gym.Env],
    env_id: str,
    eval_episodes: int,
    run_name: str = "eval",
    Model: Callable[[Any], nn.Module] = QNetwork,
    device: torch.device | str = "cpu",
    capture_video: bool = False,
    *,
    epsilon: float = 0.01,
    **options: Any,
) -> list[float]:
    """The scores of whole games played by a saved model. `options` go to `Games`: num_envs, seed, watch."""
    with Games(make_env, env_id, eval_episodes, run_name, capture_video, **options) as games:
        q_network = load_model(Model(games), model_path, device)
        n_actions = games.single_action_space.n
        return games.play(lambda obs: epsilon_greedy(q_network, obs, n_actions, epsilon, games.rng, device))


def _match_env_to_data(args: Args, sources: list[datasets.Dataset], expert: SavedModel | None) -> None:
    """Fill in the flags that `make_env` takes. Those the user gave come first, then the expert's, then the data's."""
    names = "env_id", "sticky_actions", "padding", "max_pooled"
    wanted = {name: expert.flags.get(name) for name in names} if expert else {}
    wanted |= {name: getattr(args, name) for name in names if getattr(args, name) not in (None, "")}
    origin = datasets.common_origin(sources, **wanted)
    if not origin.env_id:
        raise UserError("neither the data nor an expert names the env: give --env-id")
    if origin.frame_skip not in (None, 4):
        raise UserError("the data was not recorded at 4 frames a step, so a clone could not be evaluated like it")
    args.env_id, args.sticky_actions = origin.env_id, origin.sticky_actions
    args.padding, args.max_pooled = "zero" if origin.padding == "zero" else "reset", origin.max_pooled is not False


def _record(expert: SavedModel, path: str, envs: Any, args: Args, device: torch.device) -> None:
    q_network, n_actions = load_model(QNetwork(envs), expert.path, device), int(envs.single_action_space.n)
    rng = np.random.default_rng([args.seed, 5])  # not the run's, which must not depend on whether it recorded
    origin = datasets.Origin(
        env_id=args.env_id,
        n_actions=n_actions,
        sticky_actions=args.sticky_actions,
        padding=args.padding,
        max_pooled=args.max_pooled,
        frame_skip=4,
        clipped_rewards=False,
        recipe=f"{args.expert_steps} steps of model {expert.digest} at epsilon {args.expert_epsilon}, seed {args.seed}",
    )

    def policy(obs: np.ndarray) -> np.ndarray:
        return epsilon_greedy(q_network, obs, n_actions, args.expert_epsilon, rng, device)

    datasets.record(path, envs, policy, args.expert_steps, origin)


def cloning_loss(q_network: nn.Module, obs: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
    """The network's outputs are read as logits, so a clone is played just like a DQN."""
    return F.cross_entropy(q_network(obs), actions)


@torch.no_grad()
def _held_out_accuracy(q_network: nn.Module, data: CompressedDataset, max_rows: int = 4096) -> float:
    rows = data.held_out_rows[:max_rows]
    batches = (data.get_pairs(rows[start : start + 256]) for start in range(0, len(rows), 256))
    return sum(int((q_network(obs).argmax(dim=1) == actions).sum()) for obs, actions in batches) / len(rows)


def train(args: Args) -> Path:
    """Train, or continue training, and return the run's folder (with `--epochs 0`, the recorded file)."""
    with Run(args, make_env, evaluate) as run:
        if run.finished:  # spares a requeued job the loading
            return run.dir
        initial = find_model(args.init_model) if args.init_model and not run.resumed else None
        expert = find_model(args.expert) if args.expert and not run.resumed else None
        sources = [datasets.read(path) for path in args.dataset]
        _match_env_to_data(args, sources, expert)
        envs = run.make_envs(for_training=False)
        if args.save_dataset:
            if expert:
                _record(expert, args.save_dataset, envs, args, run.device)
            if args.epochs == 0:
                return Path(args.save_dataset)
            sources.append(datasets.read(args.save_dataset))

        torch.manual_seed(args.seed)  # the same start whether or not an expert was built above
        q_network = QNetwork(envs).to(run.device)
        if initial:
            load_model(q_network, initial.path, run.device)
        optimizer = torch.optim.Adam(q_network.parameters(), args.learning_rate, fused=True)
        data = CompressedDataset(
            sources,
            run.device,
            compression=args.compression,
            fraction=args.dataset_fraction,
            holdout_fraction=args.holdout_fraction,
            seed=args.seed,
        )
        del sources  # an open pickle holds all its frames uncompressed
        data.check_actions(envs.single_action_space.n)

        # What a checkpoint holds, besides the generators. Anything you add here resumes too.
        state = {"q_network": q_network, "optimizer": optimizer, "buffer": data}
        for (global_step,) in run.loop(state, model=q_network):
            loss = cloning_loss(q_network, *data.sample_pairs(args.batch_size))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log({"losses/loss": loss})
            epoch_ends = global_step % args.updates_per_epoch == 0 or global_step == args.schedule()[0]
            if epoch_ends and len(data.held_out_rows):
                run.log({"charts/held_out_accuracy": _held_out_accuracy(q_network, data)})
    return run.dir


if __name__ == "__main__":
    cli.main(Args, make_env, evaluate, train)
