"""The data of the report's precision-recall chart."""

from typing import Any

import numpy as np

from tailwise.evaluation.precision_recall import THRESHOLDS, compute_precision_recall
from tailwise.evaluation.scoring import ScoredImages

MAX_CURVE_COUNT = 300


def build_threshold_context(scored: ScoredImages, counts: np.ndarray) -> dict[str, Any] | None:
    """None unless ``scored`` has probabilities, and images of two or more classes.

    ``counts`` is ``(C,)`` training images. A class that holds most of them is often the normal
    one, so all others also get a joint curve.
    """
    images, probabilities = scored.images, scored.probabilities
    measured = np.flatnonzero(images.counts)
    if probabilities is None or len(measured) < 2:
        return None
    curves = {
        label: compute_precision_recall(images.labels == label, probabilities[:, label])
        for label in measured[np.argsort(counts[measured], kind="stable")].tolist()
    }
    entries = [{"name": images.classes[c], **vars(curves[c])} for c in curves][:MAX_CURVE_COUNT]
    majority = int(counts.argmax())
    if len(counts) > 2 and 2 * counts[majority] > counts.sum() and majority in curves:
        others = (1 - probabilities[:, majority]).clip(min=0)
        curve = compute_precision_recall(images.labels != majority, others)
        entries.append({"name": f"any class except {images.classes[majority]}", **vars(curve)})
    return {
        "average_precisions": {images.classes[c]: curves[c].average_precision for c in curves},
        "max_curve_count": MAX_CURVE_COUNT,
        "chart": {"thresholds": THRESHOLDS.tolist(), "curves": entries},
    }
