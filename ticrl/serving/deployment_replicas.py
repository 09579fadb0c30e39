"""The replicas of a deployed model on Ray Serve, which predict uploads in shared batches."""

import asyncio
import json
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import ray
import torch
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from ticrl.console import log_message
from ticrl.data.decoders.factory import open_decoder
from ticrl.data.files import ReadErrorCode, UnreadableFileError, wrap_read_errors
from ticrl.inference.predictor import Predictor
from ticrl.models.device import configure_malloc
from ticrl.runtime.log_filter import are_ray_logs_enabled
from ticrl.runtime.ray_compat import bind_replica_server_to_node_address
from ticrl.runtime.resources import WorkerPoolSpec
from ticrl.runtime.session import require_ray
from ticrl.serving.deployment_app import BackendError, FileResult
from ticrl.serving.deployment_config import DeploymentConfig

# A file that crashes its decoder would otherwise kill replicas forever.
_MAX_ATTEMPTS = 3
_BATCH_WAIT_SECONDS = 0.005
# The controller replaces a dead replica at its next health check.
_HEALTH_CHECK_PERIOD_SECONDS = 2


def predict_uploads(
    predictor: Predictor, contents: Sequence[bytes], max_pages: int
) -> list[FileResult]:
    """Return one result for each file in `contents`. A rejected file does not affect the others."""
    results: list[Any] = [_find_header_error(content, max_pages) or [] for content in contents]
    files = [(str(index), contents[index]) for index, result in enumerate(results) if not result]
    # One table for the batch: converting one per file would cost more than a small model does.
    batch = predictor.predict_files(files)
    for row in json.loads(batch.predictions.to_json(orient="records")):
        results[int(row.pop("path"))].append(row)
    skipped = zip(batch.error_codes.values(), batch.skipped.to_numpy(), strict=True)
    for code, (name, reason) in skipped:
        results[int(name)] = UnreadableFileError(code, reason)
    return results


class ModelReplica:
    """A Serve deployment that holds one copy of the model."""

    def __init__(
        self, predictor_ref: Any, max_batch_size: int, max_pages: int, thread_count: int
    ) -> None:
        bind_replica_server_to_node_address()
        configure_malloc()
        torch.set_num_threads(thread_count)
        predictor: Predictor = ray.get(predictor_ref)
        # A replica that cannot run the model fails here, before it receives a request.
        predictor.predict(np.indices((64, 64)).prod(0).astype(np.uint8))

        @serve.batch(
            max_batch_size=max_batch_size,
            batch_wait_timeout_s=_BATCH_WAIT_SECONDS,
            max_concurrent_batches=2,
        )
        async def predict_batch(contents: list[bytes]) -> list[FileResult]:
            return await asyncio.to_thread(predict_uploads, predictor, contents, max_pages)

        self._predict_batch = predict_batch
        self._predictor, self._max_pages = predictor, max_pages

    async def predict_file(self, content: bytes) -> FileResult:
        try:
            result: FileResult = await self._predict_batch(content)
        except Exception:
            # Serve raises one file's exception in every request of its batch.
            (result,) = await asyncio.to_thread(
                predict_uploads, self._predictor, [content], self._max_pages
            )
        return result


@dataclass(frozen=True)
class ReplicaPool:
    """The `Backend` for the Serve application `name`."""

    name: str
    handle: DeploymentHandle[Any]
    last_attempt_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Separates a file that kills replicas from the requests that were batched with it."""

    async def predict_file(self, content: bytes) -> FileResult:
        # Serve does not resend a request that a replica has accepted.
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            try:
                async with self.last_attempt_lock if attempt == _MAX_ATTEMPTS else nullcontext():
                    result: FileResult = await self.handle.remote(content)
            except (RayTaskError, RayServeException) as error:
                log_message("A prediction failed:", *str(error).splitlines())
                raise BackendError("The prediction failed. See the server's log.") from None
            except RayError:
                continue
            return result
        raise BackendError(f"A replica died in each of {_MAX_ATTEMPTS} attempts.")

    def count_replicas(self) -> int:
        try:
            application = serve.status().applications.get(self.name)
        except RayError:
            return 0
        deployments = application.deployments.values() if application else ()
        return sum(
            count
            for deployment in deployments
            for state, count in deployment.replica_states.items()
            if state == "RUNNING"
        )


@contextmanager
def start_replicas(
    name: str, predictor: Predictor, config: DeploymentConfig, pool: WorkerPoolSpec
) -> Iterator[ReplicaPool]:
    """Run the Serve application `name` for the block. It replaces an earlier one of that name.

    It has no route, so a Serve proxy that already runs on the cluster does not expose it.
    """
    require_ray()
    deployment = serve.deployment(
        ModelReplica,
        num_replicas=pool.workers,
        ray_actor_options={"num_cpus": pool.cpus, "num_gpus": pool.gpus},
        max_ongoing_requests=config.max_requests_per_replica,
        max_constructor_retry_count=_MAX_ATTEMPTS,
        health_check_period_s=_HEALTH_CHECK_PERIOD_SECONDS,
        graceful_shutdown_wait_loop_s=0.1,
        logging_config={"enable_access_log": False},
    )
    # By reference, because the controller stores the arguments in each of its checkpoints.
    application = deployment.bind(
        ray.put(predictor), config.max_batch_size, config.max_pages, math.ceil(pool.cpus)
    )
    del predictor
    if not are_ray_logs_enabled():
        logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
    serve.start(proxy_location="Disabled")
    try:
        serve.delete(name)
        handle = serve.run(application, name=name, route_prefix=None)
        yield ReplicaPool(name, handle.options(method_name="predict_file"))
    finally:
        serve.delete(name)
        status = serve.status()
        # An instance with a proxy was started by another program.
        if not (status.applications or status.proxies):
            serve.shutdown()


def _find_header_error(content: bytes, max_pages: int) -> UnreadableFileError | None:
    """Return the reason to reject the file `content` before any page is decoded."""
    try:
        with wrap_read_errors("the file"), open_decoder(content) as decoder:
            page_count = decoder.page_count
    except UnreadableFileError as error:
        return UnreadableFileError(error.code, error.reason)
    if page_count <= max_pages:
        return None
    reason = f"too many pages: {page_count:,} is over the limit of {max_pages:,} pages a file"
    return UnreadableFileError(ReadErrorCode.TOO_MANY_PAGES, reason)
