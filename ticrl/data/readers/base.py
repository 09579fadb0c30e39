"""The listing that every reader returns, and the formatting of names."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple
from unicodedata import normalize

SPLIT_NAMES = ("train", "val", "test")
# Page numbers start at 1, so 0 is free to select every page of a file.
ALL_PAGES = 0


class SourceFile(NamedTuple):
    location: str
    row_index: int | None = None
    """For an inline image, its row in the Parquet file at `location`."""


class ListingEntry(NamedTuple):
    """The label of one file, or of one page of it. An empty `split` or `group` is unset."""

    path: str
    file: SourceFile
    label: str
    split: str = ""
    page: int = ALL_PAGES
    group: str = ""
    row_number: int = 0
    """The entry's row in the label table, for error messages."""


@dataclass(frozen=True)
class Listing:
    """The files and labels of a dataset, before any file is decoded."""

    root: str
    """The directory that the paths are relative to."""
    entries: list[ListingEntry] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """The skip reason of each unlabeled file, by path."""
    notes: list[str] = field(default_factory=list)
    """Messages for the user."""


def normalize_name(name: str) -> str:
    """Collapse whitespace and apply Unicode NFC, so that names that look equal are equal."""
    return normalize("NFC", " ".join(name.split()))


def format_names(names: Iterable[str], max_count: int = 5) -> str:
    """Quote the first `max_count` of `names` for a message, and count the remainder."""
    names = list(names)
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(f"'{name}'" for name in names[:max_count]) + suffix
