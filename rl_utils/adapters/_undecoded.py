"""A tensor of pictures that is decoded only when something is done with it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from rl_utils.errors import UserError


class Undecoded(torch.Tensor):
    """It has a shape, a dtype and a device. Any operation on it gives a plain tensor, and a write to it is refused."""

    decoded: Callable[[], torch.Tensor]

    def __new__(cls, decode: Callable[[], torch.Tensor], shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
        tensor = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor.decoded = functools.cache(decode)
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        if function._schema.is_mutable and isinstance(arguments[0], cls):
            raise UserError(_READ_ONLY)
        arguments, keywords = pytree.tree_map_only(cls, lambda tensor: tensor.decoded(), (arguments, keywords or {}))
        return function(*arguments, **keywords)

    # These do not go through torch's dispatcher.

    def __setitem__(self, index: Any, value: Any) -> None:
        raise UserError(_READ_ONLY)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.decoded()[index]

    def numpy(self, *, force: bool = False) -> Any:
        return self.decoded().numpy(force=force)

    def tolist(self) -> Any:
        return self.decoded().tolist()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Undecoded(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.decoded().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.decoded().clone()


_READ_ONLY = "a write to these decoded pictures would be lost: assign whole items, as in buffer[index] = data"
