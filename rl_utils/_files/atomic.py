"""Writing files so that a crash, a full disk or a second writer leaves a whole version."""

import errno
import json
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import lock_descriptor

from rl_utils.errors import UserError, one_line


@contextmanager
def replace_atomically(path: Path, overwrite: bool = True) -> Iterator[IO[bytes]]:
    """Yield a file that takes the place of `path` only once all of it is on the disk.

    Of two writers at once the later to end wins. Without `overwrite`, the second gets a FileExistsError.
    """
    with ExitStack() as locks:
        partial = _claim_partial(path, overwrite, locks)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if not overwrite:
                path.touch(exist_ok=False)  # Only one process can create it.
            partial.replace(path)
        except BaseException:  # After the renaming, the name may be another writer's.
            partial.unlink(missing_ok=True)
            raise


def _claim_partial(path: Path, overwrite: bool, locks: ExitStack) -> Path:
    """A name beside `path` that no other writer uses.

    The usual one is fixed, so that the next save overwrites what a killed one left behind. A lock says whose it is.
    """
    usual = path.with_name(path.name + ".partial")
    is_busy = False
    if sys.platform != "win32":  # Windows cannot rename a file that is held open for its lock.
        file = locks.enter_context(usual.open("ab"))
        try:
            is_busy = not lock_descriptor(file.fileno(), blocking=False)
        except OSError:  # This file system has no locks, so nobody uses that name.
            usual.unlink(missing_ok=True)
        else:
            with suppress(FileNotFoundError):  # Its last owner may have renamed it between our opening and locking.
                if not is_busy and os.path.samestat(os.fstat(file.fileno()), usual.stat()):
                    return usual
    if is_busy and not overwrite:
        raise FileExistsError(errno.EEXIST, "another process is writing it")
    return path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")


def write_bytes(path: Path, data: bytes) -> None:
    with replace_atomically(path) as file:
        file.write(data)


def is_plain(value: Any) -> bool:
    """Whether JSON can hold the value. A tuple counts, and comes back as a list."""
    if isinstance(value, dict):
        return all(isinstance(name, str) and is_plain(part) for name, part in value.items())
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return isinstance(value, None | bool | int | float | str)


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, (json.dumps(content, indent=2, default=str) + "\n").encode())


def read_json(path: Path) -> dict[str, Any]:
    try:
        # Given bytes, json detects the byte-order marks and UTF-16 that Windows editors write.
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {one_line(error)}") from error
    if not isinstance(content, dict):
        raise UserError(f"cannot read {path}: it does not hold a JSON object")
    return content


def check_version(path: Path, found: Any, newest: int) -> None:
    if type(found) is not int or found < 1:
        raise UserError(f"{path} has no valid format version")
    if found > newest:
        raise UserError(
            f"{path} has format version {found}, and this release reads up to {newest}: upgrade cleanrl-compressed"
        )
