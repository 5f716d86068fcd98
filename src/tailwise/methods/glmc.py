"""Global and local mixture consistency (Du et al. 2023)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tailwise.methods.component import Batch, Component, HookContext
from tailwise.methods.counts import Counts
from tailwise.methods.mixing import paste_square
from tailwise.methods.weights import power_weights


class GLMC(Component, nn.Module):
    """Trains two heads on a Mixup and a CutMix of the same pairs, whose projections must agree.

    The network's head has the re-weighted loss, whose weight rises from 0 to 1 over the run.

    Departures: partners come from the same batch, which matches the authors' second sampler
    at imbalance 100, where it is uniform; the pasted square lies inside the image; and the
    last model is used, where the paper reports the best epoch on the test set.

    Args:
        counts: The number of training images in each class, ``(C,)``.
        feature_count: The width of the backbone's output.
        consistency: The weight of the cosine similarity between the two projections.
        nu: The re-weighted loss has class weights proportional to ``counts**-nu``.
    """

    class_weights: Tensor

    def __init__(
        self, counts: Counts, feature_count: int, *, consistency: float = 1.0, nu: float = 1.2
    ) -> None:
        super().__init__()
        self.consistency, self.plain_loss_weight = consistency, 1.0
        self.plain_head = nn.Linear(feature_count, len(counts))
        self.projector, self.predictor = nn.Linear(feature_count, 128), nn.Linear(128, 128)
        for layer in (self.plain_head, self.projector, self.predictor):
            nn.init.kaiming_normal_(layer.weight)
        self.register_buffer("class_weights", power_weights(counts, nu=nu))
        self.relative_cost = 2.0

    def on_epoch_start(self, context: HookContext) -> None:
        self.plain_loss_weight = 1 - (int(context.epochs_done) / context.epoch_count) ** 2

    def forward(self, network: Any, batch: Batch) -> Tensor:
        mix_ratio = torch.rand(()).item()
        partners = torch.randperm(len(batch.labels), device=batch.labels.device)
        mixtures = (
            batch.inputs.lerp(batch.inputs[partners], 1 - mix_ratio),
            paste_square(batch.augment_again(), partners, 1 - mix_ratio, *torch.rand(2).tolist())[
                0
            ],
        )
        one_hot = F.one_hot(batch.labels, len(self.class_weights)).float()
        targets = one_hot.lerp(one_hot[partners], 1 - mix_ratio)
        features = [network.backbone(mixture) for mixture in mixtures]
        projections = [self.projector(view_features).float() for view_features in features]
        total = torch.zeros((), device=targets.device)
        for view_features, projection, target_projection in zip(
            features, projections, projections[::-1], strict=True
        ):
            plain_loss = F.cross_entropy(self.plain_head(view_features).float(), targets)
            weighted_loss = F.cross_entropy(
                network.classify(view_features), targets * self.class_weights
            )
            similarity = F.cosine_similarity(
                self.predictor(projection).float(), target_projection.detach()
            )
            class_loss = weighted_loss.lerp(plain_loss, self.plain_loss_weight)
            total = total + class_loss - self.consistency * similarity.mean()
        return batch.fraction * total
