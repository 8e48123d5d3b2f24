"""Which code a run used besides its script: the user's own modules, the git commit, and the source of `rl_utils`."""

import ast
import functools
import hashlib
import os
import subprocess
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

_OUR_PACKAGE = Path(__file__).resolve().parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_GIT_PATIENCE = 10  # seconds


def digest(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:16]


@functools.cache
def library_digest() -> str:
    """It tells two copies of `rl_utils` apart where the version cannot, as in a clone that its user edits."""
    return digest(b"".join(path.read_bytes() for path in sorted(_OUR_PACKAGE.rglob("*.py")) if path.is_file()))


def own_modules(script: Path | None, env_id: str) -> dict[str, Path]:
    """The user's modules that are loaded for this script and env, under names such as `envs/maze.py`.

    A process may have loaded much else, in a notebook or under a test runner. So we start from the script and from
    the module in the env's id, and follow the import statements.
    """
    packages = _loaded_packages()
    found: dict[str, Path] = {}
    wanted = [env_id.partition(":")[0].partition(".")[0]] if ":" in env_id else []
    if script and not _is_installed(script):
        wanted += _imported_packages(script)
        # No statement names what `importlib` loads, so all that lies beside a user's script counts too.
        if script.parent.name != "cleanrl_compressed":
            for package, files in packages.items():
                if any(_is_beside(script, name, path) for name, path in files.items()):
                    wanted.append(package)
    while wanted:
        for name, path in packages.pop(wanted.pop(), {}).items():
            found[name] = path
            wanted += _imported_packages(path)
    return {name: found[name] for name in sorted(found) if found[name] != script}


def git_commit(files: list[Path]) -> str | None:
    """The commit of the first of these files that is in a git repo. It ends in `-dirty` if the repo has edits."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    for folder in dict.fromkeys(path.parent for path in files if not _is_installed(path)):
        try:
            result = subprocess.run(
                command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_PATIENCE
            )
        except (OSError, subprocess.TimeoutExpired):  # A run needs no git.
            return None
        # Lines about the branch start with "#", and every other line is an edited file.
        lines = result.stdout.decode(errors="replace").splitlines()
        if result.returncode == 0 and lines[0] != "# branch.oid (initial)":
            is_dirty = any(not line.startswith("#") for line in lines)
            return lines[0].removeprefix("# branch.oid ") + ("-dirty" if is_dirty else "")
    return None


def _loaded_packages() -> dict[str, dict[str, Path]]:
    """For each top-level package or module that pip did not install, the files that are loaded from it."""
    packages: dict[str, dict[str, Path]] = defaultdict(dict)
    for name, module in list(sys.modules.items()):
        parts = name.split(".")
        if not (issubclass(type(module), ModuleType) and all(map(str.isidentifier, parts))):
            continue
        if parts[0] in ("__main__", "__mp_main__", "rl_utils"):
            continue
        file = object.__getattribute__(module, "__dict__").get("__file__")  # `getattr` would load a lazy module.
        if not (isinstance(file, str) and file.endswith(".py") and os.path.isabs(file)) or _is_installed(Path(file)):
            continue
        path = Path(file).resolve()
        if path.is_file() and not _is_installed(path):
            packages[parts[0]]["/".join(parts) + ("/__init__.py" if path.stem == "__init__" else ".py")] = path
    return packages


def _is_installed(path: Path) -> bool:
    return "site-packages" in path.parts or "dist-packages" in path.parts or path.is_relative_to(_STANDARD_LIBRARY)


def _is_beside(script: Path, name: str, path: Path) -> bool:
    """Whether a module was imported from the script's folder, or belongs to the same package as the script."""
    return path == script.parent / name or path.parent == script.parent


def _imported_packages(path: Path) -> Iterator[str]:
    """The top-level names in a file's import statements."""
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):  # It has been edited since it was imported.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
