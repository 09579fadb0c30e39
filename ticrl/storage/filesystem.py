"""File operations on URIs, through pyarrow's filesystems."""

import errno
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import tenacity
from pyarrow import fs

from ticrl.errors import InputError, RemoteError
from ticrl.storage.artifacts import PARTIAL_SUFFIX
from ticrl.storage.atomic import atomic_replace
from ticrl.storage.uri import redact_uri

type Operation[Result] = Callable[[fs.FileSystem, str], Result]

# These have no directories, and their uploads are atomic.
_OBJECT_STORES = ("s3", "gcs", "abfs")
_DOWNLOAD_THREADS = 16
# The delay doubles after each attempt. The SDKs also retry transient errors within an attempt.
_MAX_ATTEMPTS, _INITIAL_RETRY_DELAY_SECONDS = 4, 1.0


def open_uri(uri: str) -> tuple[fs.FileSystem, str]:
    """Return the filesystem of `uri`, and the path within it."""
    # pyarrow's errors may quote the credentials, so they are never chained.
    try:
        filesystem, path = fs.FileSystem.from_uri(uri)
    except (pa.ArrowException, OSError, ValueError, ImportError) as error:
        is_public = uri == redact_uri(uri)
        reason = error if is_public else "check its scheme, options and percent-encoding"
        raise InputError(f"Cannot open {redact_uri(uri)}: {reason}.") from None
    return filesystem, path.rstrip("/")


_open_bucket = lru_cache(open_uri)


def open_uri_cached(uri: str) -> tuple[fs.FileSystem, str]:
    """Like `open_uri`, with one filesystem per bucket, since opening an S3 URI costs a request."""
    base, separator, query = uri.partition("?")
    scheme, _, remainder = base.partition("://")
    authority, _, path = remainder.partition("/")
    with suppress(InputError):
        filesystem, root = _open_bucket(f"{scheme}://{authority}/{separator}{query}")
        return filesystem, f"{root}/{unquote(path)}".rstrip("/")
    # Raise the error for the whole URI: `authority` may end inside a secret that has a slash.
    return open_uri(uri)


def read_with_retries[Result](uri: str, operation: Operation[Result]) -> Result:
    """Return `operation(filesystem, path)`. `FileNotFoundError` is raised unchanged.

    Other errors of the store are retried, and then raised as `RemoteError`.
    """
    return _run_operation(uri, "read", operation, expected_error=FileNotFoundError)


def require_bucket(uri: str) -> None:
    """Raise if the bucket is missing. Creating a misspelled one could expose the documents."""

    def validate_bucket(filesystem: fs.FileSystem, path: str) -> None:
        if filesystem.type_name not in _OBJECT_STORES:
            return
        # This raises on invalid credentials or an invalid endpoint, but not on a missing bucket.
        if filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True)):
            return
        bucket = path.partition("/")[0]
        # Credentials that are scoped to a prefix have no permission to query the bucket.
        with suppress(OSError):
            if filesystem.get_file_info(bucket).type == fs.FileType.NotFound:
                raise InputError(f"Cannot open {redact_uri(uri)}: there is no bucket {bucket}.")

    _run_operation(uri, "open", validate_bucket)


def get_file_info(uri: str) -> fs.FileInfo:
    return _run_operation(uri, "read", lambda filesystem, path: filesystem.get_file_info(path))


def uri_exists(uri: str) -> bool:
    return bool(get_file_info(uri).type != fs.FileType.NotFound)


def list_modification_times(uri: str) -> dict[str, float]:
    """Return name -> mtime in seconds, by the store's clock, for the files directly in `uri`."""
    entries = _run_operation(uri, "list", _list_files)
    return {name: entry.mtime_ns / 1e9 for name, entry in entries.items()}


def download_file(uri: str, destination: Path) -> None:
    if not get_file_info(uri).is_file:
        raise InputError(f"There is no file at {redact_uri(uri)}.")
    _run_operation(
        uri, "read", lambda filesystem, path: _download_files(filesystem, {destination: path})
    )


