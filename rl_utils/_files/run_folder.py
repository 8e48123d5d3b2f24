"""The files in a run's folder, for all who read one."""

from pathlib import Path
from typing import Any

from rl_utils._files.atomic import check_version, read_json
from rl_utils.errors import UserError

CHECKPOINT, STATUS, BEST_MODEL, MODEL_SUFFIX = "checkpoint.zip", "status.json", "best.cleanrl_model", ".cleanrl_model"
EVENTS = "events.out.tfevents.*"
MODULES = "modules"  # the folder for copies of the user's own modules
EARLIER_COPY = ".before-"  # follows the name of a script or module that had changed when its run resumed
STATUS_VERSION = 1


def best_model(folder: Path) -> Path:
    """A run folder's best model, else its latest."""
    if (folder / BEST_MODEL).is_file():
        return folder / BEST_MODEL
    models = sorted(folder.glob("*" + MODEL_SUFFIX))
    if len(models) != 1:
        raise UserError(f"{folder} holds {'several models: name one' if models else f'no {MODEL_SUFFIX} file'}")
    return models[0]


def read_status(folder: Path) -> dict[str, Any]:
    if not (folder / STATUS).exists():
        return {}
    status = read_json(folder / STATUS)
    check_version(folder / STATUS, status.get("format_version"), STATUS_VERSION)
    return status
