"""Each command, end to end on real files."""

import csv
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY_FLAGS, make_arrays, train_tiny_model, write_classes
from typer.testing import CliRunner

from tailwise.cli import app


def test_demo_shows_the_rare_classes_gaining(run_cli):
    result = run_cli("demo")
    assert result["tailwise"]["few"] > result["plain"]["few"] + 0.03


def test_inspect(run_cli, photos):
    result = run_cli("inspect", photos, "--imbalance", "step:10")
    assert result["classes"] == ["blue", "green", "red"]
    assert result["splits"]["train"] == {"blue": 4, "green": 4, "red": 40}
    assert result["problems"] == []


def test_train_reports_what_evaluate_gives(run_cli, photos, tmp_path):
    trained = run_cli(
        "train", photos, *TINY_FLAGS, "--preset", "fast", "--epochs", 8, "--out", tmp_path
    )
    assert (trained["split"], len(trained["epoch_seconds"])) == ("test", 8)
    assert trained["metrics"]["balanced_accuracy"] == 1
    assert {path.name for path in tmp_path.iterdir()} == {
        "model.safetensors", "model.json", "metrics.json", "history.csv", "report.html",
        "training_index.safetensors", "training_samples.safetensors", "held_out.csv",
    }  # fmt: skip
    scored = run_cli("evaluate", tmp_path, photos)
    assert Path(scored.pop("report")).is_file()
    assert scored == trained["metrics"]
    assert run_cli("evaluate", tmp_path, photos, "--split", "train", "--no-report")["images"] == 64


def test_a_printed_recipe_can_be_edited_and_trained(run_cli, photos, tmp_path):
    assert "vs-tla-adrw" in [recipe["name"] for recipe in run_cli("recipes")["recipes"]]
    printed = CliRunner().invoke(app, ["recipes", "ldam-drw"]).stdout
    (tmp_path / "mine.toml").write_text(printed.replace("epochs = 200", "epochs = 1"))
    result = run_cli(
        "train", photos, "--recipe", tmp_path / "mine.toml", "--out", tmp_path, "--no-report"
    )
    assert len(result["epoch_seconds"]) == 1


def test_predict(run_cli, model_directory, photos):
    result = run_cli(
        "predict", model_directory, photos / "test" / "blue", photos / "test" / "red" / "0.png",
        "--top", 2, "--coverage", 0.99, "--min-confidence", 1, "--prior", "train",
        "--logits", "--features",
    )  # fmt: skip
    assert [row["label"] for row in result["predictions"]] == ["blue"] * 6 + ["red"]
    assert result["prior"] == {"blue": 0.125, "green": 0.25, "red": 0.625}
    row = result["predictions"][0]
    assert (len(row["top"]), row["set"][0], row["review"], len(row["features"])) == (
        2,
        "blue",
        True,
        24,
    )
    assert row["probability"] == pytest.approx(
        1 / np.exp(np.array(row["logits"]) - max(row["logits"])).sum()
    )


def test_predict_labels_the_rest_when_a_file_is_broken(run_cli, model_directory, photos, tmp_path):
    shutil.copy(photos / "test" / "red" / "0.png", tmp_path / "b.png")
    (tmp_path / "a.jpg").write_text("broken")
    result = run_cli(
        "predict",
        model_directory,
        tmp_path,
        tmp_path / "gone.png",
        "--out",
        tmp_path / "o.csv",
        fails=True,
    )
    assert [row["label"] for row in result["predictions"]] == [None, "red", None]
    rows = list(csv.DictReader((tmp_path / "o.csv").read_text().splitlines()))
    assert [bool(row["error"]) for row in rows] == [True, False, True]


def test_names_in_a_csv_are_no_formulas(tmp_path):
    images, _ = make_arrays([2, 2])
    train_tiny_model((images, ["=1+1", "=1+1", "@x", "@x"])).predict(images, top=2).to_csv(
        tmp_path / "o.csv"
    )
    for row in csv.DictReader((tmp_path / "o.csv").read_text().splitlines()):
        assert {row["label"], row["label_2"]} == {"'=1+1", "'@x"}


def test_priors_and_sets_in_evaluate(run_cli, model_directory, photos, tmp_path):
    (tmp_path / "prior.csv").write_text("class,share\nred,1\ngreen,1\nblue,0\n")
    arguments = "evaluate", model_directory, photos, "--no-report"
    assert (
        run_cli(*arguments, "--prior", tmp_path / "prior.csv")["per_class"]["blue"]["recall"] == 0
    )
    result = run_cli(*arguments, "--coverage", 0.99, "--min-confidence", 0)
    # Too few images were held out to promise 99%, so every class is in every set.
    assert (result["sets"]["coverage"], result["sets"]["mean_size"]) == (1, 3)
    assert result["review"]["share"] == 0
    reds = run_cli("predict", model_directory, photos / "train" / "red", "--prior", "auto")
    assert reds["prior"]["red"] > 0.5


def test_auto_prior_on_more_images_than_fit_at_once(model, photos, monkeypatch):
    at_once = model.predict(photos / "train" / "red", prior="auto")
    monkeypatch.setattr("tailwise.inference.batches.MAX_DENSE_PROBABILITIES", 60)
    monkeypatch.setattr("tailwise.inference.batches.RESIDENT_BYTES", 4000)
    rows = model.predict(photos / "train" / "red", prior="auto")
    assert len(rows) == 40
    assert rows.prior == pytest.approx(at_once.prior, abs=1e-4)


def test_terminal_output_keeps_names_as_they_are(tmp_path):
    data = write_classes(tmp_path / "data", {"[bold]a": 6, ":cat:": 6})
    model = tmp_path / "model"
    for arguments in (
        ["inspect", data],
        ["train", data, *TINY_FLAGS, "--epochs", 2, "--out", model, "--no-report"],
        ["evaluate", model, data, "--no-report", "--coverage", 0.5, "--min-confidence", 0.5],
        ["predict", model, data, "--top", 2, "--coverage", 0.5],
    ):
        output = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout
        assert "[bold]a" in output
        assert ":cat:" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train nowhere", "nowhere does not exist"),
        ("train one", "only one class"),
        ("train DATA --recipe ldam-dwr", "Did you mean 'ldam-drw'"),
        ("train DATA --recipe ce --set speed=2", "--set speed"),
        ("train DATA --recipe ce --preset fast", "only one"),
        ("train DATA --recipe ce --backbone resnet81", "Did you mean 'resnet18'"),
        ("train DATA --recipe ce --device cuda:99", "--device"),
        ("train DATA --recipe ce --log-with diary", "--log-with diary"),
        ("train DATA --recipe ce --out model", "--overwrite"),
        (
            "train DATA --recipe ce --epochs 5 --set lr=1e30 --out model --overwrite",
            "NaN.*--set lr",
        ),
        ("evaluate one DATA", "not a model directory"),
        ("evaluate model DATA --split val", "no split 'val'"),
        ("predict model DATA --coverage 90", "--coverage"),
        ("predict model DATA --prior even", "--prior"),
        ("predict model DATA --out model/model.json", "CSV"),
        ("export model --out m.onnx --prior auto", "needs images"),
    ],
)
def test_user_errors_name_the_cause_and_lose_nothing(
    run_cli, photos, model_directory, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "one", {"a": 3})
    shutil.copytree(model_directory, "model")
    original_contents = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    result = run_cli(
        *(photos if word == "DATA" else word for word in arguments.split()), fails=True
    )
    assert re.search(message, result["error"])
    assert all(path.read_bytes() == content for path, content in original_contents.items())
