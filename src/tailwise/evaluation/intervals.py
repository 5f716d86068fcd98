"""95% confidence intervals whose unit of sampling is the group, not the image.

The images of one group (copies, shots of one object, one patient) tend to be right or wrong
together. Within a class they count as one trial, so a further copy never narrows an interval.
"""

import numpy as np
import scipy  # it loads `special` on first use, which keeps that out of `predict`'s start

TAIL_PROBABILITY = 0.025
# Added to the hits and to the misses, and shared among the classes (after Agresti and Coull).
_PSEUDO_COUNT = 2


def split_into_cells(
    labels: np.ndarray, group_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A cell is the images of one class in one group.

    Returns each cell's class ``(K,)`` and group index ``(K,)``, and each image's cell ``(N,)``.
    """
    groups, group_indices = np.unique(group_ids, return_inverse=True)
    keys = labels.astype(np.int64) * len(groups) + group_indices
    cell_keys, cell_indices = np.unique(keys, return_inverse=True)
    return cell_keys // len(groups), cell_keys % len(groups), cell_indices


def count_groups(labels: np.ndarray, group_ids: np.ndarray, class_count: int) -> np.ndarray:
    """The number of distinct ``group_ids`` ``(N,)`` in each class of ``labels``, as ``(C,)``.

    >>> count_groups(np.array([0, 0, 0, 1]), np.array([7, 7, 8, 8]), 3).tolist()
    [2, 1, 0]
    """
    return np.bincount(split_into_cells(labels, group_ids)[0], minlength=class_count)


def compute_effective_sizes(
    labels: np.ndarray, group_ids: np.ndarray, class_count: int
) -> np.ndarray:
    """Each class's number of independent trials, ``(Σn)² / Σn²`` over its groups' sizes (Kish).

    That is the number of groups if they are equally large, and less if a few dominate.

    >>> compute_effective_sizes(np.array([0, 0, 0, 0]), np.array([7, 7, 7, 8]), 2).tolist()
    [1.6, 0.0]
    """
    cell_labels, _, cell_indices = split_into_cells(labels, group_ids)
    squared_sizes = np.bincount(cell_labels, np.bincount(cell_indices) ** 2, class_count)
    return np.bincount(labels, minlength=class_count) ** 2 / np.maximum(squared_sizes, 1)


def compute_rate_intervals(
    rates: np.ndarray, trial_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Clopper-Pearson bounds of success ``rates``; 0 to 1 where ``trial_counts`` is 0."""
    hits, misses = rates * trial_counts, (1 - rates) * trial_counts
    low = np.where(hits > 0, scipy.special.betaincinv(hits, misses + 1, TAIL_PROBABILITY), 0.0)
    high = np.where(
        misses > 0, scipy.special.betaincinv(hits + 1, misses, 1 - TAIL_PROBABILITY), 1.0
    )
    return low, high


def compute_balanced_accuracy_interval(
    labels: np.ndarray, is_correct: np.ndarray, group_ids: np.ndarray
) -> tuple[float, float]:
    """Bounds of the mean recall over the classes that occur. All arguments are ``(N,)``.

    The variance is that of each class's recall at its effective size, plus the covariance that
    groups which span classes show. It sets the sample size of a Wilson interval, with Student's t
    on the effective number of groups.
    """
    labels = np.unique(labels, return_inverse=True)[1]
    support = np.bincount(labels)
    class_count = len(support)
    recalls = np.bincount(labels, is_correct) / support
    sizes = compute_effective_sizes(labels, group_ids, class_count)
    cell_labels, cell_groups, cell_indices = split_into_cells(labels, group_ids)
    if cell_groups.max() == 0:
        return 0.0, 1.0

    # Pseudo-counts keep the variance of a perfect score above zero.
    pseudo_count = _PSEUDO_COUNT / class_count
    smoothed = (recalls * sizes + pseudo_count) / (sizes + 2 * pseudo_count)
    pooled_variance = smoothed.mean() * (1 - smoothed.mean())
    # Fewer than two trials show no spread of their own, so they take the pooled variance.
    corrections = sizes / np.maximum(sizes - 1, 1)  # Bessel's
    trial_variances = np.where(sizes < 2, pooled_variance, smoothed * (1 - smoothed) * corrections)
    variance = (trial_variances / sizes).sum() / class_count**2

    weights = 1 / (class_count * support[labels])
    residuals = np.bincount(cell_indices, weights * (is_correct - recalls[labels]))
    residuals *= np.sqrt(corrections[cell_labels])
    variance += max(0.0, (np.bincount(cell_groups, residuals) ** 2).sum() - (residuals**2).sum())

    effective_group_count = 1 / (np.bincount(cell_groups[cell_indices], weights) ** 2).sum()
    quantile = scipy.special.stdtrit(max(effective_group_count - 1, 1), 1 - TAIL_PROBABILITY)
    return _compute_wilson_interval(recalls.mean(), quantile**2 * variance / pooled_variance)


def _compute_wilson_interval(rate: float, shrinkage: float) -> tuple[float, float]:
    """``shrinkage`` is the squared quantile divided by the sample size."""
    centre = (rate + shrinkage / 2) / (1 + shrinkage)
    margin = np.sqrt(shrinkage * rate * (1 - rate) + shrinkage**2 / 4) / (1 + shrinkage)
    return float(np.clip(centre - margin, 0, rate)), float(np.clip(centre + margin, rate, 1))
