"""One optimizer step: augmentation, the forward pass, the loss and the update."""

from dataclasses import dataclass

from torch import Tensor, nn

from ticrl.models.device import create_autocast
from ticrl.training.augmentation import augment_images
from ticrl.training.config import TrainingConfig
from ticrl.training.losses import compute_distillation_losses, compute_sample_losses
from ticrl.training.optim import ModelOptimizer


@dataclass(frozen=True)
class TrainingStep:
    """All varying inputs are tensors, so that a CUDA graph can capture the step."""

    model: nn.Module
    """A classifier, or a `DistillationModel` if the steps have teacher embeddings."""
    optimizer: ModelOptimizer
    config: TrainingConfig

    def __call__(
        self,
        learning_rate: Tensor,
        targets: Tensor,
        teacher_embeddings: Tensor,
        weights: Tensor,
        inputs: Tensor,
        *tokens: Tensor,
    ) -> Tensor:
        """Minimize the weighted sum of the samples' losses, and return their detached logits.

        `targets` are labels or probabilities, and `teacher_embeddings` may have no columns.
        `weights` must include the normalization by the batch size.
        """
        config, uses_images = self.config, not self.config.uses_embeddings
        if uses_images:
            inputs = augment_images(inputs, config.shift, config.augmentation)
        with create_autocast(inputs.device, enabled=uses_images):
            outputs = self.model(inputs, *tokens)
        logits: Tensor = outputs[0] if teacher_embeddings.shape[1] else outputs
        losses = compute_sample_losses(logits, targets, config.label_smoothing)
        if teacher_embeddings.shape[1]:
            distances = compute_distillation_losses(outputs[1], teacher_embeddings)
            losses = losses + config.distillation_weight * distances
        (losses * weights).sum().backward()
        self.optimizer.step(learning_rate)
        return logits.detach()
