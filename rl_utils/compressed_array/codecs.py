"""The names of the codecs: "auto", "tiles" and "residuals", and byte codecs such as `zstd-3` or `lz4-frame/5`."""

import re
from typing import Any, NamedTuple

POOL_CODECS = ("auto", "tiles", "residuals")
"""The codecs that are for images only. Every other name is that of a byte codec."""


class _Family(NamedTuple):
    levels: range = range(0)
    default: int = 0


_FAMILIES = {
    "none": _Family(),
    "delta": _Family(),
    "zstd": _Family(range(-100, 23), 3),
    "gzip": _Family(range(10), 6),
    "igzip": _Family(range(4), 2),
    "lz4-frame": _Family(range(-65537, 17)),
    "lz4-block": _Family(range(-65537, 17)),
    "rle": _Family(),
    "rle-jit": _Family(),
    "rle-old": _Family(),
}
_NAME = re.compile(rf"({'|'.join(_FAMILIES)})(?:/?([+-]?[0-9]{{1,9}}))?")


def codec_name(name: str) -> str:
    """The usual spelling of a codec's name. A ValueError lists the choices."""
    spelled = str(name).strip().lower()
    return spelled if spelled in POOL_CODECS else Codec(name).name


def _refuse(problem: str) -> ValueError:
    choices = (f"{n} ({f.levels[0]}..{f.levels[-1]})" if f.levels else n for n, f in _FAMILIES.items())
    return ValueError(
        f"{problem}; choose from auto, tiles, residuals, {', '.join(choices)}, "
        "with the level as in zstd-3, gzip1 or lz4-frame/5"
    )


class Codec:
    """A byte codec. The number in its name is the level, with its sign: `zstd-3` is level minus 3.

    `none` and `delta` leave bytes as they are; the stores give those two names their meaning.
    Any number of threads may use one instance at once. Pickles name this class.
    """

    def __init__(self, name: str) -> None:
        from ._clips import byte_codecs  # Its libraries are optional for a copy of this package.

        match = _NAME.fullmatch(str(name).strip().lower())
        if not match:
            raise _refuse(f"unknown compression {name!r}")
        self.family = match[1]
        family = _FAMILIES[self.family]
        self.level = family.default if match[2] is None else int(match[2])
        if match[2] is not None and self.level not in family.levels:
            raise _refuse(f"compression {name!r}: {self.family} has no level {self.level}")
        separator = "/" if "-" in self.family else ""
        self.name = f"{self.family}{separator}{self.level}" if family.levels else self.family
        self._compress, self._decompress = byte_codecs.BUILDERS[self.family](self.level)
        self._errors = byte_codecs.DAMAGE

    def compress(self, data: bytes) -> bytes:
        # Copy, because zstd's result keeps its worst-case allocation: several times its len().
        return bytes(memoryview(self._compress(data)))

    def decompress(self, data: bytes, limit: int = 2**30) -> bytes:
        """Undo `compress`. Damaged data, or data that would grow past `limit` bytes, raises ValueError."""
        return self.decompress_each([data], limit)[0]

    def decompress_each(self, pieces: list[bytes], limit: int = 2**30) -> list[bytes]:
        """`decompress` for each piece, in less time."""
        try:
            return self._decompress(pieces, limit)
        except self._errors as error:
            raise ValueError(f"damaged {self.family} data: {error}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name,)
