"""The verdict on an evaluation, in plain language. Imports neither Matplotlib nor Jinja."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from tailwise.evaluation.metrics import compute_reliability_bins
from tailwise.evaluation.scoring import Evaluation
from tailwise.report.classes import (
    RELIABLE_RECALL,
    ClassFinding,
    build_class_findings,
    sort_worst_first,
)
from tailwise.report.wording import format_count, format_interval, format_list, format_percent

_WORST_CLASS_COUNT = 3
_MAX_CALIBRATED_ECE = 0.05
_MIN_CALIBRATION_GROUPS = 200
# The total variation distance from which two class priors count as different.
_MAX_PRIOR_DISTANCE = 0.2
_IMAGE_NOUNS = {
    "test": "test image",
    "val": "validation image",
    "held-out": "held-out training image",
}


def build_verdict(
    evaluation: Evaluation, counts: ArrayLike, held_out: Evaluation | None = None
) -> list[str]:
    """The verdict as plain text, one short paragraph for each item.

    Args:
        evaluation: The scores to describe. With ``split == "train"`` they are the training fit.
        counts: ``(C,)`` training images.
        held_out: The same run's scores on held-out training images, to compare with.
    """
    findings = build_class_findings(evaluation, counts)
    if evaluation.split == "train":
        return [
            _describe_training_fit(evaluation),
            *_describe_unmeasured_classes(findings),
            *_describe_worst_classes(findings),
        ]
    return [
        _describe_score(evaluation),
        *_describe_unmeasured_classes(findings),
        *_describe_training_overlap(evaluation),
        *_describe_gap(evaluation, held_out),
        *_describe_reliable_classes(findings),
        *_describe_worst_classes(findings),
        *_describe_unsure_classes(findings),
        _describe_calibration(evaluation),
    ]


def _count_scored_groups(evaluation: Evaluation) -> int:
    return len(np.unique(evaluation.scored.group_ids))


def _describe_mean_recall(evaluation: Evaluation) -> str:
    class_count = len(evaluation.per_class)
    scope = f"its {class_count:,} classes"
    if evaluation.unmeasured:
        scope = f"{class_count - len(evaluation.unmeasured):,} of {scope}"
    recall = format_percent(evaluation.balanced_accuracy)
    return f"Averaged over {scope}, the model finds {recall} of a class's images"


def _describe_training_fit(evaluation: Evaluation) -> str:
    return (
        "This is the training fit, not a score: it says nothing about new images. "
        f"{_describe_mean_recall(evaluation)}, among {format_count(evaluation.images, 'image')} "
        "of the training split."
    )


def _describe_score(evaluation: Evaluation) -> str:
    sample = format_count(evaluation.images, _IMAGE_NOUNS.get(evaluation.split, "image"))
    if (group_count := _count_scored_groups(evaluation)) < evaluation.images:
        sample += f" in {format_count(group_count, 'independent group')}"
    interval = evaluation.balanced_accuracy_interval
    text = (
        f"{_describe_mean_recall(evaluation)} (95% interval: {format_interval(interval)}). "
        f"That was measured on {sample}."
    )
    if interval[0] <= (chance := 1 / len(evaluation.per_class)):
        text += f" It has not shown that it beats guessing, which finds {format_percent(chance)}."
    return text


def _describe_unmeasured_classes(findings: list[ClassFinding]) -> Iterator[str]:
    names_by_cause = defaultdict(list)
    for finding in findings:
        if finding.unmeasured_cause:
            names_by_cause[finding.unmeasured_cause].append(finding.name)
    for cause, names in names_by_cause.items():
        classes = format_count(len(names), "class", "classes")
        yield f"This leaves out {classes} with {cause}: {format_list(names)}."


def _describe_training_overlap(evaluation: Evaluation) -> Iterator[str]:
    if evaluation.seen_in_training is None:
        yield (
            "The model keeps no record of its training images, so any among these could not be "
            "recognised. They would flatter the score."
        )
    elif evaluation.seen_in_training:
        text = (
            f"{format_count(evaluation.seen_in_training, 'image was', 'images were')} left out as "
            "seen in training: the same image, a near-duplicate or one of the same group."
        )
        if as_given := evaluation.metrics_as_given:
            text += (
                f" On all {as_given.images:,} images as given, the figure is "
                f"{format_percent(as_given.balanced_accuracy)}, which is no forecast for new ones."
            )
        yield text
    if evaluation.duplicates_kept:
        duplicates = format_count(
            evaluation.duplicates_kept, "scored image repeats", "scored images repeat"
        )
        yield (
            f"{duplicates} a training image or its group. A published recipe scores the split "
            "as given, so the score may be too high for new images."
        )
    if evaluation.out_of_fold and evaluation.split != "held-out":
        images = format_count(evaluation.out_of_fold, "training image was", "training images were")
        yield f"{images} scored by the prediction stored while held out of training."


def _describe_gap(evaluation: Evaluation, held_out: Evaluation | None) -> Iterator[str]:
    if held_out is None:
        return
    low, high = evaluation.balanced_accuracy_interval
    held_out_low, held_out_high = held_out.balanced_accuracy_interval
    if held_out_low > high:
        causes = (
            "the scored images come from another source, time or camera; they were labelled "
            "differently; or the training images hold shots of one object that were not grouped"
        )
    elif held_out_high < low:
        causes = (
            "the scored images are easier or better labelled; they show objects that are also in "
            "the training images; or the final model learned from more images"
        )
    else:
        return
    text = (
        f"Held-out training images gave {format_percent(held_out.balanced_accuracy)} "
        f"({format_interval(held_out.balanced_accuracy_interval)}), a gap beyond both intervals. "
        f"The usual causes: {causes}."
    )
    if set(held_out.unmeasured) != set(evaluation.unmeasured):
        text += " The two figures also cover different classes."
    yield text


def _describe_reliable_classes(findings: list[ClassFinding]) -> Iterator[str]:
    reliable, overused = (
        [finding.name for finding in findings if finding.status == status]
        for status in ("reliable", "overused")
    )
    threshold = format_percent(RELIABLE_RECALL)
    if reliable:
        yield (
            f"You can rely on {len(reliable):,} of the {len(findings):,} classes: "
            f"{format_list(reliable)}. That means that it finds at least {threshold} of the "
            "class's images, and is usually right when it gives that label."
        )
    if overused:
        yield (
            f"It finds at least {threshold} of {format_list(overused)}, but often gives "
            f"{'that label' if len(overused) == 1 else 'those labels'} to other classes too."
        )
    if not reliable and not overused:
        yield f"No class has yet shown that the model finds at least {threshold} of its images."


def _describe_worst_classes(findings: list[ClassFinding]) -> Iterator[str]:
    missed = [f for f in sort_worst_first(findings) if (f.recall or 0) < RELIABLE_RECALL]
    if not missed:
        return
    worst = missed[:_WORST_CLASS_COUNT]
    items = [
        f"{f.name} ({format_percent(f.recall)}, {f.hit_count:,} of {f.support:,})" for f in worst
    ]
    text = f"It does worst on {format_list(items)}."
    if tie_count := sum(f.recall == worst[-1].recall for f in missed[_WORST_CLASS_COUNT:]):
        tied = format_count(tie_count, "more class is", "more classes are")
        text += f" {tied} also at {format_percent(worst[-1].recall)}."
    yield text


def _describe_unsure_classes(findings: list[ClassFinding]) -> Iterator[str]:
    if unsure := [finding for finding in sort_worst_first(findings) if finding.status == "unsure"]:
        is_grouped = any(finding.groups < finding.support for finding in unsure)
        unit = "independent images" if is_grouped else "scored images"
        yield (
            f"{format_count(len(unsure), 'class has', 'classes have')} too few {unit} to judge: "
            f"{format_list([finding.name for finding in unsure])}."
        )


def _describe_calibration(evaluation: Evaluation) -> str:
    scored, ece = evaluation.scored, evaluation.ece
    group_count = _count_scored_groups(evaluation)
    if ece <= _MAX_CALIBRATED_ECE and group_count >= _MIN_CALIBRATION_GROUPS:
        return "Over these images as a whole, its probabilities match how often it is right."
    deviation = f"probabilities are off by {100 * ece:.0f} in 100 on average"
    if ece <= max(_MAX_CALIBRATED_ECE, _compute_chance_ece(evaluation)):
        if group_count >= _MIN_CALIBRATION_GROUPS:
            return f"Its {deviation}, which chance could explain in a sample of this size."
        unit = "independent images" if group_count < evaluation.images else "images"
        return f"There are too few {unit} to tell whether its probabilities can be believed."
    overconfidence = float(scored.confidence.mean()) - evaluation.accuracy
    if abs(overconfidence) < ece / 2:
        direction = "too sure of some images and not sure enough of others"
    else:
        direction = (
            "too sure of itself" if overconfidence > 0 else "more often right than it claims"
        )
    text = f"It is {direction}: its {deviation}."
    shares = scored.images.counts / evaluation.images
    if np.abs(shares - list(evaluation.prior.values())).sum() / 2 > _MAX_PRIOR_DISTANCE:
        text += " They assume another mix of classes than these images have; --prior sets the mix."
    return text


def _compute_chance_ece(evaluation: Evaluation) -> float:
    """The ECE that sampling alone rarely exceeds: its mean plus two standard deviations."""
    scored, group_count = evaluation.scored, _count_scored_groups(evaluation)
    sizes, confidence, _ = compute_reliability_bins(
        scored.confidence, scored.predicted == scored.images.labels
    )
    # Each bin of a calibrated model contributes a half-normal term with this squared scale.
    variances = (sizes / evaluation.images * confidence * (1 - confidence)).clip(0) / group_count
    bound = np.sqrt(2 / np.pi * variances).sum() + 2 * np.sqrt((1 - 2 / np.pi) * variances.sum())
    return max(float(bound), 2 / group_count)  # the normal approximation fails for a few mistakes
