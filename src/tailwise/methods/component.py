"""The interface between the trainer and the components of a recipe."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tailwise.methods.samplers import BalancedSampler

# Logits (N, C) and labels (N,) to losses (N,).
type Loss = Callable[[Tensor, Tensor], Tensor]
# Labels (N,), a number of draws and a generator to that many indices.
type Sampler = Callable[[Tensor, int, torch.Generator], Tensor]


@dataclass(frozen=True, kw_only=True)
class HookContext:
    """The argument of a `Component`'s hooks.

    Attributes:
        network: The `Network`, in eval mode. Methods do not import its class.
        loss: The phase's loss.
        labels: ``(N,)`` on the host, of the images that the phase trains on.
        class_count: ``C``.
        sampler: The phase's sampler.
        load_batch: Maps indices into ``labels``, and whether to augment, to normalised inputs
            and their labels on the device.
        select_rows: Maps labels and a count to that many indices, from the classes in turn.
        is_phase_start: Whether the phase has yet to take a step.
        epochs_done: Since the start of the run; fractional if a phase starts within an epoch.
        epoch_count: The recipe's ``epochs``.
        train_teacher: Returns a copy of the network, trained with plain cross-entropy.
        autocast: Returns a context manager for the run's precision.
    """

    network: Any
    loss: Loss
    labels: Tensor
    class_count: int
    sampler: Sampler
    load_batch: Callable[[Tensor, bool], tuple[Tensor, Tensor]]
    select_rows: Callable[[Tensor, int], Tensor]
    is_phase_start: bool
    epochs_done: float
    epoch_count: int
    train_teacher: Callable[[], nn.Module]
    autocast: Callable[[], AbstractContextManager] = nullcontext

    def subsample(self, max_count: int) -> HookContext:
        """The context of at most ``max_count`` images, or two a class. Large classes thin first."""
        rows = self.select_rows(self.labels, max(max_count, 2 * self.class_count))
        return replace(
            self,
            labels=self.labels[rows],
            load_batch=lambda indices, augment: self.load_batch(rows[indices], augment),
        )

    def iter_balanced_batches(self, batch_size: int, batch_count: int) -> Iterator[Tensor]:
        """Yield augmented, normalised inputs, with every class equally likely."""
        for indices in BalancedSampler()(self.labels, batch_size * batch_count).split(batch_size):
            yield self.load_batch(indices, True)[0]

    @torch.no_grad()
    def iter_features(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield float32 features ``(B, D)`` and labels ``(B,)`` of every image, unaugmented."""
        for indices in torch.arange(len(self.labels)).split(128):
            inputs, labels = self.load_batch(indices, False)
            with self.autocast():
                features = self.network.backbone(inputs)
            yield features.float(), labels

    def compute_class_means(
        self, transform: Callable[[Tensor], Tensor] = lambda features: features
    ) -> Tensor:
        """Return each class's mean of ``transform(features)``, as ``(C, D)``."""
        sums = self.network.head.weight.new_zeros(self.network.head.weight.shape)
        for features, labels in self.iter_features():
            sums.index_add_(0, labels, transform(features))
        return sums / self.labels.bincount(minlength=self.class_count).to(sums)[:, None]


@dataclass(frozen=True)
class Batch:
    """The second argument of an objective, which returns the batch's scalar loss.

    Attributes:
        inputs: Augmented and normalised.
        labels: ``(B,)``.
        compute_loss: Maps logits ``(B, C)``, and optionally a factor ``(B,)`` for each sample,
            to this batch's term of the phase's weighted mean loss.
        augment_again: Returns another augmentation of the same images.
        fraction: ``B`` over the size of the global batch, which processes and micro-batches
            split. A term that is not computed by ``compute_loss`` must be multiplied by it.
        teacher_logits: ``(B, C)`` when distilling, and else None.
    """

    inputs: Tensor
    labels: Tensor
    compute_loss: Callable[..., Tensor]
    augment_again: Callable[[], Tensor]
    fraction: float
    teacher_logits: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class ComponentDiagnostics:
    """What a component contributes to ``metrics.json`` and the report.

    Attributes:
        logit_adjustment: Scales and shifts ``(C,)``, if it is a cross-entropy of adjusted logits.
        perturbation_totals: ``(C, 3)``: each class's number of perturbed images, and the sums
            of their distances and of their increases in loss.
        trace_perturbation: Maps a network, a loss, normalised images ``(B, 3, H, W)`` and
            labels to the images at each step of the perturbation, ``(B, steps, 3, H, W)``.
    """

    logit_adjustment: tuple[Tensor, Tensor] | None = None
    perturbation_totals: Tensor | None = None
    trace_perturbation: Callable[[nn.Module, Loss, Tensor, Tensor], Tensor] | None = None


class Component:
    """Base class of anything in a recipe that needs hooks or declares how it may be executed.

    A plain callable can fill any slot of a phase, and behaves as these defaults do. A component
    that is also an ``nn.Module`` is moved to the device, optimised and checkpointed.

    Hooks run in every process with the same random state. Of the network's parameters, they may
    modify the head's and those that the phase trains; no others are checkpointed.

    Attributes:
        capturable: Whether a CUDA graph can replay its calls: they launch the same kernels for
            the same shapes, never synchronise with the host, draw no random numbers, and read
            no Python value that changes. It is not inherited, as an override may break this.
        relative_cost: The factor by which it multiplies the time of a step.
    """

    capturable: bool = False
    relative_cost: float = 1.0

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.capturable = vars(cls).get("capturable", False)

    def on_epoch_start(self, context: HookContext) -> None:
        """Called before the phase's first step in each epoch."""

    def on_before_evaluation(self, context: HookContext) -> None:
        """Called before held-out images are predicted mid-run, and before `on_train_end`."""

    def on_train_end(self, context: HookContext) -> None:
        """Called once, on the last phase's components and then on the recipe's ``finish``."""

    def wrap_network(self, network: nn.Module, batch_size: int) -> nn.Module:
        """Return a cheaper equivalent of ``network`` for the batches that this component makes.

        ``batch_size`` is that before any perturbation. It is called in eager execution only,
        and only if the network allows its batch to be reordered.
        """
        return network

    def get_accumulators(self) -> list[Tensor]:
        """Return the buffers that hold sums over samples, to be summed over the processes."""
        return []

    def get_diagnostics(self) -> ComponentDiagnostics:
        """Called after training."""
        return ComponentDiagnostics()
