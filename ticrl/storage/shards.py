"""A key-value store of array rows, in immutable, memory-mapped Arrow shards."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ticrl.console import log_message
from ticrl.storage.checksums import compute_checksum, verify_file
from ticrl.storage.directory import Directory

Keys = Sequence[str] | NDArray[Any]

_KEY_COLUMN = "key"
# Files with other names have no checksum, and are ignored.
_SHARD_NAME = re.compile(r"xxh3-(?P<checksum>[0-9a-f]{32})\.arrow")


class ShardedArray:
    """A lazy view whose row `i` is `shards[shard_indices[i]][row_indices[i]]`."""

    def __init__(
        self,
        shards: Sequence[NDArray[Any]],
        shard_indices: NDArray[np.intp],
        row_indices: NDArray[np.intp],
    ) -> None:
        self._shards, self._shard_indices, self._row_indices = shards, shard_indices, row_indices

    @classmethod
    def from_array(cls, array: NDArray[Any]) -> "ShardedArray":
        return cls([array], np.zeros(len(array), np.intp), np.arange(len(array)))

    def __len__(self) -> int:
        return len(self._row_indices)

    def __getitem__(self, indices: NDArray[np.integer] | slice) -> NDArray[Any]:
        shard_indices, row_indices = self._shard_indices[indices], self._row_indices[indices]
        first_shard = self._shards[0]
        output = np.empty((len(row_indices), *first_shard.shape[1:]), first_shard.dtype)
        order = np.argsort(shard_indices, kind="stable")
        used_shards, starts = np.unique(shard_indices[order], return_index=True)
        groups = np.split(order, starts)[1:]
        for shard_index, output_indices in zip(used_shards.tolist(), groups, strict=True):
            output[output_indices] = self._shards[shard_index][row_indices[output_indices]]
        return output

    def select_rows(self, indices: NDArray[np.integer]) -> "ShardedArray":
        """Return a view of the rows at `indices`, without reading them."""
        return ShardedArray(self._shards, self._shard_indices[indices], self._row_indices[indices])


class ShardStore:
    """Each shard is named by its checksum, which also makes concurrent writers safe.

    A corrupt shard is deleted when the store is opened. Its keys are then missing, so the caller
    computes them again.
    """

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        directory.sync_from_remote(immutable=True)
        file_names = sorted(path.name for path in directory.local.glob("*.arrow"))
        self._shards = [shard for shard in map(self._open_shard, file_names) if shard]

    def find_missing(self, keys: Keys) -> NDArray[np.intp]:
        """Return the index in `keys` of the first occurrence of each key that is not stored."""
        is_missing = self._find_rows(keys) < 0
        return np.flatnonzero(is_missing & ~pd.Series(keys, dtype="str").duplicated().to_numpy())

    def add(self, keys: Keys, columns: Mapping[str, NDArray[Any]]) -> None:
        """Write one shard. Each column has one row per key, and at least two dimensions."""
        # Arrow needs canonical strides, which a contiguous array with one row may lack.
        tensors = {
            name: pa.FixedShapeTensorArray.from_numpy_ndarray(values.ravel().reshape(values.shape))
            for name, values in columns.items()
        }
        batch = pa.record_batch({_KEY_COLUMN: pa.array(keys, pa.string()), **tensors})
        stream = pa.BufferOutputStream()
        with pa.ipc.new_file(stream, batch.schema) as writer:
            writer.write_batch(batch)
        content = stream.getvalue()
        file_name = f"xxh3-{compute_checksum(content)}.arrow"
        # If the cache is cleared during the write, this shard stays in memory.
        with suppress(FileNotFoundError), self._directory.atomic_write(file_name) as path:
            path.write_bytes(content)
        self._shards.append(self._open_shard(file_name) or _get_columns(batch))

    def get_column(self, name: str, keys: Keys) -> ShardedArray:
        rows = self._find_rows(keys)
        if missing_count := (rows < 0).sum():
            raise KeyError(f"{missing_count} of {len(rows)} keys are not in {self._directory}")
        starts = np.cumsum([0, *(len(shard[_KEY_COLUMN]) for shard in self._shards)])
        shard_indices = np.searchsorted(starts, rows, side="right") - 1
        arrays = [shard[name].to_numpy_ndarray() for shard in self._shards]
        return ShardedArray(arrays, shard_indices, rows - starts[shard_indices])

    def _open_shard(self, file_name: str) -> Mapping[str, Any] | None:
        """Return the shard's columns, or None if it is corrupt, deleted or has no checksum."""
        if not (match := _SHARD_NAME.fullmatch(file_name)):
            return None
        path = self._directory.local / file_name
        with suppress(FileNotFoundError):
            if verify_file(path, match["checksum"]):
                with pa.memory_map(str(path)) as source:
                    return _get_columns(pa.ipc.open_file(source).get_batch(0))
            log_message(f"Cache file {self._directory / file_name} is corrupt. Rebuilding it.")
            self._directory.remove_file(file_name)
        return None

    def _find_rows(self, keys: Keys) -> NDArray[np.intp]:
        """Return each key's row in the concatenation of all shards, or -1."""
        stored_keys = pa.chunked_array([shard[_KEY_COLUMN] for shard in self._shards], pa.string())
        rows = pc.index_in(pa.array(keys, pa.string()), value_set=stored_keys)
        return np.asarray(rows.fill_null(-1), dtype=np.intp)


def _get_columns(batch: pa.RecordBatch) -> Mapping[str, Any]:
    return dict(zip(batch.schema.names, batch.columns, strict=True))
