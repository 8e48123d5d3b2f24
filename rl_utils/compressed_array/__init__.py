"""An array of pictures that replaces `np.zeros(...)` in a replay buffer, and takes a fraction of its memory.

    observations = CompressedArray((1_000_000, n_envs, 4, 84, 84), np.uint8)
    next_observations = CompressedArray(observations.shape, np.uint8, share=observations)

You may copy this folder alone into another project, under any name. It needs NumPy and numba; torch for tensors; and
zstandard, lz4 and isal for clips. To use it, read only `_array.py` or `_tensor.py`. From the top down:

    _tensor, _posing              The array as a torch tensor, and for libraries that insist on an ndarray.
    _array, _indexing, _pixels    The array holds one id for each *frame*, which is one colour plane of a picture,
                                  and gives those ids NumPy's indexing.
    _family, _saving              The arrays that share a pool. It keeps them right through threads and interrupts.
    _recent                       What a write has in common with the last ones keeps its ids.
    A *pool* turns the other frames into ids, and back:
      _pool, _choice              with whichever of these two suits each frame,
        _tiles                        for pictures made of repeated parts, such as Atari's,
        _residuals                    for rendered scenes and cameras;
      _floats                     with the same two, after numbering the distinct values;
      _clips, spans, codecs       or as changes from frame to frame, through a byte codec.
    _sending                      How decoded frames, and any other arrays, reach a torch device.
    _table, _memory, compiling    What the compiled kernels are built on.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._array import CompressedArray, read_together
from ._family import Family as _Family
from ._indexing import find_frame_axes
from ._pool import POOL_CODECS, codec_name
from ._sending import distinct, send, send_stacks
from ._threads import for_each, get_num_threads, set_num_threads
from ._tiles import TilePool

if TYPE_CHECKING:
    from ._posing import PosingArray
    from ._saving import load_together, save_together
    from ._tensor import CompressedTensor

__all__ = ["CompressedArray", "CompressedTensor", "get_num_threads", "read_together", "set_num_threads"]

# Pickles know these classes by their names here, so that the files behind them are free to change.
CompressedArray.__module__ = _Family.__module__ = __name__
_Family.__name__ = _Family.__qualname__ = "_Family"

_IMPORTED_WHEN_USED = {
    "._posing": ("PosingArray",),
    "._saving": ("load_together", "save_together"),
    "._tensor": ("CompressedTensor", "load_tensor"),
    "._tensor_storage": ("load_storages", "pick_storage"),
}


def __getattr__(name: str) -> Any:
    for module, names in _IMPORTED_WHEN_USED.items():
        if name in names:
            return getattr(importlib.import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
