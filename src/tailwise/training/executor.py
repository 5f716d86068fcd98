"""Chooses eager, compiled or captured execution for a phase's steps."""

from collections.abc import Callable
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from tailwise.training.cuda_graphs import CUDAGraphRunner
from tailwise.training.step import NetworkSelector, Step


class StepExecutor:
    """Runs a `Step`. It owns the step's CUDA graphs, which are freed with it.

    The network's forward pass is compiled if the device context requests that. Independently,
    the step is captured if the device supports CUDA graphs and the step is capturable.
    """

    def __init__(self, step: Step) -> None:
        context = step.device_context
        self._step = step
        self._update: Callable[..., Tensor] = partial(step.update_weights, _build_selector(step))
        if context.supports_cuda_graphs and step.is_capturable:
            self._update = CUDAGraphRunner(self._update, step.state.optimizers, context.device)

    def __call__(
        self,
        raw: Tensor,
        labels: Tensor,
        divisor: Tensor | float,
        fraction: float,
        factor: float,
        teacher_logits: Tensor,
    ) -> Tensor:
        """Take one step and return its loss. See `Step.update_weights` for the arguments."""
        # Augmenting and mixing draw random numbers, so they are never captured.
        inputs, mix = self._step.preprocess(raw, labels), self._step.components.mix
        inputs, targets = mix(inputs, labels) if mix else (inputs, [(labels, 1.0)])
        return self._update(
            raw, inputs, labels, divisor, fraction, factor, teacher_logits, *chain(*targets)
        )


def _build_selector(step: Step) -> NetworkSelector:
    """Return a function from a batch size to the module that computes the batch's logits."""
    network, components = step.network, step.components
    # An objective may register hooks on the network, which compiled code would ignore.
    if components.objective:
        return lambda batch_size: network
    if step.device_context.compile:
        compiled: nn.Module = torch.compile(network, dynamic=False)  # type: ignore[assignment]
        return lambda batch_size: compiled
    if network.backbone.splits_batch_by_position:
        return lambda batch_size: network
    return partial(components.wrap_network, network)
