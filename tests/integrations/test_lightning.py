import numpy as np
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from tests.integrations.toy import (
    BATCH_SIZE,
    PAGE_COUNT,
    ROUND_COUNT,
    IndexDataset,
    RecordingScheduler,
    create_sampler,
)
from tests.integrations.toy_lightning import ToyModule, create_trainer, fit_module
from ticrl import InputError
from ticrl.integrations.lightning import CurriculumCallback

STEPS_PER_EPOCH = PAGE_COUNT // BATCH_SIZE
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(scope="module")
def reference():
    return fit_module(create_sampler()).recorder


@pytest.mark.parametrize("on_step, on_epoch", [(True, False), (False, True), (True, True)])
def test_each_epoch_is_complete_validated_and_reported_as_its_mean(on_step, on_epoch):
    scheduler = RecordingScheduler()
    module = fit_module(
        create_sampler(scheduler), log_kwargs={"on_step": on_step, "on_epoch": on_epoch}
    )
    assert (
        module.trainer.global_step
        == module.trainer.estimated_stepping_batches
        == ROUND_COUNT * STEPS_PER_EPOCH
    )
    assert module.trainer.optimizers[0].param_groups[0]["lr"] < 1e-2
    reported = [metrics["train_loss"] for metrics in scheduler.metrics_history]
    assert reported == pytest.approx(
        np.reshape(module.losses, (ROUND_COUNT, STEPS_PER_EPOCH)).mean(axis=1)
    )
    assert len({metrics["val_loss"] for metrics in scheduler.metrics_history}) == ROUND_COUNT
    assert len(set(module.recorder.thresholds)) == ROUND_COUNT


@pytest.mark.parametrize(
    "trainer_kwargs, round_count",
    [({"val_check_interval": 0.5}, 4), ({"check_val_every_n_epoch": 2}, 2)],
)
def test_each_validated_epoch_is_one_round(trainer_kwargs, round_count):
    sampler = create_sampler()
    batches = fit_module(sampler, **trainer_kwargs).recorder.batches
    assert sampler.round == round_count
    assert batches[:STEPS_PER_EPOCH] != batches[STEPS_PER_EPOCH : 2 * STEPS_PER_EPOCH]


def test_persistent_workers_load_the_current_rounds_indices(reference):
    assert fit_module(create_sampler(), num_workers=1).recorder.batches == reference.batches


def fit_and_resume(output_directory, step, num_workers, trainer_kwargs=None, **checkpoint_kwargs):
    checkpoint_callback = ModelCheckpoint(
        output_directory, "{step}", save_top_k=-1, **checkpoint_kwargs
    )
    fit_module(create_sampler(), checkpoint_callback, **(trainer_kwargs or {}))
    sampler = create_sampler()
    module = fit_module(
        sampler,
        checkpoint_path=output_directory / f"step={step}.ckpt",
        num_workers=num_workers,
        **(trainer_kwargs or {}),
    )
    return module.recorder


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("at_epoch_end", [True, False])
@pytest.mark.parametrize(
    "trainer_kwargs", [{}, {"max_steps": ROUND_COUNT * STEPS_PER_EPOCH, "max_epochs": -1}]
)
def test_resume_after_an_epoch_matches_the_reference(
    tmp_path, reference, num_workers, at_epoch_end, trainer_kwargs
):
    recorder = fit_and_resume(
        tmp_path,
        2 * STEPS_PER_EPOCH,
        num_workers,
        trainer_kwargs,
        save_on_train_epoch_end=at_epoch_end,
    )
    assert recorder.thresholds == pytest.approx(reference.thresholds[2 * STEPS_PER_EPOCH :])
    assert recorder.batches == reference.batches[2 * STEPS_PER_EPOCH :]


@pytest.mark.parametrize("step", [STEPS_PER_EPOCH + 2, 2 * STEPS_PER_EPOCH])
def test_resume_within_an_epoch_keeps_the_threshold_and_repeats_no_batch(tmp_path, reference, step):
    recorder = fit_and_resume(tmp_path, step, 0, every_n_train_steps=step)
    assert recorder.thresholds[0] == reference.thresholds[step - 1]
    assert len(recorder.batches) == ROUND_COUNT * STEPS_PER_EPOCH - step
    assert not any(batch in reference.batches[:step] for batch in recorder.batches)


def test_checkpoint_without_curriculum_state_is_rejected(tmp_path):
    trainer = create_trainer(max_epochs=1)
    trainer.fit(
        ToyModule(), DataLoader(IndexDataset(), PAGE_COUNT), DataLoader(IndexDataset(), PAGE_COUNT)
    )
    trainer.save_checkpoint(tmp_path / "plain.ckpt")
    with pytest.raises(InputError, match="has no curriculum"):
        fit_module(create_sampler(), checkpoint_path=tmp_path / "plain.ckpt")


@pytest.mark.parametrize(
    "invalid_part, message",
    [
        ("dataset", "is not sampler.dataset"),
        ("sampler", "as sampler="),
        ("validation", "requires a validation DataLoader"),
        ("name", r"must log val/acc.*Logged metrics: .*val_accuracy"),
    ],
)
def test_misconfiguration_is_reported(invalid_part, message):
    sampler = create_sampler()
    callback = CurriculumCallback(
        sampler, val_accuracy="val/acc" if invalid_part == "name" else "val_accuracy"
    )
    loader = DataLoader(
        IndexDataset() if invalid_part == "dataset" else sampler.dataset,
        BATCH_SIZE,
        sampler=None if invalid_part == "sampler" else sampler,
    )
    trainer = create_trainer(callback, limit_val_batches=0 if invalid_part == "validation" else 1)
    with pytest.raises(InputError, match=message):
        trainer.fit(ToyModule(), loader, DataLoader(IndexDataset(), BATCH_SIZE))
