import torch
from transformers import TrainingArguments, ViTConfig, ViTForImageClassification

from tests.integrations.toy import BATCH_SIZE, NUM_CLASSES, ROUND_COUNT, BatchRecorder, IndexDataset
from ticrl.integrations.transformers import CurriculumTrainer


def create_model():
    torch.manual_seed(0)
    image = {"image_size": 4, "patch_size": 4, "num_channels": 1}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    return ViTForImageClassification(
        ViTConfig(num_hidden_layers=1, num_labels=NUM_CLASSES, **image, **sizes)
    )


def create_arguments(output_directory, **overrides):
    defaults = {
        "num_train_epochs": ROUND_COUNT,
        "per_device_train_batch_size": BATCH_SIZE,
        "per_device_eval_batch_size": 24,
        "learning_rate": 0.01,
        "save_strategy": "no",
    }
    return TrainingArguments(
        str(output_directory),
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        **defaults | overrides,
    )


def train_model(sampler, output_directory, checkpoint_path=None, model=None, **overrides):
    model = create_model() if model is None else model
    recorder = BatchRecorder(sampler)

    def record_batch(module, args, kwargs):
        if module.training:
            recorder.record_batch(kwargs["pixel_values"])

    model.register_forward_pre_hook(record_batch, with_kwargs=True)
    trainer = CurriculumTrainer(
        model,
        create_arguments(output_directory, **overrides),
        train_dataset=sampler.dataset,
        eval_dataset=IndexDataset(),
        sampler=sampler,
    )
    trainer.train(resume_from_checkpoint=checkpoint_path and str(checkpoint_path))
    return trainer, recorder
