"""The process that trains one trial. A Ray worker starts it (see `_worker.py`), but it does not use Ray itself.

It writes one JSON object a line to its worker: `{"step": ..., "eval_return": ...}` after each evaluation, and at last
`{"finished": true}` or `{"error": ...}`. The worker answers each evaluation with a byte, once Tune lets the trial go
on. When the worker's pipe closes, the process saves and ends, as it does on SIGTERM.
"""

import json
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from rl_utils._files.locks import lock_folder
from rl_utils._files.run_folder import read_status
from rl_utils.errors import UserError, one_line
from rl_utils.sweep import _heartbeat

_TIME_TO_SAVE = 120  # seconds, after which a process that has lost its worker ends even if it hangs
_LOCK_PATIENCE = 180  # seconds; a network file system holds a dead node's lock until its lease runs out
_TERMINATED = 128 + signal.SIGTERM


class _Worker:
    """This end of the pipes to the worker."""

    def __init__(self) -> None:
        # The pipes move to other descriptors, so that what a script or an env prints cannot get into them.
        self._from_worker = os.dup(0)
        self._to_worker = os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._answers = threading.Semaphore(0)
        self._gone = False
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        while os.read(self._from_worker, 1):
            self._answers.release()
        self._gone = True
        signal.raise_signal(signal.SIGTERM)
        self._answers.release()
        time.sleep(_TIME_TO_SAVE)
        os._exit(_TERMINATED)

    def send(self, **message: Any) -> None:
        with suppress(OSError):  # `_listen` deals with a worker that has gone.
            os.write(self._to_worker, json.dumps(message).encode() + b"\n")

    def report(self, step: int, score: float) -> None:
        """Report an evaluation whose checkpoint is written, and wait until Tune has decided about the trial."""
        self.send(step=step, eval_return=score)
        self._answers.acquire()
        if self._gone:
            raise SystemExit(_TERMINATED)


def _train(order: dict[str, Any], worker: _Worker) -> None:
    # These take seconds to import, and the heartbeat should not wait for them.
    import torch

    from rl_utils import cli
    from rl_utils.hardware import machine
    from rl_utils.sweep.planning import import_script

    _wait_for_lock(Path(order["folder"]))
    sys.path.insert(0, order["import_path"])  # The user's script may import modules that lie beside it.
    torch.set_num_threads(max(int(order["cpus"]), 1))
    script = import_script(Path(order["script"]))

    class TrialArgs(script.Args):  # type: ignore[name-defined]
        def after_checkpoint(self, folder: Path) -> None:
            status = read_status(folder)
            evaluations = status.get("evaluations")
            if evaluations and evaluations[-1][0] == status["step"]:  # Other checkpoints have no fresh score.
                worker.report(*evaluations[-1])

    args = cli.parse(TrialArgs, [*order["argv"], "--run-dir", order["folder"]])
    machine.share_of_cores = order["cpus"]
    if args.device == "auto" and not order["gpus"]:  # No environment variable hides a Mac's GPU.
        args.cuda = False
    script.train(args)


def _wait_for_lock(folder: Path) -> None:
    """Wait for the lock of an earlier attempt to lapse. If it does not, the run itself will say so."""
    deadline = time.monotonic() + _LOCK_PATIENCE
    while os.access(folder, os.W_OK) and time.monotonic() < deadline:
        try:
            lock_folder(folder).release()
            return
        except UserError:
            time.sleep(0.5)


def _main() -> None:
    order = json.loads(sys.argv[1])
    folder = Path(order["folder"])
    # While it trains, the run replaces this handler with its own, which saves first.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(_TERMINATED))
    worker = _Worker()
    _heartbeat.wait_until_ended([folder])  # An earlier attempt may still be saving.
    outcome: dict[str, Any] = {"finished": True}
    try:
        with _heartbeat.beating(folder):
            _train(order, worker)
    except Exception as error:
        kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        outcome = {"error": kind + one_line(error)}
        traceback.print_exc()  # This goes to the trial's log.
    # The worker now closes its pipe, and that must not cut short what libraries do at exit.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    worker.send(**outcome)


if __name__ == "__main__":
    _main()
