import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ticrl.data.deduplication import find_first_equal_index
from ticrl.data.splits import SPLIT_FRACTIONS, TEST, TRAIN, UNASSIGNED, VAL, split_groups

deterministic = settings(derandomize=True, database=None, deadline=None)
seeds = st.integers(0, 2**32)


def compute_splits(labels, group_ids=None, fixed_splits=None, seed=0, with_test=True):
    labels = np.asarray(labels)
    group_ids = (
        np.arange(len(labels))
        if group_ids is None
        else find_first_equal_index(np.asarray(group_ids))
    )
    fixed_splits = (
        np.full(len(labels), UNASSIGNED) if fixed_splits is None else np.asarray(fixed_splits)
    )
    keys = pd.Series(range(len(labels))).astype("str")
    return split_groups(
        labels, group_ids, fixed_splits, seed=seed, with_test=with_test, content_keys=keys
    )


@deterministic
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 20)), min_size=1, max_size=80), seeds)
def test_groups_are_not_divided_and_every_class_is_in_train(rows, seed):
    labels, group_ids = np.array(rows).T
    splits = compute_splits(labels, group_ids, seed=seed)
    assert (pd.Series(splits).groupby(group_ids).nunique() == 1).all()
    assert set(labels[splits == TRAIN]) == set(labels)
    np.testing.assert_array_equal(splits, compute_splits(labels, group_ids, seed=seed))


@deterministic
@given(st.lists(st.integers(1, 14), min_size=1, max_size=5), seeds)
def test_small_classes_are_repaired(sizes, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    splits = compute_splits(labels, seed=seed)
    for label, size in enumerate(sizes):
        counts = np.bincount(splits[labels == label], minlength=3)
        assert counts[TRAIN] >= size / (2 if size < 10 else 3) or size == 3
        assert counts.all() or size < 5
    # Each class keeps one training page, and validation is filled before test.
    assert set(splits) == set([TRAIN, VAL, TEST][: 1 + len(labels) - len(sizes)])


@deterministic
@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 15), st.integers(-1, 2)), min_size=1),
    st.booleans(),
)
def test_fixed_splits_are_preserved_and_propagate_within_groups(rows, with_test):
    labels, group_ids, fixed_splits = np.array(rows).T
    splits = compute_splits(labels, group_ids, fixed_splits, with_test=with_test)
    np.testing.assert_array_equal(
        splits[fixed_splits != UNASSIGNED], fixed_splits[fixed_splits != UNASSIGNED]
    )
    allowed = {TRAIN, VAL, TEST} if with_test else {TRAIN, VAL}
    for index in np.flatnonzero(fixed_splits == UNASSIGNED):
        splits_in_group = set(fixed_splits[group_ids == group_ids[index]]) & allowed
        assert splits[index] in ({max(splits_in_group)} if splits_in_group else allowed)


def test_seed_changes_split():
    assert (compute_splits([0] * 50, seed=0) != compute_splits([0] * 50, seed=1)).any()


def test_group_with_most_pages_of_a_class_goes_to_train():
    for seed in range(10):
        splits = compute_splits([0] * 100, [0] * 70 + list(range(1, 31)), seed=seed)
        assert (splits[:70] == TRAIN).all()
        assert set(splits[70:]) == {TRAIN, VAL, TEST}


def test_mixed_class_groups_preserve_fractions():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 8, 50_000)
    fractions = pd.crosstab(
        labels, compute_splits(labels, rng.integers(0, 9000, 50_000)), normalize="index"
    )
    assert np.abs(fractions.to_numpy() - SPLIT_FRACTIONS).max() < 0.025


@pytest.mark.parametrize("with_test", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_added_and_relabeled_files_move_no_page(seed, with_test):
    rng = np.random.default_rng(seed)
    group_ids = np.repeat(np.arange(240), rng.integers(1, 4, 240))
    labels, new_labels = rng.integers(0, 4, (2, 240))[:, group_ids]
    count = np.count_nonzero(group_ids < 200)
    before = compute_splits(labels[:count], group_ids[:count], seed=seed, with_test=with_test)
    after = compute_splits(new_labels, group_ids, seed=seed, with_test=with_test)
    np.testing.assert_array_equal(after[:count], before)


def test_validation_is_a_fifth_of_a_given_training_split():
    fixed_splits = np.repeat([UNASSIGNED, TEST], 10_000)
    splits = compute_splits(np.arange(20_000) % 4, fixed_splits=fixed_splits, with_test=False)
    assert np.bincount(splits) == pytest.approx([8000, 2000, 10_000], abs=120)


@deterministic
@given(seeds)
def test_repair_moves_only_pages_of_the_small_class(seed):
    splits = compute_splits([0] * 200 + [1] * 5, seed=seed)
    np.testing.assert_array_equal(splits[:200], compute_splits([0] * 200, seed=seed))
    assert np.bincount(splits[200:]).tolist() == [3, 1, 1]


def test_split_of_each_version_is_fixed():
    labels, fixed_splits = np.arange(20) % 2, np.full(20, UNASSIGNED)
    version_1 = split_groups(labels, np.arange(20), fixed_splits, seed=0, with_test=True)
    assert "".join(map(str, version_1)) == "11002220020000100100"
    assert "".join(map(str, compute_splits(labels))) == "00000211022000000020"
