"""The compact description of an image from which its near-duplicates are found."""

import hashlib
from functools import cache

import numpy as np
from PIL import Image

THUMBNAIL_SIZE = 32
_CHROMA_BINS = 8
_CHROMA_SAMPLE_SIZE = 24
# A thumbnail's contrast is stretched to 0..255, as if it spanned at least this many grey levels.
_MIN_CONTRAST = 32
_LAYOUT = np.dtype(
    [
        ("digest", "S16"),
        ("thumbnail", np.uint8, (THUMBNAIL_SIZE, THUMBNAIL_SIZE)),
        ("chroma", np.uint8, (_CHROMA_BINS**2,)),
    ]
)
SIGNATURE_BYTES = _LAYOUT.itemsize


def compute_signature(image: Image.Image) -> np.ndarray:
    """The signature of a whole RGB ``image``, as uint8 ``(SIGNATURE_BYTES,)``."""
    hasher = hashlib.sha256(repr(image.size).encode())
    hasher.update(image.tobytes())
    # Floats keep the detail of a dark exposure, which is below one grey level after averaging.
    resized = image.convert("F").resize((THUMBNAIL_SIZE,) * 2, Image.Resampling.BICUBIC)
    grey = np.frombuffer(resized.tobytes(), np.float32)
    grey = grey - grey.min()
    grey *= 255 / np.maximum(grey.max(), _MIN_CONTRAST)
    fields = (np.frombuffer(hasher.digest(), np.uint8, 16), grey, _compute_chroma_histogram(image))
    return np.rint(np.concatenate(fields)).astype(np.uint8)


def unpack_signatures(signatures: np.ndarray) -> np.ndarray:
    """An ``(N,)`` structured view, with the fields ``digest``, ``thumbnail`` and ``chroma``."""
    return np.ascontiguousarray(signatures).view(_LAYOUT)[:, 0]


def _compute_chroma_histogram(image: Image.Image) -> np.ndarray:
    """Square roots of the joint histogram of log(R/G) and log(B/G), scaled to 0..254.

    Exposure cancels in the ratios. The border is left out, since crops and rotations change it.
    """
    box = (0.1 * image.width, 0.1 * image.height, 0.9 * image.width, 0.9 * image.height)
    sample = image.resize((_CHROMA_SAMPLE_SIZE,) * 2, Image.Resampling.BOX, box)
    pixels = np.frombuffer(sample.tobytes(), np.uint8).reshape(-1, 3).T.astype(np.intp, order="C")
    red, blue = _create_bin_weights().take(pixels[::2] * 256 + pixels[1], axis=0)
    return np.rint(np.sqrt(red.T @ blue).ravel() * (254 / _CHROMA_SAMPLE_SIZE))


@cache
def _create_bin_weights() -> np.ndarray:
    """``(256 * 256, _CHROMA_BINS)``: the soft bin of the log ratio of each pair of levels."""
    logs = np.log(np.arange(256, dtype=np.float32) + 4)
    # arcsinh gives finer bins near grey, where most pixels are.
    coordinates = 1.4 * np.arcsinh(10 * (logs[:, None] - logs)) + (_CHROMA_BINS - 1) / 2
    bins = np.arange(_CHROMA_BINS, dtype=np.float32)
    return np.maximum(0, 1 - abs(coordinates.clip(0, _CHROMA_BINS - 1).reshape(-1, 1) - bins))


GREY_CHROMA = _compute_chroma_histogram(Image.new("RGB", (1, 1)))
