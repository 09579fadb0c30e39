import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.policies import create_random_policy, draw_random_metrics
from ticrl import CurriculumSampler, InputError, Scheduler
from ticrl.curriculum.sampler_ranks import Ranks

POLICY = create_random_policy(1)
ROWS = [(index, index % 2) for index in range(40)]
deterministic = settings(derandomize=True, deadline=None, max_examples=40)
scores_and_labels = st.tuples(st.floats(allow_nan=False), st.integers(0, 4))
datasets = st.lists(scores_and_labels, min_size=1, max_size=40)
thresholds = st.floats(0.001, 1)


def create_sampler(rows, start=0.5, **kwargs):
    scores, labels = zip(*rows, strict=True)
    scheduler = Scheduler(POLICY, rounds=4, start=start)
    return CurriculumSampler(rows, scores, labels=labels, scheduler=scheduler, **kwargs)


def run_round(sampler):
    indices = list(sampler)
    sampler.step(**draw_random_metrics(np.random.default_rng(sampler.round)))
    return indices


@deterministic
@given(datasets, thresholds, st.integers(1, 90))
def test_rounds_have_fixed_length_and_select_the_easiest_of_each_class(rows, start, views):
    sampler = create_sampler(rows, start, views_per_round=views)
    scores, labels = np.array(rows).T
    for _ in range(3):
        mask, threshold = np.isin(np.arange(len(rows)), sampler.selected()), sampler.threshold
        for in_class in (labels == label for label in set(labels)):
            selected, excluded = scores[in_class & mask], scores[in_class & ~mask]
            assert len(selected) == max(1, int((threshold + 1e-9) * in_class.sum()))
            assert selected.max() <= excluded.min(initial=np.inf)
        counts = np.bincount(run_round(sampler), minlength=len(rows))
        assert counts.sum() == counts[mask].sum() == len(sampler) == views
        assert np.ptp(counts[mask]) <= 2


@deterministic
@given(datasets, thresholds, st.integers(2, 5))
def test_rank_shards_interleave_to_the_single_process_order(rows, start, world_size):
    def gather_states(state):
        return [state] * world_size

    shards = [
        list(create_sampler(rows, start, ranks=Ranks(rank, world_size, gather_states)))
        for rank in range(world_size)
    ]
    padded_length = -(-len(rows) // world_size) * world_size
    expected = list(create_sampler(rows, start, views_per_round=padded_length))
    assert np.transpose(shards).ravel().tolist() == expected


@deterministic
@given(datasets, thresholds, st.integers(0, 3), st.booleans())
def test_resume_from_json_between_or_within_rounds(rows, start, round_count, mid_round):
    reference, interrupted, resumed = (create_sampler(rows, start, seed=seed) for seed in (7, 7, 8))
    expected = [run_round(reference) for _ in range(5)]
    for _ in range(round_count):
        run_round(interrupted)
    if mid_round:
        next(iter(interrupted))
    resumed.load_state_dict(json.loads(json.dumps(interrupted.state_dict())))
    resumed.rewind()
    assert [run_round(resumed) for _ in range(round_count, 5)] == expected[round_count:]
    assert resumed.state_dict() == reference.state_dict()


def test_format_1_state_keeps_its_shuffle_across_checkpoints():
    first, second = create_sampler(ROWS, start=1), create_sampler(ROWS, start=1)
    assert first.state_dict()["format_version"] == 2
    first.load_state_dict(first.state_dict() | {"format_version": 1})
    assert list(first) == np.random.default_rng((0, 0)).permutation(40).tolist()
    second.load_state_dict(first.state_dict())
    assert list(second) == np.random.default_rng((0, 1)).permutation(40).tolist()


def test_iterations_differ_without_step_and_unused_iterators_have_no_effect():
    sampler = create_sampler(ROWS)
    iter(sampler)
    assert list(sampler) == list(create_sampler(ROWS)) != list(sampler)


def test_ties_do_not_favor_low_indices():
    assert create_sampler([(1, 0)] * 40).selected().max() >= 20


def test_incompatible_state_is_rejected():
    with pytest.raises(InputError, match="other scores"):
        create_sampler(ROWS).load_state_dict(create_sampler(ROWS[::-1]).state_dict())
    with pytest.raises(InputError, match="format_version is None"):
        create_sampler(ROWS).load_state_dict({})


def test_world_size_change_after_len_is_rejected(monkeypatch):
    sampler = create_sampler(ROWS)
    assert len(sampler) == 40
    monkeypatch.setattr(
        "ticrl.curriculum.sampler.get_process_group_ranks", lambda: Ranks(0, 2, list)
    )
    with pytest.raises(InputError, match="Initialize the process group before"):
        list(sampler)


@pytest.mark.parametrize(
    "name, value", [("views_per_round", 0), ("views_per_round", 2.5), ("seed", -1), ("rounds", 3)]
)
def test_error_names_the_invalid_argument(name, value):
    with pytest.raises(InputError, match=name):
        create_sampler(ROWS, **{name: value})


def test_rounds_is_required():
    with pytest.raises(InputError, match="Pass rounds="):
        CurriculumSampler([0], [0], labels=[0])
