"""The defaults of a run's flags. A report never runs code that it finds in a run folder."""

import functools
from typing import Any

from rl_utils.flags import saved_args
from rl_utils.report._runs import Result
from rl_utils.sweep.planning import OUR_SCRIPTS, import_script


def defaults(result: Result) -> dict[str, Any]:
    """The plain defaults in the `Args` of a run's script."""
    return _saved(result).get("plain", {})


def usual_values(result: Result) -> dict[str, Any]:
    """What the run's flags would be if only its env and its preset had been given."""
    return defaults(result) | _saved(result).get("preset", {})


def set_by_env(result: Result) -> set[str]:
    """The flags whose usual value depends on the env."""
    return set(_saved(result).get("by_env", ()))


def _saved(result: Result) -> dict[str, Any]:
    """The defaults that the run saved. If it has none, those of the installed script with its script's name."""
    if "defaults" in result.flags:
        return result.flags["defaults"]
    args_class = _installed_args(result.script_name)
    return saved_args.defaults(args_class, result.flags.get("env_id"), result.flags.get("preset")) if args_class else {}


@functools.cache
def _installed_args(script_name: str) -> Any:
    path = OUR_SCRIPTS / script_name
    return import_script(path).Args if path.is_file() and not script_name.startswith("_") else None
