"""The plots of reports, sweeps and the manual. Each function takes plain numbers, and writes the files it is given."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure  # pyplot would look for a display
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from rl_utils._display.escaping import printable
from rl_utils.errors import notice

_STYLE: Any = {
    # Names come from users, and a dollar sign or an underscore in one is no formula.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.3,
    "legend.frameon": False,
}
_COLOURS = 10
_DASHES = ("-", "--", ":")
MOST_GROUPS = _COLOURS * len(_DASHES)  # More could not be told apart.
MOST_PANELS = 120  # The ALE has about a hundred games.

# Sizes are in inches.
_LINE_HEIGHT = 0.2
_CHARACTER_WIDTH = 0.075
_LEFT_MARGIN, _RIGHT_MARGIN, _BOTTOM_MARGIN = 0.85, 0.2, 0.5  # of a panel, for its numbers and labels


class Estimate(NamedTuple):
    """A value, and the ends of its interval if it has one."""

    value: float
    low: float | None = None
    high: float | None = None


class RunCurve(NamedTuple):
    """One run. Each array has rows of (step, score)."""

    label: str
    training: np.ndarray
    evaluations: np.ndarray


def mean_curve(seeds: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The steps, and at each the mean and sample standard deviation over seeds. A seed has rows of (step, score).

    Seeds that were evaluated at different steps are interpolated. None counts before its first evaluation or after
    its last, so a seed that was stopped early drops out of the mean. One seed alone has a deviation of NaN.
    """
    steps = np.unique(np.concatenate([seed[:, 0] for seed in seeds]))
    scores = np.array([np.interp(steps, seed[:, 0], seed[:, 1], left=np.nan, right=np.nan) for seed in seeds])
    present = np.ma.masked_invalid(scores)  # (seeds, steps)
    return steps, present.mean(axis=0).filled(np.nan), present.std(axis=0, ddof=1).filled(np.nan)


@matplotlib.rc_context(_STYLE)
def learning_curves(
    panels: Mapping[str, Mapping[str, Sequence[np.ndarray]]],
    paths: Sequence[Path],
    groups: Sequence[str],
    measure: str = "evaluation return",
) -> None:
    """A panel for each env, with a line and a band for each group in it.

    panels: for each env and group, each seed's rows of (step, score).
    groups: the names of all groups, in the order of the legend. A group's colour follows from its place here.
    """
    present = [name for name in groups if any(name in panel for panel in panels.values())]
    shown = _at_most(present, MOST_GROUPS, "groups", paths)
    styles = {name: _line_style(index) for index, name in enumerate(groups) if name in shown}
    envs = [env for env in panels if styles.keys() & panels[env].keys()]
    envs = _at_most(envs, MOST_PANELS, "envs", paths)

    columns = len(envs) if len(envs) <= 3 else math.ceil(math.sqrt(len(envs)))
    rows = math.ceil(len(envs) / columns)
    width = max(3.4 * columns, 6.4)
    labels = [_wrap(name, width - 1) for name in shown]
    # The legend lies below the panels, in as many columns as fit, and the figure grows to hold it.
    widest = max(len(line) for label in labels for line in label.splitlines() or [""]) * _CHARACTER_WIDTH + 0.8
    legend_columns = min(max(int(width / widest), 1), len(labels))
    legend_lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / legend_columns)
    legend_height = _LINE_HEIGHT * (legend_lines + 2)

    # We place the panels ourselves, since Matplotlib's own layout takes longer than drawing them.
    axes_width = width / columns - _LEFT_MARGIN - _RIGHT_MARGIN
    axes_height = 2.8 if len(envs) == 1 else 1.9
    titles = [_wrap(env, axes_width + _RIGHT_MARGIN) for env in envs]
    title_height = _LINE_HEIGHT * (1.5 + max(title.count("\n") for title in titles))
    height = rows * (title_height + axes_height + _BOTTOM_MARGIN) + legend_height
    figure = Figure(figsize=(width, height))
    figure.set_layout_engine("none")  # whatever the user's matplotlibrc says
    figure.subplots_adjust(
        left=_LEFT_MARGIN / width,
        right=1 - _RIGHT_MARGIN / width,
        bottom=(legend_height + _BOTTOM_MARGIN) / height,
        top=1 - title_height / height,
        wspace=(_LEFT_MARGIN + _RIGHT_MARGIN) / axes_width,
        hspace=(title_height + _BOTTOM_MARGIN) / axes_height,
    )

    for index, env in enumerate(envs):
        axes = figure.add_subplot(rows, columns, index + 1)
        for name, seeds in panels[env].items():
            if name in styles:
                _draw_band(axes, seeds, styles[name])
        axes.set_title(titles[index], y=1)  # Without a y, Matplotlib measures every tick to find one.
        _count_steps(axes, labelled=index + columns >= len(envs))
        if index % columns == 0:
            axes.set_ylabel(measure)

    handles = [Line2D([], [], **styles[name]) for name in shown]
    legend = figure.legend(
        handles,
        ["x"] * len(labels),
        loc="lower center",
        ncols=legend_columns,
        title="mean ± standard deviation over seeds",
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)  # Given at once, a label that starts with an underscore would be dropped.
    _save(figure, paths)


