"""Train and test a classifier.

Usage: python -m benchmarks.baselines.training TABLE MODEL VIEW_COUNT [--clean]
"""

import json
import math
import sys
import time

import pandas as pd
import torch
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader, RandomSampler
from torchvision.transforms import RandomCrop

from benchmarks.baselines.data import DEVICE, LOADER_OPTIONS, ImageListDataset, compute_outputs
from benchmarks.baselines.models import (
    BATCH_SIZE,
    IMAGE_SIZES,
    LEARNING_RATES,
    MAX_SHIFT_FRACTION,
    create_model,
)


def train_model(model: torch.nn.Module, name: str, table: pd.DataFrame, view_count: int) -> None:
    """Train `model` on `view_count` samples of `table`, with the hyperparameters of `name`."""
    image_size, step_count = IMAGE_SIZES[name], math.ceil(view_count / BATCH_SIZE)
    translate = RandomCrop(image_size, round(MAX_SHIFT_FRACTION * image_size), fill=255)
    paths, targets = table["path"].tolist(), table["label"].tolist()
    dataset = ImageListDataset(paths, targets, image_size, translate)
    sampler = RandomSampler(dataset, num_samples=step_count * BATCH_SIZE)
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters(), weight_decay=0.05)
    scheduler = OneCycleLR(optimizer, LEARNING_RATES[name], step_count, pct_start=0.15)
    criterion = torch.nn.CrossEntropyLoss(label_smoothing=0.1)
    for images, labels in DataLoader(dataset, BATCH_SIZE, sampler=sampler, **LOADER_OPTIONS):
        optimizer.zero_grad()
        (loss := criterion(model(images.to(DEVICE)), labels.to(DEVICE))).backward()
        optimizer.step()
        scheduler.step()
    # Synchronize with the GPU, so that the caller's timer includes the last step.
    loss.item()


def main(table_path: str, model_name: str, view_count: str, clean_flag: str = "") -> None:
    """Print the training time and the test accuracy as JSON. `--clean` runs cleanlab first."""
    torch.manual_seed(0)
    table = pd.read_csv(table_path)
    table["label"], classes = pd.factorize(table["label"])
    train, test = table.query("split == 'train'"), table.query("split == 'test'")
    if clean_flag:
        from benchmarks.peers.cleanlab_filter import drop_label_issues

        train = drop_label_issues(train)
    model, start_time = create_model(model_name, len(classes)), time.perf_counter()
    train_model(model, model_name, train, int(view_count))
    seconds = time.perf_counter() - start_time
    logits = compute_outputs(model, test["path"].tolist(), IMAGE_SIZES[model_name])
    accuracy = (logits.argmax(1).numpy() == test["label"]).mean()
    print(json.dumps({"seconds": seconds, "accuracy": accuracy}))


if __name__ == "__main__":
    main(*sys.argv[1:])
