"""The end of a sweep: a table, a plot of the curves, and the best trial's run folder."""

import re
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from rl_utils._folder import read_status
from rl_utils._process import command
from rl_utils.sweep._plan import Trial

_Curves = dict[tuple[str, str], list[np.ndarray]]  # (env, setting) -> for each seed, rows of (step, score)


def _table(curves: _Curves) -> str:
    lines = ["| Env | Setting | Seeds | Best return | Last return | Steps |", "|---|---|---|---|---|---|"]
    best = {key: [curve[:, 1].max() for curve in seeds] for key, seeds in curves.items()}
    for key in sorted(curves, key=lambda key: (key[0], -np.mean(best[key]))):
        steps, last = np.array([curve[-1] for curve in curves[key]]).T
        scores = " | ".join(f"{np.mean(values):.2f} +/- {np.std(values):.2f}" for values in (best[key], last))
        lines.append(f"| {key[0]} | {key[1] or 'as given'} | {len(last)} | {scores} | {steps.mean():,.0f} |")
    return "\n".join(lines)


def _plot(curves: _Curves, path: Path) -> None:
    envs = sorted({env for env, _ in curves})
    figure = Figure(figsize=(6.4, 4 * len(envs)), layout="constrained")
    for env, axes in zip(envs, figure.subplots(len(envs), squeeze=False)[:, 0], strict=True):
        for (_, setting), seeds in (item for item in curves.items() if item[0][0] == env):
            by_step = defaultdict(list)  # pruned seeds end early, so average those that got to each step
            for step, score in np.concatenate(seeds):
                by_step[step].append(score)
            steps = sorted(by_step)
            mean, spread = (np.array([measure(by_step[step]) for step in steps]) for measure in (np.mean, np.std))
            axes.plot(steps, mean, marker=".", label=setting or "as given")
            axes.fill_between(steps, mean - spread, mean + spread, alpha=0.2)
        axes.set(title=env, xlabel="steps", ylabel="evaluation return (mean and spread over seeds)")
        axes.legend()
    figure.savefig(path, dpi=110)


def report(script: Path, trials: list[Trial], results: list[Any], folder: Path) -> None:
    curves: _Curves = defaultdict(list)
    best: dict[str, tuple[float, Any]] = {}
    for result in results:
        trial, evaluations = trials[result.config["trial"]], result.metrics.get("evaluations")
        if evaluations and result.checkpoint:
            curves[trial.env_id, trial.setting].append(np.array(evaluations))
            score = max(score for _, score in evaluations)
            if trial.env_id not in best or score > best[trial.env_id][0]:
                best[trial.env_id] = score, result.checkpoint
    if not curves:
        return
    table = _table(curves)
    (folder / "results.md").write_text(table + "\n", encoding="utf-8")
    _plot(curves, folder / "curves.png")
    print(f"\n{table}\n\ncurves: {folder / 'curves.png'}")
    for env_id, (score, checkpoint) in best.items():  # scores of different envs cannot be ranked together
        target = folder / ("best" if len(best) == 1 else "best-" + re.sub(r"[^\w.-]", "-", env_id))
        if not target.exists() or _differs(target, Path(checkpoint.path)):
            shutil.rmtree(target, ignore_errors=True)
            checkpoint.to_directory(target)
        print(f"best trial ({score:.2f}): {command(script, '--evaluate', target)}")


def _differs(copy: Path, original: Path) -> bool:
    """Whether the copy is of another trial. One of the same trial is kept: the user may have trained it further."""
    return read_status(copy).get("id") != read_status(original).get("id")
