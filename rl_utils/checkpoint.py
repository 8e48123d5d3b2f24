"""Saving and restoring the live objects of a run: atomic, checksummed, versioned and free of pickle."""

from os import PathLike
from pathlib import Path
from typing import Any

from rl_utils._files import archive
from rl_utils._files.snapshots import check_savable, restore, snapshot

__all__ = ["check_savable", "load", "restore", "save", "snapshot"]

_VERSION = 5  # docs/formats.md says how the versions differ.


def save(path: str | PathLike[str], state: dict[str, Any]) -> None:
    """Write a snapshot. If this fails or is killed, the file that was there stays whole."""
    archive.write(Path(path), "checkpoint", _VERSION, state)


def load(path: str | PathLike[str], *, in_place: bool = False) -> dict[str, Any]:
    """Read a snapshot. A damaged, foreign or newer file raises UserError.

    in_place: the columns that a buffer lent to the snapshot are views of the file, for it to copy from.
    """
    return archive.read(Path(path), "checkpoint", _VERSION, in_place=in_place)
