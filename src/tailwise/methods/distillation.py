"""Knowledge distillation from stored teacher logits."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from tailwise.common.errors import ConfigError
from tailwise.methods.component import Batch, Component, HookContext


class Distill(Component):
    """``(1 - weight) * loss + weight * temperature² * KL(teacher || student)``.

    Both distributions are softmaxes at ``temperature`` (Hinton et al. 2015). A high one makes
    every image teach the logit of a rare class, and not only the images of that class.
    """

    def __init__(self, *, weight: float = 0.8, temperature: float = 4.0) -> None:
        if not 0 <= weight <= 1:
            raise ValueError(f"weight must be in [0, 1], got {weight}")
        if temperature <= 0:
            raise ValueError(f"temperature must be positive, got {temperature}")
        self.weight, self.temperature = weight, temperature

    def __call__(self, network: Any, batch: Batch) -> Tensor:
        if batch.teacher_logits is None:
            raise ConfigError("The objective 'distill' needs a teacher. Run `tailwise distill`.")
        logits = network(batch.inputs)
        divergence = F.kl_div(
            (logits / self.temperature).log_softmax(dim=1),
            (batch.teacher_logits / self.temperature).softmax(dim=1),
            reduction="batchmean",
        )
        teacher_loss = batch.fraction * self.temperature**2 * divergence
        return (1 - self.weight) * batch.compute_loss(logits) + self.weight * teacher_loss


class ZeroHead(Component):
    """Zeroes a linear head, whose random weights would disturb a pretrained backbone."""

    def on_epoch_start(self, context: HookContext) -> None:
        if context.is_phase_start and isinstance(context.network.head, nn.Linear):
            for parameter in context.network.head.parameters():
                nn.init.zeros_(parameter)
