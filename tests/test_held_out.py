"""`held_out.csv`, `candidates`, data frames and notebook displays."""

import io
import json
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from cleanlab.filter import find_label_issues
from helpers import make_arrays, train_tiny_model, write_classes

import tailwise

MARKUP = "<script>alert(1)</script>"


def test_cleanlab_finds_a_wrong_label_in_the_file(pretrained_options, tmp_path):
    # The model's class order is not the lexicographic one.
    data = write_classes(tmp_path / "data", {"grade 2": 40, "grade 10": 20, "grade 11": 10})
    (data / "grade 2" / "0.png").rename(data / "grade 10" / "wrong.png")
    options = {"preset": "fast", "report": False, "out": tmp_path / "model"}
    model = tailwise.train(data, **pretrained_options, **options)

    table = pd.read_csv(tmp_path / "model" / "held_out.csv")
    probabilities = table.filter(regex="^probability_").to_numpy()
    issues = find_label_issues(
        table.label_index, probabilities, return_indices_ranked_by="self_confidence", n_jobs=1
    )

    assert table.path[issues[0]] == "grade 10/wrong.png"
    assert sorted(table.path) == sorted(str(p.relative_to(data)) for p in data.rglob("*.png"))
    assert all(table.columns[3:][table.label_index] == "probability_" + table.label)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    recalls = (table.label_index == probabilities.argmax(axis=1)).groupby(table.label).mean()
    assert recalls.mean() == pytest.approx(model.training["held_out_balanced_accuracy"])


def test_the_documented_example_runs(model_directory, monkeypatch, capsys):
    monkeypatch.chdir(model_directory.parent)
    page = (Path(__file__).parents[1] / "docs" / "report.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert "path" in capsys.readouterr().out


def test_names_stay_text_in_the_file():
    images, labels = make_arrays([12, 8])
    model = train_tiny_model((images, np.array(["=1+1", 'a,"b"'])[labels]))
    assert set(pd.read_csv(io.BytesIO(model.records["held_out.csv"])).label) == {"'=1+1", 'a,"b"'}


def test_a_model_without_held_out_predictions_removes_the_old_file(model_directory, tmp_path):
    directory = shutil.copytree(model_directory, tmp_path / "model")
    assert (directory / "held_out.csv").exists()
    train_tiny_model(make_arrays([4, 2]), recipe="ce", out=directory, overwrite=True)
    assert not (directory / "held_out.csv").exists()


def test_scoring_again_keeps_the_file_and_the_candidates(photos, tmp_path):
    data, directory = shutil.copytree(photos, tmp_path / "data"), tmp_path / "model"
    write_classes(data / "val", {"red": 8, "green": 8, "blue": 8}, seed=2)
    train = partial(train_tiny_model, data, out=directory, resume=True)
    summary = train().training
    content = (directory / "held_out.csv").read_bytes()
    candidate = {"name": "wide", "held_out_balanced_accuracy": 0.5, "seconds": 2, "selected": True}
    (directory / "metrics.json").write_text(json.dumps({**summary, "candidates": [candidate]}))
    (data / "test" / "red" / "0.png").unlink()

    summary = train(report=True).training

    assert (summary["metrics"]["images"], summary["candidates"]) == (17, [candidate])
    assert "<td>wide</td>" in (directory / "report.html").read_text()
    assert (directory / "held_out.csv").read_bytes() == content


def test_predictions_convert_to_data_frames(model, photos, tmp_path):
    paths = [tmp_path / "missing.png", photos / "test" / "blue" / "0.png"]
    predictions = model.predict(paths, top=2, logits=True, min_confidence=0.5)
    predictions.to_csv(tmp_path / "labels.csv")
    frame = predictions.to_pandas()
    assert list(frame) == list(pd.read_csv(tmp_path / "labels.csv"))
    assert frame.probability.dtype == float
    assert (frame.label[1], frame.error[0]) == ("blue", "does not exist")
    assert pl.DataFrame(predictions.to_columns())["label"].to_list() == [None, "blue"]
    assert list(model.predict([]).to_pandas())[:3] == ["path", "label", "probability"]


def test_notebook_displays_are_bounded_and_escaped():
    images, labels = make_arrays([30, 10])
    names = np.array(["a", MARKUP])[labels]
    model = train_tiny_model((images, names), epochs=10)
    evaluation = model.evaluate((make_arrays([30, 10], seed=1)[0], names), against=model)
    displays = [x._repr_html_() for x in (model, evaluation, model.predict(images[::-1]))]
    for display in displays:
        assert "<script>" not in display
        assert "&lt;script&gt;alert(1)" in display
    assert "40 training images" in displays[0]
    assert "difference +0.000" in displays[1]
    assert displays[2].count("<tr>") == 31
    assert "The first 30 of 40 rows" in displays[2]
    assert "not a score" in model.evaluate((images, names), split="train")._repr_html_()
