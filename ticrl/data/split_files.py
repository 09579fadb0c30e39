"""Write a run's `splits.csv`, and look up the pages of a later dataset in it."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from ticrl.data.files import get_path_type
from ticrl.data.page_cache import get_content_key
from ticrl.data.readers.base import ALL_PAGES
from ticrl.data.readers.label_table import parse_page_column, parse_split_column, reject_rows
from ticrl.data.readers.paths import find_sibling_file, normalize_path, write_data_root
from ticrl.data.readers.table_io import read_text_columns
from ticrl.data.splits import UNASSIGNED, IndexArray, encode_splits
from ticrl.errors import InputError
from ticrl.storage import artifacts
from ticrl.storage.directory import Directory
from ticrl.storage.tables import write_table
from ticrl.storage.uri import redact_uri


def write_splits(directory: Directory, table: pd.DataFrame, keys: Iterable[str], root: str) -> None:
    """Write a dataset's `table` with the digests in its page `keys`, and its paths' `root`.

    An existing `splits.csv` is kept: a run's pages never change, but their `root` may.
    """
    write_data_root(directory, root)
    if not directory.has_file(artifacts.SPLITS):
        digests = [get_content_key(key) for key in keys]
        write_table(directory, artifacts.SPLITS, table.assign(digest=digests))


def read_previous_splits(
    location: str, pages: pd.DataFrame, *, match_content: bool
) -> tuple[IndexArray, list[str]]:
    """Return the split ID of each of `pages` in the table at `location`, and notes for the user.

    With `match_content`, a page is matched by its file's digest, and by its path only if that file
    was modified. Unlisted pages are `UNASSIGNED`.
    """
    rows = _read_rows(location, match_content)
    is_ambiguous = rows.duplicated(["path", "page"], keep=False)
    # If the dataset itself has a page in two splits, its own split column resolves the ambiguity.
    if (pages["split"] == "").any():
        reject_rows(location, rows["path"], is_ambiguous, "{} is listed under two splits")
    rows = rows[~is_ambiguous]
    pages = pages.assign(path=pages["path"].map(normalize_path))
    splits = np.full(len(pages), UNASSIGNED)
    for candidates, columns in [
        (rows, ["path", "digest"]),
        (rows, ["digest"]),
        # A row whose content has moved does not apply to the file that replaced it.
        (rows[~rows["digest"].isin(pages["digest"])], ["path"]),
    ]:
        # Content that is listed in several splits gets the highest, so that it is not trained on.
        lookup = candidates.groupby([*columns, "page"], as_index=False)["split"].max()
        for queries in (pages, pages.assign(page=ALL_PAGES)):
            matched = queries[[*columns, "page"]].merge(lookup, how="left")["split"]
            splits = np.where(splits == UNASSIGNED, matched.fillna(UNASSIGNED).astype(int), splits)
    new_count = np.count_nonzero(splits == UNASSIGNED)
    if new_count == len(pages):
        raise InputError(
            f"{redact_uri(location)} assigns a split to none of the dataset's pages. The dataset's "
            f"first path is '{pages['path'].iloc[0]}'."
        )
    if not new_count:
        return splits, []
    notes = [f"Pages that are not listed in {redact_uri(location)}: {new_count}."]
    if match_content and (rows["digest"] == "").all():
        notes.append(
            f"That table has no digest column and no {artifacts.KEYS} beside it, so pages are "
            "matched by path, and moved files count as new."
        )
    return splits, notes


def _read_rows(location: str, match_content: bool) -> pd.DataFrame:
    """Return the unique rows of `path`, `page`, `split` (an ID) and `digest` (may be empty)."""
    if get_path_type(location) == "directory":
        raise InputError(
            f"{redact_uri(location)} is a directory. Pass a run's splits.csv as --splits."
        )
    table = read_text_columns(location, ("path", "split"), ("page", "digest"))
    columns = {
        "path": [normalize_path(path) for path in table["path"].tolist()],
        "page": parse_page_column(location, table),
        "split": encode_splits(parse_split_column(location, table)),
        "digest": read_digests(location, table) if match_content else [""] * len(table),
    }
    return pd.DataFrame(columns, index=table.index).drop_duplicates(["path", "page", "split"])


def read_digests(location: str, table: pd.DataFrame) -> list[str]:
    """Return the digest of each row of `table`. In older run directories, keys.csv has them."""
    digests = table["digest"].tolist()
    if any(digests) or not (keys_location := find_sibling_file(location, artifacts.KEYS)):
        return digests
    keys = read_text_columns(keys_location, ("path", "key"), ())
    keys_by_path = dict(zip(keys["path"].tolist(), keys["key"].tolist(), strict=True))
    return [get_content_key(keys_by_path.get(path, "")) for path in table["path"].tolist()]
