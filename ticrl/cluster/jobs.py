"""Submit a TiCRL command through the Ray Jobs API, and follow, list and stop such jobs."""

import asyncio
import secrets
import shlex
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import requests
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobStatus, JobSubmissionClient

from ticrl.cluster.job_bundle import create_job_spec, write_bundle
from ticrl.cluster.job_main import ENTRYPOINT, JobSpec, set_up_worker
from ticrl.console import log_message
from ticrl.errors import InputError
from ticrl.runtime.environment import override_environment
from ticrl.runtime.log_filter import suppress_ray_logs
from ticrl.runtime.ray_compat import WORKER_SETUP_HOOK_VARIABLE
from ticrl.runtime.session import CONNECT_TIMEOUT_SECONDS, TOKEN_HINT
from ticrl.storage.uri import redact_uri

_COMMAND_METADATA_KEY = "ticrl_command"
_POLL_INTERVAL_SECONDS = 0.25
_READ_TIMEOUT_SECONDS = 120


class _TimeoutClient(JobSubmissionClient):
    """Adds timeouts, which Ray's client lacks."""

    def _do_request(self, method: str, endpoint: str, **options: Any) -> requests.Response:
        # The first request is the version check, which must fail fast on a wrong URL.
        is_first = not self._server_ray_version
        read_timeout = 2 * CONNECT_TIMEOUT_SECONDS if is_first else _READ_TIMEOUT_SECONDS
        timeout = (CONNECT_TIMEOUT_SECONDS, read_timeout)
        # HTTP_PROXY would send the token unencrypted to another host, even for a loopback URL.
        proxies = {"http": ""} if _is_loopback(urlsplit(self._address).hostname) else None
        return super()._do_request(method, endpoint, timeout=timeout, proxies=proxies, **options)


def validate_dashboard_url(url: str, *, allow_http: bool = False) -> None:
    """Raise unless `url` is HTTPS, loopback or `allow_http` is set. Resolves no host name."""
    host = None
    # URL parsers disagree about the host if there is a backslash.
    if url.startswith(("http://", "https://")) and "\\" not in url:
        with suppress(ValueError):
            host = urlsplit(url).hostname
    if not host:
        raise InputError(
            "--address must be the dashboard's URL, such as http://127.0.0.1:8265, "
            f"got {redact_uri(url)}."
        )
    if url.startswith("http://") and not (allow_http or _is_loopback(host)):
        raise InputError(
            f"The cluster's token would be sent unencrypted to {redact_uri(url)}. Use https:// or "
            "a tunnel to 127.0.0.1, or pass --allow-http on a trusted network."
        )


@contextmanager
def open_jobs_client(url: str, *, allow_http: bool = False) -> Iterator[JobSubmissionClient]:
    validate_dashboard_url(url, allow_http=allow_http)
    with suppress_ray_logs():
        try:
            # These variables would take precedence over `url`.
            with override_environment({"RAY_ADDRESS": "", "RAY_API_SERVER_ADDRESS": ""}):
                client = _TimeoutClient(url)
        except AuthenticationError:
            raise InputError(
                f"{redact_uri(url)} requires the cluster's token. {TOKEN_HINT}"
            ) from None
        except (OSError, RuntimeError, KeyError, ValueError):
            raise InputError(f"No Ray Jobs API responds at {redact_uri(url)}.") from None
        yield client


def submit_job(
    client: JobSubmissionClient,
    command: Sequence[str],
    *,
    gpus: float = 0,
    environment: Mapping[str, str] | None = None,
) -> str:
    """Submit `command`, reserving `gpus` for its driver process, and return the job's ID."""
    if not (0 <= gpus <= 1 or (gpus > 1 and float(gpus).is_integer())):
        raise InputError(f"--gpus must be a fraction in [0, 1] or an integer, got {gpus:g}.")
    if gpus:
        _require_gpus(client, gpus)
    with tempfile.TemporaryDirectory() as bundle_directory:
        spec = create_job_spec(command, Path(bundle_directory), environment)
        metadata = {_COMMAND_METADATA_KEY: shlex.join(map(redact_uri, command))}
        return _submit_bundle(client, spec, Path(bundle_directory), metadata, gpus)


