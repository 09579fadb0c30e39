"""`--refit`: train an evaluated model again on all splits, and keep the evaluated one beside it."""

import json
import time
from dataclasses import replace

import numpy as np

from ticrl.console import log_message
from ticrl.curriculum.policy import Policy
from ticrl.curriculum.state import RoundMetrics
from ticrl.inference.model_file import load_model
from ticrl.storage import artifacts
from ticrl.storage.tables import read_table
from ticrl.training.trainer import Trainer
from ticrl.workflows.delivery import refit_model
from ticrl.workflows.fit_loop import train_classifier
from ticrl.workflows.run_directory import RunDirectory
from ticrl.workflows.score import ScoredDataset, score_dataset
from ticrl.workflows.training_setup import TrainingSetup

_REFIT_VERSION = 1
_EVALUATED_KEY = "evaluated_model"
# What `predict`, `evaluate` and `--init` read from a run directory, apart from its seen pages.
_EVALUATED_FILES = (artifacts.MANIFEST, artifacts.SPLITS, artifacts.KEYS, artifacts.MODEL)


def needs_refit(directory: RunDirectory, is_requested: bool) -> bool:
    """Return whether the model of `directory` is the evaluated one, and is to be replaced."""
    has_started = _EVALUATED_KEY in json.loads((directory.local / artifacts.RESULT).read_bytes())
    if directory.has_file(artifacts.REFIT):
        # The fit step writes a result without that key when it replaces a corrupt model.
        return not has_started
    return is_requested or has_started


def write_refit_model(
    scored: ScoredDataset,
    setup: TrainingSetup,
    policy: Policy,
    directory: RunDirectory,
    world_size: int,
) -> None:
    """Copy the model of `directory` to `evaluated/`, and replace it with one of all pages."""
    context, page_count = setup.context, len(scored.dataset.keys)
    directory.register_steps({"refit": {}}, context.data)
    log_message(f"Training again on all {page_count:,} pages...")
    start_time = time.perf_counter()
    evaluated_directory = directory / artifacts.EVALUATED_RUN
    result = json.loads((directory.local / artifacts.RESULT).read_bytes())
    # Once the result names the copy, the model beside it may have been replaced.
    if _EVALUATED_KEY not in result:
        setup.write_seen_pages(evaluated_directory, ("train", "val"))
        for name in _EVALUATED_FILES:
            evaluated_directory.write_bytes(name, (directory.local / name).read_bytes())

    trainer = None
    state_directory = RunDirectory((directory / artifacts.REFIT_STATE).location)
    if setup.model_spec is not None:
        state_directory.sync_from_remote()
        history = read_table(directory.local / artifacts.HISTORY)
        metrics = tuple(RoundMetrics.from_dict(dict(row)) for _, row in history.iterrows())
        trainer = _train_on_all_pages(scored, setup, policy, metrics, state_directory, world_size)
    model = refit_model(
        load_model((evaluated_directory / artifacts.MODEL).location),
        scored,
        context.config,
        setup.load_cascade_images(),
        trainer.model if trainer else None,
    )
    directory.remove_file(artifacts.REFIT)
    # The records precede the model, so that they never understate the pages that it trained on.
    setup.write_seen_pages(directory, ("train", "val", "test"))
    result[_EVALUATED_KEY] = f"{artifacts.EVALUATED_RUN}/{artifacts.MODEL}"
    directory.write_text(artifacts.RESULT, json.dumps(result, indent=2) + "\n")
    directory.write_bytes(artifacts.MODEL, model.to_bytes())
    summary = {
        "format_version": _REFIT_VERSION,
        "pages_used": int(np.count_nonzero(trainer.view_counts)) if trainer else page_count,
        "page_views": int(trainer.view_counts.sum()) if trainer else 0,
        "seconds": round(time.perf_counter() - start_time, 2),
    }
    directory.write_text(artifacts.REFIT, json.dumps(summary, indent=2) + "\n")
    if trainer:
        state_directory.remove_file(artifacts.FIT_CHECKPOINT)


def describe_refit(directory: RunDirectory) -> list[str]:
    """Return the message that says which model the metrics describe, if there are two."""
    if not directory.has_file(artifacts.REFIT):
        return []
    return [
        f"These metrics are those of the model in {directory / artifacts.EVALUATED_RUN}. "
        f"{artifacts.MODEL} was then trained on all splits, so it has no held-out pages: it keeps "
        "that model's calibration, and does not support --target-precision."
    ]


def _train_on_all_pages(
    scored: ScoredDataset,
    setup: TrainingSetup,
    policy: Policy,
    evaluated_metrics: tuple[RoundMetrics, ...],
    state_directory: RunDirectory,
    world_size: int,
) -> Trainer:
    """Train a new student. Its schedule observes `evaluated_metrics`, which were held out."""
    context, dataset = setup.context, scored.dataset
    merged_dataset = replace(dataset, table=dataset.table.assign(split="train"))
    merged = score_dataset(merged_dataset, context.config, context.ray)
    (job,) = setup.create_jobs(merged, context.config, policy, [context.config.schedule])
    job = replace(
        job,
        splits=(job.splits[0], scored.featurized.val_indices, job.splits[2]),
        replayed_metrics=evaluated_metrics,
    )
    log_message("The validation pages are now training pages, so their metrics are too high.")
    return train_classifier(job, setup.load_inputs(), state_directory, context.ray, world_size)
