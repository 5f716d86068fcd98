"""Batch-norm statistics that suit test images."""

import torch
from torch.optim.swa_utils import update_bn

from tailwise.methods.component import Component, HookContext

_BATCH_SIZE = 128


class RenewStatistics(Component):
    """Re-estimates them on ``images`` unaugmented images, drawn by the phase's sampler.

    Running statistics describe the last few batches, which are augmented and may be mixed. That
    changes the logits' scale by up to a tenth, which would invalidate a fitted temperature.
    """

    def __init__(self, *, images: int = 4096) -> None:
        if images < 2:
            raise ValueError(f"images must be at least 2, got {images}")
        self.image_count = images

    @torch.no_grad()
    def on_before_evaluation(self, context: HookContext) -> None:
        count = min(self.image_count, len(context.labels))
        sampled = context.sampler(context.labels, count, torch.default_generator)
        batches = sampled.tensor_split(-(-count // _BATCH_SIZE))
        with context.autocast():
            update_bn(
                (context.load_batch(indices, False)[0] for indices in batches), context.network
            )
