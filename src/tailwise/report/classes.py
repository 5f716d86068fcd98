"""What an evaluation shows about each class, and which classes need more images."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tailwise.evaluation.diagnostics import ADDED_IMAGES, compute_collection_priorities
from tailwise.evaluation.metrics import ClassScore
from tailwise.evaluation.scoring import Evaluation

RELIABLE_RECALL = 0.8
WEAK_RECALL = 0.6
MIN_PRECISION = 0.6
MAX_INTERVAL_WIDTH = 0.3
_MAX_ADVISED_CLASSES = 5
# The wording of the values of `Evaluation.unmeasured_causes`.
_UNMEASURED_CAUSES = {
    "no images": "no images in this data",
    "unreadable": "no readable images",
    "seen in training": "only images seen in training",
    "not held out": "too few independent images to hold any out",
}


@dataclass(frozen=True, kw_only=True)
class ClassFinding(ClassScore):
    name: str
    training_count: int
    training_group_count: int | None
    balanced_precision: float  # the precision if all measured classes were equally common
    unmeasured_cause: str | None

    @property
    def independent_training_count(self) -> int:
        return self.training_group_count or self.training_count

    @property
    def hit_count(self) -> int:
        return round((self.recall or 0) * self.support)

    @property
    def status(self) -> str:
        """Judged by the whole interval, so that a few images cannot decide it."""
        if self.interval is None:
            return "unmeasured"
        low, high = self.interval
        if low >= RELIABLE_RECALL:
            # A model that always predicts one class has a perfect recall of it.
            precision = min(self.precision or 0, self.balanced_precision)
            return "reliable" if precision >= MIN_PRECISION else "overused"
        if high < RELIABLE_RECALL:
            return "weak" if (self.recall or 0) < WEAK_RECALL else "fair"
        return "unsure" if high - low > MAX_INTERVAL_WIDTH else "fair"


@dataclass(frozen=True)
class CollectionAdvice:
    classes: list[ClassFinding]  # highest priority first
    counterexample: ClassFinding | None  # much larger than the first of them, and still weak


def build_class_findings(
    evaluation: Evaluation, counts: ArrayLike, group_counts: ArrayLike | None = None
) -> list[ClassFinding]:
    """One finding for each class, from its training images ``counts`` and ``group_counts``."""
    counts = np.asarray(counts)
    group_counts = None if group_counts is None else np.asarray(group_counts)
    images, predicted = evaluation.scored.images, evaluation.scored.predicted
    # For each class, the sum over the true classes of the share that was predicted as it.
    predicted_shares = np.bincount(predicted, 1 / images.counts[images.labels], len(counts))
    findings = []
    for label, (name, scores) in enumerate(evaluation.per_class.items()):
        cause = evaluation.unmeasured_causes.get(name, "no scored images")
        findings.append(
            ClassFinding(
                **vars(scores),
                name=name,
                training_count=int(counts[label]),
                training_group_count=None if group_counts is None else int(group_counts[label]),
                balanced_precision=scores.recall / predicted_shares[label] if scores.recall else 0,
                unmeasured_cause=None if scores.support else _UNMEASURED_CAUSES.get(cause, cause),
            )
        )
    return findings


def sort_worst_first(findings: list[ClassFinding]) -> list[ClassFinding]:
    """The measured classes by rising recall. Among equals, the one with more evidence leads."""
    measured = [finding for finding in findings if finding.support]
    return sorted(measured, key=lambda finding: (finding.recall, -finding.groups))


def build_collection_advice(findings: list[ClassFinding]) -> CollectionAdvice:
    """Rank the classes that are often missed or cannot be judged. No gain is forecast."""
    sizes = np.array([finding.independent_training_count for finding in findings])
    scored_groups = np.array([finding.groups for finding in findings])
    hits = scored_groups * [finding.recall or 0 for finding in findings]
    priorities = compute_collection_priorities(sizes, hits, scored_groups)
    ranked = [findings[label] for label in np.argsort(-priorities, kind="stable")]
    advised = [f for f in ranked if f.status == "unsure" or (f.recall or 0) < RELIABLE_RECALL]
    if not advised:
        return CollectionAdvice([], None)
    min_size = advised[0].independent_training_count + ADDED_IMAGES
    larger_and_missed = [
        finding
        for finding in sort_worst_first(findings)
        if finding.status == "weak" and finding.independent_training_count >= min_size
    ]
    return CollectionAdvice(advised[:_MAX_ADVISED_CLASSES], next(iter(larger_and_missed), None))
