"""What the files in a Hub repo are: which of them a push of ours wrote, and which one is the model.

A push records what it wrote in the repo's `args.json`, under "pushed":

    {"model": "dqn.cleanrl_model", "files": ["README.md", ...], "bare": false}

A bare model is one that came with no run folder, so nothing is known of its training.
"""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from rl_utils._files.atomic import read_json
from rl_utils._files.run_folder import BEST_MODEL, CHECKPOINT, MODEL_SUFFIX
from rl_utils._upgrade.runs import record_of_first_push
from rl_utils.errors import UserError
from rl_utils.flags import saved_args

CARD = "README.md"
VIDEO = "replay.mp4"
RECORD = "pushed"

# SB3's zoo puts its logs in the first of these, beside the model.
_ZIPS_THAT_ARE_NO_MODEL = ("train_eval_metrics.zip", CHECKPOINT)


class Push(NamedTuple):
    """What an earlier push wrote."""

    model: str
    files: list[str]


def peek(hub: Any, repo_id: str, name: str) -> bytes:
    """The content of a small file. It stays out of the cache, where it would be taken to belong with a model."""
    with tempfile.TemporaryDirectory() as scratch:
        return Path(hub.hf_hub_download(repo_id, name, cache_dir=scratch)).read_bytes()


def remote_flags(hub: Any, repo_id: str, names: list[str]) -> dict[str, Any]:
    """The repo's `args.json`, or nothing if it has none of ours. `names` lists the repo's files."""
    if saved_args.FILE not in names:
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, saved_args.FILE)
        path.write_bytes(peek(hub, repo_id, saved_args.FILE))
        try:
            return local_flags(path.parent)
        except UserError as error:
            raise UserError(str(error).replace(scratch, repo_id)) from error


def local_flags(folder: Path) -> dict[str, Any]:
    """A folder's `args.json`, or nothing if it has none of ours. Other programs use that name too."""
    path = folder / saved_args.FILE
    if not path.is_file() or "format_version" not in read_json(path):
        return {}
    return saved_args.read(folder)


def is_bare(flags: dict[str, Any]) -> bool:
    """Whether an `args.json` was written for a bare model."""
    record = flags.get(RECORD)
    return isinstance(record, dict) and bool(record.get("bare"))


def earlier_push(flags: dict[str, Any], names: list[str]) -> Push | None:
    """The push that wrote these flags, with those of its files that are still in the repo."""
    record = flags.get(RECORD)
    if not (isinstance(record, dict) and isinstance(record.get("files"), list)):
        record = record_of_first_push(flags, names)
    if record is None:
        return None
    return Push(str(record.get("model")), [name for name in names if name in record["files"]])


def choose_model(repo_id: str, flags: dict[str, Any], names: list[str]) -> str:
    """The model that we pushed; else the repo's best or only `.cleanrl_model`; else its SB3 model."""
    push = earlier_push(flags, names)
    if push and push.model in names:
        return push.model
    if BEST_MODEL in names:
        return BEST_MODEL
    top_level = [name for name in names if "/" not in name]
    models = [name for name in top_level if name.endswith(MODEL_SUFFIX)]
    if not models:
        models = _sb3_models(repo_id, top_level, names)
    if not models:
        raise UserError(f"{repo_id} holds no {MODEL_SUFFIX} file and no SB3 .zip")
    if len(models) > 1:
        raise UserError(f"{repo_id} holds several models ({', '.join(models)}): download one, and give its path")
    return models[0]


def _sb3_models(repo_id: str, top_level: list[str], names: list[str]) -> list[str]:
    """The likeliest of a repo's zip files, judged by their names, so that only one has to be downloaded."""
    zips = [name for name in top_level if name.endswith(".zip") and name not in _ZIPS_THAT_ARE_NO_MODEL]
    # The zoo and huggingface_sb3's `package_to_hub` unpack the model into a folder of the same name.
    unpacked = [name for name in zips if f"{name.removesuffix('.zip')}/policy.pth" in names]
    candidates = unpacked or zips
    # By default they also give the repo the model's name.
    named_as_repo = [name for name in candidates if name == f"{repo_id.split('/')[-1]}.zip"]
    return named_as_repo or candidates
