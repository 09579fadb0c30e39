"""Data issues for `findings.csv`: duplicates, label conflicts, split leakage and blank pages."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ticrl.data.splits import UNASSIGNED, IndexArray

_SUMMARY_TEMPLATES = {
    "duplicate": "Pages that are copies or rescans of another page: {}.",
    "conflict": "Duplicate pages with conflicting labels: {}.",
    "leak": "Pages that share a duplicate, file or group with a page in another split: {}.",
    "link": "New pages that connect two splits of --splits: {}.",
    "blank": "Blank pages: {}.",
}


def find_data_issues(
    table: pd.DataFrame,
    *,
    duplicate_ids: IndexArray,
    groupings: Sequence[IndexArray],
    group_ids: IndexArray,
    splits: IndexArray,
    previous_splits: IndexArray,
    is_blank: NDArray[np.bool_],
) -> pd.DataFrame:
    """Return one row per issue. Each row but a "blank" pairs a page of `table` with another.

    `groupings` are the group IDs by each criterion, and `group_ids` are their transitive closure.
    """
    labels = table["label"].to_numpy()
    is_duplicate = duplicate_ids != np.arange(len(table))
    issues = [
        _build_issue_rows(table, "duplicate", is_duplicate, duplicate_ids),
        _build_issue_rows(table, "conflict", labels != labels[duplicate_ids], duplicate_ids),
    ]
    is_reported = np.zeros(len(table), bool)
    for grouping in groupings:
        other_indices = _find_group_argmin(grouping, splits)
        is_leak = (splits != splits[other_indices]) & ~is_reported
        issues.append(_build_issue_rows(table, "leak", is_leak, other_indices))
        is_reported |= is_leak
    is_new = previous_splits == UNASSIGNED
    lowest = _find_group_argmin(group_ids, np.where(is_new, np.iinfo(np.intp).max, previous_splits))
    highest = _find_group_argmin(group_ids, -previous_splits)
    is_link = is_new & (previous_splits[lowest] != previous_splits[highest])
    issues.append(_build_issue_rows(table, "link", is_link, lowest))
    issues.append(_build_issue_rows(table, "blank", is_blank, np.full(len(table), -1)))
    return pd.concat(issues, ignore_index=True)


def summarize_issues(issues: pd.DataFrame) -> list[str]:
    """Return one sentence with the count of each kind that occurs in `issues`."""
    counts = issues["kind"].value_counts()
    return [
        text.format(counts[kind]) for kind, text in _SUMMARY_TEMPLATES.items() if kind in counts
    ]


def _find_group_argmin(group_ids: IndexArray, values: IndexArray) -> IndexArray:
    """Return, for each page, the first index with the minimum of `values` within its group."""
    order = np.lexsort((values, group_ids))
    return order[np.searchsorted(group_ids[order], group_ids)]


def _build_issue_rows(
    table: pd.DataFrame, kind: str, mask: NDArray[np.bool_], other_indices: IndexArray
) -> pd.DataFrame:
    rows = table.loc[mask, ["path", "page"]].reset_index(drop=True)
    other_rows = table[["path", "page"]].reindex(other_indices[mask]).reset_index(drop=True)
    rows.insert(0, "kind", pd.Series(kind, rows.index, "str"))
    return rows.assign(other_path=other_rows["path"], other_page=other_rows["page"].astype("Int64"))
