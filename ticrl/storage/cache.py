"""The cache of decoded pages and extracted features, shared between runs."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_cache_path

from ticrl.errors import InputError
from ticrl.storage.directory import Directory, get_mirror_root
from ticrl.storage.uri import is_uri


def get_cache_root() -> Directory:
    """Return a subdirectory of `TICRL_CACHE`, which itself may hold other files or be shared."""
    root = Directory(os.environ.get("TICRL_CACHE") or user_cache_path("ticrl")) / "store"
    return Directory(root.location, private_root=root.local)


def get_cache_directory(name: str) -> Directory:
    root = get_cache_root()
    if not is_uri(root.location):
        root.create()
    return root / name


def validate_cache() -> None:
    """Raise `InputError` unless the cache is writable. Call it before any work."""
    try:
        get_cache_root().validate_writable()
    except InputError as error:
        reason = str(error).removesuffix(".")
        raise InputError(f"{reason}. Set TICRL_CACHE to a writable directory or URI.") from None


def load_or_compute_array(name: str, key: str, compute: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    """Return the array `key` of the cache `name`. Call `compute` if it is missing or corrupt."""
    from ticrl.storage.shards import ShardStore

    store = ShardStore(get_cache_directory(name) / key)
    if len(store.find_missing([key])):
        store.add([key], {"array": compute()[None]})
    (array,) = store.get_column("array", [key])[:]
    return np.asarray(array)


def get_cache_sizes() -> dict[str, int]:
    """Return location -> size in bytes, for each top-level entry of the cache and the mirrors."""
    from pyarrow import fs

    sizes: Counter[str] = Counter()
    for directory, filesystem, root in _iter_existing_roots():
        for entry in filesystem.get_file_info(fs.FileSelector(root, recursive=True)):
            if entry.is_file:
                name = entry.path.removeprefix(root).lstrip("/").partition("/")[0]
                sizes[str(directory / name)] += entry.size
    return dict(sorted(sizes.items()))


def clear_cache() -> None:
    for _, filesystem, root in _iter_existing_roots():
        filesystem.delete_dir(root)


def _iter_existing_roots() -> Iterator[tuple[Directory, Any, str]]:
    """Yield (directory, filesystem, path) for the cache root and the mirror root."""
    from ticrl.storage.filesystem import open_uri

    for directory in (get_cache_root(), Directory(get_mirror_root())):
        location = directory.location
        uri = location if is_uri(location) else directory.local.resolve().as_uri()
        filesystem, root = open_uri(uri)
        if filesystem.get_file_info(root).type.name == "Directory":
            yield directory, filesystem, root
