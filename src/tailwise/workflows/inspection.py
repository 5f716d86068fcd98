"""`tailwise.inspect`."""

from dataclasses import dataclass
from typing import Any

from tailwise.common.progress import SILENT, Progress
from tailwise.config.train_config import DataOptions
from tailwise.data.audit import audit_splits, unreadable_by_class
from tailwise.data.dataset import ImageSet, Problem
from tailwise.data.resize import ResizeConfig
from tailwise.workflows.data_loading import apply_imbalance, decode_splits, list_splits

# The audit reads only signatures, so the resize is the cheapest one.
_CENTER_PIXEL = ResizeConfig(1, crop=0.01)


@dataclass(frozen=True)
class Inspection:
    classes: tuple[str, ...]
    splits: dict[str, dict[str, int]]  # readable images, by split and class
    unreadable: dict[str, dict[str, int]]
    group_column: str | None
    problems: list[Problem]

    @property
    def imbalance(self) -> float:
        """The ratio of the largest class to the smallest non-empty one, in the first split."""
        counts = [count for count in next(iter(self.splits.values())).values() if count] or [1]
        return max(counts) / min(counts)

    def to_dict(self) -> dict[str, Any]:
        problems = [problem.to_dict() for problem in self.problems]
        return {**vars(self), "imbalance": self.imbalance, "problems": problems}


def inspect(data: Any, *, progress: Progress = SILENT, **options: Any) -> Inspection:
    """Decode every image, and report classes, counts and problems.

    Args:
        data: Any DATA that `tailwise.train` takes.
        progress: Receives notes and progress.
        **options: Fields of `DataOptions`, such as ``root``, ``label_column`` and ``imbalance``.
    """
    config = DataOptions(**options)
    dataset = apply_imbalance(list_splits(data, config, progress), config.imbalance)
    splits, problems = decode_splits(dataset, _CENTER_PIXEL, (), progress)
    classes = next(iter(dataset.splits.values())).classes
    unreadable = {
        name: counts
        for name, decoded in splits.items()
        if (counts := unreadable_by_class(dataset.splits[name], decoded.images))
    }
    return Inspection(
        classes,
        {name: _count_by_class(decoded.images, classes) for name, decoded in splits.items()},
        unreadable,
        dataset.group_column,
        problems + audit_splits(splits),
    )


def _count_by_class(images: ImageSet, classes: tuple[str, ...]) -> dict[str, int]:
    """Under the spelling in ``classes``, followed by any class that they lack."""
    counts = dict.fromkeys(classes, 0)
    labels = images.match_classes(classes)
    for name, label, count in zip(images.classes, labels, images.counts.tolist(), strict=True):
        if count:
            key = classes[label] if label >= 0 else name
            counts[key] = counts.get(key, 0) + count
    return counts
