"""Finds the header in rows of cells, as delimited text and spreadsheets hold them."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from tailwise.common.errors import DataError
from tailwise.data.readers.file_tree import has_image_name
from tailwise.data.readers.headings import (
    LABEL_HEADINGS,
    PATH_HEADINGS,
    SECONDARY_LABEL_HEADINGS,
    SPLIT_HEADINGS,
    normalize_heading,
)
from tailwise.data.readers.table import Table, is_number, to_text

HEADER_SEARCH_ROWS = 60
_KNOWN_HEADINGS = {*PATH_HEADINGS, *LABEL_HEADINGS, *SECONDARY_LABEL_HEADINGS, *SPLIT_HEADINGS}


def count_headings(row: Sequence[Any], headings: Collection[str]) -> int:
    """How many cells of ``row`` are well-known headings or among ``headings``."""
    known = _KNOWN_HEADINGS | set(map(normalize_heading, headings))
    return len({normalize_heading(to_text(cell)) for cell in row} & known)


def build_table(
    origin: str, rows: list[list[Any]], line_numbers: list[int], headings: Collection[str]
) -> Table:
    """The table in the non-empty ``rows``. Without a header, its columns are "1", "2", ..."""
    if not rows:
        return Table(origin, {})
    header_index, start = _find_header(rows[:HEADER_SEARCH_ROWS], headings)
    if header_index is None:
        header, names = None, [str(number + 1) for number in range(len(rows[start]))]
    else:
        header, names = rows[header_index], list(map(to_text, rows[header_index]))
    width = len(names)
    kept = [index for index in range(start, len(rows)) if rows[index] != header]
    for index in kept:
        if len(row := rows[index]) == width:
            continue
        if any(map(to_text, row[width:])):
            raise DataError(
                f"{origin}, line {line_numbers[index]}, has more cells than the header. "
                "Put quotes around any value that contains the delimiter."
            )
        rows[index] = (row + [""] * width)[:width]
    columns: dict[str, Sequence[Any]] = {}
    for column, name in enumerate(names):
        while name in columns:  # a repeated heading stays visible to the ambiguity checks
            name += " "
        columns[name] = [rows[index][column] for index in kept]
    return Table(origin, columns, [line_numbers[index] for index in kept])


def _find_header(rows: list[list[Any]], headings: Collection[str]) -> tuple[int | None, int]:
    """The index of the header row, or None, and the index of the first data row."""
    texts = [[text for cell in row if (text := to_text(cell))] for row in rows]
    usual_width = Counter(map(len, reversed(texts))).most_common(1)[0][0]
    candidates = [index for index, row in enumerate(texts) if len(row) >= min(2, usual_width)]
    first_image = next((i for i in candidates if any(map(has_image_name, texts[i]))), None)
    if first_image is not None:
        candidates = [index for index in candidates if index < first_image]
        if not candidates:
            return None, first_image
    best = max(candidates, key=lambda i: (count_headings(texts[i], headings), len(texts[i])))
    if not count_headings(texts[best], headings):
        if first_image is not None:
            best = candidates[-1]
        elif usual_width == 1 or is_number(texts[best][-1]):
            return None, best
    return best, best + 1
