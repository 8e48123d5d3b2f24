"""Starting Ray without its network side effects, and running the trials on Tune."""

import logging
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from rl_utils.errors import UserError, import_extra, one_line
from rl_utils.sweep._plan import SweepArgs, Trial
from rl_utils.sweep._state import SweepFolder


@contextmanager
def private_ray(local: bool = True) -> Iterator[Any]:
    """Yield the `ray` module. A Ray started in here has no dashboard, reports nothing and listens on loopback."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if local:  # despite its name this works on Linux too, and is read on import
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import_extra("ray.tune", "sweep", "a sweep")
    import ray
    from ray._private.node import Node

    # Even with include_dashboard=False and usage statistics off, Ray starts the dashboard's process,
    # which asks the cloud providers' metadata addresses where it runs. No setting stops that.
    with mock.patch.object(Node, "start_api_server"):
        yield ray


@contextmanager
def connected(sweep: SweepArgs) -> Iterator[None]:
    with private_ray(local=sweep.address is None or sweep.address.startswith(("127.", "localhost"))) as ray:
        # On a host with TPUs, Ray would ask the metadata server about them.
        options = {} if sweep.address else {"include_dashboard": False, "resources": {"TPU": 0}}
        try:
            ray.init(sweep.address or "local", **options, log_to_driver=False, logging_level=logging.WARNING)
        except (ConnectionError, ValueError) as error:
            raise UserError(f"cannot reach Ray at {sweep.address or 'this machine'}: {one_line(error)}") from error
    try:
        if sweep.address is None:  # a cluster may grow, but here Tune would wait for ever
            have = ray.cluster_resources()
            for flag, name, unit in (("cpus", "CPU", 1), ("gpus", "GPU", 1), ("memory_gb", "memory", 1e9)):
                if getattr(sweep, flag) * unit > have.get(name, 0):
                    raise UserError(f"--{flag.replace('_', '-')}: Ray has only {have.get(name, 0) / unit:g} here")
        yield
    finally:
        ray.shutdown()


def fit(sweep: SweepArgs, script: Path, trials: list[Trial], folder: SweepFolder) -> dict[int, str]:
    """Run the trials that have not ended, until they all have or a signal comes. Returns the errors, by trial."""
    os.environ["TUNE_DISABLE_STRICT_METRIC_CHECKING"] = "1"  # a trial that was done already reports nothing
    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"  # each run has its own TensorBoard file
    from ray import tune

    from rl_utils.sweep._worker import run_trial

    def should_stop(_: str, result: Any) -> bool:
        scored = sweep.stop_return is not None and result.get("eval_return", -math.inf) >= sweep.stop_return
        return scored or (sweep.stop_steps is not None and result.get("step", 0) >= sweep.stop_steps)

    job = {
        "trials": [(trial.argv, folder.run_dir(index)) for index, trial in enumerate(trials)],
        "script": folder.script,
        "import_path": script.parent,
        "cwd": Path.cwd(),
        "cpus": sweep.cpus,
    }
    resources = {"CPU": sweep.cpus, "GPU": sweep.gpus, "memory": sweep.memory_gb * 1e9}
    tuner = tune.Tuner(
        tune.with_resources(tune.with_parameters(run_trial, job=job), resources),
        param_space={"trial": tune.grid_search([index for index in range(len(trials)) if index not in folder.ended])},
        tune_config=tune.TuneConfig(scheduler=_asha(tune, sweep, trials, folder) if sweep.asha else None),
        run_config=tune.RunConfig(
            name=str(time.time_ns()),
            storage_path=str(folder.path / "tune"),
            stop=should_stop,
            failure_config=tune.FailureConfig(max_failures=sweep.max_failures),
            callbacks=[_bookkeeper(tune, trials, folder)],
            verbose=0,
        ),
    )
    if threading.current_thread() is threading.main_thread():  # Tune winds down in order on SIGINT only
        signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    results: Any = tuner.fit()
    return {result.config["trial"]: one_line(result.error) for result in results if result.error}


def _bookkeeper(tune: Any, trials: list[Trial], folder: SweepFolder) -> Any:
    class Bookkeeper(tune.Callback):
        def on_trial_result(self, **event: Any) -> None:
            result, trial = event["result"], trials[event["trial"].config["trial"]]
            if "eval_return" in result:
                name = " ".join(filter(None, (trial.env_id, trial.setting, f"seed={trial.seed}")))
                print(f"{name}: step {result['step']:,}, return {result['eval_return']:.2f}", flush=True)

        def on_trial_complete(self, **event: Any) -> None:
            folder.mark_ended(event["trial"].config["trial"])

    return Bookkeeper()


def _asha(tune: Any, sweep: SweepArgs, trials: list[Trial], folder: SweepFolder) -> Any:
    longest = max(trial.total_steps for trial in trials)
    grace = min(sweep.grace_steps or max(longest // 9, 1), longest)
    # Its limit lies past the runs' end, which they reach by themselves.
    scheduler = tune.schedulers.ASHAScheduler("step", "eval_return", "max", 2 * longest, grace, reduction_factor=3)
    for index in folder.ended:  # in a resumed sweep, the earlier trials still set the bar
        earlier = SimpleNamespace(trial_id=f"earlier-{index}")
        scheduler.on_trial_add(None, earlier)
        for step, score in folder.evaluations(index):
            scheduler.on_trial_result(None, earlier, {"step": step, "eval_return": score})
    return scheduler
