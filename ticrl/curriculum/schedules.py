"""The learned schedule, the baseline schedules, and the factory that creates them by name."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import Field

from ticrl.config_base import BaseConfig
from ticrl.curriculum.base import DifficultyRanking, RoundPlan, Schedule, TrainingProgress
from ticrl.curriculum.policy import Policy
from ticrl.curriculum.state import MIN_THRESHOLD, RoundMetrics, SchedulerState
from ticrl.random_streams import create_rng

ScheduleName = Literal[
    "standard",
    "subset",
    "resample",
    "random-order",
    "linear",
    "step",
    "root",
    "self-paced",
    "acl",
    "ema",
    "infobatch",
    "ceiling",
    "hold",
    "agent",
]
SCHEDULE_NAMES: tuple[ScheduleName, ...] = get_args(ScheduleName)

PacingFunction = Callable[[float], float]
"""Maps the spent fraction of the budget to the fraction of the samples to select."""


class PacingConfig(BaseConfig):
    """The settings of the baseline schedules."""

    start: float = Field(0.3, gt=0, le=1)
    """The fraction of the pages that a ramp starts with."""
    ramp: float = Field(0.5, gt=0, le=1)
    """The fraction of the budget after which a ramp has reached its maximum."""
    margin: float = Field(0.05, ge=-1, le=1)
    """The ramp of `ceiling` ends this far below the estimated fraction of correct labels."""
    share: float = Field(0.8, gt=0, le=1)
    """The fraction of the pages that `subset` and `resample` select."""

    def create_ramp(self, shape: str = "linear", end: float = 1.0) -> PacingFunction:
        """Create a ramp from `start` to `end`. `shape` is `linear`, `root` or `step`."""
        start = min(self.start, end)

        def get_sample_fraction(budget_fraction: float) -> float:
            ramp_fraction = min(1.0, budget_fraction / self.ramp)
            if shape == "root":
                return math.sqrt(start**2 + (end**2 - start**2) * ramp_fraction)
            if shape == "step":
                ramp_fraction = math.floor(ramp_fraction * 4) / 4
            return start + (end - start) * ramp_fraction

        return get_sample_fraction


class PolicySchedule(Schedule):
    """Selects samples by a threshold that `policy` moves after each of `rounds` rounds.

    The RL environment performs `observe` in two parts, `build_observation` and `apply_action`, with
    the actions of the agent that it trains.
    """

    def __init__(self, ranking: DifficultyRanking, policy: Policy, rounds: int) -> None:
        self._ranking, self._policy = ranking, policy
        threshold = policy.config.get_initial_threshold(ranking.label_noise)
        self.state = SchedulerState(threshold, rounds)

    def plan_round(self, progress: TrainingProgress) -> RoundPlan:
        return self._ranking.select_by_threshold(self.state.threshold, self.state.skipped_fraction)

    def observe(self, metrics: RoundMetrics) -> None:
        self.apply_action(self._policy.compute_actions(self.build_observation(metrics)), metrics)

    def build_observation(self, metrics: RoundMetrics) -> NDArray[np.float32]:
        """Return the policy's input after a round with `metrics`."""
        return self.state.build_observation(metrics, self._policy.config)

    def apply_action(self, actions: Sequence[float], metrics: RoundMetrics) -> None:
        """Advance `state` by `actions`, each in [-1, 1], after a round with `metrics`."""
        self.state = self._policy.apply_action(self.state, actions, metrics)

    def state_dict(self) -> dict[str, Any]:
        return self.state.to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.state = SchedulerState.from_dict(state)


@dataclass
class PacedSchedule(Schedule):
    """Selects the easiest samples, as many as `pacing` specifies."""

    ranking: DifficultyRanking
    pacing: PacingFunction

    def plan_round(self, progress: TrainingProgress) -> RoundPlan:
        return self.ranking.select_easiest_fraction(self.pacing(progress.budget_fraction))


@dataclass
class ResampleSchedule(Schedule):
    """Selects a new random `fraction` of the samples in each round."""

    ranking: DifficultyRanking
    fraction: float
    seed: int

    def plan_round(self, progress: TrainingProgress) -> RoundPlan:
        ranking = _randomize_ranking(self.ranking, self.seed, progress.round_index)
        return ranking.select_easiest_fraction(self.fraction)


