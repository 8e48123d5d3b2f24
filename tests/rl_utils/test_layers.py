"""The quicker forms of torch's layers and clipping, against torch's own."""

import copy

import pytest
import torch
from torch import nn

from rl_utils.hardware import clip_grad_norm_, fastest_layout


def networks():
    torch.manual_seed(0)
    convolutions = nn.Conv2d(3, 5, (4, 3), (3, 2)), nn.Conv2d(5, 6, 3, padding=1), nn.Conv2d(6, 32, 2, bias=False)
    plain = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(32 * 5 * 7, 1000), nn.ReLU(True), nn.Linear(1000, 2))
    return plain, fastest_layout(copy.deepcopy(plain), "cpu")


@pytest.mark.parametrize("batch", [1, 9, 65])
def test_outputs_gradients_and_names_are_torchs(batch):
    (plain, quick), x = networks(), torch.randn(batch, 3, 20, 23)[..., 2:20]
    assert [type(a) is type(b) for a, b in zip(plain, quick, strict=True)].count(False) == 3
    with torch.no_grad():
        torch.testing.assert_close(quick(x), plain(x))
    for network in (plain, quick):
        network(x).square().mean().backward()
    torch.testing.assert_close(*({name: p.grad for name, p in net.named_parameters()} for net in (plain, quick)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_exported_network_takes_any_batch():
    (plain, quick), x = networks(), torch.randn(9, 3, 20, 18)
    with torch.no_grad():
        for exported in (torch.jit.trace(quick, x[:1]), torch.jit.script(quick)):
            torch.testing.assert_close(exported(x), plain(x))


@pytest.mark.parametrize(("gradient", "max_norm"), [(1, 0.5), (1, 1e3), (1, float("inf")), (float("nan"), 1)])
def test_clipping_is_torchs(gradient, max_norm):
    results = []
    for clip in (clip_grad_norm_, nn.utils.clip_grad_norm_):
        torch.manual_seed(0)
        weights = [torch.zeros(3, 4, 2, 2).to(memory_format=torch.channels_last), torch.zeros(2), torch.zeros(1)]
        weights[0].grad, weights[1].grad = torch.randn_like(weights[0]), torch.tensor([3.0, gradient])
        clip(weights, max_norm)
        results.append([weight.grad for weight in weights])
    torch.testing.assert_close(*results, equal_nan=True)
