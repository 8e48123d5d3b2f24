"""Shared memory with a slot for each env's observation. A space of no fixed size, such as Text, has no slots."""

import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from rl_utils.observations import flatten

_FIXED_SIZE = (gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary)
_FOLDER_IN_MEMORY = "/dev/shm"


def _part_bytes(part: Any) -> int:
    return math.ceil(math.prod(part.shape) * part.dtype.itemsize / 64) * 64  # Each part begins on a cache line.


def slot_bytes(space: Any) -> int:
    parts = flatten(space).values()
    return sum(map(_part_bytes, parts)) if all(isinstance(part, _FIXED_SIZE) for part in parts) else 0


@contextmanager
def shared_file(size: int) -> Iterator[Path]:
    """A file for each process to map within the block. Its name then goes, and the memory stays shared."""
    has_room = os.access(_FOLDER_IN_MEMORY, os.W_OK) and shutil.disk_usage(_FOLDER_IN_MEMORY).free > size
    with tempfile.TemporaryDirectory(dir=_FOLDER_IN_MEMORY if has_room else None, ignore_cleanup_errors=True) as folder:
        path = Path(folder, "observations")
        path.write_bytes(bytes(size))
        yield path


def map_slots(path: Path, space: Any) -> list[Any]:
    """For each env, arrays on the file's memory, nested as an observation is."""
    memory = np.memmap(path, np.uint8, "r+")
    offset = 0

    def arrays(part: Any) -> Any:
        nonlocal offset
        if isinstance(part, gym.spaces.Dict):
            return {key: arrays(inner) for key, inner in part.items()}
        if isinstance(part, gym.spaces.Tuple):
            return tuple(map(arrays, part))
        array = np.ndarray(part.shape, part.dtype, memory, offset)
        offset += _part_bytes(part)
        return array

    return [arrays(space) for _ in range(len(memory) // slot_bytes(space))]


def fill(slot: Any, observation: Any) -> None:
    if isinstance(slot, np.ndarray):
        slot[...] = observation
    else:
        for key in slot if isinstance(slot, dict) else range(len(slot)):
            fill(slot[key], observation[key])
