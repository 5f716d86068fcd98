"""Reads the label files in a directory and joins their rows by image."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tailwise.common.errors import DataError
from tailwise.data.dataset import normalize_name
from tailwise.data.readers.file_tree import FileTree
from tailwise.data.readers.headings import is_split_title, normalize_heading
from tailwise.data.readers.labels import (
    AmbiguousLabelError,
    Evidence,
    Label,
    LabelColumn,
    is_one_to_one,
    select_label_column,
)
from tailwise.data.readers.locator import ImageLocator
from tailwise.data.readers.manifests import (
    NoImagesError,
    list_paths,
    merge_box_rows,
    rank_path_columns,
)
from tailwise.data.readers.options import MissingColumnError, ReadOptions
from tailwise.data.readers.table import Table
from tailwise.data.readers.table_search import (
    LABEL_FILE_NAME,
    TableSearch,
    get_stem,
    may_hold_predictions,
)
from tailwise.data.split_names import (
    find_split_name,
    match_split_directories,
    resolve_split_names,
)


@dataclass(frozen=True)
class LabelFile:
    """A table that lists images. ``column`` is None if it has no identifiable label column."""

    paths: list[str]
    metadata: Table
    column: LabelColumn | None
    error: DataError | None  # why ``column`` is None


@dataclass
class Annotations:
    """The rows of several label files, joined by image path."""

    search: TableSearch
    files: list[LabelFile] = field(default_factory=list)  # those that list images
    label_sources: list[LabelFile] = field(default_factory=list)
    labels: dict[str, Label] = field(default_factory=dict)
    splits: dict[str, str] = field(default_factory=dict)  # from the names of the label files
    unmatched: dict[str, DataError] = field(default_factory=dict)  # label files without images
    unmatched_split_files: list[str] = field(default_factory=list)  # keyed by unknown ids
    predictions: list[LabelFile] = field(default_factory=list)  # possibly a model's labels

    def join_metadata(self, origin: str, paths: Sequence[str]) -> Table:
        """The files' other columns, with one row for each of ``paths``."""
        row_by_path = {path: row for row, path in enumerate(paths)} if self.files else {}
        columns: dict[str, Any] = {}
        for file in self.files:
            rows = list(map(row_by_path.get, file.paths))
            for name, cells in file.metadata.columns.items():
                if name not in columns:
                    columns[name] = [None] * len(paths)
                joined = columns[name]
                for row, cell in zip(rows, cells, strict=True):
                    if row is not None and joined[row] is None:
                        joined[row] = cell
        return Table(self.files[0].metadata.origin if len(self.files) == 1 else origin, columns)


def read_annotations(
    tree: FileTree, locator: ImageLocator, options: ReadOptions, *, has_class_directories: bool
) -> Annotations:
    """Read the files of ``tree`` that list images which ``locator`` finds."""
    search = TableSearch(tree, options, has_class_directories)
    annotations = Annotations(search)
    for table, directory in search.read_tables():
        files = annotations.predictions if may_hold_predictions(table) else annotations.files
        try:
            files.append(_read_label_file(table, locator, directory, options))
        except (NoImagesError, MissingColumnError) as error:
            stem = get_stem(table.origin)
            has_label_file_name = LABEL_FILE_NAME.search(stem) or find_split_name(stem)
            if isinstance(error, MissingColumnError):
                search.errors.append(error)
            elif may_hold_predictions(table):
                continue
            elif has_label_file_name and len(table.columns) > 1 and _lists_files(table):
                annotations.unmatched[table.origin] = error
            elif is_split_title(stem) and 2 * len(table) > len(tree.images):
                annotations.unmatched_split_files.append(table.origin)
        except DataError as error:
            search.defer_error(table.origin, error)
    _join_labels(annotations)
    _join_splits(annotations, has_class_directories)
    return annotations


def _lists_files(table: Table) -> bool:
    """Whether a column holds image file names, or its heading states that it refers to images."""
    tiers = rank_path_columns(table)
    return bool(
        tiers[0]
        or tiers[1]
        or any(normalize_heading(name) not in ("id", "name") for name in tiers[2])
    )


