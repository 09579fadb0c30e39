"""The checks that run on each node. Imports are deferred, so that a broken one fails a check."""

import hashlib
import os
import platform
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import ticrl
from ticrl.errors import InputError

_PACKAGES = ("ray", "torch", "timm", "numpy", "pyarrow", "pydantic", "opencv-python-headless")
_IMAGE_SIZE = 64
_SAMPLE_COUNT = 64
_MIN_TRAIN_ACCURACY = 0.9


class NodeChecker:
    """The actor that `ticrl doctor` places on each node and each GPU."""

    def get_versions(self) -> dict[str, str]:
        return get_versions()

    def find_unreadable_paths(self, paths: Sequence[str]) -> list[str]:
        return [path for path in paths if not os.access(path, os.R_OK)]

    def check_training(self, use_gpu: bool) -> str:
        """Run the `Trainer` on a linearly separable task, and describe the result."""
        import numpy as np
        import torch

        from ticrl.curriculum.base import RoundPlan
        from ticrl.random_streams import create_rng
        from ticrl.training.config import TrainingConfig
        from ticrl.training.data import ArrayDataset, ClassificationTask
        from ticrl.training.trainer import Trainer

        if use_gpu and not torch.cuda.is_available():
            raise InputError(f"Ray lists a GPU, but torch {torch.__version__} cannot use it.")
        labels = np.arange(_SAMPLE_COUNT) % 2
        shape = (_SAMPLE_COUNT, _IMAGE_SIZE, _IMAGE_SIZE)
        images = create_rng("diagnostics", 0).integers(200, 256, shape, np.uint8)
        # Class 0 has black lines in the top half, and class 1 in the bottom half.
        images[labels == 0, : _IMAGE_SIZE // 2 : 4] = 0
        images[labels == 1, _IMAGE_SIZE // 2 :: 4] = 0
        dataset = ArrayDataset(images, labels)
        config = TrainingConfig.model_validate(
            {"model": "cnn-small", "image_size": _IMAGE_SIZE, "epochs": 8, "rounds": 2}
        )
        trainer = Trainer(ClassificationTask(dataset, dataset, 2), config.resolve(), seed=0)
        start_time = time.perf_counter()
        while not trainer.finished:
            metrics = trainer.train_round(RoundPlan(np.ones(_SAMPLE_COUNT, bool), 1.0))
        seconds = time.perf_counter() - start_time
        device = torch.cuda.get_device_name() if use_gpu else "the CPU"
        if metrics.train_accuracy < _MIN_TRAIN_ACCURACY:
            raise InputError(
                f"Training on {device} reached an accuracy of {metrics.train_accuracy:.2f} on a "
                f"trivial task, expected at least {_MIN_TRAIN_ACCURACY}."
            )
        return f"trained on {device} in {seconds:.1f} s"


def get_versions() -> dict[str, str]:
    """Return package -> version. For TiCRL, a source hash, since checkouts share a version."""
    sources = sorted(Path(ticrl.__file__).parent.rglob("*.py"))
    source_hash = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:8]
    return {"python": platform.python_version(), "ticrl": source_hash} | {
        package: _get_package_version(package) for package in _PACKAGES
    }


def _get_package_version(package: str) -> str:
    try:
        # Without the local version label: a node without a GPU may have the +cpu build.
        return metadata.version(package).partition("+")[0]
    except metadata.PackageNotFoundError:
        return "missing"
