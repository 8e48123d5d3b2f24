"""Offline Atari data: reading the formats of other libraries, recording, and a compact format of our own.

for slab in rl_utils.datasets.read("buffer.hdf5"):
    slab.observations, slab.actions, ...
"""

from rl_utils.datasets._dataset import Dataset, Origin, Slab
from rl_utils.datasets._detect import common_origin, read
from rl_utils.datasets._packed import Packed, pack
from rl_utils.datasets._record import record

__all__ = ["Dataset", "Origin", "Packed", "Slab", "common_origin", "pack", "read", "record"]
