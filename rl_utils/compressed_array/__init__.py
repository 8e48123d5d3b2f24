"""An array of images that replaces `np.zeros(...)` in a replay buffer, and takes a fraction of its memory.

    observations = CompressedArray((1_000_000, n_envs, 4, 84, 84), np.uint8)
    next_observations = CompressedArray(observations.shape, np.uint8, share=observations)

You may copy this folder alone into another project, under any name. It needs NumPy and numba. Tensors also need torch,
and byte codecs need zstandard, lz4 and isal. To use it, read only `_array.py` or `_torch/tensor.py`.

A *frame* is one channel of an image: one gray frame of a stack, or one colour. The array holds an id for each frame,
and a *pool* turns frames into ids and back. From the top down:

    _array, _indexing, _pixels    The array, which gives its ids NumPy's indexing.
    _torch/, _posing              The array as a torch tensor, and for libraries that insist on an ndarray.
    _family, _saving              The arrays that share a pool, and how they stay right through threads and interrupts.
    codecs                        The names by which a pool is chosen.
    _pool                         The usual pool, which puts each frame into one of these two:
      _tiles/                       for images made of repeated parts, such as Atari's;
      _residuals/                   for rendered scenes and cameras.
    _floats, _centred             The pool for floats, which numbers their distinct values and then uses the usual pool.
    _clips/, spans                The pool that keeps the changes from frame to frame, through a byte codec.
    _kernels/, compiling          What all the compiled kernels share.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._array import CompressedArray, read_together
from ._family import Family as _Family
from ._indexing import find_frame_axes
from ._kernels.threads import for_each, get_num_threads, set_num_threads
from ._posing import PosingArray
from ._saving import load_together, save_together
from ._torch.sending import distinct, send, send_stacks
from .codecs import POOL_CODECS, codec_name

if TYPE_CHECKING:
    from ._torch.tensor import CompressedTensor

__all__ = [
    "POOL_CODECS",
    "CompressedArray",
    "CompressedTensor",
    "PosingArray",
    "codec_name",
    "distinct",
    "find_frame_axes",
    "for_each",
    "get_num_threads",
    "load_together",
    "read_together",
    "save_together",
    "send",
    "send_stacks",
    "set_num_threads",
]

# Pickles know these classes by their names here, so that the files behind them are free to change.
CompressedArray.__module__ = PosingArray.__module__ = _Family.__module__ = __name__
_Family.__name__ = _Family.__qualname__ = "_Family"

# These need torch, so they are imported when they are used. Only pickles use the last three.
_NEED_TORCH = {
    "CompressedTensor": "._torch.tensor",
    "load_tensor": "._torch.tensor",
    "load_storages": "._torch.storage",
    "pick_storage": "._torch.storage",
}


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_NEED_TORCH[name], __name__), name)
