"""Errors that a user can fix, and that the command line prints as one line."""

import importlib
import sys
from types import ModuleType

from tqdm import tqdm

__all__ = ["UserError", "notice"]


class UserError(ValueError):
    """Bad input. The message names the cause, so the command line shows no traceback."""


def one_line(error: BaseException) -> str:
    """The text of an error, without line breaks."""
    return " ".join(str(error).split()) or type(error).__name__


def notice(message: str) -> None:
    """Tell the user something without tearing the progress bar."""
    tqdm.write(message, file=sys.stderr)


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f'{purpose} needs {module} ({one_line(error)}): pip install "cleanrl-compressed[{extra}]"'
        ) from error
