"""Content hashes of input files, cached by file signature."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from ticrl.data.files import (
    UnreadableFileError,
    get_local_path,
    get_remote_entry,
    open_local_copy,
    stat_regular_file,
    wrap_read_errors,
)
from ticrl.data.readers.base import SourceFile
from ticrl.data.readers.table_io import iter_inline_images
from ticrl.parallel import map_threads, split_batches
from ticrl.storage.cache import get_cache_directory
from ticrl.storage.shards import ShardStore
from ticrl.storage.uri import is_uri

_DIGEST_LENGTH = 32
# Timestamps are coarse, so a younger file could change again without changing its signature.
_MIN_FILE_AGE_NS = 2_000_000_000
_FILES_PER_BATCH = 64
_FILES_PER_SHARD = 50_000
_MAX_CONCURRENT_REQUESTS = 16

HashResults = dict[SourceFile, str | UnreadableFileError]


def hash_content(content: Path | bytes) -> str:
    """Return the truncated SHA-256 hex digest of a file or of bytes."""
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]
    with content.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]


def hash_local_file(path: Path) -> str:
    """Like `hash_content`, but each process hashes an unchanged file only once."""
    signature = _get_file_signature(str(path))
    return _hash_file_version(path, signature) if signature else hash_content(path)


@lru_cache(maxsize=1024)
def _hash_file_version(path: Path, _signature: str) -> str:
    return hash_content(path)


def hash_files(files: Sequence[SourceFile]) -> HashResults:
    """Return each file's digest or read error. Files with a cached digest are not opened."""
    is_remote = any(is_uri(file.location) for file in files)
    thread_count = _MAX_CONCURRENT_REQUESTS if is_remote else None
    cache_keys = _build_cache_keys(files, thread_count or 1)
    store = ShardStore(get_cache_directory("digests"))
    results = _load_digests(store, cache_keys)
    uncached_files = [file for file in files if file not in results]
    for shard_files in split_batches(uncached_files, _FILES_PER_SHARD):
        new_results = _compute_digests(shard_files, thread_count)
        _save_digests(store, cache_keys, new_results)
        results |= new_results
    return results


def _build_cache_keys(files: Sequence[SourceFile], thread_count: int) -> dict[SourceFile, str]:
    """Return the digest cache key of each file that has a reliable signature."""

    def get_signatures(locations: Sequence[str]) -> dict[str, str | None]:
        return {location: _get_file_signature(location) for location in locations}

    batches = split_batches(list(dict.fromkeys(file.location for file in files)), _FILES_PER_BATCH)
    signatures: dict[str, str | None] = {}
    for batch_signatures in map_threads(get_signatures, batches, thread_count):
        signatures |= batch_signatures
    return {
        file: hash_content(f"{signature} {file.row_index}".encode())
        for file in files
        if (signature := signatures[file.location])
    }


def _get_file_signature(location: str) -> str | None:
    """Return a string that changes whenever the file does, or None if none is reliable."""
    try:
        if (path := get_local_path(location)) is not None:
            status = stat_regular_file(path)
            # Unlike mtime, ctime cannot be restored by `cp -p` or rsync.
            change_time_ns = max(status.st_ctime_ns, status.st_mtime_ns)
            metadata = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        elif not (entry := get_remote_entry(location)).is_file:
            return None
        else:
            change_time_ns, metadata = entry.mtime_ns, entry.size
    except (OSError, UnicodeError, UnreadableFileError):
        return None
    is_reliable = change_time_ns and change_time_ns < time.time_ns() - _MIN_FILE_AGE_NS
    return ascii((location, change_time_ns, metadata)) if is_reliable else None


def _load_digests(store: ShardStore, cache_keys: dict[SourceFile, str]) -> HashResults:
    missing_indices = set(store.find_missing(list(cache_keys.values())).tolist())
    cached_files = [file for index, file in enumerate(cache_keys) if index not in missing_indices]
    if not cached_files:
        return {}
    encoded = store.get_column("digest", [cache_keys[file] for file in cached_files])[:]
    digests = encoded.view(f"S{_DIGEST_LENGTH}").ravel().astype(str).tolist()
    return dict(zip(cached_files, digests, strict=True))


def _save_digests(
    store: ShardStore, cache_keys: dict[SourceFile, str], results: HashResults
) -> None:
    digests = {
        cache_keys[file]: result
        for file, result in results.items()
        if file in cache_keys and isinstance(result, str)
    }
    if digests:
        encoded = np.frombuffer("".join(digests.values()).encode(), np.uint8)
        store.add(list(digests), {"digest": encoded.reshape(-1, _DIGEST_LENGTH)})


def _compute_digests(files: Sequence[SourceFile], thread_count: int | None) -> HashResults:
    results: HashResults = {}
    batches = split_batches([file for file in files if file.row_index is None], _FILES_PER_BATCH)
    for batch_results in map_threads(_hash_batch, batches, thread_count):
        results |= batch_results
    inline_rows: dict[str, set[int]] = defaultdict(set)
    for location, row_index in files:
        if row_index is not None:
            inline_rows[location].add(row_index)
    for location, row_indices in inline_rows.items():
        for row_index, image in enumerate(iter_inline_images(location)):
            if row_index in row_indices:
                results[SourceFile(location, row_index)] = hash_content(image)
    return results


def _hash_batch(files: Iterable[SourceFile]) -> HashResults:
    results: HashResults = {}
    for file in files:
        try:
            with wrap_read_errors(file.location), open_local_copy(file.location, keep=True) as path:
                results[file] = hash_content(path)
        except UnreadableFileError as error:
            results[file] = error
    return results
