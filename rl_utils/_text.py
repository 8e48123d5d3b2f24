"""Showing names that came from files, whatever characters they hold."""


def printable(text: str) -> str:
    """The text on one line, with each character that cannot be seen, such as a terminal's escape, spelled out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
