"""Parquet tables that are read into memory whole."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tailwise.common.errors import DataError
from tailwise.data.readers.headings import (
    LABEL_HEADINGS,
    SECONDARY_LABEL_HEADINGS,
    normalize_heading,
)
from tailwise.data.readers.table import Table


@contextmanager
def translate_arrow_errors(origin: str | Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{origin} is not valid parquet ({error}). Download it again.") from None


def parse_parquet(content: bytes, origin: str, headings: Collection[str]) -> Table:
    with translate_arrow_errors(origin):
        file = pq.ParquetFile(pa.BufferReader(content))
        return Table(origin, file.read(list_table_columns(file.schema_arrow, headings)).to_pydict())


def list_table_columns(schema: pa.Schema, headings: Collection[str]) -> list[str]:
    """The columns to read: a nested one, such as an embedding, only if it may hold labels."""
    requested = {*LABEL_HEADINGS, *SECONDARY_LABEL_HEADINGS, *map(normalize_heading, headings)}
    return [
        field.name
        for field in schema
        if not pa.types.is_nested(field.type) or normalize_heading(field.name) in requested
    ]
