"""Giving the flags that the user left alone the values that a run or a model saved. Nothing else changes a flag.

There are three occasions. A run that continues takes all its saved flags. So does a model that is evaluated, but for
the actions. A model that starts a new run, or that has no saved flags, settles only the env and the network.
"""

import os
from pathlib import Path
from typing import Any

import gymnasium as gym

from rl_utils._display.escaping import without_local_paths
from rl_utils._upgrade.runs import warn_of_corrections
from rl_utils.codecs import check_compression
from rl_utils.errors import UserError, notice
from rl_utils.flags import RunArgs, keywords, saved_args
from rl_utils.flags.hints import Role, declared_with, flag_hints, flag_name, hint_parts


def given(args: RunArgs) -> set[str]:
    """The flags the user chose: those typed on the command line, or in Python those not at their default."""
    typed: set[str] = getattr(args, "_typed", set())
    return typed | {name for name in flag_hints(type(args)) if getattr(args, name) != saved_args.default(args, name)}


def paths_to_text(args: RunArgs) -> None:
    """Python callers pass paths where the command line gives text."""
    for name, hint in flag_hints(type(args)).items():
        if isinstance(getattr(args, name), os.PathLike) and str in hint_parts(hint):
            setattr(args, name, os.fspath(getattr(args, name)))


def for_resume(args: RunArgs, folder: Path) -> None:
    chosen = given(args)
    for name, saved in _own_flags(saved_args.read(folder), folder, args).items():
        if name in chosen:
            _refuse_change(args, name, saved, "on resume")
        else:
            setattr(args, name, saved)


def for_evaluation(args: RunArgs, flags: dict[str, Any], source: Path, downloaded: bool = False) -> None:
    keep = {*given(args), *saved_args.ACTIONS, *(("hf_entity", "eval_num_envs") if downloaded else ())}
    if "env_id" in keep and args.env_id != flags.get("env_id"):
        keep.add("env_kwargs")  # Those of one env mean nothing to another.
    for name, saved in _own_flags(flags, source, args).items():
        # The card would be wrong. That of a file with no run folder tells only how it was evaluated.
        if args.upload_model and "format_version" in flags and name in keep and name != "exp_name":
            _refuse_change(args, name, saved, "with --upload-model")
        if name in keep or (name == "eval_episodes" and saved == 0):
            continue
        if downloaded and name == "env_id" and ":" in str(saved):  # gym.make would import the part before the colon
            raise UserError(f"this model's env id {saved!r} imports a module: pass it as --env-id if you trust it")
        setattr(args, name, saved)


def for_model(args: RunArgs, saved: dict[str, Any], is_from_sb3: bool) -> None:
    """Give the env and the network the settings that a model was trained with, as far as it tells."""
    chosen = given(args)
    if saved:
        warn_of_corrections(saved)
        # The keyword arguments of one env mean nothing to another.
        skipped = {"env_kwargs"} if args.env_id not in ("", saved.get("env_id")) else set()
        has_changed = False
        for name in (*args.env_flags, *args.network_flags):
            if name in saved and name not in chosen | skipped and getattr(args, name) != saved[name]:
                setattr(args, name, saved[name])
                notice(f"using the model's {flag_name(name)} {saved[name]}")
                has_changed = True
        if has_changed:
            args.check()
        return
    _warn_of_frame_skip(args, chosen)
    frame_flags = args.library_frames
    if chosen & set(frame_flags.values()):
        return
    if is_from_sb3 and "SB3" in frame_flags:
        setattr(args, frame_flags["SB3"], True)
        notice(
            "an SB3 model does not record its wrappers, so it gets the frames of SB3's make_atari_env and "
            f"VecFrameStack, zero padding included ({flag_name(frame_flags['SB3'])})"
        )
    elif is_from_sb3:
        notice("warning: this script has no flag for SB3's frames, so the model may score less than it did there")
    elif "CleanRL" in frame_flags:
        flag = flag_name(frame_flags["CleanRL"])
        notice(f"if CleanRL trained this model, add {flag}: its scripts make slightly different frames")


def tell_other_env(args: RunArgs, saved: dict[str, Any]) -> None:
    """A model may well be tried in another env, but the user should know that it is."""

    def words(flags: dict[str, Any]) -> str:
        kwargs = without_local_paths(dict(sorted(flags.get("env_kwargs", {}).items())))
        return " ".join([flags.get("env_id", ""), *keywords.format_keywords(kwargs)])

    if saved.get("env_id") and args.env_id and words(saved) != words(vars(args)):
        notice(f"the model was trained on {words(saved)}, and this env is {words(vars(args))}")


def _warn_of_frame_skip(args: RunArgs, chosen: set[str]) -> None:
    """A foreign model's file records no wrappers, so only the user can say how long its steps were."""
    spec = gym.registry.get(args.env_id)
    own_skip = spec.kwargs.get("frameskip", 1) if spec else 1
    names = [name for base in type(args).__mro__ for name in declared_with(Role.FRAME_SKIP, base)]
    if own_skip == 1 or chosen & set(names):
        return
    if isinstance(own_skip, int):
        theirs, about = 4 * own_skip, ""
    else:  # The skip is drawn from range(low, high).
        theirs, about = 2 * (own_skip[0] + own_skip[1] - 1), "about "
    cure = f"add {flag_name(names[0])} {theirs}" if names else "this script needs a longer frame skip in its make_env"
    notice(
        f"warning: {args.env_id} skips frames itself, so SB3's and CleanRL's usual wrappers play {about}{theirs} "
        f"frames a step on it, and this script plays 4. If the model was trained that way, {cure}"
    )


def _own_flags(saved: dict[str, Any], source: Path, args: RunArgs) -> dict[str, Any]:
    """The saved flags that the script still has. One that it has gained since keeps its default."""
    if saved.get("algorithm") != args.algorithm:
        raise UserError(
            f"{source} holds a {saved.get('algorithm')} run, and this script is {args.algorithm}: "
            f"use {saved.get('script')}"
        )
    warn_of_corrections(saved)
    names = [name for name in flag_hints(type(args)) if name not in saved_args.NEVER_SAVED]
    own = {name: saved[name] for name in names if name in saved}
    for name, value in own.items():  # JSON has neither tuples nor paths
        if isinstance(saved_args.default(args, name), tuple | Path) and value is not None:
            own[name] = type(saved_args.default(args, name))(value)
    return own


def _refuse_change(args: RunArgs, name: str, saved: Any, occasion: str) -> None:
    now = getattr(args, name)
    free = name in args.free_on_resume or name.startswith(("eval_", "wandb_", "hf_"))
    if name == "compression":
        same = check_compression(now) == check_compression(saved)
    elif name == "env_kwargs":
        same = keywords.as_saved(now) == saved
    else:
        same = str(now) == str(saved) or now == saved
    if not (free or same):
        raise UserError(f"{flag_name(name)} cannot change {occasion}: the run has {saved}, and you gave {now}")
