"""Every script on a second device: the fake one, and a real GPU where there is one."""

import json
from pathlib import Path
from unittest import mock

import fake_device
import pytest
import torch
from helpers import SCRIPTS, at_step, interrupted_at, main, refusal, scalars, scripts_with, train, weights

from rl_utils import hardware
from rl_utils.evaluation import Games
from rl_utils.hardware import machine

pytestmark = pytest.mark.slow

DEVICES = ["fake", pytest.param("cuda", marks=pytest.mark.gpu)]
# Short runs with several updates before and after the step at which they are stopped.
RUNS = {
    "dqn": ("--total-timesteps 48 --start-e 0.3 --compression tiles --learning-starts 12", 28),
    "rainbow": ("--total-timesteps 48 --hidden-size 8 --n-atoms 5 --compression tiles --learning-starts 12", 28),
    "ppo": ("--total-timesteps 48 --num-steps 4 --compression tiles", 22),
    "anyppo": ("--total-timesteps 48 --num-steps 4", 22),
    "ddpg": ("--total-timesteps 48 --env-id Hopper-v5 --policy-noise 0.2", 38),
    "il": ("--total-timesteps 4 --compression tiles", 2),
    "cql": ("--total-timesteps 18 --compression tiles", 12),
    "drqv2": ("--total-timesteps 52 --learning-starts 12 --compression tiles", 32),
    "rlpd": ("--total-timesteps 40 --learning-starts 12 --cloning-steps 6 --cloning-weight 1", 28),
    "rnnsac": ("--total-timesteps 56 --learning-starts 40 --sequence-length 4 --burn-in 2", 48),
}
NOISY = ["rainbow", "ddpg", "drqv2", "rlpd"]  # These draw noise with the device's own generator.
CAPTURED = scripts_with("cudagraphs")


def run(name, *flags, run_dir="run"):
    return train(SCRIPTS[name], *RUNS[name][0].split(), *flags, run_dir=run_dir)


@mock.patch.dict(Games.__init__.__kwdefaults__, max_steps=5)
def check_moving_between_devices(device, name):
    stop = RUNS[name][1]
    with interrupted_at(stop):
        run(name, "--device", device)
    with interrupted_at(stop + 1):
        run(name, "--device", "cpu")
    run(name, "--device", device, "--eval-episodes", 1)
    status = json.loads(Path("run/status.json").read_text())
    assert [machine["device"].split()[0] for machine in status["machines"]] == [device, "cpu", device]
    assert status["finished"] and len(scalars("run", "eval/mean_return")) == 1
    main(SCRIPTS[name], "--evaluate", "run", "--device", "cpu")
    if name not in NOISY:
        torch.testing.assert_close(weights("run"), weights(run(name, run_dir="cpu")), rtol=0, atol=3e-4)
    assert weights("run").isfinite().all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", RUNS)
def test_a_run_moves_between_devices_and_evaluates(name, device, toy_pixels):
    fake_device.run_on(device, check_moving_between_devices, name)


def check_exact_resume(device, name):
    with interrupted_at(RUNS[name][1]):
        run(name, "--device", device)
    whole = run(name, "--device", device, "--compression", "none", run_dir="whole")
    assert weights(run(name, "--device", device)).equal(weights(whole))


@pytest.mark.parametrize("name", NOISY)
def test_the_devices_own_generator_resumes(name):
    fake_device.run_on("fake", check_exact_resume, name)


@pytest.mark.parametrize(
    ("name", "flags", "steps", "waits", "copies"),
    [
        # 12 steps, 3 updates. A batch takes one copy for its frames, or their ids, and one for the other columns.
        ("dqn", "--start-e 0 --end-e 0", (24, 36), 12, 12 + 2 * 3),
        ("dqn", "--start-e 0 --end-e 0 --compression zstd-3", (24, 36), 12, 12 + 2 * 3),
        ("rainbow", "", (24, 36), 12 + 3, 12 + 2 * 3),
        # One rollout of 4 steps with no time limit in it, its last values, and 2 epochs of 2 updates.
        ("ppo", "--update-epochs 2", (24, 32), 4 + 1, 2 * 4 + 1 + 2 * 4),
        ("ppo", "--update-epochs 2 --target-kl 99", (24, 32), 4 + 1 + 2, 2 * 4 + 1 + 2 * 4),
        ("ddpg", "", (34, 40), 6, 6 + 6),
        ("drqv2", "--compression residuals", (24, 36), 12, 12 + 2 * 6),
        ("cql", "--compression zstd-3", (2, 6), 0, 2 * 4),
        ("il", "--compression zstd-3", (2, 6), 0, 2 * 4),
        # An update has two halves, each with a copy for the camera, the joints (two in the buffer) and the rest.
        ("rlpd", "--compression residuals", (24, 30), 6, 6 + 6 * 2 * 7),
        ("rnnsac", "", (44, 52), 2, 2 + 2),
    ],
)
@fake_device.isolated
def test_waits_and_copies(name, flags, steps, waits, copies):
    seen = []

    def note():
        seen.append((traffic.waits, traffic.copies))

    with fake_device.counting() as traffic, at_step(steps[0], note), at_step(steps[1], note):
        run(name, "--device", "fake", *flags.split(), "--total-timesteps", steps[1] + 4)
    assert (seen[1][0] - seen[0][0], seen[1][1] - seen[0][1]) == (waits, copies)


