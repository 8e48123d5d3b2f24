"""The arrays that share a pool, and the rules that keep their frames whole through threads, interrupts and failures.

A write has three steps. It adds the new frames; it puts their ids into the array, with one assignment; and only then
does it release the old frames. Wherever it stops, each slot names a whole frame, old or new. The counts of references
may then be off, so the next write first counts them afresh from the ids, much as a database recovers from its journal.

A read starts with a *snapshot* of the ids that it wants, and then decodes them with no lock held. A write that comes
meanwhile takes references for that snapshot before it releases anything, so the reader's frames stay.
"""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from ._clips.pool import ClipPool
from ._floats import FloatPool
from ._kernels.memory import lazy_zeros
from ._kernels.recent import Recent
from ._pool import Pool
from .codecs import POOL_CODECS, codec_name

_NEWEST_VERSION = 7  # of saved frames
_MANY_IDS = 2**16
MANY_ARRAYS = 8


class Owner:
    """Stands for one array and its views. Their frames are released once the last of them has dropped it."""

    def __init__(self, ids: np.ndarray) -> None:
        self.nbytes = ids.nbytes


class Family:
    """It is pickled empty, and each array then restores its own frames into it. Old pickles pass two arguments."""

    def __init__(self, height: int, width: int, dtype: str = "u1", codec: str = "tiles") -> None:
        self.pool = _new_pool(height, width, np.dtype(dtype), codec_name(codec))
        self._recent = Recent(height * width, relies=self.pool.codec not in POOL_CODECS)
        self.writes = 0
        # Each member is an Owner or a snapshot, with the ids whose references it holds. The key is its weakref's id.
        self._members: OrderedDict[int, tuple[weakref.ref, np.ndarray]] = OrderedDict()
        self._departed: list[weakref.ref] = []
        self._snapshots: list[weakref.ref] = []  # those that were taken since the last write
        self._unfinished = False
        self.renew_locks()
        _FAMILIES.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Family, (self.pool.height, self.pool.width, self.pool.dtype.str, self.pool.codec)

    def renew_locks(self) -> None:
        self.writing = threading.RLock()  # held for a whole write
        self._assigning = threading.RLock()  # held only while ids are assigned or copied, so readers hardly wait

    def new_ids(self, shape: tuple[int, ...], is_temporary: bool = False) -> tuple[Owner, np.ndarray]:
        """The ids of a new array, all 0, and the owner that keeps their frames."""
        ids = lazy_zeros(shape, np.int32) if is_temporary else np.zeros(shape, np.int32)
        owner = Owner(ids)
        with self.writing:
            self._join(owner, ids)
        return owner, ids

    def nbytes(self, owner: Owner) -> int:
        """An array's share of the memory. The oldest counts the pool."""
        with self.writing:
            oldest = next(member for ref, _ in self._members.values() if isinstance(member := ref(), Owner))
            return owner.nbytes + (self.pool.nbytes + self._recent.nbytes if oldest is owner else 0)

    def snapshot(self, select: Callable[[], np.ndarray]) -> np.ndarray:
        """A copy of some of a member's ids. Their frames stay in the pool for as long as the copy is alive."""
        with self._assigning:
            ids = np.array(select(), order="C")
            self._snapshots = [ref for ref in self._snapshots if ref() is not None] + [weakref.ref(ids)]
        return ids

    def add(self, frames: np.ndarray, depth: int, shape: tuple[int, ...]) -> np.ndarray:
        """For the `add` of a write: the ids of contiguous uint8 frames, which came from stacks of this depth."""
        return self._recent.add(self.pool, frames, depth).reshape(shape) if len(frames) else np.zeros(shape, np.int32)

    def write(self, ids: np.ndarray, index: Any, add: Callable[[], np.ndarray], may_repeat: bool = False) -> None:
        """Assign to a member's ids. `add` returns the new ids, each of which holds one reference.

        The new ids may be broadcast. With `may_repeat`, the index may name a slot twice, and the last value counts.
        """
        with self.writing:
            if self._unfinished:
                self._recount()
            self._unfinished = True
            if self._departed:
                self._release_departed()

            new = add()
            old = ids[index]
            # Loading into a fresh array must not cost a copy of all its zeros.
            old = np.array(old) if old.size < _MANY_IDS or old.any() else lazy_zeros(old.shape, np.int32)
            with self._assigning:
                self.writes += 1
                ids[index] = new
                if self._snapshots:
                    self._keep_snapshots()

            if may_repeat:
                is_last = _last_mentions(ids.shape, index, old.shape)
                self.pool.retain(ids[index][is_last])
                self._release(new)
                old = old[is_last]
            elif new.size != old.size:
                self.pool.retain(ids[index])
                self._release(new)
            self._release(old)
            self._unfinished = False

    def write_row(self, ids: np.ndarray, frames: np.ndarray, depth: int) -> bool:
        """`write` in less time, for flat ids and their frames, if all is as usual. Returns whether it was."""
        with self.writing, self._assigning:
            recent = self._recent.arguments
            # Now and then the long way is taken, on which the cost of tiles is watched and the tracks may grow.
            if self._unfinished or self._departed or recent[0].shape[1] != depth or not self.writes % 127:
                return False
            self._unfinished = True
            if self._snapshots:
                self._keep_snapshots()
            self.writes += 1
            is_written = self.pool.write_row(frames, ids, recent)
            self._unfinished = False
            return is_written

    def release_departed(self) -> None:
        """Free the frames and the ids of deleted members now, and not only at the next write."""
        nothing = np.zeros(0, np.int32)
        self.write(nothing, ..., nothing.copy)

    def is_small_part(self, ids: np.ndarray) -> bool:
        """Whether these are so few of the family's ids that they should be saved `alone`."""
        with self.writing:
            members = self._members.values()
            return len(members) > MANY_ARRAYS or any(held.size > 2 * ids.size for _, held in members)

    def save(self, ids: np.ndarray, alone: bool = False) -> dict[str, Any]:
        """With one array for each episode, each snapshot must not cost as much as the whole pool."""
        with self.writing:
            return self.pool.save(ids, alone=alone or len(self._members) > MANY_ARRAYS)

    def restore(self, state: dict[str, Any], shape: tuple[int, ...], channels: int = 1) -> np.ndarray:
        """For the `add` of a write: the ids of a snapshot's frames, whichever kind of pool saved them."""
        pool, version = self.pool, state.get("version")
        if version not in range(1, _NEWEST_VERSION + 1):
            raise ValueError(f"the saved frames are damaged or newer: version {version}, not {_NEWEST_VERSION}")
        if state.get("frame") != (pool.height, pool.width):
            raise ValueError(f"the saved frames are {state.get('frame')} bytes, not {(pool.height, pool.width)}")
        try:
            if pool.fits(state):
                return pool.restore(state, shape)
            other = _new_pool(pool.height, pool.width, np.dtype(state.get("dtype", "u1")), state.get("codec", "auto"))
            saved_ids = other.restore(state, shape)
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError("the saved frames are damaged") from error

        # Each distinct frame is decoded and added, in the order in which they first come, which is that of time.
        distinct, firsts, places = np.unique(saved_ids, return_index=True, return_inverse=True)
        order, added = firsts.argsort(), np.zeros(len(distinct), np.int32)
        for start in range(0, len(order), 96):
            piece = order[start : start + 96]
            added[piece] = self.add(
                other.read(distinct[piece]), 1 if channels % 3 or len(piece) % 3 else 3, piece.shape
            )
        ids = added[places].reshape(shape)
        pool.retain(ids)
        self._release(added)
        return ids

    def _release(self, ids: np.ndarray) -> None:
        ids = ids.ravel()
        for start in range(0, len(ids), _MANY_IDS):  # A pool makes several temporary arrays of the ids' length.
            self._recent.release(self.pool, ids[start : start + _MANY_IDS])

    def _join(self, member: Any, ids: np.ndarray) -> None:
        ref = weakref.ref(member, self._departed.append)  # A member may die at any moment, so that is only noted.
        self._members[id(ref)] = ref, ids

    def _release_departed(self) -> None:
        while self._departed:
            if departed := self._members.pop(id(self._departed.pop()), None):
                self._release(departed[1])

    def _keep_snapshots(self) -> None:
        for ref in self._snapshots:
            if (snapshot := ref()) is not None:
                self._join(snapshot, snapshot.copy())
                self.pool.retain(snapshot)
        self._snapshots = []

    def _recount(self) -> None:
        self._recent.clear()
        with self._assigning:
            self._keep_snapshots()
        self._members = OrderedDict((key, held) for key, held in self._members.items() if held[0]() is not None)
        self.pool.recount(np.concatenate([ids.reshape(-1) for _, ids in self._members.values()]))


def _new_pool(height: int, width: int, dtype: np.dtype, codec: str) -> Any:
    if codec not in POOL_CODECS:
        return ClipPool(height, width, dtype, codec)
    if dtype.char in "efd":
        return FloatPool(height, width, dtype, codec)
    return Pool(height, width, dtype, codec)


def _last_mentions(shape: tuple[int, ...], index: Any, selected_shape: tuple[int, ...]) -> np.ndarray:
    """A mask that has each slot which the index names just once. Number the mentions, and see which of them last."""
    slots = lazy_zeros(shape, np.int64)  # Only the pages that the index touches cost anything.
    numbers = np.arange(np.prod(selected_shape, dtype=int)).reshape(selected_shape)
    slots[index] = numbers
    return slots[index] == numbers


def _after_fork() -> None:
    """A thread that held a lock does not exist in the child. To the child, its write is one that was interrupted."""
    for family in _FAMILIES:
        family.renew_locks()


_FAMILIES: weakref.WeakSet[Family] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(after_in_child=_after_fork)
