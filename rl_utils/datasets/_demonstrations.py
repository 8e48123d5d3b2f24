"""Robot data as a learner takes it: checked against its env, and read in random batches."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rl_utils._upgrade.datasets import upgrade_demonstrations_state
from rl_utils.compressed_array import send_stacks
from rl_utils.datasets._dataset import spans
from rl_utils.datasets._demos.file import DemosFile, TemporaryCopy
from rl_utils.datasets._episodes import Observation, RobotDataset
from rl_utils.datasets._errors import listed
from rl_utils.datasets._find import Source, read_all
from rl_utils.envs import description
from rl_utils.envs.spaces import to_plain
from rl_utils.errors import UserError, notice
from rl_utils.observations import as_input, as_planes, input_space, is_picture, shrink

_FILE_BITS = 40
_LEAST_STD = 0.02  # Normalising by less would blow up what hardly moves in the data, and does move in the env.
_ROUNDING = 1e-6  # of an action's range: a bound in float64 may lie just inside the same action in float32


class Demonstrations:
    """Recorded steps, with observations as `robots.Inputs` gives them: a flat dict of images and float32 vectors.

    Our own files are read in place. Any others are first converted, and shrunk, to a temporary file.

    sources: paths, or datasets that are open already. Data that is given twice counts once.
    rename: words such as "observation.state=agent_pos", which give a key of the data the env's name for it.
    keys: the parts to use, by their new names. By default they are the env's, or with no env all.
    envs: what the data must fit, such as `Envs`. It is checked before any long work.
    needs_rewards: refuse data that has none.
    clip_actions: accept actions that overstep the env's bounds, and clip them to those.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        *,
        image_size: int | None = None,
        frame_stack: int = 1,
        rename: Sequence[str] = (),
        keys: Sequence[str] = (),
        envs: Any = None,
        needs_rewards: bool = False,
        clip_actions: bool = False,
    ) -> None:
        parts = read_robot_data(sources)
        if not parts:
            raise UserError("demonstrations need at least one dataset")
        self._image_size, self._frame_stack, self._needs_rewards = image_size, frame_stack, needs_rewards
        bounds: Any = envs.single_action_space if envs else None

        # Check every part before converting any.
        spaces = dict(envs.single_observation_space) if envs else {}
        self._names = [_stored_names(part, rename, list(spaces) or keys) for part in parts]
        examples = [part.example(list(names.values())) for part, names in zip(parts, self._names, strict=True)]
        for part, names, example in zip(parts, self._names, examples, strict=True):
            own = {key: self._space(example[name]) for key, name in names.items()}
            _check_spaces(part, own, spaces or own, "the env" if envs else str(parts[0].path))
            spaces = spaces or own
            _check_numbers(part, bounds, needs_rewards, clip_actions)
        _check_action_sizes(parts)
        self._recorded = {key: _recorded_space(examples[0][name]) for key, name in self._names[0].items()}
        _tell_differences(parts, examples, image_size, has_env=bool(envs))
        self._files = [_as_file(part, example, image_size) for part, example in zip(parts, examples, strict=True)]

        # An observation's number is that of its file, and then its own within that file.
        owners = np.arange(len(self._files)).repeat([len(file) for file in self._files]) << _FILE_BITS
        self._numbers, successors = owners + self._column("observations"), self._column("next_observations")
        self._next_numbers = np.where(successors >= 0, owners + successors, self._numbers)

        self.actions = self._column("actions")
        """float32 (steps, size), in the env's own units"""
        if clip_actions and bounds is not None:
            self.actions = _clipped(self.actions, bounds)
        self.rewards = self._column("rewards") if needs_rewards else np.zeros(len(self), np.float32)
        self.terminated = self._column("terminations")
        self.episodes = self._column("episode_starts").cumsum() - 1
        """for each step, the number of its episode"""
        self.transitions = np.flatnonzero((successors >= 0) | self.terminated)
        """the steps that a critic can learn from: the others end an episode whose last observation is unknown"""
        if needs_rewards and len(self.transitions) < len(self):
            notice(f"{len(self) - len(self.transitions):,} recorded steps have no successor, so no critic sees them")
        if needs_rewards and len(self.transitions) == 0:
            raise UserError("no recorded step has a successor")
        self._episode_firsts = np.flatnonzero(self._column("episode_starts"))[self.episodes]

        self.single_observation_space = gym.spaces.Dict(spaces)
        self.single_action_space: Any = bounds if envs else _range_of(self.actions)
        """the env's, or with no env the range of the recorded actions; one that never varied has low == high"""
        self.state_statistics = self._measure_states()
        """(2, size): the mean and the standard deviation of the vectors, joined in the order of their names"""

    def __len__(self) -> int:
        return len(self._numbers)

    @property
    def nbytes(self) -> int:
        """The memory in use. Images stay on disk."""
        return sum(file.nbytes for file in self._files)

    @property
    def tasks(self) -> list[str | None]:
        """For each episode, what the robot was told to do, if the data says."""
        return [task for file in self._files for task in file.tasks]

    def observations(self, rows: np.ndarray, keys: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        """Each part at these steps, as a fresh array."""
        return {key: parts[places[0]] for key, parts, places in self._take(rows, keys, [False])}

    def tensors(self, rows: np.ndarray, device: Any = "cpu") -> tuple[dict[str, Any], dict[str, Any]]:
        """The observations and the next ones. Where no successor was recorded, the observation stands in for it."""
        both = {key: send_stacks(device, parts, places) for key, parts, places in self._take(rows, None, [False, True])}
        return {key: pair[0] for key, pair in both.items()}, {key: pair[1] for key, pair in both.items()}

    def hold_out(self, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The steps to train on, and those of a random `fraction` of the episodes: at least one, and never all."""
        count = int(self.episodes[-1]) + 1
        wanted = min(max(round(fraction * count), fraction > 0), count - 1)
        is_held_out = np.isin(self.episodes, np.random.default_rng(seed).permutation(count)[:wanted])
        return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)

    def error_of(self, policy: Callable[[dict[str, np.ndarray]], np.ndarray], rows: np.ndarray) -> float:
        """The mean squared error of a policy's actions at these steps, in halves of each action's range."""
        pieces = (rows[start:stop] for start, stop in spans(len(rows)))
        return sum(self._squared_error(policy(self.observations(piece)), piece) for piece in pieces) / len(rows)

    def baseline_errors(self, rows: np.ndarray, training_rows: np.ndarray) -> dict[str, float]:
        """What `error_of` gives for two policies that see nothing. An error means something only beside these.

        One always takes the mean of the training actions. The other repeats the recorded action of the step before,
        and takes that mean at an episode's start.
        """
        mean = self.actions[training_rows].mean(axis=0)
        previous = np.where((rows == self._episode_firsts[rows])[:, None], mean, self.actions[rows - 1])
        guesses = {"the mean action": mean, "the previous action": previous}
        return {name: self._squared_error(guess, rows) / len(rows) for name, guess in guesses.items()}

    def describe(self) -> description.Description:
        """What a model that is cloned with no env must know: the recorded observations, and how they are prepared."""
        result = description.of_spaces(self.single_observation_space, self.single_action_space)
        result.observation_space = to_plain(gym.spaces.Dict(dict(self._recorded)))
        result.wrappers = [("Inputs", {"image_size": self._image_size, "frame_stack": self._frame_stack})]
        return result

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint holds no data, only a checksum of all that training reads."""
        checksum = 0
        for column in (self.actions, self.rewards, self.terminated, self.episodes, self.transitions):
            checksum = zlib.crc32(column.tobytes(), checksum)
        checksums = [checksum, *(file.checksum for file in self._files)]
        return {"version": 2, "checksums": checksums, "with_rewards": self._needs_rewards}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["with_rewards"] != self._needs_rewards:
            raise UserError("plain cloning and training in an env cannot be one run: start a new one with --init-model")
        own = self.state_dict()
        if upgrade_demonstrations_state(state, own, [file.format for file in self._files]) != own:
            raise UserError("--dataset is not the data that this run began with")

    def _squared_error(self, actions: np.ndarray, rows: np.ndarray) -> float:
        """The sum over these steps."""
        bounds = self.single_action_space
        # An action that never varied has no range, so its error stays in its own units.
        radius = np.where(bounds.high > bounds.low, (bounds.high - bounds.low) / 2, 1)
        return float(np.square((actions - self.actions[rows]) / radius).mean(axis=1).sum(dtype=np.float64))

    def _space(self, example: np.ndarray) -> gym.spaces.Box:
        return input_space(as_input(example, self._image_size), self._frame_stack)

    def _column(self, name: str) -> np.ndarray:
        return np.concatenate([file.numbers[name] for file in self._files])

    def _measure_states(self) -> np.ndarray:
        keys = [key for key, space in self.single_observation_space.items() if not is_picture(space)]
        states = self.observations(np.arange(len(self)), keys)
        for key in keys:
            if not np.isfinite(states[key]).all():
                raise UserError(f"the data's {key} has values that are not finite")
        joined = np.hstack([np.zeros((len(self), 0), np.float32), *states.values()])
        std = joined.std(axis=0, dtype=np.float64).clip(min=_LEAST_STD)
        return np.stack((joined.mean(axis=0, dtype=np.float64), std)).astype(np.float32)

    def _take(self, rows: np.ndarray, keys: Sequence[str] | None, are_next: list[bool]) -> Iterator[tuple[Any, ...]]:
        """For each key: its distinct images or vectors, and their places as (len(are_next), batch[, frames])."""
        rows = np.asarray(rows)
        if ((rows < 0) | (rows >= len(self))).any():
            raise IndexError(f"rows must be below {len(self)}, and not negative")
        # A stack's older frames are those of the steps before. At an episode's start, its first frame repeats.
        history = rows[:, None] + np.arange(1 - self._frame_stack, 1) + np.reshape(are_next, (-1, 1, 1))
        stacks = self._numbers[history.clip(self._episode_firsts[rows][:, None], rows[:, None])]
        stacks[are_next, :, -1] = self._next_numbers[rows]
        spaces: Any = self.single_observation_space
        for key in spaces if keys is None else keys:
            is_stacked = is_picture(spaces[key])
            wanted = stacks if is_stacked else stacks[..., -1]
            numbers, places = np.unique(wanted, return_inverse=True)
            pieces = [np.empty((0, *spaces[key].shape[is_stacked:]), spaces[key].dtype)]
            for owner in np.unique(numbers >> _FILE_BITS):
                own = numbers[numbers >> _FILE_BITS == owner] - (owner << _FILE_BITS)
                stored = self._files[owner].take(self._names[owner][key], own)
                piece = as_planes(stored, leading=1) if is_stacked else stored.reshape(len(stored), -1)
                pieces.append(piece.astype(spaces[key].dtype, copy=False))
            parts = pieces[1] if len(pieces) == 2 else np.concatenate(pieces)
            yield key, parts, places.reshape(wanted.shape)


def read_robot_data(sources: Sequence[Source]) -> list[RobotDataset]:
    """The separate datasets in these paths and open datasets, each once. Atari data is refused."""
    parts = [part for dataset in read_all(sources) for part in dataset.parts]
    for part in parts:
        if not isinstance(part, RobotDataset):
            raise UserError(f"{part.path} holds Atari frames, not a robot's data: il_offline and cql_offline take it")
    return parts  # type: ignore[return-value]


def _stored_names(part: RobotDataset, rename: Sequence[str], wanted: Sequence[str]) -> dict[str, str]:
    """For each key that the learner takes, its name in the data."""
    new_names = {name: name for name in part.observation_keys}
    for word in rename:
        old, is_pair, new = word.partition("=")
        if not (is_pair and old in new_names and new):
            raise UserError(f"cannot rename {word}: write OLD=NEW, where {part.path} has {', '.join(new_names)}")
        new_names[old] = new
    names = {new: old for old, new in new_names.items()}
    if len(names) < len(new_names):
        raise UserError(f"renaming gives two keys of {part.path} one name")
    if missing := [key for key in wanted if key not in names]:
        raise UserError(
            f"{part.path} lacks the observation {', '.join(missing)}, and has {', '.join(names)}: "
            "match them with --rename OLD=NEW, or choose some with --observation-keys"
        )
    return {key: names[key] for key in sorted(wanted or names)}


def _recorded_space(example: np.ndarray) -> gym.spaces.Box:
    if example.dtype.kind == "f":
        return gym.spaces.Box(-np.inf, np.inf, example.shape, example.dtype.type)
    low, high = (0, 1) if example.dtype == bool else (np.iinfo(example.dtype).min, np.iinfo(example.dtype).max)
    return gym.spaces.Box(low, high, example.shape, example.dtype.type)


def _check_spaces(part: RobotDataset, own: dict[str, Any], wanted: dict[str, Any], other: str) -> None:
    if own.keys() != wanted.keys():
        raise UserError(f"{part.path} has the observations {', '.join(own)}, and {other} has {', '.join(wanted)}")
    for key, space in own.items():
        if (space.shape, space.dtype) != (wanted[key].shape, wanted[key].dtype):
            sides = (*space.shape[2:], *wanted[key].shape[2:])
            cure = f": shrink both with --image-size {min(sides)}" if sides[:2] != sides[2:] and sides[2:] else ""
            raise UserError(
                f"{key} is {_describe(space)} in {part.path}, and {_describe(wanted[key])} in {other}{cure}"
            )


def _describe(space: Any) -> str:
    if not is_picture(space):
        return f"{space.shape[0]} numbers"
    _, channels, height, width = space.shape
    return f"{height}x{width} with {channels} channels of {space.dtype}"


def _check_numbers(part: RobotDataset, bounds: Any, needs_rewards: bool, clip_actions: bool) -> None:
    for number, episode in enumerate(part.episodes()):
        actions, where = episode.actions, f"episode {number} of {part.path}"
        if actions.ndim == 1:
            raise UserError(f"{part.path} has discrete actions, not continuous ones")
        if needs_rewards and episode.rewards is None:
            raise UserError(
                f"{part.path} has no rewards, so it can only be cloned: --cloning-steps N --total-timesteps 0"
            )
        if not np.isfinite(actions).all() or (needs_rewards and not np.isfinite(episode.rewards).all()):  # type: ignore[arg-type]
            raise UserError(f"{where} has actions or rewards that are not finite")
        if bounds is None:
            continue
        if actions.shape[1:] != bounds.shape:
            raise UserError(
                f"{part.path} has actions of {actions.shape[1]} numbers, and the env takes {bounds.shape[0]}"
            )
        if clip_actions:
            continue
        slack = _ROUNDING * (bounds.high - bounds.low)
        for row, at in np.argwhere((actions < bounds.low - slack) | (actions > bounds.high + slack))[:1]:
            raise UserError(
                f"{where} has actions outside the env's bounds: number {at} is {actions[row, at]:g}, "
                f"and the env takes {bounds.low[at]:g} to {bounds.high[at]:g}. Accept them with --clip-demonstrations"
            )


def _check_action_sizes(parts: list[RobotDataset]) -> None:
    first, *others = ((part.path, next(part.episodes()).actions.shape[1]) for part in parts)
    for path, size in others:
        if size != first[1]:
            raise UserError(f"{path} has actions of {size} numbers, and {first[0]} of {first[1]}")


def _tell_differences(parts: list[RobotDataset], examples: list[Observation], size: int | None, has_env: bool) -> None:
    """Say how the learner's data and env differ from the recorded ones: once, and not for each of many files."""
    paths_by_message = defaultdict(list)
    for part, example in zip(parts, examples, strict=True):
        if unused := [name for name in part.observation_keys if name not in example]:
            paths_by_message[f"not using {', '.join(unused)} of"].append(part.path)
        for name, stored in example.items():
            if (shape := shrink(stored, size).shape) != stored.shape:
                paths_by_message[f"shrinking {name} from {stored.shape} to {shape} in"].append(part.path)
        if has_env and part.origin.env_id and part.origin.other_settings:
            settings = ", ".join(part.origin.other_settings)
            paths_by_message[f"warning: an env that is made by its id lacks {settings}, used in"].append(part.path)
    for message, paths in paths_by_message.items():
        notice(f"{message} {listed(paths)}")


def _as_file(part: RobotDataset, example: Observation, size: int | None) -> DemosFile:
    """The keys of `example` where they can be read at random."""
    needs_shrinking = any(shrink(stored, size).shape != stored.shape for stored in example.values())
    if isinstance(part, DemosFile) and not needs_shrinking:
        return part
    return TemporaryCopy(part, list(example), size)


def _clipped(actions: np.ndarray, bounds: gym.spaces.Box) -> np.ndarray:
    clipped = actions.clip(bounds.low, bounds.high).astype(np.float32)
    if count := int((clipped != actions).any(axis=1).sum()):
        notice(f"clipped {count:,} of {len(actions):,} actions, by up to {np.abs(clipped - actions).max():g}")
    return clipped


def _range_of(actions: np.ndarray) -> gym.spaces.Box:
    """A joint that never moved gets no room to move: any would be a guess, in the robot's own units."""
    return gym.spaces.Box(actions.min(axis=0), actions.max(axis=0), dtype=np.float32)
