"""Augmented views of the rare classes, which teacher and student both read as further images."""

from dataclasses import replace

import numpy as np
import torch

from tailwise.data.dataset import ImageSet
from tailwise.data.decoded_images import RESIDENT_BYTES, decode_dataset
from tailwise.data.imbalance import split_indices_by_class
from tailwise.data.readers.raw_images import build_source
from tailwise.training.phase import build_phase
from tailwise.training.seeds import seeded
from tailwise.workflows.fitting.context import TrainingContext

_MAX_VIEWS_PER_IMAGE = 4
# Each view costs a pass through the teacher. This is their limit, per training image.
_MAX_VIEW_FRACTION = 0.25
_BATCH_SIZE = 64


def count_views(counts: np.ndarray, max_total: int) -> np.ndarray:
    """Return the views ``(C,)`` that raise the smallest classes towards one common size.

    That size is at most the mean of ``counts`` ``(C,)``.

    >>> count_views(np.array([100, 10, 2]), 20).tolist()
    [0, 12, 8]
    """
    for size in range(int(counts.mean()), 0, -1):
        view_counts = (size - counts).clip(0, _MAX_VIEWS_PER_IMAGE * counts)
        if view_counts.sum() <= max_total:
            return view_counts
    return np.zeros_like(counts)


def create_views(context: TrainingContext, rows: np.ndarray, size: int) -> ImageSet | None:
    """Apply the recipe's augmentation to rare images among the training split's ``rows``.

    The views are 8-bit arrays with a side of ``size``, already letterboxed if the student's
    images are. The result is None if there are none.
    """
    images, recipe = context.images.take(rows), context.recipe
    max_total = min(int(_MAX_VIEW_FRACTION * len(images)), RESIDENT_BYTES // (3 * size**2))
    view_counts = count_views(images.counts, max_total)
    if not (view_counts.any() and recipe.phases[-1].augment):
        return None
    generator = np.random.default_rng(context.seed)
    members = split_indices_by_class(images.labels, len(view_counts))
    sources = np.concatenate(
        [np.resize(generator.permutation(m), n) for m, n in zip(members, view_counts, strict=True)]
    )
    recipe = replace(recipe, network=replace(recipe.network, image_size=size))
    counts = torch.from_numpy(images.counts)
    phase = build_phase(recipe, recipe.phases[-1], counts, 1, torch.device("cpu"))
    decoded, _ = decode_dataset(
        images.take(sources), replace(context.resize_config, size=size), with_signatures=False
    )
    labels, batches = decoded.images.labels, torch.arange(len(decoded)).split(_BATCH_SIZE)
    views: list[np.ndarray] = []
    with seeded(torch.device("cpu"), context.seed):
        for batch, stored in zip(
            batches, decoded.batches([b.numpy() for b in batches]), strict=True
        ):
            pixels = torch.from_numpy(stored).permute(0, 3, 1, 2) / 255
            pixels = phase.apply_augmentation(pixels, torch.from_numpy(labels)[batch])
            views.extend((pixels.clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).numpy())
    return ImageSet(build_source(views), np.arange(len(views)), labels, images.classes)
