"""A backbone and a head, with the input normalisation that they expect."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tailwise.config.recipe import TrainingScope
from tailwise.models.backbone import Backbone


class Network(nn.Module):
    """Calling it maps *normalised* input to logits, the space in which DRA measures distance.

    Args:
        backbone: The feature extractor.
        head: Maps features ``(N, D)`` to logits ``(N, C)``, and has a ``weight`` ``(C, D)``.
        mean: Subtracted by `normalise`; ``(3, 1, 1)`` for images, ``(D,)`` for features.
        std: The divisor in `normalise`, of the same shape.
        mirror: Whether the test-time views include the horizontal flip.
        nudge: Whether they include two diagonal shifts by a 32nd of the side.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        backbone: Backbone,
        head: Any,
        mean: Tensor,
        std: Tensor,
        *,
        mirror: bool = False,
        nudge: bool = False,
    ) -> None:
        super().__init__()
        self.backbone, self.head, self.mirror, self.nudge = backbone, head, mirror, nudge
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)

    @property
    def feature_count(self) -> int:
        return self.head.weight.shape[1]

    def get_trainable_modules(self, scope: TrainingScope) -> list[nn.Module]:
        """Return the disjoint modules whose parameters a phase with ``train = scope`` updates."""
        match scope:
            case "all":
                return [self]
            case "head":
                return [self.head]
            case "backbone":
                return [self.backbone]
            case "last-blocks":
                return [self.head, *self.backbone.get_last_blocks()]
            case "adapters":
                return [self.head, *self.backbone.get_adapters()]
            case "none":
                return []

    def set_training_scope(self, scope: TrainingScope, *, update_statistics: bool = False) -> None:
        """Put the modules of ``scope`` in training mode, and freeze the others.

        Args:
            scope: See `get_trainable_modules`.
            update_statistics: Whether frozen modules stay in training mode too, so that their
                batch-norm statistics are updated.
        """
        self.train(update_statistics).requires_grad_(False)
        for module in self.get_trainable_modules(scope):
            module.train().requires_grad_(True)

    def normalise(self, inputs: Tensor) -> Tensor:
        """Standardise images ``(N, 3, H, W)`` in [0, 1], or features ``(N, D)``."""
        return (inputs - self.mean) / self.std

    def forward(self, normalised: Tensor) -> Tensor:
        return self.classify(self.backbone(normalised))

    def embed(self, inputs: Tensor) -> Tensor:
        """Return float32 features ``(N, D)`` of unnormalised input, averaged over its views."""
        views = self.create_views(self.normalise(inputs))
        return torch.stack([self.backbone(view).float() for view in views]).mean(dim=0)

    def create_views(self, images: Tensor) -> list[Tensor]:
        """Return ``images`` ``(N, 3, H, W)`` and its test-time augmentations, of equal shape."""
        views = [images]
        if self.nudge:
            shift = max(1, images.shape[-1] // 32)
            padded = F.pad(images, (shift, shift, shift, shift), "reflect")
            margin = 2 * shift
            views += [padded[..., :-margin, :-margin], padded[..., margin:, margin:]]
        return [*views, *(view.flip(3) for view in views)] if self.mirror else views

    def classify(self, features: Tensor) -> Tensor:
        """Map features ``(N, D)`` to float32 logits ``(N, C)``."""
        # Half precision would round logits near 16 to steps of an eighth.
        with torch.autocast(features.device.type, enabled=False):
            return self.head(features.float())
