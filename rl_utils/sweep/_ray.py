"""Starting Ray without its network side effects, and running the trials on Tune."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from rl_utils.errors import UserError, import_extra, one_line
from rl_utils.sweep._plan import SweepArgs, Trial

_EXPERIMENT = "trials"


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


def fit(sweep: SweepArgs, script: Path, source: bytes, trials: list[Trial], folder: Path) -> tuple[list[Any], bool]:
    """Run or resume the trials. Returns Tune's result for each that has one, and whether none is left to run."""
    os.environ["TUNE_DISABLE_STRICT_METRIC_CHECKING"] = "1"  # checkpoints between evaluations carry no score
    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"  # each run has its own TensorBoard file
    from ray import tune

    from rl_utils.sweep._worker import run_trial

    argvs = [trial.argv for trial in trials]
    job = {"script": str(script), "source": source, "argvs": argvs, "cwd": os.getcwd(), "cpus": sweep.cpus}
    resources = {"CPU": sweep.cpus, "GPU": sweep.gpus, "memory": sweep.memory_gb * 1e9}
    trainable = tune.with_resources(tune.with_parameters(run_trial, job=job), resources)
    space = {"trial": tune.grid_search(list(range(len(trials))))}
    if tune.Tuner.can_restore(folder / _EXPERIMENT):
        tuner = tune.Tuner.restore(str(folder / _EXPERIMENT), trainable, resume_errored=True, param_space=space)
    else:
        tuner = tune.Tuner(trainable, param_space=space, **_configs(tune, sweep, trials, folder))
    if threading.current_thread() is threading.main_thread():  # Tune saves the sweep's state on SIGINT only
        signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    results = tuner.fit()
    ended = [trial.is_finished() for trial in results._experiment_analysis.trials]
    return [result for result in results if result.config], len(ended) == len(trials) and all(ended)


def _configs(tune: Any, sweep: SweepArgs, trials: list[Trial], folder: Path) -> dict[str, Any]:
    def should_stop(_: str, result: dict[str, Any]) -> bool:
        if "eval_return" not in result:
            return False
        scored = sweep.stop_return is not None and result["eval_return"] >= sweep.stop_return
        return scored or (sweep.stop_steps is not None and result["step"] >= sweep.stop_steps)

    class Narrator(tune.Callback):
        def on_trial_result(self, iteration: int, _trials: Any = None, **event: Any) -> None:
            result, trial = event["result"], trials[event["trial"].config["trial"]]
            if "eval_return" in result:
                name = " ".join(filter(None, (trial.env_id, trial.setting, f"seed={trial.seed}")))
                print(f"{name}: step {result['step']:,}, return {result['eval_return']:.2f}", flush=True)

    longest = max(trial.total_steps for trial in trials)
    scheduler = None
    if sweep.asha:
        grace = min(sweep.grace_steps or max(longest // 9, 1), longest)
        scheduler = tune.schedulers.ASHAScheduler("step", "eval_return", "max", longest, grace, reduction_factor=3)
    return {
        "tune_config": tune.TuneConfig(scheduler=scheduler, trial_dirname_creator=lambda t: str(t.config["trial"])),
        "run_config": tune.RunConfig(
            name=_EXPERIMENT,
            storage_path=str(folder),
            stop=should_stop,
            failure_config=tune.FailureConfig(max_failures=sweep.max_failures),
            checkpoint_config=tune.CheckpointConfig(num_to_keep=2),  # the newest may be cut short by a dying node
            callbacks=[Narrator()],
            verbose=0,
        ),
    }
