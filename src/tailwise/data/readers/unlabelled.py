"""The images that `predict` takes."""

import os
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tailwise.common.errors import ConfigError, DataError
from tailwise.data.dataset import ImageCollection
from tailwise.data.readers.file_tree import scan_directory
from tailwise.data.readers.frames import is_frame, read_frame
from tailwise.data.readers.listing import Listing, concatenate_listings, select_included_rows
from tailwise.data.readers.manifests import read_manifest
from tailwise.data.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from tailwise.data.readers.parquet import read_parquet_images
from tailwise.data.readers.parsers.registry import TABLE_SUFFIXES
from tailwise.data.readers.raw_images import build_source, get_file_name, is_file_object
from tailwise.data.readers.sources import find_parquet_images, has_embedded_images, is_manifest
from tailwise.data.readers.table import Table
from tailwise.data.source import Source

_SINGLE_TYPES = (str, os.PathLike, bytes, bytearray, memoryview, Image.Image)


def read_unlabelled(images: Any, options: ReadOptions = DEFAULT_READ_OPTIONS) -> ImageCollection:
    """List ``images`` in order, without labels.

    ``images`` is one item or an iterable of items. An item is an image (a path, bytes, a file
    object, a Pillow image, an array or a tensor), a directory, a manifest or a data frame.
    """
    return read_unlabelled_with_metadata(images, options)[0]


def read_unlabelled_with_metadata(
    images: Any, options: ReadOptions
) -> tuple[ImageCollection, Table]:
    """As `read_unlabelled`, with the other columns of any tables, by row of the source."""
    if options.labels:
        raise ConfigError("--labels applies to labelled DATA, and not to unlabelled images.")
    if isinstance(images, ImageCollection):
        return images, Table("the images", {})
    items = [images] if _is_single_item(images) else images
    if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
        raise DataError(
            f"Cannot read images from a value of type {type(images).__name__}. Pass paths, file "
            "objects, Pillow images, arrays or a data frame."
        )
    listings = []
    for is_container, run in groupby(items, _is_container):
        if is_container:
            listings += [_list_container(item, options) for item in run]
        else:
            run_images = list(run)
            source = build_source(run_images, first_index=sum(map(len, listings)))
            listings.append(_build_listing(source, len(run_images)))
    rows, offset = [], 0
    for listing in listings:
        rows += [offset + row for row in select_included_rows(listing, options)]
        offset += len(listing)
    combined = concatenate_listings("the images", listings or [_build_listing(build_source([]), 0)])
    return ImageCollection(combined.source, np.array(rows, dtype=np.int64)), combined.metadata


def _is_single_item(images: Any) -> bool:
    if isinstance(images, _SINGLE_TYPES) or is_frame(images) or is_file_object(images):
        return True
    shape: Sequence[int] = getattr(images, "shape", ())
    if len(shape) == 3 and shape[0] in (3, 4) and shape[2] not in (1, 3, 4):
        raise DataError(
            f"An array of shape {tuple(shape)} could be one colour image or several grey ones. "
            "Pass a list of images."
        )
    return len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4))


def _is_container(item: Any) -> bool:
    if is_file_object(item):
        return (get_file_name(item) or "").lower().endswith(TABLE_SUFFIXES)
    if isinstance(item, str | os.PathLike):
        return os.path.isdir(item) or is_manifest(Path(item))  # noqa: PTH112
    return is_frame(item)


def _list_container(item: Any, options: ReadOptions) -> Listing:
    if is_frame(item) or is_file_object(item):
        return read_frame(item, options, is_labelled=False)
    path = Path(item)
    if has_embedded_images(path):
        return read_parquet_images([path], path.parent, options)
    if not path.is_dir():
        return read_manifest(path, options, is_labelled=False)
    tree = scan_directory(path, options.exclude)
    if paths := find_parquet_images(tree):
        listings = [read_parquet_images([file], file.parent, options) for file in paths]
        return concatenate_listings(str(path), listings)
    if not tree.images:
        raise DataError(f"{item} holds no images.")
    return _build_listing(Source.of_files(tree.images), len(tree.images), path)


def _build_listing(source: Source, size: int, directory: Path | None = None) -> Listing:
    return Listing(source, [None] * size, Table("the images", {}), base_directory=directory)
