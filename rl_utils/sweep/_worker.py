"""One trial, on a Ray worker. It is a `--run-dir` run, so running it again continues it."""

import os
import sys
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from ray import tune

from rl_utils import _sweep_hook, cli
from rl_utils._storage.folder import LOCK, read_status
from rl_utils.errors import UserError
from rl_utils.sweep._plan import import_script

_LOCK_PATIENCE = 180  # seconds; a network file system holds a dead node's lock until its lease runs out


def _report(folder: Path) -> None:
    status = read_status(folder)
    evaluations = status["evaluations"]
    if evaluations and evaluations[-1][0] == status["step"]:  # other checkpoints have no fresh score
        tune.report({"step": status["step"], "eval_return": evaluations[-1][1]})


def run_trial(config: dict[str, Any], job: dict[str, Any]) -> None:
    argv, folder = job["trials"][config["trial"]]
    if not job["script"].exists():
        raise UserError(f"this node cannot see {job['script'].parent}: put --sweep-dir on a shared disk")
    if job["cwd"].is_dir():  # for relative paths in flags
        os.chdir(job["cwd"])
    sys.path.insert(0, str(job["import_path"]))  # for modules beside the user's script
    torch.set_num_threads(max(int(job["cpus"]), 1))
    if folder.exists():
        with FileLock(folder / LOCK, timeout=_LOCK_PATIENCE):
            pass
    script = import_script(job["script"])
    args = cli.parse(script.Args, [*argv, "--run-dir", str(folder)])
    if args.async_envs is None:  # count the trial's cores, not the node's
        args.async_envs = 1 < args.num_envs < job["cpus"]
    _sweep_hook.after_checkpoint = _report
    script.train(args)
