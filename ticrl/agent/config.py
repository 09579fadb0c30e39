"""The settings of agent training. Field names are user-facing keys, where "cycle" means episode."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from ticrl.config_base import BaseConfig, validate_config
from ticrl.curriculum.state import PolicyConfig, RoundMetrics
from ticrl.scoring.config import ScorerConfig
from ticrl.training.config import TrainingConfig

# Scales an episode's return to about 1, the magnitude of a newly initialized critic's outputs.
_ACCURACY_SCALE = 10.0


class ExplorationConfig(BaseConfig):
    """Action noise, on the actor's scale, where an action is in [-1, 1]."""

    theta: float = Field(0.2, ge=0, le=1)
    """The mean reversion rate of the Ornstein-Uhlenbeck exploration noise."""
    sigma: float = Field(0.4, ge=0)
    """The standard deviation of its increments."""
    target: float = Field(0.2, ge=0)
    """The standard deviation of the target policy smoothing noise."""
    target_clip: float = Field(0.5, ge=0)
    """The maximum magnitude of the target policy smoothing noise."""


class RewardConfig(BaseConfig):
    """The reward for one round."""

    schedule: Literal["paired", "telescoping", "linear", "constant", "cosine"] = "paired"
    """`paired` is a terminal reward: the final validation accuracy minus that of a baseline episode
    with the same seed and a constant threshold. `telescoping` is each round's change in validation
    accuracy. The others are the paper's reward, with that schedule for λ."""
    weight: float = Field(0.5, ge=0, le=1)
    """λ, with `constant`."""
    cost: float = Field(0.0, ge=0)
    """With `paired` and `telescoping`: the penalty, in accuracy, for using all training pages."""

    def compute_reward(
        self,
        previous: RoundMetrics,
        current: RoundMetrics,
        previous_coverage: float,
        coverage: float,
        baseline_accuracy: float | None = None,
    ) -> float:
        """Return the reward for the round that changed the metrics from `previous` to `current`.

        `coverage` is the fraction of the training pages that have been used at least once.
        `baseline_accuracy` is provided only for `paired`, in the last round of an episode.
        """
        if self.schedule in ("paired", "telescoping"):
            reference = baseline_accuracy if self.schedule == "paired" else previous.val_accuracy
            gain = 0.0 if reference is None else current.val_accuracy - reference
            return _ACCURACY_SCALE * (gain - self.cost * (coverage - previous_coverage))
        val_weight = {
            "linear": coverage,
            "constant": self.weight,
            "cosine": (1 - math.cos(math.pi * coverage)) / 2,
        }[self.schedule]
        train_gain = _compute_relative_decrease(previous.train_loss, current.train_loss)
        val_gain = _compute_relative_decrease(previous.val_loss, current.val_loss)
        return (1 - val_weight) * train_gain + val_weight * val_gain


class AgentConfig(BaseConfig):
    """The episodes, the DDPG hyperparameters and the selection of the best actor."""

    cycles: int = Field(160, ge=1, le=1_000_000)
    """The number of training episodes. Each trains one `learner` model."""
    parallel_cycles: int | None = Field(None, ge=1)
    """The number of episodes per iteration, which run in parallel. The default is `cycles` / 20 on
    any hardware, so that results do not depend on the worker count."""
    control: PolicyConfig = PolicyConfig()
    """The observation and action spaces."""
    max_pages: int = Field(4096, ge=64)
    """The maximum size of an episode's train split and of its val split. Sampling is stratified."""
    label_noises: tuple[Annotated[float, Field(ge=0, lt=1)], ...] = Field((0.0,), min_length=1)
    """The fractions of labels to flip. Episodes use them in round-robin order."""
    patience: int | None = Field(None, ge=1)
    """Early stopping: end an episode after this many rounds without a lower validation loss."""
    selection: Literal["validation", "paper", "last"] = "validation"
    """Which actor to export: the best in evaluation episodes, by the paper's rule, or the last."""
    validation_cycles: int = Field(4, ge=1, le=10_000)
    """The number of evaluation episodes per candidate, for each of `label_noises`."""
    candidates: int = Field(10, ge=1)
    """The number of actors to evaluate, at evenly spaced iterations."""
    gamma: float = Field(1.0, gt=0, le=1)
    """The discount factor."""
    tau: float = Field(0.05, gt=0, le=1)
    """The soft update rate of the target networks."""
    actor_learning_rate: float = Field(3e-4, gt=0)
    """The learning rate of the actor's Adam optimizer."""
    critic_learning_rate: float = Field(1e-3, gt=0)
    """The learning rate of the critic's Adam optimizer."""
    action_penalty: float = Field(0.05, ge=0)
    """The L2 penalty on the pre-tanh action. It prevents saturation and unrewarded changes."""
    hidden: int = Field(64, ge=1, le=4096)
    """The width of the two hidden layers of the actor and the critic."""
    batch_size: int = Field(128, ge=1, le=65_536)
    """The number of transitions in one gradient update."""
    replay_size: int = Field(100_000, ge=1, le=10_000_000)
    """The capacity of the replay buffer, in transitions."""
    updates_per_round: float = Field(2.0, gt=0, le=10_000)
    """The number of gradient updates per environment step."""

    @property
    def episodes_per_iteration(self) -> int:
        return min(self.cycles, self.parallel_cycles or max(2, math.ceil(self.cycles / 20)))

    @property
    def iteration_count(self) -> int:
        return math.ceil(self.cycles / self.episodes_per_iteration)


class AgentRunConfig(BaseConfig):
    """The settings that determine a trained agent, with `learner` already resolved."""

    seed: int
    measurer: ScorerConfig
    agent: AgentConfig
    learner: TrainingConfig
    reward: RewardConfig
    noise: ExplorationConfig

    def with_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """Return a validated copy with `overrides`, by dotted name. Reads no files.

        `overrides` must not change `learner.model`, because its defaults are not resolved again.
        """
        values = self.model_dump()
        for name, value in overrides.items():
            *group_names, field_name = name.split(".")
            group = values
            for group_name in group_names:
                group = group[group_name]
            group[field_name] = value
        return validate_config(type(self), values)


def _compute_relative_decrease(previous_loss: float, loss: float) -> float:
    return max(0.0, (previous_loss - loss) / (previous_loss + 1e-6))
