"""What a run and its workers share about stopping: catching signals, and ending the processes that envs started."""

import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_SECONDS_TO_TERMINATE = 1

envs_busy_since: float | None = None
"""The `time.monotonic()` at which this process began to wait for its envs. None if it is not waiting for them."""

_handlers_for_children: dict[int, Any] = {}


@contextmanager
def catching(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Handle these signals in this process only.

    A forked child inherits its parent's handlers. A simulator would then survive the `terminate()` in its env's
    `close`, so a child gets the handlers that were there before.
    """
    global _handlers_for_children
    outer = _handlers_for_children
    previous = {number: signal.signal(number, handler) for number in numbers}
    _handlers_for_children = previous | outer
    try:
        yield
    finally:
        _handlers_for_children = outer
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def _hold_signals() -> None:
    """A signal that comes just after the fork must wait until the child has its own handlers."""
    if _handlers_for_children:
        signal.pthread_sigmask(signal.SIG_BLOCK, _handlers_for_children)


def _release_signals() -> None:
    if _handlers_for_children:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _handlers_for_children)


def _restore_handlers() -> None:
    for number, handler in _handlers_for_children.items():
        signal.signal(number, handler)
    _release_signals()
    _handlers_for_children.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_signals, after_in_parent=_release_signals, after_in_child=_restore_handlers)


def lead_a_family() -> None:
    """Give this process a process group of its own, by which `family_of` finds its children even after its death."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)


def family_of(leaders: list[int]) -> set[psutil.Process]:
    """The processes that those with these ids have started, directly or not."""
    family = set()
    for leader in leaders:
        with suppress(psutil.Error):
            family.update(psutil.Process(leader).children(recursive=True))
    if leaders and hasattr(os, "getpgid"):
        for pid in set(psutil.pids()) - set(leaders):
            with suppress(OSError, psutil.Error):
                if os.getpgid(pid) in leaders:
                    family.add(psutil.Process(pid))
    return family


def end(processes: set[psutil.Process]) -> None:
    """Ask these processes to end, and kill those that do not."""
    for process in processes:
        with suppress(psutil.Error):
            process.terminate()
    deadline = time.monotonic() + _SECONDS_TO_TERMINATE
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
