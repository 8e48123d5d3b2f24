"""The fake device must itself refuse and count, or the tests that rest on it show nothing."""

import copy

import fake_device
import numpy as np
import pytest
import torch
from helpers import python


@fake_device.isolated
def test_it_refuses_what_a_real_device_would():
    there, lstm = torch.ones(3, device="fake"), torch.nn.LSTM(3, 2, batch_first=True).to("fake")
    state = torch.zeros(1, 2, 4, device="fake")[..., :2]
    for message, attempt in [
        ("same device", lambda: there + torch.ones(3)),
        ("same device", lambda: torch.ones(3)[there.long()]),
        ("same device", lambda: torch.zeros(()).add_(there.sum())),
        ("float64", lambda: torch.as_tensor(np.ones(3), device="fake")),
        ("numpy", lambda: np.asarray(there)),
        ("contiguous", lambda: lstm(there.expand(2, 1, 3), (state, state))),
        ("training mode", lambda: lstm.eval()(there.expand(2, 1, 3))),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=message):
            attempt()
    assert (there * torch.tensor(2.0)).tolist() == [2, 2, 2]


@fake_device.isolated
def test_it_learns_as_the_cpu_does_and_checks_adams_layout():
    networks = [torch.nn.Conv2d(2, 2, 3)]
    networks.append(copy.deepcopy(copy.deepcopy(networks[0]).to("fake")))
    for network in networks:
        network.to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(network.parameters(), fused=True)
        network(torch.ones(1, 2, 4, 4, device=network.weight.device)).square().sum().backward()
        optimizer.step()
    assert networks[0].weight.equal(networks[1].weight.cpu())
    state = optimizer.state[network.weight]
    state["exp_avg"] = state["exp_avg"].contiguous()
    with pytest.raises(RuntimeError, match="layout"):
        optimizer.step()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@fake_device.isolated
def test_it_counts(mode):
    with mode(), fake_device.counting() as traffic:
        there = torch.arange(1000.0).to("fake")
        there[:10] = torch.ones(10)
        there[torch.tensor([1, 2])].sum()
        assert (traffic.bytes_sent, traffic.copies, traffic.waits) == (4000 + 40 + 16, 3, 3)  # They all block.
        assert there[20].item() == 20 and there[0] and len(there[there > 997]) == 2 and there.cpu().is_cpu
        for _ in range(5):
            torch.zeros(1000, device="fake")
    assert traffic.waits == 3 + 4 and 8000 <= traffic.peak_bytes < 8100


@fake_device.isolated
def test_it_has_a_generator_of_its_own():
    torch.manual_seed(1)
    backend, host_state = torch.get_device_module("fake"), torch.get_rng_state()
    state, first = backend.get_rng_state(), torch.rand(3, device="fake")
    assert not torch.rand(3, device="fake").equal(first) and torch.get_rng_state().equal(host_state)
    backend.set_rng_state(state)
    assert torch.rand(3, device="fake").equal(first)


def gradient(device):
    weight = torch.ones(1, device=device, requires_grad=True)
    (3 * weight).backward()
    return weight.grad.item()


def test_it_works_after_this_process_has_used_autograd():
    assert gradient("cpu") == fake_device.isolated(gradient)("fake") == 3


@pytest.mark.slow
def test_it_works_on_a_machine_with_an_accelerator():
    if not hasattr(torch.utils.backend_registration, "_DummyBackendModule"):
        pytest.skip("needs a torch whose devices can be written in Python")
    test = f"{__file__}::test_it_works_after_this_process_has_used_autograd"
    assert "1 passed" in python("-m", "pytest", test, "--dummy-accelerator", "-p", "no:cacheprovider").stdout


def test_a_failure_comes_back():
    with pytest.raises(pytest.fail.Exception, match="nowhere"):
        fake_device.isolated(gradient)("nowhere")


@fake_device.isolated
def test_a_first_capture_in_inference_mode_spoils_later_ones():
    backend = torch.get_device_module("fake")
    with torch.inference_mode(), backend.graph(backend.CUDAGraph(), None):
        pass
    with pytest.raises(RuntimeError, match="inference tensor"), backend.graph(backend.CUDAGraph(), None):
        pass
