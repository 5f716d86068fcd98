"""A directory as DATA: class directories, label files, or both."""

from collections.abc import Sequence
from dataclasses import replace

from tailwise.common.errors import DataError
from tailwise.data.dataset import Problem
from tailwise.data.readers.file_tree import FileTree, to_relative_path
from tailwise.data.readers.label_files import Annotations, LabelFile, read_annotations
from tailwise.data.readers.label_precedence import LabelPrecedence, to_label_key
from tailwise.data.readers.labels import Label
from tailwise.data.readers.layouts import Layout, is_storage_name, read_layout
from tailwise.data.readers.listing import Listing
from tailwise.data.readers.locator import ImageLocator
from tailwise.data.readers.masks import check_no_masks
from tailwise.data.readers.options import MissingColumnError, ReadOptions, format_option
from tailwise.data.readers.split_columns import is_split_column
from tailwise.data.readers.table import Table, format_names
from tailwise.data.source import Source
from tailwise.data.split_names import infer_path_splits

_MAX_UNUSED_FILE_NOTES = 5


def read_directory(tree: FileTree, options: ReadOptions) -> Listing:
    """The images of ``tree``, labelled by its label files or by its class directories."""
    if options.root_directory or not tree.images:
        locator = ImageLocator(options.root_directory or tree.directory, options.exclude)
        annotations = read_annotations(
            tree, locator, options, has_class_directories=bool(tree.images)
        )
        if annotations.labels and (not tree.images or annotations.labels.keys() - tree.images):
            return _list_label_files(
                FileTree(locator.search_directory), Layout([], []), annotations
            )
        if not tree.images:
            _raise_label_file_error(annotations)
    layout = read_layout(tree)
    locator = ImageLocator(tree.directory, options.exclude, tree.images)
    options = replace(options, root=None)
    annotations = read_annotations(tree, locator, options, has_class_directories=layout.has_classes)
    if not annotations.labels:
        _check_label_file_is_optional(tree, layout, annotations, options)
    metadata = annotations.join_metadata(str(tree.directory), tree.images)
    labels = LabelPrecedence(tree, layout, annotations, metadata).select_directory_labels()
    if labels is None:
        listing = _list_label_files(tree, layout, annotations)
    else:
        if labels is layout.labels:
            annotations = replace(annotations, label_sources=[])
        listing = _list_class_directories(tree, layout, labels, annotations, metadata)
    _check_predictions_agree(listing, annotations)
    if options.split_column is None:
        _check_no_splits_are_lost(listing, annotations)
    return listing


def _check_no_splits_are_lost(listing: Listing, annotations: Annotations) -> None:
    """Raise `DataError` if the only source of splits is a file whose rows match no images."""
    if not annotations.unmatched_split_files or set(listing.implied_splits or ()) - {"train", None}:
        return
    if not any(is_split_column(listing.metadata, name) for name in listing.metadata.columns):
        path = annotations.unmatched_split_files[0]
        raise DataError(
            f"{path} seems to assign splits, but its rows name no images, so test images would be "
            "trained on. Write a table with the columns path and split, or train on all images "
            f"with {annotations.search.format_exclude_flag(path)}."
        )


def _check_predictions_agree(listing: Listing, annotations: Annotations) -> None:
    """Raise `DataError` if a file of predictions, which a user may have corrected, disagrees."""
    if not annotations.predictions:
        return
    labels = {listing.source.name(row): label for row, label in enumerate(listing.labels)}
    for file in annotations.predictions:
        for path, label in zip(file.paths, file.column.labels if file.column else (), strict=False):
            if label and labels.get(path) and to_label_key(label) != to_label_key(labels[path]):
                conflict = f" It labels {path} as {label!r} and not as {labels[path]!r}."
                raise _build_prediction_error(file, annotations, conflict)


def _build_prediction_error(
    file: LabelFile, annotations: Annotations, conflict: str = ""
) -> DataError:
    origin = file.metadata.origin
    return DataError(
        f"It is unclear whether {origin} holds labels or a model's predictions.{conflict} Pass it "
        f"as DATA to use it, or omit it with {annotations.search.format_exclude_flag(origin)}."
    )


def _check_label_file_is_optional(
    tree: FileTree, layout: Layout, annotations: Annotations, options: ReadOptions
) -> None:
    names = layout.class_names
    has_storage_names = all(map(is_storage_name, names))
    if options.label_column or (has_storage_names and len(names) < 2):
        _raise_label_file_error(annotations)
    if has_storage_names and annotations.unmatched:
        raise next(iter(annotations.unmatched.values()))
    for error, lists_images in annotations.search.unsupported:
        if lists_images or not layout.has_classes:
            raise error
    for option in ("path_column", "label_column"):
        if (name := getattr(options, option)) and not annotations.files:
            raise MissingColumnError(
                f"{format_option(option)} is {name!r}, but {tree.directory} holds no label file "
                "that lists its images in that way. Pass the label file as DATA.",
                option,
            )


