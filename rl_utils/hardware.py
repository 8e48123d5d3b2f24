"""Choosing the device, and getting the most from it."""

import ctypes
import os
import platform
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from rl_utils._jit import jit
from rl_utils.errors import UserError, one_line

__all__ = ["scale_pixels", "to_device", "to_numpy"]

_CGROUP_ROOT, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def to_device(array: np.ndarray, device: torch.device | str) -> torch.Tensor:
    """An array as a tensor on the device. float64 becomes float32 first, since MPS has none."""
    if array.dtype == np.float64:
        array = array.astype(np.float32)
    tensor = torch.from_numpy(array)
    kind = (device if isinstance(device, torch.device) else torch.device(device)).type
    if kind == "cpu":
        return tensor
    if kind == "cuda":  # only a copy from pinned memory leaves the host free to go on
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_numpy(values: Any) -> np.ndarray:
    """A tensor on any device, or anything else array-like, as an array."""
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)


@jit
def _interleave_four(planes: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(planes)):
        first, second, third, fourth = planes[row, 0], planes[row, 1], planes[row, 2], planes[row, 3]
        pixels = out[row]
        for i in range(len(first)):
            pixels[4 * i] = np.float32(first[i]) / np.float32(255)
            pixels[4 * i + 1] = np.float32(second[i]) / np.float32(255)
            pixels[4 * i + 2] = np.float32(third[i]) / np.float32(255)
            pixels[4 * i + 3] = np.float32(fourth[i]) / np.float32(255)


def scale_pixels(frames: torch.Tensor) -> torch.Tensor:
    """`frames / 255` for (batch, channels, height, width), laid out channels-last, where convolutions run fastest."""
    batch, channels, height, width = frames.shape
    exporting = torch.jit.is_tracing() or torch.compiler.is_compiling()  # neither can see into numba
    if exporting or not (frames.is_cpu and frames.dtype == torch.uint8 and channels == 4):
        return frames.to(torch.float32, memory_format=torch.channels_last) / 255
    # On the CPU, torch's change of layout costs a tenth of a DQN update. One vectorised pass gives the same bits.
    out = torch.empty(batch, height, width, 4)
    planes = frames.contiguous().numpy().reshape(batch, 4, height * width)
    _interleave_four(planes, out.numpy().reshape(batch, height * width * 4))
    return out.permute(0, 3, 1, 2)


def _pick_device(name: str, cuda: bool) -> torch.device:
    if name == "auto":
        if cuda and torch.cuda.is_available():
            return torch.device("cuda")
        return torch.device("mps" if cuda and torch.backends.mps.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"--device {name} cannot be used ({one_line(error)[:150]}); try auto or cpu") from error
    return device


def _tune(deterministic: bool) -> None:
    torch.backends.cudnn.deterministic = deterministic
    torch.backends.cudnn.benchmark = not deterministic
    # Adam's moments decay into denormal numbers, on which a CPU is many times slower.
    torch.set_flush_denormal(True)
    if platform.libc_ver()[0] == "glibc":
        # By default glibc hands each update's tensors back to the kernel, and faults them in again for the next.
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 512 << 20)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _available_memory() -> int:
    """Bytes this process may still take, under the limits of its container or cluster job too."""
    room = [psutil.virtual_memory().available]
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers == "":  # cgroup v2
            root, files, cache = _CGROUP_ROOT, ("memory.max", "memory.current"), "inactive_file"
        elif "memory" in controllers.split(","):
            files = ("memory.limit_in_bytes", "memory.usage_in_bytes")
            root, cache = _CGROUP_ROOT / "memory", "total_inactive_file"
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):  # a limit on any ancestor binds
            try:
                limit, used = (int((root / folder / name).read_text()) for name in files)
                stats = dict(row.split() for row in (root / folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # no such file, or "max"
                continue
            room.append(limit - used + int(stats.get(cache, 0)))
    return min(room)
