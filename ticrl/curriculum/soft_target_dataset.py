"""Align a run's soft targets with the rows and the class indices of the user's dataset."""

from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from ticrl.curriculum.score_loading import AlignedScores, get_base_dataset
from ticrl.curriculum.soft_targets import SOFT_TARGETS, load_soft_targets
from ticrl.data.readers.labels import fold_name
from ticrl.errors import InputError
from ticrl.storage import artifacts
from ticrl.storage.tables import read_table

SOFT_TARGETS_KEY = "soft_targets"
# Added to the given label's probability, so that a row can always be normalized.
_LABEL_EPSILON = 1e-12


class SoftTargetDataset:
    """A map-style dataset that adds the soft targets to each sample of `dataset`.

    They are the last element of a tuple, or the item `soft_targets` of a mapping.
    """

    def __init__(
        self, dataset: Any, probabilities: NDArray[np.float32], labels: NDArray[np.int64]
    ) -> None:
        """`labels` has each row's class index. It is -1, and `probabilities` 0, without a score."""
        self.dataset, self.probabilities, self._labels = dataset, probabilities, labels

    def __len__(self) -> int:
        return len(self.probabilities)

    def __getitem__(self, index: int) -> Any:
        sample, targets = self.dataset[index], self.probabilities[index]
        if isinstance(sample, Mapping):
            self.validate_label(index, sample.get("labels", sample.get("label")))
            return {**sample, SOFT_TARGETS_KEY: targets}
        if not isinstance(sample, tuple | list):
            return sample, targets
        if len(sample) == 2:
            self.validate_label(index, sample[1])
        return *sample, targets

    def validate_label(self, index: int, label: Any) -> None:
        """Raise `InputError` if `label` is a class index, but not that of the row `index`."""
        if getattr(label, "ndim", None) == 0:
            label = label.item()
        if isinstance(label, int) and self._labels[index] not in (label, -1):
            raise InputError(
                f"Row {index} of the dataset has the label {label}, but its soft targets assume "
                f"the class index {self._labels[index]}. Pass labels= with the indices that the "
                "dataset returns."
            )


def load_soft_target_dataset(
    dataset: Sized, scores: AlignedScores, classes: Sequence[str] | None
) -> SoftTargetDataset:
    """Return `dataset` with the soft targets of `scores`. `classes` names each class index."""
    probabilities, run_classes, run_labels = _read_scored_rows(scores)
    if classes is None and scores.labels_from_dataset:
        classes = getattr(get_base_dataset(dataset), "classes", None)
    names = None if classes is None else [str(name) for name in classes]
    user_labels = np.array(run_classes)[run_labels] if scores.labels is None else scores.labels
    labels = _get_class_indices(user_labels, names)
    columns = _match_classes(run_classes, run_labels, labels, names)

    class_count = max(int(labels.max()) + 1, len(names or ()))
    targets = probabilities @ (columns[:, None] == np.arange(class_count)).astype(np.float32)
    # Condition on the classes that the dataset has, which may be fewer than the run's.
    targets[np.arange(len(labels)), labels] += _LABEL_EPSILON
    all_targets = np.zeros((len(dataset), class_count), np.float32)
    all_targets[scores.indices] = targets / targets.sum(axis=1, keepdims=True)
    all_labels = np.full(len(dataset), -1, np.int64)
    all_labels[scores.indices] = labels
    return SoftTargetDataset(dataset, all_targets, all_labels)


