"""The machine that a run is on: its device, cores and memory."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from rl_utils._version import VERSION
from rl_utils.errors import UserError, one_line

_CGROUP_ROOT, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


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


@contextmanager
def tuned(deterministic: bool) -> Iterator[None]:
    """Set the process up for a run. All that can change a result is put back afterwards."""
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    was_flushing = (torch.tensor(1e-30) * 1e-10).item() == 0  # Torch can set this, but cannot tell it.
    cudnn.deterministic, cudnn.benchmark = deterministic, not deterministic
    # NumPy 1 works out a type's limits when it is first asked, and warns if denormals are flushed by then.
    np.finfo(np.float32), np.finfo(np.float64)
    # Adam's moments decay into denormal numbers, on which a CPU is many times slower.
    _flush_denormals(True)
    keep_freed_memory()
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before
        _flush_denormals(was_flushing)


def _flush_denormals(flush: bool) -> None:
    torch.set_flush_denormal(flush)
    # That sets only this thread. OpenMP's workers take the setting over when they start, so they are started afresh.
    if sys.platform == "linux" and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(1)  # omp_pause_soft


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
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def available_memory() -> int:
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
