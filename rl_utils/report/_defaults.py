"""The defaults of a script's flags, read from its text. A report never runs code that it finds in a run folder."""

import ast
import dataclasses
import functools
from contextlib import suppress
from pathlib import Path
from typing import Any

from rl_utils.offline import OfflineArgs
from rl_utils.report._runs import Result
from rl_utils.sweep._plan import OUR_SCRIPTS

# The data's flags come from a base. Those that are empty by default name or follow the data, and have no usual value.
_OFFLINE = {field.name: field.default for field in dataclasses.fields(OfflineArgs) if field.default}


def script_source(result: Result) -> bytes | None:
    """The copy of its script that a run keeps, if that is still there."""
    return _read(result.folder / _script_name(result))


def defaults(result: Result) -> dict[str, Any]:
    """The plain defaults in the `Args` of a run's script, or else of the installed script with that name."""
    source = script_source(result) or _read(OUR_SCRIPTS / _script_name(result))
    return _parse(source) if source else {}


def usual_values(result: Result) -> dict[str, Any]:
    """What the run's flags would be if only its env and its preset had been given."""
    found = defaults(result)
    for_env = found.get("env_presets", {}).get(result.flags.get("env_id"), {})
    return found | for_env | found.get("presets", {}).get(result.flags.get("preset"), {})


def set_by_env(result: Result) -> set[str]:
    """The flags whose usual value depends on the env."""
    return {name for preset in defaults(result).get("env_presets", {}).values() for name in preset}


def _script_name(result: Result) -> str:
    return Path(str(result.flags.get("script"))).name


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes() if path.is_file() else None
    except OSError:
        return None


@functools.lru_cache(maxsize=64)  # Most runs of a study have the same script.
def _parse(source: bytes) -> dict[str, Any]:
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError):
        return {}
    constants: dict[str, Any] = {}
    for node in module.body:
        if isinstance(node, ast.ClassDef) and node.name == "Args":
            found = dict(_OFFLINE) if any("OfflineArgs" in ast.unparse(base) for base in node.bases) else {}
            for statement in node.body:
                found |= _assigned(statement, constants)
            return found
        constants |= _assigned(node, constants)
    return {}


def _assigned(statement: ast.stmt, constants: dict[str, Any]) -> dict[str, Any]:
    """The name and the value, if this assigns one that can be known without running the script."""
    match statement:
        case ast.AnnAssign(ast.Name(name), _, ast.expr() as value) | ast.Assign([ast.Name(name)], value):
            with suppress(ValueError, KeyError, TypeError):
                return {name: _value(value, constants)}
    return {}


def _value(node: ast.expr, constants: dict[str, Any]) -> Any:
    """Presets are written as literals, names of earlier constants, and unions of those."""
    match node:
        case ast.Name(name):
            return constants[name]
        case ast.BinOp(left, ast.BitOr(), right):
            return _value(left, constants) | _value(right, constants)
        case ast.Dict(keys, values):
            found: dict[Any, Any] = {}
            for key, value in zip(keys, values, strict=True):
                found |= {_value(key, constants): _value(value, constants)} if key else _value(value, constants)
            return found
    return ast.literal_eval(node)
