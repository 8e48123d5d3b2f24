"""Layers that give the results of torch's own, up to rounding, and take less time on a CPU."""

import torch
import torch.nn.functional as F
from torch import nn

__all__ = ["PatchConv2d", "use_quicker_layers"]

_LARGE_WEIGHT, _SMALL_BATCH = 2**20, 64


def use_quicker_layers(network: nn.Module) -> None:
    """Give a network's plain layers the `forward` of the two classes below. Their weights and names stay."""
    for layer in network.modules():
        if type(layer) is nn.Linear and layer.bias is not None and layer.weight.numel() >= _LARGE_WEIGHT:
            layer.__class__ = _Linear
        if type(layer) is nn.Conv2d and (layer.padding, layer.dilation, layer.groups) == ((0, 0), (1, 1), 1):
            layer.__class__ = _Conv2d


def _runs_eagerly_on_cpu(x: torch.Tensor) -> bool:
    """A tracer must see the plain layer, since what it records has to serve every batch size."""
    return x.is_cpu and not (torch.compiler.is_compiling() or torch.jit.is_tracing())


class _Linear(nn.Linear):
    """For a small batch and large weights, MKL computes W x^T twice as fast as torch's usual x W^T."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a test that stands alone.)
            if _runs_eagerly_on_cpu(x) and x.dim() == 2 and 8 < len(x) <= _SMALL_BATCH:
                return torch.addmm(self.bias.unsqueeze(1), self.weight, x.t()).t()
        return F.linear(x, self.weight, self.bias)


class _Conv2d(nn.Conv2d):
    """oneDNN rearranges the weights at each call. For one picture, as in acting, a plain matrix product is quicker."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if _runs_eagerly_on_cpu(x) and x.dim() == 4 and len(x) == 1 and not torch.is_grad_enabled():
                return _convolve_one(self, x)
        return self._conv_forward(x, self.weight, self.bias)


def _convolve_one(layer: nn.Conv2d, x: torch.Tensor) -> torch.Tensor:
    (kernel_rows, kernel_columns), (row_step, column_step) = layer.kernel_size, layer.stride
    pixels = x.permute(0, 2, 3, 1).contiguous()
    _, height, width, channels = pixels.shape
    rows, columns = (height - kernel_rows) // row_step + 1, (width - kernel_columns) // column_step + 1
    # This is a view of all the overlapping patches. Channels-last, each line of a patch is one stretch of memory.
    line = width * channels
    shape = rows, columns, kernel_rows, kernel_columns * channels
    patches = pixels.as_strided(shape, (row_step * line, column_step * channels, line, 1))
    kernels = layer.weight.permute(0, 2, 3, 1).flatten(1)
    return F.linear(patches.reshape(1, rows, columns, -1), kernels, layer.bias).permute(0, 3, 1, 2)


class PatchConv2d(nn.Conv2d):
    """`nn.Conv2d` with a stride equal to its kernel size. Its patches do not overlap, so it is one matrix product."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride=kernel_size)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not x.is_cpu:
            return super().forward(x)
        batch, channels, height, width = x.shape
        size = self.kernel_size[0]
        rows, columns = height // size, width // size
        pixels = x.permute(0, 2, 3, 1)[:, : rows * size, : columns * size]
        patches = pixels.reshape(batch, rows, size, columns, size * channels).transpose(2, 3).flatten(3)
        kernels = self.weight.permute(0, 2, 3, 1).flatten(1)  # (out_channels, size * size * channels)
        return F.linear(patches, kernels, self.bias).permute(0, 3, 1, 2)
