"""Steady-state steps per second and peak memory of the real scripts, beside SB3 with the same hyperparameters.

python -m benchmark.training
python -m benchmark.training --algorithms dqn --rounds 5
"""

import contextlib
import dataclasses
import io
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal
from unittest import mock

import numpy as np

from benchmark._common import hardware, in_new_process, peak_growth, resident, table
from cleanrl_compressed import ddpg_continuous, dqn_atari_compressed, ppo_atari_compressed
from rl_utils import cli
from rl_utils.envs import Envs

# script, its buffer, flags, steps of warm-up, steps measured. DQN's epsilon is where 90% of a run has it.
_CASES: dict[str, tuple[Any, str, dict[str, Any], int, int]] = {
    "dqn": (
        dqn_atari_compressed,
        "CompressedReplayBuffer",
        {"buffer_size": 100_000, "learning_starts": 2000, "start_e": 0.01},
        2100,
        1500,
    ),
    "ppo": (ppo_atari_compressed, "CompressedRolloutBuffer", {}, 1024, 2048),
    "ddpg": (ddpg_continuous, "CompressedReplayBuffer", {"learning_starts": 2000}, 2200, 2500),
}


@dataclass
class _Args:
    """Training speed and memory beside Stable-Baselines3. Each run has a process of its own, and they take turns."""

    algorithms: tuple[Literal["dqn", "ppo", "ddpg"], ...] = ("dqn", "ppo", "ddpg")
    """which scripts to measure"""
    rounds: int = 3
    """runs of each; the table has the medians"""
    device: str = "cpu"
    """a torch device"""


class _Clock:
    """Notes when each turn of the envs begins, and how long the buffer has taken by then."""

    def __init__(self) -> None:
        self.turns: list[tuple[float, float]] = []
        self._in_buffer = 0.0

    def ticking(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any) -> Any:
            self.turns.append((time.perf_counter(), self._in_buffer))
            return step(*arguments)

        return wrapper

    def charging(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any, **options: Any) -> Any:
            began = time.perf_counter()
            result = method(*arguments, **options)
            self._in_buffer += time.perf_counter() - began
            if isinstance(result, Iterator):  # a generator does its work batch by batch
                return iter(self.charging(lambda: next(result, None)), None)
            return result

        return wrapper


def _train_ours(script: Any, buffer_name: str, args: Any, clock: _Clock) -> None:
    buffer = getattr(script, buffer_name)
    methods = ("add", "sample") if hasattr(buffer, "sample") else ("add", "get", "compute_returns_and_advantage")
    timed: dict[str, Any] = {name: clock.charging(getattr(buffer, name)) for name in methods}
    with (
        mock.patch.multiple(buffer, **timed),
        mock.patch.object(Envs, "step", clock.ticking(Envs.step)),
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        script.train(dataclasses.replace(args, run_dir=folder, eval_episodes=0))


def _train_sb3(algorithm: str, args: Any, clock: _Clock) -> None:
    from benchmark import _sb3  # here, so that its imports count against its memory and not ours

    model = getattr(_sb3, algorithm)(args)
    model.env.step = clock.ticking(model.env.step)
    model.learn(args.total_timesteps, callback=lambda *_: model.num_timesteps < args.total_timesteps)


def _run(algorithm: str, ours: bool, device: str) -> tuple[float, float, float]:
    """Steps a second, the buffer's share of the time, and peak bytes."""
    script, buffer_name, flags, warm_up, measured = _CASES[algorithm]
    args, clock = script.Args(device=device, **flags), _Clock()
    args.total_timesteps = warm_up + measured + args.num_envs
    with peak_growth() as peak:
        before = resident()
        if ours:
            _train_ours(script, buffer_name, args, clock)
        else:
            _train_sb3(algorithm, args, clock)
    seconds, in_buffer = np.subtract(clock.turns[-1], clock.turns[warm_up // args.num_envs])
    return measured / seconds, in_buffer / seconds, before + peak[0]


def _main(args: _Args) -> None:
    rows = []
    for algorithm in args.algorithms:
        runs = np.array(
            [[in_new_process(_run, algorithm, ours, args.device) for ours in (True, False)] for _ in range(args.rounds)]
        )
        (speed, share, memory), (peer_speed, _, peer_memory) = np.median(runs, axis=0)
        ratios = runs[:, 0, 0] / runs[:, 1, 0]
        ratio = f"{np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"
        sizes = (f"{size / 1e6:,.0f}" for size in (memory, peer_memory))
        rows.append([algorithm.upper(), f"{speed:.0f}", f"{peer_speed:.0f}", ratio, f"{share:.1%}", *sizes])
    header = ["Script", "Steps/s", "SB3's", "Ratio (range of rounds)", "Time in our buffer", "Peak MB", "SB3's"]
    print(f"{args.device}: {hardware()}\n\n{table(header, rows)}")


if __name__ == "__main__":
    _main(cli.parse(_Args))
