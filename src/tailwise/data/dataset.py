"""Data sets: images with or without labels, wherever their pixels are stored."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from tailwise.common.errors import DataError, suggest_name
from tailwise.data.decoding import RawImage
from tailwise.data.pixel_format import PixelFormat
from tailwise.data.resize import ResizeConfig
from tailwise.data.source import Source

GENERIC_GROUP_KIND = "group"  # it may hold the ids of any other kind
MAX_CLASSES = 100_000


@dataclass(frozen=True)
class Problem:
    """A defect of the data. ``kind`` is a plural noun phrase that groups problems."""

    path: str
    problem: str
    kind: str

    def to_dict(self) -> dict[str, str]:
        return {"path": self.path, "problem": self.problem}


@dataclass(frozen=True, eq=False)
class ImageCollection:
    """Selected ``rows`` of a source. ``labels`` is None unless this is an `ImageSet`."""

    source: Source
    rows: np.ndarray
    labels: np.ndarray | None = None
    classes: tuple[str, ...] = ()
    groups: np.ndarray | None = None  # images with equal non-empty ids belong in one fold
    # The ids (N,) in every column that could be a group, by kind, such as "patient". They relate
    # these images to those of other files. `groups` merges the columns of `used_group_kinds`.
    ids_by_group_kind: Mapping[str, np.ndarray] = field(default_factory=dict)
    used_group_kinds: tuple[str, ...] = ()
    # A mask (N,) of the images that --labels added. A model selected them, so they are no random
    # sample: they are trained on, but never scored.
    is_added: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, index: int) -> RawImage:
        return self.source.read(int(self.rows[index]))

    def pixels(self, index: int, resize_config: ResizeConfig) -> np.ndarray:
        return self.source.pixels(int(self.rows[index]), resize_config)

    def name(self, index: int) -> str:
        return self.source.name(int(self.rows[index]))

    def with_decode_cache(self) -> Self:
        """For many runs over the same images: they are decoded once, as far as memory allows."""
        return replace(self, source=replace(self.source, decode_cache={}))

    def with_pixel_format(self, pixel_format: PixelFormat) -> Self:
        """The same images, decoded with ``pixel_format`` from here on."""
        return replace(self, source=replace(self.source, pixel_format=pixel_format))

    def take(self, indices: np.ndarray) -> Self:
        """The images at ``indices``, an integer array or a boolean mask."""
        return replace(
            self,
            rows=self.rows[indices],
            labels=None if self.labels is None else self.labels[indices],
            groups=None if self.groups is None else self.groups[indices],
            ids_by_group_kind={kind: ids[indices] for kind, ids in self.ids_by_group_kind.items()},
            is_added=None if self.is_added is None else self.is_added[indices],
        )

    def exclude_added(self, indices: np.ndarray) -> np.ndarray:
        """Those of the integer ``indices`` that are not marked in ``is_added``."""
        return indices if self.is_added is None else indices[~self.is_added[indices]]


@dataclass(frozen=True, eq=False)
class ImageSet(ImageCollection):
    """Labelled images: ``labels`` has the shape ``(N,)`` and indexes ``classes``."""

    labels: np.ndarray = field()
    classes: tuple[str, ...] = field()

    @classmethod
    def from_labels(
        cls,
        source: Source,
        labels: Iterable[Any],
        *,
        classes: Sequence[str] | None = None,
        groups: Sequence[str] | None = None,
    ) -> ImageSet:
        """Rows 0, 1, ... of ``source``, with one of ``labels`` and of ``groups`` for each.

        ``classes`` gives the class order, which is otherwise the natural sort order.
        """
        values = list(labels)
        names = {value: to_class_name(value) for value in set(values)}
        if classes is None:
            classes = sorted(set(names.values()), key=get_natural_sort_key)
        classes = tuple(dict.fromkeys(map(to_class_name, classes)))
        if len(classes) > MAX_CLASSES:
            raise DataError(
                f"The data has {len(classes):,} classes, and the limit is {MAX_CLASSES:,}. "
                "Check that the labels are classes and not identifiers."
            )
        index_by_name = {name: index for index, name in enumerate(classes)}
        indices = np.array([index_by_name[names[value]] for value in values], dtype=np.int64)
        group_array = None if groups is None else np.array(groups, dtype=object)
        return cls(source, np.arange(len(values)), indices, classes, group_array)

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.labels, minlength=len(self.classes))

    def without_empty_classes(self, keep: Iterable[str] = ()) -> ImageSet:
        """The same images, without the classes that have no image and are not in ``keep``."""
        is_kept = (self.counts > 0) | np.isin(self.classes, list(map(to_class_name, keep)))
        classes = tuple(self.classes[index] for index in np.flatnonzero(is_kept))
        return replace(self, labels=(np.cumsum(is_kept) - 1)[self.labels], classes=classes)

    def match_classes(self, classes: Sequence[str]) -> np.ndarray:
        """For each class of this set, its index in ``classes``, or -1."""
        return match_class_names(self.classes, classes)

    def with_classes(self, classes: Sequence[str]) -> ImageSet:
        """The same images, with labels that index the training ``classes``."""
        labels = self.match_classes(classes)[self.labels]
        if (labels < 0).any():
            index = int(np.argmin(labels))
            unknown = self.classes[self.labels[index]]
            raise DataError(
                f"{self.name(index)} has the class {unknown!r}, which is not among the training "
                f"classes.{suggest_name(unknown, classes)} Rename the class, or omit its images "
                "with --exclude."
            )
        return replace(self, labels=labels, classes=tuple(classes))


@dataclass(frozen=True)
class DatasetSplits:
    """The splits of a data set. Data without splits is all in ``train``."""

    splits: dict[str, ImageSet]
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # which label file and columns were used
    group_column: str | None = None
    base_directory: Path | None = None  # absolute; None for data that is not in files


def to_class_name(label: Any) -> str:
    """The class name of a label of any type; ``3.0`` is ``"3"``."""
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    # macOS stores file names in NFD, and other systems in NFC.
    return unicodedata.normalize("NFC", str(label))


def normalize_name(name: str) -> str:
    """``name`` without its case, spaces and underscores."""
    return re.sub(r"[\s_]+", "", name).casefold()


def match_class_names(names: Iterable[Any], classes: Sequence[str]) -> np.ndarray:
    """For each of ``names``, its index in ``classes``, or -1.

    Names match exactly or, where that is unambiguous, ignoring case and spacing.

    >>> match_class_names(["Big_Cat", "dog", "fox"], ["dog", "big cat"]).tolist()
    [1, 0, -1]
    """
    exact = {name: index for index, name in enumerate(classes)}
    normalized: dict[str, int] = {}
    for index, key in enumerate(map(normalize_name, classes)):
        normalized[key] = -1 if key in normalized else index
    indices = [
        exact.get(name, normalized.get(normalize_name(name), -1))
        for name in map(to_class_name, names)
    ]
    return np.array(indices, dtype=np.int64)


def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """A sort key that compares runs of digits as integers.

    >>> sorted(["10", "9", "b2", "b11"], key=get_natural_sort_key)
    ['9', '10', 'b2', 'b11']
    """
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name
