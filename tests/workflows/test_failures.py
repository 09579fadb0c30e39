"""Recovery from killed processes, lost nodes and a full disk, and runs on remote storage."""

import errno
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pytest

import ticrl
from tests.clusters import run_ticrl, start_loopback_cluster, wait_until
from tests.pipeline import TINY_SETTINGS, build_flags
from ticrl.data.synthetic import generate_pages
from ticrl.storage.cache import get_cache_root
from ticrl.storage.tables import read_table

pytestmark = pytest.mark.slow

LONG_RUN_SETTINGS = {"agent.cycles": 24, "classifier.epochs": 4, "classifier.rounds": 12}


@pytest.fixture
def cluster():
    with start_loopback_cluster(cpus=(1, 1)) as cluster:
        yield cluster


class DriverProcess:
    """A `ticrl` command in a subprocess, connected to `cluster`."""

    def __init__(self, cluster, arguments, log_path, **environment):
        self._command = [sys.executable, "-m", "ticrl", *map(str, arguments)]
        self._command += ["--address", cluster.address]
        self._environment, self._log_path = cluster.build_environment(**environment), log_path
        self.start()

    def start(self):
        with self._log_path.open("a") as log:
            self._process = subprocess.Popen(self._command, env=self._environment, stderr=log)

    def wait_until(self, condition):
        def check_condition():
            assert self._process.poll() is None, self._log_path.read_text()
            return condition()

        wait_until(check_condition, timeout=600)

    def kill_and_restart(self):
        self._process.kill()
        self._process.wait()
        self.start()

    def wait_for_exit(self):
        """Assert that the command succeeds, and return its log."""
        assert self._process.wait(timeout=600) == 0, self._log_path.read_text()
        return self._log_path.read_text()


def kill_worker(cluster, title):
    for process in (*cluster.list_processes(1), *cluster.list_processes(0)):
        with suppress(psutil.NoSuchProcess):
            if title in " ".join(process.cmdline()):
                process.kill()
                return True
    return False


def count_rows(path):
    return len(path.read_text().splitlines()) - 1 if path.exists() else 0


def test_run_with_driver_worker_and_node_failures_equals_uninterrupted_run(
    ray_cluster, cluster, tmp_path
):
    scans = generate_pages(tmp_path / "scans", page_count=520, num_classes=3, seed=1)
    out, cache = tmp_path / "out", tmp_path / "cache"
    arguments = ["run", scans, "--out", out, *build_flags(**LONG_RUN_SETTINGS)]
    driver = DriverProcess(cluster, arguments, tmp_path / "log", TICRL_CACHE=str(cache))

    driver.wait_until(lambda: list(cache.glob("*/embeddings-*/*.arrow")))
    driver.kill_and_restart()
    driver.wait_until(lambda: count_rows(out / "agent.csv") >= 2)
    assert kill_worker(cluster, "EpisodeRunner")
    driver.wait_until(lambda: count_rows(out / "agent.csv") >= 5)
    cluster.kill_node(1)
    driver.wait_until(lambda: count_rows(out / "agent.csv") >= 8)
    driver.kill_and_restart()
    driver.wait_until(lambda: count_rows(out / "history.csv") >= 1)
    driver.kill_and_restart()
    log = driver.wait_for_exit()

    assert log.count("A worker failed. Resuming") == 2
    assert "Resuming the classifier after round" in log
    assert "Traceback" not in log
    assert len(log.splitlines()) < 50
    shards = cache.glob("*/embeddings-*/*.arrow")
    assert sum(len(pa.ipc.open_file(shard).read_all()) for shard in shards) == 520
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TICRL_CACHE", str(cache))
        assert (
            run_ticrl(
                "run", scans, "--out", tmp_path / "uninterrupted", *build_flags(**LONG_RUN_SETTINGS)
            )
            == 0
        )
    for name in ("agent.csv", "policy.safetensors", "history.csv", "model.safetensors"):
        assert (out / name).read_bytes() == (tmp_path / "uninterrupted" / name).read_bytes(), name


