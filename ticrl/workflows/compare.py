"""Compare schedules at equal page views, paired by seed."""

import json
import time
from collections.abc import Sequence
from typing import Any

import pandas as pd

from ticrl.console import log_message, print_table, show_progress
from ticrl.curriculum.policy import Policy
from ticrl.curriculum.schedules import SCHEDULE_NAMES, ScheduleName
from ticrl.data.label_noise import LabelNoiseKind
from ticrl.distributed.batch_jobs import fit_on_ray
from ticrl.errors import InputError
from ticrl.report import write_report
from ticrl.report.statistics import summarize_paired_results
from ticrl.runtime.shared_array import share_array
from ticrl.storage import artifacts
from ticrl.storage.tables import write_table
from ticrl.training.data import TrainingInputs
from ticrl.training.job import TrainingJob
from ticrl.training.metrics import FitResult
from ticrl.workflows.context import (
    Measurer,
    Preset,
    Quality,
    RunContext,
    document_run_arguments,
    load_policy,
)
from ticrl.workflows.delivery import evaluate_teacher
from ticrl.workflows.manifest import build_fit_inputs, build_score_inputs
from ticrl.workflows.run_directory import Location, RunDirectory
from ticrl.workflows.score import score_dataset, write_dataset_tables
from ticrl.workflows.training_setup import TrainingSetup

# The name under which the probe's results are stored, in the `schedule` column.
_PROBE = "probe"


@document_run_arguments
def compare(
    data: Location,
    out: Location | None = None,
    *,
    model: str | None = None,
    unlabeled: Location | None = None,
    epochs: float | None = None,
    image_size: int | None = None,
    schedules: Sequence[str] = ("standard", "ceiling", "hold", "agent"),
    seeds: int = 5,
    policy: Location | None = None,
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
) -> pd.DataFrame:
    """Train one classifier per schedule and seed. Write `results.csv`, and return its table.

    Another call with the same `out`, and more schedules or seeds, adds to the stored results.

    Parameters
    ----------
    schedules
        The names of the schedules, or `["all"]`.
    seeds
        The number of consecutive seeds, starting at `seed`. Each has its own split.
    policy
        A `policy.safetensors`. The default is the one in `out`, or else the shipped policy.
    """
    context = RunContext.from_arguments(locals(), excluded=["schedules", "seeds", "policy"])
    schedule_names = _validate_schedules(schedules)
    if seeds < 1:
        raise InputError(f"seeds must be 1 or more, got {seeds}.")
    context, loaded_policy = load_policy(context, policy, schedule_names)
    return _run_comparison(context, loaded_policy, schedule_names, seeds)


