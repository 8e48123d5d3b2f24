"""Run-length coding in three implementations of one format: n byte values, then n counts of 1 to 255."""

import numpy as np

from ..compiling import threaded_kernel

_LONGEST = 255


def _split(data: bytes, limit: int) -> tuple[np.ndarray, np.ndarray]:
    values, counts = np.frombuffer(data, np.uint8).reshape(2, -1)
    if counts.sum() > limit:
        raise ValueError("too long")
    return values, counts


def encode_numpy(data: bytes) -> bytes:
    if not data:
        return b""
    values = np.frombuffer(data, np.uint8)
    starts = np.flatnonzero(np.concatenate(([True], values[1:] != values[:-1])))
    lengths = np.diff(starts, append=len(values))
    pieces = -(-lengths // _LONGEST)
    counts = np.full(pieces.sum(), _LONGEST, np.uint8)
    counts[np.cumsum(pieces) - 1] = lengths - (pieces - 1) * _LONGEST
    return np.repeat(values[starts], pieces).tobytes() + counts.tobytes()


def decode_numpy(data: bytes, limit: int) -> bytes:
    return np.repeat(*_split(data, limit)).tobytes()


def decode_loop(data: bytes, limit: int) -> bytes:
    values, counts = _split(data, limit)
    out = bytearray()
    for value, count in zip(values.tolist(), counts.tolist(), strict=True):
        if count == 1:
            out.append(value)
        else:
            out += bytes((value,)) * count
    return bytes(out)


@threaded_kernel
def _find_runs(data: np.ndarray) -> np.ndarray:
    runs = np.empty((2, len(data)), np.uint8)
    n = 0
    for value in data:
        if n and runs[0, n - 1] == value and runs[1, n - 1] < _LONGEST:
            runs[1, n - 1] += 1
        else:
            runs[0, n], runs[1, n] = value, 1
            n += 1
    return runs[:, :n]


@threaded_kernel
def _expand_runs(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    out = np.empty(int(counts.sum()), np.uint8)
    at = 0
    for run in range(len(values)):
        for _ in range(counts[run]):
            out[at] = values[run]
            at += 1
    return out


def encode_jit(data: bytes) -> bytes:
    return _find_runs(np.frombuffer(data, np.uint8)).tobytes()


def decode_jit(data: bytes, limit: int) -> bytes:
    return _expand_runs(*_split(data, limit)).tobytes()
