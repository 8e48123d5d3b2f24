"""Pushing a run to the Hugging Face Hub, and pulling a model back."""

import sys
import tempfile
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from rl_utils._hub_client import client, request
from rl_utils._storage import saved_args
from rl_utils._storage.folder import BEST_MODEL, EVENTS, MODEL_SUFFIX, best_model
from rl_utils.errors import UserError
from rl_utils.huggingface import _model_card

__all__ = ["pull_from_hub", "push_to_hub"]

_VIDEO = "replay.mp4"


def push_to_hub(
    args: Any,
    episodic_returns: Sequence[float],
    repo_id: str,
    algo_name: str,
    folder_path: str | PathLike[str],
    video_folder_path: str | PathLike[str] | None = None,
    *,
    model: str | PathLike[str] | None = None,
    private: bool | None = None,
) -> str:
    """Push a run in one commit, replacing the files of an earlier push, and return the repo's address.

    args: the run's flags, as any object with attributes and an `env_id` among them.
    episodic_returns: the scores of `model`, which is by default the folder's best model, else its latest.
    video_folder_path: a video, or a folder whose newest `.mp4` is used. The push goes ahead without one.
    private: for a new repo; by default `args.hf_private`.
    """
    hub, folder = client(), Path(folder_path)
    if len(episodic_returns) == 0:
        raise UserError("push_to_hub needs the score of at least one game")
    name = f"{getattr(args, 'exp_name', 'model')}{MODEL_SUFFIX}"
    files: dict[str, Path | bytes] = {name: Path(model) if model else best_model(folder)}
    files |= {path.name: path for path in folder.glob(EVENTS)}
    script_name = None
    if script := _script(folder):
        files[script.name], script_name = script, script.name
    if video := _newest_video(video_folder_path):
        files[_VIDEO] = video
    with tempfile.TemporaryDirectory() as scratch:
        saved_args.write(Path(scratch), args, getattr(args, "algorithm", algo_name), script_name)
        files[saved_args.FILE] = Path(scratch, saved_args.FILE).read_bytes()

    api = hub.HfApi()
    private = getattr(args, "hf_private", False) if private is None else private

    def push() -> str:
        repo = api.create_repo(repo_id, private=private or None, exist_ok=True)
        if private and _is_public(hub, repo.repo_id):
            raise UserError(f"{repo.repo_id} exists and is public, so nothing was pushed: make it private on the Hub")
        card = _model_card.render(hub, args, list(episodic_returns), repo.repo_id, algo_name, script_name)
        contents = files | {"README.md": card.encode()}
        stale = [name for name in api.list_repo_files(repo.repo_id) if _is_ours(name) and name not in contents]
        operations = [hub.CommitOperationDelete(name) for name in stale]
        operations += [hub.CommitOperationAdd(name, content) for name, content in contents.items()]
        api.create_commit(repo.repo_id, operations, commit_message=f"Upload {algo_name} for {args.env_id}")
        return str(repo)

    return request(f"push to {repo_id}", push)


def pull_from_hub(repo_id: str) -> Path:
    """Download a repo's model, with its `args.json` beside it, and return the model's path. No code is fetched."""
    hub = client()

    def pull() -> Path:
        names = hub.HfApi().list_repo_files(repo_id)
        models = [name for name in names if name.endswith(MODEL_SUFFIX) and "/" not in name]
        if len(models) != 1 and BEST_MODEL not in models:
            raise UserError(f"{repo_id} must hold one {MODEL_SUFFIX} file, and holds {len(models)}")
        path = Path(hub.hf_hub_download(repo_id, BEST_MODEL if BEST_MODEL in models else models[0]))
        if saved_args.FILE in names:  # from the same commit, which names the model's folder in the cache
            hub.hf_hub_download(repo_id, saved_args.FILE, revision=path.parent.name)
        return path

    return request(f"download {repo_id}, which is no local path either", pull)


def _is_public(hub: Any, repo_id: str) -> bool:
    """Creating a repo that exists leaves its visibility as it was, so ask."""
    try:
        return hub.HfApi().model_info(repo_id).private is False
    except hub.errors.HfHubHTTPError as error:
        if error.response.status_code == 404:  # too new to be listed: we have only just created it
            return False
        raise


def _script(folder: Path) -> Path | None:
    """The run's copy of its script; for a folder made by a user's own script, that script."""
    if (folder / saved_args.FILE).is_file():
        script = folder / Path(saved_args.read(folder).get("script") or "").name
    else:
        script = Path(sys.argv[0])
    return script if script.suffix == ".py" and script.is_file() else None


def _newest_video(place: str | PathLike[str] | None) -> Path | None:
    if not place:
        return None
    videos = [Path(place)] if Path(place).is_file() else Path(place).glob("*.mp4")
    return max(videos, key=lambda path: path.stat().st_mtime, default=None)


def _is_ours(name: str) -> bool:
    """Whether a push could have written this file. What a user added by hand, such as a licence, stays."""
    return "/" not in name and (name.endswith(MODEL_SUFFIX) or name == _VIDEO or Path(name).match(EVENTS))
