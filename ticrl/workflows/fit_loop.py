"""Run a training job from its last checkpoint to the end of its budget, locally or on Ray."""

import time
from collections.abc import Callable, Mapping, Sequence

import pandas as pd

from ticrl.console import log_message, show_progress
from ticrl.models.device import get_default_device
from ticrl.runtime.context import RayContext
from ticrl.storage import artifacts
from ticrl.storage.serialization import load_checkpoint, save_checkpoint
from ticrl.storage.tables import write_table
from ticrl.training.callbacks import MetricsCallback
from ticrl.training.data import TrainingInputs
from ticrl.training.job import TrainingJob
from ticrl.training.metrics import mask_repeated_validation
from ticrl.training.trainer import Trainer, TrainerState
from ticrl.workflows.run_directory import RunDirectory

_PROGRESS_TITLE = "Training the classifier"
# On a GPU, a round can take less time than writing its checkpoint.
_TRAIN_TO_SAVE_TIME_RATIO = 30
_MAX_SAVE_INTERVAL_SECONDS = 120
_MAX_LOGGED_ROUNDS = 10


class CheckpointManager:
    """Saves checkpoints at intervals proportional to the time that a save takes."""

    def __init__(self, directory: RunDirectory, callback: MetricsCallback | None = None) -> None:
        self._directory, self._callback = directory, callback
        self._next_save_time = time.monotonic()
        self._get_pending_state: Callable[[], TrainerState] | None = None

    def maybe_save(self, get_state: Callable[[], TrainerState]) -> None:
        """Save `get_state()` if a save is due. Otherwise defer it to `flush`."""
        self._get_pending_state = get_state
        if time.monotonic() >= self._next_save_time:
            self.flush()

    def flush(self) -> None:
        """Write the pending checkpoint, if there is one, and its `history.csv`."""
        if not self._get_pending_state:
            return
        start_time = time.monotonic()
        state, self._get_pending_state = self._get_pending_state(), None
        save_checkpoint(self._directory, artifacts.FIT_CHECKPOINT, state)
        history = pd.DataFrame(state["history"])
        write_table(self._directory, artifacts.HISTORY, history)
        if self._callback:
            self._callback.log_history(mask_repeated_validation(history))
        end_time = time.monotonic()
        interval = _TRAIN_TO_SAVE_TIME_RATIO * (end_time - start_time)
        self._next_save_time = end_time + min(interval, _MAX_SAVE_INTERVAL_SECONDS)


class RoundLogger:
    """Logs the loss and accuracy of the first validated round in each tenth of `total_views`."""

    def __init__(self, total_views: int) -> None:
        self._total_views, self._logged_interval = total_views, -1

    def maybe_log(self, history: Sequence[Mapping[str, float]]) -> None:
        """Log the last round of `history` if a line is due."""
        row = history[-1]
        interval = int(row["page_views"]) * _MAX_LOGGED_ROUNDS // self._total_views
        if interval == self._logged_interval:
            return
        measured = mask_repeated_validation(pd.DataFrame(list(history[-2:])))
        if pd.isna(measured["val_loss"].iloc[-1]):
            return
        self._logged_interval = interval
        log_message(
            f"Round {row['round']:.0f} ({row['page_views'] / self._total_views:.0%}): "
            f"training loss {row['train_loss']:.3f}, accuracy {row['train_accuracy']:.1%}; "
            f"validation loss {row['val_loss']:.3f}, accuracy {row['val_accuracy']:.1%}."
        )


def train_classifier(
    job: TrainingJob,
    inputs: TrainingInputs,
    directory: RunDirectory,
    ray_context: RayContext,
    world_size: int,
    callback: MetricsCallback | None = None,
) -> Trainer:
    """Train the remaining rounds, on Ray if `world_size` > 1. Return the finished trainer.

    `callback` gets the history with each checkpoint, without repeated validation metrics.
    """
    state = load_checkpoint(directory, artifacts.FIT_CHECKPOINT)
    if state and _count_views(state) < job.budget.total_views:
        log_message(f"Resuming the classifier after round {len(state['history'])}.")
    checkpoints = CheckpointManager(directory, callback)
    if world_size > 1:
        state = _train_data_parallel(job, inputs, state, checkpoints, ray_context, world_size)
    elif ray_context.on_cluster and get_default_device().type == "cpu":
        log_message("The classifier trains on this machine's CPUs. --workers N uses the cluster's.")
    # Ray's processes would compete with this process for the cores.
    ray_context.disconnect()
    trainer = job.create_trainer(inputs, state)
    if not trainer.finished:
        total_views = trainer.budget.total_views
        logger = RoundLogger(total_views)
        with show_progress(_PROGRESS_TITLE, total_views, _count_views(state)) as advance:
            trainer.on_batch_end = advance
            for _ in job.iter_rounds(trainer):
                checkpoints.maybe_save(trainer.state_dict)
                logger.maybe_log(trainer.history)
        checkpoints.flush()
    return trainer


def _train_data_parallel(
    job: TrainingJob,
    inputs: TrainingInputs,
    state: TrainerState | None,
    checkpoints: CheckpointManager,
    ray_context: RayContext,
    world_size: int,
) -> TrainerState | None:
    """Continue from `state` on Ray Train's workers, and return the final state."""
    pool = ray_context.plan_pool(world_size)
    from ray.train import TrainingFailedError

    from ticrl.distributed.data_parallel import iter_rounds_on_ray
    from ticrl.runtime.errors import retry_on_worker_failure
    from ticrl.runtime.shared_array import share_array

    worker_inputs = inputs.materialize(job.config.image_size, share_array)
    total_views = job.budget.total_views
    logger = RoundLogger(total_views)
    title = f"{_PROGRESS_TITLE} on {world_size} workers"
    with show_progress(title, total_views, _count_views(state)) as advance:

        def train_remaining_rounds() -> None:
            nonlocal state
            for next_state in iter_rounds_on_ray(job, worker_inputs, state, pool):
                checkpoints.maybe_save(next_state.copy)
                advance(_count_views(next_state) - _count_views(state))
                state = next_state
                logger.maybe_log(state["history"])

        try:
            retry_on_worker_failure(
                train_remaining_rounds, lambda: _count_views(state), TrainingFailedError
            )
        finally:
            checkpoints.flush()
    return state


def _count_views(state: TrainerState | None) -> int:
    return int(state["views"].sum()) if state else 0
