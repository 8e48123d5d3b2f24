"""Every compression method in PPO's buffer, beside SB3's, on one Atari rollout.

python -m benchmark.compression
python -m benchmark.compression --env-id PongNoFrameskip-v4 --model runs/pong --methods delta zstd-3 zstd3
"""

import json
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from stable_baselines3.common.buffers import RolloutBuffer
from tqdm import trange

from benchmark._common import hardware, table
from benchmark._recording import Recording, record
from cleanrl_compressed import dqn_atari_compressed as dqn
from cleanrl_compressed import ppo_atari_compressed as ppo
from rl_utils import cli
from rl_utils._display.terminal import short_errors
from rl_utils.codecs import Codec, check_compression
from rl_utils.compressed_array import POOL_CODECS
from rl_utils.envs import Envs
from rl_utils.flags import PositiveInt
from rl_utils.flags.hints import check_values
from rl_utils.hardware import to_device, to_numpy
from rl_utils.hardware.machine import pick_device
from rl_utils.models import find_model, load_model, read_weights

_METHODS = """none tiles delta rle rle-old rle-jit igzip0 igzip1 igzip3 gzip1 gzip3 zstd1 zstd3 zstd5 zstd-1 zstd-3
zstd-5 zstd10 zstd15 zstd22 zstd-20 zstd-50 zstd-100 lz4-frame/1 lz4-frame/5 lz4-frame/9 lz4-frame/12 lz4-block/1
lz4-block/5 lz4-block/9 lz4-block/16"""
_BATCH, _STACKS_SAMPLED, _TURNS = 64, 200, 50
_BASELINE = "SB3 RolloutBuffer"


@dataclass
class _Args:
    """Give one rollout to every compression method, check that it is lossless, and report memory and time."""

    env_id: str = "MsPacmanNoFrameskip-v4"
    """an Atari game"""
    steps: PositiveInt = 40_000
    """transitions in the rollout, over all envs"""
    num_envs: PositiveInt = 4
    """parallel envs"""
    model: str | None = None
    """a trained DQN or PPO policy (file, run folder or Hub repo id); by default actions are random"""
    methods: tuple[str, ...] = tuple(_METHODS.split())
    """the compression names to try"""
    device: str = "auto"
    """where batches are read to"""
    out: Path = Path("runs/compression")
    """writes this path with the suffixes .md, .json and .png"""


def _policy(source: str, device: torch.device) -> Callable[[Envs], Any]:
    path, rng = find_model(source).path, np.random.default_rng(0)

    def make(envs: Envs) -> Callable[[np.ndarray], np.ndarray]:
        if "actor.weight" in read_weights(path):
            agent = load_model(ppo.Agent(envs), path, device).requires_grad_(False)
            return lambda obs: to_numpy(ppo.sample_actions(agent(to_device(obs, device))[0], rng))
        q_network = load_model(dqn.QNetwork(envs), path, device)
        return lambda obs: dqn.epsilon_greedy(q_network, obs, envs.single_action_space.n, 0.01, rng, device)

    return make


def _fill(buffer: Any, recording: Recording, steps: int) -> Iterator[float]:
    """The seconds of each add. Each transition's "value" is its number, by which `_check` finds it again."""
    num_envs = recording.num_envs
    starts, zeros = np.ones(num_envs, bool), torch.zeros(num_envs)
    for step in range(steps):
        obs, _, actions, rewards, dones, _ = recording.step(step)
        numbers = step * num_envs + torch.arange(num_envs, dtype=torch.float32)
        began = time.perf_counter()
        buffer.add(obs, actions, rewards, starts, numbers, zeros)
        yield time.perf_counter() - began
        starts = dones


def _check(batch: Any, recording: Recording, method: str) -> None:
    steps, envs = np.divmod(to_numpy(batch.old_values).astype(int), recording.num_envs)
    if not np.array_equal(to_numpy(batch.observations), recording.frames[recording.stacks[steps, 0, envs]]):
        raise AssertionError(f"{method} is not lossless")


def _read_epoch(buffer: Any, recording: Recording, method: str, device: torch.device) -> Iterator[float]:
    """The seconds until each batch is on the device. Every one is checked, off the clock."""
    num_envs = recording.num_envs
    buffer.compute_returns_and_advantage(torch.zeros(num_envs), np.zeros(num_envs, bool))
    began = time.perf_counter()
    for batch in buffer.get(_BATCH):
        if device.type != "cpu":
            torch.get_device_module(device).synchronize()
        yield time.perf_counter() - began
        _check(batch, recording, method)
        began = time.perf_counter()


