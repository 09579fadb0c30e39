"""A fault-tolerant parallel map on a Ray Data actor pool."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa
import ray

from ticrl.runtime.resources import WorkerPoolSpec
from ticrl.runtime.session import require_ray

# Ray's default retries an item forever, even one that kills every actor.
_MAX_TASK_RETRIES = 3
# With one task per actor the utilization is at most 1, so Ray's default of 1.75 is unreachable.
_UPSCALING_UTILIZATION = 0.75


def map_on_actors[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], pool: WorkerPoolSpec
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in completion order. Retry items whose actor died.

    `function` is put into the object store once, so the actors on a node share its arrays.
    """
    require_ray()
    blocks: list[Any] = [ray.put(_encode_block(item)) for item in items]
    if not blocks:
        return
    actor_count = min(pool.workers, len(blocks))
    dataset = ray.data.from_arrow_refs(blocks)
    dataset.context.autoscaling_config.actor_pool_util_upscaling_threshold = _UPSCALING_UTILIZATION
    results = dataset.map_batches(
        _MapActor,
        # In a list, so that Ray passes the reference instead of resolving it.
        fn_constructor_args=([ray.put(function)],),
        batch_size=1,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(
            # A pool that cannot shrink stalls when a node fails.
            min_size=1,
            initial_size=actor_count,
            max_size=actor_count,
            # Balances items of unequal duration.
            max_tasks_in_flight_per_actor=1,
        ),
        num_cpus=pool.cpus,
        num_gpus=pool.gpus,
        max_task_retries=_MAX_TASK_RETRIES,
    )
    for block in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        yield from _decode_block(block)


class _MapActor:
    def __init__(self, function_refs: list[Any]) -> None:
        self._function: Callable[[Any], Any] = ray.get(function_refs[0])

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        for item in _decode_block(block):
            yield _encode_block(self._function(item))


def _encode_block(value: object) -> pa.Table:
    return pa.table({"value": pa.array([pickle.dumps(value)], pa.large_binary())})


def _decode_block(block: pa.Table) -> Iterator[Any]:
    return (pickle.loads(cell.as_buffer()) for cell in block["value"])
