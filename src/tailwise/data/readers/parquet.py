"""Parquet files with embedded images, as Hugging Face publishes them."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tailwise.common.errors import DataError
from tailwise.data.dataset import Problem
from tailwise.data.decoding import read_native_side
from tailwise.data.readers.headings import (
    PATH_HEADINGS,
    normalize_heading,
)
from tailwise.data.readers.listing import Listing, concatenate_listings
from tailwise.data.readers.manifests import select_image_column
from tailwise.data.readers.options import ReadOptions, format_option
from tailwise.data.readers.parquet_spool import ParquetSpool
from tailwise.data.readers.parsers.arrow import list_table_columns, translate_arrow_errors
from tailwise.data.readers.table import Table, decode_class_indices, format_names
from tailwise.data.source import Source
from tailwise.data.split_names import find_split_name, parse_split_name, resolve_split_names

_SHARD_DIRECTORY = re.compile(r"(part|shard|batch|chunk)[-_]?\d+|.+=.*", re.IGNORECASE)


def count_embedded_images(path: Path) -> int | None:
    """The row count of a parquet file with embedded images, or None if it has no such column."""
    with translate_arrow_errors(path), pq.ParquetFile(path) as file:
        return file.metadata.num_rows if _list_image_columns(file) else None


def read_parquet_images(paths: Sequence[Path], directory: Path, options: ReadOptions) -> Listing:
    """The rows of the files ``paths`` under ``directory``; the labels remain in the metadata."""
    names = {path: _find_split_part(path.relative_to(directory)) for path in paths}
    split_by_name = resolve_split_names(filter(None, names.values()))
    splits = {path: split_by_name.get(names[path] or "") for path in paths}
    problems = []
    if "train" in splits.values() or len(set(splits.values())) > 2:
        # A file without a split in its name may be test data, and must not be trained on.
        message = "has no split in its name and is left out"
        problems = [
            Problem(str(path), message, "files left out") for path in paths if not splits[path]
        ]
        splits = {path: split for path, split in splits.items() if split}
    _check_one_configuration(directory, splits)
    spool = ParquetSpool()
    listings = [
        _list_file(path, directory, split, spool, options) for path, split in splits.items()
    ]
    listing = concatenate_listings(str(directory), listings)
    class_names: dict[str, list[str]] = defaultdict(list)
    for part in listings:
        for column, classes in part.metadata.class_names.items():
            class_names[column] = list(dict.fromkeys(class_names[column] + classes))
    metadata = replace(listing.metadata, class_names=dict(class_names))
    return replace(listing, metadata=metadata, base_directory=directory, problems=problems)


def _find_split_part(path: Path) -> str | None:
    """The component of a relative path that names its split."""
    exact = [part for part in reversed(path.parts[:-1]) if parse_split_name(part.split("=")[-1])]
    candidates = [path.stem, *exact, *path.parts[-2:-1]]
    return next((part for part in candidates if find_split_name(part)), None)


def _check_one_configuration(directory: Path, splits: dict[Path, str | None]) -> None:
    """Raise `DataError` if one split exists in several directories or under several prefixes."""
    configurations = defaultdict(set)
    for path, split in splits.items():
        relative = path.relative_to(directory)
        parts = [
            part
            for part in relative.parts[:-1]
            if not parse_split_name(part) and not _SHARD_DIRECTORY.fullmatch(part)
        ]
        words = re.split(r"(?<=[-_.])", path.stem)
        indices = [index for index, word in enumerate(words) if parse_split_name(word)]
        prefix = "".join(words[: indices[-1]]) if indices else ""
        if _SHARD_DIRECTORY.fullmatch(prefix[:-1]) or prefix[:-1].isdigit():
            prefix = ""
        configurations[split].add("/".join([*parts, f"{prefix}*.parquet"]))
    if choices := sorted(
        {name for names in configurations.values() if len(names) > 1 for name in names}
    ):
        raise DataError(
            f"{directory} holds several configurations: {format_names(choices)}. Pass the "
            "directory of one as DATA, or omit the others with --exclude."
        )


def _list_file(
    path: Path, directory: Path, split: str | None, spool: ParquetSpool, options: ReadOptions
) -> Listing:
    with translate_arrow_errors(path), pq.ParquetFile(path) as file:
        schema, row_count = file.schema_arrow, file.metadata.num_rows
        image_columns = _list_image_columns(file)
        if options.path_column is None:
            column = select_image_column(str(path), image_columns)
        else:
            header = Table(str(path), dict.fromkeys(schema.names, ()))
            column = header.require_column(options.path_column, "path_column")
            if column not in image_columns:
                raise DataError(
                    f"{format_option('path_column')} is {column!r}, but {path} has its images in "
                    f"{format_names(image_columns)}."
                )
        names = list_table_columns(schema, [str(options.label_column)])
        names = [name for name in names if name not in image_columns]
        columns: dict[str, Sequence[Any]] = file.read(names).to_pydict()
        spool.expected_bytes += _measure_column(file, column)
    for part in path.relative_to(directory).parts[:-1]:
        if "=" in part:  # a Hive partition
            name, _, value = part.partition("=")
            columns.setdefault(name, [value] * row_count)
    table = decode_class_indices(Table(str(path), columns, None, _read_class_names(schema)))

    @cache
    def read_stored_paths() -> Sequence[Any]:
        for heading in PATH_HEADINGS[:5]:
            if name := table.find_column(heading):
                return table.get_texts(name)
        kind = schema.field(column).type
        if not pa.types.is_struct(kind) or kind.get_field_index("path") < 0:
            return [None] * row_count
        with pq.ParquetFile(path) as file:
            cells = file.read([f"{column}.path"])[column].to_pylist()
        return [cell and cell["path"] for cell in cells]

    return Listing(
        Source(lambda row: spool.read(path, column, row), lambda row: f"{path}#{row}"),
        [None] * row_count,
        table,
        [split] * row_count,
        lambda row: read_stored_paths()[row] or f"{path}#{row}",
    )


def _list_image_columns(file: pq.ParquetFile) -> list[str]:
    names = []
    for field in file.schema_arrow:
        if pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0:
            names.append(field.name)
        elif field.type in (pa.binary(), pa.large_binary(), pa.binary_view()):
            # A binary column may also hold hashes or embeddings.
            batches = file.iter_batches(8, columns=[field.name])
            cells = (cell for batch in batches for cell in batch[field.name].to_pylist())
            first_cells = (cell for cell, _ in zip(cells, range(8), strict=False) if cell)
            if normalize_heading(field.name) in ("image", "img") or any(
                map(read_native_side, first_cells)
            ):
                names.append(field.name)
    return names


def _measure_column(file: pq.ParquetFile, column: str) -> int:
    row_groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
    chunks = (group.column(index) for group in row_groups for index in range(group.num_columns))
    return sum(
        chunk.total_uncompressed_size
        for chunk in chunks
        if chunk.path_in_schema in (column, f"{column}.bytes")
    )


def _read_class_names(schema: pa.Schema) -> dict[str, list[str]]:
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = metadata.get("info", {}).get("features", {})
    return {
        name: list(map(str, feature["names"]))
        for name, feature in features.items()
        if isinstance(feature, dict) and isinstance(feature.get("names"), list)
    }
