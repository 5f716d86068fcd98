"""Selects the label column of a table and parses its cells."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from tailwise.common.errors import DataError
from tailwise.data.readers.groups import is_group_heading
from tailwise.data.readers.headings import (
    LABEL_HEADINGS,
    SECONDARY_LABEL_HEADINGS,
    is_metadata_heading,
    normalize_heading,
)
from tailwise.data.readers.options import ReadOptions, format_option
from tailwise.data.readers.split_columns import is_split_column
from tailwise.data.readers.table import Table, format_names, is_number, sample_evenly, to_text

# A class name, several for an image with several classes, or None for an unlabelled image.
type Label = str | tuple[str, ...] | None

_MISSING_TEXTS = {"", "#N/A", "N/A", "n/a", "NaN", "NULL", "<NA>"}
# Each of these can be a class name, so it is a missing value only among numbers.
_MISSING_NUMBERS = {"NA", "nan", "None", "null", "?", "-"}
_BIT_BY_TEXT = {
    "": 0,
    "0": 0,
    "0.0": 0,
    "0,0": 0,
    "false": 0,
    "1": 1,
    "1.0": 1,
    "1,0": 1,
    "true": 1,
}
_NESTED_LABEL_KEY = re.compile(r"choices|.*labels?|class|category|name")


class Evidence(IntEnum):
    """Why a column is taken for the label column, from the weakest reason to the strongest."""

    ONLY_CANDIDATE = 1
    SECONDARY_HEADING = 2  # or one-hot columns
    PRIMARY_HEADING = 3
    REQUESTED = 4


@dataclass(frozen=True)
class LabelColumn:
    names: tuple[str, ...]  # several for one-hot columns
    labels: list[Label]
    evidence: Evidence
    class_order: Sequence[str] | None = None

    def describe(self) -> str:
        kind = "column" if len(self.names) == 1 else "one-hot columns"
        return f"{kind} {format_names(self.names)}"


class AmbiguousLabelError(DataError):
    """No single column can be identified as the label column."""


def select_label_column(table: Table, options: ReadOptions) -> LabelColumn:
    """The labels of ``table``, which must no longer contain its path column."""
    if (requested := options.label_column) is not None:
        if table.find_column(requested) is None and "," in str(requested):
            names = [table.require_column(name, "label_column") for name in requested.split(",")]
            if (bits := _read_bits(table, names)).keys() != set(names):
                raise DataError(
                    f"{format_option('label_column')} is {requested!r}, but not all of these "
                    f"columns of {table.origin} hold only 0 and 1. Name one column."
                )
            return _decode_one_hot(bits, Evidence.REQUESTED)
        return _read_column(
            table, table.require_column(requested, "label_column"), Evidence.REQUESTED
        )
    reserved = [
        table.find_column(name) for name in (options.split_column, options.group_column) if name
    ]
    names = [name for name in table.columns if name not in reserved]
    for heading in LABEL_HEADINGS:
        matches = [name for name in names if normalize_heading(name) == heading]
        if len(matches) > 1:
            raise DataError(f"{table.origin} has more than one {heading!r} column. Keep one.")
        if matches:
            return _read_column(table, matches[0], Evidence.PRIMARY_HEADING)
    one_hot = _find_one_hot(table, names)
    names = [name for name in names if not is_split_column(table, name)]
    candidates = [
        _read_column(table, name, Evidence.SECONDARY_HEADING)
        for name in names
        if (normalize_heading(name) in SECONDARY_LABEL_HEADINGS or name in table.class_names)
        and not (one_hot and name in one_hot.names)
    ]
    candidates = [column for column in [*candidates, one_hot] if column and any(column.labels)]
    if candidates and all(is_one_to_one(c.labels, candidates[0].labels) for c in candidates[1:]):
        return min(candidates, key=lambda column: has_numeric_labels(column.labels))
    remaining = list_candidate_columns(table, names)
    if not candidates and len(remaining) == 1:
        return _read_column(table, remaining[0], Evidence.ONLY_CANDIDATE)
    found = f"has the columns {format_names(table.columns)}" if names else "has no other column"
    raise AmbiguousLabelError(
        f"{table.origin} lists images and {found}, so it is unclear which column holds the "
        f"labels. Name it with {format_option('label_column')}."
    )


def list_candidate_columns(table: Table, names: Sequence[str]) -> list[str]:
    """Those of the columns ``names`` that could hold labels."""
    candidates = []
    for name in names:
        if is_metadata_heading(name) or is_group_heading(name) or is_split_column(table, name):
            continue
        texts = list(filter(None, map(to_text, sample_evenly(table.columns[name], 20_000))))
        is_identifier = len(texts) > 10 and len(set(texts)) > 0.9 * len(texts)
        if texts and not is_identifier:
            candidates.append(name)
    return candidates


def is_one_to_one(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two sequences of labels partition their rows in the same way."""
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


