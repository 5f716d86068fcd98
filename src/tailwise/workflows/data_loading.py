"""Lists, decodes and checks the splits of DATA."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tailwise.common.errors import DataError
from tailwise.common.progress import Progress
from tailwise.config.train_config import DataOptions
from tailwise.data.dataset import DatasetSplits, ImageSet, Problem
from tailwise.data.decoded_images import DecodedImages, decode_dataset
from tailwise.data.imbalance import draw_imbalanced
from tailwise.data.pixel_statistics import fit_pixel_format
from tailwise.data.readers.label_updates import apply_label_updates
from tailwise.data.readers.sources import read_original_data
from tailwise.data.redaction import PathRedactor, list_path_prefixes
from tailwise.data.resize import ResizeConfig


def list_splits(data: Any, options: DataOptions, progress: Progress) -> DatasetSplits:
    """The splits of ``data`` and ``options.val``, in one pixel format, before any subset is drawn.

    A result of this function is returned as it is, so that many runs can share one listing.
    """
    if isinstance(data, DatasetSplits):
        return data
    dataset = read_original_data(data, options, progress=progress)
    splits, problems, notes = dict(dataset.splits), dataset.problems, dataset.notes
    if options.val is not None:
        extra = read_original_data(options.val, options, progress=progress, require_columns=False)
        if "val" not in extra.splits and len(extra.splits) > 1:
            raise DataError(
                f"--val {options.val} has several splits, but none called val. Name just one."
            )
        splits["val"] = extra.splits.get("val") or next(iter(extra.splits.values()))
        problems, notes = problems + extra.problems, notes + extra.notes
    dataset = replace(dataset, splits=splits, notes=notes)
    dataset = apply_label_updates(dataset, options, create_redactor(dataset, options))
    splits, notes = dataset.splits, dataset.notes
    names = [name for name in ("train", "val", "test") if name in splits]
    pixel_format = fit_pixel_format(splits[names[0]])
    if pixel_format.intensity_range:
        low, high = pixel_format.intensity_range
        notes = [*notes, f"High-bit-depth values from {low:g} to {high:g} are mapped to 8 bits."]
    for note in notes:
        progress.note(note)
    splits = {name: splits[name].with_pixel_format(pixel_format) for name in names}
    return replace(dataset, splits=splits, problems=problems, notes=notes)


def apply_imbalance(dataset: DatasetSplits, imbalance: str | None) -> DatasetSplits:
    """``dataset`` with the standard subset for ``imbalance`` as its training split."""
    if not imbalance:
        return dataset
    images = draw_imbalanced(_get_training_split(dataset), imbalance)
    return replace(dataset, splits={**dataset.splits, "train": images})


def create_redactor(dataset: DatasetSplits, options: DataOptions) -> PathRedactor:
    val_directory = None
    if isinstance(options.val, str | Path):
        val_directory = options.val if Path(options.val).is_dir() else Path(options.val).parent
    return PathRedactor(list_path_prefixes(dataset.base_directory, options.root, val_directory))


def check_trainable(dataset: DatasetSplits) -> ImageSet:
    """The training split, if it has two or more classes, and all those of the other splits."""
    images = _get_training_split(dataset)
    if len(images.classes) < 2:
        raise DataError(
            f"The data has only one class, {images.classes[0]!r}, and training needs at least two. "
            "Pass the directory that holds one directory for each class."
        )
    check_no_empty_class(images, "no training image")
    for other in dataset.splits.values():
        other.with_classes(images.classes)
    return images


def decode_splits(
    dataset: DatasetSplits,
    resize_config: ResizeConfig,
    resident_splits: tuple[str, ...],
    progress: Progress,
) -> tuple[dict[str, DecodedImages], list[Problem]]:
    """Each split's readable images, and the problems of the listing and of decoding."""
    splits, problems = {}, list(dataset.problems)
    for name, images in dataset.splits.items():
        splits[name], unreadable = decode_dataset(
            images,
            resize_config,
            keep=name in resident_splits,
            title=f"Reading {name} images",
            progress=progress,
        )
        problems += unreadable
    return splits, problems


def check_no_empty_class(images: ImageSet, reason: str, problems: Sequence[Problem] = ()) -> None:
    """The error quotes the first of ``problems`` that concerns an empty class's image."""
    if len(empty_classes := np.flatnonzero(images.counts == 0)):
        others = f" (nor do {len(empty_classes) - 1} more)" if len(empty_classes) > 1 else ""
        name = images.classes[empty_classes[0]]
        examples = (f": {p.path} {p.problem}" for p in problems if f"class {name!r}" in p.problem)
        raise DataError(
            f"The class {name!r} has {reason}{others}{next(examples, '')}. "
            "Add images or remove the class; `tailwise inspect` shows the details."
        )


def _get_training_split(dataset: DatasetSplits) -> ImageSet:
    if "train" not in dataset.splits:
        names = " and ".join(dataset.splits)
        raise DataError(f"The data has no training images, only {names}. Add some.")
    return dataset.splits["train"]
