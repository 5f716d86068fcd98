"""Chooses the decoder for an image, from its header."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import imagecodecs
import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from tailwise.common.errors import DataError
from tailwise.data.formats.stored_image import SampleImage, Samples, StoredImage, read_orientation
from tailwise.data.formats.tiff import TIFF_SIGNATURES, open_tiff

# A path, an encoded file, a Pillow image, or pixels: grey, channels last or channels first.
type RawImage = str | Path | bytes | Image.Image | np.ndarray

# Above the 200 megapixels of the largest phone cameras, which Pillow's own guard refuses.
MAX_PIXELS = 256_000_000
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)

# Without an allowlist, Pillow would pass PostScript to Ghostscript, whatever the file's suffix.
_PILLOW_FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "JPEG2000", "PPM", "TGA"]
if find_spec("pillow_heif"):  # an extra, because its wheels are under the GPL
    import pillow_heif

    pillow_heif.register_heif_opener()
    _PILLOW_FORMATS.insert(-1, "HEIF")

_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_JPEG2000_CODESTREAM = b"\xff\x4f\xff\x51"  # the SOC and SIZ markers
_JPEG2000_DEPTH_OFFSET = 42  # of the first component's Ssiz byte: a sign bit and depth - 1


@contextmanager
def open_image(raw: RawImage, decoder_version: int) -> Iterator[StoredImage]:
    """Read the header of ``raw``. Its pixels can be decoded until the context exits."""
    if isinstance(raw, np.ndarray):
        yield _open_array(raw)
    elif isinstance(raw, Image.Image):
        with _open_pillow_image(raw, decoder_version) as image:
            yield image
    else:
        with io.BytesIO(raw) if isinstance(raw, bytes) else Path(raw).open("rb") as file:
            yield _open_file(file, decoder_version)


def _open_file(file: IO[bytes], decoder_version: int) -> StoredImage:
    header = file.read(12)
    file.seek(0)
    if decoder_version > 1 and header.startswith(TIFF_SIGNATURES):
        return open_tiff(file)
    try:
        image = Image.open(file, formats=_PILLOW_FORMATS)
    except UnidentifiedImageError:
        if "HEIF" not in _PILLOW_FORMATS and header[4:8] == b"ftyp" and header[8:] in _HEIF_BRANDS:
            raise DataError(
                "is a HEIC image, which needs the extra `heic`: pip install pillow-heif"
            ) from None
        raise DataError("is not in an image format that tailwise reads") from None
    truncated = _open_truncated_format(image, file) if decoder_version > 1 else None
    return truncated or _wrap_high_depth_mode(image)


@contextmanager
def _open_pillow_image(image: Image.Image, decoder_version: int) -> Iterator[StoredImage]:
    """A caller's image that is not yet decoded is read from its file, as its path would be."""
    if (
        decoder_version > 1
        and isinstance(image, ImageFile.ImageFile)
        and image.format in ("TIFF", "PNG", "PPM", "JPEG2000")
        and image.tile
        and image.tell() == 0
        and image.fp is not None
    ):
        position = image.fp.tell()
        image.fp.seek(0)
        content = image.fp.read()
        image.fp.seek(position)
        with open_image(content, decoder_version) as stored:
            yield stored
    else:
        yield _wrap_high_depth_mode(image)


def _open_array(values: np.ndarray) -> SampleImage:
    shape, channel_counts = values.shape, (1, 3, 4)
    if values.ndim == 3 and shape[2] not in channel_counts:
        values = values.transpose(1, 2, 0)
    if not values.size or values.ndim < 2 or values.shape[2:] not in ((), (1,), (3,), (4,)):
        raise DataError(f"is an array of shape {shape}, which is no grey, RGB or RGBA image")
    if values.dtype.kind not in "buif":
        raise DataError(f"is an array of dtype {values.dtype}; pass integers or floats")
    height, width, channel_count = np.atleast_3d(values).shape
    return SampleImage(
        width, height, channel_count, values.dtype, lambda: Samples.from_interleaved(values)
    )


def _wrap_high_depth_mode(image: Image.Image) -> StoredImage:
    """Pillow's own conversion clips the modes I, F and I;16 at 255."""
    if image.mode not in ("I", "F") and not image.mode.startswith("I;16"):
        return image

    def read_samples() -> Samples:
        values = np.asarray(image)
        # Pillow opens 16-bit PGM files in mode I.
        if image.mode == "I" and values.min() >= 0 and values.max() <= 65535:
            values = values.astype(np.uint16)
        return Samples.from_interleaved(values)

    # Pillow rotates a TIFF itself, and a PNG may store its EXIF after the pixels.
    if image.format == "PNG" and image.width * image.height <= MAX_PIXELS:
        image.load()
    orientation = 1 if image.format == "TIFF" else read_orientation(image)
    dtype: np.dtype = np.dtype({"I": np.int32, "F": np.float32}.get(image.mode, np.uint16))
    return SampleImage(image.width, image.height, 1, dtype, read_samples, orientation)


def _open_truncated_format(image: ImageFile.ImageFile, file: IO[bytes]) -> SampleImage | None:
    """The PNG, JPEG 2000 and PPM files that Pillow would truncate to 8 bits; None for others."""
    decode_content: Callable[[bytes], np.ndarray]
    arguments: Any = image.tile[0].args if image.tile else None
    if image.format == "PNG" and ";16" in arguments:
        decode_content = imagecodecs.png_decode
    elif image.format == "JPEG2000" and _read_jpeg2000_depth(file) > 8:
        decode_content = imagecodecs.jpeg2k_decode
    elif image.format == "PPM" and image.tile[0].codec_name == "ppm" and image.mode == "RGB":
        max_value, offset = arguments[1], image.tile[0].offset
        if max_value <= 255:
            return None

        def decode_content(content: bytes) -> np.ndarray:
            values = np.frombuffer(content, ">u2", image.width * image.height * 3, offset)
            # Pillow scales grey files by their declared maximum in the same way.
            scaled = np.rint(values * np.float32(65535 / max_value)).clip(max=65535)
            return scaled.astype(np.uint16).reshape(image.height, image.width, 3)
    else:
        return None

    def read_samples() -> Samples:
        file.seek(0)
        return Samples.from_interleaved(decode_content(file.read()))

    return SampleImage(
        *image.size,
        len(image.getbands()),
        np.dtype(np.uint16),
        read_samples,
        read_orientation(image),
    )


def _read_jpeg2000_depth(file: IO[bytes]) -> int:
    file.seek(0)
    content = file.read()
    return (content[content.index(_JPEG2000_CODESTREAM) + _JPEG2000_DEPTH_OFFSET] & 0x7F) + 1
