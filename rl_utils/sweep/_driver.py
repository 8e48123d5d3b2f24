"""The process that talks to Ray, which Ray calls the driver, and how the sweep's first process watches over it.

When Ray's other processes die, as they do when a scheduler signals a whole job, Ray ends its driver at once or leaves
it blocked for a minute. The first process has to stay until the trials have saved, or the scheduler kills them.
So that process never connects to Ray itself.
"""

import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from rl_utils._files.locks import lock_folder
from rl_utils.errors import UserError, notice, one_line
from rl_utils.run.signals import Signals
from rl_utils.sweep import _heartbeat, _ray
from rl_utils.sweep._state import RAY_LOG, SweepFolder
from rl_utils.sweep.planning import SweepArgs, Trial


def run_trials(sweep: SweepArgs, script: Path, trials: list[Trial], path: Path) -> dict[int, str]:
    """Run the trials that have not ended, and return the errors by trial. After a signal, exit with code 130."""
    # A fork need not import torch again, but it is safe on Linux only.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pipe, drivers_end = context.Pipe()
    driver = context.Process(target=_drive, args=(sweep, script, trials, drivers_end))
    driver.start()
    drivers_end.close()

    folder = errors = None
    with Signals() as signals, ExitStack() as locked:
        try:
            # The folder is made only once Ray is there, so that a wrong address leaves none behind.
            if _receive(pipe, signals):
                folder = locked.enter_context(_claim_folder(path, sweep, script, trials))
                with suppress(ConnectionError):
                    pipe.send(folder)
                errors = _receive(pipe, signals)
        finally:
            # A private Ray dies with its driver, and a cluster ends the driver's workers. The trials notice that.
            driver.kill()
            driver.join()
        if folder:
            if errors is None:
                notice("stopping; the trials that are running will save first")
            _heartbeat.wait_until_ended(map(folder.run_dir, range(len(trials))))

    if errors is not None:
        return errors
    advice = f"to resume, run the same command with --sweep-dir {path}"
    if not signals.received:
        raise UserError(f"Ray stopped before the sweep's end, and {path / RAY_LOG} may say why; {advice}")
    notice(f"interrupted; {advice}")
    raise SystemExit(130)


@contextmanager
def _claim_folder(path: Path, sweep: SweepArgs, script: Path, trials: list[Trial]) -> Iterator[SweepFolder]:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make the sweep's folder {path}: {one_line(error)}") from error
    with lock_folder(path):
        folder = SweepFolder(path, sweep, script, trials)
        if folder.script.read_bytes() != script.read_bytes():
            notice(f"warning: {script.name} has changed; the sweep goes on with {folder.script}, so its trials compare")
        notice(f"{len(trials)} trials in {path}, {len(folder.ended)} of them done")
        yield folder


def _receive(pipe: Connection, signals: Signals) -> Any:
    """The driver's next message, or None if it dies or a signal comes first."""
    while not pipe.poll(0.1):
        if signals.received:
            return None
    try:
        message = pipe.recv()
    except (EOFError, ConnectionError):
        return None
    if isinstance(message, UserError):
        raise message
    return message


def _drive(sweep: SweepArgs, script: Path, trials: list[Trial], pipe: Connection) -> None:
    """Connect and say so, receive the sweep's folder, run the trials, and send their errors."""
    threading.Thread(target=_die_with_parent, daemon=True).start()
    try:
        with _ray.connected(sweep):
            pipe.send("connected")
            errors = _ray.fit(sweep, script, trials, folder=pipe.recv())
        pipe.send(errors)
    except UserError as error:
        pipe.send(error)
    except KeyboardInterrupt:
        pass  # Ctrl-C reaches the first process too, which says what happens next.


def _die_with_parent() -> None:
    """If the first process is killed outright, the sweep must not go on unseen."""
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(1)
