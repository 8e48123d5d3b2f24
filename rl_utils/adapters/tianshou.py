"""Tianshou's replay buffers, with the images in `obs` and `obs_next` compressed.

    buffer = CompressedVectorReplayBuffer(1_000_000, buffer_num=8)

Each class takes the arguments of the one that it extends, and `pictures` and `codec`. Tianshou keeps all columns in one
Batch, `_meta`. A column of images there is a compressed array that passes for an ndarray, or a CompressedTensor, so
all of Tianshou's code gives the right result. The methods here allocate those columns, or spare it decoding them all.
"""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rl_utils._files.atomic import check_version, replace_atomically
from rl_utils.adapters._common import Key, copy_rows, options, require
from rl_utils.compressed_array import CompressedArray, CompressedTensor, PosingArray, read_together
from rl_utils.errors import UserError

require("tianshou.data", "ReplayBuffer.hasnull", "ReplayBuffer.set_batch", "VectorReplayBuffer._set_batch_for_children")

import h5py  # noqa: E402 (It comes with Tianshou.)
from tianshou import data  # noqa: E402
from tianshou.data import Batch  # noqa: E402
from tianshou.data.batch import alloc_by_keys_diff  # noqa: E402
from tianshou.data.utils.converter import from_hdf5, to_hdf5  # noqa: E402

__all__ = [
    "CompressedPrioritizedReplayBuffer",
    "CompressedPrioritizedVectorReplayBuffer",
    "CompressedReplayBuffer",
    "CompressedVectorReplayBuffer",
]

_VERSION = 2  # of the saved form
_OBSERVATIONS = ("obs", "obs_next")
_GUARD = "_needs_the_adapter"  # an entry of the HDF5 file that stops Tianshou's own loader
_COMPRESSED = (CompressedArray, CompressedTensor)


