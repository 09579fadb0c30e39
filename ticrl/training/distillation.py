"""What the student learns from the teacher: soft targets, and embeddings through a projection."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ticrl.models.head import compute_logits_and_features
from ticrl.scoring.teacher import Teacher
from ticrl.storage.shards import ShardedArray
from ticrl.training.config import TrainingConfig

_EMBEDDING_DIM = 256


@dataclass(frozen=True)
class TeacherTargets:
    """The teacher's targets, with one row per training sample."""

    probabilities: NDArray[np.float32]
    embeddings: NDArray[np.float16]
    """[samples, dim]. The dimension is 0 without feature distillation."""

    @classmethod
    def from_teacher(
        cls,
        teacher: Teacher,
        labels: NDArray[np.int64],
        embeddings: Mapping[str, ShardedArray],
        config: TrainingConfig,
    ) -> "TeacherTargets":
        """Return the targets of the teacher's training pages, followed by any unlabeled pages.

        `embeddings` has the rows of both, and `labels` those of the first.
        """
        probabilities = teacher.compute_soft_targets(labels, config.teacher_weight)
        rows = teacher.concatenate_embeddings(embeddings)
        if len(unlabeled_rows := np.arange(len(labels), len(rows))):
            unlabeled = {
                name: array.select_rows(unlabeled_rows) for name, array in embeddings.items()
            }
            probabilities = np.vstack([probabilities, teacher.predict_proba(unlabeled)])
        if not config.distillation_weight or config.uses_embeddings:
            return cls(probabilities, np.empty((len(rows), 0), np.float16))
        return cls(probabilities, teacher.probe.compute_principal_components(rows, _EMBEDDING_DIM))


class DistillationModel(nn.Module):
    """Returns the logits of `model`, and a projection of the input of its classifier head.

    `sample_inputs` is a batch for `model`, which determines the projection's input dimension.
    """

    def __init__(self, model: nn.Module, sample_inputs: list[Tensor], embedding_dim: int) -> None:
        super().__init__()
        self.model = model
        with torch.no_grad():
            _, features = compute_logits_and_features(model.eval(), *sample_inputs)
        self.projection = nn.Linear(features.shape[1], embedding_dim).to(features.device)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        logits, features = compute_logits_and_features(self.model, *inputs)
        return logits, self.projection(features)
