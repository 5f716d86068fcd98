"""CVAT's XML export, and Pascal VOC's file for one image."""

from collections.abc import Collection
from typing import Any
from xml.etree import ElementTree

from tailwise.common.errors import DataError
from tailwise.data.readers.table import Table


def parse_xml(content: bytes, origin: str, headings: Collection[str]) -> Table:
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise DataError(f"{origin} is not valid XML ({error}). Export it again.") from None
    records: list[dict[str, Any]] = []
    if root.tag == "annotation":
        labels = [name.text for name in root.iterfind("object/name")]
        records.append({"path": root.findtext("filename"), "label": labels})
    for image in root.iterfind("image"):
        # A tag labels the whole image, so it takes precedence over the labels of shapes.
        elements = image.findall("tag") or image.findall("*[@label]")
        labels = [element.get("label") for element in elements]
        records.append({"path": image.get("name"), "label": labels, "subset": image.get("subset")})
    return Table.from_records(origin, records)
