"""Search the classifier's hyperparameters, and deliver the best model as `fit` does."""

import math
import shutil
import sys
from dataclasses import replace
from typing import Any

import pandas as pd
import ray

from ticrl.console import log_message, print_table, show_progress
from ticrl.curriculum.policy import Policy
from ticrl.data.dataset import Dataset
from ticrl.errors import InputError
from ticrl.runtime.context import RayContext
from ticrl.runtime.errors import retry_on_worker_failure
from ticrl.runtime.resources import WorkerPoolSpec
from ticrl.runtime.shared_array import share_array
from ticrl.storage import artifacts
from ticrl.storage.cache import get_cache_directory
from ticrl.storage.serialization import format_yaml, load_checkpoint, read_yaml, save_checkpoint
from ticrl.storage.tables import read_table, write_table, write_tensorboard_scalars
from ticrl.training.config import PROBE_MODEL
from ticrl.tuning.classifier_objective import ClassifierObjective
from ticrl.tuning.objective import TrialConfig
from ticrl.tuning.search_space import SweepSpec
from ticrl.tuning.trial_store import TrialState, TrialStore
from ticrl.workflows.config import flatten_settings
from ticrl.workflows.context import RunContext, load_policy
from ticrl.workflows.fit import run_fit_step
from ticrl.workflows.manifest import build_data_inputs, build_score_inputs, build_sweep_inputs
from ticrl.workflows.run_directory import Location, RunDirectory, hash_config
from ticrl.workflows.score import write_dataset_tables, write_scores
from ticrl.workflows.sweep_finalists import (
    Finalist,
    choose_finalist,
    evaluate_finalists,
    list_trials,
    select_top_trials,
)
from ticrl.workflows.sweep_preparation import SweepPreparation, override_settings
from ticrl.workflows.sweep_spec import adapt_spec, get_first_config, validate_search_space
from ticrl.workflows.training_setup import TrainingSetup

# With one CPU per trial, the default config would take several times as long as in `fit`.
_MAX_CPUS_PER_TRIAL = 4


def sweep_classifier(
    spec: SweepSpec, context: RunContext, policy_path: Location | None, max_latency_ms: float | None
) -> pd.DataFrame:
    """Run or resume the sweep, deliver its best model, and return the table of trials."""
    if max_latency_ms is not None and not 0 < max_latency_ms < math.inf:
        raise InputError(f"max_latency_ms must be a positive number, got {max_latency_ms}.")
    if spec.adapt:
        spec = adapt_spec(spec, context)
        context = context.with_defaults(spec.settings)
    validate_search_space(spec, context)
    swept_schedules = spec.space["schedule"].choice if "schedule" in spec.space else None
    schedules = swept_schedules or [context.config.schedule]
    context, policy = load_policy(context, policy_path, schedules)
    context.log_unused_settings(schedules=schedules)
    with context.ray:
        dataset = context.load_dataset()
        preparation = SweepPreparation(context, dataset, policy)
        first_setup = preparation.load_setup(get_first_config(spec, context))
        inputs = build_sweep_inputs(spec.model_dump_json(), context.config)
        inputs["sweep"] |= first_setup.build_fit_inputs(policy) | {"max_latency_ms": max_latency_ms}
        with context.open_directory(build_data_inputs(dataset) | inputs) as directory:
            write_dataset_tables(dataset, directory)
            store = TrialStore(directory / artifacts.SWEEP_STATE)
            # `best.yaml` marks the search as complete.
            if not directory.has_file(artifacts.BEST_CONFIG):
                _run_search(spec, preparation, max_latency_ms or math.inf, store, directory)
            del preparation, first_setup
            print_table(read_table(directory.local / artifacts.FINALISTS).round(4))
            _deliver_model(context, dataset, policy, store, directory)
            return read_table(directory.local / artifacts.TRIALS)


