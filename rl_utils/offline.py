"""What every script that learns from a dataset needs: the flags that name the data, and an env to match it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np

from rl_utils import datasets, flags, metaworld
from rl_utils.envs import spaces
from rl_utils.errors import UserError, notice
from rl_utils.evaluation.acting import Actor
from rl_utils.flags.keywords import format_keywords
from rl_utils.models import SavedModel, find_model, load_model, read_description
from rl_utils.observations import flatten

__all__ = ["DemonstrationArgs", "OfflineArgs", "describe_error", "match_env_to_data"]


@dataclass(kw_only=True)
class OfflineArgs(flags.RunArgs):
    """For a script that learns from a dataset of Atari transitions. One step is one update."""

    # The data. Its files may move before a run resumes, since a checkpoint knows their content.
    dataset: flags.FreeOnResume[tuple[str, ...]] = ()
    """files, folders or local Minari ids: Tianshou, RL Unplugged, Minari, Dopamine, SB3 or our own"""
    dataset_fraction: flags.Fraction = 1.0
    """the share of each file to use, spread evenly over it"""

    # Recording an expert
    expert: str | None = None
    """record this DQN first: a model file, an SB3 .zip, a run folder or a Hub repo id"""
    save_dataset: flags.FreeOnResume[str | None] = None
    """the file to record the expert to, or with --evaluate the model that is evaluated"""
    expert_steps: flags.BufferSize = 100_000
    """transitions to record"""
    expert_epsilon: flags.Fraction = 0.2
    """the expert's chance of a random action; its mistakes show a learner how to recover"""
    dataset_steps: flags.BufferSize = 100_000
    """transitions that --evaluate records with --save-dataset"""
    num_envs: flags.EnvCount = 1
    """how many envs the expert runs at once"""

    # The environment. A flag that is left at None follows the expert, or else the data, or else --init-model.
    env_id: str = ""
    """the Gymnasium id of the env; required unless the data or the expert names it"""
    env_kwargs: flags.EnvKwargs = field(default_factory=dict)
    """keyword arguments for the env, as in max_num_frames_per_episode=10000"""
    mode: flags.ForEnv[flags.NonNegativeInt | None] = None
    """the game's mode; by default as in the data"""
    difficulty: flags.ForEnv[flags.NonNegativeInt | None] = None
    """the game's difficulty; by default as in the data"""
    full_action_space: flags.ForEnv[flags.AutoSwitch] = None
    """offer all 18 actions, not only the game's own; by default as in the data"""
    sticky_actions: flags.ForEnv[flags.StickyActions] = None
    """the chance that the emulator repeats an action; 0.25 if given without a value, and by default as in the data"""
    frame_skip: flags.FrameSkip = 4
    """how many emulator frames make one step; data with another skip is refused"""
    frame_stack: flags.ForEnv[flags.FrameStack | None] = None
    """how many frames make one observation; by default as in the data, and 4 if it holds single frames"""
    padding: flags.ForEnv[Literal["reset", "zero"] | None] = None
    """what fills the frame stack after a reset; by default as in the data"""
    max_pooled: flags.ForEnv[flags.AutoSwitch] = None
    """whether a frame is the maximum of two emulator frames; by default as in the data"""
    cleanrl_frames: flags.CleanRLFrames[flags.AutoSwitch] = None
    """make frames as CleanRL's scripts do; by default as in the data"""
    sb3_frames: flags.SB3Frames[flags.AutoSwitch] = None
    """make and pad frames as SB3 does; by default as in the data"""

    # The length of the run. A script declares these again, with its own defaults.
    epochs: flags.FreeOnResume[flags.NonNegativeInt] = 100
    """how many epochs to train for; 0 only records"""
    updates_per_epoch: flags.PositiveInt = 10_000
    """updates in one epoch, however large the data is"""

    def schedule(self) -> tuple[int, int]:
        """The updates in the whole run, and between evaluations."""
        total = self.total_timesteps or self.epochs * self.updates_per_epoch
        return total, self.eval_frequency or self.updates_per_epoch

    def check(self) -> None:
        super().check()
        if not (self.dataset or self.expert or self.evaluate):
            raise UserError("give --dataset, or --expert to record one")
        if bool(self.expert) != bool(self.save_dataset) and not self.evaluate:
            raise UserError("--expert and --save-dataset go together")
        if self.epochs == 0 and (self.expert is None or self.total_timesteps):
            raise UserError("--epochs 0 only records: it needs --expert, and contradicts --total-timesteps")
        if self.dataset_fraction == 0:
            raise UserError("--dataset-fraction 0 leaves nothing to train on")
        if [self.cleanrl_frames, self.sb3_frames, self.max_pooled is False].count(True) > 1:
            raise UserError("--cleanrl-frames, --sb3-frames and frames that are not --max-pooled exclude each other")

    def recording_options(self, model_path: Path) -> dict[str, Any]:
        """The options of `Games` with which --evaluate --save-dataset records the model."""
        # A run's saved flags may name its expert's recording, which is not to be made again.
        records = self.evaluate and self.save_dataset != find_model(model_path).flags.get("save_dataset")
        return {"save_dataset": self.save_dataset, "dataset_steps": self.dataset_steps} if records else {}


