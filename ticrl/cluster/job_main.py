"""The entrypoint of a submitted job: read its `JobSpec`, and run the command on the cluster."""

import json
import os
import re
import socket
import sys
from dataclasses import dataclass, field
from pathlib import Path

from ticrl.errors import InputError

JOB_SPEC_FILE = "job_spec.json"
_BUNDLE_DIRECTORY = Path(__file__).parents[2]
_PYTHON_VARIABLE = "TICRL_PYTHON"
# The arguments are in JOB_SPEC_FILE, so the cluster's shell never parses user input.
ENTRYPOINT = f'exec "${{{_PYTHON_VARIABLE}:-python}}" -m ticrl.cluster.job_main'
# A process reads these before its setup hook runs.
_STARTUP_VARIABLE = re.compile(
    r"(?!.*(TOKEN|PASSWORD|SECRET))(PATH|PYTHON.*|(LD|RAY|CUDA|MALLOC|OMP|MKL|OPENBLAS)_.*)"
)


@dataclass(frozen=True)
class JobSpec:
    arguments: list[str]
    working_directory: str
    """The submitter's working directory."""
    bundled_indices: list[int] = field(default_factory=list)
    """The indices of the `arguments` that are paths relative to the job's bundle."""
    output_ancestor: str | None = None
    """The deepest directory of --out that exists on the submitter's machine."""
    gpus_to_check: float = 0
    """If nonzero, run no command: only check that some node can have this many GPUs."""
    working_directory_inode: int | None = None
    """Set if runs/ or the --tracker database is in `working_directory`, which must be shared."""
    environment: dict[str, str] = field(default_factory=dict)
    """The variables of --env."""

    def select_variables(self, *, at_startup: bool) -> dict[str, str]:
        """Return the variables for the `runtime_env`, which the Jobs API shows, or the others."""
        return {
            name: value
            for name, value in self.environment.items()
            if bool(_STARTUP_VARIABLE.fullmatch(name)) == at_startup
        }


def set_up_worker() -> None:
    """The setup hook of the job's workers, including the supervisor that starts the driver."""
    os.environ.update(_read_job_spec().select_variables(at_startup=False))
    # The `python` on PATH may not be Ray's.
    os.environ[_PYTHON_VARIABLE] = sys.executable


def prepare_job(spec: JobSpec, bundle_directory: Path) -> list[str]:
    """Leave Ray's temporary directory, where outputs would be lost, and return the arguments."""
    host = socket.gethostname()
    _validate_output_location(spec, host)
    if Path(spec.working_directory).is_dir():
        os.chdir(spec.working_directory)
    else:
        os.chdir(Path.home())
        print(
            f"{host} cannot access {spec.working_directory}, "
            f"so relative paths resolve against {Path.home()}."
        )
    return [
        str(bundle_directory / argument) if index in spec.bundled_indices else argument
        for index, argument in enumerate(spec.arguments)
    ]


def _validate_output_location(spec: JobSpec, host: str) -> None:
    hint = "Set --out to a directory on a shared filesystem, or to a URI."
    if "--tracker" in spec.arguments:
        hint += " Set --tracker to a server, or to an absolute path on a shared filesystem."
    if spec.working_directory_inode is not None:
        # The path alone is no evidence: /tmp exists on every node.
        directory = Path(spec.working_directory)
        if not directory.is_dir() or directory.stat().st_ino != spec.working_directory_inode:
            raise InputError(
                f"The cluster node {host} does not share {directory}, so the outputs would be "
                f"lost with the node. {hint}"
            )
    if spec.output_ancestor and not Path(spec.output_ancestor).is_dir():
        raise InputError(f"The cluster node {host} cannot access {spec.output_ancestor}. {hint}")


def _read_job_spec() -> JobSpec:
    return JobSpec(**json.loads((_BUNDLE_DIRECTORY / JOB_SPEC_FILE).read_text("utf-8")))


def _check_gpu_capacity(gpus: float) -> None:
    from ticrl.runtime.nodes import list_autoscaler_nodes, list_running_nodes
    from ticrl.runtime.session import ray_session

    with ray_session():
        max_gpus = max(node.gpus for node in (*list_running_nodes(), *list_autoscaler_nodes()))
    if gpus > max_gpus:
        raise InputError(f"--gpus is {gpus:g}, but the maximum on any node is {max_gpus:g}.")


def main() -> None:
    from ticrl.parallel import get_cpu_count

    spec = _read_job_spec()
    try:
        if spec.gpus_to_check:
            _check_gpu_capacity(spec.gpus_to_check)
            return
        arguments = prepare_job(spec, _BUNDLE_DIRECTORY)
    except InputError as error:
        print(f"ticrl: {error}", file=sys.stderr)
        sys.exit(2)
    # The inherited value is 1, because the supervisor reserves no CPU.
    os.environ["OMP_NUM_THREADS"] = spec.environment.get("OMP_NUM_THREADS", str(get_cpu_count()))
    sys.stdout.flush()
    # -P prevents a `ticrl` in the working directory from shadowing the bundled package.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "ticrl", *arguments])


if __name__ == "__main__":
    main()
