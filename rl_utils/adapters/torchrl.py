"""A TorchRL storage whose pictures are compressed.

    ReplayBuffer(storage=CompressedStorage(1_000_000), batch_size=32)

It is a `LazyTensorStorage` in which one bool stands in for each picture, while CompressedArrays hold the pixels.
"""

import io
import os
from collections.abc import Callable, Iterable
from functools import partial
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from rl_utils._files import archive
from rl_utils.adapters._common import Key, options, require
from rl_utils.adapters._undecoded import Undecoded
from rl_utils.compressed_array import CompressedArray
from rl_utils.compressed_array._pool import CodecName
from rl_utils.errors import UserError

require(
    "torchrl.data", "LazyTensorStorage._init", "LazyTensorStorage._total_shape", "LazyTensorStorage._len_along_dim0"
)

from tensordict import is_tensor_collection  # noqa: E402
from torchrl.data import LazyTensorStorage  # noqa: E402

__all__ = ["CompressedStorage"]

_KIND, _VERSION, _FILE = "picture storage", 1, "pictures.zip"
_ONE_PROCESS = "a CompressedStorage takes writes only in the process that owns it: extend the buffer from there"


def _leaves(data: Any) -> dict[Key, Any]:
    """The entries of a tensordict, a tensorclass or a pytree, by their paths."""
    if is_tensor_collection(data):
        return {(key,) if isinstance(key, str) else key: value for key, value in data.items(True, True)}
    return {_names(path): value for path, value in pytree.tree_flatten_with_path(data)[0]}


def _names(path: Any) -> Key:
    return tuple(str(part).strip(".[]'") for part in path) or ("data",)


def _stacked(items: list[Any]) -> Any:
    if is_tensor_collection(items[0]):
        return torch.stack(items)
    return pytree.tree_map(lambda *leaves: torch.stack(leaves), *items)


def _replaced(data: Any, values: dict[Key, Any]) -> Any:
    """A shallow copy with other values at these paths."""
    if not is_tensor_collection(data):
        return pytree.tree_map_with_path(lambda path, value: values.get(_names(path), value), data)
    data = data.copy()
    for key, value in values.items():
        data.set(key, value)
    return data


