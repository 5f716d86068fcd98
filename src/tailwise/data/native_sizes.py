"""The sizes at which images are stored, from a sample of their headers."""

from contextlib import suppress

import numpy as np

from tailwise.common.errors import DataError
from tailwise.data.dataset import ImageCollection
from tailwise.data.decoding import open_checked_image
from tailwise.data.pixel_format import DEFAULT_PIXEL_FORMAT


def read_native_sizes(images: ImageCollection, max_count: int) -> np.ndarray:
    """The width and height ``(M, 2)`` of evenly spaced readable images; 32 x 32 if none is."""
    sizes = []
    for index in np.unique(np.linspace(0, len(images) - 1, max_count).astype(int)):
        with (
            suppress(DataError, OSError),  # decoding reports the reason
            open_checked_image(images.read(index), DEFAULT_PIXEL_FORMAT.decoder_version) as image,
        ):
            sizes.append((image.width, image.height))
    return np.array(sizes or [(32, 32)])


def compute_median_side(images: ImageCollection) -> int:
    """The median side of a square as large as an image, in pixels."""
    return round(float(np.median(read_native_sizes(images, 33).prod(axis=1) ** 0.5)))
