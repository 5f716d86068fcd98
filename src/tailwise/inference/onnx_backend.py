"""Prediction from an exported ONNX file, with ONNX Runtime and without PyTorch."""

import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tailwise.common.errors import ConfigError, ModelError
from tailwise.data.decoded_images import DecodedImages, get_usable_core_count
from tailwise.evaluation.operating_point import MinRecall
from tailwise.evaluation.postprocessor import Postprocessor
from tailwise.evaluation.priors import Prior
from tailwise.inference.onnx_format import (
    INPUT_NAME,
    OUTPUT_NAMES,
    ExportedProperties,
    decode_properties,
    to_input,
)
from tailwise.inference.predictor import Predictor

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_BATCH_PIXELS = 4 * 224 * 224  # bounds the memory of the activations; larger batches are no faster


class OnnxBackend:
    """A `Backend` that runs an exported model in float32 on the CPU."""

    is_full_precision = True

    def __init__(self, session: InferenceSession) -> None:
        self._session = session

    def compute_outputs(
        self,
        images: DecodedImages,
        indices: np.ndarray,
        *,
        full_precision: bool = False,
        advance: Callable[[float], None] = lambda image_count: None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Raw logits ``(N, C)`` and features ``(N, D)`` of the ``N >= 1`` images at ``indices``."""
        batch_size = max(1, _BATCH_PIXELS // images.resize_config.size**2)
        batches = np.split(indices, range(batch_size, len(indices), batch_size))
        outputs = []
        for pixels in images.batches(batches):
            outputs.append(self._run_session(["logits", "features"], pixels))
            advance(len(pixels))
        logits, features = zip(*outputs, strict=True)
        return np.concatenate(logits), np.concatenate(features)

    def compute_named_outputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        """All of the file's outputs by name, for uint8 ``(N, size, size, 3)``."""
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._run_session(names, pixels), strict=True))

    def _run_session(self, output_names: list[str], pixels: np.ndarray) -> list[np.ndarray]:
        return self._session.run(output_names, {INPUT_NAME: to_input(pixels)})


class OnnxPredictor(Predictor):
    """A `Predictor` whose default prior, recall rules and unknown rate are the exported ones."""

    def __init__(self, session: InferenceSession, properties: ExportedProperties) -> None:
        super().__init__(properties.metadata, properties.held_out, properties.novelty_detector)
        self._backend, self._exported = OnnxBackend(session), properties

    def create_backend(self, precision: str, *, for_evaluation: bool) -> OnnxBackend:
        if precision not in ("auto", "fp32"):
            raise ConfigError(
                f"An ONNX file runs in float32, so --precision must be auto or fp32, not "
                f"{precision!r}."
            )
        return self._backend

    def create_postprocessor(
        self,
        prior: Prior = None,
        coverage: float | None = None,
        min_recall: MinRecall = None,
        unknown_rate: float | None = None,
    ) -> Postprocessor:
        return super().create_postprocessor(
            self._exported.prior if prior is None else prior,
            coverage,
            self._exported.min_recall if min_recall is None else min_recall,
            self._exported.unknown_rate if unknown_rate is None else unknown_rate,
        )


def load_onnx(path: str | Path) -> Predictor:
    """Open a file that `tailwise export` wrote. The predictor is independent of the file."""
    path = Path(path)
    if not find_spec("onnxruntime"):
        raise ConfigError(f"{path} needs the extra `onnx`: pip install onnxruntime")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}.") from None
    try:
        session = create_session(content)
    except ModelError as error:
        raise ModelError(
            f"{path} is not a valid ONNX file. Pass a file that `tailwise export` wrote."
        ) from error
    properties = decode_properties(session.get_modelmeta().custom_metadata_map, path)
    if missing := set(OUTPUT_NAMES) - {output.name for output in session.get_outputs()}:
        raise ModelError(f"{path} lacks the output {min(missing)!r}. Export it again.")
    return OnnxPredictor(session, properties)


def create_session(content: bytes) -> InferenceSession:
    """A CPU session for a serialised model. Raises `ModelError` if the runtime rejects it."""
    # The official builds send usage data to their vendor unless this is set before they load.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_usable_core_count()  # the default ignores container quotas
    options.log_severity_level = 4  # errors are raised, and need not be printed too
    try:
        return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        raise ModelError(f"ONNX Runtime cannot load the model: {error}") from None
