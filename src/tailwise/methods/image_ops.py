"""Deterministic operations on float ``(B, 3, H, W)`` pixels in 0..1.

Each magnitude is a tensor ``(B,)`` unless stated otherwise, and zero is the identity.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def warp_affine(
    pixels: Tensor, rows: list[tuple[Tensor, Tensor, Tensor]], size: int, mode: str
) -> Tensor:
    """Resample to ``size`` px. ``rows`` is the 2 x 3 matrix from output to input coordinates."""
    matrices = torch.stack([torch.stack(row, dim=1) for row in rows], dim=1)
    grid = F.affine_grid(matrices, [len(pixels), 3, size, size], align_corners=False)
    return F.grid_sample(pixels, grid, mode, padding_mode="reflection", align_corners=False)


def warp_similarity(
    pixels: Tensor,
    size: int,
    *,
    log_zoom: Tensor,
    angle: Tensor,
    is_flipped: Tensor,
    shift_x: Tensor,
    shift_y: Tensor,
) -> Tensor:
    """Resample to ``size`` px. ``angle`` is in radians, and shifts are fractions of the side."""
    zoom, sign = log_zoom.exp(), torch.where(is_flipped, -1.0, 1.0)
    cos, sin = zoom * angle.cos(), zoom * angle.sin()
    rows = [(cos * sign, -sin, 2 * shift_x), (sin * sign, cos, 2 * shift_y)]
    # Interpolation would blur every training image, which shifts it away from the test images.
    return warp_affine(pixels, rows, size, "nearest" if size == pixels.shape[-1] else "bilinear")


def adjust_sharpness(pixels: Tensor, blur: Tensor) -> Tensor:
    """Interpolate towards a 3 x 3 box blur. A negative ``blur`` sharpens."""
    blurred = F.avg_pool2d(pixels, 3, 1, 1, count_include_pad=False)
    return pixels.lerp(blurred, blur.view(-1, 1, 1, 1)).clamp_(0, 1)


def adjust_gamma(pixels: Tensor, log_gammas: Tensor) -> Tensor:
    """Apply one gamma per channel, ``(B, 3)``. Black and white are fixed points."""
    return pixels ** log_gammas.exp()[:, :, None, None]


def adjust_colors(
    pixels: Tensor, saturation: Tensor, contrast: Tensor, brightness: Tensor
) -> Tensor:
    """Scale saturation, contrast and brightness, in this order, each by one plus its magnitude."""
    gray = pixels.mean(dim=1, keepdim=True)
    pixels = gray.lerp(pixels, 1 + saturation.view(-1, 1, 1, 1))
    pixels = gray.mean(dim=(2, 3), keepdim=True).lerp(pixels, 1 + contrast.view(-1, 1, 1, 1))
    return (pixels * (1 + brightness.view(-1, 1, 1, 1))).clamp_(0, 1)
