import copy
import math

import numpy as np
import pytest
import torch
from helpers import TINY, TINY_FLAGS, have_same_weights, make_photo, write_classes
from hypothesis import given
from hypothesis import strategies as st

import tailwise
from tailwise.config.presets import BASE_PAIR, VIT_SMALL
from tailwise.methods.component import Batch
from tailwise.methods.distillation import Distill
from tailwise.models.factory import create_network
from tailwise.training.device import create_device_context
from tailwise.training.inputs import Inputs
from tailwise.workflows.distillation.views import count_views

STUDENT = {"backbone": "fast", "settings": TINY, "epochs": 4, "report": False}


def make_photos(count, seed):
    generator = np.random.default_rng(seed)
    return [make_photo(generator, (40, 32)) for _ in range(count)]


def invert_head(model):
    """A copy of `model` that prefers the classes which the original rejects."""
    network = copy.deepcopy(model.network)
    for parameter in network.head.parameters():
        parameter.data.neg_()
    return tailwise.Classifier(model.metadata, network, model.held_out, model.records)


@pytest.fixture(scope="module")
def frozen_teacher(photos, pretrained_options):
    return tailwise.train(photos, preset="fast", report=False, **pretrained_options)


def test_objective_mixes_the_label_loss_and_the_softened_divergence():
    # At temperature 2 the teacher is (3/4, 1/4) and the student is (1/2, 1/2).
    teacher_logits = torch.tensor([[2 * math.log(3), 0.0]])
    batch = Batch(torch.zeros(1, 2), torch.tensor([0]), lambda _: 5.0, None, 0.5, teacher_logits)

    actual = Distill(weight=0.6, temperature=2.0)(lambda inputs: inputs, batch)

    divergence = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    assert actual.item() == pytest.approx(0.4 * 5 + 0.6 * 0.5 * 4 * divergence)


@given(st.lists(st.lists(st.integers(0, 8), min_size=1, max_size=6), min_size=1, max_size=4))
def test_appended_inputs_keep_the_order_of_each_batch(batches):
    context, values = create_device_context("cpu", "fp32"), torch.arange(9)
    first, second, third = (Inputs(v[:, None].float(), v, context) for v in values.split(3))

    joined = first.append(second).append(third)

    actual = joined.iter_batches([torch.tensor(batch) for batch in batches])
    assert [batch[:, 0].tolist() for batch in actual] == batches


@given(st.lists(st.integers(1, 300), min_size=2, max_size=8), st.integers(0, 400))
def test_views_stay_within_the_budget_and_go_to_small_classes(counts, budget):
    counts = np.array(counts)

    view_counts = count_views(counts, budget)

    assert 0 <= view_counts.min() <= view_counts.sum() <= budget
    assert not view_counts[counts >= counts.mean()].any()


def test_command_writes_an_ordinary_model(run_cli, model_directory, photos, tmp_path):
    pool = write_classes(tmp_path / "pool", {"a": 5, "b": 5, "c": 5}, seed=7)
    arguments = ["distill", model_directory, photos, "--out", tmp_path / "student", *TINY_FLAGS]
    arguments += ["--epochs", 10, "--unlabelled", pool]

    result = run_cli(*arguments)

    assert (result["split"], result["metrics"]["balanced_accuracy"]) == ("test", 1.0)
    assert (tmp_path / "student" / "report.html").exists()
    student = tailwise.load(tmp_path / "student")
    assert student.metadata.counts == tailwise.load(model_directory).metadata.counts
    assert student.metadata.run["unlabelled"]["images"] == 15
    assert student.predict(photos / "test" / "blue", coverage=0.5)[0].label == "blue"
    assert "unlabelled" in run_cli(*arguments[:-2], "--resume", fails=True)["error"]


def test_held_out_predictions_do_not_depend_on_a_frozen_teachers_head(frozen_teacher, photos):
    options = {**STUDENT, "unlabelled": make_photos(8, seed=0)}

    student = tailwise.distill(frozen_teacher, photos, **options)
    misled = tailwise.distill(invert_head(frozen_teacher), photos, **options)

    np.testing.assert_array_equal(
        student.training_index.out_of_fold.logits, misled.training_index.out_of_fold.logits
    )
    assert not have_same_weights(student, misled)


def test_a_teacher_that_memorised_random_labels_does_not_raise_the_held_out_score():
    images, labels = make_photos(240, seed=0), ["a", "b"] * 120
    settings = {"widths": [16, 32, 32], "image_size": 16, "augment": "none"}
    options = {**STUDENT, "settings": settings, "epochs": 25}
    teacher = tailwise.train((images, labels), preset="fast", **options)
    assert teacher.evaluate((images, labels), split="train").balanced_accuracy > 0.9

    student = tailwise.distill(teacher, (images, labels), **options)

    # Chance is 0.5, with a standard error of 0.065 on the 60 held-out images.
    assert student.training["held_out_balanced_accuracy"] < 0.7


