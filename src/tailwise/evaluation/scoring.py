"""Reduces a model's outputs on labelled images to an `Evaluation`, one batch at a time."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tailwise.data.dataset import ImageSet, Problem
from tailwise.evaluation.conformal import split_into_terciles
from tailwise.evaluation.metrics import Metrics, compute_class_means, score
from tailwise.evaluation.operating_point import measure_rule
from tailwise.evaluation.paired import PairedComparison
from tailwise.evaluation.postprocessor import Postprocessor
from tailwise.evaluation.quantiles import WeightedSample
from tailwise.evaluation.softmax import log_softmax

SWEPT_TAUS = tuple(step / 4 for step in range(-4, 13))
# What is kept of each image's outputs, besides the optional probabilities of all classes.
_RESULT_DTYPE = np.dtype(
    [
        ("index", np.int64),
        ("predicted", np.int64),
        ("confidence", np.float32),
        ("label_probability", np.float32),
        ("is_correct_by_tau", bool, len(SWEPT_TAUS)),
        ("is_covered", bool),
        ("set_size", np.int64),
        ("novelty", np.float32),  # NaN where it is not measured
    ]
)


@dataclass(frozen=True)
class BatchOutput:
    """A network's outputs for some images of an `ImageSet`."""

    indices: np.ndarray  # (N,)
    logits: np.ndarray  # (N, C), uncalibrated
    features: np.ndarray | None = None  # (N, D)
    novelty: np.ndarray | None = None  # (N,)


