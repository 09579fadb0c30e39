"""The persisted state of a sweep. Only the driver accesses it, so workers need no shared disk."""

import hashlib
import json
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ticrl.storage import artifacts
from ticrl.storage.directory import Directory
from ticrl.storage.serialization import load_checkpoint, save_checkpoint
from ticrl.tuning.objective import Checkpoint, TrialConfig, Weights


def hash_trial_config(config: TrialConfig) -> str:
    """Return the key of `config`, which is also the file name of its state."""
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class TrialState:
    """The progress of the trial with one config."""

    scores: list[float] = field(default_factory=list)
    """`StepResult.score` of each completed step."""
    history: list[dict[str, Any]] = field(default_factory=list)
    best_weights: Weights = field(default_factory=dict)
    seconds: float = 0.0
    error: str = ""
    checkpoint: Checkpoint | None = None
    """None before the first step and after the last. Empty if Tune stores it."""

    @property
    def finished(self) -> bool:
        return bool(self.scores) and self.checkpoint is None

    def to_dict(self) -> dict[str, Any]:
        """Return the persisted form, whose keys are a file format."""
        return {
            "scores": self.scores,
            "history": self.history,
            "best_actor": self.best_weights,
            "seconds": self.seconds,
            "error": self.error,
            "search": self.checkpoint,
        }

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Invert `to_dict`."""
        return cls(
            scores=values["scores"],
            history=values["history"],
            best_weights=values["best_actor"],
            seconds=values["seconds"],
            error=values["error"],
            checkpoint=values["search"],
        )


class TrialStore:
    """An index of the started trials, and one state file per distinct config, in `directory`."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        directory.sync_from_remote()
        index_path = directory.local / artifacts.SWEEP_INDEX
        index = json.loads(index_path.read_bytes()) if index_path.exists() else {}
        self.configs: list[TrialConfig] = index.get("points", [])
        """In the order in which their trials started."""
        self._previous_seconds: float = index.get("seconds", 0.0)
        self._start_time: float | None = None
        self.states = {
            key: TrialState.from_dict(values)
            for key in map(hash_trial_config, self.configs)
            if (values := load_checkpoint(directory, key))
        }
        """By `hash_trial_config`."""

    @property
    def elapsed_seconds(self) -> float:
        """The time spent in `measure_time`, including the runs before the sweep was resumed."""
        if self._start_time is None:
            return self._previous_seconds
        return self._previous_seconds + time.monotonic() - self._start_time

    @contextmanager
    def measure_time(self) -> Iterator[None]:
        """Add the duration of the block to `elapsed_seconds`."""
        self._start_time = time.monotonic()
        try:
            yield
        finally:
            self._previous_seconds, self._start_time = self.elapsed_seconds, None
        self._write_index()

    def add_config(self, config: TrialConfig) -> None:
        """Record that the next trial has started."""
        self.configs.append(config)
        self._write_index()

    def save_state(self, config: TrialConfig, state: TrialState) -> None:
        """Save `state`, unless another trial with an equal `config` has at least as many steps."""
        key = hash_trial_config(config)
        if len(state.scores) > len(self.states.get(key, TrialState()).scores):
            self.states[key] = state
            save_checkpoint(self._directory, key, state.to_dict())
            self._write_index()

    def drop_weights(self, kept_configs: Collection[TrialConfig]) -> None:
        """Delete the weights of the finished trials whose config is not in `kept_configs`."""
        for key in self.states.keys() - set(map(hash_trial_config, kept_configs)):
            if (state := self.states[key]).finished and state.best_weights:
                self.states[key] = replace(state, best_weights={})
                save_checkpoint(self._directory, key, self.states[key].to_dict())

    def get_trials(self) -> dict[int, tuple[TrialConfig, TrialState]]:
        """Return the trials that have completed a step, numbered from 1."""
        trials = [
            (config, state)
            for config in self.configs
            if (state := self.states.get(hash_trial_config(config)))
        ]
        return dict(enumerate(trials, 1))

    def count_steps(self) -> int:
        """Return the number of completed steps of all trials."""
        return sum(len(state.scores) for state in self.states.values())

    def delete_files(self) -> None:
        """Delete the index and all state files."""
        for path in list(self._directory.local.glob("*")):
            self._directory.remove_file(path.name)

    def _write_index(self) -> None:
        index = {"points": self.configs, "seconds": self.elapsed_seconds}
        self._directory.write_text(artifacts.SWEEP_INDEX, json.dumps(index))
