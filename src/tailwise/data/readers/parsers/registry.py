"""Selects the parser of a label file. A new format is one module and one entry in `PARSERS`."""

import gzip
import io
import zlib
from collections.abc import Callable, Collection
from pathlib import Path

from tailwise.common.errors import DataError
from tailwise.data.readers.parsers import arrow, delimited, json_files, spreadsheet, xml_files
from tailwise.data.readers.table import Table

# Takes the content, the file's name for messages, and headings that mark the header row.
type Parser = Callable[[bytes, str, Collection[str]], Table]

PARSERS: dict[tuple[str, ...], Parser] = {
    (".csv", ".tsv", ".tab"): delimited.parse_delimited,
    (".txt",): delimited.parse_text,
    (".xlsx", ".xlsm", ".xls", ".ods"): spreadsheet.parse_spreadsheet,
    (".json",): json_files.parse_json,
    (".jsonl", ".ndjson", ".manifest"): json_files.parse_json_lines,
    (".xml",): xml_files.parse_xml,
    (".parquet",): arrow.parse_parquet,
}
TABLE_SUFFIXES = tuple(
    suffix + compression
    for suffixes in PARSERS
    for suffix in suffixes
    for compression in ("", ".gz")
)
_GZIP_SIGNATURE = b"\x1f\x8b"
_MAX_DECOMPRESSED_BYTES = 10**9
_SUFFIX_BY_SIGNATURE = {
    b"PK\x03\x04": ".xlsx",
    b"PAR1": ".parquet",
    b"{": ".json",
    b"[": ".json",
    b"<": ".xml",
}


def parse_table(content: bytes, origin: str, headings: Collection[str] = ()) -> Table:
    """Parse ``content`` by the suffix of ``origin`` or else by its signature, by default as CSV."""
    name = origin.lower().removesuffix(".gz")
    if content.startswith(_GZIP_SIGNATURE):
        content = _decompress(content, origin)
    if not name.endswith(TABLE_SUFFIXES):
        name = next((v for k, v in _SUFFIX_BY_SIGNATURE.items() if content.startswith(k)), ".csv")
    parsers = (parser for suffixes, parser in PARSERS.items() if name.endswith(suffixes))
    return next(parsers)(content, origin, headings)


def _decompress(content: bytes, origin: str) -> bytes:
    try:
        with gzip.open(io.BytesIO(content)) as file:
            content = file.read(_MAX_DECOMPRESSED_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{origin} is not valid gzip ({error}). Download it again.") from None
    if len(content) > _MAX_DECOMPRESSED_BYTES:
        raise DataError(
            f"{origin} expands to more than {_MAX_DECOMPRESSED_BYTES:,} bytes. Decompress it first."
        )
    return content


def read_head(path: str, byte_count: int) -> bytes:
    """The first ``byte_count`` bytes of a file, decompressed; empty if it cannot be read."""
    try:
        with (gzip.open if path.lower().endswith(".gz") else open)(path, "rb") as file:
            return file.read(byte_count)
    except OSError, EOFError, zlib.error:
        return b""


def read_table(path: str | Path, headings: Collection[str] = ()) -> Table:
    """The table in the file at ``path``. Any of ``headings`` marks its header row."""
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    return parse_table(content, str(path), headings)
