"""The `sweep` workflow, and the search of the agent's hyperparameters."""

import sys
from collections.abc import Mapping
from typing import Any

import pandas as pd

from ticrl.agent.tasks import prepare_proxy_tasks
from ticrl.console import log_message, print_table, show_progress
from ticrl.data.dataset import Dataset
from ticrl.data.label_noise import LabelNoiseKind
from ticrl.errors import InputError
from ticrl.report import write_report
from ticrl.runtime.errors import retry_on_worker_failure
from ticrl.storage import artifacts
from ticrl.storage.serialization import format_yaml
from ticrl.storage.tables import read_table, write_table, write_tensorboard_scalars
from ticrl.tuning.agent_objective import AgentObjective, PreparedInputs
from ticrl.tuning.objective import Objective, TrialConfig
from ticrl.tuning.search_space import SweepSpec
from ticrl.tuning.trial_store import TrialStore
from ticrl.workflows.config import resolve_config
from ticrl.workflows.context import Measurer, Preset, Quality, RunContext, document_run_arguments
from ticrl.workflows.manifest import build_data_inputs, build_sweep_inputs, get_pinned_measurer
from ticrl.workflows.run_directory import Location, RunDirectory
from ticrl.workflows.score import featurize_dataset, write_dataset_tables
from ticrl.workflows.sweep_classifier import sweep_classifier
from ticrl.workflows.sweep_spec import read_sweep_spec, validate_search_space
from ticrl.workflows.train_agent import create_policy, extract_agent_run_config


