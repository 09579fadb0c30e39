"""Each driver runs in a subprocess, since Ray allows one connection per process."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import ray
from ray._private.node import Node

from tests.clusters import run_python, start_loopback_cluster, wait_until
from ticrl.runtime import node_main, session
from ticrl.runtime.session import ray_session

BUSY_DRIVER = """
import sys, time, ray
from ticrl.runtime.session import ray_session

class Busy:
    def ready(self): return True
    def work(self): sum(range(10**12))

with ray_session():
    worker = ray.remote(Busy).remote()
    ray.get(worker.ready.remote())
    worker.work.remote()
    print(ray._private.worker._global_node.temp_dir, flush=True)
    if sys.stdin.readline() == "fail\\n":
        raise KeyError
"""

TWO_SESSIONS_DRIVER = """
import json, os, signal, ray
from ticrl.runtime.session import ray_session, require_ray

def get_state():
    return dict(os.environ), signal.getsignal(signal.SIGTERM)

def read_environment():
    print("worker output")
    return os.environ["HOME"], os.environ["TICRL_CACHE"], os.environ["RAY_AUTH_TOKEN"]

before = get_state()
with ray_session():
    first = ray.get(ray.remote(read_environment).remote())
unchanged = get_state() == before
with ray_session():
    import ray.data, ray.rllib, ray.tune
    from ray._common.deprecation import deprecation_warning
    deprecation_warning("old", error=False)
    class Identity:
        def __call__(self, row): return row
    pool = ray.data.ActorPoolStrategy(size=1)
    assert len(ray.data.from_items([1, 2]).map(Identity, compute=pool).take_all()) == 2
    run_config = ray.tune.RunConfig(verbose=0, storage_path=os.getcwd())
    assert not ray.tune.Tuner(lambda config: {"score": 1}, run_config=run_config).fit().errors
    second = ray.get(ray.remote(read_environment).remote())
rejected_count = 0
for start in (require_ray, lambda: ray.put(1)):
    try:
        start()
    except Exception:
        rejected_count += not ray.is_initialized()
print(json.dumps([first, second, unchanged, rejected_count]))
"""

JOIN_DRIVER = """
import json, os, sys, ray
from ticrl.errors import InputError
from ticrl.runtime.session import ray_session

for address, environment in json.loads(sys.argv[1]):
    os.environ.update(environment)
    try:
        with ray_session(address):
            on_node = ray.remote(resources={"node1": 1})
            get_gpus = on_node(lambda: os.environ["CUDA_VISIBLE_DEVICES"])
            print(len(ray.nodes()), "nodes, visible GPUs:", repr(ray.get(get_gpus.remote())))
    except InputError as error:
        print(error)
"""

PLAN_POOL_DRIVER = """
import sys, time
from ticrl.runtime.nodes import list_running_nodes, plan_pool
from ticrl.runtime.resources import ResourceRequest
from ticrl.runtime.session import ray_session

with ray_session(sys.argv[1]):
    while len(list_running_nodes()) > 1:
        time.sleep(0.1)
    print(plan_pool(ResourceRequest(), task_count=9))
