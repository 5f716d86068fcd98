"""Methods that retrain or rescale the head of a trained network (Kang et al. 2019)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tailwise.methods.component import Batch, Component, HookContext
from tailwise.methods.counts import Counts


class ResetHead(Component):
    """cRT starts its second stage from a new head."""

    def on_epoch_start(self, context: HookContext) -> None:
        if context.is_phase_start:
            context.network.head.reset_parameters()


class ClassMeanHead(Component):
    """LIFT's start: each class's weights point at its mean feature.

    With ``images``, the means come from a sample of that size. With
    ``classes``, only the weights of those class indices are set.
    """

    def __init__(self, *, images: int | None = None, classes: tuple[int, ...] = ()) -> None:
        self.image_count, self.classes = images, classes

    @torch.no_grad()
    def on_epoch_start(self, context: HookContext) -> None:
        if not context.is_phase_start:
            return
        sample = context.subsample(self.image_count) if self.image_count else context
        head, means, rows = context.network.head, sample.compute_class_means(), list(self.classes)
        if not (rows and isinstance(head, nn.Linear)):
            head.weight[rows or slice(None)] = F.normalize(means)[rows or slice(None)]
            return
        # At its mean, a new class gets the largest logit at any class mean, and at the mean of
        # all classes it gets the average one.
        logits, center = head(means), means.mean(dim=0)
        offsets, average = means[rows] - center, logits.mean()
        margin = logits.amax(dim=1).max() - average
        head.weight[rows] = (
            margin * offsets / offsets.square().sum(dim=1, keepdim=True).clamp(1e-12)
        )
        head.bias[rows] = average - head.weight[rows] @ center


class LearnedScales(Component, nn.Module):
    """LWS: one learned factor for each class's logit, folded into the head after training.

    MiSLAS also trains the head, at ``head_rate`` times the learning rate. Here that scales
    the head's gradient, so its weight decay keeps the full rate.
    """

    def __init__(self, counts: Counts, *, head_rate: float = 1.0) -> None:
        super().__init__()
        self.scales = nn.Parameter(torch.ones(len(counts)))
        self.head_rate = head_rate

    def forward(self, network: nn.Module, batch: Batch) -> Tensor:
        logits = network(batch.inputs)
        return batch.compute_loss(self.scales * logits.detach().lerp(logits, self.head_rate))

    @torch.no_grad()
    def on_train_end(self, context: HookContext) -> None:
        head = _get_linear_head(context)
        head.weight.mul_(self.scales[:, None])
        head.bias.mul_(self.scales)


class TauNorm(Component):
    """Divides each class's weights by their norm to the power ``tau``, and drops the bias.

    The paper picks ``tau`` on a validation set; `tailwise tune` does that.
    """

    def __init__(self, *, tau: float = 1.0) -> None:
        self.tau = tau

    @torch.no_grad()
    def on_train_end(self, context: HookContext) -> None:
        head = _get_linear_head(context)
        head.weight.div_(head.weight.norm(dim=1, keepdim=True) ** self.tau)
        head.bias.zero_()


class NearestMean(Component):
    """Predicts the nearest class mean of centred features of unit length.

    Departure: the means are scaled to unit length too, which makes the rule a linear head.
    """

    @torch.no_grad()
    def on_train_end(self, context: HookContext) -> None:
        head = _get_linear_head(context)
        sizes = context.labels.bincount(minlength=context.class_count).to(head.weight)
        centre = sizes @ context.compute_class_means() / sizes.sum()
        head.weight.copy_(
            F.normalize(context.compute_class_means(lambda rows: F.normalize(rows - centre)))
        )
        head.bias.copy_(-head.weight @ centre)


def _get_linear_head(context: HookContext) -> Any:
    assert isinstance(context.network.head, nn.Linear)  # the recipe has checked it
    return context.network.head
