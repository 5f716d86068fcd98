"""Data that is already in Python: arrays, frames, torch Datasets and Hugging Face Datasets."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tailwise.common.errors import DataError
from tailwise.data.dataset import DatasetSplits, ImageSet, to_class_name
from tailwise.data.readers.frames import is_frame, read_frame
from tailwise.data.readers.labels import AmbiguousLabelError, Label
from tailwise.data.readers.listing import Listing, build_splits, concatenate_listings
from tailwise.data.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from tailwise.data.readers.raw_images import build_source, is_file_object, to_raw_image
from tailwise.data.readers.split_columns import is_split_column
from tailwise.data.readers.table import Table, is_missing
from tailwise.data.source import Source
from tailwise.data.split_names import SPLITS, parse_split_name, resolve_split_names

_ORIGIN = "the data set"


def read_objects(data: Any, options: ReadOptions = DEFAULT_READ_OPTIONS) -> DatasetSplits:
    """The splits of one data set, or of a mapping from split names to data sets."""
    if isinstance(data, ImageSet):
        return DatasetSplits({"train": data})
    if not isinstance(data, Mapping):
        return build_splits(_list_object(data, options), options)
    for key in data:
        if parse_split_name(str(key)) is None:
            raise DataError(f"The key {key!r} of data is no split. Use train, val or test.")
    splits = resolve_split_names(map(str, data))
    image_sets, listings = {}, []
    for key, part in data.items():
        if isinstance(part, ImageSet):
            image_sets[splits[str(key)]] = part
        else:
            listings.append(_list_split(part, splits[str(key)], options))
    result = (
        build_splits(concatenate_listings(_ORIGIN, listings), options)
        if listings
        else DatasetSplits({})
    )
    image_sets |= result.splits
    return replace(
        result, splits={name: image_sets[name] for name in SPLITS if image_sets.get(name)}
    )


def _list_split(data: Any, split: str, options: ReadOptions) -> Listing:
    try:
        listing = _list_object(data, options)
    except AmbiguousLabelError:
        if split != "test":
            raise
        listing = read_frame(data, options, is_labelled=False)
    # The key states the split, so a column such as the split of origin does not.
    table = listing.metadata
    names = [] if options.split_column else [n for n in table.columns if is_split_column(table, n)]
    for name in names:
        if table.find_column("split") == name and len(set(table.get_texts(name))) > 1:
            raise DataError(
                f"The data set under the key {split!r} has several splits in its column {name!r}. "
                "Pass it without a key, or drop that column."
            )
    return replace(
        listing, metadata=table.drop_columns(names), implied_splits=[split] * len(listing)
    )


def _list_object(data: Any, options: ReadOptions) -> Listing:
    if is_frame(data) or is_file_object(data):
        return read_frame(data, options)
    if isinstance(data, tuple) and len(data) == 2:
        return _list_arrays(*data, options=options)
    if hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, str):
        return _list_dataset(data)
    raise DataError(
        f"Cannot read images from data of type {type(data).__name__}. Pass a path, a data frame, "
        "(images, labels), or an indexable data set; a dict by split cannot hold paths."
    )


def _to_label_list(labels: Any) -> list[Any]:
    if isinstance(labels, list | tuple) and any(map(is_missing, labels)):
        return list(labels)  # NumPy would turn NaN among strings into "nan"
    values = np.asarray(labels.cpu() if hasattr(labels, "cpu") else labels)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1:
        raise DataError(f"The labels have the shape {values.shape}. Pass one label for each image.")
    return values.tolist()


def _to_class_names(labels: list[Any]) -> list[Label]:
    return [None if is_missing(label) else to_class_name(label) for label in labels]


def _list_arrays(images: Any, labels: Any, *, options: ReadOptions) -> Listing:
    if len(images) != len(labels):
        raise DataError(f"There are {len(images)} images but {len(labels)} labels.")
    source, root = build_source(images), options.root_directory
    if root and len(images) and isinstance(source.read(0), str | Path):
        source = Source.of_files([str(root / source.name(row)) for row in range(len(images))])
    names = _to_class_names(_to_label_list(labels))
    return Listing(source, names, Table(_ORIGIN, {}), base_directory=root)


def _list_dataset(dataset: Any) -> Listing:
    lock = threading.Lock()

    def get_pair(row: int) -> tuple[Any, Any]:
        with lock:  # a user's data set need not be thread-safe
            item = dataset[row]
        if isinstance(item, Mapping) and item.keys() >= {"image", "label"}:
            return item["image"], item["label"]
        if isinstance(item, tuple | list) and len(item) >= 2:
            return item[0], item[1]
        raise DataError(f"Item {row} of the data set must be a pair of an image and a label.")

    def read_labels(rows: Iterable[int]) -> list[Any]:
        return _to_label_list([np.asarray(get_pair(row)[1]) for row in rows])

    # `targets` avoids reading every image, but a subclass may return other labels than it lists.
    labels = _to_label_list(getattr(dataset, "targets", []))
    sample = range(0, len(dataset), len(dataset) // 64 + 1)
    has_targets = len(labels) == len(dataset)
    is_relabelled = has_targets and read_labels(sample) != [labels[row] for row in sample]
    if is_relabelled or not has_targets:
        labels = read_labels(range(len(dataset)))
    base, base_rows = dataset, list(range(len(dataset)))
    while hasattr(base, "indices") and hasattr(base, "dataset"):  # torch's Subset
        base, base_rows = base.dataset, [int(base.indices[row]) for row in base_rows]
    # Changed labels no longer index the class names.
    is_changed = is_relabelled or getattr(base, "target_transform", None)
    classes = None if is_changed else getattr(base, "classes", None)
    if classes and all(isinstance(label, int) and 0 <= label < len(classes) for label in labels):
        labels = [classes[label] for label in labels]
    else:
        classes = None
    samples = getattr(base, "imgs", None)  # torchvision's ImageFolder
    return Listing(
        Source(lambda row: to_raw_image(get_pair(row)[0]), lambda row: f"image {row}"),
        _to_class_names(labels),
        Table(_ORIGIN, {}),
        get_path=(lambda row: str(samples[base_rows[row]][0]))
        if isinstance(samples, list)
        else None,
        class_order=classes,
    )
