import numpy as np
import pytest
import torch
from helpers import make_arrays, train_tiny_model, write_classes
from PIL import Image

import tailwise
from tailwise.data.decoded_images import decode_dataset
from tailwise.data.readers.sources import read_data
from tailwise.workflows.continuation import Continuation


def test_a_new_class_is_learnt_and_the_old_ones_are_kept(model_directory, tmp_path, run_cli):
    counts = {"red": 40, "green": 16, "blue": 8, "amber": 10}  # amber sorts first
    write_classes(tmp_path / "data" / "train", counts)
    write_classes(tmp_path / "data" / "test", dict.fromkeys(counts, 6), seed=1)
    result = run_cli("train", tmp_path / "data", "--init", model_directory, "--out", tmp_path / "m")
    assert result["metrics"]["balanced_accuracy"] > 0.9  # 0.75 without the new class
    assert tailwise.load(tmp_path / "m").held_out is None  # the parent's lacks the new class


def test_the_head_rows_follow_the_class_names(model_directory, model):
    continuation = Continuation.load(model_directory, "cpu")
    pixels, labels = make_arrays([4, 4, 4])
    images = read_data((pixels, np.array(["amber", "red", "blue"])[labels])).splits["train"]
    decoded = decode_dataset(images, model.metadata.resize_config)[0]
    network = continuation.create_network(continuation.build_recipe(decoded), images)
    for name in ("red", "blue"):
        expected = model.network.head.weight[model.classes.index(name)]
        assert torch.equal(network.head.weight[images.classes.index(name)], expected)


def test_new_and_relabelled_images_make_up_half_of_the_samples(tmp_path):
    pixels, labels = make_arrays([30, 14])
    parent = train_tiny_model((pixels[2:], labels[2:]), out=tmp_path / "parent")
    labels[2:4] = 1
    images = read_data((pixels, labels)).splits["train"]
    decoded = decode_dataset(images, parent.metadata.resize_config)[0]
    counts = Continuation.load(tmp_path / "parent", "cpu").compute_repeat_counts(decoded)
    assert counts.tolist() == [10] * 4 + [1] * 40


def test_no_image_that_the_parent_saw_is_scored(tmp_path):
    pixels, labels = make_arrays([30, 14])
    parent = train_tiny_model((pixels, labels), out=tmp_path / "parent")
    new_pixels, new_labels = make_arrays([3, 3], seed=1)
    options = {"init": tmp_path / "parent", "report": False}
    model = tailwise.train((pixels[5:], labels[5:]), **options)
    assert model.training["metrics"] is None
    assert model.metadata.calibration == parent.metadata.calibration
    test = np.r_[pixels[:5], new_pixels], np.r_[labels[:5], new_labels]
    assert model.evaluate({"test": test}).seen_in_training == 5


def test_a_frozen_parent_gives_a_cross_validated_head(photos, pretrained_options, tmp_path):
    parent = tailwise.train(photos, preset="fast", out=tmp_path / "parent", **pretrained_options)
    model = tailwise.train(photos, init=tmp_path / "parent", report=False)
    assert torch.equal(model.network.head.weight, parent.network.head.weight)
    assert len(model.training_index.out_of_fold.indices) == 64


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "fast"}, "--init keeps the model's method, so omit --preset"),
        ({"settings": {"widths": [8]}}, "--set cannot change that"),
    ],
)
def test_options_that_change_the_network_are_refused(photos, model_directory, options, message):
    with pytest.raises(tailwise.ConfigError, match=message):
        tailwise.train(photos, init=model_directory, **options)


def test_the_groups_of_the_parent_are_never_scored(tmp_path):
    def write_patients(name, patients, seed):
        pixels, labels = make_arrays([4 * len(patients)] * 2, seed)
        for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
            path = tmp_path / name / str(label) / f"p{patients[index % len(patients)]}_{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)
        return tmp_path / name

    options = {"group_pattern": r"(p\d+)_", "report": False}
    train_tiny_model(write_patients("old", [0, 1, 2], 0), out=tmp_path / "parent", **options)
    new_data = write_patients("new", [5, 6], 1)
    tailwise.train(new_data, init=tmp_path / "parent", out=tmp_path / "child", **options)
    evaluation = tailwise.load(tmp_path / "child").evaluate(write_patients("later", [0, 9], 2))
    assert evaluation.seen_in_training == 8


def test_a_second_stage_is_kept(tmp_path):
    data = make_arrays([30, 14])
    train_tiny_model(data, recipe="crt", out=tmp_path / "parent")
    model = tailwise.train(data, init=tmp_path / "parent", report=False)
    assert [phase["train"] for phase in model.metadata.recipe["phases"]] == ["all", "head"]
