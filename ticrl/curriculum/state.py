"""Round metrics, the scheduler's state, and the observation that a policy gets from them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ticrl.config_base import BaseConfig
from ticrl.errors import InputError

MIN_THRESHOLD = 0.001
OBSERVATION_SIZE = 8
_MAX_RELATIVE_LOSS = 3.0
_MAX_SKIPPED_FRACTION = 0.9


class PolicyConfig(BaseConfig):
    """A policy's observation and action spaces. A policy requires the config it was trained on."""

    state: Literal["relative", "paper"] = "relative"
    """`paper` observes raw losses and the round index. `relative` divides them by the first
    validation loss and by the number of rounds."""
    max_step: float = Field(0.04, gt=0, le=1)
    """The maximum change of the threshold in one round."""
    start: float | None = Field(None, ge=MIN_THRESHOLD, le=1)
    """The initial threshold. The default is derived from the estimated label noise."""
    actions: int = Field(1, ge=1, le=2)
    """The number of actions. The second one skips a fraction of the easiest selected pages."""

    def get_initial_threshold(self, label_noise: float) -> float:
        """Return `start`, or else a threshold for `label_noise`, the fraction of wrong labels."""
        # Slightly below the fraction of correct labels, since no score ranks all wrong ones last.
        return self.start if self.start is not None else max(0.3, 1 - 1.2 * label_noise)


@dataclass(frozen=True, slots=True)
class RoundMetrics:
    """The mean cross-entropy and the accuracy of one round, on both splits."""

    train_loss: float
    val_loss: float
    train_accuracy: float
    val_accuracy: float

    @classmethod
    def from_user_values(cls, **values: float) -> "RoundMetrics":
        """Convert numbers of any type to metrics. Raise `InputError` if one is out of range."""
        numbers = {}
        for name, value in values.items():
            try:
                numbers[name] = number = float(value)
            except (TypeError, ValueError):
                raise InputError(f"{name} must be a number, got {value!r}.") from None
            if name.endswith("loss") and not 0 <= number < math.inf:
                raise InputError(f"{name} must be finite and non-negative, got {number}.")
            if name.endswith("accuracy") and not 0 <= number <= 1:
                raise InputError(f"{name} must be a fraction between 0 and 1, got {number}.")
        return cls(**numbers)

    @classmethod
    def from_dict(cls, row: Mapping[str, float]) -> "RoundMetrics":
        """Read the keys of `to_dict` from `row`, and ignore its other keys."""
        return cls(row["train_loss"], row["val_loss"], row["train_accuracy"], row["val_accuracy"])

    def to_dict(self) -> dict[str, float]:
        """Return the metrics under their column names in `history.csv`."""
        return {
            "train_loss": self.train_loss,
            "val_loss": self.val_loss,
            "train_accuracy": self.train_accuracy,
            "val_accuracy": self.val_accuracy,
        }


@dataclass(frozen=True, slots=True)
class SchedulerState:
    """The scheduler's complete state for one run. It is immutable, so a step can be retried."""

    threshold: float
    total_rounds: int
    round_index: int = 0
    last_change: float = 0.0
    """The change of the threshold in the last step."""
    drift: float = 0.0
    """The threshold minus the initial threshold."""
    clipped: bool = False
    """Whether the last step was clipped to `[MIN_THRESHOLD, 1]`."""
    initial_val_loss: float | None = None
    """The scale of later losses. It is close to the logarithm of the number of classes."""
    skipped_fraction: float = 0.0
    """The fraction of the selected samples that the second action skips."""

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> "SchedulerState":
        """Restore the result of `to_dict`."""
        return cls(
            threshold=state["threshold"],
            total_rounds=state["rounds"],
            round_index=state["round"],
            last_change=state["change"],
            drift=state["drift"],
            clipped=state["clipped"],
            initial_val_loss=state["first_loss"],
            skipped_fraction=state["skipped"],
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the state as JSON values. The keys are persisted in users' checkpoints."""
        return {
            "threshold": self.threshold,
            "rounds": self.total_rounds,
            "round": self.round_index,
            "change": self.last_change,
            "drift": self.drift,
            "clipped": self.clipped,
            "first_loss": self.initial_val_loss,
            "skipped": self.skipped_fraction,
        }

    def build_observation(self, metrics: RoundMetrics, config: PolicyConfig) -> NDArray[np.float32]:
        """Return the policy's input, of shape [OBSERVATION_SIZE], after a round with `metrics`."""
        change, time = self.last_change, float(self.round_index)
        train_loss, val_loss = metrics.train_loss, metrics.val_loss
        if config.state == "relative":
            loss_scale = self._get_loss_scale(metrics)
            # Unlike `last_change`, `drift` reveals the initial threshold, and so the label noise.
            change, time = self.drift, min(1.0, time / self.total_rounds)
            train_loss = min(train_loss / loss_scale, _MAX_RELATIVE_LOSS)
            val_loss = min(val_loss / loss_scale, _MAX_RELATIVE_LOSS)
        accuracies = metrics.train_accuracy, metrics.val_accuracy
        values = self.threshold, change, time, train_loss, val_loss, *accuracies, self.clipped
        return np.array(values, dtype=np.float32)

    def apply_action(
        self, threshold_change: float, metrics: RoundMetrics, skip_action: float = 0.0
    ) -> "SchedulerState":
        """Return the next state. `skip_action` is the policy's second action, in [-1, 1]."""
        unclipped = self.threshold + threshold_change
        threshold = min(max(unclipped, MIN_THRESHOLD), 1.0)
        return SchedulerState(
            threshold=threshold,
            total_rounds=self.total_rounds,
            round_index=self.round_index + 1,
            last_change=threshold - self.threshold,
            drift=self.drift + threshold - self.threshold,
            clipped=threshold != unclipped,
            initial_val_loss=self._get_loss_scale(metrics),
            skipped_fraction=_MAX_SKIPPED_FRACTION * max(0.0, skip_action),
        )

    def _get_loss_scale(self, metrics: RoundMetrics) -> float:
        return self.initial_val_loss or max(metrics.val_loss, 1e-6)
