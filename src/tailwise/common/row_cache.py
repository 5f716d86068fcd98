"""A persistent, size-capped map from 16-byte keys to float32 rows.

Rows are stored in immutable segment files that appear atomically, so concurrent processes need no
lock. A segment holds its keys, a CRC-32 for each row, and the rows. Reads are memory-mapped and
touch only the requested rows. An I/O error or a wrong checksum is a cache miss.
"""

import os
import uuid
import zlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from tailwise.common.cache import get_cache_byte_limit, get_cache_directory
from tailwise.common.files import write_file

_KEY_DTYPE = np.dtype("S16")
_CHECKSUM_DTYPE = np.dtype("<u4")
_VALUE_DTYPE = np.dtype("<f4")
_INDEX_DTYPE = np.dtype([("key", _KEY_DTYPE), ("segment", np.int32), ("row", np.int32)])


class RowCache:
    """The rows of one namespace.

    Lookups see the segments that existed at the first lookup, and those that this object wrote.

    Args:
        namespace: A digest of everything besides the key that determines a row.
        column_count: The length of each row.
    """

    def __init__(self, namespace: str, column_count: int) -> None:
        self._prefix, self._column_count = f"{namespace}-{column_count}-", column_count
        self._directory = get_cache_directory() / "entries"
        self._byte_limit = get_cache_byte_limit()
        self._free_bytes = 0.0  # below the limit at the last eviction, less what was written since
        self._written_locations: dict[bytes, tuple[int, int]] = {}  # the segment and the row

    def contains(self, keys: np.ndarray) -> np.ndarray:
        """Return a boolean mask ``(N,)`` of the ``keys`` that are listed, without reading rows."""
        return self._find_entries(keys)[0]

    def read_into(self, keys: np.ndarray, output: np.ndarray) -> np.ndarray:
        """Copy the rows of ``keys`` ``(N,)`` into ``output`` ``(N, column_count)``.

        Returns:
            A boolean mask ``(N,)`` of the rows that were copied.
        """
        is_hit, entries = self._find_entries(keys)
        output_indices = np.flatnonzero(is_hit)
        order = np.argsort(entries["segment"], kind="stable")
        segment_ids, starts = np.unique(entries["segment"][order], return_index=True)
        for segment_id, group in zip(segment_ids, np.split(order, starts)[1:], strict=True):
            indices = output_indices[group]
            path = self._segment_paths[segment_id]
            rows = self._read_rows(path, keys[indices], entries["row"][group])
            if rows is None:
                is_hit[indices] = False
            else:
                output[indices] = rows
        return is_hit

    def write(self, keys: np.ndarray, rows: np.ndarray) -> None:
        """Store ``rows`` ``(N, column_count)`` under ``keys`` ``(N,)``, as one segment."""
        segment = np.empty((), self._create_segment_dtype(len(keys)))
        segment["keys"], segment["rows"] = keys, rows
        segment["checksums"] = _compute_checksums(segment["keys"], segment["rows"])
        if segment.nbytes > self._byte_limit:
            return
        path = self._directory / f"{self._prefix}{uuid.uuid4().hex}"
        with suppress(OSError):  # a full or read-only cache must not stop the run
            write_file(path, segment.tobytes())
            segment_id = len(self._segment_paths)
            self._segment_paths.append(path)
            for row, key in enumerate(keys.tolist()):
                self._written_locations[key] = segment_id, row
            self._free_bytes -= segment.nbytes
            if self._free_bytes < 0:
                self._evict_segments()

    @cached_property
    def _segment_paths(self) -> list[Path]:
        return sorted(self._directory.glob(f"{self._prefix}*"))

    @cached_property
    def _index(self) -> np.ndarray:
        """One entry for each stored row, sorted by key."""
        blocks = [np.empty(0, _INDEX_DTYPE)]
        for segment_id, path in enumerate(self._segment_paths):
            with suppress(OSError, ValueError):
                keys = self._map_segment(path)["keys"]
                block = np.empty(len(keys), _INDEX_DTYPE)
                block["key"], block["segment"], block["row"] = keys, segment_id, range(len(keys))
                blocks.append(block)
        index = np.concatenate(blocks)
        return index[np.argsort(index["key"], kind="stable")]

    @cached_property
    def _sorted_keys(self) -> np.ndarray:
        return np.ascontiguousarray(self._index["key"])

    def _find_entries(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mask of the listed ``keys``, and their index entries."""
        starts = self._sorted_keys.searchsorted(keys)
        is_listed = self._sorted_keys.searchsorted(keys, side="right") > starts
        entries = np.empty(len(keys), _INDEX_DTYPE)
        entries[is_listed] = self._index[starts[is_listed]]
        for index, key in enumerate(keys.tolist() if self._written_locations else ()):
            if location := self._written_locations.get(key):
                is_listed[index], entries[index] = True, (key, *location)
        return is_listed, entries[is_listed]

    def _create_segment_dtype(self, row_count: int) -> np.dtype:
        return np.dtype(
            [
                ("keys", _KEY_DTYPE, (row_count,)),
                ("checksums", _CHECKSUM_DTYPE, (row_count,)),
                ("rows", _VALUE_DTYPE, (row_count, self._column_count)),
            ]
        )

    def _map_segment(self, path: Path) -> np.ndarray:
        row_count = path.stat().st_size // self._create_segment_dtype(1).itemsize
        return np.asarray(np.memmap(path, self._create_segment_dtype(row_count), "r", shape=()))

    def _read_rows(self, path: Path, keys: np.ndarray, indices: np.ndarray) -> np.ndarray | None:
        """Return the rows at ``indices``, or None if the segment is evicted or corrupt."""
        try:
            segment = self._map_segment(path)
            rows, checksums = segment["rows"][indices], segment["checksums"][indices]
        except OSError, ValueError, IndexError:
            return None
        del segment  # Windows cannot delete a mapped file.
        is_valid = np.array_equal(checksums, _compute_checksums(keys, rows))
        with suppress(OSError):
            if is_valid:
                os.utime(path)
            else:
                path.unlink()
        return rows if is_valid else None

    def _evict_segments(self) -> None:
        """Delete the least recently used files of all namespaces, down to the limit."""
        files = []
        for path in self._directory.iterdir():
            with suppress(FileNotFoundError):  # another process evicted it first
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        total_bytes = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if total_bytes <= self._byte_limit:
                break
            path.unlink(missing_ok=True)
            total_bytes -= size
        # Other processes write too, so scan again after at most a twentieth of the limit.
        self._free_bytes = min(self._byte_limit - total_bytes, self._byte_limit / 20)


def _compute_checksums(keys: np.ndarray, rows: np.ndarray) -> list[int]:
    """Each checksum covers the key too, so that a corrupt key cannot select another row."""
    return [zlib.crc32(row, zlib.crc32(key)) for key, row in zip(keys.tolist(), rows, strict=True)]
