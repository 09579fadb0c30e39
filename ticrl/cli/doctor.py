"""`ticrl doctor`."""

import sys
from itertools import chain

from cyclopts import App

from ticrl.errors import InputError, escape_control_characters

_MAX_TIMEOUT_SECONDS = 1_000_000

doctor = App(name="doctor")


@doctor.default
def run_diagnostics(
    *data: str, address: str | None = None, out: str | None = None, timeout: float = 45
) -> None:
    """Check this machine or a cluster: storage, versions, and a short training run on each GPU.

    Parameters
    ----------
    data
        Paths or URIs that should be readable.
    address
        The head's HOST:PORT, or auto. Default: a private local Ray instance.
    out
        A directory or URI that should be writable.
    timeout
        The timeout for all node checks together, in seconds.
    """
    if not 0 < timeout < _MAX_TIMEOUT_SECONDS:
        raise InputError(
            f"--timeout must be above 0 and below {_MAX_TIMEOUT_SECONDS} seconds, got {timeout:g}."
        )

    from ticrl.cluster.diagnostics import check_cluster, check_storage
    from ticrl.runtime.session import ray_session

    failure_count = 0
    with ray_session(address):
        for result in chain(check_storage(data, out), check_cluster(data, timeout)):
            line = f"{result.status:4}  {result.subject}: {result.detail}"
            print(escape_control_characters(line), flush=True)
            failure_count += result.status == "FAIL"
    if failure_count:
        sys.exit(1)
