"""Atomic replacement of a local file."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ticrl.storage.artifacts import PARTIAL_SUFFIX


@contextmanager
def atomic_replace(target: Path, *, owner_only: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which replaces `target` unless the block raises.

    With `owner_only`, the file has mode 600 before any content is written.
    """
    temp_path = target.with_name(f".{target.name}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        if owner_only:
            temp_path.touch(mode=0o600, exist_ok=False)
        yield temp_path
        with temp_path.open("r+b") as file:
            os.fsync(file.fileno())
        temp_path.replace(target)
    finally:
        temp_path.unlink(missing_ok=True)
