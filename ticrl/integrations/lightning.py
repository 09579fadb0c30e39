"""`CurriculumCallback`: the curriculum in a Lightning `Trainer`."""

from typing import Any

from torch import Tensor

from ticrl.curriculum.sampler import CurriculumSampler
from ticrl.errors import InputError, require_extra
from ticrl.integrations.base import RunningMean, step_sampler, validate_dataset

with require_extra("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer


class CurriculumCallback(Callback):
    """Steps the training loader's `sampler` after each validated epoch, and checkpoints its state.

    The keyword arguments are the names under which the module logs these metrics. To get the
    teacher's soft targets in each batch, create the loader from `sampler.soft_target_dataset`.
    """

    # Lightning stores a callback's state under its class name, so the name is persisted.

    def __init__(
        self,
        sampler: CurriculumSampler,
        *,
        train_loss: str = "train_loss",
        val_loss: str = "val_loss",
        train_accuracy: str = "train_accuracy",
        val_accuracy: str = "val_accuracy",
    ) -> None:
        self.sampler = sampler
        self._train_keys = {"train_loss": train_loss, "train_accuracy": train_accuracy}
        self._val_keys = {"val_loss": val_loss, "val_accuracy": val_accuracy}
        self._resumed_mid_round = False
        self._loaded_sampler_state: dict[str, Any] | None = None
        """The sampler state of the loaded checkpoint, until the first batch after it."""
        self._reset_epoch_metrics()

    def _reset_epoch_metrics(self) -> None:
        self._batch_means = RunningMean()
        self._last_batch_metrics: dict[str, Tensor] = {}
        self._val_metrics: dict[str, float] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # By default Lightning wraps the sampler in one that shards it between the ranks.
        self.sampler.shard = not trainer._accelerator_connector.use_distributed_sampler

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            raise InputError(
                "CurriculumCallback requires a validation DataLoader and a validation_step."
            )
        if trainer.ckpt_path and self._loaded_sampler_state is None:
            raise InputError(
                f"Checkpoint {trainer.ckpt_path} has no curriculum state: it was saved without "
                "CurriculumCallback."
            )
        validate_dataset(self.sampler, getattr(trainer.train_dataloader, "dataset", None))

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if not self.sampler.round_in_progress:
            raise InputError("Pass the callback's sampler to the training DataLoader as sampler=.")
        self._loaded_sampler_state = None
        self._last_batch_metrics = _get_logged_metrics(trainer, self._train_keys)
        for name, value in self._last_batch_metrics.items():
            self._batch_means.add_value(name, value)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            metrics = _get_logged_metrics(trainer, self._val_keys)
            self._val_metrics = {name: float(value) for name, value in metrics.items()}

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._loaded_sampler_state is not None:
            # The resumed epoch had no batch left, but DataLoader workers prefetched indices.
            self.sampler.load_state_dict(self._loaded_sampler_state)
        if self._val_metrics is not None:
            metrics = self._compute_train_metrics(trainer) | self._val_metrics
            keys = self._train_keys | self._val_keys
            missing_keys = [key for name, key in keys.items() if name not in metrics]
            if not missing_keys:
                step_sampler(self.sampler, metrics)
            elif not self._resumed_mid_round:  # Lightning does not checkpoint its epoch sums.
                raise InputError(
                    f"The module must log {' and '.join(missing_keys)}. Log them, or pass their "
                    "names to CurriculumCallback. "
                    f"Logged metrics: {', '.join(trainer.callback_metrics) or 'none'}."
                )
        pl_module.log("curriculum_threshold", self.sampler.threshold, sync_dist=True)
        self._resumed_mid_round, self._loaded_sampler_state = False, None
        self._reset_epoch_metrics()

    def state_dict(self) -> dict[str, Any]:
        return {
            "sampler": self.sampler.state_dict(),
            "batches": self._batch_means.state_dict(),
            "validation": self._val_metrics,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.sampler.load_state_dict(state_dict["sampler"])
        self._batch_means = RunningMean(state_dict["batches"])
        self._val_metrics = state_dict["validation"]
        self._resumed_mid_round = self.sampler.round_in_progress
        self._loaded_sampler_state = state_dict["sampler"]

    def _compute_train_metrics(self, trainer: Trainer) -> dict[str, float]:
        """Return Lightning's epoch means where it has them, and else the means of the batches.

        A metric that is logged only with `on_step` still has the value of the last batch.
        """
        last_batch = self._last_batch_metrics
        epoch_means = {
            name: float(value)
            for name, value in _get_logged_metrics(trainer, self._train_keys).items()
            if name not in last_batch or float(value) != float(last_batch[name])
        }
        return self._batch_means.compute_means() | epoch_means


def _get_logged_metrics(trainer: Trainer, keys: dict[str, str]) -> dict[str, Tensor]:
    metrics = trainer.callback_metrics
    return {name: metrics[key].clone() for name, key in keys.items() if key in metrics}