class CompressedStorage(LazyTensorStorage):
    """Takes the arguments of `LazyTensorStorage`, but cannot be compiled or written from several processes.

    pictures: keys such as "pixels", which then counts under "next" too. By default they are found by their shapes.
    """

    def __init__(
        self,
        max_size: int,
        *,
        device: Any = "cpu",
        ndim: int = 1,
        pictures: str | Iterable[str | Key] | None = None,
        codec: CodecName = "auto",
    ) -> None:
        super().__init__(max_size, device=device, ndim=ndim)
        self._options = options(pictures, codec)
        self._arrays: dict[Key, CompressedArray] = {}  # Each has one row for each item, however large `ndim` is.
        self._all_rows = torch.zeros(0, dtype=torch.int64)
        self._process: int | None = os.getpid()

    @property
    def picture_nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays.values())

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        if os.getpid() != self._process:
            raise UserError(_ONE_PROCESS)
        if isinstance(data, list):
            data = _stacked(data)
        if is_tensor_collection(data):
            data = data.contiguous()  # This stacks a lazy stack.
        leaves = _leaves(data)
        is_single = isinstance(cursor, int | np.integer) or getattr(cursor, "ndim", None) == 0
        batch_axes = self._rows()[cursor].ndim if self.initialized else self.ndim - is_single
        if is_tensor_collection(data):  # An item may have axes of its own, such as time.
            batch_axes = min(batch_axes, data.ndim)
        if not self.initialized:
            self._options.check_names(leaves)

        pictures = {key: value for key, value in leaves.items() if self._is_picture(key, value, batch_axes)}
        outer = data.ndim if is_tensor_collection(data) else batch_axes
        stand_ins = {key: value.new_zeros(value.shape[:outer], dtype=torch.bool) for key, value in pictures.items()}
        super().set(cursor, _replaced(data, stand_ins), set_cursor=set_cursor)
        rows = self._rows()[cursor].numpy()
        for key, value in pictures.items():
            pixels = value.numpy(force=True)
            if key not in self._arrays:
                size, shape = (self._rows().numel(),), pixels.shape[batch_axes:]
                self._arrays[key] = self._options.zeros(size, shape, pixels.dtype, beside=self._arrays.values())
            self._arrays[key][rows] = pixels

    def get(self, index: Any) -> Any:
        """Samplers read `storage[:]` for its episode ends, so a slice's pictures are decoded only if used."""
        data = super().get(index)
        rows = self._rows()[: self._len_along_dim0][pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, index)].numpy()
        pictures = {}
        for key, array in self._arrays.items():
            decode: Callable[[], Any] = partial(array.tensor, rows, self.device)
            if isinstance(index, slice):
                dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
                pictures[key] = Undecoded(decode, (*rows.shape, *array.shape[1:]), dtype, self.device)
            else:
                pictures[key] = decode()
        return _replaced(data, pictures)

    def flatten(self) -> Any:
        if self.ndim == 1:
            return self
        flat = CompressedStorage(len(self), device=self.device)
        flat._storage, flat.initialized = super().flatten()._storage, True
        flat._len, flat._arrays = len(self), self._arrays
        return flat

    def state_dict(self) -> dict[str, Any]:
        """The pictures are one tensor of bytes, so that `torch.load` accepts them with `weights_only`."""
        archive.write_to(file := io.BytesIO(), _KIND, _VERSION, self._saved_pictures())
        return super().state_dict() | {"pictures": torch.frombuffer(file.getbuffer(), dtype=torch.uint8)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "pictures" not in state_dict:
            raise UserError("that state is not a CompressedStorage's: load it into its own storage, and extend this")
        file = io.BytesIO(state_dict["pictures"].cpu().numpy())
        arrays = self._loaded_pictures(archive.read(Path("the storage's state"), _KIND, _VERSION, file))
        super().load_state_dict(state_dict)
        self._arrays = arrays

    def dumps(self, path: Any) -> None:
        super().dumps(path)
        archive.write(Path(path, _FILE), _KIND, _VERSION, self._saved_pictures())

    def loads(self, path: Any) -> None:
        arrays = self._loaded_pictures(archive.read(Path(path, _FILE), _KIND, _VERSION))
        super().loads(path)
        self._arrays = arrays

    def __getstate__(self) -> dict[str, Any]:
        """A copy that is sent to a new process would take writes that its parent never sees."""
        return super().__getstate__() | {"_process": self._process if get_spawning_popen() else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_process": state["_process"] or os.getpid()})

    def _rows(self) -> torch.Tensor:
        """Each item's row in the arrays. It has the storage's shape, so that torch can apply any index to it."""
        if self._all_rows.shape != self._total_shape:
            self._all_rows = torch.arange(self._total_shape.numel()).view(self._total_shape)
        return self._all_rows

    def _is_picture(self, key: Key, value: Any, batch_axes: int) -> bool:
        if not isinstance(value, torch.Tensor) or value.dtype == torch.bfloat16:  # NumPy has no such dtype.
            return False
        dtype = torch.empty(0, dtype=value.dtype).numpy().dtype
        return key in self._arrays or self._options.is_picture(key, tuple(value.shape[batch_axes:]), dtype)

    def _saved_pictures(self) -> dict[Key, Any]:
        return {key: array.state_dict() for key, array in self._arrays.items()}

    def _loaded_pictures(self, saved: dict[Key, Any]) -> dict[Key, CompressedArray]:
        arrays: dict[Key, CompressedArray] = {}
        for key, state in saved.items():
            shape, dtype = state["array"]["shape"], np.dtype(state["array"]["dtype"])
            arrays[key] = self._options.zeros(shape[:1], shape[1:], dtype, beside=arrays.values())
            arrays[key].load_state_dict(state)
        return arrays
