"""A TorchRL storage whose pictures are compressed.

    ReplayBuffer(storage=CompressedStorage(1_000_000), batch_size=32)

It is a `LazyTensorStorage` that allocates a CompressedTensor for each picture. TorchRL then reads and writes those as
it does any tensor. What is left here is saving, and keeping other processes from writing.
"""

import io
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from rl_utils._files import archive
from rl_utils.adapters._common import Key, options, require
from rl_utils.compressed_array import CompressedArray, CompressedTensor
from rl_utils.errors import UserError

require("torchrl.data", "LazyTensorStorage._init", "LazyTensorStorage._total_shape", "TensorStorageCheckpointer")

from tensordict import TensorDict, is_tensor_collection  # noqa: E402
from torchrl.data import LazyTensorStorage, TensorStorageCheckpointer  # noqa: E402

__all__ = ["CompressedStorage"]

_KIND, _VERSION = "picture storage", 2
_PICTURES, _OTHERS, _HOSTS_METADATA = "pictures.zip", "without_pictures", "storage_metadata.json"  # in a dump
_PARTIAL, _COMPLETE = "dump.partial", "dump.complete"  # a new dump, while it is written and while it is moved in
_ONE_PROCESS = "a CompressedStorage takes writes only in the process that owns it: extend the buffer from there"


def _leaves(data: Any) -> dict[Key, Any]:
    """The entries of a tensordict, a tensorclass or a pytree, by their paths."""
    if is_tensor_collection(data):
        return {(key,) if isinstance(key, str) else key: value for key, value in data.items(True, True)}
    return {_names(path): value for path, value in pytree.tree_flatten_with_path(data)[0]}


def _names(path: Any) -> Key:
    return tuple(str(part).strip(".[]'") for part in path) or ("data",)


def _replaced(data: Any, values: dict[Key, Any]) -> Any:
    """A shallow copy with other values at these paths."""
    if not is_tensor_collection(data):
        return pytree.tree_map_with_path(lambda path, value: values.get(_names(path), value), data)
    data = data.copy()
    for key, value in values.items():
        data.set(key, value)
    return data


def _batch_shape(data: Any, key: Key, axes: int) -> torch.Size:
    """The axes before one observation. A tensordict knows its own, such as time or agents. A pytree has `axes`."""
    if is_tensor_collection(data):
        return (data.get(key[:-1]) if key[:-1] else data).batch_size
    return _leaves(data)[key].shape[:axes]


def _pictures_in(data: Any) -> dict[Key, CompressedTensor]:
    return {key: leaf for key, leaf in _leaves(data).items() if isinstance(leaf, CompressedTensor)}


def _without(data: Any, keys: Iterable[Key]) -> Any:
    """The other entries, which stay the same tensors. Those of a pytree come as a flat dict."""
    if is_tensor_collection(data):
        return data.exclude(*keys)
    return {"/".join(key): leaf for key, leaf in _leaves(data).items() if key not in keys}


def _plain_storage(data: Any, length: int) -> Any:
    """What TorchRL's checkpointer needs, to save or load these tensors."""
    storage = LazyTensorStorage(1)
    storage._storage, storage.initialized, storage._len = data, True, length
    return storage


def _pictures_of_version_1(path: Path) -> dict[Key, Any]:
    """Those of a dump with a bool in place of each picture. A plain dump may have overwritten one, and left ours."""
    if not (path / _PICTURES).exists() or (path / _OTHERS).exists():
        return {}
    saved = archive.read(path / _PICTURES, _KIND, _VERSION)
    files = {key: path.joinpath(*key[:-1], f"{key[-1]}.memmap") for key in saved}
    is_overwritten = any(f.exists() and f.stat().st_size > saved[key]["array"]["shape"][0] for key, f in files.items())
    return {} if is_overwritten else saved


