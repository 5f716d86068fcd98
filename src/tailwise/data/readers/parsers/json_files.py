"""JSON and JSON Lines: records, mappings from file names to labels, and tools' exports."""

import json
from collections.abc import Collection
from typing import Any

from tailwise.common.errors import DataError
from tailwise.data.readers.file_tree import has_image_name
from tailwise.data.readers.headings import LABEL_HEADINGS, PATH_HEADINGS, normalize_heading
from tailwise.data.readers.parsers.json_exports import CONVERTERS, Record
from tailwise.data.readers.parsers.text import decode_text
from tailwise.data.readers.table import Table
from tailwise.data.split_names import parse_split_name


def parse_json(content: bytes, origin: str, headings: Collection[str]) -> Table:
    text = decode_text(content, origin)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        if getattr(error, "msg", "") == "Extra data":  # pandas writes JSON Lines to .json files
            return parse_json_lines(content, origin, headings)
        raise DataError(f"{origin} is not valid JSON ({error}). Export it again.") from None
    return _build_table(document, origin)


def parse_json_lines(content: bytes, origin: str, headings: Collection[str]) -> Table:
    records = []
    for line_number, line in enumerate(decode_text(content, origin).split("\n"), start=1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except ValueError, RecursionError:
            raise DataError(
                f"{origin}, line {line_number}, is not valid JSON. Write one object on each line."
            ) from None
    return _build_table(records, origin)


def _build_table(document: Any, origin: str) -> Table:
    try:
        for convert in CONVERTERS:
            if (records := convert(document)) is not None:
                return Table.from_records(origin, records)
        return Table.from_records(origin, list(map(_flatten, _convert_generic(document))))
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(
            f"{origin} has a missing or malformed field ({error!r}). Export it again."
        ) from None


def _convert_generic(document: Any) -> list[Record]:
    if isinstance(document, list):
        return list(map(_convert_item, document))
    if not isinstance(document, dict) or not document:
        return []
    values = list(document.values())
    if "imagePath" in document:  # LabelMe's file for one image
        labels = [name for name, is_set in (document.get("flags") or {}).items() if is_set]
        return [{"path": document["imagePath"], "label": labels or document.get("shapes")}]
    if not has_image_name(next(iter(document))):
        if has_path_key := any(normalize_heading(key) in PATH_HEADINGS for key in document):
            if all(isinstance(value, dict) for value in values):  # pandas' default orientation
                rows = values[0]
                return [{key: cells.get(row) for key, cells in document.items()} for row in rows]
            if all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
                return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
        if splits := [key for key in document if parse_split_name(key)]:
            return [
                record | {"split": key}
                for key in splits
                for record in _convert_generic(document[key])
            ]
        lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
        if nested := [value for value in lists.values() if isinstance(value[0], dict | list)]:
            return _convert_generic(max(nested, key=len))
        if lists and not has_path_key:
            return [{"path": path, "label": key} for key, paths in lists.items() for path in paths]
    return [
        {"id": key} | (value if isinstance(value, dict) else {"label": value})
        for key, value in document.items()
    ]


def _convert_item(item: Any) -> Record:
    if isinstance(item, dict):
        return item
    if isinstance(item, list):
        names = ("path", "label") if len(item) == 2 else map(str, range(1, len(item) + 1))
        return dict(zip(names, item, strict=True))
    return {"path": item}


def _flatten(record: Record) -> Record:
    """Nested fields become columns under their own key, or ``parent.key`` if that is taken."""
    nested = {
        key: value
        for key, value in record.items()
        if isinstance(value, dict) and normalize_heading(key) not in LABEL_HEADINGS
    }
    flat = {key: value for key, value in record.items() if key not in nested}
    for parent, value in nested.items():
        for key, cell in _flatten(value).items():
            flat[f"{parent}.{key}" if key in flat else key] = cell
    return flat
