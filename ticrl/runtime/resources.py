"""Size a worker pool from the user's request and the cluster's nodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import Field, field_validator

from ticrl.config_base import BaseConfig
from ticrl.errors import InputError

UNLIMITED_COUNT = 10**6
# Enough to keep a GPU busy. A large node's other CPUs stay free for decoding.
_MAX_CPUS_PER_GPU = 4
# Ray's fixed-point resolution. With it, ten workers of 0.1 CPUs fit on one CPU.
_RESOURCE_UNITS = 10_000


class ResourceRequest(BaseConfig):
    """The resources that the user requested. `plan_pool` chooses those that are None."""

    cpus: float | None = Field(default=None, ge=0.01)
    """CPUs per worker."""
    gpus: float | None = Field(default=None, ge=0)
    """GPUs per worker: 0 disables GPUs, and 0.5 runs two workers per GPU."""
    workers: int | None = Field(default=None, ge=1)

    @field_validator("cpus", "gpus")
    @classmethod
    def _validate_quantity(cls, quantity: float | None) -> float | None:
        if quantity is not None and quantity > 1 and quantity != int(quantity):
            raise ValueError("Ray requires a quantity above 1 to be an integer")
        return quantity


@dataclass(frozen=True)
class WorkerPoolSpec:
    """The number of workers, and the CPUs and GPUs of each."""

    workers: int
    cpus: float
    gpus: float


@dataclass(frozen=True)
class NodeSpec:
    """`count` nodes with `cpus` and `gpus` each."""

    cpus: float
    gpus: float
    count: int = 1

    def __str__(self) -> str:
        return f"{self.cpus:g} CPUs and {self.gpus:g} GPUs"

    def count_worker_slots(self, cpus: float, gpus: float) -> int:
        """Return how many workers with `cpus` and `gpus` fit on one of these nodes."""
        limits = [_floor_divide(self.cpus, cpus)] if cpus else []
        if 0 < gpus < 1:
            # A fractional request cannot span two GPUs.
            limits.append(
                int(self.gpus) * _floor_divide(1, gpus) + _floor_divide(self.gpus % 1, gpus)
            )
        elif gpus:
            limits.append(_floor_divide(self.gpus, gpus))
        return min(limits)


def compute_pool_spec(
    request: ResourceRequest,
    task_count: int,
    running_nodes: Sequence[NodeSpec],
    autoscaler_nodes: Sequence[NodeSpec],
) -> WorkerPoolSpec:
    """Default to one worker per GPU, or without GPUs to one per CPU.

    To limit cost, the pool exceeds `running_nodes` only if `request.workers` requires it, or by
    one node if no running node fits a worker.
    """
    all_nodes = [*running_nodes, *autoscaler_nodes]
    gpus = request.gpus
    if gpus is None:
        nodes = running_nodes if any(node.cpus for node in running_nodes) else autoscaler_nodes
        gpus = 1.0 if any(node.cpus and node.gpus >= 1 for node in nodes) else 0.0
    cpus = request.cpus or _compute_default_cpus(gpus, all_nodes)

    def count_slots(nodes: Sequence[NodeSpec]) -> int:
        return sum(node.count * node.count_worker_slots(cpus, gpus) for node in nodes)

    max_workers = max(count_slots(running_nodes), count_slots(autoscaler_nodes))
    worker_size = NodeSpec(cpus, gpus)
    if not max_workers:
        node_sizes = "; ".join(sorted(set(map(str, all_nodes))))
        raise InputError(f"No node can hold a worker of {worker_size}. Nodes have {node_sizes}.")
    requested_workers = (
        request.workers
        or count_slots(running_nodes)
        or max(node.count_worker_slots(cpus, gpus) for node in autoscaler_nodes)
    )
    workers = max(1, min(requested_workers, task_count))
    if workers > max_workers:
        raise InputError(
            f"The cluster can hold {max_workers} workers of {worker_size}, "
            f"but --workers is {request.workers}."
        )
    return WorkerPoolSpec(workers, cpus, gpus)


def _compute_default_cpus(gpus: float, nodes: Sequence[NodeSpec]) -> float:
    """Return the most CPUs per worker that leave no GPU without a worker."""
    cpus_per_slot = [
        node.cpus / node.count_worker_slots(0, gpus)
        for node in nodes
        if gpus and node.cpus and node.gpus >= gpus
    ]
    cpus = min(min(cpus_per_slot, default=1.0), _MAX_CPUS_PER_GPU * math.ceil(gpus or 1))
    return float(int(cpus)) if cpus >= 1 else math.floor(cpus * 100) / 100


def _floor_divide(capacity: float, demand: float) -> int:
    return round(capacity * _RESOURCE_UNITS) // max(1, round(demand * _RESOURCE_UNITS))
