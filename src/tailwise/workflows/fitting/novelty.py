"""Collects the features that a run's novelty detector is fitted to and calibrated on."""

from dataclasses import replace

import numpy as np

from tailwise.config import Recipe
from tailwise.config.workload import Workload
from tailwise.data.decoded_images import DecodedImages
from tailwise.data.splits import NEVER_HELD_OUT, assign_folds, compute_group_ids
from tailwise.evaluation.novelty import NoveltyDetector
from tailwise.evaluation.novelty_fitting import KnownImages, fit_novelty_detector
from tailwise.inference.batches import measure_pixels
from tailwise.training.torch_backend import TorchBackend
from tailwise.workflows.fitting.context import TrainingContext, limit_indices
from tailwise.workflows.fitting.result import FitResult

_FOLD_COUNT = 5
_MIN_VALIDATION_SIZE = 100  # for a recipe that is not calibrated on the validation split


def select_reference_indices(split: DecodedImages, recipe: Recipe) -> np.ndarray:
    """A sample of ``split`` that thins the largest classes first."""
    is_fine_tuned = recipe.network.pretrained and not recipe.fixed_features
    workload = Workload(len(split), len(split.images.classes), 0)
    max_count = workload.count_reference_images(is_pretrained=is_fine_tuned)
    return limit_indices(np.arange(len(split)), split.images, max_count).numpy()


def embed_sample(
    context: TrainingContext, split_name: str = "train", features: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The indices ``(M,)`` of a sample of a split, and the final network's features ``(M, D)``.

    ``features`` ``(N, D)`` are those of the whole split, if a frozen backbone has computed them.
    """
    split = _get_split(context, split_name)
    indices = select_reference_indices(split, context.recipe)
    if features is not None:
        return indices, features[indices].astype(np.float32)
    backend = TorchBackend(context.network, context.device_context)
    return indices, backend.compute_outputs(split, indices)[1]


def fit_detector(
    context: TrainingContext,
    fit: FitResult,
    group_ids: np.ndarray,
    sample: tuple[np.ndarray, np.ndarray],
    *,
    is_frozen: bool,
) -> NoveltyDetector | None:
    """The detector of the trained network, or None if no image can be held out.

    Args:
        context: That of `fit_model`.
        fit: Its result.
        group_ids: ``(N,)``, of the training images.
        sample: What `embed_sample` returned for the training images.
        is_frozen: Whether the features are independent of the training images.
    """
    train = _get_split(context, "train")
    reference = _describe_images(train, group_ids, *sample)
    if fit.held_out and (output := fit.hold_out_features):
        assert output.features is not None
        images = _describe_images(train, group_ids, output.indices, output.features)
        is_held_out = np.isin(output.indices, fit.held_out[1].indices)
        splits = [(images.take(~is_held_out), images.take(is_held_out))]
        return fit_novelty_detector(reference, splits)
    val_size = len(context.splits.get("val") or ())
    if val_size and not is_frozen and (fit.held_out or val_size >= _MIN_VALIDATION_SIZE):
        val = _get_split(context, "val")
        val_group_ids = compute_group_ids(np.arange(len(val)), val.images.groups)
        held_out = _describe_images(val, val_group_ids, *embed_sample(context, "val"))
        return fit_novelty_detector(reference, [(reference, held_out)])
    sample_group_ids = np.unique(reference.group_ids, return_inverse=True)[1]
    fold_ids = assign_folds(
        reference.labels, sample_group_ids, _FOLD_COUNT, context.seed, train.digests[sample[0]]
    )
    is_scored = np.isin(sample[0], train.images.exclude_added(sample[0]))
    splits = [
        (reference.take(fold_ids != fold_id), reference.take(is_scored & (fold_ids == fold_id)))
        for fold_id in np.setdiff1d(fold_ids[is_scored], NEVER_HELD_OUT)
    ]
    return fit_novelty_detector(reference, splits, is_memorized=not is_frozen) if splits else None


def _get_split(context: TrainingContext, name: str) -> DecodedImages:
    """The split as the predictor would decode it."""
    split = context.splits[name]
    if split.resize_config == context.resize_config:
        return split
    return replace(split, resize_config=context.resize_config, resident=None)


def _describe_images(
    split: DecodedImages, group_ids: np.ndarray, indices: np.ndarray, features: np.ndarray
) -> KnownImages:
    statistics = measure_pixels(split, indices)
    return KnownImages(features, statistics, split.images.labels[indices], group_ids[indices])
