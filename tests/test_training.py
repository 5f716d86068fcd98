import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from helpers import have_same_weights, make_arrays, train_tiny_model, write_classes

import tailwise
from tailwise.data import decoded_images
from tailwise.methods import DRA, Component, VSLoss
from tailwise.methods.batch_norm import RenewStatistics
from tailwise.models.heads import CosineHead
from tailwise.training.device import create_device_context

RECORDED_LABELS = []


def test_the_compiled_step_is_one_graph_and_learns_the_same(monkeypatch):
    graphs = []

    def backend(graph, examples):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    monkeypatch.setattr(DRA, "wrap_network", Component.wrap_network)  # it changes the rounding
    data, options = make_arrays([20, 8]), {"recipe": "la-dra-sam", "precision": "fp32"}
    assert have_same_weights(
        train_tiny_model(data, compile=True, **options), train_tiny_model(data, **options)
    )
    assert len(graphs) == 2  # for a batch, and for DRA's points


class RecordingLoss(VSLoss):
    def forward(self, logits, labels):
        RECORDED_LABELS.append(labels)
        return super().forward(logits, labels)


@pytest.fixture
def recorded():
    RECORDED_LABELS.clear()
    return RECORDED_LABELS


RECORDING_SETTINGS = {"loss": "test_training:RecordingLoss"}


def test_balanced_labels_reach_the_loss(recorded):
    train_tiny_model(
        make_arrays([570, 20, 10]),
        recipe="ce-drs",
        epochs=5,
        settings={**RECORDING_SETTINGS, "batch_size": 600},
    )
    assert all(labels.bincount().tolist() == [570, 20, 10] for labels in recorded[:4])
    assert (recorded[4].bincount() - 200).abs().max() < 40


def test_presets_learn_from_every_image_in_the_end(recorded):
    settings = {**RECORDING_SETTINGS, "sampler": "shuffle", "batch_size": 100}
    model = train_tiny_model(make_arrays([40, 8]), epochs=5, settings=settings)
    assert recorded[-1].bincount().tolist() == [40, 8]
    assert model.training["split"] == "held-out"
    assert [s["support"] for s in model.training["metrics"]["per_class"].values()] == [10, 2]


def test_a_published_recipe_uses_every_image_and_no_correction():
    model = train_tiny_model(make_arrays([9, 3]), recipe="ce")
    assert model.training["metrics"] is None
    assert (model.metadata.calibration.temperature, model.metadata.calibration.tau) == (1, 0)
    assert (
        train_tiny_model(
            make_arrays([30, 12]), recipe="ce", calibrate=True
        ).metadata.calibration.temperature
        != 1
    )


def test_pc_softmax_is_ce_without_the_prior():
    images, labels = make_arrays([9, 3])
    plain, corrected = (
        train_tiny_model((images, labels), recipe=name) for name in ("ce", "pc-softmax")
    )
    assert have_same_weights(plain, corrected)
    expected = plain.probabilities(images) / [0.75, 0.25]
    expected /= expected.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(corrected.probabilities(images), expected, atol=1e-5)
    np.testing.assert_allclose(plain.probabilities(images, prior="uniform"), expected, atol=1e-5)


@pytest.mark.parametrize("counts", [[30, 3], [2, 1], [1, 1], [6, 6, 6], [20, 1, 1]])
@pytest.mark.parametrize("pretrained", [False, True])
def test_degenerate_class_counts_train(counts, pretrained, pretrained_options):
    data = make_arrays(counts)
    if pretrained:
        model = tailwise.train(data, **pretrained_options, epochs=2, report=False)
    else:
        model = train_tiny_model(data, settings={"batch_size": 32})
    assert model.metadata.counts == tuple(counts)
    assert np.isfinite(model.probabilities(data[0])).all()


@pytest.mark.parametrize(
    "backbone", ["resnet32", "test_resnet", "test_vit", "test_convnext", "mobilenetv3_small_050"]
)
def test_ldam_gets_a_cosine_head_on_any_backbone(backbone):
    model = tailwise.train(
        make_arrays([5, 2]),
        recipe="ldam",
        backbone=backbone,
        from_scratch=True,
        epochs=1,
        report=False,
    )
    assert isinstance(model.network.head, CosineHead)


def test_a_head_only_phase_leaves_the_backbone_unchanged():
    data = make_arrays([9, 3])
    short, long = (
        train_tiny_model(data, recipe="ce", epochs=n, settings={"train": "head"}).network
        for n in (1, 3)
    )
    torch.testing.assert_close(
        short.backbone.state_dict(), long.backbone.state_dict(), atol=0, rtol=0
    )
    assert not torch.equal(short.head.weight, long.head.weight)


