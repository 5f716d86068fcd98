"""CIFAR-10 and CIFAR-100, as archives, unpacked, or downloaded by name."""

import io
import os
import pickle
import tarfile
import urllib.request
import zlib
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from tailwise.common.cache import create_cache_directory
from tailwise.common.errors import DataError
from tailwise.common.files import atomic_write, compute_file_digest
from tailwise.common.progress import Progress
from tailwise.data.readers.listing import Listing, concatenate_listings
from tailwise.data.readers.options import ReadOptions
from tailwise.data.readers.table import Table
from tailwise.data.source import Source

BASE_URL = "https://www.cs.toronto.edu/~kriz"
ARCHIVES = {
    "cifar10": ("cifar-10-binary.tar.gz", "c32a1d4ab5d03f1284b67883e8d87530"),
    "cifar100": ("cifar-100-binary.tar.gz", "03b5dce01913d631647c71ecec9e9cb8"),
}
_BATCHES = [f"data_batch_{number}" for number in range(1, 6)]
# The file of class names tells the layouts apart: its training files, then its test file.
_LAYOUTS = {
    "batches.meta.txt": ([f"{name}.bin" for name in _BATCHES], "test_batch.bin"),
    "fine_label_names.txt": (["train.bin"], "test.bin"),
    "batches.meta": (_BATCHES, "test_batch"),
    "meta": (["train"], "test"),
}
_FILE_NAMES = {name for meta, (train, test) in _LAYOUTS.items() for name in (meta, *train, test)}
_IMAGE_BYTES = 3 * 32 * 32


def download_archive(name: str, progress: Progress) -> Path:
    archive, md5 = ARCHIVES[name]
    path = create_cache_directory() / archive
    url = f"{os.environ.get('TAILWISE_CIFAR_URL', BASE_URL).rstrip('/')}/{archive}"
    with FileLock(f"{path}.lock"):
        if path.exists() and compute_file_digest(path, "md5") == md5:
            return path
        with atomic_write(path) as partial:
            try:
                with (
                    urllib.request.urlopen(url, timeout=60) as response,
                    partial.open("wb") as file,
                ):
                    size = int(response.headers.get("Content-Length", 0))
                    with progress.task(f"Downloading {name}", size) as advance:
                        while block := response.read(1 << 20):
                            advance(file.write(block))
            except (OSError, HTTPException) as error:
                raise DataError(
                    f"Could not download {url} ({error}). "
                    "Download the archive another way and pass its path."
                ) from None
            if compute_file_digest(partial, "md5") != md5:
                raise DataError(f"The download of {url} has the wrong checksum. Try again.")
    return path


def _find_batch_directory(directory: Path) -> Path | None:
    """The directory of CIFAR files: ``directory``, or the one that unpacking created in it."""
    for candidate in (directory, *sorted(directory.glob("cifar-10*"))):
        for meta, (_, test) in _LAYOUTS.items():
            if (candidate / meta).is_file() and (candidate / test).is_file():
                return candidate
    return None


def is_cifar(path: Path) -> bool:
    if path.is_dir():
        return _find_batch_directory(path) is not None
    return path.name.lower().endswith((".tar.gz", ".tgz", ".tar"))


def read_cifar(path: Path, options: ReadOptions) -> Listing:
    """The training and test splits of an archive or of an unpacked directory."""
    path = (path.is_dir() and _find_batch_directory(path)) or path
    try:
        files = _read_files(path)
        meta = next((name for name in _LAYOUTS if name in files), None)
        if meta is None:
            raise DataError(f"{path} is no CIFAR archive. Unpack it and pass the directory.")
        if meta.endswith(".txt"):
            classes = files[meta].decode().split()
        else:
            metadata = _ArrayUnpickler(files[meta]).load()
            classes = metadata.get("fine_label_names") or metadata["label_names"]
        train, test = _LAYOUTS[meta]
        listings = [
            _read_split(path, split, {name: files[name] for name in names}, classes)
            for split, names in (("train", train), ("test", [test]))
        ]
        return concatenate_listings(str(path), listings)
    except (
        tarfile.TarError, pickle.UnpicklingError, zlib.error, EOFError, LookupError, ValueError
    ) as error:  # fmt: skip
        raise DataError(f"{path} is damaged or incomplete ({error}). Download it again.") from None


def _read_files(path: Path) -> dict[str, bytes]:
    if path.is_dir():
        return {name: (path / name).read_bytes() for name in _FILE_NAMES if (path / name).is_file()}
    with tarfile.open(path) as archive:
        return {
            Path(member.name).name: file.read()
            for member in archive
            if Path(member.name).name in _FILE_NAMES and (file := archive.extractfile(member))
        }


def _read_split(path: Path, split: str, files: dict[str, bytes], classes: list[str]) -> Listing:
    blocks, labels = [], []
    for name, content in files.items():
        if name.endswith(".bin"):
            # CIFAR-100 puts a coarse label before the fine one.
            label_bytes = 1 if "batch" in name else 2
            records = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + _IMAGE_BYTES)
            blocks.append(records[:, label_bytes:])
            labels += records[:, label_bytes - 1].tolist()
        else:
            batch = _ArrayUnpickler(content).load()
            blocks.append(batch["data"])
            labels += batch.get("fine_labels") or batch["labels"]
    pixels = np.concatenate(blocks).reshape(-1, 3, 32, 32)
    return Listing(
        Source(pixels.__getitem__, lambda row: f"{path}#{split}/{row}"),
        [classes[label] for label in labels],
        Table(str(path), {}),
        [split] * len(labels),
        class_order=classes,
        empty_classes=classes,
        base_directory=path.parent,
    )


class _ArrayUnpickler(pickle.Unpickler):
    """Reads the Python editions, whose pickles may build arrays and nothing else."""

    def __init__(self, content: bytes) -> None:
        super().__init__(io.BytesIO(content), encoding="latin1")

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if (module, name) not in {
            ("numpy._core.multiarray", "_reconstruct"),
            ("numpy", "ndarray"),
            ("numpy", "dtype"),
            ("_codecs", "encode"),
        }:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which CIFAR does not")
        return super().find_class(module, name)
