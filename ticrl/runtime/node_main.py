"""The supervisor of a local node: `python -m ticrl.runtime.node_main TEMP_DIRECTORY PARAMS_JSON`.

It prints the node's address, and kills the node's processes when its stdin closes, which happens
even if its parent is killed. `ticrl.runtime.local_node` starts it.
"""

import json
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

from ticrl.runtime.ray_compat import Node, RayParams, write_ray_address


class OfflineNode(Node):
    """A Ray node that does not query cloud metadata endpoints."""

    def start_api_server(self, *, include_dashboard: bool | None, **options: Any) -> None:
        # Even without a dashboard, Ray starts this process to query three metadata endpoints for
        # the cloud provider. It skips the queries if HOME contains a cluster launcher config.
        if include_dashboard:
            home = str(self.temp_dir)
            (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
            with patch.dict(os.environ, HOME=home):
                super().start_api_server(include_dashboard=True, **options)


def start_node(temp_directory: str, ray_params: dict[str, Any]) -> Node:
    is_head = "gcs_address" not in ray_params
    defaults: dict[str, Any] = {
        "node_ip_address": "127.0.0.1",
        # Ray makes its directory world-accessible, so it is nested in a private one.
        "temp_dir": f"{temp_directory}/r",
        # Any free port: another cluster on this machine may need the default one.
        "dashboard_agent_listen_port": 0,
        # Short, because it is part of Unix socket paths.
        "session_name": f"session_{os.getpid()}" if is_head else None,
        "include_dashboard": False,
        "include_log_monitor": False,
        "no_monitor": True,
    }
    # Without `ray_init_cluster`, a head sends a report that its usage statistics are disabled.
    node = OfflineNode(
        RayParams(**defaults | ray_params),
        head=is_head,
        ray_init_cluster=is_head,
        shutdown_at_exit=False,
    )
    # Without this file, a job searches all clusters on the machine for its own.
    write_ray_address(node.gcs_address, node.temp_dir)
    return node


def _kill_descendants() -> None:
    """Kill the other processes of this POSIX session, which includes orphaned descendants."""
    while descendants := list(filter(_is_descendant, psutil.process_iter())):
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)


def _is_descendant(process: psutil.Process) -> bool:
    with suppress(OSError, psutil.Error):
        in_session = process.pid != os.getpid() == os.getsid(process.pid)
        return in_session and process.status() != psutil.STATUS_ZOMBIE
    return False


def main() -> None:
    temp_directory, ray_params = sys.argv[1], json.loads(sys.argv[2])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    # Ray's processes inherit stdout, and must not keep the pipe to the parent open.
    parent_pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        node = start_node(temp_directory, ray_params)
        print(json.dumps([node.gcs_address, node.webui_url]), file=parent_pipe, flush=True)
        sys.stdin.readline()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _kill_descendants()
        # Spilled objects contain the user's documents.
        shutil.rmtree(temp_directory, ignore_errors=True)


if __name__ == "__main__":
    main()
