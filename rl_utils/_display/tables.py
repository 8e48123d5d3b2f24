"""A table as terminal text, Markdown, LaTeX or CSV. In each of them, a name stays the text that it was."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from rl_utils._display.escaping import markdown_text, printable

_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    # At the start of a row, these would be read as options of the line break before them.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
}


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]
    name_columns: int
    """How many columns, from the left, hold names. The others hold numbers, and are set flush right."""


def as_text(table: Table) -> str:
    lines = [[printable(cell) for cell in row] for row in (table.columns, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])

    def pad(index: int, cell: str) -> str:
        return cell.ljust(widths[index]) if index < table.name_columns else cell.rjust(widths[index])

    padded = ["  ".join(pad(index, cell) for index, cell in enumerate(line)).rstrip() for line in lines]
    return "\n".join([table.title, "", *padded])


def as_markdown(table: Table) -> str:
    names = table.name_columns
    alignment = ["---"] * names + ["---:"] * (len(table.columns) - names)
    rows = [[*map(markdown_text, row[:names]), *row[names:]] for row in table.rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in (table.columns, alignment, *rows))


def as_latex(table: Table) -> str:
    """A `tabular` to put into a table of one's own. It needs the booktabs package."""
    names = table.name_columns

    def line(row: list[str]) -> str:
        cells = [_latex_text(cell) for cell in row]
        numbers = [re.sub(r"-(?=\d)", "$-$", cell) for cell in cells[names:]]  # A hyphen is too short for a minus.
        return " & ".join([*cells[:names], *numbers]) + r" \\"

    alignment = "l" * names + "r" * (len(table.columns) - names)
    head = [f"% {table.title}", rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", line(table.columns), r"\midrule"]
    return "\n".join([*head, *map(line, table.rows), r"\bottomrule", r"\end{tabular}", ""])


def _latex_text(text: str) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in printable(text))
    return re.sub("-(?=-)", "-{}", escaped)  # Two hyphens would become a dash.


def as_csv(rows: Sequence[dict[str, Any]]) -> str:
    """Numbers keep all their digits, and None is an empty cell."""
    file = io.StringIO()
    writer = csv.DictWriter(file, fieldnames=list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({column: _csv_cell(value) for column, value in row.items()} for row in rows)
    return file.getvalue()


def _csv_cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = printable(value)
    if re.fullmatch(r"-[0-9]+(\.[0-9]+)?(e[-+][0-9]+)?", text):  # A negative number is no formula.
        return text
    # A spreadsheet would run such a cell as a formula. It takes a leading apostrophe to mean text.
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
