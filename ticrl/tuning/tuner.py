"""Run the trials of an `Objective` with Ray Tune, and reevaluate the best ones."""

import math
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import ray
from ray import tune
from ray.tune.search import BasicVariantGenerator

from ticrl.console import log_message
from ticrl.models.device import configure_malloc
from ticrl.runtime.actor_map import map_on_actors
from ticrl.runtime.environment import override_environment
from ticrl.runtime.resources import WorkerPoolSpec
from ticrl.runtime.session import require_ray
from ticrl.tuning.driver_hooks import (
    ProtectedAshaScheduler,
    StoreCallback,
    SweepStopper,
    register_hooks,
)
from ticrl.tuning.objective import Objective, TrialConfig, Weights
from ticrl.tuning.search_space import SweepSpec
from ticrl.tuning.trainable import SCORE_KEY, ObjectiveTrainable, TrainableArguments, TuneSpace
from ticrl.tuning.trial_store import TrialStore, hash_trial_config

_TUNE_ENVIRONMENT = {
    # `TrialStore` saves the results, so Tune's log files are unused.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    # With Tune's handler, Ctrl-C stops the trials without an exception, and the sweep continues.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
}
_MAX_TRIAL_FAILURES = 2


@dataclass(frozen=True)
class TunerOptions:
    """How the trials start, stop and resume."""

    first_config: TrialConfig | None = None
    """The point of the space that the first trial uses. ASHA never stops that trial."""
    requires_result: bool = True
    """Whether the time limit applies only once a trial has completed a step."""
    checkpoint_directory: Path | None = None
    """Where Tune keeps its experiment state and the trials' checkpoints, for `Tuner.restore`.

    All workers must be able to write to it, and only the user, because Tune's state is pickled.
    With None, the `TrialStore` has the checkpoints.
    """


def run_trials(
    spec: SweepSpec,
    objective: Objective,
    store: TrialStore,
    pool: WorkerPoolSpec,
    seed: int,
    on_trial_complete: Callable[[], None],
    options: TunerOptions | None = None,
) -> None:
    """Run the steps that are missing from `store`, until the budget of `spec` is exhausted.

    A trial's `InputError` is recorded in its state. Any other exception is raised.
    """
    require_ray()
    options = options or TunerOptions()
    space = TuneSpace(spec, options.first_config)
    scheduler = ProtectedAshaScheduler(space) if spec.asha else None
    callback = StoreCallback(store, space, scheduler, on_trial_complete)
    limit_seconds = 60 * (spec.minutes or math.inf)
    stopper = SweepStopper(store, callback, limit_seconds, options.requires_result)
    if stopper.stop_all():
        return
    is_restorable = options.checkpoint_directory is not None
    with ExitStack() as stack:
        stack.enter_context(store.measure_time())
        stack.enter_context(register_hooks(scheduler, callback, stopper))
        snapshot_interval = {"TUNE_GLOBAL_CHECKPOINT_S": "1" if is_restorable else "3600"}
        stack.enter_context(override_environment(_TUNE_ENVIRONMENT | snapshot_interval))
        storage_path = options.checkpoint_directory or Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="ticrl-"))
        )
        # Restored trials keep their resources, so another pool starts another experiment.
        experiment_path = storage_path / f"{pool.workers}-{pool.cpus:g}-{pool.gpus:g}"
        deadline = time.time() + limit_seconds - store.elapsed_seconds
        trainable_arguments = TrainableArguments(
            objective, space, store.states, is_restorable, deadline, options.requires_result
        )

        class Trainable(ObjectiveTrainable):
            arguments = ray.put(trainable_arguments)

        trainable = tune.with_resources(Trainable, {"cpu": pool.cpus, "gpu": pool.gpus})
        results = None
        if store.configs and tune.Tuner.can_restore(str(experiment_path)):
            results = _restore_experiment(experiment_path, trainable, space, callback)
        if results is None:
            shutil.rmtree(experiment_path, ignore_errors=True)
            tune_config = tune.TuneConfig(
                metric=SCORE_KEY,
                mode="max",
                search_alg=_create_searcher(space, seed, store.configs, pool.workers),
                scheduler=scheduler,
                num_samples=1 if spec.search == "grid" else spec.trials or -1,
                reuse_actors=True,
            )
            run_config = tune.RunConfig(
                name=experiment_path.name,
                storage_path=str(storage_path),
                verbose=0,
                stop=stopper,
                callbacks=[callback],
                failure_config=tune.FailureConfig(
                    max_failures=_MAX_TRIAL_FAILURES * is_restorable, fail_fast=not is_restorable
                ),
                # The snapshot may lag by one checkpoint.
                checkpoint_config=tune.CheckpointConfig(num_to_keep=2, checkpoint_at_end=False),
            )
            results = tune.Tuner(
                trainable,
                param_space=space.create_param_space(),
                tune_config=tune_config,
                run_config=run_config,
            ).fit()
        errors = results.errors
        # Tune has terminated every trial, so a retry must start another experiment.
        shutil.rmtree(experiment_path, ignore_errors=True)
        if errors:
            raise errors[0]