"""


def list_node_processes():
    temp_directory = str(Path(ray._private.worker._global_node.temp_dir).parent)
    (supervisor,) = (
        child for child in psutil.Process().children() if temp_directory in child.cmdline()
    )
    return supervisor.children(recursive=True)


def is_loopback(host):
    address = ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("dashboard", [False, None, True])
def test_api_server_is_skipped_or_has_launcher_config(dashboard, monkeypatch, tmp_path):
    def read_launcher_config(*_, **__):
        started.append(Path("~/ray_bootstrap_config.yaml").expanduser().read_text())

    started, home = [], os.environ["HOME"]
    monkeypatch.setattr(Node, "start_api_server", read_launcher_config)
    node = object.__new__(node_main.OfflineNode)
    node.temp_dir = str(tmp_path)

    node.start_api_server(include_dashboard=dashboard, raise_on_failure=False)

    assert started == (["{}"] if dashboard else [])
    assert os.environ["HOME"] == home


def test_head_sets_ray_init_cluster_to_disable_usage_report(monkeypatch, tmp_path):
    def create_mock_node(_, **options):
        return SimpleNamespace(gcs_address="", temp_dir=str(tmp_path), **options)

    monkeypatch.setattr(node_main, "OfflineNode", create_mock_node)
    assert node_main.start_node(str(tmp_path), {}).ray_init_cluster


@pytest.mark.usefixtures("ray_cluster")
def test_local_head_has_no_dashboard_and_only_loopback_sockets():
    commands, hosts = [], []
    for process in list_node_processes():
        with suppress(psutil.NoSuchProcess):
            commands.append(" ".join(process.cmdline()))
            connections = process.net_connections()
            hosts += [
                end.ip
                for connection in connections
                for end in (connection.laddr, connection.raddr)
                if end
            ]
    assert any("gcs_server" in command for command in commands)
    assert not any("dashboard.py" in command for command in commands)
    assert hosts and all(map(is_loopback, hosts))


@pytest.mark.usefixtures("ray_cluster")
def test_nested_session_reuses_connection():
    def get_head_address():
        with ray_session():
            return ray.get_runtime_context().gcs_address

    outer = ray.get_runtime_context().gcs_address
    assert get_head_address() == ray.get(ray.remote(get_head_address).remote()) == outer
    assert ray.is_initialized()


@pytest.mark.parametrize("exit_mode", ["return", "fail", "SIGINT", "SIGTERM", "SIGKILL"])
@pytest.mark.slow
def test_exit_removes_processes_and_temp_directory(exit_mode):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    # A background shell job inherits SIGINT as ignored.
    enable_sigint = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = [sys.executable, "-c", enable_sigint + BUSY_DRIVER]
    with subprocess.Popen(command, text=True, **pipes) as driver:
        temp_directory = Path(driver.stdout.readline().strip()).parent
        processes = psutil.Process(driver.pid).children(recursive=True)
        assert len(processes) >= 4
        assert temp_directory.stat().st_mode & 0o077 == 0
        if exit_mode.startswith("SIG"):
            driver.send_signal(getattr(signal, exit_mode))
        else:
            print(exit_mode, file=driver.stdin, flush=True)
        assert (driver.wait(60) == 0) == (exit_mode == "return")
    if exit_mode == "SIGKILL":
        wait_until(lambda: not any(map(is_running, processes)), 30)
    assert not any(map(is_running, processes))
    assert not temp_directory.exists()


@pytest.mark.slow
def test_sessions_are_silent_use_new_tokens_and_restore_process_state(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as stale_head:
        user_environment = {
            "HOME": str(home),
            "TICRL_CACHE": "/the/cache",
            "RAY_AUTH_MODE": "disabled",
            "RAY_ADDRESS": "{}:{}".format(*stale_head.getsockname()),
        }
        run = run_python("-c", TWO_SESSIONS_DRIVER, env=os.environ | user_environment, cwd=tmp_path)

    assert (run.returncode, run.stderr) == (0, "")
    first, second, unchanged, rejected_count = json.loads(run.stdout)
    assert first[:2] == second[:2] == [str(home), "/the/cache"]
    assert len(first[2]) == 64 and first[2] != second[2]
    assert unchanged
    assert rejected_count == 2
    assert not (home / ".ray").exists()


@pytest.mark.slow
def test_join_validates_address_and_token_and_ignores_dead_nodes(tmp_path):
    with (
        start_loopback_cluster((1, 1), gpus=(0, 1)) as cluster,
        socket.create_server(("127.0.0.1", 0)) as unresponsive,
        socket.socket() as closed,
    ):
        closed.bind(("127.0.0.1", 0))
        attempts = [
            (cluster.address, {}, "2 nodes, visible GPUs: ''"),
            (cluster.address, {"RAY_AUTH_TOKEN": "wrong"}, "rejected the token"),
            (cluster.address, {"RAY_AUTH_TOKEN": ""}, "There is no token"),
            (cluster.address, {"RAY_AUTH_MODE": "disabled"}, "rejected the token"),
            ("{}:{}".format(*closed.getsockname()), {}, "No Ray head responds"),
            ("{}:{}".format(*unresponsive.getsockname()), {}, "No Ray head responds"),
            (f"http://{cluster.address}", {}, "use `ticrl submit`"),
            ("local", {}, "must be a head's HOST:PORT"),
            ("127.0.0.1", {}, "must be a head's HOST:PORT"),
        ]
        plan = json.dumps([attempt[:2] for attempt in attempts])
        run = cluster.run_python("-c", JOIN_DRIVER, plan, HOME=str(tmp_path))
        cluster.kill_node(1)
        pool_run = cluster.run_python("-c", PLAN_POOL_DRIVER, cluster.address)

    assert run.stderr == ""
    assert pool_run.stdout == "WorkerPoolSpec(workers=1, cpus=1.0, gpus=0.0)\n"
    for (*_, expected), line in zip(attempts, run.stdout.splitlines(), strict=True):
        assert expected in line


def test_unreachable_head_is_logged_once(monkeypatch):
    messages = []
    monkeypatch.setattr(session, "log_message", messages.append)
    head = socket.create_server(("127.0.0.1", 0))
    address = "{}:{}".format(*head.getsockname())
    with session.monitor_head(address, interval_seconds=0.02):
        head.accept()[0].close()
        assert messages == []
        head.close()
        wait_until(lambda: messages)
        time.sleep(0.1)
    assert len(messages) == 1 and address in messages[0]
