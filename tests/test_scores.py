"""A score is a forecast for new images, so nothing that training saw may raise it."""

import json
import shutil

import numpy as np
import pytest
from helpers import TINY, TINY_FLAGS, make_arrays, make_photo, train_tiny_model
from PIL import Image

import tailwise
from tailwise import DataError


def write_photos(directory, counts, seed):
    """Photos whose content is unrelated to their class, so only a leak can beat chance."""
    generator = np.random.default_rng(seed)
    for name, count in counts.items():
        (directory / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            make_photo(generator).save(directory / name / f"{index}.png")
    return directory


@pytest.fixture(scope="module")
def leaky_data(tmp_path_factory):
    """Ten new test images, two exact copies of training images, and two re-encoded ones."""
    directory = tmp_path_factory.mktemp("leaky")
    write_photos(directory / "train", {"a": 20, "b": 12}, seed=0)
    write_photos(directory / "test", {"a": 5, "b": 5}, seed=1)
    for name in "ab":
        shutil.copy(directory / "train" / name / "0.png", directory / "test" / name / "copy.png")
        original = Image.open(directory / "train" / name / "1.png")
        original.resize((80, 60)).save(directory / "test" / name / "copy.jpg", quality=70)
    return directory


def test_a_preset_leaves_out_duplicates_of_training_images(run_cli, leaky_data, tmp_path):
    flags = *TINY_FLAGS, "--preset", "fast", "--epochs", 2, "--no-report"
    result = run_cli("train", leaky_data, *flags, "--out", tmp_path)
    assert (result["metrics"]["images"], result["metrics"]["seen_in_training"]) == (10, 4)
    assert result["metrics_as_given"]["images"] == 14
    assert run_cli("evaluate", tmp_path, leaky_data, "--no-report") == result["metrics"]


def test_a_published_recipe_scores_the_test_split_as_given(leaky_data):
    model = train_tiny_model(leaky_data, recipe="ce")
    metrics = model.training["metrics"]
    assert (metrics["images"], metrics["duplicates_kept"]) == (14, 4)
    assert "metrics_as_given" not in model.training
    # A directory without splits is no benchmark's test split.
    assert model.evaluate(leaky_data / "test").seen_in_training == 4


@pytest.mark.parametrize(
    ("recipes", "image_count", "caption"),
    [("ce,la", 14, "as given, though 4"), ("ce,fast", 10, "leaves out the same 4")],
)
def test_all_rows_of_a_comparison_use_the_same_images(
    run_cli, leaky_data, tmp_path, recipes, image_count, caption
):
    flags = *TINY_FLAGS, "--epochs", 2, "--seeds", 1, "--out", tmp_path
    result = run_cli("compare", leaky_data, "--recipes", recipes, *flags)
    assert [run["metrics"]["images"] for run in result["runs"]] == [image_count] * 2
    assert caption in (tmp_path / "table.html").read_text()


def test_evaluating_the_training_directory_gives_the_held_out_score(
    run_cli, pretrained_options, tmp_path
):
    data = write_photos(tmp_path / "data", {"a": 20, "b": 10}, seed=0)
    model = tailwise.train(data, **pretrained_options, preset="fast", report=False)
    model.save(tmp_path / "model")
    result = run_cli("evaluate", tmp_path / "model", data, "--no-report")
    assert (result["out_of_fold"], result["seen_in_training"]) == (30, 0)
    assert result["balanced_accuracy"] == model.training["held_out_balanced_accuracy"] < 0.75
    training_fit = model.evaluate(data, split="train")
    assert training_fit.split == "train"
    assert training_fit.balanced_accuracy > 0.9


def test_training_images_without_an_out_of_fold_prediction_are_left_out():
    data = make_arrays([24, 8])
    # From scratch, a quarter of each class is held out.
    evaluation = train_tiny_model(data).evaluate(data)
    assert (evaluation.images, evaluation.out_of_fold, evaluation.seen_in_training) == (8, 8, 24)
    with pytest.raises(DataError, match=r"All 32 images .* --split train"):
        train_tiny_model(data, recipe="ce").evaluate(data)


def test_a_model_without_an_index_recognises_its_whole_training_set(tmp_path):
    data = make_arrays([8, 8])
    train_tiny_model(data).save(tmp_path, records=False)
    model = tailwise.load(tmp_path)
    with pytest.raises(DataError, match="--split train"):
        model.evaluate(data)
    assert model.evaluate(make_arrays([3, 3], seed=1)).seen_in_training is None


def test_a_test_split_of_training_images_is_not_the_headline():
    data = make_arrays([24, 8])
    training = train_tiny_model({"train": data, "test": data}).training
    assert (training["split"], training["metrics_as_given"]["images"]) == ("held-out", 32)


def test_validation_images_that_were_trained_on_do_not_calibrate():
    images, labels = make_arrays([24, 24])
    new_images, new_labels = make_arrays([6, 6], seed=1)
    val = np.concatenate([images[::3], new_images]), np.concatenate([labels[::3], new_labels])
    model = train_tiny_model((images, labels), val=val)
    assert len(model.held_out.scores) == model.training["metrics"]["images"] == 12


def test_test_images_of_a_training_patient_are_left_out(run_cli, tmp_path):
    write_photos(tmp_path, {"a": 12, "b": 12}, seed=0)
    # Patients have two images each. Patient 4 has one in each split, and patient 5 is new.
    rows = [
        f"{name}/{index}.png,{name},{'train' if index < 9 else 'test'},{name}-{index // 2}"
        for name in "ab"
        for index in range(12)
    ]
    manifest = tmp_path / "list.csv"
    manifest.write_text("\n".join(["path,label,split,patient_id", *rows]))
    flags = *TINY_FLAGS, "--epochs", 2, "--no-report", "--out", tmp_path / "model"
    result = run_cli("train", manifest, *flags)
    assert result["group_column"] == "patient_id"
    assert result["metrics"]["seen_in_training"] == 2
    assert result["metrics"]["per_class"]["a"]["support"] == 2
    assert result["metrics"]["per_class"]["a"]["groups"] == 1
    assert tailwise.load(tmp_path / "model").evaluate(manifest).seen_in_training == 2


def test_a_class_that_cannot_be_held_out_is_unmeasured_and_in_every_set():
    model = train_tiny_model(make_arrays([40, 40, 1]), epochs=6)
    assert model.training["metrics"]["unmeasured_causes"] == {"2": "not held out"}
    rows = model.predict(make_arrays([4, 4], seed=1)[0], coverage=0.8)
    assert all("2" in row.set for row in rows)


def test_finished_runs_are_scored_on_the_current_test_split(tmp_path):
    def compare(test, recipes):
        data = {"train": make_arrays([20, 10]), "test": test}
        options = {"backbone": "fast", "settings": TINY, "epochs": 12, "seeds": 1}
        return tailwise.compare(data, recipes, out=tmp_path / "compare", **options)["runs"]

    images, labels = make_arrays([5, 5], seed=1)
    (first,) = compare((images, labels), ["la"])
    (tmp_path / "same.toml").write_text('phases = [{ loss = { name = "la", tau = 1.0 } }]')
    old, new = compare((images, 1 - labels), ["la", tmp_path / "same.toml"])
    assert old["metrics"] == new["metrics"]
    assert old["metrics"]["accuracy"] == pytest.approx(1 - first["metrics"]["accuracy"])
    assert first["metrics"]["accuracy"] != 0.5


def test_resuming_a_finished_run_scores_a_changed_test_split(run_cli, photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    arguments = "train", data, *TINY_FLAGS, "--epochs", 2, "--out", tmp_path / "model", "--resume"
    before = run_cli(*arguments, "--no-report")
    shutil.rmtree(data / "test" / "red")
    after = run_cli(*arguments)
    assert (before["metrics"]["images"], after["metrics"]["images"]) == (18, 12)
    assert after["epoch_seconds"] == before["epoch_seconds"]
    assert after["held_out_balanced_accuracy"] == before["held_out_balanced_accuracy"]
    assert after["feature_deviation"].keys() == {"blue", "green"}
    assert json.loads((tmp_path / "model" / "metrics.json").read_text())["metrics"]["images"] == 12


def write_manifest(directory, seed, **columns):
    """A manifest of new photos of two alternating classes, with one row for each column entry."""
    row_count = len(next(iter(columns.values())))
    write_photos(directory, {"images": row_count}, seed)
    paths = [f"images/{index}.png" for index in range(row_count)]
    table = {"path": paths, "label": ["a", "b"] * (row_count // 2), **columns}
    lines = [",".join(map(str, row)) for row in [table, *zip(*table.values(), strict=True)]]
    (directory / "list.csv").write_text("\n".join(lines))
    return directory / "list.csv"


@pytest.fixture(scope="module")
def grouped_model(tmp_path_factory):
    """Trained on 24 patients at 6 sites, which are merged into 6 groups."""
    columns = {"patient_id": np.arange(48) // 2, "site": np.arange(48) // 8}
    return train_tiny_model(write_manifest(tmp_path_factory.mktemp("grouped"), 0, **columns))


@pytest.mark.parametrize(
    ("columns", "seen_count"),
    [
        ({"PatientID": [3, 3, 50, 50, 51, 51]}, 2),
        ({"patient": [3, 50, 3, 50, 3, 50]}, 3),  # too few patients for cross-validation
        ({"group": [3, 3, 50, 50, 51, 51]}, 2),
        ({"slide_id": [1, 1, 2, 2, 3, 3]}, 0),
    ],
)
def test_training_patients_are_recognised_in_another_file(
    grouped_model, tmp_path, columns, seen_count
):
    manifest = write_manifest(tmp_path, 1, **columns)
    assert grouped_model.evaluate(manifest).seen_in_training == seen_count
    assert grouped_model.evaluate(manifest, group_column="none").seen_in_training == 0


def test_evaluate_reuses_the_group_column_of_training(tmp_path):
    data = write_manifest(tmp_path / "old", 0, board=np.arange(24) // 2)
    train_tiny_model(data, group_column="board", out=tmp_path / "model")
    model = tailwise.load(tmp_path / "model")
    new_data = write_manifest(tmp_path / "new", 1, board=[0, 0, 90, 90])
    assert model.evaluate(new_data).seen_in_training == 2
    assert model.evaluate(write_manifest(tmp_path / "other", 2, note="wxyz")).images == 4


def test_a_model_that_crops_recognises_its_training_images(tmp_path):
    data = write_photos(tmp_path / "data", {"a": 16, "b": 8}, seed=0)
    model = train_tiny_model(data, settings={"crop": 0.875})
    assert model.evaluate(data).out_of_fold == 6
    model.save(tmp_path / "shared", records=False)
    with pytest.raises(DataError, match="--split train"):
        tailwise.load(tmp_path / "shared").evaluate(data)
