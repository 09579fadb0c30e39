"""Align TiCRL's scores, or the user's own, with the rows of the user's dataset."""

import json
import os
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from ticrl.curriculum.base import DifficultyRanking
from ticrl.errors import InputError
from ticrl.random_streams import create_rng
from ticrl.scoring.difficulty import rank_within_classes
from ticrl.storage import artifacts
from ticrl.storage.tables import read_table

Scores = str | os.PathLike[str] | pd.DataFrame | Mapping[Any, float] | ArrayLike
PagePath = str | os.PathLike[str] | tuple[str | os.PathLike[str], int]
"""A file path, or a file path and a 1-based page number."""


class RunRows(NamedTuple):
    """A run's scores.csv, and the row of it that each scored dataset row matches."""

    path: Path
    table: pd.DataFrame
    rows: NDArray[np.intp]


@dataclass(frozen=True)
class AlignedScores:
    """The rows of a dataset that have a score."""

    ranking: DifficultyRanking
    indices: NDArray[np.intp]
    """The dataset index of each row of `ranking`."""
    labels: NDArray[Any] | None
    """The user's label of each row of `ranking`, or None if only the table has labels."""
    labels_from_dataset: bool
    """Whether the user passed no `labels`."""
    run: RunRows | None
    """None for the user's own scores."""


def load_scores(
    dataset: Sized,
    scores: Scores,
    labels: ArrayLike | None,
    paths: Sequence[PagePath] | None,
    skip_unscored: bool,
) -> AlignedScores:
    """Match `scores` with the rows of `dataset`. The parameters are `CurriculumSampler`'s."""
    if not isinstance(dataset, Sized):
        raise InputError("dataset must have a length. Iterable datasets are not supported.")
    row_count, labels_from_dataset = len(dataset), labels is None
    labels = _get_dataset_labels(dataset) if labels is None else labels
    has_user_labels = labels is not None
    scores_path, run, label_noise = None, None, 0.0
    if isinstance(scores, str | os.PathLike):
        scores_path = Path(scores, artifacts.SCORES) if Path(scores).is_dir() else Path(scores)
        scores, label_noise = _read_run_scores(scores_path)
    elif isinstance(scores, Mapping):
        scores = pd.DataFrame({"path": list(scores), "difficulty": list(scores.values())})
    if isinstance(scores, pd.DataFrame):
        paths = _get_dataset_paths(dataset) if paths is None else paths
        rows = _find_table_rows(scores, paths, row_count)
        run = RunRows(scores_path, scores, rows) if scores_path else None
        table = scores.reset_index(drop=True).reindex(rows).reset_index(drop=True)
        scores = table["admitted_at" if run and "admitted_at" in table else "difficulty"]
        labels = table.get("label") if labels is None else labels

    values = _convert_scores(scores, row_count)
    scored, unscored = np.flatnonzero(~np.isnan(values)), np.flatnonzero(np.isnan(values))
    if not len(scored) or (len(unscored) and not skip_unscored):
        raise _create_unscored_error(unscored, row_count, paths)
    if labels is None:
        raise InputError("Pass labels=, with one for each row, so that every class stays selected.")
    values, scored_labels = values[scored], _convert_to_vector("labels", labels, row_count)[scored]
    class_indices = _encode_labels(scored_labels, scored)
    if run is None:
        values = _rank_scores(values, class_indices)
    elif values.min() < 0 or values.max() > 1:
        raise InputError(
            f"Scores from a file must be in [0, 1], got {values.min()} to {values.max()}. "
            "Pass your own scores as a DataFrame."
        )
    else:
        run = run._replace(rows=run.rows[scored])
    ranking = DifficultyRanking(values, class_indices, label_noise)
    user_labels = scored_labels if has_user_labels else None
    return AlignedScores(ranking, scored, user_labels, labels_from_dataset, run)


def get_base_dataset(dataset: Any) -> Any:
    """Return `dataset` without any enclosing `Subset`."""
    return get_base_dataset(dataset.dataset) if _is_subset(dataset) else dataset


def _get_dataset_paths(dataset: Any) -> list[Any] | None:
    """Return the paths of a torchvision `DatasetFolder`, or of a `Subset` of one."""
    if _is_subset(dataset):
        return _take_values(_get_dataset_paths(dataset.dataset), dataset.indices)
    samples = getattr(dataset, "samples", None)
    return [sample[0] for sample in samples] if hasattr(dataset, "root") and samples else None


def _get_dataset_labels(dataset: Any) -> Any:
    """Return the `targets` of a torchvision dataset, or of a `Subset` of one."""
    if _is_subset(dataset):
        return _take_values(_get_dataset_labels(dataset.dataset), dataset.indices)
    return getattr(dataset, "targets", None)


def _is_subset(dataset: Any) -> bool:
    return hasattr(dataset, "dataset") and hasattr(dataset, "indices")


def _take_values(values: Any, indices: Sequence[int]) -> list[Any] | None:
    return None if values is None else [values[int(index)] for index in indices]


