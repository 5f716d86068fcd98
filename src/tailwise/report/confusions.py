"""Which classes are taken for which: the largest confusions and the confusion matrix."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tailwise.evaluation.intervals import compute_rate_intervals
from tailwise.evaluation.scoring import ScoredImages

_LISTED_PAIR_COUNT = 6
_MAX_FULL_MATRIX_CLASSES = 150
_PARTIAL_MATRIX_CLASSES = 40


@dataclass(frozen=True)
class ConfusedPair:
    label: str
    predicted: str
    count: int
    support: int  # of the class ``label``


@dataclass(frozen=True)
class ConfusionMatrix:
    """True classes as rows. A partial matrix has a last column for all the other classes."""

    names: list[str]
    rows: list[list[int]]
    is_partial: bool


@dataclass(frozen=True)
class Confusions:
    """Sparse counts of label and prediction, so memory does not grow with the classes squared."""

    scored: ScoredImages

    @cached_property
    def _mistakes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The true class, predicted class and count of each confused pair, largest first."""
        labels, predicted = self.scored.images.labels, self.scored.predicted
        class_count = len(self.scored.images.classes)
        keys = (labels.astype(np.int64) * class_count + predicted)[labels != predicted]
        keys, counts = np.unique(keys, return_counts=True)
        order = np.argsort(-counts, kind="stable")
        return keys[order] // class_count, keys[order] % class_count, counts[order]

    def list_by_count(self) -> list[ConfusedPair]:
        return self._list_pairs(np.arange(len(self._mistakes[2])))

    def list_by_rate(self) -> list[ConfusedPair]:
        """By the lower bound of the share of the true class, so that 1 of 1 does not lead."""
        labels, _, counts = self._mistakes
        support = self.scored.images.counts[labels]
        lower_bounds, _ = compute_rate_intervals(counts / support, support)
        return self._list_pairs(np.argsort(-lower_bounds, kind="stable"))

    def _list_pairs(self, order: np.ndarray) -> list[ConfusedPair]:
        classes, support = self.scored.images.classes, self.scored.images.counts
        columns = (values[order[:_LISTED_PAIR_COUNT]].tolist() for values in self._mistakes)
        return [
            ConfusedPair(classes[label], classes[predicted], count, int(support[label]))
            for label, predicted, count in zip(*columns, strict=True)
        ]

    def build_matrix(self, training_counts: np.ndarray) -> ConfusionMatrix | None:
        """All classes by falling ``training_counts``, or if many, those of the largest confusions.

        None if there are many classes and no mistake.
        """
        images = self.scored.images
        shown = np.argsort(-training_counts, kind="stable")
        if is_partial := len(shown) > _MAX_FULL_MATRIX_CLASSES:
            confused = dict.fromkeys(np.column_stack(self._mistakes[:2]).ravel().tolist())
            if not confused:
                return None
            shown = np.array(list(confused)[:_PARTIAL_MATRIX_CLASSES])
        size = len(shown)
        matrix_indices = np.full(len(images.classes), size)
        matrix_indices[shown] = np.arange(size)
        matrix = np.zeros((size + 1, size + 1), np.int64)
        np.add.at(matrix, (matrix_indices[images.labels], matrix_indices[self.scored.predicted]), 1)
        return ConfusionMatrix(
            [images.classes[label] for label in shown],
            matrix[:size, : size + is_partial].tolist(),
            is_partial,
        )
