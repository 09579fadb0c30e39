"""Data-parallel training: each rank computes its slice of every batch."""

from dataclasses import dataclass

from torch import Tensor, distributed, nn


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank. A `world_size` above 1 requires torch's default process group."""

    rank: int = 0
    world_size: int = 1

    def get_rank_slice(self, start: int, stop: int) -> slice:
        """Return this rank's strided slice of the range from `start` to `stop`."""
        return slice(start + self.rank, stop, self.world_size)

    def wrap_ddp(self, model: nn.Module, *, find_unused_parameters: bool) -> nn.Module:
        """Wrap `model` in `DistributedDataParallel`, unless there is only one rank."""
        if self.world_size == 1:
            return model
        return nn.parallel.DistributedDataParallel(
            model, find_unused_parameters=find_unused_parameters
        )

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over the ranks in place, and return it."""
        if self.world_size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def broadcast_buffers(self, model: nn.Module) -> None:
        """Copy rank 0's batch-norm statistics, so that all ranks validate the same model."""
        if self.world_size > 1:
            for buffer in model.buffers():
                distributed.broadcast(buffer, 0)


SINGLE_PROCESS = DistributedContext()
