"""Finding and importing a training script, for the commands and functions that are given one by name."""

import hashlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from rl_utils._upgrade.runs import needs_an_earlier_release
from rl_utils.errors import UserError

OUR_SCRIPTS = Path(__file__).parents[1] / "cleanrl_compressed"


def is_installed(file_name: str) -> bool:
    """Whether this is the name of one of our scripts."""
    return file_name in {path.name for path in OUR_SCRIPTS.glob("[!_]*.py")}


def import_file(path: Path) -> ModuleType:
    # A name of its own keeps the script from taking the place of a module with its file's name.
    name = f"_script_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec: Any = importlib.util.spec_from_file_location(name, path)
    if spec is None or not path.is_file():
        raise UserError(f"{path} is not a Python file")
    if needs_an_earlier_release(path.read_bytes()):
        raise UserError(f"{path} uses names of an earlier release: CHANGELOG.md says how to bring it up to date")
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module
