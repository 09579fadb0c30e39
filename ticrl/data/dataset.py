"""Load a labeled dataset: list its files, decode them, group duplicates and assign splits."""

import os
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ticrl.data.corrections import Corrections
from ticrl.data.decoded_listing import build_page_keys, decode_listing
from ticrl.data.deduplication import (
    find_connected_components,
    find_duplicate_groups,
    find_first_equal_index,
)
from ticrl.data.files import get_path_type, to_absolute
from ticrl.data.fingerprints import FINGERPRINT_IMAGE_SIZE
from ticrl.data.issues import find_data_issues, summarize_issues
from ticrl.data.readers.base import (
    SPLIT_NAMES,
    SourceFile,
)
from ticrl.data.readers.columns import ColumnNames
from ticrl.data.readers.factory import read_listing
from ticrl.data.split_files import read_previous_splits
from ticrl.data.splits import (
    SPLIT_VERSION,
    TEST,
    UNASSIGNED,
    IndexArray,
    assign_splits,
    encode_splits,
    validate_splits,
)
from ticrl.data.stored_run import StoredRun
from ticrl.data.transforms import DEFAULT_IMAGE_SIZE
from ticrl.parallel import Mapper
from ticrl.storage.shards import ShardedArray


@dataclass(frozen=True)
class Dataset:
    """Decoded, labeled pages. Every class has training pages. Only the test split may be empty."""

    table: pd.DataFrame
    """One row per page, with the columns `path`, `page` (1-based), `label` and `split`."""
    classes: list[str]
    labels: NDArray[np.int64]
    """Each page's index into `classes`."""
    keys: NDArray[np.object_]
    """Each page's cache key, from the file content, page number, image size and decoder version."""
    pixels: ShardedArray
    files: dict[str, SourceFile]
    """The readable files, by digest."""
    skipped: pd.DataFrame
    """The columns are `path` and `reason`."""
    file_count: int
    """The number of files, including the skipped ones."""
    findings: pd.DataFrame
    """The columns are `kind`, `path`, `page`, `other_path` and `other_page`."""
    notes: list[str]
    """Messages for the user."""
    leaked: NDArray[np.bool_]
    """Whether each page is in the test split and duplicates a training or validation page."""
    root: str
    """The directory that the paths are relative to."""
    split_version: int
    trusted: NDArray[np.bool_]
    """Whether each page's label comes from `corrections`."""
    original_labels: NDArray[np.int64]
    """`labels` before `corrections`, or -1 if the page had no label among `classes`."""
    corrections: Corrections | None = None
    uncorrected: "Dataset | None" = None
    """The dataset before `corrections`, with the pages that they exclude."""

    def get_split_indices(self, split: str) -> IndexArray:
        return np.flatnonzero(self.table["split"] == split)


def load_dataset(
    source: str | os.PathLike[str],
    *,
    seed: int = 0,
    image_size: int = DEFAULT_IMAGE_SIZE,
    splits: str | os.PathLike[str] | None = None,
    mapper: Mapper | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    split_version: int = SPLIT_VERSION,
    stored_run: StoredRun | None = None,
    corrections: str | os.PathLike[str] | None = None,
    unlabeled: str | os.PathLike[str] | None = None,
) -> Dataset:
    """Load the directory or table at `source`, with pages resized to `image_size`.

    Pages listed in `splits`, the `splits.csv` of an earlier run, keep their split. `mapper` runs
    the decoding tasks, by default on threads. `path_column` and `label_column` name a table's
    columns, where they have none of the usual names. `split_version=1` reproduces the split
    of a run directory that records no version, and `stored_run` its pages and labels.

    The file `corrections` relabels or excludes pages after the split. The pages at `unlabeled` that
    it labels are appended to the training split.
    """
    reviewed = None if corrections is None else Corrections.read(corrections)
    location = to_absolute(source)
    listing = read_listing(location, ColumnNames(path_column, label_column))
    decoded = decode_listing(location, listing, image_size, mapper)
    if stored_run:
        decoded = stored_run.restrict_pages(listing, decoded)
    pages = decoded.pages

    duplicate_ids, is_blank = find_duplicate_groups(
        decoded.fingerprint_cache, build_page_keys(pages, FINGERPRINT_IMAGE_SIZE)
    )
    groupings = [duplicate_ids, find_first_equal_index(pages["digest"]), _encode_groups(pages)]
    page_indices = np.tile(np.arange(len(pages)), len(groupings))
    group_ids = find_connected_components(len(pages), page_indices, np.concatenate(groupings))

    labels, classes = pd.factorize(pages["label"], sort=True)
    is_content_based = split_version > 1
    previous_splits, previous_notes = (
        read_previous_splits(to_absolute(splits), pages, match_content=is_content_based)
        if splits
        else (np.full(len(pages), UNASSIGNED), [])
    )
    # The splits of a table are computed again, so that an edit of its columns is detected.
    if stored_run and seed in stored_run.seeds and not splits and get_path_type(location) != "file":
        previous_splits = stored_run.get_splits(pages)
    content_keys = _build_content_keys(pages) if is_content_based else None
    split_ids, notes = assign_splits(
        labels, group_ids, encode_splits(pages["split"]), previous_splits, seed, content_keys
    )
    notes += validate_splits(classes.tolist(), labels, split_ids) + previous_notes

    table = pages[["path", "page", "label"]].assign(split=pd.Index(SPLIT_NAMES)[split_ids])
    findings = find_data_issues(
        table,
        duplicate_ids=duplicate_ids,
        groupings=groupings,
        group_ids=group_ids,
        splits=split_ids,
        previous_splits=previous_splits,
        is_blank=is_blank,
    )
    keys = build_page_keys(pages, image_size)
    dataset = Dataset(
        table=table,
        classes=classes.tolist(),
        labels=labels.astype(np.int64),
        keys=np.array(keys, object),
        pixels=decoded.cache.get_column("pixels", keys),
        files=decoded.files,
        skipped=decoded.skipped,
        file_count=decoded.file_count,
        findings=findings,
        notes=decoded.notes + notes + summarize_issues(findings),
        leaked=(split_ids == TEST) & np.isin(duplicate_ids, duplicate_ids[split_ids != TEST]),
        root=listing.root,
        split_version=split_version,
        trusted=np.zeros(len(table), bool),
        original_labels=labels.astype(np.int64),
    )
    if reviewed is None:
        return dataset
    # That module imports this one.
    from ticrl.data.corrected_dataset import apply_corrections

    return apply_corrections(dataset, reviewed, unlabeled, mapper)


def _build_content_keys(pages: pd.DataFrame) -> "pd.Series[str]":
    """Identify each page by its `group`, which outlasts added files, or else by its digest."""
    # The leading space sorts a group name before every digest.
    return (" " + pages["group"]).where(pages["group"] != "", pages["digest"])


def _encode_groups(pages: pd.DataFrame) -> IndexArray:
    """Convert the `group` column to group IDs. A page with an empty value is its own group."""
    group_ids = find_first_equal_index(pages["group"])
    return np.where(pages["group"] == "", np.arange(len(pages)), group_ids)