@document_run_arguments
def sweep(
    spec: Location,
    data: Location,
    out: Location | None = None,
    *,
    minutes: float | None = None,
    max_latency_ms: float | None = None,
    model: str | None = None,
    unlabeled: Location | None = None,
    epochs: float | None = None,
    image_size: int | None = None,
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
    """Search the classifier's or the agent's hyperparameters, and return the table of trials.

    Writes `trials.csv` and `best.yaml`. A classifier sweep also writes everything that `fit` does,
    for the best model, and an agent sweep writes the best `policy.safetensors`.

    Parameters
    ----------
    spec
        A YAML file with the search space and the budget, or the name of a shipped spec, such as
        `classifier`.
    minutes
        The time limit of the trials, which replaces that of `spec`.
    max_latency_ms
        Select only a classifier that predicts a page in this mean time, on this machine.
    policy
        The `policy.safetensors` of a classifier sweep. The default is the shipped policy.
    """
    context = RunContext.from_arguments(locals(), ["spec", "minutes", "max_latency_ms", "policy"])
    sweep_spec = read_sweep_spec(spec, minutes)
    context = context.with_defaults(sweep_spec.settings)
    if sweep_spec.objective == "classifier":
        return sweep_classifier(sweep_spec, context, policy, max_latency_ms)
    options = {"max_latency_ms": max_latency_ms, "unlabeled": unlabeled, "policy": policy}
    if provided := [name for name, value in options.items() if value is not None]:
        raise InputError(f"{provided[0]} needs a classifier sweep, but the spec tunes the agent.")
    return _sweep_agent(sweep_spec, context)


def _sweep_agent(sweep_spec: SweepSpec, context: RunContext) -> pd.DataFrame:
    validate_search_space(sweep_spec, context)
    context.log_unused_settings(trains_agent=True)
    with context.ray:
        dataset = context.load_dataset()
        sweep_inputs = build_sweep_inputs(sweep_spec.model_dump_json(), context.config)
        with context.open_directory(build_data_inputs(dataset) | sweep_inputs) as directory:
            write_dataset_tables(dataset, directory)
            store = TrialStore(directory / artifacts.SWEEP_STATE)
            if not directory.has_file(artifacts.POLICY):
                objective = _create_objective(sweep_spec, dataset, context)
                _run_remaining_trials(sweep_spec, objective, store, context)
                scores = _reevaluate_finalists(sweep_spec, objective, store, context)
                _write_results(objective, store, scores, context, directory)
            store.delete_files()
            write_report(directory, thumbnails=context.thumbnails)
            trials = read_table(directory.local / artifacts.TRIALS)
    finalists = trials.dropna(subset="fresh_val_accuracy").drop(columns=["error", "seconds"])
    print_table(finalists.sort_values("fresh_val_accuracy", ascending=False).round(4))
    best_number = trials["chosen"].argmax() + 1
    log_message(f"Selected trial {best_number} of {len(trials)}. Wrote {directory}.")
    return trials


def _create_objective(spec: SweepSpec, dataset: Dataset, context: RunContext) -> AgentObjective:
    """Resolve the settings and load the data and models here, so that workers read no files."""

    def prepare_inputs(overrides: TrialConfig) -> PreparedInputs:
        config = resolve_config({**context.settings, **overrides})
        featurized = featurize_dataset(dataset, config, context.ray)
        agent_run_config = extract_agent_run_config(config)
        return agent_run_config, prepare_proxy_tasks(featurized, agent_run_config)

    return AgentObjective.from_spec(spec, prepare_inputs)


def _run_remaining_trials(
    spec: SweepSpec, objective: Objective, store: TrialStore, context: RunContext
) -> None:
    def run_attempt() -> None:
        pool = context.ray.plan_pool(spec.trial_count or sys.maxsize, use_gpus=objective.uses_gpus)
        from ticrl.tuning.tuner import run_trials

        with show_progress("Running trials", spec.trial_count) as advance:
            run_trials(spec, objective, store, pool, context.config.seed, lambda: advance(1))

    if store.states:
        log_message(f"Resuming the sweep with {len(store.states)} started trials.")
    retry_on_worker_failure(run_attempt, store.count_steps)


def _reevaluate_finalists(
    spec: SweepSpec, objective: Objective, store: TrialStore, context: RunContext
) -> dict[int, float]:
    """Return the held-out score of each of the top trials, by trial number."""
    from ticrl.tuning.tuner import reevaluate_top_trials, select_top_trials

    finalists = select_top_trials(store, spec.finalists)
    if not finalists:
        _, first_state = store.get_trials()[1]
        store.delete_files()
        raise InputError(f"All trials failed. Trial 1: {first_state.error}")
    log_message(f"Reevaluating {len(finalists)} finalists on {spec.final_cycles} held-out seeds...")
    pool = context.ray.plan_pool(len(finalists) * spec.final_cycles, use_gpus=objective.uses_gpus)
    return reevaluate_top_trials(objective, finalists, spec.final_cycles, pool)


def _write_results(
    objective: AgentObjective,
    store: TrialStore,
    held_out_scores: Mapping[int, float],
    context: RunContext,
    directory: RunDirectory,
) -> None:
    """Write all outputs. The policy is last, because it marks the sweep as complete."""
    trials = store.get_trials()
    best_number = max(held_out_scores, key=held_out_scores.__getitem__)
    rows = [
        {
            "trial": number,
            **{f"config/{name}": value for name, value in trial_config.items()},
            "val_accuracy": None if state.error else state.scores[-1],
            "cycles": state.history[-1]["cycles"] if state.history else 0,
            "seconds": round(state.seconds, 2),
            "error": state.error,
            "fresh_val_accuracy": held_out_scores.get(number),
            "chosen": number == best_number,
        }
        for number, (trial_config, state) in trials.items()
    ]
    write_table(directory, artifacts.TRIALS, pd.DataFrame(rows))
    for number, (_, state) in trials.items():
        if not state.error:
            log_directory = directory / artifacts.TENSORBOARD / f"trial-{number}"
            write_tensorboard_scalars(log_directory, pd.DataFrame(state.history), "cycles")

    best_trial_config, best_state = trials[best_number]
    agent_run_config, proxy_tasks = objective.get_trial_inputs(best_trial_config)
    config = context.config.model_copy(update=dict(agent_run_config))
    pinned_weights = {"measurer.weights": get_pinned_measurer(config)["weights"]}
    best_settings = {**context.settings, **best_trial_config, **pinned_weights}
    directory.write_text(artifacts.BEST_CONFIG, format_yaml(best_settings))
    policy = create_policy(best_state.best_weights, proxy_tasks, config)
    directory.write_bytes(artifacts.POLICY, policy.to_bytes())
