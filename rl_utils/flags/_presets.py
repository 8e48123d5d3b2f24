"""Presets: named sets of values that replace the defaults of a script's flags."""

import dataclasses
import inspect
from typing import Any, Self

import tyro

from rl_utils.flags._types import flag_name


class _Applied(str):
    """The name of a preset whose values the flags have already. A copy of the flags carries this mark along."""


class WithPresets:
    """A base for a dataclass of flags, which applies the chosen preset as the dataclass is made."""

    def __new__(cls, *_: Any, **flags: Any) -> Self:
        args = super().__new__(cls)
        if getattr(cls, "presets", None):  # `__post_init__` cannot tell a default from that value passed on purpose.
            vars(args)["_passed"] = set(flags)
        return args

    def __post_init__(self: Any) -> None:
        passed = vars(self).pop("_passed", None)
        if passed is None or not values(self) or isinstance(self.preset, _Applied):
            return
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        if passed >= defaults.keys():  # `replace(Args(), preset=...)` and a bare `tyro.cli` pass even the defaults.
            passed = {name for name in values(self) if getattr(self, name) != defaults[name]}
        vars(self).update({name: value for name, value in values(self).items() if name not in passed})
        vars(self)["preset"] = _Applied(self.preset)


def values(args: Any) -> dict[str, Any]:
    """What the chosen preset sets. It is empty if the script has no presets, or none is chosen."""
    return getattr(args, "presets", {}).get(getattr(args, "preset", None), {})


def take_from(words: list[str], args_class: type) -> tuple[Any, list[str]]:
    """The flags with the typed preset in place, for tyro to take as its defaults, and the rest of the command line."""
    presets = getattr(args_class, "presets", None)
    if not presets:
        return tyro.MISSING_NONPROP, words
    chosen, rest = {}, list(words)
    while "--preset" in rest[:-1] and rest[(at := rest.index("--preset")) + 1] in (*presets, "None"):
        chosen["preset"] = None if rest[at + 1] == "None" else rest[at + 1]
        del rest[at : at + 2]  # Any other value stays, for tyro to refuse.
    fields = dataclasses.fields(args_class)
    required = {f.name: tyro.MISSING for f in fields if f.default is f.default_factory is dataclasses.MISSING}
    return args_class(**required | chosen), rest


def description(args_class: type) -> str | None:
    """The top of `--help`, with a list of what each preset sets. None leaves it to tyro."""
    paragraphs = []
    for name, preset in getattr(args_class, "presets", {}).items():
        settings = ", ".join(f"{flag_name(flag)} {value}" for flag, value in preset.items())
        paragraphs.append(f"--preset {name} sets: {settings}. A flag typed beside it wins.")
    return "\n\n".join([inspect.getdoc(args_class) or "", *paragraphs]) if paragraphs else None
