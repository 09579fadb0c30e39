"""A command's Ray connection and resource request."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Self

from ticrl.config_base import validate_config
from ticrl.parallel import Mapper, get_cpu_count, map_threads
from ticrl.runtime.environment import get_job_address
from ticrl.runtime.resources import ResourceRequest, WorkerPoolSpec

# Decoding holds the GIL for about a third of its time, so threads saturate at three CPUs. Local
# actors are used only with twice as many, and with enough batches to amortize Ray's startup.
_MIN_CPUS_FOR_LOCAL_ACTORS = 6
_MIN_BATCHES_FOR_LOCAL_ACTORS = 256
# Beyond this, the driver cannot write the cache as fast as the actors decode.
_MAX_LOCAL_ACTORS = 16


class RayContext:
    """Imports and starts or joins Ray on first use, so that in-process work runs without it."""

    def __init__(
        self,
        address: str | None = None,
        workers: int | None = None,
        cpus_per_worker: float | None = None,
        gpus_per_worker: float | None = None,
    ) -> None:
        self._address = address
        self.resources = validate_config(
            ResourceRequest, {"workers": workers, "cpus": cpus_per_worker, "gpus": gpus_per_worker}
        )
        self._session = ExitStack()
        self._is_connected = False

    def __enter__(self) -> Self:
        if self.on_cluster or self.resources != ResourceRequest():
            # Fail on an invalid address or an unsatisfiable request before any work starts.
            with ExitStack() as cleanup:
                cleanup.push(self)
                self.plan_pool(self.resources.workers or 1, use_gpus=bool(self.resources.gpus))
                cleanup.pop_all()
        return self

    def __exit__(self, *exc_info: Any) -> None:
        self._is_connected = False
        self._session.__exit__(*exc_info)

    @property
    def on_cluster(self) -> bool:
        return bool(self._address or get_job_address())

    @property
    def is_ray_initialized(self) -> bool:
        """Whether this process is connected, through this context or through its caller."""
        return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())

    @property
    def mapper(self) -> Mapper:
        """The mapper for decoding: actors on a cluster or for a large input, else threads."""
        return self._map_batches

    def connect(self) -> None:
        from ticrl.runtime.session import ray_session

        if not self._is_connected:
            self._session.enter_context(ray_session(self._address))
            self._is_connected = True

    def disconnect(self) -> None:
        self.__exit__(None, None, None)

    def plan_pool(self, task_count: int, *, use_gpus: bool = True) -> WorkerPoolSpec:
        """Connect, and size a pool for `task_count` tasks."""
        from ticrl.runtime.nodes import plan_pool

        self.connect()
        request = self.resources if use_gpus else self.resources.model_copy(update={"gpus": 0.0})
        return plan_pool(request, task_count=task_count)

    def _map_batches(self, function: Callable[[Any], Any], batches: Sequence[Any]) -> Iterator[Any]:
        if self.on_cluster:
            max_actors = len(batches)
        elif self._should_use_local_actors(len(batches)):
            max_actors = min(get_cpu_count(), _MAX_LOCAL_ACTORS)
        else:
            return map_threads(function, batches)

        from ticrl.runtime.actor_map import map_on_actors

        return map_on_actors(function, batches, self.plan_pool(max_actors, use_gpus=False))

    def _should_use_local_actors(self, batch_count: int) -> bool:
        return (
            batch_count >= _MIN_BATCHES_FOR_LOCAL_ACTORS
            and get_cpu_count() >= _MIN_CPUS_FOR_LOCAL_ACTORS
            # The caller may be connected to a cluster whose other nodes cannot read local files.
            and not (self.is_ray_initialized and len(sys.modules["ray"].nodes()) > 1)
        )
