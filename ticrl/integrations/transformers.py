"""`CurriculumTrainer`: the curriculum in a Hugging Face `Trainer`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ticrl.curriculum.sampler import CurriculumSampler
from ticrl.curriculum.soft_target_dataset import SOFT_TARGETS_KEY, SoftTargetDataset
from ticrl.errors import InputError, require_extra
from ticrl.integrations.base import RunningMean, step_sampler, validate_dataset

with require_extra("transformers"):
    import accelerate  # type: ignore[import-untyped]  # noqa: F401
    from transformers import (
        PreTrainedModel,
        Trainer,
        TrainerCallback,
        TrainerControl,
        TrainerState,
        TrainingArguments,
    )

    from ticrl.integrations.transformers_weights import load_converted_weights

# The key in `stateful_callbacks` of a checkpoint's trainer_state.json.
_STATE_KEY = "CurriculumSampler"
# The `description` by which Trainer distinguishes its training DataLoader.
_TRAINING_DESCRIPTION = "Training"


class CurriculumTrainer(Trainer):
    """A classification `Trainer` that draws from `sampler`, and steps it after each epoch.

    It evaluates after each epoch. If the sampler has soft targets, the training loss is the
    cross-entropy with them. It is a subclass because a callback can neither set the sampler nor
    access the logits.
    """

    def __init__(self, *args: Any, sampler: CurriculumSampler, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.eval_dataset is None:
            raise InputError("CurriculumTrainer requires an eval_dataset.")
        if self.accelerator.dispatch_batches:
            raise InputError("Every rank must iterate the sampler. Set dispatch_batches=False.")
        if (strategy := self.args.train_sampling_strategy) != "random":
            raise InputError(
                f"The sampler sets the sample order. Remove train_sampling_strategy={strategy!r}."
            )
        if sampler.has_soft_targets:
            if self.compute_loss_func is not None:
                raise InputError("compute_loss_func cannot be combined with soft_targets=True.")
            self.loss_is_scaled_for_ga = False  # The loss is the mean of one batch.
        sampler.shard = False  # Accelerate shards the batches between the ranks.
        self._round_callback = _RoundCallback(sampler)
        self.add_callback(self._round_callback)
        self._loading_directory = Path()
        """The checkpoint whose weights are being loaded."""

    def get_train_dataloader(self) -> DataLoader[Any]:
        sampler = self._round_callback.sampler
        if not sampler.has_soft_targets:
            return super().get_train_dataloader()
        return self._get_dataloader(
            _IndexedDataset(sampler.dataset),
            _TRAINING_DESCRIPTION,
            self._train_batch_size,
            self._get_train_sampler,
            is_training=True,
        )

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        inputs = dict(inputs)
        labels = inputs.get("labels")  # Label smoothing removes them from `inputs`.
        has_soft_targets = self._round_callback.sampler.has_soft_targets
        soft_targets = inputs.pop(SOFT_TARGETS_KEY, None) if has_soft_targets else None
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        logits = outputs.get("logits") if isinstance(outputs, Mapping) else None
        if labels is None or logits is None or logits.ndim != 2 or labels.ndim != 1:
            raise InputError(
                "CurriculumTrainer requires `labels` of shape [batch] in the inputs, and `logits` "
                "of shape [batch, num_classes] in the model's output."
            )
        if soft_targets is not None:
            if logits.shape != soft_targets.shape:
                raise InputError(
                    f"The model has {logits.shape[1]} classes, and the soft targets have "
                    f"{soft_targets.shape[1]}. Pass classes= to the sampler, with a name for each."
                )
            loss = nn.functional.cross_entropy(
                logits.float(), soft_targets, label_smoothing=self.args.label_smoothing_factor
            )
        self._round_callback.record_batch(logits.detach().float(), labels, training=model.training)
        return (loss, outputs) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        logs["curriculum_threshold"] = self._round_callback.sampler.threshold
        super().log(logs, start_time)

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        validate_dataset(self._round_callback.sampler, self.train_dataset)
        return self._round_callback.sampler

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        # Trainer restores an `ExportableState` callback only if the user enables that.
        self.state.stateful_callbacks[_STATE_KEY] = self._round_callback.state_dict()  # type: ignore[call-overload,index]
        super()._save_checkpoint(*args, **kwargs)

    def _get_collator_with_removed_columns(
        self, data_collator: Callable[..., Any], description: str | None = None
    ) -> Callable[..., Any]:
        collator = super()._get_collator_with_removed_columns(data_collator, description)
        sampler = self._round_callback.sampler
        if sampler.has_soft_targets and description == _TRAINING_DESCRIPTION:
            return _SoftTargetCollator(collator, sampler.soft_target_dataset)
        return collator

    def _load_from_checkpoint(
        self, resume_from_checkpoint: str, model: nn.Module | None = None
    ) -> None:
        self._loading_directory = Path(resume_from_checkpoint)
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        self._loading_directory = Path(str(self.state.best_model_checkpoint))
        super()._load_best_model()

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        # Trainer calls this after each plain `load_state_dict`, but not for FSDP or DeepSpeed.
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        is_renamed = load_result.missing_keys and load_result.unexpected_keys
        if is_renamed and isinstance(model, PreTrainedModel):
            load_converted_weights(model, self._loading_directory)
        else:
            super()._issue_warnings_after_load(load_result)


@dataclass(frozen=True)
class _IndexedDataset(Dataset[tuple[int, Any]]):
    """Returns (index, sample), for `_SoftTargetCollator`."""

    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[int, Any]:
        return index, self.dataset[index]


@dataclass(frozen=True)
class _SoftTargetCollator:
    """Adds the soft targets after collation, because a user's collator may drop unknown keys."""

    collator: Callable[[list[Any]], Mapping[str, Any]]
    targets: SoftTargetDataset

    def __call__(self, indexed_samples: list[tuple[int, Any]]) -> dict[str, Any]:
        indices = [index for index, _ in indexed_samples]
        batch = self.collator([sample for _, sample in indexed_samples])
        for index, label in zip(indices, batch.get("labels", ()), strict=False):
            self.targets.validate_label(index, label)
        return {**batch, SOFT_TARGETS_KEY: torch.from_numpy(self.targets.probabilities[indices])}


