"""Ranks unlabelled images by how much labelling them would raise balanced accuracy.

The value of an image ``x`` is the sum over the classes ``c`` of::

    P(c | x) * sqrt(1 - p_c(x) + 1 / n_c) / n_c

``P`` is the posterior under the training prior, which the pool is assumed to share; ``p`` is the
model's probability under a uniform prior; ``n_c`` is the size of class ``c``. So a likely member of
a small class is worth most, and more if the model is unsure of it. The term ``1 / n_c`` limits how
sure a few examples can make a model. Selection is greedy: each selected image adds its posterior
to the divisors, and discounts the images that resemble it.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from tailwise.data.duplicates.neighbours import normalize_rows

_TOP_CLASS_COUNT = 5
_SIMILARITY_EXPONENT = 8  # only a close resemblance is a discount
_MAX_DISCOUNT = 0.75  # in some networks, all images of a class have nearly equal features
_MIN_SHORTLIST_SIZE = 20_000
_MIN_SPARE_COUNT = 200
_NEIGHBOR_COUNT = 10
_MIN_DISTANCE, _DISTANCE_EXPONENT = 0.05, 4
_MAX_SIMILARITY_COUNT = 2**23  # held at once
# Of an image's neighbours. Less would reject a small class, many of whose images look novel.
_MAX_UNKNOWN_SHARE = 0.5

# Takes eligible indices and a count, and returns the best indices and their scores.
type Ranker = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class PoolSummary:
    """What the ranking needs of ``N`` images: under 200 bytes each, whatever the model."""

    top_labels: np.ndarray  # (N, K), most probable first
    probabilities: np.ndarray  # (N, K), of `top_labels` under a uniform prior
    posteriors: np.ndarray  # (N, K), of `top_labels` under the training prior
    embeddings: np.ndarray  # int8 (N, E), from `embed_features`
    is_unknown: np.ndarray  # (N,)

    @classmethod
    def from_probabilities(
        cls,
        probabilities: np.ndarray,
        counts: np.ndarray,
        embeddings: np.ndarray,
        is_unknown: np.ndarray,
    ) -> Self:
        """``probabilities`` is ``(N, C)`` under a uniform prior, and ``counts`` is ``(C,)``."""
        top_count = min(_TOP_CLASS_COUNT, len(counts))
        top_labels = np.argpartition(-probabilities, top_count - 1, axis=1)[:, :top_count]
        order = np.argsort(-np.take_along_axis(probabilities, top_labels, axis=1), axis=1)
        top_labels = np.take_along_axis(top_labels, order, axis=1).astype(np.int32)
        top = np.take_along_axis(probabilities, top_labels, axis=1).astype(np.float32)
        posteriors = top * counts[top_labels] / (probabilities @ counts)[:, None]
        return cls(top_labels, top, posteriors.astype(np.float32), embeddings, is_unknown)

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))

    def __len__(self) -> int:
        return len(self.is_unknown)

    def get_directions(self, indices: np.ndarray) -> np.ndarray:
        """The embeddings at ``indices`` as float32 unit vectors."""
        return normalize_rows(self.embeddings[indices].astype(np.float32))

    def compute_unknown_shares(self, indices: np.ndarray) -> np.ndarray:
        """The weighted share of unknown images among the neighbours of each of ``indices``."""
        neighbor_count = min(_NEIGHBOR_COUNT, len(self) - 1)
        if not (len(indices) and neighbor_count and self.is_unknown.any()):
            return np.zeros(len(indices))
        queries = self.get_directions(indices)
        block_size = _MAX_SIMILARITY_COUNT // max(len(indices), self.embeddings.shape[1])
        similarities = np.full((len(indices), neighbor_count), -np.inf, np.float32)
        is_unknown = np.zeros(similarities.shape, bool)
        for start in range(0, len(self), block_size):
            block = np.arange(start, min(start + block_size, len(self)))
            products = queries @ self.get_directions(block).T
            products[indices[:, None] == block] = -np.inf
            flags = np.broadcast_to(self.is_unknown[block], products.shape)
            merged = np.hstack([similarities, products]), np.hstack([is_unknown, flags])
            nearest = np.argpartition(merged[0], -neighbor_count, axis=1)[:, -neighbor_count:]
            similarities, is_unknown = (np.take_along_axis(a, nearest, axis=1) for a in merged)
        # In a small class the few near neighbours must outweigh the rest, which may be junk.
        weights = (1 + _MIN_DISTANCE - similarities) ** -_DISTANCE_EXPONENT
        return np.average(is_unknown, axis=1, weights=weights)


def rank_pool(
    pool: PoolSummary, counts: np.ndarray, eligible: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the best ``count`` images of ``pool``, and their non-increasing scores.

    Args:
        pool: The unlabelled images.
        counts: Training images in each class, ``(C,)``.
        eligible: The indices to select from. If there are fewer than ``count``, all are returned.
        count: The number of images to select.
    """
    class_sizes = counts.astype(np.float32)
    labels = pool.top_labels[eligible]
    uncertainties = 1 - pool.probabilities[eligible] + 1 / class_sizes[labels]
    gains = pool.posteriors[eligible] * np.sqrt(uncertainties)
    initial_scores = np.vecdot(gains, 1 / class_sizes[labels])
    shortlist = np.argsort(-initial_scores, kind="stable")[: max(_MIN_SHORTLIST_SIZE, 4 * count)]
    indices, labels, gains = eligible[shortlist], labels[shortlist], gains[shortlist]
    directions = pool.get_directions(indices)
    discounts, is_selected = np.ones(len(indices), np.float32), np.zeros(len(indices), bool)
    selected, selected_scores = [], []
    for _ in range(min(count, len(indices))):
        scores = np.vecdot(gains, 1 / class_sizes[labels]) * discounts
        best = int(np.where(is_selected, -1, scores).argmax())
        selected.append(best)
        selected_scores.append(scores[best])
        is_selected[best] = True
        class_sizes[labels[best]] += pool.posteriors[indices[best]]
        similarities = (directions @ directions[best]).clip(0, 1)
        discounts = np.minimum(discounts, 1 - _MAX_DISCOUNT * similarities**_SIMILARITY_EXPONENT)
    return indices[selected], np.array(selected_scores)


def select_candidates(
    pool: PoolSummary,
    rank: Ranker,
    count: int,
    find_duplicates: Callable[[np.ndarray], np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The result of ``rank`` for ``count`` images, without foreign images and duplicates.

    An image is foreign if it is unknown, or if most of its neighbours in ``pool`` are.
    ``find_duplicates`` maps ranked indices to a mask of those to drop. Both checks are expensive,
    so only the leading images get them, until enough have passed.
    """
    is_eligible, checked_count = ~pool.is_unknown, count + max(count, _MIN_SPARE_COUNT)
    is_checked = np.zeros(len(pool), bool)
    while True:
        indices = rank(np.flatnonzero(is_eligible), checked_count)[0]
        new = indices[~is_checked[indices]]
        is_eligible[new] = pool.compute_unknown_shares(new) <= _MAX_UNKNOWN_SHARE
        is_checked[new] = True
        passed = indices[is_eligible[indices]]
        if find_duplicates and len(passed):
            is_eligible[passed] = ~find_duplicates(passed)
            passed = passed[is_eligible[passed]]
        if len(passed) >= count or len(indices) < checked_count:
            return rank(passed, count)
