"""The interface between a feature extractor and the code that trains it."""

import torch
from torch import Tensor, nn

from tailwise.common.errors import ConfigError


class Adapter(nn.Sequential):
    """A small trainable branch that is added to a frozen backbone."""


class Backbone(nn.Module):
    """Maps normalised images ``(N, 3, H, W)`` to features ``(N, D)``.

    Attributes:
        name: The architecture. With the weights, it determines the features.
        mean: The mean of each channel that normalisation subtracts. CIFAR-10's by default.
        std: The standard deviation of each channel that normalisation divides by.
        capturable: Whether a training step always launches the same kernels, draws no random
            numbers and never synchronises with the host, so that a CUDA graph can capture it.
        splits_batch_by_position: Whether, in training, an image's index in the batch decides
            which parameters process it. Such a batch must not be reordered or deduplicated.
        initialization_image_count: How many training images `initialize_from_images` requires.
    """

    name: str = ""
    mean: tuple[float, ...] = (0.4914, 0.4822, 0.4465)
    std: tuple[float, ...] = (0.2023, 0.1994, 0.2010)
    capturable: bool = False
    splits_batch_by_position: bool = False
    initialization_image_count: int = 0

    @torch.no_grad()
    def compute_feature_count(self, image_size: int) -> int:
        """Return ``D`` from one forward pass in eval mode, which fails at an unsupported size."""
        return self.eval()(torch.zeros(1, 3, image_size, image_size)).shape[1]

    def initialize_from_images(self, images: Tensor) -> list[Tensor]:
        """Run the data-dependent initialisation on normalised ``images`` ``(N, 3, H, W)``.

        Returns:
            The tensors that were set. Their values can differ between machines, so a
            distributed run must broadcast them.
        """
        return []

    def get_middle_layer(self) -> nn.Module:
        """Return the module that ends the second stage, whose output is ``(N, C, H, W)``."""
        raise ConfigError(
            "This method needs a ResNet or the fast network as --backbone, with members = 1."
        )

    def get_last_blocks(self) -> list[nn.Module]:
        """Return the later half of a transformer's blocks, and its final normalisation."""
        raise ConfigError(
            f'train = "last-blocks" needs one vision transformer as --backbone, not {self.name}.'
        )

    def get_adapters(self) -> list[Adapter]:
        """Return the adapters that were added to this backbone, in the order of its layers."""
        return [module for module in self.modules() if isinstance(module, Adapter)]


class IdentityBackbone(Backbone):
    """Returns its input, for a head that trains on precomputed features ``(N, D)``."""

    name = "identity"

    def forward(self, features: Tensor) -> Tensor:
        return features
