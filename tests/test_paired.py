"""`evaluate --against`, and the intervals of paired differences."""

import shutil

import numpy as np
import pytest
from helpers import make_arrays, train_tiny_model, write_classes
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import tailwise
from tailwise import ConfigError, DataError, TailwiseError
from tailwise.cli import app
from tailwise.evaluation.paired import compare_predictions, compute_difference_interval
from tailwise.report.differences import describe_comparison


def compare_cells(cells, classes="ab", group_size=1):
    """Each of ``cells`` is ``(label, is_correct, is_other_correct, image_count)``."""
    *columns, image_counts = map(np.array, zip(*cells, strict=True))
    columns = [np.repeat(column, image_counts * group_size) for column in columns]
    return compare_predictions(*columns, classes, np.arange(len(columns[0])) // group_size)


CELLS = [(0, True, True, 880), (0, True, False, 20), (0, False, True, 100)]
CELLS += [(2, True, False, 12), (2, False, False, 8)]


def test_differences_overall_and_per_class():
    comparison = compare_cells(CELLS, "abc")
    assert list(comparison.per_class) == ["a", "c"]
    assert (comparison.images, comparison.gained, comparison.lost) == (1020, 32, 100)
    assert comparison.accuracy.difference == pytest.approx(-68 / 1020)
    overall = comparison.balanced_accuracy
    assert (overall.model, overall.against) == pytest.approx(((0.9 + 0.6) / 2, 0.98 / 2))
    # Bonett and Price: with g = 21/1002 and l = 101/1002, g - l = -0.07984, and
    # 1.96 * sqrt((g + l - (g - l)²) / 1002) = 0.02103.
    assert comparison.per_class["a"].interval == pytest.approx((-0.10087, -0.05881), abs=1e-4)
    text = " ".join(describe_comparison(comparison))
    assert "This model is better." in text
    assert "clearly higher for c. Recall is clearly lower for a." in text


def test_copies_do_not_narrow_an_interval():
    single, copied = (compare_cells(CELLS, "abc", size) for size in (1, 7))
    assert copied.balanced_accuracy.interval == pytest.approx(single.balanced_accuracy.interval)
    assert copied.per_class["c"].interval == pytest.approx(single.per_class["c"].interval)


@pytest.mark.parametrize("is_other_correct", [True, False])
def test_two_images_prove_nothing(is_other_correct):
    comparison = compare_cells([(label, True, is_other_correct, 1) for label in (0, 1)])
    low, high = comparison.balanced_accuracy.interval
    assert low < 0 < high
    assert "do not show which" in describe_comparison(comparison)[0]


@given(st.lists(st.tuples(*(st.integers(0, n) for n in (3, 1, 1, 5))), min_size=1, max_size=30))
def test_swapping_the_models_negates_the_result(rows):
    labels, first, second, group_ids = np.transpose(rows)
    forward, backward = (
        compare_predictions(labels, *pair, "abcd", group_ids).balanced_accuracy
        for pair in ((first, second), (second, first))
    )
    low, high = forward.interval
    assert -1 <= low <= forward.difference + 1e-12 <= high + 2e-12 <= 1 + 2e-12
    assert backward.interval == pytest.approx((-high, -low))


@pytest.mark.parametrize(
    ("group_counts", "max_group_size", "spans_classes"),
    [
        ([100] * 10, 1, False),
        ([1] * 60, 1, False),
        ([80, 40, 20, 10, 6, 4], 8, False),
        ([20] * 10, 20, True),
        ([5] * 20, 20, True),
    ],
)
def test_intervals_cover_the_true_difference(group_counts, max_group_size, spans_classes):
    # Each group draws its rates of lost, unchanged and gained images; the means are 5, 75 and 20%.
    generator, trial_count, hit_counts = np.random.default_rng(0), 400, np.zeros(2)
    cell_labels = np.repeat(np.arange(len(group_counts)), group_counts)
    cell_groups = np.arange(len(cell_labels))
    if spans_classes:
        cell_groups %= group_counts[0]
    for _ in range(trial_count):
        sizes = generator.integers(1, max_group_size + 1, len(cell_labels))
        labels, group_ids = np.repeat(cell_labels, sizes), np.repeat(cell_groups, sizes)
        rates = generator.dirichlet([0.1, 1.5, 0.4], len(cell_labels))[group_ids]
        draws = generator.random(len(labels))
        changes = (draws > 1 - rates[:, 2]) * 1.0 - (draws < rates[:, 0])
        for column, ids in enumerate((group_ids, np.arange(len(labels)))):
            low, high = compute_difference_interval(labels, changes, ids)
            hit_counts[column] += low <= 0.15 <= high
    print("coverage by groups and by images:", hit_counts / trial_count)
    assert hit_counts[0] / trial_count >= 0.92


@pytest.fixture(scope="module")
def old_model_directory(photos, tmp_path_factory):
    """It lacks the class blue, and was trained on two red images of the test split."""
    directory = tmp_path_factory.mktemp("old")
    data = shutil.copytree(photos / "train", directory / "data", ignore=lambda *_: ["blue"])
    for index in range(2):
        shutil.copy(photos / "test" / "red" / f"{index}.png", data / "red" / f"test-{index}.png")
    train_tiny_model(data, epochs=10, out=directory / "model")
    return directory / "model"


def test_a_new_class_is_a_gain(run_cli, model_directory, old_model_directory, photos, tmp_path):
    arguments = "evaluate", model_directory, photos, "--against", old_model_directory
    result = run_cli(*arguments, "--out", tmp_path)
    against = result["against"]
    assert (result["images"], against["images"], against["seen_in_training"]) == (18, 16, 2)
    assert against["missing_classes"] == ["blue"]
    assert {name: (e["support"], e["difference"]) for name, e in against["per_class"].items()} == {
        "blue": (6, 1),
        "green": (6, 0),
        "red": (4, 0),
    }
    assert against["balanced_accuracy"]["difference"] == pytest.approx(1 / 3)
    output = CliRunner().invoke(app, [*map(str, arguments), "--no-report"]).stdout
    assert "from 66.7% to 100.0%: +33.3 points" in output


def test_a_shared_copy_is_reported_as_unchecked(model, photos, tmp_path):
    model.save(tmp_path, records=False)
    comparison = model.evaluate(photos, against=tailwise.load(tmp_path)).against
    assert (comparison.gained, comparison.lost, comparison.seen_in_training) == (0, 0, None)
    assert "no index" in describe_comparison(comparison)[-1]


def test_training_images_of_either_model_are_left_out(pretrained_options):
    images, labels = make_arrays([20, 20])
    order = np.random.default_rng(0).permutation(40)
    first, second = (
        tailwise.train(
            (images[rows], labels[rows]), preset="fast", report=False, **pretrained_options
        )
        for rows in (order[:15], order[10:28])
    )
    evaluation = first.evaluate((images, labels), against=second)
    assert evaluation.out_of_fold == 15
    assert (evaluation.against.images, evaluation.against.seen_in_training) == (12, 28)
    for rows in (order[:15], order[15:28]):
        with pytest.raises(DataError, match="new to both"):
            first.evaluate((images[rows], labels[rows]), against=second)


def test_the_groups_of_the_other_model_are_left_out(model, tmp_path):
    old_data = write_classes(tmp_path / "old", {"red": 4, "green": 4}, seed=5)
    new_data = write_classes(tmp_path / "new", {"red": 7, "green": 7}, seed=6)
    other = train_tiny_model(old_data, group_pattern=r"(\d+)\.png")
    assert model.evaluate(new_data, against=other).against.images == 6


def test_a_meaningless_comparison_is_refused(model, old_model_directory, photos):
    with pytest.raises(ConfigError, match="--split train"):
        model.evaluate(photos, against=model, split="train")
    with pytest.raises(ConfigError, match=r"tailwise\.load"):
        model.evaluate(photos, against=old_model_directory)
    with pytest.raises(TailwiseError, match=r"For the model of --against.*blue"):
        model.evaluate(photos, against=tailwise.load(old_model_directory), min_recall={"blue": 0.5})
    with pytest.raises(ConfigError, match="no class in common"):
        model.evaluate(photos, against=train_tiny_model(make_arrays([4, 4]), epochs=1))
