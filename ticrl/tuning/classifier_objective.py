"""The `Objective` that tunes the classifier: a trial runs one `TrainingJob`."""

import json
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from ticrl.config_base import BaseConfig, validate_config
from ticrl.curriculum.base import DifficultyRanking
from ticrl.data.transforms import get_stored_image_size
from ticrl.errors import InputError
from ticrl.models.factory import create_model
from ticrl.models.spec import ArraySource, add_key_prefix, select_key_prefix
from ticrl.scoring.config import ScorerConfig
from ticrl.scoring.difficulty import DifficultyComponents
from ticrl.storage.shards import ShardedArray
from ticrl.training.classifier import Classifier, move_to_default_device
from ticrl.training.data import TrainingInputs
from ticrl.training.distillation import TeacherTargets
from ticrl.training.evaluation import compute_logits
from ticrl.training.job import TrainingJob
from ticrl.training.metrics import compute_loss_and_accuracy
from ticrl.training.trainer import TrainerState
from ticrl.tuning.objective import (
    Checkpoint,
    DeadlineError,
    Objective,
    StepResult,
    Trial,
    TrialConfig,
    Weights,
)
from ticrl.tuning.search_space import CLASSIFIER_GROUPS, ENCODER_SETTINGS, ParameterRange, SweepSpec
from ticrl.tuning.trial_store import TrialState

# Settings that need the dataset or model files. The driver prepares each of their combinations.
_PREPARED_SETTINGS = (
    *ENCODER_SETTINGS,
    "classifier.model",
    "classifier.image_size",
    "classifier.ocr_language",
    "schedule",
    "deliver",
)
# ASHA compares the trials after 2 and 4 steps: a quarter and a half of their budgets.
_STEP_COUNT = 8
_MODEL_PREFIX, _VIEWS_KEY = "model.", "views"


@dataclass(frozen=True)
class PreparedTargets:
    """The teacher's targets, which are linear in `classifier.teacher_weight`."""

    train_indices: NDArray[np.intp]
    label_probabilities: NDArray[np.float32]
    """The targets' probabilities at a weight of 0."""
    teacher_targets: TeacherTargets
    """The targets at a weight of 1, with embeddings."""

    def add_to_job(self, job: TrainingJob) -> TrainingJob:
        """Return `job` with the targets that its config specifies."""
        weight, targets = np.float32(job.config.teacher_weight), self.teacher_targets
        probabilities = weight * targets.probabilities + (1 - weight) * self.label_probabilities
        if not job.config.distillation_weight:
            targets = replace(targets, embeddings=targets.embeddings[:, :0])
        targets = replace(targets, probabilities=probabilities)
        return job.with_teacher_targets(targets, self.train_indices)


@dataclass(frozen=True)
class PreparedStudent:
    """What trains a student, for one combination of the prepared settings."""

    job: TrainingJob
    """On the given labels."""
    inputs: TrainingInputs
    measurer: ScorerConfig
    components: DifficultyComponents
    targets: PreparedTargets | None
    """None if the student does not learn from a teacher."""
    latency_ms: float


@dataclass(frozen=True)
class PreparedProbe:
    """The result of the model `probe`, which has no training."""

    val_accuracy: float
    latency_ms: float


