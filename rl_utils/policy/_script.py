"""Finding the script whose networks a model's weights belong to."""

import importlib
import importlib.util
import sys
import zlib
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any

from rl_utils.errors import UserError

_PACKAGE = "cleanrl_compressed"


def find_script(given: Any, saved_name: str | None) -> Any:
    """The script that the user gave, or else the installed one of that name. The run's own copy is never run."""
    if given is None:
        return _installed(saved_name or "")
    if isinstance(given, PathLike) or (isinstance(given, str) and given.endswith(".py")):
        return _from_file(Path(given).expanduser())
    return importlib.import_module(given) if isinstance(given, str) else given


def check_names(script: Any) -> None:
    if missing := [name for name in ("Args", "make_model", "act") if not hasattr(script, name)]:
        raise UserError(
            f"{getattr(script, '__file__', 'the script')} has no {' and no '.join(missing)}, which a policy needs: "
            "docs/new-algorithm.md shows how to write them"
        )


def _installed(name: str) -> ModuleType:
    stem = name.removesuffix(".py")
    if not stem.isidentifier() or stem.startswith("_") or importlib.util.find_spec(f"{_PACKAGE}.{stem}") is None:
        raise UserError(
            f"this model was trained by {name or 'a script of your own'}, which is not one of ours. "
            "If you trust that script, give its path as script="
        )
    return importlib.import_module(f"{_PACKAGE}.{stem}")


def _from_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UserError(f"there is no script at {path}")
    # A name of its own keeps the script from taking the place of a module with its file's name.
    name = f"_policy_script_{zlib.crc32(bytes(path.resolve())):08x}"
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, folder := str(path.resolve().parent))  # As when it is run, it may import the files beside it.
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.remove(folder)
    return module
