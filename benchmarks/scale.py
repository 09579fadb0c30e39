"""How time and memory scale with the number of pages and workers."""

import json
import time
from collections.abc import Iterator

import numpy as np
import pandas as pd

from benchmarks.results import BenchmarkResult
from benchmarks.timing import measure_seconds
from benchmarks.workspace import Workspace
from ticrl.data.deduplication import find_candidate_pairs
from ticrl.data.splits import UNASSIGNED, split_groups
from ticrl.scoring.config import ScorerConfig
from ticrl.scoring.difficulty import compute_components
from ticrl.scoring.feature_cache import PageFeatures
from ticrl.scoring.features import PIXEL_FEATURE_NAMES
from ticrl.storage.shards import ShardedArray

_NUM_CLASSES, _EMBEDDING_DIM, _DESCRIPTOR_DIM = 16, 1024, 99
_DISTINCT_EMBEDDINGS = 10**4


def benchmark_dataset_size(workspace: Workspace) -> Iterator[BenchmarkResult]:
    """Time `score` and then `fit`, per page."""
    data, output_directory = workspace.prepare_mosaic_dataset(), workspace.create_directory()
    fit_arguments = "fit", data, "--model", "cnn-small", "--epochs", 1
    for workload, arguments in (
        ("`score`, cold cache, per page", ("score", data)),
        ("`fit --model cnn-small --epochs 1` after `score`, per page", fit_arguments),
    ):
        process = workspace.run_ticrl(*arguments, "--quality", "fast", "--out", output_directory)
        seconds = process.seconds / workspace.page_count
        yield BenchmarkResult(workload, seconds, peak_megabytes=process.peak_megabytes)
    result = json.loads((output_directory / "result.json").read_bytes())
    yield BenchmarkResult("Training loop, per page view", result["seconds"] / result["page_views"])


def benchmark_worker_count(workspace: Workspace) -> Iterator[BenchmarkResult]:
    """Time feature extraction and ranking on two Ray workers, with one worker as the baseline."""
    data, seconds = workspace.prepare_mosaic_dataset(), []
    for worker_count in (2, 1):
        output_directory = workspace.create_directory()
        flags = "--out", output_directory, "--workers", worker_count
        workspace.run_ticrl(
            "score", data, "--quality", "fast", *flags, cache=workspace.create_directory()
        )
        seconds.append(json.loads((output_directory / "scoring.json").read_bytes())["seconds"])
    yield BenchmarkResult("Feature extraction and ranking, two workers against one", *seconds)


def benchmark_global_steps(workspace: Workspace) -> Iterator[BenchmarkResult]:
    """Time the steps that process all rows at once, on random data."""
    row_count, rng = workspace.page_count, np.random.default_rng(0)
    indices, config = np.arange(row_count), ScorerConfig(quality="fast")
    labels, fixed_splits = indices % _NUM_CLASSES, np.full(row_count, UNASSIGNED)
    seconds = measure_seconds(
        lambda: split_groups(labels, indices, fixed_splits, seed=0, with_test=True)
    )
    yield BenchmarkResult("Splitting", seconds)

    descriptors = rng.standard_normal((row_count, _DESCRIPTOR_DIM), np.float32)
    descriptors /= np.linalg.norm(descriptors, axis=1, keepdims=True)
    seconds = measure_seconds(lambda: find_candidate_pairs(descriptors, indices))
    yield BenchmarkResult("Duplicate candidate search", seconds)

    distinct = rng.standard_normal((_DISTINCT_EMBEDDINGS, _EMBEDDING_DIM), np.float32)
    embeddings = ShardedArray.from_array(distinct.astype(np.float16))
    embeddings = embeddings.select_rows(indices % _DISTINCT_EMBEDDINGS)
    pixel_features = ShardedArray.from_array(rng.random((row_count, len(PIXEL_FEATURE_NAMES))))
    names = [output.name for encoder in config.get_encoder_configs() for output in encoder.outputs]
    features = PageFeatures(pixel_features, dict.fromkeys(names, embeddings))
    start_time = time.perf_counter()
    components = compute_components(features, labels, _NUM_CLASSES, config, seed=0)
    yield BenchmarkResult("Teacher and class similarity", time.perf_counter() - start_time)
    seconds = measure_seconds(lambda: components.compute_inclusion_thresholds(config, seed=0))
    yield BenchmarkResult("Ranking and inclusion thresholds", seconds)

    run = workspace.create_directory()
    pages = pd.DataFrame({"path": indices, "page": 1, "label": labels, "split": "train"})
    issues = {"suggested_label": labels[::-1], "wrong_probability": rng.random(row_count)}
    pages.assign(difficulty=indices / row_count, **issues).to_csv(run / "scores.csv", index=False)
    pages.assign(views=labels, predicted_label="").to_csv(run / "pages.csv", index=False)
    (run / "scoring.json").write_text(json.dumps({"label_noise": 0.1, "seconds": 1}))
    process = workspace.run_ticrl("report", run, "--no-thumbnails")
    yield BenchmarkResult.from_processes("`report`", process)
