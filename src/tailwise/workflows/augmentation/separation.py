"""How well single features separate pairs of classes, with bounds that hold for small classes."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import special

# Standard deviations below this are quantisation noise. Features are scaled to the order of 1.
_VARIANCE_FLOOR = 0.003**2
_DISTANCES_PER_CHUNK = 4_000_000


@dataclass(frozen=True)
class ClassMoments:
    """Per-class ``means`` and unbiased ``variances``, ``(C, F)``, of ``counts`` ``(C,)`` images."""

    means: np.ndarray
    variances: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_features(cls, features: np.ndarray, labels: np.ndarray) -> ClassMoments:
        """``features`` is ``(N, F)``. ``labels`` ``(N,)`` is sorted and holds every class."""
        counts = np.bincount(labels)
        means = compute_class_means(features, labels)
        biased = compute_class_means((features - means[labels]) ** 2, labels)
        correction = counts / np.maximum(counts - 1, 1)
        return cls(means, biased * correction[:, None] + _VARIANCE_FLOOR, counts)


@dataclass(frozen=True)
class Separation:
    """For P pairs of classes and F features, arrays ``(P, F)``."""

    gaps: np.ndarray  # the absolute difference of the class means
    variances: np.ndarray  # the mean of the two within-class variances
    lower_bounds: np.ndarray  # a lower confidence bound of the effect size

    @property
    def effect_sizes(self) -> np.ndarray:
        """Cohen's d: the gap in within-class standard deviations."""
        return self.gaps / np.sqrt(self.variances)

    @property
    def is_significant(self) -> np.ndarray:
        """A mask ``(P,)`` of the pairs whose effect size is above 1 on some feature."""
        return self.lower_bounds.max(axis=1) > 1


def compute_class_means(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Means ``(C, ...)`` of ``values`` ``(N, ...)``; ``labels`` is sorted and has every class."""
    counts = np.bincount(labels)
    sums = np.add.reduceat(values, counts.cumsum() - counts, dtype=np.float64)
    return (sums.T / counts).T


def winsorize_classes(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Clip ``features`` ``(N, F)`` to Tukey's fences within each class; ``labels`` is sorted.

    A few mislabelled or atypical images would otherwise hide a separation.
    """
    clipped = []
    for members in np.split(features, np.bincount(labels).cumsum()[:-1]):
        if len(members) >= 10:
            low, high = np.quantile(members, [0.25, 0.75], axis=0)
            members = members.clip(low - 1.5 * (high - low), high + 1.5 * (high - low))
        clipped.append(members)
    return np.concatenate(clipped)


def find_nearest_pairs(queries: np.ndarray, keys: np.ndarray, neighbor_count: int) -> np.ndarray:
    """Index pairs ``(P, 2)``: each row of ``queries`` with its nearest other rows of ``keys``."""
    count, neighbor_count = len(keys), min(neighbor_count, len(keys) - 1)
    query_rows, key_rows = torch.from_numpy(queries).float(), torch.from_numpy(keys).float()
    neighbors = []
    for indices in torch.arange(count).split(max(1, _DISTANCES_PER_CHUNK // count)):
        distances = torch.cdist(query_rows[indices], key_rows)
        distances[torch.arange(len(indices)), indices] = torch.inf
        neighbors.append(distances.topk(neighbor_count, largest=False).indices.flatten())
    return np.stack([np.arange(count).repeat(neighbor_count), torch.cat(neighbors).numpy()], axis=1)


def compute_separation(moments: ClassMoments, pairs: np.ndarray, alpha: float) -> Separation:
    """The separation of the class ``pairs`` ``(P, 2)``, with one-sided error rate ``alpha``.

    Each feature takes the better bound of two variance estimates. The classes' own variances suit
    classes unlike the rest of the data. Variances moderated by all classes suit classes of two
    or three images.
    """
    gaps = np.abs(moments.means[pairs[:, 0]] - moments.means[pairs[:, 1]])
    gap_error = -special.ndtri(alpha) * np.sqrt((1 / moments.counts[pairs]).sum(axis=1))[:, None]

    def compute_bounds(variances: np.ndarray, dofs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # Welch-Satterthwaite degrees of freedom, and the Wilson-Hilferty chi-squared quantile.
        total = variances[pairs].sum(axis=1)
        spread = 2 / 9 * (variances**2 / np.maximum(dofs, 1e-9))[pairs].sum(axis=1) / total**2
        shrinkage = np.maximum(1 - spread + special.ndtri(alpha) * np.sqrt(spread), 0) ** 1.5
        return total / 2, gaps / np.sqrt(total / 2) * shrinkage - gap_error

    own, own_bounds = compute_bounds(moments.variances, moments.counts[:, None] - 1)
    moderated, moderated_bounds = compute_bounds(*_moderate_variances(moments))
    variances = np.where(own_bounds > moderated_bounds, own, moderated)
    return Separation(gaps, variances, np.maximum(own_bounds, moderated_bounds))


def _moderate_variances(moments: ClassMoments) -> tuple[np.ndarray, np.ndarray]:
    """Empirical Bayes variances and their degrees of freedom, both ``(C, F)``.

    As in the moderated t-test, a scaled inverse chi-squared prior is fitted per feature to the
    mean and variance of the classes' log variances.
    """
    dofs = moments.counts[:, None] - 1
    has_variance = moments.counts > 1
    if has_variance.sum() < 2:
        return moments.variances, dofs
    half_dofs = dofs[has_variance] / 2
    logs = np.log(moments.variances[has_variance]) - special.digamma(half_dofs) + np.log(half_dofs)
    precisions = 1 / (special.polygamma(1, half_dofs) + 0.5)
    mean_log = np.average(logs, axis=0, weights=precisions.ravel())
    excess = (logs - mean_log) ** 2 * len(logs) / (len(logs) - 1) - special.polygamma(1, half_dofs)
    excess = np.maximum(np.average(excess, axis=0, weights=precisions.ravel() ** 2), 1e-3)
    # The inverse of the trigamma function at y is about 1/2 + 1/y.
    prior_dofs = np.minimum(1 + 2 / excess, dofs.sum())
    prior = np.exp(mean_log + special.digamma(prior_dofs / 2) - np.log(prior_dofs / 2))
    return (prior_dofs * prior + dofs * moments.variances) / (prior_dofs + dofs), prior_dofs + dofs
