"""Resolve the paths in a user's table to files, whatever system they were written on."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cache
from unicodedata import normalize
from urllib.parse import unquote

from ticrl.data.files import (
    get_local_path,
    get_remote_entry,
    join_location,
    split_location,
    to_printable,
)
from ticrl.data.readers.base import Listing, SourceFile, format_names
from ticrl.data.readers.labels import fold_name
from ticrl.data.readers.table_io import is_parquet, read_text
from ticrl.errors import InputError, RemoteError
from ticrl.storage.directory import Directory
from ticrl.storage.uri import is_uri, redact_uri

# In a run directory, this file names the directory that the paths in its tables are relative to.
DATA_ROOT_FILE = "data_root.json"
_DATA_ROOT_VERSION = 1
# The URI options of pyarrow's filesystems that are not secret. An endpoint may have credentials.
_PUBLIC_URI_OPTION = re.compile(
    r"(region|scheme|endpoint_override|allow_bucket_(creation|deletion)|allow_delayed_open"
    r"|tls_ca_(file|dir)_path|tls_verify_certificates|smart_defaults|location|project_id"
    r"|retry_limit_seconds|enable_tls|credential_kind|user|replication|buffer_size"
    r"|default_block_size)=[^@?]*"
)
_INLINE_IMAGE_PATH = re.compile(r"(.+)#([0-9]{1,18})")
# `to_printable` escapes the bytes of a file name that are not UTF-8.
_ESCAPED_BYTE = re.compile(r"\\x([89a-f][0-9a-f])")


def normalize_path(path: str) -> str:
    return re.sub(r"^(\./)+", "", normalize("NFC", path.strip()).replace("\\", "/"))


def resolve_table_path(root: str, path: str) -> tuple[str, SourceFile]:
    """Return the printable path and the file for `path`, a table's cell.

    `path` is normalized, unless a local file has its literal spelling.
    """
    resolved = normalize_path(path)
    if resolved != path:
        literal = _ESCAPED_BYTE.sub(lambda match: chr(0xDC00 + int(match[1], 16)), path)
        for candidate in (path.removeprefix("./"), literal):
            if os.path.lexists(join_location(root, candidate)):
                return to_printable(candidate), SourceFile(join_location(root, candidate))
    if (match := _INLINE_IMAGE_PATH.fullmatch(resolved)) and is_parquet(match[1]):
        return resolved, SourceFile(join_location(root, match[1]), int(match[2]))
    return resolved, SourceFile(join_location(root, resolved))


def write_data_root(directory: Directory, root: str) -> None:
    """Write `root` without credentials, and without the URI options that could be secret."""
    options = root.partition("?")[2].split("&") if is_uri(root) else []
    query = "&".join(option for option in options if _PUBLIC_URI_OPTION.fullmatch(unquote(option)))
    public_root = redact_uri(root) + (f"?{query}" if query else "")
    content = {"format_version": _DATA_ROOT_VERSION, "root": public_root}
    directory.write_text(DATA_ROOT_FILE, json.dumps(content, indent=2) + "\n")


def find_table_root(location: str) -> str:
    """Return the directory that the paths in the table at `location` are relative to."""
    root_file = find_sibling_file(location, DATA_ROOT_FILE)
    if root_file is None:
        return split_location(location)[0]
    try:
        content = json.loads(read_text(root_file))
    except (json.JSONDecodeError, RecursionError):
        content = None
    match content:
        case {"format_version": version, "root": str(root)} if version == _DATA_ROOT_VERSION:
            return root
    raise InputError(
        f"{to_printable(root_file)} must be a JSON object with a root and with format_version "
        f"{_DATA_ROOT_VERSION}."
    )


def find_sibling_file(location: str, name: str) -> str | None:
    """Return the location of the file `name` in the directory of `location`, if it exists."""
    sibling = join_location(split_location(location)[0], name)
    return sibling if _is_file(sibling) else None


def correct_missing_paths(listing: Listing, missing_paths: Collection[str]) -> Listing:
    """Replace each of `missing_paths` by the one file that differs only in case or Unicode form.

    A page that the listing also has under the file's exact path is left unresolved.
    """
    list_spellings = cache(_list_spellings)
    matches = {}
    for path in missing_paths:
        candidates = ["/" if path.startswith("/") else ""]
        for segment in filter(None, path.split("/")):
            candidates = [
                f"{parent}{name}/"
                for parent in candidates
                for name in (
                    [segment]
                    if segment in (".", "..")
                    else list_spellings(listing.root, parent).get(fold_name(segment), [])
                )
            ]
        matches[path] = [candidate.removesuffix("/") for candidate in candidates]

    listed_pages = {(entry.path, entry.page) for entry in listing.entries}
    entries, skipped, corrections = [], dict(listing.skipped), {}
    for entry in listing.entries:
        candidates = matches.get(entry.path, [])
        if len(candidates) > 1:
            skipped[entry.path] = (
                f"ambiguous path: matches {format_names(map(to_printable, candidates))}"
            )
        elif candidates and (path := to_printable(candidates[0]), entry.page) not in listed_pages:
            file = SourceFile(join_location(listing.root, candidates[0]))
            entries.append(entry._replace(path=path, file=file))
            corrections[entry.path] = path
            skipped.pop(path, None)
        else:
            entries.append(entry)
    notes = []
    if corrections:
        notes.append(
            "Paths that match a file only in another letter case or Unicode form: "
            f"{len(corrections)}, such as '{next(iter(corrections))}'."
        )
    return replace(listing, entries=entries, skipped=skipped, notes=listing.notes + notes)


def _is_file(location: str) -> bool:
    if (path := get_local_path(location)) is not None:
        return os.path.isfile(path)  # noqa: PTH113
    # Without permission to list a bucket, a missing object is reported as denied.
    with suppress(RemoteError):
        return bool(get_remote_entry(location).is_file)
    return False


def _list_spellings(root: str, directory: str) -> dict[str, list[str]]:
    """Return the names in `directory`, which is relative to `root`, by their folded name."""
    location = join_location(root, directory.rstrip("/") or directory) if directory else root
    names = []
    # A missing directory has no matches. A failure of a remote store is a `RemoteError`.
    with suppress(OSError):
        path = get_local_path(location)
        names = _list_remote_names(location) if path is None else os.listdir(path)  # noqa: PTH208
    spellings = defaultdict(list)
    for name in sorted(names):
        spellings[fold_name(name)].append(name)
    return spellings


def _list_remote_names(uri: str) -> list[str]:
    # Imported here, because local paths do not need pyarrow's filesystems.
    from pyarrow import fs

    from ticrl.storage.filesystem import read_with_retries

    entries = read_with_retries(
        uri, lambda filesystem, path: filesystem.get_file_info(fs.FileSelector(path))
    )
    return [entry.base_name for entry in entries]
