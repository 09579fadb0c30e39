"""Loss functions."""

from torch import Tensor, nn


def compute_sample_losses(logits: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Return each sample's cross-entropy in float32. `targets` are labels or probabilities."""
    return nn.functional.cross_entropy(
        logits.float(), targets, reduction="none", label_smoothing=label_smoothing
    )


def compute_distillation_losses(projected: Tensor, teacher_embeddings: Tensor) -> Tensor:
    """Return each sample's cosine distance between the student's and the teacher's embedding."""
    return 1 - nn.functional.cosine_similarity(projected.float(), teacher_embeddings.float())
