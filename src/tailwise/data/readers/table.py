"""The table type into which every label file and data frame is parsed."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tailwise.common.errors import DataError
from tailwise.data.dataset import to_class_name
from tailwise.data.readers.headings import LABEL_HEADINGS, normalize_heading
from tailwise.data.readers.options import MissingColumnError, format_option

_MAX_LISTED_NAMES = 20


@dataclass(frozen=True)
class Table:
    """Named columns of equal length."""

    origin: str  # the file's path, or a noun phrase for data in memory
    columns: dict[str, Sequence[Any]]
    line_numbers: Sequence[int] | None = None
    class_names: dict[str, list[str]] = field(default_factory=dict)  # of class-index columns

    @classmethod
    def from_records(cls, origin: str, records: Sequence[dict[str, Any]]) -> Table:
        names = dict.fromkeys(name for record in records for name in record)
        return cls(origin, {name: [record.get(name) for record in records] for name in names})

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def describe_row(self, row: int) -> str:
        """The subject of an error message about ``row``."""
        if self.line_numbers is None:
            return f"{self.origin}, row {row + 1},"
        return f"{self.origin}, line {self.line_numbers[row]},"

    def get_texts(self, name: str) -> list[str]:
        return [cell.strip() if type(cell) is str else to_text(cell) for cell in self.columns[name]]

    def find_column(self, requested: str) -> str | None:
        """The column called ``requested``, exactly or else ignoring case and punctuation."""
        if requested in self.columns:
            return requested
        key = normalize_heading(str(requested))
        return next((name for name in self.columns if normalize_heading(name) == key), None)

    def require_column(self, requested: str, option: str) -> str:
        """Like `find_column`, with an error that names the `ReadOptions` field ``option``."""
        if (name := self.find_column(requested)) is None:
            raise MissingColumnError(
                f"{format_option(option)} is {requested!r}, but {self.origin} has "
                f"{f'the columns {format_names(self.columns)}' if self.columns else 'no columns'}.",
                option,
            )
        return name

    def drop_columns(self, names: Collection[str]) -> Table:
        columns = {name: cells for name, cells in self.columns.items() if name not in names}
        return replace(self, columns=columns)

    def take(self, rows: Sequence[int]) -> Table:
        columns: dict[str, Sequence[Any]] = {
            name: [cells[row] for row in rows] for name, cells in self.columns.items()
        }
        numbers = self.line_numbers or range(1, len(self) + 1)
        line_numbers = [numbers[row] for row in rows] if self.line_numbers else None
        return replace(self, columns=columns, line_numbers=line_numbers)


def concatenate_tables(origin: str, tables: Sequence[Table], sizes: Sequence[int]) -> Table:
    """The rows of ``tables`` in order, with None where a table lacks a column.

    ``sizes`` holds the row counts, which a table without columns cannot tell.
    """
    columns: dict[str, Sequence[Any]] = {}
    for name in dict.fromkeys(name for table in tables for name in table.columns):
        cells: list[Any] = []
        for table, size in zip(tables, sizes, strict=True):
            cells += table.columns.get(name) or [None] * size
        columns[name] = cells
    return Table(origin, columns)


def is_missing(cell: Any) -> bool:
    """Whether ``cell`` is None, NaN, or pandas' NA or NaT."""
    if isinstance(cell, float):
        return cell != cell
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")


def to_text(cell: Any) -> str:
    """``cell`` as stripped text: empty if it is missing, and a one-element list as its element."""
    if isinstance(cell, list | tuple) and len(cell) <= 1:
        return to_text(cell[0]) if cell else ""
    return "" if is_missing(cell) else to_class_name(cell).strip()


def is_number(text: str) -> bool:
    return re.fullmatch(r"[-+]?\d+([.,]\d+)?", text) is not None


def sample_evenly[T](values: Sequence[T], count: int) -> Sequence[T]:
    """At most ``count`` of ``values``, at equal intervals."""
    return values[:: len(values) // count + 1]


def format_names(names: Iterable[str]) -> str:
    """Quoted ``names`` for a message, truncated if there are many."""
    quoted = [repr(name[:60]) for name in names]
    omitted_count = len(quoted) - _MAX_LISTED_NAMES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(quoted[:_MAX_LISTED_NAMES]) + suffix


def decode_class_indices(table: Table) -> Table:
    """Replace class indices with ``table.class_names``, and Hugging Face's label -1 with None."""
    columns = dict(table.columns)
    for name, cells in table.columns.items():
        if classes := table.class_names.get(name):
            names: dict[Any, str | None] = {None: None, -1: None, **dict(enumerate(classes))}
            for row, cell in enumerate(cells):
                if isinstance(cell, list | dict) or cell not in names:
                    raise DataError(
                        f"{table.describe_row(row)} has the class index {cell!r} in the column "
                        f"{name!r}, which has {len(classes)} classes. Correct the index."
                    )
            columns[name] = [names[cell] for cell in cells]
        elif normalize_heading(name) in LABEL_HEADINGS:
            columns[name] = [None if type(cell) is int and cell == -1 else cell for cell in cells]
    return replace(table, columns=columns)
