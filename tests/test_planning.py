import json
import re

import numpy as np
import pytest
import timm
import torch
from helpers import TINY, have_same_weights, make_arrays
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tailwise
from tailwise.common.durations import parse_time_limit
from tailwise.common.progress import SILENT
from tailwise.config import fine_tuning
from tailwise.config.fine_tuning import compute_gmacs, compute_min_gmacs, size_fine_tuning
from tailwise.config.train_config import TrainConfig
from tailwise.config.workload import Workload
from tailwise.data.decoding import resize_image
from tailwise.data.readers.sources import read_data
from tailwise.data.resize import ResizeConfig
from tailwise.data.splits import select_held_out_fold
from tailwise.training.device import create_device_context
from tailwise.training.pacing import Pacer
from tailwise.training.trainer import Trainer
from tailwise.workflows.planning import planner, time_limit
from tailwise.workflows.planning.ridge import RidgeProbe
from tailwise.workflows.planning.sampling import draw_trial_sample


@pytest.fixture
def short_runs(monkeypatch):
    """Budgets of about two epochs on 150 images, and trials of one."""
    monkeypatch.setattr(planner, "_PROBE_PASS_COUNT", 0)
    monkeypatch.setattr(planner, "_TRAINING_TRIAL_EPOCHS", (1, 3))
    monkeypatch.setattr(planner, "get_gmacs_budget", lambda *arguments: 100)
    monkeypatch.setattr(planner, "_SOLVED_ACCURACY", 2)


def draw_bars(counts, *, is_directional):
    """Two classes of 32 px images with a bar: at the top or the bottom, or else red or green."""
    generator = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(counts)), counts)
    images = generator.integers(60, size=(len(labels), 32, 32, 3), dtype=np.uint8)
    for image, label in zip(images, labels, strict=True):
        if is_directional:
            top = generator.integers(2, 6) + 20 * label
            image[top : top + 5] = 255
        else:
            top = generator.integers(27)
            (image if generator.random() < 0.5 else image.swapaxes(0, 1))[
                top : top + 5, :, label
            ] = 255
    return images, labels


def get_augment_options(model):
    return model.metadata.recipe["phases"][0]["augment"]


@pytest.mark.usefixtures("narrow_backbones", "short_runs")
class TestTrials:
    def test_useless_late_blocks_lead_to_fine_tuning(self, tmp_path):
        data = draw_bars([90, 60], is_directional=False)
        model = tailwise.train(data, preset="fast", out=tmp_path / "model")
        candidates = json.loads((tmp_path / "model" / "metrics.json").read_text())["candidates"]
        assert [candidate["name"] for candidate in candidates] == [
            "frozen, 12 blocks, 84 px",
            "frozen, 8 blocks, 84 px",
        ]
        assert [candidate["selected"] for candidate in candidates] == [False, True]
        assert model.metadata.recipe["name"] == "fast-fine-tuned"
        options = get_augment_options(model)
        assert options["flip_vertical"]
        assert options["transpose"]
        assert have_same_weights(model, tailwise.load(tmp_path / "model"))
        assert have_same_weights(model, tailwise.train(data, preset="fast", report=False))

    def test_a_vertical_flip_that_swaps_classes_is_not_used(self):
        model = tailwise.train(
            draw_bars([90, 60], is_directional=True), preset="fast", report=False
        )
        options = get_augment_options(model)
        assert not options["flip_vertical"]
        assert not options["transpose"]

    def test_useful_late_blocks_keep_the_backbone_frozen(self, monkeypatch):
        monkeypatch.setattr(planner, "_MIN_LATE_BLOCK_GAIN", -100)
        model = tailwise.train(draw_bars([60, 50], is_directional=False), preset="fast")
        assert model.metadata.recipe["phases"][0]["train"] == "head"
        assert [one["selected"] for one in model.training["candidates"]] == [True, False]

    def test_the_built_in_network_wins_against_a_random_transformer(self):
        config = TrainConfig(preset="standard")
        dataset = read_data(draw_bars([90, 60], is_directional=True))
        context = create_device_context("cpu")
        plan, candidates = planner.Planner(config, dataset, context, SILENT).make_plan()
        assert plan.from_scratch
        assert [one["name"] for one in candidates if one["selected"]] == [
            "from scratch, built-in network, 32 px"
        ]

    def test_resuming_repeats_no_trial_and_changes_no_weight(self, tmp_path, monkeypatch):
        data, options = (
            draw_bars([90, 60], is_directional=False),
            {"preset": "fast", "report": False},
        )
        expected = tailwise.train(data, **options)

        def interrupt(self):
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Trainer, "finish", interrupt)
            tailwise.train(data, **options, out=tmp_path / "model")
        monkeypatch.delattr(planner.Planner, "make_plan")
        for _ in range(2):  # unfinished, and then finished
            resumed = tailwise.train(data, **options, out=tmp_path / "model", resume=True)
            assert have_same_weights(expected, resumed)
            assert len(resumed.training["candidates"]) == 2


