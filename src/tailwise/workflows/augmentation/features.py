"""Scalar image statistics, each sensitive to few augmentations and invariant to the rest."""

import math
from collections.abc import Iterator
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

_EPSILON = 1e-3  # a quarter of an 8-bit level: differences below it are quantisation noise
_THUMBNAIL_SIZE = 16
_DCT_ORDER = 5
_RING_COUNT = 6
_DIAMETER_COUNT = 8
_ORIENTATION_HARMONICS = (1, 2, 3, 4, 6, 8)


def compute_features(pixels: Tensor, background: Tensor) -> Tensor:
    """Statistics ``(N, F)`` of float ``pixels`` ``(N, 3, S, S)``.

    ``background`` is the data set's median image, ``(3, S, S)``.
    """
    small = _downsample(pixels)
    small_gray, foreground = small.mean(dim=1, keepdim=True), _estimate_foreground(small)
    features = [
        *_compute_color_features(small, foreground),
        *_compute_texture_features(pixels.mean(dim=1, keepdim=True)),
        *_compute_shape_features(foreground),
        *_compute_diameter_features(small_gray),
        *_compute_orientation_features(small_gray),
        *_compute_layout_features(small_gray),
        *_compute_blob_features(compute_blob_response(small, background)),
    ]
    return torch.stack(features, dim=1)


def compute_thumbnails(pixels: Tensor) -> Tensor:
    """Unit-norm grey thumbnails ``(N, 2, 16, 16)``, with zero mean.

    The first shows the whole image. The second shows the foreground, centred and at a fixed scale.
    """
    small = _downsample(pixels)
    foreground = _estimate_foreground(small)
    center_x, center_y, variance = _compute_centroid(foreground)
    scale, zero = 1.8 * variance.sqrt() + 0.05, torch.zeros_like(variance)
    matrices = torch.stack([scale, zero, center_x, zero, scale, center_y], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(foreground.shape), align_corners=False)
    aligned = F.grid_sample(foreground, grid, align_corners=False)
    views = torch.cat([small.mean(dim=1, keepdim=True), aligned], dim=1)
    views = _pool(views, _THUMBNAIL_SIZE)
    return F.normalize(views - views.mean(dim=(2, 3), keepdim=True), dim=(2, 3), eps=_EPSILON)


def compute_blob_response(pixels: Tensor, background: Tensor) -> Tensor:
    """A band-pass filter of ``pixels - background``, at up to 32 px, that responds to spots."""
    residuals = _downsample(pixels) - _downsample(background)
    return _blur(residuals) - _blur(residuals, 9)


def _estimate_foreground(pixels: Tensor) -> Tensor:
    """A soft mask ``(N, 1, S, S)`` of the pixels that differ from the border's median colour."""
    edges = [pixels[:, :, 0], pixels[:, :, -1], pixels[..., 0], pixels[..., -1]]
    border_color = torch.cat(edges, dim=2).median(dim=2).values[:, :, None, None]
    distance = _blur((pixels - border_color).abs().mean(dim=1, keepdim=True))
    floor = distance.amin(dim=(2, 3), keepdim=True)
    relative = (distance - floor) / (distance.amax(dim=(2, 3), keepdim=True) - floor + _EPSILON)
    return (2.5 * (relative - 0.3)).clamp(0, 1)


