"""What every reader returns, and its conversion to splits under the `ReadOptions`."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path

import numpy as np

from tailwise.common.errors import DataError
from tailwise.data.dataset import DatasetSplits, ImageSet, Problem, get_natural_sort_key
from tailwise.data.readers.file_tree import ExcludeFilter, get_path_prefix, to_relative_path
from tailwise.data.readers.groups import match_group_pattern, select_groups
from tailwise.data.readers.labels import Label
from tailwise.data.readers.options import ReadOptions, format_option
from tailwise.data.readers.split_columns import read_split_column
from tailwise.data.readers.table import Table, concatenate_tables, format_names
from tailwise.data.source import Source
from tailwise.data.split_names import SPLITS


@dataclass(frozen=True)
class Listing:
    """One row for each image of ``source``."""

    source: Source
    labels: Sequence[Label]
    metadata: Table  # the columns among which the split and group columns are selected
    implied_splits: Sequence[str | None] | None = None  # from file and directory names
    get_path: Callable[[int], str] | None = None  # by default, the image's name
    class_order: Sequence[str] | None = None  # by default, the natural sort order
    empty_classes: Sequence[str] = ()  # training classes that are declared without images
    base_directory: Path | None = None
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.labels)


def concatenate_listings(origin: str, listings: Sequence[Listing]) -> Listing:
    """The rows of ``listings`` in order. ``origin`` names the result in messages."""
    if len(listings) == 1:
        return listings[0]
    sizes = list(map(len, listings))
    starts = [0, *accumulate(sizes)]

    def dispatch[T](functions: list[Callable[[int], T]]) -> Callable[[int], T]:
        def call(row: int) -> T:
            index = bisect_right(starts, row) - 1
            return functions[index](row - starts[index])

        return call

    sources = [listing.source for listing in listings]
    return Listing(
        Source(dispatch([s.read for s in sources]), dispatch([s.name for s in sources])),
        [label for listing in listings for label in listing.labels],
        concatenate_tables(origin, [listing.metadata for listing in listings], sizes),
        [split for part in listings for split in part.implied_splits or [None] * len(part)],
        dispatch([listing.get_path or listing.source.name for listing in listings]),
        [name for listing in listings for name in listing.class_order or ()] or None,
        [name for listing in listings for name in listing.empty_classes],
        listings[0].base_directory,
        [problem for listing in listings for problem in listing.problems],
        list(dict.fromkeys(note for listing in listings for note in listing.notes)),
    )


def select_included_rows(listing: Listing, options: ReadOptions) -> Sequence[int]:
    """The rows whose paths match none of the globs in ``options.exclude``."""
    if not options.exclude:
        return range(len(listing))
    exclude_filter = ExcludeFilter(options.exclude, listing.base_directory or ".")
    get_path = listing.get_path or listing.source.name
    return [row for row in range(len(listing)) if not exclude_filter.matches(get_path(row))]


def build_splits(listing: Listing, options: ReadOptions) -> DatasetSplits:
    """Drop the excluded and unlabelled rows, and assign splits and groups to the others."""
    included = select_included_rows(listing, options)
    rows = [row for row in included if isinstance(listing.labels[row], str)]
    problems = [*listing.problems, *_report_unusable_rows(listing, included)]
    notes = list(listing.notes)
    if excluded_count := len(listing) - len(included):
        notes.append(f"--exclude omits {excluded_count:,} of the listed images.")
    if not rows:
        return DatasetSplits({}, problems, notes)
    metadata = listing.metadata if len(rows) == len(listing) else listing.metadata.take(rows)
    implied = listing.implied_splits or [None] * len(listing)
    splits = [implied[row] for row in rows]
    if split_column := read_split_column(metadata, options, splits):
        name, splits = split_column
        metadata = metadata.drop_columns([name])
        notes.append(f"Splits: the column {name!r}.")
    indices = defaultdict(list)
    for index, split in enumerate(splits):
        indices[split or "train"].append(index)
    images = _build_image_set(listing, rows)
    if options.group_pattern is None:
        is_training = np.zeros(len(rows), dtype=bool)
        is_training[indices.get("train", [])] = True
        grouping = select_groups(metadata, options, images.labels, is_training)
    else:
        get_path = listing.get_path or listing.source.name
        prefix = get_path_prefix(listing.base_directory or ".")
        paths = [to_relative_path(get_path(row), prefix) for row in rows]
        grouping = match_group_pattern(options.group_pattern, paths)
    if grouping.ids is not None:
        images = replace(images, groups=np.array(grouping.ids, dtype=object))
    images = replace(
        images,
        ids_by_group_kind={
            k: np.array(ids, dtype=object) for k, ids in grouping.ids_by_kind.items()
        },
        used_group_kinds=grouping.used_kinds,
    )
    image_sets = {
        split: images.take(np.array(indices[split])).without_empty_classes(
            keep=listing.empty_classes if split == "train" else ()
        )
        for split in SPLITS
        if split in indices
    }
    base_directory = listing.base_directory and listing.base_directory.absolute()
    return DatasetSplits(
        image_sets, problems, notes + grouping.notes, grouping.column, base_directory
    )


def _build_image_set(listing: Listing, rows: list[int]) -> ImageSet:
    labels = [str(listing.labels[row]) for row in rows]
    names = sorted({*labels, *listing.empty_classes}, key=get_natural_sort_key)
    classes = [*(listing.class_order or ()), *names]
    images = ImageSet.from_labels(listing.source, labels, classes=classes)
    return replace(images, rows=np.array(rows, dtype=np.int64))


def _report_unusable_rows(listing: Listing, rows: Sequence[int]) -> list[Problem]:
    origin, labels = listing.metadata.origin, listing.labels
    unlabelled = [row for row in rows if labels[row] is None]
    multi_label = [row for row in rows if isinstance(labels[row], tuple)]
    problems = []
    if multi_label:
        example = (
            f"{listing.source.name(multi_label[0])} ({format_names(labels[multi_label[0]] or ())})"
        )
        if 2 * len(multi_label) > len(rows) - len(unlabelled):
            raise DataError(
                f"{origin} gives most images several classes, such as {example}, and tailwise "
                f"needs exactly one. Name another column with {format_option('label_column')}."
            )
        message = f"has {_count_images(multi_label)} with several classes, left out: {example}"
        problems.append(Problem(origin, message, "sources with multi-label images"))
    if unlabelled:
        example = listing.source.name(unlabelled[0])
        message = f"has {_count_images(unlabelled)} without a label, left out: {example}"
        message += " and others" if len(unlabelled) > 1 else ""
        problems.append(Problem(origin, message, "sources with unlabelled images"))
    return problems


def _count_images(rows: Sequence[int]) -> str:
    return f"{len(rows):,} image{'' if len(rows) == 1 else 's'}"
