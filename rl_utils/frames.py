"""Buffers that release 0.3 pickled name this class here."""

from rl_utils._upgrade.stores import TileStore  # noqa: F401

__all__: list[str] = []
