"""The examples of docs/own-loop.md, on a real ImageFolder."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from tests.integrations.toy import (
    NUM_CLASSES,
    PAGE_COUNT,
    ROUND_COUNT,
    IndexDataset,
    create_network,
)
from tests.integrations.toy_lightning import ToyModule
from tests.integrations.toy_transformers import create_arguments, create_model
from tests.policies import write_policy
from ticrl.curriculum.soft_targets import SOFT_TARGETS, dump_soft_targets

MANUAL_PATH = Path(__file__).parents[2] / "docs" / "own-loop.md"


class TupleBatchModule(ToyModule):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch if isinstance(batch, dict) else {"pixel_values": batch[0], "labels": batch[1]}


def write_scored_dataset():
    """A page's gray level is its row index in the scores, whose order is not ImageFolder's."""
    paths = [f"train/{row % NUM_CLASSES}/{row}.png" for row in range(PAGE_COUNT)]
    for row, path in enumerate(paths):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), row).save(path)
    Path("runs/scans").mkdir(parents=True)
    table = pd.DataFrame({"path": paths, "page": 1, "label": IndexDataset().targets})
    table.assign(difficulty=(table.index + 1) / PAGE_COUNT).to_csv(
        "runs/scans/scores.csv", index=False
    )
    Path("runs/scans/scoring.json").write_text(json.dumps({"label_noise": 0.1}))
    soft_targets = dump_soft_targets(np.eye(NUM_CLASSES)[table["label"]], ["0", "1", "2"])
    Path("runs/scans", SOFT_TARGETS).write_bytes(soft_targets)
    return paths, ImageFolder(Path("train").absolute(), ToTensor(), loader=Image.open)


@pytest.mark.slow
def test_documented_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "ticrl.curriculum.scheduler.DEFAULT_POLICY_PATH", write_policy(tmp_path / "policy", 1)
    )
    paths, train_set = write_scored_dataset()
    network, gray_levels = create_network(), []

    def evaluate_loader(loader):
        images, labels = map(torch.cat, zip(*loader, strict=True))
        gray_levels.append(set((images * 255).round().flatten().tolist()))
        logits = network(images).detach()
        accuracy = (logits.argmax(1) == labels).float().mean()
        return torch.nn.functional.cross_entropy(logits, labels), accuracy

    namespace = {
        "epochs": ROUND_COUNT,
        "train_set": train_set,
        "network": network,
        "train": evaluate_loader,
        "validate": lambda: evaluate_loader(DataLoader(train_set, PAGE_COUNT)),
        "my_scores": [-1000.0 * row for row in range(PAGE_COUNT)],
        "my_labels": train_set.targets,
        "my_paths": paths,
        "module": TupleBatchModule(),
        "val_loader": DataLoader(IndexDataset(), PAGE_COUNT),
        "model": create_model(),
        "args": create_arguments(tmp_path),
        "train_rows": IndexDataset(),
        "val_rows": IndexDataset(),
    }
    round_counts = []
    for example in re.findall(r"```python\n(.*?)```", MANUAL_PATH.read_text(), re.DOTALL):
        exec(example, namespace)
        round_counts.append(namespace["sampler"].round)
    assert round_counts == [ROUND_COUNT, 0, ROUND_COUNT, ROUND_COUNT, ROUND_COUNT]
    assert gray_levels[0] == set(range(PAGE_COUNT // 2))
