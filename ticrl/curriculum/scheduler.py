"""`Scheduler`: a frozen policy that sets the difficulty threshold of any training loop."""

import os
from pathlib import Path
from typing import Any, Protocol

from ticrl.curriculum.policy import Policy
from ticrl.curriculum.state import RoundMetrics, SchedulerState

DEFAULT_POLICY_PATH = Path(__file__).with_name("policy.safetensors")


class PolicyBackend(Protocol):
    """A `Policy` in this process, or a client of one that is served on a cluster."""

    def create_state(
        self, *, rounds: int | None, start: float | None, label_noise: float
    ) -> SchedulerState:
        """Return the initial state of a run."""

    def advance_state(self, state: SchedulerState, metrics: RoundMetrics) -> SchedulerState:
        """Return the state after a round with `metrics`."""


class _ServedPolicyBackend(PolicyBackend, Protocol):
    digest: str
    """Selects which of the server's policies the run uses."""


class Scheduler:
    """Schedules one training run.

    Call `step` after each round, and train on the pages whose `admitted_at`, or your own difficulty
    rank, is at most the threshold that it returns.

    `rounds` is the number of calls to `step` that the run will make. The initial threshold is
    `start`, or else is derived from `label_noise`, the estimated fraction of wrong labels.
    """

    def __init__(
        self,
        policy: PolicyBackend,
        *,
        rounds: int | None = None,
        start: float | None = None,
        label_noise: float = 0.0,
    ) -> None:
        self._backend = policy
        self._state = policy.create_state(rounds=rounds, start=start, label_noise=label_noise)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str] | None = None,
        *,
        rounds: int | None = None,
        start: float | None = None,
        label_noise: float = 0.0,
    ) -> "Scheduler":
        """Create a scheduler from the policy file at `path`, by default TiCRL's own."""
        policy = Policy.load(DEFAULT_POLICY_PATH if path is None else path)
        return cls(policy, rounds=rounds, start=start, label_noise=label_noise)

    @classmethod
    def connect(
        cls,
        address: str,
        *,
        name: str = "scheduler",
        rounds: int | None = None,
        start: float | None = None,
        label_noise: float = 0.0,
    ) -> "Scheduler":
        """Create a scheduler from the policy that `ticrl serve` serves as `name`.

        `address` is the HOST:PORT of the cluster's head node.
        """
        # Imported here, because nothing else in this package may require Ray.
        from ticrl.serving.client import connect_policy

        backend = connect_policy(address, name)
        return _ConnectedScheduler(backend, rounds=rounds, start=start, label_noise=label_noise)

    @property
    def threshold(self) -> float:
        """The threshold of the current round."""
        return self._state.threshold

    def step(
        self, *, train_loss: float, val_loss: float, train_accuracy: float, val_accuracy: float
    ) -> float:
        """End a round, and return the next threshold. Accuracies are in [0, 1]."""
        metrics = RoundMetrics.from_user_values(
            train_loss=train_loss,
            val_loss=val_loss,
            train_accuracy=train_accuracy,
            val_accuracy=val_accuracy,
        )
        self._state = self._backend.advance_state(self._state, metrics)
        return self._state.threshold

    def state_dict(self) -> dict[str, Any]:
        """Return the state as JSON values."""
        return self._state.to_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        self._state = SchedulerState.from_dict(state)


class _ConnectedScheduler(Scheduler):
    """Adds the policy's digest to the state, so that a run resumed after a swap keeps it."""

    _backend: _ServedPolicyBackend

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"policy": self._backend.digest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._backend.digest = state.get("policy", self._backend.digest)
