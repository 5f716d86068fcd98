"""Tables in memory: pandas, Polars and Arrow frames, Hugging Face data sets, and open files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from tailwise.common.errors import DataError
from tailwise.data.readers.listing import Listing
from tailwise.data.readers.locator import ImageLocator
from tailwise.data.readers.manifests import (
    add_labels,
    list_labelled_paths,
    list_paths,
    select_image_column,
)
from tailwise.data.readers.options import ReadOptions
from tailwise.data.readers.parsers.registry import parse_table
from tailwise.data.readers.raw_images import (
    build_source,
    get_file_name,
    is_file_object,
    read_file_object,
    to_raw_image,
)
from tailwise.data.readers.table import Table, decode_class_indices, is_missing
from tailwise.data.source import Source


def is_frame(data: Any) -> bool:
    return any(hasattr(type(data), name) for name in ("columns", "column_names"))


def read_frame(data: Any, options: ReadOptions, *, is_labelled: bool = True) -> Listing:
    """The rows, in order, of a frame, a Hugging Face data set or a label file's file object."""
    if hasattr(data, "features") and hasattr(data, "cast_column"):
        table, sources = _convert_hugging_face(data)
        directory = Path()
    else:
        table = _parse_file_object(data) if is_file_object(data) else _convert_frame(data)
        sources = {
            name: build_source(cells)
            for name, cells in table.columns.items()
            if _holds_images(cells)
        }
        directory = Path(table.origin).parent if os.path.isfile(table.origin) else Path()  # noqa: PTH113
    requested = options.path_column and table.require_column(options.path_column, "path_column")
    if requested in sources or (sources and not requested):
        source = sources[requested or select_image_column(table.origin, list(sources))]
        listing = Listing(source, [None] * len(table), table.drop_columns(sources))
        return add_labels(listing, options) if is_labelled else listing
    directory = options.root_directory or directory
    list_rows = list_labelled_paths if is_labelled else list_paths
    return list_rows(
        table.drop_columns(sources), ImageLocator(directory, options.exclude), directory, options
    )


def _parse_file_object(file: Any) -> Table:
    content = read_file_object(file)
    content = content.encode() if isinstance(content, str) else content
    return parse_table(content, get_file_name(file) or "the file object")


def _convert_frame(frame: Any) -> Table:
    origin = "the data frame"
    if hasattr(type(frame), "to_pydict"):  # Arrow
        return Table(origin, frame.to_pydict())
    if hasattr(type(frame), "collect"):  # a lazy Polars frame
        frame = frame.collect()
    if hasattr(frame, "iloc"):  # pandas, whose index may hold the paths
        if any(frame.index.names) or frame.index.inferred_type == "string":
            frame = frame.reset_index(drop=any(name in frame.columns for name in frame.index.names))
        if not frame.columns.is_unique:
            raise DataError("The data frame has two columns with one name. Rename one.")
    return Table(origin, {str(name): frame[name].to_list() for name in frame.columns})


def _holds_images(cells: Any) -> bool:
    cell = next((cell for cell in cells if not is_missing(cell)), None)
    if isinstance(cell, Mapping):
        return "bytes" in cell
    is_array = len(getattr(cell, "shape", ())) >= 2
    return is_array or isinstance(cell, bytes | Image.Image) or is_file_object(cell)


def _convert_hugging_face(dataset: Any) -> tuple[Table, dict[str, Source]]:
    """The columns, with placeholders for the image columns, and a source for each of those."""
    dataset = dataset.with_format(None)

    def build_column_source(name: str) -> Source:
        encoded = dataset.select_columns([name])
        encoded = encoded.cast_column(name, type(dataset.features[name])(decode=False))

        def get_name(row: int) -> str:
            return (encoded[row][name] or {}).get("path") or f"image {row}"

        return Source(lambda row: to_raw_image(encoded[row][name] or b""), get_name)

    features = dataset.features
    sources = {
        name: build_column_source(name)
        for name in features
        if type(features[name]).__name__ == "Image"
    }
    columns = {
        name: [None] * len(dataset) if name in sources else dataset.select_columns([name])[:][name]
        for name in features
    }
    class_names = {name: f.names for name, f in features.items() if hasattr(f, "names")}
    return decode_class_indices(Table("the data set", columns, None, class_names)), sources
