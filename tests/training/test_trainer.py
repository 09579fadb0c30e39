from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.clusters import run_python
from tests.samples import create_bar_task, create_random_ranking
from tests.training.jobs import SMALL_CONFIG, create_inputs, create_job, run_job
from ticrl.curriculum.base import RoundPlan, Schedule
from ticrl.curriculum.schedules import SCHEDULE_NAMES
from ticrl.storage.directory import Directory
from ticrl.storage.serialization import load_checkpoint, save_checkpoint
from ticrl.training.config import TrainingConfig
from ticrl.training.data import ArrayDataset
from ticrl.training.trainer import Trainer


def have_equal_weights(first, second):
    pairs = zip(first.model.parameters(), second.model.parameters(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


@pytest.mark.parametrize("schedule", SCHEDULE_NAMES)
def test_every_schedule_spends_exactly_the_budget(schedule):
    assert run_job(create_job(schedule, epochs=1.5)).view_counts.sum() == 135


def test_seed_is_reproducible_and_global_rng_state_is_preserved():
    rng_state = torch.get_rng_state()
    assert have_equal_weights(run_job(create_job()), run_job(create_job()))
    assert not have_equal_weights(run_job(create_job()), run_job(create_job(seed=1)))
    assert torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("schedule", "has_schedule_state"), [("ema", True), ("ema", False), ("self-paced", True)]
)
def test_resume_after_every_round_matches_the_reference(schedule, has_schedule_state, tmp_path):
    job, directory = create_job(schedule), Directory(tmp_path)
    for _ in range(4):
        trainer = job.create_trainer(create_inputs(job), load_checkpoint(directory, "checkpoint"))
        next(job.iter_rounds(trainer))
        state = trainer.state_dict()
        if not has_schedule_state:
            del state["schedule"]
        save_checkpoint(directory, "checkpoint", state)
    reference = run_job(job)
    assert trainer.history == reference.history
    assert have_equal_weights(trainer, reference)


def test_checkpoint_restores_the_schedule_without_replaying_the_history():
    class CountingSchedule(Schedule):
        observe_count, loaded_state = 0, None

        def plan_round(self, progress):
            return RoundPlan(np.ones(len(progress.sample_losses), bool), 1.0)

        def observe(self, metrics):
            self.observe_count += 1

        def state_dict(self):
            return {"observe_count": self.observe_count}

        def load_state_dict(self, state):
            self.loaded_state = state

    job, schedule = create_job(), CountingSchedule()
    trainer = job.create_trainer(create_inputs(job))
    next(trainer.iter_rounds(CountingSchedule()))
    next(job.create_trainer(create_inputs(job), trainer.state_dict()).iter_rounds(schedule))
    assert (schedule.loaded_state, schedule.observe_count) == ({"observe_count": 1}, 1)


def test_format_1_checkpoint_keeps_its_shuffle():
    job = create_job()
    state = job.create_trainer(create_inputs(job)).state_dict()
    assert state.pop("shuffle_version") == 2
    trainer = job.create_trainer(create_inputs(job), state)
    next(job.iter_rounds(trainer))
    expected = np.random.default_rng((0, 0)).permutation(90)[: trainer.view_counts.sum()]
    assert np.flatnonzero(trainer.view_counts).tolist() == sorted(expected)
    assert trainer.state_dict()["shuffle_version"] == 1


def test_validation_changes_neither_weights_nor_batch_norm_statistics():
    task = create_bar_task()
    other_task = replace(task, val=ArrayDataset(255 - task.val.inputs, task.val.labels[::-1]))
    config = TrainingConfig(**SMALL_CONFIG)
    trainers = [Trainer(task, config, 0), Trainer(other_task, config, 0)]
    for trainer in trainers * 2:
        trainer.train_round(create_random_ranking(task.train.labels).select_by_threshold(1))
    states = [trainer.model.state_dict() for trainer in trainers]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_short_rounds_validate_at_intervals_and_in_the_last_round():
    job = create_job(epochs=2, rounds=10)
    trainer = job.create_trainer(create_inputs(job))
    losses = [metrics.val_loss for metrics in job.iter_rounds(trainer)]
    assert (np.flatnonzero(np.diff(losses)) + 1).tolist() == [4, 8, 9]
    assert losses[-1] == pytest.approx(trainer.evaluate_val_split()[0], rel=1e-3)


@pytest.mark.slow
def test_training_runs_without_ray():
    program = (
        "import sys; sys.modules['ray'] = None;"
        "from tests.training.jobs import create_job, run_job; print(run_job(create_job()).finished)"
    )
    assert run_python("-c", program).stdout.strip() == "True"
