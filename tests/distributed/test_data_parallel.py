import ipaddress
from contextlib import suppress

import psutil
import pytest

import ticrl
from tests.models.tiny_models import save_dit, write_bar_dataset
from tests.pipeline import TINY_SETTINGS
from ticrl.storage.tables import read_table
from ticrl.training.job import TrainingJob
from ticrl.workflows import fit_loop, training_setup

WORKER_FAILURE_MESSAGE = "A worker failed. Resuming"


def list_train_workers():
    workers = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "RayTrainWorker" in " ".join(process.cmdline()):
                workers.append(process)
    return workers


def test_two_workers_match_single_process_despite_worker_failure(
    ray_cluster, tmp_path, capsys, monkeypatch
):
    # Without dropout, augmentation and batch norm, sharding a batch must not change the result.
    model, data = save_dit(tmp_path / "model"), write_bar_dataset(tmp_path / "scans")
    config = {"model": str(model), "shift": 0, "batch_size": 15, "learning_rate": 3e-4, "rounds": 8}
    settings = {"classifier": config | {"augmentation": 0}, "measurer": TINY_SETTINGS["measurer"]}
    expected = ticrl.fit(data, tmp_path / "single", **settings)

    save_checkpoint, listen_addresses = fit_loop.save_checkpoint, []

    def save_and_kill_worker(directory, name, state):
        save_checkpoint(directory, name, state)
        if len(state["history"]) == 2:
            workers = list_train_workers()
            sockets = [socket for worker in workers for socket in worker.net_connections()]
            listen_addresses.extend(
                socket.laddr.ip.removeprefix("::ffff:")
                for socket in sockets
                if socket.status == "LISTEN"
            )
            assert len(workers) == 2
            workers[1].kill()

    monkeypatch.setattr(fit_loop, "save_checkpoint", save_and_kill_worker)
    monkeypatch.setattr(fit_loop, "_TRAIN_TO_SAVE_TIME_RATIO", 0)
    actual = ticrl.fit(data, tmp_path / "parallel", workers=2, **settings)

    assert capsys.readouterr().err.count(WORKER_FAILURE_MESSAGE) == 1
    assert (actual.page_views, actual.pages_used) == (expected.page_views, expected.pages_used)
    single, parallel = (
        read_table(tmp_path / run / "history.csv") for run in ("single", "parallel")
    )
    for column in ("train_loss", "val_loss", "threshold"):
        assert parallel[column].tolist() == pytest.approx(single[column].tolist(), abs=0.01)
    assert single["train_loss"].iloc[-1] < single["train_loss"][0] - 0.05
    assert len(listen_addresses) >= 5
    assert all(ipaddress.ip_address(address).is_loopback for address in listen_addresses)


def test_worker_exception_is_raised_without_retry(
    ray_cluster, scans, tmp_path, capsys, monkeypatch
):
    class FailingJob(TrainingJob):
        def iter_rounds(self, trainer):
            raise MemoryError("cannot allocate batch")

    monkeypatch.setattr(training_setup, "TrainingJob", FailingJob)
    with pytest.raises(RuntimeError, match="MemoryError: cannot allocate batch"):
        ticrl.fit(scans, tmp_path, workers=2, **TINY_SETTINGS)
    assert WORKER_FAILURE_MESSAGE not in capsys.readouterr().err


def test_batch_size_too_small_for_world_size_is_rejected(scans, tmp_path):
    with pytest.raises(ticrl.InputError, match=r"batch_size.*64"):
        ticrl.fit(scans, tmp_path, workers=32)
