"""Converts the backbone of an exported ONNX model to int8. The head and novelty stay float32."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tailwise.exporters.sensitivity import find_sensitive_layers
from tailwise.inference.onnx_format import INPUT_NAME, to_input

_CALIBRATION_BATCH_SIZE = 8


def quantize_activations(content: bytes, pixels: np.ndarray) -> bytes:
    """Return the serialised model ``content`` with integer arithmetic in its backbone.

    A backbone with linear layers, such as a ViT, has outliers that no fixed range suits. So those
    layers take their input's range from each batch, and the few whose rounding disturbs the
    features most keep float32 arithmetic. In any other backbone, the convolutions take their
    ranges from ``pixels``, which is uint8 ``(N, size, size, 3)``.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # as in `create_session`
    from onnxruntime import quantization

    class CalibrationReader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            starts = range(_CALIBRATION_BATCH_SIZE, len(pixels), _CALIBRATION_BATCH_SIZE)
            self._batches = iter(np.split(pixels, starts))

        def get_next(self) -> dict[str, np.ndarray] | None:
            batch = next(self._batches, None)
            return None if batch is None else {INPUT_NAME: to_input(batch)}

    model = onnx.load_from_string(content)
    del model.graph.value_info[:]  # the quantiser infers shapes again, and rejects other names
    layers = _list_backbone_layers(model.graph)
    is_dynamic = any(node.op_type == "MatMul" for node in layers)
    operator = "MatMul" if is_dynamic else "Conv"
    names = [node.name for node in layers if node.op_type == operator]
    sensitive_names = find_sensitive_layers(content, names, pixels) if is_dynamic else []
    options = {
        "op_types_to_quantize": [operator],
        "nodes_to_quantize": [name for name in names if name not in sensitive_names],
        "per_channel": True,
        # With 7-bit weights, x86 processors without VNNI do not saturate their 16-bit sums.
        "reduce_range": True,
    }
    with tempfile.TemporaryDirectory() as directory, _silence_warnings():
        path = Path(directory) / "model.onnx"
        if is_dynamic:
            quantization.quantize_dynamic(model, path, **options)
            return quantize_weights(path.read_bytes())
        activation_type = quantization.QuantType.QUInt8
        quantization.quantize_static(
            model, path, CalibrationReader(), activation_type=activation_type, **options
        )
        return path.read_bytes()


def quantize_weights(content: bytes) -> bytes:
    """Return ``content`` with its backbone's weights stored as int8, one scale for each output.

    The runtime multiplies them out when it loads the file, and computes in float32.
    """
    model = onnx.load_from_string(content)
    graph = model.graph
    axes = {
        node.input[1]: 0 if node.op_type == "Conv" else -1 for node in _list_backbone_layers(graph)
    }
    restoring_nodes = []
    for tensor in [tensor for tensor in graph.initializer if tensor.name in axes]:
        name, weights = tensor.name, numpy_helper.to_array(tensor)
        other_axes = tuple(np.delete(np.arange(weights.ndim), axes[name]).tolist())
        scales = np.abs(weights).max(axis=other_axes, keepdims=True).clip(min=1e-30) / 127
        integers = np.rint(weights / scales).astype(np.int8)
        tensor.CopyFrom(numpy_helper.from_array(integers, f"{name}.int8"))
        graph.initializer.append(numpy_helper.from_array(scales, f"{name}.scale"))
        # ONNX Runtime folds these two into a constant, whereas it runs DequantizeLinear each time.
        restoring_nodes += [
            helper.make_node("Cast", [f"{name}.int8"], [f"{name}.cast"], to=onnx.TensorProto.FLOAT),
            helper.make_node("Mul", [f"{name}.cast", f"{name}.scale"], [name]),
        ]
    for node in restoring_nodes[::-1]:
        graph.node.insert(0, node)
    return model.SerializeToString()


def _list_backbone_layers(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The convolutions and products with stored weights that the output ``features`` needs."""
    stored, needed, layers = {tensor.name for tensor in graph.initializer}, {"features"}, []
    for node in reversed(graph.node):  # ONNX sorts the nodes topologically
        if needed.intersection(node.output):
            needed.update(node.input)
            if node.op_type in ("Conv", "MatMul") and node.input[1] in stored:
                layers.append(node)
    return layers


@contextmanager
def _silence_warnings() -> Iterator[None]:
    """The quantiser logs advice to the root logger on every call."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(previous_level)
