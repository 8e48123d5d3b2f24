"""Presets: named sets of values that replace the defaults of a script's flags."""

import dataclasses
import inspect
from collections import defaultdict
from typing import Any, Self

import tyro

from rl_utils.flags.hints import flag_name


class _Applied(str):
    """A preset's or an env's name, with the values that the flags have from it. A copy of the flags carries them."""

    values: dict[str, Any]


class WithPresets:
    """A base for a dataclass of flags, which applies the chosen preset as the dataclass is made."""

    def __new__(cls, *_: Any, **flags: Any) -> Self:
        args = super().__new__(cls)
        vars(args)["_passed"] = set(flags)  # `__post_init__` cannot tell a default from that value passed on purpose.
        return args

    def __post_init__(self: Any) -> None:
        passed = vars(self).pop("_passed")
        carrier = "preset" if getattr(self, "preset", None) in self.presets else "env_id"
        before, after = getattr(getattr(self, carrier), "values", {}), values(self)
        if carrier == "env_id" and not (before or after):
            return
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        names = (before.keys() | after.keys()) & defaults.keys()
        if passed >= defaults.keys():  # `replace(Args(), preset=...)` and a bare `tyro.cli` pass even the defaults.
            passed = {name for name in names if getattr(self, name) != before.get(name, defaults[name])}
        vars(self).update({name: after.get(name, defaults[name]) for name in names - passed})
        vars(self)[carrier] = _Applied(getattr(self, carrier))
        getattr(self, carrier).values = after

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """For `copy` and `pickle`, which call `__new__` but not `__post_init__`."""
        vars(self).pop("_passed", None)
        vars(self).update(attributes)


def values(args: Any) -> dict[str, Any]:
    """What the env and the chosen preset set."""
    if not isinstance(args, WithPresets):
        return {}
    flags: Any = args
    return flags.env_defaults(flags.env_id) | flags.presets.get(getattr(flags, "preset", None), {})


def take_from(words: list[str], args_class: Any) -> tuple[Any, list[str]]:
    """The flags with the typed preset and env in place, for tyro to take as its defaults, and the other words."""
    if not hasattr(args_class, "env_defaults"):
        return tyro.MISSING_NONPROP, words
    presets, chosen, rest = args_class.presets, {}, list(words)
    while presets and "--preset" in rest[:-1] and rest[(at := rest.index("--preset")) + 1] in (*presets, "None"):
        chosen["preset"] = None if rest[at + 1] == "None" else rest[at + 1]
        del rest[at : at + 2]  # Any other value stays, for tyro to refuse.
    while "--env-id" in rest[:-1] and not rest[(at := rest.index("--env-id")) + 1].startswith("--"):
        chosen["env_id"] = rest[at + 1]
        del rest[at : at + 2]
    if not (presets or ("env_id" in chosen and args_class.env_defaults(chosen["env_id"]))):
        return tyro.MISSING_NONPROP, words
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
