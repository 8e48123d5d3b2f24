"""State that belongs to the whole process: the global random generators, signals, and the command line."""

import os
import random
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch


class GlobalGenerators:
    """Python's, NumPy's and torch's. The scripts use only torch's, but a fork may use any."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)

    def state_dict(self) -> dict[str, Any]:
        state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
        if self._device.type != "cpu":
            state[self._device.type] = torch.get_device_module(self._device).get_rng_state(self._device)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["cpu"])
        if self._device.type != "cpu" and self._device.type in state:
            torch.get_device_module(self._device).set_rng_state(state[self._device.type], self._device)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        state = self.state_dict()
        try:
            yield
        finally:
            self.load_state_dict(state)


class Abandoned(BaseException):
    """Raised by a signal inside `Signals.abandonable`."""


class Signals:
    """Turns SIGINT and SIGTERM into a flag, which the run reads between two steps. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._abandonable = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other thread may set handlers
            self._previous = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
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


def command(script: Path | None, *arguments: object) -> str:
    """A command that runs the script again, quoted for this system's shell."""
    words = ["python", str(script or sys.argv[0])]
    if script and script.parent == Path(__file__).resolve().parents[1] / "cleanrl_compressed":
        words = ["python", "-m", f"cleanrl_compressed.{script.stem}"]
    words += map(str, arguments)
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
