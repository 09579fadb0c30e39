import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ticrl.curriculum.shuffling import ShuffledIndexStream
from ticrl.data.label_noise import inject_label_noise
from ticrl.random_streams import create_rng

masks = st.lists(st.booleans(), min_size=1, max_size=30).filter(any).map(np.array)


def take_epochs(size, epoch_count, **kwargs):
    stream = ShuffledIndexStream(size, seed=0, **kwargs)
    return stream.take_indices(np.ones(size, bool), epoch_count * size).reshape(epoch_count, size)


@settings(derandomize=True, deadline=None)
@given(masks, st.lists(st.integers(0, 40), min_size=1, max_size=6), st.integers(0, 99))
def test_selected_indices_are_drawn_evenly_for_any_round_sizes(mask, counts, seed):
    position, indices = 0, []
    for count in counts:
        # Each round starts from the saved position alone, as after a restart.
        stream = ShuffledIndexStream(len(mask), seed, position)
        indices += stream.take_indices(mask, count).tolist()
        position = stream.position

    assert indices == ShuffledIndexStream(len(mask), seed).take_indices(mask, sum(counts)).tolist()
    view_counts = np.bincount(np.array(indices, int), minlength=len(mask))
    assert view_counts[~mask].sum() == 0
    assert np.ptp(view_counts[mask]) <= 1


def test_each_epoch_has_a_different_permutation():
    first, second = take_epochs(50, 2)
    assert sorted(first) == sorted(second) == list(range(50))
    assert first.tolist() != second.tolist()


def test_large_epochs_are_complete_and_uncorrelated():
    size = 100_000
    epochs = take_epochs(size, 3)
    first, second = np.argsort(epochs[:2])
    assert (np.sort(epochs[2]) == np.arange(size)).all()
    assert abs(np.corrcoef([np.arange(size), first, second]) - np.eye(3)).max() < 0.02
    # By chance, about 480 pairs of samples share a batch of 32 in both epochs.
    _, counts = np.unique(first // 32 * size + second // 32, return_counts=True)
    assert (counts * (counts - 1) // 2).sum() < 1000


def test_shuffle_is_independent_of_label_flips():
    labels = np.arange(2560) % 16
    is_flipped = inject_label_noise(labels, 0.3, 16, create_rng("label_noise", 0)) != labels

    def get_max_batch_noise(**kwargs):
        return is_flipped[take_epochs(len(labels), 10, **kwargs)].reshape(-1, 32).mean(1).max()

    assert get_max_batch_noise() < 0.7
    # The format 1 shuffle has the collision, which shows that this test detects it.
    assert get_max_batch_noise(version=1) == 1


@pytest.mark.parametrize(
    ("size", "expected"),
    [(1 << 16, [[30033, 34725], [19706, 37159]]), (100_000, [[22131, 39363], [51781, 13586]])],
)
def test_format_1_shuffle_is_reproduced(size, expected):
    assert take_epochs(size, 2, version=1)[:, :2].tolist() == expected
