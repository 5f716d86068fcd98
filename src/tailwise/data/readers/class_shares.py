"""A table of class shares, as `--prior FILE` names it."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from tailwise.common.errors import DataError
from tailwise.data.dataset import to_class_name
from tailwise.data.readers.headings import LABEL_HEADINGS, TOTAL_ROW_NAMES, normalize_heading
from tailwise.data.readers.parsers.registry import read_table
from tailwise.data.readers.table import Table, format_names, to_text

_CLASS_HEADINGS = (*LABEL_HEADINGS, "name")
_SHARE_HEADINGS = ("share", "prior", "probability", "weight", "count", "frequency", "percent")
# 1.250 and 1,250 are over a thousand in some locales and just over one in others.
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*(?!\1)([.,]\d+)?")
_DIGIT_GROUP_SPACE = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(\D|$))")


def read_class_shares(path: Path) -> list[tuple[str, float]]:
    """The class name and the number of each row of the table at ``path``."""
    table = read_table(path, (*_CLASS_HEADINGS, *_SHARE_HEADINGS))
    if not len(table):
        raise DataError(
            f"{path} lists no classes. Add the row 'class,share' and one for each class."
        )
    class_column = _select_column(table, _CLASS_HEADINGS, "class")
    share_column = _select_column(table, _SHARE_HEADINGS, "share")
    cells = table.columns[share_column]
    texts = [_DIGIT_GROUP_SPACE.sub("", to_text(cell)) for cell in cells]
    is_percentage = {text.endswith("%") for text in texts if text}
    if len(is_percentage) > 1:
        raise DataError(f"{path} mixes percentages with plain numbers. Use one or the other.")
    texts = [text.removesuffix("%").strip() for text in texts]
    is_count = normalize_heading(share_column) == "count"
    shares = []
    for row, (name, text) in enumerate(zip(table.get_texts(class_column), texts, strict=True)):
        if isinstance(cells[row], str) and (match := _GROUPED.fullmatch(text)):
            is_grouped = not _AMBIGUOUS.fullmatch(text) or (
                True not in is_percentage and _infer_grouping(match[1], texts, is_count)
            )
            if is_grouped is None:
                raise DataError(
                    f"{table.describe_row(row)} has the share {text!r}, which is ambiguous: "
                    f"{match[1]!r} may separate thousands or decimals. Write it as "
                    f"{text.replace(match[1], '')} or as {text.replace(',', '.')}0."
                )
            text = text.replace(match[1], "") if is_grouped else text
        try:
            shares.append((to_class_name(name), float(text.replace(",", "."))))
        except ValueError:
            raise DataError(
                f"{table.describe_row(row)} has the share {cells[row]!r}, which is not a number. "
                "Write it like 1250 or 0.25."
            ) from None
    return shares[:-1] if _has_total_row(shares) else shares


def _has_total_row(shares: list[tuple[str, float]]) -> bool:
    if len(shares) < 3 or shares[-1][0].casefold() not in TOTAL_ROW_NAMES:
        return False
    return math.isclose(shares[-1][1], sum(share for _, share in shares[:-1]), rel_tol=0.02)


def _select_column(table: Table, headings: Sequence[str], description: str) -> str:
    for heading in headings:
        names = [name for name in table.columns if normalize_heading(name) == heading]
        if len(names) > 1:
            raise DataError(f"{table.origin} has more than one {heading!r} column. Keep one.")
        if names:
            return names[0]
    raise DataError(
        f"{table.origin} has no header row with a {description!r} column; its columns are "
        f"{format_names(table.columns)}. Start it with the row 'class,share'."
    )


def _infer_grouping(separator: str, texts: list[str], is_count: bool) -> bool | None:
    """Whether ``separator`` groups thousands in the column ``texts``; None if that is unclear."""
    others = [text for text in texts if not _AMBIGUOUS.fullmatch(text)]
    for text in others:
        if match := _GROUPED.fullmatch(text):
            return match[1] == separator
        if "." in text or "," in text:
            return separator not in text
    if all(separator in text for text in texts):
        return is_count  # both readings give the same ratios
    return True if is_count and all(text.isdigit() for text in others) else None
