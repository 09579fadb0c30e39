"""Plain Optuna over a timm fine-tuning loop.

Usage: python -m benchmarks.baselines.optuna_search TABLE MINUTES
"""

import json
import math
import sys
import time

import optuna
import pandas as pd
import torch
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader
from torchvision.transforms import RandomCrop

from benchmarks.baselines.data import DEVICE, LOADER_OPTIONS, ImageListDataset, compute_outputs
from benchmarks.baselines.models import BATCH_SIZE, MAX_SHIFT_FRACTION, RESNET, create_model

# TiCRL's defaults, which its own sweep also tries first.
_FIRST_PARAMETERS = {
    "image_size": 160,
    "epochs": 8,
    "learning_rate": 1e-3,
    "weight_decay": 0.05,
    "label_smoothing": 0.1,
}


def compute_accuracy(model: torch.nn.Module, table: pd.DataFrame, image_size: int) -> float:
    """Return the accuracy of `model` on the pages of `table`."""
    logits = compute_outputs(model, table["path"].tolist(), image_size)
    return float((logits.argmax(1).numpy() == table["label"]).mean())


class FineTuningObjective:
    """Fine-tunes a ResNet-18 until `deadline`, and keeps the best model of any epoch."""

    def __init__(self, table: pd.DataFrame, deadline: float) -> None:
        self._train, self._val = table.query("split == 'train'"), table.query("split == 'val'")
        self._num_classes, self._deadline = table["label"].nunique(), deadline
        self.best_accuracy, self.best_image_size = -1.0, 0
        self.best_model = create_model(RESNET, self._num_classes)

    def __call__(self, trial: optuna.Trial) -> float:
        image_size = trial.suggest_categorical("image_size", [128, 160, 224])
        epochs = trial.suggest_categorical("epochs", [4, 8, 16])
        learning_rate = trial.suggest_float("learning_rate", 3e-4, 5e-3, log=True)
        weight_decay = trial.suggest_float("weight_decay", 0.005, 0.2, log=True)
        criterion = torch.nn.CrossEntropyLoss(
            label_smoothing=trial.suggest_float("label_smoothing", 0, 0.2)
        )
        translate = RandomCrop(image_size, round(MAX_SHIFT_FRACTION * image_size), fill=255)
        paths, labels = self._train["path"].tolist(), self._train["label"].tolist()
        dataset = ImageListDataset(paths, labels, image_size, translate)
        loader = DataLoader(dataset, BATCH_SIZE, shuffle=True, **LOADER_OPTIONS)
        model = create_model(RESNET, self._num_classes).to(DEVICE)
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=weight_decay)
        scheduler = OneCycleLR(optimizer, learning_rate, epochs * len(loader), pct_start=0.15)
        accuracy = math.nan
        for epoch in range(epochs):
            model.train()
            for images, targets in loader:
                optimizer.zero_grad()
                criterion(model(images.to(DEVICE)), targets.to(DEVICE)).backward()
                optimizer.step()
                scheduler.step()
            accuracy = compute_accuracy(model, self._val, image_size)
            if accuracy > self.best_accuracy:
                self.best_accuracy, self.best_image_size = accuracy, image_size
                self.best_model.load_state_dict(model.state_dict())
            trial.report(accuracy, epoch)
            if trial.should_prune() or time.monotonic() > self._deadline:
                raise optuna.TrialPruned
        return accuracy


def main(table_path: str, minutes: str) -> None:
    """Print the test accuracy of the model with the best validation accuracy, as JSON."""
    torch.manual_seed(0)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    table, seconds = pd.read_csv(table_path), 60 * float(minutes)
    table["label"], _ = pd.factorize(table["label"])
    objective = FineTuningObjective(table, time.monotonic() + seconds)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.enqueue_trial(_FIRST_PARAMETERS)
    study.optimize(objective, timeout=seconds)
    test = table.query("split == 'test'")
    accuracy = compute_accuracy(objective.best_model, test, objective.best_image_size)
    print(json.dumps({"accuracy": accuracy, "trials": len(study.trials)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
