"""The folder that a report writes to. It replaces an earlier report's files there, and no others."""

from collections.abc import Collection
from pathlib import Path

from rl_utils._files.atomic import check_version, read_json, write_json
from rl_utils.errors import UserError

_RECORD = "report.json"
_VERSION = 1
_FILES = (
    *("report.md", "scores.csv", "scores.tex", "runs.csv", "settings.csv", "curves.png", "curves.pdf"),
    *("aggregate.csv", "aggregate.tex", "intervals.png", "intervals.pdf", "improvement.csv", "improvement.tex"),
)


def check(folder: Path) -> list[str]:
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


def claim(folder: Path, names: Collection[str]) -> None:
    """Make room for these files. An earlier report's are all removed, so that no stale plot lies beside a new table."""
    for name in check(folder):
        (folder / name).unlink(missing_ok=True)
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / _RECORD, {"format_version": _VERSION, "report_files": sorted(names)})
