"""Removes the head bias and the over- or underconfidence that training leaves."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tailwise.evaluation.softmax import log_softmax

# The prior on log(temperature) and tau has the weight of this many images.
_PRIOR_PSEUDO_COUNT = 1.0
_PARAMETER_BOUND = 20.0  # keeps a line search from overflowing float32


@dataclass(frozen=True)
class Calibration:
    """Probabilities are ``softmax(logits / temperature - tau * log(prior))``."""

    temperature: float = 1.0
    tau: float = 0.0

    def apply(self, logits: ArrayLike, log_prior: ArrayLike) -> np.ndarray:
        """Map raw logits ``(N, C)`` to calibrated ones, given the training prior's log ``(C,)``."""
        return np.asarray(logits) / self.temperature - self.tau * np.asarray(log_prior)


def compute_log_prior(counts: ArrayLike) -> np.ndarray:
    """The float32 logarithm of each class's share of the positive ``counts``, ``(C,)``."""
    counts = np.asarray(counts)
    return np.log(counts / counts.sum()).astype(np.float32)


def compute_balancing_weights(labels: np.ndarray) -> np.ndarray:
    """Weights ``(N,)`` that sum to 1, with the same total for each class that occurs."""
    weights = 1 / np.bincount(labels)[labels]
    return weights / weights.sum()


def balanced_log_loss(logits: ArrayLike, labels: ArrayLike) -> float:
    """Cross-entropy of ``logits`` ``(N, C)`` and ``labels`` ``(N,)``, averaged over classes."""
    labels = np.asarray(labels)
    log_probabilities = log_softmax(np.asarray(logits), axis=1)[np.arange(len(labels)), labels]
    return float(-log_probabilities @ compute_balancing_weights(labels))


def fit_calibration(logits: ArrayLike, labels: ArrayLike, log_prior: ArrayLike) -> Calibration:
    """Minimise the class-balanced log loss of held-out predictions.

    A weak penalty towards the identity keeps a few perfect predictions from driving the
    temperature to zero. So the fit never has a higher loss than the uncalibrated logits.

    Args:
        logits: Raw logits ``(N, C)``.
        labels: True classes ``(N,)``.
        log_prior: The logarithm of the training prior, ``(C,)``.
    """
    from scipy.optimize import minimize  # slow to import, and prediction does not need it

    # A class without held-out images would fit best with a probability of zero.
    present_classes, targets = np.unique(np.asarray(labels), return_inverse=True)
    raw_logits = np.asarray(logits)[:, present_classes]
    class_log_prior = np.asarray(log_prior)[present_classes]
    weights, rows = compute_balancing_weights(targets), np.arange(len(targets))
    penalty = _PRIOR_PSEUDO_COUNT * np.square(weights).sum()

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scaled_logits = raw_logits * float(np.exp(parameters[0]))
        adjusted_logits = scaled_logits - float(parameters[1]) * class_log_prior
        log_probabilities = log_softmax(adjusted_logits, axis=1)
        loss = -log_probabilities[rows, targets] @ weights
        residuals = np.exp(log_probabilities)
        residuals[rows, targets] -= 1
        derivatives = [np.vecdot(residuals, scaled_logits), -residuals @ class_log_prior]
        return (
            loss + penalty * parameters @ parameters,
            np.array(derivatives) @ weights + 2 * penalty * parameters,
        )

    log_scale, tau = minimize(
        compute_loss_and_gradient,
        np.zeros(2),
        jac=True,
        method="L-BFGS-B",
        bounds=[(-_PARAMETER_BOUND, _PARAMETER_BOUND)] * 2,
        options={"maxiter": 30, "ftol": 1e-7},
    ).x
    return Calibration(temperature=float(np.exp(-log_scale)), tau=float(tau))
