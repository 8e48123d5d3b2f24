"""A TorchRL storage whose images are compressed.

    ReplayBuffer(storage=CompressedStorage(1_000_000), batch_size=32)

It is a `LazyTensorStorage` that allocates a CompressedTensor for each image. TorchRL then reads and writes those as
it does any tensor. What is left here is saving, and keeping other processes from writing.
"""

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
from rl_utils._upgrade import adapters as upgrade
from rl_utils.adapters._common import Key, options, require
from rl_utils.compressed_array import CompressedArray, CompressedTensor
from rl_utils.errors import UserError

require("torchrl.data", "LazyTensorStorage._init", "LazyTensorStorage._total_shape", "TensorStorageCheckpointer")

from tensordict import TensorDict, is_tensor_collection  # noqa: E402
from torchrl.data import LazyTensorStorage, TensorStorageCheckpointer  # noqa: E402

__all__ = ["CompressedStorage"]

_KIND, _VERSION = "picture storage", 2
_IMAGES, _OTHERS, _TORCHRLS_METADATA = "pictures.zip", "without_pictures", "storage_metadata.json"  # in a dump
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


def _images_in(data: Any) -> dict[Key, CompressedTensor]:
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
        (partial / _TORCHRLS_METADATA).touch()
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
        if entry.name == _TORCHRLS_METADATA and entry.stat().st_size == 0:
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
    """The images go into a file of ours, and the rest into a folder of TorchRL's, one level down.

    Plain TorchRL then finds no metadata, and refuses the dump. Hooks get the plain form, which they are written for.
    """

    def dumps(self, storage: Any, path: Any) -> None:
        with _new_dump(Path(path)) as folder:
            if self._save_hooks or not storage.initialized:
                super().dumps(storage, folder)
                return
            images = _images_in(storage._storage)
            super().dumps(_plain_storage(_without(storage._storage, images), storage._len), folder / _OTHERS)
            content = {key: (tensor.array.state_dict(), str(tensor.dtype)) for key, tensor in images.items()}
            archive.write(folder / _IMAGES, _KIND, _VERSION, content)

    def loads(self, storage: Any, path: Any) -> None:
        path = Path(path)
        _move_in(path)
        if not (path / _TORCHRLS_METADATA).exists():
            self._load_beside(storage, path / _OTHERS, storage._read_images(path / _IMAGES), {})
            return
        old_images, stand_ins = upgrade.torchrl_dump(path, storage)
        if old_images:
            self._load_beside(storage, path, old_images, stand_ins)
        else:
            super().loads(storage, path)

    def _load_beside(self, storage: Any, folder: Path, images: dict[Key, Any], stand_ins: dict[Key, Any]) -> None:
        """Load TorchRL's folder, and put the images with it. The folder has the `stand_ins`, if any, in their place."""
        if storage.initialized and not is_tensor_collection(storage._storage):  # TorchRL loads a pytree only in place.
            data = storage._storage
            others = _plain_storage(_replaced(data, stand_ins) if stand_ins else _without(data, images), 0)
            super().loads(others, folder)
        else:
            others = LazyTensorStorage(storage.max_size, device=storage.device, ndim=storage.ndim)
            super().loads(others, folder)
            if not others.initialized:  # It was empty.
                storage._len = 0
                return
            data = others._storage
        storage._take(_replaced(data, images))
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
        # This tensor knows whether another process has written since. Pickles hold it under this name.
        self._first_picture: CompressedTensor | None = None

    @property
    def picture_nbytes(self) -> int:
        return sum(tensor.array.nbytes for tensor in _images_in(self._storage).values())

    def to_plain(self) -> Any:
        """A copy that is TorchRL's own storage, with the images decoded. Its files need nothing of ours."""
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
        """TorchRL allocates all entries from this first item. It is shown one number in place of each image."""
        images = self._find_images(data, self.ndim - 1)
        numbers = {key: leaf.new_zeros(_batch_shape(data, key, self.ndim - 1)) for key, leaf in images.items()}
        super()._init(_replaced(data, numbers))
        allocated, made = _leaves(self._storage), {}  # type: ignore[var-annotated]
        for key, leaf in images.items():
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
        if self._first_picture is not None:  # A write may have come between the images and the other entries.
            self._first_picture.check_fresh()
        return data

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes a `LazyTensorStorage`'s state too."""
        data = state_dict["_storage"]
        if isinstance(data, dict):
            data = TensorDict().load_state_dict(data, strict=False) if data else None
        if data is not None:
            old_images = upgrade.torchrl_state(state_dict, _leaves(data), self)
            self._take(_replaced(data, old_images))
        self._len = state_dict["_len"]
        self._bump_mutation_revision()

    def __getstate__(self) -> dict[str, Any]:
        """A copy that is sent to a new process would take writes that its parent never sees."""
        return super().__getstate__() | {"_process": self._process if get_spawning_popen() else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_first_picture": None} | state | {"_process": state["_process"] or os.getpid()})
        if old_images := upgrade.torchrl_pickle(self, _Checkpointer):
            self._hold(_replaced(self._storage, old_images))

    def _find_images(self, data: Any, batch_axes: int) -> dict[Key, torch.Tensor]:
        tensors = {key: leaf for key, leaf in _leaves(data).items() if isinstance(leaf, torch.Tensor)}
        self._options.check_names(tensors)
        shapes = {key: leaf.shape[len(_batch_shape(data, key, batch_axes)) :] for key, leaf in tensors.items()}
        return {key: leaf for key, leaf in tensors.items() if self._options.is_tensor_image(key, shapes[key], leaf)}

    def _hold(self, data: Any) -> None:
        self._storage, self.initialized = data, True
        self._first_picture = next(iter(_images_in(data).values()), None)

    def _take(self, data: Any) -> None:
        """Copy the whole of a saved storage into this one, in place if there is a place."""
        if not self.initialized:
            images, copies = self._find_images(data, self.ndim) | _images_in(data), {}  # type: ignore[var-annotated]
            for key, leaf in _leaves(data).items():
                device = leaf.device if self.device in ("auto", None) else self.device
                if key in images:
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

    def _read_images(self, path: Path) -> dict[Key, CompressedTensor]:
        images, device = {}, None if self.device == "auto" else self.device
        for key, (state, dtype) in archive.read(path, _KIND, _VERSION).items():
            array = CompressedArray(**state["array"], codec=self._options.codec)
            array.load_state_dict(state)
            images[key] = CompressedTensor.from_array(array, getattr(torch, dtype.removeprefix("torch.")), device)
        return images
