"""The ways to drive the trainer: end to end, or as a linear probe on cached features."""

import numpy as np

from tailwise.workflows.fitting.context import TrainingContext
from tailwise.workflows.fitting.end_to_end import fit_end_to_end
from tailwise.workflows.fitting.linear_probe import compute_features, fit_linear_probe
from tailwise.workflows.fitting.result import FitResult

__all__ = ["FitResult", "TrainingContext", "compute_features", "fit_model"]


def fit_model(
    context: TrainingContext, group_ids: np.ndarray, features: np.ndarray | None
) -> FitResult:
    """Train ``context.network`` in place.

    ``group_ids`` is ``(N,)``: training images with one id are held out together or not at all.
    ``features`` is what `compute_features` returned.
    """
    with context.device_context.activate():
        if features is None:
            return fit_end_to_end(context, group_ids)
        return fit_linear_probe(context, group_ids, features)
