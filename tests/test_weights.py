"""Pretrained weights from files, directories and a mock hub cache; backbones."""

import re
import shlex
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from helpers import make_arrays
from torch import nn
from torch.testing import assert_close

import tailwise
from tailwise import ConfigError
from tailwise.config import NetworkSpec
from tailwise.models.factory import create_network, get_network_arrays, restore_network
from tailwise.models.weight_files import compute_weights_digest

PAIR = "test_vit+test_resnet"
DATA = make_arrays([6, 4])
OPTIONS = {"preset": "fast", "image_size": 32, "epochs": 1, "calibrate": False, "report": False}
FLAGS = ["--preset", "fast", "--image-size", 32, "--epochs", 1, "--no-calibrate", "--no-report"]


def create_state_dict(name, **options):
    """Noise on every tensor, so that none equals its initial value by accident."""
    state = timm.create_model(name, **options).state_dict()
    return {
        key: tensor + torch.randn_like(tensor) / 100 if tensor.is_floating_point() else tensor
        for key, tensor in state.items()
    }


def save_checkpoint(directory, checkpoint):
    torch.save(checkpoint, directory / "checkpoint.pth")
    return directory / "checkpoint.pth"


def add_prefix(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def load_backbone(name, weights=None, image_size=32):
    spec = NetworkSpec(
        backbone=name, image_size=image_size, pretrained=True, weights=weights and str(weights)
    )
    return create_network(spec, 2, load_pretrained=True).backbone


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    """An empty hub cache on a machine without a connection."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.fixture
def published(hub_cache):
    """Puts the models of PAIR in the hub cache, and returns their state dicts."""
    states = {name: create_state_dict(name) for name in PAIR.split("+")}
    for name, state in states.items():
        repository = hub_cache / f"models--timm--{name}.r160_in1k"
        snapshot = repository / "snapshots" / ("a" * 40)
        snapshot.mkdir(parents=True)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(snapshot.name)
        safetensors.torch.save_file(state, snapshot / "model.safetensors")
    return states


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: add_prefix("model.", state),
        lambda state: add_prefix("module.backbone.", state) | {"neck.weight": torch.ones(3)},
        lambda state: {"epoch": 3, "state_dict": add_prefix("any.thing.0.", state)},
        lambda state: {"model_state_dict": state, "optimizer": {"state": {0: torch.ones(1)}}},
    ],
    ids=["plain", "prefix", "prefix and sibling", "lightning", "nested"],
)
@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_every_tensor_is_loaded_whatever_its_prefix(name, wrap, tmp_path):
    state = create_state_dict(name, num_classes=7)
    loaded = load_backbone(name, save_checkpoint(tmp_path, wrap(state)), 160).model.state_dict()
    expected = {key: value for key, value in state.items() if not key.startswith(("head.", "fc."))}
    assert_close(dict(loaded), expected, atol=0, rtol=0)


def test_prefixed_weights_train_with_resized_position_embeddings(tmp_path, photos, run_cli):
    # Interpolating a constant gives that constant: 1 + 10 * 10 tokens become 1 + 2 * 2.
    state = create_state_dict("test_vit") | {"pos_embed": torch.full((1, 101, 64), 0.25)}
    path = tmp_path / "vit.safetensors"
    safetensors.torch.save_file(add_prefix("model.", state), path)
    flags = ["--backbone", "test_vit", "--weights", path, "--out", tmp_path / "model"]
    run_cli("train", photos, *FLAGS, *flags)
    saved = safetensors.torch.load_file(tmp_path / "model" / "model.safetensors")
    assert_close(saved["network.backbone.model.pos_embed"], torch.full((1, 5, 64), 0.25))
    assert torch.equal(saved["network.backbone.model.norm.weight"], state["norm.weight"])


def drop_tensors(state, prefix):
    return {key: tensor for key, tensor in state.items() if not key.startswith(prefix)}


# test_vit has 6 blocks of 12 tensors, 2 in each of the patch embedding and the last norm, the
# class token and the position embedding: 78.
@pytest.mark.parametrize(
    ("create_checkpoint", "message"),
    [
        (lambda: {"junk": torch.ones(1)}, "78 of the model's 78 tensors missing"),
        (lambda: create_state_dict("test_resnet"), "78 of the model's 78 tensors missing"),
        (
            lambda: add_prefix("model.", drop_tensors(create_state_dict("test_vit"), "blocks.5.")),
            "12 of the model's 78 tensors missing",
        ),
        (
            lambda: create_state_dict("test_vit") | {"norm.bias": torch.ones(3)},
            "1 of the wrong shape (first: norm.bias)",
        ),
        (lambda: create_state_dict("test_vit", patch_size=8), "1 of the wrong shape"),
        (lambda: create_state_dict("test_vit", depth=7), "12 that the model does not have"),
        (lambda: create_state_dict("test_vit", init_values=1), "12 that the model does not have"),
        (lambda: {}, "cannot be read as tensors"),
        (lambda: [1, 2], "cannot be read as tensors"),
    ],
    ids=["junk", "resnet", "missing", "shape", "patch", "deeper", "layer scale", "empty", "list"],
)
def test_wrong_weights_are_refused(create_checkpoint, message, tmp_path, photos, run_cli):
    path = save_checkpoint(tmp_path, create_checkpoint())
    with pytest.raises(ConfigError) as raised:
        tailwise.train(DATA, backbone="test_vit", weights=path, **OPTIONS)
    assert message in str(raised.value)
    assert str(path) in str(raised.value)
    flags = ["--backbone", "test_vit", "--weights", path, "--out", tmp_path / "model"]
    assert message in run_cli("train", photos, *FLAGS, *flags, fails=True)["error"]
    assert not (tmp_path / "model" / "model.safetensors").exists()


class CreatesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_checkpoint_cannot_run_code(tmp_path):
    payload = CreatesFileWhenUnpickled(tmp_path / "marker")
    path = save_checkpoint(tmp_path, create_state_dict("test_vit") | {"payload": payload})
    with pytest.raises(ConfigError, match="pickled Python objects are never loaded"):
        load_backbone("test_vit", path)
    assert not payload.path.exists()


def test_the_advice_without_a_connection_works(published, hub_cache, tmp_path, photos, run_cli):
    online = tailwise.train(DATA, backbone=PAIR, **OPTIONS)
    hub_cache.rename(tmp_path / "online-hub")
    arguments = ["train", photos, *FLAGS, "--backbone", PAIR, "--out", tmp_path / "model"]
    error = run_cli(*arguments, fails=True)["error"]
    command, flag = re.search("Run `(.*?)`.*pass `(.*?)`", error).groups()

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        with pytest.MonkeyPatch.context() as connected:
            connected.setattr(huggingface_hub.constants, "HF_HUB_CACHE", "online-hub")
            result = run_cli(*shlex.split(command)[1:])
        run_cli(*arguments, *shlex.split(flag))

    assert result["files"] == [f"{name}.r160_in1k.safetensors" for name in published]
    offline = tailwise.train(DATA, backbone=PAIR, weights=tmp_path / "weights", **OPTIONS)
    assert np.array_equal(offline.probabilities(DATA[0]), online.probabilities(DATA[0]))
    saved = safetensors.torch.load_file(tmp_path / "model" / "model.safetensors")
    expected = published["test_resnet"]["bn1.bias"]
    assert torch.equal(saved["network.backbone.members.1.model.bn1.bias"], expected)


def test_the_default_preset_names_its_own_models_in_the_advice(tmp_path):
    with pytest.raises(ConfigError, match=r"download --backbone vit_small\S+\+vit_small\S+ --out"):
        tailwise.train(DATA)
    with pytest.raises(ConfigError, match=r"lacks vit_small\S+ and vit_small\S+ Run `tailwise dow"):
        tailwise.train(DATA, weights=tmp_path)
    with pytest.raises(ConfigError, match="is a file, which fits one model"):
        tailwise.train(DATA, weights=save_checkpoint(tmp_path, {}))


@pytest.mark.parametrize(("preset", "count"), [("fast", 2), ("standard", 4), ("best", 4)])
def test_download_covers_every_tier_of_a_preset(preset, count, tmp_path, monkeypatch):
    monkeypatch.setattr("tailwise.workflows.download._serialize_published_weights", str.encode)
    files = tailwise.download(tmp_path / "weights", preset=preset)
    expected = [
        "vit_small_patch16_224.augreg_in21k",
        "vit_small_patch14_dinov2.lvd142m",
        "vit_base_patch16_224.augreg_in21k",
        "vit_base_patch14_dinov2.lvd142m",
    ]
    assert {file.stem for file in files} == set(expected[:count])


def test_download_replaces_no_other_file_without_overwrite(published, tmp_path, run_cli):
    (path,) = tailwise.download(tmp_path / "weights", backbone="test_vit")
    content, arguments = path.read_bytes(), ["download", "--backbone", PAIR, "--out", path.parent]
    run_cli(*arguments)
    path.write_bytes(b"edited")
    assert "--overwrite" in run_cli(*arguments, fails=True)["error"]
    assert path.read_bytes() == b"edited"
    run_cli(*arguments, "--overwrite")
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Run this command on a machine with a connection"),
        ({"preset": "quick"}, "--preset must be"),
        ({"backbone": "resnet32"}, "needs no download"),
        ({"backbone": "test_vitt"}, "Did you mean 'test_vit"),
    ],
)
def test_a_download_that_cannot_work_writes_nothing(options, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        tailwise.download(tmp_path / "weights", **options)
    assert not (tmp_path / "weights").exists()


def test_the_digest_of_a_directory_covers_only_the_files_in_use(published, tmp_path):
    _, second_file = tailwise.download(tmp_path / "weights", backbone=PAIR)
    spec = NetworkSpec(backbone=PAIR, image_size=32, weights=str(tmp_path / "weights"))
    digest = compute_weights_digest(spec)
    (tmp_path / "weights" / "notes.txt").touch()
    assert compute_weights_digest(spec) == digest
    second_file.write_bytes(b"other")
    assert compute_weights_digest(spec) != digest


class LayoutEncoder(nn.Module):
    """Returns its input in another layout, as timm's encoders without a head do."""

    def __init__(self, output_fmt):
        super().__init__()
        self.output_fmt = output_fmt

    def forward(self, images):
        return {
            "NCHW": images,
            "NHWC": images.permute(0, 2, 3, 1),
            "NLC": images.flatten(2).transpose(1, 2),
            "pyramid": [images, images],
        }[self.output_fmt]


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "NLC"])
def test_feature_maps_and_tokens_are_average_pooled(layout, monkeypatch):
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: LayoutEncoder(layout))
    spec = NetworkSpec(backbone="mobilenetv5_300m_enc", image_size=8)
    network = create_network(spec, 2, load_pretrained=False)
    # The channels hold 0..63, 64..127 and 128..191.
    features = network.backbone(torch.arange(192.0).view(1, 3, 8, 8))
    assert (features.tolist(), network.feature_count) == ([[31.5, 95.5, 159.5]], 3)


def test_a_backbone_that_returns_several_maps_is_refused(monkeypatch):
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: LayoutEncoder("pyramid"))
    with pytest.raises(ConfigError, match="returns neither features nor one feature map"):
        tailwise.train(DATA, backbone="mobilenetv5_300m_enc", from_scratch=True, **OPTIONS)


def test_restoring_copies_the_arrays_and_draws_no_random_numbers():
    spec = NetworkSpec(backbone="fast", image_size=16, widths=(24,))
    arrays = get_network_arrays(create_network(spec, 3, load_pretrained=False))
    arrays["head.bias"][:] = [1, 2, 3]
    generator_state = torch.get_rng_state()
    network = restore_network(spec, 3, arrays)
    arrays["head.bias"][:] = 0
    assert network.head.bias.tolist() == [1, 2, 3]
    assert torch.equal(torch.get_rng_state(), generator_state)
    with pytest.raises(ValueError, match=r"2 tensors, such as head\.bias, do not fit"):
        restore_network(spec, 4, arrays)
