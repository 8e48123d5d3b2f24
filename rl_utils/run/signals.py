"""Turning the signals that ask a process to stop into a flag, which a run reads when it is safe to save."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from rl_utils.envs import stopping
from rl_utils.errors import notice

_PATIENCE = 10  # seconds that an env gets to finish its step after a signal; schedulers commonly kill after 30


class Abandoned(BaseException):
    """Raised by a signal inside `Signals.abandonable`."""


class Signals:
    """Turns SIGINT, SIGTERM and SIGHUP into a flag, read between iterations.

    A second Ctrl-C stops at once. If an env hangs, so that the iteration never ends, the process exits without saving.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._abandonable = False
        self._env_hangs = False
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # No other thread may set handlers.
            # A closed terminal sends SIGHUP, which nohup ignores on purpose.
            numbers = [
                number
                for number in stopping.STOP_SIGNALS
                if number.name != "SIGHUP" or signal.getsignal(number) is not signal.SIG_IGN
            ]
            self._cleanup.enter_context(stopping.catching(numbers, self._handle))
            self._exited = threading.Event()
            self._cleanup.callback(self._exited.set)
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @contextmanager
    def abandonable(self) -> Iterator[None]:
        """For work that changes no training state and may outlast a scheduler's patience."""
        self._abandonable = True
        try:
            if self.received:
                raise Abandoned
            yield
        finally:
            self._abandonable = False

    def _handle(self, number: int, _: Any) -> None:
        if self._env_hangs:
            self._env_hangs = False
            notice(f"interrupted, and an env has hung for {_PATIENCE} seconds; the last checkpoint is untouched")
            raise SystemExit(128 + number)
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self.received and hasattr(signal, "pthread_kill"):
            threading.Thread(target=self._watch_envs, args=(number,), daemon=True).start()
        self.received = number
        if self._abandonable:
            self._abandonable = False
            raise Abandoned

    def _watch_envs(self, number: int) -> None:
        """If an env hangs, send the signal again. That wakes the main thread, whose handler then exits."""
        signalled_at = time.monotonic()
        while not self._exited.wait(0.1):
            busy_since = stopping.envs_busy_since
            if busy_since is not None and time.monotonic() - max(busy_since, signalled_at) > _PATIENCE:
                self._env_hangs = True
                signal.pthread_kill(threading.main_thread().ident or 0, number)
                return
