"""Turns a trained network into a calibrated `Classifier`."""

from dataclasses import replace
from importlib.metadata import version
from typing import Any

from scipy.special import softmax

from tailwise.config.train_config import TrainConfig
from tailwise.evaluation.calibration import Calibration, compute_log_prior, fit_calibration
from tailwise.evaluation.conformal import HeldOutScores
from tailwise.storage.metadata import ModelMetadata
from tailwise.workflows.classifier import Classifier
from tailwise.workflows.fitting import FitResult, TrainingContext

_RECORDED_LIBRARIES = ("tailwise", "torch", "timm", "pillow", "numpy")


def build_classifier(
    context: TrainingContext,
    fit: FitResult,
    config: TrainConfig,
    recipe_table: dict[str, Any],
    identity: dict[str, Any],
    parent: Classifier | None,
) -> Classifier:
    """Calibrate ``context.network`` on ``fit.held_out``, or else as its ``parent`` is.

    ``recipe_table`` and ``identity`` are recorded in the model's metadata.
    """
    recipe, images = context.recipe, context.images
    calibration, assumes, scores = Calibration(tau=recipe.posthoc_tau), recipe.assumes, None
    if recipe.calibrate and fit.held_out:
        held_out_images, output = fit.held_out
        labels = held_out_images.labels[output.indices]
        log_prior = compute_log_prior(images.counts)
        calibration, assumes = fit_calibration(output.logits, labels, log_prior), "uniform"
        probabilities = softmax(calibration.apply(output.logits, log_prior), axis=1)
        scores = HeldOutScores.from_probabilities(probabilities, labels)
    elif parent:
        calibration, assumes = parent.metadata.calibration, parent.metadata.assumes
        scores = parent.held_out if parent.classes == images.classes else None
    elif recipe.calibrate:
        context.progress.note("No image can be held out, so the model is uncalibrated.")
    metadata = ModelMetadata(
        classes=images.classes,
        counts=tuple(images.counts.tolist()),
        network=replace(recipe.network, weights=None),
        calibration=calibration,
        assumes=assumes,
        pixel_format=images.source.pixel_format,
        scores_test_as_given=config.is_published_recipe,
        recipe=recipe_table,
        run=identity,
        versions={name: version(name) for name in _RECORDED_LIBRARIES},
    )
    device = str(context.device_context.device)
    return Classifier(metadata, context.network.eval(), scores, device=device)
