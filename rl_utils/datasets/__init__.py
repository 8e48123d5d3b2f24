"""Offline data, of Atari and of robots: reading other libraries' formats, recording, and compact formats of our own.

for chunk in rl_utils.datasets.read("buffer.hdf5"):
    chunk.observations, chunk.actions, ...
"""

from rl_utils._upgrade.datasets import register_moved_modules
from rl_utils.datasets._clips.packed_set import PackedSet
from rl_utils.datasets._dataset import Chunk, Dataset
from rl_utils.datasets._demonstrations import Demonstrations, read_robot_data
from rl_utils.datasets._find import read, read_all
from rl_utils.datasets._log import DatasetLog
from rl_utils.datasets._origin import Origin, common_origin, game_variant
from rl_utils.datasets._recording import origin_of_env, record_policy
from rl_utils.datasets._restack import restack
from rl_utils.datasets._writer import Writer

__all__ = [
    "Chunk",
    "Dataset",
    "DatasetLog",
    "Demonstrations",
    "Origin",
    "PackedSet",
    "Writer",
    "common_origin",
    "game_variant",
    "origin_of_env",
    "read",
    "read_all",
    "read_robot_data",
    "record_policy",
    "restack",
]

register_moved_modules()
