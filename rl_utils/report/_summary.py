"""What a report says: scores for each env, scores over suites, and what a reader must know before quoting them."""

import itertools
import json
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from rl_utils._display.plots import Estimate
from rl_utils._display.tables import Table
from rl_utils.report import _cleanrl, _statistics
from rl_utils.report._groups import Group
from rl_utils.report._references import References, some

# The bootstrap's variance of a mean of n seeds is too small by a factor of (n - 1) / n, and its tails are too short.
_ENOUGH_SEEDS = 5
_MOST_COMPARED = 12  # groups, which make 66 pairs

Record = dict[str, Any]  # one row of a CSV file


class Aggregate(NamedTuple):
    """One group's normalised scores over the envs of one suite."""

    name: str
    suite: str
    scores: dict[str, list[float]]
    """For each env, a score for each seed."""
    estimates: dict[str, Estimate]

    @property
    def seeds(self) -> dict[str, int]:
        return {env: len(scores) for env, scores in self.scores.items()}


def env_scores(groups: list[Group], references: References) -> list[Record]:
    """A record for each env and group, with the groups of one env next to each other."""
    records = []
    for group in groups:
        for env, runs in group.runs.items():
            final_mean, final_std = _statistics.mean_and_std([run.final for run in runs])
            best_mean, best_std = _statistics.mean_and_std([run.best for run in runs])
            rates = [run.success_rate for run in runs if run.success_rate is not None]
            # A mean over only the seeds that have a rate could leave out those that never succeeded.
            success_mean, success_std = _statistics.mean_and_std(rates) if len(rates) == len(runs) else (None, None)
            reference = references.by_env.get(env)
            normalised = reference.normalise(final_mean) if reference else None
            record = {
                "env_id": env,
                "group": group.name,
                "seeds": len(runs),
                "fewest_steps": min(run.steps for run in runs),
                "most_steps": max(run.steps for run in runs),
                "final_mean": final_mean,
                "final_sd": final_std,
                "final_human_normalised": normalised if reference and reference.is_built_in else None,
                "best_evaluation_mean": best_mean,
                "best_evaluation_sd": best_std,
                "final_success_rate_mean": success_mean,
                "final_success_rate_sd": success_std,
                "final_normalised": normalised,
            }
            records.append(record)
    return sorted(records, key=lambda record: record["env_id"])


def env_table(records: list[Record], references: References) -> Table:
    optional = ["Success rate", references.score_name.capitalize()]
    columns = ["Env", "Group", "Seeds", "Steps", "Final score", *optional, "Best evaluation (optimistic)"]
    rows = []
    for record in records:
        steps = sorted({record["fewest_steps"], record["most_steps"]})
        normalised = record["final_normalised"]
        row = [
            record["env_id"],
            record["group"],
            str(record["seeds"]),
            " to ".join(f"{count:,}" for count in steps),
            _with_std(record["final_mean"], record["final_sd"]),
            _as_percentage(record["final_success_rate_mean"], record["final_success_rate_sd"]),
            "" if normalised is None else f"{normalised:.3f}",
            _with_std(record["best_evaluation_mean"], record["best_evaluation_sd"]),
        ]
        rows.append(row)
    for name in optional:
        column = columns.index(name)
        if not any(row[column] for row in rows):
            for row in (columns, *rows):
                del row[column]
    return Table("Scores for each env: mean ± sample standard deviation over seeds", columns, rows, name_columns=2)


def _with_std(mean: float, std: float | None) -> str:
    decimals = 1 if abs(mean) >= 1 or mean == 0 else 3  # Some envs' returns lie between 0 and 1.
    text = f"{mean:,.{decimals}f}"
    return text if std is None else f"{text} ± {std:,.{decimals}f}"


def _as_percentage(mean: float | None, std: float | None) -> str:
    return " ± ".join(f"{value:.0%}" for value in (mean, std) if value is not None)


def aggregates(groups: list[Group], references: References, seed: int) -> list[Aggregate]:
    """An aggregate for each group, and each suite of which it has envs."""
    collected = []
    for group in groups:
        suites: dict[str, dict[str, list[float]]] = defaultdict(dict)
        for env, runs in group.runs.items():
            if reference := references.by_env.get(env):
                suites[reference.suite][reference.name] = [reference.normalise(run.final) for run in runs]
        collected += [(group, suite, scores) for suite, scores in suites.items()]

    several_suites = len({suite for _, suite, _ in collected}) > 1
    return [
        Aggregate(
            name=f"{group.name} on {suite}" if several_suites else group.name,
            suite=suite,
            scores=scores,
            estimates=_statistics.aggregate(list(scores.values()), seed),
        )
        for group, suite, scores in collected
    ]


def aggregate_records(aggregates: list[Aggregate]) -> list[Record]:
    records = []
    for aggregate in aggregates:
        record: Record = {"group": aggregate.name, "games": len(aggregate.seeds), "runs": sum(aggregate.seeds.values())}
        for measure, estimate in aggregate.estimates.items():
            column = measure.lower().replace(" ", "_")
            record |= {column: estimate.value, f"{column}_low": estimate.low, f"{column}_high": estimate.high}
        records.append(record | {"suite": aggregate.suite})
    return records


