"""Moving arrays to and from the device, and getting the most from it."""

import math
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from rl_utils.compressed_array import send
from rl_utils.compressed_array.compiling import threaded_kernel

__all__ = [
    "encode_pixels",
    "fastest_layout",
    "scale_camera",
    "scale_pixels",
    "to_device",
    "to_device_together",
    "to_numpy",
]

_CPU = torch.device("cpu")
_Network = TypeVar("_Network", bound=nn.Module)


def _narrowed(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype.type is np.float64 else array


def to_device(array: np.ndarray | torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """An array as a tensor on the device, sent without a wait. float64 becomes float32, since MPS has none."""
    if isinstance(array, torch.Tensor):
        return array.to(device)
    return torch.from_numpy(_narrowed(array)) if device == _CPU else send(device, _narrowed(array))[0]


def to_device_together(device: torch.device, /, **arrays: Any) -> dict[str, Any]:
    """`to_device` for each named array, in a single copy. A tensor that is on the device already passes through."""
    if device == _CPU:  # Every batch comes this way, so it is kept short.
        return {name: torch.from_numpy(_narrowed(x)) if isinstance(x, np.ndarray) else x for name, x in arrays.items()}
    on_cpu = {name: _narrowed(array) for name, array in arrays.items() if isinstance(array, np.ndarray)}
    return arrays | dict(zip(on_cpu, send(device, *on_cpu.values()), strict=True))


def to_numpy(values: Any) -> np.ndarray:
    """A tensor on any device, or anything else array-like, as an array."""
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    return values.numpy(force=values.requires_grad or not values.is_cpu)  # Forcing makes four more calls into torch.


def _layout(device: torch.device) -> torch.memory_format:
    """Convolutions run fastest channels-last. Before macOS 15, MPS computes wrong gradients in that layout."""
    if device.type == "mps" and not torch.backends.mps.is_macos_or_newer(15, 0):
        return torch.contiguous_format
    return torch.channels_last


def fastest_layout(network: _Network, device: torch.device | str) -> _Network:
    """Move a network to the device, in the memory layout that is fastest there."""
    return network.to(memory_format=_layout(torch.device(device))).to(device)  # type: ignore[call-overload, unused-ignore]


def _numba_can_read(frames: torch.Tensor) -> bool:
    exporting = torch.jit.is_tracing() or torch.compiler.is_compiling()  # Neither can see into numba.
    return not exporting and isinstance(frames, torch.Tensor) and frames.is_cpu and frames.dtype == torch.uint8


@threaded_kernel
def _interleave_four(planes: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(planes)):
        first, second, third, fourth = planes[row, 0], planes[row, 1], planes[row, 2], planes[row, 3]
        pixels = out[row]
        for i in range(len(first)):
            pixels[4 * i] = np.float32(first[i]) / np.float32(255)
            pixels[4 * i + 1] = np.float32(second[i]) / np.float32(255)
            pixels[4 * i + 2] = np.float32(third[i]) / np.float32(255)
            pixels[4 * i + 3] = np.float32(fourth[i]) / np.float32(255)


def scale_pixels(frames: torch.Tensor, pixel_range: tuple[float, float] = (0, 255)) -> torch.Tensor:
    """(batch, channels, height, width) as floats from 0 to 1, laid out as convolutions on their device prefer.

    `pixel_range` has the values of black and of white. An image without a finite range, such as depth, keeps its
    values. A pixel that is not finite has no reading, and becomes 0.
    """
    if not isinstance(frames, torch.Tensor):  # torch.fx is tracing.
        return frames / 255
    if _numba_can_read(frames) and frames.shape[1] == 4 and tuple(pixel_range) == (0, 255):
        # Atari's stacks. With torch's change of layout, DQN trains 5% more slowly on a CPU. The bits are the same.
        batch, _, rows, columns = frames.shape
        out = torch.empty(batch, rows, columns, 4, dtype=torch.float32)
        planes = frames.contiguous().numpy().reshape(batch, 4, rows * columns)
        _interleave_four(planes, out.numpy().reshape(batch, rows * columns * 4))
        return out.permute(0, 3, 1, 2)
    layout = _layout(frames.device)  # Bytes are rearranged more quickly than floats, so that comes first.
    floats = frames.contiguous(memory_format=layout).to(torch.float32, copy=True, memory_format=layout)
    black, white = pixel_range
    if 0 < white - black < math.inf:
        floats = (floats.sub_(black) if black else floats).div_(white - black)
    return floats.nan_to_num_(0, 0, 0) if frames.is_floating_point() else floats


def scale_camera(pictures: list[torch.Tensor]) -> torch.Tensor:
    """Join one camera's (batch, channels, height, width) as floats, laid out as convolutions on their device prefer.

    uint8 goes from -0.5 to 0.5. Floats keep their values, with 0 for no reading. Other integers are millimetres, and
    become metres.
    """
    floats = []
    for image in pictures:
        if image.dtype == torch.uint8:
            floats.append(scale_pixels(image).sub_(0.5))
        else:
            floats.append(image.nan_to_num(0, 0, 0) if image.is_floating_point() else image / 1000)
    joined = torch.cat(floats, dim=1) if len(floats) > 1 else floats[0]
    return joined.contiguous(memory_format=_layout(joined.device))


def encode_pixels(
    network: nn.Sequential, frames: torch.Tensor, pixel_range: tuple[float, float] = (0, 255)
) -> torch.Tensor:
    """`network(scale_pixels(frames, pixel_range))`, up to rounding. On a CPU, a `PatchEncoder` takes a shorter way."""
    if pixel_range == (0, 255) and _numba_can_read(frames) and getattr(network, "has_shortcut", False):
        return network.from_uint8(frames)  # type: ignore[operator]
    return network(scale_pixels(frames, pixel_range))
