import os
import signal
import time

import pytest
import ray.data

from tests.clusters import start_loopback_cluster
from ticrl import InputError
from ticrl.runtime.actor_map import map_on_actors
from ticrl.runtime.errors import WorkerError
from ticrl.runtime.resources import WorkerPoolSpec
from ticrl.runtime.session import ray_session

POOL = WorkerPoolSpec(workers=2, cpus=0.5, gpus=0)


def test_item_is_retried_after_actor_is_killed(ray_cluster, tmp_path):
    def square(item):
        if item == 3 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return item**2

    assert sorted(map_on_actors(square, range(6), POOL)) == [0, 1, 4, 9, 16, 25]


def test_item_that_always_kills_its_actor_raises(ray_cluster):
    with pytest.raises(WorkerError, match=r"died|is unavailable"), ray_session():
        list(map_on_actors(os._exit, [1], POOL))


def test_input_error_propagates_to_caller(ray_cluster):
    def raise_input_error(item):
        raise InputError(f"A worker cannot see page-{item}.tif.")

    with pytest.raises(InputError, match=r"^A worker cannot see page-7\.tif\.$"), ray_session():
        list(map_on_actors(raise_input_error, [7], POOL))


def test_shrunken_pool_grows_again(ray_cluster, tmp_path, monkeypatch):
    def wait_for_second_actor(_):
        (tmp_path / str(os.getpid())).touch()
        deadline = time.monotonic() + 10
        while len(list(tmp_path.iterdir())) < 2 and time.monotonic() < deadline:
            time.sleep(0.1)
        return os.getpid()

    strategy_class = ray.data.ActorPoolStrategy
    monkeypatch.setattr(
        ray.data,
        "ActorPoolStrategy",
        lambda **options: strategy_class(**options | {"initial_size": 1}),
    )
    assert len(set(map_on_actors(wait_for_second_actor, range(12), POOL))) == 2


NODE_FAILURE_DRIVER = """
import pathlib, sys, time, ray, psutil
from ticrl.runtime.actor_map import map_on_actors
from ticrl.runtime.context import RayContext

marker_directory = pathlib.Path(sys.argv[3])

def get_placement(item):
    node = ray.get_runtime_context().get_node_id()
    (marker_directory / node).touch()
    while len(list(marker_directory.iterdir())) < 2:
        time.sleep(0.1)
    time.sleep(0.2)
    return item, node, len(ray.get_gpu_ids())

with RayContext(sys.argv[1], gpus_per_worker=1) as ray_context:
    results = []
    for result in map_on_actors(get_placement, range(30), ray_context.plan_pool(30)):
        results.append(result)
        if len({node for _, node, _ in results}) == 2 and psutil.pid_exists(int(sys.argv[2])):
            for process in psutil.Process(int(sys.argv[2])).children(recursive=True):
                process.kill()
            sys.argv[2] = "4194303"
items, nodes, gpus = zip(*results)
print(sorted(items) == list(range(30)), len(set(nodes)), set(gpus))
"""


@pytest.mark.slow
def test_each_gpu_gets_an_actor_and_node_failure_loses_no_item(tmp_path):
    with start_loopback_cluster(cpus=(1, 1), gpus=(1, 1)) as cluster:
        result = cluster.run_python(
            "-c", NODE_FAILURE_DRIVER, cluster.address, cluster.nodes[1].supervisor_pid, tmp_path
        )
    assert result.stdout == "True 2 {1}\n", result.stderr
