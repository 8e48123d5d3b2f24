"""What a model was trained on: the spaces, and the wrappers that lie between the user's env and the network.

    the network  <->  wrappers that we can rebuild  <->  the base: the bare env, and any other wrappers

A deployed policy takes the base's observations, and gives the base's actions. It does the rest itself.
"""

import copy
import dataclasses
import itertools
import pkgutil
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from rl_utils._files.atomic import is_plain
from rl_utils.envs import normalisers, spaces
from rl_utils.envs.guard import is_guard, layers
from rl_utils.errors import UserError, notice
from rl_utils.observations import flatten

# The only classes that a model file can have us build. Each reads nothing of an env but its spaces and its results.
_REBUILT = {
    "ActionMasks": "rl_utils.inputs:ActionMasks",
    "ActionRepeat": "rl_utils.pixels:ActionRepeat",
    "AppendActionAndReward": "rl_utils.pomdp:AppendActionAndReward",
    "ClipAction": "gymnasium.wrappers:ClipAction",
    "FlatActions": "rl_utils.inputs:FlatActions",
    "FlattenObservation": "gymnasium.wrappers:FlattenObservation",
    "FrameStackObservation": "gymnasium.wrappers:FrameStackObservation",
    "GrayscaleObservation": "gymnasium.wrappers:GrayscaleObservation",
    "Inputs": "rl_utils.robots:Inputs",
    "NamedInputs": "rl_utils.inputs:NamedInputs",
    "NormalizeObservation": "gymnasium.wrappers:NormalizeObservation",
    "Pictures": "rl_utils.pixels:Pictures",
    "RescaleAction": "gymnasium.wrappers:RescaleAction",
    "ResizeObservation": "gymnasium.wrappers:ResizeObservation",
    "ScaleByBounds": "rl_utils.pomdp:ScaleByBounds",
    "SingleInput": "rl_utils.inputs:SingleInput",
    "UnitActions": "rl_utils.pixels:UnitActions",
}
# These change neither observations nor actions.
_NEUTRAL = (gym.wrappers.RecordEpisodeStatistics, gym.wrappers.NormalizeReward, gym.RewardWrapper)


