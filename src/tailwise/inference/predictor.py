"""Calibration, class priors, conformal sets, novelty and operating points over any backend."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tailwise.common.errors import ConfigError, DataError
from tailwise.common.notebook import render_table
from tailwise.common.progress import SILENT, Progress
from tailwise.data.dataset import DatasetSplits, ImageCollection
from tailwise.data.readers.options import MissingColumnError, ReadOptions
from tailwise.data.readers.sources import read_data
from tailwise.data.readers.unlabelled import read_unlabelled
from tailwise.data.redaction import list_path_prefixes
from tailwise.data.split_names import parse_split_name
from tailwise.evaluation.conformal import HeldOutScores
from tailwise.evaluation.novelty import DEFAULT_UNKNOWN_RATE, NoveltyDetector
from tailwise.evaluation.operating_point import MinRecall, parse_recall_rules
from tailwise.evaluation.postprocessor import Postprocessor
from tailwise.evaluation.priors import Prior, is_auto_prior, resolve_prior
from tailwise.evaluation.scoring import BatchOutput, Evaluation
from tailwise.evaluation.softmax import softmax
from tailwise.inference.backend import Backend
from tailwise.inference.batches import Batch, BatchRunner
from tailwise.inference.predictions import Prediction, Predictions, PredictionStream
from tailwise.storage.metadata import ModelMetadata

if TYPE_CHECKING:
    from tailwise.storage.training_index import TrainingIndex
    from tailwise.storage.training_samples import TrainingSamples


class Predictor(ABC):
    """Predicts and evaluates in NumPy. A subclass supplies the `Backend`.

    Args:
        metadata: The classes, preprocessing and calibration.
        held_out: The conformity scores that prediction sets need.
        novelty_detector: Without it, ``novelty`` and ``unknown`` are None.
    """

    def __init__(
        self,
        metadata: ModelMetadata,
        held_out: HeldOutScores | None = None,
        novelty_detector: NoveltyDetector | None = None,
    ) -> None:
        self.metadata, self.held_out, self.novelty_detector = metadata, held_out, novelty_detector

    @abstractmethod
    def create_backend(self, precision: str, *, for_evaluation: bool) -> Backend:
        """A backend in ``precision``: auto, fp32, bf16 or fp16.

        With ``for_evaluation``, it may cache features and share the work among processes.
        """

    def __repr__(self) -> str:
        name = self.metadata.recipe.get("name")
        return f"<{type(self).__name__} {name}: {len(self.classes)} classes>"

    def _repr_html_(self) -> str:
        network = self.metadata.network
        caption = (
            f"{repr(self).strip('<>')}, {network.backbone} at {network.image_size} px, "
            f"{sum(self.metadata.counts):,} training images. Rarest first:"
        )
        rows = sorted(zip(self.classes, self.metadata.counts, strict=True), key=lambda row: row[1])
        return render_table(caption, ("class", "training images"), rows, len(rows))

    @property
    def classes(self) -> tuple[str, ...]:
        return self.metadata.classes

    @property
    def training_index(self) -> TrainingIndex | None:
        """What `evaluate` recognises training images by, if the model has it."""
        return None

    @property
    def training_samples(self) -> TrainingSamples | None:
        """Thumbnails and features of some training images, if the model has them."""
        return None

    def predict(self, images: Any, **options: Any) -> Predictions:
        """Label ``images``, as a list. The ``options`` are those of `stream_predictions`."""
        stream = self.stream_predictions(images, **options)
        return Predictions(stream, stream.prior, stream.operating_points)

    def stream_predictions(
        self,
        images: Any,
        *,
        prior: Prior = None,
        top: int | None = None,
        coverage: float | None = None,
        min_confidence: float | None = None,
        min_recall: MinRecall = None,
        unknown_rate: float | None = None,
        logits: bool = False,
        features: bool = False,
        precision: str = "fp32",
        progress: Progress = SILENT,
        **read_options: Any,
    ) -> PredictionStream:
        """Label ``images`` in bounded memory. An unreadable image gets a row with an ``error``.

        Args:
            images: Files, directories, a manifest, a data frame, file objects, Pillow images,
                arrays or tensors.
            prior: ``"uniform"``, ``"train"``, ``"auto"``, a CSV file, or shares by class name.
            top: Add this many of the most probable labels.
            coverage: Add a set of labels that contains the true one at this rate.
            min_confidence: Mark for review the images whose label is less probable than this.
            min_recall: Choose labels so that classes are found at a rate: ``{"crack": 0.95}``,
                or ``{("crack", "dent"): 0.95}`` for any of a set. Probabilities do not change.
            unknown_rate: The share of known images to flag as ``unknown``; by default 0.02.
            logits: Add the calibrated logits, ``(C,)``.
            features: Add the backbone's features, ``(D,)``.
            precision: With the default, probabilities agree with the exported model's.
            progress: Receives notes and progress.
            **read_options: Fields of `ReadOptions`, such as ``root`` and ``exclude``.
        """
        if top is not None and top < 1:
            raise ConfigError(f"--top must be at least 1, not {top}.")
        _check_min_confidence(min_confidence)
        postprocessor = self.create_postprocessor(prior, coverage, min_recall, unknown_rate)
        inputs = read_unlabelled(images, ReadOptions(**read_options))
        postprocessor, batches = self._run_batches(
            inputs, postprocessor, prior, precision, progress, for_evaluation=False
        )

        def build_rows(output: BatchOutput) -> Iterator[Prediction]:
            assert output.features is not None
            adjusted = postprocessor.adjust_logits(output.logits)
            probabilities = softmax(adjusted, axis=1)
            scores = postprocessor.compute_decision_scores(output.logits)
            sets = postprocessor.compute_sets(output.logits)
            for row, index in enumerate(output.indices.tolist()):
                label = int(scores[row].argmax())
                probability = float(probabilities[row, label])
                top_labels = set_labels = novelty = unknown = None
                if output.novelty is not None and postprocessor.unknown_threshold is not None:
                    novelty = float(output.novelty[row])
                    unknown = novelty > postprocessor.unknown_threshold
                review = unknown
                if min_confidence is not None:
                    review = unknown or probability < min_confidence
                if top:
                    ranking = np.argsort(-scores[row], kind="stable")[:top].tolist()
                    top_labels = {self.classes[c]: float(probabilities[row, c]) for c in ranking}
                if coverage:
                    members = np.flatnonzero(sets[row])
                    members = members[np.argsort(-adjusted[row, members], kind="stable")]
                    set_labels = [self.classes[c] for c in members.tolist()]
                yield Prediction(
                    inputs.name(index),
                    self.classes[label],
                    probability,
                    top=top_labels,
                    set=set_labels,
                    novelty=novelty,
                    unknown=unknown,
                    review=review,
                    logits=adjusted[row] if logits else None,
                    features=output.features[row] if features else None,
                )

        def iterate_rows() -> Iterator[Prediction]:
            for batch in batches:
                failures = (Prediction(p.path, error=p.problem) for p in batch.problems)
                rows = build_rows(batch.output) if batch.output else iter(())
                readable = set(batch.output.indices.tolist()) if batch.output else set()
                yield from (next(rows if i in readable else failures) for i in batch.indices)

        shares = dict(zip(self.classes, postprocessor.prior.tolist(), strict=True))
        return PredictionStream(iterate_rows(), shares, postprocessor.describe_operating_points())

    def probabilities(self, images: Any, *, prior: Prior = None) -> np.ndarray:
        """``(N, C)``, in the order of `classes`. Raises `DataError` for an unreadable image."""
        rows = self.predict(images, prior=prior, logits=True)
        if failure := next((row for row in rows if row.error), None):
            raise DataError(f"{failure.path} {failure.error}.")
        logits = np.array([row.logits for row in rows]).reshape(-1, len(self.classes))
        return softmax(logits, axis=1)

    def evaluate(
        self,
        data: Any,
        *,
        split: str | None = None,
        against: Predictor | None = None,
        prior: Prior = None,
        coverage: float | None = None,
        min_confidence: float | None = None,
        min_recall: MinRecall = None,
        unknown_rate: float | None = None,
        precision: str = "auto",
        progress: Progress = SILENT,
        **read_options: Any,
    ) -> Evaluation:
        """Score labelled images, without counting those seen in training as new.

        Args:
            data: Any DATA that `tailwise.train` takes.
            split: By default the test split, else val, else all images. Only ``"train"`` gives
                the training fit.
            against: Also compare with this model, on the images that are new to both.
            prior: As for `stream_predictions`.
            coverage: Also score prediction sets for this coverage.
            min_confidence: Also score the images whose label is at least this probable.
            min_recall: As for `stream_predictions`. All scores are those of these labels.
            unknown_rate: As for `stream_predictions`. Unknown images are scored like any other.
            precision: Small margins are recomputed in float32 in any case.
            progress: Receives notes and progress.
            **read_options: Fields of `ReadOptions`, such as ``root`` and ``label_column``.
        """
        # Prediction starts faster without the duplicate search's libraries.
        from tailwise.inference.evaluator import Evaluator
        from tailwise.inference.model_comparison import check_comparable, compare_models

        if against is not None:
            check_comparable(self, against, split)
        _check_min_confidence(min_confidence)
        postprocessor = self.create_postprocessor(prior, coverage, min_recall, unknown_rate)
        options = ReadOptions(**read_options)
        dataset = self._read_labelled(data, options, progress)
        if split == "all" and len(dataset.splits) == 1:
            split = None
        for note in dataset.notes:
            progress.note(note)
        name = parse_split_name(split) if split else list(dataset.splits)[-1]
        if name not in dataset.splits:
            available = ", ".join(dataset.splits)
            raise DataError(f"The data has no split {split!r}. It has: {available}.")
        images = dataset.splits[name]
        if images.is_added is not None and not split:
            images = images.take(~images.is_added).without_empty_classes()
        images = images.with_classes(self.classes)
        postprocessor, batches = self._run_batches(
            images, postprocessor, prior, precision, progress, for_evaluation=True
        )
        evaluator = Evaluator(
            images=images.with_pixel_format(self.metadata.pixel_format),
            split="all" if name == "train" and not split else name,
            metadata=self.metadata,
            postprocessor=postprocessor,
            training_index=self.training_index,
            problems=list(dataset.problems),
            min_confidence=min_confidence,
        )
        directories = list_path_prefixes(dataset.base_directory, options.root)
        evaluation = replace(evaluator.evaluate(batches), data_directories=directories)
        if against is None:
            return evaluation
        # The other model may select other groups.
        images = against._read_labelled(data, options, SILENT).splits[name]
        comparison = compare_models(
            evaluation, against, images,
            prior=prior, min_recall=min_recall, precision=precision, progress=progress,
        )  # fmt: skip
        return replace(evaluation, against=comparison)

    def create_postprocessor(
        self,
        prior: Prior = None,
        coverage: float | None = None,
        min_recall: MinRecall = None,
        unknown_rate: float | None = None,
    ) -> Postprocessor:
        """For a known ``prior``. None and ``"auto"`` give the prior that the model assumes."""
        counts = np.array(self.metadata.counts)
        default_prior = resolve_prior(self.metadata.assumes, self.classes, counts)
        thresholds = None
        if coverage is not None:
            if self.held_out is None:
                raise ConfigError(
                    "--coverage needs held-out predictions, and this model has none. "
                    "Train it with a preset or with --calibrate."
                )
            thresholds = self.held_out.compute_thresholds(coverage, counts)
        recall_rules = parse_recall_rules(min_recall, self.classes)
        if recall_rules and (self.held_out is None or self.held_out.logits is None):
            raise ConfigError(
                "--min-recall needs held-out logits, and this model has none. Train it with this "
                "version of tailwise, with a preset or with --calibrate."
            )
        unknown_threshold = None
        if self.novelty_detector:
            unknown_rate = DEFAULT_UNKNOWN_RATE if unknown_rate is None else unknown_rate
            unknown_threshold = self.novelty_detector.compute_threshold(unknown_rate, counts)
        elif unknown_rate is not None:
            raise ConfigError(
                "--unknown-rate needs a novelty detector, and this model has none. Train it with "
                "this version of tailwise, on two or more distinct images of some class."
            )
        return Postprocessor(
            counts=counts,
            calibration=self.metadata.calibration,
            default_prior=default_prior,
            prior=default_prior
            if prior is None or is_auto_prior(prior)
            else resolve_prior(prior, self.classes, counts),
            coverage=coverage,
            thresholds=thresholds,
            unknown_rate=unknown_rate,
            unknown_threshold=unknown_threshold,
            recall_rules=recall_rules,
            held_out=self.held_out,
        )

    def _read_labelled(self, data: Any, options: ReadOptions, progress: Progress) -> DatasetSplits:
        """Groups are selected as in training, unless ``options`` or ``data`` rule that out."""
        index = self.training_index
        if (
            index
            and index.groups.read_options
            and not (options.group_column or options.group_pattern)
        ):
            stored_options: dict[str, Any] = index.groups.read_options
            with suppress(MissingColumnError):
                return read_data(data, replace(options, **stored_options), progress=progress)
        return read_data(data, options, progress=progress)

    def _run_batches(
        self,
        images: ImageCollection,
        postprocessor: Postprocessor,
        prior: Prior,
        precision: str,
        progress: Progress,
        *,
        for_evaluation: bool,
    ) -> tuple[Postprocessor, Iterator[Batch]]:
        images = images.with_pixel_format(self.metadata.pixel_format)
        backend = self.create_backend(precision, for_evaluation=for_evaluation)
        scorer = self.novelty_detector.scorer if self.novelty_detector else None
        resize_config = self.metadata.resize_config
        runner = BatchRunner(images, resize_config, backend, progress, for_evaluation, scorer)
        return runner.run(postprocessor, estimates_prior=is_auto_prior(prior))


def _check_min_confidence(min_confidence: float | None) -> None:
    if min_confidence is not None and not 0 <= min_confidence <= 1:
        raise ConfigError(f"--min-confidence must lie between 0 and 1, not {min_confidence}.")
