"""Apply corrections to a dataset that is already split, so that no page changes its split."""

import os
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ticrl.data.corrections import NO_MATCH, Corrections
from ticrl.data.dataset import Dataset
from ticrl.data.files import to_printable
from ticrl.data.issues import summarize_issues
from ticrl.data.page_cache import PageCache, get_content_key, get_key_image_size
from ticrl.data.splits import encode_splits, validate_splits
from ticrl.data.transforms import DEFAULT_IMAGE_SIZE
from ticrl.data.unlabeled import UnlabeledPages, load_unlabeled_pages
from ticrl.errors import InputError
from ticrl.parallel import Mapper
from ticrl.storage.uri import redact_uri


def apply_corrections(
    dataset: Dataset,
    corrections: Corrections,
    unlabeled: str | os.PathLike[str] | None,
    mapper: Mapper | None,
) -> Dataset:
    """Relabel and exclude pages of `dataset`, and add those of `unlabeled` that have a label."""
    image_size = get_key_image_size(dataset.keys[0])
    pages = dataset.table.assign(key=dataset.keys, leaked=dataset.leaked)
    files, (positions, is_matched) = dataset.files, match_corrections(corrections, dataset)
    if unlabeled is not None and not is_matched.all():
        others = load_unlabeled_pages(unlabeled, dataset, image_size=image_size, mapper=mapper)
        other_positions, matches_other = match_corrections(corrections, others)
        is_added = other_positions != NO_MATCH
        added = others.table.assign(key=others.keys, label="", split="train", leaked=False)
        # These files are not under the dataset's root, so their paths are absolute.
        locations = [others.files[get_content_key(key)].location for key in others.keys]
        added["path"] = [to_printable(redact_uri(location)) for location in locations]
        pages = pd.concat([pages, added[is_added]], ignore_index=True)
        positions = np.append(positions, other_positions[is_added])
        files, is_matched = files | others.files, is_matched | matches_other

    pages = pages.assign(original_label=pages["label"], trusted=positions != NO_MATCH)
    pages.loc[pages["trusted"], "label"] = corrections.get_labels(
        positions[positions != NO_MATCH], dataset.classes
    )
    reviewed = pages[pages["trusted"]]
    pages = pages[pages["label"] != ""].reset_index(drop=True)
    labels, classes = pd.factorize(pages["label"], sort=True)
    findings = _correct_findings(dataset.findings, dataset.table, reviewed)
    outdated_notes = _validate_splits(dataset.table) + summarize_issues(dataset.findings)
    return replace(
        dataset,
        table=pages[dataset.table.columns],
        classes=classes.tolist(),
        labels=labels.astype(np.int64),
        keys=pages["key"].to_numpy(object),
        pixels=PageCache(image_size).get_column("pixels", pages["key"].tolist()),
        files={digest: files[digest] for digest in map(get_content_key, pages["key"])},
        findings=findings,
        notes=[note for note in dataset.notes if note not in outdated_notes]
        + _validate_splits(pages)
        + summarize_issues(findings)
        + [_summarize_corrections(reviewed), *corrections.describe_unmatched(is_matched)],
        leaked=pages["leaked"].to_numpy(bool),
        trusted=pages["trusted"].to_numpy(bool),
        original_labels=classes.get_indexer(pd.Index(pages["original_label"])).astype(np.int64),
        corrections=corrections,
        uncorrected=dataset,
    )


def load_unreviewed_pages(
    source: str | os.PathLike[str],
    dataset: Dataset,
    *,
    image_size: int = DEFAULT_IMAGE_SIZE,
    mapper: Mapper | None = None,
) -> UnlabeledPages | None:
    """Return `load_unlabeled_pages` without those that `dataset.corrections` labels or excludes.

    Returns None if no page remains.
    """
    pages = load_unlabeled_pages(
        source, dataset.uncorrected or dataset, image_size=image_size, mapper=mapper
    )
    if dataset.corrections is None:
        return pages
    rows = np.flatnonzero(match_corrections(dataset.corrections, pages)[0] == NO_MATCH)
    if not len(rows):
        return None
    table, keys = pages.table.iloc[rows].reset_index(drop=True), pages.keys[rows]
    files = {digest: pages.files[digest] for digest in map(get_content_key, keys)}
    return replace(
        pages, table=table, keys=keys, pixels=pages.pixels.select_rows(rows), files=files
    )


def match_corrections(
    corrections: Corrections, pages: Dataset | UnlabeledPages
) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Return the result of `Corrections.match_pages` for cached `pages`."""
    return corrections.match_pages(pages.table.assign(digest=[*map(get_content_key, pages.keys)]))


def _validate_splits(pages: pd.DataFrame) -> list[str]:
    labels, classes = pd.factorize(pages["label"], sort=True)
    if len(classes) < 2:
        raise InputError(f"The corrections leave {len(classes)} classes. A classifier needs two.")
    try:
        return validate_splits(classes.tolist(), labels, encode_splits(pages["split"]))
    except InputError as error:
        raise InputError(f"After the corrections: {error}") from error


def _correct_findings(
    findings: pd.DataFrame, table: pd.DataFrame, reviewed: pd.DataFrame
) -> pd.DataFrame:
    """Drop the findings of excluded pages, and compare the labels of reviewed duplicates again."""
    pages = pd.concat([reviewed, table.assign(trusted=False)]).drop_duplicates(["path", "page"])
    first, second = (
        findings[columns].set_axis(["path", "page"], axis=1).merge(pages, how="left")
        for columns in (["path", "page"], ["other_path", "other_page"])
    )
    is_reviewed = first["trusted"].eq(True) | second["trusted"].eq(True)
    is_kept = (first["label"] != "") & (second["label"] != "")
    is_stale = is_reviewed & (findings["kind"] == "conflict")
    is_conflict = (findings["kind"] == "duplicate") & (first["label"] != second["label"])
    conflicts = findings[is_kept & is_reviewed & is_conflict].assign(kind="conflict")
    return pd.concat([findings[is_kept & ~is_stale], conflicts], ignore_index=True)


def _summarize_corrections(reviewed: pd.DataFrame) -> str:
    label, original = reviewed["label"], reviewed["original_label"]
    counts = {
        "confirmed": ((label != "") & (label == original)).sum(),
        "relabeled": ((label != "") & (original != "") & (label != original)).sum(),
        "excluded": (label == "").sum(),
        "added to training": ((label != "") & (original == "")).sum(),
    }
    parts = [f"{count:,} {name}" for name, count in counts.items() if count]
    return f"Corrected pages: {', '.join(parts) or 'none'}."
