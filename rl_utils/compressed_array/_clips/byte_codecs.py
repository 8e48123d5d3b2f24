"""The functions behind each family of byte codecs. Only this file needs zstandard, lz4 and isal."""

import threading
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import lz4.block
import lz4.frame
import zstandard
from isal import isal_zlib

from . import rle

# One compresses a piece. The other decompresses a list of pieces, none of which may grow past a limit.
_Functions = tuple[Callable[[bytes], bytes], Callable[[list[bytes], int], list[bytes]]]
DAMAGE: Any = (ValueError, RuntimeError, zstandard.ZstdError, zlib.error, isal_zlib.error, lz4.block.LZ4BlockError)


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


# Each takes a level, and returns the two functions.
BUILDERS: dict[str, Callable[[int], _Functions]] = {
    "none": _identity,
    "delta": _identity,
    "zstd": _zstd,
    "gzip": partial(_deflate, zlib),
    "igzip": partial(_deflate, isal_zlib),
    "lz4-frame": _lz4_frame,
    "lz4-block": _lz4_block,
    "rle": lambda _: (rle.encode_numpy, _each(rle.decode_numpy)),
    "rle-jit": lambda _: (rle.encode_jit, _each(rle.decode_jit)),
    "rle-old": lambda _: (rle.encode_numpy, _each(rle.decode_loop)),
}