class _ResultStore:
    """The results of the finished fits. `outcomes.json` stores them, and the CSVs are derived."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        path = directory.local / artifacts.OUTCOMES
        stored_rows = json.loads(path.read_bytes()) if path.exists() else []
        self._rows = {(row["schedule"], row["seed"]): row for row in stored_rows}

    def has_result(self, schedule: str, seed: int) -> bool:
        return (schedule, seed) in self._rows

    def add_result(self, schedule: str, seed: int, result: FitResult) -> None:
        self._rows[schedule, seed] = {"schedule": schedule, "seed": seed, **result.to_dict()}

    def write_files(self) -> None:
        recall_rows = [
            (schedule, seed, class_name, recall)
            for (schedule, seed), row in sorted(self._rows.items())
            for class_name, recall in row["class_recall"].items()
        ]
        recalls = pd.DataFrame(recall_rows, columns=["schedule", "seed", "class", "recall"])
        write_table(self._directory, artifacts.CLASSES, recalls)
        results = self.to_table()
        write_table(self._directory, artifacts.RESULTS, results[results["schedule"] != _PROBE])
        self._directory.write_text(artifacts.OUTCOMES, json.dumps(list(self._rows.values())))

    def to_table(self) -> pd.DataFrame:
        order = [*SCHEDULE_NAMES, _PROBE]
        keys = sorted(self._rows, key=lambda key: (order.index(key[0]), key[1]))
        return pd.DataFrame([self._rows[key] for key in keys]).drop(columns="class_recall")


def _validate_schedules(schedules: Sequence[str]) -> list[ScheduleName]:
    """Return the distinct `schedules` in canonical order, with `all` expanded."""
    requested = set(SCHEDULE_NAMES) if list(schedules) == ["all"] else set(schedules)
    if not requested or requested - set(SCHEDULE_NAMES):
        raise InputError(
            f"schedules must be among {', '.join(SCHEDULE_NAMES)}; got {list(schedules)}."
        )
    return [name for name in SCHEDULE_NAMES if name in requested]


def _run_comparison(
    context: RunContext, policy: Policy, schedules: Sequence[ScheduleName], seed_count: int
) -> pd.DataFrame:
    context.log_unused_settings(schedules=schedules)
    if "deliver" in context.provided_names:
        log_message("Ignoring deliver: a comparison evaluates the students alone.")
    with context.ray:
        dataset = context.load_dataset()
        if not len(dataset.get_split_indices("test")):
            raise InputError("A comparison needs test pages, but the test split is empty.")
        setup = TrainingSetup.load(context, dataset)
        training_inputs = setup.load_inputs()
        inputs = build_score_inputs(dataset, context.config)
        compare_inputs = (
            inputs["score"]
            | build_fit_inputs(context.config, policy, setup.get_unlabeled_keys())["fit"]
        )
        steps = {"data": inputs["data"], "compare": compare_inputs}
        with context.open_directory(steps) as directory:
            write_dataset_tables(dataset, directory)
            store = _ResultStore(directory)
            if jobs := _create_missing_jobs(setup, policy, schedules, seed_count, store):
                _run_jobs(jobs, training_inputs, context, store)
            write_report(directory, thumbnails=context.thumbnails)
    results = store.to_table()
    print_table(summarize_paired_results(results))
    log_message(_describe_policy_cost(policy))
    log_message(
        f"`{_PROBE}` is the measurer's probe alone, on pretrained embeddings. Wrote {directory}."
    )
    return results[results["schedule"] != _PROBE]


def _create_missing_jobs(
    setup: TrainingSetup,
    policy: Policy,
    schedules: Sequence[ScheduleName],
    seed_count: int,
    store: _ResultStore,
) -> list[TrainingJob]:
    """Return a job for each result missing from `store`, and add the probe's results to it."""
    context, dataset = setup.context, setup.dataset
    jobs: list[TrainingJob] = []
    start_time = time.perf_counter()
    for seed in range(context.config.seed, context.config.seed + seed_count):
        if missing := [name for name in schedules if not store.has_result(name, seed)]:
            config = context.config.model_copy(update={"seed": seed})
            scored = score_dataset(context.reload_dataset(dataset, seed=seed), config, context.ray)
            store.add_result(_PROBE, seed, evaluate_teacher(scored))
            jobs += setup.create_jobs(scored, config, policy, missing)
    if jobs:
        log_message(f"Scoring took {time.perf_counter() - start_time:.0f} s for all seeds.")
    return jobs


def _run_jobs(
    jobs: Sequence[TrainingJob],
    inputs: TrainingInputs,
    context: RunContext,
    store: _ResultStore,
) -> None:
    pool = context.ray.plan_pool(len(jobs))
    inputs = inputs.materialize(context.config.classifier.image_size, share_array)
    with show_progress("Training classifiers", len(jobs)) as advance:
        for schedule, seed, result in fit_on_ray(jobs, inputs, pool):
            store.add_result(schedule, seed, result)
            store.write_files()
            advance(1)


def _describe_policy_cost(policy: Policy) -> str:
    episode_count = policy.origin.get("agent", {}).get("cycles")
    origin = f" It was trained beforehand, on {episode_count:,} episodes." if episode_count else ""
    return f"The policy is frozen, so these times exclude agent training.{origin}"
