"""Short vectors by which candidate pairs are retrieved: from pixels, and from backbone features."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from tailwise.data.duplicates.alignment import apply_separable, create_interpolation_matrix
from tailwise.data.duplicates.neighbours import Queries, normalize_rows
from tailwise.data.signatures import GREY_CHROMA

EMBEDDING_SIZE = 128
_EMBEDDING_STD = 16
_LAYOUT_COORDINATES = np.linspace(-0.75, 0.75, 8)
_PART_SIZE = len(_LAYOUT_COORDINATES) ** 2 // 2
DESCRIPTOR_SIZE = 2 * _PART_SIZE + len(GREY_CHROMA)
_BATCH_SIZE = 4096


def _create_views() -> np.ndarray:
    """``(V, 3, 3)`` warps, the identity first: 4 orientations, and 10 zooms of the first."""
    matrices: list[list[list[float]]] = [[[1, 0, 0], [0, sign, 0]] for sign in (1, -1)]
    matrices += [[[0, sign, 0], [1, 0, 0]] for sign in (1, -1)]
    corners = [(0.12 * x, 0.12 * y) for y in (1, -1) for x in (1, -1)]
    matrices += [
        [[scale, 0, x], [0, scale, y]] for scale in (0.85, 1.15) for x, y in [(0, 0), *corners]
    ]
    return np.array([[*matrix, [0, 0, 1]] for matrix in matrices], np.float32)


VIEWS = _create_views()


@dataclass(frozen=True, eq=False)
class PixelEncoder:
    """Describes coarse layout and colour, with what the training images share scaled down."""

    whitening: np.ndarray  # (2, 32, 32), for the even and the odd part of a layout
    chroma_mean: np.ndarray

    @classmethod
    def fit(cls, details: np.ndarray, chroma: np.ndarray) -> PixelEncoder:
        """``details`` is from `filter_thumbnails`, and ``chroma`` the signatures' field."""
        layouts = _sample_layouts(details, 1)[:, 0].astype(np.float64)
        variances, axes = np.linalg.eigh(layouts.mT @ layouts / len(details))
        # Full whitening, a power of -0.5, would amplify the directions that hold only noise.
        scales = (variances + 0.02 * variances.mean() + 1e-6) ** -0.35
        whitening = (axes * scales[:, None]).astype(np.float32)
        return cls(whitening, chroma.mean(axis=0, dtype=np.float32))

    def encode(self, details: np.ndarray, chroma: np.ndarray, view_count: int) -> Queries:
        """Each image's layout in the first ``view_count`` of `VIEWS`, and its colours."""
        layouts = _sample_layouts(details, view_count)
        layouts = (layouts.reshape(2, -1, _PART_SIZE) @ self.whitening).reshape(layouts.shape)
        layouts /= np.sqrt(np.vecdot(layouts, layouts).sum(axis=0) + 1e-12)[..., None]
        colours = normalize_rows(chroma - self.chroma_mean, floor=8)
        # A grey image may be a copy of a coloured one, so its layout alone counts.
        colours[(chroma == GREY_CHROMA).all(axis=1)] = 0
        return Queries(colours, layouts)


def compute_feature_statistics(features: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """float32 ``(2, D)``: the mean and standard deviation of ``features`` at the first ``rows``."""
    sample = features[rows[:_BATCH_SIZE]].astype(np.float32)
    mean, std = sample.mean(axis=0), sample.std(axis=0)
    return np.stack([mean, std.clip(min=0.1 * std.mean() + 1e-6)])


def embed_features(features: np.ndarray, statistics: np.ndarray) -> np.ndarray:
    """int8 ``(N, EMBEDDING_SIZE)``: a random projection of the standardised ``features``."""
    mean, std = statistics
    # The legacy generator's stream is frozen, so a stored index needs no copy of the matrix.
    projection = np.random.RandomState(0).randn(len(mean), EMBEDDING_SIZE).astype(np.float32)
    embeddings = np.empty((len(features), EMBEDDING_SIZE), np.int8)
    for start in range(0, len(features), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        projected = (features[batch].astype(np.float32) - mean) / std @ projection
        embeddings[batch] = np.rint(projected * (_EMBEDDING_STD / len(mean) ** 0.5)).clip(-127, 127)
    return embeddings


def _sample_layouts(details: np.ndarray, view_count: int) -> np.ndarray:
    """``(2, view_count, N, 32)``: the coarse detail in each view, as `Queries.views`."""
    matrix, indices = _create_layout_sampling(view_count)
    samples = apply_separable(details[:, 0], matrix).reshape(len(details), -1)
    left, right = np.moveaxis(samples.take(indices, axis=1), 0, 2)
    return np.stack([left + right, left - right]) * 0.5**0.5


@cache
def _create_layout_sampling(view_count: int) -> tuple[np.ndarray, np.ndarray]:
    """A sampling matrix, and indices ``(2, view_count, 32)`` into its flattened result.

    The views are axis-aligned, so all of their points lie on one rectilinear grid. The indices
    are those of each view's left half, and of the mirrored points in its right half.
    """
    x, y = np.meshgrid(np.split(_LAYOUT_COORDINATES, 2)[0], _LAYOUT_COORDINATES)
    halves = np.array([[sign * x.ravel(), y.ravel(), np.ones(x.size)] for sign in (1, -1)])
    points = VIEWS[:view_count, :2] @ halves[:, None]
    coordinates, ranks = np.unique(points.round(6), return_inverse=True)
    indices = ranks[:, :, 1] * len(coordinates) + ranks[:, :, 0]
    return create_interpolation_matrix(coordinates), indices
