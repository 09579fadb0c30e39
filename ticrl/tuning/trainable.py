"""The adapters from a `SweepSpec` and an `Objective` to Tune's search space and `Trainable`."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray import tune
from ray.tune.result import SHOULD_CHECKPOINT

from ticrl.errors import InputError
from ticrl.models.device import configure_malloc
from ticrl.storage.directory import Directory
from ticrl.storage.serialization import CorruptFileError, load_checkpoint, save_checkpoint
from ticrl.tuning.objective import DeadlineError, Objective, Trial, TrialConfig
from ticrl.tuning.search_space import ParameterRange, SweepSpec
from ticrl.tuning.trial_store import TrialState, hash_trial_config

SCORE_KEY, STEP_KEY = "val_accuracy", "step"
STATES_KEY = "trial_states"
"""In a step's result, a list with the new `TrialState`. It is empty for a replayed step."""
_CHECKPOINT_FILE = "trial.checkpoint"
# On a GPU, a step can take less time than writing its checkpoint.
_TRAIN_TO_SAVE_TIME_RATIO = 10


@dataclass(frozen=True)
class TuneSpace:
    """The search space for Tune. A choice is an index, because Optuna rejects lists as values."""

    spec: SweepSpec
    first_config: TrialConfig | None = None
    """The point of the space that the first trial uses."""

    def create_param_space(self) -> dict[str, Any]:
        first_indices = self.encode_config(self.first_config) if self.first_config else {}
        return {
            name: self._create_domain(values, first_indices.get(name, 0))
            for name, values in self.spec.space.items()
        }

    def decode_config(self, tune_config: Mapping[str, Any]) -> TrialConfig:
        return {
            name: values.choice[tune_config[name]] if values.choice else tune_config[name]
            for name, values in self.spec.space.items()
        }

    def encode_config(self, config: TrialConfig) -> dict[str, Any]:
        return {
            name: values.choice.index(config[name]) if values.choice else config[name]
            for name, values in self.spec.space.items()
        }

    def _create_domain(self, values: ParameterRange, first_index: int) -> Any:
        if values.choice:
            indices = list(range(len(values.choice)))
            if self.spec.search == "grid":
                return tune.grid_search(indices[first_index:] + indices[:first_index])
            return tune.choice(indices)
        lower, upper = values.get_choices_or_bounds()
        if values.integer:
            return tune.randint(lower, upper + 1)
        return tune.uniform(lower, upper) if values.uniform else tune.loguniform(lower, upper)


@dataclass(frozen=True)
class TrainableArguments:
    """What all trials of one run of Tune share, through the object store."""

    objective: Objective
    space: TuneSpace
    saved_states: Mapping[str, TrialState]
    uses_tune_checkpoints: bool
    """Whether Tune stores the trials' checkpoints. Otherwise they are sent to the driver."""
    deadline: float
    """The `time.time()` of the sweep's time limit."""
    requires_result: bool
    """Whether a trial's first step is exempt from `deadline`."""


class ObjectiveTrainable(tune.Trainable):
    """Runs a `Trial`. The steps of `saved_states` are replayed from their scores.

    Tune's searcher and scheduler then receive the same results again, and need no saved state.
    """

    arguments: "ray.ObjectRef[TrainableArguments]"

    def setup(self, config: dict[str, Any]) -> None:
        configure_malloc()
        self._arguments = arguments = ray.get(self.arguments)
        self._trial_config = arguments.space.decode_config(config)
        state = arguments.saved_states.get(hash_trial_config(self._trial_config))
        # A trial whose checkpoint Tune stores starts again, unless Tune calls `load_checkpoint`.
        self._state = TrialState() if state is None or state.checkpoint == {} else state
        self._trial: Trial | None = None
        self._step_count = 0
        self._new_states: list[TrialState] = []
        self._next_save_time = 0.0

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True

    def step(self) -> dict[str, Any]:
        self._new_states, should_checkpoint = [], False
        if self._step_count == len(self._state.scores):
            try:
                self._state = state = self._run_trial_step(self._state)
            except DeadlineError:
                return self._create_result(done=True)
            if self._arguments.uses_tune_checkpoints and not state.finished:
                state = replace(state, checkpoint={})
                should_checkpoint = time.monotonic() >= self._next_save_time
            self._new_states.append(state)
        self._step_count += 1
        done = self._state.finished and self._step_count == len(self._state.scores)
        return self._create_result(done=done) | {SHOULD_CHECKPOINT: should_checkpoint}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        # Tune copies the last result into its experiment snapshot, which must not hold weights.
        self._new_states.clear()
        start_time = time.monotonic()
        state = replace(self._state, best_weights={})
        save_checkpoint(Directory(checkpoint_dir), _CHECKPOINT_FILE, state.to_dict())
        end_time = time.monotonic()
        self._next_save_time = end_time + _TRAIN_TO_SAVE_TIME_RATIO * (end_time - start_time)

    def load_checkpoint(self, checkpoint: Any) -> None:
        values = load_checkpoint(Directory(checkpoint), _CHECKPOINT_FILE)
        if values and not self._state.finished:
            self._state = TrialState.from_dict(values)
            self._step_count = len(self._state.scores)

    def restore(self, checkpoint_path: Any) -> None:
        # After a kill, the snapshot may name a deleted checkpoint. The trial then starts again.
        with suppress(ValueError, CorruptFileError):
            super().restore(checkpoint_path)

    def cleanup(self) -> None:
        if self._trial:
            self._trial.close()

    def _create_result(self, *, done: bool) -> dict[str, Any]:
        return {
            SCORE_KEY: self._state.scores[self._step_count - 1] if self._step_count else 0.0,
            STEP_KEY: self._step_count,
            STATES_KEY: self._new_states,
            "done": done,
        }

    def _run_trial_step(self, state: TrialState) -> TrialState:
        start_time, arguments = time.monotonic(), self._arguments
        try:
            if self._trial is None:
                self._trial = arguments.objective.create_trial(self._trial_config, state.checkpoint)
            if state.scores or not arguments.requires_result:
                self._trial.set_deadline(arguments.deadline)
            result = self._trial.step()
        except InputError as error:
            return replace(state, scores=[*state.scores, 0.0], error=str(error), checkpoint=None)
        return TrialState(
            scores=[*state.scores, result.score],
            history=result.history,
            best_weights=result.best_weights,
            seconds=state.seconds + time.monotonic() - start_time,
            checkpoint=result.checkpoint,
        )
