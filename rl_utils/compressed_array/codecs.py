"""Lossless byte codecs, chosen by a name such as `zstd-3` or `lz4-frame/5`."""

import re
import threading
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import lz4.block
import lz4.frame
import zstandard
from isal import isal_zlib

from . import _rle as rle

# One compresses a piece. The other decompresses a list of pieces, none of which may grow past a limit.
_Functions = tuple[Callable[[bytes], bytes], Callable[[list[bytes], int], list[bytes]]]
_DAMAGE: Any = (ValueError, RuntimeError, zstandard.ZstdError, zlib.error, isal_zlib.error, lz4.block.LZ4BlockError)


def _check_size(claimed: int, limit: int) -> None:
    if not 0 <= claimed <= limit:
        raise ValueError(f"it claims to hold {claimed} bytes")


def _each(decompress: Callable[[bytes, int], bytes]) -> Callable[[list[bytes], int], list[bytes]]:
    return lambda pieces, limit: [decompress(piece, limit) for piece in pieces]


def _identity(_: int) -> _Functions:
    return bytes, lambda pieces, limit: pieces


def _zstd(level: int) -> _Functions:
    # A zstd context works with the GIL released and is not thread-safe, so each thread gets its own.
    contexts = threading.local()

    def compress(data: bytes) -> bytes:
        if not hasattr(contexts, "compressor"):
            contexts.compressor = zstandard.ZstdCompressor(level=level)
        return contexts.compressor.compress(data)

    def decompress(pieces: list[bytes], limit: int) -> list[bytes]:
        # A clip takes only microseconds, so no Python runs between one and the next.
        sizes = [0, *map(zstandard.frame_content_size, pieces)]
        _check_size(min(sizes), limit)
        _check_size(max(sizes), limit)
        if not hasattr(contexts, "decompressor"):
            contexts.decompressor = zstandard.ZstdDecompressor()
        return list(map(contexts.decompressor.decompress, pieces))

    return compress, decompress


def _deflate(library: Any, level: int) -> _Functions:
    def decompress(data: bytes, limit: int) -> bytes:
        stream = library.decompressobj()
        out = stream.decompress(data, limit + 1)
        if not stream.eof:
            raise ValueError("it is cut short or too long")
        return out

    return lambda data: library.compress(data, level), _each(decompress)


def _lz4_frame(level: int) -> _Functions:
    def decompress(data: bytes, limit: int) -> bytes:
        _check_size(lz4.frame.get_frame_info(data)["content_size"], limit)
        return lz4.frame.decompress(data)

    return partial(lz4.frame.compress, compression_level=level), _each(decompress)


def _lz4_block(level: int) -> _Functions:
    def decompress(data: bytes, limit: int) -> bytes:
        _check_size(int.from_bytes(data[:4], "little"), limit)
        return lz4.block.decompress(data)

    if level > 0:
        return partial(lz4.block.compress, mode="high_compression", compression=level), _each(decompress)
    return partial(lz4.block.compress, mode="fast", acceleration=max(-level, 1)), _each(decompress)


class _Family(NamedTuple):
    build: Callable[[int], _Functions]
    levels: range = range(0)
    default: int = 0


_FAMILIES = {
    "none": _Family(_identity),
    "delta": _Family(_identity),
    "zstd": _Family(_zstd, range(-100, 23), 3),
    "gzip": _Family(partial(_deflate, zlib), range(10), 6),
    "igzip": _Family(partial(_deflate, isal_zlib), range(4), 2),
    "lz4-frame": _Family(_lz4_frame, range(-65537, 17)),
    "lz4-block": _Family(_lz4_block, range(-65537, 17)),
    "rle": _Family(lambda _: (rle.encode_numpy, _each(rle.decode_numpy))),
    "rle-jit": _Family(lambda _: (rle.encode_jit, _each(rle.decode_jit))),
    "rle-old": _Family(lambda _: (rle.encode_numpy, _each(rle.decode_loop))),
}
_NAME = re.compile(rf"({'|'.join(_FAMILIES)})(?:/?([+-]?[0-9]{{1,9}}))?")


def _refuse(problem: str) -> ValueError:
    choices = (f"{n} ({f.levels[0]}..{f.levels[-1]})" if f.levels else n for n, f in _FAMILIES.items())
    return ValueError(
        f"{problem}; choose from auto, tiles, residuals, {', '.join(choices)}, "
        "with the level as in zstd-3, gzip1 or lz4-frame/5"
    )


class Codec:
    """A byte codec. The number in its name is the level, with its sign: `zstd-3` is level minus 3.

    `none` and `delta` leave bytes as they are; the stores give those two names their meaning.
    Any number of threads may use one instance at once.
    """

    def __init__(self, name: str) -> None:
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
        self._compress, self._decompress = family.build(self.level)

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
        except _DAMAGE as error:
            raise ValueError(f"damaged {self.family} data: {error}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name,)
