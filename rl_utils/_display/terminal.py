"""What a user reads in the terminal: sizes, scores, commands to copy, and errors as one line."""

import os
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from rl_utils.errors import UserError, one_line


def format_bytes(count: float) -> str:
    return tqdm.format_sizeof(count, "B")


def describe(scores: list[float]) -> str:
    return f"mean return {np.mean(scores):.2f} +/- {np.std(scores):.2f} over {len(scores)} episodes"


def command(script: Path | None, *arguments: object, python: str = "python") -> str:
    """A command that runs the script again, quoted for this system's shell."""
    words = [python, str(script or sys.argv[0])]
    if script and script.parent == Path(__file__).resolve().parents[2] / "cleanrl_compressed":
        words = [python, "-m", f"cleanrl_compressed.{script.stem}"]
    words += map(str, arguments)
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def script_of(function: Any) -> Path | None:
    """The file that holds a function. A notebook has none."""
    source = Path(function.__code__.co_filename if hasattr(function, "__code__") else "")
    return source.resolve() if source.is_file() else None


class _Output:
    """Stands in for stdout or stderr, and discards what is written once nobody reads it any more."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, method: Callable[..., Any], *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError:
            # Python flushes the real stream once more as it exits, and that must not fail either.
            with open(os.devnull, "w") as nowhere, suppress(OSError):
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def output_that_cannot_fail() -> Iterator[None]:
    """A closed pipe or terminal, or a full disk under a log file, must not end a run: not even from an env's print."""
    if threading.current_thread() is not threading.main_thread():  # The streams belong to the whole process.
        yield
        return
    stdout, stderr = _Output(sys.stdout), _Output(sys.stderr)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            yield
        finally:
            stdout.flush()


@contextmanager
def short_errors() -> Iterator[None]:
    """End a command with one line and exit code 1, for errors that its user can fix."""
    try:
        with output_that_cannot_fail():
            yield
    except UserError as error:
        print(f"error: {one_line(error)}", file=sys.stderr)
        raise SystemExit(1) from error
    except MemoryError as error:
        print(f"error: there is not enough memory for these sizes: {one_line(error)}", file=sys.stderr)
        raise SystemExit(1) from error
    except KeyboardInterrupt:
        raise SystemExit(130) from None
