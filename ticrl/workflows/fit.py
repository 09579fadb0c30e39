"""Train a classifier with a schedule, and evaluate it once on the test split."""

import json
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ticrl.console import log_message
from ticrl.curriculum.policy import Policy
from ticrl.curriculum.schedules import ScheduleName
from ticrl.data.dataset import Dataset
from ticrl.data.label_noise import LabelNoiseKind
from ticrl.errors import InputError
from ticrl.integrations.trackers import create_callbacks
from ticrl.report import write_report
from ticrl.storage import artifacts
from ticrl.storage.tables import read_table, write_table
from ticrl.training.callbacks import MetricsCallback
from ticrl.training.job import DivergedFitError
from ticrl.training.metrics import FitResult, mask_repeated_validation
from ticrl.workflows.config import RunConfig
from ticrl.workflows.context import (
    Measurer,
    Preset,
    Quality,
    RunContext,
    document_run_arguments,
    load_policy,
)
from ticrl.workflows.delivery import DeliveredModel, deliver_model
from ticrl.workflows.evaluate import describe_evaluation, write_evaluation
from ticrl.workflows.fit_loop import train_classifier
from ticrl.workflows.manifest import build_score_inputs
from ticrl.workflows.refit import describe_refit, needs_refit, write_refit_model
from ticrl.workflows.run_directory import Location, RunDirectory, StepInputs, serialize_inputs
from ticrl.workflows.score import ScoredDataset, write_scores
from ticrl.workflows.training_setup import TrainingSetup

_RESULT_VERSION = 1


@document_run_arguments
def fit(
    data: Location,
    out: Location | None = None,
    *,
    model: str | None = None,
    unlabeled: Location | None = None,
    epochs: float | None = None,
    image_size: int | None = None,
    schedule: ScheduleName | None = None,
    policy: Location | None = None,
    init: Location | None = None,
    refit: bool | None = None,
    tracker: str | None = None,
    seed: int | None = None,
    config: Location | None = None,
    preset: Preset | None = None,
    measurer: Measurer | None = None,
    quality: Quality | None = None,
    splits: Location | None = None,
    corrections: Location | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    label_noise: float | None = None,
    label_noise_kind: LabelNoiseKind | None = None,
    thumbnails: bool | None = None,
    address: str | None = None,
    workers: int | None = None,
    cpus_per_worker: float | None = None,
    gpus_per_worker: float | None = None,
    **settings: Any,
) -> FitResult:
    """Train a classifier on `data`, and return its validation and test metrics.

    Writes `model.safetensors`, `history.csv`, `result.json`, `evaluation.json` and `report.html`.
    An interrupted call resumes from its last checkpoint. With `workers`, training is data-parallel.

    Parameters
    ----------
    schedule
        Selects the pages of each round: `agent` (the default), `standard` or another baseline.
    policy
        A `policy.safetensors`. The default is the one in `out`, or else the shipped policy. Pages
        are scored with the measurer that it was trained with, unless `measurer` is provided.
    """
    context = RunContext.from_arguments(locals(), excluded=["policy"])
    world_size = context.ray.resources.workers or 1
    if (batch_size := context.config.classifier.batch_size) < 2 * world_size:
        raise InputError(
            f"classifier.batch_size must be {2 * world_size} or more, because {world_size} workers "
            f"split each batch; got {batch_size}."
        )
    return _fit_with_policy(context, policy, world_size)


def _fit_with_policy(
    user_context: RunContext, policy_path: Location | None, world_size: int
) -> FitResult:
    context, policy = load_policy(user_context, policy_path, [user_context.config.schedule])
    context.log_unused_settings(schedules=[context.config.schedule])
    with context.ray:
        dataset = context.load_dataset()
        setup = TrainingSetup.load(context, dataset)
        inputs = build_score_inputs(dataset, context.config)
        inputs |= setup.build_fit_inputs(policy)
        migrate = partial(_correct_recorded_measurer, dataset, user_context.config, inputs)
        with context.open_directory(inputs, migrate) as directory:
            scored = write_scores(dataset, context, directory)
            return run_fit_step(scored, setup, policy, directory, world_size)


def run_fit_step(
    scored: ScoredDataset,
    setup: TrainingSetup,
    policy: Policy,
    directory: RunDirectory,
    world_size: int = 1,
) -> FitResult:
    """Train, evaluate and refit the classifier, unless `directory` has done so.

    Returns the result of the evaluated model.
    """
    context = setup.context
    callback = create_callbacks(directory, context.tracker)
    if needs_training := not directory.has_valid_outputs(artifacts.RESULT, artifacts.MODEL):
        _write_model(scored, setup, policy, directory, world_size, callback)
    directory.remove_file(artifacts.FIT_CHECKPOINT)
    result = FitResult.from_dict(json.loads((directory.local / artifacts.RESULT).read_bytes()))
    if needs_training or context.tracker:
        _log_metrics(callback, directory, result, context.config)
    thumbnails = context.thumbnails
    if needs_training or thumbnails is not None or not directory.has_file(artifacts.REPORT):
        write_report(directory, thumbnails=thumbnails)
    log_message(_describe_result(result))
    for line in describe_evaluation(directory):
        log_message(line)
    if needs_refit(directory, bool(context.refit)):
        write_refit_model(scored, setup, policy, directory, world_size)
        write_report(directory)
    log_message(*describe_refit(directory), f"Wrote {directory}.")
    return result


