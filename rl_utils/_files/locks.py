"""Keeping a second process out of a folder."""

from pathlib import Path
from typing import Self

import filelock

from rl_utils.errors import UserError, notice, one_line

LOCK_FILE = ".lock"


class FolderLock:
    """The system drops this lock when its process dies, so none is left behind."""

    def __init__(self, folder: Path) -> None:
        path = folder / LOCK_FILE
        path.open("a").close()  # A folder that cannot be written to is an error, unlike one that cannot be locked.
        # A soft lock is a file that would outlive a killed run, and keep it from resuming.
        self._lock = filelock.FileLock(path, blocking=False, thread_local=False, fallback_to_soft=False)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise UserError(f"another process is using {folder}") from None
        except OSError as error:
            notice(f"warning: {folder} cannot be locked ({one_line(error)}), so do not start two processes in it")

    def release(self) -> None:
        self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def lock_folder(folder: Path) -> FolderLock:
    try:
        return FolderLock(folder)
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {one_line(error)}") from error
