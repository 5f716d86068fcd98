"""CSV and TSV files, and text files with space-separated values."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection
from itertools import islice

from tailwise.common.errors import DataError
from tailwise.data.readers.file_tree import has_image_name
from tailwise.data.readers.parsers.grid import HEADER_SEARCH_ROWS, build_table, count_headings
from tailwise.data.readers.parsers.text import decode_text
from tailwise.data.readers.table import Table, is_number

_DELIMITERS = ",;\t|"
_MAX_SNIFFED_LINE_LENGTH = 100_000
_PAIR = re.compile(
    r"\s*([^\r\n]+\.\w+[ \t]+\d+|[^\s,;|]+\.[a-zA-Z]{3,4} +[^\s,;|]+)[ \t]*([\r\n]|$)"
)


def parse_delimited(content: bytes, origin: str, headings: Collection[str]) -> Table:
    return _parse_rows(decode_text(content, origin), origin, headings)


def parse_text(content: bytes, origin: str, headings: Collection[str]) -> Table:
    """``path label`` pairs if the first line is one, or ids with values, or delimited text."""
    text = decode_text(content, origin)
    if not _PAIR.match(text) or re.match(r"\s*[^\r\n\t]*\t[^\r\n\t]*\t", text):
        return _parse_id_rows(text, origin) or _parse_rows(text, origin, headings)
    paths, labels, line_numbers = [], [], []
    for line_number, line in enumerate(text.splitlines(), start=1):
        if cells := line.strip().rsplit(maxsplit=1):
            paths.append(cells[0])
            labels.append(cells[1] if len(cells) > 1 else "")
            line_numbers.append(line_number)
    return Table(origin, {"path": paths, "label": labels}, line_numbers)


def _parse_id_rows(text: str, origin: str) -> Table | None:
    """Lines of an id and numbers (``pug_1 26 2``), or of a numeric id and text (``17 DC 8``)."""
    rows, line_numbers = [], []
    for line_number, line in enumerate(text.splitlines(), start=1):
        if not (cells := line.split()) or line.startswith("#"):
            continue
        if len(cells) < 2 or has_image_name(cells[-1]) or any(d in line for d in _DELIMITERS):
            return None
        rows.append(cells)
        line_numbers.append(line_number)
    if not rows or len({row[0] for row in rows}) < len(rows):
        return None
    if not all(len(row) == len(rows[0]) and all(map(is_number, row[1:])) for row in rows):
        if not all(row[0].isdecimal() for row in rows):
            return None
        rows = [[row[0], " ".join(row[1:])] for row in rows]
    columns = enumerate(zip(*rows, strict=True), start=1)
    return Table(origin, {"id" if n == 1 else str(n): list(c) for n, c in columns}, line_numbers)


def _parse_rows(text: str, origin: str, headings: Collection[str]) -> Table:
    # Fixed-width exports pad with NUL, and text copied from Markdown ends with a code fence.
    text = text.replace("\0", "").rstrip("\r\n").removesuffix("```")
    lines = io.StringIO(text, newline=None).readlines()
    first_lines = list(islice(filter(str.strip, lines), HEADER_SEARCH_ROWS))
    delimiter = max(_DELIMITERS, key=lambda d: _score_delimiter(first_lines, d, headings))
    # A closing line shows whether the last quote was closed: an open quote absorbs that line.
    reader = csv.reader([*lines, "\n", "end"], delimiter=delimiter, skipinitialspace=True)
    rows, line_numbers, line_number = [], [], 1
    try:
        for row in reader:
            if "".join(row).strip():
                rows.append(row)
                line_numbers.append(line_number)
            line_number = reader.line_num + 1
        if rows.pop() != ["end"]:
            line_number = line_numbers[-1]
            raise csv.Error("a value runs to the end of the file")
    except csv.Error as error:
        raise DataError(f"{origin}, line {line_number}: {error}. Close the open quote.") from None
    return build_table(origin, rows, line_numbers, headings)


def _score_delimiter(
    lines: list[str], delimiter: str, headings: Collection[str]
) -> tuple[int, int, int]:
    """Higher for a delimiter that yields known headings, and then rows of one width."""
    rows = [
        next(
            csv.reader(
                [line[:_MAX_SNIFFED_LINE_LENGTH]], delimiter=delimiter, skipinitialspace=True
            )
        )
        for line in lines
    ]
    rows = [row for row in rows if len(row) > 1]
    if not rows:
        return 0, 0, 0
    width, row_count = Counter(map(len, rows)).most_common(1)[0]
    return max(count_headings(row, headings) for row in rows), row_count, width
