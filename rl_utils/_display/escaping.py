"""Showing names that came from files, whatever characters they hold."""

import re


def printable(text: str) -> str:
    """The text on one line, with each character that cannot be seen, such as a terminal's escape, spelled out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def markdown_text(text: str) -> str:
    """Text with a backslash before all that Markdown could take for markup, HTML, a formula or the end of a cell."""
    text = re.sub(r"[\\`*\[\]<>|&~$#]", r"\\\g<0>", printable(text))
    # An underscore inside a word is no markup, and most flags have one.
    return re.sub(r"(?<![^\W_])_|_(?![^\W_])", r"\\_", text)
