"""Decides, for each operation of a preset's augmentation, which classes must skip it.

Augmentation confuses two classes if some feature separates them in the training images, and no
feature separates them nearly as well once all operations have added their variance. Both classes
then skip the operations that blur that feature: exempting one alone would leave the other's
augmented images among its own. Effect sizes are Cohen's d.
"""

from collections.abc import Mapping

import numpy as np

from tailwise.common.memo import ContentMemo
from tailwise.data.decoded_images import DecodedImages
from tailwise.workflows.augmentation.flips import find_mirrored_classes
from tailwise.workflows.augmentation.probes import FeatureProbe
from tailwise.workflows.augmentation.sampling import sample_classes
from tailwise.workflows.augmentation.separation import (
    ClassMoments,
    Separation,
    compute_separation,
    find_nearest_pairs,
    winsorize_classes,
)

_NEIGHBOR_COUNT = 8
_ALPHA = 0.01  # for one pair; it shrinks with the square root of the number of pairs
_MAX_THUMBNAIL_DISTANCE = 0.5  # squared, between class means of unit-norm thumbnails
_MAX_RETAINED_FRACTION = 0.6
_DISJOINT_EFFECT_SIZE = 4.5  # a threshold between two such normal distributions errs on 1%
_MAX_PROBED_CLASSES = 24
_MEMO = ContentMemo[dict[str, tuple[int, ...]]]()  # each run of an experiment asks again


def find_exempt_classes(
    decoded: DecodedImages, limits: Mapping[str, float]
) -> dict[str, tuple[int, ...]]:
    """Find the classes that each operation would confuse with another class.

    Args:
        decoded: The training split, at the network's input size.
        limits: The largest magnitude of each continuous operation of `Distort`.

    Returns:
        Class indices for "flip", "cutmix" and the keys of ``limits``. Operations that confuse no
        class are omitted.
    """
    if len(np.unique(decoded.images.labels)) < 2:
        return {}
    return _MEMO.get_or_compute(
        lambda: _compute_exemptions(decoded, limits),
        *(decoded.digests, decoded.images.labels, repr(dict(limits))),
    )


