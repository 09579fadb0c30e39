"""Parse users' CSV, Excel, JSON Lines and Parquet files into string columns."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pandas as pd
import pyarrow as pa

from ticrl.data.files import open_local_copy, split_location, wrap_read_errors
from ticrl.data.readers.base import format_names
from ticrl.data.readers.columns import ColumnNames, ColumnSelector, MissingColumnError
from ticrl.errors import InputError
from ticrl.storage.tables import unescape_formulas
from ticrl.storage.uri import redact_uri

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", *_WORKBOOK_SUFFIXES, *_JSON_LINES_SUFFIXES, *_PARQUET_SUFFIXES)
_DELIMITERS = ",;\t|"
_MAX_HEADER_SEARCH_LINES = 50
_IMAGES_PER_BATCH = 32


def read_text_columns(
    location: str,
    required: Sequence[str],
    optional: Sequence[str],
    names: ColumnNames | None = None,
    notes: list[str] | None = None,
) -> pd.DataFrame:
    """Read the `required` and `optional` columns of the table at `location` as strings.

    A missing optional column is filled with empty strings. The index is the 1-based row number,
    which for CSV and Excel is the one that a spreadsheet displays. Messages for the user are
    appended to `notes`.
    """
    selector = ColumnSelector(location, required, optional, names)
    file_name = split_location(location)[1].lower()
    if is_parquet(file_name):
        with open_parquet(location) as file:
            table = read_parquet_columns(file, selector)
    elif file_name.endswith(_WORKBOOK_SUFFIXES):
        table = _read_workbook(selector)
    # `datasets` and pandas also write JSON Lines to files named *.json.
    elif file_name.endswith((*_JSON_LINES_SUFFIXES, ".json")):
        table = _read_json_lines(selector, read_text(location, notes))
    else:
        table = _read_csv(selector, read_text(location, notes))
    if table.empty:
        raise InputError(f"{redact_uri(location)} has no rows below its header.")
    return table


def read_text(location: str, notes: list[str] | None = None) -> str:
    """Decode a file as UTF-16 with a byte-order mark, as UTF-8 or else as Windows-1252.

    In the last case, a message for the user is appended to `notes`.
    """
    from bs4.dammit import UnicodeDammit

    content = _read_bytes(location)
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"])
    text = decoded.unicode_markup or ""
    if "\0" in text:
        raise InputError(
            f"{redact_uri(location)} is a binary file. Expected a directory, or a CSV, .xlsx, "
            ".jsonl or .parquet table. If it is an archive, extract it first."
        )
    if content and not (decoded.original_encoding or "").startswith("utf"):
        _reject_mixed_encodings(location, content)
        if notes is not None:
            notes.append(f"{redact_uri(location)} is not UTF-8, and was read as Windows-1252.")
    return text


def is_parquet(path: str) -> bool:
    return path.lower().endswith(_PARQUET_SUFFIXES)


@contextmanager
def open_parquet(location: str) -> Iterator[Any]:
    """Yield a `pyarrow.parquet.ParquetFile`, and reraise Arrow's errors as `InputError`."""
    import pyarrow.parquet as pq

    try:
        with (
            wrap_read_errors(location),
            open_local_copy(location) as path,
            pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file,
        ):
            yield file
    except pa.ArrowException as error:
        raise InputError(f"{redact_uri(location)} is not a valid Parquet file: {error}") from error


def read_parquet_columns(file: Any, selector: ColumnSelector) -> pd.DataFrame:
    """Like `read_text_columns`, for an open Parquet `file`."""
    header = file.schema_arrow.names
    fields = {name: header[index] for name, index in selector.select_indices(header).items()}
    arrow_table = file.read(list(fields.values()))
    try:
        columns = {
            name: arrow_table[field].cast(pa.string()).fill_null("")
            for name, field in fields.items()
        }
    except pa.ArrowNotImplementedError as error:
        raise InputError(
            f"{redact_uri(selector.location)}: the columns {', '.join(fields)} must have scalar "
            "types."
        ) from error
    table: pd.DataFrame = pa.table(columns).to_pandas().set_axis(range(1, len(arrow_table) + 1))
    return selector.add_missing_columns(table)


def find_image_column(schema: pa.Schema) -> str | None:
    """Return the first column of Hugging Face `{bytes, path}` structs or of plain bytes."""
    for field in schema:
        if pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0:
            return str(field.name)
        if field.type in (pa.binary(), pa.large_binary()) and "path" not in schema.names:
            return str(field.name)
    return None


def iter_inline_images(location: str) -> Iterator[bytes]:
    """Yield the encoded image of each row of a Parquet file. A null cell yields `b""`."""
    with open_parquet(location) as file:
        column = find_image_column(file.schema_arrow)
        for batch in file.iter_batches(_IMAGES_PER_BATCH, columns=[column]):
            for cell in batch.column(0).to_pylist():
                yield (cell["bytes"] if isinstance(cell, dict) else cell) or b""


def _read_bytes(location: str) -> bytes:
    with wrap_read_errors(location), open_local_copy(location) as path:
        return path.read_bytes()


