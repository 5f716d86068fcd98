"""Derives one intensity mapping from the statistics of high-bit-depth training images."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tailwise.data.intensity import WHITE_LEVELS, Curve
from tailwise.data.pixel_format import DEFAULT_PIXEL_FORMAT, PixelFormat

type Range = tuple[float, float]

# Standardised images stay within this many standard deviations of zero.
_MAX_NORMALIZED_VALUE = 8
# A linear mapping that leaves the median image fewer output levels than this is reconsidered.
_MIN_LEVEL_COUNT = 24
_SEGMENT_COUNT = 128


@dataclass(frozen=True, kw_only=True)
class ImageStatistics:
    """The value distribution of one high-bit-depth image."""

    label: int
    is_float: bool
    is_array: bool
    eight_bit_white: int | None  # the white level, if the image is an upscaled 8-bit image
    extremes: Range
    core_range: Range  # without isolated outliers
    inlier_range: Range  # the values within one width of `core_range`
    channel_quantiles: list[np.ndarray]  # for each channel, from the minimum to the maximum


def fit_intensity_mapping(
    statistics: Sequence[ImageStatistics], *, has_eight_bit: bool
) -> PixelFormat:
    """Fit a `PixelFormat` that covers every image in ``statistics``, in whichever order.

    ``has_eight_bit`` says that the training images include 8-bit ones too.
    """
    if not statistics or _are_normalized_arrays(statistics):
        return DEFAULT_PIXEL_FORMAT  # under which decoding refuses such arrays
    floats = [item for item in statistics if item.is_float]
    has_unit_floats = 0 < len(floats) < len(statistics) and all(
        item.extremes[0] >= 0 and item.extremes[1] <= 1 for item in floats
    )
    if has_unit_floats:  # they do not share a scale with the integer images
        statistics, floats = [item for item in statistics if not item.is_float], []

    white, knots = _find_white_level(statistics), tuple[float, ...]()
    low, high = (0.0, float(white)) if white else _compute_padded_range(statistics)
    if not all(item.eight_bit_white for item in statistics):
        knots = _fit_knots(statistics, low, high)
    is_full_scale = white is not None and not knots
    return PixelFormat(
        intensity_range=(low, high),
        intensity_knots=knots,
        min_peak=_compute_min_peak(statistics, high),
        accepts_eight_bit=has_eight_bit or is_full_scale,
        accepts_unit_floats=has_unit_floats or ((has_eight_bit or is_full_scale) and not floats),
    )


def _merge_ranges(ranges: Iterable[Range]) -> Range:
    lows, highs = zip(*ranges, strict=True)
    return float(min(lows)), float(max(highs))


def _are_normalized_arrays(statistics: Sequence[ImageStatistics]) -> bool:
    low, high = _merge_ranges(item.extremes for item in statistics)
    are_float_arrays = all(item.is_array and item.is_float for item in statistics)
    return are_float_arrays and low < 0 and max(-low, high) <= _MAX_NORMALIZED_VALUE


def _find_white_level(statistics: Sequence[ImageStatistics]) -> int | None:
    """The white level of the standard bit depth that the values fill, if there is one."""
    eight_bit_whites = {item.eight_bit_white for item in statistics}
    if len(eight_bit_whites) == 1 and None not in eight_bit_whites:
        return eight_bit_whites.pop()
    core_low, core_high = _merge_ranges(item.core_range for item in statistics)
    low, high = _merge_ranges(item.inlier_range for item in statistics)
    levels = WHITE_LEVELS if all(item.is_float for item in statistics) else WHITE_LEVELS[1:]
    white = next((level for level in levels if core_high <= level), None)
    if white is None or core_low < 0:
        return None
    # Floats in 0..1 usually come from 8-bit files, which the model should go on accepting.
    return white if high - low >= white / (4 if white == 1 else 2) else None


def _compute_padded_range(statistics: Sequence[ImageStatistics]) -> Range:
    """The margin keeps saturated outliers distinct from the brightest regular pixel."""
    low, high = _merge_ranges(item.inlier_range for item in statistics)
    if low == high:  # isolated pixels are all that these images show
        low, high = _merge_ranges(item.extremes for item in statistics)
    # On a coarse grid, one more image seldom changes the range and invalidates cached features.
    step = _floor_to_power_of_two((high - low or abs(high) or 1) / 16)
    return (math.floor(low / step) - 1) * step, (math.ceil(high / step) + 1) * step


def _compute_min_peak(statistics: Sequence[ImageStatistics], high: float) -> float | None:
    """At most half the peak of the darkest image, and at most a quarter of white."""
    core_ranges = (item.core_range for item in statistics)
    darkest_peak = min((peak for low, peak in core_ranges if low < peak), default=0)
    if darkest_peak <= 0:
        return None
    return min(_floor_to_power_of_two(darkest_peak / 2), high / 4)


def _floor_to_power_of_two(value: float) -> float:
    return 2.0 ** math.floor(math.log2(value))


def _fit_knots(statistics: Sequence[ImageStatistics], low: float, high: float) -> Curve:
    """The knots of a curve that skips unused values, or none if a linear mapping will do.

    A distant class, a weak channel, a blank frame or a no-data value widens the range until
    most images keep only a few levels.
    """
    linear_counts = _count_median_levels(statistics, (low, high))
    if linear_counts.min() >= _MIN_LEVEL_COUNT:
        return ()
    curve = _fit_equalizing_curve(statistics, low, high)
    curve_counts = _count_median_levels(statistics, curve)
    is_improved = (linear_counts < _MIN_LEVEL_COUNT) & (curve_counts > 2 * linear_counts)
    return curve[1:-1] if is_improved.any() else ()


def _count_median_levels(statistics: Sequence[ImageStatistics], curve: Curve) -> np.ndarray:
    """For each channel, the median number of levels from an image's 5th to 95th percentile."""
    levels = np.linspace(0, 255, len(curve))
    counts: dict[int, list[float]] = {}
    for item in statistics:
        for channel, quantiles in enumerate(item.channel_quantiles):
            if quantiles.size:
                lower, upper = np.interp(quantiles[[1, -2]], curve, levels)
                counts.setdefault(channel, []).append(upper - lower)
    return np.array([np.median(counts[channel]) for channel in sorted(counts)])


def _fit_equalizing_curve(statistics: Sequence[ImageStatistics], low: float, high: float) -> Curve:
    """Three parts class-balanced histogram equalisation, one part linear."""
    class_sizes = Counter(item.label for item in statistics)
    image_values = [np.concatenate(item.channel_quantiles) for item in statistics]
    weights = np.repeat(
        [1 / class_sizes[item.label] for item in statistics], list(map(len, image_values))
    )
    values = np.concatenate(image_values)
    order = np.lexsort((weights, values))  # makes the rounding of the sums independent of order
    order = order[(values[order] > low) & (values[order] < high)]
    if not order.size:
        return (low, high)
    distinct, inverse = np.unique(values[order], return_inverse=True)
    mass = np.bincount(inverse, weights[order])
    cumulative = (np.cumsum(mass) - mass / 2) / mass.sum()
    levels = 0.75 * cumulative + 0.25 * (distinct - low) / (high - low)
    curve = np.interp(
        np.linspace(0, 1, _SEGMENT_COUNT + 1), np.r_[0, levels, 1], np.r_[low, distinct, high]
    )
    return tuple(np.unique(curve).tolist())
