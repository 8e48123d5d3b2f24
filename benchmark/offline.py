"""A dataset as large as a game of DQN Replay, read in place; and converting Dopamine's files. Linux only.

python -m benchmark.offline --release f7f12de
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from benchmark._common import check_out, hardware, in_new_process, peak_growth, table, time_sampling
from benchmark._race import ROOT
from benchmark._recording import Recording, record
from benchmark.storage import write_dopamine
from cleanrl_compressed import cql_offline as cql
from rl_utils import cli, datasets, flags
from rl_utils._display.terminal import short_errors
from rl_utils.datasets._clips.writing import new_clips_file
from rl_utils.envs import Envs
from rl_utils.flags.hints import check_values
from rl_utils.hardware import fastest_layout, machine

_PONG = "PongNoFrameskip-v4"
_RECORDED = 10_000
_SHARDS = 2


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
    release: str | None = None
    """also convert with this git commit of the project"""
    rounds: flags.Length = 3
    """how often each opening and each conversion is timed"""


def _write_repeated(small: Any, size: int, path: Path) -> None:
    ((blocks, references),) = ((list(blocks), references) for blocks, references in small.blocks.sections())
    with new_clips_file(path, small.origin, small.observation_shape, small.blocks.codec) as file:
        for _ in range(max(size // len(small), 1)):
            file.add(blocks)
        file.end_section(references)


def _opening(path: Path, tiny: Path, fraction: float, rounds: int) -> list[str]:
    cql.CompressedDataset([datasets.read(tiny)]).sample(32)  # What any dataset costs is not counted.
    seconds, peaks = [], []
    for _ in range(rounds):
        with peak_growth() as peak:
            began = time.process_time()
            data = cql.CompressedDataset([datasets.read(path)], fraction=fraction, holdout_fraction=0.05)
            data.state_dict()  # This takes the checksums, as the first checkpoint does.
            data.sample(32)
            seconds.append(time.process_time() - began)
        peaks += peak
        length, held = len(data), data.nbytes
        del data
    return [f"{fraction:g}", f"{length:,}", f"{np.median(seconds):.2f}", f"{held / 1e6:.0f}", f"{max(peaks) / 1e6:.0f}"]


def _time_command(tree: Path, *words: str) -> tuple[float, float]:
    """Seconds for `python -m WORDS`, from its start to its exit: of CPU time in all its processes, and on the clock."""
    before = os.times()
    subprocess.run([sys.executable, "-m", *words], cwd=tree, check=True, capture_output=True)  # It imports from `cwd`.
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return cpu, after.elapsed - before.elapsed


def _whole_command(path: Path) -> float:
    """CPU seconds for a run of one update."""
    options = "--total-timesteps", "1", "--eval-episodes", "0", "--run-dir", str(path.with_suffix(""))
    return _time_command(ROOT, cql.__name__, "--dataset", str(path), *options)[0]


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


def _write_shards(recording: Recording, size: int, folder: Path) -> None:
    """Each repeats its own part of the recording, so that none is left out as a copy of another."""
    for number, steps in enumerate(np.array_split(np.arange(len(recording)), _SHARDS)):
        columns = {name: getattr(recording, name)[steps] for name in ("stacks", "actions", "rewards", "dones")}
        write_dopamine(replace(recording, **columns), size, folder / str(number))


def _convert(tree: Path, source: Path) -> tuple[float, float]:
    target = source.with_suffix(".clips")
    seconds = _time_command(tree, "rl_utils.datasets", "convert", str(source), str(target))
    if len(datasets.read(target)) != sum(len(datasets.read(shard)) for shard in source.iterdir()):
        raise AssertionError(f"the conversion by {tree} left out some rows")
    target.unlink()
    return seconds


def _converting(recording: Recording, folder: Path, args: _Args, trees: dict[str, Path]) -> str:
    _write_shards(recording, args.shard_size, folder / "shards")
    _write_shards(recording, 100, folder / "short")
    for tree in trees.values():  # This compiles its kernels.
        _convert(tree, folder / "short")
    seconds: dict[str, list[tuple[float, float]]] = {name: [] for name in trees}
    for _ in range(args.rounds):
        for name, tree in trees.items():
            seconds[name].append(_convert(tree, folder / "shards"))
    rows = [[name, *(f"{median:.1f}" for median in np.median(times, axis=0))] for name, times in seconds.items()]
    return table([f"Converting {_SHARDS} of Dopamine's checkpoints of {args.shard_size:,} rows", "CPU s", "s"], rows)


def _main(args: _Args) -> None:
    check_values(args)
    recording = record(_PONG, min(args.size, _RECORDED))
    with tempfile.TemporaryDirectory() as folder:
        trees = {"ours": ROOT} | ({args.release: check_out(args.release, Path(folder))} if args.release else {})
        tiny, large = Path(folder, "tiny.clips"), Path(folder, "large.clips")
        with datasets.Writer(tiny, datasets.Origin(env_id=_PONG)) as writer:
            for index in range(len(recording)):
                obs, next_obs, actions, rewards, dones, _ = recording.step(index)
                writer.add(obs, actions, rewards, next_obs, dones)
        _write_repeated(datasets.read(tiny), args.size, large)
        print(f"{hardware()}; {psutil.virtual_memory().total / 1e9:.0f} GB of memory")
        print(f"{args.size:,} transitions in a file of {large.stat().st_size / 1e9:.2f} GB\n")
        rows = [in_new_process(_opening, large, tiny, fraction, args.rounds) for fraction in (1, 0.1, 0.01)]
        print(table(["Fraction", "Transitions", "Open, CPU s", "Held MB", "Peak private MB"], rows))
        times = in_new_process(_sampling, large, tiny)
        results = {
            "A whole run of one update, CPU s": f"{_whole_command(large):.1f}",
            f"The same on {len(recording):,} transitions, CPU s": f"{_whole_command(tiny):.1f}",
            "Sampling 32 from the page cache, µs": f"{times['in place']:.0f}",
            "Its speed, with the short recording in memory = 1": f"{times['in memory'] / times['in place']:.2f}",
        }
        for name, speed in in_new_process(_capped, large, int(args.memory_cap_gb * 1e9), args.updates).items():
            results[f"CQL updates a second under a cap of {args.memory_cap_gb:g} GB, {name}"] = f"{speed:.1f}"
        print(table(["Measure", "Result"], results.items()))
        print(_converting(recording, Path(folder), args, trees))


if __name__ == "__main__":
    with short_errors():
        _main(cli.parse(_Args))