class _RoundCallback(TrainerCallback):
    """Accumulates an epoch's metrics, requests an evaluation at its end, and steps the sampler."""

    def __init__(self, sampler: CurriculumSampler) -> None:
        self.sampler = sampler
        self._means, self._at_epoch_end = RunningMean(), False
        self._initial_state = self.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return {"sampler": self.sampler.state_dict(), "tally": self._means.state_dict()}

    def record_batch(self, logits: Tensor, labels: Tensor, *, training: bool) -> None:
        """Record plain cross-entropy, on which the policy was trained, for any training loss."""
        if training or self._at_epoch_end:
            split = "train" if training else "val"
            loss = nn.functional.cross_entropy(logits, labels)
            accuracy = (logits.argmax(1) == labels).float().mean()
            self._means.add_value(f"{split}_loss", loss, len(labels))
            self._means.add_value(f"{split}_accuracy", accuracy, len(labels))

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        callback_states: Any = state.stateful_callbacks
        saved_state = callback_states.get(_STATE_KEY) if state.global_step else self._initial_state
        if saved_state is None:
            raise InputError(
                "The checkpoint has no curriculum state: it was not saved by CurriculumTrainer."
            )
        self.sampler.load_state_dict(saved_state["sampler"])
        self._means, self._at_epoch_end = RunningMean(saved_state["tally"]), False
        if not args.ignore_data_skip:
            self.sampler.rewind()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        # `on_epoch_end` would be too late: the checkpoint of this step is written before it.
        self._at_epoch_end = float(state.epoch or 0).is_integer()
        control.should_evaluate |= self._at_epoch_end

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._at_epoch_end:
            metrics = self._means.compute_means()
            if "val_loss" not in metrics:
                raise InputError("eval_dataset has no labels.")
            step_sampler(self.sampler, metrics)
            self._means, self._at_epoch_end = RunningMean(), False

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if not self.sampler.round_in_progress:  # The epoch's last step has just been evaluated.
            control.should_evaluate = False
