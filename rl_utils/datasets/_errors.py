"""Giving the true cause when a file cannot be read."""

import os
import pickle
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from isal import isal_zlib

from rl_utils.errors import UserError, one_line

FORMATS = (
    "Tianshou, RL Unplugged, Minari, Dopamine, SB3 replay buffers, robomimic, ManiSkill, LeRobot, ALOHA and our own"
)
_DAMAGE: Any = (EOFError, OSError, pickle.UnpicklingError, zipfile.BadZipFile, zlib.error, isal_zlib.error)


class NotADataset(UserError):
    """A sound file of another kind. It is an error when the user names it, and is left out of a folder."""

    def __init__(self, path: Path, kind: str) -> None:
        super().__init__(f"{path} is in no known format: it is {kind}. The formats are {FORMATS}")
        self.kind = kind


class InColour(UserError):
    """Images that have the shape of a stack of Atari frames, and are none."""


def listed(items: Sequence[object]) -> str:
    """The first few, for a message."""
    more = f" and {len(items) - 3:,} more" if len(items) > 3 else ""
    return ", ".join(map(str, items[:3])) + more


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report whatever a file makes h5py, pyarrow, gzip, PIL or NumPy raise as one line with its path."""
    try:
        yield
    except UserError as error:
        if str(path) in str(error):
            raise
        raise (InColour if isinstance(error, InColour) else UserError)(f"{path}: {error}") from error
    except Exception as error:
        raise UserError(f"{path} {_cause(error)}") from error


def _cause(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"lacks a key: {one_line(error)}"
    if isinstance(error, MemoryError):
        return "needs more memory than this machine has"
    if isinstance(error, OSError) and error.errno:  # the system refused: no permission, a full temporary folder, ...
        return f"cannot be read: {os.strerror(error.errno)}" + (f" ({error.filename})" if error.filename else "")
    if isinstance(error, OSError) and re.search("plugin|required filter|can't open directory", str(error)):
        return "is compressed with a filter that h5py lacks: set HDF5_PLUGIN_PATH, or import hdf5plugin first"
    if isinstance(error, _DAMAGE):
        return f"is damaged or incomplete: {one_line(error)}"
    return f"does not have the contents that its format should have: {one_line(error)}"
