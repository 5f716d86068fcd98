"""Random augmentations of whole batches of float ``(B, 3, H, W)`` pixels in 0..1, on any device."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tailwise.methods import image_ops
from tailwise.methods.component import Component
from tailwise.methods.counts import Counts

DISTORT_OPERATIONS = (
    "flip",
    "shift",
    "zoom",
    "turn",
    "sharpen",
    "tint",
    "saturation",
    "contrast",
    "brightness",
)


class Transform(Component, nn.Module):
    """Base class of the built-in augmentations, which also receive the batch's labels."""

    def forward(self, pixels: Tensor, labels: Tensor | None = None) -> Tensor:
        """Augment float ``pixels`` ``(B, 3, H, W)`` in 0..1; ``labels`` is ``(B,)``."""
        raise NotImplementedError


class CropFlip(Transform):
    """The papers' CIFAR augmentation: zero ``padding``, a random crop and a random ``flip``."""

    def __init__(self, *, padding: int = 4, flip: bool = True) -> None:
        super().__init__()
        self.padding, self.flip = padding, flip

    def forward(self, pixels: Tensor, labels: Tensor | None = None) -> Tensor:
        count, channels, side, _ = pixels.shape
        padded = F.pad(pixels.permute(0, 2, 3, 1), (0, 0, *[self.padding] * 4))
        padded_side = side + 2 * self.padding
        offsets = torch.arange(side, device=pixels.device)
        top, left = torch.randint(2 * self.padding + 1, (2, count, 1), device=pixels.device)
        is_flipped = _sample_flip_signs(pixels, self.flip)[:, None] < 0
        rows = torch.arange(count, device=pixels.device)[:, None] * padded_side + top + offsets
        columns = left + torch.where(is_flipped, side - 1 - offsets, offsets)
        indices = (rows[:, :, None] * padded_side + columns[:, None, :]).flatten()
        cropped = padded.reshape(-1, channels).index_select(0, indices)
        return cropped.view(count, side, side, channels).permute(0, 3, 1, 2)


class AutoAugment(CropFlip):
    """DDC's strong augmentation: crop, flip, the CIFAR-10 AutoAugment policy, and Cutout.

    A batch is split into ``groups`` chunks that each sample one sub-policy, which avoids a loop
    over images. ``cutout`` is a fraction of the side.
    """

    def __init__(self, *, cutout: float = 0.5, groups: int = 16) -> None:
        super().__init__()
        from torchvision.transforms import v2  # slow to import, and only needed here

        self.cutout, self.groups = cutout, groups
        self.policy = v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10, fill=128)

    def forward(self, pixels: Tensor, labels: Tensor | None = None) -> Tensor:
        quantized = (super().forward(pixels) * 255).round().byte().contiguous()
        augmented = torch.cat([self.policy(group) for group in quantized.chunk(self.groups)])
        return _apply_cutout(augmented / 255, self.cutout, 0.0)


class ResizedCrop(Transform):
    """The ImageNet augmentation: a crop of random area and aspect ratio, resized to ``size``.

    A crop that would not fit is clipped to the image, where torchvision samples again.
    """

    def __init__(
        self, size: int, *, min_area: float = 0.08, jitter: float = 0.0, flip: bool = True
    ) -> None:
        super().__init__()
        self.size, self.min_area, self.jitter, self.flip = size, min_area, jitter, flip

    def forward(self, pixels: Tensor, labels: Tensor | None = None) -> Tensor:
        area = self.min_area + (1 - self.min_area) * _sample_uniform(pixels, 1).abs()
        aspect = _sample_uniform(pixels, math.log(4 / 3)).exp()
        width, height = (area * aspect).sqrt().clamp(max=1), (area / aspect).sqrt().clamp(max=1)
        zero = torch.zeros_like(width)
        signed_width = width * _sample_flip_signs(pixels, self.flip)
        rows = [
            (signed_width, zero, _sample_uniform(pixels, 1) * (1 - width)),
            (zero, height, _sample_uniform(pixels, 1) * (1 - height)),
        ]
        pixels = image_ops.warp_affine(pixels, rows, self.size, "bilinear")
        if not self.jitter:
            return pixels
        return image_ops.adjust_colors(
            pixels, *(_sample_uniform(pixels, self.jitter) for _ in "scb")
        )


