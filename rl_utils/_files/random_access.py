"""Reading any part of a large file in place, from any thread or forked process."""

import os
import sys
import threading
import weakref
from typing import IO

if sys.platform != "win32":
    import resource


class RandomAccess:
    """Takes over an open file. Its bytes stay in the page cache, which all processes on the machine share.

    It is no memory map, since touching a map of a file that has been shortened kills the process.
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
