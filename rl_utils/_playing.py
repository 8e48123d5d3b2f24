"""Playing a saved model with a script's `play`: for `--evaluate`, and before a push to the Hub."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from rl_utils import _machine, _released, _video
from rl_utils._flag_types import flag_name
from rl_utils._hub_client import writable_repo_id
from rl_utils._storage import saved_args
from rl_utils._terminal import command, describe
from rl_utils.errors import UserError, notice
from rl_utils.flags import RunArgs
from rl_utils.models import SavedModel, find_model

Play = Callable[..., list[float]]  # play(model_path, **output) returns the score of each episode


def output(device: torch.device, video: Path | None = None, watch: bool = False) -> dict[str, Any]:
    """The arguments of a script's `evaluate` that say where episodes are computed and shown."""
    return {"device": device, "capture_video": video is not None, "video_path": video, "watch": watch}


def check_output(args: RunArgs) -> None:
    if args.watch:
        _video.require_display()
    if args.capture_video:
        _video.require_encoder()


def adopt_settings(args: RunArgs, model: SavedModel) -> None:
    """Give the env and the network the settings that a model was trained with, unless the user chose others."""
    chosen = saved_args.given(args)
    if model.flags:
        _released.warn_of_corrections(model.flags)
        for name in (*args.env_flags, *args.network_flags):
            if name in model.flags and name not in chosen and getattr(args, name) != model.flags[name]:
                setattr(args, name, model.flags[name])
                notice(f"using the model's {flag_name(name)} {model.flags[name]}")
        args.check()
        return
    frame_flags = args.library_frames or _released.library_frames(args)
    if chosen & set(frame_flags.values()):
        return
    if model.origin == "sb3" and "SB3" in frame_flags:
        setattr(args, frame_flags["SB3"], True)
        notice(
            "an SB3 model does not record its wrappers, so it gets the frames of SB3's make_atari_env and "
            f"VecFrameStack, zero padding included ({flag_name(frame_flags['SB3'])})"
        )
    elif model.origin == "sb3":
        notice("warning: this script has no flag for SB3's frames, so the model may score less than it did there")
    elif "CleanRL" in frame_flags:
        flag = flag_name(frame_flags["CleanRL"])
        notice(f"if CleanRL trained this model, add {flag}: its scripts make slightly different frames")


def evaluate_from_flags(args: RunArgs, source: str, play: Play, script: Path | None) -> None:
    """All that `--evaluate SOURCE` does."""
    args.check()
    model = find_model(source)
    in_run_folder = model.origin == "own" and not model.downloaded
    if model.flags:
        _released.warn_of_corrections(model.flags)
        saved_args.merge_for_evaluation(args, model.path.parent, model.downloaded)
        args.check()
    elif "env_id" in saved_args.given(args):
        adopt_settings(args, model)
    else:
        raise UserError(f"{source} has no {saved_args.FILE} to name its env: give --env-id")
    if args.upload_model and model.downloaded:
        raise UserError(f"--upload-model needs a run folder or a model file, and {source} is on the Hub already")
    device = _machine.pick_device(args.device, args.cuda)
    check_output(args)
    _machine.tune(args.torch_deterministic)

    video = None
    if args.capture_video:
        video = (model.path.parent if in_run_folder else Path()) / "videos" / f"{model.path.stem}.mp4"
    if args.upload_model:
        repo_id = writable_repo_id(args)
        if args.watch:
            play(model.path, **output(device, watch=True))
        scores = upload(args, play, device, repo_id, model.path, script, video, in_run_folder)
    else:
        scores = play(model.path, **output(device, video, args.watch))
    print("returns:", ", ".join(f"{score:g}" for score in scores))
    print(f"{args.env_id}: {describe(scores)}")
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
    from rl_utils import huggingface

    folder = model.parent if in_run_folder else None
    with tempfile.TemporaryDirectory() as scratch:
        video = video or Path(scratch, "replay.mp4")
        scores = play(model, **output(device, video))
        try:
            url = huggingface.push_to_hub(args, scores, repo_id, args.algorithm, folder, video, model=model)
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
