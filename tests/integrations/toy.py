"""A dataset whose images encode their indices, and a tiny model for it."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from tests.policies import create_random_policy
from ticrl import CurriculumSampler, Scheduler

PAGE_COUNT, NUM_CLASSES, ROUND_COUNT, BATCH_SIZE = 48, 3, 4, 8


class IndexDataset(Dataset):
    """Every pixel of an image is its index divided by the dataset's length."""

    def __init__(self):
        self.targets = [index % NUM_CLASSES for index in range(PAGE_COUNT)]

    def __len__(self):
        return PAGE_COUNT

    def __getitem__(self, index):
        return {
            "pixel_values": torch.full((1, 4, 4), index / PAGE_COUNT),
            "labels": self.targets[index],
        }


def decode_indices(pixel_values):
    return (pixel_values[:, 0, 0, 0] * PAGE_COUNT).round().long().tolist()


class RecordingScheduler(Scheduler):
    def __init__(self):
        super().__init__(create_random_policy(1), rounds=ROUND_COUNT)
        self.metrics_history = []

    def step(self, **metrics):
        self.metrics_history.append(metrics)
        return super().step(**metrics)


def create_sampler(scheduler=None, **kwargs):
    scores = np.random.default_rng(0).normal(size=PAGE_COUNT)
    return CurriculumSampler(
        IndexDataset(), scores, scheduler=scheduler or RecordingScheduler(), **kwargs
    )


def create_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(16, NUM_CLASSES))


class BatchRecorder:
    """Records the indices and the threshold of each training batch."""

    def __init__(self, sampler):
        self.sampler, self.batches, self.thresholds = sampler, [], []

    def record_batch(self, pixel_values):
        indices = decode_indices(pixel_values)
        assert set(indices) <= set(self.sampler.selected().tolist())
        self.batches.append(indices)
        self.thresholds.append(self.sampler.threshold)
