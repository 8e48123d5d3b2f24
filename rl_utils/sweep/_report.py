"""The end of a sweep: a table, a plot of the curves, and the best trial's run folder."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from rl_utils._terminal import command
from rl_utils.sweep._plan import Trial
from rl_utils.sweep._state import SweepFolder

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


def report(script: Path, trials: list[Trial], folder: SweepFolder) -> None:
    curves: _Curves = defaultdict(list)
    scores: dict[str, dict[int, float]] = defaultdict(dict)  # by env: scores of different envs cannot be ranked
    for index, trial in enumerate(trials):
        if len(curve := folder.evaluations(index)):
            curves[trial.env_id, trial.setting].append(curve)
            scores[trial.env_id][index] = curve[:, 1].max()
    if not curves:
        return
    lines = [_table(curves), ""]
    for by_trial in scores.values():
        best, score = max(by_trial.items(), key=lambda item: item[1])
        lines.append(f"best trial ({score:.2f}): {command(script, '--evaluate', folder.run_dir(best))}")
    (folder.path / "results.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    _plot(curves, folder.path / "curves.png")
    print("", *lines, f"curves: {folder.path / 'curves.png'}", sep="\n")
