"""The end of a sweep: a table, a plot of the curves, and the best trial's run folder.

Unlike `rl_utils.report`, this is for choosing among settings, so it shows pruned trials too. It leaves out failed ones.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np

from rl_utils._display import plots
from rl_utils._display.tables import Table, as_markdown
from rl_utils._display.terminal import command
from rl_utils.sweep._state import CURVES, RESULTS, SweepFolder
from rl_utils.sweep.planning import Trial

_Curves = dict[str, dict[str, list[np.ndarray]]]  # For each env and setting, each seed's rows of (step, score).


def report(script: Path, trials: list[Trial], folder: SweepFolder, errors: dict[int, str]) -> None:
    curves: _Curves = defaultdict(lambda: defaultdict(list))
    best_scores: dict[str, dict[int, float]] = defaultdict(dict)  # Scores of different envs cannot be ranked.
    for index, trial in enumerate(trials):
        curve = folder.evaluations(index)
        if len(curve) and index not in errors:
            curves[trial.env][trial.setting or "as given"].append(curve)
            best_scores[trial.env][index] = curve[:, 1].max()
    if not curves:
        return

    # Within each env, the best setting comes first.
    ranked = {
        env: dict(sorted(curves[env].items(), key=lambda item: -np.mean(_best_of_each(item[1]))))
        for env in sorted(curves)
    }
    lines = [as_markdown(_table(ranked)), ""]
    if errors:
        lines += [f"failed, and left out: {', '.join(f'trial {index}' for index in sorted(errors))}", ""]
    for by_trial in best_scores.values():
        index, score = max(by_trial.items(), key=lambda item: item[1])
        lines.append(f"best trial ({score:.2f}): {command(script, '--evaluate', folder.run_dir(index))}")
    (folder.path / RESULTS).write_text("\n".join(lines) + "\n", encoding="utf-8")

    settings = dict.fromkeys(setting for by_setting in ranked.values() for setting in by_setting)
    plots.learning_curves(ranked, [folder.path / CURVES], list(settings))
    print("", *lines, f"curves: {folder.path / CURVES}", sep="\n")


def _table(curves: _Curves) -> Table:
    rows = []
    for env, by_setting in curves.items():
        for setting, seeds in by_setting.items():
            last_steps = [curve[-1, 0] for curve in seeds]
            last_scores = [curve[-1, 1] for curve in seeds]
            cells = [
                env,
                setting,
                str(len(seeds)),
                _mean_and_std(_best_of_each(seeds)),
                _mean_and_std(last_scores),
                f"{np.mean(last_steps):,.0f}",
            ]
            rows.append(cells)
    return Table("Settings", ["Env", "Setting", "Seeds", "Best return", "Last return", "Steps"], rows, name_columns=2)


def _best_of_each(seeds: list[np.ndarray]) -> list[float]:
    return [curve[:, 1].max() for curve in seeds]


def _mean_and_std(scores: list[float]) -> str:
    return f"{np.mean(scores):.2f} +/- {np.std(scores):.2f}"
