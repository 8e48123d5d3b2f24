"""The defaults of a script's flags, read from its text. A report never runs code that it finds in a run folder."""

import ast
import functools
from pathlib import Path
from typing import Any

from rl_utils.report._runs import Result
from rl_utils.sweep._plan import OUR_SCRIPTS


def script_source(result: Result) -> bytes | None:
    """The copy of its script that a run keeps, if that is still there."""
    return _read(result.folder / _script_name(result))


def defaults(result: Result) -> dict[str, Any]:
    """The plain defaults in the `Args` of a run's script, or else of the installed script with that name."""
    source = script_source(result) or _read(OUR_SCRIPTS / _script_name(result))
    return _parse(source) if source else {}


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
    classes = [node for node in module.body if isinstance(node, ast.ClassDef) and node.name == "Args"]
    found = {}
    for field in classes[0].body if classes else []:
        if isinstance(field, ast.AnnAssign) and field.value is not None:
            try:
                found[ast.unparse(field.target)] = ast.literal_eval(field.value)
            except ValueError:  # It is computed, so we cannot know it without running the script.
                continue
    return found
