"""Fits a `NoveltyDetector` to the features and pixel statistics of known images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from sklearn.utils.extmath import randomized_svd

from tailwise.evaluation.novelty import NoveltyDetector, NoveltyScorer, normalize_rows

_MAX_RANK = 256
_MAX_COVARIANCE_ROWS = 4096
_SHRINKAGE = 0.1  # towards the mean variance
# However uniform the training images, a change of this size is one standard deviation at most:
# 3% of the range in a mean, and 15% in a contrast.
_PIXEL_TOLERANCES = np.repeat([0.03, 0.15], [3, 9])
# The ratios rank new classes best, but miss images that are far from every class. So each
# distance overrides them, only in its own upper tail: it reaches _TAIL_NOVELTY at the start of
# that tail, and has this slope for each standard deviation.
_TAIL_NOVELTY, _TAIL_SLOPE = 2.0, 3.0
_TAIL_DEVIATIONS, _TAIL_QUANTILE = 2.5, 0.995
_MIN_DEVIATIONS = np.array([1e-3, 1e-3, 0.1, 0.1])  # of the measures


@dataclass(frozen=True)
class KnownImages:
    """``features`` is ``(N, D)``, ``statistics`` ``(N, 12)``, and the others ``(N,)``."""

    features: np.ndarray
    statistics: np.ndarray
    labels: np.ndarray
    group_ids: np.ndarray

    def take(self, mask: np.ndarray) -> KnownImages:
        return KnownImages(*(array[mask] for array in vars(self).values()))


def fit_novelty_detector(
    reference: KnownImages,
    splits: Sequence[tuple[KnownImages, KnownImages]],
    *,
    is_memorized: bool = False,
) -> NoveltyDetector:
    """Fit the scorer to ``reference``, and calibrate it on ``splits``.

    Args:
        reference: Training images of every class, with the final network's features.
        splits: Pairs of training images and held-out images that share no group. The features of
            a pair are from one network.
        is_memorized: Whether that network was trained on the held-out images. Their features then
            lie much nearer to their classes than new images', so only pixel statistics count.
    """
    parts = [
        _fit_scorer(training).compute_measures(held_out.features, held_out.statistics)
        for training, held_out in splits
    ]
    measures = np.concatenate(parts)
    weights, offsets = _fit_combination(measures, is_memorized)
    scorer = replace(_fit_scorer(reference), weights=weights, offsets=offsets)
    group_ids = np.concatenate([held_out.group_ids for _, held_out in splits])
    return NoveltyDetector(
        scorer,
        scorer.combine_measures(measures),
        np.concatenate([held_out.labels for _, held_out in splits]),
        np.unique(group_ids, return_inverse=True)[1],
    )


def _fit_scorer(images: KnownImages) -> NoveltyScorer:
    """The result has no ``weights`` and ``offsets`` yet."""
    features = normalize_rows(images.features)
    _, labels, counts = np.unique(images.labels, return_inverse=True, return_counts=True)
    by_class = features[np.argsort(labels, kind="stable")]
    sums = np.add.reduceat(by_class, counts.cumsum() - counts)
    means = sums / counts[:, None].astype(np.float32)
    rows = slice(None, None, len(labels) // _MAX_COVARIANCE_ROWS + 1)
    residuals = features[rows] - means[labels[rows]]
    axes, energies = _compute_principal_axes(residuals, _MAX_RANK)
    total, dimension = float(np.square(residuals).sum()), features.shape[1]
    floor = _SHRINKAGE / (1 - _SHRINKAGE) * total / dimension + 1e-12
    remaining = max(0, total - energies.sum()) / max(1, dimension - len(energies))
    statistics_covariance = np.cov(images.statistics.T, bias=True) + np.diag(_PIXEL_TOLERANCES**2)
    pixel_whitening = np.linalg.inv(np.linalg.cholesky(statistics_covariance)).T
    unset = np.zeros(0, np.float32)
    scorer = NoveltyScorer(
        center=features.mean(axis=0),
        principal_axes=axes,
        axis_shrinkage=(1 - np.sqrt((remaining + floor) / (energies + floor))).clip(min=0),
        class_means=unset,
        class_axes=unset,
        pixel_center=images.statistics.mean(axis=0),
        pixel_whitening=pixel_whitening.astype(np.float32),
        weights=unset,
        offsets=unset,
    )
    # Whitening is affine in the normalised features, so it commutes with the mean.
    whitened = scorer.whiten_normalized(means)
    class_rank = min(_MAX_RANK, max(1, len(means) - 1))
    class_axes = _compute_principal_axes(whitened - whitened.mean(axis=0), class_rank)[0]
    return replace(scorer, class_means=whitened, class_axes=class_axes)


def _compute_principal_axes(rows: np.ndarray, max_rank: int) -> tuple[np.ndarray, np.ndarray]:
    """The leading axes ``(D, K)`` of ``rows`` ``(N, D)``, and their sums of squares ``(K,)``."""
    rank = min(max_rank, *rows.shape)
    _, singular_values, axes = randomized_svd(rows, rank, n_iter=2, random_state=0)
    return np.ascontiguousarray(axes.T), singular_values**2


def _fit_combination(measures: np.ndarray, is_memorized: bool) -> tuple[np.ndarray, np.ndarray]:
    """`NoveltyScorer.weights` and `offsets`, from held-out ``measures`` ``(N, 4)``."""
    deviations = np.maximum(measures.std(axis=0), _MIN_DEVIATIONS)
    typical = np.array([0, 0, 0, 1] if is_memorized else [1, 1, 0, 0]) / deviations
    overrides = [3] if is_memorized else [2, 3]
    typical /= max(1, (measures @ typical).std())
    tail_starts = np.maximum(
        measures.mean(axis=0) + _TAIL_DEVIATIONS * deviations,
        np.quantile(measures, _TAIL_QUANTILE, axis=0),
    )
    slopes = _TAIL_SLOPE / deviations
    weights = np.column_stack([typical, np.diag(slopes)[:, overrides]])
    offsets = [-(measures @ typical).mean(), *(_TAIL_NOVELTY - slopes * tail_starts)[overrides]]
    return weights.astype(np.float32), np.array(offsets, np.float32)
