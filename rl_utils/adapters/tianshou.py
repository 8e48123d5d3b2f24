"""Tianshou's replay buffers, with the pictures in `obs` and `obs_next` compressed.

    buffer = CompressedVectorReplayBuffer(1_000_000, buffer_num=8)

Each class takes the arguments of the one that it extends, and `pictures` and `codec`. Tianshou has no storage
interface: it keeps all columns in one Batch, `_meta`. A Batch turns whatever is assigned to it into an ndarray, so the
compressed arrays go into its `__dict__`, and are taken out again wherever Tianshou would build a Batch from it.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from rl_utils.adapters._common import Key, options, require
from rl_utils.compressed_array import CompressedArray
from rl_utils.compressed_array._pool import CodecName

require("tianshou.data", "ReplayBuffer.hasnull", "ReplayBuffer.set_batch", "VectorReplayBuffer._set_batch_for_children")

import h5py  # noqa: E402 (It comes with Tianshou.)
from tianshou import data  # noqa: E402
from tianshou.data import Batch  # noqa: E402
from tianshou.data.batch import alloc_by_keys_diff  # noqa: E402
from tianshou.data.utils.converter import to_hdf5  # noqa: E402

__all__ = [
    "CompressedPrioritizedReplayBuffer",
    "CompressedPrioritizedVectorReplayBuffer",
    "CompressedReplayBuffer",
    "CompressedVectorReplayBuffer",
]

_ROWS_AT_ONCE = 256  # that are decoded, where Tianshou would take all


def _leaves(batch: Batch, path: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in batch.items():
        yield from _leaves(value, (*path, name)) if isinstance(value, Batch) else [((*path, name), value)]


def _mapped(batch: Batch, change: Callable[[Any], Any]) -> Batch:
    result = Batch()
    vars(result).update({name: _mapped(v, change) if isinstance(v, Batch) else change(v) for name, v in batch.items()})
    return result


def _view(column: Any, rows: slice) -> Any:
    return column.lazy[rows] if isinstance(column, CompressedArray) else column[rows]


def _put(batch: Batch, key: Key, array: CompressedArray) -> None:
    for name in key[:-1]:
        batch = vars(batch).setdefault(name, Batch())
    vars(batch)[key[-1]] = array


class _Compressed:
    def __init__(
        self,
        *arguments: Any,
        pictures: str | Iterable[str | Key] | None = None,
        codec: CodecName = "auto",
        **keywords: Any,
    ) -> None:
        """pictures: keys within the observation, or "obs" for the whole. By default they are found by their shapes."""
        chosen = options(pictures, codec)
        super().__init__(*arguments, **keywords)
        self._options = chosen

    def add(self: Any, batch: Batch, buffer_ids: Any = None) -> Any:
        # Tianshou allocates the columns that it finds missing, so ours must be there first.
        if "obs" not in self._meta:
            is_stacked = buffer_ids is not None or isinstance(self, data.ReplayBufferManager)
            names = ["obs", "obs_next"] if self._save_obs_next else ["obs"]
            step = Batch({name: batch[name] for name in names if name in batch})
            self._allocate(step, leading_axes=is_stacked + self._save_only_last_obs)
        return super().add(batch, buffer_ids)  # type: ignore[misc]

    def update(self: Any, buffer: Any) -> np.ndarray:
        if "obs" not in self._meta and len(buffer) > 0:
            first = buffer._meta[:1]
            self._allocate(first, leading_axes=1)
            alloc_by_keys_diff(self._meta, first, self.maxsize, False)
        return super().update(buffer)  # type: ignore[misc]

    def set_batch(self: Any, batch: Batch) -> None:
        self._meta = Batch()
        self._allocate(batch, leading_axes=1)
        whole, given = _mapped(batch, lambda column: column), dict(_leaves(batch))
        for key, array in _leaves(self._meta):
            for start in range(0, self.maxsize, _ROWS_AT_ONCE):
                array[start : start + _ROWS_AT_ONCE] = given[key][start : start + _ROWS_AT_ONCE]
            _put(whole, key, array)
        super().set_batch(whole)  # type: ignore[misc]

    def __getitem__(self: Any, index: Any) -> Any:
        obs, obs_next = self._meta.get("obs"), self._meta.get("obs_next")
        are_pictures = isinstance(obs, CompressedArray) and isinstance(obs_next, CompressedArray)
        if not (are_pictures and obs._family is obs_next._family and self.stack_num == 1 and np.ndim(index) == 1):
            return super().__getitem__(index)  # type: ignore[misc]

        # Tianshou would `get` the two apart, but one read of both is quicker. A shallow copy of this buffer is given a
        # `get` that hands them out.
        decoded = dict(zip(("obs", "obs_next"), obs._read_beside(obs_next, index), strict=True))

        def get(index: Any, key: str, *default: Any) -> Any:
            return decoded[key] if key in decoded else self.get(index, key, *default)

        reader = object.__new__(type(self))
        vars(reader).update(vars(self), get=get)
        return super(_Compressed, reader).__getitem__(index)  # type: ignore[misc]

    def hasnull(self: Any) -> bool:
        rows = self.sample_indices(0)
        return any(self[rows[start : start + _ROWS_AT_ONCE]].hasnull() for start in range(0, len(rows), _ROWS_AT_ONCE))

    def save_hdf5(self, path: str, compression: str | None = None) -> None:
        """Tianshou's `load_hdf5` reads it back, on this class."""
        with h5py.File(path, "w") as file:
            to_hdf5(self.__getstate__(), file, compression=compression)

    def __getstate__(self: Any) -> dict[str, Any]:
        # One list holds all the arrays, so that they are pickled together and go on sharing.
        pictures = [(key, column) for key, column in _leaves(self._meta) if isinstance(column, CompressedArray)]
        meta = _mapped(self._meta, lambda column: Batch() if isinstance(column, CompressedArray) else column)
        state = vars(self) | {"_meta": meta, "_pictures": pictures}
        if "buffers" in state:  # A child's columns are only views of the parent's.
            state["buffers"] = np.empty(len(self.buffers), object)
            for number, child in enumerate(self.buffers):
                state["buffers"][number] = copy.copy(child)
                state["buffers"][number]._meta = Batch()
        return state

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        pictures = state.pop("_pictures", None)
        super().__setstate__(state)  # type: ignore[misc]
        if pictures is None:  # A plain buffer wrote this file.
            self._options = options(None, "auto")
            if "obs" in self._meta:
                self.set_batch(self._meta)
        for key, array in pictures or ():
            _put(self._meta, key, array)
        if "buffers" in state and "obs" in self._meta:
            self._set_batch_for_children()

    def _set_batch_for_children(self: Any) -> None:
        for start, child in zip(self._offset, self.buffers, strict=True):
            rows = slice(start, start + child.maxsize)
            child.set_batch(_mapped(self._meta, partial(_view, rows=rows)))

    def _allocate(self: Any, batch: Batch, leading_axes: int) -> None:
        """Make an array for each picture of the batch, whose columns have that many axes before an observation."""
        columns = {key: value for key, value in _leaves(batch) if key[0] in ("obs", "obs_next")}
        self._options.check_names([key for key in columns if key[0] == "obs"])
        made: list[CompressedArray] = []
        for key, value in columns.items():
            if isinstance(value, np.ndarray | CompressedArray):
                shape = value.shape[leading_axes:]
                if self._options.is_picture(("obs", *key[1:]), shape, value.dtype):
                    made.append(self._options.zeros((self.maxsize,), shape, value.dtype, beside=made))
                    _put(self._meta, key, made[-1])


class CompressedReplayBuffer(_Compressed, data.ReplayBuffer):
    pass


class CompressedVectorReplayBuffer(_Compressed, data.VectorReplayBuffer):
    pass


class CompressedPrioritizedReplayBuffer(_Compressed, data.PrioritizedReplayBuffer):
    pass


class CompressedPrioritizedVectorReplayBuffer(_Compressed, data.PrioritizedVectorReplayBuffer):
    pass
