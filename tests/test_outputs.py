"""No command replaces a user's file, and a model directory reveals no path or group id."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import TINY, TINY_FLAGS, make_arrays, train_tiny_model, write_classes

import tailwise
from tailwise import ConfigError


@pytest.fixture
def model_copy(model_directory, tmp_path):
    return shutil.copytree(model_directory, tmp_path / "model")


@pytest.mark.parametrize(
    ("command", "name"), [("predict", "labels.csv"), ("evaluate", "page.html")]
)
def test_only_an_unedited_output_is_replaced(run_cli, model_copy, photos, tmp_path, command, name):
    path = tmp_path / name
    arguments = command, model_copy, photos, "--out", path
    path.write_text("path,label\nmine.png,red\n")
    assert "--overwrite" in run_cli(*arguments, fails=True)["error"]
    assert path.read_text() == "path,label\nmine.png,red\n"
    run_cli(*arguments, "--overwrite")
    first_output = path.read_bytes()
    run_cli(*arguments, "--prior", "train")
    assert path.read_bytes() != first_output
    path.write_bytes(edited := path.read_bytes().replace(b"red", b"blue"))
    run_cli(*arguments, fails=True)
    assert path.read_bytes() == edited


def test_the_python_api_replaces_no_file(model, photos, tmp_path):
    path = tmp_path / "mine"
    path.write_text("mine")
    for write in (
        model.predict(photos / "test").to_csv,
        model.export,
        lambda path: tailwise.write_report(model, model.evaluate(photos), path),
    ):
        with pytest.raises(ConfigError, match="overwrite=True"):
            write(path)
        assert path.read_text() == "mine"


def test_export_replaces_no_file(run_cli, model_copy, tmp_path):
    (tmp_path / "model.onnx").write_text("mine")
    run_cli("export", model_copy, "--out", tmp_path / "model.onnx", fails=True)
    assert (tmp_path / "model.onnx").read_text() == "mine"


def test_an_evaluation_does_not_replace_the_training_report(run_cli, model_copy, photos):
    training_report = (model_copy / "report.html").read_bytes()
    run_cli("evaluate", model_copy, photos, "--out", model_copy, fails=True)
    assert (model_copy / "report.html").read_bytes() == training_report


def test_an_edited_table_stops_a_comparison_before_it_trains(tmp_path, monkeypatch):
    data = {"train": make_arrays([8, 4]), "test": make_arrays([2, 2], seed=1)}
    options = {"backbone": "fast", "settings": TINY, "epochs": 1, "seeds": 1}
    tailwise.compare(data, ["ce"], out=tmp_path / "first", **options)
    # The directory keeps its own checksums, so it can move to another machine.
    directory = (tmp_path / "first").rename(tmp_path / "moved")
    monkeypatch.setenv("TAILWISE_CACHE", str(tmp_path / "other-cache"))
    tailwise.compare(data, ["ce"], out=directory, **options)
    (directory / "table.tex").write_text("edited")
    with pytest.raises(ConfigError, match=r"table\.tex"):
        tailwise.compare(data, ["ce", "la"], out=directory, **options)
    assert (directory / "table.tex").read_text() == "edited"
    assert not (directory / "runs" / "la-0").exists()
    tailwise.compare(data, ["ce"], out=directory, overwrite=True, **options)
    assert "tabular" in (directory / "table.tex").read_text()


def test_tune_does_not_replace_its_own_input(run_cli, photos, tmp_path):
    pytest.importorskip("optuna")
    flags = *TINY_FLAGS, "--epochs", 1, "--trials", 1, "--out", tmp_path
    recipe = run_cli("tune", photos, "--recipe", "la", *flags)["recipe"]
    content = Path(recipe).read_bytes()
    error = run_cli("tune", photos, "--recipe", recipe, *flags, fails=True)["error"]
    assert "also an input" in error
    assert Path(recipe).read_bytes() == content


def test_scoring_a_finished_run_again_keeps_edited_reports(run_cli, photos, tmp_path):
    data, directory = shutil.copytree(photos, tmp_path / "data"), tmp_path / "model"
    arguments = "train", data, *TINY_FLAGS, "--epochs", 1, "--out", directory, "--resume"
    run_cli(*arguments)
    evaluation_report = Path(run_cli("evaluate", directory, data)["report"])
    (data / "test" / "red" / "0.png").unlink()
    run_cli(*arguments)
    assert evaluation_report.exists()
    (directory / "report.html").write_text("edited")
    (data / "test" / "red" / "1.png").unlink()
    assert "--overwrite" in run_cli(*arguments, "--no-report", fails=True)["error"]
    assert (directory / "report.html").read_text() == "edited"


def test_overwriting_a_model_removes_its_evaluations(run_cli, model_copy, photos):
    report = Path(run_cli("evaluate", model_copy, photos)["report"])
    (model_copy / "evaluations" / "notes.txt").write_text("mine")
    train_tiny_model(photos, out=model_copy, overwrite=True)
    assert not report.parent.exists()
    assert (model_copy / "evaluations" / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("spelling", ["absolute", "relative"])
def test_a_model_directory_names_no_directory_or_patient(
    run_cli, pretrained_options, tmp_path, monkeypatch, spelling
):
    data = write_classes(tmp_path / "secret clinic" / "scans", {"a": 12, "b": 12})
    shutil.copy(data / "a" / "1.png", data / "b" / "11.png")
    (data / "a" / "2.png").write_text("broken")
    # The last patient of each class is in both splits.
    rows = [
        f"{data}/{name}/{index}.png,{name},{'train' if index < 9 else 'test'},"
        f"patient-{name}{min(index, 8) if index < 10 else index}"
        for name in "ab"
        for index in range(12)
    ]
    (data / "list.csv").write_text("\n".join(["path,label,split,group", *rows]))
    monkeypatch.chdir(tmp_path)
    manifest = data / "list.csv" if spelling == "absolute" else "secret clinic/scans/list.csv"
    model = tailwise.train(manifest, **pretrained_options, preset="fast", out="model")
    run_cli("evaluate", "model", manifest)
    files = [path for path in Path("model").rglob("*") if path.is_file()]
    assert sum(path.name == "report.html" for path in files) == 2
    for path in files:
        for secret in ("secret clinic", "patient-", str(tmp_path.parent)):
            assert secret.encode() not in path.read_bytes(), (path, secret)
    assert "a/2.png" in [problem["path"] for problem in model.training["problems"]]


def test_a_shared_copy_has_only_what_prediction_needs(model, photos, tmp_path):
    model.save(tmp_path, records=False)
    assert {path.name for path in tmp_path.iterdir()} == {"model.json", "model.safetensors"}
    assert ".png" not in json.dumps(json.loads((tmp_path / "model.json").read_text()))
    image = photos / "test" / "red" / "0.png"
    assert tailwise.load(tmp_path).predict(image, coverage=0.8) == model.predict(
        image, coverage=0.8
    )
