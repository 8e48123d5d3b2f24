"""Presets: named sets of values that replace the defaults of a script's flags."""

import dataclasses
import inspect
import itertools
from collections import defaultdict
from typing import Any, Self

import tyro

from rl_utils.flags.hints import flag_name


class _Applied(str):
    """The name of a preset, with the values that the flags have from it already. A copy of the flags carries them."""

    values: dict[str, Any]


class WithPresets:
    """A base for a dataclass of flags, which applies the chosen preset as the dataclass is made."""

    def __new__(cls, *_: Any, **flags: Any) -> Self:
        args = super().__new__(cls)
        if getattr(cls, "presets", None):  # `__post_init__` cannot tell a default from that value passed on purpose.
            vars(args)["_passed"] = set(flags)
        return args

    def __post_init__(self: Any) -> None:
        passed = vars(self).pop("_passed", None)
        if passed is None or self.preset not in self.presets:
            return
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        before, after = getattr(self.preset, "values", {}), values(self)
        names = (before.keys() | after.keys()) & defaults.keys()
        if passed >= defaults.keys():  # `replace(Args(), preset=...)` and a bare `tyro.cli` pass even the defaults.
            passed = {name for name in names if getattr(self, name) != before.get(name, defaults[name])}
        vars(self).update({name: after.get(name, defaults[name]) for name in names - passed})
        vars(self)["preset"] = _Applied(self.preset)
        self.preset.values = after


def values(args: Any) -> dict[str, Any]:
    """What the env and the chosen preset set. It is empty if the script has no presets, or none is chosen."""
    preset = getattr(args, "presets", {}).get(getattr(args, "preset", None))
    return {} if preset is None else getattr(args, "env_presets", {}).get(getattr(args, "env_id", None), {}) | preset


def take_from(words: list[str], args_class: type) -> tuple[Any, list[str]]:
    """The flags with the typed preset in place, for tyro to take as its defaults, and the rest of the command line."""
    presets = getattr(args_class, "presets", None)
    if not presets:
        return tyro.MISSING_NONPROP, words
    chosen, rest = {}, list(words)
    while "--preset" in rest[:-1] and rest[(at := rest.index("--preset")) + 1] in (*presets, "None"):
        chosen["preset"] = None if rest[at + 1] == "None" else rest[at + 1]
        del rest[at : at + 2]  # Any other value stays, for tyro to refuse.
    for word, value in itertools.pairwise(rest):
        if word == "--env-id":
            chosen["env_id"] = value
    fields = dataclasses.fields(args_class)
    required = {f.name: tyro.MISSING for f in fields if f.default is f.default_factory is dataclasses.MISSING}
    return args_class(**required | chosen), rest


def _as_flags(preset: dict[str, Any]) -> str:
    shown = {flag: " ".join(map(str, value)) if isinstance(value, tuple) else value for flag, value in preset.items()}
    return ", ".join(f"{flag_name(flag)} {value}" for flag, value in shown.items())


def description(args_class: type) -> str | None:
    """The top of `--help`, with a list of what each preset sets. None leaves it to tyro."""
    envs_of = defaultdict(list)
    for env_id, preset in getattr(args_class, "env_presets", {}).items():
        envs_of[_as_flags(preset)].append(env_id)
    paragraphs = [f"--env-id {', '.join(env_ids)} sets: {settings}." for settings, env_ids in envs_of.items()]
    for name, preset in getattr(args_class, "presets", {}).items():
        if preset:
            paragraphs.append(f"--preset {name} sets: {_as_flags(preset)}. A flag typed beside it wins.")
    return "\n\n".join([inspect.getdoc(args_class) or "", *paragraphs]) if paragraphs else None
