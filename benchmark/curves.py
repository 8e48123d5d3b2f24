"""Draw learning curves from run folders: training games as a running mean, and evaluations as dots.

python -m benchmark.curves pong.png DQN=runs/pong --reference random=-20.7 --title Pong
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tyro
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rl_utils import cli


@dataclass
class _Args:
    """Draw learning curves from run folders."""

    out: tyro.conf.Positional[Path]
    """the picture to write"""
    runs: tyro.conf.Positional[tuple[str, ...]]
    """LABEL=FOLDER; runs with one label share a colour"""
    reference: tuple[str, ...] = ()
    """LABEL=SCORE, drawn as a level line"""
    title: str = ""
    """the picture's title"""
    window: int = 20
    """training games in the running mean; 0 draws evaluations only"""


def _main(args: _Args) -> None:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    colours: dict[str, str] = {}
    for label, folder in (run.split("=", 1) for run in args.runs):
        events = EventAccumulator(folder, size_guidance={"scalars": 0}).Reload()
        prefix = "_" if label in colours else ""  # keeps repeats out of the legend
        colour = colours.setdefault(label, f"C{len(colours)}")
        if args.window:
            steps, scores = np.array([(e.step, e.value) for e in events.Scalars("charts/episodic_return")]).T
            means = [scores[max(end - args.window, 0) : end].mean() for end in range(1, len(scores) + 1)]
            axes.plot(steps, means, color=colour, lw=1, label=f"{prefix}{label}, last {args.window} training games")
        steps, scores = np.array([(e.step, e.value) for e in events.Scalars("eval/mean_return")]).T
        style = "o" if args.window else ".-"
        axes.plot(steps, scores, style, color=colour, ms=5, lw=1, label=f"{prefix}{label}, evaluation")
    for (label, score), dashes in zip((line.split("=") for line in args.reference), ("--", ":", "-."), strict=False):
        axes.axhline(float(score), color="gray", ls=dashes, lw=1, label=label)
    axes.set(title=args.title, xlabel="steps", ylabel="return", xlim=0)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.legend(fontsize=8)
    figure.savefig(args.out, dpi=100)


if __name__ == "__main__":
    _main(cli.parse(_Args))
