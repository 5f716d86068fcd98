"""Recognises what DATA is and passes it to the matching reader."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tailwise.common.errors import DataError
from tailwise.common.progress import SILENT, Progress
from tailwise.data.dataset import DatasetSplits
from tailwise.data.readers import cifar, tiny_imagenet
from tailwise.data.readers.directories import read_directory
from tailwise.data.readers.file_tree import FileTree, scan_directory
from tailwise.data.readers.label_updates import apply_label_updates
from tailwise.data.readers.listing import Listing, build_splits
from tailwise.data.readers.manifests import add_labels, read_manifest
from tailwise.data.readers.objects import read_objects
from tailwise.data.readers.options import DEFAULT_READ_OPTIONS, MissingColumnError, ReadOptions
from tailwise.data.readers.parquet import count_embedded_images, read_parquet_images
from tailwise.data.readers.parsers.registry import TABLE_SUFFIXES
from tailwise.data.redaction import PathRedactor, list_path_prefixes

_KINDS = (
    "a directory of class directories, a label file (CSV, spreadsheet, JSON, XML or parquet) or a "
    "directory that holds one, or parquet files of images"
)


def has_embedded_images(path: Path) -> bool:
    is_parquet = path.suffix.lower() == ".parquet" and path.is_file()
    return is_parquet and count_embedded_images(path) is not None


def is_manifest(path: Path) -> bool:
    return path.name.lower().endswith(TABLE_SUFFIXES) and not path.is_dir()


def find_parquet_images(tree: FileTree) -> list[Path]:
    """The parquet files with embedded images, unless the image files of ``tree`` are the data."""
    paths = [Path(path) for path in tree.other_files if path.lower().endswith(".parquet")]
    has_classes = len({path.rpartition(os.sep)[0] for path in tree.images[:10_000]}) > 1
    counts = {}
    for path in paths:
        try:
            if (count := count_embedded_images(path)) is not None:
                counts[path] = count
        except DataError:
            if not has_classes:
                raise
    return list(counts) if sum(counts.values()) > len(tree.images) else []


def _read_parquet_file(path: Path, options: ReadOptions) -> Listing:
    return add_labels(read_parquet_images([path], path.parent, options), options)


def _read_any_directory(directory: Path, options: ReadOptions) -> Listing:
    tree = scan_directory(directory, options.exclude)
    if paths := find_parquet_images(tree):
        return add_labels(read_parquet_images(paths, Path(tree.prefix), options), options)
    return read_directory(tree, options)


# The first reader whose predicate accepts the path reads it. A new kind of DATA is one module and
# one entry here; a new format of label file is one entry in `parsers.registry.PARSERS` instead.
READERS: list[tuple[Callable[[Path], bool], Callable[[Path, ReadOptions], Listing]]] = [
    (cifar.is_cifar, cifar.read_cifar),
    (tiny_imagenet.is_tiny_imagenet, tiny_imagenet.read_tiny_imagenet),
    (Path.is_dir, _read_any_directory),
    (has_embedded_images, _read_parquet_file),
    (is_manifest, read_manifest),
]


def read_data(
    data: Any,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    *,
    progress: Progress = SILENT,
) -> DatasetSplits:
    """List the images, labels, splits and groups of ``data``, with ``options.labels`` applied.

    ``data`` is a path or a Python object of any kind in ``docs/data.md``. ``progress`` observes
    downloads.
    """
    dataset = read_original_data(data, options, progress=progress)
    redactor = PathRedactor(list_path_prefixes(dataset.base_directory, options.root))
    return apply_label_updates(dataset, options, redactor)


def read_original_data(
    data: Any, options: ReadOptions, *, progress: Progress = SILENT, require_columns: bool = True
) -> DatasetSplits:
    """Like `read_data`, without the manifests of ``options.labels``.

    Without ``require_columns``, a column that ``options`` names and ``data`` lacks is detected
    instead, as a validation set in another format needs.
    """
    is_path = isinstance(data, str | os.PathLike) and not hasattr(data, "read")
    try:
        if is_path:
            result = build_splits(_read_path(Path(data).expanduser(), options, progress), options)
        else:
            result = read_objects(data, options)
    except MissingColumnError as error:
        if require_columns:
            raise
        relaxed = replace(options, **dict.fromkeys([error.option]))  # type: ignore[arg-type]
        return read_original_data(data, relaxed, progress=progress, require_columns=False)
    if not result.splits:
        details = [f"{item.path} {item.problem}" for item in result.problems[-1:]]
        details += [f"--exclude is {list(options.exclude)}"] if options.exclude else []
        cause = f" ({'; '.join(details)})" if details else ""
        raise DataError(
            f"{data if is_path else 'The data'} holds no labelled images{cause}. DATA is {_KINDS}."
        )
    return result


def _read_path(path: Path, options: ReadOptions, progress: Progress) -> Listing:
    if not path.exists():
        if str(path).lower() not in cifar.ARCHIVES:
            raise DataError(f"{path} does not exist. DATA is {_KINDS}.")
        path = cifar.download_archive(str(path).lower(), progress)
    if options.root_directory and not options.root_directory.is_dir():
        raise DataError(f"--root {options.root} is not a directory.")
    for accepts, read in READERS:
        if accepts(path):
            return read(path, options)
    raise DataError(f"{path} is not a kind of file that tailwise reads. DATA is {_KINDS}.")