def _run_search(
    spec: SweepSpec,
    preparation: SweepPreparation,
    max_latency_ms: float,
    store: TrialStore,
    directory: RunDirectory,
) -> None:
    # Which scores and model the sweep writes is known only at its end.
    for name in (artifacts.SCORES, artifacts.MODEL):
        if directory.has_file(name):
            raise InputError(
                f"Output directory {directory} already contains {name}. Pass another --out."
            )
    log_message("Preparing the teachers and the models...")
    objective = ClassifierObjective.from_spec(spec, preparation.prepare, max_latency_ms)
    teacher_latencies = [teacher.probe.latency_ms for teacher in preparation.cascade_teachers]
    latencies = [*teacher_latencies, *(each.latency_ms for each in objective.prepared.values())]
    if min(latencies) > max_latency_ms:
        raise InputError(
            f"max_latency_ms is {max_latency_ms:g}, but the fastest model of the search space "
            f"takes {min(latencies):.3g} ms per page."
        )
    has_fallback = min(teacher_latencies, default=math.nan) <= max_latency_ms
    _run_remaining_trials(spec, objective, preparation.context, store, directory, has_fallback)
    # Ray's processes would compete with this process for the cores.
    preparation.context.ray.disconnect()

    log_message("Evaluating the finalists on the validation split...")
    top_trials = select_top_trials(objective, store, spec.finalists)
    finalists = evaluate_finalists(objective, preparation, top_trials)
    errors = [state.error for _, state in store.get_trials().values()]
    best = choose_finalist(finalists, max_latency_ms)
    if best is None:
        store.delete_files()
        raise InputError(f"All trials failed. {next(filter(None, errors), '')}")
    if not any(objective.is_complete(*trial) for trial in top_trials.values()):
        reason = "Every trial failed" if errors and all(errors) else "No trial finished in time"
        fallback = "the teacher alone" if best.state is None else "a partially trained student"
        log_message(f"{reason}, so the model is {fallback}. See {artifacts.TRIALS}.")
    elif 1 not in top_trials and not list_trials(store)[1][1].error:
        log_message(
            "The first trial, which is nearest to the defaults, did not finish in time, so `ticrl "
            "fit` may be more accurate than the selected model. Increase --minutes."
        )
    _write_tables(spec, objective, store, finalists, best, directory)
    _write_selection(objective, best, preparation.context, directory)


def _run_remaining_trials(
    spec: SweepSpec,
    objective: ClassifierObjective,
    context: RunContext,
    store: TrialStore,
    directory: RunDirectory,
    has_fallback: bool,
) -> None:
    from ticrl.tuning.tuner import TunerOptions, run_trials

    # Tune's state is pickled, so it is kept in the private cache, and never in a run directory.
    tune_directory = (get_cache_directory("sweeps") / hash_config(str(directory.local))).local

    def run_attempt() -> None:
        pool = _plan_pool(spec, objective, context.ray)
        options = TunerOptions(
            first_config=get_first_config(spec, context),
            requires_result=not has_fallback,
            checkpoint_directory=tune_directory if _is_single_machine(context.ray) else None,
        )
        with show_progress("Running trials", spec.trial_count) as advance:

            def on_trial_complete() -> None:
                top_trials = select_top_trials(objective, store, spec.finalists)
                store.drop_weights([config for config, _ in top_trials.values()])
                advance(1)

            shared = objective.materialize(share_array)
            run_trials(spec, shared, store, pool, context.config.seed, on_trial_complete, options)

    if not store.configs:
        shutil.rmtree(tune_directory, ignore_errors=True)
    if store.states:
        log_message(f"Resuming the sweep with {len(store.states)} started trials.")
    retry_on_worker_failure(run_attempt, store.count_steps)
    shutil.rmtree(tune_directory, ignore_errors=True)


