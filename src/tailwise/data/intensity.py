"""Maps high-bit-depth values to 8 bits, and refuses images that the mapping would destroy."""

from functools import lru_cache

import numpy as np

from tailwise.common.errors import DataError
from tailwise.data.pixel_format import PixelFormat

type Curve = tuple[float, ...]  # stored values that map to evenly spaced levels from 0 to 255

UNIT_RANGE = (0.0, 1.0)
# The white level of unit floats and of 8, 10, 12, 14 and 16 bits.
WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
_MAX_SAMPLE_SIDE = 512
_MAX_PERCENTILE_SIDE = 128
_ROUNDING_SLACK = 1.001
_DEPTH_ADVICE = "pass it in the format of the training images, or train on images like it"


def select_curve(color: np.ndarray, pixel_format: PixelFormat, *, is_array: bool) -> Curve:
    """The mapping for the high-bit-depth values ``color``, of shape ``(H, W, C)``.

    Raises `DataError` if the values are not on the scale of the training images. ``is_array``
    says that the caller passed the values, which may therefore be normalised.
    """
    curve, is_float = pixel_format.intensity_curve, color.dtype.kind == "f"
    if curve is None or (curve == UNIT_RANGE and not is_float):
        return _select_full_scale_curve(color, pixel_format.decoder_version, is_array)
    if is_float and curve == UNIT_RANGE and is_array and find_extremes(color)[0] < 0:
        raise _build_full_scale_error(color, is_array)
    if is_float and pixel_format.accepts_unit_floats and is_within(color, 1):
        return UNIT_RANGE
    _check_fitted_range(subsample_pixels(color), curve[0], curve[-1], pixel_format.min_peak)
    return curve


def check_eight_bit_accepted(pixel_format: PixelFormat) -> None:
    if pixel_format.intensity_range and not pixel_format.accepts_eight_bit:
        low, high = pixel_format.intensity_range
        raise DataError(
            "is an 8-bit image, but the model reads high-bit-depth values from "
            f"{low:g} to {high:g}; {_DEPTH_ADVICE}"
        )


def apply_curve(values: np.ndarray, curve: Curve) -> np.ndarray:
    """``values`` as uint8 of the same shape. NaN maps to 0; values outside ``curve`` saturate."""
    if values.dtype in (np.uint16, np.int16):
        return _build_lookup_table(curve, values.dtype)[values.view(np.uint16)]
    return _interpolate_levels(values, curve)


def select_alpha_curve(alpha: np.ndarray) -> Curve:
    """Alpha has its own scale: 12-bit data may mark opaque pixels with 4095 or with 65535."""
    peak, full_scale = find_extremes(alpha)[1], get_full_scale(alpha.dtype)
    if peak in WHITE_LEVELS:
        return (0, peak)
    if peak == 0 or full_scale / 4 <= peak <= full_scale * _ROUNDING_SLACK:
        return (0, full_scale)
    raise DataError(
        f"has a last channel that peaks at {peak:g}, which is no {alpha.dtype} alpha channel; "
        "select at most 3 channels"
    )


def get_full_scale(dtype: np.dtype) -> int:
    """The value of white by the type alone. Other integers than uint16 hold 8-bit values."""
    if dtype.kind == "u" and dtype.itemsize == 2:
        return 65535
    return 1 if dtype.kind in "fb" else 255


def find_extremes(values: np.ndarray) -> tuple[float, float]:
    """The minimum and the maximum, ignoring NaN."""
    return float(np.fmin.reduce(values, axis=None)), float(np.fmax.reduce(values, axis=None))


def is_within(values: np.ndarray, white: float) -> bool:
    low, high = find_extremes(values)
    return low >= 0 and high <= white * _ROUNDING_SLACK


