"""Objectives that use the network's features: IB, MFW and DRO-LT."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tailwise.methods.component import Batch, Component, HookContext
from tailwise.methods.counts import Counts, clamp_counts


class InfluenceBalanced(Component):
    """IB (Park et al. 2021): each loss is divided by ``|p - onehot|₁ · |h|₁``, not detached."""

    def __init__(self, *, scale: float = 1000.0) -> None:
        self.scale = scale

    def __call__(self, network: Any, batch: Batch) -> Tensor:
        features = network.backbone(batch.inputs).float()
        logits = network.classify(features)
        error_norm = 2 * (1 - logits.softmax(dim=1).gather(1, batch.labels[:, None])[:, 0])
        return batch.compute_loss(
            logits, self.scale / (error_norm * features.abs().sum(dim=1) + 1e-3)
        )


class FeatureWeakening(Component, nn.Module):
    """MFW (Ye et al. 2021): mixes each image's middle feature maps with a partner's.

    The label stays, and the partner's fraction is up to a half for the largest classes. The
    formula has not been checked against the authors' code.
    """

    limits: Tensor

    def __init__(self, counts: Counts, *, softness: float = 2.0) -> None:
        super().__init__()
        sizes = clamp_counts(counts)
        temperature = softness * sizes.std(correction=0) + 1e-9
        limits = torch.sigmoid((sizes - sizes.log().mean().exp()) / temperature) / 2
        self.register_buffer("limits", limits.float())

    def forward(self, network: Any, batch: Batch) -> Tensor:
        limits = self.limits[batch.labels]
        fractions = (limits * torch.rand_like(limits)).view(-1, 1, 1, 1)
        partners = torch.randperm(len(fractions), device=fractions.device)

        def mix_features(module: nn.Module, inputs: Any, maps: Tensor) -> Tensor:
            return maps.lerp(maps[partners], fractions.to(maps.dtype))

        with network.backbone.get_middle_layer().register_forward_hook(mix_features):
            return batch.compute_loss(network(batch.inputs))


class RobustCentroids(Component, nn.Module):
    """DRO-LT (Samuel and Chechik 2021): pulls features to their class's centroid, with a margin.

    The centroids are recomputed every epoch, and the margins are learned from 1. The robust
    loss is added to the phase's own.
    """

    centroids: Tensor

    def __init__(self, counts: Counts, feature_count: int) -> None:
        super().__init__()
        self.margins = nn.Parameter(torch.ones(len(counts)))
        self.register_buffer("centroids", torch.zeros(len(counts), feature_count))

    def on_epoch_start(self, context: HookContext) -> None:
        self.centroids.copy_(context.compute_class_means())

    def forward(self, network: Any, batch: Batch) -> Tensor:
        features = network.backbone(batch.inputs).float()
        robust_loss = self.compute_robust_loss(features, batch.labels)
        return batch.compute_loss(network.classify(features)) + batch.fraction * robust_loss

    def compute_robust_loss(self, features: Tensor, labels: Tensor) -> Tensor:
        one_hot = F.one_hot(labels, len(self.margins)).T.float()
        scores = -torch.cdist(self.centroids, features) - one_hot * self.margins[:, None]
        sizes = one_hot.sum(dim=1)
        class_losses = -(one_hot * scores.log_softmax(dim=1)).sum(dim=1) / sizes.clamp(min=1)
        return class_losses.sum() / (sizes > 0).sum()
