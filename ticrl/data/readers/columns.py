"""Find the columns of a user's table by their usual names, or by the names that the user gave."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pandas as pd

from ticrl.data.readers.base import format_names
from ticrl.data.readers.labels import fold_name
from ticrl.errors import InputError
from ticrl.storage.uri import redact_uri

# Regular expressions, in order of precedence. A column without an entry has only its own name.
_ALIASES = {
    "path": "path file filename file_name filepath file_path image_path image .+_file_name".split(),  # noqa: SIM905
    "file_name": ["file_name", ".+_file_name"],
    "label": ["label", "labels", "class", "category"],
}
_MAX_DISPLAYED_COLUMNS = 12
_MAX_DISPLAYED_LENGTH = 40


class ColumnNames(NamedTuple):
    """The values of `--path-column` and `--label-column`. None selects the usual names."""

    path: str | None = None
    label: str | None = None


class MissingColumnError(InputError):
    """A table with `header` lacks the required `columns`."""

    def __init__(
        self, message: str, columns: Sequence[str] = (), header: Sequence[str] = ()
    ) -> None:
        super().__init__(message)
        self.columns = columns
        self.header = header


class ColumnSelector:
    """Selects the `required` and `optional` columns from a header of the table at `location`."""

    def __init__(
        self,
        location: str,
        required: Sequence[str],
        optional: Sequence[str],
        names: ColumnNames | None = None,
    ) -> None:
        self.location = location
        self._required = required
        self._columns = [*required, *optional]
        self._explicit_names = {
            column: _normalize_cell(name)
            for column, name in (names or ColumnNames())._asdict().items()
            if name
        }

    def select_indices(self, header: Sequence[str]) -> dict[str, int]:
        """Map each column that is in `header` to its index. Raise if a required one is not."""
        self.find_header([(None, header)])
        matches = self._match_columns(header)
        for column, indices in matches.items():
            if len(indices) > 1:
                raise InputError(
                    f"{redact_uri(self.location)} has two columns named '{column}' or an alias: "
                    f"{format_names(header[index] for index in indices)}. Remove or rename one."
                )
        return {column: indices[0] for column, indices in matches.items()}

    def find_header[Key](self, candidates: Iterable[tuple[Key, Sequence[str]]]) -> Key:
        """Return the key of the first of the `(key, cells)` pairs with all required columns."""
        failures: list[tuple[list[str], Sequence[str]]] = []
        for key, cells in candidates:
            matches = self._match_columns(cells)
            if not (missing := [column for column in self._required if column not in matches]):
                return key
            failures.append((missing, cells))
        missing, cells = min(
            failures,
            key=lambda failure: (len(failure[0]), len(failure[1]) < 2),
            default=(list(self._required), []),
        )
        expected = " and ".join(f"'{self._explicit_names.get(name, name)}'" for name in missing)
        actual = format_names(
            (cell[:_MAX_DISPLAYED_LENGTH] for cell in cells), _MAX_DISPLAYED_COLUMNS
        )
        message = (
            f"{redact_uri(self.location)} needs a header row with a column named {expected}, but "
            f"has {actual or 'no columns'}."
        )
        if "label" in self._required:
            options = " and ".join(f"--{column}-column" for column in missing)
            message += f" Select another name with {options}."
        raise MissingColumnError(message, missing, cells)

    def add_missing_columns(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.reindex(columns=self._columns, fill_value="")

    def _match_columns(self, header: Sequence[str]) -> dict[str, list[int]]:
        """Map each column to the indices in `header` of its first alias that occurs there."""
        names = [_normalize_cell(cell) for cell in header]
        # With `--label-column group`, that column must not also group the pages.
        unclaimed = ["" if name in self._explicit_names.values() else name for name in names]
        matches = {}
        for column in self._columns:
            patterns, cells = _ALIASES.get(column, [column]), unclaimed
            if column in self._explicit_names:
                patterns, cells = [re.escape(self._explicit_names[column])], names
            for pattern in patterns:
                if indices := [i for i, cell in enumerate(cells) if re.fullmatch(pattern, cell)]:
                    matches[column] = indices
                    break
        return matches


def _normalize_cell(cell: str) -> str:
    return fold_name(cell).replace(" ", "_")