@pytest.mark.usefixtures("narrow_backbones")
@pytest.mark.parametrize(
    "options", [{"fine_tune": False}, {"epochs": 3}, {"settings": {"lr": 0.1}}]
)
def test_options_of_the_linear_head_skip_the_trials(options):
    model = tailwise.train(make_arrays([70, 50]), preset="fast", report=False, **options)
    assert model.training["candidates"] == []
    assert model.metadata.recipe["phases"][0]["train"] == "head"


@pytest.mark.parametrize("uses_lora", [False, True])
def test_fine_tuning_changes_only_the_trained_weights(photos, pretrained_options, uses_lora):
    settings = {"adapters": {"kind": "lora"}, "train": "adapters"} if uses_lora else {}
    model = tailwise.train(
        photos, fine_tune=True, epochs=3, settings=settings, report=False, **pretrained_options
    )
    original = timm.models.load_state_dict(str(pretrained_options["weights"]))
    name = "blocks.0.mlp.fc1.weight"
    assert torch.equal(model.network.backbone.model.state_dict()[name], original[name]) == uses_lora
    assert model.training["metrics"]["balanced_accuracy"] == 1


def test_last_blocks_need_a_transformer(photos):
    with pytest.raises(tailwise.ConfigError, match=r"last-blocks.*vision transformer"):
        tailwise.train(photos, recipe="ce", epochs=1, settings={"train": "last-blocks"})


def test_a_ridge_head_separates_many_classes_without_a_step(pretrained_options):
    generator = np.random.default_rng(0)
    patterns = generator.integers(200, size=(24, 32, 32, 3), dtype=np.uint8)

    def draw_split(count):
        labels = np.repeat(np.arange(24), count)
        return patterns[labels] + generator.integers(
            8, size=(len(labels), 32, 32, 3), dtype=np.uint8
        ), labels

    (pixels, labels), (new_pixels, new_labels) = draw_split(4), draw_split(1)
    settings = {"lr": 1e-12, "head_lr": 1e-12}
    model = tailwise.train(
        (pixels, labels),
        fine_tune=True,
        epochs=1,
        settings=settings,
        report=False,
        **pretrained_options,
    )
    assert model.metadata.recipe["finish"] == {"name": "discriminant", "images": 96}
    assert [row.label for row in model.predict(new_pixels)] == list(map(str, new_labels))


def test_fine_tune_needs_pretrained_weights(photos, run_cli):
    error = run_cli("train", photos, "--fine-tune", "--from-scratch", fails=True)["error"]
    assert "--fine-tune needs a preset with pretrained weights" in error


def test_leaving_a_group_out_equals_fitting_without_it():
    generator = np.random.default_rng(0)
    features, labels = generator.normal(size=(12, 5)), np.arange(12) % 3
    group_ids, queries = np.arange(12) // 3, generator.normal(size=(12, 5))
    deviations = features.std(axis=0)
    scale = (deviations + 0.1 * deviations.mean()) * 5**0.5
    rows, query_rows = ((x - features.mean(axis=0)) / scale for x in (features, queries))
    kept, targets = group_ids > 0, np.eye(3)[labels] - 1 / 3
    weights = np.linalg.solve(
        rows[kept].T @ rows[kept] + 0.3 * np.eye(5), rows[kept].T @ targets[kept]
    )
    actual = RidgeProbe(features, labels, group_ids).predict(queries)[~kept]
    np.testing.assert_allclose(actual, 8 * query_rows[~kept] @ weights, atol=1e-6)


def test_the_trial_sample_ignores_the_order_of_the_data():
    pixels, labels = draw_bars([50, 20], is_directional=False)
    order = np.random.default_rng(0).permutation(70)
    first, second = (
        draw_trial_sample(read_data(data).splits["train"], 32)
        for data in ((pixels, labels), (pixels[order], labels[order]))
    )
    assert first.images.counts.tolist() == [16, 16]
    assert first.digests.tolist() == second.digests.tolist()


