"""Classification metrics, and the result of a training run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ticrl.scoring.calibration import compute_cross_entropy


def compute_loss_and_accuracy(
    logits: NDArray[np.float32], labels: NDArray[np.int64]
) -> tuple[float, float]:
    """Return the mean cross-entropy and the top-1 accuracy."""
    loss = compute_cross_entropy(logits, labels).mean()
    return float(loss), float(np.mean(logits.argmax(1) == labels))


def compute_class_recall(
    predictions: NDArray[np.intp], labels: NDArray[np.int64], classes: list[str]
) -> dict[str, float]:
    """Return the recall of each class that occurs in `labels`, by class name."""
    is_correct = predictions == labels
    return {
        classes[label]: float(is_correct[labels == label].mean()) for label in np.unique(labels)
    }


def mask_repeated_validation(history: pd.DataFrame) -> pd.DataFrame:
    """Return `history` with NaN validation metrics in the rounds that skipped validation.

    Such a round repeats the previous values exactly, because those are what its schedule observed.
    """
    columns = history.columns.intersection(["val_loss", "val_accuracy"])
    is_repeated = history[columns].diff().eq(0).all(axis="columns")
    return history.assign(**{column: history[column].mask(is_repeated) for column in columns})


@dataclass(frozen=True)
class FitResult:
    """The metrics and the cost of a finished run, as in `result.json`.

    Accuracies are in [0, 1]. Test metrics exclude leaked pages, which duplicate a training
    or validation page, and are None if no test page remains.
    """

    test_accuracy: float | None
    page_views: int
    pages_used: int
    """The number of distinct pages that were trained on."""
    seconds: float
    """The training time, including validation and scheduling."""
    val_accuracy: float
    worst_class_accuracy: float | None
    macro_recall: float | None
    class_recall: dict[str, float]
    test_accuracy_with_duplicates: float | None = None
    """Also counts the leaked test pages. None if there are none."""
    student_test_accuracy: float | None = None
    """In a cascade, the student alone."""
    teacher_test_accuracy: float | None = None
    """In a cascade, the teacher alone."""
    teacher_fraction: float | None = None
    """In a cascade, the fraction of test pages that the gate routed to the teacher."""

    @classmethod
    def from_predictions(
        cls,
        predictions: NDArray[np.intp],
        labels: NDArray[np.int64],
        classes: list[str],
        *,
        leaked: NDArray[np.bool_] | None = None,
        view_counts: NDArray[np.int64],
        seconds: float,
        val_accuracy: float,
    ) -> "FitResult":
        """Compute the result from the `predictions` and `labels` of the test split.

        `leaked` marks the leaked test pages.
        """
        accuracy_with_duplicates = None
        if leaked is not None and leaked.any():
            accuracy_with_duplicates = float(np.mean(predictions == labels))
            predictions, labels = predictions[~leaked], labels[~leaked]
        recall = compute_class_recall(predictions, labels, classes)
        return cls(
            test_accuracy=float(np.mean(predictions == labels)) if recall else None,
            page_views=int(view_counts.sum()),
            pages_used=int(np.count_nonzero(view_counts)),
            seconds=round(seconds, 2),
            val_accuracy=val_accuracy,
            worst_class_accuracy=min(recall.values(), default=None),
            macro_recall=float(np.mean(list(recall.values()))) if recall else None,
            class_recall=recall,
            test_accuracy_with_duplicates=accuracy_with_duplicates,
        )

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "FitResult":
        """Read the keys of `to_dict` from `values`, and ignore its other keys."""
        return cls(
            test_accuracy=values["test_accuracy"],
            page_views=values["page_views"],
            pages_used=values["pages_used"],
            seconds=values["seconds"],
            val_accuracy=values["val_accuracy"],
            worst_class_accuracy=values["worst_class_accuracy"],
            macro_recall=values["macro_recall"],
            class_recall=values["class_recall"],
            test_accuracy_with_duplicates=values.get("test_accuracy_with_duplicates"),
            student_test_accuracy=values.get("student_test_accuracy"),
            teacher_test_accuracy=values.get("teacher_test_accuracy"),
            teacher_fraction=values.get("teacher_fraction"),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the result under its keys in `result.json` and `outcomes.json`."""
        optional = {
            "test_accuracy_with_duplicates": self.test_accuracy_with_duplicates,
            "student_test_accuracy": self.student_test_accuracy,
            "teacher_test_accuracy": self.teacher_test_accuracy,
            "teacher_fraction": self.teacher_fraction,
        }
        return {
            "test_accuracy": self.test_accuracy,
            "page_views": self.page_views,
            "pages_used": self.pages_used,
            "seconds": self.seconds,
            "val_accuracy": self.val_accuracy,
            "worst_class_accuracy": self.worst_class_accuracy,
            "macro_recall": self.macro_recall,
            "class_recall": dict(self.class_recall),
            **{key: value for key, value in optional.items() if value is not None},
        }
