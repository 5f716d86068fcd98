"""TIFF files: any sample type, and up to three pages as channels."""

from typing import IO

import numpy as np
import tifffile
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffPage

from tailwise.common.errors import DataError
from tailwise.data.formats.stored_image import SampleImage, Samples, StoredImage

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MAX_CHANNELS = 3
# Three channels, each with a full pyramid of reduced pages, stay below this.
_MAX_PAGES = 64
_GRAY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_ALPHA = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_STACK_ADVICE = "select the pages that show the class, or split or project the stack"


def open_tiff(file: IO[bytes]) -> StoredImage:
    """Read the header of a TIFF. ``file`` must stay open until the image is decoded."""
    pages = _select_pages(tifffile.TiffFile(file, name="image.tif"))
    first = pages[0]
    if first.dtype is None or first.dtype.kind not in "buif":
        raise DataError("has complex or unknown TIFF samples; save it as integers or floats")
    if first.imagedepth > 1:
        raise DataError(f"is a volume of {first.imagedepth} slices; {_STACK_ADVICE}")
    if len(pages) == 1 and _requires_pillow(first):
        image = Image.open(file, formats=["TIFF"])
        image.seek(first.index)
        return image
    for page in pages:
        _check_color_space(page)
    return SampleImage(
        first.imagewidth,
        first.imagelength,
        sum(page.samplesperpixel for page in pages),
        first.dtype,
        lambda: _read_page(first) if len(pages) == 1 else _read_pages_as_channels(pages),
        first.tags.valueof("Orientation", 1),
    )


def _select_pages(tiff: tifffile.TiffFile) -> list[TiffPage]:
    """The full-size pages, without thumbnails, pyramid levels and masks."""
    page_count = len(tiff.pages)
    pages = [tiff.pages[index].aspage() for index in range(min(page_count, _MAX_PAGES))]
    pages = [page for page in pages if not page.is_mask]
    if not pages:
        raise DataError("is a TIFF without a readable page")
    if pages[0].is_reduced and pages[0].subifds:
        raise DataError("is a camera raw file; convert it to TIFF or JPEG")
    pages = [page for page in pages if not page.is_reduced] or pages
    # Many writers do not flag their thumbnails.
    largest_area = max(page.imagewidth * page.imagelength for page in pages)
    pages = [page for page in pages if 2 * page.imagewidth * page.imagelength > largest_area]
    if len(pages) > MAX_CHANNELS or page_count > _MAX_PAGES:
        count = page_count if page_count > _MAX_PAGES else len(pages)
        raise DataError(
            f"has {count} pages, and at most {MAX_CHANNELS} can be read as channels; "
            f"{_STACK_ADVICE}"
        )
    if len({(page.imagewidth, page.imagelength, page.dtype) for page in pages}) > 1:
        raise DataError(
            f"has {len(pages)} pages that differ in size or sample type, so they cannot be read "
            "as channels; save each page as a file"
        )
    return pages


def _requires_pillow(page: TiffPage) -> bool:
    """Pillow converts palettes, CMYK, YCbCr, packed bits and alpha, for up to 8 bits."""
    if page.bitspersample > 8 or page.sampleformat != tifffile.SAMPLEFORMAT.UINT:
        return False
    if page.photometric in _GRAY:
        return page.bitspersample < 8 or page.compression == tifffile.COMPRESSION.OJPEG
    return page.photometric != PHOTOMETRIC.RGB or page.samplesperpixel > 3


def _has_alpha(page: TiffPage) -> bool:
    return bool(page.extrasamples) and page.extrasamples[-1] in _ALPHA


def _check_color_space(page: TiffPage) -> None:
    if page.photometric not in (*_GRAY, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE):
        name = getattr(page.photometric, "name", page.photometric)
        raise DataError(
            f"is a multi-page or high-bit-depth TIFF in the colour space {name}; "
            "convert it to grey or RGB"
        )
    channel_count = page.samplesperpixel - _has_alpha(page)
    if channel_count > MAX_CHANNELS:
        raise DataError(
            f"has {channel_count} channels, and at most {MAX_CHANNELS} can be read; "
            "select the channels that show the class"
        )


def _read_page(page: TiffPage) -> Samples:
    # The unsqueezed shape is (planes, depth, height, width, interleaved samples).
    values = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    values = values[0] if len(values) == 1 else np.moveaxis(values[..., 0], 0, -1)
    color, alpha = (values[..., :-1], values[..., -1]) if _has_alpha(page) else (values, None)
    if page.photometric == PHOTOMETRIC.MINISWHITE and color.dtype.kind in "bu":
        color ^= color.dtype.type(2**page.bitspersample - 1)
    return Samples(color, alpha)


def _read_pages_as_channels(pages: list[TiffPage]) -> Samples:
    first = pages[0]
    color = np.empty((first.imagelength, first.imagewidth, len(pages)), first.dtype)
    for index, page in enumerate(pages):
        values = _read_page(page).color
        color[..., index] = values.max(axis=2)
        # Microscopes export one channel as an RGB page, in grey or in a pure colour.
        if values.shape[2] > 1 and not all(
            np.array_equal(channel, color[..., index]) or not channel.any()
            for channel in np.moveaxis(values, 2, 0)
        ):
            raise DataError(
                f"has {len(pages)} pages in colour, and only single-channel pages can be read as "
                "channels; save each page as a file"
            )
    return Samples(color)