@dataclass(kw_only=True)
class Description:
    """The spaces are kept as plain data, in the form of `spaces.to_plain`."""

    network_observation_space: dict[str, Any]
    network_action_space: dict[str, Any]
    observation_space: dict[str, Any]  # the base's
    action_space: dict[str, Any]
    wrappers: list[tuple[str, dict[str, Any]]] = field(default_factory=list)  # names and arguments, from the inside out
    statistics: normalisers.Statistics = field(default_factory=list)
    has_action_mask: bool = False
    added_wrappers: list[str] = field(default_factory=list)  # others' that `make_env` adds, to observations or actions

    def plain(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def renamed(self, names: dict[str, str]) -> "Description":
        """The same with other names for some of the observation's keys."""
        if not names:
            return self

        def rename(plain: dict[str, Any]) -> dict[str, Any]:
            parts = flatten(spaces.from_plain(plain))
            return spaces.to_plain(gym.spaces.Dict({names.get(key, key): part for key, part in parts.items()}))

        wrappers = copy.deepcopy(self.wrappers)
        for _, arguments in wrappers:
            if "observation_keys" in arguments:
                arguments["observation_keys"] = [names.get(key, key) for key in arguments["observation_keys"]]
        network, base = rename(self.network_observation_space), rename(self.observation_space)
        return dataclasses.replace(self, network_observation_space=network, observation_space=base, wrappers=wrappers)

    def rebuild(self, base: gym.Env) -> gym.Env:
        """The wrappers around `base`, with training's statistics, frozen."""
        env = base
        for name, arguments in self.wrappers:
            if name not in _REBUILT:
                raise UserError(f"the model needs a wrapper {name}, which this release lacks: upgrade the package")
            # JSON has turned each tuple into a list.
            values = {key: tuple(value) if isinstance(value, list) else value for key, value in arguments.items()}
            env = pkgutil.resolve_name(_REBUILT[name])(env, **values)
        count = [name for name, _ in self.wrappers].count("NormalizeObservation")
        normalisers.set_statistics(env, self.statistics[:count], frozen=True)
        return env

    def check_against(self, other: "Description", whose: str, needs_its_wrappers: bool = False) -> None:
        """Refuse an env or a dataset that the model's network would misread, and name all that differs.

        A model that goes on training can learn to do without a wrapper. One that is only evaluated cannot.
        """
        lacking = [name for name in self.added_wrappers if name not in other.added_wrappers]
        if lacking and needs_its_wrappers:
            raise UserError(
                f"the model was trained behind {', '.join(lacking)}, which this make_env lacks: "
                "use the script that trained it, which load_policy takes as script="
            )
        observations, others = (spaces.from_plain(each.network_observation_space) for each in (self, other))
        problems = spaces.differing_keys(observations, others, whose)
        if not isinstance(observations, gym.spaces.Dict):  # The wrappers have joined the parts, in the order of names.
            bases = [spaces.from_plain(each.observation_space) for each in (self, other)]
            if all(isinstance(base, gym.spaces.Dict) for base in bases):
                problems += spaces.differing_keys(bases[0], bases[1], whose)
        if problems and isinstance(observations, gym.spaces.Dict) and "Inputs" in dict(other.wrappers):
            problems[-1] += " (--rename MODELS=OTHERS matches them, and --observation-keys leaves some out)"
        problems += spaces.differing_parts(observations, others, whose)
        actions, other_actions = (
            spaces.in_words(spaces.from_plain(each.network_action_space)) for each in (self, other)
        )
        if actions != other_actions:
            problems.append(f"the actions are {actions} for the model, and {other_actions} for {whose}")
        if problems:
            raise UserError(f"the model does not fit {whose}: {'; '.join(problems)}")
        if self.action_space != other.action_space and self.action_space["type"] == other.action_space["type"] == "Box":
            ranges = [f"from {each.action_space['low']} to {each.action_space['high']}" for each in (self, other)]
            if ranges[0] != ranges[1]:
                notice(f"the model was trained with an action range {ranges[0]}, and that of {whose} is {ranges[1]}")


def of_spaces(observation_space: gym.Space, action_space: gym.Space) -> Description:
    """For a network that takes these spaces as they are."""
    observations, actions = spaces.to_plain(observation_space), spaces.to_plain(action_space)
    return Description(
        network_observation_space=observations,
        network_action_space=actions,
        observation_space=observations,
        action_space=actions,
    )


def of_env(env: gym.Env) -> Description:
    """For an env as `build_env` gives it. The statistics are left to the caller, who may have several envs."""
    base, wrappers = split(env)
    return Description(
        network_observation_space=spaces.to_plain(env.observation_space),
        network_action_space=spaces.to_plain(env.action_space),
        observation_space=spaces.to_plain(base.observation_space),
        action_space=spaces.to_plain(base.action_space),
        wrappers=wrappers,
        has_action_mask=any(vars(layer).get("has_seen_a_mask", False) for layer in layers(env)),
        added_wrappers=_added_wrappers(env),
    )


def _added_wrappers(env: gym.Env) -> list[str]:
    """Our own wrappers are left out, since they follow from the flags."""
    outside_gym_make = itertools.takewhile(
        lambda layer: not isinstance(layer, gym.wrappers.OrderEnforcing), layers(env)
    )
    return [
        type(layer).__name__
        for layer in outside_gym_make
        if isinstance(layer, gym.ObservationWrapper | gym.ActionWrapper)
        if not type(layer).__module__.startswith("rl_utils.")
    ]


def split(env: gym.Env) -> tuple[gym.Env, list[tuple[str, dict[str, Any]]]]:
    """The base, and the name and the arguments of each wrapper around it, from the inside out."""
    if env.has_wrapper_attr("ale"):  # A lost life empties the stack of frames, and only the emulator knows of that.
        return env, []
    wrappers: list[tuple[str, dict[str, Any]]] = []
    base: Any = env
    while True:
        if (arguments := _arguments(base)) is not None:
            wrappers.insert(0, (type(base).__name__, arguments))
        elif not (is_guard(base) or isinstance(base, _NEUTRAL)):
            return base, wrappers
        base = base.env


def _arguments(layer: Any) -> dict[str, Any] | None:
    """What the wrapper can be built again from, or None if it cannot be."""
    path = _REBUILT.get(type(layer).__name__)
    if path is None or type(layer) is not pkgutil.resolve_name(path) or vars(layer).get("renders"):
        return None
    saved = vars(layer).get("_saved_kwargs", {})
    arguments = {name: value.tolist() if isinstance(value, np.generic) else value for name, value in saved.items()}
    return arguments if is_plain(arguments) else None