@dataclass(kw_only=True)
class DemonstrationArgs(flags.RunArgs):
    """For a script that can clone a robot's demonstrations, and then go on to learn in its env."""

    dataset: flags.FreeOnResume[tuple[str, ...]] = ()
    """demonstrations: files or folders of robomimic, ManiSkill, Minari, LeRobot, ALOHA or our own, or a Hub id"""
    rename: tuple[str, ...] = ()
    """give keys of the data, or of a model, the env's names for them, as in observation.state=agent_pos"""
    key_order: flags.ForNetwork[tuple[str, ...]] = ()
    """the order in which the network takes the keys, if not by name; it is set for you when a model's are renamed"""
    clip_demonstrations: bool = False
    """accept recorded actions that overstep the env's bounds, and clip them"""
    observation_keys: flags.ForEnv[tuple[str, ...]] = ()
    """use only these parts of the observations; a nested one is named like pixels/front"""
    image_size: flags.ForEnv[flags.PictureSide | None] = None
    """shrink the images of the env and of the data, so that no side is longer than this"""
    frame_stack: flags.ForEnv[flags.FrameStack] = 1
    """how many images of each camera make one observation"""
    cloning_steps: flags.NonNegativeInt = 0
    """first train the actor by behaviour cloning (BC), for this many updates"""
    holdout_fraction: flags.Fraction = 0.1
    """the share of the episodes that behaviour cloning does not train on, and reports its error on"""

    def schedule(self) -> tuple[int, int | None]:
        """With no steps in an env, a step is one update of cloning."""
        return self.total_timesteps or self.cloning_steps, self.eval_frequency

    def check(self) -> None:
        super().check()
        if self.evaluate:
            return
        if not (self.env_id or self.dataset):
            raise UserError("give --env-id, or a --dataset of demonstrations, or both")
        has_model = getattr(self, "init_model", None) is not None
        if (self.cloning_steps or (self.rename and not has_model)) and not self.dataset:
            raise UserError("--cloning-steps and --rename need --dataset")
        if self.key_order and not has_model:
            raise UserError("--key-order needs --init-model")
        if not (self.total_timesteps or self.cloning_steps):
            raise UserError("--total-timesteps 0 only clones: it needs --cloning-steps")

    def match_keys(self, model: SavedModel) -> dict[str, str]:
        if tuple(self.rename) == tuple(model.flags.get("rename", ())):  # It was trained under the new names.
            return {}
        trained_on = read_description(model.path)
        if trained_on is None:
            if self.rename and not self.dataset:
                raise UserError(f"--rename: {model.path} does not know its keys, as it is from an earlier release")
            return {}
        keys = list(self.key_order or flatten(spaces.from_plain(trained_on.network_observation_space)))
        names = {old: new for old, _, new in (word.partition("=") for word in self.rename) if old in keys}
        new_keys = [names.get(key, key) for key in keys]
        if "" in new_keys or len(set(new_keys)) < len(keys):
            raise UserError(f"--rename must give each of the model's keys ({', '.join(keys)}) one name: OLD=NEW")
        if names:
            # The weights expect each part in its old place, wherever its new name would sort it.
            self.key_order = tuple(new_keys)
            self.observation_keys = tuple(new_keys)
        return names

    def score_on_data(self, script: Any, model: SavedModel, device: Any) -> bool:
        typed = vars(self).get("_typed", set())
        if "env_id" in typed or (self.env_id and "dataset" not in typed):
            return False
        if not self.dataset or (model.downloaded and "dataset" not in typed):
            raise UserError("this model has no env: give --dataset to score it on recordings, or --env-id")
        if self.upload_model or self.capture_video or self.watch:
            raise UserError("--upload-model, --capture-video and --watch need an env: give --env-id")
        renamed = self.match_keys(model)
        self.total_timesteps = 0  # No rewards are needed.
        try:
            sources = datasets.read_robot_data(self.dataset)
        except UserError as error:
            raise UserError(f"{error}. Give --dataset to say where the recordings are") from error
        demos = self.demonstrations(sources, None)
        if trained_on := read_description(model.path):
            trained_on.renamed(renamed).check_against(demos.describe(), "the data")
            demos.single_action_space = spaces.from_plain(trained_on.network_action_space)  # the errors' unit
        actor = Actor(script.act, load_model(script.make_model(demos, self), model.path, device), None, self)

        training_rows = rows = np.arange(len(demos))
        which = "all"
        if list(self.dataset) == list(model.flags.get("dataset", ())) and self.cloning_steps:
            training_rows, held_out_rows = demos.hold_out(self.holdout_fraction, model.flags["seed"])
            if len(held_out_rows):
                rows, which = held_out_rows, "the held-out"
        own_error = demos.error_of(lambda obs: actor(obs, np.ones(0, bool), None), rows)
        baselines = demos.baseline_errors(rows, training_rows)
        print(f"on {which} {len(rows):,} steps, {describe_error(own_error, baselines)}")
        return True

    def read_datasets(self, is_new_run: bool = True) -> list[Any]:
        """Open --dataset. With no --env-id, the env is the one that the data names. With none, nothing is evaluated.

        In a new run, that env also gets the data's keyword arguments and time limit, unless --env-kwargs has others.
        """
        sources = datasets.read_robot_data(self.dataset)
        origin = datasets.common_origin(sources)
        named = origin.env_id or ""
        # An id that is not registered could name a module, which `gym.make` would import.
        if not self.env_id and (named in gym.registry or named.startswith(metaworld.PREFIX)):
            self.env_id = named
        if named and self.env_id and is_new_run:
            if self.env_id.rpartition(":")[2] != named.rpartition(":")[2]:
                notice(f"the data was recorded in {named}, and this env is {self.env_id}")
            elif "env_kwargs" in vars(self):
                vars(self)["env_kwargs"] = _with_kwargs_of(origin, vars(self)["env_kwargs"])
        if not self.env_id:
            if self.total_timesteps or self.upload_model or self.capture_video or self.watch:
                raise UserError(
                    "the data names no env that is installed: give --env-id, "
                    "or for behaviour cloning alone --cloning-steps N --total-timesteps 0"
                )
            self.eval_episodes = 0
        return sources

    def demonstrations(self, sources: list[Any], envs: Any) -> Any:
        """The data as these flags ask for it, checked against the envs if there are any."""
        return datasets.Demonstrations(
            sources,
            image_size=self.image_size,
            frame_stack=self.frame_stack,
            rename=self.rename,
            keys=self.observation_keys,
            envs=envs,
            needs_rewards=bool(self.total_timesteps),
            clip_actions=self.clip_demonstrations,
        )


