"""An array of pictures that replaces `np.zeros(...)` in a replay buffer, and takes a fraction of its memory.

    observations = CompressedArray((1_000_000, n_envs, 4, 84, 84), np.uint8)
    next_observations = CompressedArray(observations.shape, np.uint8, share=observations)

You may copy this folder alone into another project, under any name. It needs NumPy and numba, and torch only for
`tensor()` and `CompressedTensor`. To use it, read only `_array.py` or `_tensor.py`. From the top down:

    _tensor, _posing              The array as a torch tensor, and for libraries that insist on an ndarray.
    _array, _indexing, _pixels    The array holds one id for each *frame*, which is one colour plane of a picture,
                                  and gives those ids NumPy's indexing.
    _family                       The arrays that share a pool. It keeps them right through threads and interrupts.
    _floats                       Pictures of floats become pictures of small numbers first.
    _pool, _choice                A *pool* turns frames into ids and back, with whichever of these two suits each:
        _tiles                        for pictures made of repeated parts, such as Atari's;
        _residuals                    for rendered scenes and cameras.
    _table, _memory, _compiling   What the compiled kernels of both are built on.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._array import CompressedArray
from ._family import Family as _Family
from ._posing import PosingArray
from ._threads import get_num_threads, set_num_threads
from ._tiles import TilePool

if TYPE_CHECKING:
    from ._tensor import CompressedTensor

__all__ = ["CompressedArray", "CompressedTensor", "PosingArray", "TilePool", "get_num_threads", "set_num_threads"]

# Pickles know these classes by their names here, so that the files behind them are free to change.
CompressedArray.__module__ = PosingArray.__module__ = _Family.__module__ = __name__
_Family.__name__ = _Family.__qualname__ = "_Family"

_NEED_TORCH = {
    "CompressedTensor": "._tensor",
    "load_tensor": "._tensor",
    "load_storages": "._tensor_storage",
    "pick_storage": "._tensor_storage",
}


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_NEED_TORCH[name], __name__), name)
