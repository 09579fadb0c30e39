"""The metrics of a table of predictions, as in `predictions.csv` and `evaluation.json`.

Each function takes a table with the columns `label` and `predicted_label`, and some of them need
`confidence` too.
"""

import numpy as np
import pandas as pd

_CALIBRATION_BIN_COUNT = 10
_MAX_CURVE_POINTS = 100


def get_correct_mask(predictions: pd.DataFrame) -> "pd.Series[bool]":
    """Return whether each row's `predicted_label` equals its `label`."""
    return predictions["label"] == predictions["predicted_label"]


def compute_class_metrics(predictions: pd.DataFrame) -> pd.DataFrame:
    """Return `precision`, `recall`, `f1` and `page_count` of each class, sorted by name.

    `precision` is NaN for a class that is never predicted. `recall` and `f1` are NaN for a class
    that is predicted but has no pages, so their means cover only the classes in `label`.
    """
    counts = pd.DataFrame(
        {
            "labeled": predictions["label"].value_counts(),
            "predicted": predictions["predicted_label"].value_counts(),
            "correct": predictions.loc[get_correct_mask(predictions), "label"].value_counts(),
        }
    )
    counts = counts.fillna(0).astype(int).sort_index()
    f1 = 2 * counts["correct"] / (counts["labeled"] + counts["predicted"])
    return pd.DataFrame(
        {
            "precision": counts["correct"] / counts["predicted"],
            "recall": counts["correct"] / counts["labeled"],
            "f1": f1.where(counts["labeled"] > 0),
            "page_count": counts["labeled"],
        }
    )


def count_confusions(predictions: pd.DataFrame) -> dict[str, dict[str, int]]:
    """Return the nonzero cells of the confusion matrix, by label and then by predicted label."""
    counts = predictions[["label", "predicted_label"]].value_counts().sort_index().reset_index()
    matrix: dict[str, dict[str, int]] = {}
    for label, predicted_label, count in counts.to_numpy():
        matrix.setdefault(label, {})[predicted_label] = int(count)
    return matrix


def compute_calibration_bins(predictions: pd.DataFrame) -> pd.DataFrame:
    """Return the mean `confidence`, `accuracy` and `page_count` in equal-width confidence bins."""
    bin_indices = np.minimum(
        (predictions["confidence"] * _CALIBRATION_BIN_COUNT).astype(int), _CALIBRATION_BIN_COUNT - 1
    )
    bins = predictions.assign(is_correct=get_correct_mask(predictions)).groupby(bin_indices)
    return bins.agg(
        confidence=("confidence", "mean"),
        accuracy=("is_correct", "mean"),
        page_count=("is_correct", "size"),
    ).reset_index(drop=True)


def compute_calibration_error(bins: pd.DataFrame) -> float:
    """Return the expected calibration error, from the result of `compute_calibration_bins`."""
    gaps = (bins["confidence"] - bins["accuracy"]).abs()
    return float(np.average(gaps, weights=bins["page_count"]))


def compute_precision_coverage(predictions: pd.DataFrame) -> pd.DataFrame:
    """Return `min_confidence`, `coverage` and `precision` for up to 100 decreasing thresholds.

    `coverage` is the fraction of rows with at least that confidence, and `precision` is their
    accuracy. The last row has a coverage of 1.
    """
    groups = get_correct_mask(predictions).groupby(predictions["confidence"])
    totals = groups.agg(["sum", "size"]).iloc[::-1].cumsum()
    curve = pd.DataFrame(
        {
            "coverage": totals["size"] / len(predictions),
            "precision": totals["sum"] / totals["size"],
        }
    ).reset_index(names="min_confidence")
    coverages = np.arange(1, _MAX_CURVE_POINTS + 1) / _MAX_CURVE_POINTS
    return curve[curve.index.isin(curve["coverage"].searchsorted(coverages))]
