"""`args.json`: the flags that a run keeps in its folder."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from rl_utils._files.atomic import check_version, read_json, write_json
from rl_utils._version import VERSION
from rl_utils.flags import LoggingArgs, RunArgs, _presets
from rl_utils.flags._types import Role, declared_with

FILE = "args.json"
_VERSION = 1
NEVER_SAVED = declared_with(Role.NEVER_SAVED, RunArgs)
ACTIONS = declared_with(Role.ACTION, RunArgs) + declared_with(Role.ACTION, LoggingArgs)


def default(args: RunArgs, name: str) -> Any:
    if name in _presets.values(args):
        return _presets.values(args)[name]
    field = args.__dataclass_fields__[name]
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def values(args: Any) -> dict[str, Any]:
    """The flags worth saving, from a dataclass or any other object with attributes."""
    flags = {name: value for name, value in vars(args).items() if name[0] != "_" and name not in NEVER_SAVED}
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in flags.items()}


def write(folder: Path, args: Any, algorithm: str, script: str | None) -> None:
    header = {"format_version": _VERSION, "written_by": VERSION, "algorithm": algorithm, "script": script}
    write_json(folder / FILE, header | values(args))


def read(folder: Path) -> dict[str, Any]:
    saved = read_json(folder / FILE)
    check_version(folder / FILE, saved.get("format_version"), _VERSION)
    return saved
