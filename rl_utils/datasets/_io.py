"""Opening files that may be gzipped."""

import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from isal import igzip

from rl_utils.errors import import_extra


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
