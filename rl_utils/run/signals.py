"""Turning the signals that ask a process to stop into a flag, which a run reads when it is safe to save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self


class Abandoned(BaseException):
    """Raised by a signal inside `Signals.abandonable`."""


class Signals:
    """Turns SIGINT, SIGTERM and SIGHUP into a flag, read between iterations. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._abandonable = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other thread may set handlers
            numbers = [signal.SIGINT, signal.SIGTERM]
            # A closed terminal sends SIGHUP. nohup ignores it on purpose, and Windows has none.
            if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
                numbers.append(signal.SIGHUP)
            self._previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        self._previous = {}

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

    def _handle(self, number: int, _: object) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
        if self._abandonable:
            self._abandonable = False
            raise Abandoned
