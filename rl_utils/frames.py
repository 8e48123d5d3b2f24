"""Choosing where a buffer keeps its frames."""

from numpy.typing import DTypeLike

from rl_utils.clips import NO_KEY, ClipStore

__all__ = ["NO_KEY", "frame_store"]


def frame_store(
    shape: tuple[int, ...] | None, dtype: DTypeLike | None, compression: str, stack_axis: int | None = 0
) -> ClipStore:
    """The store that `compression` names."""
    return ClipStore(shape, dtype, compression, stack_axis)
