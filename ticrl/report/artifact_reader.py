"""Read and validate the artifacts of a run directory. Any artifact may be missing."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import pandas as pd

from ticrl.errors import InputError
from ticrl.storage import artifacts
from ticrl.storage.directory import Directory
from ticrl.storage.tables import read_table


class _RequiredColumns(NamedTuple):
    numeric: tuple[str, ...] = ()
    other: tuple[str, ...] = ()


# Columns that are not listed here are optional.
_REQUIRED_COLUMNS = {
    artifacts.AGENT_HISTORY: _RequiredColumns(numeric=("cycles",), other=("chosen",)),
    artifacts.AUDIT: _RequiredColumns(
        numeric=("page",), other=("kind", "path", "label", "suggested_label")
    ),
    artifacts.CLASSES: _RequiredColumns(numeric=("recall",), other=("schedule", "class")),
    artifacts.FINALISTS: _RequiredColumns(
        numeric=("val_accuracy", "latency_ms"), other=("finalist", "model", "chosen")
    ),
    artifacts.FINDINGS: _RequiredColumns(
        numeric=("page", "other_page"), other=("kind", "path", "other_path")
    ),
    artifacts.HISTORY: _RequiredColumns(numeric=("round",)),
    artifacts.KEYS: _RequiredColumns(numeric=("page",), other=("path", "key")),
    artifacts.PAGES: _RequiredColumns(
        numeric=("page",), other=("path", "label", "split", "predicted_label")
    ),
    artifacts.PREDICTIONS: _RequiredColumns(
        numeric=("page", "confidence"), other=("path", "label", "predicted_label", "seen")
    ),
    artifacts.RESULTS: _RequiredColumns(
        numeric=("seed", "test_accuracy", "page_views", "pages_used", "seconds"),
        other=("schedule",),
    ),
    artifacts.SCORES: _RequiredColumns(
        numeric=("page", "difficulty"), other=("path", "label", "split")
    ),
    artifacts.SKIPPED: _RequiredColumns(other=("path", "reason")),
    artifacts.SPLITS: _RequiredColumns(other=("label", "split")),
    artifacts.TRIALS: _RequiredColumns(numeric=("trial", "val_accuracy"), other=("chosen",)),
}


class ArtifactReader:
    """Reads the local files of `directory`, and raises `InputError` for a malformed one."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._table_cache: dict[str, pd.DataFrame | None] = {}

    def has_file(self, name: str) -> bool:
        """Return whether the artifact `name` exists."""
        return self._directory.has_file(name)

    def read_table(self, name: str) -> pd.DataFrame | None:
        """Return the CSV file `name`, or None if it is missing or has no rows. It is read once."""
        if name not in self._table_cache:
            self._table_cache[name] = self._parse_table(name) if self.has_file(name) else None
        return self._table_cache[name]

    def read_json_object(
        self, name: str, numeric_keys: Iterable[str] = (), optional_keys: Iterable[str] = ()
    ) -> dict[str, Any]:
        """Return the JSON object `name`, or {} if it is missing.

        `numeric_keys` must have numbers, and `optional_keys` numbers or null, if they are present.
        """
        if not self.has_file(name):
            return {}
        content: dict[str, Any] = self._parse_json(name, dict)
        for key in (*numeric_keys, *(key for key in optional_keys if content.get(key) is not None)):
            if not isinstance(content.get(key), int | float):
                raise self.create_error(name, f"key `{key}` is missing or not a number")
        return content

    def read_interval(self, name: str, key: str) -> tuple[float, float] | None:
        """Return the `[low, high]` at `key` of the JSON object `name`, or None if it is missing."""
        match self.read_json_object(name).get(key):
            case None:
                return None
            case [int() | float() as low, int() | float() as high] if low <= high:
                return low, high
        raise self.create_error(name, f"key `{key}` is not a pair of numbers [low, high]")

    def read_json_array(self, name: str) -> list[dict[str, Any]]:
        """Return the JSON array `name`, or [] if it is missing."""
        return self._parse_json(name, list) if self.has_file(name) else []

    def read_settings(self, step: str) -> dict[str, Any]:
        """Return the settings of `step` by dotted name, or {} if the step has not started."""
        try:
            return dict(self.read_json_object(artifacts.MANIFEST).get("steps", {}).get(step, {}))
        except (AttributeError, TypeError):
            reason = "`steps` is not a mapping from step names to settings"
            raise self.create_error(artifacts.MANIFEST, reason) from None

    def _parse_table(self, name: str) -> pd.DataFrame | None:
        try:
            table = read_table(self._directory.local / name)
        except ValueError as error:
            raise self.create_error(name, str(error)) from None
        required = _REQUIRED_COLUMNS[name]
        for column in required.other + required.numeric:
            if column not in table:
                raise self.create_error(name, f"column `{column}` is missing")
        if table.empty:
            return None
        for column in required.numeric:
            if not pd.api.types.is_numeric_dtype(table[column]):
                raise self.create_error(name, f"column `{column}` is not numeric")
        return table

    def _parse_json(self, name: str, expected_type: type) -> Any:
        try:
            content = json.loads((self._directory.local / name).read_bytes())
        except ValueError as error:
            raise self.create_error(name, str(error)) from None
        if not isinstance(content, expected_type):
            reason = f"expected {expected_type.__name__}, got {type(content).__name__}"
            raise self.create_error(name, reason)
        return content

    def create_error(self, name: str, reason: str) -> InputError:
        """Return the error for the malformed artifact `name`."""
        return InputError(f"Cannot read {name} in {self._directory}: {reason.strip().rstrip('.')}.")
