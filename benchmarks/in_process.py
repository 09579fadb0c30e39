"""Timings that exclude imports and warm-up, printed as JSON.

Usage: python -m benchmarks.in_process NAME ARGUMENT...
"""

import json
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image

import ticrl
from benchmarks.baselines.scoring import preprocess_image
from benchmarks.timing import measure_seconds
from ticrl.data.synthetic import generate_pages
from ticrl.data.transforms import DEFAULT_IMAGE_SIZE
from ticrl.models.device import configure_malloc, create_autocast, get_default_device
from ticrl.models.factory import create_model, load_model_spec
from ticrl.scoring.features import compute_pixel_features
from ticrl.training.config import TrainingConfig
from ticrl.training.optim import ModelOptimizer

_WARMUP_STEPS, _TIMED_STEPS = 5, 100
_NUM_CLASSES = 16


def time_score(data: str) -> dict[str, float]:
    """Time `ticrl.score`, after a warm-up call on other pages."""
    with tempfile.TemporaryDirectory() as root:
        ticrl.score(
            generate_pages(Path(root, "pages"), page_count=60), Path(root, "warmup"), quality="fast"
        )
        return {
            "seconds": measure_seconds(
                lambda: ticrl.score(data, Path(root, "timed"), quality="fast")
            )
        }


def time_predict(run: str, data: str) -> dict[str, float]:
    """Time `ticrl.predict`, after a warm-up call on one page."""
    ticrl.predict(run, next(Path(data).glob("*/*")))
    return {"seconds": measure_seconds(lambda: ticrl.predict(run, data))}


def time_pixel_features(data: str) -> dict[str, float]:
    """Time decoding and the pixel features on one thread, in TiCRL and in the baseline."""
    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    paths, read_pages = list(Path(data).glob("*/*")), ticrl.read_pages

    def run_ticrl() -> None:
        for path in paths:
            compute_pixel_features(np.stack(read_pages(path, DEFAULT_IMAGE_SIZE)))

    def run_baseline() -> None:
        for path in paths:
            preprocess_image(Image.open(path))

    seconds, baseline_seconds = map(measure_seconds, (run_ticrl, run_baseline))
    return {"seconds": seconds, "baseline_seconds": baseline_seconds}


def time_train_step(model_name: str) -> dict[str, float]:
    """Return the seconds per sample of `fit`'s model, precision and optimizer, on a fixed batch."""
    # The `ticrl` command that this is compared with sets the same allocator options.
    configure_malloc()
    config, device = TrainingConfig(model=model_name).resolve(), get_default_device()
    batch_size, image_size = config.batch_size, config.image_size
    model = create_model(load_model_spec(model_name, image_size, _NUM_CLASSES))
    optimizer = ModelOptimizer(model.to(device, memory_format=torch.channels_last), config)
    shape = batch_size, image_size, image_size
    images = torch.randint(256, shape, dtype=torch.uint8, device=device)
    labels = torch.randint(_NUM_CLASSES, (batch_size,), device=device)
    learning_rate = torch.tensor(1e-5, device=device)

    def run_steps(step_count: int) -> float:
        for _ in range(step_count):
            with create_autocast(device):
                logits = model(images)
            (loss := torch.nn.functional.cross_entropy(logits.float(), labels)).backward()
            optimizer.step(learning_rate)
        return loss.item()

    run_steps(_WARMUP_STEPS)
    seconds = measure_seconds(lambda: run_steps(_TIMED_STEPS))
    return {"seconds": seconds / _TIMED_STEPS / batch_size}


_TIMERS = {
    "score": time_score,
    "predict": time_predict,
    "features": time_pixel_features,
    "train_step": time_train_step,
}

if __name__ == "__main__":
    print(json.dumps(_TIMERS[sys.argv[1]](*sys.argv[2:])))
