"""A shallow, wide network that learns in few epochs, after airbench (Jordan 2024)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tailwise.models.backbone import Backbone
from tailwise.models.ensemble import Ensemble

_WHITENING_PIXEL_COUNT = 1_023_000


def _create_convolution(in_channels: int, out_channels: int) -> nn.Conv2d:
    layer = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    # Starting near the identity lets the signal reach the head from the first step.
    nn.init.dirac_(layer.weight[:in_channels])
    return layer


class _ShiftedNorm(nn.BatchNorm2d):
    """Batch norm with its scale fixed at 1, which the next convolution could undo anyway."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, momentum=0.2)
        del self.weight
        self.register_buffer("weight", torch.ones(channels))


class _Residual(nn.Sequential):
    def forward(self, feature_maps: Tensor) -> Tensor:
        return feature_maps + super().forward(feature_maps)


def _create_stages(widths: Sequence[int], residual: bool) -> nn.Sequential:
    layers: list[nn.Module] = []
    for in_channels, out_channels in pairwise(widths):
        layers += [
            _create_convolution(in_channels, out_channels),
            nn.MaxPool2d(2),
            _ShiftedNorm(out_channels),
        ]
        inner = [_create_convolution(out_channels, out_channels), _ShiftedNorm(out_channels)]
        if residual:
            extra_layers = [
                nn.SiLU(),
                _create_convolution(out_channels, out_channels),
                _ShiftedNorm(out_channels),
            ]
            inner = [_Residual(*inner, *extra_layers)]
        layers += [nn.SiLU(), *inner, nn.SiLU()]
    return nn.Sequential(*layers)


class FastNet(Backbone):
    """A fixed whitening convolution, followed by one pooling stage for each width.

    Args:
        widths: The channel count of each stage.
        image_size: The side of the input in pixels.
        residual: Whether each stage has a third convolution and a shortcut.
        members: The number of ensemble members, which share the whitening convolution.
    """

    name = "fast"
    capturable = True
    weight: Tensor

    def __init__(
        self, widths: Sequence[int], image_size: int, residual: bool = False, members: int = 1
    ) -> None:
        super().__init__()
        # Larger images get larger patches, so that the rest costs the same at any size.
        self.stride = max(1, image_size // 32)
        patch = max(2, self.stride)
        self.register_buffer("weight", torch.zeros(6 * patch**2, 3, patch, patch))
        stacks = [_create_stages((len(self.weight), *widths), residual) for _ in range(members)]
        self.layers = stacks[0] if members == 1 else Ensemble(stacks)
        self.splits_batch_by_position = members > 1
        self.initialization_image_count = _WHITENING_PIXEL_COUNT // image_size**2 + 1
        self._middle_index = len(stacks[0]) // len(widths) * max(1, len(widths) - 1) - 1
        self.output_scale = 4 / widths[-1] ** 0.5

    def get_middle_layer(self) -> nn.Module:
        if self.splits_batch_by_position:
            return super().get_middle_layer()
        return self.layers[self._middle_index]

    @torch.no_grad()
    def initialize_from_images(self, images: Tensor) -> list[Tensor]:
        """Set the first convolution so that it decorrelates the patches of ``images``."""
        patch = self.weight.shape[-1]
        patches = F.unfold(images.cpu(), patch, stride=patch).transpose(1, 2).flatten(0, 1)
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        filters = (directions / (variances.clamp(min=0) + 5e-4).sqrt()).T.view(-1, 3, patch, patch)
        self.weight.copy_(torch.cat([filters, -filters]))
        return [self.weight]

    def forward(self, images: Tensor) -> Tensor:
        feature_maps = self.layers(F.silu(F.conv2d(images, self.weight, stride=self.stride)))
        return feature_maps.movedim(1, 3).amax(dim=(1, 2)) * self.output_scale
