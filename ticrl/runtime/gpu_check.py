"""Check whether torch can use the GPUs that Ray lists, which may be Apple's or lack a driver."""

from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ticrl.console import log_message
from ticrl.runtime.local_node import HIDE_UNASSIGNED_GPUS

_CHECK_TIMEOUT_SECONDS = 60
# Node ID -> whether torch can use the node's GPUs.
_check_results: dict[str, bool] = {}


def are_all_gpus_unusable() -> bool:
    """Return whether some running node lists a GPU, and torch can use none of them."""
    node_ids = [
        node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")
    ]
    for node_id in node_ids:
        if node_id not in _check_results:
            _check_results[node_id] = _check_node(node_id)
        if _check_results[node_id]:
            return False
    return bool(node_ids)


def _check_node(node_id: str) -> bool:
    # The task reserves no GPU, so that it does not wait for other jobs, but it sees all of them.
    # `max_calls` ends its process, which frees the CUDA context.
    remote: Any = ray.remote  # Its annotations omit the node affinity strategy.
    task = remote(
        num_cpus=0,
        max_calls=1,
        runtime_env={"env_vars": dict.fromkeys(HIDE_UNASSIGNED_GPUS, "0")},
        scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
    )(_can_use_gpu)
    try:
        is_usable = bool(ray.get(task.remote(), timeout=_CHECK_TIMEOUT_SECONDS))
    except RayError:
        # A node failure or a timeout is no evidence about its GPUs.
        return True
    if not is_usable:
        log_message(f"Ray lists a GPU on node {node_id[:6]}, but torch cannot use it.")
    return is_usable


def _can_use_gpu() -> bool:
    import torch

    if not torch.cuda.is_available():
        return False
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        # Other errors, such as a GPU that another job has filled, are temporary.
        return "no kernel image" not in str(error)
    return True
