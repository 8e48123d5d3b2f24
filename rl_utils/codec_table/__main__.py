"""The codec table for your own env or recorded frames.

python -m rl_utils.codec_table --env-id ALE/Breakout-v5
python -m rl_utils.codec_table --frames frames.npy --frame-stack 4
"""

import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import gymnasium as gym

from rl_utils import cli, flags
from rl_utils._display.terminal import format_bytes, short_errors
from rl_utils.codec_table import _sources
from rl_utils.codec_table._measure import BATCH, Measurement, measure, pick
from rl_utils.codecs import check_compression
from rl_utils.errors import UserError
from rl_utils.flags.hints import Rule, check_values


@dataclass
class _Args:
    """Store your observations with each compression method, check that it is lossless, and recommend one."""

    env_id: str | None = None
    """step this env with random actions; write module:Env-v0 for one that your own module registers"""
    make_env: Path | None = None
    """a Python file whose make_env(env_id) builds the env, such as your copy of a script"""
    frames: str | None = None
    """or read these: a .npy or .npz file with one observation a step, or any dataset that imitation reads"""
    key: str | None = None
    """the array to read from an .npz file that has several"""
    frame_stack: flags.FrameStack = 1
    """stack this many observations first; an Atari id and a dataset give stacks already"""
    steps: Annotated[int, Rule("between 2 and 1,000,000", lambda steps: 2 <= steps <= 1_000_000)] = 10_000
    """at most this many observations"""
    methods: tuple[str, ...] = ("none", "tiles", "residuals", "auto", "delta", "lz4-block", "zstd-3", "zstd3", "igzip1")
    """the compression names to try"""
    seed: flags.Seed = 1
    """the seed of the env and of its random actions"""


def _find_make_env(path: Path | None) -> Callable[..., gym.Env]:
    if path is None:
        return _sources.default_env
    make_env = runpy.run_path(str(path)).get("make_env") if path.is_file() else None
    if make_env is None:
        raise UserError(f"--make-env {path} is not a Python file that defines make_env(env_id)")
    return make_env


def _report(measured: Measurement) -> str:
    example = measured.example
    lines = [
        f"{measured.steps:,} observations of shape {example.shape}, {example.dtype}; stack_axis={measured.stack_axis}",
        "",
        f"| Method | Bytes a step | A million steps | % of raw | Add µs | Sample {BATCH} µs |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for method, size, add, sample in measured.results:
        sizes = f"{size:,.0f} | {format_bytes(size * 1e6)} | {100 * size / example.nbytes:.2f}"
        lines.append(f"| {method} | {sizes} | {add:,.0f} | {sample:,.0f} |")
    lines.append("")
    if any(result.method == "tiles" for result in measured.results):
        lines.append("Tiles get cheaper as a buffer grows, and only they can be decoded on a GPU.")
    method, reason = pick(measured.results)
    return "\n".join([*lines, f"Pick --compression {method}: {reason}."])


def _main(argv: Sequence[str] | None = None) -> None:
    with short_errors():
        args = cli.parse(_Args, argv)
        check_values(args)
        methods = tuple(dict.fromkeys(map(check_compression, args.methods)))
        if not methods:
            raise UserError("--methods needs at least one name")
        if args.env_id is not None and args.frames is None:
            steps = _sources.from_env(_find_make_env(args.make_env), args.env_id, args.seed)
        elif args.frames is not None and args.env_id is None and args.make_env is None:
            steps = _sources.from_file(args.frames, args.key)
        else:
            raise UserError("give either --env-id, with --make-env if you like, or --frames")
        if args.frame_stack > 1:
            steps = _sources.stacked(steps, args.frame_stack)
        print(_report(measure(steps, methods, args.steps)))


if __name__ == "__main__":
    _main()
