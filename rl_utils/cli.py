"""The command line of a script: `tyro.cli(Args)`, then training or `--evaluate`, with errors as one line."""

import sys
from collections.abc import Callable, Sequence
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import TypeVar

import gymnasium as gym
import tyro

from rl_utils import _machine
from rl_utils._flag_types import Switch, flag_hints, flag_name, hint_parts
from rl_utils._player import Player
from rl_utils._storage import saved_args
from rl_utils._terminal import describe, short_errors
from rl_utils.errors import UserError, notice
from rl_utils.flags import RunArgs
from rl_utils.models import find_model

__all__ = ["main", "parse"]

_Args = TypeVar("_Args")
_RunArgs = TypeVar("_RunArgs", bound=RunArgs)


def main(
    args_class: type[_RunArgs],
    make_env: Callable[..., gym.Env],
    evaluate: Callable[..., list[float]],
    train: Callable[[_RunArgs], object],
    argv: Sequence[str] | None = None,
) -> None:
    """Run a script as its command line asks."""
    with short_errors():
        args = parse(args_class, argv)
        if args.evaluate is None:
            train(args)
        else:
            _play(args, args.evaluate, make_env, evaluate)


def parse(args_class: type[_Args], argv: Sequence[str] | None = None) -> _Args:
    """`tyro.cli(args_class)`, but whole numbers may be written as `1e6`, and the typed flags are remembered."""
    hints = flag_hints(args_class)
    words = [
        part
        for word in (sys.argv[1:] if argv is None else argv)
        for part in (word.split("=", 1) if word.startswith("--") else [word])
    ]
    cleaned, typed, name = [], set(), None
    for index, word in enumerate(words):
        if not word.startswith("--"):
            cleaned.append(_whole_number(name, word) if name and int in hint_parts(hints[name]) else word)
            continue
        spelled = word[2:].replace("-", "_")
        name = next((option for option in (spelled, spelled.removeprefix("no_")) if option in hints), None)
        if name is None:
            cleaned.append(word)
            continue
        typed.add(name)
        switch = next((part for part in hint_parts(hints[name]) if isinstance(part, Switch)), None)
        if switch and (index + 1 == len(words) or words[index + 1].startswith("--")):
            cleaned += [flag_name(name), switch.on if name == spelled else switch.off]
        else:
            cleaned.append(flag_name(spelled))
    args = tyro.cli(args_class, args=cleaned)
    vars(args)["_typed"] = typed  # on resume, a typed flag wins or is refused even if it has its default value
    return args


def _whole_number(name: str, word: str) -> str:
    try:
        number = Decimal(word)
    except InvalidOperation:
        return word  # "None", or something for tyro to refuse
    if not number.is_finite() or number.adjusted() > 18 or number != int(number):
        raise UserError(f"{flag_name(name)} must be a whole number, not {word}")
    return str(int(number))


def _play(args: RunArgs, source: str, make_env: Callable[..., gym.Env], evaluate: Callable[..., list[float]]) -> None:
    args.check()
    model, has_flags, downloaded = find_model(source)
    if has_flags:
        saved_args.merge_for_evaluation(args, model.parent, downloaded)
        args.check()
    elif "env_id" not in saved_args.given(args):
        raise UserError(f"{source} has no {saved_args.FILE} to name its env: give --env-id")
    if args.upload_model and (downloaded or not has_flags):
        raise UserError(f"--upload-model needs a run folder, and {source} is not in one")
    if not has_flags and getattr(args, "cleanrl_frames", None) is False:
        notice("if CleanRL trained this model, add --cleanrl-frames: its scripts make slightly different frames")
    player = Player(args, make_env, evaluate)
    _machine.tune(args.torch_deterministic)
    video = None
    if args.capture_video:
        video = (model.parent if has_flags and not downloaded else Path()) / "videos" / f"{model.stem}.mp4"
    if args.upload_model:
        repo_id = player.check_upload()
        if args.watch:
            player.play(model, watch=True)
        scores = player.upload(repo_id, model, video)
    else:
        scores = player.play(model, video, args.watch)
    print("returns:", ", ".join(f"{score:g}" for score in scores))
    print(f"{args.env_id}: {describe(scores)}")
    if video and video.exists():
        print(f"video: {video}")
