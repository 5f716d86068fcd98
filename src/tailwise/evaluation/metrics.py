"""Scores of predicted labels. Rates are fractions from 0 to 1."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tailwise.common.notebook import format_value, render_table
from tailwise.evaluation.intervals import (
    compute_balanced_accuracy_interval,
    compute_effective_sizes,
    compute_rate_intervals,
    count_groups,
)

BIN_COUNT = 15


@dataclass(frozen=True)
class ClassScore:
    support: int
    recall: float | None  # None for a class without images, whose recall is unknown and not zero
    precision: float | None  # None for a class that was never predicted
    groups: int  # independent groups among the scored images
    interval: tuple[float, float] | None  # the 95% interval of recall

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "interval": self.interval and list(self.interval)}


@dataclass(frozen=True, kw_only=True)
class Metrics:
    images: int
    balanced_accuracy: float
    balanced_accuracy_interval: tuple[float, float]  # 95%
    accuracy: float
    macro_f1: float
    ece: float
    many: float | None
    medium: float | None
    few: float | None
    per_class: dict[str, ClassScore]
    unmeasured: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {
            **{field.name: getattr(self, field.name) for field in fields(Metrics)},
            "balanced_accuracy_interval": list(self.balanced_accuracy_interval),
            "per_class": {name: scores.to_dict() for name, scores in self.per_class.items()},
        }

    def _render_class_table(self, title: str) -> str:
        """HTML for a notebook, in which ``title`` names the balanced accuracy."""
        caption = (
            f"{title}: {self.balanced_accuracy:.3f} (95% interval "
            f"{format_value(self.balanced_accuracy_interval)}) on {self.images:,} images; "
            f"accuracy {self.accuracy:.3f}. Lowest recall first:"
        )
        entries = sorted(self.per_class.items(), key=lambda e: (not e[1].support, e[1].recall))
        rows = ((n, s.support, s.groups, s.recall, s.interval, s.precision) for n, s in entries)
        header = ("class", "support", "groups", "recall", "interval", "precision")
        return render_table(caption, header, rows, len(entries))

    def _repr_html_(self) -> str:
        return self._render_class_table("Balanced accuracy")


def score(
    labels: ArrayLike,
    predicted: ArrayLike,
    confidence: ArrayLike,
    classes: Sequence[str],
    training_counts: ArrayLike,
    group_ids: ArrayLike | None = None,
) -> Metrics:
    """Score predictions. Means over classes leave out those that have no image in ``labels``.

    Args:
        labels: ``(N,)`` indices of the true classes.
        predicted: ``(N,)`` indices of the predicted classes.
        confidence: ``(N,)`` probabilities of the predicted classes.
        classes: The ``C`` class names.
        training_counts: ``(C,)`` training images, which define the many, medium and few shot sets.
        group_ids: ``(N,)``, equal for images that are not independent. By default all differ.
    """
    labels, predicted, counts = map(np.asarray, (labels, predicted, training_counts))
    group_ids = np.arange(len(labels)) if group_ids is None else np.asarray(group_ids)
    is_correct = labels == predicted
    # Three counts give every score here; importing sklearn.metrics would slow each command.
    support, predicted_counts, hits = (
        np.bincount(values, minlength=len(classes))
        for values in (labels, predicted, labels[is_correct])
    )
    is_measured = support > 0
    recalls = hits / np.maximum(support, 1)
    group_counts = count_groups(labels, group_ids, len(classes))
    low, high = compute_rate_intervals(
        recalls, compute_effective_sizes(labels, group_ids, len(classes))
    )

    def compute_mean_recall(mask: np.ndarray) -> float | None:
        selected = recalls[mask & is_measured]
        return float(selected.mean()) if len(selected) else None

    bin_sizes, bin_confidence, bin_accuracy = compute_reliability_bins(
        np.asarray(confidence), is_correct
    )
    return Metrics(
        images=len(labels),
        balanced_accuracy=float(recalls[is_measured].mean()),
        balanced_accuracy_interval=compute_balanced_accuracy_interval(
            labels, is_correct, group_ids
        ),
        accuracy=float(is_correct.mean()),
        macro_f1=float((2 * hits[is_measured] / (support + predicted_counts)[is_measured]).mean()),
        ece=float(bin_sizes @ np.abs(bin_accuracy - bin_confidence) / len(labels)),
        many=compute_mean_recall(counts > 100),
        medium=compute_mean_recall((counts >= 20) & (counts <= 100)),
        few=compute_mean_recall(counts < 20),
        per_class={
            name: ClassScore(
                support=int(support[c]),
                recall=float(recalls[c]) if is_measured[c] else None,
                precision=float(hits[c] / predicted_counts[c]) if predicted_counts[c] else None,
                groups=int(group_counts[c]),
                interval=(float(low[c]), float(high[c])) if is_measured[c] else None,
            )
            for c, name in enumerate(classes)
        },
        unmeasured=[name for c, name in enumerate(classes) if not is_measured[c]],
    )


def compute_class_means(values: np.ndarray, labels: np.ndarray, class_count: int = 0) -> np.ndarray:
    """The mean of ``values`` ``(N,)`` in each class of ``labels``; NaN for an empty class."""
    with np.errstate(invalid="ignore"):
        return np.bincount(labels, values, class_count) / np.bincount(labels, minlength=class_count)


def compute_reliability_bins(
    confidence: np.ndarray, is_correct: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Size, mean confidence and accuracy of each of the equal-width bins ``(low, high]``."""
    bins = (np.ceil(confidence.astype(np.float64) * BIN_COUNT).astype(int) - 1).clip(
        0, BIN_COUNT - 1
    )
    means = (compute_class_means(values, bins, BIN_COUNT) for values in (confidence, is_correct))
    return np.bincount(bins, minlength=BIN_COUNT), *map(np.nan_to_num, means)
