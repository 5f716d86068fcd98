"""Finds the split column of a table by its values and its heading."""

from collections.abc import Sequence

from tailwise.common.errors import DataError
from tailwise.data.readers.headings import SPLIT_HEADINGS, is_split_title, normalize_heading
from tailwise.data.readers.options import NO_COLUMN, ReadOptions, format_option
from tailwise.data.readers.table import Table, format_names, to_text
from tailwise.data.split_names import parse_split_name, resolve_split_names, split_words

_MAX_DISTINCT_VALUES = 30
_FLAG_BY_TEXT = {
    **dict.fromkeys(("1", "1.0", "1,0", "true", "t", "yes", "y"), True),
    **dict.fromkeys(("0", "0.0", "0,0", "false", "f", "no", "n"), False),
}
# Too short to name a split anywhere but under a heading for splits.
_SPLIT_BY_ABBREVIATION = {"tr": "train", "va": "val", "vl": "val", "te": "test", "ts": "test"}
# The words that may accompany a split word in the heading of a boolean column.
_FLAG_WORDS = frozenset(("is", "in", "for", "use", "used", "flag"))


def is_split_column(table: Table, name: str) -> bool:
    return _map_values(table, name) is not None


def read_split_column(
    table: Table, options: ReadOptions, implied_splits: Sequence[str | None]
) -> tuple[str, list[str | None]] | None:
    """The name of the split column and each row's split, or None if there is no such column.

    A row with an empty cell takes its entry of ``implied_splits``.
    """
    if options.split_column is None:
        mappings = {name: _map_values(table, name) for name in table.columns}
        names = [name for name, mapping in mappings.items() if mapping is not None]
        names = (
            [name for name in names if normalize_heading(name) == "split"]
            or [name for name in names if mappings[name]]
            # Unknown codes are an error, unless file or directory names give the splits.
            or ([] if {"train"} < set(implied_splits) - {None} else names)
        )
    elif options.split_column == NO_COLUMN:
        return None
    else:
        names = [table.require_column(options.split_column, "split_column")]
    if not names:
        return None
    columns = [_read_splits(table, name, implied_splits) for name in names]
    # A constant column, such as the name of the source, says nothing against one that varies.
    varying = [index for index, splits in enumerate(columns) if len(set(splits)) > 1] or [0]
    if any(columns[index] != columns[varying[0]] for index in varying):
        raise DataError(
            f"{table.origin} has different splits in the columns {format_names(names)}. "
            f"Name one with {format_option('split_column')}."
        )
    return names[varying[0]], columns[varying[0]]


def _read_splits(table: Table, name: str, implied_splits: Sequence[str | None]) -> list[str | None]:
    texts = table.get_texts(name)
    mapping = _map_values(table, name) or resolve_split_names(filter(parse_split_name, set(texts)))
    splits = [
        mapping.get(text) if text else implied
        for text, implied in zip(texts, implied_splits, strict=True)
    ]
    if None in splits:
        row = splits.index(None)
        raise DataError(
            f"{table.describe_row(row)} has the split {texts[row]!r} in the column {name!r}, whose "
            f"values are {format_names(sorted(set(texts)))}. Use train, val or test, or set "
            f"{format_option('split_column')} to another column or to {NO_COLUMN!r}."
        )
    return splits


def _map_values(table: Table, name: str) -> dict[str, str] | None:
    """The split of each known value of the column ``name``, or None if it is no split column."""
    heading = normalize_heading(name)
    if (
        heading != "split"
        and len(set(map(to_text, table.columns[name][:200]))) > _MAX_DISTINCT_VALUES
    ):
        return None
    texts = table.get_texts(name)
    values = set(texts) - {""}
    if not values or len(values) > _MAX_DISTINCT_VALUES:
        return {} if values and heading == "split" else None
    is_boolean = all(value.lower() in _FLAG_BY_TEXT for value in values)
    if is_boolean and (flag_mapping := _map_flags(name, texts)):
        return flag_mapping
    mapping = resolve_split_names(filter(parse_split_name, values))
    if heading in SPLIT_HEADINGS or is_split_title(name):
        abbreviations = {value: _SPLIT_BY_ABBREVIATION.get(value.lower()) for value in values}
        if "train" in (*abbreviations.values(), *mapping.values()):
            mapping |= {value: split for value, split in abbreviations.items() if split}
    splits = set(mapping.values())
    # A few split names in a column of notes do not make it the split column.
    is_mostly_splits = 2 * sum(text in mapping for text in texts) >= len(texts)
    is_constant_split = is_mostly_splits and splits != {"val"}  # "valid" alone is a status
    if (
        heading == "split"
        or (splits and heading in SPLIT_HEADINGS)
        or (len(values) > 1 and _holds_split_codes(name, values))
        or ({"train"} < splits and is_mostly_splits)
        or (len(mapping) == len(values) and (len(splits) > 1 or is_constant_split))
    ):
        return mapping
    return None


def _holds_split_codes(name: str, values: set[str]) -> bool:
    """Whether the heading ``name`` states that ``values`` are splits, whatever they are."""
    are_codes = len(values) <= 3 and all(len(value) <= 2 for value in values)
    return (
        is_split_title(name)
        or (normalize_heading(name) in ("set", "subset") and are_codes)
        or (split_words(name)[:1] == ["is"] and _parse_flag_heading(name) in ("train", "test"))
    )


def _parse_flag_heading(name: str) -> str | None:
    """The split whose members a boolean column such as ``is_test`` or ``train_flag`` marks."""
    words = [word for word in split_words(name) if word not in _FLAG_WORDS]
    if is_split_title(name) or split_words(name) in (["valid"], ["validation"], ["evaluation"]):
        return None  # "train_test" does not say which split is 1, and "valid" is a status
    return parse_split_name(" ".join(words))


def _map_flags(name: str, texts: list[str]) -> dict[str, str] | None:
    """The splits of a boolean column such as ``is_test`` or ``is_train``."""
    split = _parse_flag_heading(name)
    flags = {text: _FLAG_BY_TEXT[text.lower()] for text in set(texts) if text}
    if split == "train":
        return {text: "train" if flag else "test" for text, flag in flags.items()}
    # If it is true for most rows, is_valid refers to validity.
    is_mostly_true = 2 * sum(flags.get(text, False) for text in texts) > len(texts)
    if split is None or (split == "val" and is_mostly_true):
        return None
    return {text: split if flag else "train" for text, flag in flags.items()}
