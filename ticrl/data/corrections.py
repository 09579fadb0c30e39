"""Read a corrections file, and match its rows to pages."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ticrl.data.files import get_path_type, to_absolute
from ticrl.data.readers.base import ALL_PAGES, format_names
from ticrl.data.readers.columns import MissingColumnError
from ticrl.data.readers.label_table import parse_label_column, parse_page_column, reject_rows
from ticrl.data.readers.labels import fold_name
from ticrl.data.readers.paths import normalize_path
from ticrl.data.readers.table_io import read_text_columns
from ticrl.errors import InputError
from ticrl.storage.uri import redact_uri

CORRECTION_COLUMNS = ("path", "page", "label", "action", "digest")
NO_MATCH = -1
_ACTIONS = ("", "confirm", "relabel", "label", "exclude")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")


@dataclass(frozen=True)
class Corrections:
    """The reviewed labels in the file at `location`."""

    location: str
    table: pd.DataFrame
    """Has `CORRECTION_COLUMNS`, and the row number as its index. An excluded page has no label."""

    @classmethod
    def read(cls, source: str | os.PathLike[str]) -> "Corrections":
        """Read and validate a file that `review.html` saved, in any format of a label table."""
        location = to_absolute(source)
        expected = "Expected a corrections file with the columns label, and digest or path."
        if get_path_type(location) == "directory":
            raise InputError(f"{redact_uri(location)} is a directory. {expected}")
        optional_columns = ("path", "page", "action", "digest", "suggested_label")
        try:
            cells = read_text_columns(location, ("label",), optional_columns)
        except MissingColumnError:
            raise InputError(f"{redact_uri(location)} has no label column. {expected}") from None
        table = cells.assign(
            page=parse_page_column(location, cells),
            label=parse_label_column(location, cells),
            action=cells["action"].str.strip().str.lower(),
            digest=cells["digest"].str.strip().str.lower(),
        )
        path, action, digest = table["path"], table["action"], table["digest"]
        is_anonymous = (digest == "") & (path.str.strip() == "")
        reject_rows(location, path, is_anonymous, "the digest and the path are both empty")
        template = "the action must be confirm, relabel, label or exclude, not {}"
        reject_rows(location, action, ~action.isin(_ACTIONS), template)
        # An unedited audit.csv or scores.csv would confirm exactly the labels that it disputes.
        suggestion = cells["suggested_label"].map(fold_name)
        is_disputed = (suggestion != "") & (suggestion != table["label"].map(fold_name))
        template = (
            "the label of {} differs from its suggested_label, and its action is empty, as in an "
            "unreviewed audit.csv. Pass the file that review.html saves, or add an action column"
        )
        reject_rows(location, path, is_disputed & (action == ""), template)
        is_excluded = action == "exclude"
        template = "{} has no label, and its action is not exclude"
        reject_rows(location, path, (table["label"] == "") & ~is_excluded, template)
        table["label"] = table["label"].mask(is_excluded, "")
        return cls(location, table[list(CORRECTION_COLUMNS)])

    def match_pages(self, pages: pd.DataFrame) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        """Match `pages`, which has the columns `path`, `page` and `digest`.

        Returns the position of the last matching row for each page, or `NO_MATCH`, and whether each
        row matches a page. A row is matched by path only if it has no digest.
        """
        rows = self.table.assign(
            path=self.table["path"].map(normalize_path), position=np.arange(len(self.table))
        )
        queries = pages.assign(path=pages["path"].map(normalize_path), index=np.arange(len(pages)))
        has_digest = rows["digest"] != ""
        pairs = pd.concat(
            candidates[[column, "page", "position"]].merge(query[[column, "page", "index"]])
            for column, candidates in (("digest", rows[has_digest]), ("path", rows[~has_digest]))
            for query in (queries, queries.assign(page=ALL_PAGES))
        )
        positions = np.full(len(pages), NO_MATCH, np.intp)
        np.maximum.at(positions, pairs["index"].to_numpy(), pairs["position"].to_numpy())
        return positions, np.isin(rows["position"], pairs["position"])

    def get_labels(self, positions: NDArray[np.intp], classes: Iterable[str]) -> list[str]:
        """Return the label of each row at `positions`, as `classes` spells it, or "" if excluded.

        Raises `InputError` for any other label, because a typo would otherwise become a class.
        """
        classes, values = list(classes), self.table["label"].iloc[positions]
        spellings = {value: _find_class(value, classes) for value in values.unique()}
        labels = values.map(spellings)
        class_names = format_names(classes, 20).replace("{", "{{").replace("}", "}}")
        template = f"the label {{}} is not one of the data's classes, {class_names}"
        reject_rows(self.location, values, (labels == "") & (values != ""), template)
        return labels.tolist()

    def describe_unmatched(self, is_matched: NDArray[np.bool_]) -> list[str]:
        """Return a message that counts the rows for which `is_matched` is False, if any."""
        if is_matched.all():
            return []
        return [
            f"Corrections that match no page: {np.count_nonzero(~is_matched):,} of "
            f"{len(is_matched):,}. The first is row {self.table.index[~is_matched][0]} of "
            f"{redact_uri(self.location)}. Its file is missing or modified, or needs --unlabeled."
        ]


def _find_class(label: str, classes: list[str]) -> str:
    """Return the only one of `classes` that `label` spells, or an empty string."""
    matches = [name for name in classes if fold_name(name) == fold_name(label)]
    if not matches and _NUMBER.fullmatch(label):
        # A spreadsheet saves 007 as 7, and 1.0 as 1.
        matches = [n for n in classes if _NUMBER.fullmatch(n) and float(n) == float(label)]
    return matches[0] if len(matches) == 1 else ""