def _plan_pool(
    spec: SweepSpec, objective: ClassifierObjective, ray_context: RayContext
) -> WorkerPoolSpec:
    """Return the default pool, or on one machine's CPUs two or more larger workers."""
    pool = ray_context.plan_pool(spec.trial_count or sys.maxsize, use_gpus=objective.uses_gpus)
    request = ray_context.resources
    if pool.gpus or request.cpus or request.workers or not _is_single_machine(ray_context):
        return pool
    cpus = max(1, min(_MAX_CPUS_PER_TRIAL, pool.workers // 2))
    return WorkerPoolSpec(pool.workers // cpus, pool.cpus * cpus, 0.0)


def _is_single_machine(ray_context: RayContext) -> bool:
    return not ray_context.on_cluster and len(ray.nodes()) == 1


def _write_tables(
    spec: SweepSpec,
    objective: ClassifierObjective,
    store: TrialStore,
    finalists: list[Finalist],
    best: Finalist,
    directory: RunDirectory,
) -> None:
    def build_row(number: int, config: TrialConfig, state: TrialState) -> list[Any]:
        status = "failed" if state.error else "pruned" if state.finished else "stopped"
        return [
            number,
            *(config[name] for name in spec.space),
            state.scores[-1] if state.scores and not state.error else None,
            round(objective.get_prepared(config).latency_ms, 3),
            state.history[-1]["page_views"] if state.history else 0,
            round(state.seconds, 2),
            "complete" if objective.is_complete(config, state) else status,
            state.error,
            best.trial_numbers[:1] == (number,),
        ]

    trials = list_trials(store)
    columns = ["val_accuracy", "latency_ms", "page_views", "seconds", "status", "error", "chosen"]
    columns = ["trial", *(f"config/{name}" for name in spec.space), *columns]
    rows = [build_row(number, *trial) for number, trial in trials.items()]
    write_table(directory, artifacts.TRIALS, pd.DataFrame(rows, columns=columns))
    finalist_rows = [
        {
            "finalist": _describe_finalist(finalist),
            "model": finalist.kind,
            "val_accuracy": finalist.val_accuracy,
            "latency_ms": round(finalist.latency_ms, 3),
            "chosen": finalist is best,
        }
        for finalist in finalists
    ]
    write_table(directory, artifacts.FINALISTS, pd.DataFrame(finalist_rows))
    for number, (_, state) in trials.items():
        if state.history:
            log_directory = directory / artifacts.TENSORBOARD / f"trial-{number}"
            write_tensorboard_scalars(log_directory, pd.DataFrame(state.history), "page_views")


def _describe_finalist(finalist: Finalist) -> str:
    if numbers := ", ".join(map(str, finalist.trial_numbers)):
        is_average = len(finalist.trial_numbers) > 1
        return f"weight average of trials {numbers}" if is_average else f"trial {numbers}"
    encoder = (f"{key} = {value}" for key, value in finalist.config.items() if "measurer." in key)
    return ", ".join(["teacher alone", *encoder])


def _write_selection(
    objective: ClassifierObjective, best: Finalist, context: RunContext, directory: RunDirectory
) -> None:
    """Write the student of `best` as a finished checkpoint of `fit`, and then its settings."""
    settings = {**context.settings, **best.config}
    if best.state is not None:
        settings["deliver"] = best.kind
        if not objective.is_complete(best.config, best.state):
            # With this budget, `fit` does not continue the training after the time limit.
            train_size = objective.create_job(best.config).budget.train_size
            settings["classifier.epochs"] = best.state.history[-1]["page_views"] / train_size
        checkpoint = objective.create_checkpoint(best.config, best.state)
        save_checkpoint(directory / artifacts.SWEEP_STATE, artifacts.FIT_CHECKPOINT, checkpoint)
    directory.write_text(artifacts.BEST_CONFIG, format_yaml(settings))


def _deliver_model(
    context: RunContext,
    dataset: Dataset,
    policy: Policy,
    store: TrialStore,
    directory: RunDirectory,
) -> None:
    """Run the steps of `fit` with `best.yaml`, from the checkpoint of `_write_selection`."""
    settings = flatten_settings(read_yaml(directory.local / artifacts.BEST_CONFIG))
    context = override_settings(context, settings)
    if context.config.classifier.model == PROBE_MODEL:
        context = replace(context, unlabeled=None)
    setup = TrainingSetup.load(context, dataset)
    steps = build_score_inputs(dataset, context.config) | setup.build_fit_inputs(policy)
    directory.register_steps(steps, context.data)
    checkpoint = load_checkpoint(directory / artifacts.SWEEP_STATE, artifacts.FIT_CHECKPOINT)
    if checkpoint and setup.model_spec is not None:
        save_checkpoint(directory, artifacts.FIT_CHECKPOINT, checkpoint)
    store.delete_files()
    run_fit_step(write_scores(dataset, context, directory), setup, policy, directory)
