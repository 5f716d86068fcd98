"""Excel and OpenDocument workbooks."""

import io
from collections.abc import Collection
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from tailwise.common.errors import DataError
from tailwise.data.readers.parsers.grid import build_table, count_headings
from tailwise.data.readers.table import Table, concatenate_tables, format_names, to_text
from tailwise.data.split_names import parse_split_name


def parse_spreadsheet(content: bytes, origin: str, headings: Collection[str]) -> Table:
    """The visible sheet with the most known headings, or several sheets named after splits."""
    tables = {}
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        for sheet in workbook.sheets_metadata:
            if sheet.visible != SheetVisibleEnum.Visible:
                continue
            rows = _read_rows(workbook, sheet.name, has_merges=not origin.lower().endswith(".ods"))
            numbers = [number for number, row in enumerate(rows, 1) if any(map(to_text, row))]
            if numbers:
                kept = [rows[number - 1] for number in numbers]
                tables[sheet.name] = build_table(origin, kept, numbers, headings)
    except CalamineError as error:
        raise DataError(f"{origin} is not a readable workbook ({error}). Save it again.") from None
    split_sheets = {name: table for name, table in tables.items() if parse_split_name(name)}
    if len(split_sheets) > 1:
        sizes = list(map(len, split_sheets.values()))
        table = concatenate_tables(origin, list(split_sheets.values()), sizes)
        sheet_names = [name for name, part in split_sheets.items() for _ in range(len(part))]
        return Table(origin, {**table.columns, "sheet": sheet_names})
    if not tables:
        return Table(origin, {})
    best = max(tables.values(), key=lambda t: (count_headings(list(t.columns), headings), len(t)))
    similar = [name for name, table in tables.items() if list(table.columns) == list(best.columns)]
    if len(similar) > 1:
        raise DataError(
            f"{origin} has the same columns in the sheets {format_names(similar)}. "
            "Merge the sheets, hide all but one, or name them train, val and test."
        )
    return best


def _read_rows(workbook: CalamineWorkbook, name: str, *, has_merges: bool) -> list[list[Any]]:
    """The cells of a sheet; a cell that is merged over several rows has its value in each."""
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=has_merges)
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merges else ():
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row):
                row[left] = rows[top][left]
    return rows
