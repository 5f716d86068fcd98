"""Retrieves each image's candidate duplicates, and measures how close its mere look-alikes are.

An image's threshold is a fraction of the distance to its look-alikes. So it is strict where all
images resemble each other, and tolerant where they do not.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields

import numpy as np
from threadpoolctl import threadpool_limits

from tailwise.data.decoded_images import get_usable_core_count
from tailwise.data.duplicates.alignment import (
    compute_aligned_distances,
    compute_reflection_distances,
    filter_thumbnails,
)
from tailwise.data.duplicates.descriptors import DESCRIPTOR_SIZE, VIEWS, PixelEncoder
from tailwise.data.duplicates.neighbours import InvertedIndex, Queries, normalize_rows

# Copies of one image are told from look-alikes as long as there are no more than this many.
MAX_COPY_COUNT = 32
_NEAR_RANK, _NEAR_FRACTION, _FAR_FRACTION = 4, 0.35, 0.2
_REFLECTION_FRACTION, _SYMMETRIC_DISTANCE = 0.9, 0.035
_FEATURE_BACKGROUND_RANK = 12
_ENCODER_SAMPLE_SIZE = 4096
_MAX_RESIDENT_DETAIL_COUNT = 150_000  # 2 KB each; in larger data they are recomputed on demand
_MIN_QUERY_BATCH_SIZE, _MAX_QUERY_BATCH_SIZE = 32, 1024
_FILTER_BATCH_SIZE = 128
_MAX_THREAD_COUNT = 8

# In the order of `Queries.score_views`.
_INVERSE_VIEWS = np.linalg.inv(np.concatenate([VIEWS, VIEWS * np.array([-1, 1, 1], np.float32)]))
_IS_MIRRORED = np.linalg.det(_INVERSE_VIEWS) < 0


@dataclass(frozen=True)
class SearchDepth:
    """Which retrieved images are aligned with a query."""

    pixel_ranks: tuple[int, ...]
    mirrored_retry_count: int
    feature_candidate_count: int


SCREENING = SearchDepth((0, 1, 2), 1, 2)
# The last three ranks sample the look-alikes beyond any copies.
THOROUGH = SearchDepth((*range(8), 11, 15, 23, MAX_COPY_COUNT - 1, 47, 63), 3, 4)


@dataclass(frozen=True, eq=False)
class Candidates:
    """``K`` indexed images for each of ``M`` queries. Distances of missing ones are infinite."""

    indices: np.ndarray  # (M, K), -1 for none
    pixel_distances: np.ndarray  # (M, K)
    feature_distances: np.ndarray  # (M, K), infinite without features
    # (M, 2): each query's own, for pixel and for feature distances. Screening leaves the first
    # infinite.
    thresholds: np.ndarray

    @classmethod
    def concatenate(cls, parts: list[Candidates]) -> Candidates:
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))


class CandidateSearch:
    """The search structures over distinct images.

    ``records`` is from `unpack_signatures`, and ``embeddings`` from `embed_features` or None. The
    images at ``rows``, which are in a pseudo-random order, are indexed as 0, 1, ...
    """

    def __init__(self, records: np.ndarray, embeddings: np.ndarray | None, rows: np.ndarray):
        self._thumbnails, self._rows = records["thumbnail"], rows
        self._details: np.ndarray | None = None
        indices = np.arange(len(rows))
        batches = _split_batches(len(rows), _FILTER_BATCH_SIZE)
        if len(rows) <= _MAX_RESIDENT_DETAIL_COUNT:
            details = _map_batches(lambda batch: self._get_details(indices[batch]), batches)
            self._details = np.concatenate(details)
        chroma, sample = records["chroma"][rows], indices[:_ENCODER_SAMPLE_SIZE]
        self._encoder = PixelEncoder.fit(self._get_details(sample), chroma[sample])
        vectors = np.empty((len(rows), DESCRIPTOR_SIZE), np.float32)
        for batch in batches:
            encoded = self._encoder.encode(self._get_details(indices[batch]), chroma[batch], 1)
            assert encoded.views is not None
            vectors[batch] = np.hstack([*encoded.views[:, 0], encoded.shared])
        self._pixel_index = InvertedIndex.build(vectors)
        self._feature_search: tuple[np.ndarray, InvertedIndex] | None = None
        if embeddings is not None:
            embeddings = embeddings[rows]
            directions = np.empty(embeddings.shape, np.float16)
            for batch in batches:
                directions[batch] = normalize_rows(embeddings[batch].astype(np.float32))
            self._feature_search = embeddings, InvertedIndex.build(directions)

    def find_candidates(
        self,
        records: np.ndarray,
        embeddings: np.ndarray | None,
        rows: np.ndarray,
        own_indices: np.ndarray | None,
        depth: SearchDepth,
    ) -> Candidates:
        """The candidates of the queries at ``rows``, of which there is at least one.

        ``own_indices`` has the queries' indices if they are among the indexed images.
        """

        def search(batch: slice) -> Candidates:
            batch_rows = rows[batch]
            batch_records = records[batch_rows]
            if own_indices is None:
                excluded = np.full(len(batch_rows), -1)
                details = filter_thumbnails(batch_records["thumbnail"])
            else:
                excluded = own_indices[batch]
                details = self._get_details(excluded)
            batch_embeddings = None if embeddings is None else embeddings[batch_rows]
            return self._search_batch(batch_records, details, batch_embeddings, excluded, depth)

        batch_size = max(_MIN_QUERY_BATCH_SIZE, math.ceil(len(rows) / _get_thread_count()))
        batches = _split_batches(len(rows), min(batch_size, _MAX_QUERY_BATCH_SIZE))
        return Candidates.concatenate(_map_batches(search, batches))

    def _get_details(self, indices: np.ndarray) -> np.ndarray:
        """The result of `filter_thumbnails` for the indexed images at ``indices``, of any shape."""
        if self._details is not None:
            return self._details[indices]
        details = filter_thumbnails(self._thumbnails[self._rows[indices.ravel()]])
        return details.reshape(*indices.shape, *details.shape[1:])

    def _search_batch(
        self,
        records: np.ndarray,
        details: np.ndarray,
        embeddings: np.ndarray | None,
        excluded: np.ndarray,
        depth: SearchDepth,
    ) -> Candidates:
        queries = self._encoder.encode(details, records["chroma"], len(VIEWS))
        indices = self._pixel_index.search(queries, depth.pixel_ranks[-1] + 1, excluded)
        indices = indices[:, depth.pixel_ranks]
        feature_distances = np.full(indices.shape, np.inf, np.float32)
        thresholds = np.tile(np.array([np.inf, 0], np.float32), (len(records), 1))
        if embeddings is not None and self._feature_search is not None:
            vectors, index = self._feature_search
            points = embeddings.astype(np.float32)[:, None]
            neighbours = index.search(Queries(points[:, 0]), _FEATURE_BACKGROUND_RANK, excluded)
            # In small data, the full rank would reach into another class.
            background = neighbours[:, [min(_FEATURE_BACKGROUND_RANK - 1, len(vectors) // 8)]]
            indices = np.hstack([indices, neighbours[:, : depth.feature_candidate_count]])
            # Not the cosine distance, by which a class far from the mean would look like copies.
            distances = np.square(vectors[np.hstack([indices, background])] - points).mean(axis=2)
            feature_distances = np.where(indices < 0, np.inf, distances[:, :-1])
            thresholds[:, 1] = distances[:, -1]
        pixel_distances = np.empty(indices.shape, np.float32)
        for batch in _split_batches(len(records), _get_pair_batch_size() // indices.shape[1]):
            pixel_distances[batch] = self._align(
                details[batch], queries.take(batch), indices[batch], depth.mirrored_retry_count
            )
        if depth is THOROUGH:
            thresholds[:, 0] = np.minimum(
                _compute_neighbour_thresholds(pixel_distances[:, : len(depth.pixel_ranks)]),
                _compute_reflection_thresholds(records["thumbnail"], details),
            )
        return Candidates(indices, pixel_distances, feature_distances, thresholds)

    def _align(
        self, details: np.ndarray, queries: Queries, indices: np.ndarray, retry_count: int
    ) -> np.ndarray:
        """``(B, K)`` aligned distances, starting from the view that fits each candidate best."""
        scores = queries.score_views(self._pixel_index.vectors[indices])
        best_views = scores.argmax(axis=2)
        # The coarse layout of a symmetric object does not show whether its copy is mirrored.
        retried = slice(retry_count)
        is_opposite = _IS_MIRRORED[best_views[:, retried], None] != _IS_MIRRORED
        opposite_views = np.where(is_opposite, scores[:, retried], -np.inf).argmax(axis=2)
        distances = compute_aligned_distances(
            details,
            self._get_details(np.hstack([indices, indices[:, retried]])),
            _INVERSE_VIEWS[np.hstack([best_views, opposite_views])],
        )
        distances, retry_distances = np.hsplit(distances, [indices.shape[1]])
        distances[:, retried] = np.minimum(distances[:, retried], retry_distances)
        return np.where(indices < 0, np.inf, distances)


def _compute_neighbour_thresholds(distances: np.ndarray) -> np.ndarray:
    """``(M,)`` from the ``(M, K)`` distances at the pixel ranks of `THOROUGH`.

    The near look-alikes set the threshold, unless they are copies too and the far ones allow more.
    """
    largest = np.max(distances, axis=1, where=np.isfinite(distances), initial=0, keepdims=True)
    distances = np.minimum(distances, largest)
    near = np.sort(distances, axis=1)[:, _NEAR_RANK]
    return np.maximum(_NEAR_FRACTION * near, _FAR_FRACTION * distances[:, -3:].min(axis=1))


def _compute_reflection_thresholds(thumbnails: np.ndarray, details: np.ndarray) -> np.ndarray:
    """A copy must match better than the image's own reflection, which is a look-alike too.

    A pattern or a plain shape equals its reflection, and has nothing by which to tell a copy.
    """
    batches = _split_batches(len(details), _get_pair_batch_size() // 4)
    distances = np.concatenate(
        [compute_reflection_distances(thumbnails[batch], details[batch]) for batch in batches]
    )
    return np.where(distances < _SYMMETRIC_DISTANCE, 0, _REFLECTION_FRACTION * distances)


def _get_thread_count() -> int:
    return min(_MAX_THREAD_COUNT, get_usable_core_count())


def _get_pair_batch_size() -> int:
    """128 pairs fit a core's cache. More threads need longer NumPy calls, which release the GIL."""
    return max(128, 64 * _get_thread_count())


def _map_batches[T](function: Callable[[slice], T], batches: list[slice]) -> list[T]:
    # BLAS threads within these threads would oversubscribe the cores.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(_get_thread_count()) as pool:
        return list(pool.map(function, batches))


def _split_batches(count: int, batch_size: int) -> list[slice]:
    return [slice(start, start + batch_size) for start in range(0, count, batch_size)]