def _in_turns(jobs: dict[str, Iterator[float]], count: int, what: str) -> dict[str, float]:
    """The sum of each job's `count` timings. The jobs take turns, so that a slow moment of the machine hits all."""
    totals = dict.fromkeys(jobs, 0.0)
    for _ in trange(_TURNS, desc=what, leave=False, disable=None):
        for name, job in jobs.items():
            totals[name] += sum(islice(job, count // _TURNS + 1))
    return totals


def _family(method: str) -> str:
    return method if method in (_BASELINE, *POOL_CODECS) else Codec(method).family


def _one_by_one(method: str, recording: Recording) -> float | None:
    """The rollout's bytes if this codec compressed each stack on its own, from an even sample of stacks."""
    if _family(method) in ("delta", *POOL_CODECS):  # These need other frames to refer to.
        return None
    codec, stacks = Codec(method), recording.stacks[:, 0].reshape(-1, 4)
    sample = stacks[:: max(len(stacks) // _STACKS_SAMPLED, 1)]
    return len(stacks) * float(np.mean([len(codec.compress(recording.frames[s].tobytes())) for s in sample]))


def _measure(methods: tuple[str, ...], recording: Recording, device: torch.device) -> list[dict[str, Any]]:
    for steps in (min(len(recording), 40), len(recording)):  # the short pass takes the JIT's warm-up
        arguments, n_envs = (steps, *recording.spaces, device), recording.num_envs
        buffers: dict[str, Any] = {_BASELINE: RolloutBuffer(*arguments, n_envs=n_envs)}
        buffers |= {m: ppo.CompressedRolloutBuffer(*arguments, n_envs=n_envs, compression=m, seed=0) for m in methods}
        adds = _in_turns({m: _fill(buffer, recording, steps) for m, buffer in buffers.items()}, steps, "adding")
        epochs = {m: _read_epoch(buffer, recording, m, device) for m, buffer in buffers.items()}
        reads = _in_turns(epochs, math.ceil(steps * n_envs / _BATCH), "reading")
    results = []
    for method, buffer in buffers.items():
        if method == _BASELINE:
            size, stacks = sum(value.nbytes for value in vars(buffer).values() if isinstance(value, np.ndarray)), None
        else:
            size, stacks = buffer.nbytes, _one_by_one(method, recording)
        sizes = {"bytes": size, "one_by_one_bytes": stacks}
        results.append({"method": method, **sizes, "add_s": adds[method], "read_s": reads[method]})
    return results


def _plot(results: list[dict[str, Any]], title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 4.4), layout="constrained")
    whole, close_up = figure.subplots(1, 2, width_ratios=(2, 3))
    points = {result["method"]: (result["latency_s"], result["bytes"] / 1e6) for result in results}
    front = {result["method"]: points[result["method"]] for result in results if result["pareto"]}
    families: dict[str, list[tuple[float, float]]] = {}
    for method, point in points.items():
        families.setdefault(_family(method), []).append(point)
    for axes in (whole, close_up):
        for (family, members), marker in zip(families.items(), "osD^v<>pPX*h", strict=False):
            axes.scatter(*zip(*members, strict=True), label=family, marker=marker, s=28)
        axes.plot(*zip(*front.values(), strict=True), "k--", lw=1, label="Pareto front")
        axes.set(xlabel="seconds to add and read one epoch", ylabel="MB")
    near = {method: point for method, point in front.items() if method != "none"} or front  # It would flatten the rest.
    labelled = np.inf
    for method, point in near.items():
        if point[1] < 0.95 * labelled:  # closer labels would overlap
            close_up.annotate(method, point, (-5, -9), textcoords="offset points", ha="right", fontsize=8)
            labelled = point[1]
    seconds, megabytes = zip(*near.values(), strict=True)
    whole.set(yscale="log", xlim=0, title="all methods")
    whole.yaxis.set_major_formatter("{x:g}")
    close_up.set(xlim=(0.7 * min(seconds), 1.05 * max(seconds)), ylim=(0.9 * min(megabytes), 1.05 * max(megabytes)))
    close_up.set_title("near the front")
    close_up.legend(fontsize=8, ncols=2)
    figure.suptitle(title)
    figure.savefig(path, dpi=100)


def _main(args: _Args) -> None:
    check_values(args)
    methods = tuple(map(check_compression, args.methods))
    device = pick_device(args.device, cuda=True)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    recording = record(args.env_id, args.steps, args.num_envs, _policy(args.model, device) if args.model else None)
    results = _measure(methods, recording, device)
    baseline, smallest = results[0]["bytes"], np.inf
    results.sort(key=lambda result: result["add_s"] + result["read_s"])
    rows = []
    for result in results:
        result["latency_s"] = result["add_s"] + result["read_s"]
        result["percent"], result["pareto"] = 100 * result["bytes"] / baseline, bool(result["bytes"] < smallest)
        smallest = min(smallest, result["bytes"])
        name = f"**{result['method']}**" if result["pareto"] else result["method"]
        stacks = f"{result['one_by_one_bytes'] / 1e6:,.1f}" if result["one_by_one_bytes"] else ""
        seconds = (f"{result[key]:.2f}" for key in ("add_s", "read_s", "latency_s"))
        rows.append([name, f"{result['bytes'] / 1e6:,.1f}", f"{result['percent']:.2f}", stacks, *seconds])

    title = f"{args.env_id}, {len(recording) * args.num_envs:,} steps, {'trained' if args.model else 'random'} policy"
    header = ["Method", "MB", "% of SB3", "MB, stack by stack", "Add s", "Read s", "Latency s"]
    text = f"{title}; read to {device}; {hardware()}. Bold: on the Pareto front.\n\n{table(header, rows)}"
    print(text)
    Path(f"{args.out}.md").write_text(text, encoding="utf-8")
    Path(f"{args.out}.json").write_text(json.dumps({"title": title, "hardware": hardware(), "results": results}))
    _plot(results, title, Path(f"{args.out}.png"))


if __name__ == "__main__":
    with short_errors():
        _main(cli.parse(_Args))
