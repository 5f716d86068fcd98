"""Novelty, the unknown flag and its threshold."""

import csv
from pathlib import Path

import numpy as np
import pytest
from helpers import make_arrays, make_photo, train_tiny_model
from PIL import Image

import tailwise
from tailwise.evaluation.novelty import NoveltyDetector, compute_pixel_statistics
from tailwise.evaluation.novelty_fitting import KnownImages, fit_novelty_detector
from tailwise.evaluation.quantiles import WeightedSample

FIXTURES = Path(__file__).parent / "fixtures"


def make_unknown_images():
    generator = np.random.default_rng(0)
    blank_frames = [np.full((16, 16, 3), level, np.uint8) for level in (0, 128, 255)]
    flat_red = np.full((16, 16, 3), (200, 60, 60), np.uint8)
    return [*blank_frames, flat_red, np.asarray(make_photo(generator))]


@pytest.fixture(scope="module")
def frozen_model(pretrained_options):
    data = make_arrays([120, 60, 30])
    return tailwise.train(data, **pretrained_options, preset="fast", report=False)


@pytest.mark.parametrize("kind", ["frozen", "from scratch", "validation split", "published"])
def test_every_kind_of_model_flags_unknown_images_and_few_known_ones(kind, frozen_model):
    data = make_arrays([120, 60, 30])
    if kind == "frozen":
        model = frozen_model
    elif kind == "validation split":
        model = train_tiny_model({"train": data, "val": make_arrays([40, 30, 20], seed=2)})
    else:
        model = train_tiny_model(data, **({"recipe": "ce"} if kind == "published" else {}))
    assert all(row.unknown and row.review for row in model.predict(make_unknown_images()))
    known_rows = model.predict(make_arrays([240, 120, 60], seed=1)[0])
    assert np.mean([row.unknown for row in known_rows]) < 0.08
    assert all(row.review == row.unknown and row.label for row in known_rows)


def test_the_unknown_rate_sets_the_share_flagged(frozen_model):
    images = make_arrays([240, 120, 60], seed=1)[0]
    shares = [
        np.mean([row.unknown for row in frozen_model.predict(images, unknown_rate=rate)])
        for rate in (0, 0.3, 0.7)
    ]
    assert shares == [0, pytest.approx(0.3, abs=0.1), pytest.approx(0.7, abs=0.1)]


def test_the_commands_report_unknown_images(run_cli, model_directory, photos, tmp_path):
    Image.new("RGB", (24, 20), "white").save(tmp_path / "blank.png")
    arguments = ("predict", model_directory, tmp_path / "blank.png", "--min-confidence", 0)
    (row,) = run_cli(*arguments, "--out", tmp_path / "labels.csv")["predictions"]
    assert (row["unknown"], row["review"]) == (True, True)
    with (tmp_path / "labels.csv").open() as file:
        (cells,) = csv.DictReader(file)
    assert (cells["unknown"], float(cells["novelty"])) == ("True", row["novelty"])
    scores = run_cli("evaluate", model_directory, photos, "--unknown-rate", 0.5, "--no-report")
    rows = run_cli("predict", model_directory, photos / "test", "--unknown-rate", 0.5)
    expected_share = np.mean([row["unknown"] for row in rows["predictions"]])
    assert (scores["unknown"]["requested"], scores["unknown"]["share"]) == (0.5, expected_share)
    assert "--unknown-rate" in run_cli(*arguments, "--unknown-rate", 2, fails=True)["error"]


def test_training_images_are_not_counted_as_new_ones(model, photos):
    evaluation = model.evaluate(photos / "train")
    assert evaluation.out_of_fold > 0
    assert evaluation.unknown is None


