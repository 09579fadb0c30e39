"""Restrict a dataset to the pages, labels and splits of a run with split version 1.

Such a run may have skipped files that are readable, and kept apart labels that are merged. Any
other difference is left in place, so that the digest in the run's manifest rejects it.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from ticrl.data.decoded_listing import DecodedListing
from ticrl.data.files import ReadErrorCode, UnreadableFileError
from ticrl.data.readers.base import ALL_PAGES, Listing
from ticrl.data.readers.labels import fold_name
from ticrl.data.splits import IndexArray, encode_splits
from ticrl.storage import artifacts
from ticrl.storage.tables import read_table

_SKIP_REASON = "skipped when this run began"


@dataclass(frozen=True)
class StoredRun:
    """The `splits.csv` and `skipped.csv` in the local `directory` of a run."""

    directory: Path
    seeds: frozenset[int]
    """The seeds that the run's manifest records. Its splits do not apply to other seeds."""

    def restrict_pages(self, listing: Listing, decoded: DecodedListing) -> DecodedListing:
        """Return `decoded` without the pages that the run did not read, and with its spellings."""
        stored, pages = read_table(self.directory / artifacts.SPLITS), decoded.pages
        is_stored_file = pages["path"].isin(stored["path"])
        was_skipped = ~is_stored_file & self._find_skipped(pages["path"])
        # The run may have read only the first frames of a file.
        whole_files = {entry.path for entry in listing.entries if entry.page == ALL_PAGES}
        page_counts = pages["path"].map(stored.groupby("path")["page"].max())
        is_excluded = was_skipped | (
            pages["path"].isin(whole_files) & (pages["page"] > page_counts)
        )
        if is_excluded.all():
            return decoded

        columns = pages.columns.tolist()
        spellings = stored[["path", "page", "label"]].drop_duplicates()
        kept = _add_label_key(pages[~is_excluded]).merge(
            _add_label_key(spellings).rename(columns={"label": "stored_label"}), how="left"
        )
        kept["label"] = kept["stored_label"].fillna(kept["label"])
        kept = kept[columns].sort_values(columns, ignore_index=True)
        if kept.equals(pages):
            return decoded
        new_skipped = pages.loc[was_skipped, ["path"]].drop_duplicates().assign(reason=_SKIP_REASON)
        note = (
            "This run keeps the pages and label spellings that it began with. Pages that only a "
            f"new output directory would include: {is_excluded.sum()}."
        )
        return replace(
            decoded,
            pages=kept,
            files={digest: decoded.files[digest] for digest in kept["digest"].unique()},
            skipped=pd.concat([decoded.skipped, new_skipped]).sort_values(
                "path", ignore_index=True
            ),
            notes=[*decoded.notes, note],
        )

    def get_splits(self, pages: pd.DataFrame) -> IndexArray:
        """Return the run's split ID for each of `pages`, or `UNASSIGNED`."""
        stored = read_table(self.directory / artifacts.SPLITS).drop_duplicates(["path", "page"])
        names = pages[["path", "page"]].merge(stored, how="left")["split"]
        return np.asarray(encode_splits(names.fillna("")), np.intp)

    def _find_skipped(self, paths: "pd.Series[str]") -> "pd.Series[bool]":
        skipped = read_table(self.directory / artifacts.SKIPPED)
        is_missing = skipped["reason"] == UnreadableFileError(ReadErrorCode.NOT_FOUND).reason
        missing = skipped["path"][is_missing]
        # A file that was missing under its exact path is new. One in another letter case is not.
        is_respelled = paths.map(fold_name).isin(missing.map(fold_name)) & ~paths.isin(missing)
        return paths.isin(skipped["path"][~is_missing]) | is_respelled


def _add_label_key(table: pd.DataFrame) -> pd.DataFrame:
    keys = {label: fold_name(label) for label in table["label"].unique()}
    return table.assign(label_key=table["label"].map(keys))
