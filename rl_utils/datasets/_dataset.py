"""What every reader returns."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rl_utils.errors import UserError, one_line

STACK_SHAPE = (4, 84, 84)
SLAB_ROWS = 256


class Slab(NamedTuple):
    """Consecutive rows of a dataset."""

    observations: np.ndarray  # uint8 (n, 4, 84, 84), oldest frame first
    actions: np.ndarray  # int64 (n,)
    rewards: np.ndarray  # float32 (n,)
    next_observations: np.ndarray  # like `observations`, and a copy of them where `has_next` is False
    terminations: np.ndarray  # bool (n,), like the rest
    truncations: np.ndarray
    has_next: np.ndarray  # False where the successor was not recorded
    episode_starts: np.ndarray  # True where a row does not continue the one before: always, in shuffled data


@dataclass(frozen=True)
class Origin:
    """What is known of how the data was made. None means unknown."""

    env_id: str | None = None
    n_actions: int | None = None
    sticky_actions: float | None = None
    padding: str | None = None  # what fills a stack at an episode's start: "zero", or "reset" for the first frame
    max_pooled: bool | None = None  # False for frames shrunk from raw screens
    frame_skip: int | None = None  # emulator frames a step; 0 if it varies
    clipped_rewards: bool | None = None
    shuffled: bool = False  # the rows are in no order, so episodes are unknown
    recipe: str | None = None  # for our own recordings: the expert and its settings


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report whatever a broken file makes h5py, gzip, PIL or numpy raise as one line with its path."""
    try:
        yield
    except UserError as error:
        raise UserError(str(error) if str(path) in str(error) else f"{path}: {error}") from error
    except KeyError as error:
        raise UserError(f"{path} lacks a key: {one_line(error)}") from error
    except MemoryError:
        raise UserError(f"{path} is damaged, or too large for this machine's memory") from None
    except Exception as error:
        raise UserError(f"{path} is damaged or cannot be read: {one_line(error)}") from error


class Dataset:
    """Has a length in transitions, and yields `Slab`s each time it is iterated."""

    format = ""

    def __init__(self, path: Path, origin: Origin, length: int) -> None:
        if length <= 0:
            raise UserError(f"{path} holds no transitions")
        self.path, self.origin, self._length = path, origin, int(length)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Slab]:
        kinds = (np.uint8, np.int64, np.float32, np.uint8, bool, bool, bool, bool)
        with reading(self.path):
            for raw in self._slabs():
                if raw.actions.dtype.kind not in "iu" and (raw.actions % 1 != 0).any():
                    raise UserError("the actions are not whole numbers")
                slab = Slab._make(np.asarray(field, kind) for field, kind in zip(raw, kinds, strict=True))
                if any(field.shape != (len(slab.observations),) for field in (*slab[1:3], *slab[4:])):
                    raise UserError("the actions, rewards and ends are not one number for each observation")
                slab.next_observations[~slab.has_next] = slab.observations[~slab.has_next]
                yield slab

    @property
    def parts(self) -> list["Dataset"]:
        """The separate files or checkpoints that this dataset is made of."""
        return [self]

    def _slabs(self) -> Iterator[Slab]:
        raise NotImplementedError


def spans(length: int, size: int = SLAB_ROWS) -> Iterator[tuple[int, int]]:
    return ((start, min(start + size, length)) for start in range(0, length, size))
