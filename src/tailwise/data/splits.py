"""Cross-validation folds. Groups stay whole, and every class keeps a training image."""

import hashlib
from collections import Counter

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from tailwise.data.imbalance import split_indices_by_class

NEVER_HELD_OUT = -1
_MAX_MERGED_SHARE = 0.2
_MIN_LINKED_SHARE = 0.05


def compute_group_ids(duplicate_ids: np.ndarray, declared_groups: np.ndarray | None) -> np.ndarray:
    """``(N,)`` ids, shared by all images that are linked through duplicates or declared groups.

    ``duplicate_ids`` is ``(N,)``, equal for near-duplicates. ``declared_groups`` is ``(N,)``
    strings, of which the empty one declares no group.

    A few duplicates between large declared groups, such as hospitals, could chain them all into
    one and leave nothing to hold out. So where a merged group outgrows a fold, declared groups in
    which few images have a duplicate in another are not merged with each other.
    """
    duplicate_ids = np.unique(duplicate_ids, return_inverse=True)[1]
    if declared_groups is None:
        return duplicate_ids
    image_count = len(duplicate_ids)
    first_indices: dict[str, int] = {}
    declared_ids = np.array(
        [first_indices.setdefault(g, i) if g else i for i, g in enumerate(declared_groups)], np.intp
    )
    group_ids = _merge_partitions(declared_ids, duplicate_ids)
    duplicate_counts = np.bincount(duplicate_ids)[duplicate_ids]
    _, pair_ids, pair_counts = np.unique(
        duplicate_ids * image_count + declared_ids, return_inverse=True, return_counts=True
    )
    has_outside_duplicate = pair_counts[pair_ids] < duplicate_counts
    linked_counts = np.bincount(declared_ids, has_outside_duplicate)[declared_ids]
    is_strongly_linked = (
        linked_counts >= _MIN_LINKED_SHARE * np.bincount(declared_ids)[declared_ids]
    )
    is_oversized = np.bincount(group_ids)[group_ids] > _MAX_MERGED_SHARE * image_count
    is_cut = is_oversized & ~np.isin(duplicate_ids, duplicate_ids[is_strongly_linked])
    return _merge_partitions(declared_ids, np.where(is_cut, image_count + pair_ids, duplicate_ids))


def assign_folds(
    labels: np.ndarray,
    group_ids: np.ndarray,
    fold_count: int,
    seed: int,
    digests: np.ndarray,
) -> np.ndarray:
    """``(N,)`` folds in ``range(fold_count)``, with every class spread evenly.

    ``labels``, ``group_ids`` and ``digests`` are ``(N,)``. The groups of each class are ordered
    by a hash of ``digests`` and ``seed``, and cut into consecutive runs. So the order of the data
    does not matter, and a new image moves only groups at the ends of those runs.

    Leaving out any one fold leaves an image of every class. A group that this requires in
    training, such as the only one of a class, gets `NEVER_HELD_OUT`.
    """
    group_ranks = _rank_groups(group_ids, digests, seed)
    unassigned = fold_count
    group_folds = np.full(len(labels), unassigned)
    class_members = split_indices_by_class(labels, 1)
    class_groups = [np.unique(group_ranks[rows], return_counts=True) for rows in class_members]
    # A group with several classes is assigned for the rarest of them.
    for label in np.argsort(np.bincount(labels), kind="stable"):
        groups, sizes = class_groups[label]
        is_free = group_folds[groups] == unassigned
        if not is_free.any():
            continue
        # The rotation keeps small classes from all landing in the same folds.
        fold_order = np.roll(np.arange(fold_count), label + seed % fold_count)
        fold_sizes = np.bincount(group_folds[groups], sizes, fold_count + 1)[fold_order]
        quotas = (sizes.sum() / fold_count - fold_sizes).clip(min=0)
        free_sizes = sizes[is_free]
        midpoints = (free_sizes.cumsum() - free_sizes / 2) / free_sizes.sum()
        runs = np.searchsorted(quotas.cumsum() / quotas.sum(), midpoints)
        group_folds[groups[is_free]] = fold_order[runs]
    for groups, sizes in class_groups:
        if len(np.unique(group_folds[groups])) == 1:
            group_folds[groups[sizes.argmin()]] = NEVER_HELD_OUT
    return group_folds[group_ranks]


def select_held_out_fold(fold_ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A mask ``(N,)`` of the first of the folds with the most classes, or of no image.

    With a few large groups, some folds of `assign_folds` are empty or have a single class.
    """
    masks = [fold_ids == fold_id for fold_id in range(max(0, fold_ids.max(initial=0)) + 1)]
    return max(masks, key=lambda mask: len(np.unique(labels[mask])))


def subsample_groups(
    indices: np.ndarray,
    labels: np.ndarray,
    group_ids: np.ndarray,
    per_class: int,
    seed: int,
    digests: np.ndarray,
) -> np.ndarray:
    """Whole groups from ``indices``, until each class has about ``per_class`` images.

    ``labels``, ``group_ids`` and ``digests`` are ``(N,)``, and ``indices`` point into them. The
    selection depends on ``digests`` and ``seed``, not on the order of the data.
    """
    selected_counts: Counter[int] = Counter()
    selected = [indices[:0]]
    group_ranks = _rank_groups(group_ids, digests, seed)[indices]
    for members in split_indices_by_class(np.unique(group_ranks, return_inverse=True)[1], 1):
        member_labels = labels[indices[members]].tolist()
        if any(selected_counts[label] < per_class for label in member_labels):
            selected_counts.update(member_labels)
            selected.append(indices[members])
    return np.sort(np.concatenate(selected))


def sample_classes_in_turn(labels: np.ndarray, max_count: int) -> np.ndarray:
    """The indices of at most ``max_count`` random images, which thins the largest classes first."""
    order = np.random.default_rng(0).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    ranks_in_class = np.arange(len(labels)) - labels[order].searchsorted(labels[order])
    return order[np.argsort(ranks_in_class, kind="stable")[:max_count]]


def sample_by_class(labels: np.ndarray, per_class: int, seed: int = 0) -> np.ndarray:
    """The ascending indices of at most ``per_class`` random images of each class."""
    generator = np.random.default_rng(seed)
    members = split_indices_by_class(labels, 1)
    return np.sort(np.concatenate([generator.permutation(rows)[:per_class] for rows in members]))


def _merge_partitions(first_ids: np.ndarray, second_ids: np.ndarray) -> np.ndarray:
    """``(N,)`` connected components, in which images with an equal id of either kind are linked."""
    # Each image is an edge between its two ids, which are below N and 2 * N.
    image_count = len(first_ids)
    edges = (first_ids, image_count + second_ids)
    graph = coo_array((np.ones(image_count), edges), shape=(3 * image_count + 1,) * 2)
    components = connected_components(graph, directed=False)[1]
    return np.unique(components[first_ids], return_inverse=True)[1]


def _rank_groups(group_ids: np.ndarray, digests: np.ndarray, seed: int) -> np.ndarray:
    """``(N,)``: the rank of each image's group, by a seeded hash of the group's lowest digest."""
    order = np.argsort(digests, kind="stable")
    _, first_indices = np.unique(group_ids[order], return_index=True)
    keys = [
        hashlib.sha256(b"%d %b" % (seed, digest)).digest()
        for digest in digests[order[first_indices]].tolist()
    ]
    ranks = np.argsort(np.argsort(np.array(keys, dtype="S32"), kind="stable"))
    return ranks[np.unique(group_ids, return_inverse=True)[1]]
