"""The quicker forms of torch's layers and clipping, against torch's own."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rl_utils.hardware import clip_grad_norm_, encode_pixels, fastest_layout
from rl_utils.layers import PatchConv2d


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


def patch_network(channels, size=5, activation=nn.ReLU):
    torch.manual_seed(0)
    layers = PatchConv2d(channels, 3, size), activation(), PatchConv2d(3, 2, size), nn.Flatten(), nn.Tanh()
    return fastest_layout(nn.Sequential(*layers), "cpu")


@pytest.mark.parametrize("shape", [(1, 4, 84, 84), (3, 1, 25, 99), (2, 3, 77, 50)])
@pytest.mark.parametrize(("size", "activation"), [(5, nn.ReLU), (4, nn.ReLU), (5, nn.ELU)])
def test_encoded_pixels_are_those_of_plain_convolutions(shape, size, activation):
    network = patch_network(shape[1], size, activation)
    frames = torch.randint(256, shape[::-1], dtype=torch.uint8).permute(3, 2, 1, 0)  # These are not contiguous.
    hidden = activation()(F.conv2d(frames / 255, network[0].weight, network[0].bias, size))
    plain = F.conv2d(hidden, network[2].weight, network[2].bias, size).flatten(1).tanh()
    quick = encode_pixels(network, frames)
    torch.testing.assert_close(quick, plain)
    weights = list(network.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), weights) for x in (quick, plain)))


def test_encoding_pixels_calls_a_layers_hook():
    network, shapes = patch_network(4), []
    network[1].register_forward_hook(lambda _, inputs, output: shapes.append(output.shape))
    encode_pixels(network, torch.zeros(2, 4, 50, 25, dtype=torch.uint8))
    assert shapes == [(2, 3, 10, 5)]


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
