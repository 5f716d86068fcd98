"""Conformal prediction sets that cover the rare classes as well as the common ones.

One threshold for all classes would be set by the head, and one for each class needs more images
than a rare class has. So the classes are split by size into terciles, each with a threshold.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tailwise.common.errors import ConfigError
from tailwise.evaluation.calibration import compute_balancing_weights


def split_into_terciles(counts: np.ndarray) -> list[np.ndarray]:
    """Class indices in up to three arrays, from the most frequent tercile to the rarest."""
    terciles = np.array_split(np.argsort(-counts, kind="stable"), 3)
    return [tercile for tercile in terciles if len(tercile)]


def compute_conformity(probabilities: np.ndarray) -> np.ndarray:
    """``(N, C)`` probabilities, with 1 added for the top class, which enters a set first."""
    conformity = probabilities.copy()
    conformity[np.arange(len(conformity)), probabilities.argmax(axis=1)] += 1
    return conformity


@dataclass(frozen=True)
class HeldOutScores:
    """The conformity of the true class and that class, each ``(N,)``, for held-out images."""

    scores: np.ndarray
    labels: np.ndarray
    # An operating point needs these two, which models before format 3 lack.
    logits: np.ndarray | None = None  # (N, C), uncalibrated
    group_ids: np.ndarray | None = None  # (N,)

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in vars(self).items() if array is not None}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> HeldOutScores:
        return cls(
            arrays["scores"], arrays["labels"], arrays.get("logits"), arrays.get("group_ids")
        )

    @classmethod
    def from_probabilities(cls, probabilities: np.ndarray, labels: np.ndarray) -> HeldOutScores:
        return cls(compute_conformity(probabilities)[np.arange(len(labels)), labels], labels)

    def with_logits(self, logits: np.ndarray, group_ids: np.ndarray) -> HeldOutScores:
        """A copy with ``logits`` ``(N, C)`` in float16, and ``group_ids`` ``(N,)`` renumbered."""
        limit = np.finfo(np.float16).max
        # Centring changes no probability, and keeps the precision where the margins are.
        compact = (logits - logits.max(axis=1, keepdims=True)).clip(min=-limit).astype(np.float16)
        group_ids = np.unique(group_ids, return_inverse=True)[1]
        return HeldOutScores(self.scores, self.labels, compact, group_ids)

    def compute_thresholds(self, coverage: float, counts: np.ndarray) -> np.ndarray:
        """For each class, the conformity from which it belongs in a set.

        Args:
            coverage: The requested rate of sets that contain the true class.
            counts: Training images in each class, ``(C,)``.
        """
        if not 0 < coverage < 1:
            raise ConfigError(f"--coverage must lie between 0 and 1, like 0.9, not {coverage}.")
        pooled_threshold = self._compute_threshold(np.ones(len(self.labels), bool), coverage)
        thresholds = np.zeros(len(counts), np.float32)
        for tercile in split_into_terciles(counts):
            # A tercile with too few images takes the pooled threshold. If there are too few for
            # that too, its classes are in every set.
            threshold = self._compute_threshold(np.isin(self.labels, tercile), coverage)
            thresholds[tercile] = threshold or pooled_threshold
        # Nothing is known about the scores of a class without held-out images.
        thresholds[np.bincount(self.labels, minlength=len(counts)) == 0] = 0
        # Sets may be empty only where the top class alone would exceed the coverage.
        recall = compute_balancing_weights(self.labels)[self.scores > 1].sum()
        return thresholds if recall > coverage else thresholds.clip(max=1)

    def _compute_threshold(self, mask: np.ndarray, coverage: float) -> float:
        if not mask.any():
            return 0.0
        order = np.argsort(-self.scores[mask], kind="stable")
        weights = compute_balancing_weights(self.labels[mask])[order]
        # The usual (m + 1) / m correction, with m the effective number of weighted images.
        level = coverage * (1 + np.square(weights).sum())
        rank = np.searchsorted(weights.cumsum(), level - 1e-9)
        return float(self.scores[mask][order[rank]]) if rank < len(order) else 0.0