@dataclass(frozen=True)
class ClassifierObjective(Objective):
    """A trial's score is the validation accuracy of its student alone, or of its probe."""

    prepared: Mapping[str, PreparedStudent | PreparedProbe]
    max_latency_ms: float = math.inf

    @classmethod
    def from_spec(
        cls,
        spec: SweepSpec,
        prepare: Callable[[TrialConfig], PreparedStudent | PreparedProbe],
        max_latency_ms: float,
    ) -> Self:
        """Call `prepare` for each combination of the swept settings that need files."""
        configs = spec.list_combinations(_PREPARED_SETTINGS)
        return cls({_get_preparation_key(each): prepare(each) for each in configs}, max_latency_ms)

    @property
    def uses_gpus(self) -> bool:
        return any(isinstance(each, PreparedStudent) for each in self.prepared.values())

    def materialize(self, store_array: Callable[[ArraySource], ShardedArray]) -> Self:
        """Return a copy for workers. Models that read the same pages share one stored array."""
        prepared = dict(self.prepared)
        stored_inputs: dict[object, TrainingInputs] = {}
        for key, student in self.prepared.items():
            if isinstance(student, PreparedStudent):
                inputs, spec = student.inputs, student.inputs.model_spec
                shape = len(inputs.pixels), *inputs.pixels[:1].shape[1:]
                pages_key = shape, spec.architecture.get("ocr_language")
                if pages_key not in stored_inputs:
                    stored_inputs[pages_key] = inputs.materialize(shape[1], store_array)
                inputs = replace(stored_inputs[pages_key], model_spec=spec)
                prepared[key] = replace(student, inputs=inputs)
        return replace(self, prepared=prepared)

    def get_prepared(self, config: TrialConfig) -> PreparedStudent | PreparedProbe:
        return self.prepared[_get_preparation_key(config)]

    def create_job(self, config: TrialConfig) -> TrainingJob:
        """Return the job that `fit` would run with the settings of the trial."""
        student = self._get_student(config)
        job, measurer = student.job, _override_group(student.measurer, "measurer", config)
        job = replace(
            job,
            ranking=DifficultyRanking.from_components(student.components, measurer, job.seed),
            config=_override_group(job.config, "classifier", config),
            pacing=_override_group(job.pacing, "pacing", config),
        )
        return student.targets.add_to_job(job) if student.targets else job

    def create_trial(self, config: TrialConfig, checkpoint: Checkpoint | None) -> Trial:
        prepared = self.get_prepared(config)
        if prepared.latency_ms > self.max_latency_ms:
            raise InputError(
                f"The model takes {prepared.latency_ms:.3g} ms per page, and max_latency_ms is "
                f"{self.max_latency_ms:g}."
            )
        if isinstance(prepared, PreparedProbe):
            return _ProbeTrial(prepared.val_accuracy)
        return _StudentTrial(self.create_job(config), prepared.inputs, checkpoint)

    def evaluate_weights(self, config: TrialConfig, weights: Weights, seed_index: int) -> float:
        """Return the validation accuracy, which does not depend on `seed_index`."""
        prepared = self.get_prepared(config)
        if isinstance(prepared, PreparedProbe):
            return prepared.val_accuracy
        return self.create_classifier(config, weights)[1]

    def create_classifier(self, config: TrialConfig, weights: Weights) -> tuple[Classifier, float]:
        """Return the calibrated student with a trial's `weights`, and its validation accuracy."""
        student = self._get_student(config)
        job, inputs = student.job, student.inputs
        model = _create_model(inputs, select_key_prefix(weights, _MODEL_PREFIX))
        val = inputs.create_dataset(job.splits[1], job.labels, job.config.image_size)
        logits = compute_logits(model, val.inputs, val.tokens)
        classifier = Classifier.from_validation_logits(
            model,
            inputs.model_spec.architecture,
            job.classes,
            job.config.image_size,
            logits,
            val.labels,
            color=inputs.color,
        )
        return classifier, compute_loss_and_accuracy(logits, val.labels)[1]

    def create_checkpoint(self, config: TrialConfig, trial_state: TrialState) -> TrainerState:
        """Return the trainer's state at the end of a trial, without the optimizer's moments."""
        trainer = self.create_job(config).create_trainer(self._get_student(config).inputs)
        state, weights = trainer.state_dict(), trial_state.best_weights
        state["tensors"]["model"] = select_key_prefix(weights, _MODEL_PREFIX)
        progress = {"history": trial_state.history, "seconds": trial_state.seconds}
        return state | progress | {"views": weights[_VIEWS_KEY]}

    def is_complete(self, config: TrialConfig, state: TrialState) -> bool:
        """Return whether the trial has spent its whole budget."""
        if state.error or not state.history:
            return state.finished and not state.error
        job = self._get_student(config).job
        budget = replace(job, config=_override_group(job.config, "classifier", config)).budget
        return bool(state.history[-1]["page_views"] >= budget.total_views)

    def _get_student(self, config: TrialConfig) -> PreparedStudent:
        student = self.get_prepared(config)
        if not isinstance(student, PreparedStudent):
            raise TypeError(f"The trial {config} has no student.")
        return student


