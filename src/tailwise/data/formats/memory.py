"""Bounds the memory that threads use for decoding."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

from tailwise.common.errors import DataError
from tailwise.data.formats.opening import MAX_PIXELS
from tailwise.data.formats.stored_image import SampleImage, StoredImage

MAX_DECODED_BYTES = 8 * MAX_PIXELS  # 16-bit RGBA at the pixel limit
_PILLOW_BYTES_PER_PIXEL = 4
# glibc keeps freed blocks of up to 32 MiB in a heap for each thread, so with Pillow's default of
# 16 MiB every thread would retain the memory of a large image.
Image.core.set_block_size(max(Image.core.get_block_size(), 64 * 2**20))


class MemoryBudget:
    """A semaphore that counts bytes. A request above ``capacity`` runs alone."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._reserved = capacity, 0
        self._condition = threading.Condition()

    @contextmanager
    def reserve(self, byte_count: int) -> Iterator[None]:
        with self._condition:
            self._condition.wait_for(
                lambda: not self._reserved or self._reserved + byte_count <= self._capacity
            )
            self._reserved += byte_count
        try:
            yield
        finally:
            with self._condition:
                self._reserved -= byte_count
                self._condition.notify_all()


_BUDGET = MemoryBudget(600_000_000)


def check_pixel_count(image: StoredImage) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError


@contextmanager
def reserve_decoding_memory(image: StoredImage) -> Iterator[None]:
    """Block until the process has room for the decoded pixels of ``image``."""
    pixel_bytes = _PILLOW_BYTES_PER_PIXEL
    if isinstance(image, SampleImage):
        pixel_bytes = max(pixel_bytes, image.channel_count * image.dtype.itemsize)
    byte_count = image.width * image.height * pixel_bytes
    if byte_count > MAX_DECODED_BYTES:
        raise DataError(
            f"decodes to {byte_count:,} bytes, and the limit is {MAX_DECODED_BYTES:,}; "
            "scale it down"
        )
    with _BUDGET.reserve(byte_count):
        try:
            yield
        except MemoryError:
            raise DataError(
                f"needs at least {byte_count / 1e6:,.0f} MB for its {image.width} x {image.height} "
                "pixels, and the process is out of memory; scale it down or free memory"
            ) from None
