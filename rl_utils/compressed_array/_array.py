"""CompressedArray: frame ids behind NumPy's interface."""

import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import _indexing, _pixels
from ._family import Family
from ._indexing import Axes, Index, Shape, with_image
from ._kernels.interleaving import as_planes
from ._torch.sending import is_cpu, send
from .codecs import codec_name

_WARN_BYTES = 256_000_000  # decoded at once
_PIECE_BYTES = 2**24  # that are converted at a time
_LARGE_WRITE = 2**17  # pixels; for fewer, NumPy's own change of layout is not worth a kernel
_UINT8 = np.dtype(np.uint8)


class CompressedArray:
    """Like `np.zeros(shape, dtype)`, for arrays of images. Reading gives a copy, as an ndarray.

    share: another CompressedArray with images of the same size. What both hold is then stored once.
    frame_axes: the two axes of an image. By default they are the last two, or the two before a short last axis,
        as in (84, 84, 3). A wrong guess costs memory and time, never correctness. A shape that looks like flattened
        images, such as (steps, envs, 12288), is refused unless they are given.
    codec: "tiles" for images made of repeated parts, "residuals" for renders and cameras, or "auto", which
        chooses for each frame. A byte codec, such as "zstd-3" (level minus 3), "lz4-frame/5", "delta" or "none", keeps
        clips of frames. An array that shares has the codec of the one that it shares with.

    An index that takes whole images, with all the axes after them, is fast. Any other works too, slowly.

    Where NumPy would give a view, the copy is read-only, so that a write to it cannot be lost. If NumPy says
    "read-only", assign to the array itself:

        a[i] += 1             ->  a[i] = a[i] + 1
        a[i][j] = x           ->  a[i, j] = x
        np.copyto(a[i], x)    ->  a[i] = x

    `reshape`, `swapaxes`, `transpose` and `lazy[...]` do give views, which decode nothing and can be written to.

    Threads need no lock: a read gets each image as it was before a write or after it. So does a read that follows
    a write which was stopped by Ctrl-C or by a MemoryError.
    """

    shape: Shape
    dtype: np.dtype
    frame_axes: Axes

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DTypeLike = np.uint8,
        *,
        share: "CompressedArray | None" = None,
        frame_axes: tuple[int, int] | None = None,
        codec: str = "auto",
    ) -> None:
        if getattr(shape, "ndim", 1) > 1:
            raise TypeError(
                "the first argument is a shape: to compress an array, use CompressedArray.from_array(array)"
            )
        if share is not None and not isinstance(share, CompressedArray):
            raise TypeError(
                f"share must be a CompressedArray, not a {type(share).__name__}: "
                "only compressed arrays share frames, so convert that one with CompressedArray.from_array first"
            )
        shape, dtype = tuple(int(size) for size in np.atleast_1d(shape)), np.dtype(dtype)
        if len(shape) < 3:
            raise ValueError(
                f"shape {shape} has no image after its first axis: "
                "give flattened images their rows and columns, and keep vectors in an ndarray"
            )
        if dtype.kind not in "buifc":
            raise ValueError(f"images are made of numbers, not of {dtype}")
        if frame_axes is None and share is not None and share.shape == shape:
            frame_axes = share.frame_axes
        if frame_axes is None and share is None:
            _indexing.refuse_flattened_images(shape)
        frame_axes = _indexing.find_frame_axes(shape, frame_axes)
        rows, columns = shape[frame_axes[0]], shape[frame_axes[1]]
        frame = rows, columns * dtype.itemsize
        if min(frame) <= 0 or math.prod(frame) > 2**30:
            raise ValueError(f"the images of shape {shape} are empty, or larger than 1 GB each")
        if share is not None and (share._pool.height, share._pool.width) != frame:
            raise ValueError(f"shape {shape} of {dtype} cannot share with {share!r}: their images differ in size")
        if share is not None and codec_name(codec) not in ("auto", share.codec):
            raise ValueError(f"an array with codec {codec!r} cannot share with one whose codec is {share.codec!r}")
        self._start(Family(*frame, dtype.str, codec) if share is None else share._family, shape, dtype, frame_axes)
        if min(rows, columns) < 6 or (dtype.itemsize > 1 and math.prod(frame) < 4096 and len(shape) < 5):
            warnings.warn(
                f"{self!r} has images of only {rows}x{columns}. If these are vectors, as in (steps, envs, features), "
                "keep them in an ndarray: here they can take several times its memory.",
                stacklevel=2,
            )

    @classmethod
    def from_array(
        cls,
        ndarray: ArrayLike,
        share: "CompressedArray | None" = None,
        *,
        frame_axes: tuple[int, int] | None = None,
        codec: str = "auto",
    ) -> "CompressedArray":
        """A compressed copy. It is read piece by piece, so a memory map or an HDF5 dataset is never loaded whole."""
        source: Any = ndarray if isinstance(getattr(ndarray, "dtype", None), np.dtype) else np.asarray(ndarray)
        array = cls(source.shape, source.dtype, share=share, frame_axes=frame_axes, codec=codec)
        for rows in array._pieces(len(array)):
            array[rows] = source[rows]
        return array

    @classmethod
    def in_family(cls, family: Family, shape: Shape, dtype: DTypeLike, frame_axes: Axes) -> Any:
        """Zeros in this family. It is for the other files of this folder."""
        array = object.__new__(cls)
        array._start(family, shape, np.dtype(dtype), frame_axes)
        return array

    def _start(self, family: Family, shape: Shape, dtype: np.dtype, frame_axes: Axes) -> None:
        if shape[frame_axes[0]] != family.pool.height or shape[frame_axes[1]] * dtype.itemsize != family.pool.width:
            raise ValueError(f"the saved array is damaged: shape {shape} of {dtype} does not fit its frames")
        self._family, self._pool = family, family.pool
        self.shape, self.dtype, self.frame_axes = shape, dtype, frame_axes
        self._image = shape[frame_axes[0]], shape[frame_axes[1]]
        self._owner, self._ids = family.new_ids(with_image(shape, frame_axes, (1, 1)))
        self._has_stacks = len(shape) > 3  # Otherwise the axis outside the image is the rows', in a view too.
        self._stand_in: np.ndarray | None = None
        self._checked_for_nan: tuple[CompressedArray, np.ndarray] | None = None

    # ---- What it is ----

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"CompressedArray({self.shape}, {self.dtype})"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def codec(self) -> str:
        """The usual spelling of the codec's name."""
        return self._pool.codec

    @property
    def nbytes(self) -> int:
        """The memory in use. Of arrays that share, the oldest counts the pool, so that their sum is right.

        A view counts the same as the array that it is a view of.
        """
        return self._family.nbytes(self._owner)

    @property
    def row_nbytes(self) -> int:
        """What one row takes when it is decoded."""
        return math.prod(self.shape[1:]) * self.itemsize

    @property
    def id_nbytes(self) -> int:
        """The part of `nbytes` that is ids. The system gives it no memory for rows that were never written."""
        return self._ids.nbytes

    @property
    def writes(self) -> int:
        """How often this array, or one that it shares with, has been written to."""
        return self._family.writes

    # ---- Reading ----

    def __getitem__(self, index: Any) -> Any:
        classified = _indexing.classify(index, len(self.shape), self.frame_axes)
        result = self._read(classified)
        if classified.is_basic:
            result.setflags(write=False)  # NumPy would give a view here. Let `a[i][j] = x` fail, not vanish.
        if result.ndim == 0 and not any(part is Ellipsis for part in classified.parts):
            return result[()]
        return result

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a CompressedArray cannot be read without a copy")
        decoded = self._read(_EVERYTHING)
        decoded.setflags(write=bool(copy))  # Unless it is asked for a copy, NumPy would give the array itself.
        return np.asarray(decoded, dtype)

    def __eq__(self, other: object) -> Any:
        return self._read(_EVERYTHING) == other

    def __ne__(self, other: object) -> Any:
        return self._read(_EVERYTHING) != other

    __hash__ = object.__hash__

    def take(
        self, indices: ArrayLike, axis: int | None = None, out: np.ndarray | None = None, mode: str = "raise"
    ) -> Any:
        """As `ndarray.take`. Only what is taken is decoded."""
        if mode not in ("raise", "wrap", "clip"):
            raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
        if isinstance(indices, np.ndarray):
            indices = indices.astype(np.intp, casting="same_kind")
        chosen = np.array(indices, np.intp)
        length = self.size if axis is None else self.shape[axis]
        if mode != "raise":
            chosen = np.array(chosen % length if mode == "wrap" else chosen.clip(0, length - 1))
        if axis is not None:
            taken = self[(slice(None),) * (axis % self.ndim) + (chosen,)]
        elif ((chosen < -length) | (chosen >= length)).any():
            raise IndexError(f"an index is out of bounds for an array of size {length}")
        else:
            taken = self[np.unravel_index(chosen % length, self.shape)]
        if out is None:
            return taken
        np.copyto(out, taken)
        return out

    def tensor(self, index: Any, device: Any = "cpu") -> Any:
        """A copy of `self[index]` as a torch tensor. Each distinct frame is sent once, or as tiles not at all."""
        classified = _indexing.classify(index, len(self.shape), self.frame_axes)
        if not classified.is_whole or is_cpu(device):
            return send(device, self._read(classified))[0]
        return self._decode_on(self._family.snapshot(lambda: self._ids[classified.parts]), device)

    def _decode_on(self, ids: np.ndarray, device: Any) -> Any:
        import torch

        if is_cpu(device):
            return torch.from_numpy(self._decode(ids))
        self._warn_if_large(ids.size * math.prod(self._image), stacklevel=4)
        planes_last = self._planes_last(ids)
        frames = self._pool.tensor(planes_last, device, channels=(1, *planes_last.shape)[-3])
        frames = frames.view(torch.from_numpy(np.empty(0, self.dtype)).dtype)
        return frames.view(*planes_last.shape[:-2], *self._image).movedim((-2, -1), self.frame_axes).contiguous()

    def _read(self, index: Index) -> np.ndarray:
        """A fresh, writable array."""
        if not index.is_whole:
            self._warn_if_large(math.prod(_indexing.selected_shape(self.shape, index)), stacklevel=4)
            return _pixels.read(self._family, self._ids, self.shape, self.frame_axes, self.dtype, index)
        return self._decode(self._family.snapshot(lambda: self._ids[index.parts]))

    def _decode(self, ids: np.ndarray) -> np.ndarray:
        rows, columns = self.frame_axes
        shape = with_image(ids.shape, self.frame_axes, self._image)
        self._warn_if_large(math.prod(shape), stacklevel=5)
        if rows == -2:
            frames = self._pool.read(ids, shape[-3] if len(shape) > 2 else 1)
        elif columns == rows + 1 and columns < -1 and (channels := math.prod(shape[columns + 1 :])) > 1:
            frames = self._pool.read_channels_last(ids, channels, self.itemsize)
        else:
            planes_last = self._planes_last(ids)
            planes = self._pool.read(planes_last).view(self.dtype).reshape(*planes_last.shape[:-2], *self._image)
            return np.ascontiguousarray(np.moveaxis(planes, (-2, -1), self.frame_axes))
        return np.ndarray(shape, self.dtype, frames)

    def rows_with_nan(self) -> np.ndarray:
        """For each row, whether it has a NaN. A second call decodes only the rows that were written since the first."""
        if self.dtype.kind not in "fc":
            return np.zeros(len(self), bool)
        # The copy keeps its frames, so an id that is equal in both names the same frame.
        now, other_axes = self.copy(), tuple(range(1, self.ndim))
        before, found = self._checked_for_nan or (None, np.zeros(len(self), bool))
        changed, found = (now._ids != (0 if before is None else before._ids)).any(axis=other_axes), found.copy()
        rows = np.flatnonzero(changed)
        for piece in self._pieces(len(rows)):
            found[rows[piece]] = np.isnan(now[rows[piece]]).any(axis=other_axes)
        self._checked_for_nan = now, found
        return found.copy()

    def _planes_last(self, array: np.ndarray) -> np.ndarray:
        return array if self.frame_axes == (-2, -1) else np.moveaxis(array, self.frame_axes, (-2, -1))

    def _warn_if_large(self, items: int, stacklevel: int) -> None:
        if items * self.dtype.itemsize > _WARN_BYTES:
            warnings.warn(
                f"this decodes {items * self.itemsize / 1e6:,.0f} MB of {self!r} at once. To avoid that, read only the "
                "rows that you need, as in a[rows], or cut the array without decoding it, as in a.lazy[i:j].",
                stacklevel=stacklevel,
            )

    # ---- Writing ----

    def __setitem__(self, index: Any, value: ArrayLike) -> None:
        if type(value) is np.ndarray and self._write_row(index, value):
            return
        classified = _indexing.classify(index, len(self.shape), self.frame_axes)
        if not classified.is_whole:
            values = _indexing.broadcast(value, _indexing.selected_shape(self.shape, classified), self.dtype)
            _pixels.write(self._family, self._ids, self.shape, self.frame_axes, classified, values)
            return
        selected = self._ids[classified.parts].shape
        shape = with_image(selected, self.frame_axes, self._image)
        if type(value) is not np.ndarray and self._can_share(value, shape):
            add = self._sharing(value)
        else:
            add = partial(self._family.add, *self._as_frames(value, shape, selected))
        self._family.write(self._ids, classified.parts, add, _indexing.may_repeat(classified, self.shape[0]))

    def _write_row(self, index: Any, value: Any) -> bool:
        """The short way for a buffer's usual write, `a[i] = stacks` or `a[[i]] = [stacks]`, if it can serve."""
        if type(index) is int:
            shape = value.shape
        elif type(index) is np.ndarray and index.shape == value.shape[:1] == (1,) and index.dtype.kind == "i":
            index, shape = index.item(), value.shape[1:]
        else:
            return False
        if not (value.dtype is self.dtype is _UINT8 and shape == self.shape[1:] and self.frame_axes == (-2, -1)):
            return False
        ids = self._ids[index]
        # Numba would compile again for any other kind of array.
        if not (ids.ndim > 2 and ids.size and value.flags.carray and ids.flags.c_contiguous):
            return False
        return self._family.write_row(ids.ravel(), value.reshape(-1, *self._image), shape[-3])

    def fill(self, value: Any) -> None:
        """As `ndarray.fill`."""
        self[...] = np.reshape(np.asarray(value, self.dtype), ())

    def clear(self) -> None:
        """`fill(0)`, with no work for the rows that were never written, and so take no memory."""
        written = self._ids != 0
        self._family.write(self._ids, written, lambda: np.zeros(np.count_nonzero(written), np.int32))

    def _as_frames(self, value: ArrayLike, shape: Shape, ids_shape: Shape) -> tuple[np.ndarray, int, Shape]:
        """Check a value. Returns its frames, how many of them in turn may be a stack, and the shape of their ids."""
        images = _indexing.broadcast(value, shape, self.dtype)
        if 0 in images.strides:  # Encode an image once, however often it is broadcast.
            images = _indexing.unbroadcast(images, keep=self.frame_axes)
            ids_shape = with_image(images.shape, self.frame_axes, (1, 1))
        planes = self._planes_last(images)
        if planes.ndim > 2 and planes.size > _LARGE_WRITE and not planes.flags.c_contiguous:
            planes = as_planes(planes)
        planes = np.ascontiguousarray(planes)
        frames = np.ndarray((math.prod(ids_shape), self._pool.height, self._pool.width), np.uint8, planes)
        # The frames along the last axis outside the image may be colour channels, or a stack in time.
        depth = planes.shape[-3] if planes.ndim > 2 and (self._has_stacks or len(self.shape) > 3) else 1
        return frames, depth, ids_shape

    def _can_share(self, value: Any, shape: Shape) -> bool:
        if not isinstance(value, CompressedArray):
            return False
        return (value.shape, value.dtype, value.frame_axes) == (shape, self.dtype, self.frame_axes)

    def _sharing(self, value: Any) -> Callable[[], np.ndarray]:
        """The `add` of a write, for a value that is compressed already. It is not decoded."""
        if value._family is not self._family:
            saved = value._family.save(value._ids, alone=True)
            return lambda: self._family.restore(saved, value._ids.shape, self._planes_last(self._ids).shape[-3:][0])

        def add() -> np.ndarray:
            ids = value._ids.copy()
            self._pool.retain(ids)
            return ids

        return add

    # ---- Views and copies, none of which decodes the whole array ----

    @property
    def lazy(self) -> "_LazyIndexer":
        """`a.lazy[i:j]` is a view, as NumPy's `a[i:j]` is. It takes slices and integers that leave images whole."""
        return _LazyIndexer(self._slice)

    def reshape(self, *shape: Any, order: Any = "C", copy: bool | None = None) -> Any:
        """As `ndarray.reshape`. A shape that cuts up the images gives a decoded ndarray, which is read-only."""
        new = np.empty(self.shape, np.dtype([])).reshape(*shape).shape  # NumPy checks it, and works out a -1.
        axes = _indexing.axes_after_reshape(self.shape, self.frame_axes, new) if order in ("C", None) else None
        if axes is None:
            return self.__array__(copy=copy).reshape(new, order=order)
        stand_in = self._laid_out().reshape(with_image(new, axes, self._laid_out_image()))
        ids_shape = with_image(new, axes, (1, 1))
        ids = self._ids.reshape(ids_shape)
        is_view = np.may_share_memory(stand_in, self._laid_out()) and np.may_share_memory(ids, self._ids)
        if not copy and (self.size == 0 or is_view):
            return self._view(ids, stand_in, axes)
        if copy is False:
            raise ValueError(f"{self!r} cannot be reshaped to {new} without a copy")
        return self.copy().reshape(new)  # NumPy would copy here too.

    def transpose(self, *axes: Any) -> Any:
        """As `ndarray.transpose`. An order that turns the images gives a decoded ndarray, which is read-only."""
        order = list(np.empty(range(self.ndim), np.dtype([])).transpose(*axes).shape)  # Axis i has length i here.
        frame_axes = _indexing.axes_after_transpose(self.frame_axes, order)
        if frame_axes is None:
            return self.__array__().transpose(order)
        return self._view(self._ids.transpose(order), self._laid_out().transpose(order), frame_axes)

    def swapaxes(self, axis1: int, axis2: int) -> Any:
        """As `ndarray.swapaxes`, and a view where `transpose` gives one."""
        return self.transpose(np.empty(range(self.ndim), np.dtype([])).swapaxes(axis1, axis2).shape)

    def copy(self) -> "CompressedArray":
        """An independent array that shares its frames with this one, and so costs only its ids."""
        other = self.in_family(self._family, self.shape, self.dtype, self.frame_axes)
        other[...] = self
        return other

    __copy__ = copy

    def select(self, rows: ArrayLike) -> "CompressedArray":
        """`self[rows]` for numbers or a mask of rows, as an independent array that shares its frames with this one."""
        ids = self._family.snapshot(lambda: self._ids[np.atleast_1d(rows)])
        return self._view(ids, None, self.frame_axes).copy()

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> "CompressedArray":
        """A CompressedArray of these values, cast as NumPy casts them."""
        if np.dtype(dtype) == self.dtype:
            return self.copy() if copy else self
        other = CompressedArray(self.shape, dtype, frame_axes=self.frame_axes, codec=self.codec)
        for rows in other._pieces(len(other)):
            other[rows] = self[rows]
        return other

    def _slice(self, index: Any) -> "CompressedArray":
        parts, is_whole, is_basic = _indexing.classify(index, len(self.shape), self.frame_axes)
        if not (is_whole and is_basic) or self._ids[parts].ndim <= -self.frame_axes[0]:
            raise IndexError("lazy[...] takes slices and integers that leave whole images, and an axis before them")
        return self._view(self._ids[parts], self._laid_out()[parts], self.frame_axes)

    def _view(self, ids: np.ndarray, stand_in: np.ndarray | None, frame_axes: Axes) -> "CompressedArray":
        view = object.__new__(type(self))
        vars(view).update(vars(self), _ids=ids, _stand_in=stand_in, frame_axes=frame_axes, _checked_for_nan=None)
        view.shape = with_image(ids.shape, frame_axes, self._image)
        return view

    def _as(self, cls: type) -> Any:
        """A view of the whole, of this class."""
        view: Any = object.__new__(cls)
        vars(view).update(vars(self))
        return view

    def _laid_out(self) -> np.ndarray:
        """An ndarray that is laid out as the plain array would be, with tiny images. Its items are never written.

        Whether a reshape is a view or a copy depends on that layout, and NumPy is left to say which.
        """
        if self._stand_in is None:
            shape = with_image(self.shape, self.frame_axes, self._laid_out_image())
            self._stand_in = np.empty(shape, bool)
        return self._stand_in

    def _laid_out_image(self) -> tuple[int, int]:
        return min(self._image[0], 2), min(self._image[1], 2)

    def _pieces(self, rows: int) -> Iterator[slice]:
        length = max(_PIECE_BYTES // max(self.row_nbytes, 1), 1)
        return (slice(start, start + length) for start in range(0, rows, length))

    # ---- Saving ----

    def state_dict(self) -> dict[str, Any]:
        """A compressed snapshot. Arrays that share, saved together, also share what their snapshots have in common."""
        frames = self._family.save(self._ids, alone=self._family.is_small_part(self._ids))
        return {"array": self._description(), **frames}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the saved contents. Arrays that share with this one keep theirs, and go on sharing."""
        if state.get("array") != self._description():
            raise ValueError(f"the saved array is {state.get('array')}, but this one is {self._description()}")
        self._family.write(
            self._ids, ..., lambda: self._family.restore(state, self._ids.shape, self._planes_last(self._ids).shape[-3])
        )

    def __getstate__(self) -> dict[str, Any]:
        return {"family": self._family, **self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        array = state["array"]
        self._start(state["family"], array["shape"], np.dtype(array["dtype"]), array["frame_axes"])
        self.load_state_dict(state)

    def _description(self) -> dict[str, Any]:
        return {"shape": self.shape, "dtype": self.dtype.str, "frame_axes": self.frame_axes}


def read_together(*reads: tuple[CompressedArray | np.ndarray, Any], device: Any = None) -> Any:
    """`[array[index] for array, index in reads]`, as tensors if there is a `device`.

    Observations and next observations have most of their frames in common, and one read decodes those once.
    The arrays may also be plain ndarrays, as a buffer of vectors has.
    """
    first: Any = reads[0][0]

    def select() -> np.ndarray:
        """All the ids in one array, which is empty if the reads cannot be made as one."""
        each = []
        for array, index in reads:
            if not isinstance(array, CompressedArray) or array._family is not first._family:
                return _NO_IDS
            if array.dtype != first.dtype or array.frame_axes != first.frame_axes:
                return _NO_IDS
            if type(index) is np.ndarray and index.dtype.kind == "i" and array._ids.flags.c_contiguous:
                each.append(array._ids.take(index, axis=0))  # For small rows, this is several times as quick as [].
            elif (classified := _indexing.classify(index, len(array.shape), array.frame_axes)).is_whole:
                each.append(array._ids[classified.parts])
            else:
                return _NO_IDS
            if each[-1].shape != each[0].shape:
                return _NO_IDS
        return np.array(each)

    if isinstance(first, CompressedArray) and len(ids := first._family.snapshot(select)):
        if device is not None and not is_cpu(device):
            return first._decode_on(ids, device).unbind()
        images = first._decode(ids)
        arrays = [images[at] for at in range(len(reads))]  # Iterating over an ndarray would end in a slow IndexError.
        return arrays if device is None else send(device, *arrays)
    if device is not None and all(isinstance(array, CompressedArray) for array, _ in reads):
        return [array.tensor(index, device) for array, index in reads]  # type: ignore[union-attr]
    arrays = [np.array(array[index]) for array, index in reads]
    return arrays if device is None else send(device, *arrays)


_NO_IDS = np.zeros(0, np.int32)
_EVERYTHING = Index((...,), is_whole=True, is_basic=True)


class _LazyIndexer:
    def __init__(self, slice_: Callable[[Any], CompressedArray]) -> None:
        self._slice = slice_

    def __getitem__(self, index: Any) -> CompressedArray:
        return self._slice(index)
