"""Tiny-ImageNet's layout: class directories for training, and one annotation file for val."""

from pathlib import Path

from tailwise.common.errors import DataError
from tailwise.data.readers.file_tree import scan_directory
from tailwise.data.readers.layouts import read_layout
from tailwise.data.readers.listing import Listing
from tailwise.data.readers.locator import ImageLocator
from tailwise.data.readers.options import ReadOptions
from tailwise.data.readers.parsers.registry import read_table
from tailwise.data.readers.table import Table
from tailwise.data.source import Source


def is_tiny_imagenet(directory: Path) -> bool:
    has_annotations = (directory / "val" / "val_annotations.txt").is_file()
    return (directory / "train").is_dir() and has_annotations


def read_tiny_imagenet(directory: Path, options: ReadOptions) -> Listing:
    """Its test directory has no labels, so its validation images are the test split."""
    tree = scan_directory(directory / "train")
    layout = read_layout(tree)
    table = read_table(directory / "val" / "val_annotations.txt")
    columns = list(map(table.get_texts, table.columns))
    if len(columns) < 2:
        raise DataError(f"{table.origin} has no classes. Unpack the archive again.")
    locator = ImageLocator(directory / "val", options.exclude)
    paths = locator.locate(
        columns[0], directory / "val", table.origin, lambda row: [columns[1][row]]
    )
    return Listing(
        Source.of_files(tree.images + paths),
        [*layout.labels, *(label or None for label in columns[1])],
        Table(str(directory), {}),
        ["train"] * len(tree.images) + ["test"] * len(paths),
        base_directory=directory,
    )
