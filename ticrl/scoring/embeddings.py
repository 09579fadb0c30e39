"""Extract the embeddings and pixel features of pages."""

import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ticrl.console import log_message
from ticrl.models.encoders import create_encoder
from ticrl.models.hub import DEFAULT_ENCODER
from ticrl.models.spec import ArraySource
from ticrl.parallel import map_threads
from ticrl.scoring.feature_cache import PIXEL_FEATURES_COLUMN, FeatureBatch, FeatureRequest
from ticrl.scoring.features import compute_pixel_features

PAGES_PER_BATCH = 256
_MAX_THREADS = 4
_TIMED_PAGE_COUNT, _MIN_PAGES_FOR_ESTIMATE, _LONG_PASS_SECONDS = 4, 100, 30


class FeatureExtractor:
    """Computes the columns of a `FeatureRequest`.

    The constructor loads the encoders, so an instance can be sent to workers without model files.
    """

    def __init__(self, request: FeatureRequest) -> None:
        self._encoders = [create_encoder(config) for config in request.encoder_configs]
        self._include_pixel_features = request.include_pixel_features

    def __call__(self, images: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        """Return each embedding by name, and the pixel features as `PIXEL_FEATURES_COLUMN`."""
        columns: dict[str, NDArray[Any]] = {}
        if self._include_pixel_features:
            # A GPU worker has several CPUs, and a single thread would be its bottleneck.
            thread_count = min(torch.get_num_threads(), _MAX_THREADS, len(images))
            chunks = np.array_split(images, thread_count)
            features = map_threads(compute_pixel_features, chunks, thread_count)
            columns[PIXEL_FEATURES_COLUMN] = np.concatenate(list(features))
        for encoder in self._encoders:
            columns |= encoder.encode(images)
        return columns

    def log_expected_time(self, images: ArraySource, core_count: float) -> None:
        """Time a few of `images`. If all take long on `core_count` CPU cores, say how long."""
        if len(images) < _MIN_PAGES_FOR_ESTIMATE or torch.cuda.is_available():
            return
        self(images[:1])  # The first call also pages the weights in.
        start_time = time.perf_counter()
        self(images[:_TIMED_PAGE_COUNT])
        core_seconds = (time.perf_counter() - start_time) * torch.get_num_threads()
        seconds = core_seconds / _TIMED_PAGE_COUNT * len(images) / core_count
        if seconds < _LONG_PASS_SECONDS:
            return
        message = (
            f"Embedding {len(images):,} pages takes about {math.ceil(seconds / 60):,} min, once."
        )
        if any(encoder.config.model == DEFAULT_ENCODER for encoder in self._encoders):
            message += " --quality fast is many times faster, and less accurate."
        log_message(message)


def extract_features_local(request: FeatureRequest, images: ArraySource) -> Iterator[FeatureBatch]:
    """Yield the features of `images` in batches, computed in this process."""
    extractor = FeatureExtractor(request)
    extractor.log_expected_time(images, torch.get_num_threads())
    batch_count = math.ceil(len(images) / PAGES_PER_BATCH)
    for indices in np.array_split(np.arange(len(images)), batch_count):
        yield indices, extractor(images[indices])
    # Release the GPU memory, which Ray workers may need next.
    del extractor
    torch.cuda.empty_cache()
