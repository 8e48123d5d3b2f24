"""Data-efficient Rainbow's two convolutions as matrix products on a CPU, computed straight from uint8 frames."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from rl_utils._kernels.pixels import PATCH, cut_patches
from rl_utils.layers import PatchConv2d


def fits(network: nn.Sequential) -> bool:
    """Are the first layers those of data-efficient Rainbow, and is no hook waiting for one of them to be called?"""
    first_three: list[Any] = list(network)[:3]
    if [type(layer) for layer in first_three] != [PatchConv2d, nn.ReLU, PatchConv2d]:
        return False
    if any(_has_hooks(layer) for layer in (network, *first_three)):
        return False
    first, _, second = first_three
    return first.weight.dtype == torch.float32 and first.kernel_size == second.kernel_size == (PATCH, PATCH)


def _has_hooks(layer: nn.Module) -> bool:
    return any((layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks))


def encode(network: nn.Sequential, frames: torch.Tensor) -> torch.Tensor:
    """`network(frames / 255)`. The pixels are put in an order that makes each convolution a product with no copy."""
    first: Any
    second: Any
    first, _, second, *others = network
    batch, channels, height, width = frames.shape
    rows, columns = height // PATCH**2, width // PATCH**2
    patches = torch.empty(batch * rows * columns * PATCH**2, channels * PATCH**2, dtype=torch.float32)
    cut_patches(frames.contiguous().numpy(), patches.numpy().reshape(-1))
    # Scaling the weights gives the same product as scaling the pixels, and there are far fewer of them.
    kernels = (first.weight / 255).flatten(1).t().contiguous()
    hidden = (patches @ kernels).add_(first.bias).relu_()
    # The patches of a block follow one another, so their outputs are the second layer's patch as they lie.
    blocks = hidden.view(batch, rows, columns, PATCH**2 * first.out_channels)
    x = F.linear(blocks, second.weight.permute(0, 2, 3, 1).flatten(1), second.bias).permute(0, 3, 1, 2)
    for layer in others:
        x = layer(x)
    return x