def _raise_label_file_error(annotations: Annotations) -> None:
    """Raise the reason why no label file gave labels, if there is one."""
    files = sorted(annotations.files, key=lambda file: -len(file.paths))
    errors = [file.error for file in files if file.error]
    errors += [_build_prediction_error(file, annotations) for file in annotations.predictions]
    errors += [error for error, _ in annotations.search.unsupported]
    if errors := [*errors, *annotations.unmatched.values(), *annotations.search.errors]:
        raise errors[0]


def _select_splits(
    paths: Sequence[str], directory_splits: Sequence[str | None], annotations: Annotations
) -> list[str | None]:
    """Each image's split, from the name of its label file or from its directory."""
    pairs = zip(map(annotations.splits.get, paths), directory_splits, strict=True)
    if set(annotations.splits.values()) <= {"train"}:
        return [directory_split or file_split for file_split, directory_split in pairs]
    return [file_split or directory_split for file_split, directory_split in pairs]


def _describe_sources(tree: FileTree, annotations: Annotations) -> list[str]:
    notes = [
        f"Labels: the {file.column.describe()} of {file.metadata.origin}."
        for file in annotations.label_sources
        if file.column
    ]
    if len(notes) > 4:
        notes = [*notes[:3], f"Labels: {len(notes) - 3:,} more files."]
    if set(annotations.splits.values()) - {"train"}:
        notes.append("Splits: the names of the label files.")
    sources = {file.metadata.origin for file in annotations.label_sources}
    origins = [file.metadata.origin for file in (*annotations.files, *annotations.predictions)]
    if names := [to_relative_path(path, tree.prefix) for path in origins if path not in sources]:
        notes.append(f"These files list images and supply no labels: {format_names(names)}.")
    notes += annotations.search.notes[:_MAX_UNUSED_FILE_NOTES]
    if (count := len(annotations.search.notes) - _MAX_UNUSED_FILE_NOTES) > 0:
        notes.append(f"Not used: {count:,} more files.")
    if tree.excluded_count:
        notes.append(f"--exclude omits {tree.excluded_count:,} files or directories.")
    return notes


def _list_label_files(tree: FileTree, layout: Layout, annotations: Annotations) -> Listing:
    labels = annotations.labels
    # Missing files stay in the listing, so that they are reported.
    paths = list(dict.fromkeys([*tree.images, *labels]))
    inferred = infer_path_splits(to_relative_path(path, tree.prefix) for path in paths)
    inferred[: len(tree.images)] = [a or b for a, b in zip(layout.splits, inferred, strict=False)]
    splits = _select_splits(paths, inferred, annotations)
    problems = []
    if {"train"} < set(splits) - {None}:
        unassigned = {path for path, split in zip(paths, splits, strict=True) if not split}
        if unassigned := unassigned & labels.keys():
            message = f"has {len(unassigned):,} images in no split, left out: {min(unassigned)}"
            problems.append(
                Problem(str(tree.directory), message, "sources with images in no split")
            )
            splits = [s for path, s in zip(paths, splits, strict=True) if path not in unassigned]
            paths = [path for path in paths if path not in unassigned]
    first_column = annotations.label_sources[0].column
    return Listing(
        Source.of_files(paths),
        list(map(labels.get, paths)),
        annotations.join_metadata(str(tree.directory), paths),
        splits,
        class_order=first_column.class_order if first_column else None,
        base_directory=tree.directory,
        problems=problems,
        notes=_describe_sources(tree, annotations),
    )


def _list_class_directories(
    tree: FileTree,
    layout: Layout,
    labels: Sequence[Label],
    annotations: Annotations,
    metadata: Table,
) -> Listing:
    if layout.error:
        raise layout.error
    check_no_masks([path for path, label in zip(tree.images, labels, strict=True) if label])
    splits = _select_splits(tree.images, layout.splits, annotations)
    if any(
        layout.splits
    ):  # a label file does not make training data of a directory that is no split
        labels = [
            label if split or name else None
            for label, split, name in zip(labels, splits, layout.labels, strict=True)
        ]
    message = "lists images that do not exist, and is not used"
    unused = [Problem(path, message, "files left out") for path in annotations.unmatched]
    return Listing(
        Source.of_files(tree.images),
        labels,
        replace(metadata, origin=str(tree.directory)),
        [split or "train" for split in splits],
        empty_classes=layout.empty_classes,
        base_directory=tree.directory,
        problems=layout.problems + unused,
        notes=_describe_sources(tree, annotations),
    )
