"""Builds the network that a `NetworkSpec` describes, and converts its state to and from NumPy."""

from collections.abc import Mapping

import numpy as np
import torch

from tailwise.common.errors import ConfigError
from tailwise.config import NetworkSpec
from tailwise.models.backbone import Backbone
from tailwise.models.fast import FastNet
from tailwise.models.heads import CosineHead, LinearHead
from tailwise.models.network import Network
from tailwise.models.resnet import ResNet32

_RESNET_WIDTHS = {"resnet32": 16, "resnet32-wide": 64}
_INPUT_SIZE_ERRORS = (RuntimeError, AssertionError, ValueError, ZeroDivisionError)


def create_network(spec: NetworkSpec, class_count: int, *, load_pretrained: bool) -> Network:
    """Build a network on the CPU. Random initialisation uses PyTorch's global generator.

    Args:
        spec: The architecture.
        class_count: The number of logits.
        load_pretrained: Whether to load the weights that ``spec.pretrained`` or ``spec.weights``
            requests. If false, no file is read and no connection is made.
    """
    backbone = _create_backbone(spec, load_pretrained)
    try:
        feature_count = backbone.compute_feature_count(spec.image_size)
    except _INPUT_SIZE_ERRORS:
        raise ConfigError(
            f"{spec.backbone} cannot read images of {spec.image_size} px. "
            "Pass a larger --image-size (image_size= in Python)."
        ) from None
    if spec.adapters:
        from tailwise.models.adapters import add_adapters

        add_adapters(backbone, spec.adapters, class_count)
    head = (
        CosineHead(feature_count, class_count, scale=spec.head_scale)
        if spec.head == "cosine"
        else LinearHead(feature_count, class_count)
    )
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (backbone.mean, backbone.std))
    return Network(backbone, head, mean, std, mirror=spec.mirror, nudge=spec.nudge)


def get_network_arrays(network: Network) -> dict[str, np.ndarray]:
    """Return a C-contiguous copy of each parameter and buffer, under its ``state_dict`` key."""
    return {name: tensor.cpu().numpy().copy() for name, tensor in network.state_dict().items()}


def restore_network(
    spec: NetworkSpec, class_count: int, arrays: Mapping[str, np.ndarray]
) -> Network:
    """Build a network in eval mode on the CPU, without advancing any random generator.

    Args:
        spec: The architecture.
        class_count: The number of logits.
        arrays: The result of `get_network_arrays`. The values are copied.

    Raises:
        ValueError: If ``spec`` cannot be built, or ``arrays`` has other names or shapes.
    """
    try:
        with torch.random.fork_rng([]):
            network = create_network(spec, class_count, load_pretrained=False)
    except ConfigError as error:
        raise ValueError(str(error)) from None
    state = network.state_dict()
    expected = {(name, tuple(tensor.shape)) for name, tensor in state.items()}
    actual = {(name, array.shape) for name, array in arrays.items()}
    if mismatched := sorted({name for name, _ in expected ^ actual}):
        raise ValueError(
            f"{len(mismatched)} tensors, such as {mismatched[0]}, do not fit {spec.backbone} "
            f"with {class_count} classes."
        )
    for name, tensor in state.items():
        tensor.numpy()[...] = arrays[name]
    return network.eval()


def select_image_size(backbone_name: str, requested_size: int) -> int:
    """Return ``requested_size`` if the timm models support it, or else their native size.

    Args:
        backbone_name: A timm model's name, or several joined by ``+``.
        requested_size: The side of the input in pixels.
    """
    from tailwise.models.pretrained import TimmBackbone, get_native_size

    names = backbone_name.split("+")
    native_size = max(get_native_size(name) for name in names)
    for name in names:
        try:
            backbone = TimmBackbone(name, requested_size)
            backbone.compute_feature_count(requested_size)
        except (*_INPUT_SIZE_ERRORS, ConfigError):
            return native_size
        if not backbone.is_resizable:
            return native_size
    return requested_size


def _create_backbone(spec: NetworkSpec, load_pretrained: bool) -> Backbone:
    pretrained = load_pretrained and (spec.pretrained or bool(spec.weights))
    if spec.backbone == "fast" or spec.backbone in _RESNET_WIDTHS:
        if pretrained:
            raise ConfigError(
                f"{spec.backbone} has no pretrained weights. Name a timm model with --backbone."
            )
        if spec.backbone == "fast":
            return FastNet(spec.widths, spec.image_size, spec.residual, spec.members)
        return ResNet32(_RESNET_WIDTHS[spec.backbone])
    # timm takes over a second to import, and the built-in backbones do not need it.
    from tailwise.models.pretrained import create_timm_backbone

    return create_timm_backbone(spec, pretrained)