def test_held_out_predictions_do_not_depend_on_the_teachers_unlabelled_images(model, photos):
    first, second = (
        tailwise.distill(model, photos, unlabelled=make_photos(8, seed), **STUDENT)
        for seed in (0, 1)
    )

    np.testing.assert_array_equal(
        first.training_index.out_of_fold.logits, second.training_index.out_of_fold.logits
    )
    assert not have_same_weights(first, second)


def test_refitted_head_teaches_while_images_are_held_out(frozen_teacher, photos):
    settings = {**TINY, "objective.weight": 1.0}

    student = tailwise.distill(
        frozen_teacher, photos, **{**STUDENT, "settings": settings, "epochs": 12}
    )

    assert student.training["held_out_balanced_accuracy"] > 0.9


@pytest.mark.parametrize("has_val", [False, True])
def test_the_network_that_is_calibrated_follows_the_teacher_and_not_the_labels(
    model, photos, tmp_path, has_val
):
    val = write_classes(tmp_path / "val", {"red": 10, "green": 4, "blue": 4}, seed=3)
    settings = {**TINY, "objective.weight": 1.0}
    options = {**STUDENT, "settings": settings, "val": val if has_val else None, "epochs": 8}

    student = tailwise.distill(invert_head(model), photos, **options)

    assert student.training["held_out_balanced_accuracy"] < 0.2


def test_images_that_the_student_met_indirectly_are_never_scored(tmp_path):
    images, labels = make_photos(60, seed=1), ["a", "b"] * 30
    teacher = tailwise.train((images[:40], labels[:40]), preset="fast", **STUDENT)
    # The teacher trained on 30..39 of the test split, and 50..54 are also passed as unlabelled.
    data = {"train": (images[:30], labels[:30]), "test": (images[30:55], labels[30:55])}

    tailwise.distill(teacher, data, unlabelled=images[50:], out=tmp_path / "student", **STUDENT)

    student = tailwise.load(tmp_path / "student")
    assert student.metadata.run["unlabelled"]["images"] == 5
    assert student.training["metrics"]["seen_in_training"] == 10
    assert student.evaluate((images[40:], labels[40:])).to_dict()["seen_in_training"] == 5


def test_pretrained_student_learns_a_subset_of_the_classes(model, photos, pretrained_options):
    student = tailwise.distill(
        model, photos, exclude="green", epochs=8, report=False, **pretrained_options
    )

    assert student.classes == ("blue", "red")
    assert student.training["metrics"]["balanced_accuracy"] == 1.0


def test_bad_input_names_the_cause(run_cli, model, model_directory, photos, tmp_path):
    def get_error(data, *flags):
        return run_cli("distill", model_directory, data, *TINY_FLAGS, *flags, fails=True)["error"]

    out = ["--out", tmp_path / "student"]
    other = write_classes(tmp_path / "other", {"red": 4, "yellow": 4})
    (tmp_path / "broken.png").write_bytes(b"no image")

    assert "'yellow', which the teacher lacks" in get_error(other, *out)
    assert "is the teacher" in get_error(photos, "--out", model_directory, "--overwrite")
    assert "no readable image" in get_error(photos, *out, "--unlabelled", tmp_path / "broken.png")
    assert "mix" in get_error(photos, *out, "--set", "mix=mixup")
    assert not (tmp_path / "student").exists()
    with pytest.raises(tailwise.ConfigError, match="takes no preset="):
        tailwise.distill(model, photos, preset="fast")


def test_student_keeps_the_teachers_letterboxing(photos):
    settings = {**TINY, "letterbox": 64}
    teacher = tailwise.train(photos, preset="fast", **{**STUDENT, "settings": settings})

    student = tailwise.distill(teacher, photos, **STUDENT)

    assert student.metadata.resize_config.letterbox == 64
    assert student.training["metrics"]["balanced_accuracy"] == 1.0


@pytest.mark.usefixtures("narrow_backbones")
def test_a_large_teachers_student_is_a_transformer_that_trains_its_last_blocks(photos):
    teacher = tailwise.train(photos, preset="fast", backbone=BASE_PAIR, image_size=42, report=False)

    student = tailwise.distill(teacher, photos, epochs=2, report=False)

    spec = student.metadata.network
    assert (spec.backbone, spec.image_size) == (VIT_SMALL, 96)
    initial = create_network(spec, 3, load_pretrained=True).backbone.model.blocks
    is_trained = [
        not torch.equal(before.mlp.fc1.weight, after.mlp.fc1.weight)
        for before, after in zip(initial, student.network.backbone.model.blocks, strict=True)
    ]
    assert is_trained == [False] * 5 + [True] * 6


@pytest.mark.parametrize("flip_vertical", [False, True])
def test_student_keeps_the_teachers_vertical_flip(photos, flip_vertical):
    settings = {**TINY, "augment.flip_vertical": flip_vertical}
    options = {**STUDENT, "epochs": 2}
    teacher = tailwise.train(photos, preset="fast", **{**options, "settings": settings})

    student = tailwise.distill(teacher, photos, **options)

    assert student.metadata.recipe["phases"][-1]["augment"]["flip_vertical"] is flip_vertical
