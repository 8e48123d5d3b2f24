"""Starting Ray without its network side effects, and running the trials on Tune."""

import logging
import os
import pickle
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rl_utils.errors import UserError, import_extra, one_line
from rl_utils.flags.hints import flag_name
from rl_utils.sweep import records
from rl_utils.sweep._state import RAY_LOG, TUNE, SweepFolder, trial_log
from rl_utils.sweep.planning import SweepArgs, Trial

_GIGABYTE = 1e9


@contextmanager
def private_ray(local: bool = True) -> Iterator[Any]:
    """Yield the `ray` module. A Ray started in here has no dashboard, reports nothing and listens on loopback."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if local:  # Despite its name this works on Linux too. Ray reads it on import.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import_extra("ray.tune", "sweep", "a sweep")
    import ray
    from ray._private.node import Node

    # Even with include_dashboard=False and usage statistics off, Ray starts the dashboard's process,
    # which asks the cloud providers' metadata addresses where it runs. No setting stops that.
    start_api_server = Node.start_api_server
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    try:
        yield ray
    finally:
        Node.start_api_server = start_api_server  # type: ignore[method-assign]


@contextmanager
def connected(sweep: SweepArgs) -> Iterator[None]:
    """Join the cluster at `--address`, or start a private Ray. Leaving the block ends the trials' workers."""
    local = sweep.address is None or sweep.address.startswith(("127.", "localhost"))
    with private_ray(local) as ray:
        # On a host with TPUs, Ray would ask the metadata server about them.
        options = {} if sweep.address else {"include_dashboard": False, "resources": {"TPU": 0}}
        try:
            ray.init(sweep.address or "local", **options, log_to_driver=False, logging_level=logging.WARNING)
        except (ConnectionError, ValueError) as error:
            raise UserError(f"cannot reach Ray at {sweep.address or 'this machine'}: {one_line(error)}") from error
    try:
        if sweep.address is None:  # A cluster may grow, but here Tune would wait for ever.
            _check_resources(sweep, ray.cluster_resources())
        yield
    finally:
        ray.shutdown()


def _check_resources(sweep: SweepArgs, resources: dict[str, float]) -> None:
    available = {
        "cpus": resources.get("CPU", 0),
        "gpus": resources.get("GPU", 0),
        "memory_gb": resources.get("memory", 0) / _GIGABYTE,
    }
    for name, amount in available.items():
        if getattr(sweep, name) > amount:
            raise UserError(f"{flag_name(name)}: Ray has only {amount:g} here")


def fit(sweep: SweepArgs, script: Path, trials: list[Trial], folder: SweepFolder) -> dict[int, str]:
    """Run the trials that have not ended. Returns the errors, by trial."""
    terminal = _send_rays_messages_to(folder.path / RAY_LOG)
    os.environ["TUNE_DISABLE_STRICT_METRIC_CHECKING"] = "1"  # A trial that was done already reports nothing.
    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"  # Each run has its own TensorBoard file.
    # At the end Tune looks for the files of those loggers, and would warn that each trial lacks them.
    logging.getLogger("ray.tune.analysis.experiment_analysis").setLevel(logging.ERROR)
    os.environ["TUNE_DISABLE_SIGINT_HANDLER"] = "1"  # The sweep's first process deals with signals.
    from ray import tune

    from rl_utils.sweep._worker import run_trial

    def should_stop(_: str, result: Any) -> bool:
        if "eval_return" not in result:
            return False
        return records.should_stop(result["step"], result["eval_return"], sweep.stop_steps, sweep.stop_return)

    job = {
        "trials": [
            (trial.argv, folder.run_dir(index), folder.path / trial_log(index)) for index, trial in enumerate(trials)
        ],
        "script": folder.script,
        "import_path": script.parent,
        "cwd": Path.cwd(),
        "cpus": sweep.cpus,
    }
    resources = {"CPU": sweep.cpus, "GPU": sweep.gpus, "memory": int(sweep.memory_gb * _GIGABYTE)}
    pending = sorted(set(range(len(trials))) - set(folder.ended))
    tuner = tune.Tuner(
        tune.with_resources(tune.with_parameters(run_trial, job=job), resources),
        param_space={"trial": tune.grid_search(pending)},
        tune_config=tune.TuneConfig(scheduler=_asha(tune, sweep, trials, folder) if sweep.asha else None),
        run_config=tune.RunConfig(
            name=str(time.time_ns()),
            storage_path=str(folder.path / TUNE),
            stop=should_stop,
            failure_config=tune.FailureConfig(max_failures=sweep.max_failures),
            callbacks=[_bookkeeper(tune, trials, folder, terminal)],
            verbose=0,
        ),
    )
    results: Any = tuner.fit()
    return {result.config["trial"]: _cause(result.error) for result in results if result.error}


