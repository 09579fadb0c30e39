"""The choice between threads and Ray actors for decoding on one machine."""

import os

import numpy as np
import pandas as pd
import pytest

from ticrl.data.dataset import load_dataset
from ticrl.runtime import context
from ticrl.runtime.context import RayContext


@pytest.fixture
def low_thresholds(monkeypatch):
    monkeypatch.setattr(context, "_MIN_CPUS_FOR_LOCAL_ACTORS", 1)
    monkeypatch.setattr(context, "_MIN_BATCHES_FOR_LOCAL_ACTORS", 1)


def collect_worker_pids(batch_count):
    with RayContext() as ray_context:
        return set(ray_context.mapper(lambda _: os.getpid(), range(batch_count)))


@pytest.mark.parametrize(("cpu_count", "batch_count"), [(64, 255), (5, 1000)])
def test_small_input_or_few_cpus_use_threads(cpu_count, batch_count, monkeypatch):
    monkeypatch.setattr(context, "get_cpu_count", lambda: cpu_count)
    assert collect_worker_pids(batch_count) == {os.getpid()}


@pytest.mark.usefixtures("ray_cluster", "low_thresholds")
def test_loky_max_cpu_count_limits_local_actors(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    (worker_pid,) = collect_worker_pids(20)
    assert worker_pid != os.getpid()


@pytest.mark.usefixtures("ray_cluster", "low_thresholds")
def test_actors_and_threads_load_the_same_dataset(scans, monkeypatch, tmp_path):
    monkeypatch.setenv("TICRL_CACHE", str(tmp_path / "threads"))
    expected = load_dataset(scans)
    monkeypatch.setenv("TICRL_CACHE", str(tmp_path / "actors"))
    with RayContext() as ray_context:
        actual = load_dataset(scans, mapper=ray_context.mapper)
    np.testing.assert_array_equal(actual.pixels[:], expected.pixels[:])
    pd.testing.assert_frame_equal(actual.table, expected.table)
    pd.testing.assert_frame_equal(actual.skipped, expected.skipped)
    assert len(actual.skipped) == 1
