"""Images that are Python objects: paths, bytes, file objects, Pillow images, arrays, tensors."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tailwise.common.errors import DataError
from tailwise.data.decoding import RawImage
from tailwise.data.source import Source


def is_file_object(value: Any) -> bool:
    return callable(getattr(value, "read", None)) and not hasattr(value, "shape")


def get_file_name(file: Any) -> str | None:
    """The name of a file object or of a web framework's upload, if it has one."""
    names = (getattr(file, attribute, None) for attribute in ("filename", "name"))
    return next((str(name) for name in names if name and isinstance(name, str | Path)), None)


def read_file_object(file: Any) -> bytes | str:
    """The whole content of ``file``. A seekable file keeps its position."""
    if inspect.iscoroutinefunction(file.read):  # Starlette's UploadFile wraps a plain file
        file = file.file
    try:
        if not (hasattr(file, "seekable") and file.seekable()):
            return file.read()
        position = file.tell()
        file.seek(0)
        content = file.read()
        file.seek(position)
    except (OSError, ValueError) as error:
        raise DataError(
            f"{get_file_name(file) or 'The file object'} cannot be read ({error}). "
            "Pass a file that is open in the mode 'rb'."
        ) from None
    return content


def to_raw_image(image: Any) -> RawImage:
    if isinstance(image, str | Path | bytes | Image.Image):
        return image
    if isinstance(image, os.PathLike):
        return os.fspath(image)
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if isinstance(image, Mapping):  # a Hugging Face image that was not decoded
        return image.get("bytes") or image.get("path") or b""
    if is_file_object(image):
        content = read_file_object(image)
        return content.encode() if isinstance(content, str) else content
    return np.asarray(image.detach().cpu() if hasattr(image, "detach") else image)


def build_source(images: Any, first_index: int = 0) -> Source:
    """A source over an indexable sequence of images. File objects are read immediately.

    Images without a path are numbered from ``first_index``.
    """
    if hasattr(images, "to_list"):  # a pandas column is indexed by its labels, not by position
        images = images.to_list()
    names = {}
    if isinstance(images, list | tuple):
        images = list(images)
        for row, image in enumerate(images):
            if is_file_object(image):
                names[row], images[row] = get_file_name(image), to_raw_image(image)

    def get_name(row: int) -> str:
        image = images[row]
        if isinstance(image, str | os.PathLike):
            return os.fspath(image)
        stored_path = image.get("path") if isinstance(image, Mapping) else None
        return names.get(row) or stored_path or f"image {first_index + row}"

    return Source(lambda row: to_raw_image(images[row]), get_name)
