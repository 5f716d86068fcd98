"""From an image in any format and mode to the upright RGB square that a network reads."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image

from tailwise.common.errors import DataError
from tailwise.data.formats.memory import check_pixel_count, reserve_decoding_memory
from tailwise.data.formats.opening import MAX_PIXELS, open_image
from tailwise.data.formats.opening import RawImage as RawImage
from tailwise.data.formats.stored_image import SampleImage, StoredImage, read_orientation
from tailwise.data.intensity import (
    Curve,
    apply_curve,
    check_eight_bit_accepted,
    get_full_scale,
    select_alpha_curve,
    select_curve,
)
from tailwise.data.pixel_format import DEFAULT_PIXEL_FORMAT, PixelFormat
from tailwise.data.resize import ResizeConfig

_SUPPORTED_SUFFIXES = (
    "jpg jpeg jpe jfif mpo png apng webp bmp gif tif tiff heic heif hif avif jp2 j2k jpf "
    "ppm pgm pbm pnm tga"
)
# Listed too, so that such files are reported as unreadable instead of being skipped silently.
_UNSUPPORTED_SUFFIXES = "jxl svg dcm dicom ico pcx dng cr2 cr3 nef arw orf raf rw2 exr psd"
IMAGE_SUFFIXES = tuple(
    f".{suffix}" for suffix in f"{_SUPPORTED_SUFFIXES} {_UNSUPPORTED_SUFFIXES}".split()
)

# Larger images are box-filtered down to this while they are converted.
MAX_LOADED_PIXELS = 32_000_000
_STRIP_PIXELS = 4_000_000
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

type _StripReader = Callable[[int, int], Image.Image]  # the rows top:bottom, in an 8-bit mode


def decode(
    raw: RawImage, resize_config: ResizeConfig, pixel_format: PixelFormat = DEFAULT_PIXEL_FORMAT
) -> np.ndarray:
    """`load_image`, then `resize_image`: uint8 ``(size, size, 3)``."""
    return resize_image(load_image(raw, resize_config, pixel_format), resize_config)


def load_image(
    raw: RawImage, resize_config: ResizeConfig, pixel_format: PixelFormat
) -> Image.Image:
    """The whole image, upright and in 8-bit RGB.

    Args:
        raw: A path, the bytes of a file, a Pillow image or an array. It is not modified.
        resize_config: Large images are reduced, but not below its ``jpeg_draft``.
        pixel_format: The mapping of high-bit-depth values.

    Raises:
        DataError: With a predicate that follows the image's name, such as "does not exist".
    """
    with open_checked_image(raw, pixel_format.decoder_version) as stored:
        owned = stored if isinstance(stored, Image.Image) and stored is not raw else None
        if owned is not None:
            owned.draft("RGB", (resize_config.jpeg_draft, resize_config.jpeg_draft))
        with reserve_decoding_memory(stored):
            image = _load_rgb(stored, resize_config, pixel_format, isinstance(raw, np.ndarray))
            if owned is not None and owned is not image:
                owned.close()  # frees its pixels before another thread takes the reservation
    return image


def resize_image(image: Image.Image, resize_config: ResizeConfig) -> np.ndarray:
    """An RGB image as uint8 ``(size, size, 3)``."""
    if resize_config.letterbox:
        return _letterbox_image(image, resize_config)
    box = resize_config.compute_box(*image.size)
    return np.asarray(
        image.resize((resize_config.size, resize_config.size), Image.Resampling.BICUBIC, box)
    )


def _letterbox_image(image: Image.Image, resize_config: ResizeConfig) -> np.ndarray:
    """Center the resized image on the median colour of its border."""
    left, top, right, bottom = resize_config.compute_input_box(*image.size)
    pixels = np.asarray(image.resize((right - left, bottom - top), Image.Resampling.BICUBIC))
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    output = np.full((resize_config.size,) * 2 + (3,), np.median(border, axis=0), np.uint8)
    output[top:bottom, left:right] = pixels
    return output


def describe_preprocessing(
    resize_config: ResizeConfig, pixel_format: PixelFormat
) -> dict[str, Any]:
    """The steps from a file to the network's input, as JSON values; see docs/onnx.md."""
    curve = pixel_format.intensity_curve
    return {
        "jpeg_draft": resize_config.jpeg_draft,
        "exif_transpose": True,
        "full_depth": pixel_format.decoder_version > 1,
        "intensity_curve": None if curve is None else list(curve),
        "accepts_eight_bit": pixel_format.accepts_eight_bit,
        "accepts_unit_floats": pixel_format.accepts_unit_floats,
        "background": "white",
        "mode": "RGB",
        "center_crop": resize_config.crop,
        "letterbox": resize_config.letterbox,
        "size": [resize_config.size] * 2,
        "resample": "bicubic",
        "layout": "NCHW",
        "range": [0, 1],
    }


