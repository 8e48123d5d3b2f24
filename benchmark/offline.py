"""A dataset as large as a game of DQN Replay, read in place; and converting Dopamine's files. Linux only.

python -m benchmark.offline
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from benchmark._common import hardware, in_new_process, peak_growth, table, time_sampling
from benchmark._race import ROOT
from benchmark._recording import record
from benchmark.storage import write_dopamine
from cleanrl_compressed import cql_offline as cql
from rl_utils import cli, datasets, flags
from rl_utils._display.terminal import short_errors
from rl_utils.datasets._clips.convert import convert
from rl_utils.datasets._clips.writing import new_clips_file
from rl_utils.envs import Envs
from rl_utils.flags.hints import check_values
from rl_utils.hardware import fastest_layout, machine

_PONG = "PongNoFrameskip-v4"
_RECORDED = 10_000


@dataclass
class _Args:
    """Datasets at full size. They repeat a short recording of Pong, which gains nothing: clips share no frames."""

    size: flags.BufferSize = 50_000_000
    """transitions in the large file, which takes about 60 bytes of the temporary folder for each"""
    shard_size: flags.BufferSize = 1_000_000
    """transitions in each of the two Dopamine checkpoints"""
    memory_cap_gb: flags.PositiveFloat = 1.5
    """the private memory that the capped process may take"""
    updates: flags.Length = 100
    """how many are timed under the cap"""


def _write_repeated(small: Any, size: int, path: Path) -> None:
    ((blocks, references),) = ((list(blocks), references) for blocks, references in small.blocks.sections())
    with new_clips_file(path, small.origin, small.observation_shape, small.blocks.codec) as file:
        for _ in range(max(size // len(small), 1)):
            file.add(blocks)
        file.end_section(references)


def _opening(path: Path, tiny: Path, fraction: float) -> list[str]:
    cql.CompressedDataset([datasets.read(tiny)]).sample(32)  # What any dataset costs is not counted.
    with peak_growth() as peak:
        began = time.perf_counter()
        data = cql.CompressedDataset([datasets.read(path)], fraction=fraction, holdout_fraction=0.05)
        data.state_dict()  # This takes the fingerprint, as the first checkpoint does.
        data.sample(32)
        seconds = time.perf_counter() - began
    return [f"{fraction:g}", f"{len(data):,}", f"{seconds:.1f}", f"{data.nbytes / 1e6:.0f}", f"{peak[0] / 1e6:.0f}"]


def _whole_command(path: Path) -> float:
    """Seconds for a run of one update, from the command to its exit."""
    options = "--total-timesteps", "1", "--eval-episodes", "0", "--run-dir", str(path.with_suffix(""))
    began = time.perf_counter()
    command = [sys.executable, "-m", cql.__name__, "--dataset", str(path), *options]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    return time.perf_counter() - began


def _sampling(path: Path, tiny: Path) -> dict[str, float]:
    machine.keep_freed_memory()
    # With the file's own codec it would stay on disk, so it is first loaded with another.
    (loaded,) = datasets.PackedSet([datasets.read(tiny)], "delta").parts
    with path.open("rb") as file:  # The system may have dropped the file from its cache since it was written.
        while file.read(1 << 20):
            pass
    sets = {"in place": datasets.read(path), "in memory": loaded}
    return time_sampling({name: cql.CompressedDataset([data], compression="zstd-3") for name, data in sets.items()}, 32)


def _capped(path: Path, cap: int, updates: int) -> dict[str, float]:
    """Updates a second, with the file in the page cache and with none of it there. The two take turns."""
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    args, data, envs = cql.Args(), cql.CompressedDataset([datasets.read(path)]), Envs(cql.make_env, _PONG, 1, 1)
    network = fastest_layout(cql.QNetwork(envs), "cpu")
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    seconds: dict[str, list[float]] = {"cached": [], "from the disk": []}
    with machine.tuned(deterministic=True), path.open("rb") as file:
        for _ in range(updates):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            rows = np.random.default_rng().integers(len(data), size=32)
            for name in ("from the disk", "cached"):  # The first brings the rows into the cache for the second.
                began = time.perf_counter()
                optimizer.zero_grad()
                cql.cql_loss(network, network, data.get(rows), args)[0].backward()
                optimizer.step()
                seconds[name].append(time.perf_counter() - began)
    return {name: 1 / float(np.median(times)) for name, times in seconds.items()}


def _converting(folder: Path, shard_size: int) -> float:
    """Transitions a second."""
    recording = record(_PONG, min(shard_size, _RECORDED))
    for number in range(2):  # Two checkpoints of one length and content would count as one.
        write_dopamine(recording, shard_size + number, folder / f"shards/{number}")
    began = time.perf_counter()
    shards = datasets.read(folder / "shards")
    convert(shards, folder / "converted.clips", shards.origin)
    return len(shards) / (time.perf_counter() - began)


def _main(args: _Args) -> None:
    check_values(args)
    recording = record(_PONG, min(args.size, _RECORDED))
    with tempfile.TemporaryDirectory() as folder:
        tiny, large = Path(folder, "tiny.clips"), Path(folder, "large.clips")
        with datasets.Writer(tiny, datasets.Origin(env_id=_PONG)) as writer:
            for index in range(len(recording)):
                obs, next_obs, actions, rewards, dones, _ = recording.step(index)
                writer.add(obs, actions, rewards, next_obs, dones)
        _write_repeated(datasets.read(tiny), args.size, large)
        print(f"{hardware()}; {psutil.virtual_memory().total / 1e9:.0f} GB of memory")
        print(f"{args.size:,} transitions in a file of {large.stat().st_size / 1e9:.2f} GB\n")
        rows = [in_new_process(_opening, large, tiny, fraction) for fraction in (1, 0.1, 0.01)]
        print(table(["Fraction", "Transitions", "Open s", "Held MB", "Peak private MB"], rows))
        times = in_new_process(_sampling, large, tiny)
        results = {
            "A whole run of one update, s": f"{_whole_command(large):.1f}",
            f"The same on {len(recording):,} transitions, s": f"{_whole_command(tiny):.1f}",
            "Sampling 32 from the page cache, µs": f"{times['in place']:.0f}",
            "Its speed, with the short recording in memory = 1": f"{times['in memory'] / times['in place']:.2f}",
        }
        for name, speed in in_new_process(_capped, large, int(args.memory_cap_gb * 1e9), args.updates).items():
            results[f"CQL updates a second under a cap of {args.memory_cap_gb:g} GB, {name}"] = f"{speed:.1f}"
        results["Dopamine transitions converted a second"] = f"{_converting(Path(folder), args.shard_size):,.0f}"
    print(table(["Measure", "Result"], results.items()))


if __name__ == "__main__":
    with short_errors():
        _main(cli.parse(_Args))
