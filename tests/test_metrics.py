import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic_evaluation import build_scored_images

from tailwise.evaluation.diagnostics import (
    compute_bound_terms,
    compute_collection_priorities,
    compute_feature_deviation,
    list_suspected_labels,
)
from tailwise.evaluation.metrics import score


def score_outcomes(labels, is_correct, group_ids=None):
    labels = np.asarray(labels)
    class_count = labels.max() + 2
    predicted = np.where(is_correct, labels, class_count - 1)
    classes = list(map(str, range(class_count)))
    return score(labels, predicted, np.ones(len(labels)), classes, np.ones(class_count), group_ids)


def test_always_predicting_the_head():
    labels = np.repeat([0, 1], [90, 10])
    metrics = score(labels, np.zeros(100, int), np.ones(100), "abc", np.array([101, 19, 20]))
    assert (metrics.accuracy, metrics.balanced_accuracy) == (0.9, 0.5)
    assert (metrics.many, metrics.medium, metrics.few) == (1, None, 0)
    assert metrics.macro_f1 == pytest.approx(9 / 19)  # the mean of 180/190 and 0
    assert metrics.ece == pytest.approx(0.1)
    assert metrics.unmeasured == ["c"]
    assert json.loads(json.dumps(metrics.to_dict(), allow_nan=False)) == metrics.to_dict()
    # n successes in n trials have a probability of 0.025 at a rate of 0.025 ** (1 / n).
    a_interval = pytest.approx([0.025 ** (1 / 90), 1])
    b_interval = pytest.approx([0, 1 - 0.025 ** (1 / 10)])
    assert metrics.to_dict()["per_class"] == {
        "a": {"support": 90, "recall": 1, "precision": 0.9, "groups": 90, "interval": a_interval},
        "b": {"support": 10, "recall": 0, "precision": None, "groups": 10, "interval": b_interval},
        "c": {"support": 0, "recall": None, "precision": None, "groups": 0, "interval": None},
    }


def test_ece_sums_the_gaps_of_its_bins():
    # Two at 0.9 with one correct are 0.4 off; two at 0.7 with both correct are 0.3 off.
    metrics = score([0, 0, 0, 0], [0, 1, 0, 0], [0.9, 0.9, 0.7, 0.7], "ab", [1, 1])
    assert metrics.ece == pytest.approx(0.35)


@pytest.mark.parametrize(
    ("group_sizes", "trial_count"),
    [([1, 1, 1], 3), ([5] * 7, 7), ([5, 5, 5, 5, 4, 4, 4], 32**2 / 148), ([30, 1, 1], 32**2 / 902)],
)
def test_a_class_interval_counts_groups(group_sizes, trial_count):
    group_ids = np.repeat(np.arange(len(group_sizes)), group_sizes)
    scores = score_outcomes(0 * group_ids, True, group_ids).per_class["0"]
    assert scores.groups == len(group_sizes)
    assert scores.interval == pytest.approx((0.025 ** (1 / trial_count), 1))


def test_a_large_sample_gets_the_normal_interval():
    # Two recalls of 0.8 from 5,000 images each: 1.96 * sqrt(0.16 / 10,000) = 0.00784.
    low, high = score_outcomes(
        np.repeat([0, 1], 5000), np.arange(10_000) % 5 > 0
    ).balanced_accuracy_interval
    assert (low, high) == pytest.approx((0.8 - 0.00784, 0.8 + 0.00784), abs=2e-4)


def test_one_group_bounds_nothing():
    assert score_outcomes([0, 1, 2], True, [4, 4, 4]).balanced_accuracy_interval == (0, 1)


@given(
    st.lists(st.tuples(st.integers(0, 3), st.booleans(), st.integers(0, 9)), min_size=1),
    st.integers(2, 5),
)
def test_copies_never_narrow_an_interval(rows, copy_count):
    columns = [np.array(column) for column in zip(*rows, strict=True)]
    original = score_outcomes(*columns)
    copied = score_outcomes(*(np.repeat(column, copy_count) for column in columns))
    low, high = original.balanced_accuracy_interval
    assert 0 <= low <= original.balanced_accuracy <= high <= 1
    assert low < high
    assert copied.balanced_accuracy_interval == pytest.approx((low, high))
    for name, scores in original.per_class.items():
        assert copied.per_class[name].interval == pytest.approx(scores.interval)


