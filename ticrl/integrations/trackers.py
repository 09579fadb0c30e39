"""The `MetricsCallback` implementations: TensorBoard and MLflow."""

import logging
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from ticrl.config_base import iter_dotted_items
from ticrl.console import log_message
from ticrl.errors import InputError, require_extra
from ticrl.storage import artifacts
from ticrl.storage.directory import Directory
from ticrl.storage.tables import write_tensorboard_scalars
from ticrl.storage.uri import is_uri, redact_uri
from ticrl.training.callbacks import STEP_COLUMN, CallbackList, MetricsCallback
from ticrl.training.metrics import FitResult

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

RUN_ID_FILE = "mlflow-run-id.txt"
_DEFAULT_EXPERIMENT = "ticrl"
# With MLflow's own defaults, an unreachable server blocks each call for over four minutes.
_MLFLOW_DEFAULTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}

type _Point = tuple[str, int, float]
"""A metric's name, step and value."""


def create_callbacks(directory: Directory, tracker: str | None = None) -> MetricsCallback:
    """Return the callback of the fit in `directory`: TensorBoard, and MLflow at `tracker`.

    Raises `InputError` if `tracker` is invalid or unreachable.
    """
    callbacks: list[MetricsCallback] = [TensorBoardCallback(directory / artifacts.TENSORBOARD)]
    if tracker is not None:
        callbacks.append(MlflowCallback(directory, tracker))
    return CallbackList(callbacks)


@dataclass(frozen=True)
class TensorBoardCallback:
    """Writes event files to the subdirectories `classifier` and `result` of `log_directory`."""

    log_directory: Directory

    def log_history(self, history: pd.DataFrame) -> None:
        write_tensorboard_scalars(self.log_directory / "classifier", history, STEP_COLUMN)

    def log_result(self, result: FitResult, settings: Mapping[str, Any]) -> None:
        row = {STEP_COLUMN: result.page_views, **_get_final_metrics(result)}
        write_tensorboard_scalars(self.log_directory / "result", pd.DataFrame([row]), STEP_COLUMN)


class MlflowCallback:
    """Logs to one MLflow run per output directory, which stores the run's ID.

    After the constructor, a tracker's failure is only logged. The next call sends what is missing.
    """

    def __init__(self, directory: Directory, tracking_uri: str) -> None:
        if not is_uri(tracking_uri) or tracking_uri.startswith("file:"):
            raise InputError(
                "tracker must be an MLflow database or server, such as sqlite:///mlflow.db or "
                f"http://HOST:5000, got {redact_uri(tracking_uri)!r}."
            )
        self._tracking_uri = tracking_uri
        client_class = _import_mlflow_client()
        with self._convert_errors():
            self._client = client_class(tracking_uri)
            run = self._find_run(directory) or self._create_run(directory)
            self._run_id: str = run.info.run_id
            self._logged_params = set(run.data.params)
            self._logged_points: set[_Point] = {
                (name, metric.step, metric.value)
                for name in run.data.metrics
                for metric in self._client.get_metric_history(self._run_id, name)
            }

    def log_history(self, history: pd.DataFrame) -> None:
        points = history.select_dtypes("number").melt(STEP_COLUMN).dropna().to_numpy()
        with self._log_errors():
            self._log_points((name, int(step), float(value)) for step, name, value in points)

    def log_result(self, result: FitResult, settings: Mapping[str, Any]) -> None:
        from mlflow.entities import Param

        # MLflow rejects a second value for a parameter.
        params = [
            Param(name, redact_uri(str(value)))
            for name, value in iter_dotted_items(settings)
            if name not in self._logged_params
        ]
        metrics = _get_final_metrics(result)
        with self._log_errors():
            self._log_points((name, result.page_views, value) for name, value in metrics.items())
            self._client.log_batch(self._run_id, params=params, synchronous=True)
            self._client.set_terminated(self._run_id)

    def _log_points(self, points: Iterable[_Point]) -> None:
        from mlflow.entities import Metric

        new_points = [point for point in points if point not in self._logged_points]
        timestamp = round(time.time() * 1000)
        metrics = [Metric(name, value, timestamp, step) for name, step, value in new_points]
        self._client.log_batch(self._run_id, metrics, synchronous=True)
        self._logged_points.update(new_points)

    def _find_run(self, directory: Directory) -> "Run | None":
        """Return the run of `directory`, unless it was deleted or is in another store."""
        from mlflow import MlflowException

        with suppress(FileNotFoundError):
            run_id = (directory.local / RUN_ID_FILE).read_text().strip()
            try:
                run = self._client.get_run(run_id)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
            else:
                return run if run.info.lifecycle_stage == "active" else None
        return None

    def _create_run(self, directory: Directory) -> "Run":
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or _DEFAULT_EXPERIMENT
        experiment = self._client.get_experiment_by_name(name)
        run = self._client.create_run(
            experiment.experiment_id if experiment else self._client.create_experiment(name),
            tags={"ticrl.output_directory": str(directory)},
            run_name=directory.local.name,
        )
        directory.write_text(RUN_ID_FILE, f"{run.info.run_id}\n")
        return run

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        """Raise the errors of MLflow and of its database drivers as `InputError`."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            reason = " ".join(map(redact_uri, str(error).split()))
            raise InputError(
                f"Cannot log to the tracker {redact_uri(self._tracking_uri)}: {reason}"
            ) from None

    @contextmanager
    def _log_errors(self) -> Iterator[None]:
        try:
            with self._convert_errors():
                yield
        except InputError as error:
            log_message(str(error), "The run continues. Repeat the command to send its metrics.")


def _import_mlflow_client() -> "type[MlflowClient]":
    # MLflow reads this at import, and again before it records each usage event.
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    for name, value in _MLFLOW_DEFAULTS.items():
        os.environ.setdefault(name, value)
    with require_extra("mlflow"):
        from mlflow import MlflowClient
    logging.getLogger("mlflow.store").setLevel(logging.WARNING)
    return MlflowClient


def _get_final_metrics(result: FitResult) -> dict[str, float]:
    """Return the scalars of `result.json`. The prefix separates them from the rounds' metrics."""
    return {
        f"result/{name}": float(value)
        for name, value in result.to_dict().items()
        if isinstance(value, int | float)
    }
