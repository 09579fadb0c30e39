"""Every import of Ray's private modules. Review this file on each Ray upgrade."""

import json
import shlex
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import ray
from ray._private import auto_init_hook, ray_constants, utils, worker
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node as Node
from ray._private.parameter import RayParams as RayParams
from ray._private.services import canonicalize_bootstrap_address as canonicalize_bootstrap_address
from ray._private.state import state
from ray._private.utils import write_ray_address as write_ray_address
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.experimental import internal_kv

from ticrl.storage.uri import redact_uri

WORKER_SETUP_HOOK_VARIABLE: str = ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR
_EXECUTOR_JOIN_TIMEOUT_SECONDS = 30


def disable_auto_connect() -> None:
    auto_init_hook.enable_auto_connect = False


def reload_authentication() -> None:
    """Reread the auth mode, which Ray reads at import, and the token, which it caches."""
    ray._config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def keep_loopback_address() -> AbstractContextManager[object]:
    """Prevent Ray from replacing a loopback address with the machine's external address."""
    return patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False)


@contextmanager
def keep_signal_handlers() -> Iterator[None]:
    """Prevent `ray.init` from installing its two SIGTERM handlers. The one in C++ aborts."""
    with (
        patch.object(utils, "set_sigterm_handler", lambda _: None),
        patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        yield


def redact_driver_command() -> AbstractContextManager[object]:
    """Remove URI credentials from the command line that `ray.init` publishes in the Jobs API."""
    command = shlex.join(map(redact_uri, sys.orig_argv))
    return patch.object(utils, "get_entrypoint_name", lambda: command)


def stop_data_executors() -> None:
    """Stop and join Ray Data's scheduling threads, which crash or hang after `ray.shutdown`."""
    module = sys.modules.get("ray.data._internal.execution.streaming_executor")
    executor_class: Any = getattr(module, "StreamingExecutor", ())
    for thread in threading.enumerate():
        if isinstance(thread, executor_class):
            executor: Any = thread
            # Ray sets this after it starts the thread, and ignores `shutdown` until then.
            executor._execution_started = True
            executor.shutdown(force=True)
            executor.join(_EXECUTOR_JOIN_TIMEOUT_SECONDS)


def suppress_driver_notices() -> AbstractContextManager[object]:
    """Drop the task retry notices, which Ray prints to stdout regardless of `log_to_driver`."""
    return patch.object(worker, "print_to_stdstream", lambda *_, **__: None)


def ping_head(head_address: str, timeout: float) -> None:
    """Send one authenticated RPC to the GCS. Raise `AuthenticationError` or `grpc.RpcError`."""
    from ray._private.grpc_utils import init_grpc_channel
    from ray.core.generated import gcs_service_pb2, gcs_service_pb2_grpc

    ensure_token_if_auth_enabled(create_token_if_missing=False)
    with init_grpc_channel(head_address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        stub = gcs_service_pb2_grpc.NodeInfoGcsServiceStub(channel)
        request = gcs_service_pb2.GetClusterIdRequest()  # type: ignore[attr-defined]
        stub.GetClusterId(request, timeout=timeout)


def list_node_groups() -> list[Any]:
    """Return the `NodeGroupConfig` messages that the autoscaler has published."""
    config = state.get_cluster_config()
    return list(config.node_group_configs) if config else []


def read_job_info(job_config: str) -> dict[str, Any]:
    """Return the `JobInfo` fields of the job whose `JOB_CONFIG_VARIABLE` is `job_config`."""
    from ray.dashboard.modules.job.common import JOB_ID_METADATA_KEY, JobInfoStorageClient

    job_id = json.loads(job_config)["metadata"].get(JOB_ID_METADATA_KEY)
    key = JobInfoStorageClient.JOB_DATA_KEY.format(job_id=job_id)
    content = internal_kv._internal_kv_get(key, namespace=ray_constants.KV_NAMESPACE_JOB)
    return dict(json.loads(content or "{}"))


class GcsStore:
    """One namespace of the key-value store on the cluster's head."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace

    def get(self, key: str) -> bytes | None:
        value: bytes | None = internal_kv._internal_kv_get(key, namespace=self._namespace)
        return value

    def put(self, key: str, value: bytes) -> None:
        internal_kv._internal_kv_put(key, value, namespace=self._namespace)

    def count_keys(self, prefix: str) -> int:
        return len(internal_kv._internal_kv_list(prefix, namespace=self._namespace))

    def delete_keys(self, prefix: str) -> None:
        internal_kv._internal_kv_del(prefix, del_by_prefix=True, namespace=self._namespace)


def bind_replica_server_to_node_address() -> None:
    """After its constructor, Serve starts a replica's gRPC server on all interfaces.

    Use the node's address instead, which is loopback for a local Ray instance.
    """
    from ray._common.network_utils import build_address  # type: ignore[attr-defined]
    from ray.serve._private import replica

    module: Any = replica
    add_port, address = module.add_port_to_grpc_server, ray.util.get_node_ip_address()
    module.add_port_to_grpc_server = lambda server, _: add_port(server, build_address(address, 0))
