"""The settings of the env that made a dataset: reading them from a Gymnasium spec, and merging several."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, Protocol, cast

import ale_py
import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rl_utils.errors import UserError, notice

gym.register_envs(ale_py)


@dataclasses.dataclass(frozen=True)
class Origin:
    """What is known of how the data was made. None means unknown."""

    env_id: str | None = None
    n_actions: int | None = None
    sticky_actions: float | None = None
    padding: str | None = None  # what fills a stack at an episode's start: "zero", or "reset" for the first frame
    max_pooled: bool | None = None  # False if a frame is made from one screen, not from the maximum of two
    frame_skip: int | None = None  # emulator frames a step; 0 if it varies
    clipped_rewards: bool | None = None
    shuffled: bool = False  # the rows are in no order, so episodes are unknown
    recipe: str | None = None  # for our own recordings: the expert and its settings
    frame_stack: int | None = None  # frames in a stored observation; None if single frames are stored
    frames: str | None = None  # whose way of shrinking a pooled screen: "gymnasium", "cleanrl" or "sb3"
    episodic_life: bool | None = None  # True if an episode is one life, and not all of them
    mode: int | None = None  # the game's mode and difficulty; None also stands for its default
    difficulty: int | None = None
    full_action_space: bool | None = None
    other_settings: tuple[str, ...] = ()  # in words, whatever else set the env apart from the usual one
    # The keyword arguments that the env was made with, as plain JSON values. An Atari game's are in the fields above.
    env_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    max_episode_steps: int | None = None  # the env's time limit
    fps: float | None = None  # a robot's steps a second
    # For "action" and for each vector of the observations: what each of its numbers is called.
    joint_names: dict[str, list[str]] = dataclasses.field(default_factory=dict, hash=False)
    tasks: tuple[str, ...] = ()  # what a robot was told to do, each text once

    def __post_init__(self) -> None:
        # Otherwise this would be found only when the file is closed, after all the recording.
        if unsavable := [name for name, value in self.env_kwargs.items() if not _is_plain(value)]:
            raise UserError(f"env_kwargs must hold plain JSON values, and {unsavable[0]} is none")

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(vars(Origin()) | attributes)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str | np.bool_ | np.integer | np.floating)


class _HasOrigin(Protocol):
    origin: Origin


# One policy cannot be scored on two games, or on two kinds of observation.
_MUST_AGREE = ("env_id", "n_actions", "max_pooled", "frame_skip", "frame_stack", "full_action_space")
_SHOULD_AGREE = ("sticky_actions", "padding", "frames", "mode", "difficulty", "max_episode_steps", "fps")
_WORDS = ("other_settings", "tasks")  # Merging keeps each text once.


def common_origin(datasets: Sequence[_HasOrigin], **wanted: Any) -> Origin:
    """What the datasets agree on. Another game, or other frames, are refused: one policy cannot be scored on both.

    Fields of `wanted` that are not None take precedence, but `env_id` must still be the game that the data names.
    """
    origins = [dataset.origin for dataset in datasets]
    merged: dict[str, Any] = {}
    for name in (field.name for field in dataclasses.fields(Origin)):
        if name == "shuffled":
            merged[name] = any(origin.shuffled for origin in origins)
        elif name in _WORDS:
            merged[name] = tuple(dict.fromkeys(text for origin in origins for text in getattr(origin, name)))
        elif wanted.get(name) is not None and name != "env_id":
            merged[name] = wanted[name]
        elif name == "env_kwargs":
            merged[name] = _common_kwargs(origins, merged["env_id"])
        elif name == "joint_names":
            merged[name] = _common_joint_names(origins)
        else:
            merged[name] = _merge(name, origins, wanted.get(name))
    return Origin(**merged)


def _common_kwargs(origins: list[Origin], env_id: str | None) -> dict[str, Any]:
    """Those of data that names no env are for a simulator's own maker, such as robosuite's, and not for `env_id`."""
    all_kwargs = [origin.env_kwargs for origin in origins if origin.env_id or not env_id]
    agreed, disputed = {}, []
    for name, value in {name: value for kwargs in all_kwargs for name, value in kwargs.items()}.items():
        if all(name in kwargs and kwargs[name] == value for kwargs in all_kwargs):
            agreed[name] = value
        else:
            disputed.append(name)
    if disputed and env_id:
        notice(f"warning: the datasets' envs differ in {', '.join(disputed)}: choose a value with --env-kwargs")
    return agreed


def _common_joint_names(origins: list[Origin]) -> dict[str, list[str]]:
    agreed = {}
    for key in dict.fromkeys(key for origin in origins for key in origin.joint_names):
        variants = list(dict.fromkeys(tuple(each.joint_names[key]) for each in origins if key in each.joint_names))
        if len(variants) == 1:
            agreed[key] = list(variants[0])
        else:
            notice(f"warning: the datasets disagree about the joints in {key}: {' and '.join(map(str, variants))}")
    return agreed


def _merge(name: str, origins: list[Origin], wanted: Any) -> Any:
    values = [getattr(origin, name) for origin in origins]
    if name not in ("mode", "difficulty"):  # for these two, None is a value: the default
        values = [value for value in (wanted, *values) if value is not None]
    if len(set(map(_game, values) if name == "env_id" else values)) <= 1:
        return values[0] if values else None
    listed = " and ".join(map(str, dict.fromkeys(values)))
    if name in _MUST_AGREE:
        raise UserError(f"the data and flags disagree about {name}: {listed}")
    if name in _SHOULD_AGREE:
        notice(f"warning: the datasets disagree about {name} ({listed}), so it counts as unknown")
    return None


def _game(env_id: str) -> str:
    return registered_options(env_id).get("game", env_id)


def registered_options(env_id: str | None) -> dict[str, Any]:
    """What an id stands for, such as its game, frame skip and sticky actions."""
    spec = gym.registry.get(env_id or "")
    return spec.kwargs if spec else {}


def game_variant(env: gym.Env, mode: int | None, difficulty: int | None, full_action_space: bool | None) -> gym.Env:
    """The bare Atari game `env`, made again with these fields of an Origin if any of them is set."""
    if mode is None and difficulty is None and not full_action_space:
        return env
    with env:
        ale, spec = env.get_wrapper_attr("ale"), cast(EnvSpec, env.spec)
        modes, difficulties = ale.getAvailableModes(), ale.getAvailableDifficulties()
    for name, value, known in (("mode", mode, modes), ("difficulty", difficulty, difficulties)):
        if value is not None and value not in known:
            raise UserError(f"{spec.id} has no {name} {value}: choose from {', '.join(map(str, known))}")
    all_actions = full_action_space or spec.kwargs.get("full_action_space", False)
    return gym.make(spec, mode=mode, difficulty=difficulty, full_action_space=all_actions)


# These change nothing that a policy sees or does.
_PASSIVE_WRAPPERS = {"RecordEpisodeStatistics", "RecordVideo", "HumanRendering", "OrderEnforcing", "PassiveEnvChecker"}


def robot_origin(spec: dict[str, Any]) -> Origin:
    """The description in the `EnvSpec` of any env, given as a dict. `other_settings` has what cannot be made again."""
    kwargs, unsavable = _plain_kwargs(spec)
    # `Inputs` only arranges the observations, and every learner of ours adds it itself.
    wrappers = [wrapper["name"] for wrapper in spec.get("additional_wrappers") or ()]
    wrappers = [name for name in wrappers if name not in (*_PASSIVE_WRAPPERS, "TimeLimit", "Inputs")]
    return Origin(
        env_id=spec.get("id"),
        env_kwargs=kwargs,
        max_episode_steps=spec.get("max_episode_steps"),
        other_settings=(*(f"the argument {name}" for name in unsavable), *(f"the wrapper {name}" for name in wrappers)),
    )


def _plain_kwargs(spec: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A spec's keyword arguments as JSON values, and the names of any others that its id does not bring along."""
    registered, plain, others = registered_options(spec.get("id")), {}, []
    for name, value in (spec.get("kwargs") or {}).items():
        if name == "render_mode":  # Whoever makes the env chooses how to watch it.
            continue
        if _is_plain(value):
            plain[name] = json.loads(json.dumps(value, default=lambda number: number.item()))
        elif repr(value) != repr(registered.get(name)):
            others.append(name)
    return plain, others


