"""Assigns group ids from columns or from file paths."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

import numpy as np

from tailwise.data.dataset import GENERIC_GROUP_KIND, ImageCollection
from tailwise.data.readers.headings import normalize_heading
from tailwise.data.readers.options import NO_COLUMN, MissingColumnError, ReadOptions, format_option
from tailwise.data.readers.table import Table, format_names

_ID_SUFFIX = r"(instance)?(ids?|uid|uuid|identifier|no|nr|num|number|name|code|key|idx|index|hash)"
_ID_PREFIX = r"(id|anon|anonymi[sz]ed|unique|original)?"
# In order of preference: the subject that images show, then the context of their acquisition.
_SUBJECT_PATTERNS = (
    rf"(patient|subject|participant|individual|donor|pid|mrn){_ID_SUFFIX}?",
    rf"(group|person|pat|pt|subj|case|animal|mouse|plant|tree|user|writer){_ID_SUFFIX}",
    rf"(lesion|specimen|slide|wsi|smear|study|exam|visit){_ID_SUFFIX}?",
    rf"(series|sequence|seq|video|clip|burst|observation|encounter){_ID_SUFFIX}?",
    rf"(sample|object|scan|leaf|tile|wafer|well|track|scene|event|serial){_ID_SUFFIX}",
)
_CONTEXT_PATTERNS = (
    rf"(site|location|hospital|cent(er|re)|clinic|station|deployment|session){_ID_SUFFIX}?",
    rf"(camera|plate|batch|lot|field|plot|farm){_ID_SUFFIX}",
)
_PATTERNS = [re.compile(_ID_PREFIX + text) for text in (*_SUBJECT_PATTERNS, *_CONTEXT_PATTERNS)]
_MISSING_IDS = {"na", "n/a", "#n/a", "nan", "none", "null", "unknown", "-1", "-", "?"}
_MIN_CONTEXT_GROUPS = 3
_MIN_MERGED_GROUPS = 5


@dataclass(frozen=True)
class Grouping:
    ids: list[str] | None = None  # "" for an image without a group
    column: str | None = None
    notes: list[str] = field(default_factory=list)
    ids_by_kind: dict[str, list[str]] = field(default_factory=dict)  # used or not
    used_kinds: tuple[str, ...] = ()


def is_group_heading(heading: str) -> bool:
    return normalize_heading(heading) == "group" or _get_rank(heading) is not None


def match_group_pattern(pattern: str, paths: Sequence[str]) -> Grouping:
    """Each path's id is what the groups of ``pattern`` capture, or else the whole match."""
    ids = [_find_pattern_id(pattern, path) for path in paths]
    if not any(ids):
        raise MissingColumnError(
            f"{format_option('group_pattern')} {pattern!r} matches none of the paths, such as "
            f"{paths[0]!r}. Correct the pattern.",
            "group_pattern",
        )
    note = f"Groups: {_count_ids(ids)} from the pattern '{pattern}'."
    return Grouping(ids, None, [note], {GENERIC_GROUP_KIND: ids}, (GENERIC_GROUP_KIND,))


def select_groups(
    table: Table, options: ReadOptions, labels: np.ndarray, is_training: np.ndarray
) -> Grouping:
    """The groups of the rows of ``table``, which have the class indices ``labels``.

    A requested column is used alone. Otherwise a column called ``group`` and then the recognised
    columns are merged, so that images that share an id in any of them share a group. A recognised
    column is skipped if it would leave too few groups to hold any out.
    """
    if options.group_column == NO_COLUMN:
        return Grouping()
    ranks = {name: rank for name in table.columns if (rank := _get_rank(name)) is not None}
    columns = {
        name: ["" if text in _MISSING_IDS else text for text in _read_ids(table, name)]
        for name in ranks
    }
    ids, used, notes = [""] * len(labels), list[str](), list[str]()
    if options.group_column is None:
        name = table.find_column("group")
    else:
        name, ranks = table.require_column(options.group_column, "group_column"), {}
    if name is not None and (any(named_ids := _read_ids(table, name)) or options.group_column):
        ids, used, columns[name] = named_ids, [name], named_ids
    if not is_training.any():
        is_training = ~is_training
    for name in sorted(ranks, key=ranks.__getitem__):
        column = columns[name]
        merged = _merge_ids(ids, column, name) if used else column
        before, after = _encode_ids(ids), _encode_ids(merged)
        if not any(column) or (used and before.max() == after.max()):
            continue
        is_context = ranks[name] >= len(_SUBJECT_PATTERNS)
        if is_context and _is_shared_across_splits(after, is_training):
            reason = "the given splits share its values"
        elif not _can_hold_out(
            before[is_training], after[is_training], labels[is_training], bool(used), is_context
        ):
            reason = "it leaves too few groups to hold out"
        else:
            ids = merged
            used.append(name)
            continue
        notes.append(
            f"The column {name!r} is not used as the group, because {reason}. "
            f"Scores do not cover new values of {name!r}."
        )
    # A used column comes last, and so takes precedence over another one of its kind.
    ids_by_kind = {_get_kind(name): columns[name] for name in [*columns, *reversed(used)]}
    if not used:
        return Grouping(notes=notes, ids_by_kind=ids_by_kind)
    source = f"column{'s' if len(used) > 1 else ''} {format_names(used)}"
    notes.insert(0, f"Groups: {_count_ids(ids)} from the {source}.")
    return Grouping(ids, " + ".join(used), notes, ids_by_kind, tuple(map(_get_kind, used)))


