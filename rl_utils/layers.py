"""Stacks of layers that give the results of torch's own, up to rounding, and take less time on a CPU."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from rl_utils.compressed_array.compiling import threaded_kernel

__all__ = ["MLP", "PatchEncoder"]

PATCH = 5  # pixels along a patch, and patches along a block. As a constant it lets the compiler unroll the loops.


@threaded_kernel
def _cut_patches(frames: np.ndarray, out: np.ndarray) -> None:
    """Copy contiguous (batch, channels, height, width) into the flat `out`, block by block and patch by patch.

    Pixels beyond the last whole block are left out. Within a patch the order is channel, line, pixel.
    """
    batch, channels, height, width = frames.shape
    pixels, block = frames.reshape(-1), PATCH * PATCH
    written = 0
    for image in range(batch):
        for block_top in range(0, height - block + 1, block):
            for block_left in range(0, width - block + 1, block):
                for top in range(block_top, block_top + block, PATCH):
                    for left in range(block_left, block_left + block, PATCH):
                        for plane in range(image * channels, (image + 1) * channels):
                            for line in range(PATCH):
                                start = (plane * height + top + line) * width + left
                                for i in range(PATCH):  # Unsigned indices spare numba its test for negative ones.
                                    out[np.uint64(written + i)] = pixels[np.uint64(start + i)]
                                written += PATCH


class PatchEncoder(nn.Sequential):
    """A 5x5 convolution with stride 5, a ReLU, another such convolution, and then any layers.

    It is a plain `nn.Sequential`, for which `hardware.encode_pixels` may take the shorter way of `from_uint8`.
    """

    def __init__(self, *layers: Any) -> None:
        super().__init__(*layers)
        if len(layers) > 1 and not self.has_shortcut:  # Slicing a Sequential passes it one dict.
            raise ValueError(
                "a PatchEncoder starts with Conv2d(5, stride=5), ReLU and Conv2d(5, stride=5): use nn.Sequential"
            )

    @property
    def has_shortcut(self) -> bool:
        """It has none once it has been edited or cast, or while a hook waits for one of those layers to be called."""
        if [type(layer) for layer in self][:3] != [nn.Conv2d, nn.ReLU, nn.Conv2d]:
            return False
        first: Any
        second: Any
        first, relu, second, *_ = self
        settings = {(c.kernel_size, c.stride, c.padding, c.dilation, c.groups, c.bias is None) for c in (first, second)}
        is_plain = settings == {((PATCH, PATCH), (PATCH, PATCH), (0, 0), (1, 1), 1, False)}
        return (
            is_plain and first.weight.dtype == torch.float32 and not any(map(_has_hooks, (self, first, relu, second)))
        )

    def from_uint8(self, frames: torch.Tensor) -> torch.Tensor:
        """`self(frames / 255)` on a CPU. The pixels are put in an order that makes each convolution one product."""
        first: Any
        second: Any
        first, _, second, *others = self
        batch, channels, height, width = frames.shape
        rows, columns = height // PATCH**2, width // PATCH**2
        patches = torch.empty(batch * rows * columns * PATCH**2, channels * PATCH**2, dtype=torch.float32)
        _cut_patches(frames.contiguous().numpy(), patches.numpy().reshape(-1))
        # Scaling the weights gives the same product as scaling the pixels, and there are far fewer of them.
        kernels = (first.weight / 255).flatten(1).t().contiguous()
        hidden = (patches @ kernels).add_(first.bias).relu_()
        # The patches of a block follow one another, so their outputs are the second layer's patch as they lie.
        blocks = hidden.view(batch, rows, columns, PATCH**2 * first.out_channels)
        x = F.linear(blocks, second.weight.permute(0, 2, 3, 1).flatten(1), second.bias).permute(0, 3, 1, 2)
        for layer in others:
            x = layer(x)
        return x


class MLP(nn.Sequential):
    """A plain `nn.Sequential` of `Linear` and `Tanh` layers, which a CPU computes in NumPy under `inference_mode`.

    For the few rows of one env step, calling torch costs several times as much as the arithmetic does.
    """

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling() or not (torch.is_inference_mode_enabled() and x.is_cpu):
            return super().forward(x)
        rows = x.numpy()
        for layer in self:
            kind, weights = type(layer), layer._parameters
            if _has_hooks(layer):
                return super().forward(x)
            if kind is nn.Tanh:
                rows = np.tanh(rows)
            elif kind is nn.Linear and weights["weight"] is not None and weights["bias"] is not None:
                rows = rows @ weights["weight"].numpy().T + weights["bias"].numpy()
            else:  # The stack has been edited.
                return super().forward(x)
        return torch.from_numpy(rows)


def _has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_pre_hooks or layer._forward_hooks or layer._backward_pre_hooks or layer._backward_hooks)


# Whole modules that release 0.2 pickled name these classes.
_Linear, _Conv2d, PatchConv2d = nn.Linear, nn.Conv2d, nn.Conv2d
