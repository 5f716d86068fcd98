"""Computes the diagnostics that need the training images."""

from dataclasses import replace

import numpy as np
import torch

from tailwise.config.workload import Workload
from tailwise.data.splits import sample_by_class
from tailwise.evaluation.diagnostics import (
    Diagnostics,
    compute_bound_terms,
    compute_feature_deviation,
)
from tailwise.training.inference import compute_features
from tailwise.training.trainer import Trainer

_TRACED_IMAGE_COUNT = 3


@torch.no_grad()
def compute_diagnostics(trainer: Trainer, test_feature_means: np.ndarray | None) -> Diagnostics:
    """Measure a sample of the training images, and add what the components declare.

    Args:
        trainer: A finished trainer.
        test_feature_means: ``(C, D)`` mean features of the evaluated split, if there is one.
    """
    network, components = trainer.network, trainer.phases[-1]
    inputs = trainer.inputs.with_resize_config(trainer.recipe.network.resize_config)
    counts = inputs.labels.bincount(minlength=trainer.class_count)
    is_fine_tuned = inputs.pixels is not None and trainer.recipe.network.pretrained
    workload = Workload(len(inputs), len(counts), 0)
    per_class = workload.count_diagnostic_images(is_pretrained=is_fine_tuned) // len(counts)
    own_labels = inputs.labels[: len(inputs.stored)]  # without the views that distillation appends
    indices = torch.from_numpy(sample_by_class(own_labels.numpy(), per_class))
    labels, features = inputs.labels[indices], compute_features(network, inputs, indices)
    result = _summarize_perturbation(trainer)
    if test_feature_means is not None:
        # A linear probe's features are standardised, and the test means are not.
        raw = features * network.std + network.mean if inputs.pixels is None else features
        deviation = compute_feature_deviation(raw.cpu().numpy(), labels.numpy(), test_feature_means)
        result = replace(result, feature_deviation=deviation)
    for declared in (component.get_diagnostics() for component in components.declared):
        if declared.logit_adjustment:
            blocks = zip(features.split(1024), labels.split(1024), strict=True)
            label_logits = torch.cat(
                [network.classify(rows).cpu().gather(1, y[:, None])[:, 0] for rows, y in blocks]
            )
            tensors = (label_logits, labels, counts, components.weights, *declared.logit_adjustment)
            terms = compute_bound_terms(*(tensor.cpu().numpy() for tensor in tensors))
            result = replace(result, bound_terms=terms)
        if declared.trace_perturbation and inputs.pixels is not None:
            rarest = (inputs.labels == counts.argmin()).nonzero()[:_TRACED_IMAGE_COUNT, 0]
            images = network.normalise(next(inputs.iter_batches([rarest])))
            targets = trainer.device_context.to_device(inputs.labels[rarest])
            paths = declared.trace_perturbation(network, components.loss, images, targets)
            result = replace(result, paths=(paths * network.std + network.mean).cpu().numpy())
    return result


def _summarize_perturbation(trainer: Trainer) -> Diagnostics:
    totals = [
        phase_totals
        for components in trainer.phases
        for component in components.declared
        if (phase_totals := component.get_diagnostics().perturbation_totals) is not None
    ]
    if not totals:
        return Diagnostics()
    counts, distances, increases = torch.stack(totals).sum(dim=0).cpu().T
    return Diagnostics(
        movement=(distances / counts).numpy(), loss_rise=(increases / counts).numpy()
    )
