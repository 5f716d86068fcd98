"""The components of one phase, built from its configuration."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from tailwise.config import Phase, Recipe
from tailwise.config.recipe import PHASE_COMPONENTS
from tailwise.methods.component import Batch, Component, Loss, Sampler
from tailwise.methods.mixing import Targets
from tailwise.methods.transforms import Transform
from tailwise.training.registry import build_phase_slots


@dataclass(frozen=True)
class PhaseComponents:
    """One field for each slot of a `Phase`, with the signature that the slot requires."""

    start: Component | None
    sampler: Sampler
    augment: Transform | Callable[[Tensor], Tensor] | None
    mix: Callable[[Tensor, Tensor], tuple[Tensor, Targets]] | None
    perturb: Callable[[nn.Module, Loss, Tensor, Tensor], tuple[Tensor, Tensor]] | None
    objective: Callable[[Any, Batch], Tensor] | None
    loss: Loss
    weights: Tensor
    step: Callable[[nn.Module, Callable[[], Tensor]], Tensor]
    schedule: Callable[[float, float], float]

    @cached_property
    def declared(self) -> list[Component]:
        """The values that implement `Component`, in the order of the slots."""
        return [value for value in self._get_slots().values() if isinstance(value, Component)]

    @cached_property
    def modules(self) -> nn.ModuleDict:
        """The values that can have parameters or buffers, by slot."""
        slots = self._get_slots().items()
        return nn.ModuleDict({slot: value for slot, value in slots if isinstance(value, nn.Module)})

    @property
    def is_capturable(self) -> bool:
        """Whether every value that is called within a CUDA graph declares itself capturable."""
        captured = filter(None, (self.perturb, self.objective, self.loss, self.step))
        return all(isinstance(value, Component) and value.capturable for value in captured)

    @cached_property
    def relative_cost(self) -> float:
        """The approximate time of a step, as a multiple of a plain one."""
        return math.prod(component.relative_cost for component in self.declared)

    def apply_augmentation(self, pixels: Tensor, labels: Tensor) -> Tensor:
        """Augment ``pixels`` ``(B, 3, H, W)``. Only a `Transform` receives the ``labels``."""
        if isinstance(self.augment, Transform):
            return self.augment(pixels, labels)
        return self.augment(pixels) if self.augment else pixels

    def wrap_network(self, network: nn.Module, batch_size: int) -> nn.Module:
        """Apply each `Component.wrap_network`."""
        for component in self.declared:
            network = component.wrap_network(network, batch_size)
        return network

    def get_accumulators(self) -> list[Tensor]:
        """Concatenate each `Component.get_accumulators`."""
        return [tensor for component in self.declared for tensor in component.get_accumulators()]

    def _get_slots(self) -> dict[str, Any]:
        return {slot: getattr(self, slot) for slot in PHASE_COMPONENTS}


def build_phase(
    recipe: Recipe, phase: Phase, counts: Tensor, feature_count: int, device: torch.device
) -> PhaseComponents:
    """Build ``phase``'s components on ``device``. ``counts`` ``(C,)`` is of its images."""
    slots: dict[str, Any] = {
        slot: value.to(device) if isinstance(value, nn.Module | Tensor) else value
        for slot, value in build_phase_slots(recipe, phase, counts, feature_count).items()
    }
    if slots["weights"] is None:
        slots["weights"] = torch.ones(len(counts), device=device)
    return PhaseComponents(**slots)
