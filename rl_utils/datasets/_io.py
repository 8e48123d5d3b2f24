"""The files of datasets: opening one that may be gzipped, reading one in place, and making a new one."""

import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from isal import igzip

from rl_utils._files.atomic import replace_atomically
from rl_utils.errors import UserError, import_extra, one_line

if sys.platform != "win32":
    import resource


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def open_stream(path: Path) -> Any:
    return igzip.open(path) if is_gzipped(path) else path.open("rb")


def with_or_without_gz(path: Path) -> Path:
    zipped = path.with_name(path.name + ".gz")
    return zipped if zipped.exists() and not path.exists() else path


def open_seekable(path: Path) -> Any:
    """HDF5 and ZIP are read out of order, so a gzipped one is unpacked to a temporary file, not to memory."""
    if not is_gzipped(path):
        return path.open("rb")
    unpacked = tempfile.TemporaryFile()  # noqa: SIM115
    with igzip.open(path) as stream:
        shutil.copyfileobj(stream, unpacked)
    unpacked.flush()
    return unpacked


def open_hdf5(path: Path) -> Any:
    h5py = import_extra("h5py", "datasets", "reading HDF5")
    if not is_gzipped(path):
        try:
            return h5py.File(path, "r", locking=False)  # cluster file systems often cannot lock
        except OSError:  # If this process has the file open already, HDF5 demands the same way of locking.
            return h5py.File(path, "r")
    unpacked = open_seekable(path)
    file = h5py.File(unpacked, "r")
    weakref.finalize(file, file.id.close)  # HDF5 must let go of a Python file before the interpreter exits
    return file


class RandomAccess:
    """Takes over an open file, and reads any part of it from any thread or forked process.

    Its bytes stay in the page cache, which all processes on the machine share. It is no memory map, since
    touching a map of a file that has been shortened kills the process.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.descriptor, self._lock = file, file.fileno(), threading.Lock()
        weakref.finalize(self, file.close)
        if sys.platform != "win32":
            # A long log has hundreds of files, and by default a process may keep only 256 or 1,024 open.
            allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
            if 0 < allowed < 2 * self.descriptor:
                resource.setrlimit(resource.RLIMIT_NOFILE, (2 * allowed if most < 0 else min(2 * allowed, most), most))

    def read(self, start: int, size: int) -> bytes:
        """Fewer than `size` bytes, if the file ends before."""
        if sys.platform != "win32":
            return os.pread(self.descriptor, size, start)  # Forked processes share a position, and this uses none.
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)


def check_writable(path: Path) -> None:
    """Fail now, not after the long work. Data is never overwritten."""
    if path.exists() or path.is_symlink():
        raise UserError(f"{path} already exists: choose another name, or delete it")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UserError(f"cannot write {path}: {one_line(error)}") from error


class NameTaken(UserError):
    """Another job has written a file of this name, or is writing one."""


@contextmanager
def new_file(path: Path, overwrite: bool = False) -> Iterator[IO[bytes]]:
    """The file appears at `path` only if the block ends well."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(path, overwrite) as file:
            yield file
    except FileExistsError as error:
        raise NameTaken(f"{path} already exists, or another job is writing it: choose another name") from error
    except OSError as error:
        raise UserError(f"cannot write {path}: {one_line(error)}") from error
