"""Steady-state steps per second and peak memory of the real scripts, beside SB3 with the same hyperparameters.

python -m benchmark.training
python -m benchmark.training --algorithms dqn --rounds 5
"""

import contextlib
import dataclasses
import io
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple
from unittest import mock

import numpy as np

from benchmark._common import hardware, in_new_process, peak_growth, resident, table
from cleanrl_compressed import ddpg_continuous, dqn_atari_compressed, ppo_atari_compressed
from rl_utils import cli
from rl_utils.envs import Envs


class _Case(NamedTuple):
    flags: dict[str, Any]
    warm_up: int  # steps, like the next two
    measured: int
    turn: int


_SCRIPTS: dict[str, Any] = {"dqn": dqn_atari_compressed, "ppo": ppo_atari_compressed, "ddpg": ddpg_continuous}
_CASES = {
    # Epsilon is where 90% of a run has it.
    "dqn": _Case({"buffer_size": 100_000, "learning_starts": 2000, "start_e": 0.01}, 2100, 1500, 50),
    "ppo": _Case({}, 1024, 4096, 256),
    "ddpg": _Case({"learning_starts": 2000}, 2200, 2500, 100),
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
    """Notes when each step of the envs begins, and how long the buffer has taken by then.

    A shared machine's speed drifts by more than we want to measure, so every few steps the run hands a baton to
    its peer and waits for it back, with the clock stopped.
    """

    def __init__(self, baton: Any, steps_in_turn: int) -> None:
        self.ticks: list[tuple[float, float]] = []
        self._baton, self._steps_in_turn, self._peer_runs = baton, steps_in_turn, baton.recv()
        self._in_buffer = self._waited = 0.0

    def ticking(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any) -> Any:
            now = time.perf_counter()
            self.ticks.append((now - self._waited, self._in_buffer))
            if self._peer_runs and len(self.ticks) % self._steps_in_turn == 0:
                self._baton.send(True)
                self._peer_runs = self._baton.recv()
                self._waited += time.perf_counter() - now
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


def _train_ours(script: Any, args: Any, clock: _Clock) -> None:
    buffer = getattr(script, "CompressedReplayBuffer", None) or script.CompressedRolloutBuffer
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


def _run(algorithm: str, case: _Case, device: str, ours: bool, baton: Any) -> tuple[float, float, float]:
    """Steps a second, the buffer's share of the time, and peak bytes."""
    args = _SCRIPTS[algorithm].Args(device=device, **case.flags)
    args.total_timesteps = case.warm_up + case.measured + args.num_envs
    clock = _Clock(baton, case.turn // args.num_envs)
    with peak_growth() as peak:
        before = resident()
        if ours:
            _train_ours(_SCRIPTS[algorithm], args, clock)
        else:
            _train_sb3(algorithm, args, clock)
    seconds, in_buffer = np.subtract(clock.ticks[-1], clock.ticks[case.warm_up // args.num_envs])
    return case.measured / seconds, in_buffer / seconds, before + peak[0]


def _round(algorithm: str, device: str) -> list[tuple[float, float, float]]:
    """Our run and SB3's, in turns."""

    def contend(ours: bool, baton: Any) -> tuple[float, float, float]:
        try:
            return in_new_process(_run, algorithm, _CASES[algorithm], device, ours, baton)
        finally:
            baton.send(False)  # however this run ended, its peer must not wait for it

    batons = multiprocessing.Pipe()
    batons[1].send(True)  # ours goes first
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(contend, (True, False), batons))


def _main(args: _Args) -> None:
    rows = []
    for algorithm in args.algorithms:
        runs = np.array([_round(algorithm, args.device) for _ in range(args.rounds)])
        (speed, share, memory), (peer_speed, _, peer_memory) = np.median(runs, axis=0)
        ratios = runs[:, 0, 0] / runs[:, 1, 0]
        ratio = f"{np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"
        sizes = (f"{size / 1e6:,.0f}" for size in (memory, peer_memory))
        rows.append([algorithm.upper(), f"{speed:.0f}", f"{peer_speed:.0f}", ratio, f"{share:.1%}", *sizes])
    header = ["Script", "Steps/s", "SB3's", "Ratio (range of rounds)", "Time in our buffer", "Peak MB", "SB3's"]
    print(f"{args.device}: {hardware()}\n\n{table(header, rows)}")


if __name__ == "__main__":
    _main(cli.parse(_Args))
