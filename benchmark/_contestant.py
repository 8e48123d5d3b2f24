"""One run of a race: it trains in the turns that `_race` gives it, and then reports. It also runs on old releases."""

import contextlib
import importlib
import io
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmark._common import peak_growth, resident
from rl_utils.envs import Envs

_BUFFER_METHODS = ("add", "sample", "update_priorities", "compute_returns_and_advantage")


class _Finished(BaseException):
    """The last step has been timed, and the run's checkpoint is of no interest."""


class _Clock:
    """Notes when each step of the envs begins, and how long the buffer and the envs have taken by then."""

    def __init__(self, warm_up: int, turn: int, total: int) -> None:
        self.ticks: list[tuple[float, float, float]] = []
        self._warm_up, self._turn, self._total = warm_up, turn, total
        self._spent = {"buffer": 0.0, "envs": 0.0}
        self._waited = 0.0

    def ticking(self, step: Callable[..., Any]) -> Callable[..., Any]:
        charged = self.charging(step, "envs")

        def wrapper(*arguments: Any) -> Any:
            now, timed = time.perf_counter(), len(self.ticks) - self._warm_up
            self.ticks.append((now - self._waited, self._spent["buffer"], self._spent["envs"]))
            if len(self.ticks) > self._total:
                raise _Finished
            # Even the warm-up takes turns: torch processes that compete for cores slow each other many times over.
            if len(self.ticks) == 1 or (timed >= 0 and timed % self._turn == 0):
                print("null", file=sys.__stdout__, flush=True)
                input()
                self._waited += time.perf_counter() - now
            return charged(*arguments)

        return wrapper

    def charging(self, method: Callable[..., Any], account: str = "buffer") -> Callable[..., Any]:
        def wrapper(*arguments: Any, **options: Any) -> Any:
            began = time.perf_counter()
            result = method(*arguments, **options)
            self._spent[account] += time.perf_counter() - began
            if isinstance(result, Iterator):  # A generator does its work batch by batch.
                return iter(self.charging(lambda: next(result, None)), None)
            return result

        return wrapper


def _train_ours(script: Any, args: Any, clock: _Clock) -> None:
    buffer = getattr(script, "CompressedReplayBuffer", None) or script.CompressedRolloutBuffer
    methods = [name for name in _BUFFER_METHODS if hasattr(buffer, name)] + ["get"] * (not hasattr(buffer, "sample"))
    timed: dict[str, Any] = {name: clock.charging(getattr(buffer, name)) for name in methods}
    with (
        mock.patch.multiple(buffer, **timed),
        mock.patch.object(Envs, "step", clock.ticking(Envs.step)),
        tempfile.TemporaryDirectory() as args.run_dir,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        script.train(args)


def _leave_out(trick: str, script: Any) -> None:
    """Put plain torch in the place of one of the things that make the scripts faster."""
    if trick == "PatchEncoder":
        script.PatchEncoder = torch.nn.Sequential
    elif trick == "channels last":
        script.scale_pixels = lambda frames, pixel_range=None: frames / 255
        script.fastest_layout = lambda network, device: network.to(device)
    elif trick == "flushing denormals":
        mock.patch.object(torch, "set_flush_denormal").start()
    else:
        raise ValueError(f"there is no trick called {trick}")


def _train_sb3(algorithm: str, args: Any, clock: _Clock) -> None:
    from benchmark import _sb3  # here, so that its imports count against its memory and not ours

    model = getattr(_sb3, algorithm)(args)
    model.env.step = clock.ticking(model.env.step)
    model.learn(args.total_timesteps)


def _device_bytes(device: torch.device) -> int | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return torch.mps.driver_allocated_memory() if device.type == "mps" else None


def _main(job: dict[str, Any]) -> None:
    script = importlib.import_module(f"cleanrl_compressed.{job['script']}")
    if job["without"]:
        _leave_out(job["without"], script)
    args = script.Args(**job["flags"], eval_episodes=0)
    warm_up, length, turn = (job[name] // args.num_envs for name in ("warm_up", "round", "turn"))
    clock = _Clock(warm_up, turn, total=warm_up + job["rounds"] * length)
    with peak_growth() as peak, contextlib.suppress(_Finished):
        before = resident()
        if job["sb3"]:
            _train_sb3(job["script"].split("_")[0], args, clock)
        else:
            _train_ours(script, args, clock)
    seconds, in_buffer, in_envs = np.diff(clock.ticks[warm_up::length], axis=0).T
    result = {
        "speeds": (job["round"] / seconds).tolist(),
        "in_buffer": in_buffer.sum() / seconds.sum(),
        "in_envs": in_envs.mean() / job["round"],
        "peak_bytes": before + peak[0],
        "device_bytes": _device_bytes(torch.device(args.device)),
    }
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]))
