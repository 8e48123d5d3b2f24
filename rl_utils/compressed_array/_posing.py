"""A CompressedArray for libraries that take nothing but an ndarray."""

from typing import Any

import numpy as np

from ._array import CompressedArray

_DECODED = {
    "all",
    "any",
    "argmax",
    "argmin",
    "clip",
    "flatten",
    "max",
    "mean",
    "min",
    "std",
    "sum",
    "tobytes",
    "tolist",
    "var",
}


class PosingArray(CompressedArray, np.lib.mixins.NDArrayOperatorsMixin):
    """`isinstance(x, np.ndarray)` is true of it, and it has the arithmetic of one.

    It is no subclass of ndarray, whose own memory NumPy's C code would read without asking us. That code sees what
    it really is, and gets the decoded images from `__array__`, or raises.
    """

    @classmethod
    def of(cls, array: CompressedArray) -> Any:
        """A view of the whole array."""
        return array._as(cls)

    @staticmethod
    def bare(array: CompressedArray) -> CompressedArray:
        """The reverse of `of`."""
        return array._as(CompressedArray)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    def __getattr__(self, name: str) -> Any:
        if name not in _DECODED:
            raise AttributeError(f"a CompressedArray has no {name}: read rows first, as in a[rows].{name}")
        return getattr(self.__array__(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self).of, (self.bare(self),)
