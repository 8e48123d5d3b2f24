"""Layers that give the results of torch's own, up to rounding, and take less time on a CPU."""

import torch
import torch.nn.functional as F
from torch import nn

__all__ = ["PatchConv2d"]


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
