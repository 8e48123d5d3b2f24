"""Pushing a model with its flags, logs, video and card, in one commit that harms no one else's files."""

import json
import sys
import tempfile
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from rl_utils._files.run_folder import MODEL_SUFFIX, best_model, read_status
from rl_utils.errors import UserError, notice
from rl_utils.flags import RunArgs, saved_args
from rl_utils.huggingface import _model_card, _privacy, _repo
from rl_utils.huggingface.client import client, request

_Files = dict[str, Path | bytes]  # The keys are names in the repo.


def push_to_hub(
    args: Any,
    episodic_returns: Sequence[float],
    repo_id: str,
    algo_name: str,
    folder_path: str | PathLike[str] | None,
    video_folder_path: str | PathLike[str] | None = None,
    *,
    model: str | PathLike[str] | None = None,
    private: bool | None = None,
) -> str:
    """Push a run in one commit, replacing the files of an earlier push, and return the repo's address.

    Of a local path among the flags, only the last part is published.

    args: the run's flags, as any object with attributes and an `env_id` among them.
    episodic_returns: the scores of `model`, which is by default the folder's best model, else its latest.
        If they come from `Games.play` and the env reports success, the card gives the success rate too.
    folder_path: the run's folder, or None for a bare `model`, whose training is unknown. Then only the flags
        that evaluate it are published: `env_id`, `eval_*`, and those in `args.env_flags` and `args.network_flags`.
    video_folder_path: a video, or a folder whose newest `.mp4` is used. The push goes ahead without one.
    private: for a new repo; by default `args.hf_private`.
    """
    hub = client()
    if len(episodic_returns) == 0:
        raise UserError("push_to_hub needs the return of at least one episode")
    if private is None:
        private = getattr(args, "hf_private", False)
    folder = None if folder_path is None else Path(folder_path)
    model_path = _model_file(model, folder)

    # A run never writes an SB3 zip, and the folder of a pulled bare model is no run's either.
    if folder is None or model_path.suffix == ".zip" or _repo.is_bare(_repo.local_flags(folder)):
        bare = True
        flags = _evaluation_flags(args)
        model_name = model_path.name
        script = _if_script(Path(getattr(_module_of(args), "__file__", "")))  # A notebook has no file.
        extras: _Files = {}
        modules = []
    else:
        bare = False
        flags = saved_args.values(args)
        model_name = f"{getattr(args, 'exp_name', 'model')}{MODEL_SUFFIX}"
        script = _script_of_run(folder)
        extras = _privacy.public_event_files(folder, flags)
        modules = _modules_of_run(folder)
    flags = _privacy.public_flags(flags)
    if video := _newest_video(video_folder_path):
        extras[_repo.VIDEO] = video

    # Evaluating the model needs these files, under these names.
    essentials: _Files = {model_name: model_path}
    if script:
        essentials[script.name] = script
    script_name = script.name if script else None
    args_json = _as_saved(flags, getattr(args, "algorithm", algo_name), script_name)

    def push() -> str:
        api = hub.HfApi()
        repo = api.create_repo(repo_id, private=private or None, exist_ok=True)
        full_id = repo.repo_id  # It has the owner, even if the caller left that out.
        if private and _is_public(hub, full_id):
            raise UserError(f"{full_id} exists and is public, so nothing was pushed: make it private on the Hub")

        names = api.list_repo_files(full_id)
        earlier = _repo.earlier_push(_repo.remote_flags(hub, full_id, names), names)
        ours = set(earlier.files if earlier else [])
        foreign = set(names) - ours

        # The Hub's form for a new repo writes a card with a licence and no text. Ours may take its place.
        metadata = {}
        if _repo.CARD in names:
            old_card = hub.RepoCard(_repo.peek(hub, full_id, _repo.CARD).decode(errors="replace"))
            if _repo.CARD in ours or not old_card.text.strip():
                metadata = old_card.data.to_dict()
                foreign.discard(_repo.CARD)
        card = _model_card.render(
            hub,
            args,
            flags,
            episodic_returns,
            full_id,
            algo_name,
            script_name,
            modules=modules,
            bare=bare,
            metadata=metadata,
        )

        files = _beside(foreign, essentials, {**extras, _repo.CARD: card.encode()}, full_id)
        record = {"model": model_name, "files": sorted([*files, saved_args.FILE]), "bare": bare}
        files[saved_args.FILE] = (json.dumps({**args_json, _repo.RECORD: record}, indent=2) + "\n").encode()

        operations = [hub.CommitOperationDelete(name) for name in sorted(ours - files.keys())]
        operations += [hub.CommitOperationAdd(name, content) for name, content in files.items()]
        api.create_commit(full_id, operations, commit_message=f"Upload {algo_name} for {args.env_id}")
        return str(repo)

    return request(f"push to {repo_id}", push)


