from dataclasses import replace

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import ticrl
from tests.agent.toy_env import INITIAL_THRESHOLD, create_toy_config
from ticrl.agent.config import RewardConfig
from ticrl.agent.env import CurriculumEnv, EnvConfig, evaluate_policy
from ticrl.agent.tasks import EpisodeFactory
from ticrl.curriculum.base import DifficultyRanking
from ticrl.curriculum.policy import Policy
from ticrl.curriculum.schedules import PolicySchedule
from ticrl.curriculum.state import PolicyConfig
from ticrl.scoring.difficulty import rank_within_classes
from ticrl.training.config import TrainingConfig
from ticrl.training.data import ArrayDataset, ClassificationTask

ZERO_ACTION = np.zeros(1, np.float32)
PAPER_POLICY_CONFIG = PolicyConfig(state="paper", max_step=0.01, start=0.5)


def create_embedding_dataset(size, seed):
    labels = np.arange(size) % 3
    centroids = np.random.default_rng(99).normal(size=(3, 16))
    noise = 3 * np.random.default_rng(seed).normal(size=(size, 16))
    return ArrayDataset((centroids[labels] + noise).astype(np.float32), labels)


def create_image_dataset(size, seed):
    images = np.random.default_rng(seed).integers(0, 256, (size, 32, 32), dtype=np.uint8)
    return ArrayDataset(images, np.arange(size) % 3)


def create_config(policy_config=None, reward="telescoping", **settings):
    defaults = {"model": "head", "image_size": 32, "rounds": 6, "batch_size": 16}
    learner = TrainingConfig(**defaults | settings).resolve()
    if learner.uses_embeddings:
        train, val = create_embedding_dataset(300, 0), create_embedding_dataset(90, 1)
    else:
        train, val = create_image_dataset(96, 0), create_image_dataset(30, 1)
    ranks = rank_within_classes(np.random.default_rng(0).random(len(train)), train.labels)
    ranking = DifficultyRanking(ranks, train.labels, 0.3)
    factory = EpisodeFactory([ClassificationTask(train, val, 3)], [ranking], learner)
    return EnvConfig(factory, policy_config or PolicyConfig(), RewardConfig(schedule=reward))


def run_episode(env, action=ZERO_ACTION):
    """Return the first observation, and the result of each `env.step`."""
    first_observation, _ = env.reset(seed=0)
    steps = [env.step(action)]
    while not any(steps[-1][2:4]):
        steps.append(env.step(action))
    return first_observation, steps


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {
            "policy_config": PAPER_POLICY_CONFIG,
            "reward": "linear",
            "model": "cnn-small",
            "epochs_per_round": 1,
        },
    ],
)
def test_env_passes_gymnasium_checker(arguments):
    check_env(CurriculumEnv({"config": create_config(**arguments)}), skip_render_check=True)


def test_reset_reinitializes_model_and_rewards_telescope():
    env = CurriculumEnv({"config": create_config()})
    first_observation, steps = run_episode(env)
    assert len(steps) == 5
    gain = steps[-1][4]["val_accuracy"] - first_observation[6]
    assert sum(step[1] for step in steps) == pytest.approx(10 * gain, abs=1e-5)
    np.testing.assert_array_equal(env.reset(seed=0)[0], first_observation)
    assert env.reset()[0][3] != first_observation[3]


def test_paired_reward_is_terminal_gain_over_baseline():
    env = CurriculumEnv({"config": create_config(reward="paired")})
    _, baseline_steps = run_episode(env)
    _, steps = run_episode(env, np.array([-0.04], np.float32))
    gain = steps[-1][4]["val_accuracy"] - baseline_steps[-1][4]["val_accuracy"]
    assert gain != 0
    assert [step[1] for step in baseline_steps] == [0] * 5
    assert [step[1] for step in steps] == pytest.approx([0, 0, 0, 0, 10 * gain])


def test_diverged_baseline_gives_no_reward_and_invalidates_episode():
    config = create_toy_config(should_diverge=lambda _, threshold: threshold == INITIAL_THRESHOLD)
    _, steps = run_episode(CurriculumEnv({"config": config}), np.array([0.02], np.float32))
    final_info = steps[-1][4]
    assert not any(step[1] for step in steps)
    assert final_info["diverged"]
    # Evaluation does not depend on the baseline, so it still gets the episode's accuracy.
    assert final_info["val_accuracy"] > 0.8


def test_early_stopping_terminates_episode():
    _, steps = run_episode(CurriculumEnv({"config": replace(create_toy_config(), patience=5)}))
    assert [step[2] for step in steps] == [False] * 4 + [True]


def test_exhausted_budget_is_truncation_with_paper_state():
    config = create_config(PAPER_POLICY_CONFIG, epochs_per_round=1, epochs=2)
    _, steps = run_episode(CurriculumEnv({"config": config}))
    assert steps[-1][2:4] == (False, True)


def test_diverged_learner_ends_episode_with_finite_values():
    _, steps = run_episode(CurriculumEnv({"config": create_config(learning_rate=1e30)}))
    assert steps[-1][4] == {"diverged": True}
    assert all(np.isfinite(step[0]).all() and np.isfinite(step[1]) for step in steps)


def test_frozen_policy_acts_equally_in_env_trainer_and_scheduler():
    rng, config = np.random.default_rng(0), create_config()
    weights = {"0.weight": rng.normal(0, 0.5, (1, 8)).astype(np.float32), "0.bias": ZERO_ACTION}
    policy = Policy(weights, config.policy_config, 6)
    env_accuracy = evaluate_policy(config, policy, seed=3)

    trainer, ranking = config.episode_factory(3)
    scheduler, thresholds = ticrl.Scheduler(policy, label_noise=0.3), []
    for metrics in trainer.iter_rounds(PolicySchedule(ranking, policy, 6)):
        thresholds.append(scheduler.threshold)
        scheduler.step(**metrics.to_dict())

    assert trainer.evaluate_val_split()[1] == env_accuracy
    assert [row["threshold"] for row in trainer.history] == thresholds
    assert len(set(thresholds)) == 6
