"""Batch jobs on a pool of Ray actors: feature extraction, prediction and independent training."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ticrl.data.files import ReadErrorCode
from ticrl.errors import InputError
from ticrl.inference.predictor import PredictionBatch, Predictor
from ticrl.inference.sources import InputFiles
from ticrl.models.device import configure_malloc
from ticrl.models.spec import ArraySource
from ticrl.runtime.actor_map import map_on_actors
from ticrl.runtime.nodes import plan_pool
from ticrl.runtime.resources import ResourceRequest, WorkerPoolSpec
from ticrl.scoring.embeddings import PAGES_PER_BATCH, FeatureExtractor
from ticrl.scoring.feature_cache import FeatureBatch, FeatureRequest
from ticrl.training.data import TrainingInputs
from ticrl.training.job import TrainingJob
from ticrl.training.metrics import FitResult

# A small dataset is split into smaller batches, so that more than one worker is used.
_MIN_BATCH_COUNT, _MIN_PAGES_PER_BATCH = 8, 48
# Images are sent through the object store, so that workers do not need the driver's disk. Each Ray
# Data job gets about 1 GB of them, or more for a large pool, which bounds the memory use.
_MIN_BATCHES_PER_JOB, _BATCHES_PER_WORKER = 80, 16


def extract_features_on_ray(
    request: FeatureRequest, images: ArraySource, resources: ResourceRequest
) -> Iterator[FeatureBatch]:
    """Yield the features of `images` in batches, in completion order."""
    batch_count = max(
        math.ceil(len(images) / PAGES_PER_BATCH),
        min(len(images) // _MIN_PAGES_PER_BATCH, _MIN_BATCH_COUNT),
    )
    batches = np.array_split(np.arange(len(images)), batch_count)
    pool = plan_pool(resources, task_count=batch_count)
    extractor = FeatureExtractor(request)
    if not pool.gpus:
        extractor.log_expected_time(images, pool.workers * max(pool.cpus, 1))
    extract_batch = partial(_extract_batch, extractor)
    batches_per_job = max(_MIN_BATCHES_PER_JOB, _BATCHES_PER_WORKER * pool.workers)
    for start in range(0, batch_count, batches_per_job):
        items = ((indices, images[indices]) for indices in batches[start : start + batches_per_job])
        yield from map_on_actors(extract_batch, items, pool)


def predict_on_ray(
    predictor: Predictor, parts: Mapping[int, InputFiles], pool: WorkerPoolSpec
) -> Iterator[tuple[int, PredictionBatch]]:
    """Yield (key, predictions) for each entry of `parts`, in completion order."""
    return map_on_actors(partial(_predict_part, predictor), parts.items(), pool)


def fit_on_ray(
    jobs: Sequence[TrainingJob], inputs: TrainingInputs, pool: WorkerPoolSpec
) -> Iterator[tuple[str, int, FitResult]]:
    """Yield (schedule, seed, result) for each of `jobs`. A node's actors share `inputs`."""
    return map_on_actors(partial(_run_training_job, inputs), jobs, pool)


def _extract_batch(
    extractor: FeatureExtractor, batch: tuple[NDArray[np.intp], NDArray[np.uint8]]
) -> FeatureBatch:
    configure_malloc()
    indices, images = batch
    return indices, extractor(images)


def _predict_part(
    predictor: Predictor, part: tuple[int, InputFiles]
) -> tuple[int, PredictionBatch]:
    configure_malloc()
    part_index, files = part
    batch = predictor.predict_files(files)
    for file_index, error_code in batch.error_codes.items():
        name, location = files[file_index]
        # The driver listed this file, so unless it is a dangling symlink, this node cannot see it.
        if error_code is ReadErrorCode.NOT_FOUND and not Path(str(location)).is_symlink():
            raise InputError(f"A worker cannot see {name}. Use a shared filesystem or a URI.")
    return part_index, batch


def _run_training_job(inputs: TrainingInputs, job: TrainingJob) -> tuple[str, int, FitResult]:
    configure_malloc()
    trainer = job.create_trainer(inputs)
    for _ in job.iter_rounds(trainer):
        pass
    _, _, result = job.evaluate_test_split(trainer, inputs)
    return job.schedule, job.seed, result