def _read_label_file(
    table: Table, locator: ImageLocator, directory: Path, options: ReadOptions
) -> LabelFile:
    listing = merge_box_rows(list_paths(table, locator, directory, options))
    paths = list(map(listing.source.name, range(len(listing))))
    try:
        column = select_label_column(listing.metadata, options)
    except (AmbiguousLabelError, MissingColumnError) as error:
        return LabelFile(paths, listing.metadata, None, error)
    return LabelFile(paths, listing.metadata, column, None)


def _join_labels(annotations: Annotations) -> None:
    """Take labels from the files in order of evidence; files with equal evidence must agree."""
    labels = annotations.labels
    sources: dict[str, tuple[Evidence, str]] = {}
    ranked = [(file.column, index) for index, file in enumerate(annotations.files) if file.column]
    ranked.sort(key=lambda item: -item[0].evidence)
    for column, index in ranked:
        file = annotations.files[index]
        if column.evidence == Evidence.ONLY_CANDIDATE < ranked[0][0].evidence:
            break
        own: dict[str, Label] = {}
        for path, label in zip(file.paths, column.labels, strict=True):
            if label is not None:
                previous = own.setdefault(path, label)
                own[path] = label if previous == label else _combine_labels(previous, label)
        shared = [path for path in own if path in labels]
        conflicts = [
            p for p in shared if normalize_name(str(labels[p])) != normalize_name(str(own[p]))
        ]
        if conflicts:
            evidence, origin = sources[conflicts[0]]
            # The same classes may be listed once by name and once by index.
            is_recoding = len({own[path] for path in shared}) > 1 and (
                is_one_to_one([labels[path] for path in shared], [own[path] for path in shared])
                and set(own.values()).isdisjoint(labels.values())
            )
            if evidence > column.evidence or (is_recoding and len(shared) == len(own)):
                continue
            path = conflicts[0]
            raise DataError(
                f"{origin} labels {path} as {labels[path]!r}, and {file.metadata.origin} as "
                f"{own[path]!r}. Pass one of these files as DATA, or omit one with --exclude."
            )
        if len(own) > len(shared):
            annotations.label_sources.append(file)
        for path in own.keys() - shared:
            sources[path] = (column.evidence, file.metadata.origin)
        labels |= {path: label for path, label in own.items() if path not in labels}
        annotations.files[index] = replace(file, metadata=file.metadata.drop_columns(column.names))


def _combine_labels(*labels: Label) -> tuple[str, ...]:
    names = (
        name for label in labels for name in ((label,) if isinstance(label, str) else label or ())
    )
    return tuple(dict.fromkeys(names))


def _join_splits(annotations: Annotations, has_class_directories: bool) -> None:
    names = [LABEL_FILE_NAME.sub("", get_stem(file.metadata.origin)) for file in annotations.files]
    # Beside class directories, a file such as test_errors.csv is a report and defines no split.
    split_by_name = (match_split_directories if has_class_directories else resolve_split_names)(
        names
    )
    named = [
        (split_by_name[n], f)
        for n, f in zip(names, annotations.files, strict=True)
        if n in split_by_name
    ]
    origins: dict[str, str] = {}
    # An image that is listed for training and for evaluation is not trained on.
    for split, file in sorted(named, key=lambda item: ("train", "val", "test").index(item[0])):
        conflicts = [path for path in file.paths if annotations.splits.get(path, split) != split]
        is_subset = len(set(file.paths)) < len(annotations.splits)
        if 2 * len(conflicts) > len(file.paths) and not is_subset:
            raise DataError(
                f"{origins[conflicts[0]]} and {file.metadata.origin} list the same images for "
                "different splits. Pass one of these files as DATA, or omit one with --exclude."
            )
        annotations.splits |= dict.fromkeys(file.paths, split)
        origins |= dict.fromkeys(file.paths, file.metadata.origin)
    counts = Counter(annotations.splits.values())
    if named and "train" in split_by_name.values() and not counts["train"]:
        raise DataError(
            f"Every training image in {named[0][1].metadata.origin} and the files beside it is "
            "also listed for evaluation. Omit the surplus files with --exclude."
        )
