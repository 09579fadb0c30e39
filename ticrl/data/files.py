"""List and open input files. A location is a local path or a URI."""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote

from ticrl.errors import InputError, escape_control_characters
from ticrl.storage.artifacts import RUN_MARKER
from ticrl.storage.uri import is_uri, join_uri, redact_uri

_IGNORED_FILES = {".ds_store", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", RUN_MARKER}
_IGNORED_FILE_PREFIXES = ("._", ".git")
_IGNORED_DIRECTORIES = {"__macosx", "@eadir", "$recycle.bin", "system volume information"}
# These describe the machine or a network filesystem, so skipping the file would lose valid data.
_SYSTEM_ERRNOS = {
    errno.ECONNABORTED,
    errno.ECONNRESET,
    errno.EDQUOT,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.EMFILE,
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.ENFILE,
    errno.ENOMEM,
    errno.ENOSPC,
    errno.ENOTCONN,
    errno.ESTALE,
    errno.ETIMEDOUT,
}


class ReadErrorCode(StrEnum):
    """The cause of an `UnreadableFileError`. The value is the error's default `reason`."""

    NOT_FOUND = "file not found"
    PERMISSION_DENIED = "permission denied"
    NOT_A_FILE = "not a file"
    IO_ERROR = "input/output error"
    EMPTY = "empty file"
    CORRUPT = "damaged or cut-off"
    ENCRYPTED = "encrypted PDF"
    UNSUPPORTED = "unsupported"
    TOO_LARGE = "too large"
    TOO_MANY_PAGES = "too many pages"


class UnreadableFileError(InputError):
    """One file cannot be read. Callers skip the file and continue.

    `code` is for comparisons. `reason` is the text for users, which `skipped.csv` lists.
    """

    def __init__(
        self, code: ReadErrorCode, reason: str | None = None, location: str = "the file"
    ) -> None:
        # Unpickling calls the constructor with these arguments.
        super().__init__(code, reason, location)
        self.code = code
        self.reason = reason or code.value
        self.location = location

    def __str__(self) -> str:
        return escape_control_characters(f"Cannot read {redact_uri(self.location)}: {self.reason}.")


@contextmanager
def wrap_read_errors(location: str) -> Iterator[None]:
    """Reraise I/O and decoding errors as an `UnreadableFileError` for `location`.

    An error that the file did not cause is a plain `InputError`, which stops the command.
    """
    try:
        yield
    except UnreadableFileError as error:
        raise UnreadableFileError(error.code, error.reason, location) from error
    except FileNotFoundError as error:
        raise UnreadableFileError(ReadErrorCode.NOT_FOUND, location=location) from error
    except OSError as error:
        is_denied = isinstance(error, PermissionError)
        code = ReadErrorCode.PERMISSION_DENIED if is_denied else ReadErrorCode.IO_ERROR
        reason = os.strerror(error.errno).lower() if error.errno else str(error)
        if error.errno in _SYSTEM_ERRNOS:
            raise InputError(f"Cannot read {redact_uri(location)}: {reason}.") from error
        raise UnreadableFileError(code, reason, location) from error


def find_files(locations: Sequence[str]) -> list[str]:
    """Return the files in `locations`, with directories listed recursively, without repeats."""
    files: list[str] = []
    for location in map(expand_user, locations):
        if get_path_type(location) == "directory":
            files += [join_location(location, path) for path in list_relative_paths(location)]
        else:
            files.append(location)
    return list(dict.fromkeys(files))


def expand_user(location: str | os.PathLike[str]) -> str:
    text = os.fspath(location)
    return str(Path(text).expanduser()) if text.startswith("~") else text


def to_absolute(location: str | os.PathLike[str]) -> str:
    """Make `location` independent of the working directory, which differs on workers."""
    if is_uri(location):
        return os.fspath(location)
    return str(Path(expand_user(location)).absolute())


def to_printable(location: str) -> str:
    """Remove a URI's credentials from `location`, and escape bytes that are not UTF-8."""
    return os.fsencode(redact_uri(location)).decode(errors="backslashreplace")


def get_path_type(location: str) -> Literal["file", "directory"]:
    """Return the type of `location`. Raise `InputError` if it does not exist."""
    if (path := get_local_path(location)) is None:
        entry = get_remote_entry(location)
        exists, is_file = entry.type.name != "NotFound", entry.is_file
    else:
        exists, is_file = os.path.exists(path), not os.path.isdir(path)  # noqa: PTH110, PTH112
    if not exists:
        raise InputError(f"There is no file or directory at {to_printable(location)}.")
    return "file" if is_file else "directory"


def join_location(directory: str, path: str) -> str:
    """Resolve the unescaped `path` against `directory`, unless it is absolute or a URI."""
    if is_uri(path):
        return path
    if not is_uri(directory) or path.startswith("/"):
        return os.path.join(directory, path)  # noqa: PTH118
    location = directory
    for segment in path.split("/"):
        # Object stores do not resolve "..".
        location = split_location(location)[0] if segment == ".." else join_uri(location, segment)
    return location


def split_location(location: str) -> tuple[str, str]:
    """Return the parent directory and the unescaped base name of `location`."""
    if not is_uri(location):
        return os.path.split(location)
    base, separator, query = location.partition("?")
    parent, _, name = base.rstrip("/").rpartition("/")
    return parent + separator + query, unquote(name)


def list_relative_paths(directory: str) -> list[str]:
    """Return the sorted paths of all files under `directory`, relative to it.

    System files, hidden directories and TiCRL's run directories are excluded.
    """
    try:
        local_path = get_local_path(directory)
        paths = list(_walk_remote(directory) if local_path is None else _walk_local(local_path))
    except OSError as error:
        raise InputError(f"Cannot list {redact_uri(directory)}: {error}") from error
    run_directories = tuple(
        path.removesuffix(RUN_MARKER) for path in paths if path.endswith(f"/{RUN_MARKER}")
    )
    return sorted(
        path
        for path in paths
        if not path.startswith(run_directories) and not _is_ignored_file(path.rpartition("/")[2])
    )


@contextmanager
def open_local_copy(location: str, *, keep: bool = False) -> Iterator[Path]:
    """Yield the path of a local file, or of a temporary download of a URI.

    With `keep`, later calls in this process reuse the download. A failure of the remote store,
    other than a missing file, is retried and then raised as `RemoteError`.
    """
    if (path := get_local_path(location)) is not None:
        stat_regular_file(path)
        yield Path(path)
        return
    from ticrl.storage.downloads import open_download

    with open_download(location, keep=keep) as local_path:
        yield local_path


def get_local_path(location: str) -> str | None:
    """Return the path of a local file or of a `file:` URI, or None for any other URI."""
    if not is_uri(location):
        return location
    # Imported here, because local paths do not need pyarrow's filesystems.
    from ticrl.storage.filesystem import open_uri_cached

    return open_uri_cached(location)[1] if location.startswith("file:") else None


def stat_regular_file(path: str) -> os.stat_result:
    """Return `os.stat(path)`. Raise `UnreadableFileError` unless `path` is a regular file."""
    if "\0" in path:
        raise UnreadableFileError(ReadErrorCode.NOT_FOUND)
    status = os.stat(path)  # noqa: PTH116
    if stat.S_ISDIR(status.st_mode):
        raise UnreadableFileError(ReadErrorCode.NOT_A_FILE, "a directory, not a file")
    # Reading a FIFO would block indefinitely.
    if not stat.S_ISREG(status.st_mode):
        raise UnreadableFileError(ReadErrorCode.NOT_A_FILE)
    return status


def get_remote_entry(uri: str) -> Any:
    """Return the `pyarrow.fs.FileInfo` of `uri`."""
    from ticrl.storage.filesystem import get_file_info

    return get_file_info(uri)


def _is_ignored_file(name: str) -> bool:
    return name.startswith(_IGNORED_FILE_PREFIXES) or name.lower() in _IGNORED_FILES


def _is_ignored_directory(name: str) -> bool:
    return name.startswith(".") or name.lower() in _IGNORED_DIRECTORIES


def _walk_local(
    directory: str, prefix: str = "", ancestors: frozenset[Path] = frozenset()
) -> Iterator[str]:
    """Yield relative file paths. Symlinks are followed, unless they point to an ancestor."""
    resolved = Path(directory).resolve()
    if any(ancestor.is_relative_to(resolved) for ancestor in ancestors):
        return
    with os.scandir(directory) as iterator:
        entries = list(iterator)
    for entry in entries:
        # `entry.is_dir` raises on a symlink loop, which is listed so that it is skipped by name.
        if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):  # noqa: PTH112
            yield prefix + entry.name
        elif not _is_ignored_directory(entry.name):
            yield from _walk_local(entry.path, f"{prefix}{entry.name}/", ancestors | {resolved})


def _walk_remote(uri: str) -> Iterator[str]:
    from pyarrow import fs

    from ticrl.storage.filesystem import read_with_retries

    def list_files(filesystem: fs.FileSystem, root: str) -> list[str]:
        entries = filesystem.get_file_info(fs.FileSelector(root, recursive=True))
        return [entry.path.removeprefix(root).lstrip("/") for entry in entries if entry.is_file]

    for path in read_with_retries(uri, list_files):
        if not any(map(_is_ignored_directory, path.split("/")[:-1])):
            yield path
