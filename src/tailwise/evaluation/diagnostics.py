"""Beyond the scores: where to collect, which labels to check, and the papers' measures."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from tailwise.data.imbalance import split_indices_by_class
from tailwise.evaluation.metrics import compute_class_means
from tailwise.evaluation.scoring import ScoredImages

ADDED_IMAGES = 20
CONFIDENT_PROBABILITY = 0.8
MAX_SUSPECTED_LABELS = 100
_MIN_SUSPECT_ODDS = 20.0
_MIN_CONFIDENT_PRECISION = 0.8
_MIN_LABEL_RECALL = 0.6


@dataclass(frozen=True, kw_only=True)
class Diagnostics:
    """Measurements that need the training images. Arrays are ``(C,)`` unless noted."""

    held_out: ScoredImages | None = None
    feature_deviation: np.ndarray | None = None
    bound_terms: np.ndarray | None = None
    # Of a DRA run: mean distance moved, mean rise in loss, and a few images' trajectories.
    movement: np.ndarray | None = None
    loss_rise: np.ndarray | None = None
    paths: np.ndarray | None = None  # (images, points, 3, H, W) in 0..1


def compute_collection_priorities(
    counts: np.ndarray, hits: np.ndarray, support: np.ndarray
) -> np.ndarray:
    """Higher for the classes that `ADDED_IMAGES` more training images should help more.

    The ``(C,)`` result ranks the classes and is no forecast: it assumes that error falls with the
    square root of a class's size, which need not hold. Two pseudo-counts shrink each recall
    towards the mean, so that one miss in one image does not decide the ranking.

    Args:
        counts: ``(C,)`` independent training samples.
        hits: ``(C,)`` scored samples that were classified correctly.
        support: ``(C,)`` scored samples.
    """
    mean_recall = (hits[support > 0] / support[support > 0]).mean()
    error = 1 - (hits + 2 * mean_recall) / (support + 2)
    return error * (1 - np.sqrt(counts / (counts + ADDED_IMAGES)))


def find_mistakes(scored: ScoredImages, min_probability: float = 0.0) -> np.ndarray:
    """Indices of wrong predictions of at least ``min_probability``, most confident first."""
    is_wrong = scored.predicted != scored.images.labels
    indices = np.flatnonzero(is_wrong & (scored.confidence >= min_probability))
    return indices[np.lexsort((scored.label_probability[indices], -scored.confidence[indices]))]


def find_suspected_labels(scored: ScoredImages) -> np.ndarray:
    """Indices of held-out images whose label is in doubt, most confident first.

    A confident mistake is evidence against a label only if the model knows both classes: it finds
    most images of the labelled class, and its confident predictions of the other class mostly
    agree with the labels.
    """
    labels, class_count = scored.images.labels, len(scored.images.classes)
    is_correct = scored.predicted == labels
    is_confident = scored.confidence >= CONFIDENT_PROBABILITY
    recalls = compute_class_means(is_correct, labels, class_count)
    confident_precisions = compute_class_means(
        is_correct[is_confident], scored.predicted[is_confident], class_count
    )
    indices = find_mistakes(scored, CONFIDENT_PROBABILITY)
    return indices[
        (scored.confidence[indices] >= _MIN_SUSPECT_ODDS * scored.label_probability[indices])
        & (recalls[labels[indices]] >= _MIN_LABEL_RECALL)
        & (confident_precisions[scored.predicted[indices]] >= _MIN_CONFIDENT_PRECISION)
    ]


def list_suspected_labels(scored: ScoredImages) -> list[dict[str, str | float]]:
    """The first `MAX_SUSPECTED_LABELS` of `find_suspected_labels`, as rows of ``metrics.json``."""
    images = scored.images
    return [
        {
            "path": images.name(index),
            "label": images.classes[images.labels[index]],
            "predicted": images.classes[scored.predicted[index]],
            "probability": float(scored.confidence[index]),
        }
        for index in find_suspected_labels(scored)[:MAX_SUSPECTED_LABELS]
    ]


def compute_feature_deviation(
    features: ArrayLike, labels: ArrayLike, test_means: ArrayLike, draw_count: int = 20
) -> np.ndarray:
    """The distance from the mean of K training features to the class's test mean (Ye et al. 2020).

    K is the size of the smallest class, so that sampling noise is the same for all.

    Args:
        features: ``(N, D)`` features of training images.
        labels: ``(N,)`` their classes.
        test_means: ``(C, D)`` mean features of the scored images.
        draw_count: The number of random subsets that the ``(C,)`` result averages.
    """
    features, test_means = np.asarray(features), np.asarray(test_means)
    class_indices = split_indices_by_class(np.asarray(labels), len(test_means))
    subset_size = min(map(len, class_indices))
    generator = np.random.default_rng(0)
    distances = []
    for indices, test_mean in zip(class_indices, test_means, strict=True):
        subsets = generator.permuted(np.tile(indices, (draw_count, 1)), axis=1)[:, :subset_size]
        distances.append(np.linalg.norm(features[subsets].mean(axis=1) - test_mean, axis=1).mean())
    return np.array(distances, dtype=np.float64)


def compute_bound_terms(
    label_logits: ArrayLike,
    labels: ArrayLike,
    counts: ArrayLike,
    class_weights: ArrayLike,
    scale: ArrayLike,
    shift: ArrayLike,
) -> np.ndarray:
    """Each class's term μ_y·√π_y in DDC's bound for the VS loss, as ``(C,)``.

    Args:
        label_logits: ``(N,)`` each training image's logit of its own class.
        labels: ``(N,)`` their classes. A class without images takes the minimum logit 0.
        counts: ``(C,)`` training images.
        class_weights: ``(C,)`` the loss's α.
        scale: ``(C,)`` its β.
        shift: ``(C,)`` its Δ.
    """
    counts, class_weights, scale, shift = map(np.asarray, (counts, class_weights, scale, shift))
    min_logits = np.full(len(counts), np.inf)
    np.minimum.at(min_logits, np.asarray(labels), np.asarray(label_logits))
    min_logits[np.isinf(min_logits)] = 0
    scale_norm = np.hypot(scale, scale.sum() - scale)
    mu = class_weights * scale_norm * (1 - softmax(scale * min_logits + shift))
    return mu * np.sqrt(counts / counts.sum())
