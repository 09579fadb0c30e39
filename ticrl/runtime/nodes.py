"""Read the connected cluster's nodes, and plan a worker pool on them."""

import os
from typing import Any

import ray

from ticrl.runtime.environment import JOB_CONFIG_VARIABLE
from ticrl.runtime.gpu_check import are_all_gpus_unusable
from ticrl.runtime.ray_compat import list_node_groups, read_job_info
from ticrl.runtime.resources import (
    UNLIMITED_COUNT,
    NodeSpec,
    ResourceRequest,
    WorkerPoolSpec,
    compute_pool_spec,
)
from ticrl.runtime.session import require_ray


def plan_pool(request: ResourceRequest, *, task_count: int) -> WorkerPoolSpec:
    """Size a pool for the connected cluster, with at most `task_count` workers."""
    running_nodes = list_running_nodes()
    if request.gpus is None and are_all_gpus_unusable():
        request = request.model_copy(update={"gpus": 0.0})
    return compute_pool_spec(request, task_count, running_nodes, list_autoscaler_nodes())


def list_running_nodes() -> list[NodeSpec]:
    """Return the live nodes, minus the resources that this process holds as a job entrypoint."""
    require_ray()
    job_config = os.environ.get(JOB_CONFIG_VARIABLE)
    job_info = {} if job_config is None else read_job_info(job_config)

    def get_capacity(node: dict[str, Any], resource: str) -> float:
        is_driver_node = node["NodeID"] == job_info.get("driver_node_id")
        reserved = job_info.get(f"entrypoint_num_{resource.lower()}s") if is_driver_node else None
        return float(node["Resources"].get(resource, 0) - (reserved or 0))

    return [
        NodeSpec(get_capacity(node, "CPU"), get_capacity(node, "GPU"))
        for node in ray.nodes()
        if node["Alive"]
    ]


def list_autoscaler_nodes() -> list[NodeSpec]:
    """Return the cluster at its maximum size. Empty unless it runs autoscaler v2."""
    require_ray()
    return [
        NodeSpec(
            group.resources.get("CPU", 0),
            group.resources.get("GPU", 0),
            UNLIMITED_COUNT if group.max_count < 0 else group.max_count,
        )
        for group in list_node_groups()
        if group.max_count
    ]
