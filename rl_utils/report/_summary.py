"""What a report says: scores for each env, scores over games, and what a reader must know before quoting them."""

import itertools
import json
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from rl_utils._display.plots import Estimate
from rl_utils._display.tables import Table
from rl_utils.report import _cleanrl, _statistics
from rl_utils.report._atari import CREDIT, find_game
from rl_utils.report._groups import Group

# The bootstrap's variance of a mean of n seeds is too small by a factor of (n - 1) / n, and its tails are too short.
_ENOUGH_SEEDS = 5
_MOST_COMPARED = 12  # groups, which make 66 pairs

Record = dict[str, Any]  # one row of a CSV file


class Aggregate(NamedTuple):
    """One group's human-normalised scores over games."""

    name: str
    family: str
    scores: dict[str, list[float]]
    """For each game, a score for each seed."""
    estimates: dict[str, Estimate]

    @property
    def seeds(self) -> dict[str, int]:
        return {game: len(scores) for game, scores in self.scores.items()}


def env_scores(groups: list[Group]) -> list[Record]:
    """A record for each env and group, with the groups of one env next to each other."""
    records = []
    for group in groups:
        for env, runs in group.runs.items():
            final_mean, final_std = _statistics.mean_and_std([run.final for run in runs])
            best_mean, best_std = _statistics.mean_and_std([run.best for run in runs])
            rates = [run.success_rate for run in runs if run.success_rate is not None]
            # A mean over only the seeds that have a rate could leave out those that never succeeded.
            success_mean, success_std = _statistics.mean_and_std(rates) if len(rates) == len(runs) else (None, None)
            game = find_game(env)
            record = {
                "env_id": env,
                "group": group.name,
                "seeds": len(runs),
                "fewest_steps": min(run.steps for run in runs),
                "most_steps": max(run.steps for run in runs),
                "final_mean": final_mean,
                "final_sd": final_std,
                "final_human_normalised": game.normalise(final_mean) if game else None,
                "best_evaluation_mean": best_mean,
                "best_evaluation_sd": best_std,
                "final_success_rate_mean": success_mean,
                "final_success_rate_sd": success_std,
            }
            records.append(record)
    return sorted(records, key=lambda record: record["env_id"])


def env_table(records: list[Record]) -> Table:
    optional = ["Success rate", "Human-normalised"]
    columns = ["Env", "Group", "Seeds", "Steps", "Final score", *optional, "Best evaluation (optimistic)"]
    rows = []
    for record in records:
        steps = sorted({record["fewest_steps"], record["most_steps"]})
        normalised = record["final_human_normalised"]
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


def aggregates(groups: list[Group], seed: int) -> list[Aggregate]:
    """An aggregate for each group that has Atari games, and each family of env ids in it."""
    collected = []
    for group in groups:
        families: dict[str, dict[str, list[float]]] = defaultdict(dict)
        for env, runs in group.runs.items():
            if game := find_game(env):
                families[game.family][game.name] = [game.normalise(run.final) for run in runs]
        collected += [(group, family, games) for family, games in families.items()]

    several_families = len({family for _, family, _ in collected}) > 1
    return [
        Aggregate(
            name=f"{group.name} on {family}" if several_families else group.name,
            family=family,
            scores=games,
            estimates=_statistics.aggregate(list(games.values()), seed),
        )
        for group, family, games in collected
    ]


def aggregate_records(aggregates: list[Aggregate]) -> list[Record]:
    records = []
    for aggregate in aggregates:
        record: Record = {"group": aggregate.name, "games": len(aggregate.seeds), "runs": sum(aggregate.seeds.values())}
        for measure, estimate in aggregate.estimates.items():
            column = measure.lower().replace(" ", "_")
            record |= {column: estimate.value, f"{column}_low": estimate.low, f"{column}_high": estimate.high}
        records.append(record)
    return records


def aggregate_table(aggregates: list[Aggregate]) -> Table:
    rows = []
    for aggregate in aggregates:
        counts = len(aggregate.seeds), sum(aggregate.seeds.values())
        rows.append([aggregate.name, *map(str, counts), *map(_with_interval, aggregate.estimates.values())])
    title = "Final human-normalised scores over games, with 95% stratified bootstrap intervals"
    return Table(title, ["Group", "Games", "Runs", *_statistics.MEASURES], rows, name_columns=1)


def _with_interval(estimate: Estimate) -> str:
    value, low, high = estimate
    return f"{value:.3f}" if low is None else f"{value:.3f} [{low:.3f}, {high:.3f}]"


def improvements(aggregates: list[Aggregate], seed: int) -> list[Record]:
    """The probability of improvement for each pair of groups, on the games that both were run on."""
    if len(aggregates) > _MOST_COMPARED:
        return []
    records = []
    for x, y in itertools.combinations(aggregates, 2):
        shared = sorted(x.scores.keys() & y.scores.keys())
        if shared and x.family == y.family:
            of_x, of_y = [x.scores[game] for game in shared], [y.scores[game] for game in shared]
            value, low, high = _statistics.probability_of_improvement(of_x, of_y, seed)
            records.append(
                {"x": x.name, "y": y.name, "games": len(shared), "probability": value, "low": low, "high": high}
            )
    return records


def improvement_table(records: list[Record]) -> Table:
    rows = []
    for record in records:
        estimate = Estimate(record["probability"], record["low"], record["high"])
        rows.append([record["x"], record["y"], str(record["games"]), _with_interval(estimate)])
    title = "Probability of improvement on shared games, with 95% stratified bootstrap intervals"
    return Table(title, ["X", "Y", "Games", "X beats Y"], rows, name_columns=2)


def notes(groups: list[Group], aggregates: list[Aggregate]) -> list[str]:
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
    envs = sorted({env for group in groups for env in group.runs})
    if raw := [env for env in envs if find_game(env) is None]:
        lines.append(f"There are no reference scores, and so only raw scores, for {', '.join(raw)}.")
    if not aggregates:
        return lines
    lines.append(CREDIT)
    if len(aggregates) > _MOST_COMPARED:
        lines.append(f"The probability of improvement is given for up to {_MOST_COMPARED} groups: name fewer folders.")

    all_games = {game for aggregate in aggregates for game in aggregate.seeds}
    if any(aggregate.seeds.keys() != all_games for aggregate in aggregates):
        lines.append("The groups cover different games, so their scores over games cannot be compared; see --env-ids.")
    for aggregate in aggregates:
        name, seeds = aggregate.name, aggregate.seeds
        if missing := sorted(all_games - seeds.keys()):
            lines.append(f"{name} lacks {_some(missing)}.")
        fewest, most = min(seeds.values()), max(seeds.values())
        if fewest == 1:
            single = [game for game, count in seeds.items() if count == 1]
            lines.append(f"{name} has too few seeds for an interval: only one on {_some(single)}.")
        elif fewest < _ENOUGH_SEEDS:
            lines.append(
                f"{name} has too few seeds for a reliable interval: with {fewest} on a game, the bootstrap's is too "
                f"narrow. Use {_ENOUGH_SEEDS} or more."
            )
        if fewest != most:
            lines.append(f"{name} has {fewest} to {most} seeds a game, and the IQM weighs a game by its seeds.")
    return lines


def _some(names: list[str]) -> str:
    shown = ", ".join(names[:6])
    return shown if len(names) <= 6 else f"{shown} and {len(names) - 6} more"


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