def _draw_band(axes: Axes, seeds: Sequence[np.ndarray], style: dict[str, Any]) -> None:
    steps, mean, std = mean_curve(seeds)
    if len(steps) == 1:  # A line and a band through one point would not show.
        axes.errorbar(steps, mean, yerr=np.nan_to_num(std), marker="o", markersize=4, **style)
    else:
        axes.plot(steps, mean, marker="." if len(steps) <= 20 else "", **style)
        axes.fill_between(steps, mean - std, mean + std, color=style["color"], alpha=0.18, linewidth=0)


@matplotlib.rc_context(_STYLE)
def intervals(groups: Mapping[str, Mapping[str, Estimate]], paths: Sequence[Path], score_name: str) -> None:
    """A panel for each measure, with a row for each group: a bar for the interval, and a mark at the estimate."""
    names = _at_most(list(groups), MOST_GROUPS, "groups", paths)
    measures = list(groups[names[0]])
    labels = [_wrap(name, 3) for name in names]
    label_width = max(len(line) for label in labels for line in label.splitlines() or [""]) * _CHARACTER_WIDTH
    row_height = _LINE_HEIGHT * (1 + max(label.count("\n") + 1 for label in labels))
    figure = Figure(figsize=(label_width + 2.3 * len(measures), 0.9 + row_height * len(names)), layout="constrained")

    panels = figure.subplots(1, len(measures), sharey=True, squeeze=False)[0]
    for axes, measure in zip(panels, measures, strict=True):
        for row, name in enumerate(names):
            value, low, high = groups[name][measure]
            if low is not None and high is not None:
                axes.barh(row, high - low, left=low, height=0.6, color="C0", alpha=0.6)
            axes.vlines(value, row - 0.3, row + 0.3, color="black", linewidth=1.2)
        axes.set_title(measure)
        axes.use_sticky_edges = False  # Otherwise the lowest bar would touch the axis.
        axes.margins(x=0.1)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.grid(False, axis="y")
        axes.tick_params(axis="y", length=0)
    panels[0].set_yticks(range(len(names)), labels)
    panels[0].set_ylim(len(names) - 0.5, -0.5)  # The first group is at the top, as in the table.
    figure.supxlabel(f"{score_name}, with 95% interval", fontsize="medium")
    _save(figure, paths)


@matplotlib.rc_context(_STYLE)
def single_runs(
    runs: Sequence[RunCurve], paths: Sequence[Path], *, window: int, references: Mapping[str, float], title: str
) -> None:
    """Each run on its own: a running mean of `window` training episodes, and its evaluations as dots.

    Runs with one label share a colour. A window of 0 draws the evaluations only. References are level lines.
    """
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    colours: dict[str, str] = {}
    legend = {}
    for label, training, evaluations in runs:
        colour = colours.setdefault(label, _line_style(len(colours))["color"])
        if window:
            steps, scores = training.T
            means = [scores[max(end - window, 0) : end].mean() for end in range(1, len(scores) + 1)]
            (line,) = axes.plot(steps, means, color=colour, linewidth=1)
            legend[f"{label}, last {window} training episodes"] = line
        steps, scores = evaluations.T
        (line,) = axes.plot(steps, scores, "o" if window else ".-", color=colour, markersize=5, linewidth=1)
        legend[f"{label}, evaluation"] = line
    for index, (label, score) in enumerate(references.items()):
        legend[label] = axes.axhline(score, color="gray", linestyle=("--", ":", "-.")[index % 3], linewidth=1)
    axes.set(title=title, ylabel="return")
    _count_steps(axes, labelled=True)
    axes.legend(legend.values(), legend.keys(), frameon=True)
    _save(figure, paths)


def _line_style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % _COLOURS}", "linestyle": _DASHES[index // _COLOURS % len(_DASHES)], "linewidth": 1.4}


def _count_steps(axes: Axes, labelled: bool) -> None:
    """Make the horizontal axis run from 0, in short numbers such as 50k and 10M."""
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if labelled:
        axes.set_xlabel("steps")


def _wrap(name: str, inches: float) -> str:
    return textwrap.fill(printable(name), int(inches / _CHARACTER_WIDTH), break_on_hyphens=False)


def _at_most(names: Sequence[str], limit: int, what: str, paths: Sequence[Path]) -> list[str]:
    if len(names) > limit:
        notice(f"{paths[0].name} shows only the first {limit} of {len(names)} {what}")
    return list(names[:limit])


def _save(figure: Figure, paths: Sequence[Path]) -> None:
    if figure.get_constrained_layout():  # That takes longer than drawing, so it is done once for all the files.
        figure.draw_without_rendering()
    figure.set_layout_engine(None)
    for path in paths:
        # Without a date in it, the same data gives the same file.
        figure.savefig(path, dpi=130, metadata={"CreationDate": None} if path.suffix == ".pdf" else None)
