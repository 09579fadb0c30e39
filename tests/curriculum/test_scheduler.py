import math

import numpy as np
import pytest

import ticrl
from tests.clusters import run_python
from ticrl.curriculum.policy import Policy
from ticrl.curriculum.state import PolicyConfig, RoundMetrics, SchedulerState
from ticrl.storage.serialization import TensorFormat, dump_tensors

METRICS = {"train_loss": 1.0, "val_loss": 1.2, "train_accuracy": 0.6, "val_accuracy": 0.5}


def create_constant_policy(bias, **config):
    weights = {"0.weight": np.zeros((1, 8), "f4"), "0.bias": np.array([bias], "f4")}
    return Policy(weights, PolicyConfig(**config), rounds=10)


def test_default_policy_imports_no_torch_ray_or_pandas():
    program = (
        f"import sys, ticrl; print(ticrl.Scheduler.load().step(**{METRICS}));"
        "print([name for name in ('torch', 'ray', 'pandas') if name in sys.modules])"
    )
    threshold, imported_modules = run_python("-c", program).stdout.splitlines()
    assert 0 < float(threshold) <= 1
    assert imported_modules == "[]"


def test_paper_observation_and_threshold_clipping():
    config = PolicyConfig(state="paper")
    state = SchedulerState(0.995, total_rounds=10).apply_action(0.01, RoundMetrics(3, 3, 0, 0))
    observation = state.build_observation(RoundMetrics(2.0, 2.5, 0.3, 0.2), config)
    assert observation == pytest.approx([1, 0.005, 1, 2.0, 2.5, 0.3, 0.2, 1])
    assert (
        SchedulerState(0.005, 10).apply_action(-0.01, RoundMetrics(1, 1, 0, 0)).threshold == 0.001
    )


def test_relative_observation_is_invariant_to_loss_scale_and_round_count():
    def build_observation(loss_scale, rounds):
        state = SchedulerState(0.5, rounds, round_index=rounds // 2, initial_val_loss=loss_scale)
        return state.build_observation(
            RoundMetrics(0.4 * loss_scale, 0.6 * loss_scale, 0.8, 0.7), PolicyConfig()
        )

    assert build_observation(math.log(2), 10) == pytest.approx(
        build_observation(math.log(100), 200)
    )


@pytest.mark.parametrize("rounds", [5, 10, 40])
def test_threshold_range_is_independent_of_round_count(rounds):
    scheduler = ticrl.Scheduler(
        create_constant_policy(-20, max_step=0.05), rounds=rounds, start=0.9
    )
    assert [scheduler.step(**METRICS) for _ in range(rounds)][-1] == pytest.approx(0.4)


def test_restored_scheduler_returns_the_same_threshold():
    first, second = (ticrl.Scheduler.load(label_noise=0.3) for _ in range(2))
    first.step(**METRICS)
    second.load_state_dict(first.state_dict())
    assert first.step(**METRICS) == second.step(**METRICS)


@pytest.mark.parametrize(
    "invalid_metric",
    [{"val_loss": math.nan}, {"train_loss": -1}, {"val_accuracy": 85}, {"val_loss": None}],
)
def test_invalid_metric_is_named_and_leaves_the_state_unchanged(invalid_metric):
    scheduler = ticrl.Scheduler.load()
    before = scheduler.state_dict()
    with pytest.raises(ticrl.InputError, match=next(iter(invalid_metric))):
        scheduler.step(**METRICS | invalid_metric)
    assert scheduler.state_dict() == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (create_constant_policy(1).to_bytes()[:-3], "safetensors file"),
        (create_constant_policy(math.nan).to_bytes(), "not finite"),
        (dump_tensors({}, TensorFormat("model", 1), {}), "not a TiCRL policy"),
        (dump_tensors({}, TensorFormat("policy", 99), {}), "newer TiCRL"),
    ],
)
def test_invalid_policy_file_is_rejected(tmp_path, content, message):
    (tmp_path / "policy").write_bytes(content)
    with pytest.raises(ticrl.InputError, match=message):
        ticrl.Scheduler.load(tmp_path / "policy")
