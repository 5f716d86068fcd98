"""Finds the layers of an ONNX model that int8 activations would disturb far more than the rest."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tailwise.inference.onnx_backend import create_session
from tailwise.inference.onnx_format import INPUT_NAME, to_input

_IMAGE_COUNT = 4
_SELECTOR_NAME = "rounded_layer"
_MIN_ERROR_RATIO = 3  # to the median layer's
_MAX_LAYER_FRACTION = 1 / 6  # a float32 layer takes about twice as long


def find_sensitive_layers(content: bytes, names: list[str], pixels: np.ndarray) -> list[str]:
    """Round the input of one layer at a time, and compare the output ``features``.

    Args:
        content: A serialised float32 model.
        names: The nodes to try. Their first input is the activation.
        pixels: uint8 ``(N, size, size, 3)``, of which the first few are run as one batch.

    Returns:
        Some of ``names``, the most sensitive first.
    """
    session = create_session(_insert_rounding(content, names))
    inputs = to_input(pixels[:_IMAGE_COUNT])
    expected, *outputs = (
        session.run(["features"], {INPUT_NAME: inputs, _SELECTOR_NAME: np.array(index, np.int64)})
        for index in range(-1, len(names))
    )
    errors = np.array([np.linalg.norm(actual[0] - expected[0]) for actual in outputs])
    indices = np.argsort(-errors)[: int(_MAX_LAYER_FRACTION * len(names))]
    return [names[i] for i in indices if errors[i] > _MIN_ERROR_RATIO * np.median(errors)]


def _insert_rounding(content: bytes, names: list[str]) -> bytes:
    """Add an input that selects, by its index in ``names``, the node whose input is rounded."""
    model = onnx.load_from_string(content)
    graph = model.graph
    graph.input.append(helper.make_tensor_value_info(_SELECTOR_NAME, onnx.TensorProto.INT64, []))
    for position, node in reversed(list(enumerate(graph.node))):
        if node.name not in names:
            continue
        index, is_selected, rounded, result, *quantized = (
            f"{node.name}.{suffix}"
            for suffix in ("index", "is_selected", "rounded", "input", "uint8", "scale", "zero")
        )
        value = np.array(names.index(node.name), np.int64)
        graph.initializer.append(numpy_helper.from_array(value, index))
        inserted = [
            helper.make_node("DynamicQuantizeLinear", [node.input[0]], quantized),
            helper.make_node("DequantizeLinear", quantized, [rounded]),
            helper.make_node("Equal", [_SELECTOR_NAME, index], [is_selected]),
            helper.make_node("Where", [is_selected, rounded, node.input[0]], [result]),
        ]
        node.input[0] = result
        for new_node in reversed(inserted):
            graph.node.insert(position, new_node)
    return model.SerializeToString()
