"""Readers of label tables, with the columns `path` and `label`, and `split`, `page` or `group`."""

import pandas as pd

from ticrl.data.files import split_location
from ticrl.data.readers.base import ALL_PAGES, Listing, ListingEntry, normalize_name
from ticrl.data.readers.columns import ColumnNames
from ticrl.data.readers.labels import fold_name
from ticrl.data.readers.paths import find_table_root, resolve_table_path
from ticrl.data.readers.split_names import parse_split_name
from ticrl.data.readers.table_io import read_text_columns
from ticrl.errors import InputError
from ticrl.storage.uri import redact_uri

# A line break in a cell usually means that an unbalanced quote has merged several rows.
_CONTROL_CHARACTER = r"[\x00-\x08\x0a-\x1f]"


def read_label_table(location: str, names: ColumnNames) -> Listing:
    """List the files of the table at `location`. Every row must have a label."""
    notes: list[str] = []
    table = _read_table(location, "path", names, notes)
    labels = parse_label_column(location, table)
    reject_rows(location, table["path"], labels == "", "{} has no label")
    root = find_table_root(location)
    return Listing(root, _build_entries(location, root, table, labels), notes=notes)


def read_metadata_table(location: str, names: ColumnNames, notes: list[str]) -> list[ListingEntry]:
    """List the files of a Hugging Face metadata file. An unlabeled row has an empty label.

    The path column must be `file_name`, as in `datasets`, unless the user selected any `names`.
    """
    table = _read_table(location, "path" if any(names) else "file_name", names, notes)
    labels = clear_placeholder_labels(parse_label_column(location, table))
    return _build_entries(location, split_location(location)[0], table, labels)


def parse_label_column(location: str, table: pd.DataFrame) -> "pd.Series[str]":
    """Return each row's label, which is empty if it is invisible."""
    _reject_control_characters(location, table, "label")
    values = table["label"].str.strip()
    invisible = [value for value in values.unique() if not fold_name(value)]
    return values.mask(values.isin(invisible), "")


def clear_placeholder_labels(
    labels: "pd.Series[str]", *, is_class_label: bool = False
) -> "pd.Series[str]":
    """Clear each -1 that means "unlabeled". Among other numbers, it does only in a `ClassLabel`."""
    is_placeholder = labels == "-1"
    has_numbers = labels[~is_placeholder].str.fullmatch(r"[-+]?[0-9.]+").any()
    return labels if has_numbers and not is_class_label else labels.mask(is_placeholder, "")


def parse_split_column(location: str, table: pd.DataFrame) -> list[str]:
    """Return each row's split name. The column must be set in every row or in none."""
    values = table["split"].str.strip()
    parsed = {value: parse_split_name(value) for value in values.unique()}
    splits = values.map(
        {value: "" if name.qualifier else name.split for value, name in parsed.items()}
    )
    if (values != "").any():
        reject_rows(location, values, splits == "", "the split must be train, val or test, not {}")
    return splits.tolist()


def parse_page_column(location: str, table: pd.DataFrame) -> list[int]:
    """Return each row's page number, or `ALL_PAGES` for an empty cell."""
    # pandas and spreadsheets write an integer column with empty cells as 1.0, 2.0.
    values = table["page"].str.strip().str.replace(r"[.,]0{1,2}$", "", regex=True)
    is_invalid = ~values.str.fullmatch(r"(0*[1-9][0-9]{0,8})?")
    reject_rows(location, values, is_invalid, "the page must be a positive integer, not {}")
    return [int(value) if value else ALL_PAGES for value in values.tolist()]


def reject_rows(
    location: str, values: "pd.Series[str]", is_invalid: "pd.Series[bool]", template: str
) -> None:
    """Raise `InputError` for the first invalid row. Its value replaces `{}` in `template`."""
    if not is_invalid.any():
        return
    message = template.format(repr(values[is_invalid].iloc[0][:80]))
    if (invalid_count := is_invalid.sum()) > 1:
        message += f" ({invalid_count} rows have this error)"
    raise InputError(f"{redact_uri(location)}, row {is_invalid.idxmax()}: {message}.")


def _reject_control_characters(location: str, table: pd.DataFrame, column: str) -> None:
    is_invalid = table[column].str.strip().str.contains(_CONTROL_CHARACTER)
    template = f"the {column} {{}} contains a line break or control character"
    reject_rows(location, table[column], is_invalid, template)


def _read_table(
    location: str, path_column: str, names: ColumnNames, notes: list[str]
) -> pd.DataFrame:
    optional = ("split", "page", "group")
    table = read_text_columns(location, (path_column, "label"), optional, names, notes)
    table = table.rename(columns={path_column: "path"})
    reject_rows(location, table["path"], table["path"].str.strip() == "", "the path is empty")
    _reject_control_characters(location, table, "path")
    return table


def _build_entries(
    location: str, root: str, table: pd.DataFrame, labels: "pd.Series[str]"
) -> list[ListingEntry]:
    paths, files = zip(
        *(resolve_table_path(root, path) for path in table["path"].tolist()), strict=True
    )
    entries = map(
        ListingEntry,
        paths,
        files,
        labels.tolist(),
        parse_split_column(location, table),
        parse_page_column(location, table),
        map(normalize_name, table["group"].tolist()),
        table.index,
    )
    return list(entries)
