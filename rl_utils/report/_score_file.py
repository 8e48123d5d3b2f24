"""Reading a table of reference scores, as a spreadsheet saves it in any locale."""

import csv
import io
import math
import re
from pathlib import Path
from typing import NamedTuple

from rl_utils.errors import UserError, one_line

# What the header may call the env, the score that normalises to 0, and the score that normalises to 1.
_HEADINGS = (
    ("envid", "env", "environment", "game", "task"),
    ("random", "min", "low"),
    ("expert", "human", "max", "high"),
)


class _Row(NamedTuple):
    place: str  # the file and the line, for errors
    env: str
    low: str
    high: str


def read_scores(path: Path) -> dict[str, tuple[float, float]]:
    """For each env, the scores that normalise to 0 and to 1."""
    try:
        # Excel's plain CSV is not UTF-8, but its other letters are in titles and remarks, which we do not use.
        rows, delimiter = _rows(path, path.read_text(encoding="utf-8-sig", errors="replace"))
    except (OSError, csv.Error) as error:
        raise UserError(f"--reference-scores: cannot read {path} as CSV: {one_line(error)}") from error
    if not rows:
        raise UserError(f"{path} has no scores below its header")

    marks = _decimal_marks(rows, delimiter)
    scores: dict[str, tuple[float, float]] = {}
    for row in rows:
        low, high = _only_reading(row, row.low, marks), _only_reading(row, row.high, marks)
        if high <= low:
            raise UserError(f"{row.place}: {row.env}'s expert score, {high:g}, must exceed its random score, {low:g}")
        if scores.setdefault(row.env, (low, high)) != (low, high):
            raise UserError(f"{row.place}: {row.env} has other scores on an earlier line")
    return scores


def _rows(path: Path, text: str) -> tuple[list[_Row], str]:
    """The rows below the header, and the delimiter: the one that splits some line into the header's names."""
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        lines = [(f"{path}, line {reader.line_num}", [cell.strip() for cell in cells]) for cells in reader]
        for index, (place, header) in enumerate(lines):  # A title may come first.
            if columns := _columns(place, header):
                rows = [_row(*line, header, columns) for line in lines[index + 1 :] if line[1] != header]
                # A row without scores is empty, a remark, or an env that has none.
                return [row for row in rows if row.low or row.high], delimiter
    raise UserError(f"{path} needs a header with the columns env_id, random and expert, and must be saved as CSV UTF-8")


def _columns(place: str, cells: list[str]) -> list[int] | None:
    """Where the three columns are, if this line is the header. `Random score` counts as `random`."""
    names = [re.sub(r"[\s_-]|scores?|returns?", "", cell.lower()) for cell in cells]
    found = [[index for index, name in enumerate(names) if name in headings] for headings in _HEADINGS]
    if not all(found):
        return None
    for first, *others in found:
        if others:
            raise UserError(f"{place}: the columns {cells[first]} and {cells[others[0]]} have one role: rename one")
    return [indices[0] for indices in found]


def _row(place: str, cells: list[str], header: list[str], columns: list[int]) -> _Row:
    if any(cells[len(header) :]):
        raise UserError(f"{place} has more cells than the header: put a number that holds a comma in quotes")
    row = _Row(place, *(cells[column] if column < len(cells) else "" for column in columns))
    if not row.env and (row.low or row.high):
        raise UserError(f"{place} has scores but no env")
    return row


def _decimal_marks(rows: list[_Row], delimiter: str) -> list[str]:
    """The decimal marks with which all the file's numbers can be read. One 20,5 thus settles what 1.234 means."""
    marks = [".", ","]
    if delimiter == "," and not any("," in row.low + row.high for row in rows):
        marks = ["."]
    for row in rows:
        for cell in (row.low, row.high):
            possible = [mark for mark in ".," if _number(cell, mark) is not None]
            if not possible:
                raise UserError(f"{row.place}: {cell!r} is no number; write the two scores of {row.env} like -20.5")
            marks = [mark for mark in marks if mark in possible]
            if not marks:
                raise UserError(f"{row.place}: {cell} has another decimal mark than the numbers before it")
    return marks


def _only_reading(row: _Row, cell: str, marks: list[str]) -> float:
    readings = sorted({number for mark in marks if (number := _number(cell, mark)) is not None}, key=abs)
    if len(readings) > 1:
        raise UserError(
            f"{row.place}: {cell} could mean {readings[0]:g} or {readings[1]:g}. "
            f"Write {readings[1]:g} without a separator, or {cell}0 with one more decimal"
        )
    return readings[0]


def _number(cell: str, decimal_mark: str) -> float | None:
    """The cell's value, if it is a number with this decimal mark. The other mark or a space may group thousands."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    other_mark = "," if decimal_mark == "." else "."
    separator = rf"[{other_mark}\s'\N{{RIGHT SINGLE QUOTATION MARK}}]"
    whole = rf"[1-9]\d?\d?({separator}\d\d\d)+|\d*"
    if not re.fullmatch(rf"[-+]?(?=[{decimal_mark}]?\d)({whole})([{decimal_mark}]\d*)?([eE][-+]?\d+)?", cell):
        return None
    number = float(re.sub(separator, "", cell).replace(decimal_mark, "."))
    return number if math.isfinite(number) else None