def extend_groups(
    images: ImageCollection, table: Table, paths: Sequence[str], options: ReadOptions
) -> tuple[np.ndarray | None, dict[str, np.ndarray]]:
    """The ``groups`` and ``ids_by_group_kind`` of ``images``, followed by those of further images.

    These have the absolute ``paths``, and one row of ``table`` each.
    """
    columns = {_get_kind(name): _read_ids(table, name) for name in table.columns}
    if pattern := options.group_pattern:
        # The pattern is written for paths relative to DATA, so the shortest matching suffix counts.
        columns[GENERIC_GROUP_KIND] = []
        for parts in (PurePath(path).parts for path in paths):
            suffixes = ("/".join(parts[start:]) for start in reversed(range(1, len(parts))))
            matches = (_find_pattern_id(pattern, suffix) for suffix in suffixes)
            columns[GENERIC_GROUP_KIND].append(next(filter(None, matches), ""))
    added_ids = {
        kind: [
            "" if text in _MISSING_IDS else text for text in columns.get(kind, [""] * len(paths))
        ]
        for kind in images.ids_by_group_kind
    }
    ids_by_kind = {
        kind: np.array([*ids, *added_ids[kind]], dtype=object)
        for kind, ids in images.ids_by_group_kind.items()
    }
    if images.groups is None:
        return None, ids_by_kind
    groups = [*images.groups, *[""] * len(paths)]
    for kind in images.used_group_kinds:
        groups = _merge_ids(groups, ids_by_kind[kind].tolist(), kind)
    return np.array(groups, dtype=object), ids_by_kind


def _find_pattern_id(pattern: str, path: str) -> str:
    match = re.search(pattern, path)
    return _normalize_id("/".join(filter(None, match.groups())) or match[0]) if match else ""


def _get_kind(heading: str) -> str:
    """One name for the spellings of a heading: ``PatientID`` and ``patient_no`` are ``patient``."""
    match = re.fullmatch(f"{_ID_PREFIX}(?P<kind>.+?){_ID_SUFFIX}?", normalize_heading(heading))
    return match["kind"] if match else heading


def _get_rank(heading: str) -> int | None:
    key = normalize_heading(heading)
    return next((rank for rank, pattern in enumerate(_PATTERNS) if pattern.fullmatch(key)), None)


def _normalize_id(text: str) -> str:
    """One key for the spellings of an id, because splitting a group by mistake would leak."""
    match = re.fullmatch(r"0*(\d+)([.,]0+)?", text)
    return match[1] if match else text.casefold()


def _read_ids(table: Table, name: str) -> list[str]:
    texts = table.get_texts(name)
    ids = {text: _normalize_id(text) for text in set(texts)}
    return [ids[text] for text in texts]


def _count_ids(ids: list[str]) -> str:
    missing_count = ids.count("")
    count = f"{len(set(ids) - {''}):,}"
    return f"{count} (and {missing_count:,} images without one)" if missing_count else count


def _encode_ids(ids: list[str]) -> np.ndarray:
    """Consecutive integers, with a distinct one for each image without an id."""
    codes: dict[str | int, int] = {}
    return np.array([codes.setdefault(key or row, len(codes)) for row, key in enumerate(ids)])


def _merge_ids(ids: list[str], column: list[str], name: str) -> list[str]:
    """The connected components of rows that share a value in ``ids`` or in ``column``."""
    from scipy.sparse import coo_array, csgraph  # imported on use, for the start-up time

    first, second = _encode_ids(ids), _encode_ids(column) + len(ids)
    graph = coo_array((np.ones(len(ids)), (first, second)), shape=(2 * len(ids),) * 2)
    components = csgraph.connected_components(graph, directed=False)[1][first].tolist()
    # The smallest id names a component, so that the result does not depend on the row order.
    keys: dict[int, tuple[bool, str]] = {}
    for component, old, new in zip(components, ids, column, strict=True):
        key = (not old, old or (new and f"{name}:{new}"))
        keys[component] = min(key, keys.get(component, key))
    return [keys[component][1] for component in components]


def _is_shared_across_splits(codes: np.ndarray, is_training: np.ndarray) -> bool:
    is_shared = np.isin(codes[~is_training], codes[is_training])
    return 2 * int(is_shared.sum()) > len(is_shared)


def _can_hold_out(
    before: np.ndarray, after: np.ndarray, labels: np.ndarray, is_merge: bool, is_context: bool
) -> bool:
    """Whether the group codes ``after`` still allow cross-validation, given those ``before``."""

    def has_several_groups(codes: np.ndarray) -> np.ndarray:
        group_limit = int(codes.max()) + 1
        return np.bincount(np.unique(labels * group_limit + codes) // group_limit) > 1

    is_measurable, group_count = has_several_groups(after), len(np.unique(after))
    if is_merge:
        min_count = min(_MIN_MERGED_GROUPS, len(np.unique(before)))
        largest_before, largest_after = (int(np.bincount(c).max()) for c in (before, after))
        is_balanced = largest_after <= max(len(after) / 2, largest_before)
        keeps_classes = is_measurable.sum() >= 0.9 * has_several_groups(before).sum()
        return bool(group_count >= min_count and is_balanced and keeps_classes)
    was_measurable = has_several_groups(before)[labels]
    has_enough = group_count >= (_MIN_CONTEXT_GROUPS if is_context else 1)
    return bool(has_enough and 2 * is_measurable[labels].sum() >= was_measurable.sum())
