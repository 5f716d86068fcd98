"""Tables that list images: a label file passed as DATA, or a data frame."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tailwise.common.errors import DataError
from tailwise.data.readers.file_tree import get_path_prefix, has_image_name, to_relative_path
from tailwise.data.readers.headings import (
    BOX_HEADINGS,
    LABEL_HEADINGS,
    PATH_HEADINGS,
    TOTAL_ROW_NAMES,
    has_mask_word,
    normalize_heading,
)
from tailwise.data.readers.labels import select_label_column
from tailwise.data.readers.listing import Listing, concatenate_listings
from tailwise.data.readers.locator import ImageLocator
from tailwise.data.readers.options import COLUMN_OPTIONS, NO_COLUMN, ReadOptions, format_option
from tailwise.data.readers.parsers.registry import read_table
from tailwise.data.readers.parsers.via_csv import expand_via_attributes
from tailwise.data.readers.table import Table, format_names, is_number, sample_evenly, to_text
from tailwise.data.source import Source
from tailwise.data.split_names import find_split_name, infer_path_splits, resolve_split_names

_ANNOTATION_DIRECTORY = re.compile(r"annotations?|labels?|meta(data)?|splits?|lists?|csvs?", re.I)
# The pairs in such a file assign splits, whereas those in train_split.txt assign labels.
_SPLIT_LIST_NAME = re.compile(
    r"((list|data|eval|train_(val_)?test)_)*(split|partition)s?\.txt(\.gz)?", re.IGNORECASE
)


class NoImagesError(DataError):
    """No column of a table refers to images that exist."""


def read_label_table(path: str | Path, options: ReadOptions) -> Table:
    """The table of a label file, whose header row has any columns that ``options`` names."""
    headings = [str(name) for option in COLUMN_OPTIONS if (name := getattr(options, option))]
    table = expand_via_attributes(read_table(path, headings))
    if _SPLIT_LIST_NAME.fullmatch(Path(path).name) and list(table.columns) == ["path", "label"]:
        paths, splits = table.columns.values()
        return replace(table, columns={"path": paths, "partition": splits})
    return table


def read_manifest(path: Path, options: ReadOptions, *, is_labelled: bool = True) -> Listing:
    """The images that the file at ``path`` lists, with labels if ``is_labelled``.

    A list ``X_train.txt`` is read with the ``X_val.txt`` and ``X_test.txt`` beside it.
    """
    base_directory = search_directory = options.root_directory or path.parent
    if not options.root and _ANNOTATION_DIRECTORY.fullmatch(path.absolute().parent.name):
        search_directory = Path(os.path.normpath(path.parent / ".."))
    locator = ImageLocator(search_directory, options.exclude)
    splits_by_path = _find_sibling_lists(path) if is_labelled else {}
    listings = []
    for file in splits_by_path or [path]:
        table = read_label_table(file, options)
        if is_labelled:
            listing = list_labelled_paths(table, locator, base_directory, options)
        else:
            listing = list_paths(table, locator, base_directory, options)
        if splits_by_path:
            listing = replace(listing, implied_splits=[splits_by_path[file]] * len(listing))
        listings.append(listing)
    return concatenate_listings(str(path), listings)


def list_paths(
    table: Table, locator: ImageLocator, base_directory: Path, options: ReadOptions
) -> Listing:
    """One unlabelled row for each row of ``table``; the other columns become the metadata."""
    if not len(table):
        raise NoImagesError(f"{table.origin} lists no images. Add a row for each image.")
    name = _select_path_column(table, locator, base_directory, options)
    references = table.get_texts(name)
    if references[-1].casefold().removesuffix(":") in TOTAL_ROW_NAMES:
        table, references = table.take(range(len(table) - 1)), references[:-1]
    if "" in references:
        raise DataError(
            f"{table.describe_row(references.index(''))} has no path in the column {name!r}. "
            "Fill it in or remove the row."
        )
    metadata = table.drop_columns([name])
    prefix = get_path_prefix(locator.search_directory)
    *directories, file_name = to_relative_path(os.path.normpath(table.origin), prefix).split("/")
    # A label file in annotations/ does not refer to the masks beside it.
    directories = [name for name in directories if not has_mask_word(name)]
    file_hints = [*directories, find_split_name(file_name) or ""]

    def get_hints(row: int) -> list[str]:
        return [to_text(cells[row]) for cells in metadata.columns.values()] + file_hints

    paths = locator.locate(references, base_directory, table.origin, get_hints)
    return Listing(
        Source.of_files(paths),
        [None] * len(paths),
        metadata,
        base_directory=locator.search_directory,
    )


def list_labelled_paths(
    table: Table, locator: ImageLocator, base_directory: Path, options: ReadOptions
) -> Listing:
    """Like `list_paths`, with labels, and with the splits that the image directories imply."""
    listing = add_labels(
        merge_box_rows(list_paths(table, locator, base_directory, options)), options
    )
    if options.split_column == NO_COLUMN:
        return listing
    prefix = get_path_prefix(locator.search_directory)
    paths = (to_relative_path(listing.source.name(row), prefix) for row in range(len(listing)))
    splits = infer_path_splits(paths)
    label_splits = resolve_split_names(
        label for label in set(listing.labels) if isinstance(label, str)
    )
    # Directories called train and test may be those of two classes.
    if not any(splits) or {"train"} < set(label_splits.values()):
        return listing
    return replace(listing, implied_splits=splits)


def add_labels(listing: Listing, options: ReadOptions) -> Listing:
    """Move the label column from the metadata of ``listing`` to its labels."""
    column = select_label_column(listing.metadata, options)
    return replace(
        listing,
        labels=column.labels,
        class_order=column.class_order,
        metadata=listing.metadata.drop_columns(column.names),
        notes=[*listing.notes, f"Labels: the {column.describe()} of {listing.metadata.origin}."],
    )


def merge_box_rows(listing: Listing) -> Listing:
    """One row for each image, from a table with one row for each bounding box."""
    table = listing.metadata
    if not any(normalize_heading(name) in BOX_HEADINGS for name in table.columns):
        return listing
    rows_by_path = defaultdict(list)
    for row in range(len(listing)):
        rows_by_path[listing.source.name(row)].append(row)
    columns: dict[str, Sequence[Any]] = {}
    for name, cells in table.columns.items():
        columns[name] = [
            list({to_text(cells[row]): cells[row] for row in rows}.values())
            for rows in rows_by_path.values()
        ]
    return replace(
        listing,
        source=Source.of_files(list(rows_by_path)),
        labels=[None] * len(rows_by_path),
        metadata=Table(table.origin, columns),
    )


def select_image_column(origin: str, names: Sequence[str]) -> str:
    """Among the columns ``names`` that hold images or their paths, the one to classify."""
    names = [name for name in names if not has_mask_word(name)] or names
    for heading in PATH_HEADINGS:
        if len(matches := [name for name in names if normalize_heading(name) == heading]) == 1:
            return matches[0]
    if len(names) > 1:
        raise DataError(
            f"{origin} has images in the columns {format_names(names)}. "
            f"Name one with {format_option('path_column')}."
        )
    return names[0]


def _select_path_column(
    table: Table, locator: ImageLocator, base_directory: Path, options: ReadOptions
) -> str:
    if options.path_column is None:
        tiers = rank_path_columns(table)
    else:
        tiers = [[table.require_column(options.path_column, "path_column")]]
    for names in tiers:
        found = [
            name for name in names if locator.has_matches(table.get_texts(name), base_directory)
        ]
        if found:
            return select_image_column(table.origin, found)
    for name in tiers[0] if len(tiers) == 1 else [*tiers[0], *tiers[1], *tiers[2]]:
        if example := next(filter(None, table.get_texts(name)), None):
            raise NoImagesError(
                f"The images that {table.origin} lists do not exist: {example!r} (column {name!r}) "
                f"is not in {base_directory}. Name the image directory with --root, or another "
                f"column with {format_option('path_column')}."
            )
    raise NoImagesError(
        f"{table.origin} has the columns {format_names(table.columns)}, and none refers to images "
        f"in {base_directory}. Name the column with {format_option('path_column')}, and the "
        "image directory with --root."
    )


def rank_path_columns(table: Table) -> list[list[str]]:
    """Candidate columns in tiers: file names before ids, and known headings before others."""
    tiers: list[list[str]] = [[], [], [], [], []]
    for name, cells in table.columns.items():
        heading = normalize_heading(name)
        texts = list(filter(None, map(to_text, sample_evenly(cells, 50))))
        if heading in LABEL_HEADINGS or not texts:
            continue
        if any(map(has_image_name, texts)):
            tiers[4 if has_mask_word(name) else 0 if heading in PATH_HEADINGS else 1].append(name)
        elif heading in PATH_HEADINGS:
            tiers[2].append(name)
        # Any counter matches numbered files, so numbers count only under a heading for ids.
        elif 2 * len(set(texts)) > len(texts) and (
            heading.endswith("id") or not all(map(is_number, texts))
        ):
            tiers[3].append(name)
    return tiers


def _find_sibling_lists(path: Path) -> dict[Path, str]:
    if path.suffix.lower() != ".txt" or not path.stem.endswith("train"):
        return {}
    prefix = path.stem.removesuffix("train")
    words = ("train", "val", "valid", "validation", "dev", "test", "testing")
    existing = [word for word in words if path.with_stem(prefix + word).is_file()]
    splits = resolve_split_names(existing)
    return {path.with_stem(prefix + word): splits[word] for word in existing if len(existing) > 1}