def select_top_trials(store: TrialStore, count: int) -> dict[int, tuple[TrialConfig, Weights]]:
    """Return the `count` best successful trials with distinct configs, by trial number."""
    trials = store.get_trials()
    first_numbers: dict[str, int] = {}
    for number, (config, state) in trials.items():
        if not state.error:
            first_numbers.setdefault(hash_trial_config(config), number)
    ranked = sorted(first_numbers.values(), key=lambda number: -trials[number][1].scores[-1])
    return {
        number: (trials[number][0], trials[number][1].best_weights) for number in ranked[:count]
    }


def reevaluate_top_trials(
    objective: Objective,
    top_trials: Mapping[int, tuple[TrialConfig, Weights]],
    seed_count: int,
    pool: WorkerPoolSpec,
) -> dict[int, float]:
    """Return each trial's mean score on `seed_count` held-out seeds, in trial number order.

    The trials' own scores are biased upward, because they were used to select the trials.
    """
    items = [(number, seed_index) for number in top_trials for seed_index in range(seed_count)]
    scores = dict(map_on_actors(partial(_evaluate_trial, objective, top_trials), items, pool))
    return {
        number: fmean(scores[number, seed_index] for seed_index in range(seed_count))
        for number in sorted(top_trials)
    }


def _evaluate_trial(
    objective: Objective,
    top_trials: Mapping[int, tuple[TrialConfig, Weights]],
    item: tuple[int, int],
) -> tuple[tuple[int, int], float]:
    configure_malloc()
    number, seed_index = item
    config, weights = top_trials[number]
    return item, objective.evaluate_weights(config, weights, seed_index)


def _restore_experiment(
    path: Path, trainable: Any, space: TuneSpace, callback: StoreCallback
) -> tune.ResultGrid | None:
    """Continue the experiment at `path`. Return None if Tune cannot restore it."""
    try:
        tuner = tune.Tuner.restore(str(path), trainable, param_space=space.create_param_space())
        return tuner.fit()
    except Exception:
        # Tune's snapshots are not atomic, and a truncated pickle can raise any exception.
        if callback.has_started:
            raise
    log_message("Tune cannot restore its snapshot. The unfinished trials start again.")
    return None


def _create_searcher(
    space: TuneSpace, seed: int, started_configs: list[TrialConfig], max_concurrent: int
) -> Any:
    first_points = [space.encode_config(space.first_config)] if space.first_config else None
    if space.spec.search != "optuna":
        return BasicVariantGenerator(
            first_points if space.spec.search == "random" else None,
            random_state=seed,
            max_concurrent=max_concurrent,
        )

    import optuna
    from ray.tune.search.optuna import OptunaSearch

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    # Optuna's suggestions depend on the order of results, so started configs are enqueued again.
    # The seed is offset by their count, or the initial random suggestions would be repeated.
    searcher = OptunaSearch(
        points_to_evaluate=list(map(space.encode_config, started_configs)) or first_points,
        seed=(seed + len(started_configs)) % 2**32,
    )
    return tune.search.ConcurrencyLimiter(searcher, max_concurrent)
