"""Copying arrays to a torch device, without making the CPU wait for the work that the device has queued."""

import functools
import math
from typing import Any

import numpy as np

PINNED_FOR = {"cuda"}  # Only a copy from pinned memory lets the CPU go on at once.
_ALIGNMENT = 256  # bytes; GPU kernels read fastest from such addresses


@functools.cache
def is_cpu(device: Any) -> bool:
    import torch

    return torch.device(device).type == "cpu"


def send(device: Any, *arrays: np.ndarray) -> list[Any]:
    """The arrays as tensors on the device, all in one copy. On the CPU they are not copied."""
    import torch

    tensors = list(map(torch.from_numpy, arrays))
    if is_cpu(device) or not tensors:
        return tensors
    kind, places, size = torch.device(device).type, [], 0
    for tensor in tensors:
        places.append(slice(size, size + tensor.nbytes))
        size += math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT

    def parts(block: Any) -> list[Any]:
        return [block[place].view(like.dtype).view(like.shape) for place, like in zip(places, tensors, strict=True)]

    # Torch's allocator of pinned memory gives the same block again each time, but never while a copy still reads it.
    block = torch.empty(size, dtype=torch.uint8, pin_memory=kind in PINNED_FOR)
    for part, tensor in zip(parts(block), tensors, strict=True):
        part.copy_(tensor)
    # MPS would go on reading the block after it has been freed.
    return parts(block.to(device, non_blocking=kind != "mps"))


def distinct(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each id once, in the order of first appearance, so that an image's channels stay together.

    The second result has, for each id that was given, its position in that list.
    """
    values, firsts, places = np.unique(ids.ravel(), return_index=True, return_inverse=True)
    order = firsts.argsort()
    return values[order], order.argsort()[places].astype(np.int32)


def send_stacks(device: Any, frames: np.ndarray, places: np.ndarray) -> Any:
    """`frames[places]` as a tensor. Each frame crosses once, and the device copies it into its stacks."""
    import torch

    as_bytes = np.ascontiguousarray(frames).reshape(len(frames), math.prod(frames.shape[1:])).view(np.uint8)
    sent, indices = send(device, as_bytes, places.ravel())  # Devices cannot index every dtype, such as uint16.
    stacks = sent.index_select(0, indices).view(torch.from_numpy(frames[:0]).dtype)
    return stacks.view(*places.shape, *frames.shape[1:])
