import copy
import shutil

import numpy as np
import onnx
import pytest
import torch

import tailwise
from tailwise.exporters.int8 import compute_recall_change, read_int8_report
from tailwise.exporters.sensitivity import find_sensitive_layers
from tailwise.models.backbone import Backbone
from tailwise.storage.model_format import TRAINING_SAMPLES_FILE


def list_operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def replace_network(model, network):
    return tailwise.Classifier(model.metadata, network, model.held_out, model.records, "cpu")


def test_recall_change_applies_each_error_to_each_image():
    # The margins are 0.5 and 2. The errors cost 1, 3 and 0, which lose one, two and no images.
    logits, errors = np.array([[0.5, 0], [2, 0]]), np.array([[-1.0, 0], [0, 3], [0, 0]])

    assert compute_recall_change(lambda values: values, logits, errors, 0) == pytest.approx(-0.5)


def test_command_quantises_and_reports_each_class(
    run_cli, model, model_directory, photos, tmp_path
):
    path = tmp_path / "model.onnx"

    result = run_cli("export", model_directory, "--out", path, "--int8", "--unknown-rate", 0)

    assert result["int8"]["quantized"] == "weights and activations"
    assert result["int8"]["recall_changes"] == {"blue": 0, "green": 0, "red": 0}
    assert "QuantizeLinear" in list_operators(path)
    actual, expected = (one.predict(photos / "test") for one in (tailwise.load(path), model))
    assert [row.label for row in actual] == [row.label for row in expected]
    assert 0 < result["max_difference"] < 0.2


def test_transformer_shrinks_and_keeps_its_labels(photos, pretrained_options, tmp_path):
    model = tailwise.train(photos, preset="fast", report=False, **pretrained_options)
    path = tmp_path / "model.onnx"

    model.export(path, int8=True, data=photos, unknown_rate=0)

    assert "MatMulInteger" in list_operators(path)
    stored = [onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer]
    int8_count = sum(array.size for array in stored if array.dtype == np.int8)
    assert int8_count > sum(weight.numel() for weight in model.network.parameters()) / 2
    assert tailwise.load(path).evaluate(photos).balanced_accuracy == 1.0


def build_parallel_layers(outliers):
    """A model that sums linear layers. Each ignores one input, which is set to its outlier."""
    generator, make_node = np.random.default_rng(0), onnx.helper.make_node
    nodes, arrays = [make_node("Flatten", ["pixels"], ["flat"])], {}
    for index, outlier in enumerate(outliers):
        arrays[f"offset{index}"] = np.r_[outlier, np.zeros(11)]
        arrays[f"weight{index}"] = np.r_[np.zeros((1, 8)), generator.normal(size=(11, 8))]
        nodes += [
            make_node("Add", ["flat", f"offset{index}"], [f"input{index}"]),
            make_node("MatMul", [f"input{index}", f"weight{index}"], [f"out{index}"], str(index)),
        ]
    nodes.append(make_node("Sum", [f"out{index}" for index in range(len(outliers))], ["features"]))
    pixels, features = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        for name in ("pixels", "features")
    )
    stored = [onnx.numpy_helper.from_array(a.astype(np.float32), n) for n, a in arrays.items()]
    graph = onnx.helper.make_graph(nodes, "layers", [pixels], [features], stored)
    opsets = [onnx.helper.make_opsetid("", 18)]
    return onnx.helper.make_model_gen_version(graph, opset_imports=opsets).SerializeToString()


@pytest.mark.parametrize(
    ("outliers", "expected"), [({}, []), ({3: 20}, ["3"]), ({1: 8, 4: 30, 9: 120}, ["9", "4"])]
)
def test_at_most_a_sixth_of_the_layers_are_sensitive(outliers, expected):
    # An int8 step is a 255th of the input's range, so the error grows with the outlier.
    content = build_parallel_layers([outliers.get(index, 0) for index in range(12)])
    pixels = np.random.default_rng(0).integers(256, size=(4, 2, 2, 3), dtype=np.uint8)

    assert find_sensitive_layers(content, list(map(str, range(12))), pixels) == expected


class OutlierBackbone(Backbone):
    """Adds `offset` to the input of a convolution and removes it again, around `backbone`."""

    def __init__(self, backbone, offset):
        super().__init__()
        self.backbone, self.layer = backbone, torch.nn.Conv2d(3, 3, 1)
        self.layer.weight.data = torch.eye(3)[..., None, None]
        self.layer.bias.data.fill_(-offset)
        self.offset = offset

    def forward(self, images):
        return self.backbone(self.layer((images + self.offset).abs()))


def test_backs_off_to_weights_where_activations_lose_a_class(model, photos, tmp_path):
    # One int8 step of values near 3000 is 12, and the normalised pixels span 5.
    network = copy.deepcopy(model.network)
    network.backbone = OutlierBackbone(network.backbone, 3000.0)
    path = tmp_path / "model.onnx"

    replace_network(model, network).export(path, int8=True)

    assert read_int8_report(path)["quantized"] == "weights"
    assert "QuantizeLinear" not in list_operators(path)
    assert tailwise.load(path).evaluate(photos).balanced_accuracy == 1.0


class CancellingBackbone(Backbone):
    """Each filter has a weight of 1000 on an empty channel, so int8 rounds the others to zero."""

    def __init__(self, backbone):
        super().__init__()
        self.backbone, self.layer = backbone, torch.nn.Conv2d(4, 3, 1, bias=False)
        self.layer.weight.data = torch.cat([torch.eye(3), torch.full((3, 1), 1e3)], 1)[
            ..., None, None
        ]

    def forward(self, images):
        return self.backbone(self.layer(torch.cat([images, (images[:, :1] - 99).relu()], dim=1)))


def test_refuses_where_weights_lose_a_class(model, tmp_path):
    network = copy.deepcopy(model.network)
    network.backbone = CancellingBackbone(network.backbone)

    with pytest.raises(tailwise.ModelError, match=r"recall of '\w+' would fall.*without --int8"):
        replace_network(model, network).export(tmp_path / "model.onnx", int8=True)

    assert not list(tmp_path.iterdir())


def test_bad_input_names_the_cure(run_cli, model_directory, photos, tmp_path):
    shared = shutil.copytree(model_directory, tmp_path / "shared")
    (shared / TRAINING_SAMPLES_FILE).unlink()
    arguments = ["export", shared, "--out", tmp_path / "model.onnx"]

    assert "as --data" in run_cli(*arguments, "--int8", fails=True)["error"]
    assert "Add --int8" in run_cli(*arguments, "--data", photos, fails=True)["error"]
