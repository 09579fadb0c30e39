"""Load unlabeled pages for distillation, without those that duplicate a labeled page."""

import os
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ticrl.data.dataset import Dataset
from ticrl.data.decoded_listing import build_page_keys, decode_listing
from ticrl.data.deduplication import find_duplicate_groups
from ticrl.data.files import (
    get_path_type,
    join_location,
    list_relative_paths,
    split_location,
    to_absolute,
    to_printable,
)
from ticrl.data.fingerprints import FINGERPRINT_IMAGE_SIZE
from ticrl.data.page_cache import get_content_key
from ticrl.data.readers.base import Listing, ListingEntry, SourceFile
from ticrl.data.transforms import DEFAULT_IMAGE_SIZE
from ticrl.errors import InputError
from ticrl.parallel import Mapper
from ticrl.storage.shards import ShardedArray
from ticrl.storage.uri import redact_uri


@dataclass(frozen=True)
class UnlabeledPages:
    """At least one decoded page. The fields have the same meaning as those of `Dataset`."""

    table: pd.DataFrame
    """One row per page, with the columns `path` and `page` (1-based)."""
    keys: NDArray[np.object_]
    pixels: ShardedArray
    files: dict[str, SourceFile]
    skipped: pd.DataFrame
    notes: list[str]


def load_unlabeled_pages(
    source: str | os.PathLike[str],
    dataset: Dataset,
    *,
    image_size: int = DEFAULT_IMAGE_SIZE,
    mapper: Mapper | None = None,
) -> UnlabeledPages:
    """Load the pages of the files at `source`, except blank pages and duplicates.

    A page is excluded if it shares a file with or duplicates any page of `dataset`, so the result
    is disjoint from the validation and test splits of every seed.
    """
    location = to_absolute(source)
    decoded = decode_listing(location, _list_files(location), image_size, mapper)
    labeled = dataset.table[["page"]].assign(digest=[*map(get_content_key, dataset.keys)])
    all_keys = build_page_keys(pd.concat([labeled, decoded.pages]), FINGERPRINT_IMAGE_SIZE)
    duplicate_ids, is_blank = find_duplicate_groups(decoded.fingerprint_cache, all_keys)
    # A group's ID is its lowest index, and the labeled pages come first.
    duplicate_ids = duplicate_ids[len(labeled) :] - len(labeled)
    exclusions = {
        "are blank": is_blank[len(labeled) :],
        "duplicate a labeled page": duplicate_ids < 0,
        "share a file with a labeled page": decoded.pages["digest"]
        .isin(labeled["digest"])
        .to_numpy(),
        "duplicate another unlabeled page": duplicate_ids != np.arange(len(duplicate_ids)),
    }
    is_kept, notes = np.ones(len(decoded.pages), bool), []
    for reason, is_excluded in exclusions.items():
        if excluded_count := np.count_nonzero(is_kept & is_excluded):
            notes.append(
                f"Unlabeled pages that are excluded because they {reason}: {excluded_count}."
            )
        is_kept &= ~is_excluded
    if not is_kept.any():
        raise InputError(f"{redact_uri(location)} has no usable unlabeled page. {' '.join(notes)}")
    pages = decoded.pages[is_kept].reset_index(drop=True)
    keys = build_page_keys(pages, image_size)
    return UnlabeledPages(
        table=pages[["path", "page"]],
        keys=np.array(keys, object),
        pixels=decoded.cache.get_column("pixels", keys),
        files={digest: decoded.files[digest] for digest in pages["digest"]},
        skipped=decoded.skipped,
        notes=notes,
    )


def _list_files(location: str) -> Listing:
    if get_path_type(location) == "directory":
        root, paths = location, list_relative_paths(location)
    else:
        root, name = split_location(location)
        paths = [name]
    return Listing(
        root,
        [
            ListingEntry(to_printable(path), SourceFile(join_location(root, path)), "")
            for path in paths
        ],
    )
