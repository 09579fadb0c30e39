import json

import numpy as np
import pytest

from tests.samples import create_random_ranking
from ticrl import InputError, Scheduler
from ticrl.curriculum.base import DifficultyRanking, TrainingProgress
from ticrl.curriculum.policy import Policy
from ticrl.curriculum.schedules import SCHEDULE_NAMES, PacingConfig, create_schedule
from ticrl.curriculum.state import PolicyConfig, RoundMetrics

RANKING = create_random_ranking(np.arange(400) % 4, label_noise=0.2)
INCREASING_POLICY = Policy(
    {"0.weight": np.zeros((1, 8), "f4"), "0.bias": np.array([20], "f4")},
    PolicyConfig(start=0.5, max_step=0.1),
    rounds=4,
)
LOSSES = np.linspace(2, 0, 400, dtype="f4")


def plan_rounds(name, val_losses=(1, 1, 1, 1)):
    pacing = PacingConfig(start=0.2, ramp=0.8, margin=0.05)
    schedule = create_schedule(
        name, RANKING, policy=INCREASING_POLICY, pacing=pacing, rounds=4, seed=0
    )
    plans = []
    for index, loss in enumerate(val_losses):
        plans.append(
            schedule.plan_round(TrainingProgress(index, (0, 0.3, 0.64, 0.9)[index], LOSSES))
        )
        schedule.observe(RoundMetrics(1, loss, 0.5, 0.5))
    return plans


@pytest.mark.parametrize(
    ("name", "expected_fractions"),
    [
        ("standard", [1, 1, 1, 1]),
        ("subset", [0.8] * 4),
        ("resample", [0.8] * 4),
        ("linear", [0.2, 0.5, 0.84, 1]),
        ("step", [0.2, 0.4, 0.8, 1]),
        ("root", [0.2, 0.632, 0.899, 1]),
        ("self-paced", [0.2, 0.5, 0.84, 1]),
        ("acl", [0.2, 0.5, 0.84, 1]),
        ("ceiling", [0.2, 0.406, 0.64, 0.75]),
        ("hold", [0.5] * 4),
        ("agent", [0.5, 0.6, 0.7, 0.8]),
        ("random-order", [0.5, 0.6, 0.7, 0.8]),
    ],
)
def test_selected_fraction_in_each_round(name, expected_fractions):
    assert [plan.mask.mean() for plan in plan_rounds(name)] == pytest.approx(
        expected_fractions, abs=0.011
    )


def test_selection_criterion_of_each_schedule():
    def get_selected_mean(values, name, index):
        return values[plan_rounds(name)[index].mask].mean()

    assert get_selected_mean(RANKING.inclusion_threshold, "agent", 0) == pytest.approx(0.255)
    assert get_selected_mean(RANKING.inclusion_threshold, "random-order", 0) == pytest.approx(
        0.5, abs=0.05
    )
    assert get_selected_mean(LOSSES, "self-paced", 0) < 0.3
    assert get_selected_mean(RANKING.inclusion_threshold, "acl", 0) < 0.15
    assert get_selected_mean(LOSSES, "acl", 2) < get_selected_mean(LOSSES, "linear", 2) - 0.05
    assert np.array_equal(*(plan.mask for plan in plan_rounds("subset")[:2]))
    assert not np.array_equal(*(plan.mask for plan in plan_rounds("resample")[:2]))


def test_ema_threshold_follows_the_validation_loss():
    thresholds = [plan.threshold for plan in plan_rounds("ema", (1, 0.5, 3, 1))]
    assert thresholds == pytest.approx([0.2, 0.45, 0.7, 0.45])


def test_infobatch_preserves_the_expected_gradient_and_ends_on_all_samples():
    first, *_, last = plan_rounds("infobatch")
    is_prunable = LOSSES.mean() > LOSSES
    assert first.mask[~is_prunable].all()
    assert (first.mask * first.weights)[is_prunable].mean() == pytest.approx(1, abs=0.2)
    assert last.mask.all()
    assert (last.weights == 1).all()


def test_second_action_skips_the_easiest_samples_and_is_rejected_by_scheduler():
    weights = {"0.weight": np.zeros((2, 8), "f4"), "0.bias": np.array([0, 20], "f4")}
    policy = Policy(weights, PolicyConfig(start=0.5, actions=2), rounds=4)
    schedule = create_schedule(
        "agent", RANKING, policy=policy, pacing=PacingConfig(), rounds=4, seed=0
    )
    schedule.observe(RoundMetrics(1, 1, 0.5, 0.5))
    selected = RANKING.inclusion_threshold[
        schedule.plan_round(TrainingProgress(1, 0.25, LOSSES)).mask
    ]
    assert np.unique(selected) == pytest.approx([0.01, 0.46, 0.47, 0.48, 0.49, 0.5])
    with pytest.raises(InputError, match="two actions"):
        Scheduler(policy)


def test_every_class_is_selected_at_any_threshold():
    ranking = DifficultyRanking(np.array([0.3, 0.2, 0.9, 0.8]), np.array([0, 0, 1, 1]))
    assert ranking.select_by_threshold(0.001).mask.tolist() == [False, True, False, True]


@pytest.mark.parametrize("name", SCHEDULE_NAMES)
def test_state_dict_restores_the_schedule(name):
    original, restored = (
        create_schedule(
            name, RANKING, policy=INCREASING_POLICY, pacing=PacingConfig(), rounds=4, seed=0
        )
        for _ in range(2)
    )
    original.observe(RoundMetrics(1, 1, 0.5, 0.5))
    restored.load_state_dict(json.loads(json.dumps(original.state_dict())))
    for schedule in (original, restored):
        schedule.observe(RoundMetrics(1, 2, 0.5, 0.5))
    progress = TrainingProgress(2, 0.5, LOSSES)
    assert np.array_equal(restored.plan_round(progress).mask, original.plan_round(progress).mask)
    assert restored.state_dict() == original.state_dict()