def test_sweep_with_driver_and_node_failures_finishes_every_trial(
    finished_run, scans, cluster, tmp_path
):
    spec, out = tmp_path / "spec.yaml", tmp_path / "out"
    spec.write_text(
        "search: optuna\ntrials: 6\nfinalists: 1\nfinal_cycles: 1\n"
        "space: {noise.sigma: {uniform: [0.1, 1]}}"
    )
    arguments = ["sweep", spec, scans, "--out", out, *build_flags(**LONG_RUN_SETTINGS)]
    driver = DriverProcess(cluster, arguments, tmp_path / "log")

    def count_started_trials():
        return len(list(out.glob("sweep-state/[0-9a-f]*")))

    driver.wait_until(lambda: count_started_trials() >= 2)
    driver.kill_and_restart()
    driver.wait_until(lambda: count_started_trials() >= 4)
    cluster.kill_node(1)
    log = driver.wait_for_exit()

    trials = read_table(out / "trials.csv")
    assert trials["cycles"].tolist() == [24] * 6
    assert trials["config/noise.sigma"].is_unique
    assert "Resuming the sweep" in log
    assert len(log.splitlines()) < 30


def test_fit_resumes_from_last_checkpoint_after_disk_full(
    finished_run, scans, tmp_path, monkeypatch
):
    arguments = ["fit", scans, "--out", tmp_path, "--policy", finished_run / "policy.safetensors"]
    write_bytes, written_paths = Path.write_bytes, []

    def fail_third_checkpoint(path, content):
        written_paths.append(path)
        checkpoint_count = sum("checkpoint" in each.name for each in written_paths)
        if "checkpoint" in path.name and checkpoint_count == 3:
            write_bytes(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", fail_third_checkpoint)
    monkeypatch.setattr("ticrl.workflows.fit_loop._TRAIN_TO_SAVE_TIME_RATIO", 0)
    with pytest.raises(OSError, match="No space"):
        ticrl.fit(scans, tmp_path, policy=arguments[-1], **TINY_SETTINGS)
    assert run_ticrl(*arguments, *build_flags()) == 0

    model = "model.safetensors"
    assert (tmp_path / model).read_bytes() == (finished_run / model).read_bytes()
    assert sum("checkpoint" in path.name for path in written_paths) == 6 + 1


def test_slow_checkpoint_writes_increase_save_interval(finished_run, scans, tmp_path, monkeypatch):
    saved_rounds = []

    def save_slowly(directory, name, state):
        saved_rounds.append(len(state["history"]))
        time.sleep(2)

    monkeypatch.setattr("ticrl.workflows.fit_loop.save_checkpoint", save_slowly)
    ticrl.fit(scans, tmp_path, policy=finished_run / "policy.safetensors", **TINY_SETTINGS)
    assert saved_rounds == [1, 6]
    assert (tmp_path / "history.csv").read_bytes() == (finished_run / "history.csv").read_bytes()


def test_small_dataset_gets_same_scores_without_ray(ray_cluster, scans, tmp_path):
    code = (
        "import sys, ticrl; ticrl.score(*sys.argv[1:], quality='fast');"
        "assert 'ray' not in sys.modules"
    )
    environment = os.environ | {"TICRL_CACHE": str(tmp_path / "cache")}
    subprocess.run(
        [sys.executable, "-c", code, scans, tmp_path / "out"], env=environment, check=True
    )
    local_scores = read_table(tmp_path / "out/scores.csv")
    ray_scores = ticrl.score(scans, tmp_path / "ray", quality="fast")
    assert local_scores["difficulty"].corr(ray_scores["difficulty"]) > 0.999


def test_infeasible_resource_request_fails_immediately(finished_run, scans, tmp_path):
    with pytest.raises(ticrl.InputError, match="No node can hold a worker of 4096 CPUs"):
        ticrl.train_agent(scans, tmp_path, cpus_per_worker=4096, **TINY_SETTINGS)


def test_data_cache_and_outputs_may_be_on_s3(finished_run, scans, s3_bucket, tmp_path, monkeypatch):
    from pyarrow import fs

    fs.copy_files(str(scans), f"{s3_bucket}/scans")
    cache = get_cache_root().local
    for shard in (*cache.glob("embeddings-*/*"), *cache.glob("pixel-features-*/*")):
        fs.copy_files(str(shard), f"{s3_bucket}/cache/store/{shard.parent.name}/{shard.name}")
    monkeypatch.setenv("TICRL_CACHE", f"{s3_bucket}/cache")
    policy = finished_run / "policy.safetensors"
    result = ticrl.fit(f"{s3_bucket}/scans", f"{s3_bucket}/out", policy=policy, **TINY_SETTINGS)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another-machine"))
    assert (
        ticrl.fit(f"{s3_bucket}/scans", f"{s3_bucket}/out", policy=policy, **TINY_SETTINGS)
        == result
    )
    labels = ticrl.predict(f"{s3_bucket}/out", f"{s3_bucket}/scans")["label"]
    assert labels.equals(ticrl.predict(finished_run, scans)["label"])
