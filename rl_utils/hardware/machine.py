"""The machine that a run is on: its device, cores and memory."""

import ctypes
import functools
import math
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from rl_utils._version import VERSION
from rl_utils.errors import UserError, one_line

_CGROUP_ROOT, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
share_of_cores = math.inf  # A sweep sets this for each trial, which shares its node with others.


def pick_device(name: str, cuda: bool) -> torch.device:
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


def check_compiler(device: torch.device) -> None:
    """For --compile."""
    if device.type == "mps" and torch.__version__ < "2.8":  # Torch compares its version by number, not as text.
        raise UserError(f"--compile on MPS needs torch 2.8, and this is {torch.__version__}: upgrade, or --no-compile")


def computes_bfloat16(device: torch.device) -> bool:
    """Whether the device has instructions for it. Torch emulates them on any other."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu":
        return True  # Any other device raises an error if it cannot.
    if platform.machine().lower() in ("x86_64", "amd64"):
        return torch.cpu._is_amx_tile_supported() or torch.cpu._is_avx512_bf16_supported()
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


@contextmanager
def tuned(deterministic: bool) -> Iterator[None]:
    """Set the process up for a run. All that can change a result is put back afterwards."""
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    was_flushing = flushes_denormals()
    cudnn.deterministic, cudnn.benchmark = deterministic, not deterministic
    # NumPy 1 works out a type's limits when it is first asked, and warns if denormals are flushed by then.
    np.finfo(np.float32), np.finfo(np.float64)
    # Adam's moments decay into denormal numbers, on which some CPUs are many times slower.
    _flush_denormals(True)
    keep_freed_memory()
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before
        _flush_denormals(was_flushing)


def flushes_denormals() -> bool:
    """Torch can set this, but cannot tell it."""
    return (torch.tensor(1e-30) * 1e-10).item() == 0


def _flush_denormals(flush: bool) -> None:
    torch.set_flush_denormal(flush)
    end_idle_threads()  # That set only this thread. OpenMP's workers take the setting over when they start.


def end_idle_threads() -> None:
    """OpenMP's workers spin for milliseconds after each of torch's operations. Torch starts new ones as it needs."""
    if pause := _openmp_pause():
        pause(1)  # omp_pause_soft


@functools.cache
def _openmp_pause() -> Any:
    return getattr(ctypes.CDLL(None), "omp_pause_resource_all", None) if sys.platform == "linux" else None


def keep_freed_memory() -> None:
    """By default glibc hands each update's tensors back to the kernel, and faults them in again for the next."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 512 << 20)


def describe(device: torch.device) -> dict[str, Any]:
    """What a result depends on besides its flags: the device, the number of threads and the libraries' versions."""
    versions = {"cleanrl-compressed": VERSION, "python": platform.python_version()}
    for name in ("torch", "numpy", "gymnasium", "ale_py", "mujoco", "cv2", "numba"):
        if name in sys.modules:
            versions[name] = str(sys.modules[name].__version__)
    model = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    return {"device": f"{device}{model}", "threads": torch.get_num_threads(), "versions": versions}


def usable_cores() -> int:
    """The cores that this process may keep busy, under its affinity, its container's quota, and `share_of_cores`."""
    cores: list[float] = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder, is_v2 in _cgroups("cpu"):
        with suppress(OSError, ValueError):  # no such file, or "max"
            names = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            cores += [quota / period] if quota > 0 else []
    return max(int(min(*cores, share_of_cores)), 1)


def available_memory() -> int:
    """Bytes this process may still take, under the limits of its container or cluster job too."""
    room = [psutil.virtual_memory().available]
    for folder, is_v2 in _cgroups("memory"):
        names = ("memory.max", "memory.current") if is_v2 else ("memory.limit_in_bytes", "memory.usage_in_bytes")
        with suppress(OSError, ValueError):  # no such file, or "max"
            limit, used = (int((folder / name).read_text()) for name in names)
            stats = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
            room.append(limit - used + int(stats.get("inactive_file" if is_v2 else "total_inactive_file", 0)))
    return min(room)


def _cgroups(controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders whose limits bind this process, which are its own and their ancestors, and which are of version 2."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            root, own = _CGROUP_ROOT / (controller if controllers else ""), Path(group.lstrip("/"))
            yield from ((root / folder, controllers == "") for folder in (own, *own.parents))
