"""Sharing a large read or write among the processor's cores."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

_Piece = TypeVar("_Piece")
_MAX_BY_DEFAULT = 8  # More would only wait for the memory.


def _default_threads() -> int:
    """OMP_NUM_THREADS is how sweeps and clusters tell each process its share of the cores."""
    setting = os.environ.get("OMP_NUM_THREADS", "")
    if setting.isdecimal() and int(setting) > 0:
        return min(int(setting), _MAX_BY_DEFAULT)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_BY_DEFAULT)


_threads = _default_threads()


def get_num_threads() -> int:
    """How many threads one large read or write may use."""
    return _threads


def set_num_threads(count: int) -> None:
    """Let one large read or write use this many threads. With 1, each stays on the thread that asks for it."""
    global _threads
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"the number of threads must be a whole number from 1 up, not {count!r}")
    _threads = count


def for_each(work: Callable[[_Piece], None], pieces: Sequence[_Piece], threads: int) -> None:
    """Do each piece once, on up to that many threads, of which this is one.

    The threads last only as long as the call. A standing pool would be quicker to start, but would not survive a fork.
    `ThreadPoolExecutor` would leave this thread idle, and refuses work once Python exits, when a buffer may be saved.
    """
    remaining = iter(pieces)
    failures: list[BaseException] = []

    def take_pieces() -> None:
        try:
            for piece in remaining:
                if not failures:
                    work(piece)
        except BaseException as failure:
            failures.append(failure)

    helpers = []
    for _ in range(min(threads, len(pieces)) - 1):
        helper = threading.Thread(target=take_pieces)
        try:
            helper.start()
        except RuntimeError:  # The system has no room for another thread, so the others do its share.
            break
        helpers.append(helper)
    take_pieces()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
