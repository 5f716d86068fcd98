"""Evaluations with a chosen confusion matrix, for the tests of metrics and reports."""

import numpy as np

from tailwise.data.dataset import ImageSet
from tailwise.data.source import Source
from tailwise.evaluation.metrics import score
from tailwise.evaluation.scoring import Evaluation, ScoredImages


def build_scored_images(cells, classes, *, group_size=1, source=None):
    """Each of ``cells`` is ``(label, predicted, image_count, probability)``."""
    labels, predicted, image_counts, confidence = map(np.array, zip(*cells, strict=True))
    labels, predicted, confidence = (
        np.repeat(column, image_counts) for column in (labels, predicted, confidence)
    )
    source = source or Source(
        read=lambda row: np.zeros((8, 8, 3), np.uint8), name=lambda row: f"{row}.png"
    )
    rows = np.arange(len(labels))
    return ScoredImages(
        ImageSet(source, rows, labels, tuple(classes)),
        predicted,
        confidence,
        np.where(labels == predicted, confidence, 1 - confidence),
        rows // group_size,
    )


def build_evaluation(cells, classes, *, group_size=1, source=None, split="test", **fields):
    scored = build_scored_images(cells, classes, group_size=group_size, source=source)
    metrics = score(
        scored.images.labels,
        scored.predicted,
        scored.confidence,
        scored.images.classes,
        np.ones(len(classes)),
        scored.group_ids,
    )
    return Evaluation(
        **vars(metrics),
        split=split,
        prior=dict.fromkeys(classes, 1 / len(classes)),
        sets=None,
        review=None,
        problems=[],
        scored=scored,
        tau_sweep={0.0: metrics.balanced_accuracy},
        feature_means=None,
        **fields,
    )


def make_cells(hit_counts, support, probability=0.9):
    """Each class has ``support`` images, and those that it misses go to the next class."""
    return [
        (label, predicted, image_count, probability)
        for label, hit_count in enumerate(hit_counts)
        for predicted, image_count in (
            (label, hit_count),
            ((label + 1) % len(hit_counts), support - hit_count),
        )
    ]