def check_graphs(device, name):
    plain = weights(run(name, "--device", device, "--max-grad-norm" if name == "rainbow" else "--seed", 1))
    flags = "--device", device, "--max-grad-norm" if name == "rainbow" else "--seed", 1, "--cudagraphs"
    with interrupted_at(RUNS[name][1] - 8):
        run(name, *flags, run_dir="captured")
    if device == "fake":
        replays, replay = [], fake_device._Graph.replay
        fake_device._Graph.replay = lambda graph: replays.append(graph) or replay(graph)
    captured = weights(run(name, *flags, run_dir="captured"))
    assert device != "fake" or len(set(replays)) == {"ddpg": 3, "anyppo": 1, "cql": 1, "rlpd": 3}.get(name, 2)
    # A real GPU hands out random numbers differently inside a graph.
    exact = device == "fake" or name not in NOISY
    torch.testing.assert_close(captured, plain, rtol=0, atol=2e-6 if device == "fake" else 1e-4 if exact else 1e-2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CAPTURED)
def test_replayed_graphs_give_the_plain_weights(name, device, toy_pixels):
    fake_device.run_on(device, check_graphs, name)


@pytest.mark.parametrize("name", CAPTURED)
def test_the_compiled_update_is_one_graph_and_gives_the_plain_weights(name, toy_pixels, monkeypatch):
    """Inductor takes a minute to build its C++, so the traced forward and backward graphs run on torch's kernels."""
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=backend, **options))
    compiled = weights(run(name, "--compile", run_dir="compiled"))
    assert len(graphs) == (2 if name in ("ddpg", "drqv2", "rlpd") else 1)  # A break or a recompilation would add one.
    torch.testing.assert_close(compiled, weights(run(name)), rtol=0, atol=2e-6)


@pytest.mark.parametrize(
    ("name", "flags"), [("ppo", "--num-steps 7 --num-minibatches 3 --total-timesteps 84"), ("drqv2", "")]
)
def test_nothing_is_compiled_within_a_capture(name, flags, toy_pixels, monkeypatch):
    """PPO's last minibatch is smaller than the others. On a device, a batch's tensors are views of one block."""
    compile = torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend="eager", **options))
    monkeypatch.setattr(hardware, "send", lambda *arguments, send=hardware.send: list(map(as_view, send(*arguments))))
    fake_device.lend_graphs_to_the_cpu(monkeypatch)
    run(name, *flags.split(), "--compile", "--cudagraphs")
    assert fake_device._in_inference_mode == [False] * (3 if name == "ppo" else 2)


def as_view(tensor):
    return torch.cat([tensor.flatten()] * 2)[tensor.numel() :].view(tensor.shape)


def test_compiling_is_refused_where_mps_has_no_compiler(monkeypatch, capsys):
    monkeypatch.setattr(machine, "pick_device", lambda name, cuda: torch.device("mps"))
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.6.0"))
    assert "needs torch 2.8" in refusal(capsys, run, "ddpg", "--compile") and not Path("run").exists()
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.10.0"))
    machine.check_compiler(torch.device("mps"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["dqn", "ppo"])
def test_inductor_inside_a_cuda_graph(name, toy_pixels):
    fast = run(name, "--device", "cuda", "--compile", "--cudagraphs", run_dir="fast")
    torch.testing.assert_close(weights(fast), weights(run(name, "--device", "cuda")), rtol=0, atol=1e-3)


@pytest.mark.parametrize(("macos_15", "layout"), [(False, torch.contiguous_format), (True, torch.channels_last)])
def test_mps_gets_channels_last_only_where_its_gradients_are_right(macos_15, layout, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *version: macos_15 and version == (15, 0))
    assert hardware._layout(torch.device("mps")) == layout
    assert hardware._layout(torch.device("cuda")) == torch.channels_last
