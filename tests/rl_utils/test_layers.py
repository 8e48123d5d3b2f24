"""The quicker forms of torch's layers against torch's own, and the scripts' networks under torch's tools."""

import gymnasium as gym
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import dqn, spaces
from torch import nn

from rl_utils.hardware import encode_pixels, fastest_layout, scale_pixels
from rl_utils.layers import MLP, PatchEncoder


def q_network():
    torch.manual_seed(0)
    return dqn.QNetwork(spaces(gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(3)))


@pytest.mark.filterwarnings("ignore")
def test_an_exported_network_takes_any_batch():
    network, frames = fastest_layout(q_network(), "cpu"), torch.randint(256, (9, 4, 84, 84), dtype=torch.uint8)
    with torch.no_grad():
        for exported in (torch.jit.trace(network, frames[:1]), torch.fx.symbolic_trace(network)):
            torch.testing.assert_close(exported(frames), q_network().network(frames / 255))


def patch_network(channels, size=5, activation=nn.ReLU):
    torch.manual_seed(0)
    layers = nn.Conv2d(channels, 3, size, size), activation(), nn.Conv2d(3, 2, size, size), nn.Flatten(), nn.Tanh()
    kind = PatchEncoder if (size, activation) == (5, nn.ReLU) else nn.Sequential
    return fastest_layout(kind(*layers), "cpu")


def test_a_patch_encoder_refuses_other_layers():
    assert patch_network(4).has_shortcut and not patch_network(4)[1:].has_shortcut
    with pytest.raises(ValueError, match=r"use nn\.Sequential"):
        PatchEncoder(*patch_network(4, size=4))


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


@pytest.mark.parametrize("channels", [1, 4])
def test_scale_pixels_is_a_division(channels):
    frames = torch.randint(0, 256, (3, channels, 37, 41), dtype=torch.uint8)
    for view in (frames, frames[::2, :, 1:]):
        assert scale_pixels(view).equal(view.float() / 255)


@pytest.mark.parametrize("activation", [torch.nn.Tanh, torch.nn.ReLU])
def test_an_mlp_acts_as_it_trains_and_follows_its_weights(activation):
    network, x = MLP(torch.nn.Linear(3, 5), activation(), torch.nn.Linear(5, 2)), torch.randn(4, 3)
    for _ in range(2):
        network[0].weight.data = torch.randn(5, 3)
        expected = torch.nn.Sequential(*network)(x)
        with torch.inference_mode():
            torch.testing.assert_close(network(x), expected)