@dataclass(frozen=True)
class ScoredImages:
    """Each array has one entry for each of the ``images``."""

    images: ImageSet
    predicted: np.ndarray
    confidence: np.ndarray
    label_probability: np.ndarray
    group_ids: np.ndarray  # equal for near-duplicates and for images of one declared group
    probabilities: np.ndarray | None = None  # (N, C); None if they would need too much memory
    is_new: np.ndarray | None = None  # False for a scored image that was seen in training
    novelty: np.ndarray | None = None  # NaN where it is not measured
    unknown: np.ndarray | None = None

    def compute_metrics(self, training_counts: np.ndarray) -> Metrics:
        return score(
            self.images.labels,
            self.predicted,
            self.confidence,
            self.images.classes,
            training_counts,
            self.group_ids,
        )

    def take(self, indices: np.ndarray) -> ScoredImages:
        arrays = {k: v[indices] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return ScoredImages(self.images.take(indices), **arrays)


@dataclass(frozen=True, kw_only=True)
class Evaluation(Metrics):
    """The attributes without ``repr=False`` are the JSON keys of `tailwise evaluate`."""

    split: str
    prior: dict[str, float]
    sets: dict[str, float] | None  # with a coverage: requested and reached, and the mean size
    review: dict[str, float | None] | None  # with a minimum confidence: the share below it
    # The requested rate and the share flagged. None if the model has no novelty detector.
    unknown: dict[str, float | None] | None = None
    operating_points: list[dict[str, Any]] = field(default_factory=list)  # one for each recall rule
    # Images left out because they duplicate a training image or share its group. None if the
    # model has no training index to recognise them by.
    seen_in_training: int | None = 0
    out_of_fold: int = 0  # training images that were scored by their out-of-fold predictions
    duplicates_kept: int = 0  # such images that a published recipe scored all the same
    metrics_as_given: Metrics | None = None  # with the images that were left out
    # For each unmeasured class: "no images", "unreadable", "seen in training" or "not held out".
    unmeasured_causes: dict[str, str] = field(default_factory=dict)
    against: PairedComparison | None = None
    problems: list[Problem] = field(repr=False)
    scored: ScoredImages = field(repr=False)
    tau_sweep: dict[float, float] = field(repr=False)  # balanced accuracy with more adjustment
    feature_means: np.ndarray | None = field(default=None, repr=False)  # (C, D)
    data_directories: tuple[str, ...] = field(default=(), repr=False)  # that paths start with

    def to_dict(self) -> dict[str, Any]:
        optional_keys = {
            "sets": self.sets,
            "review": self.review,
            "operating_points": self.operating_points,
            "out_of_fold": self.out_of_fold,
            "duplicates_kept": self.duplicates_kept,
            "metrics_as_given": self.metrics_as_given and self.metrics_as_given.to_dict(),
            "unmeasured_causes": self.unmeasured_causes,
            "against": self.against and self.against.to_dict(),
        }
        return {
            **super().to_dict(),
            "split": self.split,
            "prior": self.prior,
            "unknown": self.unknown,
            "seen_in_training": self.seen_in_training,
            **{key: value for key, value in optional_keys.items() if value},
            "problems": [problem.to_dict() for problem in self.problems],
        }

    def _repr_html_(self) -> str:
        is_fit = self.split == "train"
        title = "Training fit (not a score)" if is_fit else f"Balanced accuracy ({self.split})"
        table = self._render_class_table(title)
        return table + self.against._repr_html_() if self.against else table


def reduce_batch(
    images: ImageSet,
    batch: BatchOutput,
    postprocessor: Postprocessor,
    keep_probabilities: bool = True,
) -> np.ndarray:
    """One record for each image of ``batch``, for `summarize_results`."""
    labels, rows = images.labels[batch.indices], np.arange(len(batch.indices))
    log_probabilities = log_softmax(postprocessor.adjust_logits(batch.logits), axis=1)
    sets = postprocessor.compute_sets(batch.logits)
    kept_count = len(images.classes) if keep_probabilities else 0
    results = np.empty(len(rows), [*_RESULT_DTYPE.descr, ("probabilities", "f4", (kept_count,))])
    results["probabilities"] = np.exp(log_probabilities[:, :kept_count])
    results["index"] = batch.indices
    results["predicted"] = postprocessor.compute_decision_scores(batch.logits).argmax(axis=1)
    results["confidence"] = np.exp(log_probabilities[rows, results["predicted"]])
    results["novelty"] = np.nan if batch.novelty is None else batch.novelty
    results["label_probability"] = np.exp(log_probabilities[rows, labels])
    for column, tau in enumerate(SWEPT_TAUS):
        predicted = (log_probabilities - tau * postprocessor.log_prior).argmax(axis=1)
        results["is_correct_by_tau"][:, column] = predicted == labels
    results["is_covered"] = sets[rows, labels]
    results["set_size"] = sets.sum(axis=1)
    return results


def summarize_results(
    images: ImageSet,
    results: np.ndarray,
    postprocessor: Postprocessor,
    *,
    split: str,
    problems: list[Problem],
    group_ids: np.ndarray,
    min_confidence: float | None = None,
) -> Evaluation:
    """The evaluation of ``results`` from `reduce_batch`, with one of ``group_ids`` for each."""
    threshold = postprocessor.unknown_threshold
    scored = ScoredImages(
        images.take(results["index"]),
        results["predicted"],
        results["confidence"],
        results["label_probability"],
        group_ids,
        results["probabilities"] if results["probabilities"].size else None,
        novelty=None if threshold is None else results["novelty"],
        unknown=None if threshold is None else results["novelty"] > threshold,
    )
    labels = scored.images.labels
    return Evaluation(
        **vars(scored.compute_metrics(postprocessor.counts)),
        split=split,
        prior=dict(zip(images.classes, postprocessor.prior.tolist(), strict=True)),
        sets=_summarize_sets(postprocessor, labels, results),
        review=_summarize_review(scored, min_confidence),
        unknown=_summarize_unknown(postprocessor, scored),
        operating_points=_summarize_operating_points(postprocessor, scored),
        problems=problems,
        scored=scored,
        tau_sweep={
            tau: float(np.nanmean(compute_class_means(is_correct, labels)))
            for tau, is_correct in zip(SWEPT_TAUS, results["is_correct_by_tau"].T, strict=True)
        },
    )


def compute_evaluation(
    images: ImageSet,
    batches: Iterable[BatchOutput],
    postprocessor: Postprocessor,
    *,
    split: str,
    problems: list[Problem],
    min_confidence: float | None = None,
    group_ids: np.ndarray | None = None,
) -> Evaluation:
    """Score ``batches`` as given. ``group_ids`` has one entry for each of the ``images``."""
    results = np.concatenate([reduce_batch(images, batch, postprocessor) for batch in batches])
    return summarize_results(
        images,
        results,
        postprocessor,
        split=split,
        problems=problems,
        group_ids=results["index"] if group_ids is None else group_ids[results["index"]],
        min_confidence=min_confidence,
    )


def _summarize_sets(
    postprocessor: Postprocessor, labels: np.ndarray, results: np.ndarray
) -> dict[str, float] | None:
    if postprocessor.coverage is None:
        return None
    class_coverage = compute_class_means(results["is_covered"], labels, len(postprocessor.counts))
    summary = {
        "requested": postprocessor.coverage,
        "coverage": float(np.nanmean(class_coverage)),
        "mean_size": float(results["set_size"].mean()),
    }
    tail_coverage = class_coverage[split_into_terciles(postprocessor.counts)[-1]]
    if not np.isnan(tail_coverage).all():
        summary["rarest_third"] = float(np.nanmean(tail_coverage))
    return summary


def _summarize_unknown(
    postprocessor: Postprocessor, scored: ScoredImages
) -> dict[str, float | None] | None:
    if scored.novelty is None or scored.unknown is None or np.isnan(scored.novelty).all():
        return None
    is_measured = ~np.isnan(scored.novelty)
    rare_classes = split_into_terciles(postprocessor.counts)[-1]
    is_rare = is_measured & np.isin(scored.images.labels, rare_classes)
    return {
        "requested": postprocessor.unknown_rate,
        "images": int(is_measured.sum()),
        "share": float(scored.unknown[is_measured].mean()),
        "rarest_third": float(scored.unknown[is_rare].mean()) if is_rare.any() else None,
    }


def _summarize_operating_points(
    postprocessor: Postprocessor, scored: ScoredImages
) -> list[dict[str, Any]]:
    labels, points = scored.images.labels, postprocessor.describe_operating_points()
    sample = WeightedSample(np.ones(len(labels)), scored.group_ids)
    return [
        point | measure_rule(rule, labels, scored.predicted, sample)
        for rule, point in zip(postprocessor.recall_rules, points, strict=True)
    ]


def _summarize_review(
    scored: ScoredImages, min_confidence: float | None
) -> dict[str, float | None] | None:
    if min_confidence is None:
        return None
    is_accepted = scored.confidence >= min_confidence
    if scored.unknown is not None:
        is_accepted &= ~scored.unknown
    is_correct = scored.predicted == scored.images.labels
    return {
        "min_confidence": min_confidence,
        "share": float(1 - is_accepted.mean()),
        "accuracy_of_rest": float(is_correct[is_accepted].mean()) if is_accepted.any() else None,
    }
