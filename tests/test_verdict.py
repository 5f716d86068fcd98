import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic_evaluation import build_evaluation, make_cells

from tailwise.report.findings import build_verdict


def build_text(evaluation, held_out=None):
    return "\n".join(build_verdict(evaluation, [50] * len(evaluation.per_class), held_out))


def test_the_verdict_needs_no_plotting_library():
    code = "import sys, tailwise.report.findings; print({'matplotlib', 'jinja2'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_strong_model():
    text = build_text(build_evaluation(make_cells([190, 190, 190], 200, 0.95), "abc"))
    assert "over its 3 classes, the model finds 95%" in text
    assert "measured on 600 test images." in text
    assert "rely on 3 of the 3 classes: a, b and c." in text
    assert "its probabilities match" in text
    assert len(text.splitlines()) == 3


def test_few_groups_earn_no_trust():
    text = build_text(build_evaluation(make_cells([210, 210], 210), "ab", group_size=30))
    assert "420 test images in 14 independent groups" in text
    assert "rely on" not in text
    assert "2 classes have too few independent images to judge" in text
    assert "too few independent images to tell" in text


def test_the_verdict_names_the_classes_that_it_leaves_out():
    causes = {"c": "not held out", "d": "not held out", "e": "seen in training", "f": "unreadable"}
    text = build_text(
        build_evaluation(make_cells([18, 16], 20), "abcdef", unmeasured_causes=causes)
    )
    assert "over 2 of its 6 classes, the model finds 85%" in text
    assert "2 classes with too few independent images to hold any out: c and d." in text
    assert "1 class with only images seen in training: e." in text
    assert "1 class with no readable images: f." in text


def test_the_worst_classes_are_those_with_the_lowest_recall():
    cells = [(0, 0, 52, 0.5), (0, 1, 165, 0.5), *((label, 0, label, 0.5) for label in range(1, 6))]
    assert (
        "It does worst on f (0%, 0 of 5), e (0%, 0 of 4) and d (0%, 0 of 3). "
        "2 more classes are also at 0%."
    ) in build_text(build_evaluation(cells, "abcdef"))


def test_a_constant_prediction_is_not_called_reliable():
    text = build_text(build_evaluation([(0, 0, 900, 0.9), (1, 0, 100, 0.9)], "ab"))
    assert "rely on" not in text
    assert "at least 80% of a, but often gives that label to other classes" in text
    assert "has not shown that it beats guessing, which finds 50%" in text


def test_training_images_among_the_scored_are_stated():
    evaluation = build_evaluation(make_cells([6, 6], 10), "ab")
    as_given = build_evaluation(make_cells([16, 16], 20), "ab")
    text = build_text(replace(evaluation, seen_in_training=20, metrics_as_given=as_given))
    assert "20 images were left out as seen in training" in text
    assert "On all 40 images as given, the figure is 80%" in text
    assert "could not be recognised" in build_text(replace(evaluation, seen_in_training=None))
    assert "7 training images were scored by" in build_text(replace(evaluation, out_of_fold=7))
    assert "3 scored images repeat a training" in build_text(replace(evaluation, duplicates_kept=3))
    assert "training" not in build_text(evaluation)


@pytest.mark.parametrize(
    ("held_out_hits", "expected"), [(94, "another source"), (10, "easier"), (44, None)]
)
def test_only_a_gap_beyond_the_intervals_is_reported(held_out_hits, expected):
    held_out = build_evaluation(make_cells([held_out_hits] * 3, 100), "abc", split="held-out")
    text = build_text(build_evaluation(make_cells([38] * 3, 100), "abc"), held_out)
    assert (f"Held-out training images gave {held_out_hits}%" in text) == bool(expected)
    assert not expected or expected in text


def test_the_training_fit_is_not_presented_as_a_score():
    text = build_text(build_evaluation(make_cells([300, 300], 300, 1.0), "ab", split="train"))
    assert text.startswith("This is the training fit, not a score")
    assert not any(claim in text for claim in ("rely on", "interval", "probabilities"))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (make_cells([120, 120], 200, 0.9), "too sure of itself: its probabilities are off by 30"),
        (make_cells([180, 180], 200, 0.6), "more often right than it claims"),
        (make_cells([75, 75], 100, 0.9) + make_cells([75, 75], 100, 0.6), "not sure enough"),
        (make_cells([7, 7], 10, 0.8), "too few images to tell"),
        (make_cells([56, 56], 100, 0.5), "off by 6 in 100 on average, which chance could explain"),
        ([(0, 0, 900, 0.6), (1, 1, 50, 0.6)], "another mix of classes"),
    ],
)
def test_the_statement_on_probabilities(cells, expected):
    assert expected in build_text(build_evaluation(cells, "ab"))


def test_one_miss_is_never_rounded_to_all():
    assert "finds >99% of" in build_text(build_evaluation(make_cells([999, 1000], 1000), "ab"))


@given(
    st.lists(
        st.tuples(st.integers(0, 3), st.integers(0, 3), st.integers(1, 40), st.floats(0.3, 1)),
        min_size=1,
    ),
    st.integers(1, 9),
)
def test_the_first_class_named_as_worst_has_the_lowest_recall(cells, group_size):
    evaluation = build_evaluation(cells, "wxyz", group_size=group_size)
    recalls = {name: s.recall for name, s in evaluation.per_class.items() if s.support}
    worst_name = build_text(evaluation).partition("does worst on ")[2][:1]
    lowest = min(recalls.values())
    assert recalls.get(worst_name) == (lowest if lowest < 0.8 else None)
