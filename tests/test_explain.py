"""`tailwise explain`."""

from dataclasses import replace
from unittest.mock import Mock, patch

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from helpers import make_noisy_image, train_tiny_model
from PIL import Image

import tailwise
from tailwise import ConfigError, DataError, ModelError
from tailwise.config import NetworkSpec
from tailwise.inference.predictor import Predictor
from tailwise.models.factory import create_network
from tailwise.training.device import create_device_context
from tailwise.training.heat_maps import compute_heat_map

MARKUP = "<img src=x onerror=document.title='ran'>"
WIDTH, HEIGHT = 96, 64
TOLERANCE = 0.125 + 1 / 32  # half of the defect, and one pixel of the smallest input
# No two are mirror images or transposes of each other.
POSITIONS = [(0.125, 0.625), (0.875, 0.125), (0.625, 0.875)]


def make_tile(generator, position=None):
    """A grey tile, with a red defect of a quarter of each side centred at ``position``."""
    pixels = make_noisy_image((128, 128, 128), generator, (WIDTH, HEIGHT))
    if position is not None:
        left, top = np.rint((np.array(position) - 0.125) * (WIDTH, HEIGHT)).astype(int)
        pixels[top : top + HEIGHT // 4, left : left + WIDTH // 4] = 255, 0, 0
    return pixels


@pytest.fixture(scope="module")
def tiles():
    generator = np.random.default_rng(0)
    positions = [*[None] * 24, *generator.uniform(0.125, 0.875, (16, 2))]
    return np.stack([make_tile(generator, p) for p in positions]), ["good"] * 24 + [MARKUP] * 16


@pytest.fixture(scope="module")
def tile_model(tiles):
    return train_tiny_model(tiles, epochs=10, settings={"image_size": 32})


def check_defects_are_found(model, **options):
    generator = np.random.default_rng(1)
    explanations = tailwise.explain(model, [make_tile(generator, p) for p in POSITIONS], **options)
    for explanation, position in zip(explanations, POSITIONS, strict=True):
        assert explanation.explained_class == MARKUP
        assert explanation.heat_map.shape == (HEIGHT, WIDTH)
        assert explanation.peak == pytest.approx(position, abs=TOLERANCE)
        assert MARKUP in [neighbor.label for neighbor in explanation.neighbors]


def test_a_cnn_from_scratch_finds_the_defect(tile_model):
    check_defects_are_found(tile_model)


@pytest.mark.parametrize(
    ("backbone", "settings"),
    [("test_vit", {}), ("test_vit", {"depth": 2, "max_pool": True}), ("test_vit+test_resnet", {})],
)
def test_a_frozen_backbone_finds_the_defect(tiles, backbone, settings, tmp_path):
    for name in backbone.split("+"):
        weights = timm.create_model(name).state_dict()
        safetensors.torch.save_file(weights, tmp_path / f"{name}.r160_in1k.safetensors")
    options = {"backbone": backbone, "weights": tmp_path, "image_size": 64, "report": False}
    # With random weights, the model may miss a defect for which it has some evidence.
    model = tailwise.train(tiles, preset="fast", settings=settings, **options)
    check_defects_are_found(model, class_name=MARKUP)


def test_the_heat_map_of_a_crop_is_mapped_to_the_whole_image(tile_model):
    network = replace(tile_model.metadata.network, crop=1.0)
    model = tailwise.Classifier(replace(tile_model.metadata, network=network), tile_model.network)
    # The crop spans the columns 16 to 80.
    image = make_tile(np.random.default_rng(1), (0.3, 0.7))
    (explanation,) = tailwise.explain(model, image, class_name=MARKUP)
    assert explanation.peak == pytest.approx((0.3, 0.7), abs=TOLERANCE)
    assert not explanation.heat_map[:, np.r_[:16, 80:WIDTH]].any()
    assert explanation.neighbors == []


def test_the_heat_map_of_a_letterboxed_image_excludes_the_padding(tile_model):
    # A 96 x 32 image is scaled by (96 / 166) ** (1 / 3) = 0.83 to 27 x 9 pixels of the input.
    network = replace(tile_model.metadata.network, letterbox=166)
    model = tailwise.Classifier(replace(tile_model.metadata, network=network), tile_model.network)
    heat_map = np.zeros((32, 32), np.float32)
    heat_map[12, 3], heat_map[2, 16] = 0.5, 1  # in the image, which starts at (2, 11); outside it
    with patch("tailwise.workflows.explanation.compute_heat_map", return_value=heat_map):
        (explanation,) = tailwise.explain(model, np.zeros((32, 96, 3), np.uint8))
    assert explanation.peak == pytest.approx((1.5 / 27, 1.5 / 9), abs=0.02)


@pytest.mark.parametrize(
    "options",
    [
        {"backbone": "resnet32"},
        {"backbone": "fast", "widths": (24, 24), "members": 2},
        {"backbone": "test_mambaout"},  # channels last
        {"backbone": "pit_ti_224"},  # its stages return tuples
    ],
    ids=lambda options: options["backbone"],
)
def test_an_untrained_network_attributes_to_the_only_feature(options):
    network = create_network(NetworkSpec(image_size=128, **options), 2, load_pretrained=False)
    network.backbone.initialize_from_images(torch.randn(4, 3, 128, 128))
    pixels = np.full((128, 128, 3), 255 * np.array(network.backbone.mean), np.uint8)
    pixels[32:64, 64:96] = make_noisy_image((255, 0, 0), np.random.default_rng(0), (32, 32))
    context = create_device_context("cpu", "fp32")
    with torch.no_grad():  # the square is evidence for one of the classes
        heat_maps = [compute_heat_map(network, pixels, np.array([s, -s]), context) for s in (1, -1)]
    region_sums = min(heat_maps, key=np.mean).reshape(4, 32, 4, 32).sum(axis=(1, 3))
    assert divmod(region_sums.argmax(), 4) == (1, 2)
    assert all(parameter.grad is None for parameter in network.parameters())
    assert not any(module._forward_hooks for module in network.modules())


def test_the_command_writes_a_page(run_cli, run_in_browser, tile_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tile_model.save("model")
    Image.fromarray(make_tile(np.random.default_rng(1), POSITIONS[0])).save("tile.png")
    result = run_cli("explain", "model", "missing.png", "tile.png", "--class", "good", fails=True)
    failure, entry = result["explanations"]
    assert (failure["error"], failure["peak"]) == ("does not exist", None)
    assert (entry["path"], entry["label"], entry["explained_class"]) == ("tile.png", MARKUP, "good")
    assert set(entry["neighbors"][0]) == {"label", "path", "similarity"}
    probe = """return {
      title: document.title,
      headings: [...document.querySelectorAll("h2")].map(h => h.textContent.split(" (")[0]),
      loadedCount: [...document.images].filter(image => image.naturalWidth).length,
      overflow: document.documentElement.scrollWidth > innerWidth,
    };"""
    assert run_in_browser(result["page"], probe) == {
        "title": "tailwise explanations",
        "headings": ["No label", MARKUP],
        "loadedCount": 3 + 6,
        "overflow": False,
    }
    run_cli("explain", "model", tmp_path / "tile.png")
    assert tmp_path.name not in (tmp_path / result["page"]).read_text()
    (tmp_path / result["page"]).write_text("edited")
    assert "--overwrite" in run_cli("explain", "model", "tile.png", fails=True)["error"]


def test_bad_input_is_refused(tile_model, tiles):
    image = tiles[0][0]
    with pytest.raises(ConfigError, match="Did you mean 'good'"):
        tailwise.explain(tile_model, image, class_name="godo")
    with pytest.raises(ConfigError, match="HTML file"):
        tailwise.explain(tile_model, image, out="page.png")
    with pytest.raises(DataError, match="at most 500 images"):
        tailwise.explain(tile_model, [image] * 501)
    with pytest.raises(ModelError, match="ONNX file"):
        tailwise.explain(Mock(spec=Predictor), image)
