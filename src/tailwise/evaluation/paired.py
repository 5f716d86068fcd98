"""Differences between two models' scores on the same images, with 95% intervals over groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from tailwise.common.notebook import format_value, render_table
from tailwise.evaluation.intervals import (
    TAIL_PROBABILITY,
    compute_effective_sizes,
    count_groups,
    split_into_cells,
)
from tailwise.evaluation.metrics import compute_class_means

_SPANNING_PSEUDO_COUNT = 0.25  # set by the simulation in tests/test_paired.py


@dataclass(frozen=True, kw_only=True)
class Difference:
    """One rate of both models. ``difference`` is positive where the evaluated model is better."""

    model: float
    against: float
    difference: float
    interval: tuple[float, float]

    @property
    def is_significant(self) -> bool:
        """Whether ``interval`` excludes zero."""
        return self.interval[0] > 0 or self.interval[1] < 0

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "interval": list(self.interval)}


@dataclass(frozen=True, kw_only=True)
class RecallDifference(Difference):
    support: int
    groups: int


@dataclass(frozen=True, kw_only=True)
class PairedComparison:
    """The attributes are the JSON keys under ``against`` of `tailwise evaluate`."""

    images: int
    gained: int  # images that only the evaluated model classified correctly
    lost: int  # images that only the other model classified correctly
    balanced_accuracy: Difference
    accuracy: Difference
    per_class: dict[str, RecallDifference]  # of the classes that have images
    # Images left out because either model saw them. None if one has no training index.
    seen_in_training: int | None = 0
    missing_classes: Sequence[str] = ()  # measured classes that the other model cannot predict

    def to_dict(self) -> dict[str, Any]:
        return {
            **vars(self),
            "balanced_accuracy": self.balanced_accuracy.to_dict(),
            "accuracy": self.accuracy.to_dict(),
            "per_class": {name: entry.to_dict() for name, entry in self.per_class.items()},
            "missing_classes": list(self.missing_classes),
        }

    def _repr_html_(self) -> str:
        overall = self.balanced_accuracy
        caption = (
            f"Balanced accuracy {overall.model:.3f} against {overall.against:.3f} on "
            f"{self.images:,} images new to both models: difference {overall.difference:+z.3f} "
            f"(95% interval {format_value(overall.interval)}). Recall, lowest difference first:"
        )
        entries = sorted(self.per_class.items(), key=lambda item: item[1].difference)
        header = ("class", *vars(entries[0][1]))
        rows = ((name, *vars(entry).values()) for name, entry in entries)
        return render_table(caption, header, rows, len(entries))


def compare_predictions(
    labels: np.ndarray,
    is_correct: np.ndarray,
    is_other_correct: np.ndarray,
    classes: Sequence[str],
    group_ids: np.ndarray,
) -> PairedComparison:
    """Compare two models image by image. All arrays are ``(N,)``.

    Args:
        labels: Indices of the true classes.
        is_correct: Whether the evaluated model predicted the label.
        is_other_correct: Whether the other model did.
        classes: The class names.
        group_ids: Equal for images that are not independent.
    """
    measured, labels = np.unique(labels, return_inverse=True)
    changes = is_correct.astype(float) - is_other_correct
    recalls, other_recalls = (
        compute_class_means(hits, labels) for hits in (is_correct, is_other_correct)
    )
    support, group_counts = np.bincount(labels), count_groups(labels, group_ids, len(measured))
    class_indices = np.split(np.argsort(labels, kind="stable"), np.cumsum(support)[:-1])

    def describe_rates(rate: float, other_rate: float, rows: Any, strata: np.ndarray) -> dict:
        return {
            "model": float(rate),
            "against": float(other_rate),
            "difference": float(rate - other_rate),
            "interval": compute_difference_interval(strata[rows], changes[rows], group_ids[rows]),
        }

    one_stratum, all_rows = np.zeros_like(labels), slice(None)
    return PairedComparison(
        images=len(labels),
        gained=int((changes > 0).sum()),
        lost=int((changes < 0).sum()),
        balanced_accuracy=Difference(
            **describe_rates(recalls.mean(), other_recalls.mean(), all_rows, labels)
        ),
        accuracy=Difference(
            **describe_rates(is_correct.mean(), is_other_correct.mean(), all_rows, one_stratum)
        ),
        per_class={
            classes[label]: RecallDifference(
                **describe_rates(recalls[c], other_recalls[c], class_indices[c], one_stratum),
                support=int(support[c]),
                groups=int(group_counts[c]),
            )
            for c, label in enumerate(measured)
        },
    )


def compute_difference_interval(
    strata: np.ndarray, changes: np.ndarray, group_ids: np.ndarray
) -> tuple[float, float]:
    """Bounds of the mean over strata of each stratum's mean change. All arguments are ``(N,)``.

    The variance is cluster-robust, with groups as clusters. One pseudo-group that is gained and
    one that is lost are shared among the strata, so that a few images on which the models agree
    do not prove them equal. For one stratum of many independent images, this tends to the
    interval of Bonett and Price (2012).

    Args:
        strata: Indices from 0, each of which occurs.
        changes: 1 for a gained image, -1 for a lost one, and otherwise 0.
        group_ids: Equal for images that are not independent.
    """
    support, means = np.bincount(strata), compute_class_means(changes, strata)
    stratum_count = len(support)
    sizes = compute_effective_sizes(strata, group_ids, stratum_count)
    cell_strata, cell_groups, cell_indices = split_into_cells(strata, group_ids)
    if cell_groups.max() == 0:
        return -1.0, 1.0
    padded_sizes = sizes + 2 / stratum_count
    shrunk_means = means * sizes / padded_sizes

    # Fewer than two trials show no spread of their own, so they deviate from the overall mean.
    centres = np.where(sizes < 2, shrunk_means.mean(), shrunk_means)
    # Bessel's correction, applied to the padded sizes.
    corrections = sizes / padded_sizes * np.where(sizes < 2, 1, sizes / (padded_sizes - 1))
    weights = 1 / (stratum_count * support[strata])
    residuals = np.bincount(cell_indices, weights * (changes - centres[strata]))
    residuals *= np.sqrt(corrections[cell_strata])
    # Covariance between strata may widen the interval; a chance negative one may not narrow it.
    variance = max((np.bincount(cell_groups, residuals) ** 2).sum(), (residuals**2).sum())
    effective_group_count = 1 / (np.bincount(cell_groups[cell_indices], weights) ** 2).sum()
    # The second term is the larger if a few groups span the strata, so the pseudo-groups do too.
    variance += max(
        2 * (padded_sizes**-2.0).sum() / stratum_count**3,
        2 * _SPANNING_PSEUDO_COUNT / (effective_group_count + 2) ** 2,
    )
    quantile = scipy.special.stdtrit(effective_group_count + 1, 1 - TAIL_PROBABILITY)
    centre, margin, estimate = shrunk_means.mean(), quantile * np.sqrt(variance), means.mean()
    return (
        float(np.clip(centre - margin, -1, estimate)),
        float(np.clip(centre + margin, estimate, 1)),
    )