def follow_job(client: JobSubmissionClient, job_id: str) -> int:
    """Stream the job's log to stdout until the job ends, and return its exit code."""
    _require_job(client, job_id)
    asyncio.run(_stream_logs(client, job_id))
    details = _wait_for_job(client, job_id)
    if details.driver_exit_code is None or details.driver_exit_code < 0:
        log_message(f"Job {job_id} {_describe_termination(details)}.")
        return 1
    return details.driver_exit_code


def stop_job(client: JobSubmissionClient, job_id: str) -> JobStatus:
    """Stop the job and wait for it to end, so that its command can be resubmitted immediately."""
    _require_job(client, job_id)
    client.stop_job(job_id)
    return _wait_for_job(client, job_id).status


def list_jobs(client: JobSubmissionClient) -> list[tuple[str, JobStatus, str]]:
    """Return (ID, status, command) for each TiCRL job, oldest first."""
    jobs = sorted(client.list_jobs(), key=lambda job: job.start_time or 0)
    return [
        (job.submission_id, job.status, job.metadata[_COMMAND_METADATA_KEY])
        for job in jobs
        if job.submission_id and job.metadata and _COMMAND_METADATA_KEY in job.metadata
    ]


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False


def _submit_bundle(
    client: JobSubmissionClient,
    spec: JobSpec,
    bundle_directory: Path,
    metadata: dict[str, str] | None = None,
    gpus: float = 0,
) -> str:
    write_bundle(spec, bundle_directory)
    # Ray converts `worker_process_setup_hook` to this variable, but too late for the supervisor.
    setup_hook = f"{set_up_worker.__module__}.{set_up_worker.__name__}"
    variables = spec.select_variables(at_startup=True) | {WORKER_SETUP_HOOK_VARIABLE: setup_hook}
    return client.submit_job(
        entrypoint=ENTRYPOINT,
        submission_id=f"ticrl-{secrets.token_hex(4)}",
        runtime_env={"working_dir": str(bundle_directory), "env_vars": variables},
        metadata=metadata,
        entrypoint_num_gpus=gpus or None,
    )


def _require_gpus(client: JobSubmissionClient, gpus: float) -> None:
    """Raise if no node can have `gpus`. Ray would keep such a job pending for 15 minutes.

    The check runs as a job, because the Jobs API does not expose the autoscaler's limits.
    """
    with tempfile.TemporaryDirectory() as bundle_directory:
        spec = JobSpec([], bundle_directory, gpus_to_check=gpus)
        job_id = _submit_bundle(client, spec, Path(bundle_directory))
    if _wait_for_job(client, job_id).driver_exit_code == 2:
        last_line = client.get_job_logs(job_id).strip().rpartition("\n")[2]
        raise InputError(last_line.removeprefix("ticrl: "))


async def _stream_logs(client: JobSubmissionClient, job_id: str) -> None:
    printed_length = 0
    while True:
        is_finished = client.get_job_status(job_id).is_terminal()
        # A proxy may close an idle connection, and each new one replays the log from its start.
        received_length = 0
        with suppress(RuntimeError, aiohttp.ClientError):
            async for text in client.tail_job_logs(job_id):
                print(text[max(0, printed_length - received_length) :], end="", flush=True)
                received_length += len(text)
                printed_length = max(printed_length, received_length)
            is_finished = client.get_job_status(job_id).is_terminal()
        if is_finished:
            return
        await asyncio.sleep(1)


def _wait_for_job(client: JobSubmissionClient, job_id: str) -> JobDetails:
    while not (details := client.get_job_info(job_id)).status.is_terminal():
        time.sleep(_POLL_INTERVAL_SECONDS)
    return details


def _require_job(client: JobSubmissionClient, job_id: str) -> None:
    if all(job.submission_id != job_id for job in client.list_jobs()):
        raise InputError(f"There is no job {job_id}. `ticrl submit list` shows the IDs.")


def _describe_termination(details: JobDetails) -> str:
    if details.status == JobStatus.STOPPED:
        return "was stopped"
    if details.driver_exit_code is not None:
        return f"was killed by signal {-details.driver_exit_code}"
    return f"failed: {(details.message or 'Ray reported no reason').rstrip('. ')}"
