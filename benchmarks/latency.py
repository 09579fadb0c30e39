"""The latency of short, frequent operations."""

import timeit
from collections.abc import Iterator

import numpy as np

import ticrl
from benchmarks.results import BenchmarkResult
from benchmarks.timing import measure_seconds
from benchmarks.workspace import Workspace

_METRICS = {"train_loss": 1, "val_loss": 1, "train_accuracy": 0.5, "val_accuracy": 0.5}
_ROUND_COUNT, _STEP_COUNT = 25, 9999


def benchmark_latency(workspace: Workspace) -> Iterator[BenchmarkResult]:
    """Time `--help`, a scheduler step, and the sampler's first index of a round."""
    seconds = min(workspace.run_ticrl("--help").seconds for _ in range(3))
    yield BenchmarkResult("`ticrl --help`", seconds)

    scheduler = ticrl.Scheduler.load()
    seconds = timeit.timeit(lambda: scheduler.step(**_METRICS), number=_STEP_COUNT) / _STEP_COUNT
    yield BenchmarkResult("`Scheduler.step`", seconds)

    for label_noise in (0.0, 0.3):
        seconds = _measure_round_start(workspace.page_count, label_noise)
        yield BenchmarkResult(f"Start of a sampler round, {label_noise:.0%} label noise", seconds)


def _measure_round_start(row_count: int, label_noise: float) -> float:
    """Return the median time until the sampler yields the first index of a round."""
    indices, scores = np.arange(row_count), np.random.default_rng(0).random(row_count)
    sampler = ticrl.CurriculumSampler(
        indices, scores, labels=indices % 16, rounds=_ROUND_COUNT, label_noise=label_noise
    )
    latencies = []
    for _ in range(_ROUND_COUNT):
        latencies.append(measure_seconds(lambda: next(iter(sampler))))
        sampler.step(**_METRICS)
    return float(np.median(latencies))
