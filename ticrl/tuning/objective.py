"""The interface between the tuner and the thing that it tunes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

TrialConfig = dict[str, Any]
"""One point of the search space: a value for each swept setting, by dotted name."""
Weights = dict[str, NDArray[Any]]
Checkpoint = dict[str, Any]
"""Arrays and JSON values, as `storage.serialization.save_checkpoint` accepts them."""


class DeadlineError(Exception):
    """The sweep's time limit interrupted a step. The trial keeps its previous result."""


@dataclass(frozen=True)
class StepResult:
    """The state of a trial after one step."""

    score: float
    """The validation accuracy of `best_weights`. The tuner maximizes it."""
    best_weights: Weights
    history: list[dict[str, Any]]
    """All metric rows since the start of the trial."""
    checkpoint: Checkpoint | None
    """The state that `Objective.create_trial` resumes from, or None after the last step."""


class Trial(ABC):
    """Training with one `TrialConfig`, in steps. ASHA may stop it after any step."""

    @abstractmethod
    def step(self) -> StepResult:
        """Train until the next evaluation. An `InputError` fails this trial but not the sweep."""

    def set_deadline(self, timestamp: float) -> None:  # noqa: B027
        """Let `step` raise `DeadlineError` once `time.time()` exceeds `timestamp`.

        By default, a step that has started runs to its end.
        """

    @abstractmethod
    def close(self) -> None:
        """Release the trial's resources."""


class Objective(ABC):
    """What a sweep trains and evaluates.

    The driver constructs it, and workers on any node call its methods. It must therefore be
    picklable, and contain its data, pretrained weights and resolved settings: no method may read
    the driver's files.
    """

    @property
    @abstractmethod
    def uses_gpus(self) -> bool:
        """Whether the workers should get GPUs, if the cluster has any."""

    @abstractmethod
    def create_trial(self, config: TrialConfig, checkpoint: Checkpoint | None) -> Trial:
        """Start a trial, or resume it from `checkpoint`."""

    @abstractmethod
    def evaluate_weights(self, config: TrialConfig, weights: Weights, seed_index: int) -> float:
        """Return the score of a trial's `weights` with a seed that no trial has used.

        `seed_index` counts from 0, and selects the same seed for every `config`.
        """
