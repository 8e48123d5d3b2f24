"""Presets: named sets of values that replace the defaults of a script's flags."""

import dataclasses
import inspect
from typing import Any, Self

from rl_utils._flag_types import flag_name


class WithPresets:
    """A base for a dataclass of flags, which applies the chosen preset as the dataclass is made."""

    def __new__(cls, *_: Any, **flags: Any) -> Self:
        args = super().__new__(cls)
        if getattr(cls, "presets", None):  # `__post_init__` cannot tell a default from that value passed on purpose.
            vars(args)["_passed"] = set(flags)
        return args

    def __post_init__(self) -> None:
        if "_passed" in vars(self):
            _apply(self, vars(self).pop("_passed"))


def values(args: Any) -> dict[str, Any]:
    """What the chosen preset sets. It is empty if the script has no presets, or none is chosen."""
    return getattr(args, "presets", {}).get(getattr(args, "preset", None), {})


def _apply(args: Any, passed: set[str]) -> None:
    """Set the preset's values, except for the flags that the caller of `Args(...)` chose."""
    preset = values(args)
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    if passed >= defaults.keys():
        # tyro and dataclasses.replace pass every flag, so the values must tell which ones were chosen.
        changes = [name for name in preset if preset[name] != defaults[name]]
        in_place = [name for name in changes if getattr(args, name) == preset[name]]
        if 2 * len(in_place) > len(changes):  # This is a copy of flags that have the preset already.
            return
        passed = {name for name in preset if getattr(args, name) != defaults[name]}
    replaced = {name: getattr(args, name) for name in preset if name not in passed}
    for name in replaced:
        setattr(args, name, preset[name])
    if replaced:
        vars(args)["_replaced_by_preset"] = replaced


def let_typed_flags_win(args: Any, typed: set[str]) -> None:
    """A flag that was typed with its default value looked unchosen to `_apply`, so put its value back."""
    for name, value in vars(args).get("_replaced_by_preset", {}).items():
        if name in typed:
            setattr(args, name, value)


def description(args_class: type) -> str | None:
    """The top of `--help`, with a list of what each preset sets. None leaves it to tyro."""
    paragraphs = []
    for name, preset in getattr(args_class, "presets", {}).items():
        settings = ", ".join(f"{flag_name(flag)} {value}" for flag, value in preset.items())
        paragraphs.append(f"--preset {name} sets: {settings}. A flag typed beside it wins.")
    return "\n\n".join([inspect.getdoc(args_class) or "", *paragraphs]) if paragraphs else None
