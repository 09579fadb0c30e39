"""Test the callbacks against real event files and a real SQLite store."""

import os
import sys
from unittest.mock import patch

import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ticrl
from tests.pipeline import TINY_SETTINGS
from ticrl.errors import InputError, MissingExtraError
from ticrl.integrations.trackers import RUN_ID_FILE, create_callbacks
from ticrl.storage.directory import Directory
from ticrl.training.metrics import FitResult

HISTORY = pd.DataFrame(
    {"page_views": [10, 20, 30], "train_loss": [1.5, 1.0, 0.5], "val_loss": [2.0, None, 1.0]}
)
RESULT = FitResult(
    test_accuracy=0.75,
    page_views=30,
    pages_used=10,
    seconds=1.0,
    val_accuracy=0.5,
    worst_class_accuracy=None,
    macro_recall=None,
    class_recall={"<memo>": 0.75},
)
SETTINGS = {"seed": 3, "classifier": {"model": "s3://key:secret@bucket/model"}}


@pytest.fixture(autouse=True)
def restore_environment():
    with patch.dict(os.environ):
        yield


@pytest.fixture(scope="module")
def tracker(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


def create_client(tracker):
    from mlflow import MlflowClient

    return MlflowClient(tracker)


def read_run_id(directory):
    return (directory / RUN_ID_FILE).read_text().strip()


def read_metric(tracker, directory, name):
    metrics = create_client(tracker).get_metric_history(read_run_id(directory), name)
    return sorted((metric.step, metric.value) for metric in metrics)


def read_scalars(log_directory, tag):
    events = EventAccumulator(str(log_directory)).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


@pytest.mark.slow
def test_resumed_fit_logs_each_point_once_to_both_trackers(tracker, tmp_path):
    create_callbacks(Directory(tmp_path), tracker).log_history(HISTORY[:2])
    run_id = read_run_id(tmp_path)
    assert create_client(tracker).get_run(run_id).info.status == "RUNNING"
    for _ in range(2):
        callback = create_callbacks(Directory(tmp_path), tracker)
        callback.log_history(HISTORY)
        callback.log_result(RESULT, SETTINGS)

    for log_name, name, expected in (
        ("classifier", "train_loss", [(10, 1.5), (20, 1.0), (30, 0.5)]),
        ("classifier", "val_loss", [(10, 2.0), (30, 1.0)]),
        ("result", "result/test_accuracy", [(30, 0.75)]),
    ):
        assert read_scalars(tmp_path / "tensorboard" / log_name, name) == expected
        assert read_metric(tracker, tmp_path, name) == expected
    run = create_client(tracker).get_run(run_id)
    assert run.info.status == "FINISHED"
    assert run.data.params == {"seed": "3", "classifier.model": "s3://bucket/model"}


@pytest.mark.slow
def test_fit_logs_its_history_and_result(tracker, scans, tmp_path):
    classifier = TINY_SETTINGS["classifier"] | {"epochs": 2, "rounds": 3}
    result = ticrl.fit(
        scans, tmp_path, tracker=tracker, **TINY_SETTINGS | {"classifier": classifier}
    )
    history = pd.read_csv(tmp_path / "history.csv", float_precision="round_trip")
    expected = list(zip(history["page_views"], history["train_loss"], strict=True))
    assert read_metric(tracker, tmp_path, "train_loss") == expected
    run = create_client(tracker).get_run(read_run_id(tmp_path))
    assert run.data.metrics["result/test_accuracy"] == result.test_accuracy
    assert run.data.params["classifier.model"] == "cnn-small"


@pytest.mark.slow
def test_tracker_failure_is_logged_and_deleted_run_is_replaced(tracker, tmp_path, capsys):
    callback = create_callbacks(Directory(tmp_path), tracker)
    create_client(tracker).delete_run(read_run_id(tmp_path))
    callback.log_history(HISTORY)
    assert "Cannot log to the tracker" in capsys.readouterr().err

    create_callbacks(Directory(tmp_path), tracker).log_history(HISTORY)
    assert len(read_metric(tracker, tmp_path, "train_loss")) == 3


@pytest.mark.slow
def test_run_id_of_another_store_is_replaced(tracker, tmp_path):
    (tmp_path / RUN_ID_FILE).write_text("0" * 32)
    create_callbacks(Directory(tmp_path), tracker).log_history(HISTORY)
    assert len(read_metric(tracker, tmp_path, "train_loss")) == 3


@pytest.mark.slow
def test_telemetry_is_disabled(tracker, tmp_path, monkeypatch):
    create_callbacks(Directory(tmp_path), tracker)
    from mlflow.telemetry import utils

    # MLflow also disables its telemetry when it detects pytest.
    monkeypatch.setattr(utils, "_IS_IN_CI_ENV_OR_TESTING", False)
    monkeypatch.delenv("DO_NOT_TRACK", raising=False)
    assert utils.is_telemetry_disabled()


@pytest.mark.slow
def test_unsupported_scheme_error_omits_credentials(tmp_path):
    with pytest.raises(InputError, match="Cannot log to the tracker unknown://store") as error:
        create_callbacks(Directory(tmp_path), "unknown://user:secret@store")
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("uri", ["", "mlruns", "file:///tmp/mlruns"])
def test_file_store_is_rejected(uri, tmp_path):
    with pytest.raises(InputError, match=r"such as sqlite:///mlflow\.db"):
        create_callbacks(Directory(tmp_path), uri)


def test_missing_mlflow_names_the_extra(tracker, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(MissingExtraError, match=r"\.\[mlflow\]"):
        create_callbacks(Directory(tmp_path), tracker)
