"""`export --int8`: the most complete quantisation that costs no class its recall.

The check measures how quantisation moves the logits of real images of each class. Those may be
training images, whose margins are too wide to show a loss. So it adds each movement to each
held-out prediction of the class, and counts the labels that change.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tailwise.common.errors import DataError, ModelError
from tailwise.common.progress import Progress
from tailwise.data.dataset import ImageSet
from tailwise.data.decoded_images import DecodedImages, decode_dataset
from tailwise.data.resize import ResizeConfig
from tailwise.data.splits import sample_by_class
from tailwise.evaluation.conformal import split_into_terciles
from tailwise.evaluation.postprocessor import Postprocessor
from tailwise.inference.onnx_backend import OnnxBackend, create_session
from tailwise.inference.predictor import Predictor

REPORT_PROPERTY = "int8"
# Limits on the expected change, as fractions. A class may also lose one held-out image.
MAX_MEAN_RECALL_LOSS, MAX_RARE_RECALL_LOSS, MAX_CLASS_RECALL_LOSS = 0.01, 0.02, 0.05
MAX_UNKNOWN_RATE_INCREASE = 0.02
_IMAGE_BUDGET, _MIN_PER_CLASS, _MAX_PER_CLASS = 256, 2, 32
_CALIBRATION_IMAGE_COUNT = 64
_MAX_HELD_OUT_PER_CLASS = 500
_BATCH_SIZE = 16

type Outputs = dict[str, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Int8Report:
    """The expected effect of one quantisation. A change is int8 minus float32, as a fraction."""

    quantized: str  # "weights and activations" or "weights"
    image_count: int
    max_difference: float  # in probability
    recall_changes: dict[str, float]  # of the classes that have an image in the check
    mean_recall_change: float
    rare_recall_change: float | None  # of the rarest third of the classes
    unknown_rate_change: float | None
    failure: str | None  # the limit that is exceeded


@dataclass(frozen=True, kw_only=True)
class Int8Quantizer:
    """Quantises an export of ``model``.

    Attributes:
        model: Supplies the held-out predictions.
        postprocessor: The one that is built into the export.
        images: Real images with ``model``'s classes, of which a sample is read.
        resize_config: How ``images`` become the model's input.
        progress: Receives the outcome of each attempt.
    """

    model: Predictor
    postprocessor: Postprocessor
    images: ImageSet
    resize_config: ResizeConfig
    progress: Progress

    def quantize(self, content: bytes) -> tuple[bytes, float]:
        """Return the quantised ``content``, and its largest difference in probability.

        Raises:
            ModelError: If even int8 weights alone exceed a limit.
        """
        from tailwise.exporters import quantization  # needs the extra `export`

        decoded = self._decode_sample()
        rows = np.linspace(0, len(decoded) - 1, min(len(decoded), _CALIBRATION_IMAGE_COUNT))
        calibration_pixels = next(decoded.batches([rows.astype(np.intp)]))
        conversions: dict[str, Callable[[], bytes]] = {
            "weights and activations": lambda: quantization.quantize_activations(
                content, calibration_pixels
            ),
            "weights": lambda: quantization.quantize_weights(content),
        }
        expected = self._compute_outputs(content, decoded, "Running float32")
        for name, convert in conversions.items():
            candidate = convert()
            actual = self._compute_outputs(candidate, decoded, f"Checking int8 {name}")
            report = self._compare_outputs(name, expected, actual, decoded.images.labels)
            if report.failure is None:
                self.progress.note(
                    f"The {name} are int8. Checked on {len(decoded):,} images, balanced accuracy "
                    f"should change by {100 * report.mean_recall_change:+.1f} points."
                )
                return _attach_report(candidate, report), report.max_difference
            self.progress.note(f"With int8 {name}, {report.failure}.")
        raise ModelError(
            f"Even with only its weights in int8, {report.failure}, so the model was not written. "
            "Export it without --int8."
        )

    def _decode_sample(self) -> DecodedImages:
        """A shuffled sample, since a batch of one class would have a narrower range than most."""
        labels = self.images.labels
        per_class = np.clip(_IMAGE_BUDGET // len(np.unique(labels)), _MIN_PER_CLASS, _MAX_PER_CLASS)
        rows = np.random.default_rng(0).permutation(sample_by_class(labels, per_class))
        decoded, problems = decode_dataset(
            self.images.take(rows), self.resize_config, with_signatures=False
        )
        if not len(decoded):
            raise DataError(
                f"--int8 has no readable image to check: {problems[0].path} {problems[0].problem}."
            )
        return decoded

    def _compute_outputs(self, content: bytes, decoded: DecodedImages, title: str) -> Outputs:
        backend, outputs = OnnxBackend(create_session(content)), []
        batches = np.split(np.arange(len(decoded)), range(_BATCH_SIZE, len(decoded), _BATCH_SIZE))
        with self.progress.task(title, len(decoded)) as advance:
            for pixels in decoded.batches(batches):
                outputs.append(backend.compute_named_outputs(pixels))
                advance(len(pixels))
        return {name: np.concatenate([one[name] for one in outputs]) for name in outputs[0]}

    def _compare_outputs(
        self, name: str, expected: Outputs, actual: Outputs, labels: np.ndarray
    ) -> Int8Report:
        classes, held_out = self.model.classes, self.model.held_out
        errors, changes, limits = actual["logits"] - expected["logits"], {}, []
        for label in np.unique(labels).tolist():
            logits = expected["logits"][labels == label]
            if held_out and held_out.logits is not None and label in held_out.labels:
                logits = held_out.logits[held_out.labels == label][:_MAX_HELD_OUT_PER_CLASS]
            changes[label] = compute_recall_change(
                self.postprocessor.compute_decision_scores,
                logits.astype(np.float32),
                errors[labels == label],
                label,
            )
            limit = max(MAX_CLASS_RECALL_LOSS, 1 / len(logits))
            limits.append((f"the recall of {classes[label]!r} would fall", -changes[label], limit))
        rare_labels = split_into_terciles(self.postprocessor.counts)[-1].tolist()
        rare_changes = [changes[label] for label in rare_labels if label in changes]
        rare_change = float(np.mean(rare_changes)) if rare_changes else None
        mean_change = float(np.mean(list(changes.values())))
        unknown_change = self._compute_unknown_rate_change(expected, actual)
        limits += [
            ("the rarest classes' recall would fall", -(rare_change or 0), MAX_RARE_RECALL_LOSS),
            ("balanced accuracy would fall", -mean_change, MAX_MEAN_RECALL_LOSS),
            ("the unknown rate would rise", unknown_change or 0, MAX_UNKNOWN_RATE_INCREASE),
        ]
        failures = (
            f"{effect} by {100 * size:.1f} points" for effect, size, limit in limits if size > limit
        )
        return Int8Report(
            quantized=name,
            image_count=len(labels),
            max_difference=float(np.abs(actual["probabilities"] - expected["probabilities"]).max()),
            recall_changes={classes[label]: change for label, change in changes.items()},
            mean_recall_change=mean_change,
            rare_recall_change=rare_change,
            unknown_rate_change=unknown_change,
            failure=next(failures, None) if np.isfinite(errors).all() else "a logit is not finite",
        )

    def _compute_unknown_rate_change(self, expected: Outputs, actual: Outputs) -> float | None:
        detector, threshold = self.model.novelty_detector, self.postprocessor.unknown_threshold
        if detector is None or threshold is None:
            return None
        shifts = actual["novelty"] - expected["novelty"]
        rates = [np.mean(detector.scores + shift > threshold) for shift in shifts]
        return float(np.mean(rates) - np.mean(detector.scores > threshold))


def compute_recall_change(
    compute_scores: Callable[[np.ndarray], np.ndarray],
    logits: np.ndarray,
    errors: np.ndarray,
    label: int,
) -> float:
    """Return the mean change in the recall of ``label`` when one of ``errors`` joins ``logits``.

    ``logits`` ``(N, C)`` and ``errors`` ``(M, C)`` are of images of that class.
    ``compute_scores`` maps logits to the scores of which the largest is the prediction.
    """

    def compute_recall(values: np.ndarray) -> float:
        return float(np.mean(compute_scores(values).argmax(axis=1) == label))

    baseline = compute_recall(logits)
    return float(np.mean([compute_recall(logits + error) - baseline for error in errors]))


def read_int8_report(path: Path) -> dict[str, Any]:
    """Return the fields of the `Int8Report` that is stored in the file at ``path``."""
    import onnx

    properties = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    return json.loads(properties[REPORT_PROPERTY])


def _attach_report(content: bytes, report: Int8Report) -> bytes:
    import onnx

    model = onnx.load_from_string(content)
    fields = {key: value for key, value in asdict(report).items() if key != "failure"}
    model.metadata_props.add(key=REPORT_PROPERTY, value=json.dumps(fields))
    return model.SerializeToString()
