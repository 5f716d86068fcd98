"""The CSV export of the VGG Image Annotator, which stores attributes as JSON in two columns."""

import json

from tailwise.common.errors import DataError
from tailwise.data.readers.table import Table

_ATTRIBUTE_COLUMNS = ("region_attributes", "file_attributes")


def expand_via_attributes(table: Table) -> Table:
    """``table`` with one column for each attribute; any other table is returned unchanged."""
    if not all(name in table.columns for name in (*_ATTRIBUTE_COLUMNS, "region_id")):
        return table
    records = []
    for row, name in enumerate(next(iter(table.columns.values()))):
        record = {"filename": name, "bbox": None}  # the empty column marks one row for each region
        try:
            for column in _ATTRIBUTE_COLUMNS:
                record |= json.loads(table.columns[column][row] or "{}")
        except ValueError, TypeError:
            raise DataError(
                f"{table.describe_row(row)} has attributes that are not JSON. Export it again."
            ) from None
        records.append(record)
    return Table(table.origin, Table.from_records("", records).columns, table.line_numbers)