@pytest.mark.parametrize(
    ("group_counts", "max_group_size", "groups_span_classes"),
    [
        pytest.param([100] * 10, 1, False, id="independent"),
        pytest.param([80, 12, 9, 8, 7, 4], 8, False, id="shots of one object"),
        pytest.param([10] * 4, 40, False, id="uneven groups"),
        pytest.param([20] * 10, 20, True, id="patients"),
        pytest.param([5] * 20, 20, True, id="sites"),
    ],
)
def test_intervals_cover_the_true_recall(group_counts, max_group_size, groups_span_classes):
    # A group's recall follows Beta(0.6, 0.2), whose mean is 0.75.
    generator, trial_count = np.random.default_rng(0), 400
    cell_labels = np.repeat(np.arange(len(group_counts)), group_counts)
    cell_groups = np.arange(len(cell_labels))
    if groups_span_classes:
        cell_groups %= group_counts[0]
    covered = np.zeros(3)
    for _ in range(trial_count):
        sizes = generator.integers(1, max_group_size + 1, len(cell_labels))
        labels, group_ids = np.repeat(cell_labels, sizes), np.repeat(cell_groups, sizes)
        group_recalls = generator.beta(0.6, 0.2, len(cell_labels))
        is_correct = generator.random(len(labels)) < group_recalls[group_ids]
        grouped = score_outcomes(labels, is_correct, group_ids)
        intervals = (
            grouped.balanced_accuracy_interval,
            grouped.per_class["1"].interval,
            score_outcomes(labels, is_correct).balanced_accuracy_interval,
        )
        covered += [low <= 0.75 <= high for low, high in intervals]
    overall_coverage, class_coverage, ungrouped_coverage = covered / trial_count
    assert min(overall_coverage, class_coverage) >= 0.92  # 0.95 less three standard errors
    assert (ungrouped_coverage < 0.8) == (max_group_size > 1)


WELL_KNOWN_CLASSES = [(0, 0, 50, 0.99), (1, 1, 50, 0.99)]


def test_confident_mistakes_of_a_good_model_are_suspected():
    cells = [(0, 1, 1, 0.97), (1, 0, 1, 0.999), (0, 1, 1, 0.9), *WELL_KNOWN_CLASSES]
    assert list_suspected_labels(build_scored_images(cells, "ab")) == [
        {"path": "1.png", "label": "b", "predicted": "a", "probability": 0.999},
        {"path": "0.png", "label": "a", "predicted": "b", "probability": 0.97},
    ]


@pytest.mark.parametrize(
    "cells",
    [
        pytest.param([(0, 1, 20, 0.99), *WELL_KNOWN_CLASSES], id="often confidently wrong"),
        pytest.param([(2, 0, 3, 0.99), (2, 2, 1, 0.99), *WELL_KNOWN_CLASSES], id="unlearned class"),
    ],
)
def test_a_weak_model_casts_no_suspicion(cells):
    assert list_suspected_labels(build_scored_images(cells, "abc")) == []


def test_a_prediction_of_37_percent_casts_no_suspicion():
    scored = build_scored_images([(0, 1, 1, 0.37), *WELL_KNOWN_CLASSES], "abcd")
    scored.label_probability[0] = 0.001
    assert list_suspected_labels(scored) == []


def test_feature_deviation_is_the_distance_between_means():
    features = [[3.0, 4], [3, 4], [1, 0]]
    assert compute_feature_deviation(features, [0, 0, 1], np.zeros((2, 2))).tolist() == [5, 1]


def test_worked_bound_terms():
    # Both minima are 0, so mu = sqrt(2) / 2, times the roots of 0.64 and 0.36.
    terms = compute_bound_terms([0.0, 5, 0], [0, 0, 1], [64, 36], [1, 1], [1, 1], [0, 0])
    assert terms.tolist() == pytest.approx([0.56569, 0.42426], abs=1e-5)


def test_small_and_often_missed_classes_have_priority():
    counts, hits = np.array([500, 10, 10]), np.array([50, 50, 99])
    assert compute_collection_priorities(counts, hits, np.full(3, 100)).argmax() == 1
