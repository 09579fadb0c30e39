"""Parallel map on a thread pool. `ticrl.runtime.context.RayContext.mapper` scales it out to Ray."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import loky

Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[Any]]
"""`mapper(function, batches)`. Both must be picklable, and results may arrive in any order."""

_MAX_PENDING_PER_THREAD = 2


def get_cpu_count() -> int:
    """Return the usable CPUs, limited by affinity, cgroup quota and `LOKY_MAX_CPU_COUNT`."""
    return int(loky.cpu_count())


def split_batches[Item](items: Sequence[Item], batch_size: int) -> list[Sequence[Item]]:
    return [items[start : start + batch_size] for start in range(0, len(items), batch_size)]


def map_threads[Batch, Result](
    function: Callable[[Batch], Result], batches: Iterable[Batch], thread_count: int | None = None
) -> Iterator[Result]:
    """Yield `function(batch)` for each batch, in order. Default `thread_count`: one per CPU.

    Unlike `Executor.map`, this reads `batches` lazily, which bounds the memory of pending results.
    """
    thread_count = thread_count or get_cpu_count()
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(thread_count) as executor:
        try:
            for batch in batches:
                pending.append(executor.submit(function, batch))
                if len(pending) > _MAX_PENDING_PER_THREAD * thread_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()