@dataclass
class EmaSchedule(Schedule):
    """Raises the threshold if the validation loss is at most its moving average, else lowers it."""

    ranking: DifficultyRanking
    threshold: float
    step_size: float
    val_loss_ema: float | None = None

    def plan_round(self, progress: TrainingProgress) -> RoundPlan:
        return self.ranking.select_by_threshold(self.threshold)

    def observe(self, metrics: RoundMetrics) -> None:
        ema = metrics.val_loss if self.val_loss_ema is None else self.val_loss_ema
        change = self.step_size if metrics.val_loss <= ema else -self.step_size
        self.threshold = min(1.0, max(MIN_THRESHOLD, self.threshold + change))
        self.val_loss_ema = 0.7 * ema + 0.3 * metrics.val_loss

    def state_dict(self) -> dict[str, Any]:
        return {"threshold": self.threshold, "val_loss_ema": self.val_loss_ema}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.threshold, self.val_loss_ema = state["threshold"], state["val_loss_ema"]


# The next three schedules use each sample's most recent training loss. A forward pass over all
# samples in each round would give them compute that the other schedules do not get.


@dataclass
class SelfPacedSchedule(Schedule):
    """Selects the samples with the lowest loss. Unseen samples rank first, so they get a loss."""

    ranking: DifficultyRanking
    pacing: PacingFunction

    def plan_round(self, progress: TrainingProgress) -> RoundPlan:
        loss_ranks = pd.Series(progress.sample_losses).rank(pct=True).fillna(0).to_numpy()
        ranking = replace(self.ranking, inclusion_threshold=loss_ranks)
        return ranking.select_easiest_fraction(self.pacing(progress.budget_fraction))


@dataclass
class AclSchedule(Schedule):
    """Adaptive curriculum learning: interpolates from the teacher's ranks to the loss ranks."""

    ranking: DifficultyRanking
    pacing: PacingFunction

    def plan_round(self, progress: TrainingProgress) -> RoundPlan:
        teacher_ranks = pd.Series(self.ranking.inclusion_threshold).rank(pct=True)
        loss_ranks = pd.Series(progress.sample_losses).rank(pct=True).fillna(teacher_ranks)
        loss_weight = progress.budget_fraction
        ranks = ((1 - loss_weight) * teacher_ranks + loss_weight * loss_ranks).to_numpy()
        ranking = replace(self.ranking, inclusion_threshold=ranks)
        return ranking.select_easiest_fraction(self.pacing(progress.budget_fraction))


@dataclass
class InfoBatchSchedule(Schedule):
    """Drops half of the samples whose loss is below the mean, and doubles the other half's weight.

    The last eighth of the budget uses all samples.
    """

    seed: int

    def plan_round(self, progress: TrainingProgress) -> RoundPlan:
        losses = pd.Series(progress.sample_losses)
        is_prunable = (losses < losses.mean()).to_numpy() & (progress.budget_fraction < 0.875)
        rng = create_rng("infobatch", self.seed, progress.round_index)
        is_dropped = is_prunable & (rng.random(len(losses)) < 0.5)
        return RoundPlan(~is_dropped, 1.0, np.where(is_prunable, 2, 1).astype(np.float32))


def create_schedule(
    name: ScheduleName,
    ranking: DifficultyRanking,
    *,
    policy: Policy,
    pacing: PacingConfig,
    rounds: int,
    seed: int,
) -> Schedule:
    """Create the schedule `name` for a run of `rounds` rounds.

    `agent`, `hold` and `random-order` use `policy`. The baselines use `pacing`.
    """
    match name:
        case "standard":
            return PacedSchedule(_randomize_ranking(ranking, seed), lambda _: 1.0)
        case "subset":
            return PacedSchedule(_randomize_ranking(ranking, seed), lambda _: pacing.share)
        case "resample":
            return ResampleSchedule(ranking, pacing.share, seed)
        case "linear" | "step" | "root":
            return PacedSchedule(ranking, pacing.create_ramp(name))
        case "ceiling":
            end = min(1.0, max(0.1, 1 - ranking.label_noise - pacing.margin))
            return PacedSchedule(ranking, pacing.create_ramp(end=end))
        case "self-paced":
            return SelfPacedSchedule(ranking, pacing.create_ramp())
        case "acl":
            return AclSchedule(ranking, pacing.create_ramp())
        case "infobatch":
            return InfoBatchSchedule(seed)
        case "ema":
            return EmaSchedule(ranking, pacing.start, step_size=1 / rounds)
        case "hold":
            return PolicySchedule(ranking, Policy.create_hold(policy.config, policy.rounds), rounds)
        case "agent":
            return PolicySchedule(ranking, policy, rounds)
        case "random-order":
            shuffled = create_rng("random_order", seed).permutation(ranking.inclusion_threshold)
            return PolicySchedule(replace(ranking, inclusion_threshold=shuffled), policy, rounds)


def _randomize_ranking(ranking: DifficultyRanking, seed: int, *indices: int) -> DifficultyRanking:
    ranks = create_rng("random_subset", seed, *indices).permutation(len(ranking)) + 1
    return replace(ranking, inclusion_threshold=ranks / len(ranking))
