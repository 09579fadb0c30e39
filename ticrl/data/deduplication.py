"""Group exact copies and rescans of pages.

The ID of a group is the lowest index among its members.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ticrl.console import show_progress
from ticrl.data.fingerprints import is_near_duplicate
from ticrl.data.hashing import hash_content
from ticrl.data.page_cache import DECODER_VERSION, PageCache
from ticrl.data.splits import IndexArray
from ticrl.parallel import map_threads
from ticrl.random_streams import create_rng
from ticrl.storage.cache import load_or_compute_array
from ticrl.storage.shards import ShardedArray

# Increment this when the same pages would be grouped differently.
_SEARCH_VERSION = 1
_PAIRS_PER_BATCH = 64
_NEIGHBOR_COUNT = 3
_MIN_SIMILARITY = 0.7
_LEAF_SIZE = 512
_TREE_COUNT = 16


def find_duplicate_groups(
    cache: PageCache, keys: Sequence[str]
) -> tuple[IndexArray, NDArray[np.bool_]]:
    """Return the duplicate group ID of each page in `keys`, and whether the page is blank."""
    group_ids, is_blank = load_or_compute_array(
        f"duplicates-{DECODER_VERSION}-{_SEARCH_VERSION}",
        hash_content(" ".join(keys).encode()),
        lambda: np.stack(_search_duplicates(cache, keys)),
    )
    return group_ids, is_blank.astype(bool)


def find_first_equal_index(values: "NDArray[Any] | pd.Series[Any]") -> IndexArray:
    """Return, for each element of `values`, the index of the first equal element."""
    codes, _ = pd.factorize(values)
    return np.unique(codes, return_index=True)[1][codes]


def find_connected_components(
    node_count: int, sources: IndexArray, targets: IndexArray
) -> IndexArray:
    """Return the group ID of each node, for undirected edges between `sources` and `targets`."""
    # Imported here, so that commands that load no dataset do not import SciPy.
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(sources)), (sources, targets)), shape=(node_count, node_count))
    _, components = csgraph.connected_components(graph, directed=False)
    # `split_groups` indexes its permutation by group ID, so SciPy's IDs would change the split.
    return find_first_equal_index(components)


def find_candidate_pairs(descriptors: NDArray[np.float32], cluster_ids: IndexArray) -> IndexArray:
    """Pair each of `descriptors` with its nearest neighbors in other clusters, in O(n log n).

    Return unique index pairs of shape [pair_count, 2].
    """
    neighbors = np.full((len(descriptors), _NEIGHBOR_COUNT), -1)
    scores = np.zeros((len(descriptors), _NEIGHBOR_COUNT), np.float32)
    for queries, candidates in _iter_search_blocks(descriptors):
        similarity = descriptors[queries] @ descriptors[candidates].T
        similarity[cluster_ids[queries, None] == cluster_ids[candidates]] = 0
        for _ in range(_NEIGHBOR_COUNT):
            best_columns = similarity.argmax(axis=1)
            best_scores = similarity[np.arange(len(queries)), best_columns]
            similarity[np.arange(len(queries)), best_columns] = 0
            worst_slots = scores[queries].argmin(axis=1)
            is_better = best_scores > np.maximum(scores[queries, worst_slots], _MIN_SIMILARITY)
            if not is_better.any():
                break
            is_better &= (neighbors[queries] != candidates[best_columns, None]).all(axis=1)
            slots = queries[is_better], worst_slots[is_better]
            neighbors[slots] = candidates[best_columns[is_better]]
            scores[slots] = best_scores[is_better]
    is_filled = neighbors >= 0
    pairs = np.stack([np.nonzero(is_filled)[0], neighbors[is_filled]], axis=1)
    return np.unique(np.sort(pairs, axis=1), axis=0)


def _iter_search_blocks(
    descriptors: NDArray[np.float32],
) -> Iterator[tuple[IndexArray, IndexArray]]:
    """Yield (query indices, candidate indices).

    Small inputs are searched exhaustively, and large ones in the leaves of random projection trees.
    """
    count, dimension = descriptors.shape
    indices = np.arange(count)
    if count <= _LEAF_SIZE * _TREE_COUNT:
        for start in range(0, count, _LEAF_SIZE):
            yield indices[start : start + _LEAF_SIZE], indices
        return
    rng = create_rng("duplicate_search", 0)
    depth = int(np.ceil(np.log2(count / _LEAF_SIZE)))
    for _ in range(_TREE_COUNT):
        leaves = [indices]
        for projection in rng.standard_normal((depth, dimension), np.float32) @ descriptors.T:
            ordered = (leaf[np.argpartition(projection[leaf], len(leaf) // 2)] for leaf in leaves)
            leaves = [half for leaf in ordered for half in np.split(leaf, [len(leaf) // 2])]
        yield from zip(leaves, leaves, strict=True)


def _search_duplicates(
    cache: PageCache, keys: Sequence[str]
) -> tuple[IndexArray, NDArray[np.bool_]]:
    descriptors, pixels = cache.get_column("outline", keys)[:], cache.get_column("pixels", keys)
    is_blank = np.count_nonzero(descriptors, axis=1) == 0
    # Blank pages match by key only. Matching pixels would connect all files with a blank page.
    first_copies = np.where(
        is_blank,
        find_first_equal_index(np.array(keys, object)),
        find_first_equal_index(cache.get_column("checksum", keys)[:].ravel()),
    )
    indices = np.arange(len(keys))
    group_ids = indices
    queries = np.flatnonzero((first_copies == indices) & ~is_blank)
    edges = np.stack([indices, first_copies], axis=1)
    while True:
        pairs = find_candidate_pairs(descriptors[queries].astype(np.float32), group_ids[queries])
        matches = _filter_near_duplicates(queries[pairs], pixels)
        edges = np.concatenate([edges, matches])
        group_ids = find_connected_components(len(keys), *edges.T)
        if not len(matches):
            return group_ids, is_blank
        # A page can have more than `_NEIGHBOR_COUNT` rescans, so matched pages are searched again.
        queries = np.unique(edges[len(keys) :])


def _filter_near_duplicates(pairs: IndexArray, pixels: ShardedArray) -> IndexArray:
    def compare_batch(batch: IndexArray) -> list[bool]:
        return list(map(is_near_duplicate, pixels[batch[:, 0]], pixels[batch[:, 1]]))

    if not len(pairs):
        return pairs
    is_match: list[bool] = []
    batches = np.array_split(pairs, len(pairs) // _PAIRS_PER_BATCH + 1)
    with show_progress("Comparing similar pages", len(pairs)) as advance:
        for results in map_threads(compare_batch, batches):
            is_match += results
            advance(len(results))
    return pairs[is_match]