def read_native_side(raw: RawImage) -> float | None:
    """The side of a square as large as the image, from its header alone; None if unreadable."""
    try:
        with open_checked_image(raw, DEFAULT_PIXEL_FORMAT.decoder_version) as image:
            return (image.width * image.height) ** 0.5
    except DataError:  # `decode` will give the reason
        return None


@contextmanager
def open_checked_image(raw: RawImage, decoder_version: int) -> Iterator[StoredImage]:
    """`open_image` with the pixel limit, raising every failure in the block as `DataError`."""
    try:
        with open_image(raw, decoder_version) as image:
            check_pixel_count(image)
            yield image
    except DataError:
        raise
    except Image.DecompressionBombError:
        raise DataError(f"has more than {MAX_PIXELS:,} pixels; scale it down") from None
    except FileNotFoundError:
        raise DataError("does not exist") from None
    except Exception as error:  # each decoder has its own exception types
        raise DataError(f"cannot be read: {str(error) or type(error).__name__}") from None


def _load_rgb(
    stored: StoredImage, resize_config: ResizeConfig, pixel_format: PixelFormat, is_array: bool
) -> Image.Image:
    if isinstance(stored, SampleImage):
        read_strip = _decode_samples(stored, pixel_format, is_array)
        orientation = stored.orientation
    else:
        read_strip = _decode_pillow_image(stored, pixel_format)
        orientation = read_orientation(stored)
    width, height, factor = stored.width, stored.height, 1
    if pixel_format.decoder_version > 1:
        factor = math.ceil(math.sqrt(width * height / MAX_LOADED_PIXELS))
        factor = max(1, min(factor, min(width, height) // resize_config.jpeg_draft))
    if factor == 1 and (width * height <= _STRIP_PIXELS or _is_opaque_rgb(stored)):
        image = _convert_to_rgb(read_strip(0, height))
    else:
        image = _convert_in_strips(read_strip, width, height, factor)
    transpose = _EXIF_TRANSPOSES.get(orientation)
    return image if transpose is None else image.transpose(transpose)


def _decode_pillow_image(image: Image.Image, pixel_format: PixelFormat) -> _StripReader:
    check_eight_bit_accepted(pixel_format)
    image.load()
    return lambda top, bottom: (
        image if bottom - top == image.height else image.crop((0, top, image.width, bottom))
    )


def _decode_samples(image: SampleImage, pixel_format: PixelFormat, is_array: bool) -> _StripReader:
    if not image.is_high_depth:
        check_eight_bit_accepted(pixel_format)
    samples = image.read_samples()
    color, alpha = samples.color, samples.alpha
    curve: Curve = (0, get_full_scale(color.dtype))
    alpha_curve, is_legacy = curve, pixel_format.decoder_version == 1
    if image.is_high_depth:
        curve = select_curve(color, pixel_format, is_array=is_array)
        if alpha is not None and not is_legacy:
            alpha_curve = select_alpha_curve(alpha)

    def quantize_values(values: np.ndarray, mapping: Curve) -> np.ndarray:
        if values.dtype == np.uint8:
            return values
        if is_legacy:  # float32 rounds some values to another level than `apply_curve` does
            return np.rint(values.astype(np.float32) * (255 / mapping[1])).astype(np.uint8)
        return apply_curve(values, mapping)

    def read_strip(top: int, bottom: int) -> Image.Image:
        levels = quantize_values(color[top:bottom], curve)
        if levels.shape[2] == 2:
            levels = np.pad(levels, ((0, 0), (0, 0), (0, 1)))
        if alpha is not None:
            levels = np.dstack([levels, quantize_values(alpha[top:bottom], alpha_curve)])
        return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)

    return read_strip


def _convert_in_strips(
    read_strip: _StripReader, width: int, height: int, factor: int
) -> Image.Image:
    """Convert to RGB and reduce by ``factor``, without full-size intermediate images."""
    output = Image.new("RGB", (math.ceil(width / factor), math.ceil(height / factor)))
    row_count = factor * max(1, _STRIP_PIXELS // (width * factor))
    for top in range(0, height, row_count):
        strip = _convert_to_rgb(read_strip(top, min(top + row_count, height)))
        output.paste(strip.reduce(factor), (0, top // factor))
    return output


def _is_opaque_rgb(image: StoredImage) -> bool:
    return (
        isinstance(image, Image.Image) and image.mode == "RGB" and not image.has_transparency_data
    )


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        # Dropping the alpha would turn black line art on a transparent background all black.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
