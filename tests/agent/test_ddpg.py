from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm

from tests.agent.toy_env import INITIAL_THRESHOLD, ROUND_COUNT, create_toy_config
from ticrl.agent.config import AgentConfig, ExplorationConfig
from ticrl.agent.env import evaluate_policy
from ticrl.agent.trainer import AgentTrainer, select_by_actor_loss
from ticrl.curriculum.policy import Policy
from ticrl.curriculum.state import PolicyConfig
from ticrl.runtime.resources import WorkerPoolSpec
from ticrl.storage.directory import Directory
from ticrl.storage.serialization import load_checkpoint, save_checkpoint

pytestmark = pytest.mark.usefixtures("ray_cluster")


def open_trainer(env_config, noise=None, pool=None, **settings):
    config = AgentConfig(**{"cycles": 8, "validation_cycles": 1} | settings)
    return closing(AgentTrainer(env_config, config, noise or ExplorationConfig(), 0, pool))


def evaluate_actor(actor, env_config):
    return evaluate_policy(env_config, Policy(actor, env_config.policy_config, ROUND_COUNT), seed=0)


@pytest.mark.parametrize("optimal_threshold", [0.2, 0.8])
def test_agent_learns_optimal_threshold(optimal_threshold):
    # A constant 0.5 gives accuracy 0.70, saturating at a bound 0.83, and the optimal policy 0.95.
    # With the default action_penalty, a slower policy would be optimal.
    env_config = create_toy_config(optimal_threshold=optimal_threshold)
    with open_trainer(env_config, cycles=80, action_penalty=0.002) as trainer:
        while not trainer.finished:
            trainer.step()
    assert isinstance(trainer.algorithm, Algorithm)
    assert evaluate_actor(trainer.get_best_actor(), env_config) > 0.92


def test_best_actor_is_selected_instead_of_latest():
    env_config = create_toy_config(optimal_threshold=0.8)
    with open_trainer(env_config, cycles=20) as trainer:
        for _ in range(4):
            trainer.step()
        # With an unreachable optimum, every later actor scores lower than the first four.
        env_config.episode_factory.optimal_threshold = 5.0
        while not trainer.finished:
            trainer.step()
        latest_actor = trainer.algorithm.get_actor_weights()
    best_row = trainer.get_history().query("chosen").iloc[0]

    assert best_row["iteration"] <= 4
    assert not np.array_equal(trainer.get_best_actor()["2.weight"], latest_actor["2.weight"])
    accuracy = evaluate_actor(trainer.get_best_actor(), create_toy_config(optimal_threshold=0.8))
    assert accuracy == pytest.approx(best_row["val_accuracy"], abs=1e-6)


def test_paper_selection_ignores_low_actor_loss_until_q_converges():
    q = np.array([0, 3, 9, 6, 5.1, 5, 5.2, 5.1, 2, 1])
    assert select_by_actor_loss(pd.DataFrame({"q": q, "actor_loss": -q})) == 6
    assert select_by_actor_loss(pd.DataFrame({"q": [1.0], "actor_loss": [-1.0]})) == 0


def test_resuming_after_every_iteration_equals_uninterrupted_training(tmp_path):
    with open_trainer(create_toy_config()) as uninterrupted:
        while not uninterrupted.finished:
            uninterrupted.step()
    for _ in range(uninterrupted.iteration):
        with open_trainer(create_toy_config()) as resumed:
            if state := load_checkpoint(Directory(tmp_path), "agent"):
                resumed.load_state_dict(state)
            resumed.step()
            save_checkpoint(Directory(tmp_path), "agent", resumed.state_dict())
    expected = uninterrupted.get_history()
    pd.testing.assert_frame_equal(resumed.get_history(), expected, check_exact=True)
    assert len(resumed.algorithm.replay_buffer) == 8 * (ROUND_COUNT - 1)


