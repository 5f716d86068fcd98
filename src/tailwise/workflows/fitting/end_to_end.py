"""Trains a network on images, holding some out in early phases if it is to be calibrated."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tailwise.common.cache import compute_digest
from tailwise.config import Phase
from tailwise.config.workload import HELD_OUT_IMAGE_COUNT
from tailwise.data.decoded_images import DecodedImages
from tailwise.data.splits import assign_folds, select_held_out_fold, subsample_groups
from tailwise.evaluation.metrics import compute_class_means
from tailwise.evaluation.scoring import BatchOutput
from tailwise.models.network import Network
from tailwise.training.callbacks import Callback, HistoryLogger
from tailwise.training.estimate import PASSES_PER_STEP
from tailwise.training.inference import compute_logits
from tailwise.training.inputs import Inputs
from tailwise.training.scheduler import run_trainer
from tailwise.workflows.fitting.context import TrainingContext, enable_hold_out, limit_indices
from tailwise.workflows.fitting.novelty import select_reference_indices
from tailwise.workflows.fitting.result import FitResult

_VALIDATION_COUNT = 10


@dataclass(frozen=True)
class ValidationCurve(Callback):
    """Adds the balanced accuracy on ``split`` to the history, about ten times per run."""

    context: TrainingContext
    split: DecodedImages

    def predict(self) -> BatchOutput:
        """Return the logits of at most ``context.max_prediction_count`` images."""
        context, images = self.context, self.split.images
        indices = limit_indices(np.arange(len(images)), images, context.max_prediction_count)
        inputs = Inputs.from_images(self.split, context.device_context)
        inputs = inputs.with_resize_config(context.resize_config)
        logits = compute_logits(context.network, inputs, indices)
        return BatchOutput(indices.numpy(), logits.numpy())

    def compute_metrics(self, epoch: int) -> dict[str, float]:
        if epoch % max(1, self.context.recipe.epochs // _VALIDATION_COUNT):
            return {}
        output = self.predict()
        labels = self.split.images.labels[output.indices]
        recalls = compute_class_means(output.logits.argmax(axis=1) == labels, labels)
        return {"val_balanced_accuracy": float(np.nanmean(recalls))}


@dataclass(frozen=True)
class Teacher:
    """An untrained copy of the network, which is trained only if a component requests it."""

    context: TrainingContext
    network: Network
    inputs: Inputs
    held_out_indices: Tensor
    sharing: tuple[Path, str] | None

    def train(self) -> Network:
        """Train with plain cross-entropy, without the held-out images."""
        recipe = self.context.recipe
        phase = Phase(augment=recipe.phases[0].augment, hold_out=len(self.held_out_indices) > 0)
        self.context.create_trainer(
            self.network, self.inputs, replace(recipe, phases=(phase,), finish=None), "teacher",
            held_out_indices=self.held_out_indices, sharing=self.sharing,
        ).fit()  # fmt: skip
        return self.network


def fit_end_to_end(context: TrainingContext, group_ids: np.ndarray) -> FitResult:
    """See `fit_model`."""
    device_context, recipe, images = context.device_context, context.recipe, context.images
    network = device_context.prepare_module(context.network)
    inputs = Inputs.from_images(context.splits["train"], device_context)
    if context.oracle:
        inputs = replace(inputs, oracle=Inputs.from_images(context.oracle, device_context))
    if not context.has_parent:
        initialize_backbone(network, inputs)
    val = context.splits.get("val")
    validation = ValidationCurve(context, val) if val else None
    # A validation split calibrates only if it covers every class about as well as a hold-out would.
    val_suffices = val and (val.images.counts >= np.minimum(images.counts / 4, 20)).all()
    held_out = np.zeros(0, dtype=np.int64)
    if recipe.calibrate and not val_suffices:
        recipe = recipe if recipe.phases[0].hold_out else enable_hold_out(recipe)
        held_out = _select_held_out(context, group_ids, is_temporary=not recipe.phases[-1].hold_out)
    sharing = context.sharing and (
        context.sharing[0],
        compute_digest(context.sharing[1], held_out.tobytes()),
    )
    teacher = None
    if any(phase.perturb for phase in recipe.phases):
        untrained = copy.deepcopy(network).cpu()
        teacher = Teacher(context, untrained, inputs, torch.from_numpy(held_out), sharing)
    scored = embedded = limit_indices(
        images.exclude_added(held_out), images, context.max_prediction_count
    )
    if len(scored):
        reference = np.setdiff1d(
            select_reference_indices(context.splits["train"], recipe), held_out
        )
        embedded = torch.cat([scored, torch.from_numpy(reference)])
    if context.distillation:
        inputs, held_out = context.distillation.extend_inputs(context, inputs, held_out, group_ids)
    trainer = context.create_trainer(
        network,
        inputs,
        recipe,
        held_out_indices=torch.from_numpy(held_out),
        scored_indices=embedded,
        callbacks=[*filter(None, [validation]), HistoryLogger(context.log)],
        train_teacher=teacher and teacher.train,
        sharing=sharing,
        repeat_counts=context.repeat_counts,
        pacer=context.create_pacer(),
    )
    sample_count = trainer.estimate_remaining_work() * min(recipe.batch_size, len(inputs))
    context.report_estimate(sample_count * PASSES_PER_STEP / recipe.network.members)
    run_trainer(trainer, context.progress)
    if recipe.calibrate and validation and val_suffices:
        return FitResult(trainer, (validation.split.images, validation.predict()))
    logits, features = trainer.state.held_out_logits, trainer.state.held_out_features
    if logits is None:
        return FitResult(trainer, None)
    assert features is not None
    output = BatchOutput(scored.numpy(), logits[: len(scored)].numpy())
    embedded_output = BatchOutput(embedded.numpy(), logits.numpy(), features.numpy())
    return FitResult(trainer, (images, output), embedded_output)


def initialize_backbone(network: Network, inputs: Inputs) -> None:
    """Run the backbone's data-dependent initialisation, if it has one."""
    if count := min(len(inputs), network.backbone.initialization_image_count):
        sample = next(inputs.iter_batches([torch.linspace(0, len(inputs) - 1, count).long()]))
        for tensor in network.backbone.initialize_from_images(network.normalise(sample)):
            tensor.copy_(inputs.device_context.distributed.run_on_main_process(tensor.cpu))


def _select_held_out(
    context: TrainingContext, group_ids: np.ndarray, *, is_temporary: bool
) -> np.ndarray:
    """A quarter of each class if a later phase trains on these images, and else a tenth."""
    labels, digests, seed = context.images.labels, context.splits["train"].digests, context.seed
    fold_count = 4 if is_temporary else 10
    # An added image is never scored, so it is held out only with another image of its group.
    rows = context.images.exclude_added(np.arange(len(labels)))
    fold_ids = assign_folds(labels[rows], group_ids[rows], fold_count, seed, digests[rows])
    rows = rows[select_held_out_fold(fold_ids, labels[rows])]
    per_class = max(5, HELD_OUT_IMAGE_COUNT // len(context.images.classes))
    fold = np.flatnonzero(np.isin(group_ids, group_ids[rows]))
    return subsample_groups(fold, labels, group_ids, per_class, seed, digests)
