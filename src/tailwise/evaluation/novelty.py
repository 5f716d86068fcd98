"""How unlike the training images an image is, and the threshold above which it is unknown.

The scoring functions take the array library as ``xp``, so that the predictor (NumPy) and the
exported graph (PyTorch) run the same code. `novelty_fitting` estimates the parameters.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from types import ModuleType
from typing import Any, SupportsFloat

import numpy as np

from tailwise.common.errors import ConfigError
from tailwise.evaluation.conformal import split_into_terciles
from tailwise.evaluation.quantiles import WeightedSample

type Array = Any  # a float32 array of ``xp``

DEFAULT_UNKNOWN_RATE = 0.02
# Rare classes look novel. The threshold holds their rate to this multiple of the requested one.
_RARE_RATE_FACTOR = 2.5
_GRID_SIDE = 48  # pixel statistics sample about this many rows and columns
_CONTRAST_FLOOR = 0.5 / 255
_EPSILON = 1e-6


def compute_pixel_statistics(
    pixels: Array, scale: SupportsFloat = 1.0, xp: ModuleType = np
) -> Array:
    """``(N, 12)`` statistics of ``pixels`` ``(N, 3, S, S)``, which ``scale`` maps to 0..1.

    For brightness and two opponent colours: the mean, and the logarithms of the contrast over the
    whole image, between adjacent pixels, and across an eighth of the side.
    """
    side = pixels.shape[-1]
    stride = max(1, side // _GRID_SIDE)

    converted: dict[tuple[int, int], Array] = {}  # by offset within a stride

    def sample_grid(top: int, left: int, margin: int) -> Array:
        (row, y), (column, x) = divmod(top, stride), divmod(left, stride)
        if (y, x) not in converted:
            red, green, blue = (pixels[:, c, y::stride, x::stride] * scale for c in range(3))
            channels = [(red + green + blue) / 3, red - green, (red + green) / 2 - blue]
            converted[y, x] = xp.stack(channels, axis=1)
        count = len(range(0, side - margin, stride))
        return converted[y, x][:, :, row : row + count, column : column + count]

    grid = sample_grid(0, 0, 0)
    means = grid.mean(axis=(2, 3))
    contrasts = [abs(grid - means[:, :, None, None]).mean(axis=(2, 3))]
    for step in (1, max(1, side // 8)):
        grid = sample_grid(0, 0, step)
        differences = abs(sample_grid(step, 0, step) - grid) + abs(
            sample_grid(0, step, step) - grid
        )
        contrasts.append(differences.mean(axis=(2, 3)) / 2)
    return xp.concatenate([means, *(xp.log(c + _CONTRAST_FLOOR) for c in contrasts)], axis=1)


def normalize_rows(features: Array) -> Array:
    return features / ((features * features).sum(axis=1, keepdims=True) + _EPSILON**2) ** 0.5


@dataclass(frozen=True, kw_only=True)
class NoveltyScorer:
    """Gaussian models of the features and of the pixel statistics.

    The classes share one covariance, which has rank ``K`` plus a multiple of the identity.
    """

    center: Array  # (D,), of the L2-normalised features
    principal_axes: Array  # (D, K), orthonormal
    axis_shrinkage: Array  # (K,), the share of each component that whitening removes
    class_means: Array  # (C, D), whitened
    class_axes: Array  # (D, J), an orthonormal basis of the differences between those
    pixel_center: Array  # (12,)
    pixel_whitening: Array  # (12, 12)
    weights: Array  # (4, M); with `offsets`, maps the four measures to M standardised scores
    offsets: Array  # (M,)

    def whiten_normalized(self, features: Array) -> Array:
        """Map normalised ``features`` ``(N, D)`` so that distances are Mahalanobis, up to scale."""
        centered = features - self.center
        removed = centered @ self.principal_axes * self.axis_shrinkage
        return centered - removed @ self.principal_axes.T

    def compute_measures(self, features: Array, statistics: Array, xp: ModuleType = np) -> Array:
        """``(N, 4)``, from ``features`` ``(N, D)`` and `compute_pixel_statistics` ``(N, 12)``.

        They are the squared distance to the nearest class divided by its mean over the classes,
        that ratio within `class_axes`, the log distance, and the statistics' log distance.
        """
        points = self.whiten_normalized(normalize_rows(features))
        means, axes = self.class_means, self.class_axes
        distances = _compute_squared_distances(points, means)
        ratios = [
            xp.amin(values, axis=1) / values.mean(axis=1)
            for values in (distances, _compute_squared_distances(points @ axes, means @ axes))
        ]
        deviations = (statistics - self.pixel_center) @ self.pixel_whitening
        pixel_distances = (deviations * deviations).sum(axis=1) + 1
        logarithms = [xp.log(xp.amin(distances, axis=1)), xp.log(pixel_distances)]
        return xp.stack([*ratios, *logarithms], axis=1)

    def compute_novelty(self, features: Array, statistics: Array, xp: ModuleType = np) -> Array:
        """``(N,)``, near 0 for a typical known image. See `compute_measures`."""
        return self.combine_measures(self.compute_measures(features, statistics, xp), xp)

    def combine_measures(self, measures: Array, xp: ModuleType = np) -> Array:
        return xp.amax(measures @ self.weights + self.offsets, axis=1)


@dataclass(frozen=True)
class NoveltyDetector:
    """A scorer, with the novelty, class and group, each ``(N,)``, of held-out known images."""

    scorer: NoveltyScorer
    scores: np.ndarray
    labels: np.ndarray
    group_ids: np.ndarray

    def compute_threshold(self, unknown_rate: float, counts: np.ndarray) -> float:
        """The novelty above which an image is unknown.

        Args:
            unknown_rate: The share of known images to flag. Fewer are flagged if the rarest third
                of the classes would otherwise bear more than 2.5 times that rate.
            counts: Training images in each class, ``(C,)``.
        """
        if not 0 <= unknown_rate < 1:
            raise ConfigError(
                "--unknown-rate (unknown_rate= in Python) must be at least 0 and below 1, like "
                f"0.02, not {unknown_rate}."
            )
        if unknown_rate == 0:
            return float(np.finfo(np.float32).max)
        sample = WeightedSample.from_labels(self.labels, self.group_ids, counts)
        threshold = sample.compute_threshold(self.scores, unknown_rate)
        is_rare = np.isin(self.labels, split_into_terciles(counts)[-1])
        if not is_rare.any():
            return threshold
        rare_scores, rare_rate = self.scores[is_rare], _RARE_RATE_FACTOR * unknown_rate
        return max(threshold, sample.take(is_rare).compute_threshold(rare_scores, rare_rate))

    def to_arrays(self) -> dict[str, np.ndarray]:
        held_out = {"scores": self.scores, "labels": self.labels, "group_ids": self.group_ids}
        return {**vars(self.scorer), **held_out}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> NoveltyDetector:
        scorer = NoveltyScorer(**{item.name: arrays[item.name] for item in fields(NoveltyScorer)})
        return cls(scorer, arrays["scores"], arrays["labels"], arrays["group_ids"])


def _compute_squared_distances(points: Array, means: Array) -> Array:
    norms = (points * points).sum(axis=1, keepdims=True) + (means * means).sum(axis=1)
    return (norms - 2 * points @ means.T).clip(min=0) + _EPSILON
