"""Estimates the class prior of unlabelled images from their predicted probabilities."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.special import entr, softmax

type Probabilities = np.ndarray | sparse.csr_array

# A pseudo-count of the default prior regularises the estimate. It halves at this image count.
_PSEUDO_COUNT, _HALVING_IMAGE_COUNT = 50, 100
# The log likelihood that EM gains from the model's errors alone, as a fraction of the
# predictions' entropy. Set on tuning data, where it peaks when rare classes dominate.
_SPURIOUS_GAIN = 0.05
# The maximum-likelihood tilt is too small by about this times the squared expected error rate.
_TILT_BIAS = 0.6
# The head bias that calibration leaves looks like a tilt of up to this. Set on tuning data.
_SPURIOUS_TILT = 0.1


def keep_top_classes(probabilities: np.ndarray, class_count: int = 10) -> sparse.csr_array:
    """A sparse copy of ``(N, C)`` probabilities with each row's ``class_count`` largest."""
    count = min(class_count, probabilities.shape[1])
    columns = np.argpartition(probabilities, -count, axis=1)[:, -count:]
    values = np.take_along_axis(probabilities, columns, axis=1)
    row_starts = np.arange(len(probabilities) + 1) * count
    return sparse.csr_array((values.ravel(), columns.ravel(), row_starts), probabilities.shape)


def stack_probabilities(batches: Sequence[Probabilities]) -> Probabilities:
    """Concatenate batches that are all dense or all sparse."""
    return sparse.vstack(batches) if sparse.issparse(batches[0]) else np.concatenate(batches)


def estimate_prior(
    probabilities: Probabilities, default_prior: np.ndarray, log_training_prior: np.ndarray
) -> np.ndarray:
    """The class prior ``(C,)`` of the images behind calibrated ``probabilities``.

    Plain label-shift EM takes every class that the model slightly over-predicts for a common
    one, which costs accuracy where classes are many and the model is uncertain. So the estimate
    starts from the maximum-likelihood tilt of the default towards the training prior or away
    from it. Model errors only shrink that one number, so it is scaled up to compensate. The
    estimate then moves towards EM's as far as that explains the images better than noise and
    those errors would.

    Args:
        probabilities: ``(N, C)``, under ``default_prior``.
        default_prior: ``(C,)``.
        log_training_prior: ``(C,)``.
    """
    image_count, class_count = probabilities.shape
    pseudo_count = _PSEUDO_COUNT / (1 + image_count / _HALVING_IMAGE_COUNT)

    def compute_mean_log_likelihood(priors: np.ndarray) -> np.ndarray:
        ratios = (priors / default_prior).T.astype(probabilities.dtype)
        return np.log(probabilities @ ratios).mean(axis=0, dtype=np.float64)

    def tilt_prior(slopes: np.ndarray) -> np.ndarray:
        logits = np.log(default_prior) + np.multiply.outer(slopes, log_training_prior)
        return softmax(logits, axis=-1).clip(min=1e-12)

    slopes = np.linspace(-2.5, 2.5, 101)
    candidates = tilt_prior(slopes)
    best = np.argmax(
        image_count * compute_mean_log_likelihood(candidates)
        + pseudo_count * np.log(candidates) @ default_prior
    )
    em_prior = _run_em(
        probabilities, default_prior, (pseudo_count + class_count) * candidates[best]
    )
    (gain,) = np.diff(compute_mean_log_likelihood(np.stack([candidates[best], em_prior])))
    values = probabilities if isinstance(probabilities, np.ndarray) else probabilities.data
    entropy = entr(values).sum(dtype=np.float64) / image_count
    spurious_gain = _SPURIOUS_GAIN * entropy + (class_count - 1) / (2 * image_count)
    error_rate = 1 - np.square(values).sum(dtype=np.float64) / image_count
    slope = slopes[best] * _compute_shrinkage(abs(slopes[best]), _SPURIOUS_TILT)
    tilted_prior = tilt_prior(slope * (1 + _TILT_BIAS * error_rate**2))
    em_weight = _compute_shrinkage(gain, spurious_gain)
    return softmax((1 - em_weight) * np.log(tilted_prior) + em_weight * np.log(em_prior))


def _compute_shrinkage(effect: float, noise_level: float) -> float:
    """0 for an ``effect`` up to ``noise_level``, and nearly 1 far above it."""
    return 1 - (noise_level / max(effect, noise_level)) ** 2


def _run_em(
    probabilities: Probabilities, default_prior: np.ndarray, pseudo_counts: np.ndarray
) -> np.ndarray:
    """Saerens et al. 2002, with ``pseudo_counts`` ``(C,)`` added in every iteration."""
    estimate = pseudo_counts / pseudo_counts.sum()
    for _ in range(100):
        ratios = (estimate / default_prior).astype(probabilities.dtype)
        counts = ratios * (probabilities.T @ (1 / (probabilities @ ratios))) + pseudo_counts
        previous, estimate = estimate, counts / counts.sum()
        if np.abs(estimate - previous).max() < 1e-6:
            break
    return estimate
