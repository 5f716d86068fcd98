"""Approximate nearest neighbours by inner product, with an inverted file index."""

import math
from dataclasses import dataclass

import numpy as np

from tailwise.data.imbalance import split_indices_by_class

_MEAN_CELL_SIZE = 192
_PROBE_COUNT = 12
_BATCH_SIZE = 4096
_ROWS_PER_PRODUCT = 256  # keeps a matrix product's result in the CPU's cache
_MAX_ARGMAX_COUNT = 16  # up to this count, repeated argmax is faster than argpartition
_K_MEANS_ITERATIONS = 3
_K_MEANS_SAMPLES_PER_CELL = 32


@dataclass(frozen=True, eq=False)
class Queries:
    """``B`` queries. Each is a set of vectors that end alike, of which the best one counts.

    A view is an even and an odd part. It stands for two vectors: negating the odd part mirrors it.
    """

    shared: np.ndarray  # float32 (B, D): the last dimensions of every vector
    views: np.ndarray | None = None  # float32 (2, V, B, H): the first 2 * H dimensions

    def take(self, rows: slice) -> Queries:
        return Queries(self.shared[rows], None if self.views is None else self.views[:, :, rows])

    def score(self, vectors: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """``(len(rows), N)``: the largest inner product of each query with the ``N`` vectors."""
        columns = np.ascontiguousarray(vectors.T, np.float32)
        head, tail = np.split(columns, [len(columns) - self.shared.shape[1]])
        scores = self.shared[rows] @ tail
        if self.views is None:
            return scores
        _, view_count, _, part_size = self.views.shape
        step = _ROWS_PER_PRODUCT // view_count
        for start in range(0, len(rows), step):
            parts = self.views.take(rows[start : start + step], axis=2).reshape(2, -1, part_size)
            even, odd = parts @ head.reshape(2, part_size, -1)
            even += np.abs(odd, out=odd)
            scores[start : start + step] += even.reshape(view_count, -1, len(vectors)).max(axis=0)
        return scores

    def score_views(self, vectors: np.ndarray) -> np.ndarray:
        """``(B, K, 2 * V)``: products of ``(B, K, ...)`` vectors with the views, then mirrored."""
        assert self.views is not None
        part_size = self.views.shape[-1]
        parts = vectors[..., : 2 * part_size].reshape(*vectors.shape[:2], 2, part_size)
        even, odd = np.moveaxis(parts, 2, 0) @ np.moveaxis(self.views, 1, 3)
        return np.concatenate([even + odd, even - odd], axis=2)


@dataclass(frozen=True, eq=False)
class InvertedIndex:
    """Vectors in k-means cells. A query scans the `_PROBE_COUNT` closest cells only."""

    vectors: np.ndarray
    centroids: np.ndarray
    cells: list[np.ndarray]

    @classmethod
    def build(cls, vectors: np.ndarray) -> InvertedIndex:
        """Index ``(N, D)`` ``vectors`` of any numeric type, which are in a pseudo-random order."""
        # Beyond this cell count, scanning the centroids would cost more than scanning the cells.
        max_cell_count = math.isqrt(_PROBE_COUNT * len(vectors))
        cell_count = min(math.ceil(len(vectors) / _MEAN_CELL_SIZE), max_cell_count)
        sample = vectors[: _K_MEANS_SAMPLES_PER_CELL * cell_count].astype(np.float32)
        centroids = normalize_rows(sample[:cell_count])
        for _ in range(_K_MEANS_ITERATIONS):
            sums = np.zeros_like(centroids)
            np.add.at(sums, _assign_cells(sample, centroids), sample)
            centroids = normalize_rows(sums)
        # Equal vectors all fall into one cell; splitting it bounds the cost of every query.
        max_cell_size = 3 * len(vectors) // cell_count
        members = split_indices_by_class(_assign_cells(vectors, centroids), cell_count)
        part_counts = [math.ceil(len(cell) / max_cell_size) for cell in members]
        cells = [
            part
            for cell, part_count in zip(members, part_counts, strict=True)
            if part_count
            for part in np.array_split(cell, part_count)
        ]
        return cls(vectors, centroids.repeat(part_counts, axis=0), cells)

    def search(self, queries: Queries, count: int, excluded: np.ndarray) -> np.ndarray:
        """``(B, count)`` indices of the best vectors, best first, and -1 where there are too few.

        ``excluded`` is ``(B,)``: an index that the query must not return, or -1.
        """
        centroid_scores = queries.score(self.centroids, np.arange(len(excluded)))
        probes = _select_largest(centroid_scores, _PROBE_COUNT)
        scores = np.full((probes.size, count), -np.inf, np.float32)
        indices = np.full(scores.shape, -1, np.int32)
        slots_by_cell = split_indices_by_class(probes.ravel(), len(self.cells))
        for cell, slots in zip(self.cells, slots_by_cell, strict=True):
            if len(slots):
                rows = slots // probes.shape[1]
                cell_scores = queries.score(self.vectors[cell], rows)
                cell_scores[excluded[rows, None] == cell] = -np.inf
                best = _select_largest(cell_scores, count)
                scores[slots, : best.shape[1]] = np.take_along_axis(cell_scores, best, axis=1)
                indices[slots, : best.shape[1]] = cell[best]
        indices[scores == -np.inf] = -1
        scores, indices = scores.reshape(len(probes), -1), indices.reshape(len(probes), -1)
        best = _select_largest(scores, count)
        order = np.argsort(-np.take_along_axis(scores, best, axis=1), axis=1)
        return np.take_along_axis(indices, np.take_along_axis(best, order, axis=1), axis=1)


def normalize_rows(vectors: np.ndarray, floor: float = 1e-6) -> np.ndarray:
    """Unit vectors along the last axis. Those much shorter than ``floor`` stay near zero."""
    return vectors / np.sqrt(np.vecdot(vectors, vectors) + floor**2)[..., None]


def _assign_cells(vectors: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    batches = np.array_split(vectors, math.ceil(len(vectors) / _BATCH_SIZE))
    return np.concatenate([(batch @ centroids.T).argmax(axis=1) for batch in batches])


def _select_largest(scores: np.ndarray, count: int) -> np.ndarray:
    """The columns of the ``count`` largest scores in each row, or all columns, in any order."""
    count = min(count, scores.shape[1])
    if count > _MAX_ARGMAX_COUNT:
        return np.argpartition(scores, -count, axis=1)[:, -count:]
    # Selected columns become -inf, so the other scores must be above that.
    remaining = scores.clip(min=np.finfo(scores.dtype).min)
    rows, columns = np.arange(len(scores)), np.empty((len(scores), count), np.intp)
    for rank in range(count):
        columns[:, rank] = remaining.argmax(axis=1)
        remaining[rows, columns[:, rank]] = -np.inf
    return columns