@pytest.mark.parametrize("name", ["format-1/fast", "format-2/indexed"])
def test_an_earlier_format_gives_null_and_names_the_cure(run_cli, name):
    arguments = ("predict", FIXTURES / name, FIXTURES / "photo.png")
    (row,) = run_cli(*arguments)["predictions"]
    assert (row["novelty"], row["unknown"], "review" in row) == (None, None, False)
    assert "Train it" in run_cli(*arguments, "--unknown-rate", 0.1, fails=True)["error"]
    error = run_cli(*arguments, "--min-recall", f"{row['label']}=0.5", fails=True)["error"]
    assert "Train it" in error


def test_pixel_statistics_of_stripes():
    # Columns alternate between 0 and 1: all pixels are 0.5 from the mean, half of the adjacent
    # pairs differ by 1, and pixels two apart are equal. Grey has no opponent colour.
    pixels = np.broadcast_to(np.arange(16) % 2, (1, 3, 16, 16)).astype(np.float32)
    means, *log_contrasts = compute_pixel_statistics(pixels).reshape(4, 3)
    assert means.tolist() == [0.5, 0, 0]
    contrasts = np.exp(log_contrasts) - 0.5 / 255
    np.testing.assert_allclose(contrasts, [[0.5, 0, 0], [0.5, 0, 0], [0, 0, 0]], atol=1e-6)


def test_a_new_class_between_the_known_ones_is_novel():
    generator = np.random.default_rng(0)

    def draw_images(labels, centers):
        features = centers[labels] + generator.normal(0, 0.05, (len(labels), 300))
        statistics = np.zeros((len(labels), 12), np.float32)
        return KnownImages(features.astype(np.float32), statistics, labels, np.arange(len(labels)))

    centers = np.eye(3, 300)
    training, held_out, new = (draw_images(np.arange(600) % 3, centers) for _ in range(3))
    between = draw_images(np.zeros(50, int), centers.mean(axis=0, keepdims=True))
    detector = fit_novelty_detector(training, [(training, held_out)])
    threshold = detector.compute_threshold(0.1, np.full(3, 200))
    new_share, between_share = (
        (detector.scorer.compute_novelty(images.features, images.statistics) > threshold).mean()
        for images in (new, between)
    )
    assert new_share == pytest.approx(0.1, abs=0.04)
    assert between_share == 1


def test_memorized_features_do_not_make_new_images_unknown():
    generator, labels = np.random.default_rng(0), np.arange(900) % 3
    noise_levels = np.repeat([0.01, 0.01, 0.2], 300)[:, None]
    images = KnownImages(
        (np.eye(3, 20)[labels] + noise_levels * generator.normal(size=(900, 20))).astype("f4"),
        generator.normal(size=(900, 12)).astype("f4"),
        labels,
        np.arange(900),
    )
    training, memorized, new = (images.take(np.arange(900) // 300 == part) for part in range(3))
    detector = fit_novelty_detector(training, [(training, memorized)], is_memorized=True)
    novelty = detector.scorer.compute_novelty(new.features, new.statistics)
    assert (novelty > detector.compute_threshold(0.02, np.full(3, 100))).mean() < 0.05


def test_the_rarest_third_can_raise_the_threshold():
    # 180 common images score 0, and 19 rare ones 1 to 19. At 8%, the pooled threshold is 4. The
    # rare class may bear 20%, which is 4 of the 20 gaps among its scores.
    labels, scores = np.repeat([0, 1, 2], [90, 90, 19]), np.r_[np.zeros(180), 1:20]
    detector = NoveltyDetector(None, scores, labels, np.arange(199))
    assert detector.compute_threshold(0.08, np.array([90, 90, 19])) == pytest.approx(16)


def test_a_threshold_beyond_the_sample_follows_an_exponential_tail():
    # Scores 1 to 9 are at levels 0.1 to 0.9. The tail starts at 6.75, with a mean excess of 1.25.
    sample = WeightedSample(np.ones(9), np.arange(9))
    assert sample.compute_threshold(np.arange(1.0, 10), 0.1 / np.e) == pytest.approx(10.25)
