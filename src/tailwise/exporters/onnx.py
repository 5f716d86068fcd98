"""One ONNX file from pixels to probabilities, verified before it is written."""

import logging
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import torch

from tailwise.common.errors import ConfigError, ModelError
from tailwise.common.files import write_file
from tailwise.evaluation.novelty import NoveltyDetector
from tailwise.evaluation.postprocessor import Postprocessor
from tailwise.exporters.deployed_network import DeployedNetwork
from tailwise.exporters.verification import PredictFunction, verify_export
from tailwise.inference.onnx_backend import OnnxBackend, create_session
from tailwise.inference.onnx_format import INPUT_NAME, encode_properties
from tailwise.models.network import Network
from tailwise.storage.metadata import ModelMetadata

MAX_FILE_BYTES = 2**31 - 1  # of a protobuf message


def export_onnx(
    path: Path,
    network: Network,
    metadata: ModelMetadata,
    postprocessor: Postprocessor,
    predict: PredictFunction,
    *,
    novelty_detector: NoveltyDetector | None = None,
    quantize: Callable[[bytes], tuple[bytes, float]] | None = None,
) -> float:
    """Write ``path`` and no other file. Returns the largest difference from ``predict``.

    Args:
        path: The destination, which is replaced atomically.
        network: Moved to the CPU.
        metadata: Stored in the file, without the recipe and the record of the run.
        postprocessor: Built into the outputs. Its held-out predictions are stored in the file.
        predict: The reference for the verification, with the same postprocessing.
        novelty_detector: Adds the outputs ``novelty`` and ``unknown``.
        quantize: Maps the verified model to the one to write, and to their largest difference.
    """
    tensors = chain(network.parameters(), network.buffers())
    _check_file_size(sum(tensor.nbytes for tensor in tensors), metadata)
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise ConfigError('Export needs the extra `export`: pip install ".[export]" in a checkout.')
    scorer = novelty_detector.scorer if novelty_detector else None
    deployed = DeployedNetwork(network.cpu(), postprocessor, scorer).eval()
    program = _convert_network(deployed, metadata)
    for node in program.model.graph.all_nodes():  # stack traces, which hold local paths
        node.metadata_props.clear()
    program.model.metadata_props.update(
        encode_properties(metadata, postprocessor, novelty_detector)
    )
    content = _serialize_program(program, metadata)
    backend = OnnxBackend(create_session(content))
    difference = verify_export(backend.compute_named_outputs, predict, metadata)
    if quantize:
        content, difference = quantize(content)
    write_file(path, content)
    return difference


def _convert_network(network: DeployedNetwork, metadata: ModelMetadata) -> torch.onnx.ONNXProgram:
    side = metadata.resize_config.size
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            program = torch.onnx.export(
                network,
                (torch.zeros(2, 3, side, side),),
                input_names=[INPUT_NAME],
                output_names=network.output_names,
                dynamic_shapes=[{0: torch.export.Dim("batch")}],
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise ModelError(
                f"PyTorch cannot export {metadata.network.backbone} to ONNX "
                f"({type(error).__name__}). Train with another --backbone."
            ) from error
    assert program is not None
    return program


def _serialize_program(program: torch.onnx.ONNXProgram, metadata: ModelMetadata) -> bytes:
    """The graph and folded constants can take weights that are just below the limit over it."""
    from google.protobuf.message import EncodeError

    try:
        content = program.model_proto.SerializeToString()
    except EncodeError:
        raise _create_size_error(MAX_FILE_BYTES, metadata) from None
    _check_file_size(len(content), metadata)
    return content


def _check_file_size(byte_count: int, metadata: ModelMetadata) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise _create_size_error(byte_count, metadata)


def _create_size_error(byte_count: int, metadata: ModelMetadata) -> ModelError:
    return ModelError(
        f"{metadata.network.backbone} needs at least {byte_count / 2**30:.2f} GiB, and an ONNX "
        f"file holds under {MAX_FILE_BYTES / 2**30:.0f} GiB. Train with a smaller --backbone, or "
        "deploy the model directory."
    )
