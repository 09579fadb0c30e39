"""Arrays in Ray's object store, which all processes on a node read without a copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

from ticrl.models.spec import ArraySource
from ticrl.runtime.session import require_ray
from ticrl.storage.shards import ShardedArray

_SHARD_BYTES = 64 << 20


def share_array(source: ArraySource) -> ShardedArray:
    """Copy `source` to the object store, with one shard at a time on the driver's heap.

    Ray serializes the result as references. It is valid until the session ends.
    """
    require_ray()
    rows_per_shard = max(1, _SHARD_BYTES // max(1, source[:1].nbytes))
    shard_refs = [
        ray.put(source[start : start + rows_per_shard])
        for start in range(0, max(1, len(source)), rows_per_shard)
    ]
    shard_indices, row_indices = np.divmod(np.arange(len(source)), rows_per_shard)
    return ShardedArray(_ObjectStoreShards(shard_refs), shard_indices, row_indices)


class _ObjectStoreShards(Sequence[NDArray[Any]]):
    """Maps each shard into the process when it is first read."""

    def __init__(self, shard_refs: list[Any]) -> None:
        self._shard_refs = shard_refs
        self._mapped_shards: dict[int, NDArray[Any]] = {}

    def __len__(self) -> int:
        return len(self._shard_refs)

    def __getitem__(self, index: Any) -> Any:
        if index not in self._mapped_shards:
            self._mapped_shards[index] = ray.get(self._shard_refs[index])
        return self._mapped_shards[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._shard_refs,)