@pytest.mark.parametrize(("reference_side", "shape"), [(1, (8, 16)), (32, (8, 16)), (256, (4, 8))])
def test_letterboxing_keeps_the_shape_and_the_cube_root_of_the_size(reference_side, shape):
    pixels = np.zeros((16, 32, 3), np.uint8)
    pixels[..., 0] = 200
    pixels[:, 14:18, 1] = 255  # too narrow to change the border's median
    output = resize_image(Image.fromarray(pixels), ResizeConfig(16, letterbox=reference_side))
    assert (output[0, 0] == (200, 0, 0)).all()
    rows = np.flatnonzero(output[:, 8, 1] > 50)
    assert (rows[0], len(rows)) == ((16 - shape[0]) // 2, shape[0])


@given(
    image_count=st.integers(10, 200_000),
    median_side=st.integers(8, 4000),
    budget=st.floats(100, 1e7),
)
def test_fine_tuning_stays_within_a_sufficient_budget(image_count, median_side, budget):
    workload = Workload(image_count, 5, image_count // 3)
    inference_count = workload.count_inferences(is_pretrained=True)
    config = size_fine_tuning(workload, median_side, budget, needs_whole_epoch=False)
    pass_count = 3 * (config.sample_count - 1) + inference_count * (1 + config.mirror)
    cost = pass_count * compute_gmacs(config.image_size, config.depth)
    assert cost <= max(budget, compute_min_gmacs(workload))
    assert config.image_size % fine_tuning.PATCH_SIZE == 0
    assert size_fine_tuning(workload, median_side, budget).sample_count >= image_count


@pytest.mark.parametrize("value", ["20", "", "0s", "-5m", "soon", "5 days", 0, float("nan")])
def test_a_time_limit_needs_a_positive_duration(value):
    with pytest.raises(tailwise.ConfigError, match="like 90s, 20m or 2h"):
        parse_time_limit(value)


def test_a_short_time_limit_is_refused_with_one_that_is_not(photos, run_cli, tmp_path, monkeypatch):
    # A stopped clock and a fixed speed make the estimates independent of this machine.
    monkeypatch.setattr(time_limit, "_measure_pass_seconds", lambda *arguments: 0.01)
    monkeypatch.setattr(time_limit.time, "perf_counter", lambda: 0.0)
    arguments = "train", photos, "--from-scratch", "--set", f"widths={TINY['widths']}"
    arguments += "--image-size", 16, "--out", tmp_path / "model", "--time-limit"
    error = run_cli(*arguments, "2s", fails=True)["error"]
    assert not (tmp_path / "model").exists()
    (least,) = re.findall(r"Give at least (\d+)s", error)
    run_cli(*arguments, f"{least}s")
    recipe = tailwise.load(tmp_path / "model").metadata.recipe
    # A step costs 3.2 passes an image.
    assert 256 <= recipe["epochs"] * recipe["epoch_size"] <= int(least) / 0.032


@pytest.mark.parametrize(("deadline", "expected_count"), [(1000, 100), (50, 50), (20, 20)])
def test_the_pacer_drops_evenly_what_does_not_fit(deadline, expected_count):
    taken = []
    pacer = Pacer(deadline, clock=lambda: float(len(taken)))  # a step takes one second
    for step in range(100):
        if not pacer.should_skip(1, 100 - step):
            taken.append(step)
    assert expected_count - 1 <= len(taken) <= expected_count
    assert max(np.diff([*taken, 100])) <= 2 * 100 / expected_count


def test_a_passed_deadline_leaves_a_step_in_each_segment(monkeypatch):
    monkeypatch.setattr(Pacer, "should_skip", lambda *arguments: True)
    images, labels = make_arrays([90, 40])
    model = tailwise.train(
        (images, labels), recipe="ce", backbone="fast", epochs=2, time_limit="1h", report=False,
        settings={**TINY, "batch_size": 16},
    )  # fmt: skip
    counters = [v for k, v in model.network.state_dict().items() if "num_batches_tracked" in k]
    assert {int(counter) for counter in counters} == {2}


def test_the_held_out_fold_is_never_an_empty_one():
    fold_ids, labels = np.array([1, 1, 2, 2, -1]), np.array([0, 0, 0, 1, 1])
    assert select_held_out_fold(fold_ids, labels).tolist() == [False, False, True, True, False]


def test_a_longer_limit_never_gets_a_smaller_frozen_backbone(monkeypatch):
    monkeypatch.setattr(time_limit, "_measure_pass_seconds", lambda spec, context: 0.5)
    monkeypatch.setattr(time_limit.time, "perf_counter", lambda: 0.0)
    dataset, context = read_data(make_arrays([70, 30])), create_device_context("cpu")
    costs = []
    for limit in ("2m", "5m", "20m", "2h"):
        config = TrainConfig(fine_tune=False, time_limit=limit, start_time=0)
        costs.append(planner.Planner(config, dataset, context, SILENT).make_plan()[0].tier.gmacs)
    # At 0.98 GMAC a second, 100 images may cost 0.96, 2.5, 10 and 61 GMAC each.
    assert costs == [0.8, 1.4, 4.5, 14.3]
