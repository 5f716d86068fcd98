"""The CIFAR ResNet-32 of He et al. (2016), which the long-tail papers share."""

from itertools import pairwise
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from tailwise.models.backbone import Backbone


def _to_channels_last(feature_maps: Tensor) -> Tensor:
    """Return an NHWC view, whose slices and means have gradients in channels-last format."""
    return feature_maps.movedim(1, 3)


def _convolve_and_normalise(convolution: Any, norm: Any, feature_maps: Tensor) -> Tensor:
    """In eval mode, fold ``norm`` into the weights: DRA's ascent saves two kernels per layer."""
    if norm.training:
        return norm(convolution(feature_maps))
    gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
    weight, bias = convolution.weight * gain.view(-1, 1, 1, 1), norm.bias - gain * norm.running_mean
    return F.conv2d(feature_maps, weight, bias, convolution.stride, convolution.padding)


class _Block(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.added_channels = out_channels - in_channels
        self.body = nn.Sequential(
            nn.Conv2d(
                in_channels,
                out_channels,
                3,
                stride=out_channels // in_channels,
                padding=1,
                bias=False,
            ),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(out_channels),
        )

    def forward(self, feature_maps: Tensor) -> Tensor:
        first, first_norm, relu, second, second_norm = self.body
        result = relu(_convolve_and_normalise(first, first_norm, feature_maps))
        result = _convolve_and_normalise(second, second_norm, result)
        if self.added_channels:  # the paper's option A: no weights in the shortcut
            subsampled = _to_channels_last(feature_maps)[:, ::2, ::2]
            feature_maps = F.pad(subsampled, [self.added_channels // 2] * 2).movedim(3, 1)
        return result.add_(feature_maps).relu_()


class ResNet32(Backbone):
    """Three stages of five blocks, with ``width``, twice and four times as many channels."""

    name = "resnet32"
    capturable = True

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        widths = [width] * 6 + [2 * width] * 5 + [4 * width] * 5
        self.layers = nn.Sequential(
            nn.Conv2d(3, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            *(_Block(in_channels, out_channels) for in_channels, out_channels in pairwise(widths)),
        )
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight)

    def get_middle_layer(self) -> nn.Module:
        return self.layers[12]

    def forward(self, images: Tensor) -> Tensor:
        return _to_channels_last(self.layers(images)).mean(dim=(1, 2))
