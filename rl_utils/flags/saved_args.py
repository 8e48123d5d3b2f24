"""`args.json`: the flags that a run keeps in its folder."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from rl_utils._display.escaping import without_local_paths
from rl_utils._files.atomic import check_version, read_json, write_json
from rl_utils._upgrade.flags import with_gained_flags
from rl_utils._version import VERSION
from rl_utils.flags import LoggingArgs, RunArgs, presets
from rl_utils.flags.hints import Role, declared_with

FILE = "args.json"
_VERSION = 1
NEVER_SAVED = declared_with(Role.NEVER_SAVED, RunArgs)
ACTIONS = declared_with(Role.ACTION, RunArgs) + declared_with(Role.ACTION, LoggingArgs)


def default(args: RunArgs, name: str) -> Any:
    if name in presets.values(args):
        return presets.values(args)[name]
    field = args.__dataclass_fields__[name]
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def values(args: Any) -> dict[str, Any]:
    """The flags worth saving, from a dataclass or any other object with attributes."""
    flags = {name: value for name, value in vars(args).items() if name[0] != "_" and name not in NEVER_SAVED}
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in flags.items()}


def defaults(args_class: Any, env_id: str | None, preset: str | None) -> dict[str, Any]:
    """For a report, which names a run by how it departs from these.

    plain: the script's defaults. preset: what the env and the preset put in their place.
    by_env: the flags that some env has a value of its own for.
    """
    fields = [field for field in dataclasses.fields(args_class) if field.default is not dataclasses.MISSING]
    of_env = args_class.env_defaults(env_id or "")
    return {
        "plain": {field.name: field.default for field in fields},
        "preset": of_env | args_class.presets.get(preset, {}),
        "by_env": sorted({name for values in (of_env, *args_class.env_presets.values()) for name in values}),
    }


def for_model_file(args: RunArgs, script: str | None) -> dict[str, Any]:
    """What a model needs when it travels without its folder. It may be published, so paths are cut short."""
    own_evaluation = [name for name in vars(args) if name.startswith("eval_") and not hasattr(RunArgs, name)]
    names = ("env_id", "seed", "preset", *args.env_flags, *args.network_flags, *own_evaluation)
    flags = {name: without_local_paths(value) for name, value in values(args).items() if name in names}
    return {"written_by": VERSION, "algorithm": args.algorithm, "script": script, **flags}


def write(folder: Path, args: Any, algorithm: str, script: str | None) -> None:
    header: dict[str, Any] = {
        "format_version": _VERSION,
        "written_by": VERSION,
        "algorithm": algorithm,
        "script": script,
    }
    if isinstance(args, RunArgs):
        header["defaults"] = defaults(type(args), args.env_id, getattr(args, "preset", None))
    write_json(folder / FILE, header | values(args))


def read(folder: Path) -> dict[str, Any]:
    saved = read_json(folder / FILE)
    check_version(folder / FILE, saved.get("format_version"), _VERSION)
    return with_gained_flags(saved)
