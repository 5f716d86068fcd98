"""What a trainer changes as it runs, and its conversion to and from a checkpoint."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tailwise.common.errors import ConfigError
from tailwise.config import Recipe
from tailwise.models.network import Network
from tailwise.training.checkpoint import Snapshot, add_prefix, strip_prefix
from tailwise.training.device import DeviceContext
from tailwise.training.registry import build_component

# "epoch" and "phase" (from 1), "lr", "loss", "seconds", and the callbacks' metrics.
type HistoryRow = dict[str, Any]


@dataclass(kw_only=True)
class TrainingState:
    """The mutable state of a run.

    Attributes:
        network: The network that is trained.
        phase_modules: For each phase, its components that are modules.
        phase_parameters: For each phase, the network's parameters that it may change.
        optimizers: Of the network, then of the phases' modules.
        scaler: Scales the loss and skips non-finite steps.
        history: One row for each finished `EpochSegment`.
        held_out_logits: ``(N, C)``, once the last hold-out phase has ended.
        held_out_features: ``(N, D)``, of the same rows and from the same moment.
    """

    network: nn.Module
    phase_modules: list[nn.ModuleDict]
    phase_parameters: list[set[nn.Parameter]]
    optimizers: list[Optimizer]
    scaler: torch.amp.GradScaler
    history: list[HistoryRow] = field(default_factory=list)
    held_out_logits: Tensor | None = None
    held_out_features: Tensor | None = None

    def __post_init__(self) -> None:
        self._groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        self.base_learning_rates: list[float] = [group["lr"] for group in self._groups]

    def scale_learning_rates(self, factor: Tensor | float) -> None:
        """Set each parameter group's learning rate to ``factor`` times its initial one."""
        for group, base_rate in zip(self._groups, self.base_learning_rates, strict=True):
            group["lr"] = base_rate * factor

    def create_snapshot(self) -> Snapshot:
        """Return all buffers, and the parameters that the phases so far may have changed.

        It does not depend on later phases, so any recipe with the same beginning can restore it.
        """
        tensors: dict[str, Tensor] = {}
        unchanged = self._get_unchanged_names()
        for prefix, module in self._get_modules().items():
            tensors |= add_prefix(prefix, module.state_dict())
        for name, (optimizer, parameter) in self._get_optimized_parameters().items():
            if name not in unchanged:
                tensors |= add_prefix(f"optimizer.{name}", optimizer.state.get(parameter, {}))
        if self.held_out_logits is not None:
            tensors["held_out_logits"] = self.held_out_logits
        if self.held_out_features is not None:
            tensors["held_out_features"] = self.held_out_features
        tensors = {name: tensor for name, tensor in tensors.items() if name not in unchanged}
        return tensors, {"history": self.history, "scaler": self.scaler.state_dict()}

    def restore_snapshot(self, snapshot: Snapshot) -> None:
        """Load the result of `create_snapshot`. Parameters that it omits keep their values."""
        tensors, metadata = snapshot
        self.history, self.held_out_logits = metadata["history"], tensors.get("held_out_logits")
        self.held_out_features = tensors.get("held_out_features")
        self.scaler.load_state_dict(metadata["scaler"])
        unchanged = self._get_unchanged_names()
        current = add_prefix("network", self.network.state_dict())
        tensors = {name: current[name] for name in unchanged} | tensors
        for prefix, module in self._get_modules().items():
            module.load_state_dict(strip_prefix(prefix, tensors))
        optimized = self._get_optimized_parameters()
        for key, value in strip_prefix("optimizer", tensors).items():
            name, _, entry = key.rpartition(".")
            if name not in optimized:  # a head that only the snapshot's recipe trains, later
                continue
            optimizer, parameter = optimized[name]
            # Fused kernels traverse a parameter and its state in memory order.
            layout = parameter if value.shape == parameter.shape else value
            restored = torch.empty_like(layout, device=parameter.device).copy_(value)
            optimizer.state[parameter][entry] = restored

    def _get_modules(self) -> dict[str, nn.Module]:
        started = self.phase_modules[: self.history[-1]["phase"]]
        phases = {f"phase{index}": modules for index, modules in enumerate(started)}
        return {"network": self.network, **phases}

    def _get_unchanged_names(self) -> set[str]:
        changed = set().union(*self.phase_parameters[: self.history[-1]["phase"]])
        named = self.network.named_parameters("network", remove_duplicate=False)
        return {name for name, parameter in named if parameter not in changed}

    def _get_optimized_parameters(self) -> dict[str, tuple[Optimizer, Tensor]]:
        owners = {
            parameter: optimizer
            for optimizer in self.optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        return {
            name: (owners[parameter], parameter)
            for prefix, module in self._get_modules().items()
            for name, parameter in module.named_parameters(prefix)
            if parameter in owners
        }


def create_training_state(
    network: Network, recipe: Recipe, phase_modules: list[nn.ModuleDict], context: DeviceContext
) -> TrainingState:
    """Freeze the parameters that no phase of ``recipe`` trains, and optimise the others."""
    network.requires_grad_(False)
    phase_parameters = []
    for phase in recipe.phases:
        trained = nn.ModuleList(network.get_trainable_modules(phase.train)).requires_grad_(True)
        # Hooks may modify the head in any phase.
        phase_parameters.append({*trained.parameters(), *network.head.parameters()})
    optimizers = [
        optimizer
        for module in (network, *phase_modules)
        if any(parameter.requires_grad for parameter in module.parameters())
        for optimizer in build_component(
            "optimizer", recipe.optimizer, network=module, dtype=context.dtype
        )
    ]
    if not optimizers:
        raise ConfigError(f'{recipe.name} trains no parameter. Set `train` to "head" or "all".')
    return TrainingState(
        network=network,
        phase_modules=phase_modules,
        phase_parameters=phase_parameters,
        optimizers=optimizers,
        scaler=context.create_scaler(),
    )
