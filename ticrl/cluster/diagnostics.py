"""The checks of `ticrl doctor`: storage from the driver, then versions and training per node."""

import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import ray
from ray.exceptions import GetTimeoutError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ticrl.cluster.node_checks import NodeChecker, get_versions
from ticrl.errors import InputError
from ticrl.models.hub import DEFAULT_ENCODER, DEFAULT_MODEL
from ticrl.runtime.errors import WorkerError, unwrap_ray_errors
from ticrl.runtime.nodes import plan_pool
from ticrl.runtime.resources import UNLIMITED_COUNT, ResourceRequest
from ticrl.runtime.session import require_ray
from ticrl.storage.cache import get_cache_directory
from ticrl.storage.directory import Directory, download_to_cache
from ticrl.storage.filesystem import uri_exists
from ticrl.storage.uri import is_uri, redact_uri

_MIN_FREE_GB = 5


@dataclass(frozen=True)
class CheckResult:
    status: Literal["ok", "warn", "FAIL"]
    subject: str
    detail: str


class CheckWarning(Exception):  # noqa: N818
    """Raised by a check for a condition that may be intentional."""


def check_storage(data_paths: Sequence[str], out: str | None) -> Iterator[CheckResult]:
    """Check the cache, the default weights, `out` and `data_paths` from this process."""
    yield _run_check("cache", lambda: _check_writable(get_cache_directory("")))
    yield _run_check("weights", _check_default_weights)
    if out is not None:
        yield _run_check("out", lambda: _check_writable(Directory(out)))
    for path in data_paths:
        yield _run_check("data", partial(_check_readable, path))


def check_cluster(data_paths: Sequence[str], timeout: float) -> Iterator[CheckResult]:
    """Check all nodes and GPUs concurrently, within `timeout` seconds in total."""
    require_ray()
    yield _run_check("workers", _describe_default_pool)
    deadline = time.monotonic() + timeout
    paths = [str(Path(path).expanduser().absolute()) for path in data_paths if not is_uri(path)]

    def wait_for_result(request: Any, evaluate: Callable[[Any], str]) -> str:
        try:
            return evaluate(ray.get(request, timeout=max(0, deadline - time.monotonic())))
        except GetTimeoutError:
            raise InputError(
                f"The check timed out after {timeout:g} s. The node is unresponsive or its GPU "
                "is allocated. Increase --timeout."
            ) from None

    checkers: list[Any] = []
    pending: list[tuple[str, Any, Callable[[Any], str]]] = []
    for node in (node for node in ray.nodes() if node["Alive"]):
        name = f"{node['NodeManagerHostname']} ({node['NodeID'][:6]})"
        checkers.append(checker := _start_checker(node, gpus=0))
        pending.append((f"{name} versions", checker.get_versions.remote(), _compare_versions))
        if paths:
            request = checker.find_unreadable_paths.remote(paths)
            pending.append((f"{name} data", request, _report_unreadable_paths))
        gpu_count = int(node["Resources"].get("GPU", 0))
        if not gpu_count:
            pending.append((f"{name} CPU", checker.check_training.remote(use_gpu=False), str))
        # Each actor holds its GPU until all checks end, so no GPU is checked twice.
        for gpu_index in range(gpu_count):
            checkers.append(checker := _start_checker(node, gpus=1))
            request = checker.check_training.remote(use_gpu=True)
            pending.append((f"{name} GPU {gpu_index + 1}/{gpu_count}", request, str))
    try:
        for subject, request, evaluate in pending:
            yield _run_check(subject, partial(wait_for_result, request, evaluate))
    finally:
        for checker in checkers:
            ray.kill(checker)


def _run_check(subject: str, check: Callable[[], str]) -> CheckResult:
    """Convert the detail that `check` returns, or the error that it raises, into a result."""
    try:
        with unwrap_ray_errors():
            return CheckResult("ok", subject, check())
    except CheckWarning as warning:
        return CheckResult("warn", subject, str(warning))
    except (InputError, WorkerError, OSError) as error:
        return CheckResult("FAIL", subject, str(error).strip().rpartition("\n")[2])


def _check_writable(directory: Directory) -> str:
    file_name, existed = f".doctor-{uuid.uuid4().hex}", directory.local.exists()
    directory.create()
    try:
        directory.write_text(file_name, file_name)
        if download_to_cache((directory / file_name).location).read_text() != file_name:
            raise InputError(f"A file written to {directory} was read back with other content.")
        free_gb = shutil.disk_usage(directory.local).free / 1e9
    finally:
        directory.remove_file(file_name)
        if not existed:
            with suppress(OSError):
                directory.local.rmdir()
    detail = f"{directory} is writable; {free_gb:.0f} GB free at {directory.local}"
    if free_gb < _MIN_FREE_GB:
        raise CheckWarning(detail)
    return detail


def _check_readable(path: str) -> str:
    if not (uri_exists(path) if is_uri(path) else os.access(Path(path).expanduser(), os.R_OK)):
        raise InputError(f"Cannot read {redact_uri(path)}.")
    return f"{redact_uri(path)} is readable"


def _check_default_weights() -> str:
    from huggingface_hub import try_to_load_from_cache

    for name in (DEFAULT_ENCODER, DEFAULT_MODEL):
        if not isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
            raise CheckWarning(f"{name} is not cached. To download it: ticrl cache fetch")
    return f"{DEFAULT_ENCODER} and {DEFAULT_MODEL} are cached"


def _describe_default_pool() -> str:
    pool = plan_pool(ResourceRequest(), task_count=UNLIMITED_COUNT)
    return f"{pool.workers} by default, each with {pool.cpus:g} CPUs and {pool.gpus:g} GPUs"


def _start_checker(node: dict[str, Any], gpus: int) -> Any:
    strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    actor_class = ray.remote(NodeChecker)
    return actor_class.options(num_cpus=0, num_gpus=gpus, scheduling_strategy=strategy).remote()


def _compare_versions(node_versions: dict[str, str]) -> str:
    mismatches = [
        f"{package} is {node_versions[package]}, but {version} on the driver"
        for package, version in get_versions().items()
        if node_versions[package] != version
    ]
    if mismatches:
        raise InputError("; ".join(mismatches))
    return ", ".join(f"{package} {version}" for package, version in node_versions.items())


def _report_unreadable_paths(paths: list[str]) -> str:
    if paths:
        raise CheckWarning(f"cannot read {', '.join(paths)}, so a job on this node would fail")
    return "can read every path"
