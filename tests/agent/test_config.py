import pytest

from ticrl import InputError
from ticrl.agent.config import RewardConfig
from ticrl.curriculum.state import RoundMetrics
from ticrl.workflows.config import resolve_config
from ticrl.workflows.train_agent import extract_agent_run_config


@pytest.mark.parametrize(
    ("schedule", "val_weight"), [("linear", 0.25), ("constant", 0.5), ("cosine", 0.146447)]
)
def test_paper_reward_weights_relative_loss_decreases(schedule, val_weight):
    previous, config = RoundMetrics(2, 2, 0, 0), RewardConfig(schedule=schedule)
    reward = config.compute_reward(previous, RoundMetrics(1, 1.5, 0, 0), 0.2, 0.25)
    assert reward == pytest.approx((1 - val_weight) * 0.5 + val_weight * 0.25, abs=1e-5)
    assert config.compute_reward(previous, RoundMetrics(3, 3, 0, 0), 0.2, 0.25) == 0


def test_telescoping_reward_is_antisymmetric_and_charges_for_coverage():
    high, low = RoundMetrics(1, 1, 0, 0.6), RoundMetrics(2, 2, 0, 0.4)
    compute_reward = RewardConfig(schedule="telescoping", cost=0.1).compute_reward
    assert compute_reward(high, low, 1, 1) == -compute_reward(low, high, 1, 1) == pytest.approx(-2)
    assert compute_reward(high, high, 0.5, 1) == pytest.approx(-0.5)


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_overrides_equal_resolving_all_settings(preset):
    settings = {"preset": preset, "classifier.model": "cnn"}
    overrides = {"agent.control.max_step": 0.2, "learner.epochs": 3, "measurer.weights": [1] * 5}
    base_config = extract_agent_run_config(resolve_config(settings))

    expected = extract_agent_run_config(resolve_config(settings | overrides))
    assert base_config.with_overrides(overrides).model_dump() == expected.model_dump()
    with pytest.raises(InputError, match=r"noise\.theta = 2"):
        base_config.with_overrides({"noise.theta": 2})
