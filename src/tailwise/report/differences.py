"""The wording of a `PairedComparison`, for the terminal and the report."""

from tailwise.evaluation.paired import Difference, PairedComparison
from tailwise.report.wording import format_count, format_list, format_percent

DIFFERENCE_HEADER = ("class", "images", "other recall", "recall", "difference", "95% interval")


def format_points(difference: float) -> str:
    """A difference of rates in percentage points.

    >>> format_points(0.0312), format_points(-0.0001)
    ('+3.1', '+0.0')
    """
    return f"{100 * difference:+z.1f}"


def _format_interval(entry: Difference) -> str:
    return " to ".join(map(format_points, entry.interval))


def list_difference_rows(comparison: PairedComparison, max_count: int) -> list[tuple[str, ...]]:
    """Rows under `DIFFERENCE_HEADER` for the ``max_count`` clearest changes, largest gain first."""
    clearest = sorted(
        comparison.per_class.items(),
        key=lambda item: (not item[1].is_significant, -abs(item[1].difference)),
    )[:max_count]
    return [
        (
            name,
            f"{entry.support:,}",
            format_percent(entry.against, 1),
            format_percent(entry.model, 1),
            format_points(entry.difference),
            _format_interval(entry),
        )
        for name, entry in sorted(clearest, key=lambda item: -item[1].difference)
    ]


def describe_comparison(comparison: PairedComparison) -> list[str]:
    """The result in sentences, which claim a difference only where its interval excludes zero."""
    overall = comparison.balanced_accuracy
    conclusion = "These images do not show which model is better."
    if overall.is_significant:
        conclusion = f"This model is {'better' if overall.difference > 0 else 'worse'}."
    sentences = [
        f"Against the other model, on {format_count(comparison.images, 'image')} new to both, "
        f"balanced accuracy goes from {format_percent(overall.against, 1)} to "
        f"{format_percent(overall.model, 1)}: {format_points(overall.difference)} points "
        f"(95% interval {_format_interval(overall)}). {conclusion}",
        f"It corrects {comparison.gained:,} of the other's mistakes, and makes "
        f"{format_count(comparison.lost, 'new one')}.",
    ]
    for sign, direction in ((1, "higher"), (-1, "lower")):
        changes = {
            name: abs(entry.difference)
            for name, entry in comparison.per_class.items()
            if entry.is_significant and sign * entry.difference > 0
        }
        if names := sorted(changes, key=changes.__getitem__, reverse=True):
            sentences.append(f"Recall is clearly {direction} for {format_list(names)}.")
    if comparison.missing_classes:
        sentences.append(
            f"The other model cannot predict {format_list(comparison.missing_classes)}, "
            "so those images count as its mistakes."
        )
    if comparison.seen_in_training is None:
        sentences.append(
            "One of the models has no index of its training images. If any are among these "
            "images, the comparison favours that model."
        )
    elif comparison.seen_in_training:
        sentences.append(
            f"The comparison leaves out {format_count(comparison.seen_in_training, 'image')} "
            "that either model saw in training."
        )
    return sentences
