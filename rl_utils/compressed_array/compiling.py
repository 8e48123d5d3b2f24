"""Compiling with numba, through a disk cache that can neither go stale nor stop a run."""

import contextlib
import functools
import signal
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, NullCache


class _Cache(FunctionCache):
    """Numba's cache, which here treats a file that it cannot read as one that is missing."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            compiled = super().load_overload(sig, target_context)
        except MemoryError:
            raise
        except Exception:  # The files are pickles, and a damaged pickle can raise anything.
            compiled = None
            with contextlib.suppress(OSError):
                self.flush()
        if compiled is None:
            _announce()
        return compiled

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(Exception):  # A full disk or a damaged index only means compiling again next time.
            super().save_overload(sig, data)


class _NoCache(NullCache):
    def load_overload(self, sig: Any, target_context: Any) -> None:
        _announce()


@functools.cache
def _announce() -> None:
    print("compiling the compression kernels for their first use: this takes some seconds", file=sys.stderr)


@functools.cache
def _fingerprint(folder: Path) -> int:
    """A checksum of all the source in the folder and in its subfolders."""
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py"))))


@contextlib.contextmanager
def _signals_wait() -> Iterator[None]:
    """Handle the signals that come during the block after it. A handler that raises inside numba breaks it for good."""
    received: list[int] = []

    def deliver() -> None:
        for number in dict.fromkeys(received):
            signal.raise_signal(number)

    with contextlib.ExitStack() as afterwards:
        afterwards.callback(deliver)
        if threading.current_thread() is threading.main_thread():  # Handlers run on no other.
            for number in signal.valid_signals():
                if callable(handler := signal.getsignal(number)):
                    afterwards.callback(signal.signal, number, handler)
                    signal.signal(number, lambda number, _: received.append(number))
        yield


def kernel(function: Callable[..., Any], nogil: bool = False) -> Any:
    """A function that Python calls. It holds the GIL, so neither Ctrl-C nor another thread finds it half done."""
    # A cache file remembers the name under which its module was imported, and numba does not notice when a helper
    # in another file of this package changes. The function's name is part of the file's name, so both go into it.
    checksum = zlib.crc32(function.__module__.encode(), _fingerprint(Path(__file__).parent))
    function.__qualname__ += f"_{checksum:08x}"
    dispatcher: Any = numba.njit(nogil=nogil, error_model="numpy")(function)
    # The first call with each set of types goes through this method, which compiles the kernel or loads it.
    dispatcher._compile_for_args = _signals_wait()(dispatcher._compile_for_args)
    try:
        dispatcher._cache = _Cache(function)
    except RuntimeError:  # In a read-only install, numba has nowhere to cache.
        dispatcher._cache = _NoCache()
    return dispatcher


def threaded_kernel(function: Callable[..., Any]) -> Any:
    """A kernel that releases the GIL, so that several threads can run it at once."""
    return kernel(function, nogil=True)


def helper(function: Callable[..., Any]) -> Any:
    """A function that only kernels call. It allocates nothing, so numba need not count references to its arrays."""
    options: Any = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(forceinline=True, error_model="numpy", **options)(function)
