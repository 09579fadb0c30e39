"""`ticrl submit`, with `list`, `follow` and `stop`."""

import os
import shlex
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

from ticrl.errors import InputError, escape_control_characters

if TYPE_CHECKING:
    from ray.job_submission import JobSubmissionClient

app = App(name="submit", help="Run a command on a cluster: submit --address URL -- COMMAND...")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class DashboardFlags:
    address: str
    """The dashboard's URL, such as http://127.0.0.1:8265."""
    allow_http: Annotated[bool, Parameter(negative=())] = False
    """Allow http:// to a host other than loopback, which sends the token unencrypted."""


@app.default
def submit_job(
    *command: str,
    dashboard: DashboardFlags,
    detach: Annotated[bool, Parameter(negative=())] = False,
    gpus: float = 0,
    env: Annotated[list[str] | None, Parameter(negative=())] = None,
) -> None:
    """Upload TiCRL and the config, spec, policy and corrections files, and run a Ray job.

    Parameters
    ----------
    command
        A TiCRL command and its arguments, after `--`.
    detach
        Print the job's ID and exit, instead of following its log.
    gpus
        The GPUs of the job's driver process, where `fit` trains. Workers request their own.
    env
        An environment variable for the job, as NAME=VALUE, or NAME to forward the local value.
        May be repeated.
    """
    arguments = _validate_command(command)
    environment = dict(map(_parse_variable, env or ()))

    from ticrl.cluster import jobs

    with jobs.open_jobs_client(dashboard.address, allow_http=dashboard.allow_http) as client:
        job_id = jobs.submit_job(client, arguments, gpus=gpus, environment=environment)
        if detach:
            print(job_id)
        else:
            _follow_and_exit(client, job_id, dashboard)


@app.command(name="list")
def list_jobs(*, dashboard: DashboardFlags) -> None:
    """Print the ID, status and command of each TiCRL job."""
    from ticrl.cluster import jobs

    with jobs.open_jobs_client(dashboard.address, allow_http=dashboard.allow_http) as client:
        for job_id, status, command in jobs.list_jobs(client):
            print(escape_control_characters(f"{job_id}  {status.value.lower():9}  {command}"))


@app.command(name="follow")
def follow_job(job: str, /, *, dashboard: DashboardFlags) -> None:
    """Stream a job's log from its start, and exit with the job's exit code."""
    from ticrl.cluster import jobs

    with jobs.open_jobs_client(dashboard.address, allow_http=dashboard.allow_http) as client:
        _follow_and_exit(client, job, dashboard)


@app.command(name="stop")
def stop_job(job: str, /, *, dashboard: DashboardFlags) -> None:
    """Stop a job. Submitting the same command again resumes it."""
    from ticrl.cluster import jobs

    with jobs.open_jobs_client(dashboard.address, allow_http=dashboard.allow_http) as client:
        print(f"{job}  {jobs.stop_job(client, job).value.lower()}")


def _follow_and_exit(client: "JobSubmissionClient", job_id: str, dashboard: DashboardFlags) -> None:
    from ticrl.cluster import jobs
    from ticrl.console import log_message
    from ticrl.storage.uri import redact_uri

    http_flag = ["--allow-http"] if dashboard.allow_http else []
    arguments = shlex.join([job_id, "--address", redact_uri(dashboard.address), *http_flag])
    hint = f"Use `ticrl submit follow {arguments}` or `ticrl submit stop {arguments}`."
    try:
        sys.exit(jobs.follow_job(client, job_id))
    except KeyboardInterrupt:
        log_message(f"The job is still running. {hint}")
        sys.exit(130)
    except OSError:
        log_message(f"The connection was lost. The job may still be running. {hint}")
        sys.exit(1)


def _validate_command(command: tuple[str, ...]) -> tuple[str, ...]:
    """Return `command` without a leading `ticrl`. Raise if it cannot be submitted."""
    from ticrl.cli import app as root_app

    arguments = command[1:] if command[:1] == ("ticrl",) else command
    names = sorted(name for name in root_app if name != "submit" and not name.startswith("-"))
    if not arguments or arguments[0] not in (*names, "--version"):
        raise InputError(
            f"`--` must be followed by one of these commands: {', '.join(names)}. "
            "`list`, `follow` and `stop` go directly after `submit`."
        )
    return arguments


def _parse_variable(assignment: str) -> tuple[str, str]:
    name, separator, value = assignment.partition("=")
    if not name.isidentifier() or not (separator or name in os.environ):
        # The value may be a secret, so only the name is quoted.
        raise InputError(f"--env takes NAME=VALUE or the NAME of a set variable, got {name!r}.")
    return name, value if separator else os.environ[name]
