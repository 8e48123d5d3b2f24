"""Writing files so that a crash or a full disk leaves the old version whole."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from rl_utils.errors import UserError, one_line


@contextmanager
def replace_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that takes the place of `path` only once all of it is on the disk."""
    # A fixed name, so that the next save overwrites what a killed one left behind.
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    with replace_atomically(path) as file:
        file.write(data)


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
