"""Decodes images in parallel, and keeps the pixels in memory if they fit."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import joblib
import numpy as np

from tailwise.common.errors import DataError
from tailwise.common.progress import SILENT, Progress
from tailwise.data.dataset import ImageCollection, ImageSet, Problem
from tailwise.data.resize import ResizeConfig
from tailwise.data.signatures import SIGNATURE_BYTES

RESIDENT_BYTES = 500_000_000
UNREADABLE = "unreadable images"
_MAX_IMAGES_PER_JOB = 16


@cache
def get_usable_core_count() -> int:
    """This process's share of the cores. Unlike os.cpu_count, joblib knows container quotas."""
    return max(1, joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def decode_images(
    images: ImageCollection, indices: Sequence[int], resize_config: ResizeConfig
) -> Iterator[np.ndarray | DataError]:
    """For each of ``indices`` in order, uint8 ``(size, size, 3)`` or the decoding error."""
    rows, source = images.rows[list(indices)].tolist(), images.source
    cached = source.get_cached_arrays(resize_config)
    return _decode_uncached(lambda row: source.pixels(row, resize_config), rows, cached.get)


def _decode_uncached[T](
    decode: Callable[[int], T], rows: list[int], get_cached: Callable[[int], T | None]
) -> Iterator[T | DataError]:
    """The result for each of ``rows``. Cache hits bypass the thread pool and its overhead."""
    hits = list(map(get_cached, rows))
    results = _map_in_threads(
        decode, [row for row, hit in zip(rows, hits, strict=True) if hit is None]
    )
    return (next(results) if hit is None else hit for hit in hits)


def _map_in_threads[T](
    decode: Callable[[int], T], indices: Sequence[int]
) -> Iterator[T | DataError]:
    def try_decode(index: int) -> T | DataError:
        try:
            return decode(index)
        except DataError as error:
            return error
        except OSError as error:  # from a user's data set that opens files itself
            return DataError(f"cannot be read: {error}")

    # Small images need large jobs to outweigh the threads' cost; a few photos need small ones.
    job_size = min(_MAX_IMAGES_PER_JOB, len(indices) // (16 * get_usable_core_count()) + 1)
    jobs = (indices[start : start + job_size] for start in range(0, len(indices), job_size))
    worker_count = min(16, get_usable_core_count())
    with ThreadPoolExecutor(worker_count) as pool:
        # Only a few jobs run ahead, so that memory stays bounded.
        for results in pool.map(
            lambda job: list(map(try_decode, job)), jobs, buffersize=2 * worker_count
        ):
            yield from results


@dataclass(frozen=True, eq=False)
class DecodedImages[Images: ImageCollection = ImageSet]:
    """Readable images at one size. They are ``resident`` in memory, or else streamed."""

    images: Images
    resize_config: ResizeConfig
    digests: np.ndarray  # (N,), of the resized pixels, so equal images match in any lossless format
    signatures: np.ndarray  # uint8 (N, SIGNATURE_BYTES), the input of `DuplicateIndex`
    resident: np.ndarray | None

    def __len__(self) -> int:
        return len(self.images)

    def take(self, indices: np.ndarray) -> Self:
        """The images at ``indices``, an integer array or a boolean mask."""
        return replace(
            self,
            images=self.images.take(indices),
            digests=self.digests[indices],
            signatures=self.signatures[indices],
            resident=None if self.resident is None else self.resident[indices],
        )

    def batches(self, batches: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """uint8 ``(B, size, size, 3)`` for each array of indices in ``batches``."""
        if self.resident is not None:
            yield from (self.resident[batch] for batch in batches)
            return
        indices = [index for batch in batches for index in batch.tolist()]
        decoded = decode_images(self.images, indices, self.resize_config)
        for batch in batches:
            yield np.stack([self._require_pixels(index, next(decoded)) for index in batch])

    def _require_pixels(self, index: int, result: np.ndarray | DataError) -> np.ndarray:
        if isinstance(result, DataError):
            raise DataError(
                f"{self.images.name(index)} was readable at the start, but now it {result}. "
                "Restore it and continue with --resume."
            )
        return result


def decode_dataset[Images: ImageCollection](
    images: Images,
    resize_config: ResizeConfig,
    *,
    keep: bool = True,
    with_signatures: bool = True,
    title: str = "Reading images",
    progress: Progress = SILENT,
) -> tuple[DecodedImages[Images], list[Problem]]:
    """Decode every image once. Unreadable images are left out, and returned as problems.

    With ``keep``, the pixels stay in memory if they fit in `RESIDENT_BYTES`. ``title`` labels
    the task in ``progress``. Without ``with_signatures``, the signatures have no columns.
    """
    shape = (len(images), resize_config.size, resize_config.size, 3)
    resident = np.empty(shape, np.uint8) if keep and np.prod(shape) <= RESIDENT_BYTES else None
    signatures = np.empty((len(images), SIGNATURE_BYTES if with_signatures else 0), np.uint8)
    readable_indices: list[int] = []
    digests, problems = [], []

    def decode_row(row: int) -> tuple[np.ndarray, np.ndarray]:
        if with_signatures:
            return images.source.decode_with_signature(row, resize_config)
        return images.source.pixels(row, resize_config), np.empty(0, np.uint8)

    cached_pixels, cached_signatures = map(images.source.get_cached_arrays, (resize_config, None))

    def get_cached(row: int) -> tuple[np.ndarray, np.ndarray] | None:
        if with_signatures and row in cached_pixels and row in cached_signatures:
            return cached_pixels[row], cached_signatures[row]
        return None

    results = _decode_uncached(decode_row, images.rows.tolist(), get_cached)
    with progress.task(title, len(images)) as advance:
        for index, result in enumerate(results):
            advance(1)
            if isinstance(result, DataError):
                label = "" if images.labels is None else images.classes[images.labels[index]]
                message = f"{result} (class {label!r})" if label else str(result)
                problems.append(Problem(images.name(index), message, UNREADABLE))
                continue
            pixels, signatures[len(readable_indices)] = result
            if resident is not None:
                resident[len(readable_indices)] = pixels
            readable_indices.append(index)
            digests.append(hashlib.sha256(pixels.tobytes()).digest()[:16])
    readable = images.take(np.array(readable_indices, dtype=np.int64))
    decoded = DecodedImages(
        readable,
        resize_config,
        digests=np.array(digests, dtype="S16"),
        signatures=signatures[: len(readable)],
        resident=None if resident is None else resident[: len(readable)],
    )
    return decoded, problems
