"""Detects segmentation masks that lie beside the photos and would be trained on as photos."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from tailwise.common.errors import DataError
from tailwise.data.decoding import load_image, read_native_side
from tailwise.data.pixel_format import DEFAULT_PIXEL_FORMAT
from tailwise.data.readers.file_tree import find_common_prefix
from tailwise.data.readers.headings import has_mask_word
from tailwise.data.readers.table import sample_evenly
from tailwise.data.resize import ResizeConfig

_SAMPLED_PAIRS = 16
_SAMPLED_SIDE = 128
# A mask has at least this share of its pixels in this many colours; edges may be anti-aliased.
_MASK_PIXEL_SHARE = 0.9
_MASK_COLOUR_COUNT = 8
_NAME_TAG = re.compile(r"[-_. ](mask|seg|segmentation|gt|label|trimap)s?([-_ ]?\d+)?$")


def check_no_masks(paths: Sequence[str]) -> None:
    """Raise `DataError` if files among ``paths`` are the masks of others, by name and content."""
    pairs_by_glob: dict[str, list[tuple[str, str]]] = {}
    for photo, mask, pattern in _list_pairs(paths):
        pairs_by_glob.setdefault(pattern, []).append((photo, mask))
    for pattern, pairs in pairs_by_glob.items():
        sample = sample_evenly(pairs, _SAMPLED_PAIRS)
        confirmed = [pair for pair in sample if _is_mask_pair(*pair)]
        if 2 * len(confirmed) > len(sample):
            photo, mask = confirmed[0]
            raise DataError(
                f"The data has {len(pairs):,} pairs of a photo and its mask, such as {photo} and "
                f"{mask}. Omit the masks with --exclude '{pattern}'."
            )


def _list_pairs(paths: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """Each photo, a file that is named like its mask, and a glob for such files."""

    @cache
    def find_mask_directory(directory: str) -> tuple[str, str] | None:
        parts = directory.split(os.sep)  # noqa: PTH206
        depths = [depth for depth in range(common_depth, len(parts)) if has_mask_word(parts[depth])]
        return (os.sep.join(parts[: depths[-1]]), parts[depths[-1]]) if depths else None  # noqa: PTH118

    common_depth = find_common_prefix(paths).count(os.sep)
    first_by_stem: dict[str, str] = {}
    tagged, in_mask_directory = [], []
    for path in paths:
        stem, _, suffix = path.rpartition(".")
        if (first := first_by_stem.setdefault(stem, path)) != path and stem:
            yield first, path, f"*.{suffix}"
            yield path, first, f"*.{first.rpartition('.')[2]}"
        if found := find_mask_directory(path.rpartition(os.sep)[0]):
            in_mask_directory.append((path, *found))
        elif tag := _NAME_TAG.search(stem[-24:].lower()):
            tagged.append((path, stem[: -len(tag[0])], stem[-len(tag[0]) :][: len(tag[1]) + 1]))
    for path, stem, tag_text in tagged:
        if stem in first_by_stem:
            yield first_by_stem[stem], path, f"*{tag_text}*"
    if in_mask_directory:
        masks = {(parent, _get_id(path)): (path, name) for path, parent, name in in_mask_directory}
        for path in paths:
            directory, image_id = path.rpartition(os.sep)[0], _get_id(path)
            is_photo = not find_mask_directory(directory)
            while is_photo:
                if match := masks.pop((directory, image_id), None):
                    yield path, *match
                is_photo, directory = not match and bool(directory), directory.rpartition(os.sep)[0]


def _get_id(path: str) -> str:
    return _NAME_TAG.sub("", path.rpartition(os.sep)[2].rpartition(".")[0].lower())


def _is_mask_pair(photo: str, mask: str) -> bool:
    try:
        photo_pixels, mask_pixels = map(_sample_pixels, (photo, mask))
    except DataError:  # decoding reports unreadable files
        return False
    # Two drawings are both flat, and an unrelated drawing has another size.
    is_photo = not _is_flat(photo_pixels) or (_is_grey(mask_pixels) and not _is_grey(photo_pixels))
    is_related = read_native_side(photo) == read_native_side(mask) or has_mask_word(mask)
    return _is_flat(mask_pixels) and is_photo and is_related


def _sample_pixels(path: str) -> np.ndarray:
    """A regular grid of RGB values, with the shape ``(N, 3)``."""
    image = load_image(path, ResizeConfig(_SAMPLED_SIDE), DEFAULT_PIXEL_FORMAT)
    step = max(image.size) // _SAMPLED_SIDE + 1
    return np.asarray(image)[::step, ::step].reshape(-1, 3)


def _is_flat(pixels: np.ndarray) -> bool:
    counts = np.unique(pixels, axis=0, return_counts=True)[1]
    return bool(np.sort(counts)[-_MASK_COLOUR_COUNT:].sum() >= _MASK_PIXEL_SHARE * len(pixels))


def _is_grey(pixels: np.ndarray) -> bool:
    return bool((pixels == pixels[:, :1]).all())
