"""Optimiser factories. Each optimises the parameters of ``network`` that require gradients.

The optimisers are fused, which lets them skip a non-finite step without synchronising with the
host. All must be capturable in a CUDA graph, with the learning rate as a tensor.
"""

from collections import defaultdict
from collections.abc import Collection
from itertools import accumulate
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tailwise.methods import Muon


@runtime_checkable
class _DeclaresNoWeightDecay(Protocol):
    """timm's convention for naming position embeddings and class tokens."""

    def no_weight_decay(self) -> Collection[str]: ...


@runtime_checkable
class _DeclaresLayers(Protocol):
    """timm's convention for assigning parameters to layers."""

    def group_matcher(self, coarse: bool = False) -> Any: ...


def build_sgd(
    network: nn.Module,
    *,
    lr: float = 0.1,
    momentum: float = 0.9,
    weight_decay: float = 0.0,
    decay_biases: bool = True,
    layer_decay: float = 1.0,
) -> list[Optimizer]:
    """SGD. For ``decay_biases`` and ``layer_decay``, see `group_parameters`."""
    groups = group_parameters(network, lr, weight_decay, decay_biases, layer_decay)
    optimizer = torch.optim.SGD(groups, lr, momentum, fused=_supports_fused(network))
    # The fused kernel leaves its own buffers uninitialised if the first step is skipped.
    for parameter in _get_trainable_parameters(network).values() if momentum else ():
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return [optimizer]


def build_adamw(
    network: nn.Module,
    *,
    lr: float = 1e-3,
    weight_decay: float = 0.05,
    layer_decay: float = 1.0,
    head_lr: float | None = None,
    beta2: float = 0.999,
) -> list[Optimizer]:
    """AdamW that decays no bias, norm or embedding.

    For ``layer_decay`` and ``head_lr``, see `group_parameters`.
    """
    groups = group_parameters(network, lr, weight_decay, False, layer_decay, head_lr)
    return [torch.optim.AdamW(groups, lr, (0.9, beta2), fused=_supports_fused(network))]


def build_muon(
    network: nn.Module,
    dtype: torch.dtype,
    *,
    lr: float = 0.08,
    momentum: float = 0.85,
    head_lr: float = 0.003,
    bias_lr: float = 0.004,
) -> list[Optimizer]:
    """Muon for the backbone's convolutions, which batch norm must follow; Adam for the rest."""
    named = _get_trainable_parameters(network)
    backbone = [named.pop(name) for name in list(named) if name.startswith("backbone.")]
    adam_groups = [
        {"params": list(named.values()), "lr": head_lr},
        {"params": [parameter for parameter in backbone if parameter.ndim != 4], "lr": bias_lr},
    ]
    adam = torch.optim.Adam(adam_groups, betas=(0.85, 0.99), fused=_supports_fused(network))
    filters = [parameter for parameter in backbone if parameter.ndim == 4]
    return [Muon(filters, lr=lr, momentum=momentum, dtype=dtype), adam] if filters else [adam]


def group_parameters(
    network: nn.Module,
    lr: float,
    weight_decay: float,
    decay_biases: bool,
    layer_decay: float,
    head_lr: float | None = None,
) -> list[dict[str, Any]]:
    """Return parameter groups, those with the full learning rate first.

    Args:
        network: Its frozen parameters are omitted.
        lr: The learning rate of the head.
        weight_decay: That of weight matrices and filters.
        decay_biases: Whether ``weight_decay`` also applies to biases, norms, position
            embeddings and class tokens.
        layer_decay: The ratio of each layer's learning rate to that of the next layer.
        head_lr: Replaces ``lr`` for the head alone.
    """
    if not 0 < layer_decay <= 1:
        raise ValueError(f"layer_decay must be in (0, 1], got {layer_decay}")
    depths = _compute_depths(network) if layer_decay < 1 or head_lr else {}
    embeddings = {
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in network.named_modules()
        if isinstance(module, _DeclaresNoWeightDecay)
        for name in module.no_weight_decay()
    }
    groups = defaultdict(list)
    for name, parameter in _get_trainable_parameters(network).items():
        is_exempt = not decay_biases and (parameter.ndim <= 1 or name in embeddings)
        groups[depths.get(name, 0), is_exempt].append(parameter)
    return [
        {
            "params": groups[depth, is_exempt],
            "lr": head_lr if head_lr and not depth else lr * layer_decay**depth,
            "weight_decay": 0.0 if is_exempt else weight_decay,
        }
        for depth, is_exempt in sorted(groups)
    ]


def _compute_depths(network: nn.Module) -> dict[str, int]:
    """The number of layers from each backbone parameter to the logits, by name.

    A layer of a timm model is one of its blocks. In other backbones each filter starts a layer.
    """
    models: list[dict[str, int]] = []
    for prefix, module in network.named_modules():
        if isinstance(module, _DeclaresLayers):
            from timm.models import group_parameters as assign_layers  # slow to import

            matcher = module.group_matcher(coarse=False)
            layers = assign_layers(network.get_submodule(prefix), matcher, reverse=True)
            models.append({f"{prefix}.{name}": layer for name, layer in layers.items()})
    if not models:
        backbone = [item for item in network.named_parameters() if item[0].startswith("backbone.")]
        indices = accumulate(int(parameter.ndim > 1) for _, parameter in backbone)
        models.append({name: index for (name, _), index in zip(backbone, indices, strict=True)})
    depths: dict[str, int] = {}
    for layers in models:
        head_layer = max(layers.values(), default=0) + 1
        depths |= {name: head_layer - layer for name, layer in layers.items()}
    return depths


def _get_trainable_parameters(network: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in network.named_parameters() if value.requires_grad}


def _supports_fused(network: nn.Module) -> bool:
    """The fused kernels of MPS do not take a gradient scaler's arguments."""
    return next(network.parameters()).device.type != "mps"
