"""Backbones from timm, alone or concatenated."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.layers import get_spatial_dim
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from tailwise.common.errors import ConfigError
from tailwise.config import NetworkSpec
from tailwise.models.backbone import Backbone
from tailwise.models.weight_files import (
    DownloadError,
    fetch_published_weights,
    find_weights_files,
    format_download_advice,
    get_pretrained_config,
    summarize_error,
)
from tailwise.models.weight_loading import create_model_from_file


class TimmBackbone(Backbone):
    """One timm model without its head.

    A ViT's features are its class token and its mean patch token. A model that returns feature
    maps or tokens is average-pooled.

    Args:
        name: The timm model.
        image_size: The side of the input in pixels.
        weights: A user's file, which must fit the model exactly.
        pretrained: Whether, without ``weights``, to load the published weights.
        depth: How many of a ViT's blocks are kept. None keeps all.
        max_pool: Whether a ViT's features also have the maximum over the patch tokens, which a
            small region can change.
    """

    def __init__(
        self,
        name: str,
        image_size: int,
        *,
        weights: Path | None = None,
        pretrained: bool = False,
        depth: int | None = None,
        max_pool: bool = False,
    ) -> None:
        super().__init__()
        config = get_pretrained_config(name)
        self.name, self.mean, self.std = name, config.mean, config.std
        options: dict[str, Any] = {"num_classes": 0}
        if config.fixed_input_size:
            options["img_size"] = image_size
        self.model: Any = _create_model(name, image_size, weights, pretrained, options)
        # Of the models made for one size, only these have their weights resized on loading.
        self.is_resizable = not config.fixed_input_size or isinstance(self.model, VisionTransformer)
        self.input_size, self.max_pool = image_size, max_pool
        if isinstance(self.model, VisionTransformer):
            embedding: Any = self.model.patch_embed
            # A ViT would ignore the pixels beyond its last whole patch.
            self.input_size -= image_size % embedding.patch_size[0]
            embedding.strict_img_size = False
            if depth is not None and not 1 <= depth <= len(self.model.blocks):
                raise ConfigError(
                    f"depth must be from 1 to {len(self.model.blocks)} for {name}, got {depth}."
                )
            self.model.blocks = self.model.blocks[:depth]
        elif depth is not None or max_pool:
            raise ConfigError(f"depth and max_pool need a vision transformer, and {name} is none.")

    def get_middle_layer(self) -> nn.Module:
        return getattr(self.model, "layer2", None) or super().get_middle_layer()

    def get_last_blocks(self) -> list[nn.Module]:
        if not isinstance(self.model, VisionTransformer):
            return super().get_last_blocks()
        blocks = list(self.model.blocks)
        return [*blocks[len(blocks) // 2 :], self.model.norm, self.model.fc_norm]

    def forward(self, images: Tensor) -> Tensor:
        if not isinstance(self.model, VisionTransformer):
            return self._pool_output(self.model(images))
        if images.shape[-1] != self.input_size:
            images = F.interpolate(images, size=(self.input_size,) * 2, mode="bilinear")
        return self.pool_tokens(self.model.forward_features(images))

    def pool_tokens(self, tokens: Tensor) -> Tensor:
        """Map a ViT's normalised tokens ``(N, L, W)`` to features ``(N, D)``."""
        patches = tokens[:, self.model.num_prefix_tokens :]
        features = [self._pool_output(self.model.forward_head(tokens)), patches.mean(dim=1)]
        return torch.cat([*features, patches.amax(dim=1)] if self.max_pool else features, dim=1)

    def _pool_output(self, output: object) -> Tensor:
        if not isinstance(output, Tensor) or not 2 <= output.ndim <= 4:
            raise ConfigError(
                f"{self.name} returns neither features nor one feature map. "
                "Name another timm model with --backbone."
            )
        if output.ndim == 2:
            return output
        layout = "NLC" if output.ndim == 3 else getattr(self.model, "output_fmt", "NCHW")
        return output.mean(dim=get_spatial_dim(layout))


class ConcatBackbone(Backbone):
    """Concatenates several backbones' features. Takes input normalised for the first."""

    scales: Tensor
    shifts: Tensor

    def __init__(self, members: Sequence[TimmBackbone]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.name = "+".join(member.name for member in members)
        self.mean, self.std = members[0].mean, members[0].std
        means = torch.tensor([member.mean for member in members]).view(-1, 3, 1, 1)
        stds = torch.tensor([member.std for member in members]).view(-1, 3, 1, 1)
        self.register_buffer("scales", stds[0] / stds)
        self.register_buffer("shifts", (means[0] - means) / stds)

    def forward(self, images: Tensor) -> Tensor:
        features = [
            member(images * self.scales[index] + self.shifts[index])
            for index, member in enumerate(self.members)
        ]
        return torch.cat(features, dim=1)


def create_timm_backbone(spec: NetworkSpec, pretrained: bool) -> Backbone:
    """Build the backbone; if ``pretrained``, with ``spec.weights`` or the published weights."""
    names = spec.backbone.split("+")
    files: Sequence[Path | None] = [None] * len(names)
    if pretrained and spec.weights:
        files = find_weights_files(spec.backbone, spec.weights)
    try:
        members = [
            TimmBackbone(
                name, spec.image_size, weights=file, pretrained=pretrained, depth=spec.depth,
                max_pool=spec.max_pool,
            )
            for name, file in zip(names, files, strict=True)
        ]  # fmt: skip
    except DownloadError as error:
        raise DownloadError(
            f"{error} {format_download_advice(spec.backbone)} "
            "--from-scratch (from_scratch=True) needs no download."
        ) from None
    return members[0] if len(members) == 1 else ConcatBackbone(members)


def get_native_size(model_name: str) -> int:
    """Return the input side, in pixels, at which the model was pretrained."""
    return get_pretrained_config(model_name).input_size[-1]


def _create_model(
    name: str, image_size: int, weights: Path | None, pretrained: bool, options: dict[str, Any]
) -> nn.Module:
    try:
        if weights:
            return create_model_from_file(name, weights, options)
        if not pretrained:
            return timm.create_model(name, **options)
        overlay = {"file": str(fetch_published_weights(name)), "custom_load": False}
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **options)
    except ConfigError:
        raise
    except Exception as error:  # timm's models and the weight formats share no base class
        source = " from its cached download" if pretrained and not weights else ""
        raise ConfigError(
            f"{name} cannot be built{source} at {image_size} px ({summarize_error(error)})."
        ) from None
