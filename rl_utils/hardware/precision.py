"""Mixed precision: the costly layers compute in bfloat16, while weights and results stay float32."""

import torch
from torch import nn


class _InBfloat16(nn.Sequential):
    """In eval mode it computes in float32, so that an evaluation scores what the saved model would."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        layers = list(self)
        # A final linear layer gives Q-values or logits, whose differences bfloat16's three digits would round away.
        last = layers.pop() if isinstance(layers[-1], nn.Linear) else None
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.training, cache_enabled=False):
            for layer in layers:
                x = layer(x)
        return x.float() if last is None else last(x.float())


def use_bfloat16(network: nn.Module) -> bool:
    """Change each `nn.Sequential` in it that has a convolution, in place. Returns whether there is one."""
    sequences = [part for part in network.modules() if isinstance(part, nn.Sequential)]
    with_convolutions = [part for part in sequences if any(isinstance(layer, nn.Conv2d) for layer in part)]
    for part in with_convolutions:
        part.__class__ = _InBfloat16  # Its weights keep their names, and a copy of it keeps the class.
    return bool(with_convolutions)
