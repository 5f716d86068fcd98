"""Thresholds from held-out scores, such that a new image exceeds them at a requested rate."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

_TAIL_LEVEL = 0.75  # the scores above this quantile set the scale of an extrapolation


@dataclass(frozen=True)
class WeightedSample:
    """The ``weights`` and ``group_ids``, each ``(N,)``, of some held-out images."""

    weights: np.ndarray
    group_ids: np.ndarray

    @classmethod
    def from_labels(
        cls, labels: np.ndarray, group_ids: np.ndarray, counts: np.ndarray
    ) -> WeightedSample:
        """Weights that restore the training ``counts`` ``(C,)``, as large classes are capped."""
        return cls(counts[labels] / np.bincount(labels)[labels], group_ids)

    def take(self, mask: np.ndarray) -> WeightedSample:
        return WeightedSample(self.weights[mask], self.group_ids[mask])

    @cached_property
    def effective_size(self) -> float:
        """Kish's number of independent trials, with each group as one trial."""
        group_weights = np.bincount(self.group_ids, self.weights)
        return float(group_weights.sum() ** 2 / np.square(group_weights).sum())

    def compute_threshold(self, scores: np.ndarray, rate: float) -> float:
        """The value that a new image's score exceeds with probability ``rate``, which is positive.

        A new score is equally likely to fall in each of the ``n + 1`` gaps among ``n`` old ones.
        Beyond the largest of the ``scores`` ``(N,)``, the tail is taken to be exponential.

        >>> sample = WeightedSample(np.ones(9), np.arange(9))
        >>> round(sample.compute_threshold(np.arange(1.0, 10), 0.25), 9)
        7.5
        """
        order = np.argsort(scores, kind="stable")
        scores, shares, size = scores[order], self.weights[order], self.effective_size
        shares = shares / shares.sum()
        levels = (size * (shares.cumsum() - shares / 2) + 0.5) / (size + 1)
        if 1 - rate <= levels[-1]:
            return float(np.interp(1 - rate, levels, scores))
        tail_start = np.interp(_TAIL_LEVEL * levels[-1], levels, scores)
        mean_excess = scores[scores >= tail_start].mean() - tail_start
        return float(scores[-1] + mean_excess * np.log((1 - levels[-1]) / rate))
