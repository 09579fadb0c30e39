import pytest
import ray
from pydantic import ValidationError
from ray._private.state import state
from ray.core.generated.autoscaler_pb2 import ClusterConfig, NodeGroupConfig

from ticrl.errors import InputError
from ticrl.runtime.nodes import list_autoscaler_nodes, plan_pool
from ticrl.runtime.resources import (
    NodeSpec,
    ResourceRequest,
    WorkerPoolSpec,
    compute_pool_spec,
)

HEAD = NodeSpec(0, 0)
MIXED = [NodeSpec(4, 0), NodeSpec(32, 2), NodeSpec(6, 2)]
AUTOSCALER = [HEAD, NodeSpec(16, 0, count=2), NodeSpec(8, 2, count=3)]


@pytest.mark.parametrize(
    ("resources", "running_nodes", "autoscaler_nodes", "expected"),
    [
        ({}, [NodeSpec(1, 0)], [], WorkerPoolSpec(1, 1, 0)),
        ({}, [NodeSpec(2, 0), NodeSpec(3, 0)], [], WorkerPoolSpec(5, 1, 0)),
        ({}, [NodeSpec(500, 0)], [], WorkerPoolSpec(100, 1, 0)),
        ({"cpus": 2}, [NodeSpec(3, 0), NodeSpec(3, 0)], [], WorkerPoolSpec(2, 2, 0)),
        ({"cpus": 0.1}, [NodeSpec(1, 0)], [], WorkerPoolSpec(10, 0.1, 0)),
        ({"workers": 900}, [NodeSpec(100, 0)], [], WorkerPoolSpec(100, 1, 0)),
        ({}, MIXED, [], WorkerPoolSpec(4, 3, 1)),
        ({}, [NodeSpec(64, 1)], [], WorkerPoolSpec(1, 4, 1)),
        ({}, [NodeSpec(1, 3)], [], WorkerPoolSpec(3, 0.33, 1)),
        ({"gpus": 0}, MIXED, [], WorkerPoolSpec(42, 1, 0)),
        ({"gpus": 0.6}, MIXED, [], WorkerPoolSpec(4, 3, 0.6)),
        ({"gpus": 0.5}, MIXED, [], WorkerPoolSpec(8, 1, 0.5)),
        ({"gpus": 2}, MIXED, [], WorkerPoolSpec(2, 6, 2)),
        ({}, [HEAD], AUTOSCALER, WorkerPoolSpec(2, 4, 1)),
        ({}, [HEAD, NodeSpec(16, 0)], AUTOSCALER, WorkerPoolSpec(16, 1, 0)),
        ({"gpus": 1}, [HEAD, NodeSpec(16, 0)], AUTOSCALER, WorkerPoolSpec(2, 4, 1)),
        ({"workers": 6}, [HEAD], AUTOSCALER, WorkerPoolSpec(6, 4, 1)),
    ],
)
def test_pool_spec_fits_nodes(resources, running_nodes, autoscaler_nodes, expected):
    assert (
        compute_pool_spec(ResourceRequest(**resources), 100, running_nodes, autoscaler_nodes)
        == expected
    )


@pytest.mark.parametrize(
    ("resources", "running_nodes", "autoscaler_nodes", "message"),
    [
        ({"cpus": 4}, [NodeSpec(3, 0), NodeSpec(3, 0)], [], "No node can hold .* 3 CPUs"),
        ({"gpus": 1}, [NodeSpec(8, 0)], [], "No node can hold"),
        ({"gpus": 4}, [HEAD], AUTOSCALER, "No node can hold"),
        ({}, [HEAD], [], "No node can hold"),
        ({"workers": 3}, [NodeSpec(2, 0)], [], "can hold 2 workers"),
        ({"workers": 7}, [HEAD], AUTOSCALER, "can hold 6 workers"),
    ],
)
def test_unsatisfiable_request_is_rejected(resources, running_nodes, autoscaler_nodes, message):
    with pytest.raises(InputError, match=message):
        compute_pool_spec(ResourceRequest(**resources), 100, running_nodes, autoscaler_nodes)


@pytest.mark.parametrize("resources", [{"cpus": 0}, {"gpus": 1.5}, {"workers": 0}, {"cpu": 1}])
def test_invalid_request_is_rejected(resources):
    with pytest.raises(ValidationError):
        ResourceRequest(**resources)


@pytest.mark.usefixtures("ray_cluster")
def test_default_pool_has_one_worker_per_cpu():
    pool = plan_pool(ResourceRequest(gpus=0), task_count=10**6)
    assert (pool.workers, pool.cpus) == (ray.cluster_resources()["CPU"], 1)


@pytest.mark.usefixtures("ray_cluster")
def test_autoscaler_limits_are_read(monkeypatch):
    assert list_autoscaler_nodes() == []
    groups = [
        NodeGroupConfig(resources={"CPU": 8, "GPU": 64}, max_count=-1),
        NodeGroupConfig(resources={"CPU": 9, "GPU": 128}, max_count=0),
    ]
    monkeypatch.setattr(
        state, "get_cluster_config", lambda: ClusterConfig(node_group_configs=groups)
    )
    assert plan_pool(ResourceRequest(gpus=64, workers=50), task_count=99).workers == 50
    with pytest.raises(InputError):
        plan_pool(ResourceRequest(gpus=128), task_count=1)
