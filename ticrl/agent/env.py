"""Classifier training as a Gymnasium environment: an episode trains one model, a step one round."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import gymnasium
import numpy as np
from numpy.typing import NDArray

from ticrl.agent.config import RewardConfig
from ticrl.curriculum.base import DifficultyRanking
from ticrl.curriculum.policy import Policy
from ticrl.curriculum.schedules import PolicySchedule
from ticrl.curriculum.state import OBSERVATION_SIZE, PolicyConfig, RoundMetrics
from ticrl.training.trainer import DivergedError, Trainer

Vector = NDArray[np.float32]

FIRST_TRAINING_SEED = 1 << 24
"""Lower episode seeds are reserved for evaluation."""
# The paired reward needs a baseline episode per trainer seed, so training reuses this many seeds.
_PAIRED_SEED_COUNT = 24


@dataclass(frozen=True)
class EnvConfig:
    """Everything that defines a `CurriculumEnv`, including its data."""

    episode_factory: Callable[[int], tuple[Trainer, DifficultyRanking]]
    """Maps a seed to a new trainer and the ranking of its training pages."""
    policy_config: PolicyConfig
    reward: RewardConfig
    patience: int | None = None

    def __deepcopy__(self, memo: object) -> Self:
        # RLlib deep-copies its config many times, and `episode_factory` contains the dataset.
        return self

    def create_spaces(self) -> tuple[gymnasium.spaces.Box, gymnasium.spaces.Box]:
        """Return the observation space and the action space."""
        max_float, max_step = float(np.finfo(np.float32).max), self.policy_config.max_step
        return (
            gymnasium.spaces.Box(-1.0, max_float, (OBSERVATION_SIZE,)),
            gymnasium.spaces.Box(-max_step, max_step, (self.policy_config.actions,)),
        )


class CurriculumEnv(gymnasium.Env[Vector, Vector]):
    """Applies the agent's actions to the `PolicySchedule` that `fit` uses for a frozen policy.

    `reset` trains the first round at the initial threshold, which gives the first observation.
    The last step's info contains `val_accuracy` and `threshold`, unless the model diverged. It
    contains `diverged` if the model or its baseline diverged, which makes the rewards invalid.
    """

    def __init__(self, env_context: Mapping[str, EnvConfig]) -> None:
        self._config = env_context["config"]
        self.observation_space, self.action_space = self._config.create_spaces()
        self.next_seed: int | None = None
        """The seed of the next episode. RLlib passes the same `seed` to every `reset`."""
        self._is_paired = self._config.reward.schedule == "paired"
        self._baseline_accuracies: dict[int, float | None] = {}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Vector, dict[str, Any]]:
        super().reset(seed=seed)
        seed = int(self.np_random.integers(2**31)) if self.next_seed is None else self.next_seed
        self.next_seed = None
        self._trainer_seed = self._get_trainer_seed(seed)
        self._trainer, ranking = self._config.episode_factory(self._trainer_seed)
        round_count = self._trainer.budget.round_count
        # The schedule only takes its config from this policy, since `step` provides the actions.
        self._hold_policy = Policy.create_hold(self._config.policy_config, round_count)
        self._schedule = PolicySchedule(ranking, self._hold_policy, round_count)
        self._metrics = RoundMetrics(0.0, 0.0, 0.0, 0.0)
        self._diverged, self._best_val_loss, self._rounds_without_improvement = False, math.inf, 0
        self._train_round()
        return self._schedule.build_observation(self._metrics), {"seed": seed}

    def step(self, action: Vector) -> tuple[Vector, float, bool, bool, dict[str, Any]]:
        previous_metrics, previous_coverage = self._metrics, self._compute_coverage()
        normalized_action = np.asarray(action, np.float64) / self._config.policy_config.max_step
        self._schedule.apply_action(normalized_action.clip(-1, 1).tolist(), previous_metrics)
        self._train_round()
        observation = self._schedule.build_observation(self._metrics)
        if self._diverged:
            return observation, 0.0, False, True, {"diverged": True}

        stopped_early = self._rounds_without_improvement >= (self._config.patience or math.inf)
        done = stopped_early or self._trainer.finished
        # The paper's observation has no remaining budget, so there the last round is a truncation.
        terminated = stopped_early or (done and self._config.policy_config.state == "relative")
        metrics, baseline_accuracy = self._metrics, None
        info: dict[str, Any] = {}
        if done:
            # Rounds validate on a subset, and the final result uses the whole val split.
            val_loss, val_accuracy = self._trainer.evaluate_val_split()
            metrics = replace(metrics, val_loss=val_loss, val_accuracy=val_accuracy)
            info = {"val_accuracy": val_accuracy, "threshold": self._schedule.state.threshold}
            if self._is_paired and (baseline_accuracy := self._get_baseline_accuracy()) is None:
                info["diverged"] = True
        reward = self._config.reward.compute_reward(
            previous_metrics,
            metrics,
            previous_coverage,
            self._compute_coverage(),
            baseline_accuracy,
        )
        return observation, reward, terminated, done and not terminated, info

    def _get_trainer_seed(self, episode_seed: int) -> int:
        if not self._is_paired or episode_seed < FIRST_TRAINING_SEED:
            return episode_seed
        episode_index = episode_seed % FIRST_TRAINING_SEED
        return episode_seed - episode_index + episode_index % _PAIRED_SEED_COUNT

    def _get_baseline_accuracy(self) -> float | None:
        """Return this seed's final accuracy at a constant threshold, or None if that diverges."""
        seed = self._trainer_seed
        if seed not in self._baseline_accuracies:
            self._baseline_accuracies[seed] = evaluate_policy(self._config, self._hold_policy, seed)
        return self._baseline_accuracies[seed]

    def _train_round(self) -> None:
        if self._diverged or self._trainer.finished:
            return
        plan = self._schedule.plan_round(self._trainer.get_progress())
        try:
            self._metrics = self._trainer.train_round(plan)
        except DivergedError:
            self._diverged = True
        if self._metrics.val_loss < self._best_val_loss:
            self._best_val_loss, self._rounds_without_improvement = self._metrics.val_loss, 0
        else:
            self._rounds_without_improvement += 1

    def _compute_coverage(self) -> float:
        return float(np.mean(self._trainer.view_counts > 0))


def evaluate_policy(config: EnvConfig, policy: Policy, seed: int) -> float | None:
    """Return the final validation accuracy of one episode with `policy`, or None if it diverges."""
    # The rewards are unused, so select one that needs no baseline episode.
    env = CurriculumEnv({"config": replace(config, reward=RewardConfig(schedule="telescoping"))})
    env.next_seed = seed
    observation, _ = env.reset()
    while True:
        action = np.array(policy.compute_actions(observation), np.float32) * policy.config.max_step
        observation, _, terminated, truncated, info = env.step(action)
        if terminated or truncated:
            return info.get("val_accuracy")
