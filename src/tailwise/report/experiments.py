"""An experiment's table, as Markdown, LaTeX, CSV and a page with plots."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tailwise.common.files import encode_csv
from tailwise.report.html import render_template

_LATEX_ESCAPES = str.maketrans(
    {
        "±": r"$\pm$",
        "τ": r"$\tau$",
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r'\texttt{"}',  # the default roman font has no straight double quote
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # At the start of a row, these would be arguments of the previous row's \\.
        **{character: f"{{{character}}}" for character in "[]*"},
    }
)


@dataclass(frozen=True)
class NumericCell:
    """A number that is shown with ``digits`` decimals, and half of its interval, if it has one."""

    value: float
    margin: float | None = None
    digits: int = 1

    def __str__(self) -> str:
        numbers = (number for number in (self.value, self.margin) if number is not None)
        return " ± ".join(f"{number:z.{self.digits}f}" for number in numbers)


type Cell = str | NumericCell | None  # None is a missing value


@dataclass(frozen=True, kw_only=True)
class Sheet:
    title: str
    method: str
    header: list[str]
    rows: Sequence[Sequence[Cell]]
    plots: dict[str, str]  # data URIs by caption

    def format_rows(self) -> list[list[str]]:
        return [["-" if cell is None else str(cell) for cell in row] for row in self.rows]

    def to_dict(self) -> dict[str, Any]:
        return {"method": self.method, "header": self.header, "rows": self.format_rows()}


def render_sheet(sheet: Sheet) -> dict[str, bytes]:
    """The contents of the table's files, by file name."""
    table = [sheet.header, *sheet.format_rows()]
    markdown = ["| " + " | ".join(map(_escape_markdown, row)) + " |" for row in table]
    markdown.insert(1, "|---" * len(sheet.header) + "|")
    latex = [" & ".join(map(_escape_latex, row)) + r" \\" for row in table]
    latex.insert(1, r"\hline")
    opening = r"\begin{tabular}{l" + "r" * (len(sheet.header) - 1) + "}"
    return {
        "table.md": "\n".join([*markdown, "", _escape_markdown(sheet.method), ""]).encode(),
        "table.tex": "\n".join([opening, *latex, r"\end{tabular}", ""]).encode(),
        "table.csv": _encode_sheet_csv(sheet),
        "table.html": render_template("sheet.html", sheet=sheet),
    }


def _escape_markdown(text: str) -> str:
    return re.sub(r"[|<>*_`\\\[\]&~$]", r"\\\g<0>", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    escaped = " ".join(text.split()).translate(_LATEX_ESCAPES)
    return re.sub(r"-(?=-)", "-{}", escaped)  # two hyphens would become a dash


def _encode_sheet_csv(sheet: Sheet) -> bytes:
    """Numbers stay numbers, and a column with margins is followed by a column of them."""
    header: list[str] = []
    columns: list[list[str | float | None]] = []
    for index, name in enumerate(sheet.header):
        cells = [row[index] for row in sheet.rows]
        header.append(name)
        columns.append([_round(c.value, c) if isinstance(c, NumericCell) else c for c in cells])
        margins = [_round(c.margin, c) if isinstance(c, NumericCell) else None for c in cells]
        if any(margin is not None for margin in margins):
            header.append(f"{name} margin")
            columns.append([*margins])
    return encode_csv(header, zip(*columns, strict=True))


def _round(number: float | None, cell: NumericCell) -> float | None:
    """Two more decimals than ``cell`` shows, for arithmetic in a spreadsheet."""
    return None if number is None else round(float(number), cell.digits + 2)
