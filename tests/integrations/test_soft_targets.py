"""Each kind of loop recovers from flipped labels, with the posteriors of the real teacher."""

import json

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

from tests.integrations.toy_lightning import create_trainer
from tests.integrations.toy_transformers import create_arguments
from ticrl import CurriculumSampler, InputError
from ticrl.curriculum.soft_targets import SOFT_TARGETS, dump_soft_targets
from ticrl.data.label_noise import inject_label_noise
from ticrl.integrations.lightning import CurriculumCallback
from ticrl.integrations.transformers import CurriculumTrainer
from ticrl.scoring.teacher import fit_teacher
from ticrl.storage.shards import ShardedArray

PAGE_COUNT, FEATURE_COUNT, NUM_CLASSES, EPOCH_COUNT, BATCH_SIZE = 240, 64, 3, 15, 40
PATHS = [f"{index}.png" for index in range(PAGE_COUNT)]
USER_INDICES = np.array([2, 0, 1])
"""The user's index of each of the run's classes."""
pytestmark = pytest.mark.slow


class Network(nn.Module):
    """Large enough to memorize the flipped labels."""

    def __init__(self, num_classes=NUM_CLASSES):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(FEATURE_COUNT, 128), nn.ReLU(), nn.Linear(128, num_classes)
        )

    def forward(self, features, labels, **kwargs):  # Trainer passes loss arguments as `kwargs`.
        logits = self.layers(features)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def compute_training_loss(network, batch):
    logits = network.layers(batch["features"])
    return nn.functional.cross_entropy(logits, batch.get("soft_targets", batch["labels"]))


def create_loader(sampler):
    dataset = sampler.soft_target_dataset if sampler.has_soft_targets else sampler.dataset
    return DataLoader(dataset, BATCH_SIZE, sampler=sampler)


def train_pytorch(network, sampler, output_directory):
    optimizer, loader = torch.optim.Adam(network.parameters(), 0.01), create_loader(sampler)
    for _ in range(EPOCH_COUNT):
        for batch in loader:
            optimizer.zero_grad()
            compute_training_loss(network, batch).backward()
            optimizer.step()


def train_lightning(network, sampler, output_directory):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            self.log_dict({"train_loss": 0.5, "train_accuracy": 0.5})
            return compute_training_loss(network, batch)

        def validation_step(self, batch):
            self.log_dict({"val_loss": 0.5, "val_accuracy": 0.5}, batch_size=1)

        def configure_optimizers(self):
            return torch.optim.Adam(network.parameters(), 0.01)

    trainer = create_trainer(CurriculumCallback(sampler), max_epochs=EPOCH_COUNT)
    trainer.fit(Module(), create_loader(sampler), DataLoader(sampler.dataset[:1]))


def collate_known_keys(samples):
    return default_collate([{key: row[key] for key in ("features", "labels")} for row in samples])


def train_transformers(network, sampler, output_directory, overrides=None, **kwargs):
    defaults = {"num_train_epochs": EPOCH_COUNT, "per_device_train_batch_size": BATCH_SIZE}
    CurriculumTrainer(
        network,
        create_arguments(output_directory, **defaults | (overrides or {})),
        train_dataset=sampler.dataset,
        eval_dataset=sampler.dataset[:8],
        sampler=sampler,
        **{"data_collator": collate_known_keys} | kwargs,
    ).train()


def generate_features(labels, rng):
    features = rng.normal(size=(len(labels), FEATURE_COUNT)).astype(np.float32)
    return features + 1.2 * (np.arange(FEATURE_COUNT) % 8 == labels[:, None]).astype(np.float32)


@pytest.fixture(scope="module")
def scored_run(tmp_path_factory):
    """A run directory, and the user's dataset, of which 30% of the labels are flipped."""
    directory, rng = tmp_path_factory.mktemp("run"), np.random.default_rng(0)
    true_labels = np.arange(PAGE_COUNT) % NUM_CLASSES
    features = generate_features(true_labels, rng)
    labels = inject_label_noise(true_labels, 0.3, NUM_CLASSES, rng)
    teacher = fit_teacher({"features": ShardedArray.from_array(features)}, labels, NUM_CLASSES)
    (directory / SOFT_TARGETS).write_bytes(dump_soft_targets(teacher.posterior, ["0", "1", "2"]))
    scores = pd.DataFrame({"path": PATHS, "page": 1, "label": labels, "difficulty": 0.0})
    scores.to_csv(directory / "scores.csv", index=False)
    (directory / "scoring.json").write_text(json.dumps({"label_noise": teacher.noise.rate}))
    rows = zip(torch.from_numpy(features), USER_INDICES[labels].tolist(), strict=True)
    return directory, [{"features": row, "labels": label} for row, label in rows]


def create_sampler(scored_run, soft_targets=True):
    directory, dataset = scored_run
    labels = [sample["labels"] for sample in dataset]
    return CurriculumSampler(
        dataset,
        directory,
        rounds=EPOCH_COUNT,
        paths=PATHS,
        labels=labels,
        soft_targets=soft_targets,
    )


@pytest.mark.parametrize("train", [train_pytorch, train_lightning, train_transformers])
def test_soft_targets_recover_from_flipped_labels(scored_run, tmp_path, train):
    labels = np.arange(3000) % NUM_CLASSES
    features = torch.from_numpy(generate_features(labels, np.random.default_rng(1)))
    accuracies = []
    for soft_targets in (False, True):
        train(network := Network(), create_sampler(scored_run, soft_targets), tmp_path)
        predictions = network.layers(features).argmax(1).numpy()
        accuracies.append(np.mean(predictions == USER_INDICES[labels]))
    assert accuracies[1] > max(0.8, accuracies[0] + 0.1)


def test_gradient_accumulation_equals_a_larger_batch(scored_run, tmp_path):
    weights = []
    for step_count in (1, 2):
        overrides = {
            "num_train_epochs": 1,
            "per_device_train_batch_size": BATCH_SIZE // step_count,
            "gradient_accumulation_steps": step_count,
            "optim": "sgd",
            "max_grad_norm": 0,
        }
        network = Network()
        train_transformers(network, create_sampler(scored_run), tmp_path, overrides)
        weights.append(network.state_dict())
    torch.testing.assert_close(*weights)


def collate_shifted_labels(samples):
    batch = collate_known_keys(samples)
    return batch | {"labels": (batch["labels"] + 1) % NUM_CLASSES}


@pytest.mark.parametrize(
    ("num_classes", "kwargs", "message"),
    [
        (4, {}, "model has 4 classes, and the soft targets have 3"),
        (3, {"data_collator": collate_shifted_labels}, "soft targets assume the class index"),
        (3, {"compute_loss_func": nn.functional.cross_entropy}, "compute_loss_func cannot"),
    ],
)
def test_trainer_rejects_other_classes_or_losses(
    scored_run, tmp_path, num_classes, kwargs, message
):
    with pytest.raises(InputError, match=message):
        train_transformers(Network(num_classes), create_sampler(scored_run), tmp_path, **kwargs)
