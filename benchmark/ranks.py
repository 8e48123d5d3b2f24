"""PPO on Atari: two ranks on two cores, and bfloat16, each beside one rank in float32 on one core. Linux only.

python -m benchmark.ranks
"""

import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmark._common import hardware, table
from rl_utils import cli, flags
from rl_utils._display.terminal import short_errors


@dataclass
class _Args:
    """Several ranks and mixed precision, on the Atari PPO with its defaults."""

    rollouts: flags.PositiveInt = 3
    """rollouts that are timed in each turn, after one that is not"""
    rounds: flags.PositiveInt = 3
    """turns for each contestant"""


def _steps_a_second(ranks: int, precision: str, rollouts: int) -> float:
    """With 125 steps for each of 8 envs, the log has a point at the end of each rollout."""
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:ranks]))
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", ranks, "--master-addr", "127.0.0.1"]
    settings = ["--num-steps", 125, "--total-timesteps", 1000 * ranks * (rollouts + 1), "--precision", precision]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        script = ["-m", "cleanrl_compressed.ppo_atari_compressed", "--eval-episodes", 0, "--run-dir", folder]
        command = ["taskset", "-c", cores, sys.executable, *torchrun, *script, *settings, "--device", "cpu"]
        variables = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(list(map(str, command)), env=variables, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        points = EventAccumulator(str(folder)).Reload().Scalars("charts/SPS")
    first = next(point for point in points if point.step == 1000 * ranks)
    return (points[-1].step - first.step) / (points[-1].wall_time - first.wall_time)


def _main(args: _Args) -> None:
    contestants = {"one rank": (1, "float32"), "two ranks": (2, "float32"), "one rank, bf16": (1, "bf16")}
    speeds: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(args.rounds):
        for name, (ranks, precision) in contestants.items():
            speeds[name].append(_steps_a_second(ranks, precision, args.rollouts))
    medians = {name: statistics.median(each) for name, each in speeds.items()}
    rows = [[name, f"{speed:,.0f}", f"{speed / medians['one rank']:.2f}"] for name, speed in medians.items()]
    print(f"{hardware()}\n\n{table(['PPO on MsPacman', 'Steps/s', 'Ratio'], rows)}")


if __name__ == "__main__":
    with short_errors():
        _main(cli.parse(_Args))
