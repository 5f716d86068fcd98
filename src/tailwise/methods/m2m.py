"""Major-to-minor translation (Kim et al. 2020)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tailwise.methods.component import Component, HookContext, Loss
from tailwise.methods.counts import Counts, clamp_counts
from tailwise.methods.dra import in_eval_mode


class M2m(Component, nn.Module):
    """Replaces images of rare classes by common ones that a teacher has been made to misclassify.

    An image of class k is picked with probability ``1 - n_k / n_max``. Its source comes from
    the batch, the likelier the larger its class, and descends on the teacher's loss for k
    plus ``penalty`` times the student's logit for the source class.
    """

    sizes: Tensor
    relative_cost = 8.0

    def __init__(
        self,
        counts: Counts,
        *,
        steps: int = 10,
        step_size: float = 0.1,
        penalty: float = 0.5,
        beta: float = 0.999,
        confidence: float = 0.9,
    ) -> None:
        super().__init__()
        self.steps, self.step_size, self.penalty = steps, step_size, penalty
        self.beta, self.confidence = beta, confidence
        self.register_buffer("sizes", clamp_counts(counts).float())
        self.teacher: Callable[[Tensor], Tensor] | None = None

    def on_epoch_start(self, context: HookContext) -> None:
        if self.teacher is None:
            # Only its `forward`: as a submodule it would be trained and saved with this component.
            self.teacher = context.train_teacher().eval().forward

    def forward(
        self, network: nn.Module, loss: Loss, images: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        assert self.teacher
        sizes = self.sizes[labels]
        source_weights = 1 - self.beta ** (sizes[None, :] - sizes[:, None]).clamp(min=0)
        sources = torch.multinomial(source_weights + 1e-12, 1)[:, 0]
        acceptance = (1 - sizes / self.sizes.max()) * source_weights.gather(1, sources[:, None])[
            :, 0
        ]
        # Drawn before the descent, which then need not run for images that would be rejected.
        rows = (torch.rand_like(sizes) < acceptance).nonzero()[:, 0]
        if not len(rows):
            return images, labels
        mean, std = network.get_buffer("mean"), network.get_buffer("std")
        source, targets = sources[rows], labels[rows]
        pixels = images[source] * std + mean
        pixels = (pixels + 0.5 * _normalise_samples(torch.randn_like(pixels))).clamp(0, 1)
        with in_eval_mode(network):
            for _ in range(self.steps):
                normalised = (pixels.requires_grad_() - mean) / std
                objective = F.cross_entropy(self.teacher(normalised), targets, reduction="sum")
                source_logits = network(normalised).gather(1, labels[source, None]).sum()
                (gradient,) = torch.autograd.grad(objective + self.penalty * source_logits, pixels)
                pixels = (pixels.detach() - self.step_size * _normalise_samples(gradient)).clamp(
                    0, 1
                )
        with torch.no_grad():
            translated = (pixels - mean) / std
            is_confident = (
                self.teacher(translated).softmax(dim=1).gather(1, targets[:, None])[:, 0]
                >= self.confidence
            )
        return images.index_put((rows[is_confident],), translated[is_confident]), labels


def _normalise_samples(batch: Tensor) -> Tensor:
    return F.normalize(batch.flatten(1)).view(batch.shape)
