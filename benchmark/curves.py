"""Draw learning curves from run folders: training episodes as a running mean, and evaluations as dots.

python -m benchmark.curves pong.png DQN=runs/pong --reference random=-20.7 --title Pong
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rl_utils import cli
from rl_utils._display import plots
from rl_utils._display.terminal import short_errors
from rl_utils.errors import UserError


@dataclass
class _Args:
    """Draw learning curves from run folders."""

    out: tyro.conf.Positional[Path]
    """the image to write"""
    runs: tyro.conf.Positional[tuple[str, ...]]
    """LABEL=FOLDER; runs with one label share a colour"""
    reference: tuple[str, ...] = ()
    """LABEL=SCORE, drawn as a level line"""
    title: str = ""
    """the image's title"""
    window: int = 20
    """training episodes in the running mean; 0 draws evaluations only"""


def _read(label: str, folder: str) -> plots.RunCurve:
    events = EventAccumulator(folder, size_guidance={"scalars": 0}).Reload()  # A size of 0 keeps every point.

    def rows(tag: str) -> np.ndarray:
        logged = events.Scalars(tag) if tag in events.Tags()["scalars"] else []
        return np.reshape([(event.step, event.value) for event in logged], (-1, 2))

    curve = plots.RunCurve(label, rows("charts/episodic_return"), rows("eval/mean_return"))
    if len(curve.training) == len(curve.evaluations) == 0:
        raise UserError(f"{folder} has no TensorBoard events with scores")
    return curve


def _main(args: _Args) -> None:
    runs = [_read(*run.split("=", 1)) for run in args.runs]
    pairs = (line.rsplit("=", 1) for line in args.reference)
    references = {label: float(score) for label, score in pairs}
    plots.single_runs(runs, [args.out], window=args.window, references=references, title=args.title)


if __name__ == "__main__":
    with short_errors():
        _main(cli.parse(_Args))
