"""Finds what would make a score misleading: duplicates, leaks and misspelled classes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from tailwise.data.dataset import ImageSet, Problem, normalize_name
from tailwise.data.decoded_images import UNREADABLE, DecodedImages
from tailwise.data.duplicates import DuplicateIndex, find_duplicate_groups

_MAX_LISTED_UNREADABLE = 10


def audit_splits(
    splits: Mapping[str, DecodedImages],
    index: DuplicateIndex | None = None,
    matches: Mapping[str, np.ndarray] | None = None,
) -> list[Problem]:
    """The problems of ``splits``, which has the training split first.

    ``index`` is the first split's, and ``matches`` has its `DuplicateIndex.find_matches` for
    other splits. Whatever is not passed is computed here, from the signatures alone.
    """
    image_sets = {split: decoded.images for split, decoded in splits.items()}
    first_split, *other_splits = splits
    originals = image_sets[first_split]
    if index is None:
        index = DuplicateIndex.build(splits[first_split].signatures, labels=originals.labels)
    problems = list(_find_class_problems(image_sets))
    problems += _find_duplicates_within(first_split, originals, index.group_ids)
    for split in other_splits:
        images, signatures = image_sets[split], splits[split].signatures
        matched = matches[split] if matches and split in matches else index.find_matches(signatures)
        consequence = f", so it is in both {first_split} and {split} data"
        problems += (
            _describe_duplicate(
                images, query, originals, int(matched[query]), "images in two splits", consequence
            )
            for query in np.flatnonzero(matched >= 0).tolist()
        )
        duplicate_ids = find_duplicate_groups(signatures, labels=images.labels)
        problems += _find_duplicates_within(split, images, duplicate_ids)
    return [*problems, *_find_shared_groups(image_sets)]


def summarize_problems(problems: list[Problem]) -> list[str]:
    """One short paragraph for each kind of problem, with its first cases."""
    problems_by_kind = defaultdict(list)
    for problem in problems:
        problems_by_kind[problem.kind].append(problem)
    paragraphs = []
    for kind, cases in problems_by_kind.items():
        listed = cases[: _MAX_LISTED_UNREADABLE if kind == UNREADABLE else 2]
        lines = [f"{kind.capitalize()}{', skipped' if kind == UNREADABLE else ''}: {len(cases)}"]
        lines += [f"  {problem.path} {problem.problem}" for problem in listed]
        if len(cases) > len(listed):
            lines.append(
                f"  and {len(cases) - len(listed)} more; `tailwise inspect --json` lists all"
            )
        paragraphs.append("\n".join(lines))
    return paragraphs


def unreadable_by_class(listed: ImageSet, readable: ImageSet) -> dict[str, int]:
    """For each class that has any, the count of ``listed`` images that are not ``readable``."""
    missing_counts = listed.counts - readable.counts
    return {
        listed.classes[label]: int(missing_counts[label])
        for label in np.flatnonzero(missing_counts)
    }


def _find_class_problems(image_sets: Mapping[str, ImageSet]) -> Iterator[Problem]:
    first, *others = image_sets
    classes = image_sets[first].classes
    if len(classes) < 2:
        yield Problem(classes[0], "is the only class; training needs two", "lone classes")
    for label in np.flatnonzero(image_sets[first].counts == 0) if first == "train" else ():
        yield Problem(classes[label], "has no readable training image", "empty classes")
    spellings: dict[str, str] = {}
    for name in classes:
        if (other := spellings.setdefault(normalize_name(name), name)) != name:
            message = f"differs from the class {other!r} only in case or spacing"
            yield Problem(name, message, "similar class names")
    for split in others:
        images = image_sets[split]
        for name, label, count in zip(
            images.classes, images.match_classes(classes), images.counts, strict=True
        ):
            if count and label < 0:
                yield Problem(name, f"is a class in {split} but not in {first}", "unknown classes")
            elif count and name != classes[label]:
                message = (
                    f"in {split} differs from the class {classes[label]!r} only in case or "
                    "spacing, and counts as that class"
                )
                yield Problem(name, message, "similar class names")


def _find_duplicates_within(
    split: str, images: ImageSet, duplicate_ids: np.ndarray
) -> Iterator[Problem]:
    _, first_indices, inverse = np.unique(duplicate_ids, return_index=True, return_inverse=True)
    original_indices = first_indices[inverse]
    kind = "duplicates, kept in one fold" if split == "train" else f"duplicates in {split} data"
    for index in np.flatnonzero(original_indices != np.arange(len(images))).tolist():
        yield _describe_duplicate(images, index, images, int(original_indices[index]), kind)


def _describe_duplicate(
    images: ImageSet,
    index: int,
    originals: ImageSet,
    original_index: int,
    kind: str,
    consequence: str = "",
) -> Problem:
    message = f"is a duplicate or near-duplicate of {originals.name(original_index)}{consequence}"
    original_class = originals.classes[originals.labels[original_index]]
    if normalize_name(original_class) != normalize_name(images.classes[images.labels[index]]):
        message += f"; that image has another class, {original_class!r}"
        kind = "duplicates with conflicting labels"
    return Problem(images.name(index), message, kind)


def _find_shared_groups(image_sets: Mapping[str, ImageSet]) -> Iterator[Problem]:
    """One problem for each group and further split. A group id may identify a person: omit it."""
    first_images: dict[str, tuple[str, int]] = {}
    for split, images in image_sets.items():
        reported = set()
        for index, group in enumerate(() if images.groups is None else images.groups):
            first_split, first_index = first_images.setdefault(group, (split, index))
            if group and first_split != split and group not in reported:
                reported.add(group)
                message = (
                    f"has the same group as {image_sets[first_split].name(first_index)}, so that "
                    f"group is in both {first_split} and {split} data"
                )
                yield Problem(images.name(index), message, "groups in two splits")
