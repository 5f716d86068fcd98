"""`--min-recall`."""

import os

import numpy as np
import pytest
from helpers import make_noisy_image, train_tiny_model
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tailwise
from tailwise.evaluation.calibration import Calibration
from tailwise.evaluation.conformal import HeldOutScores
from tailwise.evaluation.operating_point import parse_recall_rules
from tailwise.evaluation.postprocessor import Postprocessor

CLASSES = ("good", "crack", "dent")


def create_postprocessor(min_recall, logits, labels, group_ids=None):
    group_ids = np.arange(len(labels)) if group_ids is None else group_ids
    uniform = np.full(3, 1 / 3)
    return Postprocessor(
        counts=np.bincount(labels, minlength=3).clip(min=1),
        calibration=Calibration(),
        default_prior=uniform,
        prior=uniform,
        recall_rules=parse_recall_rules(min_recall, CLASSES),
        held_out=HeldOutScores(np.zeros(len(labels)), labels).with_logits(logits, group_ids),
    )


def draw_logits(generator, counts, separation=1.5):
    labels = np.repeat(np.arange(3), counts)
    return separation * np.eye(3)[labels] + generator.normal(size=(len(labels), 3)), labels


def build_margins(crack_margins, good_margins):
    """Logits in which crack leads good by these margins, and dent never matters."""
    margins = np.r_[crack_margins, good_margins]
    logits = np.column_stack([np.zeros(len(margins)), margins, np.full(len(margins), -50)])
    return logits, np.repeat([1, 0], [len(crack_margins), len(good_margins)])


def test_the_threshold_and_its_cost():
    # Nine cracks make ten gaps, so 80% is at the second lowest margin, -3, and 75% at -2.5.
    logits, labels = build_margins(np.arange(-4, 5), [-9, -8, -7, -2])
    postprocessor = create_postprocessor("crack=0.75", logits, labels)
    assert postprocessor.decision_offsets.tolist() == pytest.approx([0, 2.5, 0])
    (point,) = postprocessor.describe_operating_points()
    assert point["held_out"]["recall"] == pytest.approx(7 / 9)
    assert point["held_out"]["false_alarm_rate"] == 1 / 4
    # Clopper-Pearson: one or more of 4 has probability 0.025 at the lower bound.
    assert point["held_out"]["false_alarm_rate_interval"][0] == pytest.approx(1 - 0.975**0.25)
    assert point["held_out_without"]["false_alarm_rate"] == 0


@pytest.mark.parametrize(("good_margins", "expected_offset"), [([-5], 0), ([2], -2), ([8], -5)])
def test_recall_is_given_up_only_to_avoid_false_alarms(good_margins, expected_offset):
    postprocessor = create_postprocessor(
        "crack=0.5", *build_margins(np.arange(1, 10), good_margins)
    )
    assert postprocessor.decision_offsets[1] == pytest.approx(expected_offset, abs=0.01)


@pytest.mark.parametrize(("names", "rate"), [("crack", 0.9), ("crack", 0.6), ("crack,dent", 0.95)])
def test_recall_on_new_images_matches_the_request_over_draws(names, rate):
    generator, recalls = np.random.default_rng(0), []
    for _ in range(200):
        postprocessor = create_postprocessor({names: rate}, *draw_logits(generator, [60, 12, 12]))
        (rule,) = postprocessor.recall_rules
        logits, labels = draw_logits(generator, [0, 100, 100])
        predicted = postprocessor.compute_decision_scores(logits).argmax(axis=1)
        recalls.append(rule.contains(predicted[rule.contains(labels)]).mean())
    assert np.mean(recalls) == pytest.approx(rate, abs=0.02)


@given(st.integers(0, 1000), st.floats(0.5, 0.85), st.floats(0.5, 0.85))
def test_two_rules_hold_together(seed, crack_rate, dent_rate):
    logits, labels = draw_logits(np.random.default_rng(seed), [200, 200, 200], separation=2)
    postprocessor = create_postprocessor({"crack": crack_rate, "dent": dent_rate}, logits, labels)
    for point in postprocessor.describe_operating_points():
        assert point["held_out"]["recall"] >= point["requested"] - 0.011


def test_rules_that_exclude_each_other_are_refused():
    logits, labels = draw_logits(np.random.default_rng(0), [50, 50, 50], separation=0)
    postprocessor = create_postprocessor(["crack=0.9", "dent=0.9"], logits, labels)
    with pytest.raises(tailwise.ConfigError, match="cannot hold together"):
        postprocessor.describe_operating_points()


