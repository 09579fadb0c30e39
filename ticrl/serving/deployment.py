"""A running deployment: an HTTP server in this process, in front of replicas on Ray Serve.

Serve's own proxy is not used. It buffers a body of any size before a replica can check the token,
fails the requests of a replica that dies, and has one address for the whole cluster.
"""

import atexit
import math
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

import ray
import uvicorn
from fastapi import FastAPI

from ticrl.console import show_progress
from ticrl.errors import InputError
from ticrl.inference.predictor import Predictor
from ticrl.runtime.context import RayContext
from ticrl.runtime.resources import WorkerPoolSpec
from ticrl.serving.deployment_app import create_app
from ticrl.serving.deployment_config import DeploymentConfig
from ticrl.serving.deployment_replicas import start_replicas

_SHUTDOWN_TIMEOUT_SECONDS = 30


class Deployment:
    """Serves a model until `stop`, the end of a `with` block, or the exit of this process."""

    url: str
    """The server's base URL, such as `http://127.0.0.1:8000`."""
    name: str
    """The name of the Serve application."""

    def __init__(
        self, predictor: Predictor, config: DeploymentConfig, ray_context: RayContext
    ) -> None:
        self._stop_lock = threading.Lock()
        with ExitStack() as stack:
            listener = stack.enter_context(_create_listener(config.host, config.port))
            port = listener.getsockname()[1]
            host = f"[{config.host}]" if listener.family == socket.AF_INET6 else config.host
            self.url = f"http://{host}:{port}"
            # Unique among live servers, and equal to that of a killed predecessor.
            self.name = f"ticrl-{socket.gethostname()}-{config.host}-{port}"
            with show_progress("Starting the replicas", None):
                stack.push(ray_context)
                pool = _plan_replicas(ray_context, config.replicas)
                replicas = stack.enter_context(start_replicas(self.name, predictor, config, pool))
            app = create_app(replicas, config)
            self._stopped = stack.enter_context(_run_http_server(app, listener))
            self._stack = stack.pop_all()
        atexit.register(self.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def wait(self) -> None:
        """Block until the server has stopped."""
        self._stopped.wait()

    def stop(self) -> None:
        """Finish the requests in progress, then release the port and the replicas."""
        atexit.unregister(self.stop)
        # `wait` returns before another thread's `stop` does. Without the lock, the end of the
        # `with` block would then disconnect from Ray while that thread deletes the replicas.
        with self._stop_lock:
            self._stack.close()


def _create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise InputError(f"Cannot listen on host {host}, port {port}: {reason}.") from None
    # Connections inherit this. Without it, each response waits for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _plan_replicas(ray_context: RayContext, replica_count: int) -> WorkerPoolSpec:
    """Connect, and size the replicas. By default, they divide a private Ray instance's CPUs."""
    is_private = not (ray_context.on_cluster or ray_context.is_ray_initialized)
    ray_context.connect()
    if is_private and ray_context.resources.cpus is None:
        cpus = ray.cluster_resources()["CPU"] / replica_count
        cpus = math.floor(cpus) or max(math.floor(cpus * 100), 1) / 100
        ray_context.resources = ray_context.resources.model_copy(update={"cpus": cpus})
    try:
        return ray_context.plan_pool(replica_count)
    except InputError as error:
        raise InputError(str(error).replace("worker", "replica")) from None


@contextmanager
def _run_http_server(app: FastAPI, listener: socket.socket) -> Iterator[threading.Event]:
    """Serve `app` from a thread for the block. Yield an event that is set when it has stopped."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    server, stopped = uvicorn.Server(config), threading.Event()

    def run_server() -> None:
        try:
            server.run([listener])
        finally:
            stopped.set()

    threading.Thread(target=run_server, name="ticrl-http-server", daemon=True).start()
    try:
        yield stopped
    finally:
        server.should_exit = True
        stopped.wait()
