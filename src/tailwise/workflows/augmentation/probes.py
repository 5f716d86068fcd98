"""Measures how far each augmentation moves each feature, with the operations that training uses."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from tailwise.methods import image_ops
from tailwise.workflows.augmentation.features import compute_blob_response, compute_features
from tailwise.workflows.augmentation.sampling import iterate_batches

_BACKGROUND_PIXEL_BUDGET = 256 * 64**2
_ERASED_FRACTION = 3 / 8  # of the side
# Quadrature points for up to three independent magnitudes, each uniform in -1..1.
_SIGNS = torch.tensor([[1.0, 1, -1], [-1, 1, 1], [1, -1, 1], [-1, -1, -1]])
_MAGNITUDES = torch.cat([_SIGNS * magnitude for magnitude in (7 / 8, -1 / 8, -5 / 8, 3 / 8)])


class FeatureProbe:
    """Features ``(N, F)`` of uint8 images ``(N, S, S, 3)``, before and after an operation."""

    def __init__(self, pixels: np.ndarray) -> None:
        """The median of ``pixels`` is the background against which spots are detected."""
        step = -(-pixels[..., 0].size // _BACKGROUND_PIXEL_BUDGET)
        self.background = torch.cat(list(iterate_batches(pixels[::step]))).median(dim=0).values

    def compute_features(self, pixels: np.ndarray) -> np.ndarray:
        return self._extract(iterate_batches(pixels))

    def compute_erased_features(self, pixels: np.ndarray) -> np.ndarray:
        """With each image's strongest spot replaced by another part of the same image."""
        return self._extract(map(self._erase_spot, iterate_batches(pixels)))

    def find_odd_features(self, pixels: np.ndarray) -> np.ndarray:
        """A mask ``(F,)`` of the features that change sign under a horizontal flip."""
        original, flipped = (
            self.compute_features(pixels),
            self.compute_features(pixels[:, :, ::-1].copy()),
        )
        return np.abs(flipped + original).sum(axis=0) < np.abs(flipped - original).sum(axis=0) / 4

    def compute_added_variances(
        self, pixels: np.ndarray, limits: Mapping[str, float]
    ) -> np.ndarray:
        """The mean variance ``(len(limits), F)`` that each operation adds to each feature.

        It is estimated on 16 of the ``pixels``, with repetition if there are fewer.
        """
        pixels = pixels[np.linspace(0, len(pixels), len(_MAGNITUDES), endpoint=False, dtype=int)]
        batches = list(iterate_batches(pixels))
        magnitudes = _MAGNITUDES.split(len(batches[0]))
        augmented = self._extract(
            _apply_operation(operation, batch, batch_magnitudes * limit)
            for operation, limit in limits.items()
            for batch, batch_magnitudes in zip(batches, magnitudes, strict=True)
        )
        changes = augmented.reshape(len(limits), len(pixels), -1) - self._extract(batches)
        return (changes**2).mean(axis=1)

    def _extract(self, batches: Iterable[Tensor]) -> np.ndarray:
        return torch.cat([compute_features(batch, self.background) for batch in batches]).numpy()

    def _erase_spot(self, pixels: Tensor) -> Tensor:
        response = compute_blob_response(pixels, self.background).square().sum(dim=1)
        peak = torch.unravel_index(response.flatten(1).argmax(dim=1), response.shape[1:])
        side = pixels.shape[-1]
        centers = (torch.arange(side) + 0.5) / side
        rows, columns = (
            (centers - (index[:, None] + 0.5) / response.shape[-1]).abs() < _ERASED_FRACTION / 2
            for index in peak
        )
        filler = self.background + (pixels - self.background).roll((side // 2, side // 2), (2, 3))
        mask = (rows[:, :, None] & columns[:, None, :])[:, None]
        return torch.where(mask, filler.clamp(0, 1), pixels)


def _apply_operation(operation: str, pixels: Tensor, magnitudes: Tensor) -> Tensor:
    """Apply one operation of `Distort`, with as many columns of ``magnitudes`` as it needs."""

    def get_magnitudes(name: str, column: int = 0) -> Tensor:
        return magnitudes[:, column] * (name == operation)

    match operation:
        case "shift" | "zoom" | "turn":
            return image_ops.warp_similarity(
                pixels,
                pixels.shape[-1],
                log_zoom=get_magnitudes("zoom"),
                angle=get_magnitudes("turn"),
                is_flipped=torch.zeros(len(pixels), dtype=torch.bool),
                shift_x=get_magnitudes("shift"),
                shift_y=get_magnitudes("shift", 1),
            )
        case "sharpen":
            return image_ops.adjust_sharpness(pixels, magnitudes[:, 0])
        case "tint":
            return image_ops.adjust_gamma(pixels, magnitudes)
        case _:
            names = ("saturation", "contrast", "brightness")
            return image_ops.adjust_colors(pixels, *map(get_magnitudes, names))
