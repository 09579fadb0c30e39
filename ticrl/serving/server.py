"""The policy server, a named, detached actor that Ray restarts. Requires a `ray_session`."""

import os
import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import ActorDiedError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ticrl.curriculum.policy import Policy
from ticrl.curriculum.state import RoundMetrics, SchedulerState
from ticrl.errors import InputError
from ticrl.runtime.ray_compat import GcsStore
from ticrl.runtime.session import require_ray
from ticrl.storage import artifacts

RPC_TIMEOUT_SECONDS = 120
"""Long enough for Ray to detect a failed node and restart the actor on another."""
_NAMESPACE = "ticrl"
_MAX_CACHED_POLICIES = 64


@dataclass(frozen=True)
class ServerStatus:
    """The field names are the JSON keys of `ticrl serve status`."""

    name: str
    policy: str
    policies_kept: int
    host: str
    pid: int
    steps_since_start: int


class PolicyStore:
    """One server's policies by digest, stored on the head so that they survive actor restarts."""

    def __init__(self, server_name: str) -> None:
        if not re.fullmatch(r"[\w.-]+", server_name):
            raise InputError(
                f"--name may contain only letters, digits and _ . -, got {server_name!r}."
            )
        self.server_name = server_name
        self._store = GcsStore(_NAMESPACE)
        self._prefix = f"serving/{server_name}/"

    def publish_policy(self, policy: Policy) -> None:
        """Make `policy` the policy of new runs. Earlier ones remain for the runs that use them."""
        self._store.put(f"{self._prefix}policy/{policy.digest}", policy.to_bytes())
        self._store.put(f"{self._prefix}current", policy.digest.encode())

    def get_current_digest(self) -> str:
        return self._read_value("current", "a policy").decode()

    def load_policy(self, digest: str) -> Policy:
        with tempfile.TemporaryDirectory() as temp_directory:
            path = Path(temp_directory, artifacts.POLICY)
            path.write_bytes(self._read_value(f"policy/{digest}", f"this run's policy {digest}"))
            return Policy.load(path)

    def count_policies(self) -> int:
        return self._store.count_keys(f"{self._prefix}policy/")

    def clear(self) -> None:
        self._store.delete_keys(self._prefix)

    def _read_value(self, key: str, description: str) -> bytes:
        if (value := self._store.get(self._prefix + key)) is None:
            raise InputError(
                f"The server {self.server_name} does not have {description}. Serve it again."
            )
        return value


class PolicyServer:
    """A stateless actor: each request carries its run's state, so a restart loses nothing.

    Requests and responses are dicts, so that the protocol does not depend on class paths.
    """

    def __init__(self, store: PolicyStore) -> None:
        self._store = store
        self._load_policy = lru_cache(_MAX_CACHED_POLICIES)(store.load_policy)
        self._step_count = 0

    def create_state(self, **run_options: Any) -> tuple[str, dict[str, Any]]:
        """Return the digest of the current policy, and a new run's initial state."""
        digest = self._store.get_current_digest()
        return digest, self._load_policy(digest).create_state(**run_options).to_dict()

    def advance_state(
        self, digest: str, state: dict[str, Any], metrics: dict[str, float]
    ) -> dict[str, Any]:
        self._step_count += 1
        next_state = self._load_policy(digest).advance_state(
            SchedulerState.from_dict(state), RoundMetrics.from_dict(metrics)
        )
        return next_state.to_dict()

    def get_status(self) -> ServerStatus:
        return ServerStatus(
            name=self._store.server_name,
            policy=self._store.get_current_digest(),
            policies_kept=self._store.count_policies(),
            host=ray.util.get_node_ip_address(),
            pid=os.getpid(),
            steps_since_start=self._step_count,
        )


def start_server(policy: Policy, name: str) -> ServerStatus:
    """Start the server `name`. Does nothing if it already serves `policy`."""
    store = PolicyStore(name)
    if _get_actor(name) is None:
        store.publish_policy(policy)
        node_id = ray.get_runtime_context().get_node_id()
        ray.remote(PolicyServer).options(
            name=name,
            namespace=_NAMESPACE,
            lifetime="detached",
            get_if_exists=True,
            max_restarts=-1,
            # Retries are safe: each result depends only on the arguments and the store.
            max_task_retries=-1,
            num_cpus=0,
            enable_task_events=False,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=True),
        ).remote(store)
    elif store.get_current_digest() != policy.digest:
        raise InputError(
            f"The server {name} runs another policy. Use `ticrl serve swap`, or another --name."
        )
    return get_server_status(name)


def swap_policy(policy: Policy, name: str) -> ServerStatus:
    """Serve `policy` to new runs. Runs in progress keep their policy."""
    find_server(name)
    PolicyStore(name).publish_policy(policy)
    return get_server_status(name)


def get_server_status(name: str) -> ServerStatus:
    request = find_server(name).get_status.remote()
    status: ServerStatus = ray.get(request, timeout=RPC_TIMEOUT_SECONDS)
    return status


def stop_server(name: str) -> None:
    """Kill the server `name`, and delete its policies."""
    server = find_server(name)
    ray.kill(server, no_restart=True)
    # `ray.kill` is asynchronous, and the actor keeps responding until it takes effect.
    with suppress(ActorDiedError):
        while True:
            ray.get(server.__ray_ready__.remote(), timeout=RPC_TIMEOUT_SECONDS)
    PolicyStore(name).clear()


def find_server(name: str) -> Any:
    """Return the actor handle of the server `name`, or raise `InputError`."""
    if (server := _get_actor(name)) is None:
        address = ray.get_runtime_context().gcs_address
        raise InputError(f"No server named {name} runs at {address}. Start it with `ticrl serve`.")
    return server


def _get_actor(name: str) -> Any | None:
    require_ray()
    try:
        return ray.get_actor(name, namespace=_NAMESPACE)
    except ValueError:
        return None