class Distort(Transform):
    """The presets' augmentation: shift, zoom, turn and flip in one resampling, then colour.

    Each magnitude is sampled uniformly from ``-limit`` to ``limit``, per image.

    Args:
        size: The side of the input, in pixels.
        counts: Images per class, ``(C,)``. Required with ``exempt_classes``.
        shift: The limit of the translation, as a fraction of the side.
        zoom: The limit of the logarithm of the scale factor.
        turn: The limit of the rotation, in radians.
        jitter: The limit of the relative change of saturation, contrast and brightness.
        sharpen: The limit of the interpolation weight of a blurred copy.
        tint: The limit of the logarithm of each channel's gamma.
        cutout: The side of an erased square, as a fraction of the side.
        flip: Whether half of the images are flipped horizontally.
        flip_vertical: Whether half are flipped vertically. Classes that skip ``flip`` skip it too.
        transpose: Whether half have their axes swapped, with the same exception.
        scale: The output's side over ``size``. The cost of a step is its square.
        exempt_classes: For names in `DISTORT_OPERATIONS`, the indices of the classes whose
            images skip that operation. Without labels, every image skips it.
    """

    is_enabled: Tensor

    def __init__(
        self,
        size: int,
        counts: Counts = (),
        *,
        shift: float = 0.0625,
        zoom: float = 0.1,
        turn: float = 0.1,
        jitter: float = 0.2,
        sharpen: float = 0.0,
        tint: float = 0.0,
        cutout: float = 0.0,
        flip: bool = True,
        flip_vertical: bool = False,
        transpose: bool = False,
        scale: float = 1.0,
        exempt_classes: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        super().__init__()
        self.size = round(size * scale)
        self.relative_cost = scale**2
        self.shift, self.zoom, self.turn = shift, zoom, turn
        self.jitter, self.cutout, self.flip = jitter, cutout, flip
        self.flip_vertical, self.transpose = flip_vertical, transpose
        self.sharpen, self.tint = sharpen, tint
        self.exempt_classes = exempt_classes or {}
        is_enabled = torch.ones(len(self.exempt_classes), len(counts), dtype=torch.bool)
        for row, (operation, class_indices) in enumerate(self.exempt_classes.items()):
            if operation not in DISTORT_OPERATIONS:
                raise ValueError(
                    f"exempt_classes names {operation!r}; use {', '.join(DISTORT_OPERATIONS)}"
                )
            if not all(0 <= index < len(counts) for index in class_indices):
                raise ValueError(
                    f"exempt_classes.{operation} must hold class indices from 0 to "
                    f"{len(counts) - 1}, got {list(class_indices)}"
                )
            is_enabled[row, list(class_indices)] = False
        self.register_buffer("is_enabled", is_enabled, persistent=False)

    def forward(self, pixels: Tensor, labels: Tensor | None = None) -> Tensor:
        is_enabled = self.is_enabled.all(dim=1) if labels is None else self.is_enabled[:, labels]
        masks = dict(zip(self.exempt_classes, is_enabled, strict=True))

        def sample_magnitudes(operation: str, limit: float) -> Tensor:
            magnitudes = _sample_uniform(pixels, limit)
            return magnitudes * masks[operation] if operation in masks else magnitudes

        pixels = image_ops.warp_similarity(
            pixels,
            self.size,
            log_zoom=sample_magnitudes("zoom", self.zoom),
            angle=sample_magnitudes("turn", self.turn),
            is_flipped=sample_magnitudes("flip", float(self.flip)) < 0,
            shift_x=sample_magnitudes("shift", self.shift),
            shift_y=sample_magnitudes("shift", self.shift),
        )
        if self.flip_vertical:
            pixels = pixels.where(
                sample_magnitudes("flip", 1).view(-1, 1, 1, 1) >= 0, pixels.flip(2)
            )
        if self.transpose:
            pixels = pixels.where(sample_magnitudes("flip", 1).view(-1, 1, 1, 1) >= 0, pixels.mT)
        if self.sharpen:
            pixels = image_ops.adjust_sharpness(pixels, sample_magnitudes("sharpen", self.sharpen))
        if self.tint:
            log_gammas = torch.stack([sample_magnitudes("tint", self.tint) for _ in "rgb"], dim=1)
            pixels = image_ops.adjust_gamma(pixels, log_gammas)
        if self.jitter:
            pixels = image_ops.adjust_colors(
                pixels,
                saturation=sample_magnitudes("saturation", self.jitter),
                contrast=sample_magnitudes("contrast", self.jitter),
                brightness=sample_magnitudes("brightness", self.jitter),
            )
        return _apply_cutout(pixels, self.cutout, 0.47)


def _apply_cutout(pixels: Tensor, fraction: float, fill: float) -> Tensor:
    """Fill one square of ``fraction`` of the side, at a random centre and clipped at the border."""
    if not fraction:
        return pixels
    grid = torch.linspace(-1, 1, pixels.shape[-1], device=pixels.device)
    rows, columns = ((grid - _sample_uniform(pixels, 1)[:, None]).abs() < fraction for _ in "yx")
    return pixels.masked_fill((rows[:, :, None] & columns[:, None, :])[:, None], fill)


def _sample_uniform(pixels: Tensor, limit: float) -> Tensor:
    """One number per image, ``(B,)``, uniform from ``-limit`` to ``limit``."""
    return (2 * torch.rand(len(pixels), device=pixels.device) - 1) * limit


def _sample_flip_signs(pixels: Tensor, flip: bool) -> Tensor:
    return torch.where(_sample_uniform(pixels, float(flip)) < 0, -1.0, 1.0)
