"""Turning clips back into stacks, for a store in memory and for a file alike."""

from typing import Any

import numpy as np

from rl_utils._kernels import spans
from rl_utils.errors import UserError

MAX_FRAMES = 32  # that a clip of differences gains after its first stack


def most_bytes(depth: int, frame_bytes: int, max_frames: int = MAX_FRAMES) -> int:
    """No sound clip is longer than this, before its codec."""
    return (max_frames + 2 * depth) * spans.worst_case(frame_bytes)


def decode(clips: list[Any], references: np.ndarray, bases: np.ndarray, keys: np.ndarray, out: np.ndarray) -> None:
    """`spans.decode` explains the arguments. Here the clips are not joined yet."""
    sizes = np.array(list(map(len, clips)), np.int64)
    if not spans.decode(b"".join(clips), sizes, references, bases, keys, keys.argsort(), out):
        raise UserError("a clip is damaged or has been freed")
