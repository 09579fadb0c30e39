"""Temporary local copies of remote input files.

A command reads an input several times: to hash it, to decode it in chunks, in color, and for OCR.
The first read may keep its copy until the process exits, so that the others download nothing.
"""

import atexit
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from pyarrow import fs

from ticrl.errors import InputError
from ticrl.storage.checksums import compute_checksum
from ticrl.storage.directory import create_private_directory, get_mirror_root
from ticrl.storage.filesystem import read_with_retries
from ticrl.storage.uri import redact_uri

_CHUNK_BYTES = 2**24
_MAX_FREE_SPACE_FRACTION = 0.25


@contextmanager
def open_download(uri: str, *, keep: bool = False) -> Iterator[Path]:
    """Yield a local copy of `uri`. With `keep`, later calls reuse it while `uri` is unchanged.

    Raises `FileNotFoundError`, or `RemoteError` for any other failure of the store.
    """
    with tempfile.TemporaryDirectory(prefix="ticrl-") as temp_directory:

        def download_file(filesystem: fs.FileSystem, path: str) -> Path:
            with filesystem.open_input_file(path) as source:
                # An object's metadata includes its ETag or generation. Other files have none.
                metadata = sorted(source.metadata().items())
                name = compute_checksum(ascii((uri, metadata)).encode())
                if kept_path := _kept_downloads.find_file(name):
                    return kept_path
                local_path = Path(temp_directory, name)
                with local_path.open("wb") as destination:
                    shutil.copyfileobj(source, destination, _CHUNK_BYTES)
            return _kept_downloads.add_file(local_path) if keep and metadata else local_path

        local_copy = read_with_retries(uri, download_file)
        try:
            yield local_copy
        except FileNotFoundError as error:
            raise InputError(
                f"The download of {redact_uri(uri)} was deleted while in use. Repeat the command."
            ) from error


class _KeptDownloads:
    """This process's copies. They are under the mirror root, so `ticrl cache clear` covers them."""

    def __init__(self) -> None:
        self._paths: dict[str, Path] = {}
        self._byte_count = 0
        self._mutex = threading.Lock()

    def find_file(self, name: str) -> Path | None:
        path = self._paths.get(name)
        return path if path and path.exists() else None

    def add_file(self, path: Path) -> Path:
        """Move `path` into the collection and return its new path, or else return `path`."""
        size = path.stat().st_size
        # A copy only saves time, and an error here must not be attributed to the remote file.
        with suppress(OSError):
            with self._mutex:
                create_private_directory(get_mirror_root())
                directory = Path(_get_process_directory(get_mirror_root()).name)
                directory.mkdir(exist_ok=True)
                capacity = shutil.disk_usage(directory).free + self._byte_count
                if self._byte_count + size > _MAX_FREE_SPACE_FRACTION * capacity:
                    return path
                self._byte_count += size
            path = Path(shutil.move(path, directory / path.name))
            self._paths[path.name] = path
        return path


@cache
def _get_process_directory(parent: Path) -> tempfile.TemporaryDirectory[str]:
    """Return a directory in `parent` that is deleted when the process exits."""
    directory = tempfile.TemporaryDirectory(prefix="downloads-", dir=parent)
    atexit.register(directory.cleanup)
    return directory


_kept_downloads = _KeptDownloads()
