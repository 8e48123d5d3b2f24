"""Is this device right, and how fast? Checks frames, then times DQN and PPO with each storage, beside SB3.

python -m benchmark.gpu
python -m benchmark.gpu --size 1e6 --algorithms
"""

import gc
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmark._common import hardware, table
from benchmark._race import Contestant, race, ratio
from benchmark._recording import Recording, record
from benchmark.training import COURSES
from cleanrl_compressed.dqn_atari_compressed import CompressedReplayBuffer
from rl_utils import cli, flags
from rl_utils._display.terminal import short_errors
from rl_utils.compressed_array._tiles.pool import TilePool
from rl_utils.errors import UserError
from rl_utils.flags.hints import check_values
from rl_utils.hardware import machine

_METHODS = ("none", "zstd-3", "tiles")
_BATCH, _TRAIN_FREQUENCY, _UPDATES_COUNTED = 32, 4, 100


@dataclass
class _Args:
    """Check that frames reach the device exactly, count what is sent to it, and time training on it."""

    device: str = "auto"
    """auto (CUDA, else MPS, else CPU) or a torch device"""
    algorithms: tuple[Literal["dqn", "ppo"], ...] = ("dqn", "ppo")
    """which scripts to time; give none to skip that"""
    rounds: flags.Length | None = None
    """stretches of each run that are timed; by default 5, and 3 on a CPU"""
    size: flags.BufferSize = 10_000
    """MsPacman transitions in the buffer whose memory and traffic are counted"""
    methods: tuple[str, ...] = _METHODS
    """the compression names to try"""


class _Traffic(TorchDispatchMode):
    """Counts the tensors that go from the CPU to a device."""

    copies = 0
    nbytes = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        if operation.overloadpacket in (torch.ops.aten.copy_, torch.ops.aten._to_copy):
            source = args[1] if operation.overloadpacket is torch.ops.aten.copy_ else args[0]
            if source.is_cpu and not result.is_cpu:
                self.copies += 1
                self.nbytes += source.nbytes
        return result


def _check_frames(recording: Recording, device: torch.device, method: str) -> None:
    """Ten laps of a small ring, so that ids are reused, with a resume in the middle."""
    steps = min(len(recording), 2000)
    capacity = max(steps // 10, 1)

    def make() -> CompressedReplayBuffer:
        return CompressedReplayBuffer(capacity, *recording.spaces, device, compression=method, seed=0)

    rb, step_in_slot = make(), np.zeros(capacity, int)
    for step in range(steps):
        step_in_slot[rb.add(*recording.step(step))] = step
        if step == steps // 2:
            state, rb = rb.state_dict(), make()
            rb.load_state_dict(state)
        if step % _TRAIN_FREQUENCY == 0:
            batch = rb.sample(_BATCH)
            found = torch.stack((batch.observations, batch.next_observations), dim=1).cpu().numpy()
            if not np.array_equal(found, recording.frames[recording.stacks[step_in_slot[batch.indices], :, 0]]):
                raise UserError(f"{method} gave wrong frames on {device} at step {step}")
    if method == "tiles" and device.type == "cpu":  # Buffers decode with numba there, so try torch's way by itself.
        pool, frames = TilePool(84, 84), recording.frames[:steps]
        if not np.array_equal(pool.tensor(pool.add(frames), device).numpy(), frames):
            raise UserError("torch decoded wrong frames from tiles")


def _held_on(device: torch.device) -> int:
    gc.collect()
    tensors = (found for found in gc.get_objects() if type(found) is torch.Tensor and found.device.type == device.type)
    return sum(tensor.nbytes for tensor in tensors)


def _traffic(recording: Recording, device: torch.device, method: str) -> list[str]:
    """The last updates are counted. Earlier ones are rarer, and only let the device's tables grow as in a run."""
    before, traffic = _held_on(device), _Traffic()
    rb = CompressedReplayBuffer(len(recording), *recording.spaces, device, compression=method, seed=0)
    updates = min(_UPDATES_COUNTED, (len(recording) - 1) // _TRAIN_FREQUENCY)
    for step in range(len(recording)):
        rb.add(*recording.step(step))
        updates_left, rest = divmod(len(recording) - 1 - step, _TRAIN_FREQUENCY)
        if rest == 0 and updates_left < updates:
            with traffic:
                rb.sample(_BATCH)
        elif rest == 0 and (updates_left - updates) % 250 == 0:
            rb.sample(_BATCH)
    sent = f"{traffic.nbytes / max(updates, 1) / 1e3:,.1f}", f"{traffic.copies / max(updates, 1):.1f}"
    return [method, *sent, f"{rb.nbytes / 1e6:,.1f}", f"{(_held_on(device) - before) / 1e6:,.1f}"]


def _speeds(algorithm: str, device: torch.device, args: _Args) -> list[list[str]]:
    contestants = {}
    for method in args.methods:
        plain = {"device": str(device), "compression": method}
        contestants[f"{method}, plain"] = Contestant(plain)
        if device.type == "cuda":
            contestants[f"{method}, captured"] = Contestant(plain | {"cudagraphs": True})
    contestants["SB3"] = Contestant({"device": str(device)}, sb3=True)
    timings = race(COURSES[algorithm], contestants, args.rounds or (3 if device.type == "cpu" else 5))
    rows = []
    for name, timing in timings.items():
        memory = "" if timing.device_bytes is None else f"{timing.device_bytes / 1e6:,.0f}"
        rows.append([algorithm.upper(), name, f"{np.median(timing.speeds):.0f}", ratio(timing, timings["SB3"]), memory])
    return rows


def _main(args: _Args) -> None:
    check_values(args)
    device = machine.pick_device(args.device, cuda=True)
    print(f"{machine.describe(device)['device']}; {hardware()}\n")
    recording = record("MsPacmanNoFrameskip-v4", args.size)
    for method in args.methods:
        _check_frames(recording, device, method)
    print(f"Frames are exact with {', '.join(args.methods)}.\n")

    # Torch's meta device has sizes but no data, which is enough to count bytes where there is no accelerator.
    target = torch.device("meta") if device.type == "cpu" else device
    header = ["Storage", "kB sent for an update", "Copies", "Host MB", "Device MB"]
    print(f"DQN's buffer with {len(recording):,} transitions, on {target}:\n")
    print(table(header, [_traffic(recording, target, method) for method in args.methods]), flush=True)

    if args.algorithms:
        rows = [row for algorithm in args.algorithms for row in _speeds(algorithm, device, args)]
        print(table(["Script", "Storage", "Steps/s", "Against SB3 (range)", "Peak device MB"], rows))
        if device.type != "cuda":
            print("Capturing needs CUDA, so only the plain runs were timed.")


if __name__ == "__main__":
    with short_errors():
        _main(cli.parse(_Args))
