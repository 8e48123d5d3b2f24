"""The names that --compression takes, and the byte codecs, with errors that the command line shows as one line."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rl_utils.compressed_array import codec_name, codecs
from rl_utils.errors import UserError

__all__ = ["check_compression"]


@contextmanager
def as_user_error() -> Iterator[None]:
    """The array stands alone, so it refuses a name or damaged data with a plain ValueError."""
    try:
        yield
    except ValueError as error:
        raise UserError(str(error)) from error


def check_compression(name: str) -> str:
    """The usual spelling of a way to store frames. A UserError lists the choices."""
    with as_user_error():
        return codec_name(name)


def Codec(name: str) -> Any:
    """The byte codec of this name. Pickles name this function."""
    with as_user_error():
        return codecs.Codec(name)
