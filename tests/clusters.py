"""Multi-node Ray clusters on loopback, started with TiCRL's `start_local_node`."""

import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import psutil

from ticrl.cli import main
from ticrl.runtime.local_node import LocalNode, build_node_environment, start_local_node

_OBJECT_STORE_BYTES = 300 * 2**20
# With Ray's defaults, detecting a dead node takes 30 s.
_FAST_HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 1000,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
}


@dataclass
class Cluster:
    token: str
    nodes: list[LocalNode]
    """The head is first. Node `i` has the custom resource `node{i}`, for pinning tasks to it."""

    @property
    def address(self) -> str:
        return self.nodes[0].address

    @property
    def jobs_url(self) -> str | None:
        return self.nodes[0].jobs_url

    def build_environment(self, **extra: str) -> dict[str, str]:
        """Return the environment of a subprocess that joins this cluster."""
        return os.environ | build_node_environment(self.token) | extra

    def run_python(self, *arguments: object, cwd=None, **environment: str):
        return run_python(*arguments, cwd=cwd, env=self.build_environment(**environment))

    def run_cli(self, *arguments: object, cwd=None, **environment: str):
        """Run the CLI in a subprocess with this cluster's token. The caller passes `--address`."""
        return self.run_python("-m", "ticrl", *arguments, cwd=cwd, **environment)

    def list_processes(self, node_index: int) -> list[psutil.Process]:
        return psutil.Process(self.nodes[node_index].supervisor_pid).children(recursive=True)

    def kill_node(self, node_index: int = 1) -> None:
        """Simulate a machine failure: SIGKILL the node's raylet, agents and workers."""
        for process in self.list_processes(node_index):
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def start_loopback_cluster(
    cpus: tuple[int, ...] = (1, 1), gpus: tuple[int, ...] | None = None, *, jobs_api: bool = False
) -> Iterator[Cluster]:
    """Start one node per entry of `cpus`. The `gpus` are logical: they only affect placement."""
    cluster = Cluster(secrets.token_hex(16), [])
    with ExitStack() as stack:
        for index, cpu_count in enumerate(cpus):
            ray_params = (
                {"gcs_address": cluster.address}
                if index
                else {"include_dashboard": jobs_api, "_system_config": _FAST_HEALTH_CHECKS}
            )
            if index and jobs_api:
                # Nodes on one machine look for a job's log in the head's directory.
                ray_params |= {"temp_dir": None, "runtime_env_dir_name": f"packages{index}"}
            node = start_local_node(
                cluster.token,
                num_cpus=cpu_count,
                num_gpus=gpus[index] if gpus else 0,
                resources={f"node{index}": 100},
                object_store_memory=_OBJECT_STORE_BYTES,
                dashboard_port=_find_free_port(),
                **ray_params,
            )
            cluster.nodes.append(stack.enter_context(node))
        yield cluster


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_ticrl(*arguments: object) -> int:
    """Run the CLI in this process, and return its exit code."""
    try:
        main(list(map(str, arguments)))
    except SystemExit as system_exit:
        return int(system_exit.code or 0)
    return 0


def run_python(*arguments: object, **options) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def wait_until(condition: Callable[[], object], timeout: float = 120) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"condition not met within {timeout} s"
        time.sleep(0.05)
