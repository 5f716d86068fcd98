"""Fits a `PixelFormat` to the training images."""

import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tailwise.common.errors import DataError
from tailwise.data.dataset import ImageSet
from tailwise.data.decoded_images import get_usable_core_count
from tailwise.data.decoding import open_checked_image
from tailwise.data.formats.memory import reserve_decoding_memory
from tailwise.data.formats.stored_image import SampleImage
from tailwise.data.intensity import (
    compute_robust_range,
    find_extremes,
    get_full_scale,
    is_upscaled_eight_bit,
    subsample_pixels,
)
from tailwise.data.intensity_fitting import ImageStatistics, fit_intensity_mapping
from tailwise.data.pixel_format import DEFAULT_PIXEL_FORMAT, PixelFormat

SAMPLE_SIZE = 2048
MIN_SAMPLE_SIZE_PER_CLASS = 4
_QUANTILES = np.linspace(0, 1, 21)
_FAILURES = (DataError, OSError)  # reported per image when the data set is decoded


def fit_pixel_format(images: ImageSet) -> PixelFormat:
    """Fit the mapping from stored values to 8 bits on the training ``images``.

    At most `SAMPLE_SIZE` images are examined, shared evenly among the classes, or
    `MIN_SAMPLE_SIZE_PER_CLASS` of each class if that is more. Of 8-bit files only the header is
    read. Unreadable images are ignored.
    """
    all_indices = range(len(images))
    indices = _sample_indices(images, [_hash_name(images.name(index)) for index in all_indices])
    depths = [_is_high_depth(images, index) for index in indices]
    if not any(depths):
        return DEFAULT_PIXEL_FORMAT
    if len(indices) < len(images) and not isinstance(
        images.read(indices[depths.index(True)]), str | Path
    ):
        # Images without a path are named by their row, which depends on their order.
        indices = _sample_indices(images, [_hash_content(images, index) for index in all_indices])
        depths = [_is_high_depth(images, index) for index in indices]
    high_depth_indices = [index for index, depth in zip(indices, depths, strict=True) if depth]
    with ThreadPoolExecutor(min(16, get_usable_core_count())) as pool:
        measured = pool.map(lambda index: _measure_image(images, index), high_depth_indices)
        statistics = [item for item in measured if item is not None]
    return fit_intensity_mapping(statistics, has_eight_bit=False in depths)


def _sample_indices(images: ImageSet, keys: list[int]) -> list[int]:
    """The images with the smallest ``keys`` in each class. Small classes are taken whole."""
    counts = images.counts
    quota = SAMPLE_SIZE
    while quota > MIN_SAMPLE_SIZE_PER_CLASS and np.minimum(counts, quota).sum() > SAMPLE_SIZE:
        quota = max(MIN_SAMPLE_SIZE_PER_CLASS, quota * 7 // 8)
    order = np.lexsort((np.array(keys, dtype=np.uint64), images.labels))
    ranks = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.sort(order[ranks < quota]).tolist()


def _hash_name(name: str) -> int:
    """The file name comes first, so that the sample stays the same when the data is moved."""
    encoded = name.encode(errors="replace").replace(b"\\", b"/")
    return zlib.crc32(encoded.rpartition(b"/")[2]) << 32 | zlib.crc32(encoded)


def _hash_content(images: ImageSet, index: int) -> int:
    try:
        raw = images.read(index)
        # Decoding a Pillow image here would truncate it to 8 bits.
        path = raw if isinstance(raw, str | Path) else getattr(raw, "filename", None)
        if path or isinstance(raw, str | Path):
            return _hash_name(str(path))
        return zlib.crc32(raw if isinstance(raw, bytes) else raw.tobytes()) << 32
    except _FAILURES:
        return 2**64 - 1


def _is_high_depth(images: ImageSet, index: int) -> bool | None:
    """From the header alone; None if the image is unreadable."""
    try:
        with open_checked_image(images.read(index), DEFAULT_PIXEL_FORMAT.decoder_version) as image:
            return isinstance(image, SampleImage) and image.is_high_depth
    except _FAILURES:
        return None


def _measure_image(images: ImageSet, index: int) -> ImageStatistics | None:
    try:
        raw = images.read(index)
        with open_checked_image(raw, DEFAULT_PIXEL_FORMAT.decoder_version) as image:
            assert isinstance(image, SampleImage)
            with reserve_decoding_memory(image):
                color = image.read_samples().color
                dtype, sample = color.dtype, subsample_pixels(color)
                del color
    except _FAILURES:
        return None
    low, high = compute_robust_range(sample)
    # Distinct values, so that a constant background or a no-data value counts once.
    channel_values = [
        np.unique(channel[~np.isnan(channel)]).astype(np.float64)
        for channel in np.moveaxis(sample, 2, 0)
    ]
    values, width = np.concatenate(channel_values), high - low
    inliers = values[(values >= low - width) & (values <= high + width)]
    return ImageStatistics(
        label=int(images.labels[index]),
        is_float=dtype.kind == "f",
        is_array=isinstance(raw, np.ndarray),
        eight_bit_white=get_full_scale(dtype) if is_upscaled_eight_bit(sample, dtype) else None,
        extremes=find_extremes(values),
        core_range=(low, high),
        inlier_range=find_extremes(inliers),
        channel_quantiles=[
            np.quantile(distinct, _QUANTILES) if distinct.size else distinct
            for distinct in channel_values
        ],
    )
