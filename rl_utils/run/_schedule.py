"""Where a run stands, and when its evaluations and checkpoints fall."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Schedule:
    total: int
    eval_frequency: int | None
    checkpoint_frequency: int
    step: int = 0
    stopped: bool = False  # by the script, before its steps ran out
    checkpointed: int = 0  # the step of the last checkpoint
    anchor: tuple[int, float] = (0, 0.0)  # the step at which the run was last extended, and the progress there
    evaluations: list[tuple[int, float]] = field(default_factory=list)  # (step, mean score); -inf if it was skipped
    episode_returns: list[tuple[int, list[float]]] = field(default_factory=list)  # (step, the score of each episode)
    success_rates: list[tuple[int, float]] = field(default_factory=list)  # empty if the env reports no success

    @property
    def at_end(self) -> bool:
        return self.stopped or self.step >= self.total

    @property
    def evaluation_due(self) -> bool:
        evaluated, every = self.evaluations[-1][0] if self.evaluations else 0, self.eval_frequency
        periodic = every is not None and self.step // every > evaluated // every
        return self.step > evaluated and (periodic or self.at_end)

    @property
    def checkpoint_due(self) -> bool:
        return self.at_end or self.step // self.checkpoint_frequency > self.checkpointed // self.checkpoint_frequency

    @property
    def has_unsaved_evaluation(self) -> bool:
        return bool(self.evaluations) and self.evaluations[-1][0] == self.step > self.checkpointed

    def progress_at(self, step: int) -> float:
        anchor, progress = self.anchor
        return min(progress + (1 - progress) * (step - anchor) / max(self.total - anchor, 1), 1.0)

    def status(self) -> dict[str, Any]:
        """Its part of `status.json`."""
        scored = [entry for entry in self.evaluations if math.isfinite(entry[1])]
        details = {"episode_returns": self.episode_returns, "success_rates": self.success_rates}
        return {"step": self.step, "evaluations": scored, **details}

    def state_dict(self) -> dict[str, Any]:
        names = ("step", "total", "stopped", "anchor", "evaluations", "episode_returns", "success_rates")
        return {name: getattr(self, name) for name in names} | {"progress": self.progress_at(self.step)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.step = self.checkpointed = saved["step"]
        self.evaluations, self.episode_returns = saved["evaluations"], saved["episode_returns"]
        self.success_rates = saved["success_rates"]
        extended = saved["total"] != self.total
        self.anchor = (self.step, saved["progress"]) if extended else saved["anchor"]
        self.stopped = saved["stopped"] and not extended