def aggregate_table(aggregates: list[Aggregate], references: References) -> Table:
    rows = []
    for aggregate in aggregates:
        counts = len(aggregate.seeds), sum(aggregate.seeds.values())
        rows.append([aggregate.name, *map(str, counts), *map(_with_interval, aggregate.estimates.values())])
    envs = f"{references.env_word}s"
    title = f"Final {references.score_name} scores over {envs}, with 95% stratified bootstrap intervals"
    return Table(title, ["Group", envs.capitalize(), "Runs", *_statistics.MEASURES], rows, name_columns=1)


def _with_interval(estimate: Estimate) -> str:
    value, low, high = estimate
    return f"{value:.3f}" if low is None else f"{value:.3f} [{low:.3f}, {high:.3f}]"


def improvements(aggregates: list[Aggregate], seed: int) -> list[Record]:
    """The probability of improvement for each pair of groups, on the envs that both were run on."""
    if len(aggregates) > _MOST_COMPARED:
        return []
    records = []
    for x, y in itertools.combinations(aggregates, 2):
        shared = sorted(x.scores.keys() & y.scores.keys())
        if shared and x.suite == y.suite:
            of_x, of_y = [x.scores[env] for env in shared], [y.scores[env] for env in shared]
            value, low, high = _statistics.probability_of_improvement(of_x, of_y, seed)
            records.append(
                {"x": x.name, "y": y.name, "games": len(shared), "probability": value, "low": low, "high": high}
            )
    return records


def improvement_table(records: list[Record], references: References) -> Table:
    rows = []
    for record in records:
        estimate = Estimate(record["probability"], record["low"], record["high"])
        rows.append([record["x"], record["y"], str(record["games"]), _with_interval(estimate)])
    envs = f"{references.env_word}s"
    title = f"Probability of improvement on shared {envs}, with 95% stratified bootstrap intervals"
    return Table(title, ["X", "Y", envs.capitalize(), "X beats Y"], rows, name_columns=2)


def notes(groups: list[Group], aggregates: list[Aggregate], references: References) -> list[str]:
    """What limits the conclusions that the tables allow."""
    lines = ["A run's best evaluation is picked afterwards, which flatters it: quote the final score."]
    for group in groups:
        if count := group.all_runs()[0].flags.get(_cleanrl.TRAINING_SCORE):
            lines.append(
                f"{group.name} was not evaluated: a score is the mean of its last {count} training episodes, "
                "exploration included."
            )
        for env, runs in group.runs.items():
            if 0 < (lacking := sum(run.success_rate is None for run in runs)) < len(runs):
                lines.append(f"{group.name} on {env} has no success rate: {lacking} of its seeds recorded none.")
    lines += references.notes
    if len(aggregates) > _MOST_COMPARED:
        lines.append(f"The probability of improvement is given for up to {_MOST_COMPARED} groups: name fewer folders.")

    word = references.env_word
    envs_of_suite: dict[str, set[str]] = defaultdict(set)
    for aggregate in aggregates:
        envs_of_suite[aggregate.suite].update(aggregate.seeds)
    if any(aggregate.seeds.keys() != envs_of_suite[aggregate.suite] for aggregate in aggregates):
        lines.append(f"The groups cover different {word}s, so their aggregates cannot be compared; see --env-ids.")
    for aggregate in aggregates:
        name, seeds = aggregate.name, aggregate.seeds
        if missing := sorted(envs_of_suite[aggregate.suite] - seeds.keys()):
            lines.append(f"{name} lacks {some(missing)}.")
        fewest, most = min(seeds.values()), max(seeds.values())
        if fewest == 1:
            single = [env for env, count in seeds.items() if count == 1]
            lines.append(f"{name} has too few seeds for an interval: only one on {some(single)}.")
        elif fewest < _ENOUGH_SEEDS:
            lines.append(
                f"{name} has too few seeds for a reliable interval: with {fewest} on one {word}, the bootstrap's is "
                f"too narrow. Use {_ENOUGH_SEEDS} or more."
            )
        if fewest != most:
            lines.append(f"{name} has {fewest} to {most} seeds per {word}, and the IQM weighs each by its seeds.")
    return lines


def curves(groups: list[Group]) -> dict[str, dict[str, list[np.ndarray]]]:
    """For each env and group, each seed's evaluations."""
    panels: dict[str, dict[str, list[np.ndarray]]] = defaultdict(dict)
    for group in groups:
        for env, runs in group.runs.items():
            panels[env][group.name] = [np.array(run.evaluations) for run in runs]
    return dict(sorted(panels.items()))


def setting_records(groups: list[Group]) -> list[Record]:
    """Every setting of every group, including those that the names leave out."""
    return [
        {"group": group.name, "script": group.script, "flag": flag, "value": value}
        for group in groups
        for flag, value in group.settings.items()
    ]


def run_records(groups: list[Group]) -> list[Record]:
    """A record for each run that was counted, by which a result can be traced to its folder and machine."""
    return [
        {
            "group": group.name,
            "env_id": run.env,
            "seed": run.seed,
            "steps": run.steps,
            "final": run.final,
            "best_evaluation": run.best,
            "folder": run.folder.as_posix(),
            "id": str(run.status.get("id", "")),
            "written_by": str(run.flags.get("written_by", "")),
            "final_episode_returns": _as_json(run.at_final_evaluation("episode_returns")),
            "machines": _as_json(run.status.get("machines")),
            "final_success_rate": run.success_rate,
            "env_kwargs": json.dumps(run.flags["env_kwargs"]),
            "git_commits": " ".join(run.recorded("git_commits")),
        }
        for group in groups
        for run in group.all_runs()
    ]


def _as_json(value: Any) -> str:
    return "" if value is None else json.dumps(value)
