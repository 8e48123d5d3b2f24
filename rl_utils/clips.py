"""Buffers that releases up to 0.3 pickled name these two classes here."""

from rl_utils._upgrade.stores import ClipStore, OpenClip  # noqa: F401

_OpenClip = OpenClip

__all__: list[str] = []
