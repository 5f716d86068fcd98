"""Applies the manifests of ``--labels`` to a listed data set, without changing any file."""

# os.path, because pathlib takes seconds for 500,000 paths.
# ruff: noqa: PTH111, PTH113, PTH118

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from tailwise.common.errors import DataError, suggest_name
from tailwise.common.files import unescape_formula
from tailwise.data.dataset import (
    DatasetSplits,
    ImageSet,
    match_class_names,
    normalize_name,
    to_class_name,
)
from tailwise.data.readers.file_tree import ExcludeFilter
from tailwise.data.readers.groups import extend_groups
from tailwise.data.readers.labels import select_label_column
from tailwise.data.readers.manifests import rank_path_columns, read_label_table
from tailwise.data.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from tailwise.data.readers.parquet import read_parquet_images
from tailwise.data.readers.table import Table, format_names
from tailwise.data.readers.table_search import identify_generated_file
from tailwise.data.redaction import PathRedactor
from tailwise.data.source import Source

_PARQUET_ROW = re.compile(r"(.+\.parquet)#(\d+)", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class _Update:
    path: str  # canonical
    label: str
    cells: dict[str, str]  # the row's other columns, which may hold group ids


def apply_label_updates(
    dataset: DatasetSplits, options: ReadOptions, redactor: PathRedactor
) -> DatasetSplits:
    """``dataset`` with the manifests ``options.labels`` applied; a later one takes precedence.

    A row that names an image of ``dataset`` relabels it within its split. Any other row adds its
    image to the training split, marked in ``is_added``. ``redactor`` gives the paths relative to
    DATA by which a report names images.
    """
    if not options.labels:
        return dataset
    resolver = _PathResolver(dataset, redactor)
    classes = list(dict.fromkeys(name for part in dataset.splits.values() for name in part.classes))
    updates: dict[str, _Update] = {}
    for manifest in options.labels:
        updates |= _read_manifest(Path(manifest).expanduser(), resolver, options, classes)
    splits, changed_counts = {}, Counter[str]()
    for name, images in dataset.splits.items():
        paths = resolver.paths_by_split[name]
        labels = {i: updates[path].label for i, path in enumerate(paths) if path in updates}
        splits[name], changed_counts[name] = _relabel_images(images, labels)
    exclude_filter = ExcludeFilter(options.exclude)
    added = [
        update
        for path, update in updates.items()
        if path not in resolver.listed_paths and not exclude_filter.matches(path)
    ]
    # Data without a training split is for evaluation, which never scores added images.
    if added and "train" in splits:
        splits["train"] = _append_images(splits["train"], added, options)
    for name, images in splits.items():
        original = dataset.splits[name]
        declared = [original.classes[index] for index in np.flatnonzero(original.counts == 0)]
        splits[name] = images.without_empty_classes(keep=declared)
    notes = list(_describe_changes(dataset, splits, changed_counts))
    return replace(dataset, splits=splits, notes=dataset.notes + notes)


def is_stored_image(path: str) -> bool:
    """Whether ``path`` names a file, or a row of a parquet file as ``FILE#ROW``."""
    return os.path.isfile(match[1] if (match := _PARQUET_ROW.fullmatch(path)) else path)


class _PathResolver:
    """Maps the spellings of an image's path to one canonical path."""

    def __init__(self, dataset: DatasetSplits, redactor: PathRedactor) -> None:
        self._resolve_directory = cache(os.path.realpath)
        self.paths_by_split: dict[str, list[str]] = {}
        self._paths_by_key: defaultdict[str, set[str]] = defaultdict(set)
        for split, images in dataset.splits.items():
            names = [images.name(index) for index in range(len(images))]
            self.paths_by_split[split] = list(map(self._canonicalize, names))
            for name, path in zip(names, self.paths_by_split[split], strict=True):
                self._paths_by_key[_to_key(redactor.redact_path(name))].add(path)
        self.listed_paths = {path for paths in self.paths_by_split.values() for path in paths}

    def find_paths(self, reference: str, directory: Path) -> set[str]:
        """The images at ``reference``, relative to DATA, ``directory`` or the working directory."""
        spellings = {os.path.expanduser(text) for text in (reference, reference.replace("\\", "/"))}
        paths = {
            self._canonicalize(os.path.join(base, spelling))
            for base in (directory, "")
            for spelling in spellings
            if "\0" not in spelling
        }
        existing = {path for path in paths if path in self.listed_paths or is_stored_image(path)}
        return existing | self._paths_by_key.get(_to_key(reference), set())

    def _canonicalize(self, path: str) -> str:
        directory, name = os.path.split(path)
        return os.path.join(self._resolve_directory(directory), name)


def _to_key(path: str) -> str:
    return unicodedata.normalize("NFC", path.replace("\\", "/").removeprefix("./"))


def _read_manifest(
    path: Path, resolver: _PathResolver, options: ReadOptions, classes: list[str]
) -> dict[str, _Update]:
    """The labelled rows by canonical path. New classes are appended to ``classes``."""
    if not path.is_file():
        raise DataError(
            f"--labels {path} is not a file. Pass a table with the columns path and label."
        )
    if kind := identify_generated_file(str(path)):
        raise DataError(
            f"--labels {path} is {kind}, so its labels are a model's suggestions. Correct them, or "
            "pass the manifest that the labelling page saves."
        )
    table = read_label_table(path, options)
    if not len(table):
        raise DataError(f"--labels {path} lists no images. Add a row for each image.")
    path_column = options.path_column and table.find_column(options.path_column)
    path_column = path_column or next((n for tier in rank_path_columns(table) for n in tier), None)
    if path_column is None:
        raise DataError(
            f"--labels {path} has the columns {format_names(table.columns)}, and none lists "
            "images. Name that column path."
        )
    references, metadata = table.get_texts(path_column), table.drop_columns([path_column])
    columns = {name: metadata.get_texts(name) for name in metadata.columns}
    updates: dict[str, _Update] = {}
    for row, label in _read_labels(metadata, options, classes).items():
        reference = unescape_formula(references[row])
        paths = sorted(resolver.find_paths(reference, path.parent))
        if len(paths) != 1:
            cause = (
                f"matches both {paths[0]} and {paths[1]}. Write its absolute path."
                if paths
                else "is neither an image of DATA nor an existing file. Correct or remove the row."
            )
            raise DataError(f"{table.describe_row(row)} lists {reference!r}, which {cause}")
        cells = {name: unescape_formula(texts[row]) for name, texts in columns.items()}
        earlier = updates.setdefault(paths[0], _Update(paths[0], label, cells))
        if earlier.label != label:
            raise DataError(
                f"{table.describe_row(row)} labels {reference!r} {label!r}, but an earlier row "
                f"labels it {earlier.label!r}. Remove one of the rows."
            )
    return updates


def _read_labels(table: Table, options: ReadOptions, classes: list[str]) -> dict[int, str]:
    """The class of each labelled row, as spelt in ``classes``, to which new ones are appended."""
    has_column = options.label_column and table.find_column(options.label_column)
    column = select_label_column(table, options if has_column else DEFAULT_READ_OPTIONS)
    known_classes, labels = set(classes), {}
    for row, text in enumerate(map(unescape_formula, table.get_texts(column.names[0]))):
        # A class of DATA may be spelt like a missing value, such as NULL.
        is_class = len(column.names) == 1 and text in known_classes
        label = text if is_class else column.labels[row]
        if isinstance(label, tuple):
            raise DataError(f"{table.describe_row(row)} has several labels. Keep one.")
        if label is not None:
            labels[row] = to_class_name(unescape_formula(label))
    if not labels:
        raise DataError(
            f"--labels {table.origin} has no label in the {column.describe()}. Fill it in."
        )
    names = list(dict.fromkeys(labels.values()))
    spellings, new_classes = {}, dict[str, str]()
    for name, index in zip(names, match_class_names(names, classes).tolist(), strict=True):
        key = normalize_name(name)
        spellings[name] = classes[index] if index >= 0 else new_classes.setdefault(key, name)
    classes += new_classes.values()
    return {row: spellings[label] for row, label in labels.items()}


def _encode_labels(images: ImageSet, names: list[str]) -> tuple[np.ndarray, tuple[str, ...]]:
    """The indices of ``names``, and the classes of ``images`` followed by those that they lack."""
    is_new = match_class_names(names, images.classes) < 0
    new_classes = dict.fromkeys(names[index] for index in np.flatnonzero(is_new))
    classes = (*images.classes, *new_classes)
    return match_class_names(names, classes), classes


def _relabel_images(images: ImageSet, names_by_index: dict[int, str]) -> tuple[ImageSet, int]:
    """The relabelled ``images``, and the number of labels that changed."""
    labels = images.labels.copy()
    labels[list(names_by_index)], classes = _encode_labels(images, list(names_by_index.values()))
    return replace(images, labels=labels, classes=classes), int((labels != images.labels).sum())


def _append_images(images: ImageSet, added: list[_Update], options: ReadOptions) -> ImageSet:
    paths = [update.path for update in added]
    old, new, offset = images.source, _open_images(paths), int(images.rows.max()) + 1
    source = Source(
        lambda row: old.read(row) if row < offset else new.read(row - offset),
        lambda row: old.name(row) if row < offset else new.name(row - offset),
        pixel_format=old.pixel_format,
    )
    labels, classes = _encode_labels(images, [update.label for update in added])
    metadata = Table.from_records("--labels", [update.cells for update in added])
    groups, ids_by_group_kind = extend_groups(images, metadata, paths, options)
    return replace(
        images,
        source=source,
        rows=np.r_[images.rows, offset + np.arange(len(added))],
        labels=np.r_[images.labels, labels],
        classes=classes,
        groups=groups,
        ids_by_group_kind=ids_by_group_kind,
        is_added=np.arange(len(images) + len(added)) >= len(images),
    )


def _open_images(paths: list[str]) -> Source:
    """The images at ``paths``, each a file or a row of a parquet file (``FILE#ROW``)."""
    sources, matches = {}, list(map(_PARQUET_ROW.fullmatch, paths))
    for match in filter(None, matches):
        file = Path(match[1])
        if match[1] not in sources:
            sources[match[1]] = read_parquet_images([file], file.parent, DEFAULT_READ_OPTIONS)
        if int(match[2]) >= (row_count := len(sources[match[1]])):
            raise DataError(f"--labels lists {match[0]}, but {file} has only {row_count:,} rows.")
    return Source(
        lambda row: sources[m[1]].source.read(int(m[2])) if (m := matches[row]) else paths[row],
        paths.__getitem__,
    )


def _describe_changes(
    original: DatasetSplits, splits: dict[str, ImageSet], changed_counts: Counter[str]
) -> Iterator[str]:
    added_count = sum(map(len, splits.values())) - sum(map(len, original.splits.values()))
    changes = ", ".join(f"{count:,} in {name}" for name, count in changed_counts.items() if count)
    yield f"--labels: images added for training only: {added_count:,}; relabelled: {changes or 0}."
    if train := splits.get("train"):
        known_classes = original.splits["train"].classes
        for name in sorted(set(train.classes) - set(known_classes)):
            yield f"--labels adds the class {name!r}.{suggest_name(name, known_classes)}"
