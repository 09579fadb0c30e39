"""The page-view budget: its division into rounds and batches, and the learning-rate schedule."""

import math
from dataclasses import dataclass

from ticrl.training.config import TrainingConfig

_WARMUP_FRACTION = 0.15
# With fewer samples, a round's validation metrics are too noisy for a schedule.
_MIN_VAL_SUBSET_SIZE = 128
# Validation samples per page view. A forward pass costs about a third of a page view.
_TARGET_VAL_RATIO, _MAX_VAL_RATIO = 0.2, 0.5


@dataclass(frozen=True)
class Budget:
    """The page views of a run on `train_size` samples. A view is a forward and a backward pass."""

    config: TrainingConfig
    train_size: int

    @property
    def total_views(self) -> int:
        """The number of page views in the whole run."""
        return max(2, round(self.config.epochs * self.train_size))

    @property
    def round_count(self) -> int:
        """The number of rounds. It is below `config.rounds` if a round would not fill a batch."""
        if self.config.epochs_per_round:
            # This is a lower bound: a round that selects fewer samples spends fewer views.
            return math.ceil(self.config.epochs / self.config.epochs_per_round)
        return max(1, min(self.config.rounds, self.total_views // self.config.batch_size))

    @property
    def val_subset_size(self) -> int | None:
        """The number of validation samples behind a round's metrics; None for all."""
        if self.config.epochs_per_round:
            return None
        target_size = int(_TARGET_VAL_RATIO * self.total_views / self.round_count)
        return max(_MIN_VAL_SUBSET_SIZE, target_size)

    def should_validate(self, round_index: int, val_size: int) -> bool:
        """Return whether round `round_index` validates.

        Rounds are skipped so that evaluating `val_size` samples stays below 50% of the page views.
        The first and the last round always validate.
        """
        if self.config.epochs_per_round or self.config.uses_embeddings:
            return True
        interval = math.ceil(val_size * self.round_count / (_MAX_VAL_RATIO * self.total_views))
        return round_index % interval == 0 or round_index == self.round_count - 1

    def get_round_views(self, round_index: int, spent_views: int, selected_count: int) -> int:
        """Return the page views of round `round_index`, which selects `selected_count` samples."""
        remaining_views = self.total_views - spent_views
        batch_size = self.config.batch_size
        if self.config.epochs_per_round:
            views = max(batch_size, round(self.config.epochs_per_round * selected_count))
        else:
            # Rounds consist of full batches, so that a CUDA graph gets a single input shape.
            end_batch = self.total_views // batch_size * (round_index + 1) // self.round_count
            views = end_batch * batch_size - spent_views
        return remaining_views if views < 2 or remaining_views - views < batch_size else views

    def get_batch_sizes(self, views: int) -> list[int]:
        """Split `views` into near-equal batches, since batch normalization fails on tiny ones."""
        batch_count = max(1, views // self.config.batch_size)
        return [(views + index) // batch_count for index in range(batch_count)]

    def get_learning_rate(self, spent_views: float) -> float:
        """Return the learning rate: a linear warmup, then a cosine decay to 0 at `total_views`."""
        fraction = spent_views / self.total_views
        if fraction < _WARMUP_FRACTION:
            return self.config.learning_rate * fraction / _WARMUP_FRACTION
        angle = math.pi * (fraction - _WARMUP_FRACTION) / (1 - _WARMUP_FRACTION)
        return self.config.learning_rate * (1 + math.cos(angle)) / 2
