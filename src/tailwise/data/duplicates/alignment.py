"""Measures how well two thumbnails agree in fine detail, after an affine alignment.

Coordinates run from -1 to 1 across a thumbnail. A warp is a ``(3, 3)`` matrix that maps
homogeneous coordinates ``(x, y, 1)`` of one thumbnail to those of another.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from tailwise.data.signatures import THUMBNAIL_SIZE

_GRID_EXTENT = 0.84  # leaves out the border, which crops remove and rotations fill
_MIN_OVERLAP = 0.4
_INT8_SCALE = 32
_FRACTION_BITS = 7  # of a fixed-point coordinate; times an int8 value, it fits in int16


@dataclass(frozen=True)
class _Level:
    """One stage of the alignment. Each sigma is that of a Gaussian, in thumbnail pixels."""

    inner_sigma: float
    outer_sigma: float
    contrast_sigma: float
    contrast_floor: float  # as a share of the whole image's contrast
    grid_size: int
    iteration_count: int


_COARSE = _Level(1.3, 5.0, 5.0, 0.3, grid_size=12, iteration_count=6)
_FINE = _Level(0.5, 1.3, 1.5, 0.1, grid_size=24, iteration_count=2)


def filter_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    """Map ``(N, S, S)`` thumbnails to int8 ``(N, 2, S, S)``: their coarse and their fine detail.

    Each is a band-pass divided by its local contrast. That cancels exposure, and gives faint
    texture, which identifies an object, as much weight as the outline that look-alikes share.
    """
    pixels = thumbnails.astype(np.float32)
    details = np.empty((len(pixels), 2, *pixels.shape[1:]), np.int8)
    for index, level in enumerate((_COARSE, _FINE)):
        band = _blur(pixels, level.inner_sigma) - _blur(pixels, level.outer_sigma)
        energy = band**2
        floor = level.contrast_floor**2 * energy.mean((1, 2), keepdims=True) + 0.25
        band *= _INT8_SCALE / np.sqrt(_blur(energy, level.contrast_sigma) + floor)
        details[:, index] = np.rint(band).clip(-127, 127)
    return details


def compute_aligned_distances(
    templates: np.ndarray, candidates: np.ndarray, warps: np.ndarray
) -> np.ndarray:
    """``(B, K)``: one minus the correlation of fine detail, from 0 (equal) to 1 (unrelated).

    ``templates`` is ``(B, 2, S, S)`` and ``candidates`` ``(B, K, 2, S, S)``, both from
    `filter_thumbnails`. ``warps`` is ``(B, K, 3, 3)``: first estimates, from template to candidate.
    """
    for index, level in enumerate((_COARSE, _FINE)):
        warps, correlations = _align(templates[:, index], candidates[:, :, index], warps, level)
    return 1 - correlations.clip(0, 1)


def compute_reflection_distances(thumbnails: np.ndarray, details: np.ndarray) -> np.ndarray:
    """``(B,)``: the aligned distance from each image to the closest of its own reflections."""
    gradients = np.gradient(thumbnails.astype(np.float32), axis=(1, 2))
    energy = np.square(gradients).sum(axis=0) + 1e-6
    coordinates = (np.arange(THUMBNAIL_SIZE) + 0.5) * 2 / THUMBNAIL_SIZE - 1
    marginals = np.stack([energy.sum(1), energy.sum(2)], axis=1)
    centroids = marginals @ coordinates / marginals.sum(2)
    signs = np.array([[-1, 1], [1, -1], [-1, -1]])
    warps = np.tile(np.eye(3, dtype=np.float32), (len(details), len(signs), 1, 1))
    warps[..., [0, 1], [0, 1]] = signs
    warps[..., :2, 2] = (1 - signs) * centroids[:, None]
    reflections = details[:, None].repeat(len(signs), axis=1)
    return compute_aligned_distances(details, reflections, warps).min(axis=1)


def create_interpolation_matrix(coordinates: np.ndarray) -> np.ndarray:
    """float32 ``(P, S)``: linear interpolation along one axis, at ``(P,)`` ``coordinates``."""
    points = (coordinates * THUMBNAIL_SIZE + THUMBNAIL_SIZE - 1) / 2
    distances = points.clip(0, THUMBNAIL_SIZE - 1)[:, None] - np.arange(THUMBNAIL_SIZE)
    return (1 - abs(distances)).clip(min=0).astype(np.float32)


def apply_separable(images: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Map ``(N, S, S)`` images to float32 ``(N, P, P)``, by a ``(P, S)`` ``matrix`` per axis."""
    rows = images.astype(np.float32, copy=False).reshape(-1, THUMBNAIL_SIZE) @ matrix.T
    return matrix @ rows.reshape(len(images), THUMBNAIL_SIZE, -1)


