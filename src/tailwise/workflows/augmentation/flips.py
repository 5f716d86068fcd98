"""A nearest-neighbour test for pairs of classes that are each other's mirror images."""

import numpy as np

from tailwise.workflows.augmentation.sampling import ClassSample
from tailwise.workflows.augmentation.separation import compute_class_means, find_nearest_pairs

_CANDIDATES_PER_CLASS = 3
_VOTE_FRACTION = 0.6
_COPY_DISTANCE = 0.15  # between unit-norm thumbnails: a correlation of 0.99


def find_mirrored_classes(sample: ClassSample) -> np.ndarray:
    """A mask ``(C,)`` of the classes that a horizontal flip maps onto another class.

    An image votes for another class if its flip is much closer to that class than the image
    itself is, and than the flip is to its own class. Neither comparison uses a distance between
    unflipped images of one class, so near-duplicates cannot cause a vote, and a flipped copy
    within the class prevents one. The test needs no variance, so two images a class suffice.
    """
    boundaries = np.bincount(sample.labels).cumsum()[:-1]
    distinct_counts = [
        _count_distinct(members) for members in np.split(sample.thumbnails[:, 0], boundaries)
    ]
    is_mirrored = np.zeros(len(sample.class_indices), dtype=bool)
    for view in sample.thumbnails.swapaxes(0, 1):
        vectors, flipped = view.reshape(len(view), -1), view[..., ::-1].reshape(len(view), -1)
        pairs = find_nearest_pairs(
            compute_class_means(flipped, sample.labels),
            compute_class_means(vectors, sample.labels),
            _CANDIDATES_PER_CLASS,
        )
        by_class = np.split(view, boundaries)
        for first, second in pairs:
            ratios = np.r_[
                _compute_distance_ratios(by_class[first], by_class[second]),
                _compute_distance_ratios(by_class[second], by_class[first]),
            ]
            # The fewer the images, the lower the ratio that chance produces.
            threshold = 0.9 * (1 - (distinct_counts[first] + distinct_counts[second]) ** -0.5)
            if (ratios < threshold).mean() >= _VOTE_FRACTION:
                is_mirrored[[first, second]] = True
    return is_mirrored


def _compute_distance_ratios(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    """For each thumbnail in ``own``, a ratio that is small if its flip belongs to ``other``."""

    def compute_class_distances(queries: np.ndarray, members: np.ndarray) -> np.ndarray:
        # Unlike the nearest member, this rank ignores a few mislabelled images.
        return np.sort(_compute_distances(queries, members))[:, (len(members) - 1) // 3]

    flipped = own[..., ::-1]
    reference = np.minimum(
        compute_class_distances(own, other), compute_class_distances(flipped, own)
    )
    return np.divide(
        compute_class_distances(flipped, other),
        reference,
        out=np.ones_like(reference),
        where=reference > _COPY_DISTANCE,
    )


def _count_distinct(thumbnails: np.ndarray) -> int:
    is_copy = np.tril(_compute_distances(thumbnails, thumbnails) < _COPY_DISTANCE, k=-1).any(axis=1)
    return int((~is_copy).sum())


def _compute_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    first, second = (x.reshape(len(x), -1).astype(np.float64) for x in (first, second))
    norms = np.vecdot(first, first)[:, None] + np.vecdot(second, second)
    return np.sqrt(np.maximum(norms - 2 * first @ second.T, 0))
