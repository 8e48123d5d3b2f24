"""The returns of a run's training episodes, from its TensorBoard event files."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from rl_utils._files.run_folder import EVENTS
from rl_utils.report._groups import Group

_POINTS = 50  # on a curve

# Decoding each event of 1,000 long runs takes many minutes, so we search the files for the one kind that we need.
# Our scripts and CleanRL's both write it as these fields of a protocol buffer, each of which begins with a key byte.
_EPISODE = re.compile(
    rb"""
    \x09 .{8}                            # the time
    \x10 ([\x80-\xff]{0,8} [\x00-\x7f])  # the step: 7 bits a byte, lowest first; the top bit says that more follow
    \x2a . \x0a\x1d                      # the summary and its first value, each with its length
    \x0a\x16 charts/episodic_return      # the value's tag
    \x15 (.{4})                          # the return, as a float32
    """,
    re.VERBOSE | re.DOTALL,
)
_STEP_BYTES = 9


def training_curves(groups: list[Group]) -> tuple[dict[str, dict[str, list[np.ndarray]]], list[str]]:
    """For each env and group, each seed's rows of (step, mean return); and notes on the runs that have no curve."""
    panels: dict[str, dict[str, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
    notes = []
    for group in groups:
        runs, lacking = group.all_runs(), 0
        for run in runs:
            try:
                curve = mean_returns(*read_episodes(run.folder), last_step=run.steps)
            except OSError:
                curve = np.empty((0, 2))
            if len(curve):
                panels[run.env][group.name].append(curve)
            else:
                lacking += 1
        if lacking:
            notes.append(
                f"{group.name} has no training curve for {lacking} of its {len(runs)} runs: "
                "they have no readable event file with training episodes."
            )
    return dict(sorted(panels.items())), notes


def read_episodes(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """The step at which each logged episode ended, and its return. A resumed run has several files."""
    found = [episode for path in sorted(folder.glob(EVENTS)) for episode in _EPISODE.findall(path.read_bytes())]
    episodes = np.array(found, dtype=[("step", f"S{_STEP_BYTES}"), ("return", "S4")])  # Short steps get zero bytes.
    fields = episodes.view([("step", np.uint8, _STEP_BYTES), ("return", "<f4")])
    digits = fields["step"] & 0x7F  # (episodes, bytes), in base 128
    steps = digits @ 128 ** np.arange(_STEP_BYTES, dtype=np.int64)
    return steps, fields["return"]


def mean_returns(steps: np.ndarray, returns: np.ndarray, last_step: int) -> np.ndarray:
    """Cut the run into equal intervals. A row has an interval's last step, and the mean of the episodes that end in it.

    Seeds of one length thus share their steps. An interval in which no episode ends has no row.
    """
    counted = (steps <= last_step) & np.isfinite(returns)
    ends = np.arange(1, _POINTS + 1) * last_step // _POINTS
    intervals = np.searchsorted(ends, steps[counted])
    counts = np.bincount(intervals, minlength=_POINTS)
    sums = np.bincount(intervals, weights=returns[counted], minlength=_POINTS)
    filled = counts > 0
    return np.column_stack([ends[filled], sums[filled] / counts[filled]])
