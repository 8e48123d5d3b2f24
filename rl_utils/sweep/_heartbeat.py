"""Knowing whether a trial's process is alive, from any node, and on a file system that has no locks.

While it lives, the process rewrites a small file beside its run folder every second.
"""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_INTERVAL = 1  # seconds between two beats
_SILENCE = 15  # seconds without a beat, after which the process counts as killed


@contextmanager
def beating(run_dir: Path) -> Iterator[None]:
    """Show that this process uses the folder, until the block ends."""
    path = _file(run_dir)
    ended = threading.Event()

    def beat() -> None:
        with suppress(OSError):  # A full disk must not end the trial here.
            path.write_text(str(time.time_ns()))

    def keep_beating() -> None:
        while not ended.wait(_INTERVAL):
            beat()

    beat()
    thread = threading.Thread(target=keep_beating, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        path.unlink(missing_ok=True)


def wait_until_ended(run_dirs: Iterable[Path]) -> None:
    """Return once no process beats for any of these folders."""
    # The nodes' clocks may differ, so we watch for a change of the content rather than read the time in it.
    last_change = {_file(run_dir): (b"", time.monotonic()) for run_dir in run_dirs}
    while True:
        for path, (earlier, when) in list(last_change.items()):
            try:
                content = path.read_bytes()
            except OSError:  # The process has ended, and removed it.
                del last_change[path]
                continue
            if content != earlier:
                last_change[path] = (content, time.monotonic())
            elif time.monotonic() - when > _SILENCE:
                path.unlink(missing_ok=True)
                del last_change[path]
        if not last_change:
            return
        time.sleep(0.1)


def _file(run_dir: Path) -> Path:
    return run_dir.with_name(f".{run_dir.name}.alive")
