"""Train one classifier on several workers, with Ray Train and DistributedDataParallel."""

import os
import socket
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psutil
import ray
import ray.train
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.util.queue import Empty, Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from torch import cuda, distributed
from torch.distributed import DistError, TCPStore  # type: ignore[attr-defined]

from ticrl.errors import InputError
from ticrl.models.device import configure_malloc
from ticrl.runtime.errors import WorkerError
from ticrl.runtime.resources import WorkerPoolSpec
from ticrl.runtime.session import require_ray
from ticrl.training.data import TrainingInputs
from ticrl.training.ddp import DistributedContext
from ticrl.training.job import TrainingJob
from ticrl.training.trainer import TrainerState

_POLL_INTERVAL_SECONDS = 0.2
# Keeps rank 0's store server alive for the lifetime of its process.
_store_servers: list[TCPStore] = []


def iter_rounds_on_ray(
    job: TrainingJob, inputs: TrainingInputs, state: TrainerState | None, pool: WorkerPoolSpec
) -> Iterator[TrainerState]:
    """Continue `job` from `state`, and yield the trainer's state after each round.

    States are sent through a queue, because Ray Train's checkpoints need shared storage.
    """
    require_ray()
    queue: Any = Queue(maxsize=1, actor_options={"num_cpus": 0})
    with tempfile.TemporaryDirectory(prefix="ticrl-", ignore_cleanup_errors=True) as storage_path:
        loop_config = {"arguments": ray.put((job, inputs, state)), "queue": queue}
        # A task can be canceled, whereas a driver thread that still waits for Ray Train at
        # `ray.shutdown` terminates the process. `storage_path` exists only on the driver's node.
        node_id = ray.get_runtime_context().get_node_id()
        remote: Any = ray.remote  # Its annotations omit the node affinity strategy.
        task: Any = remote(
            num_cpus=0,
            max_calls=1,
            max_retries=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
        )(_run_torch_trainer)
        completion = task.remote(loop_config, pool, storage_path)
        try:
            while not (ray.wait([completion], timeout=0)[0] and queue.empty()):
                with suppress(Empty):
                    if isinstance(message := queue.get(timeout=_POLL_INTERVAL_SECONDS), Exception):
                        raise message
                    yield message
            ray.get(completion)
        finally:
            # The task owns Ray Train's controller and workers, so they terminate with it.
            ray.cancel(completion, force=True)
            ray.kill(queue.actor)


def _run_torch_trainer(
    loop_config: dict[str, Any], pool: WorkerPoolSpec, storage_path: str
) -> None:
    TorchTrainer(
        _run_train_loop,
        train_loop_config=loop_config,
        torch_config=_NodeAddressTorchConfig(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=pool.workers,
            use_gpu=pool.gpus > 0,
            resources_per_worker={"CPU": pool.cpus} | ({"GPU": pool.gpus} if pool.gpus else {}),
        ),
        run_config=ray.train.RunConfig(storage_path=storage_path),
    ).fit()


def _run_train_loop(loop_config: dict[str, Any]) -> None:
    configure_malloc()
    train_context = ray.train.get_context()
    context = DistributedContext(train_context.get_world_rank(), train_context.get_world_size())
    job, inputs, state = ray.get(loop_config["arguments"])
    queue = loop_config["queue"]
    try:
        trainer = job.create_trainer(inputs, state, context)
        for _ in job.iter_rounds(trainer):
            if context.rank == 0:
                queue.put(trainer.state_dict())
    except InputError as error:
        queue.put(error)
    except Exception as error:
        # An exception that reaches Ray Train is retried as a worker failure, so only communication
        # errors are re-raised. Gloo reports a disconnected peer as a plain RuntimeError.
        if isinstance(error, DistError) or "/gloo/" in str(error):
            raise
        queue.put(WorkerError(f"Worker {context.rank} failed:\n{traceback.format_exc()}"))


class _NodeAddressBackend(Backend):
    """Creates a process group that listens only on the nodes' Ray addresses.

    Ray Train's default backend listens on every interface, even when Ray is bound to loopback.
    """

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        host, port = worker_group.execute_single(0, _start_store_server)
        gpus_per_worker = worker_group.get_resources_per_worker().get("GPU", 0)
        # NCCL does not support two workers on one GPU.
        backend, world_size = "nccl" if gpus_per_worker >= 1 else "gloo", len(worker_group)
        timeout = timedelta(seconds=backend_config.timeout_s)
        ray.get(
            [
                worker_group.execute_single_async(
                    rank, _init_process_group, host, port, backend, rank, world_size, timeout
                )
                for rank in range(world_size)
            ]
        )


class _NodeAddressTorchConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _NodeAddressBackend


def _start_store_server() -> tuple[str, int]:
    host = ray.util.get_node_ip_address()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    server = socket.create_server((host, 0), family=family)
    port = server.getsockname()[1]
    _store_servers.append(
        TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
        )
    )
    return host, port


def _init_process_group(
    host: str, port: int, backend: str, rank: int, world_size: int, timeout: timedelta
) -> None:
    node_address = ray.util.get_node_ip_address()
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == node_address for entry in entries):
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, interface)
    if (device := get_device()).type == "cuda":
        cuda.set_device(device)
    store = TCPStore(host, port, timeout=timeout)
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=timeout
    )
