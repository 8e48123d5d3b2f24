"""What a user reads in the terminal: sizes, scores, commands to copy, and errors as one line."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from tqdm import tqdm

from rl_utils.errors import UserError, one_line


def format_bytes(count: float) -> str:
    return tqdm.format_sizeof(count, "B")


def describe(scores: list[float]) -> str:
    return f"mean return {np.mean(scores):.2f} +/- {np.std(scores):.2f} over {len(scores)} games"


def command(script: Path | None, *arguments: object) -> str:
    """A command that runs the script again, quoted for this system's shell."""
    words = ["python", str(script or sys.argv[0])]
    if script and script.parent == Path(__file__).resolve().parents[1] / "cleanrl_compressed":
        words = ["python", "-m", f"cleanrl_compressed.{script.stem}"]
    words += map(str, arguments)
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


@contextmanager
def short_errors() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        print(f"error: {one_line(error)}", file=sys.stderr)
        raise SystemExit(1) from error
    except KeyboardInterrupt:
        raise SystemExit(130) from None