def _beside(foreign: set[str], essentials: _Files, extras: _Files, repo_id: str) -> _Files:
    """The files to push, under names that overwrite none of the `foreign` ones."""
    for name in (*essentials, saved_args.FILE):
        if name in foreign:
            raise UserError(
                f"{repo_id} has a file {name} that no push of ours wrote, so nothing was pushed: "
                "rename that file on the Hub, or choose another --exp-name"
            )
    files = dict(essentials)
    for wanted, content in extras.items():
        name = wanted
        while name in foreign:
            name = f"cleanrl-compressed-{name}"
        if name != wanted:
            notice(f"{repo_id} keeps its own {wanted}; ours is pushed as {name}")
        files[name] = content
    return files


def _model_file(model: str | PathLike[str] | None, folder: Path | None) -> Path:
    if model:
        if not Path(model).is_file():
            raise UserError(f"there is no model file at {model}")
        return Path(model)
    if folder is None:
        raise UserError("push_to_hub needs a run folder or a model")
    return best_model(folder)


def _evaluation_flags(args: Any) -> dict[str, Any]:
    """The flags that shaped the score. The others are only the script's defaults, and did not train this model."""
    needed = {"env_id", *getattr(args, "env_flags", ()), *getattr(args, "network_flags", ())}
    flags = saved_args.values(args)
    flags.pop("eval_frequency", None)  # It is about evaluations during training.
    return {name: value for name, value in flags.items() if name in needed or name.startswith("eval_")}


def _as_saved(flags: dict[str, Any], algorithm: str, script_name: str | None) -> dict[str, Any]:
    """What `args.json` would hold in a run folder with these flags."""
    with tempfile.TemporaryDirectory() as scratch:
        saved_args.write(Path(scratch), SimpleNamespace(**flags), algorithm, script_name)
        return saved_args.read(Path(scratch))


def _script_of_run(folder: Path) -> Path | None:
    """The run's copy of its script; for a folder made by a user's own script, that script."""
    if flags := _repo.local_flags(folder):
        return _if_script(folder / Path(flags.get("script") or "").name)
    return _if_script(Path(sys.argv[0]))


def _modules_of_run(folder: Path) -> list[str]:
    """The names of the user's modules that the run imported. Their code is not pushed, since it may be private."""
    return sorted(read_status(folder).get("modules", ())) if _repo.local_flags(folder) else []


def _module_of(args: Any) -> ModuleType | None:
    """The script that declares these flags, and so can evaluate the model."""
    return sys.modules.get(type(args).__module__) if isinstance(args, RunArgs) else None


def _if_script(path: Path) -> Path | None:
    return path if path.suffix == ".py" and path.is_file() else None


def _newest_video(place: str | PathLike[str] | None) -> Path | None:
    if not place:
        return None
    if Path(place).is_file():
        return Path(place)
    return max(Path(place).glob("*.mp4"), key=lambda path: path.stat().st_mtime, default=None)


def _is_public(hub: Any, repo_id: str) -> bool:
    """Creating a repo that exists leaves its visibility as it was, so ask."""
    try:
        return hub.HfApi().model_info(repo_id).private is False
    except hub.errors.HfHubHTTPError as error:
        if error.response.status_code == 404:  # It is too new to be listed, so we have only just created it.
            return False
        raise
