"""Heat maps from the gradients of a network's later layers.

A position's value is gradient · (activation - the image's mean activation): to first order, what
the target would lose if that position were like the rest of the image. It is HiResCAM (Draelos and
Carin 2020) with centred activations, averaged over several layers, since a CNN's last layer is too
coarse and a ViT's has already moved its evidence to the class token.
"""

import math
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tailwise.models.ensemble import Ensemble
from tailwise.models.network import Network
from tailwise.training.device import DeviceContext

_MIN_LAYER_COUNT = 3
_PIXEL_GRID_SIZE = 14  # for a backbone whose layers have no known spatial layout


def compute_heat_map(
    network: Network, pixels: np.ndarray, class_weights: np.ndarray, device_context: DeviceContext
) -> np.ndarray:
    """Return float32 ``(S, S)`` in [0, 1]: the evidence for the target, relative to its maximum.

    Args:
        network: Moved to the device and left in eval mode.
        pixels: One image as uint8 ``(S, S, 3)``.
        class_weights: ``(C,)``. The target is their dot product with the logits.
        device_context: The device, in float32.
    """
    network = device_context.prepare_module(network).eval()
    members = getattr(network.backbone, "members", [network.backbone])
    records: list[tuple[Any, Tensor]] = []  # each with the backbone member that it belongs to
    with ExitStack() as stack, device_context.inference_context(), torch.enable_grad():
        for member in members:

            def record_output(_: nn.Module, __: Any, output: Any, member: Any = member) -> None:
                if isinstance(output, Tensor) and output.ndim in (3, 4) and len(output) == 1:
                    records.append((member, output))

            for layer in _select_layers(member):
                stack.enter_context(layer.register_forward_hook(record_output))
        image = network.normalise(device_context.to_float_input(pixels[None].copy()))
        logits = network(image.requires_grad_())[0]
        target = logits @ device_context.to_device(class_weights).float()
        outputs = [output for _, output in records] or [image]
        gradients = torch.autograd.grad(target, outputs, materialize_grads=True)
    grids = [
        _compute_relevance(*(_to_feature_map(t.detach(), member) for t in (output, gradient)))
        for (member, output), gradient in zip(records, gradients, strict=False)
    ] or [
        F.adaptive_avg_pool2d(
            _compute_relevance(image.detach(), *gradients).abs(), _PIXEL_GRID_SIZE
        )
    ]
    heat_map = torch.stack(
        [F.interpolate(grid, pixels.shape[:2], mode="bilinear") for grid in grids]
    )
    heat_map = heat_map.sum(dim=0)[0, 0]
    # Layer norm saturates on a dominant token, whose evidence then shows as an offset elsewhere.
    heat_map = (heat_map - heat_map.median().clamp(max=0)).relu()
    return (heat_map / heat_map.max().clamp(min=torch.finfo(heat_map.dtype).tiny)).numpy()


def _select_layers(backbone: Any) -> list[nn.Module]:
    if model := getattr(backbone, "model", None):  # timm lists its stages, or a ViT's blocks
        if hasattr(model, "unroll"):  # Hiera's tokens are not in row-major order
            return []
        names = [entry["module"] for entry in getattr(model, "feature_info", [])]
        modules = dict(model.named_modules())
        present = [modules[name] for name in names if name in modules]  # `depth` removes blocks
        return present[-max(_MIN_LAYER_COUNT, len(present) // 2) :]
    layers = getattr(backbone, "layers", nn.Sequential())
    stacks: Any = layers if isinstance(layers, Ensemble) else [layers]
    return [layer for stack in stacks for layer in stack[len(stack) // 3 :]]


def _to_feature_map(values: Tensor, backbone: Any) -> Tensor:
    """Return ``(1, K, H, W)`` from that, from ``(1, H, W, K)`` or from tokens ``(1, L, K)``."""
    model = getattr(backbone, "model", None)
    if values.ndim == 4:
        return values.movedim(3, 1) if getattr(model, "output_fmt", "") == "NHWC" else values
    # Class and register tokens precede the patches.
    side = math.isqrt(values.shape[1] - getattr(model, "num_prefix_tokens", 0))
    return values[:, -(side**2) :].mT.unflatten(2, (side, side))


def _compute_relevance(activations: Tensor, gradients: Tensor) -> Tensor:
    """Return ``(1, 1, H, W)`` on the host, per unit of area, so that layers can be added."""
    centred = activations - activations.mean(dim=(2, 3), keepdim=True)
    relevance = (gradients * centred).sum(dim=1, keepdim=True)
    return relevance.cpu() * relevance.numel()