def _leaves(batch: Batch, path: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in batch.items():
        if isinstance(value, Batch):
            yield from _leaves(value, (*path, name))
        else:
            yield (*path, name), value


def _images_in(batch: Batch) -> dict[Key, Any]:
    return {key: column for key, column in _leaves(batch) if isinstance(column, _COMPRESSED)}


def _mapped(batch: Batch, change: Callable[[Any], Any], only: Any = object) -> Batch:
    """A new Batch, in which `change` has been applied to the columns of this type."""
    result = Batch()
    for name, value in batch.items():
        if isinstance(value, Batch):
            vars(result)[name] = _mapped(value, change, only)
        else:
            vars(result)[name] = change(value) if isinstance(value, only) else value
    return result


def _put(batch: Batch, key: Key, column: Any) -> None:
    for name in key[:-1]:
        batch = vars(batch).setdefault(name, Batch())
    vars(batch)[key[-1]] = column


def _array_of(column: Any) -> CompressedArray:
    return column.array if isinstance(column, CompressedTensor) else column


def _view(column: Any, rows: slice) -> Any:
    return column.lazy[rows] if isinstance(column, CompressedArray) else column[rows]


def _selected(column: Any, rows: np.ndarray) -> Any:
    """`column[rows]`, still compressed."""
    array = _array_of(column).select(rows)
    return CompressedTensor.from_array(array, column.dtype, column.device) if torch.is_tensor(column) else array


def _decoded(column: Any) -> Any:
    plain = torch.empty_like(column) if torch.is_tensor(column) else np.empty(column.shape, column.dtype)
    copy_rows(column, plain)
    return plain


def _numbered(column: Any) -> np.ndarray:
    """What a search for NaN can take in place of images: each row's number, or NaN if it has one."""
    return np.where(_array_of(column).rows_with_nan(), np.nan, np.arange(len(column)))


def _shallow_copy(buffer: Any, **attributes: Any) -> Any:
    other = object.__new__(type(buffer))
    vars(other).update(vars(buffer), **attributes)
    return other


class _Selecting:
    """For one statement of Tianshou's `update`, which would decode all the rows that it takes."""

    def __init__(self, column: Any) -> None:
        self._column = column

    def __getitem__(self, rows: np.ndarray) -> Any:
        return _selected(self._column, rows)


class _Guard:
    def __reduce__(self) -> Any:
        return _refuse_plain_loader, ()


def _refuse_plain_loader() -> None:
    raise UserError(
        "this file holds compressed images: load it with a class of rl_utils.adapters.tianshou, "
        "whose to_plain() gives Tianshou's own buffer"
    )


class _Compressed:
    def __init__(
        self,
        *arguments: Any,
        pictures: str | Iterable[str | Key] | None = None,
        codec: str = "auto",
        **keywords: Any,
    ) -> None:
        """pictures: keys within the observation, or "obs" for the whole. By default they are found by their shapes."""
        chosen = options(pictures, codec)
        super().__init__(*arguments, **keywords)
        self._options = chosen

    # ---- Allocating ----

    def add(self: Any, batch: Batch, buffer_ids: Any = None) -> Any:
        # Tianshou allocates the columns that it finds missing, so ours must be there first.
        is_stacked = buffer_ids is not None or isinstance(self, data.ReplayBufferManager)
        self._allocate(batch, leading_axes=is_stacked + self._save_only_last_obs)
        return super().add(batch, buffer_ids)  # type: ignore[misc]

    def update(self: Any, buffer: Any) -> np.ndarray:
        if "obs" not in self._meta and len(buffer) > 0 and not isinstance(self, data.ReplayBufferManager):
            self._allocate(buffer._meta, leading_axes=1)
            alloc_by_keys_diff(self._meta, buffer._meta, self.maxsize, False)
        source = _shallow_copy(buffer, _meta=_mapped(buffer._meta, _Selecting, _COMPRESSED))
        return super().update(source)  # type: ignore[misc]

    def set_batch(self: Any, batch: Batch) -> None:
        if isinstance(sys._getframe(1).f_locals.get("self"), data.ReplayBufferManager) and "buffers" not in vars(self):
            # It hands its children views of its own plain columns, and our copy of those would go stale.
            raise UserError("a ReplayBufferManager keeps the images itself: use CompressedVectorReplayBuffer")
        made = _shallow_copy(self, _meta=Batch())
        made._allocate(batch, leading_axes=1, rows=len(batch))
        whole, given = _mapped(batch, lambda column: column), dict(_leaves(batch))
        for key, column in _leaves(made._meta):
            if isinstance(given[key], _COMPRESSED):
                column[:] = given[key]
            else:
                copy_rows(given[key], column)
            _put(whole, key, column)
        super().set_batch(whole)  # type: ignore[misc]

    def _allocate(self: Any, batch: Batch, leading_axes: int, rows: int | None = None) -> None:
        """Make a column for each new image of the batch, whose columns have that many axes before an observation."""
        known = {key for key, _ in self._observations_in(self._meta)}
        new = [(key, value) for key, value in self._observations_in(batch) if key not in known]
        if not new:
            return
        if not known:
            self._options.check_names([key for key, _ in new if key[0] == "obs"])
        for key, value in new:
            name, shape = ("obs", *key[1:]), tuple(getattr(value, "shape", ())[leading_axes:])
            size, beside = (self.maxsize if rows is None else rows,), _images_in(self._meta).values()
            if isinstance(value, torch.Tensor) and self._options.is_tensor_image(name, shape, value):
                _put(self._meta, key, self._options.zeros_like_tensor(size, shape, value, beside))
            elif isinstance(value, np.ndarray | CompressedArray) and self._options.is_image(name, shape, value.dtype):
                _put(self._meta, key, PosingArray.of(self._options.zeros(size, shape, value.dtype, beside)))
        if known and "buffers" in vars(self):
            self._set_batch_for_children()

    def _observations_in(self: Any, batch: Batch) -> Iterator[tuple[Key, Any]]:
        for name in _OBSERVATIONS if self._save_obs_next else _OBSERVATIONS[:1]:
            if isinstance(value := batch.get(name), Batch):
                yield from _leaves(value, (name,))
            elif value is not None:
                yield (name,), value

    def _set_batch_for_children(self: Any) -> None:
        for start, child in zip(self._offset, self.buffers, strict=True):
            child.set_batch(_mapped(self._meta, partial(_view, rows=slice(start, start + child.maxsize))))

    # ---- Reading ----

    def __getitem__(self: Any, index: Any) -> Any:
        obs, obs_next = self._meta.get("obs"), self._meta.get("obs_next")
        are_images = isinstance(obs, CompressedArray) and isinstance(obs_next, CompressedArray)
        if not (are_images and self.stack_num == 1 and np.ndim(index) == 1):
            return super().__getitem__(index)  # type: ignore[misc]

        # Tianshou would `get` the two apart, but one read of both is quicker.
        decoded = dict(zip(_OBSERVATIONS, read_together((obs, index), (obs_next, index)), strict=True))

        def get(index: Any, key: str, *default: Any) -> Any:
            return decoded[key] if key in decoded else self.get(index, key, *default)

        return super(_Compressed, _shallow_copy(self, get=get)).__getitem__(index)  # type: ignore[misc]

    def hasnull(self: Any) -> bool:
        """Tianshou's trainer asks after every collection. Only floats that were written since then are decoded."""
        return super(_Compressed, _shallow_copy(self, _meta=_mapped(self._meta, _numbered, _COMPRESSED))).hasnull()  # type: ignore[misc]

    def dropnull(self: Any) -> None:
        """Each row that is kept keeps its own images. Tianshou's own would join them all along their first axis."""
        images = _images_in(self._meta)
        numbered = _shallow_copy(self, _meta=_mapped(self._meta, _numbered, _COMPRESSED))
        super(_Compressed, numbered).dropnull()  # type: ignore[misc]
        kept = dict(_leaves(numbered._meta))
        for key in images.keys() & kept.keys():
            _put(numbered._meta, key, _selected(images[key], kept[key].astype(int)))
        vars(self).update(vars(numbered))

    # ---- Saving ----

    @classmethod
    def from_plain(cls: Any, buffer: Any) -> Any:
        """A compressed copy of one of Tianshou's own buffers, such as one that was unpickled."""
        if type(buffer) is not cls._plain_class():
            raise UserError(f"{cls.__name__} takes over a {cls._plain_class().__name__}, not a {type(buffer).__name__}")
        ours = cls.__new__(cls)
        ours.__setstate__(_state_of(buffer))
        return copy.deepcopy(ours)  # Until here, its other columns are still the plain buffer's.

    def to_plain(self: Any) -> Any:
        """A copy of Tianshou's own class, with the images decoded. Its files need nothing of ours."""
        plain = object.__new__(self._plain_class())
        vars(plain).update(copy.deepcopy(_state_of(self)))
        del plain._options
        plain._meta = _mapped(plain._meta, _decoded, _COMPRESSED)
        if "buffers" in vars(plain) and "obs" in plain._meta:
            plain._set_batch_for_children()
        return plain

    @classmethod
    def _plain_class(cls) -> Any:
        return next(base for base in cls.__mro__ if base.__module__.startswith("tianshou."))

    def save_hdf5(self, path: str, compression: str | None = None) -> None:
        """`load_hdf5` of this class reads it back. That of Tianshou's own refuses it."""
        # HDF5 reads back what it has written, so the new file is opened once more, for both.
        with replace_atomically(Path(path).resolve()) as new, open(new.name, "r+b") as raw, h5py.File(raw, "w") as file:
            to_hdf5(self.__getstate__() | {_GUARD: _Guard()}, file, compression=compression)

    @classmethod
    def load_hdf5(cls: Any, path: str, device: str | None = None) -> Any:
        """It takes the file of Tianshou's own class too."""
        with h5py.File(path, "r") as file:
            state = dict(file.attrs) | {name: from_hdf5(file[name], device) for name in file if name != _GUARD}
        state["_tensors"] = [(key, dtype, device or saved) for key, dtype, saved in state.get("_tensors", ())]
        buffer = cls.__new__(cls)
        buffer.__setstate__(state)
        return buffer

    def __getstate__(self: Any) -> dict[str, Any]:
        # One list holds all the arrays, so that in HDF5 too they are pickled together, and go on sharing.
        images = _images_in(self._meta)
        tensors = {key: column for key, column in images.items() if torch.is_tensor(column)}
        return _state_of(self) | {
            "_version": _VERSION,
            "_meta": _mapped(self._meta, lambda column: Batch(), _COMPRESSED),
            "_pictures": [(key, PosingArray.bare(_array_of(column))) for key, column in images.items()],
            "_tensors": [(key, str(column.dtype), str(column.device)) for key, column in tensors.items()],
        }

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        check_version("the saved buffer", int(state.pop("_version", 1)), _VERSION)  # type: ignore[arg-type]
        images, tensors = state.pop("_pictures", None), {key: rest for key, *rest in state.pop("_tensors", ())}
        super().__setstate__(state)  # type: ignore[misc]
        if images is None:  # A plain buffer wrote this.
            self._options = options(None, "auto")
            if "obs" in self._meta:
                self.set_batch(self._meta)
        for key, array in images or ():
            if key in tensors:
                dtype, device = tensors[key]
                _put(self._meta, key, CompressedTensor.from_array(array, getattr(torch, dtype.split(".")[1]), device))
            else:
                _put(self._meta, key, PosingArray.of(array))
        if "buffers" in state and "obs" in self._meta:
            self._set_batch_for_children()


def _state_of(buffer: Any) -> dict[str, Any]:
    """A buffer's attributes, without its children's columns, which are only views of its own."""
    state = dict(vars(buffer))
    if "buffers" in state:
        state["buffers"] = np.empty(len(buffer.buffers), object)
        for number, child in enumerate(buffer.buffers):
            state["buffers"][number] = _shallow_copy(child, _meta=Batch())
    return state


class CompressedReplayBuffer(_Compressed, data.ReplayBuffer):
    """Tianshou's ReplayBuffer with compressed images. It also takes `pictures` and `codec`."""


class CompressedVectorReplayBuffer(_Compressed, data.VectorReplayBuffer):
    """Tianshou's VectorReplayBuffer with compressed images. It also takes `pictures` and `codec`."""


class CompressedPrioritizedReplayBuffer(_Compressed, data.PrioritizedReplayBuffer):
    """Tianshou's PrioritizedReplayBuffer with compressed images. It also takes `pictures` and `codec`."""


class CompressedPrioritizedVectorReplayBuffer(_Compressed, data.PrioritizedVectorReplayBuffer):
    """Tianshou's PrioritizedVectorReplayBuffer with compressed images. It also takes `pictures` and `codec`."""