@dataclass(frozen=True)
class _ProbeTrial(Trial):
    val_accuracy: float

    def step(self) -> StepResult:
        return StepResult(self.val_accuracy, {}, [], None)

    def close(self) -> None:
        pass


class _StudentTrial(Trial):
    def __init__(
        self, job: TrainingJob, inputs: TrainingInputs, checkpoint: Checkpoint | None
    ) -> None:
        self._trainer = job.create_trainer(inputs, checkpoint)
        self._rounds = job.iter_rounds(self._trainer)

    def set_deadline(self, timestamp: float) -> None:
        def check_deadline(batch_size: int) -> None:
            if time.time() > timestamp:
                raise DeadlineError

        self._trainer.on_batch_end = check_deadline

    def step(self) -> StepResult:
        trainer = self._trainer
        end_fraction = (math.floor(trainer.budget_fraction * _STEP_COUNT) + 1) / _STEP_COUNT
        try:
            while trainer.budget_fraction < end_fraction:
                next(self._rounds)
        except torch.OutOfMemoryError:
            raise InputError(
                "The GPU is out of memory. Lower classifier.batch_size or classifier.image_size."
            ) from None
        state = trainer.state_dict()
        weights = add_key_prefix(state["tensors"]["model"], _MODEL_PREFIX)
        return StepResult(
            score=trainer.evaluate_val_split()[1],
            best_weights=weights | {_VIEWS_KEY: state["views"]},
            history=list(trainer.history),
            checkpoint=None if trainer.finished else state,
        )

    def close(self) -> None:
        # Frees the GPU's memory before the actor's next trial.
        del self._rounds, self._trainer


def create_untrained_classifier(job: TrainingJob, inputs: TrainingInputs) -> Classifier:
    """Return the initial model of `job`, which predicts as fast as the trained one."""
    model = _create_model(inputs, inputs.model_spec.weights)
    sizes = job.config.image_size, get_stored_image_size(job.config.image_size)
    return Classifier(model, inputs.model_spec.architecture, job.classes, *sizes, 1.0, inputs.color)


def average_weights(all_weights: list[Weights]) -> Weights:
    """Return the mean of the floating-point arrays. Counters are those of the first trial."""
    return {
        key: np.mean([weights[key] for weights in all_weights], axis=0, dtype=array.dtype)
        if array.dtype.kind == "f"
        else array
        for key, array in all_weights[0].items()
    }


def validate_classifier_parameter(name: str, values: ParameterRange) -> None:
    """Raise `InputError` if a classifier sweep cannot search the setting `name` over `values`."""
    if name.partition(".")[0] not in (*CLASSIFIER_GROUPS, "measurer"):
        raise InputError(
            f"Search space key {name!r} cannot be part of a classifier sweep, which searches "
            f"{', '.join(CLASSIFIER_GROUPS)} and measurer. Move it to `settings`."
        )
    if name in _PREPARED_SETTINGS:
        values.require_choice(name)


def _create_model(inputs: TrainingInputs, weights: Weights) -> torch.nn.Module:
    with torch.random.fork_rng([]):
        model = create_model(replace(inputs.model_spec, weights=weights))
    move_to_default_device(model)
    return model


def _override_group[Config: BaseConfig](config: Config, group: str, trial: TrialConfig) -> Config:
    """Return `config` with those values of `trial` that are in `group`. Reads no files."""
    overrides = select_key_prefix(trial, f"{group}.")
    return validate_config(type(config), config.model_dump() | overrides, group)


def _get_preparation_key(config: TrialConfig) -> str:
    return json.dumps([config.get(name) for name in _PREPARED_SETTINGS])
