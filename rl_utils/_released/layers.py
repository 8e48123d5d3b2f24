"""Names that released scripts use for tricks which gained less than 3% of a run. Each is plain torch now."""

from collections.abc import Iterable

import torch
from torch import nn


def use_quicker_layers(network: nn.Module) -> None:
    """This leaves the network as it is: torch's own tools trip over layers whose class has been changed."""


def clip_grad_norm_(parameters: Iterable[torch.Tensor], max_norm: float) -> None:
    nn.utils.clip_grad_norm_(parameters, max_norm)


class PatchConv2d(nn.Conv2d):
    """`nn.Conv2d` with a stride equal to its kernel size."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride=kernel_size)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """The released name of the argument is `x`, where torch's is `input`."""
        return super().forward(x)
