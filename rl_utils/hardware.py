"""Moving arrays to and from the device, and getting the most from it."""

from typing import Any

import numpy as np
import torch

from rl_utils._kernels.pixels import interleave_four

__all__ = ["scale_pixels", "to_device", "to_numpy"]


def to_device(array: np.ndarray, device: torch.device | str) -> torch.Tensor:
    """An array as a tensor on the device. float64 becomes float32 first, since MPS has none."""
    if array.dtype == np.float64:
        array = array.astype(np.float32)
    tensor = torch.from_numpy(array)
    kind = (device if isinstance(device, torch.device) else torch.device(device)).type
    if kind == "cpu":
        return tensor
    if kind == "cuda":  # only a copy from pinned memory leaves the host free to go on
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_numpy(values: Any) -> np.ndarray:
    """A tensor on any device, or anything else array-like, as an array."""
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)


def scale_pixels(frames: torch.Tensor) -> torch.Tensor:
    """`frames / 255` for (batch, channels, height, width), laid out channels-last, where convolutions run fastest."""
    batch, channels, height, width = frames.shape
    exporting = torch.jit.is_tracing() or torch.compiler.is_compiling()  # neither can see into numba
    if exporting or not (frames.is_cpu and frames.dtype == torch.uint8 and channels == 4):
        return frames.to(torch.float32, memory_format=torch.channels_last) / 255
    # On the CPU, torch's change of layout costs a tenth of a DQN update. One vectorised pass gives the same bits.
    out = torch.empty(batch, height, width, 4)
    planes = frames.contiguous().numpy().reshape(batch, 4, height * width)
    interleave_four(planes, out.numpy().reshape(batch, height * width * 4))
    return out.permute(0, 3, 1, 2)
