"""`args.json`, and merging the flags saved in it with those given now."""

import dataclasses
import os
import typing
from pathlib import Path
from typing import Any

import numpy as np

from rl_utils import _presets
from rl_utils._flag_types import flag_hints, flag_name
from rl_utils._storage.files import check_version, read_json, write_json
from rl_utils._version import VERSION
from rl_utils.errors import UserError
from rl_utils.flags import RunArgs
from rl_utils.frames import check_compression

FILE = "args.json"
_VERSION = 1
_NEVER_SAVED = ("run_dir", "resume", "evaluate", "watch")
# What this invocation should do, as opposed to what the model is.
ACTIONS = ("device", "cuda", "async_envs", "track", "capture_video", "upload_model")
_FREE_ON_RESUME = (*ACTIONS, "torch_deterministic", "total_timesteps", "checkpoint_frequency", "save_model")


def default(args: RunArgs, name: str) -> Any:
    if name in _presets.values(args):
        return _presets.values(args)[name]
    field = args.__dataclass_fields__[name]
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def given(args: RunArgs) -> set[str]:
    """The flags the user chose: those typed on the command line, or in Python those not at their default."""
    typed: set[str] = getattr(args, "_typed", set())
    return typed | {name for name in flag_hints(type(args)) if getattr(args, name) != default(args, name)}


def paths_to_text(args: RunArgs) -> None:
    """Python callers pass paths where the command line gives text."""
    for name, hint in flag_hints(type(args)).items():
        if isinstance(getattr(args, name), os.PathLike) and str in (hint, *typing.get_args(hint)):
            setattr(args, name, os.fspath(getattr(args, name)))


def values(args: Any) -> dict[str, Any]:
    """The flags worth saving, from a dataclass or any other object with attributes."""
    flags = {name: value for name, value in vars(args).items() if name[0] != "_" and name not in _NEVER_SAVED}
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in flags.items()}


def write(folder: Path, args: Any, algorithm: str, script: str | None) -> None:
    header = {"format_version": _VERSION, "written_by": VERSION, "algorithm": algorithm, "script": script}
    write_json(folder / FILE, header | values(args))


def read(folder: Path) -> dict[str, Any]:
    saved = read_json(folder / FILE)
    check_version(folder / FILE, saved.get("format_version"), _VERSION)
    return saved


def _read_own(folder: Path, args: RunArgs) -> dict[str, Any]:
    """The saved flags that the script still has. One that it has gained since keeps its default."""
    saved = read(folder)
    if saved.get("algorithm") != args.algorithm:
        raise UserError(
            f"{folder} holds a {saved.get('algorithm')} run, and this script is {args.algorithm}: "
            f"use {saved.get('script')}"
        )
    own = {name: saved[name] for name in flag_hints(type(args)) if name in saved and name not in _NEVER_SAVED}
    for name, value in own.items():  # JSON has neither tuples nor paths
        if isinstance(default(args, name), tuple | Path) and value is not None:
            own[name] = type(default(args, name))(value)
    return own


def _refuse_change(args: RunArgs, name: str, saved: Any, occasion: str) -> None:
    now = getattr(args, name)
    free = name in (*_FREE_ON_RESUME, *args.free_on_resume) or name.startswith(("eval_", "wandb_", "hf_"))
    same = (
        check_compression(now) == check_compression(saved)
        if name == "compression"
        else str(now) == str(saved) or now == saved
    )
    if not (free or same):
        raise UserError(f"{flag_name(name)} cannot change {occasion}: the run has {saved}, and you gave {now}")


def merge_for_resume(args: RunArgs, folder: Path) -> None:
    chosen = given(args)
    for name, saved in _read_own(folder, args).items():
        if name in chosen:
            _refuse_change(args, name, saved, "on resume")
        else:
            setattr(args, name, saved)


def merge_for_evaluation(args: RunArgs, folder: Path, downloaded: bool) -> None:
    keep = {*given(args), *ACTIONS, *(("hf_entity", "eval_num_envs") if downloaded else ())}
    for name, saved in _read_own(folder, args).items():
        if args.upload_model and name in keep and name != "exp_name":  # the model card would be wrong
            _refuse_change(args, name, saved, "with --upload-model")
        if name in keep or (name == "eval_episodes" and saved == 0):
            continue
        if downloaded and name == "env_id" and ":" in str(saved):  # gym.make would import the part before the colon
            raise UserError(f"this model's env id {saved!r} imports a module: pass it as --env-id if you trust it")
        setattr(args, name, saved)
