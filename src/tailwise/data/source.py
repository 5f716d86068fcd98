"""Images by row number, wherever they are stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tailwise.data.decoding import RawImage, decode, load_image, resize_image
from tailwise.data.pixel_format import DEFAULT_PIXEL_FORMAT, PixelFormat
from tailwise.data.resize import ResizeConfig
from tailwise.data.signatures import SIGNATURE_BYTES, THUMBNAIL_SIZE, compute_signature

_PIXEL_CACHE_BYTES, _SIGNATURE_CACHE_BYTES = 250_000_000, 100_000_000
_SIGNATURE_RESIZE = ResizeConfig(THUMBNAIL_SIZE)

# Arrays by row: the pixels for each `ResizeConfig`, and the signatures for None.
type DecodeCache = dict[tuple[ResizeConfig | None, PixelFormat], dict[int, np.ndarray]]


@dataclass(frozen=True)
class Source:
    """Images by row number, read lazily."""

    read: Callable[[int], RawImage]
    name: Callable[[int], str]
    decode_cache: DecodeCache | None = None
    pixel_format: PixelFormat = DEFAULT_PIXEL_FORMAT

    def get_cached_arrays(self, resize_config: ResizeConfig | None) -> dict[int, np.ndarray]:
        """By row, the cached pixels for ``resize_config``, or the cached signatures for None."""
        if self.decode_cache is None:
            return {}
        return self.decode_cache.setdefault((resize_config, self.pixel_format), {})

    def pixels(self, row: int, resize_config: ResizeConfig) -> np.ndarray:
        """The image in ``row`` as uint8 ``(size, size, 3)``."""
        pixels = self.get_cached_arrays(resize_config).get(row)
        if pixels is None:
            pixels = decode(self.read(row), resize_config, self.pixel_format)
            self._cache_pixels(row, resize_config, pixels)
        return pixels

    def decode_with_signature(
        self, row: int, resize_config: ResizeConfig
    ) -> tuple[np.ndarray, np.ndarray]:
        """The image's pixels, and its signature, which does not depend on ``resize_config``."""
        signatures = self.get_cached_arrays(None)
        if row in signatures:
            return self.pixels(row, resize_config), signatures[row]
        raw = self.read(row)
        image = load_image(raw, resize_config, self.pixel_format)
        pixels = resize_image(image, resize_config)
        self._cache_pixels(row, resize_config, pixels)
        # A large network input decodes JPEGs at another scale, which would change the signature.
        if resize_config.jpeg_draft != _SIGNATURE_RESIZE.jpeg_draft:
            image = load_image(raw, _SIGNATURE_RESIZE, self.pixel_format)
        signature = compute_signature(image)
        if len(signatures) * SIGNATURE_BYTES < _SIGNATURE_CACHE_BYTES:
            signatures[row] = signature
        return pixels, signature

    def _cache_pixels(self, row: int, resize_config: ResizeConfig, pixels: np.ndarray) -> None:
        if self.decode_cache is not None:
            tables = list(self.decode_cache.items())  # other threads may add one
            byte_count = sum(3 * key.size**2 * len(table) for (key, _), table in tables if key)
            if byte_count < _PIXEL_CACHE_BYTES:
                self.get_cached_arrays(resize_config)[row] = pixels

    @classmethod
    def of_files(cls, paths: Sequence[str]) -> Source:
        return cls(read=paths.__getitem__, name=paths.__getitem__)