def describe_error(error: float, baselines: dict[str, float]) -> str:
    """A policy's error on recorded actions, in words, beside `Demonstrations.baseline_errors`."""
    beside = " and ".join(f"{value:.4f} for {name}" for name, value in baselines.items())
    return f"the actions' mean squared error is {error:.4f}, against {beside}"


def _with_kwargs_of(origin: datasets.Origin, given: dict[str, Any]) -> dict[str, Any]:
    """The env's arguments as they were in the recording, as far as its id does not imply them, and then the user's."""
    spec = gym.registry.get((origin.env_id or "").rpartition(":")[2])
    implied = spec.kwargs | {"max_episode_steps": spec.max_episode_steps} if spec else {}
    limit = {} if origin.max_episode_steps is None else {"max_episode_steps": origin.max_episode_steps}
    taken = {}
    for name, value in (origin.env_kwargs | limit).items():
        if name in given and given[name] != value:
            notice(f"the data was recorded with {name}={value}, and this env has {name}={given[name]}")
        elif name not in given and (name not in implied or implied[name] != value):
            taken[name] = value
    if taken:
        notice(f"using the data's --env-kwargs {' '.join(format_keywords(taken))}")
    return taken | given


def match_env_to_data(args: OfflineArgs, sources: Sequence[datasets.Dataset]) -> None:
    """Give each env flag that is still None the value that the data was made with, if the data tells."""
    frames = "cleanrl" if args.cleanrl_frames else "sb3" if args.sb3_frames else None
    if frames is None and False in (args.cleanrl_frames, args.sb3_frames):
        frames = "gymnasium"
    origin = datasets.common_origin(
        sources,
        env_id=args.env_id or None,
        mode=args.mode,
        difficulty=args.difficulty,
        full_action_space=args.full_action_space,
        sticky_actions=args.sticky_actions,
        frame_stack=args.frame_stack,
        padding=args.padding or ("zero" if args.sb3_frames else None),
        max_pooled=args.max_pooled,
        frames=frames,
    )
    if not origin.env_id:
        raise UserError("neither the data nor an expert names the env: give --env-id")
    if origin.frame_skip not in (None, args.frame_skip):
        skip = origin.frame_skip or "a varying number of"
        cure = f"give --frame-skip {skip}" if origin.frame_skip else "a policy could not be scored like it"
        raise UserError(f"the data was recorded at {skip} frames a step, not {args.frame_skip}, so {cure}")
    if origin.other_settings:
        notice(f"warning: the data's env had {', '.join(origin.other_settings)}, and the policy's env does not")
    args.env_id = origin.env_id
    args.mode, args.difficulty = origin.mode, origin.difficulty
    args.full_action_space = origin.full_action_space
    args.sticky_actions = origin.sticky_actions
    args.frame_stack = origin.frame_stack
    args.max_pooled = origin.max_pooled
    if origin.padding:
        args.padding = "zero" if origin.padding == "zero" else "reset"
    if origin.frames:
        args.cleanrl_frames = origin.frames == "cleanrl" and origin.max_pooled is not False
        args.sb3_frames = origin.frames == "sb3" and origin.max_pooled is not False
    args.check()
