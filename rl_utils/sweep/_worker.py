"""One trial, on a Ray worker."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from ray import tune

from rl_utils import cli, run
from rl_utils._folder import read_status
from rl_utils.sweep._plan import import_script


def _report(folder: Path) -> None:
    """The whole run folder is Tune's checkpoint, so another node can continue it as `--run-dir` would."""
    status = read_status(folder)
    metrics: dict[str, Any] = {"step": status["step"]}
    evaluations = status.get("evaluations")
    if evaluations and evaluations[-1][0] == status["step"]:  # a plain checkpoint must not count as a fresh score
        metrics["eval_return"] = evaluations[-1][1]
    tune.report(metrics | {"evaluations": evaluations or []}, checkpoint=tune.Checkpoint.from_directory(folder))


def run_trial(config: dict[str, Any], job: dict[str, Any]) -> None:
    if os.path.isdir(job["cwd"]):  # for relative paths in flags, and modules beside the script
        os.chdir(job["cwd"])
    sys.path.insert(0, str(Path(job["script"]).parent))
    torch.set_num_threads(max(int(job["cpus"]), 1))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        path, folder = Path(scratch, Path(job["script"]).name), Path(scratch, "run")
        path.write_bytes(job["source"])  # shipped as text: the node need not have the user's file
        if checkpoint := tune.get_checkpoint():
            checkpoint.to_directory(folder)
        script = import_script(path)
        args = cli.parse(script.Args, [*job["argvs"][config["trial"]], "--run-dir", str(folder)])
        if args.async_envs is None:  # count the trial's cores, not the node's
            args.async_envs = 1 < args.num_envs < job["cpus"]
        run._observer = _report
        script.train(args)
