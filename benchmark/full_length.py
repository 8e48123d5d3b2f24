"""The reference experiments at their published length. The same command continues a run, and keeps its tables.

python -m benchmark.full_length --train ppo-1 --release 3460355
python -m benchmark.full_length --plot docs/images/full-length.png
"""

import os
import shutil
import sys
import tempfile
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import psutil
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmark._common import check_out, resident, table
from rl_utils import cli
from rl_utils._display.terminal import short_errors
from rl_utils._files.run_folder import read_status
from rl_utils.errors import UserError
from rl_utils.run.signals import Signals

_ROOT = Path(__file__).parents[1]


class _Experiment(NamedTuple):
    title: str
    command: str
    published_curve: tuple[int, ...]  # RL Zoo's evaluations after each million steps
    published_scores: dict[str, int]


_EXPERIMENTS = {
    "ppo": _Experiment(
        "PPO on MsPacman",
        "ppo_atari_compressed --env-id MsPacmanNoFrameskip-v4",
        (706, 892, 1026, 1226, 1469, 1607, 1647, 1697, 1678, 1716),
        {"sb3-extra-buffers, at 10M": 2501},
    ),
    "dqn": _Experiment(
        "DQN on MsPacman",
        "dqn_atari_compressed --env-id MsPacmanNoFrameskip-v4 --compression zstd-3",
        (862, 1594, 1827, 2188, 2116, 2044, 2194, 2419, 2404, 2486),
        {},
    ),
    "ddpg": _Experiment(
        "DDPG on HalfCheetah", "ddpg_continuous --env-id HalfCheetah-v5", (), {"CleanRL, at 1M": 10374}
    ),
}


@dataclass
class _Args:
    """Train the reference experiments, and show what has been kept of them."""

    train: tuple[Literal["ppo-1", "dqn-1", "ddpg-1", "ddpg-2", "ddpg-3"], ...] = ()
    """the runs to start or continue, one after the other; the number is the seed"""
    release: str | None = None
    """train with the code of this commit, and not with that of the working tree"""
    runs: Path = Path("runs/full-length")
    """where the runs' folders go"""
    results: Path = _ROOT / "benchmark/results/full-length"
    """where their settings, evaluations and memory are kept"""
    plot: Path | None = None
    """draw the kept runs beside the published results"""


def _train(name: str, code: Path, folder: Path, kept: Path, *more_flags: str) -> None:
    """Train on one thread, and keep the tables at each checkpoint."""
    algorithm, seed = name.split("-")
    script, *flags = _EXPERIMENTS[algorithm].command.split()
    flags += ["--seed", seed, "--run-dir", str(folder.resolve()), *more_flags]
    variables = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(code)}
    recent_bytes = deque([(0, 0)], maxlen=20)  # resident and private, for each second
    command = [sys.executable, "-m", f"cleanrl_compressed.{script}", *flags]
    with Signals() as signals, psutil.Popen(command, cwd=code, env=variables) as run:
        while run.poll() is None and not signals.received:
            with suppress(psutil.NoSuchProcess):
                recent_bytes.append((run.memory_info().rss, resident(run.pid)))
            time.sleep(1)
            _keep(folder, kept, *max(recent_bytes))  # The very last figure may be of a process that is ending.
        # A signal may have come to this process alone. The run saves on SIGTERM, but not on a second SIGINT.
        with suppress(psutil.NoSuchProcess):
            run.terminate()
    _keep(folder, kept, *max(recent_bytes))
    if signals.received:
        raise UserError(f"{name} was interrupted; the same command continues it")
    if run.returncode:
        raise UserError(f"{name} stopped with exit code {run.returncode}; the same command continues it")