def _write_model(
    scored: ScoredDataset,
    setup: TrainingSetup,
    policy: Policy,
    directory: RunDirectory,
    world_size: int,
    callback: MetricsCallback,
) -> None:
    """Train the student if there is one, and write the model with its results."""
    context, config = setup.context, setup.context.config
    train_count = len(scored.featurized.train_indices)
    if setup.model_spec is None:
        view_counts = np.zeros(train_count, np.int64)
        delivered = deliver_model(scored, config, setup.load_cascade_images(), None)
    else:
        (job,) = setup.create_jobs(scored, config, policy, [config.schedule])
        inputs = setup.load_inputs()
        try:
            trainer = train_classifier(job, inputs, directory, context.ray, world_size, callback)
        except DivergedFitError:
            # Resuming would diverge again, and these files would block other settings.
            directory.remove_file(artifacts.FIT_CHECKPOINT)
            directory.remove_file(artifacts.HISTORY)
            raise
        write_table(directory, artifacts.HISTORY, pd.DataFrame(trainer.history))
        view_counts = trainer.view_counts[:train_count]
        student = job.calibrate_classifier(trainer, inputs)
        images = setup.load_cascade_images() if config.deliver == "cascade" else inputs.pixels
        delivered = deliver_model(scored, config, images, student, inputs.words)

    _write_page_results(scored.dataset, delivered, view_counts, directory)
    setup.write_seen_pages(directory, ("train", "val"))
    directory.write_bytes(artifacts.MODEL, delivered.model.to_bytes())
    # `result.json` marks the step as complete, so it is written last.
    content = {"format_version": _RESULT_VERSION, **delivered.result.to_dict()}
    directory.write_text(artifacts.RESULT, json.dumps(content, indent=2) + "\n")


def _write_page_results(
    dataset: Dataset,
    delivered: DeliveredModel,
    view_counts: NDArray[np.int64],
    directory: RunDirectory,
) -> None:
    """Write `pages.csv`, and the evaluation of the test split."""
    test_indices = dataset.get_split_indices("test")
    predicted_labels = np.array(dataset.classes)[delivered.probabilities.argmax(1)]
    page_results = dataset.table.assign(
        views=pd.Series(view_counts, dataset.get_split_indices("train"), dtype="Int64"),
        predicted_label=pd.Series(predicted_labels, test_indices, dtype="str"),
        leaked=dataset.leaked,
    )
    write_table(directory, artifacts.PAGES, page_results)
    write_evaluation(
        directory,
        dataset.table.iloc[test_indices],
        delivered.probabilities,
        dataset.classes,
        seen=dataset.leaked[test_indices],
        trusted=dataset.trusted[test_indices],
        statuses=delivered.statuses,
    )


def _log_metrics(
    callback: MetricsCallback, directory: RunDirectory, result: FitResult, config: RunConfig
) -> None:
    if directory.has_file(artifacts.HISTORY):
        history = read_table(directory.local / artifacts.HISTORY)
        callback.log_history(mask_repeated_validation(history))
    callback.log_result(result, config.model_dump(mode="json"))


def _describe_result(result: FitResult) -> str:
    accuracy, with_duplicates = result.test_accuracy, result.test_accuracy_with_duplicates
    if with_duplicates is None:
        text = "There are no test pages." if accuracy is None else f"Test accuracy {accuracy:.1%}."
    elif accuracy is None:
        text = (
            f"Every test page duplicates a page of another split. On those: {with_duplicates:.1%}."
        )
    else:
        text = (
            f"Test accuracy {accuracy:.1%}, without the test pages that duplicate another split's "
            f"({with_duplicates:.1%} with them)."
        )
    text += f" Validation accuracy {result.val_accuracy:.1%}."
    if result.page_views:
        text += (
            f" {result.page_views:,} page views of {result.pages_used:,} pages in "
            f"{result.seconds:.0f} s."
        )
    if result.student_test_accuracy is not None:
        text += (
            f" The student alone reaches {result.student_test_accuracy:.1%}, and the gate routes "
            f"{result.teacher_fraction:.0%} of the test pages to the teacher."
        )
    return text


def _correct_recorded_measurer(
    dataset: Dataset, user_config: RunConfig, inputs: StepInputs, directory: RunDirectory
) -> None:
    """Let a fit resume whose manifest has the default measurer, though it used the policy's.

    Only format 1 directories, which record no `deliver`, can have one.
    `user_config` lacks the policy's measurer,
    and `inputs` has it.
    """
    steps = directory.read_steps()
    fit_step, score_step = steps.get("fit", {}), serialize_inputs(inputs["score"])
    if (
        fit_step.get("policy") == inputs["fit"]["policy"]
        and "deliver" not in fit_step
        and steps["score"].items()
        <= serialize_inputs(build_score_inputs(dataset, user_config)["score"]).items()
    ):
        directory.write_steps(steps | {"score": score_step})
