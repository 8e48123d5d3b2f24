"""CompressedTensor: a torch tensor whose storage is a CompressedArray.

It has sizes, strides and an offset like any tensor, so torch works out each view by itself. An operation then goes one
of four ways. A view only gets other strides. Indexing reads or writes just the rows that it names. A copy shares the
frames. Any other operation decodes its operands, runs on plain tensors, and writes back those that it changed.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from .._array import CompressedArray
from . import rows as row_operations
from .storage import Storage, Window

_aten = torch.ops.aten
_MAKE_FX = torch._C._TorchDispatchModeKey.PROXY
_RECORDS_CONSTANTS = (
    "{} would record a CompressedTensor's present values as constants: "
    "decode rows first, as in x[rows], and pass those to the function"
)
_PIECE_BYTES = 2**24  # that are decoded at a time, on their way into a plain tensor
_STORED_AS = {torch.bfloat16: torch.float16}  # NumPy has no bfloat16, so its bits pass for another type's.


class CompressedTensor(torch.Tensor):
    """Like `torch.zeros(shape, dtype=dtype, device=device)`, for tensors of images.

    share, frame_axes, codec: as for a CompressedArray, with which it may share too.

    Every operation gives what a plain tensor gives, or raises. `x[i]`, `x[i:j]`, `reshape` and `transpose` give views,
    which decode nothing and can be written to. `x[rows]` decodes those rows into a plain tensor on the device.
    `array.nbytes` is the memory in use.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _store: Storage

    def __new__(
        cls,
        shape: tuple[int, ...],
        dtype: torch.dtype | None = None,
        *,
        device: Any = None,
        share: "CompressedTensor | CompressedArray | None" = None,
        frame_axes: tuple[int, int] | None = None,
        codec: str = "auto",
    ) -> "CompressedTensor":
        if isinstance(shape, torch.Tensor):
            raise TypeError("the first argument is a shape: make the CompressedTensor, and then copy_ the data into it")
        dtype = dtype or torch.get_default_dtype()
        stored = torch.empty(0, dtype=_STORED_AS.get(dtype, dtype), device="cpu").numpy().dtype
        if isinstance(share, CompressedTensor):
            frame_axes = frame_axes or (share.array.frame_axes if share.shape == tuple(shape) else None)
            share = share._store.array
        array = CompressedArray(tuple(shape), stored, share=share, frame_axes=frame_axes, codec=codec)
        return cls._over(array, dtype, torch.empty(0, device=device).device)  # That turns "cuda" into "cuda:0".

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        """`__new__` has done everything."""

    @classmethod
    def from_array(cls, array: CompressedArray, dtype: torch.dtype | None = None, device: Any = None) -> Any:
        """An independent tensor with the images of this array. Nothing is decoded. `dtype` only tells bfloat16."""
        own_dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
        if dtype and _STORED_AS.get(dtype, dtype) != own_dtype:
            raise TypeError(f"an array of {array.dtype} cannot be a tensor of {dtype}")
        return cls._over(array.copy(), dtype or own_dtype, torch.empty(0, device=device).device)

    @classmethod
    def _over(cls, array: CompressedArray, dtype: torch.dtype, device: torch.device) -> "CompressedTensor":
        return _make(Storage(array), array.shape, None, None, dtype, device)

    @property
    def array(self) -> CompressedArray:
        """The same images as a CompressedArray, which is a view."""
        if not self._window.is_whole:
            raise ValueError("this view cuts up or turns the images, so no CompressedArray has its shape")
        return self._window.array

    @functools.cached_property
    def _window(self) -> Window:
        return self._store.window(*_place(self))

    @functools.cached_property
    def _reading_window(self) -> Window:
        """It has at least the outer axes of `_window`, and more if the view's rows overlap."""
        if self._window.is_whole or self.numel() == 0:
            return self._window
        return self._store.window(*_place(self), for_reading=True)

    # ---- Reading and writing ----

    def _read(self, index: tuple[Any, ...] = (), device: Any = None) -> torch.Tensor:
        """A plain copy of `self[index]`, where the index is NumPy's and names only a window's outer axes."""
        if self.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(_RECORDS_CONSTANTS.format("a CUDA graph"))
        window, device = self._window, device or self.device
        if not window.is_whole:
            other = self._reading_window
            if _axes_named(index) > window.outer_axes or other.frames_read(index) < window.frames_read(index):
                window = other
        decoded = window.array.tensor((*index, ...), device)
        self._store.check_fresh()
        decoded = decoded if decoded.dtype == self.dtype else decoded.view(self.dtype)
        return decoded if window.is_whole else window.within(decoded).clone()

    def _write(self, index: tuple[Any, ...], values: torch.Tensor) -> None:
        """`self[index] = values`, for a view of whole images, and values of its dtype on any device."""
        window = self._window
        self._store.begin_write()
        if isinstance(values, CompressedTensor) and values._window.is_whole:
            values._store.check_fresh()
            window.array[(*index, ...)] = values.array
        else:
            window.array[(*index, ...)] = _as_array(values)

    @contextmanager
    def _opened(self, index: tuple[Any, ...] = ()) -> Iterator[torch.Tensor]:
        """Decode the images that `self[index]` lies in, yield its part of them, and store them if all went well."""
        window = self._window
        with self._store.lock:
            self._store.begin_write()
            decoded = window.array.tensor((*index, ...), self.device).view(self.dtype)
            yield window.within(decoded)
            window.array[(*index, ...)] = _as_array(decoded)

    def _row_index(self, index: Any) -> tuple[Any, ...] | None:
        """NumPy's form of an index that is made of arrays and names whole images, or None for any other."""
        parts, axes = [], 0
        for part in index if type(index) is tuple else (index,):
            if isinstance(part, torch.Tensor):
                part = part.numpy(force=True)
            if type(part) is not np.ndarray or part.ndim == 0 or part.dtype not in (np.int64, np.int32, bool):
                return None
            parts.append(part)
            axes += part.ndim if part.dtype == bool else 1
        return tuple(parts) if 0 < axes <= self._window.outer_axes else None

    def __getitem__(self, index: Any) -> Any:
        # Torch would first send the index to the device, from where we would have to fetch it back.
        rows = None if self.requires_grad or _is_traced() else self._row_index(index)
        return super().__getitem__(index) if rows is None else self._read(rows)

    def __setitem__(self, index: Any, value: Any) -> None:
        is_plain = isinstance(value, torch.Tensor) and value.dtype == self.dtype and not value.requires_grad
        rows = self._row_index(index) if is_plain and not self.requires_grad and not _is_traced() else None
        if rows is None or not self._window.is_whole:
            super().__setitem__(index, value)
            return
        torch.autograd.graph.increment_version(self)  # Autograd must notice that a saved input has changed.
        self._write(rows, value)

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        if torch._C._get_dispatch_mode(_MAKE_FX) is not None:
            raise RuntimeError(_RECORDS_CONSTANTS.format("make_fx"))
        keywords = keywords or {}
        result = _handler(operation)(operation, *arguments, **keywords)
        return _on_plain_tensors(operation, arguments, keywords) if result is NotImplemented else result

    # ---- What does not go through torch's dispatcher ----

    def numpy(self, *, force: bool = False) -> Any:
        """Read-only, since a write to it could not reach this tensor."""
        array = self._read(device="cpu" if force else None).numpy()
        array.setflags(write=False)
        return array

    def tolist(self) -> Any:
        return self._read(device="cpu").tolist()

    def data_ptr(self) -> int:
        raise RuntimeError("a CompressedTensor has no plain memory to point to: decode rows first, as in x[rows]")

    const_data_ptr = data_ptr

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, other: Any) -> None:
        """`x.data += 1` ends by assigning x's own view to it, which changes nothing."""
        is_own = isinstance(other, CompressedTensor) and other._store is self._store
        if not is_own or _place(other) != _place(self):
            raise RuntimeError("a CompressedTensor cannot take over another tensor's memory: use x.copy_(values)")

    def __dlpack__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.data_ptr()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"CompressedTensor({tuple(self.shape)}, {self.dtype}, device='{self.device}')"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else object.__format__(self, spec)

    # ---- Copies, files and other processes ----

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompressedTensor":
        if id(self._store) not in memo:  # Views that are copied together stay views of each other.
            self._store.check_fresh()
            memo[id(self._store)] = Storage(self._store.array.copy(), self._store.is_excerpt)
        return _make(memo[id(self._store)], *_place(self), self.dtype, self.device)

    def __copy__(self) -> Any:
        return self.detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The empty tensor carries the dtype and the device, so that `torch.load` can map it to another.
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        return load_tensor, (self._store, *_place(self), like)

    def share_memory_(self) -> Any:
        """Compressed images cannot lie in shared memory. Another process reads its copy until this one writes."""
        self._store.share()
        return self

    def is_shared(self) -> bool:
        return self._store.writes is not None

    def announce_write(self) -> None:
        """Make other processes' copies refuse to be read. Call it before changing data that belongs to the images."""
        self._store.begin_write()

    def check_fresh(self) -> None:
        """Raise if this is another process's copy of a tensor that has been written to since."""
        self._store.check_fresh()