@contextmanager
def _new_dump(path: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files replace the dump in `path` only once all of them are on the disk.

    A dump has several files, and a mix of old and new ones would pair images with the wrong rows. So one rename marks
    the new dump as complete, and whoever comes next, to dump or to load, finishes moving it in.
    """
    path.mkdir(exist_ok=True)
    _move_in(path)
    partial = path / _PARTIAL
    _remove(partial)  # A killed process may have left it.
    try:
        partial.mkdir()
        yield partial
        for entry in filter(Path.is_file, partial.rglob("*")):
            with entry.open("r+b") as file:
                os.fsync(file.fileno())
        # An old plain dump's metadata must not pass for this dump's. An empty file in its place says to remove it.
        (partial / _HOSTS_METADATA).touch()
        partial.rename(path / _COMPLETE)
    finally:
        _remove(partial)
    _move_in(path)


def _move_in(path: Path) -> None:
    """Move the files of a complete dump over the old ones. If this is interrupted, it can be called again."""
    complete = path / _COMPLETE
    if not complete.exists():
        return
    for entry in sorted(complete.iterdir()):
        _remove(path / entry.name)
        if entry.name == _HOSTS_METADATA and entry.stat().st_size == 0:
            entry.unlink()
        else:
            entry.rename(path / entry.name)
    complete.rmdir()


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


class _Checkpointer(TensorStorageCheckpointer):
    """The pictures go into a file of ours, and the rest into a folder of TorchRL's, one level down.

    Plain TorchRL then finds no metadata, and refuses the dump. Hooks get the plain form, which they are written for.
    """

    def dumps(self, storage: Any, path: Any) -> None:
        with _new_dump(Path(path)) as folder:
            if self._save_hooks or not storage.initialized:
                super().dumps(storage, folder)
                return
            pictures = _pictures_in(storage._storage)
            super().dumps(_plain_storage(_without(storage._storage, pictures), storage._len), folder / _OTHERS)
            content = {key: (tensor.array.state_dict(), str(tensor.dtype)) for key, tensor in pictures.items()}
            archive.write(folder / _PICTURES, _KIND, _VERSION, content)

    def loads(self, storage: Any, path: Any) -> None:
        path = Path(path)
        _move_in(path)
        if not (path / _HOSTS_METADATA).exists():
            self._load_beside(storage, path / _OTHERS, archive.read(path / _PICTURES, _KIND, _VERSION))
        elif saved := _pictures_of_version_1(path):
            self._load_beside(storage, path, saved, has_stand_ins=True)
        else:
            super().loads(storage, path)

    def _load_beside(self, storage: Any, folder: Path, saved: dict[Key, Any], has_stand_ins: bool = False) -> None:
        """Load TorchRL's folder, and put the saved pictures with it. Version 1 has a bool there for each picture."""
        if storage.initialized and not is_tensor_collection(storage._storage):  # TorchRL loads a pytree only in place.
            stand_ins = {key: torch.zeros(storage._total_shape, dtype=torch.bool) for key in saved}
            data = storage._storage
            others = _plain_storage(_replaced(data, stand_ins) if has_stand_ins else _without(data, saved), 0)
            pictures = storage._restored(saved, storage._total_shape)
            super().loads(others, folder)
            data = _replaced(data, pictures)
        else:
            others = LazyTensorStorage(storage.max_size, device=storage.device, ndim=storage.ndim)
            super().loads(others, folder)
            if not others.initialized:  # It was empty.
                storage._len = 0
                return
            data = _replaced(others._storage, storage._restored(saved, others._total_shape))
        storage._take(data)
        storage._len = others._len


class CompressedStorage(LazyTensorStorage):
    """Takes the arguments of `LazyTensorStorage`, but cannot be compiled or written from several processes.

    pictures: keys such as "pixels", which then counts under "next" too. By default they are found by their shapes.
    """

    _default_checkpointer = _Checkpointer
    checkpointer: Any
    device: Any

    def __init__(
        self,
        max_size: int,
        *,
        device: Any = "cpu",
        ndim: int = 1,
        pictures: str | Iterable[str | Key] | None = None,
        codec: str = "auto",
    ) -> None:
        super().__init__(max_size, device=device, ndim=ndim)
        self._options = options(pictures, codec)
        self._process: int | None = os.getpid()
        self._first_picture: CompressedTensor | None = None  # It knows whether another process has written since.

    @property
    def picture_nbytes(self) -> int:
        return sum(tensor.array.nbytes for tensor in _pictures_in(self._storage).values())

    def to_plain(self) -> Any:
        """A copy that is TorchRL's own storage, with the pictures decoded. Its files need nothing of ours."""
        plain = LazyTensorStorage(self.max_size, device=self.device, ndim=self.ndim)
        if self.initialized:
            copies = {
                key: torch.empty_like(leaf).copy_(leaf)
                for key, leaf in _leaves(self._storage).items()
                if isinstance(leaf, torch.Tensor)
            }
            plain._storage, plain.initialized, plain._len = _replaced(self._storage, copies), True, self._len
        return plain

    def _init(self, data: Any) -> None:
        """TorchRL allocates all entries from this first item. It is shown one number in place of each picture."""
        pictures = self._find_pictures(data, self.ndim - 1)
        numbers = {key: leaf.new_zeros(_batch_shape(data, key, self.ndim - 1)) for key, leaf in pictures.items()}
        super()._init(_replaced(data, numbers))
        allocated, made = _leaves(self._storage), {}  # type: ignore[var-annotated]
        for key, leaf in pictures.items():
            shape = leaf.shape[numbers[key].ndim :]
            made[key] = self._options.zeros_like_tensor(allocated[key].shape, shape, allocated[key], made.values())
        self._hold(_replaced(self._storage, made))

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        if os.getpid() != self._process:
            raise UserError(_ONE_PROCESS)
        if self._first_picture is not None:
            self._first_picture.announce_write()
        super().set(cursor, data, set_cursor=set_cursor)

    def get(self, index: Any) -> Any:
        data = super().get(index)
        if self._first_picture is not None:  # A write may have come between the pictures and the other entries.
            self._first_picture.check_fresh()
        return data

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes a `LazyTensorStorage`'s state too."""
        data = state_dict["_storage"]
        if isinstance(data, dict):
            data = TensorDict().load_state_dict(data, strict=False) if data else None
        if data is not None and "pictures" in state_dict:  # Version 1 has them apart, and a bool in place of each.
            file = io.BytesIO(state_dict["pictures"].cpu().numpy())
            saved = archive.read(Path("the storage's state"), _KIND, _VERSION, file)
            data = _replaced(data, self._restored(saved, data.shape[: self.ndim]))
        if data is not None:
            self._take(data)
        self._len = state_dict["_len"]
        self._bump_mutation_revision()

    def __getstate__(self) -> dict[str, Any]:
        """A copy that is sent to a new process would take writes that its parent never sees."""
        return super().__getstate__() | {"_process": self._process if get_spawning_popen() else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arrays, rows = state.pop("_arrays", None), state.pop("_all_rows", None)
        super().__setstate__({"_first_picture": None} | state | {"_process": state["_process"] or os.getpid()})
        if arrays:  # as release 0.3 pickled them
            pictures = {key: self._as_tensor(array, rows.shape) for key, array in arrays.items()}
            self._hold(_replaced(self._storage, pictures))
        if arrays is not None and type(self.checkpointer) is TensorStorageCheckpointer:
            self.checkpointer = _Checkpointer()

    def _find_pictures(self, data: Any, batch_axes: int) -> dict[Key, torch.Tensor]:
        tensors = {key: leaf for key, leaf in _leaves(data).items() if isinstance(leaf, torch.Tensor)}
        self._options.check_names(tensors)
        shapes = {key: leaf.shape[len(_batch_shape(data, key, batch_axes)) :] for key, leaf in tensors.items()}
        return {key: leaf for key, leaf in tensors.items() if self._options.is_tensor_picture(key, shapes[key], leaf)}

    def _hold(self, data: Any) -> None:
        self._storage, self.initialized = data, True
        self._first_picture = next(iter(_pictures_in(data).values()), None)

    def _take(self, data: Any) -> None:
        """Copy the whole of a saved storage into this one, in place if there is a place."""
        if not self.initialized:
            pictures, copies = self._find_pictures(data, self.ndim) | _pictures_in(data), {}  # type: ignore[var-annotated]
            for key, leaf in _leaves(data).items():
                device = leaf.device if self.device in ("auto", None) else self.device
                if key in pictures:
                    rows, like = _batch_shape(data, key, self.ndim), torch.empty(0, dtype=leaf.dtype, device=device)
                    copies[key] = self._options.zeros_like_tensor(rows, leaf.shape[len(rows) :], like, copies.values())
                elif isinstance(leaf, torch.Tensor):
                    copies[key] = torch.empty_like(leaf, device=device)
            self.device = None if self.device == "auto" else self.device
            empty = _replaced(data.copy().clear_device_() if is_tensor_collection(data) else data, copies)
            self._hold(empty.to(self.device) if is_tensor_collection(data) and self.device else empty)
        saved, own = _leaves(data), _leaves(self._storage)
        for key in saved.keys() & own.keys():
            if saved[key].shape != own[key].shape:
                raise UserError(f"the saved {'.'.join(key)} has shape {saved[key].shape}, not {own[key].shape}")
        if is_tensor_collection(data):
            self._storage.update(data, inplace=True)
        else:
            pytree.tree_map(torch.Tensor.copy_, self._storage, data)

    def _restored(self, saved: dict[Key, Any], total_shape: torch.Size) -> dict[Key, CompressedTensor]:
        """The pictures in a file of ours. Version 1 has only each array's state, with the storage's axes as one."""
        pictures: dict[Key, CompressedTensor] = {}
        for key, entry in saved.items():
            state, dtype = entry if isinstance(entry, tuple) else (entry, "")
            array = CompressedArray(**state["array"], codec=self._options.codec)
            array.load_state_dict(state)
            rows = total_shape if not dtype else array.shape[:1]
            pictures[key] = self._as_tensor(array, rows, torch.bfloat16 if dtype == "torch.bfloat16" else None)
        return pictures

    def _as_tensor(self, array: CompressedArray, rows: tuple[int, ...], dtype: torch.dtype | None = None) -> Any:
        device = None if self.device == "auto" else self.device
        return CompressedTensor.from_array(array.reshape(*rows, *array.shape[1:]), dtype, device)
