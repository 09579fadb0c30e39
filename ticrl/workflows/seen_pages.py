"""Record the pages that a model learned from, and find them in other data by their content."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ticrl.data.decoded_listing import build_page_keys
from ticrl.data.deduplication import find_duplicate_groups
from ticrl.data.files import split_location, to_absolute
from ticrl.data.fingerprints import FINGERPRINT_IMAGE_SIZE
from ticrl.data.page_cache import PageCache, get_content_key, get_key_page_number
from ticrl.data.readers.label_table import parse_page_column
from ticrl.data.readers.paths import find_sibling_file
from ticrl.data.readers.table_io import read_text_columns
from ticrl.data.split_files import read_digests
from ticrl.inference.model_file import locate_model_file
from ticrl.storage import artifacts
from ticrl.storage.directory import Directory
from ticrl.storage.tables import write_table
from ticrl.workflows.run_directory import Location


def write_seen_pages(
    directory: Directory, keys: Iterable[str], *, init: Location | None = None
) -> None:
    """Write `seen_pages.csv`: the pages with `keys`, and those that the run `init` learned from."""
    inherited = None if init is None else read_seen_pages(init)
    pages = pd.concat([_parse_page_keys(keys), inherited]).drop_duplicates()
    write_table(directory, artifacts.SEEN_PAGES, pages)


def read_seen_pages(run: Location) -> pd.DataFrame | None:
    """Return the `digest` and `page` of each page that the model of `run` learned from.

    `run` is a run directory or its model file. The result is None if it has no record of them.
    """
    location = to_absolute(locate_model_file(run))
    if split_location(location)[1] != artifacts.MODEL:
        return None
    if table_file := find_sibling_file(location, artifacts.SEEN_PAGES):
        pages = read_text_columns(table_file, ("digest", "page"), ())
    elif table_file := find_sibling_file(location, artifacts.SPLITS):
        pages = read_text_columns(table_file, ("path", "page", "split"), ("digest",))
        pages = pages.assign(digest=read_digests(table_file, pages))
        pages = pages[pages["split"] != "test"]
    else:
        return None
    if (pages["digest"] == "").any():
        return None
    return pages[["digest"]].assign(page=parse_page_column(table_file, pages))


def find_seen_pages(
    pages: pd.DataFrame, seen_pages: pd.DataFrame
) -> tuple[NDArray[np.bool_], list[str]]:
    """Return whether each of `pages` is a copy or rescan of one of `seen_pages`, and notes.

    Both have the columns `digest` and `page`. `pages` must be in the page cache.
    """
    cache = PageCache(FINGERPRINT_IMAGE_SIZE)
    keys = build_page_keys(pages, FINGERPRINT_IMAGE_SIZE)
    seen_keys = build_page_keys(seen_pages, FINGERPRINT_IMAGE_SIZE)
    cached_keys = cache.filter_cached(seen_keys)
    all_keys = pd.Index([*cached_keys, *keys], dtype="str").unique()
    # A group's ID is its lowest index, and the seen pages come first.
    group_ids, _ = find_duplicate_groups(cache, all_keys.tolist())
    is_seen = group_ids[all_keys.get_indexer(pd.Index(keys))] < len(set(cached_keys))
    notes = []
    if missing_count := len(seen_keys) - len(cached_keys):
        notes.append(
            f"The page cache lacks {missing_count:,} of the model's training pages, so rescans and "
            "converted copies of those are not detected. To cache them, run `ticrl score` on the "
            "training data."
        )
    return is_seen, notes


def _parse_page_keys(keys: Iterable[str]) -> pd.DataFrame:
    rows = [(get_content_key(key), get_key_page_number(key)) for key in keys]
    return pd.DataFrame(rows, columns=["digest", "page"])
