"""A trial, as Ray sees it: a function that starts the training process and passes its evaluations on to Tune.

Training does not happen in the worker itself. Tune calls this function in a thread, where a run cannot catch signals,
and Ray kills its workers at once when its own processes get SIGTERM. A process of its own has the time to save.
`_trial.py` is that process, and describes what the two say to each other.
"""

import json
import os
import subprocess
import sys
from typing import Any

import ray
from ray import tune

from rl_utils.errors import UserError

# A worker that exits kills its children, but not theirs. So its child is this go-between, which only waits.
_GO_BETWEEN = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"


def run_trial(config: dict[str, Any], job: dict[str, Any]) -> None:
    """Train trial number `config["trial"]`. It is a `--run-dir` run, so running it again continues it."""
    argv, folder, log_path = job["trials"][config["trial"]]
    if not job["script"].exists():
        raise UserError(f"this node cannot see {job['script'].parent}: put --sweep-dir on a shared disk")
    order = {
        "script": str(job["script"]),
        "import_path": str(job["import_path"]),
        "argv": argv,
        "folder": str(folder),
        "cpus": job["cpus"],
        "gpus": len(ray.get_gpu_ids()),
    }
    with log_path.open("ab") as log:
        process: Any = subprocess.Popen(
            [sys.executable, "-c", _GO_BETWEEN, sys.executable, "-m", "rl_utils.sweep._trial", json.dumps(order)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            bufsize=0,
            cwd=job["cwd"] if job["cwd"].is_dir() else None,  # Flags may hold relative paths.
            env=_environment(),
            start_new_session=True,  # Ray may also kill a worker's whole process group.
        )
    with process:  # Leaving this block, for any reason, closes the pipes. That asks the process to save and end.
        for line in process.stdout:
            message = json.loads(line)
            if "error" in message:
                raise UserError(message["error"])
            if "finished" in message:
                return
            tune.report(message)  # If Tune stops the trial here, this does not return.
            process.stdin.write(b"\n")
    raise UserError(f"its process was stopped or killed (exit code {process.returncode})")


def _environment() -> dict[str, str]:
    """The worker's environment and import path, with only the GPUs that Ray gave to this trial."""
    environment = dict(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    # Ray leaves every GPU visible to a task that asked for none, and `--device auto` would take the first.
    gpus = ",".join(map(str, ray.get_gpu_ids()))
    environment["CUDA_VISIBLE_DEVICES"] = gpus
    if "HIP_VISIBLE_DEVICES" in environment:  # AMD's variable, which wins where it is set
        environment["HIP_VISIBLE_DEVICES"] = gpus
    return environment
