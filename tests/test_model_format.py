"""A model saved by any release opens whole, and predicts what it did."""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import make_arrays
from PIL import Image

import tailwise
from tailwise import ModelError
from tailwise.config import NetworkSpec
from tailwise.data.pixel_format import PixelFormat
from tailwise.storage.metadata import ModelMetadata
from tailwise.storage.schema import SCHEMA

FIXTURES = Path(__file__).parent / "fixtures"
SAVED_MODELS = sorted(path.parent for path in FIXTURES.glob("format-*/*/model.json"))


@pytest.mark.parametrize("directory", SAVED_MODELS, ids=lambda p: f"{p.parent.name}-{p.name}")
def test_a_released_format_predicts_the_same_also_after_saving(directory, tmp_path):
    """The version that wrote each model also wrote its entry in predictions.json."""
    predictions = json.loads((directory.parent / "predictions.json").read_text())[directory.name]
    model = tailwise.load(directory)
    model.save(tmp_path)
    saved_again = tailwise.load(tmp_path)
    assert saved_again.metadata == model.metadata
    for name, expected in predictions.items():
        (row,) = saved_again.predict(FIXTURES / name, logits=True)
        assert row.logits.tolist() == pytest.approx(expected["logits"], abs=1e-3)
        novelty = expected.get("novelty")
        assert row.novelty == (novelty and pytest.approx(novelty, rel=1e-3))
        for coverage, expected_set in expected["sets"].items():
            assert (
                saved_again.predict(FIXTURES / name, coverage=float(coverage))[0].set
                == expected_set
            )


def test_a_saved_index_recognises_training_images_and_patients():
    """The model was trained on photo.png, among others, and on patients 0 to 12."""
    new_images = map(Image.fromarray, make_arrays([3], seed=7)[0])
    columns = {
        "image": [Image.open(FIXTURES / "photo.png"), *new_images],
        "patient": [90, 5, 91, 92],
    }
    test_split = pd.DataFrame({**columns, "label": "red"})
    evaluation = tailwise.load(FIXTURES / "format-2" / "indexed").evaluate({"test": test_split})
    assert (evaluation.images, evaluation.seen_in_training) == (2, 2)


def test_a_saved_model_keeps_its_thresholds():
    """The version that wrote the model gave this threshold. Ten red images were held out."""
    model = tailwise.load(FIXTURES / "format-3" / "letterboxed-vit")
    postprocessor = model.create_postprocessor(min_recall={"red": 0.8})
    assert postprocessor.unknown_threshold == pytest.approx(4.394216)
    (point,) = postprocessor.describe_operating_points()
    assert point["held_out"]["recall_interval"] == pytest.approx([0.025 ** (1 / 10), 1])


@pytest.mark.parametrize(
    ("dataclass_type", "schema", "unsaved_fields"),
    [
        (ModelMetadata, SCHEMA, set()),
        (NetworkSpec, SCHEMA["network"].schema, {"weights"}),
        (PixelFormat, SCHEMA["pixel_format"].schema, set()),
    ],
)
def test_no_field_is_lost_by_saving(dataclass_type, schema, unsaved_fields):
    saved_fields = {field.attribute for field in schema.values()}
    assert {field.name for field in fields(dataclass_type)} - saved_fields == unsaved_fields


def test_a_loaded_model_is_independent_of_its_files(model_directory, photos, tmp_path):
    directory = shutil.copytree(model_directory, tmp_path / "copy")
    model = tailwise.load(directory)
    for path in directory.iterdir():
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    actual = model.evaluate(photos, coverage=0.8)
    assert (
        actual.to_dict() == tailwise.load(model_directory).evaluate(photos, coverage=0.8).to_dict()
    )
    assert actual.sets["mean_size"] < 3


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (
            "model.json",
            lambda b: b.replace(b'"format_version": 3', b'"format_version": 4'),
            "newer",
        ),
        ("model.json", lambda b: b[:50], "model.json is damaged"),
        ("model.json", lambda b: b"[]", "model.json is damaged"),
        ("model.json", lambda b: b.replace(b'"blue",', b""), "model.json is damaged"),
        ("model.json", lambda b: b.replace(b'"fast"', b'"resnet32"'), "does not describe"),
        ("model.safetensors", lambda b: b[:-1] + bytes([b[-1] ^ 1]), "safetensors is damaged"),
    ],
)
def test_a_damaged_model_is_named(model_directory, tmp_path, name, damage, message):
    directory = shutil.copytree(model_directory, tmp_path / "copy")
    (directory / name).write_bytes(damage((directory / name).read_bytes()))
    with pytest.raises(ModelError, match=message):
        tailwise.load(directory)


def test_saving_and_loading_keep_everything(model, photos, tmp_path):
    model.save(tmp_path)
    again = tailwise.load(tmp_path)
    assert again.records == model.records
    assert np.array_equal(
        again.probabilities(photos / "test"), model.probabilities(photos / "test")
    )
    with pytest.raises(ModelError, match="overwrite"):
        model.save(tmp_path)
