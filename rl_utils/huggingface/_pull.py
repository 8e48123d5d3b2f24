"""Getting a repo's model, from the Hub or from the local cache."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from rl_utils._files.atomic import read_json
from rl_utils.errors import UserError, notice
from rl_utils.flags import saved_args
from rl_utils.huggingface import _repo
from rl_utils.huggingface.client import client, is_transient, request

_PATIENCE = 5  # seconds for the Hub to answer, when there is a cached model to use instead


def pull_from_hub(repo_id: str) -> Path:
    """Download a repo's model, with its `args.json` beside it, and return the model's path. No code is fetched.

    The model is the one that we pushed; else the repo's best or only `.cleanrl_model`; else its SB3 `.zip`.
    If the Hub is out of reach, the cached copy is returned.
    """
    hub = client()
    cached = _cached_model(hub, repo_id)
    if cached and not _hub_answers(hub, repo_id):
        notice(f"the Hub is out of reach, so this is the cached copy of {repo_id}")
        return cached
    return request(f"download {repo_id}, which is no local path either", lambda: _download(hub, repo_id))


def _download(hub: Any, repo_id: str) -> Path:
    names = hub.HfApi().list_repo_files(repo_id)
    flags = _repo.remote_flags(hub, repo_id, names)
    model = _repo.choose_model(repo_id, flags, names)
    commit = None
    if flags:
        # The flags come first, so that the cache never holds a model without them. The cache names each folder
        # after its commit, which lets us ask for the model of the same commit.
        commit = Path(hub.hf_hub_download(repo_id, saved_args.FILE)).parent.name
    return Path(hub.hf_hub_download(repo_id, model, revision=commit))


def _hub_answers(hub: Any, repo_id: str) -> bool:
    """Ask once, and with a timeout: a cluster's firewall may drop packets rather than refuse them."""
    try:
        hub.HfApi().model_info(repo_id, timeout=_PATIENCE)
    except Exception as error:  # Any other refusal is an answer, and the download will report it.
        return not is_transient(error)
    return True


def _cached_model(hub: Any, repo_id: str) -> Path | None:
    """The model of the latest commit in the cache, or of an earlier one if that download was cut short.

    `snapshot_download(local_files_only=True)` would give only the latest commit, even one that has no model yet.
    """
    cache = Path(hub.constants.HF_HUB_CACHE, "models--" + repo_id.replace("/", "--"))
    main = cache / "refs" / "main"
    latest_commit = main.read_text().strip() if main.is_file() else None

    def recency(snapshot: Path) -> tuple[bool, float]:
        return snapshot.name == latest_commit, snapshot.stat().st_mtime

    for snapshot in sorted(cache.glob("snapshots/*"), key=recency, reverse=True):
        names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
        try:
            return snapshot / _repo.choose_model(repo_id, _repo.local_flags(snapshot), names)
        except UserError:
            continue
    return None


def pull_dataset(repo_id: str) -> Path:
    """Download a LeRobot dataset, or find it in the cache, and return its folder. No code is fetched.

    As in LeRobot, the revision is the tag that names the dataset's format version. Without that tag it is `main`.
    """
    hub = client()
    download = partial(hub.snapshot_download, repo_id, repo_type="dataset")
    what = f"download the dataset {repo_id}, which is no local file, folder or Minari dataset either"
    info = Path(request(what, lambda: download(allow_patterns="meta/info.json")), "meta", "info.json")
    if not info.is_file():
        raise UserError(f"{repo_id} is no LeRobot dataset: it has no meta/info.json")
    version = str(read_json(info).get("codebase_version"))
    tag = version if re.fullmatch(r"v\d+\.\d+", version) else None

    def download_data() -> str:
        patterns = ["meta/*", "*.parquet", "*.mp4"]
        try:
            return download(allow_patterns=patterns, revision=tag)
        except hub.errors.RevisionNotFoundError:
            return download(allow_patterns=patterns)
        except hub.errors.LocalEntryNotFoundError:  # The Hub is out of reach, and no such tag was ever downloaded.
            return download(allow_patterns=patterns, local_files_only=True)

    return Path(request(what, download_data))
