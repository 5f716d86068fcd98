"""Groups the training images by near-duplication, and matches other images against them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from tailwise.common.memo import ContentMemo
from tailwise.data.duplicates.descriptors import compute_feature_statistics, embed_features
from tailwise.data.duplicates.links import compute_max_thresholds, form_groups, score_links
from tailwise.data.duplicates.search import SCREENING, THOROUGH, Candidates, CandidateSearch
from tailwise.data.signatures import unpack_signatures

# This many images get a thorough search in any case, for the medians of their thresholds.
_SAMPLE_SIZE = 256
# Screening aligns few candidates, so it also passes those that miss a link by this factor.
_SCREENING_MARGIN = 1.2
# Audit and evaluation search the same images, and so does each seed and row of `compare`.
_GROUP_MEMO = ContentMemo[tuple[np.ndarray, np.ndarray]]()
_MATCH_MEMO = ContentMemo[np.ndarray]()


@dataclass(frozen=True, eq=False)
class DuplicateIndex:
    """The training images, searchable for near-duplicates. It holds a thumbnail of each."""

    signatures: np.ndarray
    group_ids: np.ndarray  # (N,), shared by near-duplicates
    thresholds: np.ndarray  # (D, 2) for the D distinct images, by digest: pixels and features
    embeddings: np.ndarray | None = None
    feature_statistics: np.ndarray | None = None

    @classmethod
    def build(
        cls,
        signatures: np.ndarray,
        features: np.ndarray | None = None,
        labels: np.ndarray | None = None,
    ) -> DuplicateIndex:
        """Find the near-duplicates among ``N`` images. The order of the images has no effect.

        ``signatures`` is `DecodedImages.signatures`, and ``features`` is ``(N, D)`` from a frozen
        pretrained backbone. The ``(N,)`` ``labels`` never create a link: they only keep a class
        of look-alikes from chaining into one group.
        """
        records = unpack_signatures(signatures)
        if len(records) == 0:
            return cls(signatures, np.zeros(0, np.int32), np.zeros((0, 2), np.float32))
        embeddings = statistics = None
        if features is not None:
            statistics = compute_feature_statistics(features, np.argsort(records["digest"]))
            embeddings = embed_features(features, statistics)
        classes = np.zeros(len(records), np.int64) if labels is None else np.asarray(labels)
        group_ids, thresholds = _GROUP_MEMO.get_or_compute(
            lambda: _group_images(records, embeddings, classes),
            *(records["digest"], embeddings, classes),
        )
        return cls(signatures, group_ids, thresholds, embeddings, statistics)

    def find_matches(
        self, signatures: np.ndarray, features: np.ndarray | None = None
    ) -> np.ndarray:
        """``(M,)``: for each query, the index of a training image that it duplicates, or -1.

        ``features`` is from the backbone that the index was built with, and is ignored if it was
        built without. A query's result does not depend on the other queries.
        """
        records = unpack_signatures(signatures)
        if len(self.signatures) == 0:
            return np.full(len(records), -1)
        embeddings = None
        if features is not None and self.feature_statistics is not None:
            embeddings = embed_features(features, self.feature_statistics)
        return _MATCH_MEMO.get_or_compute(
            lambda: self._match_images(records, embeddings),
            *(records["digest"], embeddings),
            *(unpack_signatures(self.signatures)["digest"], self.embeddings, self.thresholds),
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Numeric arrays from which `from_arrays` restores the index."""
        arrays = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: array for name, array in arrays.items() if array is not None}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> DuplicateIndex:
        """The index that `to_arrays` gave ``arrays`` for. Other keys are ignored."""
        return cls(**{f.name: arrays[f.name] for f in fields(cls) if f.name in arrays})

    def _match_images(self, records: np.ndarray, embeddings: np.ndarray | None) -> np.ndarray:
        digests, rows = self._distinct_images
        ranks = np.searchsorted(digests, records["digest"]).clip(max=len(rows) - 1)
        matches = np.where(digests[ranks] == records["digest"], rows[ranks], -1)
        queries = np.flatnonzero(matches < 0)
        # As in `build`, small data is searched thoroughly throughout.
        if len(queries) and len(rows) > _SAMPLE_SIZE:
            screened = self._search.find_candidates(records, embeddings, queries, None, SCREENING)
            queries = queries[_screen(screened, self.thresholds).any(axis=1)]
        if len(queries):
            candidates = self._search.find_candidates(records, embeddings, queries, None, THOROUGH)
            scores = score_links(candidates, candidates.thresholds, self.thresholds)
            best = candidates.indices[np.arange(len(queries)), scores.argmin(axis=1)]
            matches[queries] = np.where(scores.min(axis=1) < 1, rows[best], -1)
        return matches

    @cached_property
    def _distinct_images(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted distinct digests, and the first row with each."""
        return np.unique(unpack_signatures(self.signatures)["digest"], return_index=True)

    @cached_property
    def _search(self) -> CandidateSearch:
        records = unpack_signatures(self.signatures)
        return CandidateSearch(records, self.embeddings, self._distinct_images[1])


def find_duplicate_groups(
    signatures: np.ndarray, features: np.ndarray | None = None, labels: np.ndarray | None = None
) -> np.ndarray:
    """``(N,)`` ids that near-duplicates share. See `DuplicateIndex.build` for the parameters."""
    return DuplicateIndex.build(signatures, features, labels).group_ids


def _group_images(
    records: np.ndarray, embeddings: np.ndarray | None, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The ``group_ids`` and ``thresholds`` of a `DuplicateIndex`."""
    _, rows, inverse = np.unique(records["digest"], return_index=True, return_inverse=True)
    search = CandidateSearch(records, embeddings, rows)
    queries, others = np.split(np.arange(len(rows)), [_SAMPLE_SIZE])
    parts = [search.find_candidates(records, embeddings, rows[queries], queries, THOROUGH)]
    max_thresholds = compute_max_thresholds(parts[0])
    if len(others):
        screened = search.find_candidates(records, embeddings, rows[others], others, SCREENING)
        is_close = _screen(screened, np.tile(max_thresholds, (len(rows), 1)))
        others = others[is_close.any(axis=1) | np.isin(others, screened.indices[is_close])]
    if len(others):
        parts.append(search.find_candidates(records, embeddings, rows[others], others, THOROUGH))
    group_ids, thresholds = form_groups(
        Candidates.concatenate(parts), np.r_[queries, others], max_thresholds, labels[rows]
    )
    return group_ids[inverse], thresholds


def _screen(screened: Candidates, thresholds: np.ndarray) -> np.ndarray:
    """An ``(M, K)`` mask of the candidates that are close enough to warrant a thorough search."""
    return score_links(screened, screened.thresholds, thresholds) < _SCREENING_MARGIN
