"""Check that GPU results match the CPU's, and time them against the baselines.

Usage: python -m benchmarks.gpu_check

It needs no Ray, model hub or dataset: the weights are random and the pages are synthetic. Without a
GPU it compares the CPU with itself, which only shows that the check runs.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import timm
import torch
from safetensors.torch import save_file

import ticrl
from benchmarks.baselines import scoring, training
from benchmarks.baselines.data import DEVICE
from benchmarks.baselines.models import create_model
from benchmarks.timing import measure_seconds
from benchmarks.workspace import Workspace
from ticrl.curriculum.base import RoundPlan
from ticrl.data.dataset import load_dataset
from ticrl.data.transforms import resize_images
from ticrl.models.encoders import create_encoder
from ticrl.scoring.config import PROBE_EMBEDDING, ScorerConfig
from ticrl.scoring.difficulty import compute_components
from ticrl.scoring.embeddings import extract_features_local
from ticrl.scoring.feature_cache import load_or_extract_features
from ticrl.training.config import TrainingConfig
from ticrl.training.data import ArrayDataset, ClassificationTask
from ticrl.training.evaluation import compute_logits
from ticrl.training.trainer import Trainer

_MIN_COSINE_SIMILARITY = 0.999
_MIN_ACCURACY = 0.8
_MIN_LABEL_AGREEMENT = 0.995
_MAX_LOGIT_ERROR = _MAX_LOSS_ERROR = 0.05


def run_checks(page_count: int) -> bool:
    """Run every check on `page_count` synthetic pages, and return whether all passed."""
    gpu = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "No GPU"
    print(f"{gpu}, {os.cpu_count()} CPUs, torch {torch.__version__}, {page_count:,} pages")
    with tempfile.TemporaryDirectory() as root, patch.dict(os.environ, TICRL_CACHE=root):
        data = Workspace(None, page_count, Path(root)).prepare_full_size_dataset()
        resnet = _save_random_model(Path(root), "resnet18", zero_init_last=False)
        passed = [_check_scoring(data, ScorerConfig(backbone=resnet))]
        passed += [_check_training(data, name) for name in ("cnn-small", "cnn")]
        return all([*passed, _check_cascade(data, Path(root), resnet)])


def _check_scoring(data: Path, config: ScorerConfig) -> bool:
    encoder_configs = config.get_encoder_configs()

    def score_with_cold_cache() -> None:
        with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, TICRL_CACHE=cache):
            dataset = load_dataset(data)
            features = load_or_extract_features(
                dataset.keys, dataset.pixels, encoder_configs, extract_features_local
            )
            compute_components(features, dataset.labels, len(dataset.classes), config, seed=0)

    (encoder,), images = map(create_encoder, encoder_configs), load_dataset(data).pixels[:32]
    with patch("ticrl.models.encoder_network.get_default_device", lambda: torch.device("cpu")):
        expected = torch.tensor(encoder.encode(images)[PROBE_EMBEDDING]).float()
    actual = torch.tensor(encoder.encode(images)[PROBE_EMBEDDING]).float()
    similarity = torch.cosine_similarity(actual, expected).min()
    print(f"Scoring: the minimum cosine similarity to the CPU's embeddings is {similarity:.5f}.")

    models = [timm.create_model(name, num_classes=0) for name in ("resnet50", "resnet18")]
    _compare_speed(score_with_cold_cache, partial(scoring.compute_features, str(data), *models))
    return bool(similarity > _MIN_COSINE_SIMILARITY)


def _check_training(data: Path, model_name: str) -> bool:
    dataset = load_dataset(data)
    config, num_classes = TrainingConfig(model=model_name, epochs=8).resolve(), len(dataset.classes)
    train, val = (
        ArrayDataset(
            resize_images(dataset.pixels[indices], config.image_size), dataset.labels[indices]
        )
        for indices in map(dataset.get_split_indices, ("train", "val"))
    )

    def train_model(resume_after_round: int = 0) -> Trainer:
        trainer = Trainer(ClassificationTask(train, val, num_classes), config, seed=0)
        while not trainer.finished:
            trainer.train_round(RoundPlan(np.ones(len(train), bool), 1.0))
            if len(trainer.history) == resume_after_round:
                trainer.load_state_dict(trainer.state_dict())
        return trainer

    trainer = train_model(resume_after_round=2)
    with patch("ticrl.training.trainer.has_static_graph", lambda architecture: False):
        eager_trainer = train_model()
    losses = [[row["train_loss"] for row in run.history] for run in (trainer, eager_trainer)]
    loss_error = np.abs(np.subtract(*losses)).max()
    _, accuracy = trainer.evaluate_val_split()
    logits = compute_logits(trainer.model, val.inputs, exact=True)
    logit_error = np.abs(logits - compute_logits(trainer.model.cpu(), val.inputs, exact=True)).max()
    print(
        f"{model_name}: accuracy {accuracy:.0%}, logits within {logit_error:.4f} of the CPU's. "
        f"Each round's loss is within {loss_error:.4f} of a run without CUDA graphs or a resume."
    )

    paths = [data / path for path in dataset.table["path"]]
    table = dataset.table.assign(path=paths, label=dataset.labels).query("split == 'train'")

    def train_baseline() -> None:
        model = create_model(model_name, num_classes)
        training.train_model(model, model_name, table, trainer.budget.total_views)

    _compare_speed(train_model, train_baseline)
    return bool(
        accuracy > _MIN_ACCURACY and logit_error < _MAX_LOGIT_ERROR and loss_error < _MAX_LOSS_ERROR
    )


def _check_cascade(data: Path, root: Path, student: str) -> bool:
    """Fit a cascade with a transformer encoder on noisy labels, and predict on both devices."""
    settings: dict[str, Any] = {
        "measurer.backbone": _save_random_model(root, "vit_tiny_patch16_224"),
        "deliver": "cascade",
    }
    result = ticrl.fit(data, root / "run", model=student, label_noise=0.3, **settings)
    labels = ticrl.predict(root / "run", data)["label"].fillna("").to_numpy()
    command = ["-m", "ticrl", "predict", root / "run", data, "--out", root / "cpu.csv"]
    subprocess.run(
        [sys.executable, *map(str, command)],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        check=True,
    )
    agreement = np.mean(labels == pd.read_csv(root / "cpu.csv", dtype=str)["label"].fillna(""))
    print(f"Cascade: accuracy {result.test_accuracy:.0%}, {agreement:.2%} of labels as on the CPU.")
    return bool((result.test_accuracy or 0) > _MIN_ACCURACY and agreement >= _MIN_LABEL_AGREEMENT)


def _save_random_model(root: Path, architecture: str, **arguments: Any) -> str:
    model, directory = timm.create_model(architecture, **arguments), root / architecture
    directory.mkdir()
    save_file(model.state_dict(), directory / "model.safetensors")
    config = {"architecture": architecture, "pretrained_cfg": model.pretrained_cfg}
    (directory / "config.json").write_text(json.dumps(config))
    return str(directory)


def _compare_speed(run_ticrl: Callable[[], object], run_baseline: Callable[[], object]) -> None:
    """Print the faster of two runs of each, which excludes the initialization of CUDA libraries."""
    seconds, baseline_seconds = (
        min(measure_seconds(run), measure_seconds(run)) for run in (run_ticrl, run_baseline)
    )
    speedup = baseline_seconds / seconds
    print(f"  TiCRL {seconds:.2f} s, baseline {baseline_seconds:.2f} s: {speedup:.1f}×")


if __name__ == "__main__":
    all_passed = run_checks(2500 if DEVICE.type == "cuda" else 800)
    sys.exit(0 if all_passed else "A result is outside its tolerance. See the values above.")
