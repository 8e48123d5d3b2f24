"""Watching a run: averaged metrics, the progress bar, non-finite losses and the buffer's memory."""

import math
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from numba.core import event as numba_events
from tqdm import tqdm

from rl_utils._display.terminal import format_bytes
from rl_utils.errors import UserError, notice
from rl_utils.hardware import machine
from rl_utils.run._metrics import Metrics

_STEPS_PER_POINT = 1000
_SECONDS_PER_LINE = 10
_SECONDS_OF_PACE = 10  # The speed that is shown is the mean over about this long.
_WARM_UP_ITERATIONS = 10  # Code is compiled in these: at the start, and again when updates begin.
_FORECAST_FROM = 2000  # transitions: enough to outweigh the clips that are still open


class Monitor:
    def __init__(
        self,
        metrics: Metrics,
        buffer: Any,
        scores: deque[float],
        step: int,
        total: int,
        updates_after: int,
        is_rollout: bool,
    ) -> None:
        self._metrics, self._buffer, self._scores, self._total = metrics, buffer, scores, total
        self._updates_after = updates_after if updates_after < total else 0
        self._sums: dict[str, Any] = {}
        self._counts: dict[str, int] = {}
        self._step = self._point_step = step
        self._paused_seconds = 0.0
        # Numba compiles each kernel at its first use, which takes seconds after a fresh install.
        self._cleanup = ExitStack()
        self._compiling = numba_events.TimingListener()
        self._cleanup.enter_context(numba_events.install_listener("numba:compiler_lock", self._compiling))
        self._warm_up_left = _WARM_UP_ITERATIONS
        self._point_time = self._shown_time = self._iteration_start = self._clock()
        self._pace = deque([(step, self._shown_time)])  # the step and the time at each recent showing
        self._forecast_due = hasattr(buffer, "capacity")
        # A rollout is emptied after each update, which is when a line is most often due. Its size at that
        # moment says nothing of the memory that it needs, so the last full rollout's is given instead.
        self._is_rollout = is_rollout
        self._full_rollout_sizes: tuple[int, int] | None = None
        self._bar = None
        if sys.stderr.isatty():
            layout = "{percentage:3.0f}%|{bar}| {n:,}/{total:,}: {desc}"
            self._bar = tqdm(total=total, initial=step, bar_format=layout, dynamic_ncols=True)

    def add(self, scalars: dict[str, Any]) -> None:
        for tag, value in scalars.items():
            if isinstance(value, torch.Tensor) and not value.is_cpu:
                value = value.detach()  # summed on the device and read later: reading now would wait for the GPU
            else:
                value = self._finite(tag, value.item() if isinstance(value, torch.Tensor) else float(value))
            self._sums[tag] = self._sums.get(tag, 0.0) + value
            self._counts[tag] = self._counts.get(tag, 0) + 1

    def advance(self, step: int, episodes: list[tuple[float, int]]) -> None:
        self._restart_pace_if_needed(step)
        self._step = step
        if self._is_rollout and len(self._buffer) == self._buffer.capacity:
            self._full_rollout_sizes = self._present_sizes()
        if episodes:  # A curve has one point a step, so episodes that end together are averaged
            self._scores.extend(score for score, _ in episodes)
            score, length = (sum(column) / len(episodes) for column in zip(*episodes, strict=True))
            self._metrics.write(step, {"charts/episodic_return": score, "charts/episodic_length": length})
        if step // _STEPS_PER_POINT > self._point_step // _STEPS_PER_POINT:
            self.flush()
        if self._clock() - self._shown_time > (0.5 if self._bar else _SECONDS_PER_LINE) or step >= self._total:
            self._show()

    def flush(self) -> None:
        """Write the means since the last point. Raises if a loss among them was not finite."""
        if self._step == self._point_step:
            return
        now = self._clock()
        point = {tag: self._finite(tag, float(total) / self._counts[tag]) for tag, total in self._sums.items()}
        point["charts/SPS"] = (self._step - self._point_step) / (now - self._point_time)
        if sizes := self._sizes():
            point["buffer/megabytes"], point["buffer/uncompressed_megabytes"] = (size / 1e6 for size in sizes)
        self._metrics.write(self._step, point)
        self._sums, self._counts, self._point_step, self._point_time = {}, {}, self._step, now
        if self._forecast_due and sizes and len(self._buffer) >= _FORECAST_FROM:
            self._forecast(self._buffer.nbytes)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps evaluations and checkpoints out of the steps per second."""
        start = self._clock()
        yield
        self._paused_seconds += self._clock() - start

    def close(self) -> None:
        self._cleanup.close()
        if self._bar:
            self._bar.close()

    def _clock(self) -> float:
        """Seconds of training: the clock stands still during evaluations, checkpoints and Numba's compiling."""
        compiling_seconds = self._compiling.duration if self._compiling.done else 0.0
        return time.perf_counter() - self._paused_seconds - compiling_seconds

    def _restart_pace_if_needed(self, step: int) -> None:
        """Forget the speed so far if it says nothing about the steps to come."""
        now = self._clock()
        # `torch.compile` and a GPU's libraries do not say when they work, but they make an early iteration very long.
        has_stalled = self._warm_up_left > 0 and now - self._iteration_start > _SECONDS_OF_PACE
        updates_begin = self._step < self._updates_after <= step
        if updates_begin or (has_stalled and step < self._total):
            self._pace = deque([(step, now)])
        self._warm_up_left = _WARM_UP_ITERATIONS if updates_begin else self._warm_up_left - 1
        self._iteration_start = now

    def _finite(self, tag: str, value: float) -> float:
        if tag.endswith("loss") and not math.isfinite(value):
            raise UserError(
                f"{tag} became {value} near step {self._step:,}, so training stopped; the last checkpoint is untouched"
            )
        return value

    def _sizes(self) -> tuple[int, int] | None:
        """The buffer's bytes, and what they would be uncompressed."""
        return self._full_rollout_sizes or self._present_sizes()

    def _present_sizes(self) -> tuple[int, int] | None:
        if hasattr(self._buffer, "uncompressed_nbytes"):
            return self._buffer.nbytes, self._buffer.uncompressed_nbytes
        return None

    def _forecast(self, used: int) -> None:
        self._forecast_due = False
        held = len(self._buffer)
        final = min(self._buffer.capacity, held + self._total - self._step)
        size, room = used / held * final, used + machine.available_memory()
        message = f"the buffer should reach about {format_bytes(size)} with {final:,} transitions"
        if size > room:
            notice(f"warning: {message}, but only {format_bytes(room)} is available: shrink it, or compress harder")
        elif final > held:
            notice(message)

    def _show(self) -> None:
        now = self._clock()
        while len(self._pace) > 1 and now - self._pace[1][1] >= _SECONDS_OF_PACE:
            self._pace.popleft()
        earlier_step, earlier_time = self._pace[0]
        if earlier_step == self._step:  # The pace has just been restarted, and is not known yet.
            return
        rate = (self._step - earlier_step) / (now - earlier_time)
        self._pace.append((self._step, now))
        self._shown_time = now

        step = min(self._step, self._total)
        if step < self._updates_after:
            parts = [f"updates begin in {tqdm.format_interval((self._updates_after - step) / rate)}"]
        else:
            parts = [f"{tqdm.format_interval((self._total - step) / rate)} left"]
        parts.append(f"{rate:,.0f} steps/s")
        if self._scores:
            parts.append(f"score {sum(self._scores) / len(self._scores):.1f}")
        if sizes := self._sizes():
            parts.append(f"buffer {format_bytes(sizes[0])} (uncompressed {format_bytes(sizes[1])})")
        if self._bar:
            self._bar.set_description_str(", ".join(parts), refresh=False)
            self._bar.update(step - self._bar.n)
        else:
            print(f"step {step:,}/{self._total:,}: {', '.join(parts)}", flush=True)
