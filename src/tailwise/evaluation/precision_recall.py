"""One class against the rest, as a threshold on its probability moves."""

from dataclasses import dataclass

import numpy as np

# Steps of 0.01, and finer ones near 0 and 1, where a rare class's curve bends.
_SMALL_STEPS = np.outer([1e-5, 1e-4, 1e-3], np.arange(1, 10)).ravel()
THRESHOLDS = np.r_[0, _SMALL_STEPS, np.arange(1, 100) / 100, 1 - _SMALL_STEPS[:8:-1]].round(5)


@dataclass(frozen=True, kw_only=True)
class PrecisionRecallCurve:
    """The counts are of the images at or above each of `THRESHOLDS`, the first of which is 0."""

    hit_counts: list[int]
    false_alarm_counts: list[int]
    average_precision: float  # exact, whatever the thresholds


def compute_precision_recall(
    is_positive: np.ndarray, probabilities: np.ndarray
) -> PrecisionRecallCurve:
    """Both arguments are ``(N,)``, and at least one image is positive.

    Average precision is the mean, over the positive images, of the precision at each one's
    probability.

    >>> curve = compute_precision_recall(np.array([1, 0, 1]) > 0, np.array([0.9, 0.5, 0.2]))
    >>> round(curve.average_precision, 3)  # (1 + 2/3) / 2
    0.833
    """
    positives, negatives = np.sort(probabilities[is_positive]), np.sort(probabilities[~is_positive])

    def count_flagged(thresholds: np.ndarray) -> list[np.ndarray]:
        return [len(part) - part.searchsorted(thresholds) for part in (positives, negatives)]

    hit_counts, false_alarm_counts = count_flagged(positives)
    average_precision = float((hit_counts / (hit_counts + false_alarm_counts)).mean())
    hit_counts, false_alarm_counts = count_flagged(THRESHOLDS.astype(probabilities.dtype))
    return PrecisionRecallCurve(
        hit_counts=hit_counts.tolist(),
        false_alarm_counts=false_alarm_counts.tolist(),
        average_precision=average_precision,
    )