def subsample_pixels(color: np.ndarray) -> np.ndarray:
    """A regular grid of ``color`` as floats ``(h, w, C)``, with NaN for non-finite values."""
    row_step, column_step = (-(-side // _MAX_SAMPLE_SIDE) for side in color.shape[:2])
    sample = color[::row_step, ::column_step].astype(np.result_type(color.dtype, np.float32))
    is_finite = np.isfinite(sample)
    if not is_finite.any():
        raise DataError("has no finite pixel value")
    sample[~is_finite] = np.nan
    return sample


def compute_robust_range(sample: np.ndarray) -> tuple[float, float]:
    """The extremes of ``sample`` ``(h, w, C)`` without hot or dead pixels, rows and columns.

    A median filter removes those and, unlike a percentile, keeps a spot of 3 x 3 pixels. It also
    removes fine texture, so the range is widened to the 2nd and 98th percentiles.
    """
    filtered = _filter_columns(_filter_columns(sample).swapaxes(0, 1))
    low, high = find_extremes(filtered)
    row_step, column_step = (-(-side // _MAX_PERCENTILE_SIDE) for side in sample.shape[:2])
    values = sample[::row_step, ::column_step]
    values = np.sort(values[~np.isnan(values)])
    if not values.size:
        return find_extremes(sample)
    tail_count = len(values) // 50
    return float(np.fmin(low, values[tail_count])), float(np.fmax(high, values[-1 - tail_count]))


def _filter_columns(values: np.ndarray) -> np.ndarray:
    """The median of every 5 consecutive rows, by a sorting network that skips NaN."""
    if len(values) < 5:
        return values
    a, b, c, d, e = (values[start : len(values) - 4 + start] for start in range(5))
    lower = np.fmax(np.fmin(a, b), np.fmin(c, d))
    upper = np.fmin(np.fmax(a, b), np.fmax(c, d))
    return np.fmax(np.fmin(lower, upper), np.fmin(np.fmax(lower, upper), e))


def is_upscaled_eight_bit(sample: np.ndarray, dtype: np.dtype) -> bool:
    """Whether ``sample``, stored as ``dtype``, holds only the 256 levels of an 8-bit image."""
    full_scale = get_full_scale(dtype)
    levels = sample * (255 / full_scale)
    is_exact = not (np.abs(levels - np.rint(levels)) > 1e-5 * levels).any()
    is_shifted = full_scale == 65535 and not (sample % 256).any()
    return is_within(sample, full_scale) and (is_exact or is_shifted)


def _select_full_scale_curve(color: np.ndarray, decoder_version: int, is_array: bool) -> Curve:
    full_scale = get_full_scale(color.dtype)
    if not is_within(color, full_scale) or (decoder_version == 1 and np.isnan(color).any()):
        raise _build_full_scale_error(color, is_array)
    if decoder_version > 1 and full_scale == 65535:
        sample = subsample_pixels(color)
        low, high = compute_robust_range(sample)
        # Data of at most 14 bits, or a narrow band such as that of a thermal camera.
        is_narrow = high <= full_scale / 4 or high - low <= full_scale / 16
        if is_narrow and low < high and not is_upscaled_eight_bit(sample, color.dtype):
            raise DataError(
                f"has 16-bit values from only {low:g} to {high:g}, but the model was trained on "
                f"8-bit images and reads 16 bits as 0 to 65535; {_DEPTH_ADVICE}"
            )
    return (0, full_scale)


def _build_full_scale_error(color: np.ndarray, is_array: bool) -> DataError:
    low, high = find_extremes(color)
    advice = "pass them unnormalised, as uint8 or as floats in 0..1" if is_array else _DEPTH_ADVICE
    return DataError(
        f"has {color.dtype} values from {low:g} to {high:g}, outside "
        f"0..{get_full_scale(color.dtype)}; {advice}"
    )


def _check_fitted_range(
    sample: np.ndarray, low: float, high: float, min_peak: float | None
) -> None:
    finite_count, width = sample.size - np.count_nonzero(np.isnan(sample)), high - low

    def compute_share_outside(margin: float) -> float:
        is_outside = (sample < np.float64(low - margin)) | (sample > np.float64(high + margin))
        return np.count_nonzero(is_outside) / finite_count

    is_clipped = compute_share_outside(0) > 0.5 or compute_share_outside(width) > 0.1
    image_low, image_high = compute_robust_range(sample)
    is_dim = min_peak is not None and image_low < image_high < min_peak
    if is_clipped or is_dim:
        raise DataError(
            f"has values from {image_low:g} to {image_high:g}, but the model reads values from "
            f"{low:g} to {high:g}; {_DEPTH_ADVICE}"
        )


def _interpolate_levels(values: np.ndarray, curve: Curve) -> np.ndarray:
    if len(curve) == 2:  # several times as fast as np.interp
        levels = (values.astype(np.float64) - curve[0]) * (255 / (curve[1] - curve[0]))
    else:
        levels = np.interp(values, curve, np.linspace(0, 255, len(curve)))
    return np.rint(np.fmin(np.fmax(levels, 0), 255)).astype(np.uint8)  # fmax drops NaN


@lru_cache(maxsize=16)
def _build_lookup_table(curve: Curve, dtype: np.dtype) -> np.ndarray:
    return _interpolate_levels(np.arange(65536, dtype=np.uint16).view(dtype), curve)
