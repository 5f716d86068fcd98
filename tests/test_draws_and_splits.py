import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailwise import ConfigError
from tailwise.data.dataset import ImageSet, Source
from tailwise.data.imbalance import compute_imbalanced_counts, draw_imbalanced
from tailwise.data.readers.sources import read_data
from tailwise.data.splits import NEVER_HELD_OUT, assign_folds, compute_group_ids, subsample_groups


@pytest.mark.parametrize(
    ("largest", "classes", "totals"),
    [
        (5000, 10, [12_406, 13_996, 20_431]),
        (500, 100, [10_847, 12_608, 19_573]),
        (500, 200, [21_549, 25_082, 39_072]),
    ],
)
def test_published_totals(largest, classes, totals):
    assert [
        sum(compute_imbalanced_counts(f"lt:{r}", largest, classes)) for r in (100, 50, 10)
    ] == totals


def test_published_counts():
    assert compute_imbalanced_counts("lt:100", 5000, 10) == [
        5000,
        2997,
        1796,
        1077,
        645,
        387,
        232,
        139,
        83,
        50,
    ]
    assert sum(compute_imbalanced_counts("step:100", 500, 100)) == 25_250


def test_the_standard_subset_of_cifar_10(cifar10):
    images = read_data(cifar10).splits["train"]
    rows = draw_imbalanced(images, "lt:100").rows - images.rows[0]
    assert rows[:5].tolist() == [4030, 38518, 48266, 45556, 6312]
    assert rows[-50:-45].tolist() == [22220, 38393, 22240, 25393, 19625]
    assert rows.sum() == 309_748_569


@pytest.mark.parametrize("spec", ["lt", "lt:0.5", "exp:10", "lt:nan", "100"])
def test_a_bad_imbalance_names_the_flag(spec):
    with pytest.raises(ConfigError, match="--imbalance"):
        compute_imbalanced_counts(spec, 10, 2)


@given(
    st.lists(st.integers(0, 5), min_size=2, max_size=80),
    st.sampled_from(["lt", "step"]),
    st.integers(1, 200),
)
def test_a_draw_is_a_fixed_subset_with_every_class(labels, shape, ratio):
    images = ImageSet.from_labels(Source(bytes, str), labels)
    drawn = draw_imbalanced(images, f"{shape}:{ratio}")
    assert len(set(drawn.rows)) == len(drawn)
    assert (drawn.labels == images.labels[drawn.rows]).all()
    assert drawn.counts.min() >= 1
    assert (drawn.rows == draw_imbalanced(images, f"{shape}:{ratio}").rows).all()


def make_digests(keys):
    return np.array([hashlib.md5(str(key).encode()).digest() for key in keys], dtype="S16")


# Each row is an image's label, its pixel content and its declared group.
tables = st.lists(
    st.tuples(st.integers(0, 3), st.integers(0, 60), st.sampled_from(["", "", "", "a", "b", "c"])),
    min_size=1,
    max_size=40,
)


def assign_table_folds(table, fold_count, seed):
    labels, contents, groups = (np.array(column) for column in zip(*table, strict=True))
    group_ids = compute_group_ids(contents, groups)
    digests = make_digests(contents)
    fold_ids = assign_folds(labels, group_ids, fold_count, seed, digests)
    subsample = subsample_groups(np.flatnonzero(fold_ids == 0), labels, group_ids, 2, seed, digests)
    return fold_ids, np.isin(np.arange(len(table)), subsample)


@given(tables, st.integers(2, 5), st.integers(0, 9))
def test_folds_keep_groups_whole_and_a_training_image_of_every_class(table, fold_count, seed):
    labels, contents, groups = (np.array(column) for column in zip(*table, strict=True))
    fold_ids, is_subsampled = assign_table_folds(table, fold_count, seed)
    assert fold_ids.max() < fold_count
    for is_held_out in [*(fold_ids == fold for fold in range(fold_count)), is_subsampled]:
        assert set(labels[~is_held_out]) == set(labels)
        assert not set(contents[is_held_out]) & set(contents[~is_held_out])
        assert not set(groups[is_held_out]) & set(groups[~is_held_out]) - {""}


@given(tables, st.integers(2, 5), st.integers(0, 9))
def test_the_order_of_the_data_changes_no_fold(table, fold_count, seed):
    order = np.random.default_rng(seed).permutation(len(table))
    expected = assign_table_folds(table, fold_count, seed)
    actual = assign_table_folds([table[index] for index in order], fold_count, seed)
    assert (np.array(actual) == np.array(expected)[:, order]).all()


@pytest.mark.parametrize("seed", range(5))
def test_a_new_image_moves_at_most_one_image_per_fold_boundary(seed):
    table = [(index % 3, index, "") for index in range(1001)]
    before, _ = assign_table_folds(table[:-1], 5, seed)
    after, _ = assign_table_folds(table, 5, seed)
    assert (before != after[:-1]).sum() <= 4


def test_folds_share_each_class_evenly():
    labels = np.repeat([0, 1, 2], [50, 10, 1])
    fold_ids = assign_folds(labels, np.arange(61), 5, 0, make_digests(range(61)))
    assert all(np.bincount(labels[fold_ids == fold]).tolist() == [10, 2] for fold in range(5))
    assert fold_ids[-1] == NEVER_HELD_OUT


def test_a_common_class_fills_the_folds_that_mixed_groups_leave_short():
    # Groups "a" and "b" put ten images of class 0 into two folds; 30 free ones fill the others.
    table = [(1, 100, "a"), (1, 101, "b")]
    table += [(0, index, "a" if index < 10 else "b" if index < 20 else "") for index in range(50)]
    fold_ids, _ = assign_table_folds(table, 5, 0)
    assert np.bincount(fold_ids[2:]).tolist() == [10] * 5


@pytest.mark.parametrize(("copy_count", "expected_sizes"), [(1, [100] * 4), (20, [100, 300])])
def test_only_many_duplicates_merge_large_declared_groups(copy_count, expected_sizes):
    sites = np.repeat(list("abcd"), 100).astype(object)
    duplicate_ids = np.arange(400)
    duplicate_ids[100 : 100 + copy_count] = duplicate_ids[200 : 200 + copy_count] = range(
        copy_count
    )
    assert sorted(np.bincount(compute_group_ids(duplicate_ids, sites))) == expected_sizes


def test_the_seed_changes_which_images_share_a_fold():
    table = [(0, index, "") for index in range(100)]
    first, second = (assign_table_folds(table, 5, seed)[0] for seed in (0, 1))
    assert len(set(second[first == 0])) > 2
