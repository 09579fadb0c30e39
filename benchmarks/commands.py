"""`score`, `fit` and `predict`, each against a baseline script on the same files."""

import json
from collections.abc import Iterator

from benchmarks.results import BenchmarkResult
from benchmarks.timing import run_python
from benchmarks.workspace import Workspace

_MAX_BASELINE_VIEWS = 3200

FAST = "--quality", "fast"


def benchmark_scoring(workspace: Workspace) -> Iterator[BenchmarkResult]:
    """Time scoring with a cold and a warm cache, and with the paper's measurer."""
    create_directory = workspace.create_directory
    data, cache = workspace.prepare_full_size_dataset(), create_directory()
    baseline = run_python("-m", "benchmarks.baselines.scoring", data, create_directory() / "x.npy")
    cold = workspace.run_ticrl("score", data, *FAST, "--out", create_directory(), cache=cache)
    yield BenchmarkResult.from_processes("`score`, cold cache", cold, baseline)

    in_process = run_python("-m", "benchmarks.in_process", "score", data, cache=create_directory())
    seconds = in_process.metrics["seconds"], baseline.metrics["seconds"]
    yield BenchmarkResult("`ticrl.score`, excluding start-up", *seconds)

    warm = workspace.run_ticrl(
        "score", data, *FAST, "--out", create_directory(), "--seed", 1, cache=cache
    )
    yield BenchmarkResult.from_processes("`score --seed 1`, warm cache against cold", warm, cold)

    flags = "--out", create_directory(), "--measurer", "paper"
    paper = workspace.run_ticrl("score", data, *flags, cache=create_directory())
    yield BenchmarkResult.from_processes("`score --measurer paper`, cold cache", paper, baseline)

    metrics = run_python("-m", "benchmarks.in_process", "features", data).metrics
    seconds = metrics["seconds"], metrics["baseline_seconds"]
    yield BenchmarkResult("Decoding and pixel features, one core", *seconds)


def benchmark_training(workspace: Workspace) -> Iterator[BenchmarkResult]:
    """Time the training loops only. TiCRL's alone includes validation and scheduling."""
    table = workspace.write_label_table()
    for model, epochs in (("cnn-small", 8), ("cnn", 4)):
        output_directory = workspace.create_directory()
        flags = "--model", model, "--epochs", epochs, "--out", output_directory
        process = workspace.run_ticrl("fit", table, *FAST, *flags)
        result = json.loads((output_directory / "result.json").read_bytes())
        seconds = 1000 * result["seconds"] / result["page_views"]
        view_count = min(result["page_views"], _MAX_BASELINE_VIEWS)
        baseline = run_python("-m", "benchmarks.baselines.training", table, model, view_count)
        yield BenchmarkResult(
            f"`fit --model {model}`, 1,000 page views",
            seconds,
            1000 * baseline.metrics["seconds"] / view_count,
            process.peak_megabytes,
            baseline.peak_megabytes,
        )
        step = run_python("-m", "benchmarks.in_process", "train_step", model)
        workload = f"`fit --model {model}`, against the training step alone"
        yield BenchmarkResult(workload, seconds, 1000 * step.metrics["seconds"])


def benchmark_prediction(workspace: Workspace) -> Iterator[BenchmarkResult]:
    """Time prediction with the default model, on all pages and on a single one."""
    data, run = workspace.prepare_full_size_dataset(), workspace.create_directory()
    workspace.run_ticrl("fit", data, *FAST, "--schedule", "standard", "--epochs", 1, "--out", run)
    baseline = run_python("-m", "benchmarks.baselines.prediction", data)
    process = workspace.run_ticrl("predict", run, data)
    yield BenchmarkResult.from_processes("`predict`, ResNet-18", process, baseline)

    in_process = run_python("-m", "benchmarks.in_process", "predict", run, data)
    seconds = in_process.metrics["seconds"], baseline.metrics["seconds"]
    yield BenchmarkResult("`ticrl.predict`, excluding start-up", *seconds)

    single_page = workspace.run_ticrl("predict", run, next(data.glob("*/*")))
    yield BenchmarkResult.from_processes("`predict`, one page", single_page)
