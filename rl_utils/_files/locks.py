"""Keeping a second process out of a folder, or away from a file."""

import errno
import sys
from pathlib import Path
from typing import IO, Any, Self

from rl_utils.errors import UserError, notice, one_line

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

LOCK_FILE = ".lock"


def try_lock(file: IO[Any]) -> bool:
    """Lock an open file until it is closed. False if another holds it, and OSError if the system has no locks."""
    try:
        if sys.platform == "win32":
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        raise
    return True


class FolderLock:
    """The system drops this lock when its process dies, so none is left behind.

    filelock is not used, since without `flock` it turns to a lock file that would outlive a killed run.
    """

    def __init__(self, folder: Path) -> None:
        self._file = (folder / LOCK_FILE).open("a")
        try:
            is_ours = try_lock(self._file)
        except OSError as error:
            self._file.close()
            notice(f"warning: {folder} cannot be locked ({one_line(error)}), so do not start two processes in it")
            return
        if not is_ours:
            self._file.close()
            raise UserError(f"another process is using {folder}")

    def release(self) -> None:
        if not self._file.closed and sys.platform != "win32":
            fcntl.flock(self._file, fcntl.LOCK_UN)  # Forked workers share the open file, so closing is not enough.
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def lock_folder(folder: Path) -> FolderLock:
    try:
        return FolderLock(folder)
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {one_line(error)}") from error
