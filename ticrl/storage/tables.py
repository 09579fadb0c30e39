"""Tables as CSV files, escaped against formula injection, and as TensorBoard scalars."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from ticrl.storage.directory import Directory

# Also matches after leading apostrophes, so that unescaping always removes exactly one.
_FORMULA_PATTERN = r"'*[\s=+\-@]"
_NEGATIVE_NUMBER_PATTERN = r"-\d+(?:\.\d+)?"
# These columns hold strings that may look like numbers: 007, 1.0.
_STRING_COLUMN_SUFFIXES = ("path", "label", "class", "group", "split", "reason")
_EVENT_FILE = "events.out.tfevents.ticrl"


def format_table(table: pd.DataFrame, header: bool = True) -> str:
    """Return `table` as CSV, with an apostrophe before each cell that could be a formula."""
    escaped = _map_strings(table, _escape_formulas)
    # The csv module only quotes the characters of `lineterminator`. Write CRLF, so that both are
    # quoted, then convert the unquoted line endings to LF.
    segments = escaped.to_csv(index=False, header=header, lineterminator="\r\n").split('"')
    segments[::2] = [unquoted.replace("\r\n", "\n") for unquoted in segments[::2]]
    return '"'.join(segments)


def write_table(directory: Directory, name: str, table: pd.DataFrame) -> None:
    directory.write_text(name, format_table(table))


def read_table(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Read a file of `write_table`. Only empty cells are missing values."""
    columns = pd.read_csv(path, nrows=0).columns
    table = pd.read_csv(
        path,
        dtype={name: "str" for name in columns if name.endswith(_STRING_COLUMN_SUFFIXES)},
        keep_default_na=False,
        na_values=[""],
        low_memory=False,
    )
    return _map_strings(table, unescape_formulas)


def write_tensorboard_scalars(directory: Directory, table: pd.DataFrame, step_column: str) -> None:
    """Write each numeric column as a scalar over `step_column`, replacing earlier events."""
    from tensorboardX import SummaryWriter

    points = table.select_dtypes("number").melt(step_column).dropna()
    with tempfile.TemporaryDirectory() as log_directory:
        with SummaryWriter(log_directory) as writer:
            for step, tag, value in points.itertuples(index=False):
                writer.add_scalar(tag, value, int(step))
        # SummaryWriter's file name is unique, so a resumed run would duplicate every point.
        (event_file,) = Path(log_directory).iterdir()
        directory.write_bytes(_EVENT_FILE, event_file.read_bytes())


def unescape_formulas(cells: "pd.Series[str]") -> "pd.Series[str]":
    return cells.mask(cells.str.match(f"'{_FORMULA_PATTERN}"), cells.str.removeprefix("'"))


def _escape_formulas(cells: "pd.Series[str]") -> "pd.Series[str]":
    is_formula = cells.str.match(_FORMULA_PATTERN) & ~cells.str.fullmatch(_NEGATIVE_NUMBER_PATTERN)
    return cells.mask(is_formula, "'" + cells)


def _map_strings(
    table: pd.DataFrame, transform: Callable[["pd.Series[str]"], "pd.Series[str]"]
) -> pd.DataFrame:
    """Apply `transform` to the column names and to every column that may hold strings."""
    result = table.copy(deep=False)
    columns: dict[Any, Any] = dict(table.select_dtypes(["str", "object", "category"]).items())
    for name, values in columns.items():
        result[name] = transform(values.astype("str"))
    names = transform(pd.Series(table.columns, dtype="str"))
    return result.set_axis(pd.Index(names), axis="columns")
