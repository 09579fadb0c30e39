"""Load the pages, teachers and models that a classifier sweep's trials share, and time them."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ticrl.curriculum.policy import Policy
from ticrl.data.dataset import Dataset
from ticrl.inference.cascade import Cascade, TeacherModel
from ticrl.scoring.teacher import Teacher
from ticrl.training.config import PROBE_MODEL
from ticrl.training.data import TrainingInputs
from ticrl.training.job import TrainingJob
from ticrl.tuning.classifier_objective import (
    PreparedProbe,
    PreparedStudent,
    PreparedTargets,
    create_untrained_classifier,
)
from ticrl.tuning.objective import TrialConfig
from ticrl.tuning.search_space import ENCODER_SETTINGS
from ticrl.workflows.config import resolve_config
from ticrl.workflows.context import RunContext
from ticrl.workflows.score import ScoredDataset, score_dataset
from ticrl.workflows.training_setup import TrainingSetup

_TIMING_REPETITIONS = 5


def override_settings(context: RunContext, overrides: TrialConfig) -> RunContext:
    """Return `context` with `overrides`, which also replace the provided settings."""
    settings = {**context.settings, **overrides}
    return replace(context, settings=MappingProxyType(settings), config=resolve_config(settings))


@dataclass(frozen=True)
class SharedTeacher:
    """The scores of one encoder. The properties are those of its teacher as a classifier."""

    setup: TrainingSetup
    scored: ScoredDataset
    policy: Policy
    encoder_settings: TrialConfig
    """The swept settings that select the encoder."""

    @cached_property
    def val_logits(self) -> NDArray[np.float32]:
        return self.scored.compute_probe_logits(self.scored.featurized.val_indices)

    @property
    def val_labels(self) -> NDArray[np.int64]:
        return self.scored.featurized.labels[self.scored.featurized.val_indices]

    @cached_property
    def model(self) -> TeacherModel:
        teacher, measurer = self.scored.components.probe, self.setup.context.config.measurer
        if not isinstance(teacher, Teacher):
            raise TypeError(f"The measurer {measurer.name} has no teacher.")
        return TeacherModel.create(measurer.get_encoder_configs(), teacher.probe)

    @cached_property
    def probe(self) -> PreparedProbe:
        page = self.setup.load_cascade_images()[:1]
        classes = self.scored.dataset.classes
        cascade = Cascade(classes, self.model, None, self.setup.color, page.shape[1], 1.0)
        accuracy = float(np.mean(self.val_logits.argmax(1) == self.val_labels))
        return PreparedProbe(accuracy, _measure_latency_ms(lambda: cascade.predict_proba(page)))

    @cached_property
    def targets(self) -> PreparedTargets | None:
        """None if the measurer has no teacher."""

        def create_job(weight: float) -> TrainingJob:
            config = self.setup.context.config
            weights = {"teacher_weight": weight, "distillation_weight": weight}
            classifier = config.classifier.model_copy(update=weights)
            config = config.model_copy(update={"classifier": classifier})
            return self.setup.create_jobs(self.scored, config, self.policy, ["hold"])[0]

        label_job, teacher_job = create_job(0.0), create_job(1.0)
        if label_job.targets is None or teacher_job.targets is None:
            return None
        label_probabilities = label_job.targets.probabilities
        return PreparedTargets(teacher_job.splits[0], label_probabilities, teacher_job.targets)


class SweepPreparation:
    """Prepares trial configs on the driver. Each teacher and each model is loaded once."""

    def __init__(self, context: RunContext, dataset: Dataset, policy: Policy) -> None:
        self.context, self._dataset, self._policy = context, dataset, policy
        self._setups: dict[tuple[Any, ...], TrainingSetup] = {}
        self._teachers: dict[tuple[Any, ...], SharedTeacher] = {}
        self._students: dict[tuple[Any, ...], tuple[TrainingInputs, float]] = {}
        self.cascade_teachers: list[SharedTeacher] = []
        """The teachers that are part of a cascade in any prepared config."""

    def prepare(self, overrides: TrialConfig) -> PreparedStudent | PreparedProbe:
        """Return the inputs of the trials whose config contains `overrides`."""
        setup, teacher = self.load_setup(overrides), self.load_teacher(overrides)
        config = override_settings(self.context, overrides).config
        if config.classifier.model == PROBE_MODEL:
            return teacher.probe
        is_listed = any(teacher is each for each in self.cascade_teachers)
        if config.deliver == "cascade" and not is_listed:
            self.cascade_teachers.append(teacher)
        (job,) = setup.create_jobs(teacher.scored, config, self._policy, ["standard"])
        key = _get_model_key(setup.context), setup.color, setup.unlabeled is None
        if key not in self._students:
            inputs = setup.load_inputs()
            classifier, page = create_untrained_classifier(job, inputs), inputs.pixels[:1]
            words = None if inputs.words is None else inputs.words[:1]
            latency_ms = _measure_latency_ms(lambda: classifier.predict_proba(page, words))
            self._students[key] = inputs, latency_ms
        inputs, latency_ms = self._students[key]
        return PreparedStudent(
            job=replace(job, schedule=config.schedule),
            inputs=inputs,
            measurer=config.measurer,
            components=teacher.scored.components,
            targets=None if config.schedule == "standard" else teacher.targets,
            latency_ms=latency_ms,
        )

    def load_setup(self, overrides: TrialConfig) -> TrainingSetup:
        """Return the setup of the config with `overrides`. Raises `InputError` if it is invalid."""
        context = override_settings(self.context, overrides)
        config = context.config
        modes = config.measurer.name, config.deliver, config.schedule == "standard"
        if (key := (*_get_model_key(context), *modes)) not in self._setups:
            self._setups[key] = TrainingSetup.load(context, self._dataset)
        return replace(self._setups[key], context=context)

    def load_teacher(self, overrides: TrialConfig) -> SharedTeacher:
        """Return the teacher of the config with `overrides`."""
        settings = {name: overrides[name] for name in ENCODER_SETTINGS if name in overrides}
        setup = self.load_setup(overrides)
        if (key := (*settings.items(), setup.unlabeled is None)) not in self._teachers:
            scored = score_dataset(self._dataset, setup.context.config, self.context.ray)
            self._teachers[key] = SharedTeacher(setup, scored, self._policy, settings)
        return self._teachers[key]


def _get_model_key(context: RunContext) -> tuple[Any, ...]:
    config = context.config.classifier
    return config.model, config.image_size, config.ocr_language


def _measure_latency_ms(predict_page: Callable[[], object]) -> float:
    """Return the median duration of `predict_page`, after one call as a warmup."""
    predict_page()
    durations = []
    for _ in range(_TIMING_REPETITIONS):
        start_time = time.perf_counter()
        predict_page()
        durations.append(time.perf_counter() - start_time)
    return 1000 * statistics.median(durations)