# The wrappers that skip frames and make one of them, and what they set in an Origin.
_OWN_FRAME_WRAPPERS: dict[str, dict[str, Any]] = {
    "CleanRLFrames": {"frames": "cleanrl", "max_pooled": True},
    "SB3Frames": {"frames": "sb3", "max_pooled": True},
    "UnpooledFrames": {"max_pooled": False},
}
# Wrappers and options that a field of Origin describes, or that change nothing that a policy sees or does.
_DESCRIBED_WRAPPERS = {
    *_OWN_FRAME_WRAPPERS,
    *("AtariPreprocessing", "MaxAndSkipObservation", "ResizeObservation", "FrameStackObservation"),
    *("EpisodicLife", "FireOnReset", "FireToServe", "ClipReward", "TransformReward"),
    *_PASSIVE_WRAPPERS,
}
_DESCRIBED_OPTIONS = {
    *("frameskip", "repeat_action_probability", "mode", "difficulty", "full_action_space"),
    *("obs_type", "render_mode"),
}


def atari_origin(spec: dict[str, Any], raw_screens: bool = False) -> Origin:
    """The settings in the `EnvSpec` of Atari data, given as a dict. Those with no field go to `other_settings`."""
    if not spec:
        return Origin(max_pooled=False if raw_screens else None)
    options = registered_options(spec.get("id")) | (spec.get("kwargs") or {})
    wrappers = {wrapper["name"]: wrapper.get("kwargs") or {} for wrapper in spec.get("additional_wrappers") or ()}
    life_loss_ends = wrappers.get("AtariPreprocessing", {}).get("terminal_on_life_loss")
    padding = wrappers.get("FrameStackObservation", {}).get("padding_type")
    return Origin(
        env_id=spec.get("id"),
        sticky_actions=options.get("repeat_action_probability"),
        padding=padding if isinstance(padding, str) else None,
        clipped_rewards=None if "TransformReward" in wrappers else "ClipReward" in wrappers,
        episodic_life=bool(life_loss_ends) or "EpisodicLife" in wrappers,
        mode=options.get("mode"),
        difficulty=options.get("difficulty"),
        full_action_space=options.get("full_action_space"),
        other_settings=_other_settings(spec, options, wrappers),
        env_kwargs={} if "game" in options else _plain_kwargs(spec)[0],
        max_episode_steps=spec.get("max_episode_steps"),
        **_frame_settings(options.get("frameskip"), wrappers, raw_screens),
    )