def _reject_mixed_encodings(location: str, content: bytes) -> None:
    """Raise `InputError` if some non-ASCII lines of `content` are valid UTF-8 and some are not."""
    first_lines: dict[bool, int] = {}
    for line_number, line in enumerate(content.splitlines(), 1):
        if not line.isascii():
            first_lines.setdefault(line.decode(errors="ignore").encode() == line, line_number)
    if len(first_lines) > 1:
        raise InputError(
            f"{redact_uri(location)}, line {first_lines[False]}: not valid UTF-8, although line "
            f"{first_lines[True]} is. Save the whole file in one encoding."
        )


def _normalize_float(literal: str) -> str:
    """Spell equal JSON numbers, such as 1, 1.0 and 1e0, alike."""
    value = float(literal)
    return str(int(value)) if value.is_integer() else repr(value)


def _read_csv(selector: ColumnSelector, text: str) -> pd.DataFrame:
    lines = io.StringIO(text, newline="").readlines()
    header_index, delimiter = selector.find_header(
        ((line_index, delimiter), [cell.strip().strip('"') for cell in line.split(delimiter)])
        for line_index, line in enumerate(lines[:_MAX_HEADER_SEARCH_LINES])
        for delimiter in _DELIMITERS
    )
    header, *body = _parse_csv_rows(selector.location, lines, header_index, delimiter)
    column_count = max(number for number, name in enumerate(header, 1) if name.strip())
    for row_number, row in enumerate(body, header_index + 2):
        if "".join(row[column_count:]).strip():
            raise InputError(
                f"{redact_uri(selector.location)}, row {row_number}: more cells than the "
                f"{column_count} columns of the header. Quote values that contain {delimiter!r}."
            )
    return _build_table(selector, header, enumerate(body, header_index + 2))


def _read_workbook(selector: ColumnSelector) -> pd.DataFrame:
    """Read the one sheet that has the required columns."""
    from python_calamine import CalamineError

    location, content = redact_uri(selector.location), io.BytesIO(_read_bytes(selector.location))
    try:
        sheets = pd.read_excel(
            content, sheet_name=None, header=None, dtype=str, na_filter=False, engine="calamine"
        )
    except CalamineError as error:
        raise InputError(f"{location} is not a valid Excel file: {error}") from error
    tables, errors = {}, []
    for name, sheet in sheets.items():
        rows = sheet.fillna("").to_numpy().tolist()
        try:
            index = selector.find_header(enumerate(rows[:_MAX_HEADER_SEARCH_LINES]))
        except MissingColumnError as error:
            errors.append(error)
            continue
        tables[name] = _build_table(selector, rows[index], enumerate(rows[index + 1 :], index + 2))
    if not tables:
        raise min(errors, key=lambda error: len(error.columns))
    if len(tables) > 1:
        raise InputError(
            f"{location} has a table in each of the sheets {format_names(tables)}. Save one sheet "
            "as its own file, or combine them with a split column."
        )
    return tables.popitem()[1]


def _read_json_lines(selector: ColumnSelector, text: str) -> pd.DataFrame:
    location, records = redact_uri(selector.location), {}
    for row_number, line in enumerate(io.StringIO(text, None), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(
                line, parse_int=str, parse_float=_normalize_float, parse_constant=lambda _: None
            )
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{location}, row {row_number}: expected one JSON object per line.")
        records[row_number] = record
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    keys = [header[index] for index in selector.select_indices(header).values()]
    rows = {}
    for row_number, record in records.items():
        values = [record.get(key) for key in keys]
        if any(isinstance(value, list | dict) for value in values):
            raise InputError(f"{location}, row {row_number}: {format_names(keys)} must be scalars.")
        # An escape sequence can encode a lone surrogate, which is not valid text.
        rows[row_number] = [
            "" if value is None else str(value).encode(errors="backslashreplace").decode()
            for value in values
        ]
    return _build_table(selector, keys, rows.items())


def _build_table(
    selector: ColumnSelector, header: list[str], rows: Iterable[tuple[int, list[str]]]
) -> pd.DataFrame:
    """Select the columns of the numbered `rows`, without empty rows and repeated headers."""
    indices = selector.select_indices(header)
    cells = {
        row_number: [row[index] if index < len(row) else "" for index in indices.values()]
        for row_number, row in rows
        if row != header and "".join(row).strip()
    }
    table = pd.DataFrame(list(cells.values()), list(cells), list(indices), dtype="str")
    return selector.add_missing_columns(table.apply(unescape_formulas))


def _parse_csv_rows(
    location: str, lines: list[str], header_index: int, delimiter: str
) -> list[list[str]]:
    # An unclosed quote consumes all following lines, including the sentinel. The csv module's
    # strict mode detects that too, but also rejects a space after a closing quote.
    sentinel = "end"
    reader = csv.reader(
        [*lines[header_index:], sentinel], delimiter=delimiter, skipinitialspace=True
    )
    rows: list[list[str]] = []
    try:
        rows.extend(reader)
    except csv.Error:
        rows.append([])
    if rows.pop() != [sentinel]:
        row_number = header_index + len(rows) + 1
        raise InputError(f"{redact_uri(location)}, row {row_number}: a quote is not closed.")
    return rows
