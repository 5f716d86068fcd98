"""Scores the model of a run. The network first sees the test split here, when all is chosen."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tailwise.common.progress import Progress
from tailwise.data.dataset import ImageSet
from tailwise.data.decoded_images import DecodedImages
from tailwise.data.splits import sample_by_class
from tailwise.evaluation.diagnostics import Diagnostics, compute_feature_deviation
from tailwise.evaluation.metrics import Metrics
from tailwise.evaluation.scoring import BatchOutput, Evaluation, compute_evaluation
from tailwise.inference.evaluator import NothingToScoreError
from tailwise.workflows.classifier import Classifier

_DEVIATION_SAMPLE_SIZE = 1000


def evaluate_held_out(
    model: Classifier, images: ImageSet, output: BatchOutput, group_ids: np.ndarray
) -> Evaluation:
    """Score the predictions that the model was calibrated on. ``group_ids`` is ``(N,)``."""
    evaluation = compute_evaluation(
        images,
        [output],
        model.create_postprocessor(),
        split="held-out",
        problems=[],
        group_ids=group_ids,
    )
    return replace(
        evaluation, unmeasured_causes=dict.fromkeys(evaluation.unmeasured, "not held out")
    )


def evaluate_final_split(
    model: Classifier, splits: Mapping[str, DecodedImages], precision: str, progress: Progress
) -> tuple[Evaluation | None, Metrics | None]:
    """The evaluation of the test split, else of val, and the as-given metrics if they differ.

    A split is skipped if all of its images were seen in training.
    """
    metrics_as_given = None
    for name in ("test", "val"):
        if name not in splits:
            continue
        try:
            evaluation = model.evaluate(
                {name: splits[name].images}, precision=precision, progress=progress
            )
            return evaluation, metrics_as_given or evaluation.metrics_as_given
        except NothingToScoreError as error:
            metrics_as_given = metrics_as_given or error.metrics_as_given
            progress.note(
                f"The {name} split is not scored: each of its images duplicates a training image "
                "or shares its group."
            )
    return None, metrics_as_given


def recompute_diagnostics(
    model: Classifier, images: ImageSet, precision: str, test_means: np.ndarray | None
) -> Diagnostics:
    """The one diagnostic that depends on the test split's class means ``(C, D)``.

    It is the feature deviation, measured on a sample of the training ``images``.
    """
    if test_means is None:
        return Diagnostics()
    per_class = max(2, _DEVIATION_SAMPLE_SIZE // len(images.classes))
    sample = images.take(sample_by_class(images.labels, per_class))
    rows = model.predict(
        [sample.read(index) for index in range(len(sample))], features=True, precision=precision
    )
    features = np.array([row.features for row in rows])
    deviation = compute_feature_deviation(features, sample.labels, test_means)
    return Diagnostics(feature_deviation=deviation)
