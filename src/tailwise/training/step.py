"""One step of a phase: from a batch of inputs to updated weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from tailwise.config import Recipe
from tailwise.methods import weighted_mean
from tailwise.methods.component import Batch
from tailwise.methods.mixing import Targets
from tailwise.models.network import Network
from tailwise.training.device import DeviceContext
from tailwise.training.phase import PhaseComponents
from tailwise.training.registry import is_registered
from tailwise.training.state import TrainingState

# From a batch size to the network, or to a compiled or wrapped equivalent.
type NetworkSelector = Callable[[int], nn.Module]


@dataclass(frozen=True, kw_only=True)
class Step:
    """The computation of one phase's steps. A `StepExecutor` decides how it is executed."""

    network: Network
    recipe: Recipe
    components: PhaseComponents
    state: TrainingState
    device_context: DeviceContext

    @property
    def is_capturable(self) -> bool:
        """Whether a CUDA graph can replay `update_weights`."""
        return (
            self.network.backbone.capturable
            and self.components.is_capturable
            and is_registered("optimizer", self.recipe.optimizer)
        )

    def preprocess(self, raw: Tensor, labels: Tensor, *, augment: bool = True) -> Tensor:
        """Augment and normalise ``raw``: pixels ``(B, 3, H, W)`` in [0, 1], or features."""
        with torch.autocast(raw.device.type, enabled=False):
            inputs = self.components.apply_augmentation(raw, labels) if augment else raw
            return self.device_context.to_memory_format(self.network.normalise(inputs))

    def update_weights(
        self,
        select_network: NetworkSelector,
        raw: Tensor,
        inputs: Tensor,
        labels: Tensor,
        divisor: Tensor | float,
        fraction: float,
        factor: Tensor | float,
        teacher_logits: Tensor,
        *flat_targets: Any,
    ) -> Tensor:
        """Perturb the batch, backpropagate and step the optimisers. Return the detached loss.

        Args:
            select_network: Gives the module that the objective calls.
            raw: This process's samples before `preprocess`.
            inputs: The same samples after `preprocess` and mixing.
            labels: ``(B,)``, before mixing.
            divisor: What the sum of weighted losses is divided by; it covers all processes.
            fraction: This process's fraction of the global batch.
            factor: The schedule's multiplier of the learning rates.
            teacher_logits: ``(B, C)``, or ``(B, 0)`` without a teacher.
            flat_targets: The mixed labels, each followed by its weight. They are flat because
                a CUDA graph takes only tensors and numbers.
        """
        targets = list(zip(flat_targets[::2], flat_targets[1::2], strict=True))
        # Batch norm needs two samples in each micro-batch.
        count = min(self.recipe.micro_batches, len(raw) // 2)
        if count <= 1:
            batch = self._build_batch(
                raw, inputs, labels, targets, teacher_logits, divisor, fraction
            )
            passes = [(select_network(len(raw)), batch)]
        else:
            passes = []
            for start, stop in pairwise(len(raw) * index // count for index in range(count + 1)):
                rows, size = slice(start, stop), stop - start
                batch = self._build_batch(
                    raw[rows], inputs[rows], labels[rows], _slice_targets(targets, rows),
                    teacher_logits[rows], divisor, fraction * (size / len(raw)),
                )  # fmt: skip
                passes.append((select_network(size), batch))
        self.state.scale_learning_rates(factor)
        loss = self.components.step(self._model, lambda: self._compute_gradients(passes))
        self._step_optimizers()
        return loss

    @cached_property
    def _model(self) -> nn.Module:
        return nn.ModuleList([self.network, self.components.modules])

    def _build_batch(
        self,
        raw: Tensor,
        inputs: Tensor,
        raw_labels: Tensor,
        targets: Targets,
        teacher_logits: Tensor,
        divisor: Tensor | float,
        fraction: float,
    ) -> Batch:
        components, labels = self.components, raw_labels
        if components.perturb:
            with self.device_context.autocast():
                inputs, labels = components.perturb(self.network, components.loss, inputs, labels)
            targets, divisor = [(labels, 1.0)], divisor * (len(labels) / len(raw))

        def compute_loss(logits: Tensor, factors: Tensor | float = 1.0) -> Tensor:
            terms = [
                weighted_mean(
                    weight * factors * components.loss(logits, target),
                    target, components.weights, divisor,
                )
                for target, weight in targets
            ]  # fmt: skip
            return torch.stack(terms).sum()

        return Batch(
            inputs, labels, compute_loss, lambda: self.preprocess(raw, raw_labels), fraction,
            teacher_logits if teacher_logits.numel() else None,
        )  # fmt: skip

    def _compute_gradients(self, passes: list[tuple[nn.Module, Batch]]) -> Tensor:
        objective, losses = self.components.objective or _compute_classification_loss, []
        for network, batch in passes:
            with self.device_context.autocast():
                loss = objective(network, batch)
            self.state.scaler.scale(loss).backward()
            losses.append(loss.detach())
        distributed = self.device_context.distributed
        if distributed.size > 1:
            distributed.all_reduce_sum(self._get_gradients())
        return sum(losses[1:], losses[0])

    def _get_gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self._model.parameters() if weight.grad is not None]

    def _step_optimizers(self) -> None:
        scaler = self.state.scaler
        if max_norm := self.recipe.max_gradient_norm:
            # The gradients stay scaled: the scaler then sees a non-finite norm in every optimiser.
            scaled_norm = nn.utils.get_total_norm(self._get_gradients())
            norm = scaled_norm / scaler.scale(torch.ones_like(scaled_norm))
            nn.utils.clip_grads_with_norm_(self._model.parameters(), max_norm, norm)
        for optimizer in self.state.optimizers:
            if any(w.grad is not None for group in optimizer.param_groups for w in group["params"]):
                scaler.step(optimizer)
                optimizer.zero_grad()
        scaler.update()


def _compute_classification_loss(network: nn.Module, batch: Batch) -> Tensor:
    """The objective of a phase that names none."""
    return batch.compute_loss(network(batch.inputs))


def _slice_targets(targets: Targets, rows: slice) -> Targets:
    return [
        (labels[rows], weight[rows] if isinstance(weight, Tensor) and weight.ndim else weight)
        for labels, weight in targets
    ]
