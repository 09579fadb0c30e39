"""`TrainingJob`: one classifier under one schedule, from initialization to the test split."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ticrl.curriculum.base import DifficultyRanking, RoundPlan, Schedule, TrainingProgress
from ticrl.curriculum.policy import Policy
from ticrl.curriculum.schedules import PacingConfig, ScheduleName, create_schedule
from ticrl.curriculum.state import RoundMetrics
from ticrl.errors import InputError
from ticrl.training.budget import Budget
from ticrl.training.classifier import Classifier
from ticrl.training.config import TrainingConfig
from ticrl.training.data import ClassificationTask, TrainingInputs
from ticrl.training.ddp import SINGLE_PROCESS, DistributedContext
from ticrl.training.distillation import TeacherTargets
from ticrl.training.evaluation import compute_logits
from ticrl.training.metrics import FitResult, compute_loss_and_accuracy
from ticrl.training.trainer import DivergedError, Trainer


class DivergedFitError(InputError):
    """Training diverged under the user's `classifier` settings."""


@dataclass(frozen=True)
class _ReplayingSchedule(Schedule):
    """Makes `schedule` observe the `metrics` of another run, at the same fraction of the budget."""

    schedule: Schedule
    metrics: tuple[RoundMetrics, ...]
    get_budget_fraction: Callable[[], float]

    def plan_round(self, progress: TrainingProgress) -> RoundPlan:
        return self.schedule.plan_round(progress)

    def observe(self, metrics: RoundMetrics) -> None:
        finished_rounds = round(self.get_budget_fraction() * len(self.metrics))
        self.schedule.observe(self.metrics[max(finished_rounds - 1, 0)])

    def state_dict(self) -> dict[str, Any]:
        return self.schedule.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.schedule.load_state_dict(state)


@dataclass(frozen=True)
class TrainingJob:
    """The configuration of one training run.

    It excludes the image data, so that the jobs on a worker can share one `TrainingInputs`.
    """

    splits: tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.intp]]
    """The page indices of the training, validation and test splits."""
    labels: NDArray[np.int64]
    classes: list[str]
    ranking: DifficultyRanking
    config: TrainingConfig
    """A resolved config."""
    schedule: ScheduleName
    pacing: PacingConfig
    policy: Policy
    seed: int
    leaked: NDArray[np.bool_] | None = None
    """Whether each test page duplicates a training or validation page."""
    targets: TeacherTargets | None = None
    unlabeled_count: int = 0
    """How many pages at the end of the training split have only the teacher's targets."""
    replayed_metrics: tuple[RoundMetrics, ...] = ()
    """The rounds of another run, which the schedule observes if no page is held out."""

    @property
    def budget(self) -> Budget:
        """The page views of the job, which only the labeled training pages add to."""
        return Budget(self.config, len(self.splits[0]) - self.unlabeled_count)

    def with_teacher_targets(
        self, targets: TeacherTargets, train_indices: NDArray[np.intp]
    ) -> "TrainingJob":
        """Return a copy that trains on `targets`, which has a row for each of `train_indices`.

        Those are the job's training pages, followed by any unlabeled pages, whose indices follow
        those of all labeled pages.
        """
        ranking = self.ranking.with_soft_targets(targets.probabilities, self.config.teacher_weight)
        unlabeled_count = len(ranking) - len(self.ranking)
        labels = np.append(self.labels, np.zeros(unlabeled_count, np.int64))
        labels[train_indices] = ranking.labels
        return replace(
            self,
            splits=(train_indices, *self.splits[1:]),
            labels=labels,
            ranking=ranking,
            targets=targets,
            unlabeled_count=unlabeled_count,
        )

    def create_trainer(
        self,
        inputs: TrainingInputs,
        state: dict[str, Any] | None = None,
        context: DistributedContext = SINGLE_PROCESS,
    ) -> Trainer:
        """Create the job's trainer, and restore it from the checkpoint `state` if there is one."""
        train, val = (
            inputs.create_dataset(indices, self.labels, self.config.image_size)
            for indices in self.splits[:2]
        )
        task = ClassificationTask(
            train, val, len(self.classes), inputs.model_spec, self.targets, self.unlabeled_count
        )
        trainer = Trainer(task, self.config, self.seed, context)
        if state:
            trainer.load_state_dict(state)
        return trainer

    def iter_rounds(self, trainer: Trainer) -> Iterator[RoundMetrics]:
        """Train the remaining rounds under the job's schedule, and yield their metrics."""
        schedule = create_schedule(
            self.schedule,
            self.ranking,
            policy=self.policy,
            pacing=self.pacing,
            rounds=trainer.budget.round_count,
            seed=self.seed,
        )
        if self.replayed_metrics:
            schedule = _ReplayingSchedule(
                schedule, self.replayed_metrics, lambda: trainer.budget_fraction
            )
        try:
            yield from trainer.iter_rounds(schedule)
        except DivergedError as error:
            raise DivergedFitError(f"{error} Lower classifier.learning_rate.") from None

    def calibrate_classifier(
        self, trainer: Trainer, inputs: TrainingInputs
    ) -> tuple[Classifier, FitResult]:
        """Return the calibrated classifier, and a result without test metrics."""
        val = trainer.task.val
        val_logits = compute_logits(trainer.model, val.inputs, val.tokens)
        classifier = Classifier.from_validation_logits(
            trainer.model,
            trainer.architecture,
            self.classes,
            self.config.image_size,
            val_logits,
            val.labels,
            color=inputs.color,
        )
        return classifier, FitResult.from_predictions(
            np.zeros(0, np.intp),
            np.zeros(0, np.int64),
            self.classes,
            view_counts=trainer.view_counts,
            seconds=trainer.seconds,
            val_accuracy=compute_loss_and_accuracy(val_logits, val.labels)[1],
        )

    def evaluate_test_split(
        self, trainer: Trainer, inputs: TrainingInputs
    ) -> tuple[Classifier, NDArray[np.intp], FitResult]:
        """Return the calibrated classifier, its predictions for the test split, and the result.

        No other part of training reads the test split.
        """
        classifier, val_result = self.calibrate_classifier(trainer, inputs)
        test_indices = self.splits[2]
        words = None if inputs.words is None else inputs.words.select_rows(test_indices)
        predictions = classifier.predict_proba(
            inputs.pixels.select_rows(test_indices), words
        ).argmax(1)
        result = FitResult.from_predictions(
            predictions,
            self.labels[test_indices],
            self.classes,
            leaked=self.leaked,
            view_counts=trainer.view_counts,
            seconds=trainer.seconds,
            val_accuracy=val_result.val_accuracy,
        )
        return classifier, predictions, result
