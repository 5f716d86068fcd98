"""Images for the report's galleries."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from tailwise.common.errors import DataError
from tailwise.data.dataset import ImageCollection
from tailwise.data.decoding import load_image
from tailwise.data.resize import ResizeConfig
from tailwise.evaluation.scoring import ScoredImages
from tailwise.report.plots import encode_image

_GALLERY_SIZE = 12
_MAX_SIDE = 512
_MAX_LOSSLESS_SIDE = 128  # the page enlarges such images, and would enlarge JPEG artefacts too
_MAX_TRAJECTORY_SIDE = 96


@dataclass(frozen=True, kw_only=True)
class Thumbnail:
    data_uri: str | None  # None if the image can no longer be read
    path: str
    label: str
    predicted: str
    probability: float


def build_gallery(scored: ScoredImages, indices: np.ndarray) -> list[Thumbnail]:
    """The first images of ``indices`` into ``scored``, at most one for each group and class."""
    images = scored.images
    first_indices: dict[tuple[object, int], int] = {}
    for index in indices.tolist():
        first_indices.setdefault((scored.group_ids[index], images.labels[index]), index)
        if len(first_indices) == _GALLERY_SIZE:
            break
    return [
        Thumbnail(
            data_uri=encode_thumbnail(images, index),
            path=images.name(index),
            label=images.classes[images.labels[index]],
            predicted=images.classes[scored.predicted[index]],
            probability=float(scored.confidence[index]),
        )
        for index in first_indices.values()
    ]


def encode_thumbnail(images: ImageCollection, index: int, max_side: int = _MAX_SIDE) -> str | None:
    """The whole image at ``index`` as a data URI, or None if it cannot be read."""
    try:
        return encode_pillow_image(load_thumbnail(images, index, max_side))
    except DataError, OSError:  # a file that changed since it was scored must not cost the run
        return None


def load_thumbnail(images: ImageCollection, index: int, max_side: int) -> Image.Image:
    """The whole image at ``index``, upright and at most ``max_side`` pixels a side."""
    image = load_image(images.read(index), ResizeConfig(max_side), images.source.pixel_format)
    image = image.copy()  # `thumbnail` works in place, and the image may be the caller's own
    image.thumbnail((max_side, max_side))
    return image


def encode_pillow_image(image: Image.Image) -> str:
    return encode_image(
        np.asarray(image), "png" if max(image.size) <= _MAX_LOSSLESS_SIDE else "jpeg"
    )


def encode_trajectories(trajectories: np.ndarray) -> str:
    """A grid of DRA's ``(images, points, 3, H, W)`` iterates in 0..1, as a data URI.

    Each image gets a row of its iterates above a row of their amplified changes.
    """
    stride = trajectories.shape[-1] // _MAX_TRAJECTORY_SIDE + 1
    points = trajectories[:, :, :, ::stride, ::stride]
    changes = points - points[:, :1]
    changes = 0.5 + changes / (8 * changes[:, -1:].std(axis=(2, 3, 4), keepdims=True) + 1e-12)
    rows = np.stack([points, changes], axis=1).reshape(-1, *points.shape[1:])
    rows = np.pad(rows, [(0, 0)] * 3 + [(1, 1)] * 2, constant_values=1)
    grid = rows.transpose(0, 3, 1, 4, 2).reshape(len(rows) * rows.shape[3], -1, 3)
    return encode_image((grid.clip(0, 1) * 255).astype(np.uint8), "png")
