"""Finding the model that a user means: a file, a run folder or a Hub repo id."""

import re
from pathlib import Path

from rl_utils._folder import MODEL_SUFFIX, find_model
from rl_utils.errors import UserError


def is_repo_id(source: str) -> bool:
    """A mistyped path such as `runs/x` must not be sent to the Hub, so an owner that is a folder here is no owner."""
    path = Path(source)
    shaped = re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", source) is not None and not source.endswith(MODEL_SUFFIX)
    return shaped and path.parts[0] != "runs" and not path.parent.exists()


def locate(source: str) -> Path:
    """The model file. Its `args.json`, if it has one, is beside it."""
    if is_repo_id(source):
        from rl_utils import huggingface

        return huggingface.pull_from_hub(source)
    path = Path(source).expanduser()
    if not (source and path.exists()):
        raise UserError(f"{source!r} is not a model file, a run folder or a Hub repo id (owner/name)")
    return find_model(path) if path.is_dir() else path
