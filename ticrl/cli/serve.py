"""`ticrl serve`, with `status`, `swap` and `stop`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from cyclopts import App, Parameter

from ticrl.errors import InputError

if TYPE_CHECKING:
    from ticrl.serving.server import ServerStatus

app = App(name="serve", help="Serve a frozen policy on a cluster, for `Scheduler.connect`.")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ServerFlags:
    address: str | None = None
    """The head's HOST:PORT, or auto. Optional inside a submitted job."""
    name: str = "scheduler"
    """The server's name. One cluster can run several servers."""


_DEFAULT_FLAGS = ServerFlags()


@app.default
def start_server(policy: str | None = None, /, *, flags: ServerFlags = _DEFAULT_FLAGS) -> None:
    """Start the server, and return once it responds.

    Parameters
    ----------
    policy
        A policy.safetensors. Default: the shipped policy.
    """
    from ticrl.curriculum.policy import Policy
    from ticrl.curriculum.scheduler import DEFAULT_POLICY_PATH
    from ticrl.serving import server

    loaded_policy = Policy.load(policy or DEFAULT_POLICY_PATH)
    with _join_cluster(flags.address):
        _print_status(server.start_server(loaded_policy, flags.name))


@app.command(name="status")
def show_status(*, flags: ServerFlags = _DEFAULT_FLAGS) -> None:
    """Print the server's policy and process as JSON."""
    from ticrl.serving import server

    with _join_cluster(flags.address):
        _print_status(server.get_server_status(flags.name))


@app.command(name="swap")
def swap_policy(policy: str, /, *, flags: ServerFlags = _DEFAULT_FLAGS) -> None:
    """Serve another policy to new runs. Runs in progress keep their policy."""
    from ticrl.curriculum.policy import Policy
    from ticrl.serving import server

    loaded_policy = Policy.load(policy)
    with _join_cluster(flags.address):
        _print_status(server.swap_policy(loaded_policy, flags.name))


@app.command(name="stop")
def stop_server(*, flags: ServerFlags = _DEFAULT_FLAGS) -> None:
    """Stop the server, and delete its policies."""
    from ticrl.console import log_message
    from ticrl.serving import server

    with _join_cluster(flags.address):
        server.stop_server(flags.name)
    log_message(f"Stopped {flags.name}.")


@contextmanager
def _join_cluster(address: str | None) -> Iterator[None]:
    from ticrl.runtime.environment import get_job_address
    from ticrl.runtime.session import ray_session

    if not (address or get_job_address()):
        raise InputError(
            "--address is required: the server needs a cluster that outlives this command."
        )
    with ray_session(address):
        yield


def _print_status(status: "ServerStatus") -> None:
    print(json.dumps(asdict(status), indent=2))
