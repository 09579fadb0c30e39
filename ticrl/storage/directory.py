"""A writable directory, on a local disk or at a URI.

`ticrl.storage.filesystem` is imported on demand, so that local paths do not load pyarrow.
"""

import errno
import hashlib
import os
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

from platformdirs import user_cache_path

from ticrl.errors import InputError
from ticrl.storage.artifacts import PARTIAL_SUFFIX
from ticrl.storage.atomic import atomic_replace
from ticrl.storage.uri import is_uri, join_uri, redact_uri


class Directory:
    """Files are read from `local`. For a URI, `local` is a write-through mirror.

    `location` may contain credentials. Log or persist `str(directory)`, which is redacted.
    `private_root` is `local` or an ancestor of it. Every write first ensures that it has mode 700,
    so it is private even if it was deleted meanwhile. For a URI it is the mirror root.
    """

    def __init__(self, location: str | os.PathLike[str], private_root: Path | None = None) -> None:
        self.location = os.fspath(location).rstrip("/") or "/"
        self.local = _get_local_path(self.location)
        self._private_root = get_mirror_root() if is_uri(self.location) else private_root

    def __str__(self) -> str:
        return redact_uri(self.location)

    def __truediv__(self, name: str) -> "Directory":
        if is_uri(self.location):
            return Directory(join_uri(self.location, name))
        return Directory(f"{self.location}/{name}", self._private_root)

    def create(self) -> None:
        if is_uri(self.location):
            from ticrl.storage import filesystem

            filesystem.require_bucket(self.location)
        self._create_local_directory()

    def validate_writable(self) -> None:
        """Raise `InputError` unless files can be written here. Create no local directory."""
        try:
            # Arrow and safetensors accept only UTF-8 paths.
            str(self.local).encode()
        except UnicodeEncodeError:
            raise InputError(f"Cannot write to {self.local}: the path is not UTF-8.") from None
        with self._convert_write_errors():
            tempfile.TemporaryFile(dir=_find_existing_ancestor(self.local)).close()
        if is_uri(self.location):
            from ticrl.storage import filesystem

            filesystem.require_bucket(self.location)
            probe_uri = join_uri(self.location, f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
            filesystem.create_empty_file(probe_uri)
            filesystem.delete_file(probe_uri)

    def sync_from_remote(self, *, immutable: bool = False) -> None:
        """Update the mirror from the URI. With `immutable`, existing files are not downloaded."""
        if is_uri(self.location):
            from ticrl.storage import filesystem

            self.create()
            filesystem.sync_directory(self.location, self.local, skip_existing=immutable)

    def has_file(self, name: str) -> bool:
        """Return whether `name` exists in `local`. For a URI, call `sync_from_remote` first."""
        return (self.local / name).exists()

    @contextmanager
    def atomic_write(self, name: str, *, owner_only: bool = False) -> Iterator[Path]:
        """Yield a temporary path, which replaces the file `name` unless the block raises.

        With `owner_only`, the file has mode 600. An object store applies its own access policy.
        """
        self._create_local_directory()
        if not os.access(self.local, os.W_OK):
            self.validate_writable()
        with atomic_replace(self.local / name, owner_only=owner_only) as temp_path:
            yield temp_path
            if is_uri(self.location):
                from ticrl.storage import filesystem

                filesystem.upload_file(temp_path, self._get_writable_uri(name), owner_only)

    def write_bytes(self, name: str, content: bytes, *, owner_only: bool = False) -> None:
        with self.atomic_write(name, owner_only=owner_only) as path:
            path.write_bytes(content)

    def write_text(self, name: str, text: str, *, owner_only: bool = False) -> None:
        self.write_bytes(name, text.encode(), owner_only=owner_only)

    def remove_file(self, name: str) -> None:
        if is_uri(self.location):
            from ticrl.storage import filesystem

            filesystem.delete_file(self._get_writable_uri(name))
        (self.local / name).unlink(missing_ok=True)

    def _get_writable_uri(self, name: str) -> str:
        """Return the URI of `name`. Raise `InputError` if the lock that covers it was lost."""
        from ticrl.storage.lease import validate_leases

        uri = join_uri(self.location, name)
        validate_leases(uri)
        return uri

    def _create_local_directory(self) -> None:
        with self._convert_write_errors():
            if self._private_root:
                create_private_directory(self._private_root)
            self.local.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def _convert_write_errors(self) -> Iterator[None]:
        """Raise the block's `OSError`, except a full disk, as `InputError`."""
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            subject = f"{self.local}, the mirror of {self}" if is_uri(self.location) else self
            raise InputError(f"Cannot write to {subject}: {error.strerror}.") from error


def download_to_cache(location: str | os.PathLike[str]) -> Path:
    """Return a local path for the file at `location`. A URI is downloaded to its mirror."""
    local_path = _get_local_path(os.fspath(location))
    if is_uri(location):
        from ticrl.storage import filesystem

        create_private_directory(get_mirror_root())
        filesystem.download_file(os.fspath(location), local_path)
    return local_path


def get_mirror_root() -> Path:
    return user_cache_path("ticrl") / "mirrors"


def create_private_directory(path: Path) -> None:
    """Ensure that `path` exists with mode 700, because it will contain the user's documents."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        # Some network filesystems have no modes.
        with suppress(OSError):
            path.chmod(0o700)


def _find_existing_ancestor(path: Path) -> Path:
    """Return `path` or its nearest ancestor that exists. A dangling symlink exists."""
    try:
        path.lstat()
    except FileNotFoundError:
        return _find_existing_ancestor(path.parent)
    return path


def _get_local_path(location: str) -> Path:
    """Mirrors are nested like their URIs, so a relative path resolves equally in both."""
    if not is_uri(location):
        return Path(location).expanduser().absolute()
    scheme, _, path = redact_uri(location).partition("://")
    parts = [part for part in unquote(path).split("/") if part]
    if ".." in parts:
        raise InputError(f"A URI must not contain `..`, got {redact_uri(location)}.")
    # The query may select another endpoint.
    query = location.partition("?")[2]
    endpoint_hash = hashlib.sha256(f"{scheme}?{query}".encode()).hexdigest()[:12]
    return get_mirror_root().joinpath(endpoint_hash, *parts)
