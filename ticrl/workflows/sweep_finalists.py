"""Choose the model that a classifier sweep delivers. Only validation pages are read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ticrl.inference.cascade import Cascade
from ticrl.training.config import PROBE_MODEL
from ticrl.tuning.classifier_objective import ClassifierObjective, PreparedStudent, average_weights
from ticrl.tuning.objective import TrialConfig
from ticrl.tuning.trial_store import TrialState, TrialStore, hash_trial_config
from ticrl.workflows.sweep_preparation import SweepPreparation

TrialResults = Mapping[int, tuple[TrialConfig, TrialState]]
"""By trial number."""


@dataclass(frozen=True)
class Finalist:
    """A model that the sweep could deliver."""

    kind: Literal["student", "cascade", "teacher"]
    trial_numbers: tuple[int, ...]
    """The trials whose weights are averaged. The first one has the settings."""
    config: TrialConfig
    state: TrialState | None
    """The student's weights and history."""
    val_accuracy: float
    latency_ms: float


def list_trials(store: TrialStore) -> TrialResults:
    """Return the started trials, also those that the time limit left without a result."""
    return {
        number: (config, store.states.get(hash_trial_config(config), TrialState()))
        for number, config in enumerate(store.configs, 1)
    }


def select_top_trials(
    objective: ClassifierObjective, store: TrialStore, count: int
) -> TrialResults:
    """Return the `count` best complete trials, and the first trial if it is complete.

    If none is complete, return the best partially trained one.
    """
    trials: dict[str, tuple[int, tuple[TrialConfig, TrialState]]] = {}
    for number, (config, state) in list_trials(store).items():
        if state.scores and not state.error and (state.best_weights or not state.history):
            trials.setdefault(hash_trial_config(config), (number, (config, state)))
    ranked = sorted(trials.values(), key=lambda item: -item[1][1].scores[-1])
    complete = {number: trial for number, trial in ranked if objective.is_complete(*trial)}
    kept_numbers = {1, *list(complete)[:count]}
    return {key: complete[key] for key in complete if key in kept_numbers} or dict(ranked[:1])


def evaluate_finalists(
    objective: ClassifierObjective, preparation: SweepPreparation, top_trials: TrialResults
) -> list[Finalist]:
    """Return the top trials in trial order, their weight average, and the cascades' teachers."""
    teachers = [
        Finalist("teacher", (), settings, None, each.probe.val_accuracy, each.probe.latency_ms)
        for each in preparation.cascade_teachers
        for settings in [each.encoder_settings | {"classifier.model": PROBE_MODEL}]
    ]
    complete = {key: trial for key, trial in top_trials.items() if objective.is_complete(*trial)}
    # A partially trained student could beat the teacher only by chance.
    if not complete and any(each.latency_ms <= objective.max_latency_ms for each in teachers):
        return teachers
    candidates = [((number,), top_trials[number][1]) for number in sorted(top_trials)]
    finalists: list[Finalist] = []
    for numbers, state in (*candidates, *_average_trials(objective, complete)):
        config = top_trials[numbers[0]][0]
        finalists += _evaluate_trial(objective, preparation, numbers, config, state)
    return finalists + teachers


def choose_finalist(finalists: list[Finalist], max_latency_ms: float) -> Finalist | None:
    """Return the most accurate of the finalists within `max_latency_ms`, the first if tied."""
    eligible = [finalist for finalist in finalists if finalist.latency_ms <= max_latency_ms]
    return max(eligible, key=lambda finalist: finalist.val_accuracy, default=None)


def _average_trials(
    objective: ClassifierObjective, ranked_trials: TrialResults
) -> Iterator[tuple[tuple[int, ...], TrialState]]:
    """Yield a greedy weight average, if it is more accurate than its best trial.

    Each student joins the average unless that lowers the validation accuracy. All start from the
    same weights, so the mean of those with one architecture is a working model.
    """
    architectures = {
        number: prepared.inputs.model_spec.architecture
        for number, (config, _) in ranked_trials.items()
        if isinstance(prepared := objective.get_prepared(config), PreparedStudent)
    }
    if not architectures:
        return
    best_number, *other_numbers = architectures
    config, state = ranked_trials[best_number]
    numbers, weights, accuracy = [best_number], state.best_weights, state.scores[-1]
    for number in other_numbers:
        if architectures[number] == architectures[best_number]:
            mean = average_weights([ranked_trials[n][1].best_weights for n in (*numbers, number)])
            if (mean_accuracy := objective.evaluate_weights(config, mean, 0)) >= accuracy:
                numbers, weights, accuracy = [*numbers, number], mean, mean_accuracy
    if accuracy > state.scores[-1]:
        yield tuple(numbers), replace(state, best_weights=weights, scores=[accuracy])


def _evaluate_trial(
    objective: ClassifierObjective,
    preparation: SweepPreparation,
    numbers: tuple[int, ...],
    config: TrialConfig,
    state: TrialState,
) -> list[Finalist]:
    """Return the model that `fit` saves with `config`, and a too slow cascade's student alone."""
    prepared = objective.get_prepared(config)
    student = Finalist("student", numbers, config, state, state.scores[-1], prepared.latency_ms)
    if not isinstance(prepared, PreparedStudent):
        return [replace(student, kind="teacher", state=None)]
    setup, teacher = preparation.load_setup(config), preparation.load_teacher(config)
    if setup.context.config.deliver != "cascade":
        return [student]
    val_images = setup.load_cascade_images().select_rows(teacher.scored.featurized.val_indices)
    cascade = Cascade.calibrate(
        teacher.scored.dataset.classes,
        teacher.model,
        objective.create_classifier(config, state.best_weights)[0],
        color=setup.color,
        val_images=val_images,
        val_teacher_logits=teacher.val_logits,
        val_labels=teacher.val_labels,
    )
    probabilities, is_gated = cascade.predict_with_teacher_logits(val_images, teacher.val_logits)
    finalist = replace(
        student,
        kind="cascade",
        val_accuracy=float(np.mean(probabilities.argmax(1) == teacher.val_labels)),
        latency_ms=student.latency_ms + float(is_gated.mean()) * teacher.probe.latency_ms,
    )
    return [finalist] if finalist.latency_ms <= objective.max_latency_ms else [finalist, student]
