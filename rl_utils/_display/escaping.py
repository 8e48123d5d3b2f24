"""Showing or publishing what a user wrote: whatever characters it holds, and without the folders of their disk."""

import os
import re
from typing import Any

import numpy as np

# What only a path begins with: /a, ~/a, ./a, ../a, C:\a, \\server, and file:///a. It is not the // of a URL.
_START = r"(?:/(?!/[^/])|~[\w.-]*[/\\]|\.{1,2}[/\\]|[A-Za-z]:[/\\]|\\\\|(?<=file:)//)"
_PATH_IN_TEXT = re.compile(rf"""(?<![^\s=,;:|`'"(\[{{]){_START}[^\s,;|`'")\]}}]+""")
_EXTENSION = re.compile(r"\.[A-Za-z]\w*$")


def printable(text: str) -> str:
    """The text on one line, with each character that cannot be seen, such as a terminal's escape, spelled out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def markdown_text(text: str) -> str:
    """Text with a backslash before all that Markdown could take for markup, HTML, a formula or the end of a cell."""
    text = re.sub(r"[\\`*\[\]<>|&~$#]", r"\\\g<0>", printable(text))
    # An underscore inside a word is no markup, and most flags have one.
    return re.sub(r"(?<![^\W_])_|_(?![^\W_])", r"\\_", text)


def without_local_paths(value: Any) -> Any:
    """The value as plain JSON, with only the last part of each local path, since the rest often names the user.

    Paths are found at any depth of lists and dicts, and in the middle of text.
    """
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {without_local_paths(key): without_local_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_local_paths(item) for item in value]
    if isinstance(value, None | bool | int | float):
        return value
    if is_local_path(value):
        return last_part(str(value))
    return without_paths_in_text(str(value))  # `args.json` too holds any other object as its text.


def without_paths_in_text(text: str) -> str:
    return _PATH_IN_TEXT.sub(lambda match: last_part(match[0]), text)


def is_local_path(value: Any) -> bool:
    """Whether the whole value is one path. Unlike a path in the middle of some text, it may have spaces."""
    if isinstance(value, os.PathLike):
        return True
    if not isinstance(value, str) or "://" in value or not re.search(r"[/\\]", value):
        return False
    if re.match(_START, value) or os.path.exists(value):
        return True
    # This leaves names such as ALE/Pong-v5, and relative paths that do not lead anywhere from here.
    return bool(_EXTENSION.search(value)) and not _PATH_IN_TEXT.search(value)


def last_part(path: str) -> str:
    """The name at the end of a POSIX or a Windows path."""
    if path.rstrip("/\\") == os.path.expanduser("~"):  # Here the last part is the user's name.
        return "~"
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1] or path
