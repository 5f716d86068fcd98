"""Decides which candidates are duplicates, and joins them into groups."""

import numpy as np

from tailwise.data.duplicates.search import MAX_COPY_COUNT, Candidates

# Resampling and rounding alone cause these distances, so smaller ones are no stronger evidence.
_PIXEL_NOISE, _FEATURE_NOISE = 0.01, 1.0
# An outlier has no look-alikes. These multiples of the data's medians cap its two thresholds.
_MEDIAN_MULTIPLES = np.array([1.5, 1.0], np.float32)
# Limits on (pixel, feature) distance over threshold, for the rules that involve features.
_JOINT_LIMITS = (1.5, 0.6)
_FEATURE_LIMIT = 0.25
# Features link no image with a lower pixel threshold: it has near-perfect look-alikes.
_MIN_DISTINCTIVE_THRESHOLD = 0.05
_MIN_COLLAPSED_CLASS_SIZE = 8
_TIGHTENING_FACTOR = 0.7


def compute_max_thresholds(sample: Candidates) -> np.ndarray:
    """``(2,)`` caps on the pixel and feature thresholds, from a random ``sample`` of images."""
    return _MEDIAN_MULTIPLES * np.median(sample.thresholds, axis=0)


def score_links(
    candidates: Candidates, query_thresholds: np.ndarray, indexed_thresholds: np.ndarray
) -> np.ndarray:
    """``(M, K)`` scores, below 1 for duplicates. The stricter threshold of each pair applies."""
    pixel_thresholds, feature_thresholds = (
        np.minimum(query_thresholds[:, None, kind], indexed_thresholds[candidates.indices, kind])
        for kind in range(2)
    )
    pixel_ratios = (candidates.pixel_distances + _PIXEL_NOISE) / pixel_thresholds.clip(min=1e-9)
    feature_ratios = (candidates.feature_distances + _FEATURE_NOISE) / feature_thresholds.clip(
        min=1e-9
    )
    feature_ratios[pixel_thresholds < _MIN_DISTINCTIVE_THRESHOLD] = np.inf
    joint = np.maximum(pixel_ratios / _JOINT_LIMITS[0], feature_ratios / _JOINT_LIMITS[1])
    return np.minimum(np.minimum(pixel_ratios, joint), feature_ratios / _FEATURE_LIMIT)


def form_groups(
    candidates: Candidates, queries: np.ndarray, max_thresholds: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """``(N,)`` connected components of the links, and the ``(N, 2)`` thresholds that gave them.

    ``candidates`` belongs to the images at the indices ``queries``, and ``labels`` is ``(N,)``.
    """
    thresholds = np.tile(max_thresholds, (len(labels), 1))
    thresholds[queries] = np.minimum(candidates.thresholds, max_thresholds)
    class_sizes = np.bincount(labels)[labels]
    while True:
        rows, columns = np.nonzero(score_links(candidates, thresholds[queries], thresholds) < 1)
        group_ids = _find_components(len(labels), queries[rows], candidates.indices[rows, columns])
        _, inverse, counts = np.unique(
            labels * len(labels) + group_ids, return_inverse=True, return_counts=True
        )
        shared_counts = counts[inverse]  # images of the same class and group
        is_majority = (2 * shared_counts > class_sizes) & (shared_counts > 1)
        is_collapsed = (shared_counts == class_sizes) & (class_sizes >= _MIN_COLLAPSED_CLASS_SIZE)
        is_chained = is_majority & (np.bincount(group_ids)[group_ids] > MAX_COPY_COUNT)
        if thresholds[is_majority, 1].any():
            # Features are close within a class, so they cannot show that most of one is copies.
            thresholds[is_majority, 1] = 0
        elif is_collapsed.mean() > 0.5:
            # The groups are the classes themselves, such as renderings of one glyph each.
            thresholds[is_collapsed] = 0
        elif is_chained.any():
            thresholds[is_chained] *= _TIGHTENING_FACTOR
        else:
            return group_ids, thresholds


def _find_components(node_count: int, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """int32 ``(node_count,)``: the connected components of an undirected graph."""
    if len(sources) == 0:  # importing SciPy takes longer than inspecting a small data set
        return np.arange(node_count, dtype=np.int32)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(sources)), (sources, targets)), shape=(node_count,) * 2)
    return connected_components(graph, directed=False)[1]
