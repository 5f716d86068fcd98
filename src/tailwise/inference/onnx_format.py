"""The input, outputs and metadata properties of an exported ONNX file."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from tailwise.common.errors import ModelError
from tailwise.data.decoding import describe_preprocessing
from tailwise.evaluation.conformal import HeldOutScores
from tailwise.evaluation.novelty import NoveltyDetector
from tailwise.evaluation.postprocessor import Postprocessor
from tailwise.storage.metadata import ModelMetadata
from tailwise.storage.model_format import check_format_version
from tailwise.storage.schema import decode_metadata, encode_metadata

INPUT_NAME = "pixels"
# A file also has `label`, and with a novelty detector `novelty` and `unknown`. The predictor
# derives those from these.
OUTPUT_NAMES = ("probabilities", "logits", "features")
_MODEL_KEY, _HELD_OUT_KEY = "tailwise.model", "tailwise.held_out"
_NOVELTY_KEY = "tailwise.novelty"


@dataclass(frozen=True)
class ExportedProperties:
    metadata: ModelMetadata
    prior: dict[str, float]  # by class name; the class prior of the `probabilities` output
    held_out: HeldOutScores | None
    novelty_detector: NoveltyDetector | None
    min_recall: dict[tuple[str, ...], float]  # that of the `label` output
    unknown_rate: float | None  # that of the `unknown` output


def to_input(pixels: np.ndarray) -> np.ndarray:
    """Convert uint8 ``(N, size, size, 3)`` to the input: float32 ``(N, 3, size, size)`` in 0..1."""
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32) / 255


def encode_properties(
    metadata: ModelMetadata,
    postprocessor: Postprocessor,
    novelty_detector: NoveltyDetector | None,
) -> dict[str, str]:
    """The file's metadata properties."""
    # The recipe and the run may name local files. The digest lets `evaluate` recognise the
    # training split.
    training_digest = metadata.run.get("data", {}).get("train", {}).get("pixels")
    shareable = replace(
        metadata,
        recipe={"name": Path(metadata.recipe.get("name", "")).name},
        run={"data": {"train": {"pixels": training_digest}}},
    )
    preprocessing = describe_preprocessing(metadata.resize_config, metadata.pixel_format)
    properties = {
        "classes": json.dumps(metadata.classes),
        "preprocessing": json.dumps(preprocessing),
        "prior": json.dumps(postprocessor.prior.tolist()),
        "operating_points": json.dumps(postprocessor.describe_operating_points()),
        "unknown_rate": json.dumps(postprocessor.unknown_rate),
        "unknown_threshold": json.dumps(postprocessor.unknown_threshold),
        _MODEL_KEY: json.dumps(encode_metadata(shareable)),
    }
    for key, part in ((_HELD_OUT_KEY, postprocessor.held_out), (_NOVELTY_KEY, novelty_detector)):
        if part is not None:
            arrays = {name: np.asarray(a, order="C") for name, a in part.to_arrays().items()}
            properties[key] = base64.b64encode(safetensors.numpy.save(arrays)).decode("ascii")
    return properties


def decode_properties(properties: Mapping[str, str], path: Path) -> ExportedProperties:
    """The inverse of `encode_properties`. Errors name ``path``."""
    if _MODEL_KEY not in properties:
        raise ModelError(
            f"{path} has no tailwise model in its metadata: another program or an earlier "
            "tailwise wrote it. Run `tailwise export` on the model directory."
        )
    try:
        document = json.loads(properties[_MODEL_KEY])
        check_format_version(document["format_version"], path)
        metadata = decode_metadata(document)
        prior = dict(zip(metadata.classes, json.loads(properties["prior"]), strict=True))
        held_out, novelty = (
            key in properties and safetensors.numpy.load(base64.b64decode(properties[key]))
            for key in (_HELD_OUT_KEY, _NOVELTY_KEY)
        )
        points = json.loads(properties.get("operating_points", "[]"))
        return ExportedProperties(
            metadata,
            prior,
            HeldOutScores.from_arrays(held_out) if held_out else None,
            NoveltyDetector.from_arrays(novelty) if novelty else None,
            {tuple(point["classes"]): point["requested"] for point in points},
            json.loads(properties.get("unknown_rate", "null")),
        )
    except (KeyError, ValueError, TypeError, SafetensorError) as error:
        raise ModelError(f"{path} has damaged metadata ({error}). Export it again.") from None