@cache
def _create_grid(size: int) -> tuple[np.ndarray, np.ndarray]:
    """``(3, size**2)`` homogeneous coordinates in row-major order, and their sampling matrix."""
    coordinates = np.linspace(-_GRID_EXTENT, _GRID_EXTENT, size)
    x, y = np.meshgrid(coordinates, coordinates)
    grid = np.stack([x.ravel(), y.ravel(), np.ones(size**2)]).astype(np.float32)
    return grid, create_interpolation_matrix(coordinates)


def _pack_neighbours(images: np.ndarray) -> np.ndarray:
    """Flatten int8 ``images`` to int32 values that hold each pixel's 2 x 2 neighbourhood."""
    pixels = images.view(np.uint8).astype(np.uint16).ravel()
    pairs = (pixels[:-1] | pixels[1:] << 8).astype(np.int32)
    return pairs[:-THUMBNAIL_SIZE] | pairs[THUMBNAIL_SIZE:] << 16


def _sample_images(
    packed: np.ndarray, warps: np.ndarray, grid: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Bilinear samples at ``warps @ grid``, and their weights: 1 inside the image, else 0.

    ``packed`` is from `_pack_neighbours`, with an image for each of the ``(B, K, 3, 3)`` warps.
    Both results are float32 ``(B, K, P)``. This is the search's inner loop: one gather and int16
    arithmetic take half the time of four gathers in float32, and SciPy's is slower than either.
    """
    size, unit = THUMBNAIL_SIZE, 1 << _FRACTION_BITS
    rows = np.moveaxis(warps[..., :2, :], -2, 0) * (unit * size / 2)
    rows[..., 2] += unit * (size - 1) / 2 + 0.5  # the half rounds the cast below
    points = (rows.reshape(-1, 3) @ grid).reshape(*rows.shape[:-1], -1)
    clipped = points.clip(0, unit * (size - 1) - 0.5)
    weights = np.logical_and(*(clipped == points)).astype(np.float32)
    fixed = clipped.astype(np.int16)
    (x, y), (x_fraction, y_fraction) = fixed >> _FRACTION_BITS, fixed & (unit - 1)
    offsets = (y * size + x).astype(np.intp)
    offsets += np.arange(0, packed.size, size**2).reshape(*warps.shape[:2], 1)
    corners = packed.take(offsets, mode="clip")
    x_complement = unit - x_fraction
    top, bottom = (
        (pair << 8 >> 8) * x_complement + (pair >> 8) * x_fraction
        for pair in (corners.astype(np.int16), (corners >> 16).astype(np.int16))
    )
    samples = (bottom - top).astype(np.float32) * y_fraction.astype(np.float32)
    samples *= 1 / unit
    samples += top.astype(np.float32)
    samples *= 1 / unit
    return samples, weights


def _align(
    templates: np.ndarray, candidates: np.ndarray, warps: np.ndarray, level: _Level
) -> tuple[np.ndarray, np.ndarray]:
    """The refined warps and their correlations, by inverse compositional Lucas-Kanade steps."""
    size, (grid, sampling) = level.grid_size, _create_grid(level.grid_size)
    packed, template = _pack_neighbours(candidates), apply_separable(templates, sampling)
    gradients = np.stack(np.gradient(template, 2 * _GRID_EXTENT / size, axis=(2, 1)), axis=1)
    template = template.reshape(-1, 1, size**2)
    jacobian = (gradients.reshape(-1, 2, 1, size**2) * grid).reshape(-1, 6, size**2)
    hessian = jacobian @ jacobian.mT
    # Damping keeps the step finite along directions that the image does not constrain.
    damping = 1e-3 * (np.linalg.trace(hessian)[:, None, None] + 1) * np.eye(6, dtype=np.float32)
    solver = (np.linalg.inv(hessian + damping) @ jacobian).mT
    for iteration in range(level.iteration_count + 1):
        warped, weights = _sample_images(packed, warps, grid)
        warped *= weights
        visible = template * weights
        warped_norm, visible_norm = (np.sqrt(np.vecdot(x, x)) + 1 for x in (warped, visible))
        correlations = np.vecdot(warped, visible) / (warped_norm * visible_norm)
        if iteration < level.iteration_count:
            warped *= (visible_norm / (warped_norm * correlations.clip(min=0.5)))[..., None]
            warped -= visible
            warps = warps - warps[..., :2] @ (warped @ solver).reshape(*warps.shape[:2], 2, 3)
    return warps, np.where(np.vecdot(weights, weights) >= _MIN_OVERLAP * size**2, correlations, 0)


def _blur(images: np.ndarray, sigma: float) -> np.ndarray:
    return apply_separable(images, _create_blur_matrix(sigma))


@cache
def _create_blur_matrix(sigma: float) -> np.ndarray:
    """A Gaussian filter with reflected borders. SciPy takes half a second to import."""
    radius = round(4 * sigma)
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    padded = np.pad(np.eye(THUMBNAIL_SIZE), ((radius, radius), (0, 0)), "symmetric")
    windows = np.lib.stride_tricks.sliding_window_view(padded, len(kernel), axis=0)
    return (windows @ kernel / kernel.sum()).astype(np.float32)
