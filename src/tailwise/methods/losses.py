"""Losses from logits ``(N, C)`` and labels ``(N,)`` to float32 losses ``(N,)``.

``counts`` is ``(C,)``: the number of training images of each class.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tailwise.methods.component import Component, ComponentDiagnostics
from tailwise.methods.counts import Counts, clamp_counts, compute_log_prior


class VSLoss(Component, nn.Module):
    """Cross-entropy on ``(n / n_max)**gamma * logits + tau * log(prior)`` (Kini et al. 2021).

    Both at 0 give cross-entropy, ``tau`` alone LA and ``gamma`` alone CDT. Predict from the
    raw logits. ``smoothing`` moves that fraction of each label to the adjusted prior, and not
    to the uniform one, which would undo part of the adjustment.
    """

    scale: Tensor
    shift: Tensor
    capturable = True

    def __init__(
        self, counts: Counts, *, gamma: float = 0.0, tau: float = 0.0, smoothing: float = 0.0
    ) -> None:
        super().__init__()
        if not 0 <= smoothing < 1:
            raise ValueError(f"smoothing must be in [0, 1), got {smoothing}")
        sizes = clamp_counts(counts)
        self.smoothing = smoothing
        self.register_buffer("scale", ((sizes / sizes.max()) ** gamma).float())
        self.register_buffer("shift", tau * compute_log_prior(counts))

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        log_p = torch.addcmul(self.shift, logits.float(), self.scale).log_softmax(dim=1)
        losses = F.nll_loss(log_p, labels, reduction="none")
        if not self.smoothing:
            return losses
        return losses.lerp(-(log_p * self.shift.softmax(dim=0)).sum(dim=1), self.smoothing)

    def get_diagnostics(self) -> ComponentDiagnostics:
        return ComponentDiagnostics(logit_adjustment=(self.scale, self.shift))


class LogitAdjustedLoss(VSLoss):
    """LA (Menon et al. 2020), which is VS after TLA has dropped its scales."""

    capturable = True

    def __init__(self, counts: Counts, *, tau: float = 1.0, smoothing: float = 0.0) -> None:
        super().__init__(counts, tau=tau, smoothing=smoothing)


class LDAMLoss(Component, nn.Module):
    """Cross-entropy with margins proportional to ``n**-0.25`` (Cao et al. 2019).

    The logits must be ``scale`` times cosines, as a cosine head gives them. The scale sits
    in the head, so that the same logits give probabilities at test time.
    """

    margins: Tensor
    capturable = True

    def __init__(self, counts: Counts, *, max_margin: float = 0.5, scale: float = 30.0) -> None:
        super().__init__()
        sizes = clamp_counts(counts)
        self.register_buffer(
            "margins", (scale * max_margin * (sizes.min() / sizes) ** 0.25).float()
        )

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        adjusted = logits.float().scatter_add(1, labels[:, None], -self.margins[labels, None])
        return F.cross_entropy(adjusted, labels, reduction="none")


class FocalLoss(Component, nn.Module):
    """``-(1 - p)**gamma * log(p)`` of the true class (Lin et al. 2017)."""

    capturable = True

    def __init__(self, *, gamma: float = 1.0) -> None:
        super().__init__()
        self.gamma = gamma

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses = F.cross_entropy(logits.float(), labels, reduction="none")
        # At p = 1 the power has an infinite slope for gamma below 1.
        error_probability = (-torch.expm1(-losses)).clamp(min=1e-12)
        return error_probability**self.gamma * losses


class LADELoss(LogitAdjustedLoss):
    """LA with a regulariser that pulls logits to log-likelihood ratios (Hong et al. 2021).

    The regulariser is defined over the batch, and is added to each of its losses.
    """

    capturable = True

    def __init__(self, counts: Counts, *, strength: float = 0.1, damping: float = 0.01) -> None:
        super().__init__(counts)
        self.strength, self.damping = strength, damping

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        logits, (batch_size, class_count) = logits.float(), logits.shape
        one_hot = F.one_hot(labels, class_count)
        class_means = (one_hot * logits).sum(dim=0) / one_hot.sum(dim=0).clamp(min=1)
        log_partition = logits.logsumexp(dim=0) - math.log(batch_size * class_count) - self.shift
        terms = log_partition + self.damping * log_partition**2 - class_means
        return super().forward(logits, labels) + self.strength * (self.shift.exp() * terms).sum()


class LabelAwareSmoothing(Component, nn.Module):
    """MiSLAS's loss (Zhong et al. 2021): label smoothing from ``tail`` up to ``head``."""

    smoothing: Tensor
    capturable = True

    def __init__(self, counts: Counts, *, head: float = 0.3, tail: float = 0.0) -> None:
        super().__init__()
        sizes = clamp_counts(counts)
        rank = (sizes - sizes.min()) / (sizes.max() - sizes.min()).clamp(min=1)
        self.register_buffer(
            "smoothing", (tail + (head - tail) * (rank * math.pi / 2).sin()).float()
        )

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        log_p = logits.float().log_softmax(dim=1)
        losses = F.nll_loss(log_p, labels, reduction="none")
        return losses.lerp(-log_p.mean(dim=1), self.smoothing[labels])
