"""A report from start to end: read the runs, group them, print the tables, and write the files."""

import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from rl_utils._display import plots
from rl_utils._display.escaping import markdown_text, printable
from rl_utils._display.tables import Table, as_csv, as_latex, as_markdown, as_text
from rl_utils._files.atomic import check_version, read_json, write_json
from rl_utils.errors import UserError, one_line
from rl_utils.report import _summary
from rl_utils.report._atari import plain_id
from rl_utils.report._groups import group_runs
from rl_utils.report._references import find_references, read_files
from rl_utils.report._runs import LeftOut, Result, read_runs
from rl_utils.report._training import training_curves

# A report lists its files in this one, so that the next replaces those and no others.
_RECORD = "report.json"
_VERSION = 1
_FILES = (
    *("report.md", "scores.csv", "scores.tex", "runs.csv", "settings.csv", "curves.png", "curves.pdf"),
    *("aggregate.csv", "aggregate.tex", "intervals.png", "intervals.pdf", "improvement.csv", "improvement.tex"),
    *("training.png", "training.pdf"),
)


def report(
    folders: Sequence[Path],
    out: Path,
    *,
    env_ids: Sequence[str],
    split_by: Sequence[str],
    ignore: Sequence[str],
    seed: int,
    reference_files: Sequence[Path] = (),
    plot_training: bool = True,
) -> None:
    _check_folder(out)
    users_scores = read_files(reference_files)
    results, left_out = read_runs(folders)
    if not results:
        if left_out:
            _show(_text_list("Left out", _reasons(left_out)))
        found = "no finished and evaluated run" if left_out else "no run"
        raise UserError(f"there is {found} in {', '.join(map(str, folders))}")
    env_ids = [plain_id(env_id) for env_id in env_ids]
    _check_options(results, env_ids, split_by, ignore)
    if env_ids:
        results = [result for result in results if result.env_id in env_ids]

    grouping = group_runs(results, split_by, ignore)
    groups = grouping.groups
    references = find_references(sorted({result.env for result in results}), users_scores)
    scores = _summary.env_scores(groups, references)
    aggregates = _summary.aggregates(groups, references, seed)

    tables = {"scores": _summary.env_table(scores, references)}
    records = {"scores": scores, "runs": _summary.run_records(groups), "settings": _summary.setting_records(groups)}
    if aggregates:
        tables["aggregate"] = _summary.aggregate_table(aggregates, references)
        records["aggregate"] = _summary.aggregate_records(aggregates)
    if improvements := _summary.improvements(aggregates, seed):
        tables["improvement"] = _summary.improvement_table(improvements, references)
        records["improvement"] = improvements
    # The terminal comes first, since the event files and the plots take most of the time.
    _show(*map(as_text, tables.values()))

    training, training_notes = training_curves(groups) if plot_training else ({}, [])
    lists = {
        "Notes": [*_summary.notes(groups, aggregates, references), *grouping.notes, *training_notes],
        "Left out": _reasons([*left_out, *grouping.repeats]),
    }
    lists = {title: lines for title, lines in lists.items() if lines}
    _show(*(_text_list(title, lines) for title, lines in lists.items()))

    drawn = [name for name, data in (("curves", scores), ("training", training), ("intervals", aggregates)) if data]
    texts = {"report.md": _markdown_page(list(tables.values()), lists, drawn)}
    texts |= {f"{name}.tex": as_latex(table) for name, table in tables.items()}
    texts |= {f"{name}.csv": as_csv(rows) for name, rows in records.items() if rows}
    plot_files = {name: [out / f"{name}.png", out / f"{name}.pdf"] for name in drawn}
    try:
        _claim_folder(out, [*texts, *(path.name for paths in plot_files.values() for path in paths)])
        for name, text in texts.items():
            (out / name).write_text(text, encoding="utf-8")
        names = [group.name for group in groups]
        plots.learning_curves(_summary.curves(groups), plot_files["curves"], names)
        if training:
            plots.learning_curves(training, plot_files["training"], names, measure="training return")
        if aggregates:
            estimates = {aggregate.name: aggregate.estimates for aggregate in aggregates}
            plots.intervals(estimates, plot_files["intervals"], f"{references.score_name} score")
    except OSError as error:
        raise UserError(f"cannot write the report to {out}: {one_line(error)}") from error
    _show(f"The tables and plots are in {printable(str(out))}")


def _check_folder(folder: Path) -> list[str]:
    """Refuse a folder in which a report would overwrite someone's file. Returns the files of an earlier report."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--out: {folder} is a file, and the report needs a folder")
    earlier = []
    if (folder / _RECORD).exists():
        record = read_json(folder / _RECORD)
        if not isinstance(record.get("report_files"), list):
            raise UserError(f"{folder / _RECORD} was not written by a report: choose another --out")
        check_version(folder / _RECORD, record.get("format_version"), _VERSION)
        earlier = [name for name in _FILES if name in record["report_files"]]
    for name in _FILES:
        if name not in earlier and (folder / name).exists():
            raise UserError(f"{folder / name} was not written by a report: choose another --out")
    return earlier


def _claim_folder(folder: Path, names: Collection[str]) -> None:
    """Make room for these files. An earlier report's are all removed, so that no stale plot lies beside a new table."""
    for name in _check_folder(folder):
        (folder / name).unlink(missing_ok=True)
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / _RECORD, {"format_version": _VERSION, "report_files": sorted(names)})


def _check_options(
    results: list[Result], env_ids: Sequence[str], split_by: Sequence[str], ignore: Sequence[str]
) -> None:
    """A mistyped name would otherwise change nothing, in silence."""
    known_envs = sorted({result.env_id for result in results})
    for env_id in env_ids:
        if env_id not in known_envs:
            raise UserError(f"--env-ids: no finished run has {env_id}; there are {', '.join(known_envs)}")
    known_flags = {name for result in results for name in result.flags}
    for option, names in (("--split-by", split_by), ("--ignore", ignore)):
        for name in names:
            if name in ("env_id", "env_kwargs", "seed"):
                raise UserError(f"{option} cannot take {name}: a group always has a row for each env, over its seeds")
            if name not in known_flags:
                raise UserError(f"{option}: no run has a flag {name}")
    if both := set(split_by) & set(ignore):
        raise UserError(f"--split-by and --ignore both name {min(both)}")


def _reasons(left_out: list[LeftOut]) -> list[str]:
    return [f"{folder}: {reason}" for folder, reason in sorted(left_out)]


def _text_list(title: str, lines: list[str]) -> str:
    return "\n".join([title, *(f"- {printable(line)}" for line in lines)])


def _markdown_page(tables: list[Table], lists: dict[str, list[str]], plots: list[str]) -> str:
    parts = []
    for table in tables:
        parts += [f"## {table.title}", as_markdown(table)]
    parts += [f"![{name}]({name}.png)" for name in plots]
    for title, lines in lists.items():
        parts += [f"## {title}", "\n".join(f"- {markdown_text(line)}" for line in lines)]
    return "\n\n".join(parts) + "\n"


def _show(*paragraphs: str) -> None:
    """Print, even where the terminal's encoding lacks a letter of some name."""
    encoding = sys.stdout.encoding or "utf-8"
    for paragraph in paragraphs:
        print(paragraph.encode(encoding, "backslashreplace").decode(encoding), end="\n\n", flush=True)
