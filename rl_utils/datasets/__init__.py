"""Offline data, of Atari and of robots: reading other libraries' formats, recording, and compact formats of our own.

for chunk in rl_utils.datasets.read("buffer.hdf5"):
    chunk.observations, chunk.actions, ...
"""

from rl_utils.datasets._dataset import Chunk, Dataset
from rl_utils.datasets._find import read, read_all
from rl_utils.datasets._origin import Origin, common_origin, game_variant
from rl_utils.datasets._packed import Packed, pack
from rl_utils.datasets._packed_set import PackedSet
from rl_utils.datasets._restack import restack
from rl_utils.datasets._robots.demonstrations import Demonstrations, read_robot_data
from rl_utils.datasets._writer import Writer
from rl_utils.datasets.recording import record, record_policy

__all__ = [
    "Chunk",
    "Dataset",
    "Demonstrations",
    "Origin",
    "PackedSet",
    "Writer",
    "common_origin",
    "game_variant",
    "read",
    "read_all",
    "record_policy",
    "restack",
]