def _compute_centroid(foreground: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The centroid's x and y in -1..1, and the mean squared distance from it, each ``(N,)``."""
    x, y = _get_coordinates(foreground.shape[-1])
    weights = _normalize_sum(foreground)
    center_x, center_y = _sum_pixels(weights * x), _sum_pixels(weights * y)
    variance = _sum_pixels(weights * (x**2 + y**2)) - center_x**2 - center_y**2
    return center_x, center_y, variance.clamp(min=0) + _EPSILON


def _compute_color_features(pixels: Tensor, foreground: Tensor) -> Iterator[Tensor]:
    """Brightness, opponent colours, chroma and hue of the image, its foreground and the rest."""
    red, green, blue = pixels.split(1, dim=1)
    red_blue, green_magenta = red - blue, green - (red + blue) / 2
    channels = [(red + green + blue) / 3, red_blue, green_magenta, red_blue.hypot(green_magenta)]
    masks = [_normalize_sum(mask) for mask in (torch.ones_like(red), foreground, 1 - foreground)]
    means = torch.cat(masks, dim=1).flatten(2) @ torch.cat(channels, dim=1).flatten(2).mT
    for brightness, *colors in means.permute(1, 2, 0):
        *opponents, chroma = (color / (brightness + 0.1) for color in colors)
        yield from (brightness, chroma, *opponents)
        yield from (opponent / (chroma + 0.1) for opponent in opponents)


def _compute_texture_features(gray: Tensor) -> Iterator[Tensor]:
    """Contrast, ratios of frequency bands, skewness and kurtosis, at full resolution."""
    mean, blurred = gray.mean(dim=(1, 2, 3), keepdim=True), _blur(gray)
    bands = (gray - mean, gray - blurred, blurred - _blur(blurred))
    total, fine, medium = map(_compute_rms, bands)
    ratios = (total, total / (mean.flatten() + 0.1), fine / total, medium / total, fine / medium)
    yield from (ratio.log() for ratio in ratios)
    standardized = bands[0] / total.view(-1, 1, 1, 1)
    squared = standardized.square()
    yield (squared * standardized).mean(dim=(1, 2, 3)).asinh()
    yield squared.square().mean(dim=(1, 2, 3)).log1p()


def _compute_shape_features(foreground: Tensor) -> Iterator[Tensor]:
    """The foreground's position, size, and complex central moments of order 2 and 3."""
    center_x, center_y, variance = _compute_centroid(foreground)
    area = foreground.mean(dim=(1, 2, 3)) + _EPSILON
    yield from _split_complex(torch.complex(center_x, center_y))
    yield from (area.log(), variance.log(), (area / variance).log())
    x, y = _get_coordinates(foreground.shape[-1])
    offsets = torch.complex(x - center_x.view(-1, 1, 1, 1), y - center_y.view(-1, 1, 1, 1))
    second_order = _normalize_sum(foreground) * offsets * offsets
    yield from _split_complex(_sum_pixels(second_order) / variance)
    for factor in (offsets, offsets.conj()):
        yield from _split_complex(_sum_pixels(second_order * factor) / variance**1.5)


def _compute_diameter_features(gray: Tensor) -> Iterator[Tensor]:
    """The diameter and elongation of the object at the centre, whatever lies around it.

    Along each ray from the centre, the object ends at the strongest edge of its polarity.
    """
    angles = torch.arange(2 * _DIAMETER_COUNT) * math.pi / _DIAMETER_COUNT
    directions, radii = (
        torch.stack([angles.cos(), angles.sin()], dim=1),
        torch.linspace(0.1, 1, 19),
    )
    centers = torch.zeros(len(gray), 2)
    for _ in range(3):  # each pass moves the centre to that of the outline
        grid = centers[:, None, None] + directions[:, None] * radii[:, None]
        rays = F.grid_sample(gray, grid, padding_mode="border", align_corners=False)[:, 0]
        polarity = (rays[..., -4:].mean(dim=(1, 2)) - rays[..., :8].mean(dim=(1, 2))).sign()
        edges = (rays[..., 2:] - rays[..., :-2]) * polarity[:, None, None]
        weights = (8 * edges / (edges.amax(dim=2, keepdim=True).abs() + _EPSILON)).softmax(dim=2)
        lengths = weights @ radii[1:-1]
        centers = centers + lengths @ directions / _DIAMETER_COUNT
    diameters = lengths.view(len(gray), 2, -1).sum(dim=1).log()
    yield diameters.quantile(0.5, dim=1)
    yield diameters.std(dim=1)


def _compute_orientation_features(gray: Tensor) -> Iterator[Tensor]:
    """Fourier coefficients of the histogram of gradient directions, weighted by their energy."""
    blurred = _blur(gray)
    gradient_x = blurred[..., 1:-1, 2:] - blurred[..., 1:-1, :-2]
    gradient_y = blurred[..., 2:, 1:-1] - blurred[..., :-2, 1:-1]
    energy = gradient_x.square() + gradient_y.square()
    directions = torch.complex(gradient_x, gradient_y) * (energy + _EPSILON**2).rsqrt()
    terms = _normalize_sum(energy)
    for harmonic in range(1, max(_ORIENTATION_HARMONICS) + 1):
        terms = terms * directions
        if harmonic in _ORIENTATION_HARMONICS:
            yield from _split_complex(_sum_pixels(terms))


def _compute_layout_features(gray: Tensor) -> Iterator[Tensor]:
    """Low-frequency DCT coefficients and ring means of the standardised image."""
    side = gray.shape[-1]
    centered = gray - gray.mean(dim=(1, 2, 3), keepdim=True)
    standardized = centered / _compute_rms(centered).view(-1, 1, 1, 1)
    x, y = _get_coordinates(side)
    basis = (torch.arange(_DCT_ORDER)[:, None] * math.pi * (x + 1) / 2).cos() / side
    yield from (basis @ standardized @ basis.T).flatten(1).T[1:]
    rings = (x.hypot(y) * _RING_COUNT).long().flatten() == torch.arange(_RING_COUNT)[:, None]
    yield from F.normalize(rings.float(), p=1) @ standardized.flatten(1).T


def _compute_blob_features(response: Tensor) -> Iterator[Tensor]:
    """The strongest bright, dark and coloured spot, relative to the mean response."""
    gray = response.mean(dim=1, keepdim=True)
    for maps in (gray, -gray, (response - gray).abs()):
        peak = maps.amax(dim=(1, 2, 3)).clamp(min=0)
        yield (peak / (maps.abs().mean(dim=(1, 2, 3)) + _EPSILON)).log1p()


def _split_complex(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The real and imaginary parts, and the modulus, which is invariant to rotation."""
    return values.real, values.imag, values.abs()


def _downsample(pixels: Tensor) -> Tensor:
    return _pool(pixels, 32) if pixels.shape[-1] > 32 else pixels


def _pool(maps: Tensor, side: int) -> Tensor:
    """Adaptive average pooling as two matrix products, several times faster on a CPU."""
    return _apply_separable(maps, _create_pooling_kernel(maps.shape[-1], side))


@cache
def _create_pooling_kernel(input_side: int, output_side: int) -> Tensor:
    return F.adaptive_avg_pool1d(torch.eye(input_side), output_side).T.contiguous()


def _apply_separable(maps: Tensor, kernel: Tensor) -> Tensor:
    """``kernel @ maps @ kernel.T``. Unlike matmul, bmm makes no transposed copy of ``maps``."""
    rows = (maps @ kernel.T).flatten(end_dim=-3)
    return torch.bmm(kernel.expand(len(rows), -1, -1), rows).unflatten(0, maps.shape[:-2])


def _get_coordinates(side: int) -> tuple[Tensor, Tensor]:
    """Pixel centres in -1..1: x ``(1, side)`` and y ``(side, 1)``."""
    centers = (2 * torch.arange(side) + 1) / side - 1
    return centers[None, :], centers[:, None]


def _blur(maps: Tensor, width: int = 3) -> Tensor:
    """A box filter as two matrix products, several times faster than pooling on a CPU."""
    kernel = _create_box_kernel(maps.shape[-1], width)
    return _apply_separable(maps, kernel)


@cache
def _create_box_kernel(side: int, width: int) -> Tensor:
    indices = torch.arange(side)
    return F.normalize(((indices[:, None] - indices).abs() <= width // 2).float(), p=1)


def _normalize_sum(weights: Tensor) -> Tensor:
    return weights * (weights.sum(dim=(1, 2, 3), keepdim=True) + _EPSILON**2).reciprocal()


def _sum_pixels(maps: Tensor) -> Tensor:
    return maps.sum(dim=(1, 2, 3))


def _compute_rms(maps: Tensor) -> Tensor:
    return torch.linalg.vector_norm(maps, dim=(1, 2, 3)) / maps[0].numel() ** 0.5 + _EPSILON