def _cause(error: BaseException) -> str:
    """Ray wraps what a worker raised, and its own text is mostly a traceback."""
    from ray.exceptions import RayActorError

    return "its Ray worker died" if isinstance(error, RayActorError) else one_line(getattr(error, "cause", error))


def _send_rays_messages_to(path: Path) -> int:
    """Ray prints tables, and pages of its own tracebacks in Python and in C++. Returns the old stdout's descriptor."""
    sys.stdout.flush()
    terminal = os.dup(1)
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    # This one tells a user why no trial starts on a cluster that is too small.
    logger = logging.getLogger("ray.tune.execution.insufficient_resources_manager")
    logger.addHandler(logging.StreamHandler(os.fdopen(terminal, "w", closefd=False)))
    return terminal


def _bookkeeper(tune: Any, trials: list[Trial], folder: SweepFolder, terminal: int) -> Any:
    """A callback that prints each evaluation and failure, and notes in the folder which trials have ended."""

    def say(event: dict[str, Any], text: str) -> None:
        index = event["trial"].config["trial"]
        trial = trials[index]
        name = " ".join(filter(None, (trial.env, trial.setting, f"seed={trial.seed}")))
        with open(terminal, "w", closefd=False) as out:  # Tune pickles its callbacks, so this holds no open file.
            print(f"trial {index}, {name}: {text}", file=out)

    def cause_of(event: dict[str, Any]) -> str:
        # Tune has just written this file. `get_pickled_error` looks for a copy, which is made only later.
        path = event["trial"].pickled_error_file
        return _cause(pickle.loads(Path(path).read_bytes())) if path else f"an error of Ray's, which {RAY_LOG} has"

    class Bookkeeper(tune.Callback):
        def on_trial_result(self, **event: Any) -> None:
            result = event["result"]
            if "eval_return" in result:
                say(event, f"step {result['step']:,}, return {result['eval_return']:.2f}")

        def on_trial_recover(self, **event: Any) -> None:
            attempt = event["trial"].num_failures + 1
            say(event, f"attempt {attempt} goes on from its last checkpoint, after: {cause_of(event)}")

        def on_trial_error(self, **event: Any) -> None:
            say(event, f"failed with: {cause_of(event)}")

        def on_trial_complete(self, **event: Any) -> None:
            folder.mark_ended(event["trial"].config["trial"])

    return Bookkeeper()


def _asha(tune: Any, sweep: SweepArgs, trials: list[Trial], folder: SweepFolder) -> Any:
    longest = max(trial.total_steps for trial in trials)
    first_rung = sweep.grace_steps or max(longest // 9, 1)
    scheduler = tune.schedulers.ASHAScheduler(
        time_attr="step",
        metric="eval_return",
        mode="max",
        max_t=2 * longest,  # This lies past the runs' end, which they reach by themselves.
        grace_period=min(first_rung, longest),
        reduction_factor=3,
    )
    for index in folder.ended:  # In a resumed sweep, the earlier trials still set the bar.
        earlier = SimpleNamespace(trial_id=f"earlier-{index}")
        scheduler.on_trial_add(None, earlier)
        for step, score in folder.evaluations(index):
            scheduler.on_trial_result(None, earlier, {"step": step, "eval_return": score})
    return scheduler
