"""Random access to the images that are embedded in parquet files."""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import pyarrow.parquet as pq

from tailwise.common.cache import create_cache_directory
from tailwise.common.errors import CacheError
from tailwise.data.readers.parsers.arrow import translate_arrow_errors

# The spool may use this share of the free space in the cache directory.
MAX_FREE_SPACE_SHARE = 0.5
_BATCH_SIZE = 256

type Location = tuple[int, int] | Path  # an offset and a length in the spool, or an external file


class ParquetSpool:
    """Parquet has no cheap access to one row, so a file's images are copied to a temporary file
    when the first of them is read. ``expected_bytes`` is their size according to the metadata.
    """

    def __init__(self) -> None:
        self.expected_bytes = 0
        self._locations: dict[Path, list[Location]] = {}
        self._file: IO[bytes] | None = None
        self._max_bytes = 0
        self._lock = threading.Lock()

    def read(self, path: Path, column: str, row: int) -> bytes | Path:
        with self._lock:
            if path not in self._locations:
                self._locations[path] = list(self._copy_images(path, column))
            location = self._locations[path][row]
            if isinstance(location, Path):
                return location
            assert self._file
            self._file.seek(location[0])
            return self._file.read(location[1])

    def _copy_images(self, path: Path, column: str) -> Iterator[Location]:
        with translate_arrow_errors(path):
            reader = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
            for batch in reader.iter_batches(_BATCH_SIZE, columns=[column]):
                for cell in batch[column].to_pylist():
                    image = cell if isinstance(cell, dict) else {"bytes": cell}
                    if not image["bytes"] and image.get("path"):
                        yield path.parent / image["path"]
                    else:
                        yield self._append(image["bytes"] or b"")

    def _append(self, content: bytes) -> tuple[int, int]:
        # Errors are CacheErrors, because a DataError would be reported as an unreadable image.
        try:
            if self._file is None:
                directory = create_cache_directory()
                self._max_bytes = int(shutil.disk_usage(directory).free * MAX_FREE_SPACE_SHARE)
                self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            offset = self._file.seek(0, 2)
            if (size := max(self.expected_bytes, offset + len(content))) > self._max_bytes:
                raise CacheError(
                    f"the parquet images need {size / 1e9:.3g} GB, and the limit is half of the "
                    f"free space, {self._max_bytes / 1e9:.3g} GB"
                )
            return offset, self._file.write(content)
        except OSError as error:
            raise CacheError(error) from None
