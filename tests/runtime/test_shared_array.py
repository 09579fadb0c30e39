import tracemalloc

import numpy as np
import pytest
import ray

from ticrl.runtime import shared_array
from ticrl.runtime.shared_array import share_array
from ticrl.storage.shards import ShardedArray

pytestmark = pytest.mark.usefixtures("ray_cluster")


@pytest.mark.parametrize("row_count", [0, 1, 7, 23])
def test_worker_reads_same_rows(row_count, monkeypatch):
    monkeypatch.setattr(shared_array, "_SHARD_BYTES", 7 * 48)
    rng = np.random.default_rng(row_count)
    expected = rng.integers(0, 256, (row_count, 4, 4, 3), np.uint8)
    indices = rng.permutation(row_count)
    view = share_array(expected).select_rows(indices)
    np.testing.assert_array_equal(view[:], expected[indices])
    actual = ray.get(ray.remote(lambda array: array[:]).remote(view))
    np.testing.assert_array_equal(actual, expected[indices])


def test_driver_holds_one_shard_and_serializes_only_references(monkeypatch):
    monkeypatch.setattr(shared_array, "_SHARD_BYTES", 1 << 20)
    # 64 MiB of pages that are created on each read.
    source = ShardedArray.from_array(np.broadcast_to(np.uint8(7), (1024, 256, 256)))
    tracemalloc.start()
    try:
        shared = share_array(source)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8 << 20
    assert (shared[-1:] == 7).all()
    reference = ray.put(shared)
    locations = ray.experimental.get_local_object_locations([reference])
    assert locations[reference]["object_size"] < 1 << 20
