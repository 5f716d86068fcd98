import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from tailwise import DataError
from tailwise.evaluation.calibration import (
    Calibration,
    balanced_log_loss,
    compute_log_prior,
    fit_calibration,
)
from tailwise.evaluation.conformal import HeldOutScores
from tailwise.evaluation.label_shift import estimate_prior, keep_top_classes
from tailwise.evaluation.postprocessor import Postprocessor
from tailwise.evaluation.priors import resolve_prior


def sample_ideal_logits(counts, seed=0, distance=2.0):
    """Gaussian classes, for which these logits are exact under a uniform prior."""
    labels = np.repeat(np.arange(len(counts)), counts)
    noise = np.random.default_rng(seed).normal(size=(len(labels), len(counts)))
    return distance * (distance * np.eye(len(counts))[labels] + noise), labels


def test_calibration_recovers_a_known_distortion():
    counts = [8000, 2000, 500]
    logits, labels = sample_ideal_logits(counts)
    fitted = fit_calibration(
        3 * (logits + 0.5 * compute_log_prior(counts)), labels, compute_log_prior(counts)
    )
    assert (fitted.temperature, fitted.tau) == pytest.approx((3, 0.5), rel=0.1)


@given(st.lists(st.integers(1, 9), min_size=2, max_size=4), st.floats(-30, 30), st.integers(0, 99))
def test_calibration_never_does_worse_than_none(counts, scale, seed):
    logits, labels = sample_ideal_logits(counts, seed)
    logits, prior = scale * logits, compute_log_prior(counts)
    fitted = fit_calibration(logits, labels, prior)
    assert 0 < fitted.temperature < np.inf
    assert (
        balanced_log_loss(fitted.apply(logits, prior), labels)
        <= balanced_log_loss(logits, labels) + 1e-5
    )


def test_the_class_prior_is_estimated_and_few_images_barely_move_it():
    uniform = np.ones(3) / 3
    probabilities = softmax(sample_ideal_logits([200, 800, 4000])[0], axis=1)
    assert estimate_prior(
        probabilities, uniform, compute_log_prior([9, 20, 3])
    ).tolist() == pytest.approx([0.04, 0.16, 0.8], abs=0.015)
    assert (
        np.abs(
            estimate_prior(probabilities[:3], uniform, compute_log_prior([9, 20, 3])) - uniform
        ).max()
        < 0.04
    )


@pytest.mark.parametrize(
    "text",
    [
        "class,share\ncat,0.75\ndog,0.25\n",
        "Mix\n\nLabel;Count\nDOG;1\n;\ncat;3",
        "class;prior\ncat;0,75\ndog;0,25",
        "class\tshare\ncat\t75%\ndog\t25 %",
    ],
)
def test_prior_files(tmp_path, text):
    (tmp_path / "prior.csv").write_text(text)
    assert resolve_prior(tmp_path / "prior.csv", ["cat", "dog"], None).tolist() == [0.75, 0.25]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("cat;1", "lacks the class 'dog'"),
        ("cat;1\ndogs;1", "Did you mean 'dog'"),
        ("cat;1\ndog;1\nCat;2", "twice"),
        ("cat;1,250\ndog;1", "ambiguous"),
        ("cat;-1\ndog;1", "from 0 up"),
        ("cat;0\ndog;0", "At least one"),
    ],
)
def test_a_bad_prior_file_names_the_cause(tmp_path, rows, message):
    (tmp_path / "prior.csv").write_text(f"class;share\n{rows}")
    with pytest.raises(DataError, match=message):
        resolve_prior(tmp_path / "prior.csv", ["cat", "dog"], None)


def test_sets_cover_the_tail_of_a_biased_model():
    counts, uniform = np.array([5000, 3000, 1500, 1000, 400, 300]), np.ones(6) / 6
    logits, labels = sample_ideal_logits(counts.tolist(), distance=1.2)
    held_out = HeldOutScores.from_probabilities(
        softmax(logits + compute_log_prior(counts), axis=1), labels
    )
    postprocessor = Postprocessor(
        counts=counts, calibration=Calibration(), default_prior=uniform, prior=uniform,
        thresholds=held_out.compute_thresholds(0.9, counts),
    )  # fmt: skip
    logits, labels = sample_ideal_logits([2000] * 6, seed=1, distance=1.2)
    covered = postprocessor.compute_sets(logits + compute_log_prior(counts))[
        np.arange(12_000), labels
    ]
    assert covered.reshape(3, -1).mean(axis=1).tolist() == pytest.approx([0.9] * 3, abs=0.03)


