import pytest
import torch

from ticrl.agent.learner import ActorCritic
from ticrl.curriculum.state import PolicyConfig, RoundMetrics, SchedulerState


@pytest.mark.parametrize("state_name", ["relative", "paper"])
@pytest.mark.parametrize(("threshold", "action"), [(1, 1), (0.97, 1), (0.03, -1), (0.5, -0.5)])
def test_critic_input_is_clipped_like_scheduler_threshold(state_name, threshold, action):
    config, metrics = PolicyConfig(state=state_name, max_step=0.1), RoundMetrics(1, 1, 0.5, 0.5)
    module = ActorCritic(model_config={"policy_config": config, "hidden_size": 4, "seed": 0})
    state = SchedulerState(threshold, 10)
    observations = torch.from_numpy(state.build_observation(metrics, config))[None]

    # With the identity as the critic, `compute_q` returns the critic's inputs.
    (inputs,) = module.compute_q(torch.nn.Identity(), observations, torch.tensor([[action]]))

    next_state = state.apply_action(config.max_step * action, metrics)
    expected_change = next_state.drift if state_name == "relative" else state.last_change
    expected = [4 * next_state.threshold - 2, 4 * expected_change]
    assert inputs[:2].tolist() == pytest.approx(expected, abs=1e-6)
