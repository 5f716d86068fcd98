"""Runs a backend over any number of images in bounded memory."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tailwise.common.progress import Progress
from tailwise.data.dataset import ImageCollection, Problem
from tailwise.data.decoded_images import RESIDENT_BYTES, DecodedImages, decode_dataset
from tailwise.data.resize import ResizeConfig
from tailwise.evaluation.novelty import NoveltyScorer, compute_pixel_statistics
from tailwise.evaluation.postprocessor import Postprocessor
from tailwise.evaluation.scoring import BatchOutput
from tailwise.inference.backend import Backend

# Enough to saturate a GPU. Nothing runs beside the decoding of the first batch.
_MAX_BATCH_SIZE, _MAX_BATCH_PIXELS = 1024, 2**23
# Half precision moves a logit by less than this, so smaller margins are recomputed in float32.
_MIN_HALF_PRECISION_MARGIN = 0.1
# The prior of more images than this allows is estimated from each image's top classes.
MAX_DENSE_PROBABILITIES = 25_000_000
_STATISTICS_BATCH_SIZE = 32  # fits a CPU's cache


def measure_pixels(images: DecodedImages[Any], indices: np.ndarray) -> np.ndarray:
    """`compute_pixel_statistics` of the ``N >= 1`` images at ``indices``."""
    batches = np.split(indices, range(_STATISTICS_BATCH_SIZE, len(indices), _STATISTICS_BATCH_SIZE))
    scale = np.float32(1 / 255)
    return np.concatenate(
        [compute_pixel_statistics(p.transpose(0, 3, 1, 2), scale) for p in images.batches(batches)]
    )


@dataclass(frozen=True)
class Batch:
    """Consecutive images. ``decoded`` and ``output`` cover the readable ones."""

    indices: range
    decoded: DecodedImages[ImageCollection]
    output: BatchOutput | None  # None if none is readable
    problems: list[Problem]  # one for each unreadable image, in order


@dataclass(frozen=True)
class BatchRunner:
    images: ImageCollection
    resize_config: ResizeConfig
    backend: Backend
    progress: Progress
    with_signatures: bool  # evaluation needs them, and prediction does not
    novelty_scorer: NoveltyScorer | None = None

    def run(
        self, postprocessor: Postprocessor, *, estimates_prior: bool
    ) -> tuple[Postprocessor, Iterator[Batch]]:
        """The postprocessor, with the estimated prior if requested, and the batches."""
        batches = self._iterate_batches(postprocessor)
        if not estimates_prior:
            return postprocessor, batches
        from tailwise.evaluation import label_shift  # it imports SciPy, which is slow

        logit_count = len(self.images) * len(postprocessor.counts)
        fits_in_memory = logit_count <= MAX_DENSE_PROBABILITIES
        retained, retained_bytes, probabilities = [], 0, []
        for batch in batches:
            if batch.output:
                dense = postprocessor.compute_default_probabilities(batch.output.logits)
                probabilities.append(
                    dense if fits_in_memory else label_shift.keep_top_classes(dense)
                )
                retained_bytes += batch.output.logits.nbytes
                retained_bytes += np.asarray(batch.output.features).nbytes
            if retained_bytes <= RESIDENT_BYTES:
                retained.append(batch)
        if probabilities:
            prior = label_shift.estimate_prior(
                label_shift.stack_probabilities(probabilities),
                postprocessor.default_prior,
                postprocessor.log_prior,
            )
            postprocessor = replace(postprocessor, prior=prior)
        if retained_bytes <= RESIDENT_BYTES:
            return postprocessor, iter(retained)
        return postprocessor, self._iterate_batches(postprocessor)

    def _iterate_batches(self, postprocessor: Postprocessor) -> Iterator[Batch]:
        image_count = len(self.images)
        pixel_count = min(_MAX_BATCH_PIXELS, RESIDENT_BYTES // 3)
        batch_size = max(1, min(_MAX_BATCH_SIZE, pixel_count // self.resize_config.size**2))
        all_indices = range(image_count)
        spans = [all_indices[start : start + batch_size] for start in all_indices[::batch_size]]
        with (
            self.progress.task("Predicting", image_count) as advance,
            ThreadPoolExecutor(1) as pool,
        ):
            # The next batch is decoded while the network runs.
            for batch in pool.map(self._decode_batch, spans, buffersize=1):
                output = self._compute_output(batch, postprocessor, advance)
                yield replace(batch, decoded=replace(batch.decoded, resident=None), output=output)

    def _decode_batch(self, span: range) -> Batch:
        decoded, problems = decode_dataset(
            self.images.take(np.array(span)),
            self.resize_config,
            with_signatures=self.with_signatures,
        )
        return Batch(span, decoded, None, problems)

    def _compute_output(
        self, batch: Batch, postprocessor: Postprocessor, advance: Callable[[float], None]
    ) -> BatchOutput | None:
        decoded, span = batch.decoded, np.array(batch.indices)
        if not len(rows := np.arange(len(decoded))):
            return None
        logits, features = self.backend.compute_outputs(decoded, rows, advance=advance)
        if len(close_rows := self._find_small_margins(postprocessor, logits)):
            logits[close_rows], features[close_rows] = self.backend.compute_outputs(
                decoded, close_rows, full_precision=True
            )
        novelty = None
        if self.novelty_scorer:
            novelty = self.novelty_scorer.compute_novelty(features, measure_pixels(decoded, rows))
        readable = span[np.isin(self.images.rows[span], decoded.images.rows)]
        return BatchOutput(readable, logits, features, novelty)

    def _find_small_margins(self, postprocessor: Postprocessor, logits: np.ndarray) -> np.ndarray:
        if self.backend.is_full_precision:
            return np.arange(0)
        top_two = np.partition(postprocessor.compute_decision_scores(logits), -2, axis=1)[:, -2:]
        return np.flatnonzero(top_two[:, 1] - top_two[:, 0] < _MIN_HALF_PRECISION_MARGIN)
