"""Trains a head on a frozen backbone's features, with cross-validation for held-out predictions."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from tailwise.config import Recipe
from tailwise.data.splits import assign_folds
from tailwise.evaluation.calibration import balanced_log_loss, compute_log_prior, fit_calibration
from tailwise.evaluation.scoring import BatchOutput
from tailwise.models.backbone import IdentityBackbone
from tailwise.models.network import Network
from tailwise.training.callbacks import HistoryLogger
from tailwise.training.feature_cache import FeatureCache
from tailwise.training.inference import compute_logits
from tailwise.training.inputs import Inputs
from tailwise.training.trainer import Trainer
from tailwise.workflows.fitting.context import TrainingContext, enable_hold_out, limit_indices
from tailwise.workflows.fitting.result import FitResult

_FOLD_COUNT = 5
_FEATURE_NORM = 20.0  # the presets' learning rate and weight decay suit features of this norm
_MULTIPLY_ADDS_PER_SECOND = 5e10  # only for the time estimate


@dataclass(frozen=True)
class _ProbeFactory:
    """Creates zero-initialised heads that standardise their ``(N, D)`` input."""

    class_count: int
    mean: Tensor
    std: Tensor

    @classmethod
    def from_features(cls, features: Tensor, class_count: int) -> _ProbeFactory:
        sample = features[:: len(features) // 20_000 + 1].float()
        std, mean = torch.std_mean(sample, dim=0, correction=0)
        # A feature that is nearly constant here could vary widely on new images.
        std = std.clamp(min=0.1 * std.mean().item() + 1e-6)
        return cls(class_count, mean, std * features.shape[1] ** 0.5 / _FEATURE_NORM)

    def create_probe(self) -> Network:
        head = nn.utils.skip_init(nn.Linear, len(self.mean), self.class_count)
        for parameter in head.parameters():
            nn.init.zeros_(parameter)
        return Network(IdentityBackbone(), head, self.mean, self.std)


def compute_features(context: TrainingContext) -> np.ndarray | None:
    """Return the training images' float16 features ``(N, D)``, or None if the backbone trains."""
    recipe, network = context.recipe, context.network
    if not recipe.fixed_features:
        return None
    images = context.splits["train"]
    if images.resize_config != context.resize_config:
        images = replace(images, resize_config=context.resize_config, resident=None)
    fit_count = 1 + _count_folds(context) * max(1, len(recipe.weight_decays))
    multiply_adds = 2 * fit_count * recipe.epochs * len(images) * network.head.weight.numel()
    with context.device_context.activate():
        cache = FeatureCache(network, context.resize_config, context.device_context)
        head_seconds = multiply_adds / _MULTIPLY_ADDS_PER_SECOND
        context.report_estimate(cache.count_missing(images), head_seconds)
        with context.progress.task("Computing features", len(images)) as advance:
            return cache.load_features(images, dtype=np.float16, advance=advance)


def fit_linear_probe(
    context: TrainingContext, group_ids: np.ndarray, features: np.ndarray
) -> FitResult:
    """See `fit_model`."""
    recipe, head, images = context.recipe, context.network.head, context.images
    stored, labels = torch.from_numpy(features), torch.from_numpy(images.labels)
    inputs = Inputs(stored.to(context.device_context.device), labels, context.device_context)
    factory = _ProbeFactory.from_features(stored, len(images.classes))
    held_out = None
    if folds := _select_folds(context, group_ids):
        recipe, output = _cross_validate(context, factory, inputs, folds)
        held_out = (images, output)
    probe = factory.create_probe()
    trainer = context.create_trainer(probe, inputs, recipe, callbacks=[HistoryLogger(context.log)])
    trainer.fit(context.progress)
    with torch.no_grad():  # folds the standardisation into the head
        head.weight.copy_(probe.head.weight / probe.std)
        head.bias.copy_(probe.head.bias - head.weight @ probe.mean)
    return FitResult(trainer, held_out)


def _count_folds(context: TrainingContext) -> int:
    """On large data, fewer folds already give as many predictions as calibration needs."""
    if not (context.recipe.calibrate or context.recipe.weight_decays):
        return 0
    fraction = min(1, context.max_prediction_count / len(context.images))
    return math.ceil(_FOLD_COUNT * fraction)


def _select_folds(context: TrainingContext, group_ids: np.ndarray) -> list[np.ndarray]:
    if not (count := _count_folds(context)):
        return []
    labels, digests = context.images.labels, context.splits["train"].digests
    fold_ids = assign_folds(labels, group_ids, _FOLD_COUNT, context.seed, digests)
    folds = (np.flatnonzero(fold_ids == fold_id) for fold_id in range(_FOLD_COUNT))
    return [fold for fold in folds if len(context.images.exclude_added(fold))][:count]


def _cross_validate(
    context: TrainingContext, factory: _ProbeFactory, inputs: Inputs, folds: list[np.ndarray]
) -> tuple[Recipe, BatchOutput]:
    """Return the recipe with its best weight decay, and that recipe's out-of-fold predictions."""
    recipe, distributed = context.recipe, context.device_context.distributed
    candidates = [
        replace(recipe, optimizer=recipe.optimizer.with_options(weight_decay=weight_decay))
        for weight_decay in recipe.weight_decays
    ] or [recipe]
    max_count = context.max_prediction_count // len(folds)
    scored_by_fold = [
        limit_indices(context.images.exclude_added(fold), context.images, max_count)
        for fold in folds
    ]
    indices = torch.cat(scored_by_fold)
    checkpoint = context.run_directory.checkpoint("cross-fit")
    if snapshot := checkpoint and distributed.run_on_main_process(checkpoint.load):
        tensors, state = snapshot
        return candidates[state["best"]], BatchOutput(indices.numpy(), tensors["logits"].numpy())
    labels, prior = inputs.labels[indices].numpy(), compute_log_prior(context.images.counts)
    losses, outputs = [], []
    with context.progress.task("Cross-validating", len(candidates) * len(folds)) as advance:
        for candidate in candidates:
            fold_logits = []
            for fold, scored in zip(folds, scored_by_fold, strict=True):
                probe = factory.create_probe()
                Trainer(
                    network=probe, inputs=inputs, recipe=enable_hold_out(candidate),
                    class_count=factory.class_count, seed=context.seed,
                    held_out_indices=torch.from_numpy(fold),
                ).fit()  # fmt: skip
                fold_logits.append(compute_logits(probe, inputs, scored))
                advance(1)
            logits = torch.cat(fold_logits).numpy()
            calibrated = fit_calibration(logits, labels, prior).apply(logits, prior)
            losses.append(balanced_log_loss(calibrated, labels))
            outputs.append(logits)
    best = int(np.argmin(losses))
    if checkpoint:
        distributed.run_on_main_process(
            lambda: checkpoint.save({"logits": torch.from_numpy(outputs[best])}, {"best": best})
        )
    return candidates[best], BatchOutput(indices.numpy(), outputs[best])
