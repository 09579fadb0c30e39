"""The `Schedule` interface, with its inputs and its output."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ticrl.curriculum.state import RoundMetrics

if TYPE_CHECKING:
    from ticrl.scoring.config import ScorerConfig
    from ticrl.scoring.difficulty import DifficultyComponents


@dataclass(frozen=True)
class TrainingProgress:
    """The state of a training run before a round."""

    round_index: int
    budget_fraction: float
    """The fraction of the page-view budget that is spent."""
    sample_losses: NDArray[np.float32]
    """Each sample's most recent training loss; NaN if it has not been trained on."""


@dataclass(frozen=True)
class RoundPlan:
    """A schedule's decision for one round."""

    mask: NDArray[np.bool_]
    """True for each training sample that the round may draw."""
    threshold: float
    """The difficulty threshold, which is logged in the history."""
    weights: NDArray[np.float32] | None = None
    """A factor on each sample's loss; None for 1."""


class Schedule(ABC):
    """Plans the rounds of one training run.

    Only `observe` and `load_state_dict` may modify a schedule. A checkpoint without schedule state
    can then be restored by replaying its history. A stateless schedule needs only `plan_round`.
    """

    @abstractmethod
    def plan_round(self, progress: TrainingProgress) -> RoundPlan:
        """Return the plan of round `progress.round_index`."""

    def observe(self, metrics: RoundMetrics) -> None:  # noqa: B027
        """Update the schedule with the metrics of the round that has just finished."""

    def state_dict(self) -> dict[str, Any]:
        """Return the mutable state, as JSON values and NumPy arrays."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Restore the result of `state_dict`."""


@dataclass(frozen=True)
class DifficultyRanking:
    """The training samples, ranked by difficulty."""

    inclusion_threshold: NDArray[np.floating]
    """The lowest threshold that selects each sample: the `admitted_at` column of `scores.csv`."""
    labels: NDArray[np.int64]
    label_noise: float = 0.0
    """The estimated fraction of wrong labels."""

    @classmethod
    def from_components(
        cls, components: "DifficultyComponents", config: "ScorerConfig", seed: int
    ) -> "DifficultyRanking":
        """Rank the samples by combining `components` as `config` specifies."""
        thresholds = components.compute_inclusion_thresholds(config, seed)
        return cls(thresholds, components.labels, components.probe.label_noise)

    def with_soft_targets(
        self, probabilities: NDArray[np.floating], teacher_weight: float
    ) -> "DifficultyRanking":
        """Return the ranking for training on `probabilities`, in which the teacher has that weight.

        Rows beyond this ranking's are unlabeled samples, which are ranked by their uncertainty.
        """
        confidences = probabilities[len(self) :].max(axis=1)
        ranks = (np.argsort(np.argsort(-confidences, kind="stable")) + 1) / max(len(confidences), 1)
        # A sample with a corrected label need not be excluded.
        label_noise = self.label_noise * (1 - teacher_weight)
        thresholds = np.append(self.inclusion_threshold, ranks)
        return DifficultyRanking(thresholds, probabilities.argmax(axis=1), label_noise)

    def __len__(self) -> int:
        return len(self.labels)

    def select_by_threshold(self, threshold: float, skipped_fraction: float = 0.0) -> RoundPlan:
        """Select the samples in `(skipped_fraction * threshold, threshold]`.

        The easiest sample of each class is always selected, so that no class is empty.
        """
        mask = self.inclusion_threshold <= threshold + 1e-9
        if skipped_fraction:
            mask &= self.inclusion_threshold > skipped_fraction * threshold
        mask[self._easiest_index_per_class] = True
        return RoundPlan(mask, threshold)

    def select_easiest_fraction(self, fraction: float) -> RoundPlan:
        """Select the easiest `fraction` of the samples, and the easiest sample of each class."""
        threshold = np.quantile(self.inclusion_threshold, fraction, method="inverted_cdf")
        return self.select_by_threshold(float(threshold))

    @cached_property
    def _easiest_index_per_class(self) -> NDArray[np.intp]:
        order = np.argsort(self.inclusion_threshold, kind="stable")
        return order[np.unique(self.labels[order], return_index=True)[1]]