def _read_run_scores(scores_path: Path) -> tuple[pd.DataFrame, float]:
    """Return the score table and the estimated label noise that `ticrl score` wrote."""
    summary_path = scores_path.with_name(artifacts.SCORING)
    try:
        table = read_table(scores_path)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read scores from {scores_path}: {error}") from None
    try:
        return table, float(json.loads(summary_path.read_bytes())["label_noise"])
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"Cannot read label_noise from {summary_path}, which `ticrl score` writes next to the "
            "scores. Pass your own scores as a DataFrame."
        ) from None


def _find_table_rows(
    table: pd.DataFrame, paths: Sequence[PagePath] | None, row_count: int
) -> NDArray[np.intp]:
    """Validate `table` and `paths`, and return the result of `_match_paths`."""
    if missing := {"path", "difficulty"} - set(table.columns):
        raise InputError(f"scores has no column {' or '.join(sorted(missing))}.")
    if paths is None:
        raise InputError("These scores are matched by path. Pass paths=, with one for each row.")
    _validate_row_alignment("paths", paths, row_count)
    return _match_paths(table, paths)


def _match_paths(table: pd.DataFrame, paths: Sequence[PagePath]) -> NDArray[np.intp]:
    """Return each path's row index in `table`, or -1.

    The table's paths are relative, so a path matches its longest suffix in the table.
    """
    pages = table["page"].tolist() if "page" in table else [1] * len(table)
    rows_by_path: dict[str, dict[int, int]] = {}
    for row, (path, page) in enumerate(zip(table["path"].tolist(), pages, strict=True)):
        if rows_by_path.setdefault(_normalize_path(path), {}).setdefault(page, row) != row:
            raise InputError(f"scores lists page {page} of {path} twice.")

    rows = np.full(len(paths), -1, np.intp)
    path_by_suffix: dict[str, str] = {}
    for index, entry in enumerate(paths):
        path, page = entry if isinstance(entry, tuple) else (entry, None)
        suffix = path = _normalize_path(path)
        while suffix and suffix not in rows_by_path:
            suffix = suffix.partition("/")[2]
        if not suffix:
            continue
        if (other_path := path_by_suffix.setdefault(suffix, path)) != path:
            raise InputError(f"Both {other_path} and {path} match the score of {suffix}.")
        if page is None and len(rows_by_path[suffix]) > 1:
            raise InputError(f"{path} has several pages. Pass paths= as (path, page) pairs.")
        rows[index] = rows_by_path[suffix].get(1 if page is None else page, -1)
    return rows


def _normalize_path(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"A path must be a str or PathLike, got {path!r}.")
    return os.path.normpath(path).replace(os.sep, "/")


def _validate_row_alignment(name: str, values: Sized, row_count: int) -> None:
    if len(values) != row_count:
        raise InputError(f"Got {len(values):,} {name} for the dataset's {row_count:,} rows.")
    if isinstance(values, pd.Series) and not values.index.equals(pd.RangeIndex(row_count)):
        raise InputError(
            f"{name} is a Series with a non-default index, so it may be sorted or filtered. If it "
            "is in the dataset's order, pass its .to_numpy()."
        )


def _convert_to_vector(name: str, values: Any, row_count: int) -> NDArray[Any]:
    array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    if array.ndim != 1:
        raise InputError(f"{name} must be one-dimensional, got shape {array.shape}.")
    _validate_row_alignment(name, values, row_count)
    return array


def _convert_scores(scores: Any, row_count: int) -> NDArray[np.float64]:
    vector = _convert_to_vector("scores", scores, row_count)
    try:
        return vector.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"scores must be numbers: {error}") from None


def _create_unscored_error(
    unscored: NDArray[np.intp], row_count: int, paths: Sequence[PagePath] | None
) -> InputError:
    if not row_count:
        return InputError("The dataset is empty.")
    first = f"row {unscored[0]}" if paths is None else paths[unscored[0]]
    hint = (
        "Check that the scores belong to this dataset."
        if len(unscored) == row_count
        else "TiCRL scores only the training split. Pass skip_unscored=True to exclude these rows."
    )
    return InputError(
        f"{len(unscored):,} of {row_count:,} rows have no score, starting with {first}. {hint}"
    )


def _encode_labels(labels: NDArray[Any], indices: NDArray[np.intp]) -> NDArray[np.int64]:
    class_indices = pd.factorize(labels)[0]
    if class_indices.min() < 0:
        raise InputError(f"Row {indices[class_indices.argmin()]} has no label.")
    return np.asarray(class_indices, np.int64)


def _rank_scores(values: NDArray[np.float64], labels: NDArray[np.int64]) -> NDArray[np.float64]:
    # Ties are broken at random, since datasets are often ordered by date or by source.
    order = create_rng("tie_breaking", 0).permutation(len(values))
    ranks = np.empty(len(values))
    ranks[order] = rank_within_classes(values[order], labels[order])
    return ranks