@pytest.mark.parametrize("coverage", [0.8, 0.97])
def test_sets_are_empty_only_below_the_models_own_recall(coverage):
    counts, uniform = np.array([3000, 2000, 1000]), np.ones(3) / 3
    logits, labels = sample_ideal_logits(counts.tolist(), distance=2.5)  # a recall of about 93%
    thresholds = HeldOutScores.from_probabilities(
        softmax(logits, axis=1), labels
    ).compute_thresholds(coverage, counts)
    members = Postprocessor(
        counts=counts, calibration=Calibration(), default_prior=uniform, prior=uniform,
        thresholds=thresholds,
    ).compute_sets(logits)  # fmt: skip
    assert members[np.arange(6000), labels].mean() == pytest.approx(coverage, abs=0.01)
    assert members.any(axis=1).all() == (coverage > 0.93)


def test_the_conformal_rank():
    # With 9 scores and 80% coverage, the threshold is the ceil(10 * 0.8) = 8th highest.
    # The second class has no score, so it is in every set.
    held_out = HeldOutScores(np.arange(1, 10) / 10, np.zeros(9, int))
    assert held_out.compute_thresholds(0.8, np.array([9, 1])).tolist() == pytest.approx([0.2, 0])
    assert held_out.compute_thresholds(0.95, np.array([9, 1])).tolist() == [0, 0]


def test_a_slight_tilt_is_put_down_to_calibration():
    # The likeliest share is (0.51 - 0.2) / 0.6: odds of 1.069, a tilt of 0.05.
    probabilities, uniform = (
        np.array([[0.8, 0.2]] * 5100 + [[0.2, 0.8]] * 4900),
        np.ones(2) / 2,
    )
    np.testing.assert_allclose(
        estimate_prior(probabilities, uniform, compute_log_prior([4, 1])), uniform
    )


def test_a_models_small_biases_are_not_taken_for_a_shift():
    logits, _ = sample_ideal_logits([200] * 50, distance=2.5)
    biases = 0.2 * np.random.default_rng(1).normal(size=50)
    estimate = estimate_prior(
        softmax(logits + biases, axis=1), np.ones(50) / 50, compute_log_prior(range(1, 51))
    )
    assert estimate.max() / estimate.min() < 2


def test_larger_biases_do_not_bring_in_em():
    logits, _ = sample_ideal_logits([200] * 50, distance=2.5)
    biases = 0.4 * np.random.default_rng(1).normal(size=50)
    uniform = np.ones(50) / 50
    estimate = estimate_prior(
        softmax(logits + biases, axis=1), uniform, compute_log_prior([9] * 50)
    )
    np.testing.assert_allclose(estimate, uniform)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("slope", [-1, 1])
def test_the_estimated_tilt_is_nearer_the_truth_than_the_default(slope, is_sparse):
    training_counts = np.geomspace(500, 10, 20)
    shares = training_counts**slope / (training_counts**slope).sum()
    logits, _ = sample_ideal_logits(np.rint(8000 * shares).astype(int), distance=2.5)
    probabilities = softmax(logits, axis=1)
    estimate = estimate_prior(
        keep_top_classes(probabilities) if is_sparse else probabilities,
        np.ones(20) / 20,
        compute_log_prior(training_counts),
    )
    assert np.abs(estimate - shares).sum() < np.abs(1 / 20 - shares).sum() / 5


def test_a_tilt_is_scaled_up_by_the_expected_error_rate():
    # 0.68 = 0.8 * 0.8 + 0.2 * 0.2 of the rows favour the first class, so its likeliest share is
    # 0.8: odds of 4, a tilt of 1, shrunk by 1 - 0.1 ** 2. The error rate is 0.32, and
    # 4 ** (0.99 * (1 + 0.6 * 0.32 ** 2)) = 4.292.
    probabilities = np.array([[0.8, 0.2]] * 6800 + [[0.2, 0.8]] * 3200)
    for rows in (probabilities, keep_top_classes(probabilities)):
        first, second = estimate_prior(rows, np.ones(2) / 2, compute_log_prior([4, 1]))
        assert first / second == pytest.approx(4.292, abs=1e-3)
