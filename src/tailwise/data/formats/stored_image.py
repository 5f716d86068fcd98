"""An image as it is stored, before any conversion to 8-bit RGB."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image


@dataclass(frozen=True)
class Samples:
    """Stored values. ``color`` is ``(H, W, C)`` with 1 to 3 channels; ``alpha`` is ``(H, W)``."""

    color: np.ndarray
    alpha: np.ndarray | None = None

    @classmethod
    def from_interleaved(cls, values: np.ndarray) -> Samples:
        """Split ``(H, W)`` or ``(H, W, C)``. The last of 2 or 4 channels is alpha."""
        values = np.atleast_3d(values)
        if values.shape[2] in (2, 4):
            return cls(values[..., :-1], values[..., -1])
        return cls(values)


@dataclass(frozen=True)
class SampleImage:
    """The header of an image that Pillow cannot represent, and a function that decodes it."""

    width: int
    height: int
    channel_count: int
    dtype: np.dtype
    read_samples: Callable[[], Samples]
    orientation: int = 1  # the EXIF code

    @property
    def is_high_depth(self) -> bool:
        return self.dtype not in (np.uint8, np.bool)


type StoredImage = Image.Image | SampleImage


def read_orientation(image: Image.Image) -> int:
    """The EXIF orientation code among the metadata read so far; 1 if absent or malformed."""
    try:
        # The PNG subclass would decode the pixels to search the chunks that follow them.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except Exception:  # the type depends on which part of the EXIF block is malformed
        return 1
    return orientation if isinstance(orientation, int) else 1
