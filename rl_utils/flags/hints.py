"""Reading the annotations of an `Args` class, and checking values against the rules in them."""

import contextlib
import dataclasses
import enum
import inspect
import re
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from rl_utils.errors import UserError


@dataclass(frozen=True)
class Rule:
    text: str
    holds: Callable[[Any], bool]


def at_most(limit: int) -> Rule:
    return Rule(f"at most {limit:,}", lambda value: value <= limit)


@dataclass(frozen=True)
class Switch:
    """A flag that takes a value but may also be typed bare: the values of `--flag` and `--no-flag`."""

    on: str
    off: str


class Role(enum.Enum):
    """What a flag is to a saved run. `flags/__init__.py` explains each where it names the type that carries it."""

    ENV = enum.auto()
    NETWORK = enum.auto()
    CLEANRL_FRAMES = enum.auto()
    SB3_FRAMES = enum.auto()
    FRAME_SKIP = enum.auto()
    FREE_ON_RESUME = enum.auto()
    ACTION = enum.auto()
    NEVER_SAVED = enum.auto()


def declared_with(role: Role, args_class: type) -> tuple[str, ...]:
    """The flags to which this very class, and not a base of it, gives that role."""
    with contextlib.suppress(NameError):  # An annotation that is text may name something that is not defined yet.
        hints = inspect.get_annotations(args_class, eval_str=True)
        return tuple(name for name, hint in hints.items() if role in getattr(hint, "__metadata__", ()))
    return ()


FileName = Annotated[
    str, Rule("usable as a file name", lambda value: re.fullmatch(r'[^\x00-\x1f<>:"/\\|?*]+', value) is not None)
]


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def flag_hints(args_class: type) -> dict[str, Any]:
    """The annotation of each flag. A script's plain `exp_name: str` keeps the rule of the flag it overrides."""
    hints = typing.get_type_hints(args_class, include_extras=True)
    return {f.name: FileName if f.name == "exp_name" else hints[f.name] for f in dataclasses.fields(args_class)}


def check_values(args: Any) -> None:
    for name, hint in flag_hints(type(args)).items():
        if problem := _problem(getattr(args, name), hint):
            raise UserError(f"{flag_name(name)} must be {problem}, not {getattr(args, name)!r}")


def hint_parts(hint: Any) -> list[Any]:
    """An annotation and all that is nested in it: types, rules and switches."""
    return [hint, *(part for inner in typing.get_args(hint) for part in hint_parts(inner))]


def _problem(value: Any, hint: Any) -> str | None:
    """What the value should have been, or None if it fits. Saved flags come from files, so types are checked too."""
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        broken = (rule.text for rule in inner[1:] if isinstance(rule, Rule) and not rule.holds(value))
        return _problem(value, inner[0]) or next(broken, None)
    if origin in (typing.Union, types.UnionType):
        problems = [_problem(value, option) for option in inner]
        return problems[0] if all(problems) else None
    if origin is Literal:
        return None if value in inner else "one of " + ", ".join(map(str, inner))
    if origin in (list, tuple):
        if not isinstance(value, list | tuple):
            return "a list"
        one_kind = origin is list or inner[1:] == (...,)
        return next(filter(None, (_problem(item, inner[0]) for item in value)), None) if one_kind else None
    kinds: dict[Any, tuple[Any, str]] = {
        int: (typing.SupportsIndex, "a whole number"),
        float: (typing.SupportsFloat, "a number"),
        bool: (bool, "true or false"),
        str: (str, "text"),
        dict: (dict, "a dict"),
        types.NoneType: (types.NoneType, "None"),
    }
    kind, description = kinds.get(hint, (object, ""))
    return None if isinstance(value, kind) else description