def _frame_settings(emulator_skip: Any, wrappers: dict[str, dict[str, Any]], raw_screens: bool) -> dict[str, Any]:
    settings: dict[str, Any]
    if own := [name for name in wrappers if name in _OWN_FRAME_WRAPPERS]:
        wrapper_skip, settings = wrappers[own[0]].get("frame_skip", 4), dict(_OWN_FRAME_WRAPPERS[own[0]])
    elif "AtariPreprocessing" in wrappers:
        wrapper_skip = wrappers["AtariPreprocessing"].get("frame_skip", 4)
        settings = {"frames": "gymnasium", "max_pooled": True} if wrapper_skip > 1 else {"max_pooled": False}
    elif "MaxAndSkipObservation" in wrappers:
        wrapper_skip, settings = 1, {}
    elif emulator_skip == 1 and wrappers.keys() - _DESCRIBED_WRAPPERS - {"GrayscaleObservation"}:
        return {}  # a wrapper that we do not know may have skipped and pooled
    else:
        wrapper_skip, settings = 1, {"max_pooled": False}  # the emulator's own frame skip does not pool
    if "MaxAndSkipObservation" in wrappers:
        wrapper_skip *= wrappers["MaxAndSkipObservation"].get("skip", 4)
        settings["max_pooled"] = True
        if raw_screens:  # they are shrunk in colour as they are read, which is CleanRL's way
            settings["frames"] = "cleanrl"
    if emulator_skip is not None:
        settings["frame_skip"] = emulator_skip * wrapper_skip if isinstance(emulator_skip, int) else 0
    return settings


def _other_settings(spec: dict[str, Any], options: dict[str, Any], wrappers: dict[str, Any]) -> tuple[str, ...]:
    usual = registered_options(spec.get("id"))
    changed = [name for name in options if name not in _DESCRIBED_OPTIONS and options[name] != usual.get(name, False)]
    found = [f"{name}={options[name]}" for name in changed if usual]
    if spec.get("max_episode_steps"):
        found.append(f"max_episode_steps={spec['max_episode_steps']}")
    unknown = [name for name in wrappers if name not in _DESCRIBED_WRAPPERS]
    found += [f"the wrapper {name}" for name in unknown]
    if "AtariPreprocessing" in wrappers:
        if (no_ops := wrappers["AtariPreprocessing"].get("noop_max", 30)) != 30:
            found.append(f"noop_max={no_ops}")
    elif not unknown and not wrappers.keys() & _OWN_FRAME_WRAPPERS:
        found.append("noop_max=0")
    return tuple(found)
