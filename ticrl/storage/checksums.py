"""Checksums against accidental corruption, and the verification of immutable files."""

import hashlib
import os
import time
from collections.abc import Buffer
from contextlib import suppress
from pathlib import Path

import xxhash

_STAMP_DIRECTORY = ".verified"
# A failing disk changes no timestamp, so every file is hashed again at this interval.
_MAX_STAMP_AGE_SECONDS = 7 * 24 * 3600
# The coarsest timestamp resolution of common filesystems.
_TIMESTAMP_RESOLUTION_SECONDS = 2


def compute_checksum(*parts: Buffer) -> str:
    """Return the XXH3-128 hex digest of the concatenation of `parts`."""
    hasher = xxhash.xxh3_128()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()


def verify_file(path: Path, checksum: str) -> bool:
    """Return whether the immutable file at `path` has `checksum`.

    A match is recorded in a stamp file. While the stamp is recent and the file's size, timestamps
    and inode are unchanged, the file is not read again.
    """
    stamp_path = path.parent / _STAMP_DIRECTORY / path.name
    with suppress(OSError):
        is_recent = 0 <= time.time() - stamp_path.stat().st_mtime < _MAX_STAMP_AGE_SECONDS
        if is_recent and stamp_path.read_bytes() == _get_signature(path):
            return True
    _backdate_file(path)
    signature = _get_signature(path)
    with path.open("rb", buffering=0) as file:
        is_valid = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest() == checksum
    # The stamp only saves time, so a failure to write it is no error.
    with suppress(OSError):
        if is_valid:
            stamp_path.parent.mkdir(exist_ok=True)
            stamp_path.write_bytes(signature)
        else:
            stamp_path.unlink()
    return is_valid


def _backdate_file(path: Path) -> None:
    """Make the mtime so old that any later write changes it, even within one clock tick."""
    timestamp = time.time() - _TIMESTAMP_RESOLUTION_SECONDS
    if path.stat().st_mtime > timestamp:
        with suppress(OSError):
            os.utime(path, (timestamp, timestamp))


def _get_signature(path: Path) -> bytes:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}".encode()
