"""The ranks of a data-parallel training run, as `CurriculumSampler` needs them."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ticrl.errors import InputError


@dataclass(frozen=True)
class Ranks:
    """A process group of any framework."""

    rank: int
    count: int
    """The world size."""
    gather: Callable[[Any], list[Any]]
    """An all-gather: every rank passes a value, and gets the values of all ranks in rank order."""

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.count:
            raise InputError(f"rank must be between 0 and {self.count - 1}, got {self.rank}.")


def get_process_group_ranks() -> Ranks:
    """Return torch's default process group, or a single rank if it is not initialized.

    This function never imports torch.
    """
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return Ranks(0, 1, lambda value: [value])

    def gather_values(value: Any) -> list[Any]:
        values = [None] * distributed.get_world_size()
        distributed.all_gather_object(values, value)
        return values

    return Ranks(distributed.get_rank(), distributed.get_world_size(), gather_values)
