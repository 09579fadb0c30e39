"""`ray_session`, the only function that starts or joins Ray."""

import logging
import os
import secrets
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
from ray.exceptions import AuthenticationError

from ticrl.console import log_message
from ticrl.errors import InputError
from ticrl.runtime import ray_compat
from ticrl.runtime.environment import get_job_address, override_environment
from ticrl.runtime.errors import unwrap_ray_errors
from ticrl.runtime.local_node import HIDE_UNASSIGNED_GPUS, build_node_environment, start_local_node
from ticrl.runtime.log_filter import are_ray_logs_enabled, suppress_backend_logs, suppress_ray_logs
from ticrl.runtime.signals import defer_signals, exit_on_sigterm

CONNECT_TIMEOUT_SECONDS = 5
TOKEN_HINT = (
    "Set RAY_AUTH_TOKEN to the output of `ray get-auth-token` on the head, "
    "or RAY_AUTH_TOKEN_PATH to a file that contains it."
)
_HEALTH_CHECK_TIMEOUT_SECONDS = 10


@contextmanager
def ray_session(address: str | None = None) -> Iterator[None]:
    """Join the cluster at `address`. Without one, run a private local Ray instance for the block.

    Inside a Ray job, `address` defaults to the job's cluster. An existing connection is reused.
    """
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(_open_connection(address or get_job_address()))
        with unwrap_ray_errors():
            yield


def require_ray() -> None:
    """Call this before RLlib, Tune or Ray Data, which would start Ray with its own defaults."""
    if not ray.is_initialized():
        raise RuntimeError("Ray is not initialized. Call this inside `ray_session()`.")


def disable_auto_init() -> None:
    """Permanently disable implicit `ray.init()` calls: Ray Data's threads outlive a session."""
    ray_compat.disable_auto_connect()


@contextmanager
def monitor_head(head_address: str, interval_seconds: float = 10) -> Iterator[None]:
    """Log when the head becomes unreachable. Ray then exits, and its own message is suppressed."""
    host, _, port = head_address.rpartition(":")
    stopped = threading.Event()

    def poll_head() -> None:
        was_reachable = True
        while not stopped.wait(interval_seconds):
            is_reachable = _is_port_open(host.strip("[]"), int(port))
            if was_reachable and not is_reachable and not stopped.is_set():
                log_message(
                    f"The Ray head at {head_address} is unreachable. "
                    "Ray terminates this process unless the head recovers."
                )
            was_reachable = is_reachable

    threading.Thread(target=poll_head, name="ticrl-head-monitor", daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


@contextmanager
def _open_connection(address: str | None) -> Iterator[None]:
    disable_auto_init()
    stack = ExitStack()
    with exit_on_sigterm(), suppress_ray_logs():
        try:
            if address:
                _join_cluster(stack, address)
            else:
                _start_local_cluster(stack)
            yield
        finally:
            is_exiting = isinstance(sys.exception(), SystemExit)
            with defer_signals():
                stack.close()
                # This lets a later `ray.init()` load its own token. An exiting process keeps the
                # cached one, since any Ray thread that sends an RPC without a token aborts it.
                if not is_exiting:
                    ray_compat.reload_authentication()


def _start_local_cluster(stack: ExitStack) -> None:
    token = secrets.token_hex(32)
    stack.enter_context(override_environment(build_node_environment(token)))
    node = stack.enter_context(start_local_node(token, include_log_monitor=are_ray_logs_enabled()))
    ray_compat.reload_authentication()
    stack.enter_context(ray_compat.keep_loopback_address())
    _connect_driver(stack, node.address)


def _join_cluster(stack: ExitStack, address: str) -> None:
    ray_compat.reload_authentication()
    if address.startswith(("127.", "localhost:")):
        stack.enter_context(ray_compat.keep_loopback_address())
    head_address = _resolve_head_address(address)
    _check_head(head_address, address)
    try:
        _connect_driver(stack, head_address, runtime_env={"env_vars": dict(HIDE_UNASSIGNED_GPUS)})
    except (ConnectionError, RuntimeError) as error:
        raise InputError(
            f"Cannot join the cluster at {address}: {error.__cause__ or error}. "
            "Run this on one of its nodes, with the same Ray and Python, or use `ticrl submit`."
        ) from None


def _resolve_head_address(address: str) -> str:
    """Return the HOST:PORT of `address`, which may be `auto`."""
    if "://" in address:
        raise InputError(
            f"The address must be a head's HOST:PORT or auto, got {address}. "
            "From outside the cluster, use `ticrl submit`."
        )
    try:
        head_address = ray_compat.canonicalize_bootstrap_address(address)
    except ConnectionError:
        raise InputError("No Ray cluster runs on this machine. Pass a head's HOST:PORT.") from None
    except (ValueError, OSError):
        head_address = None
    if head_address is None:
        raise InputError(f"The address must be a head's HOST:PORT or auto, got {address!r}.")
    return str(head_address)


def _check_head(head_address: str, display_address: str) -> None:
    """Fail fast on an unreachable head or an invalid token. `ray.init` would retry for minutes."""
    import grpc

    try:
        ray_compat.ping_head(head_address, CONNECT_TIMEOUT_SECONDS)
    except AuthenticationError:
        raise InputError(
            f"There is no token for the cluster at {display_address}. {TOKEN_HINT}"
        ) from None
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            raise InputError(
                f"The cluster at {display_address} rejected the token. {TOKEN_HINT}"
            ) from None
        raise InputError(
            f"No Ray head responds at {display_address}. The default port is 6379."
        ) from None


def _connect_driver(stack: ExitStack, head_address: str, **init_options: Any) -> None:
    # `ray.init` changes this variable, and does not restore it.
    breakpoint_hook = os.environ.get("PYTHONBREAKPOINT", "")
    stack.enter_context(override_environment({"PYTHONBREAKPOINT": breakpoint_hook}))
    stack.callback(ray.shutdown)
    stack.callback(ray_compat.stop_data_executors)
    level = logging.getLogger("ray").level
    # An interrupted `ray.init` leaves C++ threads that `ray.shutdown` does not stop.
    with (
        defer_signals(),
        ray_compat.keep_signal_handlers(),
        ray_compat.redact_driver_command(),
        suppress_backend_logs(),
    ):
        ray.init(
            head_address, log_to_driver=are_ray_logs_enabled(), logging_level=level, **init_options
        )
    stack.enter_context(monitor_head(head_address))


def _is_port_open(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=_HEALTH_CHECK_TIMEOUT_SECONDS).close()
    except OSError:
        return False
    return True
