"""A closed-form classifier on frozen features, with exact leave-one-group-out predictions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import log_softmax

from tailwise.evaluation.calibration import (
    compute_balancing_weights,
    compute_log_prior,
    fit_calibration,
)
from tailwise.methods.closed_form_heads import compute_feature_scale

_PENALTY = 0.3  # relative to the kernel's diagonal, which is about 1


@dataclass(frozen=True)
class TrialScore:
    """Calibrated held-out ``logits`` ``(N, C)`` of images with ``labels`` ``(N,)``."""

    logits: np.ndarray
    labels: np.ndarray

    @cached_property
    def losses(self) -> np.ndarray:
        return -log_softmax(self.logits, axis=1)[np.arange(len(self.labels)), self.labels]

    @property
    def is_correct(self) -> np.ndarray:
        return self.logits.argmax(axis=1) == self.labels

    @property
    def loss(self) -> float:
        return float(self.losses @ compute_balancing_weights(self.labels))

    @property
    def balanced_accuracy(self) -> float:
        return float(self.is_correct @ compute_balancing_weights(self.labels))

    def compute_gain(self, baseline: TrialScore) -> tuple[float, float]:
        """The class-balanced log loss of ``baseline`` minus this one, and its standard error."""
        weights = compute_balancing_weights(self.labels)
        differences = baseline.losses - self.losses
        gain = differences @ weights
        return float(gain), float(np.linalg.norm((differences - gain) * weights))


class RidgeProbe:
    """Class-balanced kernel ridge regression of one-hot labels.

    Args:
        features: ``(N, D)``.
        labels: ``(N,)``, in which every class from 0 to the largest occurs.
        group_ids: ``(N,)``. An image is predicted by the fit that lacks its whole group.
    """

    def __init__(self, features: np.ndarray, labels: np.ndarray, group_ids: np.ndarray) -> None:
        self.features, self._labels = features, labels
        self._groups = [np.flatnonzero(group_ids == group_id) for group_id in np.unique(group_ids)]
        self._mean = features.mean(axis=0, dtype=np.float64)
        self._scale = compute_feature_scale(features.std(axis=0))
        self._rows = (features - self._mean) / self._scale
        counts = np.bincount(labels)
        penalties = _PENALTY * (counts / counts.mean())[labels]
        self._inverse = np.linalg.inv(self._rows @ self._rows.T + np.diag(penalties))
        self._coefficients = self._inverse @ (np.eye(len(counts))[labels] - 1 / len(counts))
        self._log_prior = compute_log_prior(counts)
        self._calibration = fit_calibration(self.predict(features), labels, self._log_prior)
        self.score = self.evaluate(features)

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Raw logits ``(N, C)`` for ``features`` ``(N, D)`` of any view of the fitted images."""
        kernel = (features - self._mean) / self._scale @ self._rows.T
        outputs = kernel @ self._coefficients
        for rows in self._groups:  # the block inversion formula removes the group from the fit
            residuals = np.linalg.solve(self._inverse[np.ix_(rows, rows)], self._coefficients[rows])
            outputs[rows] -= kernel[rows] @ self._inverse[:, rows] @ residuals
        return 8 * outputs  # about the scale of logits, where the calibration starts

    def evaluate(self, features: np.ndarray) -> TrialScore:
        """`predict`, calibrated as for the fitted features."""
        logits = self._calibration.apply(self.predict(features), self._log_prior)
        return TrialScore(logits, self._labels)
