"""Random policies, whose thresholds depend on every metric."""

from pathlib import Path

import numpy as np

from ticrl.curriculum.policy import Policy
from ticrl.curriculum.state import OBSERVATION_SIZE, PolicyConfig


def create_random_policy(seed: int) -> Policy:
    rng, weights = np.random.default_rng(seed), {}
    for layer, shape in enumerate([(64, OBSERVATION_SIZE), (64, 64), (1, 64)]):
        weights[f"{layer}.weight"] = rng.normal(0, shape[1] ** -0.5, shape).astype(np.float32)
        weights[f"{layer}.bias"] = np.zeros(shape[0], np.float32)
    return Policy(weights, PolicyConfig(max_step=0.005, start=0.5), rounds=50)


def write_policy(path: Path, seed: int) -> Path:
    path.write_bytes(create_random_policy(seed).to_bytes())
    return path


def draw_random_metrics(rng: np.random.Generator) -> dict[str, float]:
    names = ("train_loss", "val_loss", "train_accuracy", "val_accuracy")
    return dict(zip(names, rng.uniform(0.05, 1, 4).tolist(), strict=True))
