"""Start a local Ray node that binds to loopback, requires a token and sends no telemetry."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

# Without this, a worker with num_gpus=0 sees every GPU and would use the first.
HIDE_UNASSIGNED_GPUS = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}
# macOS limits a Unix socket path to 103 bytes, and up to 55 are appended to the root.
_MAX_TEMP_ROOT_BYTES = 45


@dataclass(frozen=True)
class LocalNode:
    address: str
    jobs_url: str | None
    supervisor_pid: int


def build_node_environment(token: str) -> dict[str, str]:
    """Return the variables that a local node, and each process that connects to it, requires."""
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": token,
        # Despite its name, this binds the node to loopback on every platform.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }


@contextmanager
def start_local_node(token: str, **ray_params: Any) -> Iterator[LocalNode]:
    """Run a head node for the block, or a worker node if `ray_params` has a `gcs_address`."""
    environment = os.environ | build_node_environment(token) | HIDE_UNASSIGNED_GPUS
    # These would attach the node to the user's own cluster.
    for name in ("RAY_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_GCS_SERVER_PORT"):
        environment.pop(name, None)
    # -P prevents files in the working directory from shadowing modules.
    command = [sys.executable, "-P", "-m", "ticrl.runtime.node_main"]
    with (
        tempfile.TemporaryDirectory(prefix="ticrl-", dir=_get_temp_root()) as temp_directory,
        tempfile.TemporaryFile("w+") as log_file,
        subprocess.Popen(
            [*command, temp_directory, json.dumps(ray_params)],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log_file,
            # Ctrl-C then reaches only the driver, which stops the node after its own cleanup.
            start_new_session=True,
        ) as supervisor,
    ):
        try:
            assert supervisor.stdout is not None
            if not (response := supervisor.stdout.readline()):
                supervisor.wait()
                log_file.seek(0)
                raise RuntimeError(f"Ray failed to start:\n{log_file.read()[-4000:]}")
            address, dashboard = json.loads(response)
            yield LocalNode(address, f"http://{dashboard}" if dashboard else None, supervisor.pid)
        finally:
            supervisor.terminate()
            # Also closes its stdin, in case Ray's startup code swallowed the `SystemExit`.
            supervisor.communicate()


def _get_temp_root() -> str:
    root = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    return root if len(os.fsencode(root)) <= _MAX_TEMP_ROOT_BYTES else "/tmp"
