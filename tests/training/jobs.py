"""Small training jobs on synthetic images."""

import numpy as np

from tests.samples import create_bar_images, create_random_ranking
from ticrl.curriculum.policy import Policy
from ticrl.curriculum.schedules import PacingConfig
from ticrl.curriculum.state import PolicyConfig
from ticrl.models.factory import load_model_spec
from ticrl.storage.shards import ShardedArray
from ticrl.training.config import TrainingConfig
from ticrl.training.data import TrainingInputs
from ticrl.training.job import TrainingJob

SMALL_CONFIG = {"model": "cnn-small", "image_size": 32, "epochs": 3, "rounds": 4, "batch_size": 16}
IMAGES, LABELS = create_bar_images(150)


def create_job(schedule="standard", seed=0, **overrides):
    return TrainingJob(
        splits=tuple(np.split(np.arange(150), [90, 120])),
        labels=LABELS,
        classes=["a", "b", "c"],
        ranking=create_random_ranking(LABELS[:90], 0.2),
        config=TrainingConfig(**SMALL_CONFIG | overrides).resolve(),
        schedule=schedule,
        pacing=PacingConfig(),
        policy=Policy.create_hold(PolicyConfig(), 4),
        seed=seed,
    )


def create_inputs(job, page_count=150):
    spec = load_model_spec(job.config.model, job.config.image_size, 3)
    return TrainingInputs(ShardedArray.from_array(IMAGES[:page_count]), spec)


def run_job(job, page_count=150):
    trainer = job.create_trainer(create_inputs(job, page_count))
    list(job.iter_rounds(trainer))
    return trainer
