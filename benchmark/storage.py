"""Time and peak memory for saving and loading: checkpoints, and datasets in each streamed format.

python -m benchmark.storage checkpoint
python -m benchmark.storage vectors --size 200000 --compression none
python -m benchmark.storage datasets --model runs/pong
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import h5py
import numpy as np
import tyro
from isal import igzip

from benchmark._common import hardware, in_new_process, peak_growth, table
from benchmark._recording import Recording, record
from cleanrl_compressed import ddpg_continuous as ddpg
from cleanrl_compressed import dqn_atari_compressed as dqn
from cleanrl_compressed.il_offline import CompressedDataset
from rl_utils import checkpoint, cli, datasets
from rl_utils._display.terminal import short_errors
from rl_utils.codecs import check_compression
from rl_utils.compressed_array import POOL_CODECS
from rl_utils.datasets._clips.convert import convert
from rl_utils.envs import Envs
from rl_utils.errors import UserError
from rl_utils.models import find_model, load_model


@dataclass
class _Args:
    """Saving and loading at full size. Clips get a short recording repeated, which is fair to them alone."""

    what: tyro.conf.Positional[Literal["checkpoint", "vectors", "datasets"]]
    """a MsPacman replay buffer, DDPG's buffer with states of Humanoid's size, or Pong datasets"""
    size: int = 1_000_000
    """transitions; datasets are also measured at a tenth of this"""
    compression: str = "zstd-3"
    """with none, a million transitions make a checkpoint of over 4 GiB"""
    model: str | None = None
    """a DQN that collects the Pong data at epsilon 0.2; by default actions are random"""


def _timed(work: Callable[[], Any]) -> tuple[Any, float, int]:
    with peak_growth() as peak:
        began = time.perf_counter()
        result = work()
        seconds = time.perf_counter() - began
    return result, seconds, peak[0]


def _checkpoint(args: _Args, folder: Path) -> str:
    is_pool = check_compression(args.compression) in POOL_CODECS  # A pool would store a repeat for free.
    recording = record("MsPacmanNoFrameskip-v4", args.size if is_pool else min(args.size, 50_000))
    saved, loaded = (
        dqn.CompressedReplayBuffer(args.size, *recording.spaces, compression=args.compression, seed=0) for _ in "ab"
    )
    for index in range(args.size):
        saved.add(*recording.step(index % len(recording)))
    # Numba loads each kernel at its first call, which is no part of a checkpoint's cost.
    first = dqn.CompressedReplayBuffer(5000, *recording.spaces, compression=args.compression)
    for index in range(min(args.size, 5000)):
        first.add(*recording.step(index))
    first.load_state_dict(first.state_dict())
    return _save_and_load(saved, loaded, args, folder / "checkpoint.zip")


def _vectors(args: _Args, folder: Path) -> str:
    spaces = gym.spaces.Box(0, 1, (348,)), gym.spaces.Box(-1, 1, (17,))
    saved, loaded = (
        ddpg.CompressedReplayBuffer(args.size, *spaces, compression=args.compression, seed=0) for _ in "ab"
    )
    rng, obs = np.random.default_rng(0), np.zeros(348, np.float32)
    for _ in range(args.size):
        next_obs = rng.random(obs.shape, np.float32)
        saved.add(obs, next_obs, next_obs[:17], 1.0, False)
        obs = next_obs
    return _save_and_load(saved, loaded, args, folder / "checkpoint.zip")


def _save_and_load(saved: Any, loaded: Any, args: _Args, path: Path) -> str:
    """As a run does."""
    _, save_seconds, save_peak = _timed(lambda: checkpoint.save(path, checkpoint.snapshot({"rb": saved}, lend=True)))
    _, load_seconds, load_peak = _timed(lambda: loaded.load_state_dict(checkpoint.load(path, in_place=True)["rb"]))
    if not saved.sample(256).observations.equal(loaded.sample(256).observations):
        raise AssertionError("the loaded buffer differs")
    size = saved.nbytes
    row = [f"{args.size:,}", args.compression, f"{size / 1e6:,.0f}", f"{path.stat().st_size / 1e6:,.0f}"]
    row += [f"{save_seconds:.1f}", f"{save_peak / size:.0%}", f"{load_seconds:.1f}", f"{load_peak / size - 1:.0%}"]
    header = ["Transitions", "Compression", "Buffer MB", "File MB", "Save s", "Extra memory", "Load s", "Extra memory"]
    return table(header, [row])


def _newest_frames(recording: Recording, size: int) -> Iterator[tuple[int, np.ndarray]]:
    for start in range(0, size, 1000):
        steps = np.arange(start, min(start + 1000, size)) % len(recording)
        yield start, recording.frames[recording.stacks[steps, 0, 0, -1]]


def _write_tianshou(recording: Recording, size: int, path: Path) -> None:
    with h5py.File(path, "w") as file:
        file.attrs["_size"], file["last_index"] = size, [size - 1]
        for name, column in (("act", recording.actions), ("rew", recording.rewards), ("done", recording.dones)):
            file[f"_meta/{name}"] = np.resize(column, size)
        stored = file.create_dataset("_meta/obs", (size, 84, 84), np.uint8)
        for start, frames in _newest_frames(recording, size):
            stored[start : start + len(frames)] = frames


def write_dopamine(recording: Recording, size: int, folder: Path) -> None:
    folder.mkdir(parents=True)
    columns = {"action": recording.actions, "reward": recording.rewards, "terminal": recording.dones}
    small = {f"$store$_{name}": np.resize(column, size) for name, column in columns.items()}
    for name, values in {**small, "add_count": np.array(size - 1), "invalid_range": np.array([size - 2])}.items():
        with igzip.open(folder / f"{name}_ckpt.0.gz", "wb") as file:
            np.save(file, values)
    with igzip.open(folder / "$store$_observation_ckpt.0.gz", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": (size, 84, 84)})
        for _, frames in _newest_frames(recording, size):
            file.write(frames.tobytes())


def _load(path: Path, compression: str) -> list[str]:
    data, seconds, peak = _timed(lambda: CompressedDataset([datasets.read(path)], compression=compression))
    on_disk = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
    return [*(f"{size / 1e6:,.0f}" for size in (on_disk, data.nbytes, peak)), f"{seconds:.1f}"]


def _datasets(args: _Args, folder: Path) -> str:
    def expert(envs: Envs) -> Callable[[np.ndarray], np.ndarray]:
        q_network, rng = load_model(dqn.QNetwork(envs), find_model(str(args.model)).path), np.random.default_rng(0)
        return lambda obs: dqn.epsilon_greedy(q_network, obs, envs.single_action_space.n, 0.2, rng, "cpu")

    if check_compression(args.compression) in POOL_CODECS:
        raise UserError("a pool would store the repeated recording for free: measure datasets with a codec for clips")
    recording = record("PongNoFrameskip-v4", min(args.size, 10_000), 1, expert if args.model else None)
    rows = []
    for size in (args.size // 10, args.size):
        paths = {name: folder / f"{name}-{size}" for name in ("Tianshou HDF5", "Dopamine", "ours")}
        _write_tianshou(recording, size, paths["Tianshou HDF5"])
        write_dopamine(recording, size, paths["Dopamine"])
        source = datasets.read(paths["Tianshou HDF5"])
        convert(source, paths["ours"], source.origin)
        for name, path in paths.items():
            rows.append([name, f"{size:,}", *in_new_process(_load, path, args.compression)])
    return table(["Format", "Transitions", "On disk MB", "In memory MB", "Peak growth MB", "Load s"], rows)


def _main(args: _Args) -> None:
    measure = {"checkpoint": _checkpoint, "vectors": _vectors, "datasets": _datasets}[args.what]
    with tempfile.TemporaryDirectory() as folder:
        print(f"{hardware()}\n\n{measure(args, Path(folder))}")


if __name__ == "__main__":
    with short_errors():
        _main(cli.parse(_Args))
