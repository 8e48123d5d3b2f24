"""Evaluating a saved model with a script's own function: for `--evaluate`, and before a push to the Hub."""

import copy
import inspect
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from rl_utils import ranks
from rl_utils._display.terminal import command, describe
from rl_utils.envs import rendering
from rl_utils.errors import UserError, notice
from rl_utils.flags import RunArgs, saved_args, settling
from rl_utils.hardware import machine
from rl_utils.huggingface import push_to_hub
from rl_utils.huggingface.client import writable_repo_id
from rl_utils.models import find_model
from rl_utils.policy import Policy
from rl_utils.policy.export import export_onnx, require_exporter
from rl_utils.run._generators import GlobalGenerators

Play = Callable[..., list[float]]  # play(model_path, **output) returns the score of each episode


def is_evaluate(function: Callable[..., Any]) -> bool:
    """Whether this is an `evaluate` with CleanRL's arguments, and not a `play` that takes the flags."""
    return "make_env" in inspect.signature(function).parameters


def with_flags(evaluate: Callable[..., list[float]], args: RunArgs) -> Play:
    """A script's `evaluate`, with its arguments taken from the flags and from the script's `env_maker`."""

    def play(model_path: Path, **output: Any) -> list[float]:
        make_env = evaluate.__globals__["env_maker"](args)
        options = args.game_options() | args.recording_options(model_path) | output
        return evaluate(model_path, make_env, args.env_id, args.eval_episodes, args=args, **options)

    return play


def _play(play: Play, model: Path, device: torch.device, video: Path | None = None, watch: bool = False) -> list[float]:
    """All but the device are options of `Games`."""
    return play(model, device=device, capture_video=video is not None, video_path=video, watch=watch, model=model)


def summary(scores: list[float]) -> str:
    """The mean score, and the success rate if `scores` come from `Games.play` and the env reports success."""
    rate = getattr(scores, "success_rate", None)
    return describe(scores) if rate is None else f"{describe(scores)}, success rate {rate:.0%}"


def check_output(args: RunArgs) -> None:
    if args.watch:
        rendering.require_display()
    if args.capture_video:
        rendering.require_encoder()


def evaluate_from_flags(args: RunArgs, source: str, play: Play, script: Path | None, names: dict[str, Any]) -> None:
    """All that `--evaluate SOURCE` does. `names` are the script's globals."""
    if ranks.count() > 1:
        raise UserError("--evaluate runs as one process: start it with python, not torchrun")
    args.check()
    model = find_model(source)
    in_run_folder = "format_version" in model.flags and not model.downloaded  # Only `args.json` has that key.
    if model.flags:
        settling.for_evaluation(args, model.flags, model.path.parent if in_run_folder else model.path, model.downloaded)
        args.check()
    elif "env_id" in settling.given(args):
        settling.for_model(args, {}, is_from_sb3=model.origin == "sb3")
    else:
        raise UserError(f"{source} has no {saved_args.FILE} to name its env: give --env-id")
    if args.upload_model and model.downloaded:
        raise UserError(f"--upload-model needs a run folder or a model file, and {source} is on the Hub already")
    device = machine.pick_device(args.device, args.cuda)
    check_output(args)
    if args.export is not None:
        require_exporter()
        export_onnx(Policy(SimpleNamespace(**names), copy.copy(args), model, "cpu"), args.export)
        print(f"exported: {args.export}")
        if args.eval_episodes == 0:
            return
    if args.score_on_data(SimpleNamespace(**names), model, device):
        return
    if not args.env_id:
        raise UserError(f"{source} was trained without an env: give --env-id")
    settling.tell_other_env(args, model.flags)
    if renamed := args.match_keys(model):
        play = partial(play, renamed=renamed)

    video = None
    if args.capture_video:
        video = (model.path.parent if in_run_folder else Path()) / "videos" / f"{model.path.stem}.mp4"
    with machine.tuned(args.torch_deterministic), rendering.on_gpu_of(device):
        GlobalGenerators(device).seed_for_evaluation(args.seed)
        if args.upload_model:
            repo_id = writable_repo_id(args)
            if args.watch:
                _play(play, model.path, device, watch=True)
            scores = upload(args, play, device, repo_id, model.path, script, video, in_run_folder)
        else:
            scores = _play(play, model.path, device, video, args.watch)
    print("returns:", ", ".join(f"{score:g}" for score in scores))
    print(f"{args.env_id}: {summary(scores)}")
    if video and video.exists():
        print(f"video: {video}")


def upload(
    args: RunArgs,
    play: Play,
    device: torch.device,
    repo_id: str,
    model: Path,
    script: Path | None,
    video: Path | None = None,
    in_run_folder: bool = True,
) -> list[float]:
    """Score a model, record it, and push both. Returns the scores."""
    folder = model.parent if in_run_folder else None
    with tempfile.TemporaryDirectory() as scratch:
        video = video or Path(scratch, "replay.mp4")
        scores = _play(play, model, device, video)
        try:
            url = push_to_hub(args, scores, repo_id, args.algorithm, folder, video, model=model)
        except UserError as error:
            flags = ["--upload-model", "--hf-entity", repo_id.split("/")[0]]
            if args.hf_private:
                flags.append("--hf-private")
            if in_run_folder:
                retry = command(script, "--evaluate", args.evaluate or model.parent, *flags)
                raise UserError(f"{error}. The run is intact; try again with: {retry}") from error
            raise UserError(f"{error}. The model is intact; run the same command to try again") from error
    notice(f"pushed to {url}")
    return scores
