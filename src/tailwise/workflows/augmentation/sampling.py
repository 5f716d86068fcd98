"""A sample of the training images that is independent of their order and free of copies."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tailwise.data.decoded_images import DecodedImages
from tailwise.workflows.augmentation.features import compute_thumbnails

_PIXEL_BUDGET = 3000 * 64**2
_MIN_PER_CLASS, _MAX_PER_CLASS = 6, 64
_PIXELS_PER_BATCH = 384 * 32**2
# Near-duplicates are closer than this fraction of their class's upper-quartile distance.
_DUPLICATE_DISTANCE_RATIO = 0.3


@dataclass(frozen=True)
class ClassSample:
    """Images sorted by class, then by digest."""

    pixels: np.ndarray  # uint8 (N, S, S, 3)
    labels: np.ndarray  # (N,), indices into `class_indices`
    class_indices: np.ndarray  # the data set's index of each class that has a readable image
    thumbnails: np.ndarray  # (N, 2, 16, 16), from `compute_thumbnails`
    is_original: np.ndarray  # (N,), False for a near-duplicate of an earlier image


def sample_classes(decoded: DecodedImages) -> ClassSample:
    """The images with the lowest pixel digests in each class, within a fixed pixel budget."""
    class_indices, labels = np.unique(decoded.images.labels, return_inverse=True)
    order = np.lexsort((decoded.digests, labels))
    digests, labels = decoded.digests[order], labels[order]
    is_distinct = np.r_[True, (digests[1:] != digests[:-1]) | (labels[1:] != labels[:-1])]
    order, labels = order[is_distinct], labels[is_distinct]
    image_budget = _PIXEL_BUDGET // max(64, decoded.resize_config.size) ** 2
    per_class = np.clip(image_budget // len(class_indices), _MIN_PER_CLASS, _MAX_PER_CLASS)
    is_sampled = np.arange(len(labels)) - np.searchsorted(labels, labels) < per_class
    labels, pixels = labels[is_sampled], next(decoded.batches([order[is_sampled]]))
    batches = iterate_batches(pixels)
    thumbnails = torch.cat([compute_thumbnails(batch) for batch in batches])
    by_class = thumbnails[:, 0].split(np.bincount(labels).tolist())
    is_original = np.concatenate([_find_originals(members) for members in by_class])
    return ClassSample(pixels, labels, class_indices, thumbnails.numpy(), is_original)


def _find_originals(thumbnails: Tensor) -> np.ndarray:
    """A mask of one class's images that are no re-exposed or flipped copy of an earlier one."""
    if len(thumbnails) < 3:
        return np.ones(len(thumbnails), dtype=bool)
    vectors, flipped = thumbnails.flatten(1), thumbnails.flip(-1).flatten(1)
    distances = torch.cdist(vectors, vectors).minimum(torch.cdist(flipped, vectors)).numpy()
    is_earlier = np.tri(len(vectors), k=-1, dtype=bool)
    threshold = _DUPLICATE_DISTANCE_RATIO * np.quantile(distances[is_earlier], 0.75)
    return ~(is_earlier & (distances < threshold)).any(axis=1)


def iterate_batches(pixels: np.ndarray) -> Iterator[Tensor]:
    """uint8 ``pixels`` ``(N, S, S, 3)`` as float batches ``(B, 3, S, S)`` that fit a CPU cache."""
    for batch in torch.from_numpy(pixels).split(max(1, _PIXELS_PER_BATCH // pixels.shape[1] ** 2)):
        yield batch.permute(0, 3, 1, 2).contiguous().float().div_(255)
