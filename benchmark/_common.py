"""Measuring memory and sampling time, and printing tables."""

import ctypes
import gc
import multiprocessing
import os
import platform
import subprocess
import threading
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from rl_utils.errors import UserError


def resident(pid: int | None = None) -> int:
    """Resident bytes that are not shared with files, such as library code. With no `pid`, those of this process."""
    memory = psutil.Process(pid).memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def settled_resident() -> int:
    """For the start of a measurement: free memory is returned first, or what is measured could hide in it."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    return resident()


@contextmanager
def peak_growth() -> Iterator[list[int]]:
    """Yields a list whose one item ends up as the most that resident memory grew by, sampled every 20 ms."""
    start, peak, done = settled_resident(), [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            peak[0] = max(peak[0], resident() - start)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()
        peak[0] = max(peak[0], resident() - start)


def time_sampling(buffers: dict[str, Any], batch_size: int, rounds: int = 15, batches: int = 30) -> dict[str, float]:
    """Median microseconds a batch. The buffers take turns, so that a slow moment of the machine hits them all."""
    times: dict[str, list[float]] = {name: [] for name in buffers}
    for _ in range(rounds):
        for name, buffer in buffers.items():
            began = time.perf_counter()
            for _ in range(batches):
                buffer.sample(batch_size)
            times[name].append((time.perf_counter() - began) / batches * 1e6)
    return {name: float(np.median(values)) for name, values in times.items()}


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that no measurement inherits another's heap or settings."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def check_out(commit: str, folder: Path) -> Path:
    archive = folder / "release.zip"
    command = ["git", "archive", "--output", str(archive), "--", commit, "cleanrl_compressed", "rl_utils"]
    if subprocess.run(command, cwd=Path(__file__).parents[1]).returncode:
        raise UserError(f"--release {commit} is not a commit of this clone")
    with zipfile.ZipFile(archive) as files:
        files.extractall(folder)
    return folder


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.processor())
    return f"{cpu}, {os.cpu_count()} cores, torch {torch.__version__} on {torch.get_num_threads()} threads"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) + "\n"
