"""ONNX export, the documented consumer, and prediction from the exported file."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from helpers import train_tiny_model
from PIL import Image, ImageOps

import tailwise
from tailwise.data.decoding import decode, describe_preprocessing
from tailwise.data.pixel_format import FORMAT_1_PIXEL_FORMAT, PixelFormat
from tailwise.data.resize import ResizeConfig
from tailwise.exporters import onnx as onnx_exporter
from tailwise.inference import onnx_backend
from tailwise.inference.onnx_backend import load_onnx
from tailwise.inference.predictions import Prediction

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
onnxruntime = pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")

GUIDE_PATH = Path(__file__).parents[1] / "docs" / "onnx.md"
CONSUMER_SOURCE = re.search(r"```python\n(.*?)```", GUIDE_PATH.read_text(), re.DOTALL)[1]


def write_rotated_photo(path):
    noise = np.random.default_rng(0).integers(256, size=(9, 9, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(noise).resize((1201, 803)).save(path, exif=exif)


def run_consumer(directory):
    """Runs the documented code on model.onnx and photo.jpg, and returns its variables."""
    variables = {}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        exec(CONSUMER_SOURCE, variables)
    return variables


@pytest.fixture(scope="module")
def exported_path(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    model.export(path, prior="train")
    write_rotated_photo(path.with_name("photo.jpg"))
    return path


def test_the_documented_consumer_reproduces_predict(model, exported_path):
    consumer = run_consumer(exported_path.parent)
    expected = model.probabilities(exported_path.with_name("photo.jpg"), prior="train")[0]
    np.testing.assert_allclose(consumer["probabilities"], expected, atol=1e-4)
    assert consumer["classes"] == ["blue", "green", "red"]
    assert json.loads(consumer["metadata"]["prior"]) == [8 / 64, 16 / 64, 40 / 64]
    outputs = consumer["session"].run(None, {"pixels": np.stack([consumer["pixels"]] * 7)})
    assert [output.shape for output in outputs] == [(7, 3), (7, 3), (7, 24), *[(7,)] * 3]


def test_the_documented_consumers_handle_unknown_images(
    exported_path, photos, tmp_path, monkeypatch, capsys
):
    shutil.copy(exported_path, tmp_path)
    (tmp_path / "new-photos").mkdir()
    Image.new("RGB", (24, 20), "white").save(tmp_path / "new-photos" / "a.png")
    shutil.copy(photos / "train" / "red" / "0.png", tmp_path / "new-photos" / "b.png")
    for name, expected in (("a.png", "unknown"), ("b.png", "red")):
        shutil.copy(tmp_path / "new-photos" / name, tmp_path / "photo.jpg")
        run_consumer(tmp_path)
        assert capsys.readouterr().out.split()[0] == expected
    monkeypatch.chdir(tmp_path)
    guide = GUIDE_PATH.with_name("deploying.md").read_text()
    exec(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1], {})
    assert capsys.readouterr().out == "new-photos/a.png needs review\nnew-photos/b.png red\n"


@pytest.mark.parametrize("reference_side", [100, 5000])
def test_the_consumer_letterboxes_as_predict_does(exported_path, reference_side):
    consumer = run_consumer(exported_path.parent)
    resize_config, path = (
        ResizeConfig(16, letterbox=reference_side),
        exported_path.with_name("photo.jpg"),
    )
    consumer["steps"] = json.loads(json.dumps(describe_preprocessing(resize_config, LINEAR_FORMAT)))
    actual = np.rint(consumer["preprocess_image"](path).transpose(1, 2, 0) * 255)
    np.testing.assert_array_equal(actual, decode(path, resize_config, LINEAR_FORMAT))


def test_a_pillow_only_consumer_reproduces_predict(model, exported_path):
    photo_path = exported_path.with_name("photo.jpg")
    session = onnxruntime.InferenceSession(exported_path)
    steps = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    assert (steps["background"], steps["center_crop"]) == ("white", None)
    with Image.open(photo_path) as image:
        image.draft("RGB", (steps["jpeg_draft"],) * 2)
        resized = ImageOps.exif_transpose(image).resize(steps["size"], Image.Resampling.BICUBIC)
    pixels = np.asarray(resized, np.float32).transpose(2, 0, 1) / 255
    actual = session.run(None, {"pixels": pixels[None]})[0]
    np.testing.assert_allclose(actual, model.probabilities(photo_path, prior="train"), atol=1e-4)


def test_a_cropped_timm_pair_is_exported(run_cli, photos, tmp_path):
    model = tailwise.train(
        photos / "test", recipe="ldam", backbone="test_vit+test_resnet", from_scratch=True,
        epochs=1, settings={"crop": 0.875, "image_size": 32}, report=False, out=tmp_path / "model",
    )  # fmt: skip
    run_cli("export", tmp_path / "model", "--out", tmp_path / "model.onnx")
    write_rotated_photo(tmp_path / "photo.jpg")
    expected = model.probabilities(tmp_path / "photo.jpg")[0]
    np.testing.assert_allclose(run_consumer(tmp_path)["probabilities"], expected, atol=1e-4)


def test_the_consumer_labels_thermal_stacks_as_predict_does(run_cli, tmp_path):
    generator = np.random.default_rng(0)
    paths = []
    for name, offset in (("cold", 0), ("warm", 150)):
        (tmp_path / "data" / name).mkdir(parents=True)
        for index in range(12):
            stack = generator.integers(29_000, 29_100, (2, 20, 20), dtype=np.uint16)
            stack[1] += offset
            paths.append(tmp_path / "data" / name / f"{index}.tif")
            tifffile.imwrite(paths[-1], stack)
    model = train_tiny_model(tmp_path / "data", epochs=10, out=tmp_path / "model")
    run_cli("export", tmp_path / "model", "--out", tmp_path / "model.onnx")
    shutil.copy(paths[0], tmp_path / "photo.jpg")
    consumer = run_consumer(tmp_path)
    pixels = np.stack([consumer["preprocess_image"](path) for path in paths])
    actual = consumer["session"].run(None, {"pixels": pixels})[0]
    assert actual.argmax(axis=1).tolist() == [0] * 12 + [1] * 12
    np.testing.assert_allclose(actual, model.probabilities(paths), atol=1e-4)
    np.testing.assert_allclose(
        load_onnx(tmp_path / "model.onnx").probabilities(paths), actual, atol=1e-4
    )


def encode_tiff(*pages, **options):
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        for page in pages:
            writer.write(page, metadata=None, **options)
    return file.getvalue()


def encode_with_pillow(values, image_format, mode=None):
    file, image, exif = io.BytesIO(), Image.fromarray(values), Image.Exif()
    exif[0x0112] = 6
    (image.convert(mode) if mode else image).save(file, image_format, exif=exif)
    return file.getvalue()


def build_encoded_files():
    color = np.random.default_rng(0).integers(4096, size=(20, 30, 3), dtype=np.uint16)
    grey, eight_bit = color[..., 0].copy(), (color // 16).astype(np.uint8)
    opaque = np.where(grey > 1000, 4095, 0).astype(np.uint16)
    return {
        "grey png": encode_with_pillow(grey, "png"),
        "colour png": imagecodecs.png_encode(color),
        "alpha png": imagecodecs.png_encode(np.dstack([color, opaque])),
        "jpeg2000": imagecodecs.jpeg2k_encode(color, reversible=True),
        "pgm": encode_with_pillow(grey, "ppm"),
        "rotated tiff": encode_with_pillow(grey, "tiff"),
        "colour tiff": encode_tiff(color, compression="lzw"),
        "planar tiff": encode_tiff(np.moveaxis(color, 2, 0), photometric="rgb", planarconfig=2),
        "inverted tiff": encode_tiff(65535 - grey, photometric="miniswhite"),
        "signed tiff": encode_tiff(grey.astype(np.int16) - 100),
        "float tiff": encode_tiff(np.where(grey > 99, grey, np.nan).astype(np.float32)),
        "unit float tiff": encode_tiff((grey / 4095).astype(np.float32)),
        "two pages": encode_tiff(grey, grey[::-1]),
        "pages and thumbnail": encode_tiff(eight_bit[:4, :4], *np.moveaxis(eight_bit, 2, 0)),
        "8-bit png": encode_with_pillow(eight_bit, "png", "P"),
        "8-bit tiff": encode_with_pillow(eight_bit, "tiff"),
        "cmyk tiff": encode_with_pillow(eight_bit, "tiff", "CMYK"),
    }


ENCODED_FILES = build_encoded_files()
LINEAR_FORMAT = PixelFormat(intensity_range=(0, 4095), accepts_unit_floats=True)
CONSUMER_CASES = [
    *((name, LINEAR_FORMAT) for name in ENCODED_FILES),
    ("colour png", replace(LINEAR_FORMAT, intensity_knots=(500, 600))),
    *((name, FORMAT_1_PIXEL_FORMAT) for name in ("grey png", "colour png", "rotated tiff")),
    *((name, FORMAT_1_PIXEL_FORMAT) for name in ("two pages", "unit float tiff")),
]


@pytest.mark.parametrize(("name", "pixel_format"), CONSUMER_CASES)
def test_the_consumer_decodes_as_predict_does(exported_path, tmp_path, name, pixel_format):
    consumer, resize_config = run_consumer(exported_path.parent), ResizeConfig(16, crop=0.875)
    consumer["steps"] = json.loads(json.dumps(describe_preprocessing(resize_config, pixel_format)))
    path = tmp_path / "image"
    path.write_bytes(ENCODED_FILES[name])
    actual = np.rint(consumer["preprocess_image"](path).transpose(1, 2, 0) * 255)
    np.testing.assert_array_equal(actual, decode(path, resize_config, pixel_format))


@pytest.mark.parametrize("prior", [None, "uniform", "auto", {"red": 1, "green": 0, "blue": 3}])
def test_the_file_predicts_as_the_model_directory_does(model, exported_path, prior):
    # Blends of two class colours, on which the sets and the prior make a difference.
    weights = np.linspace(0, 1, 40)[:, None, None, None]
    colors = weights * np.array([200, 60, 60]) + (1 - weights) * np.array([60, 60, 200])
    images = np.broadcast_to(colors, (40, 16, 16, 3)).astype(np.uint8)
    options = {"coverage": 0.9, "logits": True, "features": True}
    actual = load_onnx(exported_path).predict(images, prior=prior, **options)
    expected = model.predict(images, prior=prior or "train", **options)
    assert [(row.label, row.set) for row in actual] == [(row.label, row.set) for row in expected]
    assert actual.prior == pytest.approx(expected.prior, abs=1e-4)
    for name in ("logits", "features"):
        np.testing.assert_allclose(
            [getattr(row, name) for row in actual],
            [getattr(row, name) for row in expected],
            atol=1e-3,
        )


def test_the_predict_command_imports_no_torch(exported_path, photos):
    command = [sys.executable, "-X", "importtime", "-m", "tailwise", "predict", exported_path]
    result = subprocess.run(
        [*command, photos / "test" / "blue", "--json"], capture_output=True, text=True, check=True
    )
    assert [row["label"] for row in json.loads(result.stdout)["predictions"]] == ["blue"] * 6
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "onnxruntime" in modules
    assert not {"torch", "scipy.special", "sklearn"} & modules


def test_the_evaluate_command_takes_the_file(run_cli, exported_path, photos, tmp_path):
    result = run_cli("evaluate", exported_path, photos, "--out", tmp_path)
    assert result["balanced_accuracy"] == 1
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize(("flag", "value"), [("--device", "cuda"), ("--precision", "bf16")])
def test_the_file_runs_on_the_cpu_in_float32_only(run_cli, exported_path, photos, flag, value):
    result = run_cli("predict", exported_path, photos / "test", flag, value, fails=True)
    assert f"{flag} must be auto or" in result["error"]


def test_the_file_holds_no_local_path(model, exported_path, photos):
    content = exported_path.read_bytes()
    for text in ("site-packages", str(photos.parent), str(Path(tailwise.__file__).parent)):
        assert text.encode() not in content


def test_an_export_that_disagrees_is_not_written(model, tmp_path, monkeypatch):
    uniform_rows = [Prediction("", logits=np.zeros(3))] * 6
    monkeypatch.setattr(tailwise.Classifier, "predict", lambda *_, **__: uniform_rows)
    (tmp_path / "model.onnx").write_text("earlier export")
    with pytest.raises(tailwise.ModelError, match="differs from predict"):
        model.export(tmp_path / "model.onnx", overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier export"]


def test_a_model_above_two_gibibytes_is_refused(run_cli, model_directory, tmp_path, monkeypatch):
    model = tailwise.load(model_directory)
    model.network.register_buffer("padding", torch.zeros(1).expand(3 * 2**28))
    with pytest.raises(tailwise.ModelError, match=r"3\.00 GiB.*under 2 GiB.*--backbone"):
        model.export(tmp_path / "model.onnx")
    monkeypatch.setattr(onnx_exporter, "MAX_FILE_BYTES", 1000)
    result = run_cli("export", model_directory, "--out", tmp_path / "model.onnx", fails=True)
    assert "smaller --backbone" in result["error"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tailwise.model": None}, "no tailwise model in its metadata"),
        ({"tailwise.model": "{"}, "damaged metadata"),
        ({"tailwise.model": '{"format_version": 99}'}, "Upgrade"),
        ({"tailwise.held_out": "AAAA"}, "damaged metadata"),
        ({"tailwise.novelty": "AAAA"}, "damaged metadata"),
    ],
)
def test_foreign_or_damaged_metadata_is_refused(exported_path, tmp_path, changes, message):
    proto = onnx.load(exported_path)
    properties = {entry.key: entry.value for entry in proto.metadata_props} | changes
    onnx.helper.set_model_props(proto, {key: value for key, value in properties.items() if value})
    onnx.save(proto, tmp_path / "edited.onnx")
    with pytest.raises(tailwise.ModelError, match=rf"edited\.onnx.*{message}"):
        tailwise.load(tmp_path / "edited.onnx")


@pytest.mark.parametrize("content", [b"", b"not a model"])
def test_a_file_that_is_not_onnx_is_refused(run_cli, photos, tmp_path, content):
    (tmp_path / "model.onnx").write_bytes(content)
    result = run_cli("predict", tmp_path / "model.onnx", photos / "test", fails=True)
    assert "not a valid ONNX file" in result["error"]


def test_a_missing_extra_is_named(model, exported_path, tmp_path, monkeypatch):
    for module in (onnx_backend, onnx_exporter):
        monkeypatch.setattr(module, "find_spec", lambda name: None)
    with pytest.raises(tailwise.ConfigError, match="extra `onnx`"):
        tailwise.load(exported_path)
    with pytest.raises(tailwise.ConfigError, match="extra `export`"):
        model.export(tmp_path / "model.onnx")
