"""What all adapters do: telling images from vectors, making arrays that share, and checking their host library."""

import importlib
import math
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_utils.codecs import check_compression
from rl_utils.compressed_array import CompressedArray, CompressedTensor, find_frame_axes
from rl_utils.errors import UserError, one_line

Key = tuple[str, ...]  # the path to an entry of nested data

_SMALLEST_SIDE = 16
_ROWS_AT_ONCE = 64
_TESTED = {"stable_baselines3": "2.9", "torchrl": "0.15", "tianshou": "2.1", "d3rlpy": "2.8"}


@dataclass(frozen=True)
class Options:
    """`pictures` are whole paths, or the names of their last parts. None leaves the choice to `is_image`."""

    pictures: tuple[Key, ...] | None
    codec: str

    def is_image(self, key: Key, shape: tuple[int, ...], dtype: np.dtype) -> bool:
        """`shape` is that of one observation."""
        if self.pictures is not None:
            return any(key[-len(chosen) :] == chosen for chosen in self.pictures)
        if len(shape) < 2 or dtype.kind not in "buif":
            return False
        sides = [shape[axis] for axis in find_frame_axes((1, *shape), None)]
        # A small table of floats, such as a row of features for each object, would take more memory compressed.
        return min(sides) >= _SMALLEST_SIDE and (dtype.itemsize == 1 or math.prod(sides) * dtype.itemsize >= 4096)

    def check_names(self, keys: Collection[Key]) -> None:
        """A mistyped name must not leave the images uncompressed in silence."""
        for chosen in self.pictures or ():
            if not any(key[-len(chosen) :] == chosen for key in keys):
                known = ", ".join(".".join(key) for key in keys)
                raise UserError(f"pictures names {'.'.join(chosen)!r}, but the data has only {known}")

    def is_tensor_image(self, key: Key, shape: tuple[int, ...], tensor: Any) -> bool:
        kind = "f" if tensor.is_floating_point() else "c" if tensor.is_complex() else "u"
        return self.is_image(key, tuple(shape), np.dtype(f"{kind}{max(tensor.itemsize, 2 * (kind == 'f'))}"))

    def zeros_like_tensor(
        self, rows: tuple[int, ...], shape: tuple[int, ...], tensor: Any, beside: Iterable[Any]
    ) -> Any:
        """`zeros`, as a CompressedTensor with the dtype and the device of this tensor."""
        dtype = CompressedTensor((0, 64, 64), tensor.dtype).array.dtype
        array = self.zeros(tuple(rows), tuple(shape), dtype, beside)
        return CompressedTensor.from_array(array, tensor.dtype, tensor.device)

    def zeros(
        self, rows: tuple[int, ...], shape: tuple[int, ...], dtype: Any, beside: Iterable[Any]
    ) -> CompressedArray:
        """An array of (*rows, *shape). It shares with the first of `beside` that has such observations, if any."""
        if len(shape) < 2:
            raise UserError(f"an observation of shape {shape} is not an image: leave it out of `pictures`")
        arrays = (other.array if isinstance(other, CompressedTensor) else other for other in beside)
        alike = (other for other in arrays if isinstance(other, CompressedArray) and other.dtype == dtype)
        share = next((other for other in alike if other.shape[-len(shape) :] == shape), None)
        axes = share.frame_axes if share is not None else find_frame_axes((1, *shape), None)
        return CompressedArray((*rows, *shape), dtype, share=share, frame_axes=axes, codec=self.codec)


def options(pictures: str | Iterable[str | Key] | None, codec: str) -> Options:
    codec = check_compression(codec)
    if pictures is None:
        return Options(None, codec)
    names = [pictures] if isinstance(pictures, str) else pictures
    return Options(tuple((name,) if isinstance(name, str) else tuple(name) for name in names), codec)


def copy_rows(source: Any, target: Any, start: int = 0) -> None:
    """`target[:] = source[start:]`, a piece at a time, so that a compressed or stored array is never there whole."""
    for done in range(0, len(target), _ROWS_AT_ONCE):
        stop = min(done + _ROWS_AT_ONCE, len(target))
        target[done:stop] = source[start + done : start + stop]


def cannot_serve(host: str, reason: str) -> str:
    found = getattr(sys.modules.get(host), "__version__", None)
    problem = f"cannot serve {host} {found}" if found else f"needs {host}"
    return f"this adapter {problem} ({reason}); it was tested with {host} {_TESTED[host]}"


def require(module: str, *names: str) -> None:
    """Make sure that the host library's module has these names, such as "Storage.get", on which the adapter relies."""
    try:
        for name in names:
            found: Any = importlib.import_module(module)
            for part in name.split("."):
                found = getattr(found, part)
    except (ImportError, AttributeError) as error:
        raise ImportError(cannot_serve(module.partition(".")[0], one_line(error))) from None
