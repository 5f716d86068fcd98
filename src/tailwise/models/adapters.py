"""Parameter-efficient fine-tuning: AdaptFormer, as in LIFT (Shi et al. 2024), and LoRA."""

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase
from types import SimpleNamespace
from typing import Any

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from tailwise.common.errors import ConfigError
from tailwise.config.recipe import AdapterConfig
from tailwise.models.backbone import Adapter, Backbone

_DEFAULT_LORA_RANK = 8
_DEFAULT_LORA_TARGETS = ("qkv", "q_proj", "v_proj")


class BottleneckAdapter(Adapter):
    """Layer norm and a two-layer MLP of hidden width ``rank``, times a learned scale."""

    def __init__(self, width: int, rank: int) -> None:
        up_projection = nn.Linear(rank, width)
        for parameter in up_projection.parameters():  # training starts from the pretrained function
            nn.init.zeros_(parameter)
        super().__init__(nn.LayerNorm(width), nn.Linear(width, rank), nn.ReLU(), up_projection)
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.scale * super().forward(tokens)


class AdaptedBlock(nn.Module):
    """A timm transformer block with a `BottleneckAdapter` in parallel to its MLP branch."""

    def __init__(self, block: Any, rank: int) -> None:
        super().__init__()
        self.block = block
        self.adapter = BottleneckAdapter(block.attn.proj.out_features, rank)

    def forward(self, tokens: Tensor, **options: Any) -> Tensor:
        # The adapter reads the input of `norm2` and bypasses `ls2`, so timm's forward gets all
        # three as its `mlp`. Replacing the submodules themselves would rename the saved tensors.
        branch = {"norm2": _return_input, "mlp": self._run_mlp_branch, "ls2": _return_input}
        layers: Any = SimpleNamespace(**{**self.block._modules, **branch})
        return Block.forward(layers, tokens, **options)

    def _run_mlp_branch(self, tokens: Tensor) -> Tensor:
        block = self.block
        return block.ls2(block.mlp(block.norm2(tokens))) + self.adapter(tokens)


class LowRankUpdate(Adapter):
    """LoRA (Hu et al. 2022): maps a weight ``W`` to ``W + B A``, where ``B`` starts at zero.

    It is a parametrization because some timm models read ``weight`` without calling the layer.
    """

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__(
            nn.Linear(layer.in_features, rank, bias=False),
            nn.Linear(rank, layer.out_features, bias=False),
        )
        nn.init.zeros_(self.get_parameter("1.weight"))

    def forward(self, weight: Tensor) -> Tensor:
        down_projection, up_projection = self.parameters()
        return weight + up_projection @ down_projection


def add_adapters(backbone: Backbone, config: AdapterConfig, class_count: int) -> None:
    """Insert adapters in place. The backbone computes the same function until they are trained.

    Args:
        backbone: The backbone, with its pretrained weights already loaded.
        config: The kind, the rank and the target modules.
        class_count: Sets AdaptFormer's default rank: LIFT's ``2 ** floor(log2(C / 24))``,
            which keeps a 12-block ViT's adapters smaller than its head, and at least 1.
    """
    if config.kind == "lora":
        for layer in _find_targets(backbone, config, nn.Linear, _DEFAULT_LORA_TARGETS).values():
            update = LowRankUpdate(layer, resolve_rank(config, class_count))
            register_parametrization(layer, "weight", update)
        return
    rank = resolve_rank(config, class_count)
    for name, block in _find_targets(backbone, config, Block, ("*",)).items():
        backbone.set_submodule(name, AdaptedBlock(block, rank))


def resolve_rank(config: AdapterConfig, class_count: int) -> int:
    """Return ``config.rank``, or its default; see `add_adapters`."""
    if config.kind == "lora":
        return config.rank or _DEFAULT_LORA_RANK
    return config.rank or 2 ** max(0, math.floor(math.log2(class_count / 24)))


def _find_targets[Module: nn.Module](
    backbone: Backbone,
    config: AdapterConfig,
    module_class: type[Module],
    default_patterns: Sequence[str],
) -> dict[str, Module]:
    """Return the modules of exactly ``module_class`` whose dotted name ends in a glob pattern."""
    candidates = {
        name: module for name, module in backbone.named_modules() if type(module) is module_class
    }
    matches = {
        pattern: {name for name in candidates if fnmatchcase(f".{name}", f"*.{pattern}")}
        for pattern in config.target_modules or default_patterns
    }
    for pattern in config.target_modules:
        if candidates and not matches[pattern]:
            raise ConfigError(
                f"adapters.target_modules has {pattern!r}, which matches no "
                f"{module_class.__name__} of {backbone.name}. Use the end of a name such as "
                f"{next(iter(candidates))!r}."
            )
    if not (names := set[str]().union(*matches.values())):
        raise ConfigError(
            f"Adapters of kind {config.kind} need a plain vision transformer, and "
            f"{backbone.name} is none. Name one with --backbone."
        )
    return {name: module for name, module in candidates.items() if name in names}


def _return_input(tokens: Tensor) -> Tensor:
    return tokens
