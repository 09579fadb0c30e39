"""A frozen actor network: its file format, and its forward pass in NumPy."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ticrl.curriculum.state import OBSERVATION_SIZE, PolicyConfig, RoundMetrics, SchedulerState
from ticrl.errors import InputError
from ticrl.storage.serialization import TensorFormat, dump_tensors, hash_tensors, load_tensors
from ticrl.storage.uri import redact_uri

POLICY_FORMAT = TensorFormat("policy", version=1)


@dataclass(frozen=True, eq=False)
class Policy:
    """An MLP from an observation to a threshold change. It is saved as `policy.safetensors`."""

    weights: Mapping[str, NDArray[np.float32]]
    """`N.weight` and `N.bias` for each layer N from 0. ReLU between layers, tanh at the end."""
    config: PolicyConfig
    rounds: int
    """The number of rounds in its training episodes."""
    origin: Mapping[str, Any] = field(default_factory=dict)
    """The settings of its training, such as the `measurer` group."""

    @classmethod
    def create_hold(cls, config: PolicyConfig, rounds: int) -> "Policy":
        """Create the policy of the `hold` schedule, which keeps the threshold constant."""
        weight = np.zeros((config.actions, OBSERVATION_SIZE), np.float32)
        bias = np.zeros(config.actions, np.float32)
        return cls({"0.weight": weight, "0.bias": bias}, config, rounds)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Policy":
        """Load the policy file at `path`, a local path or a URI."""
        weights, header = load_tensors(path, POLICY_FORMAT)
        if not all(np.isfinite(values).all() for values in weights.values()):
            raise InputError(
                f"Policy file {redact_uri(path)} is corrupt: some weights are not finite."
            )
        return cls(weights, PolicyConfig(**header["control"]), header["rounds"], header["origin"])

    def to_bytes(self) -> bytes:
        """Return the contents of the policy file."""
        return dump_tensors(self.weights, POLICY_FORMAT, self._build_header())

    @cached_property
    def digest(self) -> str:
        """The first 16 hex digits of the SHA-256 of the policy file without its checksum."""
        return hash_tensors(self.weights, POLICY_FORMAT, self._build_header())[:16]

    def _build_header(self) -> dict[str, Any]:
        control = self.config.model_dump()
        return {"control": control, "rounds": self.rounds, "origin": dict(self.origin)}

    def compute_actions(self, observation: NDArray[np.float32]) -> list[float]:
        """Return `config.actions` values in [-1, 1]."""
        values = observation
        for layer in range(len(self.weights) // 2):
            if layer:
                values = np.maximum(values, 0)
            values = self.weights[f"{layer}.weight"] @ values + self.weights[f"{layer}.bias"]
        return list(map(math.tanh, values.tolist()))

    def create_state(
        self, *, rounds: int | None = None, start: float | None = None, label_noise: float = 0.0
    ) -> SchedulerState:
        """Validate the arguments of a `Scheduler`, and return its initial state."""
        if self.config.actions > 1:
            raise InputError("A policy with two actions is supported only by `fit` and `compare`.")
        if rounds is not None and rounds < 1:
            raise InputError(f"rounds must be at least 1, got {rounds}.")
        if start is not None and not 0 < start <= 1:
            raise InputError(f"start must be in (0, 1], got {start}.")
        if not 0 <= label_noise < 1:
            raise InputError(f"label_noise must be in [0, 1), got {label_noise}.")
        threshold = start or self.config.get_initial_threshold(label_noise)
        return SchedulerState(threshold, rounds or self.rounds)

    def advance_state(self, state: SchedulerState, metrics: RoundMetrics) -> SchedulerState:
        """Return the state after a round with `metrics`. This is a pure function."""
        actions = self.compute_actions(state.build_observation(metrics, self.config))
        return self.apply_action(state, actions, metrics)

    def apply_action(
        self, state: SchedulerState, actions: Sequence[float], metrics: RoundMetrics
    ) -> SchedulerState:
        """Scale `actions` from [-1, 1] to a threshold change, and return the next state."""
        # With fewer rounds the steps are larger, so that the reachable thresholds are the same.
        scale = self.rounds / state.total_rounds if self.config.state == "relative" else 1.0
        threshold_action, *skip_action = actions
        threshold_change = threshold_action * self.config.max_step * scale
        return state.apply_action(threshold_change, metrics, *skip_action)
