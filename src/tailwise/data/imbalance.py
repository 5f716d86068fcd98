"""The standard imbalanced subsets (Cao et al. 2019)."""

import math

import numpy as np

from tailwise.common.errors import ConfigError
from tailwise.data.dataset import ImageSet

DRAW_SEED = 0


def compute_imbalanced_counts(spec: str, largest_count: int, class_count: int) -> list[int]:
    """Class sizes for ``lt:R`` or ``step:R``, largest first. No class falls below one image.

    >>> compute_imbalanced_counts("lt:100", 500, 3), compute_imbalanced_counts("step:10", 500, 4)
    ([500, 50, 5], [500, 500, 50, 50])
    """
    shape, _, written_ratio = spec.lower().partition(":")
    try:
        ratio = float(written_ratio)
    except ValueError:
        ratio = math.nan
    if shape not in ("lt", "step") or not 1 <= ratio < math.inf:
        raise ConfigError(
            f"--imbalance is lt:R or step:R with a ratio R of at least 1, like lt:100, "
            f"not {spec!r}."
        )
    if shape == "lt":
        exponents = [rank / max(1, class_count - 1) for rank in range(class_count)]
    else:
        exponents = [rank >= class_count // 2 for rank in range(class_count)]
    return [max(1, int(largest_count * (1 / ratio) ** exponent)) for exponent in exponents]


def split_indices_by_class(labels: np.ndarray, class_count: int) -> list[np.ndarray]:
    """For each class, the indices of its images in ascending order."""
    ends = np.bincount(labels, minlength=class_count).cumsum()
    return np.split(np.argsort(labels, kind="stable"), ends[:-1])


def draw_imbalanced(images: ImageSet, spec: str) -> ImageSet:
    """The same subset on every call. Classes are ranked by size, and equal ones by index."""
    counts = images.counts
    target_counts = np.empty_like(counts)
    target_counts[np.argsort(-counts, kind="stable")] = compute_imbalanced_counts(
        spec, counts.max(), len(counts)
    )
    # The published subsets come from NumPy's legacy generator.
    generator = np.random.RandomState(DRAW_SEED)
    members = split_indices_by_class(images.labels, len(counts))
    selected = [
        generator.permutation(rows)[:count]
        for rows, count in zip(members, target_counts, strict=True)
    ]
    return images.take(np.concatenate(selected))
