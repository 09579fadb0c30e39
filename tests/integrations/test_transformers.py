import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import ViTForImageClassification

from tests.integrations.toy import (
    BATCH_SIZE,
    PAGE_COUNT,
    ROUND_COUNT,
    IndexDataset,
    RecordingScheduler,
    create_sampler,
)
from tests.integrations.toy_transformers import create_arguments, create_model, train_model
from ticrl import InputError
from ticrl.integrations.transformers import CurriculumTrainer

STEPS_PER_EPOCH = PAGE_COUNT // BATCH_SIZE
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("reference")
    trainer, recorder = train_model(
        create_sampler(), output_directory, save_strategy="steps", save_steps=4
    )
    return output_directory, recorder, trainer.model


def get_logged_values(trainer, name):
    return [row[name] for row in trainer.state.log_history if name in row]


@pytest.mark.parametrize("strategy", ["no", "epoch"])
def test_each_epoch_is_complete_and_evaluated_once(tmp_path, strategy):
    scheduler = RecordingScheduler()
    trainer, recorder = train_model(
        create_sampler(scheduler), tmp_path, eval_strategy=strategy, logging_strategy="epoch"
    )
    assert len(recorder.batches) == trainer.state.max_steps == ROUND_COUNT * STEPS_PER_EPOCH
    assert trainer.lr_scheduler.get_last_lr()[0] == 0
    for metric_name, log_key in (("train_loss", "loss"), ("val_loss", "eval_loss")):
        reported = [metrics[metric_name] for metrics in scheduler.metrics_history]
        assert reported == pytest.approx(get_logged_values(trainer, log_key), abs=1e-3)
    assert len(set(recorder.thresholds)) == ROUND_COUNT
    assert set(recorder.thresholds) <= set(get_logged_values(trainer, "curriculum_threshold"))


def test_round_is_one_epoch_with_accumulation_smoothing_and_step_evaluation(tmp_path):
    sampler = create_sampler()
    kwargs = {"gradient_accumulation_steps": 4, "label_smoothing_factor": 0.1}
    _, recorder = train_model(sampler, tmp_path, eval_strategy="steps", eval_steps=1, **kwargs)
    assert (sampler.round, len(recorder.batches)) == (ROUND_COUNT, ROUND_COUNT * STEPS_PER_EPOCH)


def test_persistent_workers_load_the_current_rounds_indices(tmp_path, reference):
    worker_kwargs = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    assert (
        train_model(create_sampler(), tmp_path, **worker_kwargs)[1].batches == reference[1].batches
    )


@pytest.mark.parametrize("step", [STEPS_PER_EPOCH + 2, 2 * STEPS_PER_EPOCH])
def test_resumed_run_matches_the_reference(tmp_path, reference, step):
    output_directory, expected, expected_model = reference
    trainer, recorder = train_model(
        create_sampler(), tmp_path, checkpoint_path=output_directory / f"checkpoint-{step}"
    )
    assert recorder.batches == expected.batches[step:]
    assert recorder.thresholds == pytest.approx(expected.thresholds[step:])
    torch.testing.assert_close(trainer.model.state_dict(), expected_model.state_dict())


def test_best_model_is_loaded_completely(tmp_path):
    strategies = {"save_strategy": "epoch", "eval_strategy": "epoch"}
    # The first epoch has the lowest value of the metric, so the best model is not the last.
    metric = {"metric_for_best_model": "step_count", "greater_is_better": False}
    sampler = create_sampler()
    trainer = CurriculumTrainer(
        create_model(),
        create_arguments(tmp_path, load_best_model_at_end=True, **strategies, **metric),
        train_dataset=sampler.dataset,
        eval_dataset=IndexDataset(),
        compute_metrics=lambda _: {"step_count": trainer.state.global_step},
        sampler=sampler,
    )
    trainer.train()
    expected = ViTForImageClassification.from_pretrained(tmp_path / f"checkpoint-{STEPS_PER_EPOCH}")
    torch.testing.assert_close(trainer.model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_checkpoint_with_missing_weights_is_rejected(tmp_path, reference):
    checkpoint = shutil.copytree(reference[0] / "checkpoint-4", tmp_path / "checkpoint-4")
    weights = load_file(reference[0] / "checkpoint-4" / "model.safetensors")
    del weights["classifier.bias"]
    save_file(weights, checkpoint / "model.safetensors")
    with pytest.raises(InputError, match=r"no matching weights for 1 of .* classifier\.bias"):
        train_model(create_sampler(), tmp_path, checkpoint_path=checkpoint)


def test_checkpoint_without_curriculum_state_is_rejected(tmp_path, reference):
    checkpoint = shutil.copytree(reference[0] / "checkpoint-4", tmp_path / "checkpoint-4")
    state = json.loads((checkpoint / "trainer_state.json").read_text())
    del state["stateful_callbacks"]["CurriculumSampler"]
    (checkpoint / "trainer_state.json").write_text(json.dumps(state))
    with pytest.raises(InputError, match="has no curriculum"):
        train_model(create_sampler(), tmp_path, checkpoint_path=checkpoint)


@pytest.mark.parametrize(
    "dataset_overrides, kwargs, message",
    [
        ({"train_dataset": IndexDataset()}, {}, "is not sampler.dataset"),
        ({"eval_dataset": None}, {}, "requires an eval_dataset"),
        (
            {"eval_dataset": [{"pixel_values": IndexDataset()[0]["pixel_values"]}]},
            {},
            "has no labels",
        ),
        ({}, {"train_sampling_strategy": "sequential"}, "Remove train_sampling_strategy"),
        ({}, {"accelerator_config": {"dispatch_batches": True}}, "dispatch_batches"),
    ],
)
def test_misconfiguration_is_reported(tmp_path, dataset_overrides, kwargs, message):
    sampler = create_sampler()
    datasets = {
        "train_dataset": sampler.dataset,
        "eval_dataset": IndexDataset(),
    } | dataset_overrides
    with pytest.raises(InputError, match=message):
        CurriculumTrainer(
            create_model(), create_arguments(tmp_path, **kwargs), sampler=sampler, **datasets
        ).train()
