"""Streams an unlabelled pool through a model, and selects the images to label."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy.special import softmax

from tailwise.common.errors import DataError
from tailwise.common.progress import SILENT, Progress
from tailwise.data.dataset import ImageCollection, Problem
from tailwise.data.decoded_images import DecodedImages, decode_dataset
from tailwise.data.duplicates import find_duplicate_groups
from tailwise.data.duplicates.descriptors import compute_feature_statistics, embed_features
from tailwise.evaluation.pool_ranking import PoolSummary, Ranker, rank_pool, select_candidates
from tailwise.inference.backend import Backend
from tailwise.inference.batches import BatchRunner
from tailwise.inference.predictor import Predictor

# The duplicate search compares a pair with mere look-alikes, so it gets this many further images.
_BACKGROUND_COUNT = 128


@dataclass(frozen=True)
class ScannedPool:
    """The readable images of a pool, with one row of each array for each of them."""

    model: Predictor
    backend: Backend
    images: ImageCollection
    summary: PoolSummary
    class_probabilities: np.ndarray | None  # (N,), of the requested class
    problems: list[Problem] = field(default_factory=list)

    @classmethod
    def scan(
        cls,
        model: Predictor,
        backend: Backend,
        images: ImageCollection,
        class_index: int | None,
        unknown_rate: float | None,
        progress: Progress = SILENT,
    ) -> ScannedPool:
        """Run ``backend`` over ``images`` in batches, keeping neither pixels nor features."""
        metadata, detector = model.metadata, model.novelty_detector
        postprocessor = model.create_postprocessor("uniform", unknown_rate=unknown_rate)
        scorer = detector.scorer if detector else None
        runner = BatchRunner(images, metadata.resize_config, backend, progress, False, scorer)
        samples = model.training_samples
        statistics = samples.feature_statistics if samples else None
        parts, indices, class_columns, problems = [], [], [], []
        for batch in runner.run(postprocessor, estimates_prior=False)[1]:
            problems += batch.problems
            if (output := batch.output) is None:
                continue
            assert output.features is not None
            if statistics is None:
                rows = np.arange(len(output.indices))
                statistics = compute_feature_statistics(output.features, rows)
            logits = postprocessor.adjust_logits(output.logits).astype(np.float64)
            probabilities = softmax(logits, axis=1)
            is_unknown = np.zeros(len(probabilities), bool)
            if output.novelty is not None:
                is_unknown = output.novelty > postprocessor.unknown_threshold
            embeddings = embed_features(output.features, statistics)
            parts.append(
                PoolSummary.from_probabilities(
                    probabilities, postprocessor.counts, embeddings, is_unknown
                )
            )
            indices.append(output.indices)
            if class_index is not None:
                class_columns.append(probabilities[:, class_index].copy())
        if not parts:
            cause = f": {problems[0].path} {problems[0].problem}" if problems else ""
            raise DataError(f"The pool holds no readable image{cause}.")
        return cls(
            model,
            backend,
            images.take(np.concatenate(indices)),
            PoolSummary.concatenate(parts),
            np.concatenate(class_columns) if class_columns else None,
            problems,
        )

    def select_candidates(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The indices and scores of at most ``count`` images to label, best first."""
        rank: Ranker = self._rank_by_class
        if self.class_probabilities is None:
            rank = partial(rank_pool, self.summary, np.array(self.model.metadata.counts))
        return select_candidates(self.summary, rank, count, self.find_duplicates)

    def find_duplicates(self, indices: np.ndarray) -> np.ndarray:
        """A mask of the ``indices`` that duplicate a training image or an earlier one of them."""
        background = np.random.default_rng(0).permutation(len(self.images))[:_BACKGROUND_COUNT]
        compared = np.r_[indices, np.setdiff1d(background, indices)]
        decoded = self._decode(compared)
        index, features = self.model.training_index, None
        if index and index.uses_features:
            features = self.backend.compute_outputs(decoded, np.arange(len(decoded)))[1]
        leading = slice(len(indices))
        # The predicted labels keep a class of look-alikes from chaining into one group.
        labels = self.summary.top_labels[compared, 0]
        group_ids = find_duplicate_groups(decoded.signatures, features, labels)[leading]
        is_duplicate = np.ones(len(indices), bool)
        is_duplicate[np.unique(group_ids, return_index=True)[1]] = False
        if index:
            features = None if features is None else features[leading]
            is_duplicate |= (
                index.duplicates.find_matches(decoded.signatures[leading], features) >= 0
            )
        return is_duplicate

    def compute_features(self, indices: np.ndarray) -> np.ndarray:
        """``(M, D)`` for the ``M >= 1`` images at ``indices``."""
        return self.backend.compute_outputs(self._decode(indices), np.arange(len(indices)))[1]

    def _rank_by_class(self, eligible: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        assert self.class_probabilities is not None
        indices = eligible[np.argsort(-self.class_probabilities[eligible], kind="stable")[:count]]
        return indices, self.class_probabilities[indices]

    def _decode(self, indices: np.ndarray) -> DecodedImages[ImageCollection]:
        decoded, problems = decode_dataset(
            self.images.take(indices), self.model.metadata.resize_config
        )
        if problems:
            raise DataError(
                f"{problems[0].path} was readable at the start, but now it {problems[0].problem}. "
                "Search again."
            )
        return decoded