def has_numeric_labels(labels: Sequence[Label]) -> bool:
    return all(is_number(label) for label in set(labels) if isinstance(label, str))


def _read_column(table: Table, name: str, evidence: Evidence) -> LabelColumn:
    parsed = [
        cell.strip() if type(cell) is str else _parse_cell(cell) for cell in table.columns[name]
    ]
    texts = {label for label in set(parsed) if isinstance(label, str)}
    for text in texts:
        if "\n" in text:
            raise DataError(
                f"{table.describe_row(parsed.index(text))} has a label that spans several lines. "
                "Close the open quote."
            )
    replacements: dict[Any, Label] = dict.fromkeys(_MISSING_TEXTS)
    numbers = texts - _MISSING_TEXTS - _MISSING_NUMBERS
    if numbers and all(re.fullmatch(r"-?\d+([.,]0+)?", text) for text in numbers):
        # An integer column that passed through floats reads 3.0 for 3.
        replacements |= {text: re.split("[.,]", text)[0] for text in numbers}
        replacements |= dict.fromkeys(_MISSING_NUMBERS)
    for text in texts:
        if text.startswith(('{"', '["', "[{", "['", "[]", "{}")):
            replacements[text] = _parse_serialized(text)
    labels = [replacements.get(label, label) for label in parsed]
    return LabelColumn((name,), labels, evidence, table.class_names.get(name))


def _parse_serialized(text: str) -> Label:
    """A list or object that an export wrote into one cell."""
    try:
        return _parse_cell(json.loads(text.replace("'", '"') if text.startswith("['") else text))
    except ValueError, RecursionError:
        return text


def _parse_cell(cell: Any) -> Label:
    names = tuple(dict.fromkeys(_collect_names(cell)))
    return names if len(names) > 1 else next(iter(names), None)


def _collect_names(cell: Any) -> list[str]:
    if isinstance(cell, np.ndarray):
        cell = cell.tolist()
    if isinstance(cell, dict):
        if all(isinstance(value, bool) for value in cell.values()):  # check boxes
            return [name for name, is_checked in cell.items() if is_checked]
        values = (value for key, value in cell.items() if _NESTED_LABEL_KEY.fullmatch(str(key)))
        return _collect_names(next(values, None))
    if isinstance(cell, list | tuple):
        return [name for item in cell for name in _collect_names(item)]
    return [text] if (text := to_text(cell)) else []


def _read_bits(table: Table, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Those of the columns ``names`` that hold only 0 and 1, as boolean arrays."""
    bits = {}
    for name in names:
        if all(to_text(cell).lower() in _BIT_BY_TEXT for cell in table.columns[name][:20]):
            values = [_BIT_BY_TEXT.get(text.lower()) for text in table.get_texts(name)]
            if None not in values:
                bits[name] = np.array(values, dtype=bool)
    return bits


def _find_one_hot(table: Table, names: Sequence[str]) -> LabelColumn | None:
    bits = _read_bits(table, [name for name in names if normalize_heading(name)])
    if len(bits) < 2 or not len(table):
        return None
    # Up to two binary columns at either end may be attributes and not classes.
    ordered = list(bits)
    runs = [ordered[start : len(ordered) - end] for start in range(3) for end in range(3)]
    runs = sorted((run for run in runs if len(run) >= 2), key=len, reverse=True)
    for run in runs:
        counts = sum(bits[name].astype(np.int32) for name in run)
        is_complete = len(run) == len(bits)
        # All columns may leave some rows without a class or with several; a subset may not.
        is_mostly_one_hot = np.mean(counts > 1) <= 0.1 and np.mean(counts == 1) >= 0.5
        if np.all(counts == 1) or (is_complete and is_mostly_one_hot):
            if all(is_split_column(table, name) for name in run):
                return None
            return _decode_one_hot({name: bits[name] for name in run}, Evidence.SECONDARY_HEADING)
    return None


def _decode_one_hot(bits: dict[str, np.ndarray], evidence: Evidence) -> LabelColumn:
    classes: list[list[str]] = [[] for _ in next(iter(bits.values()))]
    for name, values in bits.items():
        if normalize_heading(name) not in ("unlabeled", "unlabelled"):
            for row in np.flatnonzero(values):
                classes[row].append(name)
    return LabelColumn(tuple(bits), list(map(_parse_cell, classes)), evidence)