def _read_scored_rows(
    scores: AlignedScores,
) -> tuple[NDArray[np.float32], list[str], NDArray[np.intp]]:
    """Return the probabilities of the scored rows, the run's classes, and its labels as indices."""
    if scores.run is None:
        raise InputError("soft_targets=True requires scores= to be the directory of a TiCRL run.")
    scores_path, table, rows = scores.run
    if not (path := scores_path.with_name(SOFT_TARGETS)).is_file():
        raise InputError(
            f"soft_targets=True requires {path}, which does not exist. Run `ticrl score` with "
            "`--measurer teacher` and a new --out."
        )
    probabilities, classes = load_soft_targets(path)
    is_scored = table["difficulty"].notna().to_numpy()
    # With --label-noise, the dataset has the labels from before the flips.
    label_names = table.get("original_label", table.get("label", ()))
    labels = pd.Index(classes).get_indexer(pd.Index(label_names))
    if (
        len(probabilities) != is_scored.sum()
        or len(labels) != len(table)
        or labels[is_scored].min() < 0
        or not _has_original_order(table, scores_path.with_name(artifacts.KEYS))
    ):
        raise InputError(
            f"{scores_path} does not have the rows, order and classes that {SOFT_TARGETS} was "
            "written for. If it was edited, run `ticrl score` with a new --out."
        )
    return probabilities[(np.cumsum(is_scored) - 1)[rows]], classes, labels[rows]


def _has_original_order(table: pd.DataFrame, keys_path: Path) -> bool:
    """Compare with keys.csv, if present, to detect scores that were sorted in a spreadsheet."""
    columns = ["path", "page"]
    return not keys_path.is_file() or read_table(keys_path)[columns].equals(
        table.reindex(columns=columns)
    )


def _get_class_indices(labels: NDArray[Any], names: list[str] | None) -> NDArray[np.int64]:
    """Return the user's class index of each of `labels`, which are indices or names."""
    values = np.asarray(labels.tolist())  # Infers the dtype of an object array.
    if values.dtype.kind in "iub":
        outside = (values < 0) | (values >= (np.inf if names is None else len(names)))
        if outside.any():
            raise InputError(
                f"The label {values[outside][0]} is not a class index: it must be at least 0, "
                "and less than the number of classes."
            )
        return values.astype(np.int64)
    if names is None:
        raise InputError(
            "soft_targets=True needs your class indices. Pass labels= as integers, or classes= "
            "with the class names in the order of the model's outputs."
        )
    distinct, inverse = np.unique(values, return_inverse=True)
    indices = _find_names(distinct, names)
    if indices.min() < 0:
        raise InputError(f"The label '{distinct[indices.argmin()]}' is not in classes={names}.")
    return np.asarray(indices[inverse], np.int64)


def _match_classes(
    run_classes: list[str],
    run_labels: NDArray[np.intp],
    labels: NDArray[np.int64],
    names: list[str] | None,
) -> NDArray[np.int64]:
    """Return the user's index of each of `run_classes`, or -1 if the user has no such class.

    A class has the index of its name, and that of its rows' labels. The two must agree.
    """
    columns = _find_names(run_classes, names or [])
    pairs = pd.DataFrame({"run": run_labels, "user": labels}).drop_duplicates()
    for run_label, label in pairs.to_numpy():
        if columns[run_label] not in (-1, label):
            raise InputError(
                f"The run's class '{run_classes[run_label]}' corresponds to both the class indices "
                f"{columns[run_label]} and {label}. Check labels= and classes=. If labels have "
                "changed, run `ticrl score` with a new --out."
            )
        columns[run_label] = label
    # Without a name or a row, a class may be absent, or be one whose index is still unassigned.
    if columns.min() < 0 and (names is None or set(range(len(names))) - set(columns.tolist())):
        raise InputError(
            f"Cannot determine the index of the run's class '{run_classes[columns.argmin()]}', "
            "because no scored row has it. Pass classes= with the run's class names, in the order "
            "of the model's outputs."
        )
    return columns


def _find_names(values: ArrayLike, names: list[str]) -> NDArray[np.int64]:
    """Return the index of each of `values` in `names`, or -1. Spellings match as in a run."""
    indices = {fold_name(name): index for index, name in enumerate(names)}
    return np.array([indices.get(fold_name(str(value)), -1) for value in np.asarray(values)])