def _compute_exemptions(
    decoded: DecodedImages, limits: Mapping[str, float]
) -> dict[str, tuple[int, ...]]:
    sample = sample_classes(decoded)
    pixels, labels = sample.pixels[sample.is_original], sample.labels[sample.is_original]
    probe = FeatureProbe(pixels)
    moments = ClassMoments.from_features(
        winsorize_classes(probe.compute_features(pixels), labels), labels
    )
    is_odd = probe.find_odd_features(pixels[:: 1 + len(pixels) // 32])
    pooled = probe.compute_added_variances(pixels, limits)

    # Neighbours are the classes that are closest after augmentation.
    means = moments.means * ~is_odd / np.sqrt(moments.variances.mean(axis=0) + pooled.sum(axis=0))
    pairs = np.unique(np.sort(find_nearest_pairs(means, means, _NEIGHBOR_COUNT), axis=1), axis=0)
    alpha = _ALPHA / len(pairs) ** 0.5
    pairs = pairs[compute_separation(moments, pairs, alpha).is_significant]
    pairs = pairs[_has_similar_thumbnails(sample.thumbnails[sample.is_original], labels, pairs)]
    separation = compute_separation(moments, pairs, alpha)

    # The pooled variances rank the pairs. The classes most at risk get estimates of their own.
    added = np.repeat(pooled[None], len(moments.counts), axis=0)
    risk_order = _compute_augmented_effects(separation, added[pairs], is_odd).argsort(kind="stable")
    for label in list(dict.fromkeys(pairs[risk_order].ravel().tolist()))[:_MAX_PROBED_CLASSES]:
        added[label] = probe.compute_added_variances(pixels[labels == label], limits)

    masks = _find_confusing_operations(separation, added[pairs], is_odd)
    confused = {name: pairs[mask] for name, mask in zip(["flip", *limits], masks.T, strict=True)}
    confused["flip"] = np.append(confused["flip"], np.flatnonzero(find_mirrored_classes(sample)))
    if len(pairs):
        confused["cutmix"] = pairs[_is_localized(probe, pixels, labels, pairs, separation, alpha)]
    return {
        name: tuple(sample.class_indices[np.unique(classes)].tolist())
        for name, classes in confused.items()
        if len(classes)
    }


def _has_similar_thumbnails(
    thumbnails: np.ndarray, labels: np.ndarray, pairs: np.ndarray
) -> np.ndarray:
    """A mask ``(P,)`` of the pairs whose mean thumbnails are close, up to a flip and a shift.

    This excludes classes that differ in content which no single feature captures.
    """
    moments = ClassMoments.from_features(thumbnails.reshape(len(thumbnails), -1), labels)
    shape = (-1, *thumbnails.shape[1:])
    means = moments.means.reshape(shape)
    sampling_noise = (moments.variances / moments.counts[:, None]).reshape(shape).sum(axis=(2, 3))
    chunks = np.array_split(pairs, 1 + len(pairs) // 1024)
    distances = np.concatenate([_compute_aligned_distances(*means[chunk.T]) for chunk in chunks])
    unbiased = distances - sampling_noise[pairs].sum(axis=1)
    return unbiased.min(axis=1) < _MAX_THUMBNAIL_DISTANCE


def _compute_aligned_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Squared distances ``(P, 2)`` of thumbnails ``(P, 2, 16, 16)``, at their best alignment."""
    # The cross-correlation at cyclic offsets of up to two pixels, an eighth of the side.
    spectra = np.fft.rfft2(first) * np.fft.rfft2([second, second[..., ::-1]]).conj()
    correlations = np.roll(np.fft.irfft2(spectra), 2, axis=(3, 4))[..., :5, :5].max(axis=(0, 3, 4))
    return (first**2 + second**2).sum(axis=(2, 3)) - 2 * correlations


def _compute_augmented_effects(
    separation: Separation, added: np.ndarray, is_odd: np.ndarray
) -> np.ndarray:
    """Each pair's largest effect size ``(P,)``, given ``added`` variances ``(P, 2, O, F)``."""
    variances = separation.variances + added.mean(axis=1).sum(axis=1)
    return (separation.gaps * ~is_odd / np.sqrt(variances)).max(axis=1)


def _find_confusing_operations(
    separation: Separation, added: np.ndarray, is_odd: np.ndarray
) -> np.ndarray:
    """A mask ``(P, 1 + O)``: for each pair, whether the flip and each operation confuse it."""
    augmented = _compute_augmented_effects(separation, added, is_odd)
    rows, best = np.arange(len(added)), separation.lower_bounds.argmax(axis=1)
    is_confused = augmented < np.minimum(
        _MAX_RETAINED_FRACTION * separation.effect_sizes[rows, best], _DISJOINT_EFFECT_SIZE
    )
    # An operation is responsible if it adds a quarter to the best feature's variance, and its
    # range of 3.5 standard deviations spans half of the gap; others may span the rest.
    added_to_best = added.mean(axis=1)[rows, :, best]
    threshold = np.maximum(separation.variances / 4, (separation.gaps / 7) ** 2)
    is_responsible = added_to_best > threshold[rows, best, None]
    return is_confused[:, None] & np.column_stack([is_odd[best], is_responsible])


def _is_localized(
    probe: FeatureProbe,
    pixels: np.ndarray,
    labels: np.ndarray,
    pairs: np.ndarray,
    separation: Separation,
    alpha: float,
) -> np.ndarray:
    """A mask ``(P,)`` of the pairs that only one small region per image separates."""
    is_candidate = np.isin(labels, pairs)
    classes, candidate_labels = np.unique(labels[is_candidate], return_inverse=True)
    features = probe.compute_erased_features(pixels[is_candidate])
    moments = ClassMoments.from_features(
        winsorize_classes(features, candidate_labels), candidate_labels
    )
    erased = compute_separation(moments, np.searchsorted(classes, pairs), alpha)
    rows, best = np.arange(len(pairs)), separation.lower_bounds.argmax(axis=1)
    is_gap_closed = erased.gaps[rows, best] < separation.gaps[rows, best] / 4
    return is_gap_closed & ~erased.is_significant
