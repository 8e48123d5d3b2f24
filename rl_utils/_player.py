"""Calling a script's `make_env` and `evaluate` with the values of its flags."""

import inspect
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym

from rl_utils import _machine, _video
from rl_utils._hub_client import writable_repo_id
from rl_utils._terminal import command
from rl_utils.errors import UserError, notice
from rl_utils.flags import RunArgs


def bind_flags(make_env: Callable[..., gym.Env], args: RunArgs) -> Callable[..., gym.Env]:
    """`make_env`, with each parameter after the first set from the flag of the same name."""
    names = list(inspect.signature(make_env).parameters)[1:]
    return partial(make_env, **{name: getattr(args, name) for name in names if name in vars(args)})


class Player:
    def __init__(self, args: RunArgs, make_env: Callable[..., gym.Env], evaluate: Callable[..., list[float]]) -> None:
        self._args, self._make_env, self._evaluate = args, make_env, evaluate
        self.device = _machine.pick_device(args.device, args.cuda)
        source = Path(getattr(getattr(evaluate, "__code__", None), "co_filename", ""))
        self.script = source.resolve() if source.is_file() else None  # a notebook has no file
        if args.watch:
            _video.require_display()
        if args.capture_video:
            _video.require_encoder()

    @property
    def make_env(self) -> Callable[..., gym.Env]:
        return bind_flags(self._make_env, self._args)  # late, since a script may fill in flags from its data

    def play(self, model: Path, video: Path | None = None, watch: bool = False) -> list[float]:
        args = self._args
        options: dict[str, Any] = {"num_envs": args.eval_num_envs, "seed": args.seed, "watch": watch}
        for name, parameter in inspect.signature(self._evaluate).parameters.items():
            flags = [flag for flag in (f"eval_{name}", name) if flag in vars(args)]
            if flags and parameter.kind is parameter.KEYWORD_ONLY:
                options[name] = getattr(args, flags[0])
        options |= {"device": self.device, "capture_video": video is not None, "video_path": video}
        return self._evaluate(model, self.make_env, args.env_id, args.eval_episodes, **options)

    def check_upload(self) -> str:
        """The repo that `upload` will push to. Raises if the user cannot write there."""
        return writable_repo_id(self._args)

    def upload(self, repo_id: str, model: Path, video: Path | None = None) -> list[float]:
        from rl_utils import huggingface

        args = self._args
        with tempfile.TemporaryDirectory() as scratch:
            video = video or Path(scratch, "replay.mp4")
            scores = self.play(model, video)
            try:
                url = huggingface.push_to_hub(args, scores, repo_id, args.algorithm, model.parent, video, model=model)
            except UserError as error:
                flags = ["--upload-model", "--hf-entity", repo_id.split("/")[0], *["--hf-private"] * args.hf_private]
                retry = command(self.script, "--evaluate", args.evaluate or model.parent, *flags)
                raise UserError(f"{error}. The run is intact; try again with: {retry}") from error
        notice(f"pushed to {url}")
        return scores
