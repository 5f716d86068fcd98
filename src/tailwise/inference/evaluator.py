"""Scores labelled images as a forecast for new ones: nothing seen in training counts as new."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from tailwise.common.cache import compute_digest
from tailwise.common.errors import DataError
from tailwise.data.dataset import ImageSet, Problem
from tailwise.data.duplicates import find_duplicate_groups
from tailwise.data.fingerprint import compute_content_digest
from tailwise.data.splits import compute_group_ids
from tailwise.evaluation.metrics import Metrics
from tailwise.evaluation.postprocessor import Postprocessor
from tailwise.evaluation.scoring import Evaluation, reduce_batch, summarize_results
from tailwise.inference.batches import MAX_DENSE_PROBABILITIES, Batch
from tailwise.storage.metadata import ModelMetadata
from tailwise.storage.training_index import TrainingIndex


class NothingToScoreError(DataError):
    """Every readable image was seen in training, and none has an out-of-fold prediction."""

    metrics_as_given: Metrics


@dataclass(kw_only=True)
class Evaluator:
    """Accumulates the batches of one split.

    The split decides what becomes of an image that was seen in training:

    - ``train``: it is scored, since the training fit was asked for.
    - ``test`` and ``val``: it is left out, unless a published recipe scores ``test`` as given.
    - ``all``, which is data without splits: its out-of-fold prediction is scored if one is
      stored, and otherwise it is left out.
    """

    images: ImageSet
    split: str
    metadata: ModelMetadata
    postprocessor: Postprocessor
    training_index: TrainingIndex | None
    problems: list[Problem]
    min_confidence: float | None = None
    # For each name, one array for each batch, with a row for each readable image.
    _columns: dict[str, list[np.ndarray]] = field(default_factory=dict, init=False)
    _feature_sums: np.ndarray | None = field(default=None, init=False)

    def evaluate(self, batches: Iterable[Batch]) -> Evaluation:
        for batch in batches:
            self._add_batch(batch)
        if not self._columns:
            problem = self.problems[-1]
            raise DataError(f"None of the images can be read: {problem.path} {problem.problem}.")
        columns = {name: np.concatenate(self._columns.pop(name)) for name in list(self._columns)}
        results, signatures = columns["results"], columns["signatures"]
        readable = self.images.take(results["index"])
        duplicate_ids = find_duplicate_groups(signatures, columns.get("features"), readable.labels)
        group_ids = compute_group_ids(duplicate_ids, readable.groups)

        def summarize(mask: np.ndarray) -> Evaluation:
            return summarize_results(
                self.images,
                results[mask],
                self.postprocessor,
                split=self.split,
                problems=self.problems,
                group_ids=group_ids[mask],
                min_confidence=self.min_confidence,
            )

        is_seen = self._find_seen(columns, readable)
        is_scored = ~is_seen | self._keeps_seen_images
        evaluation, metrics_as_given = summarize(np.ones_like(is_scored)), None
        if not is_scored.all():
            metrics_as_given = evaluation.scored.compute_metrics(self.postprocessor.counts)
            if not is_scored.any():
                error = NothingToScoreError(
                    f"All {len(results):,} images duplicate the model's training images or share "
                    "their groups. Evaluate on new images, or pass --split train for the training "
                    "fit. If the group ids are unrelated to those, pass --group-column none."
                )
                error.metrics_as_given = metrics_as_given
                raise error
            evaluation = summarize(is_scored)
        assert self._feature_sums is not None
        with np.errstate(invalid="ignore"):
            feature_means = self._feature_sums / readable.counts[:, None]
        is_new = ~(is_seen | columns["is_out_of_fold"])
        return replace(
            evaluation,
            scored=replace(evaluation.scored, is_new=is_new[is_scored]),
            seen_in_training=None if self.training_index is None else int((~is_scored).sum()),
            out_of_fold=int(columns["is_out_of_fold"].sum()),
            duplicates_kept=int((is_seen & is_scored).sum()),
            metrics_as_given=None if self.split == "all" else metrics_as_given,
            unmeasured_causes=self._explain_unmeasured(readable, evaluation.scored.images),
            feature_means=feature_means.astype(np.float32),
        )

    @property
    def _keeps_seen_images(self) -> bool:
        return self.split == "test" and self.metadata.scores_test_as_given

    def _add_batch(self, batch: Batch) -> None:
        self.problems += batch.problems
        if (output := batch.output) is None:
            return
        assert output.features is not None
        index, is_out_of_fold = self.training_index, np.zeros(len(output.indices), bool)
        if (
            index
            and self.split == "all"
            and (stored := index.find_out_of_fold(batch.decoded.signatures))
        ):
            output.logits[stored.indices] = stored.logits
            is_out_of_fold[stored.indices] = True
            if output.novelty is not None:  # the detector was fitted to these images
                output.novelty[stored.indices] = np.nan
        fits_in_memory = len(self.images) * len(self.images.classes) <= MAX_DENSE_PROBABILITIES
        columns = {
            "results": reduce_batch(self.images, output, self.postprocessor, fits_in_memory),
            "is_out_of_fold": is_out_of_fold,
            "digests": batch.decoded.digests,
            "signatures": batch.decoded.signatures,
        }
        if index and index.uses_features:
            limit = np.finfo(np.float16).max
            columns["features"] = output.features.clip(-limit, limit).astype(np.float16)
        for name, column in columns.items():
            self._columns.setdefault(name, []).append(column)
        if self._feature_sums is None:
            self._feature_sums = np.zeros((len(self.images.classes), output.features.shape[1]))
        np.add.at(self._feature_sums, self.images.labels[output.indices], output.features)

    def _find_seen(self, columns: dict[str, np.ndarray], readable: ImageSet) -> np.ndarray:
        """A mask of the images whose results would reflect the training fit."""
        signatures, index = columns["signatures"], self.training_index
        if self.split == "train":
            return np.zeros(len(readable), bool)
        if index is None:  # only the whole training split can be recognised, by its digest
            recorded = self.metadata.run.get("data", {}).get("train", {})
            is_training_split = (
                recorded["content"] == compute_content_digest(signatures)
                if "content" in recorded
                else recorded.get("pixels") == compute_digest(columns["digests"].tobytes())
            )
            return np.full(len(readable), is_training_split)
        is_seen = index.find_seen(readable, signatures, columns.get("features"))
        return is_seen & ~columns["is_out_of_fold"]

    def _explain_unmeasured(self, readable: ImageSet, scored: ImageSet) -> dict[str, str]:
        causes = np.select(
            [self.images.counts == 0, readable.counts == 0],
            ["no images", "unreadable"],
            "seen in training",
        )
        return {scored.classes[c]: str(causes[c]) for c in np.flatnonzero(scored.counts == 0)}