def sync_directory(uri: str, mirror: Path, *, skip_existing: bool) -> None:
    """Make the files in `mirror` equal to those at `uri`, without recursing."""

    def sync_files(filesystem: fs.FileSystem, root: str) -> None:
        # Listed first, so that a file that another process adds meanwhile is not deleted as stale.
        local_files = {path for path in mirror.iterdir() if path.is_file()}
        entries = _list_files(filesystem, root)
        remote_files = {mirror / name: entry.path for name, entry in entries.items()}
        needed = remote_files.keys() - (local_files if skip_existing else set())
        _download_files(filesystem, {path: remote_files[path] for path in needed})
        for path in local_files - remote_files.keys():
            # Hidden files are locks and incomplete writes, which are only local.
            if not path.name.startswith("."):
                path.unlink(missing_ok=True)

    _run_operation(uri, "read", sync_files)


def upload_file(source: Path, uri: str, owner_only: bool = False) -> None:
    """Copy `source` to `uri` atomically. With `owner_only`, a `file:` URI gets mode 600."""

    def copy_file(filesystem: fs.FileSystem, path: str) -> None:
        if filesystem.type_name in _OBJECT_STORES:
            fs.copy_files(str(source), path, destination_filesystem=filesystem)
            return
        parent = path.rpartition("/")[0]
        temp_path = f"{parent}/.{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
        filesystem.create_dir(parent)
        try:
            if owner_only and filesystem.type_name == "local":
                Path(temp_path).touch(mode=0o600, exist_ok=False)
            fs.copy_files(str(source), temp_path, destination_filesystem=filesystem)
            filesystem.move(temp_path, path)
        finally:
            with suppress(OSError):
                filesystem.delete_file(temp_path)

    _run_operation(uri, "write", copy_file)


def create_empty_file(uri: str) -> None:
    """Create an empty file at `uri`, or replace it, which updates its mtime."""

    def write_file(filesystem: fs.FileSystem, path: str) -> None:
        if filesystem.type_name not in _OBJECT_STORES:
            filesystem.create_dir(path.rpartition("/")[0])
        filesystem.open_output_stream(path, compression=None).close()

    _run_operation(uri, "write", write_file)


def delete_file(uri: str) -> None:
    """Delete the file at `uri`, if there is one."""

    def delete_existing_file(filesystem: fs.FileSystem, path: str) -> None:
        if filesystem.get_file_info(path).is_file:
            filesystem.delete_file(path)

    _run_operation(uri, "remove", delete_existing_file)


def _run_operation[Result](
    uri: str,
    verb: str,
    operation: Operation[Result],
    expected_error: type[OSError] | tuple[()] = (),
) -> Result:
    """Retry `operation` on I/O errors, except a full disk and `expected_error`."""

    def is_store_error(error: BaseException) -> bool:
        return (
            isinstance(error, pa.ArrowException | OSError)
            and not isinstance(error, expected_error)
            and getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT)
        )

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_store_error),
        stop=tenacity.stop_after_attempt(_MAX_ATTEMPTS),
        wait=tenacity.wait_exponential(_INITIAL_RETRY_DELAY_SECONDS),
        # A new filesystem reads the credentials again, which may have been refreshed.
        before_sleep=lambda _: _open_bucket.cache_clear(),
    )
    try:
        return retrying(lambda: operation(*open_uri_cached(uri)))
    except tenacity.RetryError as error:
        cause = error.last_attempt.exception()
        raise RemoteError(f"Cannot {verb} {redact_uri(uri)}: {cause}") from None


def _list_files(filesystem: fs.FileSystem, root: str) -> dict[str, fs.FileInfo]:
    """Return the complete files directly in `root`, by name."""
    entries = filesystem.get_file_info(fs.FileSelector(root, allow_not_found=True))
    files = {entry.path.removeprefix(root).lstrip("/"): entry for entry in entries if entry.is_file}
    return {
        name: entry
        for name, entry in files.items()
        # An object key may contain `..`, which must not escape the mirror.
        if ".." not in name.split("/") and not name.endswith(PARTIAL_SUFFIX)
    }


def _download_files(filesystem: fs.FileSystem, sources: Mapping[Path, str]) -> None:
    """`sources` maps each local destination to its path in `filesystem`."""

    def copy_file(destination: Path) -> None:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with atomic_replace(destination) as temp_path:
            fs.copy_files(sources[destination], str(temp_path), source_filesystem=filesystem)

    with ThreadPoolExecutor(_DOWNLOAD_THREADS) as executor:
        list(executor.map(copy_file, sources))