def test_exploration_noise_is_ornstein_uhlenbeck_and_resets_each_episode():
    with open_trainer(create_toy_config(), ExplorationConfig(theta=0.3, sigma=0.1)) as trainer:
        noisy_episodes = trainer.algorithm.run_episodes(range(150), explore=True)
        (deterministic_episode,) = trainer.algorithm.run_episodes([0], explore=False)
    actions = np.array([episode.get_actions()[:, 0] for episode in noisy_episodes])
    increments = actions[:, 1:] - 0.7 * actions[:, :-1]

    assert not deterministic_episode.get_actions().any()
    assert [actions[:, 0].std(), increments.std()] == pytest.approx([0.1, 0.1], abs=0.015)
    assert abs(np.corrcoef(increments.ravel(), actions[:, :-1].ravel())[0, 1]) < 0.07
    # Episodes store actions in [-1, 1], and the environment receives them scaled by max_step.
    threshold_changes = np.diff(noisy_episodes[0].get_observations()[:, 0])
    assert threshold_changes == pytest.approx(0.1 * actions[0], abs=1e-6)


def test_critic_gradient_and_soft_update_match_ddpg_equations():
    noise = ExplorationConfig(target=0.2, target_clip=0.1)
    with open_trainer(create_toy_config(), noise, gamma=0.9, tau=0.25) as trainer:
        trainer.step()
        algorithm = trainer.algorithm
        learner = algorithm.learner_group._learner
        module = learner.module["default_policy"]
        columns = algorithm.replay_buffer.columns
        batch = {name: torch.from_numpy(values) for name, values in columns.items()}
        batch["target_noise"] = torch.full_like(batch["actions"], -3)
        loss = learner.compute_loss_for_module(
            module_id="default_policy",
            config=algorithm.config,
            batch=batch,
            fwd_out=module.forward_train(batch),
        )
        next_actions = (module.target_actor(batch["new_obs"]).tanh() - 0.1).clamp(-1, 1)
        next_q = module.compute_q(module.target_critic, batch["new_obs"], next_actions)
        target_q = batch["rewards"] + 0.9 * (1 - batch["terminateds"]) * next_q
        q = module.compute_q(module.critic, batch["obs"], batch["actions"])
        parameters = list(module.critic.parameters())
        torch.testing.assert_close(
            torch.autograd.grad(loss, parameters),
            torch.autograd.grad((q - target_q).square().mean(), parameters),
        )

        previous_weight = module.target_critic[0].weight.clone()
        algorithm._run_update(np.random.default_rng(0))
        expected = 0.75 * previous_weight + 0.25 * module.critic[0].weight
        torch.testing.assert_close(module.target_critic[0].weight, expected)


def test_second_action_has_independent_noise_and_is_trained():
    policy_config = PolicyConfig(start=0.5, max_step=0.1, actions=2)
    with open_trainer(replace(create_toy_config(), policy_config=policy_config)) as trainer:
        trainer.step()
    actions = trainer.algorithm.replay_buffer.columns["actions"]
    assert actions.shape[1] == 2 and not np.allclose(*actions.T)
    assert trainer.get_best_actor()["2.weight"].any(axis=1).tolist() == [True, True]


@pytest.mark.parametrize(
    "should_diverge",
    [
        pytest.param(lambda seed, threshold: seed % 2, id="episode"),
        pytest.param(
            lambda seed, threshold: seed % 2 and threshold == INITIAL_THRESHOLD, id="baseline"
        ),
    ],
)
def test_divergence_excludes_episode_from_replay_buffer(should_diverge):
    with open_trainer(create_toy_config(should_diverge=should_diverge)) as trainer:
        trainer.step()
    assert trainer.get_history()["diverged"].tolist() == [1]
    assert len(trainer.algorithm.replay_buffer) == ROUND_COUNT - 1


def test_local_runner_does_not_configure_malloc(monkeypatch):
    monkeypatch.setattr("ticrl.agent.env_runner.configure_malloc", configure_malloc := Mock())
    with open_trainer(create_toy_config()) as trainer:
        trainer.step()
    configure_malloc.assert_not_called()


def test_remote_runner_configures_malloc():
    def count_malloc_configurations(runner):
        from ticrl.models.device import configure_malloc

        return configure_malloc.cache_info().currsize

    with open_trainer(create_toy_config(), pool=WorkerPoolSpec(1, 1, 0)) as trainer:
        trainer.step()
        counts = trainer.algorithm.env_runner_group.foreach_env_runner(
            count_malloc_configurations, local_env_runner=False
        )
    assert counts == [1]