@pytest.mark.parametrize("pretrained", [False, True])
def test_test_labels_change_nothing_that_is_fitted(pretrained, pretrained_options):
    train, (images, labels) = make_arrays([20, 8]), make_arrays([5, 5], seed=1)
    splits = [{"train": train, "test": (images, y)} for y in (labels, labels[::-1])]
    true, shuffled = (
        tailwise.train(data, **pretrained_options, epochs=5, report=False)
        if pretrained
        else train_tiny_model(data, epochs=8)
        for data in splits
    )
    assert have_same_weights(true, shuffled)
    assert true.metadata == shuffled.metadata
    assert true.training["metrics"]["accuracy"] > shuffled.training["metrics"]["accuracy"]


def test_the_seed_decides_the_model_and_is_recorded():
    state = torch.get_rng_state()
    a, b, c = (
        train_tiny_model(make_arrays([9, 9]), seed=seed, imbalance="lt:3") for seed in (1, 1, 2)
    )
    assert have_same_weights(a, b)
    assert not have_same_weights(a, c)
    assert (c.training["seed"], c.training["draw_seed"], c.metadata.counts) == (2, 0, (9, 3))
    assert torch.equal(torch.get_rng_state(), state)


def test_streamed_images_train_like_resident_ones(photos, monkeypatch):
    resident = train_tiny_model(photos)
    monkeypatch.setattr(decoded_images, "RESIDENT_BYTES", 0)
    assert have_same_weights(train_tiny_model(photos), resident)


def test_dra_moves_rare_classes_furthest():
    images = np.random.default_rng(0).integers(256, size=(120, 16, 16, 3), dtype=np.uint8)
    model = train_tiny_model(
        (images, np.repeat([0, 1, 2], [100, 16, 4])), recipe="la-dra", epochs=5, report=True
    )
    head, middle, tail = model.training["perturbation"].values()
    assert 0 < head["distance"] < middle["distance"] < tail["distance"]
    assert tail["loss_rise"] > 0
    assert b'id="inner-loop"' in model.records["report.html"]


def test_a_validation_set_gives_a_curve_and_the_score(photos, tmp_path):
    val = write_classes(tmp_path, {"red": 10, "green": 5, "blue": 5}, seed=4)
    model = train_tiny_model(photos / "train", val=val)
    assert (model.training["split"], model.training["metrics"]["images"]) == ("val", 20)
    assert b"val_balanced_accuracy" in model.records["history.csv"]
    assert len(model.held_out.labels) == 20


@pytest.mark.parametrize(("native", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_bfloat16_only_where_the_cpu_has_it(monkeypatch, native, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True, raising=False)
    assert create_device_context("cpu").dtype == dtype


def test_a_failed_download_names_from_scratch(photos, tmp_path):
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    command = [sys.executable, "-m", "tailwise", "train", photos, "--preset", "fast"]
    result = subprocess.run(command, env=offline, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert "--from-scratch" in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.glob("runs/*"))


def test_tensorboard_gets_the_history(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train_tiny_model(
        make_arrays([6, 6]), recipe="ce", epochs=3, out=tmp_path, log_with=["tensorboard"]
    )
    events = reader.EventAccumulator(str(tmp_path / "logs" / "tailwise")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3]


def test_the_standard_preset_leaves_the_statistics_of_unaugmented_images():
    images, labels = make_arrays([30, 10])
    options = {"preset": "standard", "precision": "fp32", "settings": {"sampler": "shuffle"}}
    network = train_tiny_model((images, labels), **options).network.cpu()
    norm, recorded = network.backbone.layers[2], []
    norm.register_forward_pre_hook(lambda _, inputs: recorded.append(inputs[0]))
    network(network.normalise(torch.from_numpy(images).permute(0, 3, 1, 2) / 255))
    torch.testing.assert_close(
        norm.running_mean, recorded[0].mean(dim=(0, 2, 3)), atol=1e-3, rtol=1e-3
    )
    torch.testing.assert_close(
        norm.running_var, recorded[0].var(dim=(0, 2, 3)), atol=1e-3, rtol=1e-3
    )


def test_statistics_are_renewed_for_the_held_out_images_and_without_them(monkeypatch):
    sizes = []
    monkeypatch.setattr(
        RenewStatistics,
        "on_before_evaluation",
        lambda _, context: sizes.append(len(context.labels)),
    )
    train_tiny_model(make_arrays([32, 8]), preset="standard")
    assert sizes == [30, 40]  # a quarter is held out


def test_predicting_leaves_a_programs_cudnn_settings_unchanged(model):
    convolutions, during = torch.backends.cudnn.conv, []
    for precision in ("ieee", "tf32"):  # the default comes last
        convolutions.fp32_precision = precision
        with model.network.backbone.register_forward_hook(
            lambda *_: during.append(convolutions.fp32_precision)
        ):
            model.predict(make_arrays([1])[0])
        assert convolutions.fp32_precision == precision
    assert set(during) == {"ieee"}