def test_copies_do_not_support_a_higher_rate():
    logits, labels = draw_logits(np.random.default_rng(0), [20, 20, 0])
    create_postprocessor("crack=0.95", logits, labels)
    with pytest.raises(tailwise.ConfigError, match=r"needs 19 .* 20 count as 4\. .* at most 0\.8,"):
        create_postprocessor("crack=0.95", logits, labels, np.arange(40) // 5)
    with pytest.raises(tailwise.ConfigError, match="no image of 'dent' was held out"):
        create_postprocessor("crack,dent=0.5", logits, labels)


def test_class_names_may_hold_separators():
    (rule,) = parse_recall_rules("a,b=c=0.9", ["a", "a,b=c"])
    assert (rule.class_indices, rule.rate) == ((1,), 0.9)
    assert parse_recall_rules({(0, 2): 0.9}, ["0", "1", "2"])[0].class_indices == (0, 2)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("gren=0.5", "Did you mean 'green'?"),
        ("crack=0.5", "They are: blue, green, red."),
        ("red", "must be CLASS[,CLASS...]=RATE"),
        ("red=95", "between 0 and 1, like 0.95, not 95"),
        ("red=nan", "between 0 and 1"),
        ("red,red=0.5", "twice"),
        ("red,green,blue=0.5", "only the classes to detect"),
        ("blue=0.99", "needs 99 independent held-out images"),
    ],
)
@pytest.mark.parametrize("command", ["predict", "evaluate", "export"])
def test_a_bad_request_is_refused(
    run_cli, model_directory, photos, tmp_path, command, value, message
):
    arguments = ["--out", tmp_path / "model.onnx"] if command == "export" else [photos]
    result = run_cli(command, model_directory, *arguments, "--min-recall", value, fails=True)
    assert message in result["error"]
    assert not list(tmp_path.iterdir())


def test_the_commands_and_the_file_give_the_same_labels(run_cli, tmp_path):
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = pytest.importorskip("onnxruntime")
    generator, data_directory = np.random.default_rng(0), tmp_path / "data"
    # The classes overlap in brightness, so that a high recall costs false alarms.
    for split, count in (("train", 120), ("test", 60)):
        for name, mean in (("crack", 110), ("good", 140)):
            (data_directory / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = make_noisy_image([generator.normal(mean, 20)] * 3, generator, (16, 16))
                Image.fromarray(pixels).save(data_directory / split / name / f"{index}.png")
    model_path, file_path = tmp_path / "model", tmp_path / "model.onnx"
    model = train_tiny_model(data_directory, epochs=4, out=model_path)
    flags = ("--min-recall", "crack=0.95", "--unknown-rate", 0.3)
    paths = sorted(data_directory.glob("test/*/*.png"))
    result = run_cli("predict", model_path, *paths, *flags, "--top", 2, "--coverage", 0.9)
    rows = result["predictions"]
    is_alarm = np.array([row["label"] == "crack" for row in rows])
    probabilities = model.probabilities(paths)
    assert is_alarm.sum() > (probabilities.argmax(axis=1) == 0).sum()
    assert [row["probability"] for row in rows] == pytest.approx(
        np.where(is_alarm, *probabilities.T), abs=1e-5
    )
    assert all(
        row["label"] == row["top"][0]["label"] and row["label"] in row["set"] for row in rows
    )

    scores = run_cli("evaluate", model_path, data_directory, *flags, "--no-report")
    (point,) = scores["operating_points"]
    assert point["recall"] == scores["per_class"]["crack"]["recall"] == is_alarm[:60].mean() > 0.8
    assert point["false_alarm_rate"] == is_alarm[60:].mean()

    exported = run_cli("export", model_path, "--out", file_path, *flags)
    assert exported["operating_points"] == result["operating_points"]
    file_rows = run_cli("predict", file_path, *paths)["predictions"]
    pixels = np.stack([Image.open(path) for path in paths]).transpose(0, 3, 1, 2) / np.float32(255)
    session = onnxruntime.InferenceSession(file_path)
    labels, novelty, unknown = session.run(["label", "novelty", "unknown"], {"pixels": pixels})
    assert 0 < unknown.sum() < len(paths)
    for predictions in (rows, file_rows):
        assert [row["label"] for row in predictions] == [model.classes[c] for c in labels]
        assert [row["unknown"] for row in predictions] == unknown.tolist()
        assert [row["novelty"] for row in predictions] == pytest.approx(novelty, abs=0.01)
    without_rules = tailwise.load(file_path).predict(paths, min_recall={})
    assert [row.label for row in without_rules] == [row.label for row in model.predict(paths)]
