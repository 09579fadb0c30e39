"""The client of the policy server: the policy backend behind `Scheduler.connect`."""

import atexit
import threading
from contextlib import ExitStack
from typing import Any

import ray
from ray.exceptions import ActorDiedError, GetTimeoutError

from ticrl.curriculum.state import RoundMetrics, SchedulerState
from ticrl.errors import InputError
from ticrl.runtime.errors import unwrap_ray_errors
from ticrl.runtime.session import ray_session
from ticrl.serving.server import RPC_TIMEOUT_SECONDS, find_server


class RemotePolicy:
    """One run's `PolicyBackend`. `digest` pins the policy that the run started with."""

    def __init__(self, server_name: str) -> None:
        self._server_name = server_name
        self._server = find_server(server_name)
        self.digest = ""

    def create_state(
        self, *, rounds: int | None, start: float | None, label_noise: float
    ) -> SchedulerState:
        self.digest, state = self._call_remote(
            "create_state", rounds=rounds, start=start, label_noise=label_noise
        )
        return SchedulerState.from_dict(state)

    def advance_state(self, state: SchedulerState, metrics: RoundMetrics) -> SchedulerState:
        next_state = self._call_remote(
            "advance_state", digest=self.digest, state=state.to_dict(), metrics=metrics.to_dict()
        )
        return SchedulerState.from_dict(next_state)

    def _call_remote(self, method: str, **arguments: Any) -> Any:
        with unwrap_ray_errors():
            try:
                return self._send_request(method, arguments)
            except ActorDiedError:
                # The server was stopped. A new one may have been started under the same name.
                self._server = find_server(self._server_name)
                return self._send_request(method, arguments)

    def _send_request(self, method: str, arguments: dict[str, Any]) -> Any:
        try:
            request = getattr(self._server, method).remote(**arguments)
            return ray.get(request, timeout=RPC_TIMEOUT_SECONDS)
        except GetTimeoutError:
            raise TimeoutError(
                f"The request to server {self._server_name} timed out after "
                f"{RPC_TIMEOUT_SECONDS} s. The scheduler's state is unchanged, so retrying is safe."
            ) from None


class _SharedConnection:
    """Ray allows one connection per process, so all runs share it until the process exits."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._session = ExitStack()
        self._address: str | None = None
        atexit.register(self._session.close)

    def connect(self, address: str) -> None:
        with self._lock:
            if not ray.is_initialized():
                self._session.close()
                self._session.enter_context(ray_session(address))
                self._address = address
            elif self._address not in (None, address):
                raise InputError(
                    f"Cannot connect to {address}: this process is connected to {self._address}."
                )


_CONNECTION = _SharedConnection()


def connect_policy(address: str, name: str) -> RemotePolicy:
    """Return a backend for one run on the server `name` of the cluster at `address`."""
    if not address:
        raise InputError("address must be the head's HOST:PORT, as passed to `ticrl serve`.")
    _CONNECTION.connect(address)
    return RemotePolicy(name)