def _keep(folder: Path, kept: Path, resident_bytes: int, private_bytes: int) -> None:
    """Copy the run's JSON files, and add a row to `memory.csv` if it has a new checkpoint."""
    status, before = read_status(folder), read_status(kept)
    if not status.get("step") or status == before:
        return
    kept.mkdir(parents=True, exist_ok=True)
    if status["id"] != before.get("id"):
        if status["step"] < before.get("step", 0):
            return  # An earlier attempt stays until this one has come as far.
        (kept / "memory.csv").write_text("step,process_mb,buffer_mb,private_mb\n")
    if (status["id"], status["step"]) != (before.get("id"), before.get("step")):
        buffer_mb = EventAccumulator(str(folder)).Reload().Scalars("buffer/megabytes")[-1].value
        with (kept / "memory.csv").open("a") as file:
            file.write(f"{status['step']},{resident_bytes / 1e6:.0f},{buffer_mb:.2f},{private_bytes / 1e6:.0f}\n")
    for name in ("args.json", "status.json"):
        shutil.copyfile(folder / name, kept / name)


def _memory(kept: Path) -> np.ndarray:
    """Rows of (step, the process's MB, the buffer's MB, the process's MB that are no file's pages, or nan)."""
    return np.loadtxt(kept / "memory.csv", delimiter=",", skiprows=1, ndmin=2)


def _summary(kept_runs: list[Path]) -> str:
    rows = []
    for kept in kept_runs:
        status, memory = read_status(kept), _memory(kept)
        step, score = (status["evaluations"] or [(0, np.nan)])[-1]
        megabytes = _range(memory[:, 1]), _range(memory[:, 3]), f"{memory[-1, 2]:,.1f}"
        rows.append([kept.name, f"{step:,}", f"{status['total']:,}", f"{score:,.0f}", *megabytes])
    return table(
        ["Run", "Last evaluation at", "Of", "Return", "Process MB", "Private MB", "Buffer MB at the end"], rows
    )


def _range(values: np.ndarray) -> str:
    return "" if np.isnan(values).all() else f"{np.nanmin(values):,.0f} to {np.nanmax(values):,.0f}"


def _plot(kept_runs: list[Path], path: Path) -> None:
    """A column for each experiment, with the returns above and the memory below."""
    algorithms = [name for name in _EXPERIMENTS if any(kept.name.startswith(f"{name}-") for kept in kept_runs)]
    figure = Figure((4.2 * len(algorithms), 5.5), layout="constrained")
    columns = figure.subplots(2, len(algorithms), sharex="col", squeeze=False, height_ratios=(2, 1)).T
    for algorithm, (returns, memory) in zip(algorithms, columns, strict=True):
        experiment = _EXPERIMENTS[algorithm]
        for number, kept in enumerate(kept for kept in kept_runs if kept.name.startswith(f"{algorithm}-")):
            evaluations = np.reshape(read_status(kept)["evaluations"], (-1, 2))
            returns.plot(*evaluations.T, ".-", color=f"C{number}", label=f"here, seed {kept.name[-1]}")
            steps, process_mb, buffer_mb, private_mb = _memory(kept).T
            memory.plot(steps, process_mb, color=f"C{number}", label=None if number else "process")
            memory.plot(steps, private_mb, ":", color=f"C{number}", label=None if number else "private")
            memory.plot(steps, buffer_mb, "--", color=f"C{number}", label=None if number else "buffer")
        if curve := experiment.published_curve:
            returns.plot(1e6 * np.arange(1, len(curve) + 1), curve, "o-", color="gray", label="RL Zoo")
        for label, score in experiment.published_scores.items():
            returns.axhline(score, linestyle=":", color="black", label=label)
        returns.set(title=experiment.title, ylabel="evaluation return")
        memory.set(xlabel="steps", ylabel="MB", ylim=(0, 1.25 * memory.get_ylim()[1]))  # with room for the legend
        returns.legend(fontsize="small")
        memory.legend(fontsize="small", loc="upper center", ncols=3)
        for axes in (returns, memory):
            axes.set_xlim(left=0)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.grid(alpha=0.3)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def _main(args: _Args) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        code = check_out(args.release, Path(scratch)) if args.release else _ROOT
        for name in args.train:
            _train(name, code, args.runs / name, args.results / name)
    kept_runs = sorted(path.parent for path in args.results.glob("*/status.json"))
    if not kept_runs:
        raise UserError(f"{args.results} has no runs yet: give --train")
    print(_summary(kept_runs))
    if args.plot:
        _plot(kept_runs, args.plot)


if __name__ == "__main__":
    with short_errors():
        _main(cli.parse(_Args))
