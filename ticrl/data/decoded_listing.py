"""Decode the files of a listing into the page cache, and expand its entries to pages."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ticrl.data.files import ReadErrorCode, UnreadableFileError, to_printable
from ticrl.data.fingerprints import FINGERPRINT_IMAGE_SIZE
from ticrl.data.hashing import hash_files
from ticrl.data.page_cache import DecodeFailure, PageCache, build_page_key
from ticrl.data.readers.base import ALL_PAGES, Listing, ListingEntry, SourceFile, format_names
from ticrl.data.readers.paths import correct_missing_paths
from ticrl.errors import InputError
from ticrl.parallel import Mapper, map_threads
from ticrl.storage.uri import redact_uri

_Failures = dict[str, UnreadableFileError | DecodeFailure]


@dataclass(frozen=True)
class DecodedListing:
    pages: pd.DataFrame
    """The columns are `path`, `page`, `label`, `split`, `group` and `digest`."""
    files: dict[str, SourceFile]
    skipped: pd.DataFrame
    file_count: int
    notes: list[str]
    cache: PageCache
    """Has the pages at the requested image size."""
    fingerprint_cache: PageCache
    """Has the pages at `FINGERPRINT_IMAGE_SIZE`."""


def decode_listing(
    location: str, listing: Listing, image_size: int, mapper: Mapper | None
) -> DecodedListing:
    """Decode the files of `listing`, which lists `location`. Each is fully read or skipped."""
    caches = {size: PageCache(size) for size in (FINGERPRINT_IMAGE_SIZE, image_size)}
    files, digests, failures = _hash_entries(listing)
    if missing := [path for path in failures if failures[path].code is ReadErrorCode.NOT_FOUND]:
        listing = correct_missing_paths(listing, missing)
        if files.keys() != {entry.path for entry in listing.entries}:
            files, digests, failures = _hash_entries(listing)
    for cache in caches.values():
        files_by_digest = {digest: files[path] for path, digest in digests.items()}
        page_counts, errors = cache.add_files(files_by_digest, mapper or map_threads)
        failures |= {path: errors[digest] for path, digest in digests.items() if digest in errors}
        digests = {path: digest for path, digest in digests.items() if digest in page_counts}
    skipped = listing.skipped | {path: failure.reason for path, failure in failures.items()}
    if not digests:
        message = f"No file of {redact_uri(location)} can be read."
        if path := next(iter(files or skipped), ""):
            message += f" The first is '{path}': {skipped[path]}."
        if path in failures and failures[path].code is ReadErrorCode.NOT_FOUND:
            message += (
                " Paths in a label table are relative to the table, and were looked up in "
                f"{to_printable(listing.root)}."
            )
        raise InputError(message)

    entries = pd.DataFrame([entry for entry in listing.entries if entry.path in digests])
    entries["digest"] = entries["path"].map(digests)
    entries["page_count"] = entries["digest"].map(page_counts)
    return DecodedListing(
        pages=_expand_to_pages(location, entries),
        files={digest: files[path] for path, digest in digests.items()},
        skipped=pd.DataFrame(sorted(skipped.items()), columns=["path", "reason"], dtype="str"),
        file_count=len(files) + len(listing.skipped),
        notes=listing.notes
        + _describe_unlabeled_pages(entries)
        + _describe_empty_classes(listing.entries, entries),
        cache=caches[image_size],
        fingerprint_cache=caches[FINGERPRINT_IMAGE_SIZE],
    )


def _hash_entries(listing: Listing) -> tuple[dict[str, SourceFile], dict[str, str], _Failures]:
    """Return the file of each path, and either its digest or its read error."""
    files = {entry.path: entry.file for entry in listing.entries}
    hash_results = hash_files(list(files.values()))
    digests: dict[str, str] = {}
    failures: _Failures = {}
    for path, file in files.items():
        # An inline image has no result if its row index is out of range.
        result = hash_results.get(file) or UnreadableFileError(ReadErrorCode.NOT_FOUND)
        if isinstance(result, UnreadableFileError):
            failures[path] = result
        else:
            digests[path] = result
    return files, digests, failures


def _expand_to_pages(location: str, entries: pd.DataFrame) -> pd.DataFrame:
    """Return one row per page, sorted so that the split is independent of the listing order."""
    out_of_range = entries[entries["page"] > entries["page_count"]]
    if len(out_of_range):
        entry = out_of_range.iloc[0]
        raise InputError(
            f"{redact_uri(location)}, row {entry['row_number']}: '{entry['path']}' has no page "
            f"{entry['page']}. Its page count is {entry['page_count']}."
        )
    repeats = np.where(entries["page"] == ALL_PAGES, entries["page_count"], 1)
    pages = entries.iloc[np.repeat(np.arange(len(entries)), repeats)]
    page_numbers = np.arange(len(pages)) - np.repeat(repeats.cumsum() - repeats, repeats) + 1
    pages = pages.assign(page=np.where(pages["page"] == ALL_PAGES, page_numbers, pages["page"]))
    columns = ["path", "page", "label", "split", "group", "digest"]
    return pages[columns].drop_duplicates().sort_values(columns, ignore_index=True)


def _describe_unlabeled_pages(entries: pd.DataFrame) -> list[str]:
    fully_labeled_paths = entries.loc[entries["page"] == ALL_PAGES, "path"]
    if len(fully_labeled_paths) == len(entries):
        return []
    rows = entries.drop_duplicates(["path", "page"])
    rows = rows[pd.Index(fully_labeled_paths.unique()).get_indexer(pd.Index(rows["path"])) < 0]
    count = rows.drop_duplicates("path")["page_count"].sum() - len(rows)
    return [f"Pages of listed files that have no row in the table: {count}."] if count else []


def _describe_empty_classes(entries: list[ListingEntry], readable: pd.DataFrame) -> list[str]:
    labels = sorted({entry.label for entry in entries} - set(readable["label"].unique()))
    return [f"No file could be read for the label {format_names(labels)}."] if labels else []


def build_page_keys(pages: pd.DataFrame, image_size: int) -> list[str]:
    rows = pages[["digest", "page"]].to_numpy()
    return [build_page_key(digest, page_number, image_size) for digest, page_number in rows]
