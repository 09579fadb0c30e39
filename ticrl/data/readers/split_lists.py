"""The reader of `labels/SPLIT.txt` files, whose lines are `PATH CLASS_INDEX`, as in RVL-CDIP."""

import re
from collections.abc import Iterator

from ticrl.data.files import join_location, to_printable
from ticrl.data.readers.base import Listing, ListingEntry, SourceFile
from ticrl.data.readers.paths import normalize_path
from ticrl.data.readers.split_names import parse_split_name
from ticrl.data.readers.table_io import read_text
from ticrl.errors import InputError

# Ordered by RVL-CDIP's class index.
RVL_CDIP_CLASSES = (
    "letter",
    "form",
    "email",
    "handwritten",
    "advertisement",
    "scientific_report",
    "scientific_publication",
    "specification",
    "file_folder",
    "news_article",
    "budget",
    "invoice",
    "presentation",
    "questionnaire",
    "resume",
    "memo",
)
# RVL-CDIP's files are under the directories `imagesa` to `imagesz`.
_RVL_CDIP_PATH = re.compile(r"(images/)?images[a-z]/")
_LINE = re.compile(r"(.+?)\s+([0-9]{1,9})")


def has_split_lists(paths: list[str]) -> bool:
    return "labels/train.txt" in paths


def read_split_lists(root: str, paths: list[str]) -> Listing:
    """List the files in `root/labels/SPLIT.txt`. `paths` are the files under `root`."""
    list_splits = {
        path: parsed.split
        for path in paths
        if (match := re.fullmatch(r"labels/([^/]+)\.txt", path))
        and (parsed := parse_split_name(match[1])).is_unqualified
        and match[1].isalpha()
        and match[1] != "trainval"
    }
    lines = [
        (list_path, *line)
        for list_path in list_splits
        for line in _iter_lines(join_location(root, list_path))
    ]
    is_rvl_cdip = all(_RVL_CDIP_PATH.match(path) for _, _, path, _ in lines)
    listing, existing_paths = Listing(root), set(paths)
    for list_path, line_number, listed_path, class_index in lines:
        if is_rvl_cdip and class_index >= len(RVL_CDIP_CLASSES):
            raise InputError(
                f"{to_printable(join_location(root, list_path))}, line {line_number}: expected an "
                f"RVL-CDIP class index from 0 to {len(RVL_CDIP_CLASSES) - 1}, not {class_index}."
            )
        path = listed_path if listed_path in existing_paths else f"images/{listed_path}"
        label = RVL_CDIP_CLASSES[class_index] if is_rvl_cdip else str(class_index)
        file = SourceFile(join_location(root, path))
        listing.entries.append(ListingEntry(path, file, label, list_splits[list_path]))
    for path in sorted(existing_paths - {entry.path for entry in listing.entries}):
        if path.startswith("images/"):
            listing.skipped[to_printable(path)] = "no label: not listed in labels/"
    if not is_rvl_cdip:
        listing.notes.append(
            "The classes are named by their indices in labels/, because the paths are not "
            "RVL-CDIP's. To name them, pass a table with the columns path, label and split."
        )
    return listing


def _iter_lines(location: str) -> Iterator[tuple[int, str, int]]:
    """Yield the line number, path and class index of each line that is not empty."""
    for line_number, line in enumerate(read_text(location).splitlines(), 1):
        if match := _LINE.fullmatch(line.strip()):
            yield line_number, normalize_path(match[1]), int(match[2])
        elif line.strip():
            raise InputError(
                f"{to_printable(location)}, line {line_number}: expected a path and a class "
                f"index, not {line[:80]!r}."
            )
