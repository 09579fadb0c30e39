import lightning
import torch
from torch.utils.data import DataLoader

from tests.integrations.toy import (
    BATCH_SIZE,
    ROUND_COUNT,
    BatchRecorder,
    IndexDataset,
    create_network,
)
from ticrl.integrations.lightning import CurriculumCallback


class ToyModule(lightning.LightningModule):
    def __init__(self, recorder=None, **log_kwargs):
        super().__init__()
        self.network, self.recorder, self.log_kwargs, self.losses = (
            create_network(),
            recorder,
            log_kwargs,
            [],
        )

    def compute_loss(self, batch, split, **log_kwargs):
        logits, labels = self.network(batch["pixel_values"]), batch["labels"]
        loss = torch.nn.functional.cross_entropy(logits, labels)
        accuracy = (logits.argmax(1) == labels).float().mean()
        metrics = {f"{split}_loss": loss, f"{split}_accuracy": accuracy}
        self.log_dict(metrics, batch_size=len(labels), **log_kwargs)
        return loss

    def training_step(self, batch):
        if self.recorder:
            self.recorder.record_batch(batch["pixel_values"])
        loss = self.compute_loss(batch, "train", **self.log_kwargs)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.compute_loss(batch, "val")

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        # OneCycleLR raises after `total_steps`, and ends near zero only if all steps run.
        steps = self.trainer.estimated_stepping_batches
        lr_scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
        return [optimizer], [{"scheduler": lr_scheduler, "interval": "step"}]


def create_trainer(*callbacks, **kwargs):
    no_output = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    kwargs = {"enable_checkpointing": len(callbacks) > 1, "max_epochs": ROUND_COUNT} | kwargs
    return lightning.Trainer(accelerator="cpu", callbacks=list(callbacks), **no_output, **kwargs)


def fit_module(sampler, *callbacks, num_workers=0, checkpoint_path=None, log_kwargs=None, **kwargs):
    module = ToyModule(BatchRecorder(sampler), **(log_kwargs or {}))
    loader = DataLoader(
        sampler.dataset,
        BATCH_SIZE,
        sampler=sampler,
        num_workers=num_workers,
        persistent_workers=num_workers > 0,
    )
    trainer = create_trainer(CurriculumCallback(sampler), *callbacks, **kwargs)
    trainer.fit(module, loader, DataLoader(IndexDataset(), 24), ckpt_path=checkpoint_path)
    return module
