"""Mixup (Zhang et al. 2017), CutMix (Yun et al. 2019) and Remix (Chou et al. 2020)."""

import torch
from torch import Tensor, nn

from tailwise.methods.component import Component
from tailwise.methods.counts import Counts, clamp_counts

# Labels ``(N,)``, each with its weight in the loss: a scalar, or ``(N,)``.
type Targets = list[tuple[Tensor, Tensor | float]]


class Mixup(Component, nn.Module):
    """Blends each image with a random partner, by one Beta(alpha, alpha) fraction per batch.

    Args:
        alpha: The parameter of the Beta distribution.
        cutmix: The probability that a mixed batch gets a pasted square in place of a blend.
        chance: The probability that a batch is mixed.
        exempt_classes: Indices of classes whose images are neither mixed nor used as partners.
    """

    exempt_classes: Tensor

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        cutmix: float = 0.0,
        chance: float = 1.0,
        exempt_classes: tuple[int, ...] = (),
    ) -> None:
        super().__init__()
        self.distribution = torch.distributions.Beta(alpha, alpha)
        self.cutmix, self.chance = cutmix, chance
        exempt = torch.tensor(exempt_classes, dtype=torch.long)
        self.register_buffer("exempt_classes", exempt, persistent=False)

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Targets]:
        """Return the mixed ``images`` ``(N, 3, H, W)`` and their weighted labels."""
        # Drawn on the host, so that reading them does not synchronise with a GPU.
        mix_draw, cutmix_draw, vertical, horizontal = torch.rand(4).tolist()
        if mix_draw >= self.chance:
            return images, [(labels, 1.0)]
        fraction = self.distribution.sample().item()
        partners = torch.randperm(len(images), device=images.device)
        if len(self.exempt_classes):
            is_exempt = torch.isin(labels, self.exempt_classes)
            identity = torch.arange(len(images), device=images.device)
            partners = torch.where(is_exempt | is_exempt[partners], identity, partners)
        if cutmix_draw < self.cutmix:
            area = min(fraction, 1 - fraction)
            mixed, fraction = paste_square(images, partners, area, vertical, horizontal)
        else:
            mixed = images.lerp(images[partners], 1 - fraction)
        weight = self.compute_label_weight(fraction, labels, labels[partners])
        return mixed, [(labels, weight), (labels[partners], 1 - weight)]

    def compute_label_weight(
        self, fraction: float, labels: Tensor, partner_labels: Tensor
    ) -> Tensor | float:
        """Return the weight of each image's own label, given its ``fraction`` of the pixels."""
        return fraction


class Remix(Mixup):
    """Mixup that gives the whole label to a class that is ``ratio`` times rarer than its
    partner's, if it has most of the image."""

    sizes: Tensor

    def __init__(self, counts: Counts, *, alpha: float = 1.0, ratio: float = 3.0) -> None:
        super().__init__(alpha=alpha)
        self.ratio = ratio
        self.register_buffer("sizes", clamp_counts(counts).float())

    def compute_label_weight(
        self, fraction: float, labels: Tensor, partner_labels: Tensor
    ) -> Tensor | float:
        sizes, partner_sizes = self.sizes[labels], self.sizes[partner_labels]
        if fraction < 0.5:
            return torch.where(sizes >= self.ratio * partner_sizes, 0.0, fraction)
        return torch.where(partner_sizes >= self.ratio * sizes, 1.0, fraction)


def paste_square(
    images: Tensor, partners: Tensor, area: float, vertical: float, horizontal: float
) -> tuple[Tensor, float]:
    """Copy a square from ``images[partners]``; also return the fraction of unchanged pixels.

    ``area`` is the square's fraction of the image; ``vertical`` and ``horizontal``, in [0, 1),
    select its position.
    """
    side = images.shape[-1]
    box = int(side * area**0.5)
    top, left = int(vertical * (side - box + 1)), int(horizontal * (side - box + 1))
    window = (..., slice(top, top + box), slice(left, left + box))
    mixed = images.clone()
    mixed[window] = images[window][partners]
    return mixed, 1 - (box / side) ** 2
