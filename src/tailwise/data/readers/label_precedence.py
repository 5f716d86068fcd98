"""Decides whether the label files or the directory names of a directory hold the labels."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tailwise.common.errors import DataError
from tailwise.data.dataset import normalize_name, to_class_name
from tailwise.data.readers.file_tree import FileTree, to_relative_path
from tailwise.data.readers.groups import is_group_heading
from tailwise.data.readers.label_files import Annotations, LabelFile
from tailwise.data.readers.labels import (
    Evidence,
    Label,
    has_numeric_labels,
    is_one_to_one,
    list_candidate_columns,
)
from tailwise.data.readers.layouts import Layout, is_storage_name
from tailwise.data.readers.options import format_option
from tailwise.data.readers.split_columns import is_split_column
from tailwise.data.readers.table import Table, format_names
from tailwise.data.readers.table_search import LABEL_FILE_NAME
from tailwise.data.split_names import parse_split_name

# This many images outside a label file's directory are taken for logos and previews.
_MAX_STRAY_IMAGES = 5


@dataclass(frozen=True)
class LabelPrecedence:
    """``metadata`` has the label files' other columns, with one row for each image of ``tree``."""

    tree: FileTree
    layout: Layout
    annotations: Annotations
    metadata: Table

    def select_directory_labels(self) -> Sequence[Label] | None:
        """Each image's label if the directories are classes; None if label files override them.

        Raises `DataError` if that is unclear.
        """
        if not self.annotations.labels or self._has_incidental_labels():
            self._check_no_other_labels()
            return self.layout.labels
        labels = self._reconcile_labels()
        if labels is None and self.layout.has_classes:
            self._check_label_files_prevail()
        return labels

    def _reconcile_labels(self) -> Sequence[Label] | None:
        """Each image's label if the label files agree with the directories, or else None."""
        file_labels = list(map(self.annotations.labels.get, self.tree.images))
        rows = list(zip(self.layout.labels, file_labels, strict=True))
        pairs = {(name, label) for name, label in rows if name and label}
        if self.layout.error or not self.layout.class_names:
            return None
        if not pairs:  # the files label other images, such as those of a flat test directory
            keys = set(map(to_label_key, set(file_labels) - {None}))
            if keys.isdisjoint(map(to_label_key, self.layout.class_names)):
                return None
        elif any(to_label_key(name) != to_label_key(label) for name, label in pairs):
            names, labels = zip(*pairs, strict=True)
            are_class_indices = (
                is_one_to_one(names, labels)
                and has_numeric_labels(labels)
                and not has_numeric_labels(names)
                and not all(map(is_storage_name, names))
            )
            if not are_class_indices:
                return None
        translation: dict[Label, str] = {label: name for name, label in pairs}
        return [name or translation.get(label, label) for name, label in rows]

    def _has_incidental_labels(self) -> bool:
        """Whether the labels have an unknown heading and cannot stand for the whole data set."""
        labels, files = self.annotations.labels, self.annotations.label_sources
        columns = [file.column for file in files if file.column]
        return (
            self.layout.has_classes
            and all(column.evidence == Evidence.ONLY_CANDIDATE for column in columns)
            and not _are_storage_names(self._list_directories(labels))
            and (
                len(set(labels.values())) < 2
                or all(map(self._is_in_class_directory, files))
                or not self._lists_most_images(labels)
            )
        )

    def _is_in_class_directory(self, file: LabelFile) -> bool:
        directories = to_relative_path(file.metadata.origin, self.tree.prefix).split("/")[:-1]
        return any(
            name in self.layout.class_names and not LABEL_FILE_NAME.fullmatch(name)
            for name in directories
        )

    def _check_label_files_prevail(self) -> None:
        file = self.annotations.label_sources[0]
        assert file.column
        listed = {path for source in self.annotations.label_sources for path in source.paths}
        directories = self._list_directories(listed)
        stray_count = sum(bool(name and name not in directories) for name in self.layout.labels)
        has_few_strays = stray_count <= min(_MAX_STRAY_IMAGES, len(listed) // 5)
        is_primary = file.column.evidence == Evidence.PRIMARY_HEADING
        if file.column.evidence == Evidence.REQUESTED:
            return
        if self._lists_most_images(listed) and (
            (len(directories) <= 1 and has_few_strays and not self._is_in_class_directory(file))
            or (directories and _are_storage_names(directories))
            or (len(directories) > 1 and is_primary)
            or any(map(is_group_heading, self._find_matching_columns()))
        ):
            return
        raise self._build_error(file.metadata.origin, file.column.names)

    def _check_no_other_labels(self) -> None:
        """Raise `DataError` if a file without a known label column may still hold the labels."""
        has_classes = self.layout.has_classes
        if has_classes and list_candidate_columns(self.metadata, self._find_matching_columns()):
            return  # a column repeats the directory names, so they are an attribute of the images
        candidates = []
        for file in self.annotations.files:
            if has_classes and self._is_in_class_directory(file):
                continue
            table = file.metadata
            names = [name for name in table.columns if len(set(table.get_texts(name))) > 1]
            if has_classes or len(self.layout.class_names) < 2:
                names = list_candidate_columns(table, names)
            else:
                names = [n for n in names if not (is_group_heading(n) or is_split_column(table, n))]
            candidates += [(file, names)] if names else []
        listed = {path for file, _ in candidates for path in file.paths}
        directories = self._list_directories(listed)
        is_in_storage = directories and _are_storage_names(directories)
        if listed and (is_in_storage or self._lists_most_images(listed)):
            file, names = max(candidates, key=lambda candidate: len(candidate[0].paths))
            raise self._build_error(file.metadata.origin, names)

    def _list_directories(self, paths: Collection[str]) -> set[str]:
        rows = zip(self.layout.labels, self.tree.images, strict=True)
        return {name for name, path in rows if name and path in paths}

    def _lists_most_images(self, paths: Collection[str]) -> bool:
        """Whether ``paths`` holds over half of the images of the splits in which it has any."""
        rows = zip(self.layout.splits, self.tree.images, strict=True)
        splits = [split for split, path in rows if path in paths]
        return 2 * len(splits) > sum(map(self.layout.splits.count, set(splits)))

    def _find_matching_columns(self) -> list[str]:
        """The columns whose values partition the listed images as the directories do."""
        names = []
        for name in self.metadata.columns:
            rows = zip(self.layout.labels, self.metadata.get_texts(name), strict=True)
            pairs = set(filter(all, rows))
            if len(pairs) > 1 and is_one_to_one(*zip(*pairs, strict=True)):
                names.append(name)
        return names

    def _build_error(self, origin: str, columns: Sequence[str]) -> DataError:
        return DataError(
            f"It is unclear whether {origin} (columns {format_names(columns)}) or the directories "
            f"({format_names(self.layout.class_names)}) hold the labels. Name the column with "
            f"{format_option('label_column')}, or use the directories with "
            f"--exclude '{to_relative_path(origin, self.tree.prefix)}'."
        )


def _are_storage_names(names: Collection[str]) -> bool:
    return all(is_storage_name(name) or parse_split_name(name) for name in names)


def to_label_key(label: Label) -> str:
    """A key under which labels that differ in case, spacing or zero padding are equal."""
    text = normalize_name(to_class_name(label))
    return (text.lstrip("0") or "0") if text.isdigit() else text
