"""`sweep.json`: what a sweep is, and which of its trials have ended. Reports read it too."""

from pathlib import Path
from typing import Any

from rl_utils._files.atomic import check_version, read_json, write_json
from rl_utils.errors import UserError

FILE = "sweep.json"
_VERSION = 1


def read(folder: Path) -> dict[str, Any]:
    path = folder / FILE
    saved = read_json(path)
    check_version(path, saved.get("format_version"), _VERSION)
    for name in ("trials", "ended"):
        if not isinstance(saved.get(name), list):
            raise UserError(f"{path} has no valid list of {name!r}")
    for name in ("stop_steps", "stop_return"):
        if not isinstance(saved.get(name), int | float | None):
            raise UserError(f"{path} has no valid {name!r}")
    return saved


def write(folder: Path, definition: dict[str, Any], ended: list[int]) -> None:
    write_json(folder / FILE, {"format_version": _VERSION, **definition, "ended": ended})


def trial_folder(folder: Path, index: int) -> Path:
    return folder / f"trial-{index}"


def should_stop(step: int, score: float, stop_steps: int | None, stop_return: float | None) -> bool:
    """Whether an evaluation ends its trial, by `--stop-steps` or `--stop-return`."""
    long_enough = stop_steps is not None and step >= stop_steps
    good_enough = stop_return is not None and score >= stop_return
    return long_enough or good_enough