def _axes_named(index: Any) -> int:
    """How many axes the parts of a NumPy index take."""
    return sum(part.ndim if isinstance(part, np.ndarray) and part.dtype == bool else 1 for part in index)


def _is_traced() -> bool:
    """Whether torch is recording or transforming operations, so that each must go through its dispatcher.

    A tracer cannot see a shortcut through NumPy. It would keep the rows of the first call as a constant.
    """
    return (
        torch._C._is_tracing()  # torch.jit.trace
        or torch._C._is_torch_function_mode_enabled()  # torch.export and make_fx
        or torch._C._are_functorch_transforms_active()  # torch.func
    )


def _make(store: Storage, shape: Any, strides: Any, offset: Any, dtype: torch.dtype, device: Any) -> CompressedTensor:
    # Torch's own storage is empty. If it claimed the full size, `torch.jit.save` would write that many zeros.
    tensor: Any = torch.Tensor._make_wrapper_subclass(
        CompressedTensor, shape, strides, offset, dtype=dtype, device=device, storage_size=0
    )
    tensor._store = store
    # What goes past the dispatcher to that storage, as `apply_` does, must raise, not crash.
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def _place(tensor: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """Where a view lies in its storage."""
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def load_tensor(store: Storage, shape: Any, strides: Any, offset: int, like: torch.Tensor) -> CompressedTensor:
    """Pickles name this function."""
    return _make(store, shape, strides, offset, like.dtype, like.device)


def _as_array(values: torch.Tensor) -> np.ndarray:
    # An image that is only repeated crosses from the device, and is encoded, once.
    once = values.detach()[tuple(slice(1 if stride == 0 else None) for stride in values.stride())]
    once = once._read(device="cpu") if isinstance(once, CompressedTensor) else once
    once = once.view(_STORED_AS[once.dtype]) if once.dtype in _STORED_AS else once
    return np.broadcast_to(once.numpy(force=True), values.shape)


# ---- Operations. Each handler may return NotImplemented, which leaves its case to `_on_plain_tensors`. ----


def _on_plain_tensors(operation: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Slow, and right for any operation."""
    named = dict(zip((argument.name for argument in operation._schema.arguments), arguments, strict=False)) | keywords
    written = [named.get(a.name) for a in operation._schema.arguments if a.alias_info and a.alias_info.is_write]
    targets = [tensor for tensor in pytree.tree_leaves(written) if isinstance(tensor, CompressedTensor)]
    if len({id(target._store) for target in targets}) < len(targets):
        raise RuntimeError(f"{operation} writes to two views of one CompressedTensor: write to them one at a time")
    with ExitStack() as stack:
        opened = {id(target): stack.enter_context(target._opened()) for target in targets}

        def decode(tensor: CompressedTensor) -> torch.Tensor:
            return opened[id(tensor)] if id(tensor) in opened else tensor._read()

        plain_arguments, plain_keywords = pytree.tree_map_only(CompressedTensor, decode, (arguments, keywords))
        result = operation(*plain_arguments, **plain_keywords)
        if any(opened[id(target)].shape != target.shape for target in targets):
            raise RuntimeError(f"{operation} would resize a CompressedTensor")
    originals = {id(opened[id(target)]): target for target in targets}  # An operation in place returns its target.
    return pytree.tree_map(lambda value: originals.get(id(value), value), result)


def _view(operation: Any, tensor: CompressedTensor, *arguments: Any, **keywords: Any) -> Any:
    if not isinstance(tensor, CompressedTensor):
        return NotImplemented
    store = tensor._store

    def wrap(view: torch.Tensor) -> CompressedTensor:
        if view.dtype != tensor.dtype or view.is_conj() or view.is_neg():
            raise RuntimeError(
                f"{operation} cannot give a view of a CompressedTensor: decode rows first, as in x[rows]"
            )
        return _make(store, view.shape, view.stride(), view.storage_offset(), tensor.dtype, tensor.device)

    with torch.inference_mode(tensor.is_inference()):  # A view is made in the mode that its base was made in.
        outline = torch.empty(store.array.size, dtype=tensor.dtype, device="meta")
        views = operation(
            outline.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()), *arguments, **keywords
        )
        return wrap(views) if isinstance(views, torch.Tensor) else [wrap(view) for view in views]


def _numpy_index(tensor: Any, indices: Any) -> tuple[Any, ...] | None:
    """The dispatcher's list of indices, in which None is a whole axis, if it names only whole images."""
    if not isinstance(tensor, CompressedTensor):
        return None
    parts = [slice(None) if part is None else part.numpy(force=True) for part in indices]
    if any(isinstance(part, np.ndarray) and part.dtype not in (np.int64, np.int32, bool) for part in parts):
        return None
    return tuple(parts) if _axes_named(parts) <= tensor._reading_window.outer_axes else None


def _distinct_rows(tensor: Any, indices: Any) -> tuple[np.ndarray, list[Any]] | None:
    """For an index that cuts into images: the rows that it names, and the same index into just those rows."""
    if not (isinstance(tensor, CompressedTensor) and tensor._reading_window.outer_axes and indices[0] is not None):
        return None
    if indices[0].dtype not in (torch.int64, torch.int32):
        return None
    named = np.arange(len(tensor))[indices[0].numpy(force=True)]
    rows, places = np.unique(named, return_inverse=True)
    return rows, [torch.from_numpy(places.reshape(named.shape)), *indices[1:]]


def _index(_: Any, tensor: Any, indices: Any) -> Any:
    if index := _numpy_index(tensor, indices):
        return tensor._read(index)
    if distinct := _distinct_rows(tensor, indices):
        return _aten.index(tensor._read((distinct[0],)), distinct[1])
    return NotImplemented


def _on_named_rows(operation: Any, tensor: Any, *arguments: Any, **keywords: Any) -> Any:
    """`gather`, `index_copy_` and their kind run on a plain tensor of only the rows that they name."""
    if not isinstance(tensor, CompressedTensor):
        return NotImplemented
    is_write = operation.overloadpacket.__name__.endswith("_")
    outer_axes = (tensor._window if is_write else tensor._reading_window).outer_axes
    narrowed = row_operations.narrow(operation, tuple(tensor.shape), outer_axes, arguments)
    if narrowed is None:
        return NotImplemented
    index, arguments = narrowed
    if not is_write:
        return operation(tensor._read(index), *arguments, **keywords)
    with tensor._opened(index) as plain:
        operation(plain, *arguments, **keywords)
    return tensor


def _index_select(_: Any, tensor: Any, axis: int, rows: torch.Tensor) -> Any:
    if rows.ndim != 1 or rows.dtype == torch.bool or not -tensor.ndim <= axis < tensor.ndim or (rows < 0).any():
        return _on_named_rows(_, tensor, axis, rows)
    return _index(_, tensor, [None] * (axis % tensor.ndim) + [rows])


def _index_put(_: Any, tensor: Any, indices: Any, values: torch.Tensor, accumulate: bool = False, *more: Any) -> Any:
    index = _numpy_index(tensor, indices)
    if index and tensor._window.is_whole and not accumulate and values.dtype == tensor.dtype:
        tensor._write(index, values)
    elif (distinct := _distinct_rows(tensor, indices)) and tensor._window.outer_axes:
        rows, within = distinct
        with tensor._opened((rows,)) as plain:
            _aten.index_put_(plain, within, values, accumulate)
    else:
        return NotImplemented
    return tensor


def _copy(_: Any, target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> Any:
    if isinstance(target, CompressedTensor):
        if not target._window.is_whole:
            return NotImplemented
        target._write((), source.to(target.dtype).expand(target.shape))
    elif source.shape == target.shape and source.ndim > 0 and source._window.outer_axes > 0:  # type: ignore[attr-defined]
        length = max(_PIECE_BYTES * len(source) // max(source.nbytes, 1), 1)
        for start in range(0, len(source), length):
            rows = slice(start, start + length)
            target[rows].copy_(source._read((rows,), target.device))  # type: ignore[attr-defined]
    else:
        return NotImplemented
    return target


def _fill(_: Any, tensor: Any, value: Any = 0) -> Any:
    if not (isinstance(tensor, CompressedTensor) and tensor._window.is_whole):
        return NotImplemented
    tensor._write((), torch.empty((), dtype=tensor.dtype, device="cpu").fill_(value).expand(tensor.shape))
    return tensor


def _clone(_: Any, tensor: CompressedTensor, memory_format: Any = None, device: Any = None) -> Any:
    window = tensor._window
    outline = torch.empty_strided(tensor.shape, tensor.stride(), device="meta").clone(memory_format=memory_format)
    if not (window.is_whole and tensor.numel()):
        return NotImplemented
    is_excerpt = tensor._store.is_excerpt or tensor.numel() < tensor._store.array.size
    store = Storage(tensor._store.zeros(tensor.numel()), is_excerpt)
    copy = _make(store, tensor.shape, outline.stride(), 0, tensor.dtype, device or tensor.device)
    if not copy._window.is_whole:  # It was asked for another layout of the images themselves.
        return NotImplemented
    copy._write((), tensor)
    return copy


def _to_copy(_: Any, tensor: CompressedTensor, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    """A whole buffer that moves to another device stays compressed. Some of its rows are on their way to a network."""
    if dtype not in (None, tensor.dtype) or tensor.numel() < tensor._store.array.size or options.get("pin_memory"):
        return NotImplemented
    return _clone(_, tensor, options.get("memory_format"), torch.empty(0, device=device or tensor.device).device)


def _without_values(operation: Any, tensor: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
    """`zeros_like`, `new_empty` and their kind need only the shape."""
    if not isinstance(tensor, CompressedTensor):
        return NotImplemented
    outline = torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
    return operation(outline, *arguments, **keywords)


def _refuse(operation: Any, *arguments: Any, **keywords: Any) -> Any:
    raise RuntimeError(f"{operation} would change the shape or the memory of a CompressedTensor in place")


_HANDLERS: dict[Any, Callable[..., Any]] = {
    _aten._unsafe_view.default: _view,
    _aten.index.Tensor: _index,
    _aten.index_select.default: _index_select,
    _aten.index_put_.default: _index_put,
    _aten._index_put_impl_.default: _index_put,
    _aten.copy_.default: _copy,
    _aten.fill_.Scalar: _fill,
    _aten.fill_.Tensor: _fill,
    _aten.zero_.default: _fill,
    _aten.clone.default: _clone,
    _aten._to_copy.default: _to_copy,
    _aten.is_pinned.default: lambda *_, **__: False,
}


@functools.cache
def _handler(operation: Any) -> Callable[..., Any]:
    name = operation.overloadpacket.__name__
    if operation in _HANDLERS:
        return _HANDLERS[operation]
    # In inference mode, `reshape` and others arrive whole. Autograd has taken them apart otherwise.
    if operation.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return lambda operation, *arguments, **keywords: operation.decompose(*arguments, **keywords)
    if name in row_operations.NAMES:
        return _on_named_rows
    if torch.Tag.inplace_view in operation.tags:
        return _refuse
    if operation.is_view:
        return _view
    if (name.endswith("_like") or name.startswith("new_")) and not operation._schema.is_mutable:
        return _without_values
    return lambda *_, **__: NotImplemented


load_tensor.__module__ = CompressedArray.__module__  # Pickles know it by that name, so this file is free to move.
torch.serialization.add_safe_globals([load_tensor])
